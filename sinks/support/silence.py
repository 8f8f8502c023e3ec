"""How long the training thread has made no progress, and what it is waiting for."""

from time import monotonic

import torch.distributed as dist

from trainbus.engine import heartbeat

LONGEST_GAP = 2.0
"""More time than this between two looks means that the process was suspended, as by Ctrl-Z."""

_WAITS_FOR = {
    "starting": "the run to start",
    "opening": "data",
    "loading": "data",
    "stepping": "the step",
    "handling": "a handler or a save",
    "validating": "a validation batch",
    "voting": "another rank",
    "waiting": "a writer",
    "ending": "the run to end",
}


class Silence:
    """Times the loop's silence. Create it in a handler, and call `look` at least once a second."""

    def __init__(self) -> None:
        self.beat, self._looked_at = heartbeat(), monotonic()
        self.thread = self.beat.thread if self.beat else 0
        self.phase, self.seconds = "starting", 0.0

    def look(self) -> bool:
        """Bring `phase` and `seconds` up to date. Says whether the run has advanced meanwhile."""
        if self.beat is None:  # There is no run, as in `trainbus.replay`.
            return True
        phase, seconds, now = self.beat.phase, self.beat.seconds, monotonic()
        gap, self._looked_at = now - self._looked_at, now
        advanced = seconds < gap or phase != self.phase
        self.phase, self.seconds = phase, 0.0 if advanced else self.seconds + min(gap, LONGEST_GAP)
        return advanced

    @property
    def waiting_for(self) -> str:
        if self.phase in ("stepping", "validating") and dist.is_available():
            return _WAITS_FOR[self.phase] + " or another rank" * dist.is_initialized()
        return _WAITS_FOR[self.phase]
