"""The loop's own part of a checkpoint, and the checks made before one is loaded."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from engine.errors import warn_inexact
from engine.state import State
from engine.tuning import Tuning

FORMAT = 1
"""The version of a checkpoint's layout. Raise it with any change, and migrate in `contents_of`."""


@dataclass
class Position:
    """Where a run stands. A checkpoint holds these fields by name."""

    step: int = 0
    epoch: int = 0
    in_epoch: bool = False
    """True from an epoch's first batch until its `EpochEnd` has been sent."""
    data_ended: bool = False
    """The epoch has no more batches, and its `EpochEnd` is still to be sent."""
    validation_due: bool = False
    validated_step: int = -1
    validation: dict[str, float] = field(default_factory=dict)
    epoch_means: dict[str, float] = field(default_factory=dict)
    final_reason: str | None = None

    def scores(self) -> dict[str, float]:
        """The epoch means and validation that belong to this very step."""
        means = {} if self.in_epoch else self.epoch_means
        return means | (self.validation if self.validated_step == self.step else {})


def contents_of(resume: Any) -> Mapping[str, Any]:
    contents = resume.load() if hasattr(resume, "load") else resume
    if not isinstance(contents, Mapping):
        raise TypeError(
            f"resume takes a Checkpoint or None; got {resume!r:.80}. "
            "Use run.latest(), or sinks.Checkpoint.read(path) for one file."
        )
    if "format" not in contents:
        raise ValueError("resume was given no trainbus checkpoint. Use model.load_state_dict.")
    if contents["format"] > FORMAT:
        raise ValueError(
            f"This checkpoint has format {contents['format']}, and this trainbus reads up to "
            f"{FORMAT}. Upgrade trainbus."
        )
    if "loop" not in contents:
        raise ValueError(
            "This checkpoint holds weights only, so a run cannot resume from it. "
            "Use .latest(), or load the weights into the model and start a new run."
        )
    return contents


def compare(
    saved: Mapping[str, Any],
    state: State,
    tuning: Tuning,
    subscribers: Collection[str],
    setup: Mapping[str, Any],
) -> dict[str, bool]:
    """Refuse a checkpoint that does not fit, and warn once of all that makes it inexact.

    Returns, for each entry of `setup`, whether it is as it was.
    """
    added = {
        name: tuning.missing_groups(saved["loop"]["tuning"], name) for name in state.optimizers
    }
    if problems := state.differences(saved["state"], added):
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(
            f"The checkpoint does not fit this job: {'; '.join(problems[:5])}{more}. Nothing was "
            "changed. Build the job as it was, or start a new run in another folder."
        )
    before = saved["loop"]["setup"]
    alike = {key: before[key] == value for key, value in setup.items()}
    changes = [f"{key} was {before[key]} and is {setup[key]}" for key in setup if not alike[key]]
    changes += [f"state no longer has {n!r}" for n in saved["state"] if n not in state.parts]
    changes += [f"{n} is no longer attached" for n in saved["subscribers"] if n not in subscribers]
    changes += [
        f"{n} is new, and starts afresh" for n in subscribers if n not in saved["subscribers"]
    ]
    if not alike["the starting rate"]:
        changes.append("the saved rate holds, unless a ScaleLR changes it")
    changes += dict.fromkeys(_overridden_settings(saved, state))
    if changes:
        warn_inexact("; ".join(changes) + ".")
    return alike


def _overridden_settings(saved: Mapping[str, Any], state: State) -> Iterator[str]:
    """The optimizers' settings that were edited in the script, and that loading will undo."""
    for name, built in state.settings.items():
        first, latest = saved["loop"]["settings"].get(name, ()), saved["state"][name]
        for new, old, group in zip(built, first, latest["param_groups"], strict=False):
            for key, value in new.items():
                if key in old and value not in (old[key], repr(group[key])):
                    yield f"{name} is built with {key}={value}, but the saved {group[key]} holds"
