"""The training loop of trainbus. Events go out, commands come back, only the loop changes the run.

Everything public is named here. The modules are private, and `run/loop.py` is the one to read
first.
"""

from engine.bus.workers import heartbeat, pause, publish
from engine.cadence import Every
from engine.commands import Change, Log, Rollback, Save, ScaleLR, Stop, Validate
from engine.data.draws import Draws
from engine.data.rank_split import split
from engine.data.repeat import Repeat
from engine.debug.explanation import Explanation
from engine.debug.range_test import RangeTest
from engine.errors import Abort, ResumeWarning, SinkError
from engine.events import (
    Changed,
    Closed,
    EpochEnd,
    EpochStart,
    Event,
    IterEnd,
    Logged,
    RunEnd,
    RunStart,
    Snapshot,
    SplitEnd,
    SplitStart,
    ValBatch,
    ValEnd,
    Waiting,
)
from engine.media import Image
from engine.metrics.values import Mean
from engine.optim.backprop import Backprop
from engine.protocols import Traits
from engine.ranks.parallel import distribute
from engine.run.evaluation import Eval
from engine.run.result import Result
from engine.trainer import Engine
from engine.verify import verify_resume

__all__ = [
    "Abort",
    "Backprop",
    "Change",
    "Changed",
    "Closed",
    "Draws",
    "Engine",
    "EpochEnd",
    "EpochStart",
    "Eval",
    "Event",
    "Every",
    "Explanation",
    "Image",
    "IterEnd",
    "Log",
    "Logged",
    "Mean",
    "RangeTest",
    "Repeat",
    "Result",
    "ResumeWarning",
    "Rollback",
    "RunEnd",
    "RunStart",
    "Save",
    "ScaleLR",
    "SinkError",
    "Snapshot",
    "SplitEnd",
    "SplitStart",
    "Stop",
    "Traits",
    "ValBatch",
    "ValEnd",
    "Validate",
    "Waiting",
    "distribute",
    "heartbeat",
    "pause",
    "publish",
    "split",
    "verify_resume",
]
