"""One self-contained HTML page about a run, or about several. The page draws its own curves.

Never render it on a thread beside training: it holds the interpreter, which each torch call needs.
"""

import base64
import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from sinks.logs.windows import is_rate
from sinks.reports.comparison import Comparison, as_text
from sinks.reports.media import read_media
from sinks.reports.summary import Curve, Summary, summarise, thinned
from sinks.support import aio
from sinks.support.console import logger
from sinks.support.files import MEDIA, PREDICTIONS, REPORT, StrPath, atomic_write

MAX_CHARTS = 24
MAX_POINTS, POINTS_IN_A_CHART = 4000, 40_000
"""Of one curve, and of all the runs' curves in one chart."""
SAMPLES, MOMENTS = 4, 6

Lines = dict[str, list[dict[str, Any]]]
"""For each chart's title, its lines as the page's script takes them."""


def write_report(folder: StrPath) -> None:
    """`render_report` for the end of a run, which a picture must not fail."""
    try:
        aio.retry(render_report, folder)
    except Exception as error:
        logger.warning(
            "The report on %s was not written: %r. `trainbus report` tries again.", folder, error
        )


def render_report(folder: StrPath, path: Path | None = None) -> Path:
    """Render a run's page, by default into its folder, and return the path."""
    run = summarise(folder)
    attempts, spent = run.record["attempts"], run.time
    setup = {"command": attempts[-1]["command"], **attempts[-1]["versions"]}
    setup["started"] = ", ".join(attempt["started"] for attempt in attempts[-5:])
    lines: Lines = defaultdict(list)
    for name, curve in run.curves.items():
        same_chart = lines["learning rate" if is_rate(name) else name.partition("/")[2] or name]
        same_chart.append(_line(name, len(same_chart), curve, run.bests.get(name), name))
    return _render(
        "report.html.jinja",
        path or run.folder / REPORT,
        _charts(lines, _marks(run, "")),
        title=run.folder.name,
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
    )


def render_comparison(runs: Iterable[tuple[str, Summary]], path: Path) -> Path:
    """One page with the runs' curves laid over each other, and the settings that differ."""
    table, marks, lines = Comparison(), [], defaultdict(list)
    for number, (label, run) in enumerate(runs):
        table.add(label, run)
        marks += [{**mark, "colour": number} for mark in _marks(run, f"{label}: ")]
        for name, curve in run.curves.items():
            lines[name].append(_line(label, number, curve, run.bests.get(name), name))
    header, *rows = as_text(table.rows())
    data = _charts(lines, marks)
    return _render(
        "comparison.html.jinja", path, data, title=f"{len(rows)} runs", header=header, rows=rows
    )


def _render(template: str, path: Path, data: dict[str, Any], **values: object) -> Path:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("sinks", "reports/page"), autoescape=True, trim_blocks=True
    )
    page = templates.get_template(template).render(data=data, **values)
    atomic_write(path, page.encode(errors="backslashreplace"))
    return path


def _sizes(paths: Iterable[Path]) -> Iterator[tuple[str, str]]:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # A live run has just pruned it.
            files = [path, *path.parent.glob(f"{path.stem}.*.shards/*")]
            yield path.name, f"{sum(file.stat().st_size for file in files) / 1e6:,.2f}"


def _line(
    label: str, colour: int, curve: Curve, best: dict[str, float] | None, name: str
) -> dict[str, Any]:
    star = [best["step"], best[name]] if best and math.isfinite(best[name]) else None
    return {"label": label, "colour": colour, "best": star, "curve": thinned(curve, MAX_POINTS)}


def _marks(run: Summary, prefix: str) -> list[dict[str, Any]]:
    """What was done to a run. A roll-back is marked where its batches were passed over."""
    marks = [(step, "resume", f"resumed, {words}") for step, words in run.resumes]
    for entry in run.record.get("changes", ()):
        marks.append((entry["details"].get("first", entry["step"]), entry["kind"], entry["text"]))
    return [{"step": step, "kind": kind, "text": prefix + text} for step, kind, text in marks]


def _charts(lines: Lines, marks: list[dict[str, Any]]) -> dict[str, Any]:
    titles = sorted(lines, key=lambda title: is_rate(title) or title == "learning rate")
    for title in titles[:MAX_CHARTS]:
        most = max(POINTS_IN_A_CHART // len(lines[title]), 100)
        for line in lines[title]:
            steps, values = thinned(line.pop("curve"), most)
            line["steps"] = steps.tolist()
            line["values"] = [float(f"{x:.6g}") if math.isfinite(x) else None for x in values]
    charts = [{"title": title, "lines": lines[title]} for title in titles[:MAX_CHARTS]]
    return {"charts": charts, "marks": marks, "undrawn": len(titles) - len(charts)}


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
