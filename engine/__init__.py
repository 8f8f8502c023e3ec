"""The training loop of trainbus. Events go out, commands come back, only the loop changes the run.

Everything public is named here. The modules are private, and `loop.py` is the one to read first.
"""

from engine.background import pause
from engine.backprop import Backprop
from engine.cadence import Every
from engine.commands import Save, ScaleLR, Stop
from engine.errors import Abort, ResumeWarning, SinkError
from engine.evaluation import Eval
from engine.events import Closed, EpochEnd, IterEnd, RunEnd, RunStart, Snapshot, ValBatch, ValEnd
from engine.lifecycle import Result
from engine.loaders import split
from engine.metrics import Mean
from engine.ranks import distribute
from engine.trainer import Engine
from engine.verify import verify_resume

__all__ = [
    "Abort",
    "Backprop",
    "Closed",
    "Engine",
    "EpochEnd",
    "Eval",
    "Every",
    "IterEnd",
    "Mean",
    "Result",
    "ResumeWarning",
    "RunEnd",
    "RunStart",
    "Save",
    "ScaleLR",
    "SinkError",
    "Snapshot",
    "Stop",
    "ValBatch",
    "ValEnd",
    "distribute",
    "pause",
    "split",
    "verify_resume",
]
