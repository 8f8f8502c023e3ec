"""Where a run's time went: the sum over all attempts of what each has noted."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainbus._common.text import printable

USEFUL = ("step", "evaluation", "device")
"""The keys of `waits` that are no loss. In `device` the host waits for a GPU that is at work."""
START_UP, REDONE, HANG, OTHER = "start-up", "redone steps", "a hang", "other"
HANG_SECONDS = 2.0
IN_A_LINE = 4
"""How many causes the closing line names. The report has them all."""
LARGE_SHARE, LARGE_SECONDS, LARGE_START_UP = 0.2, 1.0, 60.0
"""A loss gets advice from this share of all time and this many seconds. Any script starts up."""

_SAVE_LESS = "Save less often, with Every(seconds=...)"
_REMEDIES = {
    START_UP: "Do less before fit, or run longer between restarts.",
    REDONE: "Save more often, with Every(seconds=...).",
    HANG: "The stacks, in stacks.txt or in a Watchdog's output, show where.",
    "rolled back": "Save more often, or mend the data that the journal names.",
    "score": "Pass Eval(..., background=True), so that training goes on meanwhile.",
    "score:waiting": "Validate less often, or make the score faster.",
    "snapshot": f"{_SAVE_LESS}.",
    "snapshot:copied at once": "Replace each loaded parameter's .data with a clone.",
    "snapshot:waiting": "Make that writer faster, or give it less to write.",
    "snapshot:writing": f'{_SAVE_LESS}, which never waits. For frozen weights, pass frozen="once".',
    "subscriber": "Move its slow work off the training thread, as into an `async def` handler.",
    "queue": "Give that writer less to write, or raise Engine(queue_size=...).",
    "drain": "Give that writer a faster disk, or less to write.",
    "fork": "Make that writer's calls shorter, or give it Traits(fork_safe=True).",
    "metrics": "Read event.metrics in `async def` handlers only.",
    "ranks": "Give every rank the same amount of work.",
    OTHER: "This is the loop's own work. Larger batches make it count for less.",
}

_FOR_DATA = {
    "no workers": "Give the loader workers, with num_workers.",
    "workers": "Give the loader more workers, or make a sample cheaper to load.",
    "other": "Make a batch cheaper to load, or prepare the data beforehand.",
}
"""By `RunStart.loading`."""

_IN_WORDS = {
    START_UP: "starting up",
    REDONE: "redone steps, which a kill had lost",
    HANG: "a hang before a kill",
    OTHER: "the loop's own work",
    "data": "waiting for data",
    "rolled back": "steps that were rolled back",
    "score": "computing scores",
    "score:waiting": "waiting for scores from the background",
    "snapshot": "copying the state for checkpoints",
    "snapshot:copied at once": "copying tensors that cannot be copied in the background",
    "snapshot:copying": "copying the state for checkpoints",
    "snapshot:waiting": "checkpoints that waited for {}",
    "snapshot:writing": "waiting for the last checkpoint to be written",
    "subscriber": "the handlers of {}",
    "queue": "waiting for {} to catch up",
    "drain": "waiting for {} to finish writing",
    "fork": "waiting for {} before the loader's workers start",
    "metrics": "waiting for metrics from the device",
    "ranks": "waiting for other ranks",
}
"""Each cause as the pages name it. `{}` stands for the subscriber."""
_PARTS_OF_A_RUN_FOLDER = re.compile(
    r"RunFolder|Checkpoints|StopOnSignal|Inbox|Stalls|Bests|_Claim|Provenance|ConfigChanges"
    r"|MediaFiles|JournalFile|StepRecord|snapshot|JsonlLog\(log\.jsonl\)|Predictions\(\{split\}-.*"
)


def _kind_of(cause: str, kinds: Iterable[str]) -> str:
    """The longest of `kinds` that a cause like `queue:NAME` begins with, or ""."""
    return max((kind for kind in kinds if f"{cause}:".startswith(f"{kind}:")), key=len, default="")


def in_words(cause: str) -> str:
    """A cause of lost time, for a reader who does not know the keys of `result.waits`."""
    if not (kind := _kind_of(cause, _IN_WORDS)):
        return cause
    name = cause[len(kind) + 1 :]
    return _IN_WORDS[kind].format(
        "the run folder" if _PARTS_OF_A_RUN_FOLDER.fullmatch(name) else name
    )


@dataclass(frozen=True)
class TimeSpent:
    useful: float
    """The seconds of the steps that were kept, and of validation."""
    lost: dict[str, float]
    """The rest by cause, longest first."""
    loading: str = "workers"

    @property
    def total(self) -> float:
        return self.useful + sum(self.lost.values())

    @property
    def headline(self) -> str:
        share = self.useful / (self.total or 1.0)
        return f"{share:.0%} of {self.total:,.1f} s went to kept steps and validation"

    @property
    def remedy(self) -> str:
        return self.advice(str)

    def advice(self, name_of: Callable[[str], str]) -> str:
        """Names the largest loss that is worth mending, if there is one, and says what to do."""
        large = (
            cause
            for cause, seconds in self.causes(LARGE_SHARE).items()
            if seconds >= (LARGE_START_UP if cause == START_UP else LARGE_SECONDS)
        )
        cause, remedies = next(large, ""), _REMEDIES | {"data": _FOR_DATA[self.loading]}
        words = remedies.get(_kind_of(cause, remedies), "")
        return cause and printable(f"The most time was lost to {name_of(cause)}. {words}".strip())

    def causes(self, least_share: float) -> dict[str, float]:
        return {k: s for k, s in self.lost.items() if s >= least_share * self.total}

    def __str__(self) -> str:
        causes = [f"{k} {s:.2f} s ({s / self.total:.0%})" for k, s in self.causes(0.005).items()]
        return printable(self.headline + ("; " if causes else "") + ", ".join(causes[:IN_A_LINE]))


def time_spent(attempts: Sequence[Mapping[str, Any]], live: bool = False) -> TimeSpent:
    """The sum over the attempts of `run.json`. A `live` last one counts up to its latest save."""
    seconds: dict[str, float] = defaultdict(float)
    kept_until = None
    for number, attempt in reversed(list(enumerate(attempts))):
        end = attempt.get("end")
        if number and end and end["final"] and not useful_in(end["waits"]):
            continue  # It only found that the run had ended.
        own = _split(attempt, kept_until)
        if live and kept_until is None:
            own = {**own, REDONE: 0.0, HANG: 0.0} if useful_in(own) else {}
        for cause, amount in own.items():
            seconds[cause] += amount
        kept_until = attempt["step"] if kept_until is None else min(kept_until, attempt["step"])
    lost = sorted(seconds.items(), key=lambda item: -item[1])
    loading = attempts[-1]["time"]["loading"] if attempts else None
    causes = {k: s for k, s in lost if k not in USEFUL and s > 0}
    return TimeSpent(useful_in(seconds), causes, loading if loading in _FOR_DATA else "other")


def _split(attempt: Mapping[str, Any], kept_until: int | None) -> dict[str, float]:
    """One attempt's seconds by cause. All that followed the step `kept_until` was redone."""
    notes, end = attempt["time"], attempt.get("end")
    points = [[attempt["step"], 0.0, 0.0], *notes["saves"]]
    waits, whole = notes["waits"], notes["seconds"]
    if end:
        whole = max(whole, sum(end["waits"].values()))
        if kept_until is None or kept_until > points[-1][0] or kept_until >= end["step"]:
            points = [point for point in points if point[0] < end["step"]]
            points, waits = [*points, [end["step"], whole, useful_in(end["waits"])]], end["waits"]
    steps, elapsed, useful = zip(*points, strict=True)
    until = steps[-1] if kept_until is None else kept_until
    kept, work = (float(np.interp(until, steps, each, left=0.0)) for each in (elapsed, useful))
    if until > steps[-1] and not end:  # It was killed before it could note its last save.
        rate = (until - steps[0]) / (steps[-1] - steps[0]) if steps[-1] > steps[0] else 0.0
        later = min(whole, kept * rate) if rate else whole
        kept, work = later, work * later / (kept or 1.0)

    # Between two saves only the sum of the losses is known. It is split as in the latest waits.
    losses = {cause: each for cause, each in waits.items() if cause not in USEFUL}
    losses[OTHER] = max(1e-9, elapsed[-1] - sum(waits.values()))
    scale = max(0.0, kept - work) / sum(losses.values())
    split = {cause: each * scale for cause, each in losses.items()}
    split[START_UP] = split.get(START_UP, 0.0) + notes["start_up"]
    unsaved = max(0.0, whole - kept)
    hang = 0.0 if end else min(_hang_at_the_end(attempt), unsaved)
    return {**split, "step": work, REDONE: unsaved - hang, HANG: hang}


def _hang_at_the_end(attempt: Mapping[str, Any]) -> float:
    """For how long a killed attempt had stood still. A step or a validation may just be slow."""
    phase, seconds = attempt["time"].get("silence", ("starting", 0.0))
    is_stuck = attempt.get("stall") or (phase in ("opening", "loading") and seconds > HANG_SECONDS)
    return float(seconds) if is_stuck else 0.0


def useful_in(waits: Mapping[str, float]) -> float:
    return sum(waits.get(cause, 0.0) for cause in USEFUL)
