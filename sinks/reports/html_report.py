"""One self-contained HTML page about a run.

Never render it on a thread beside training: it holds the interpreter, which each torch call needs.
"""

import base64
import contextlib
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from sinks.logs.windows import is_rate
from sinks.reports.media import read_media
from sinks.reports.summary import Curve, Summary, summarise
from sinks.support import aio, checks
from sinks.support.console import logger
from sinks.support.files import StrPath, atomic_write
from sinks.support.layout import MEDIA, PREDICTIONS, REPORT
from sinks.support.text import printable

MAX_CHARTS, MAX_POINTS = 24, 600
SAMPLES, MOMENTS = 4, 6
MAX_DRAWN = 1e100
"""Larger values are drawn in a larger unit, since matplotlib overflows near the float limit."""


def write_report(folder: StrPath) -> None:
    """`render_report` for the end of a run, which a picture must not fail."""
    try:
        aio.retry(render_report, folder)
    except Exception as error:
        logger.warning(
            "The report on %s was not written: %r. `trainbus report` tries again.", folder, error
        )


def render_report(folder: StrPath) -> Path:
    """Render `report.html` into a run folder, and return its path."""
    run = summarise(folder)
    attempts, spent = run.record["attempts"], run.time
    setup = {"command": attempts[-1]["command"], **attempts[-1]["versions"]}
    setup["started"] = ", ".join(attempt["started"] for attempt in attempts[-5:])
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("sinks", "reports"), autoescape=True, trim_blocks=True
    )
    page = templates.get_template("report.html.jinja").render(
        run=run,
        bests=[(k, f"{row[k]:.5g}", row["epoch"], row["step"]) for k, row in run.bests.items()],
        samples=list(_samples(run.folder / PREDICTIONS)),
        media=read_media(run.folder / MEDIA, MOMENTS),
        base64=lambda data: base64.b64encode(data).decode(),
        scores=[(name, f"{value:.5g}") for name, value in run.scores.items()],
        spent=spent,
        losses=[(k, f"{s:.2f}", f"{s / spent.total:.1%}") for k, s in spent.causes(0.001).items()],
        sizes=list(_sizes(run.checkpoints)),
        setup=setup,
        **_charts(run),
    )
    atomic_write(run.folder / REPORT, page.encode(errors="backslashreplace"))
    return run.folder / REPORT


def _sizes(paths: Iterable[Path]) -> Iterator[tuple[str, str]]:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # A live run has just pruned it.
            files = [path, *path.parent.glob(f"{path.stem}.*.shards/*")]
            yield path.name, f"{sum(file.stat().st_size for file in files) / 1e6:,.2f}"


def _charts(run: Summary) -> dict[str, object]:
    """The template's values for the curves: a chart for each metric, a line for each split."""
    try:
        figures = checks.optional("matplotlib.figure", "report")
    except ImportError as error:
        return {"missing": error}
    groups: dict[str, dict[str, Curve]] = defaultdict(dict)
    for name, curve in run.curves.items():
        groups["learning rate" if is_rate(name) else name.partition("/")[2] or name][name] = curve
    titles = sorted(groups, key=lambda title: title == "learning rate")
    charts = [(title, _chart(figures, title, groups[title], run)) for title in titles[:MAX_CHARTS]]
    return {"charts": charts, "undrawn": len(titles) - len(charts)}


def _chart(figures: ModuleType, title: str, curves: dict[str, Curve], run: Summary) -> str:
    """An SVG image, in base64."""
    figure = figures.Figure(figsize=(4.4, 2.9))
    axes = figure.add_axes((0.17, 0.16, 0.8, 0.73))
    lines = []
    sizes = np.abs(np.concatenate([values for _, values in curves.values()]))
    largest, unit = sizes[np.isfinite(sizes)].max(initial=0), 1.0
    if largest > MAX_DRAWN:
        unit = 10.0 ** int(np.log10(largest))
        title = f"{title} (× {unit:.0e})"
    for name, curve in curves.items():
        steps, values = _thinned(curve, unit)
        lines += axes.plot(steps, values, marker="." if len(steps) < 40 else None, linewidth=1.3)
        if best := run.bests.get(name):
            axes.plot(best["step"], best[name] / unit, "*", color="#c0392b", markersize=11)
    axes.set_title(printable(title), parse_math=False, fontsize=11)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.locator_params(axis="x", nbins=5)
    for text in axes.legend(
        lines, [f" {printable(name)}" for name in curves], fontsize=8
    ).get_texts():
        text.set_parse_math(False)
    image = io.BytesIO()
    with checks.optional("matplotlib", "report").rc_context({"svg.fonttype": "none"}):
        figure.savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()


def _thinned(curve: Curve, unit: float = 1.0) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """At most MAX_POINTS points, each the mean of a stretch of the curve."""
    steps, values = np.array(curve[0]), np.array(curve[1]) / unit
    starts = np.unique(np.linspace(0, len(steps), MAX_POINTS, endpoint=False).astype(int))
    ends = np.append(starts[1:], len(steps))
    with np.errstate(invalid="ignore", over="ignore"):
        return steps[ends - 1], np.add.reduceat(values, starts) / (ends - starts)


def _samples(folder: Path) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """For the first few samples of each split, their records at several moments of the run."""
    splits: dict[str, list[tuple[int, int, Path]]] = defaultdict(list)
    for path in folder.glob("*.json"):
        if match := re.fullmatch(r"(.*)-epoch(\d+)-step(\d+)", path.stem):
            splits[match[1]].append((int(match[3]), int(match[2]), path))
    for split, files in sorted(splits.items()):
        files.sort()
        picks = np.unique(np.linspace(0, len(files) - 1, MOMENTS).round().astype(int))
        histories: dict[str, list[dict[str, Any]]] = {}
        for step, epoch, path in (files[index] for index in picks):
            for place, record in enumerate(json.loads(path.read_bytes())):
                key = str(record.get("id", place))
                if key in histories or len(histories) < SAMPLES:
                    histories.setdefault(key, []).append({"epoch": epoch, "step": step, **record})
        for key, history in histories.items():
            fields = [name for name in history[0] if name != "id"]
            rows = [[str(entry.get(name, ""))[:500] for name in fields] for entry in history]
            yield f"{split}: {key}", fields, rows
