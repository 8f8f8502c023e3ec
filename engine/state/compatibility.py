"""The checks made on a checkpoint before it is loaded."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, cast

from engine.bus.subscribers import Subscriber
from engine.protocols import Loadable
from engine.runtime.parallel import parallel_modules
from engine.runtime.replicas import regroups_gradients
from engine.schema import FORMAT, Contents, Layout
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


def require_fit(
    saved: Contents, state: State, param_changes: ParamChanges, may_be_new: Collection[str]
) -> None:
    """Refuse a checkpoint that cannot be loaded, before anything is changed."""
    loop, remedy = saved["loop"], "Build the job as it was, or start a new run in another folder."
    added = {name: param_changes.missing_groups(loop["tuning"], name) for name in state.optimizers}
    problems = state.misfits(saved["state"], layout_of(saved), added)
    if new := [name for name in state.parts if name not in {*saved["state"], *may_be_new}]:
        problems = [f"it has no state for {name!r}" for name in new] + problems
        remedy += " To start new entries afresh, pass fit(..., apply_changes=True)."
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise ValueError(
            f"The checkpoint does not fit this job: {'; '.join(problems[:5])}{more}. Nothing was "
            f"changed. {remedy}"
        )


def layout_of(saved: Contents) -> Layout:
    return saved["loop"].get("layout", Layout(parameters={}, reshaped={}, replaced={}))


def differences(
    saved: Contents, state: State, subscribers: Mapping[str, Subscriber], setup: Mapping[str, Any]
) -> Iterator[str]:
    """How the script differs from the one that saved, apart from its settings."""
    before = saved["loop"]["setup"]
    for key, value in setup.items():
        if before.get(key, value) != value:
            yield f"{key} was {before[key]} and is {value}"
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
    for name, subscriber in subscribers.items():
        if name not in saved["subscribers"] and not subscriber.declares("_expendable"):
            yield f"{name} is new, and starts afresh"
