"""What a comparison of a resume with the earlier run has found, and its words."""

from typing import Literal, NotRequired, TypedDict

from trainbus._common.text import printable

Cause = Literal["unknown", "samples", "kernels", "length"]
_CAUSES: dict[Cause, str] = {
    "unknown": "some state is unsaved, a kernel is not deterministic, or the script changed",
    "samples": "the step has other data than it had",
    "kernels": "as expected on a GPU without torch.use_deterministic_algorithms(True)",
    "length": "the run's length has changed, and its rates with it",
}


class Difference(TypedDict):
    step: int
    metric: str
    before: float
    now: float
    cause: Cause


class Verdict(TypedDict):
    """The result of one comparison. `run.json` stores it, so its keys and causes never change."""

    steps: int
    """The number of steps that were compared, and had the same loss."""
    complete: bool
    """False while there are recorded steps that the run has not reached."""
    difference: Difference | None
    tolerance: NotRequired[float]
    """By what share a loss was allowed to differ, where the kernels are not deterministic."""


def describe(verdict: Verdict | None) -> str:
    """Describe a verdict for `trainbus show` and the report. None means that none was recorded."""
    if verdict is None:
        return "not compared"
    steps = verdict["steps"]
    verified = f"verified on {steps:,} step{'' if steps == 1 else 's'}"
    if tolerance := verdict.get("tolerance"):
        verified += f" to within {tolerance:.1%}, since the kernels are not deterministic"
    if difference := verdict["difference"]:
        return (f"{verified}, then " if steps else "") + describe_difference(difference)
    if not verdict["complete"]:
        return f"{verified}, with more still to compare"
    return verified if steps else "nothing to compare"


def describe_difference(difference: Difference) -> str:
    return printable(
        f"first differs at step {difference['step']}, where {difference['metric']} was "
        f"{difference['before']} and is now {difference['now']}: "
        f"{_CAUSES.get(difference['cause'], difference['cause'])}"
    )
