"""The checks made on a checkpoint before it is loaded."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

from engine.errors import warn_inexact
from engine.protocols import Loadable
from engine.schema import FORMAT, STARTING_RATE, Contents
from engine.state.param_changes import ParamChanges
from engine.state.registry import State


def contents_of(resume: Loadable | Mapping[str, Any]) -> Contents:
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
    return cast(Contents, contents)


def compare(
    saved: Contents,
    state: State,
    param_changes: ParamChanges,
    subscribers: Collection[str],
    setup: Mapping[str, Any],
) -> dict[str, bool]:
    """Refuse a checkpoint that does not fit, and warn once of all that makes it inexact.

    Returns, for each entry of `setup`, whether it is as it was.
    """
    added = {
        name: param_changes.missing_groups(saved["loop"]["tuning"], name)
        for name in state.optimizers
    }
    if problems := state.differences(saved["state"], added):
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(
            f"The checkpoint does not fit this job: {'; '.join(problems[:5])}{more}. Nothing was "
            "changed. Build the job as it was, or start a new run in another folder."
        )
    before = saved["loop"]["setup"]
    unchanged = {key: before.get(key, value) == value for key, value in setup.items()}
    changes = [
        f"{key} was {before[key]} and is {setup[key]}" for key in setup if not unchanged[key]
    ]
    changes += [f"state no longer has {n!r}" for n in saved["state"] if n not in state.parts]
    changes += [
        f"{n} is no longer attached"
        for n, kept in saved["subscribers"].items()
        if n not in subscribers and not (isinstance(kept, dict) and not kept)
    ]
    changes += [
        f"{n} is new, and starts afresh" for n in subscribers if n not in saved["subscribers"]
    ]
    if not unchanged[STARTING_RATE]:
        changes.append("the saved rate holds, unless a ScaleLR changes it")
    changes += dict.fromkeys(_overridden_settings(saved, state))
    if changes:
        warn_inexact("; ".join(changes) + ".")
    return unchanged


def _overridden_settings(saved: Contents, state: State) -> Iterator[str]:
    """The optimizers' settings that were edited in the script, and that loading will undo."""
    for name, built in state.settings.items():
        first, latest = saved["loop"]["settings"].get(name, ()), saved["state"][name]
        for new, old, group in zip(built, first, latest["param_groups"], strict=False):
            for key, value in new.items():
                if key in old and value not in (old[key], repr(group[key])):
                    yield f"{name} is built with {key}={value}, but the saved {group[key]} holds"
