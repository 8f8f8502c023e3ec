"""What a comparison of a resume with the earlier run has found, and its words."""

import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypedDict
from weakref import WeakValueDictionary

import torch

from engine import Event, ResumeWarning, RunStart
from sinks.support.console import logger
from sinks.support.text import printable

Cause = Literal["unknown", "kernels", "length"]


def kernels_or_unknown(start: RunStart) -> Cause:
    deterministic = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    return "unknown" if start.device == "cpu" or deterministic else "kernels"


class Difference(TypedDict):
    step: int
    metric: str
    before: float
    now: float
    cause: Cause


class Verdict(TypedDict):
    """`run.json` stores this for each resume, so its keys and the causes never change."""

    steps: int
    """The number of steps from the checkpoint to the last row that was the same."""
    complete: bool
    """False while there are earlier rows that the run has not reached."""
    difference: Difference | None


@dataclass(frozen=True)
class ResumeCompared(Event):
    """A log or a witness publishes its verdict so far. The step is that of the checkpoint."""

    log: Path
    """The file with the earlier numbers."""
    verdict: Verdict


_CAUSES: dict[Cause, str] = {
    "unknown": "some state is unsaved, a kernel is not deterministic, or the script changed",
    "kernels": "as expected on a GPU without torch.use_deterministic_algorithms(True)",
    "length": "the run's length has changed, and its rates with it",
}

_announced: WeakValueDictionary[int, RunStart] = WeakValueDictionary()
"""The runs whose difference has been told, by id. All logs of a run get the same `RunStart`."""
_announcing = threading.Lock()


def announce(difference: Difference, start: RunStart) -> None:
    """Tell of a difference, unless another log of the same run has done so."""
    with _announcing:
        if id(start) in _announced:
            return
        _announced[id(start)] = start
    what = "roll-back to" if start.rolled_back else "resume from"
    words = f"The {what} step {start.step} {_describe_difference(difference)}."
    if difference["cause"] != "unknown":
        logger.warning("%s", words)
        return
    warnings.warn(
        f"{words} Put all that changes during a run into Engine(state=...) or a subscriber's "
        "state_dict; verify_resume helps to find it. If the metric reads a clock, name it "
        "time/NAME.",
        ResumeWarning,
        stacklevel=1,
    )


def describe(verdict: Verdict | None) -> str:
    """A few words for `trainbus show` and the report. None stands for no verdict on record."""
    if verdict is None:
        return "not compared"
    steps = verdict["steps"]
    verified = f"verified on {steps:,} step{'' if steps == 1 else 's'}"
    if difference := verdict["difference"]:
        return (f"{verified}, then " if steps else "") + _describe_difference(difference)
    if not verdict["complete"]:
        return f"{verified}, with more still to compare"
    return verified if steps else "nothing to compare"


def _describe_difference(difference: Difference) -> str:
    return printable(
        f"first differs at step {difference['step']}, where {difference['metric']} was "
        f"{difference['before']} and is now {difference['now']}: "
        f"{_CAUSES.get(difference['cause'], difference['cause'])}"
    )
