"""One self-contained HTML page about a run. Never call this beside training: it is all Python."""

import base64
import html
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sinks.reports.summary import PREDICTIONS, REPORT, Curve, Summary, summarise
from sinks.support import checks
from sinks.support.files import StrPath, committed

MAX_CHARTS, MAX_POINTS = 24, 600
SAMPLES, MOMENTS = 4, 6

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; max-width: 70rem; margin: 2rem auto;
  padding: 0 1rem }
h1 { margin-bottom: 0 } h2 { margin: 1.6rem 0 .4rem; font-size: 1.15rem }
h3 { margin: 1rem 0 0; font-size: 1rem; color: #5a6675 }
table { border-collapse: collapse } img { width: 22.5rem; max-width: 100% }
th, td { text-align: left; vertical-align: top; padding: .2rem 1.2rem .2rem 0;
  border-bottom: 1px solid #dde2e8; overflow-wrap: anywhere; white-space: pre-wrap }
"""


def write_report(folder: StrPath) -> Path:
    run = summarise(folder)
    with committed(run.folder / REPORT) as partial:
        partial.write_bytes(_page(run).encode(errors="backslashreplace"))
    return run.folder / REPORT


def _page(run: Summary) -> str:
    attempts, waits = run.record["attempts"], run.waits
    total = sum(waits.values()) or 1.0
    reason = f": {run.ending['reason']}" if run.ending else ""
    setup = {"command": attempts[-1]["command"], **attempts[-1]["versions"]}
    setup["started"] = ", ".join(each["started"] for each in attempts[-5:])
    sections = {
        "Bests": _table(
            ("metric", "value", "epoch", "step"),
            [(k, f"{b['value']:.5g}", b["epoch"], b["step"]) for k, b in run.bests.items()],
        ),
        "Curves": _charts(run),
        "Samples": _samples(run.folder / PREDICTIONS),
        "Where the time went": _table(
            ("on", "seconds", "share"),
            [(k, f"{s:.2f}", f"{s / total:.1%}") for k, s in waits.items() if s / total >= 0.001],
        ),
        "Checkpoints": _table(("file", "MB"), _sizes(run.checkpoints)),
        "Config": _table(("name", "value"), attempts[-1]["config"].items()),
        "Setup": _table(("name", "value"), setup.items()),
    }
    title = html.escape(run.folder.name)
    state = html.escape(
        f"{run.status.capitalize()} at step {run.step:,}, epoch {run.epoch}{reason}"
    )
    body = "".join(f"<h2>{name}</h2>\n{part}\n" for name, part in sections.items() if part)
    return (
        f'<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>{title}</title>\n'
        '<meta name="viewport" content="width=device-width">'
        f"<style>{_STYLE}</style>\n<h1>{title}</h1><p>{state}</p>\n{body}</html>\n"
    )


def _sizes(paths: Iterable[Path]) -> list[tuple[str, str]]:
    sizes = []
    for path in paths:
        try:
            files = [path, *path.parent.glob(f"{path.stem}.*.shards/*")]
            sizes.append((path.name, f"{sum(each.stat().st_size for each in files) / 1e6:,.2f}"))
        except FileNotFoundError:  # A live run has just pruned it.
            continue
    return sizes


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(str(c))}</{tag}>" for c in cells) + "</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f"<table>{line('th', header)}{body}</table>" if body else ""


def _charts(run: Summary) -> str:
    try:
        figures = checks.optional("matplotlib.figure", "report")
    except ImportError as error:
        return f"<p>{html.escape(str(error))}, then run <code>trainbus report</code>.</p>"
    groups: dict[str, dict[str, Curve]] = defaultdict(dict)
    for name, curve in run.curves.items():
        split, _, metric = name.partition("/")
        groups["learning rate" if split == "lr" else metric][name] = curve
    titles = sorted(groups, key=lambda title: title == "learning rate")
    more = f"<p>And {len(titles) - MAX_CHARTS} more in the log.</p>" * (len(titles) > MAX_CHARTS)
    return "".join(_chart(figures, t, groups[t], run) for t in titles[:MAX_CHARTS]) + more


def _chart(figures: Any, title: str, curves: dict[str, Curve], run: Summary) -> str:
    figure = figures.Figure(figsize=(4.4, 2.9))
    axes = figure.add_axes((0.17, 0.16, 0.8, 0.73))
    lines = []
    for name, curve in curves.items():
        steps, values = _thinned(curve)
        lines += axes.plot(steps, values, marker="." if len(steps) < 40 else None, linewidth=1.3)
        if best := run.bests.get(name):
            axes.plot(best["step"], best["value"], "*", color="#c0392b", markersize=11)
    axes.set_title(title, parse_math=False, fontsize=11)
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.locator_params(axis="x", nbins=5)
    for text in axes.legend(lines, [f" {name}" for name in curves], fontsize=8).get_texts():
        text.set_parse_math(False)
    image = io.BytesIO()
    with checks.optional("matplotlib", "report").rc_context({"svg.fonttype": "none"}):
        figure.savefig(image, format="svg")
    data = base64.b64encode(image.getvalue()).decode()
    return f'<img alt="{html.escape(title)}" src="data:image/svg+xml;base64,{data}">'


def _thinned(curve: Curve) -> tuple[Any, Any]:
    """At most MAX_POINTS points, each the mean of a stretch of the curve."""
    steps, values = np.array(curve[0]), np.array(curve[1])
    starts = np.unique(np.linspace(0, len(steps), MAX_POINTS, endpoint=False).astype(int))
    ends = np.append(starts[1:], len(steps))
    with np.errstate(invalid="ignore", over="ignore"):
        return steps[ends - 1], np.add.reduceat(values, starts) / (ends - starts)


def _samples(folder: Path) -> str:
    """For the first few samples of each split, their records at several moments of the run."""
    splits: dict[str, list[tuple[int, int, Path]]] = defaultdict(list)
    for path in folder.glob("*.json"):
        if match := re.fullmatch(r"(.*)-epoch(\d+)-step(\d+)", path.stem):
            splits[match[1]].append((int(match[3]), int(match[2]), path))
    parts = []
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
            rows = [[str(each.get(name, ""))[:500] for name in fields] for each in history]
            parts.append(f"<h3>{html.escape(f'{split}: {key}')}</h3>{_table(fields, rows)}")
    return "".join(parts)
