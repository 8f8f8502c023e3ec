"""The shell's end of `trainbus profile`: it reads the trace, so that the run need not.

The run marks each fetch and each call of the step. Here each call is divided into forward, backward
and update, by where torch itself has recorded autograd and the optimizers.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainbus._common.files import PROFILES, atomic_write
from trainbus._common.text import printable
from trainbus.sinks.support.console import table_lines

RANGES = {"opening": "data", "loading": "data", "stepping": "step", "voting": "ranks"}
"""The range that the run marks for a phase of the heartbeat."""
MARKS = {"autograd::engine::evaluate_function": "backward", "Optimizer.step#": "update"}
OPERATORS = 10


class Span(NamedTuple):
    start: float
    end: float
    """Both are in microseconds."""
    name: str
    category: str
    thread: tuple[object, object]


def trace_path(run_folder: Path, first_step: int) -> Path:
    return run_folder / PROFILES / f"step{first_step}.json"


def add_ranges_and_describe(path: Path) -> list[str]:
    """Add the parts of each step to the trace. Returns the largest costs, as lines."""
    trace = json.loads(path.read_bytes())
    spans = [
        Span(x["ts"], x["ts"] + x["dur"], x["name"], x.get("cat", ""), (x["pid"], x["tid"]))
        for x in trace["traceEvents"]
        if x.get("ph") == "X" and x.get("cat") in ("user_annotation", "cpu_op", "kernel")
    ]
    spans.sort(key=lambda span: (span.start, -span.end))
    marked = [x for x in spans if x.category == "user_annotation" and x.name in RANGES.values()]
    marks = [(x, kind) for x in spans for start, kind in MARKS.items() if x.name.startswith(start)]
    parts = [part for step in marked if step.name == "step" for part in _parts_of(step, marks)]
    for start, end, name, category, (pid, tid) in parts:
        where = {"pid": pid, "tid": tid, "ts": start, "dur": end - start}
        trace["traceEvents"].append({"ph": "X", "cat": category, "name": name, **where})
    atomic_write(path, json.dumps(trace).encode())

    ranges = dict.fromkeys(("data", "forward", "backward", "update"), 0.0)
    for span in [*parts, *(each for each in marked if each.name != "step")]:
        ranges[span.name] = ranges.get(span.name, 0.0) + span.end - span.start
    steps, total = trace["trainbus_steps"], sum(ranges.values()) or 1.0
    operators = sorted(_own_times(spans).items(), key=lambda item: -item[1])[:OPERATORS]

    def rows(title: str, times: list[tuple[str, float]]) -> list[list[str]]:
        cells = [[name[:70], f"{t / steps / 1e3:,.3f}", f"{t / total:.0%}"] for name, t in times]
        return [["", "", ""], [title, "ms a step", "share"], *cells]

    table = rows("range", list(ranges.items())) + rows("operator", operators)
    return [
        f"Recorded {steps:,} step{'s' * (steps != 1)} in {printable(path)}",
        *table_lines(table),
    ]


def _parts_of(step: Span, marks: list[tuple[Span, str]]) -> Iterator[Span]:
    """Divide a step into parts. The update starts where backward ends, so it includes clipping."""
    inside = [mark for mark in marks if step.start <= mark[0].start < step.end]
    starts: list[tuple[float, str]] = [(step.start, "forward")]
    last_end = step.start
    for kind, group in itertools.groupby(inside, key=lambda mark: mark[1]):
        spans = [span for span, _ in group]
        if starts[-1][1] == "update":  # A second model's turn, as in a GAN.
            starts.append((last_end, "forward"))
        starts.append((last_end if starts[-1][1] == "backward" else spans[0].start, kind))
        last_end = min(max(span.end for span in spans), step.end)
    for (start, name), (end, _) in itertools.pairwise([*starts, (step.end, "")]):
        yield step._replace(start=start, end=end, name=name)


def _own_times(spans: list[Span]) -> dict[str, float]:
    """Each operator's time, without that of the operators which it called."""
    times: dict[str, float] = defaultdict(float)
    callers: dict[object, list[Span]] = defaultdict(list)
    for span in (each for each in spans if each.category != "user_annotation"):
        stack = callers[span.thread]
        while stack and stack[-1].end <= span.start:
            stack.pop()
        times[span.name] += span.end - span.start
        if stack:
            times[stack[-1].name] -= span.end - span.start
        stack.append(span)
    return times
