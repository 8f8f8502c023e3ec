"""A run's logged images, text and tables, and its validations' records, as the page takes them."""

import base64
import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, TypedDict
from urllib.parse import unquote

from trainbus._common.files import MEDIA, PREDICTIONS
from trainbus._common.text import to_json

_MEDIA = re.compile(r"(.*)-step(\d+)\.(png|txt|json)")
_PREDICTIONS = re.compile(r"(.*)-epoch\d+-step(\d+)\.json")
PAGE_BYTES, ITEM_BYTES = 3_000_000, 300_000
"""What a saved page holds of all these, and of one text or table that is no matrix."""


class Found(NamedTuple):
    name: str
    step: int
    path: Path


class Moment(TypedDict):
    step: int
    file: str
    """From the run's folder."""
    stamp: str
    """It changes when a step that is made again rewrites the file."""


class Series(TypedDict):
    id: str
    name: str
    moments: list[Moment]


class Item(TypedDict, total=False):
    image: str
    text: str
    columns: list[str]
    rows: list[list[object]]
    matrix: bool
    cut: str
    problem: str


def _matching(folder: Path, pattern: re.Pattern[str]) -> Iterator[Found]:
    for name in sorted(os.listdir(folder)) if folder.is_dir() else ():
        if match := pattern.fullmatch(name):
            yield Found(unquote(match[1]), int(match[2]), folder / name)


def media_files(folder: Path) -> Iterator[Found]:
    return _matching(folder, _MEDIA)


def file_of(run: Path, file: str) -> Path | None:
    """The path of a moment's file. None for any other file, and for a link."""
    folder, _, name = file.partition("/")
    pattern = {MEDIA: _MEDIA, PREDICTIONS: _PREDICTIONS}.get(folder)
    if pattern is None or not pattern.fullmatch(name) or Path(name).name != name:
        return None
    path = run / folder / name
    return path if path.is_file() and not path.is_symlink() else None


def series_in(run: Path) -> list[Series]:
    found: dict[tuple[str, str], list[Moment]] = defaultdict(list)
    for name, step, path in (
        *media_files(run / MEDIA),
        *_matching(run / PREDICTIONS, _PREDICTIONS),
    ):
        try:
            stamp = str(path.lstat().st_mtime_ns)
        except FileNotFoundError:  # A roll-back has just removed it.
            continue
        folder = path.parent.name
        found[folder, name].append({"step": step, "file": f"{folder}/{path.name}", "stamp": stamp})
    return [
        {
            "id": f"{folder}/{name}",
            "name": name if folder == MEDIA else f"{name}: the records of each sample",
            "moments": sorted(moments, key=lambda each: each["step"]),
        }
        for (folder, name), moments in found.items()
    ]


def read_item(path: Path, most_bytes: int | None = None) -> Item:
    try:
        data = path.read_bytes()
        if path.suffix == ".png":
            return {"image": "data:image/png;base64," + base64.b64encode(data).decode()}
        if path.suffix == ".json":
            return _table(json.loads(data), path.parent.name == MEDIA, most_bytes, len(data))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        return {"problem": f"{type(error).__name__}: {error}"}
    text = data.decode(errors="replace")
    if most_bytes and len(text) > most_bytes:
        return {
            "text": text[:most_bytes],
            "cut": f"This is {most_bytes:,} of {len(text):,} characters.",
        }
    return {"text": text}


def _table(
    records: list[dict[str, object]], may_be_matrix: bool, most_bytes: int | None, size: int
) -> Item:
    columns = list(dict.fromkeys(column for record in records for column in record))
    rows = [[record.get(column) for column in columns] for record in records]
    is_numbered = may_be_matrix and columns == list(map(str, range(len(columns) or 1)))
    if is_numbered and all(_is_number(cell) for row in rows for cell in row):
        rounded = [
            [float(f"{x:.4g}") if type(x) is float and x % 1 else x for x in row] for row in rows
        ]
        return {"columns": columns, "rows": rounded, "matrix": True}
    if most_bytes and size > most_bytes and len(rows) > 1:
        kept = max(len(rows) * most_bytes // size, 1)
        return {
            "columns": columns,
            "rows": rows[:kept],
            "cut": f"These are {kept:,} of {len(rows):,} rows.",
        }
    return {"columns": columns, "rows": rows}


def _is_number(cell: object) -> bool:
    return isinstance(cell, int | float) or cell in ("nan", "inf", "-inf")


def items_for_a_page(run: Path, series: Sequence[Series], best_step: float) -> dict[str, Item]:
    """As many as fit: of each name the best step, the last and the first, and then ever more."""
    items: dict[str, Item] = {}
    room, misses = PAGE_BYTES, 0
    turns = zip_longest(*(_by_importance(each["moments"], best_step) for each in series))
    for moment in (each for turn in turns for each in turn if each):
        if misses > 2 * len(series):
            break
        path = file_of(run, moment["file"])
        item = read_item(path, ITEM_BYTES) if path else Item(problem="it is a link, or is gone")
        if (size := len(to_json(item))) <= room:
            items[moment["file"]], room = item, room - size
        else:
            misses += 1
    return items


def _by_importance(moments: Sequence[Moment], best_step: float) -> list[Moment]:
    last = len(moments) - 1
    order = [max((n for n, x in enumerate(moments) if x["step"] <= best_step), default=0), last, 0]
    gaps = deque([(0, last)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            order.append(middle := (low + high) // 2)
            gaps += (low, middle), (middle, high)
    return [moments[n] for n in dict.fromkeys(order)]
