"""A run as the page's script takes it, from a saved page or from the server."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainbus._common.files import STACKS
from trainbus._common.text import flattened, pace
from trainbus.sinks.reports.samples import series_in
from trainbus.sinks.reports.summary import Summary
from trainbus.sinks.support.rows import is_rate
from trainbus.sinks.support.verdict import describe

Json = dict[str, Any]
Pairs = list[tuple[float, float]]
MAX_CHANGES, MAX_EPOCH_ENDS = 200, 500

UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError)
"""What a damaged folder may raise. Valid JSON can still have the wrong shape."""


def entry_of(run: Summary) -> Json:
    """What the list of runs and the charts need."""
    step, epoch = (run.ending.get(name, getattr(run, name)) for name in ("step", "epoch"))
    metrics = [name for name in run.curves if name not in run.cells]
    return {
        "status": run.status,
        "words": run.status_in_full,
        "step": int(step),
        "epoch": int(epoch),
        "total": run.total_steps,
        "pace": ", ".join(pace(speed, step, run.total_steps)) if (speed := run.speed) else None,
        "monitors": run.monitors,
        "bests": {
            name: {
                "value": row[name],
                "step": row["step"],
                "epoch": row["epoch"],
                "inherited": run.is_inherited(row["step"]),
            }
            for name, row in run.bests.items()
        },
        "scores": run.scores,
        "last": {name: value for name, value in run.latest.items() if name not in run.cells},
        "config": dict(flattened(run.config)),
        "metrics": metrics,
        "validated": [name for name in metrics if run.curves[name].kind == "val_end"],
        "matrices": sorted(set(run.cells.values())),
        "marks": sorted(_marks(run), key=lambda mark: mark["step"]),
        "epochs": _epochs(run),
        "clock": _clock(run),
    }


def damaged_entry(error: Exception) -> Json:
    why = error if isinstance(error, OSError | ValueError) else f"run.json is damaged ({error!r})"
    entry: Json = {"status": "damaged", "words": f"damaged: {why}"}
    entry |= {name: {} for name in ("monitors", "bests", "scores", "last", "config")}
    lists = "metrics", "validated", "matrices", "marks", "epochs", "clock"
    return entry | {name: [] for name in lists}


def details_of(run: Summary, with_media: bool = True) -> Json:
    """What only the run's own page shows."""
    attempts, spent, media = run.record["attempts"], run.time, series_in(run.folder)
    setup = {"folder": str(run.folder), "command": attempts[-1]["command"]}
    setup |= attempts[-1]["versions"] | {"started": attempts[0]["started"]}
    causes = [(name, each, each / spent.total) for name, each in spent.causes(0.001).items()]
    time = {"headline": spent.headline, "remedy": spent.remedy, "causes": causes}
    return {
        "attempts": len(attempts),
        "failures": run.failures,
        "unmarked": len(run.changes) - MAX_CHANGES,
        "time": time if spent.total else None,
        "checkpoints": list(_sizes(run)),
        "setup": setup,
        "media": media if with_media else [],
        "elsewhere": bool(media) and not with_media,
    }


def curve_of(
    run: Summary, name: str, most: int, first: float = -math.inf, last: float = math.inf
) -> Json | None:
    if (curve := run.curves.get(name)) is None:
        return None
    steps, values, means, rows = curve.thinned(most, first, last)
    found: Json = {"steps": steps.tolist(), "values": _rounded(values), "count": rows}
    if means is not None:
        found["means"] = _rounded(means)
    if curve.kind == "iter_end" and not is_rate(name):
        windows = np.array(run.log.windows[:])
        places = np.searchsorted(windows, steps)
        began = np.where(places, windows[places - 1], run.record["attempts"][0]["step"])
        spans = np.maximum(steps - np.where(began < steps, began, 0), 1).tolist()
        found["spans"] = spans[0] if len(set(spans)) == 1 else spans
    return found


def _rounded(values: NDArray[np.float64]) -> list[float | str]:
    return [float(f"{x:.6g}") if math.isfinite(x) else repr(x) for x in values.tolist()]


def _sizes(run: Summary) -> Iterator[tuple[str, int]]:
    for path in run.checkpoints:
        with contextlib.suppress(FileNotFoundError):  # A live run has just pruned it.
            files = [path, *path.parent.glob(f"{path.stem}.*.shards/*")]
            yield path.name, sum(file.stat().st_size for file in files)


def _readings(attempt: Mapping[str, Any]) -> Pairs:
    """An attempt's steps with their seconds, both rising."""
    notes, end = attempt["time"], attempt.get("end")
    found = [(step, seconds) for step, seconds, *_ in notes["clock"] or notes["saves"]]
    if end:
        seconds = notes["seconds"]
        found = [*(each for each in found if each[0] < end["step"]), (end["step"], seconds)]
    return [(attempt["step"], 0.0), *(each for each in found if each[0] > attempt["step"])]


def _marks(run: Summary) -> Iterator[Json]:
    attempts = run.record["attempts"]

    def mark(step: float, kind: str, text: str) -> Json:
        return {"step": int(step), "kind": kind, "text": text}

    for number, attempt in enumerate(attempts, 1):
        readings, end, later = _readings(attempt), attempt.get("end"), attempts[number : number + 1]
        if number > 1 or "verified" in attempt:
            when, verdict = attempt["started"][:19].replace("T", " "), attempt.get("verified")
            yield mark(attempt["step"], "resume", f"resumed on {when}, {describe(verdict)}")
        for stall in attempt.get("stalls", ()):
            since, until = stall["since"], stall.get("until")
            step = max(
                x
                for x, seconds in readings
                if seconds <= max(since + 1 - attempt["time"]["began"], 0)
            )
            how_long = f" for {until - since:,.0f} s" if until else ""
            words = f"stalled{how_long}, waiting for {stall['waiting_for']}"
            yield mark(step, "stall", f"{words}. {STACKS} has the stacks of the latest stall")
        if end and end["failed"]:
            yield mark(end["step"], "failed", f"attempt {number} failed: {end['reason']}")
        elif not end and (later or not run.is_live):
            redone = [x["step"] + (x.get("verified") or {}).get("steps", 0) for x in later]
            step = max(readings[-1][0], *redone or [run.step])
            yield mark(step, "killed", f"attempt {number} was killed, at this step or soon after")
    for entry in run.record.get("changes", ())[-MAX_CHANGES:]:
        # A roll-back is marked where its batches were passed over.
        at = entry["details"]["first"] if entry["kind"] == "rollback" else entry["step"]
        yield mark(at, entry["kind"], entry["text"])


def _epochs(run: Summary) -> Pairs:
    """Steps, and how many epochs were done by each. One that is under way is like the last."""
    ends, started = run.log.epoch_ends, run.record["attempts"][0]["step"]
    if not ends:
        length = run.record["attempts"][-1].get("total_steps") or run.step
        return [(0, max(run.epoch - 1, 0)), (max(length, 1), max(run.epoch, 1))]
    first = (0, 0) if ends[0][1] == 1 or started >= ends[0][0] else (started, ends[0][1] - 1)
    return [first, *ends[: -1 : len(ends) // MAX_EPOCH_ENDS + 1], ends[-1]]


def _clock(run: Summary) -> Pairs:
    """Steps, and the seconds that led to each. Steps that were made again count once."""
    found: Pairs = []
    for attempt in run.record["attempts"]:
        if len(readings := _readings(attempt)) > 1:
            start = attempt["step"]
            before = (
                float(np.interp(start, [x for x, _ in found], [y for _, y in found]))
                if found
                else 0.0
            )
            found = [each for each in found if each[0] < start]
            found += [(step, round(before + seconds, 3)) for step, seconds in readings]
    return found
