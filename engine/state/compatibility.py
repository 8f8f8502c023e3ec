"""The checks made on a checkpoint before it is loaded."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

from torch.optim.lr_scheduler import LRScheduler

from engine.protocols import Loadable
from engine.runtime.parallel import parallel_modules
from engine.runtime.replicas import regroups_gradients
from engine.schema import FORMAT, STARTING_RATE, Contents, Layout
from engine.state.optimizers import saved_groups
from engine.state.param_changes import ParamChanges
from engine.state.registry import State


def contents_of(resume: Loadable | Mapping[str, Any]) -> Contents:
    load = getattr(resume, "load_lazily", None) or getattr(resume, "load", None)
    contents = load() if load else resume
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
    if "frozen" in contents:
        raise ValueError(
            "This checkpoint shares its frozen tensors with others, in a file beside it. "
            "Pass resume=sinks.Checkpoint.read(path)."
        )
    if "loop" not in contents:
        raise ValueError(
            "This checkpoint holds weights only, so a run cannot resume from it. "
            "Use .latest(), or load the weights into the model and start a new run."
        )
    return cast(Contents, dict(contents))


def require_fit(saved: Contents, state: State, param_changes: ParamChanges) -> None:
    """Refuse a checkpoint that cannot be loaded, before anything is changed."""
    loop = saved["loop"]
    added = {name: param_changes.missing_groups(loop["tuning"], name) for name in state.optimizers}
    if problems := state.misfits(saved["state"], layout_of(saved), added):
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(
            f"The checkpoint does not fit this job: {'; '.join(problems[:5])}{more}. Nothing was "
            "changed. Build the job as it was, or start a new run in another folder."
        )


def layout_of(saved: Contents) -> Layout:
    return saved["loop"].get("layout", Layout(parameters={}, reshaped={}, replaced={}))


def edits(
    saved: Contents, state: State, subscribers: Collection[str], setup: Mapping[str, Any]
) -> Iterator[str]:
    """How the script differs from the one that saved."""
    before = saved["loop"]["setup"]
    for key, value in setup.items():
        if before.get(key, value) != value:
            yield f"{key} was {before[key]} and is {value}"
            if key == STARTING_RATE:
                yield "the saved rate holds, unless a ScaleLR changes it"
    for name, module in state.modules.items() if saved["step"] else ():
        if any(map(regroups_gradients, parallel_modules(module))):
            yield (
                f"{name} is in a DDP that regroups its gradients after its first step, which "
                "changes their rounding (to avoid that, use find_unused_parameters=True and no "
                "static_graph)"
            )
    yield from (f"state no longer has {n!r}" for n in saved["state"] if n not in state.parts)
    for name, kept in saved["subscribers"].items():
        if name not in subscribers and not (isinstance(kept, dict) and not kept):
            yield f"{name} is no longer attached"
    for name in saved.get("behind", ()):
        yield f"{name} had failed or hung when this was saved, so its state is an earlier step's"
    for name in subscribers:
        if name not in saved["subscribers"]:
            yield f"{name} is new, and starts afresh"
    for name, built in state.settings.items():
        first, latest = saved["loop"]["settings"].get(name, ()), saved_groups(saved["state"][name])
        for new, old, group in zip(built, first, latest, strict=False):
            for key, value in new.items():
                if key in old and key in group and value not in (old[key], repr(group[key])):
                    yield f"{name} is built with {key}={value}, but the saved {group[key]} holds"


class SchedulerSettings:
    """A torch scheduler saves its settings with its progress, so loading undoes an edit.

    The settings are told from the progress by the run itself: they are what it has not changed.
    """

    def __init__(self, holders: Mapping[str, object]) -> None:
        self._schedulers = {
            name: part
            for name, holder in holders.items()
            for part in (*getattr(holder, "__dict__", {}).values(), holder)
            if isinstance(part, LRScheduler) and hasattr(part, "last_epoch")
        }
        self._built = {name: _flat_settings(each) for name, each in self._schedulers.items()}

    def state_dict(self) -> dict[str, dict[str, str]]:
        return {
            name: dict(sorted(self._built[name].items() & _flat_settings(each).items()))
            | {"last_epoch": str(each.last_epoch)}
            for name, each in self._schedulers.items()
        }

    def resume(self, saved: Mapping[str, dict[str, str]]) -> list[str]:
        """Take the saved run's settings for the run's own. Returns the edits that this undoes."""
        comparable = {  # One that an earlier fit has stepped elsewhere differs in its progress too.
            name
            for name, each in self._schedulers.items()
            if each.last_epoch <= 0 or str(each.last_epoch) == saved.get(name, {}).get("last_epoch")
        }
        found = [
            f"{type(self._schedulers[name]).__name__} is built with {key}={built[key]}, but the "
            f"saved {value} holds"
            for name, built in self._built.items()
            for key, value in saved.get(name, {}).items()
            if name in comparable and key not in _PROGRESS and built.get(key, value) != value
        ]
        self._built |= {name: saved[name] for name in self._built.keys() & saved.keys()}
        return found


_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "base_lrs"}
"""These may stand still for a while. The base rates are compared as the starting rate."""


def _flat_settings(scheduler: LRScheduler) -> dict[str, str]:
    return {"class": type(scheduler).__name__, **dict(_leaves(scheduler.state_dict(), ""))}


def _leaves(value: object, path: str) -> Iterator[tuple[str, str]]:
    """Schedulers nest. A `Counter`, as of milestones, is one setting."""
    if type(value) is dict:
        for key in value.keys() - _PROGRESS:
            yield from _leaves(value[key], f"{path}.{key}".lstrip("."))
    elif isinstance(value, list) and value and type(value[0]) is dict:
        for index, item in enumerate(value):
            yield from _leaves(item, f"{path}.{index}")
    elif " at 0x" not in repr(value):
        yield path, repr(value)
