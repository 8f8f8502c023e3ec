"""Telling of what a comparison of a resume with the earlier run has found."""

import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from trainbus.engine import Event, ResumeWarning, RunStart
from trainbus.sinks.support.console import logger
from trainbus.sinks.support.verdict import Cause, Difference, Verdict, describe_difference


def kernels_or_unknown(start: RunStart) -> Cause:
    deterministic = (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    )
    return "unknown" if start.device == "cpu" or deterministic else "kernels"


@dataclass(frozen=True)
class ResumeCompared(Event):
    """A log or a witness publishes its verdict so far. The step is that of the checkpoint."""

    log: Path
    """The file with the earlier numbers."""
    verdict: Verdict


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
    words = f"The {what} step {start.step} {describe_difference(difference)}."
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
