"""The page about a run or about several: as one self-contained file, or empty for the server.

Never render it on a thread beside training: it holds the interpreter, which each torch call needs.
"""

import contextlib
import html
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from string import Template
from urllib.parse import quote

from trainbus._common import aio, files
from trainbus._common.files import CHECKPOINTS, LOG, REPORT, STEPS, StrPath, atomic_write, resolve
from trainbus._common.text import to_json
from trainbus.sinks.reports.curves import LogTail
from trainbus.sinks.reports.differences import differences
from trainbus.sinks.reports.page_data import Json, curve_of, damaged_entry, details_of, entry_of
from trainbus.sinks.reports.record import Record
from trainbus.sinks.reports.samples import items_for_a_page
from trainbus.sinks.reports.summary import Summary, overview, summarise
from trainbus.sinks.support.console import logger

SCRIPTS = (
    "elements numbers view source scale plot chart charts filter run_list records media run_page "
    "main"
)
"""The files in `page`, in the order in which they are joined into one module."""
PAGE_POINTS, LEAST_POINTS, MOST_POINTS = 100_000, 20, 4000
"""Of all curves in a saved page, and of each. A monitored one gets `MAIN_SHARE` times its share."""
MAIN_SHARE = 4
CLOSING_LOG_BYTES = 24_000_000
"""The report that `fit` waits for skims a longer log."""
MOST_COMPARED, MOST_COMPARED_BYTES = 100, 2e9
"""A saved page has the differences of each pair, up to so many runs and so much to read."""


def write_report(folder: StrPath, retries: bool = True) -> None:
    """`render_report` for the end of a run, which a picture must not fail."""
    arguments = folder, None, CLOSING_LOG_BYTES
    try:
        aio.retry(render_report, *arguments) if retries else render_report(*arguments)
    except Exception as error:
        logger.warning(
            "The report on %s was not written: %r. `trainbus report` tries again.", folder, error
        )


def withdraw_report(folder: Path) -> None:
    """When a run goes on. After a kill, its old page would still say that it had finished."""
    if (folder / REPORT).exists():
        words = (
            f"This run went on at {_now()}, and no report has been made since. To see it as it "
            "is now, run <code>trainbus report</code> or <code>trainbus serve</code> on its folder."
        )
        atomic_write(
            folder / REPORT, f"<!doctype html><title>No report yet</title><p>{words}".encode()
        )


def render_report(folder: StrPath, path: Path | None = None, log_bytes: float = math.inf) -> Path:
    """Render a run's page, by default into its folder, and return the path.

    A log of more than `log_bytes` is skimmed.
    """
    run = summarise(folder, LogTail(resolve(folder) / LOG, log_bytes))
    name, data = files.short_name_of_run(run.folder), _no_runs()
    _add(data, name, run, PAGE_POINTS, with_media=True)
    best_step = next((row["step"] for row in data["runs"][0]["bests"].values()), math.inf)
    data["items"] = items_for_a_page(run.folder, data["details"][name]["media"], best_step)
    plain = "\n".join(f"{title:<12} {text}" for title, text in overview(run, run.speed))
    atomic_write(path := path or run.folder / REPORT, page(name, data | {"lone": True}, plain))
    return path


def render_comparison(runs: Sequence[tuple[str, Path]], path: Path) -> Path:
    """One page for several runs, by name and folder. One that is damaged is marked."""
    data, readable = _no_runs(), {}
    for name, folder in runs:
        try:
            run = aio.retry(summarise, folder)
            _add(data, name, run, PAGE_POINTS // len(runs), with_media=False)
            readable[name] = folder, run.record
        except Exception as error:
            data["runs"].append(damaged_entry(error) | {"name": name, "version": 0})
        entry = data["runs"][-1]
        if os.path.exists(folder / REPORT):
            entry["report"] = "./" + quote(
                os.fsencode(os.path.relpath(folder / REPORT, path.parent))
            )
    for number, entry in enumerate(sorted(data["runs"], key=lambda each: each.get("began", "~"))):
        entry["number"] = number  # By age, so a run keeps its colour as others are added.
    data["differences"] = _differences_of_pairs(readable)
    plain = "\n".join(f"{each['name']}: {each['words']}" for each in data["runs"])
    atomic_write(path, page(f"{len(runs)} runs in {path.parent.name}", data, plain))
    return path


def _differences_of_pairs(runs: Mapping[str, tuple[Path, Record]]) -> Json:
    """What `trainbus diff` says, by the name of a run and that of a later one."""
    found: Json = {name: {} for name in runs}
    paths = (folder / CHECKPOINTS / STEPS for folder, _ in runs.values())
    size = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    if len(runs) <= MOST_COMPARED and size * (len(runs) - 1) <= MOST_COMPARED_BYTES:
        for one, other in itertools.combinations(runs, 2):
            (folder, record), (other_folder, other_record) = runs[one], runs[other]
            folders, records = (folder, other_folder), (record, other_record)
            with contextlib.suppress(OSError, ValueError):  # The page then names the command.
                found[one][other] = differences(folders, records)[0]
    return found


def _no_runs() -> Json:
    return {"runs": [], "details": {}, "curves": {}, "items": {}}


def _add(data: Json, name: str, run: Summary, points: int, with_media: bool) -> None:
    """Only thinned curves are kept, so that a hundred long runs fit in memory."""
    entry, main = entry_of(run), {"train/loss", *run.monitors}
    share = _share_of(points, (len(run.curves[each].steps) for each in entry["metrics"]))
    most = {x: min(share * (MAIN_SHARE if x in main else 1), MOST_POINTS) for x in entry["metrics"]}
    data["curves"][name] = {metric: curve_of(run, metric, most[metric]) for metric in most}
    data["details"][name] = details_of(run, with_media)
    began = run.record["attempts"][0]["started"]
    data["runs"].append(entry | {"name": name, "number": 0, "version": 0, "began": began})


def _share_of(points: int, lengths: Iterable[int]) -> int:
    """How many points each of the long curves may have, if the short ones keep all theirs."""
    left = sorted(lengths, reverse=True)
    while left and left[-1] <= points / len(left):
        points -= left.pop()
    return max(points // len(left), LEAST_POINTS) if left else MOST_POINTS


def page(title: str, data: Json, plain: str = "") -> bytes:
    """`plain` is for a reader without JavaScript."""
    folder = Path(__file__).with_name("page")
    filled = Template((folder / "page.html").read_text("utf-8")).substitute(
        title=html.escape(title),
        made=f"Made {_now()}",
        plain=html.escape(plain),
        style=(folder / "style.css").read_text("utf-8"),
        script="\n".join((folder / f"{name}.js").read_text("utf-8") for name in SCRIPTS.split()),
        data=to_json(data, compact=True).decode().replace("<", "\\u003c"),
    )
    return filled.encode(errors="backslashreplace")


def _now() -> str:
    return datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
