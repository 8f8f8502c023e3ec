"""A run's logged images, text and tables, and its validations' records, as the page takes them."""

import base64
import contextlib
import json
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, TypedDict
from urllib.parse import unquote

from trainbus._common.files import MEDIA, PREDICTIONS
from trainbus._common.text import to_json

_MEDIA = re.compile(r"(.*)-step(\d+)\.(png|txt|json)")
_PREDICTIONS = re.compile(r"(.*)-epoch\d+-step(\d+)\.json")
PAGE_BYTES, ITEM_BYTES = 3_000_000, 300_000
"""What a saved page holds of all these, and of one text or table that is no matrix."""
_BETWEEN_RECORDS = re.compile(r"\s*[\[,]\s*")


def exact(number: int | str) -> int | str:
    """A whole number, or its digits if JavaScript would round it."""
    return int(number) if abs(int(number)) <= 2**53 else str(number)


EXACT_JSON = json.JSONDecoder(parse_int=exact)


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
    size: int


class Series(TypedDict):
    id: str
    name: str
    moments: list[Moment]


class Item(TypedDict, total=False):
    image: str
    text: str
    columns: list[str]
    rows: list[list[object]]
    names: list[str]
    """What tells the rows apart from step to step: their `id`, or else their number."""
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
            status = path.lstat()
        except FileNotFoundError:  # A roll-back has just removed it.
            continue
        folder = path.parent.name
        file, stamp = f"{folder}/{path.name}", str(status.st_mtime_ns)
        found[folder, name].append(Moment(step=step, file=file, stamp=stamp, size=status.st_size))
    return [
        {
            "id": f"{folder}/{name}",
            "name": name if folder == MEDIA else f"{name}: the records of each sample",
            "moments": sorted(moments, key=lambda each: each["step"]),
        }
        for (folder, name), moments in found.items()
    ]


def read_item(path: Path, most_bytes: int | None = None) -> Item:
    """What a file shows. With `most_bytes`, only the start of a long text or table is read."""
    try:
        if path.suffix == ".png":
            return {
                "image": "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
            }
        with path.open("rb") as file:
            data, size = file.read(most_bytes), os.fstat(file.fileno()).st_size
        text, is_cut = data.decode("utf-8-sig", "replace"), len(data) < size
        share = f"the first {len(data):,} of the file's {size:,} bytes"
        if path.suffix == ".txt":
            return {"text": text, "cut": f"This is {share}."} if is_cut else {"text": text}
        records = list(_first_records(text)) if is_cut else EXACT_JSON.decode(text)
        item = _table(records, may_be_matrix=path.parent.name == MEDIA)
        if is_cut and item.get("matrix") and size <= 8 * PAGE_BYTES:  # Rounded, it may still fit.
            return read_item(path)
        if is_cut:
            item["cut"] = f"These {len(records):,} rows are {share}."
        return item
    except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
        return {"problem": f"{type(error).__name__}: {error}"}


def _first_records(text: str) -> Iterator[dict[str, object]]:
    """The whole records at the start of a JSON list that is cut off."""
    place = 0
    with contextlib.suppress(ValueError):
        while gap := _BETWEEN_RECORDS.match(text, place):
            record, place = EXACT_JSON.raw_decode(text, gap.end())
            yield record


def _table(records: list[dict[str, object]], may_be_matrix: bool) -> Item:
    columns = list(dict.fromkeys(column for record in records for column in record))
    rows = [[record.get(column) for column in columns] for record in records]
    is_numbered = may_be_matrix and columns == list(map(str, range(len(columns) or 1)))
    if is_numbered and all(_is_number(cell) for row in rows for cell in row):
        rounded = [
            [float(f"{x:.6g}") if type(x) is float and x % 1 else x for x in row] for row in rows
        ]
        return {"columns": columns, "rows": rounded, "matrix": True}
    names = [str(record["id"]) for record in records if "id" in record]
    if len(set(names)) == len(rows):
        return {"columns": columns, "rows": rows, "names": names}
    return {"columns": columns, "rows": rows}


def only_sample(item: Item, name: str) -> Item:
    """A table cut down to the row with that name, if it has one."""
    if "rows" not in item:
        return item
    names = item.get("names") or map(str, range(1, len(item["rows"]) + 1))
    rows = [row for each, row in zip(names, item["rows"], strict=True) if each == name]
    return {"columns": item["columns"], "rows": rows, "names": [name] * len(rows)}


def _is_number(cell: object) -> bool:
    return isinstance(cell, int | float) or cell in ("nan", "inf", "-inf")


def items_for_a_page(run: Path, series: Sequence[Series], best_step: float) -> dict[str, Item]:
    """As many as fit: of each name the best step, the last and the first, and then ever more.

    The names share the room by bytes, so that large images do not crowd out the rest.
    """
    turns = []
    for each in series:
        moments = _by_importance(each["moments"], best_step)
        for moment, used in zip(moments, accumulate(map(_bytes_of, moments)), strict=True):
            goes_first = moment is moments[0] and used <= PAGE_BYTES / 2
            turns.append((not goes_first, used, each["id"], moment))
    items: dict[str, Item] = {}
    room, full = PAGE_BYTES, set()
    for _, _, name, moment in sorted(turns, key=lambda turn: turn[:2]):
        if name in full or _bytes_of(moment) > room:
            continue
        path = file_of(run, moment["file"])
        item = read_item(path, ITEM_BYTES) if path else Item(problem="it is a link, or is gone")
        if (size := len(to_json(item, compact=True))) <= room:
            items[moment["file"]], room = item, room - size
        else:
            full.add(name)
    return items


def _bytes_of(moment: Moment) -> int:
    """About how much of a page it takes."""
    is_image = moment["file"].endswith(".png")
    return moment["size"] * 4 // 3 if is_image else min(moment["size"], ITEM_BYTES)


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
