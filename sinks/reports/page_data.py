"""A run as the page's script takes it, from a saved page or from the server."""

import contextlib
import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainbus._common.files import STACKS
from trainbus._common.text import flattened, pace, to_json
from trainbus.sinks.reports.differences import made_with
from trainbus.sinks.reports.samples import EXACT_JSON, exact, series_in
from trainbus.sinks.reports.summary import Summary
from trainbus.sinks.support.rows import is_rate
from trainbus.sinks.support.time_spent import in_words

Json = dict[str, Any]
Pairs = list[tuple[float, float]]
MAX_CHANGES, MAX_PAIRS = 200, 500
_LOWER_IS_BETTER = re.compile(r"loss|err|perplexity|(?<![a-z])(ppl|nll|r?mse|mae|wer|cer|fid)\b")
_HIGHER_IS_BETTER = re.compile(r"acc|auc|auroc|f1|bleu|rouge|iou|dice|precision|recall|reward")


def entry_of(run: Summary) -> Json:
    """What the list of runs and the charts need."""
    step, epoch = (run.ending.get(name, getattr(run, name)) for name in ("step", "epoch"))
    metrics = [name for name in run.curves if name not in run.cells]
    validated = [name for name in metrics if run.curves[name].kind == "val_end"]
    modes = {name: _mode_of(name, run.monitors) for name in (*run.monitors, *metrics, *run.scores)}
    bests = run.bests if run.monitors else _unmonitored_best(run, validated, modes)
    return {
        "status": run.status,
        "words": run.status_in_full,
        "step": int(step),
        "epoch": int(epoch),
        "total": run.total_steps and exact(run.total_steps),
        "pace": ", ".join(pace(speed, step, run.total_steps)) if (speed := run.speed) else None,
        "monitors": run.monitors,
        "modes": {name: mode for name, mode in modes.items() if mode},
        "bests": {
            name: {
                "value": row[name],
                "step": row["step"],
                "epoch": row["epoch"],
                "inherited": run.is_inherited(row["step"]),
            }
            for name, row in bests.items()
        },
        "scores": run.scores,
        "last": {name: value for name, value in run.latest.items() if name not in run.cells},
        "config": EXACT_JSON.decode(to_json(dict(flattened(run.config))).decode()),
        "commit": made_with(run.record).get("commit", "")[:10],
        "metrics": metrics,
        "validated": validated,
        "added": list(run.added_later),
        "skipped": run.log.skipped,
        "matrices": sorted(set(run.cells.values())),
        "marks": [mark for _, mark in sorted(_marks(run), key=lambda each: each[0])],
        "epochs": _thinned(_epochs(run)),
        "clock": _thinned(_clock(run)),
    }


def _mode_of(name: str, monitors: Mapping[str, str]) -> str | None:
    """Whether "min" or "max" is better: by that metric's monitor on any split, or by its name."""
    metric = name.split("/", 1)[-1]
    alike = (mode for each, mode in monitors.items() if each.split("/", 1)[-1] == metric)
    if mode := monitors.get(name) or next(alike, None):
        return mode
    if _LOWER_IS_BETTER.search(metric.lower()):
        return "min"
    return "max" if _HIGHER_IS_BETTER.search(metric.lower()) else None


def _unmonitored_best(
    run: Summary, validated: list[str], modes: Mapping[str, str | None]
) -> dict[str, dict[str, float]]:
    """The best of the first validated metric whose name says which way is better."""
    for name in sorted(validated, key=lambda each: not each.startswith("val")):
        curve = run.curves[name]
        values = np.array(curve.values[:])
        if modes[name] and not name.startswith("test") and np.isfinite(values).any():
            values[~np.isfinite(values)] = np.nan
            place = np.nanargmin(values) if modes[name] == "min" else np.nanargmax(values)
            return {name: run.best_row(name, curve.values[place], curve.steps[place])}
    return {}


def damaged_entry(error: Exception) -> Json:
    why = error if isinstance(error, OSError | ValueError) else f"it cannot be read ({error!r})"
    entry: Json = {"status": "damaged", "words": f"damaged: {why}"}
    entry |= {name: {} for name in ("monitors", "modes", "bests", "scores", "last", "config")}
    lists = "metrics", "validated", "added", "matrices", "marks", "epochs", "clock"
    return entry | {name: [] for name in lists}


def details_of(run: Summary, with_media: bool = True) -> Json:
    """What only the run's own page shows."""
    attempts, spent, media = run.record["attempts"], run.time, series_in(run.folder)
    setup = {"folder": str(run.folder), "command": attempts[-1]["command"]}
    setup |= {"started": attempts[0]["started"]} | (dict(run.origin) or attempts[-1]["versions"])
    lost = Counter[str]()
    for cause, seconds in spent.lost.items():
        lost.update({in_words(cause): seconds})
    causes = [
        (name, s, s / spent.total) for name, s in lost.most_common() if s > spent.total / 1000
    ]
    time = {"headline": spent.headline, "remedy": spent.advice(in_words), "causes": causes}
    return {
        "attempts": len(attempts),
        "failures": run.failures,
        "unmarked": len(run.changes) - MAX_CHANGES,
        "time": time if spent.total else None,
        "checkpoints": list(_sizes(run)),
        "setup": {title: text for title, text in setup.items() if text},
        "media": media if with_media else [],
        "elsewhere": bool(media) and not with_media,
    }


def curve_of(
    run: Summary,
    name: str,
    most: int,
    first: float = -math.inf,
    last: float = math.inf,
    smoothing: float = 0.0,
) -> Json | None:
    """About `most` points of a metric, between two steps."""
    if (curve := run.curves.get(name)) is None:
        return None
    steps, values, means, rows = curve.thinned(most, first, last)
    found: Json = {"steps": steps.tolist(), "values": _rounded(values), "count": rows}
    if 0 < smoothing < 1:
        found["smooth"] = _rounded(curve.smoothed(found["steps"], smoothing))
    elif means is not None:
        found["means"] = _rounded(means)
    if curve.kind == "iter_end" and not (is_rate(name) or run.log.skipped):
        windows = np.array(run.log.windows[:])
        places = np.searchsorted(windows, steps)
        began = np.where(places, windows[places - 1], run.record["attempts"][0]["step"])
        spans = np.maximum(steps - np.where(began < steps, began, 0), 1).tolist()
        found["spans"] = spans[0] if len(set(spans)) == 1 else spans
    return found


def _rounded(values: NDArray[np.float64]) -> list[float | str]:
    """With more digits than the page shows, so that it rounds them as it does the exact values."""
    rounded = (x if abs(x) >= 1e5 else float(f"{x:.10g}") for x in values.tolist())
    return [x if math.isfinite(x) else repr(x) for x in rounded]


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


def _marks(run: Summary) -> Iterator[tuple[tuple[int, float], Json]]:
    """What happened to a run. Each mark comes with its attempt's number and time, to sort by."""
    attempts, resumes = run.record["attempts"], iter(run.resumes)

    def mark(step: float, kind: str, text: str) -> Json:
        return {"step": int(step), "kind": kind, "text": text}

    for number, attempt in enumerate(attempts, 1):
        readings, end, later = _readings(attempt), attempt.get("end"), attempts[number : number + 1]
        if number > 1 or "verified" in attempt:
            when = attempt["started"][:19].replace("T", " ")
            words = f"resumed on {when}, {next(resumes)[1]}"
            yield (number, -math.inf), mark(attempt["step"], "resume", words)
        for stall in attempt.get("stalls", ()):
            since, until = stall["since"], stall.get("until")
            step = max(
                x
                for x, seconds in readings
                if seconds <= max(since + 1 - attempt["time"]["began"], 0)
            )
            how_long = f" for {until - since:,.0f} s" if until else ""
            words = f"stalled{how_long}, waiting for {stall['waiting_for']}"
            words += f". {STACKS} has the stacks of the latest stall"
            yield (number, since), mark(step, "stall", words)
        if end and end["failed"]:
            words = f"attempt {number} failed: {end['reason']}"
            yield (number, math.inf), mark(end["step"], "failed", words)
        elif not end and (later or not run.is_live):
            redone = [x["step"] + (x.get("verified") or {}).get("steps", 0) for x in later]
            step = max(readings[-1][0], *redone or [run.step])
            words = f"attempt {number} was killed, at this step or soon after"
            yield (number, math.inf), mark(step, "killed", words)
    starts = [attempt["time"]["began"] for attempt in attempts]
    for entry in run.record.get("changes", ())[-MAX_CHANGES:]:
        # A roll-back is marked where its batches were passed over.
        at = entry["details"]["first"] if entry["kind"] == "rollback" else entry["step"]
        time = entry.get("time", math.inf)
        yield (bisect_right(starts, time), time), mark(at, entry["kind"], entry["text"])


def _thinned(pairs: Pairs) -> Pairs:
    return pairs[: -1 : len(pairs) // MAX_PAIRS + 1] + pairs[-1:]


def _epochs(run: Summary) -> Pairs:
    """Steps, and how many epochs were done by each. One that is under way is like the last."""
    ends, attempts = run.log.epoch_ends, run.record["attempts"]
    started = attempts[0]["step"]
    if not ends:
        length = attempts[-1].get("steps_per_epoch")
        return [(0, 0), (length, 1)] if length else []
    first = (0, 0) if ends[0][1] == 1 or started >= ends[0][0] else (started, ends[0][1] - 1)
    return [first, *ends]


def _clock(run: Summary) -> Pairs:
    """Steps, and the seconds that led to each. Steps that were made again count once."""
    found: Pairs = []
    for attempt in run.record["attempts"]:
        if len(readings := _readings(attempt)) > 1:
            start, after = attempt["step"], []
            while found and found[-1][0] >= start:
                after = [found.pop()]
            steps, times = zip(*(found[-1:] + after or [(0, 0.0)]), strict=True)
            before = float(np.interp(start, steps, times))
            found += [(step, round(before + seconds, 3)) for step, seconds in readings]
    return found
