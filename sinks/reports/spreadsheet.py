"""Adds rows to a CSV file in the way that a spreadsheet last saved it."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from charset_normalizer import from_bytes

from sinks.support.text import escape_formula

MAX_BYTES = 20_000_000
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DECIMAL = re.compile(r"\s*[-+−]?\d*([.,])\d+([eE][-+]?\d+)?\s*%?\s*")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # Like 1,234: either kind of mark.

Record = tuple[list[str], str]
"""A row's cells, and its text exactly as it stands in the file, without the line's end."""


class AmbiguousTable(ValueError):
    """The table cannot be extended without guessing."""


def extend(old: bytes, rows: Sequence[Mapping[str, Any]]) -> bytes:
    """The file with `rows` added. Old cells keep their very text; new columns go on the right."""
    if len(old) > MAX_BYTES:
        raise AmbiguousTable(f"it is larger than {MAX_BYTES // 1_000_000} MB")
    # Left to judge how natural the text looks, it takes a short UTF-8 table with "€" for cp1252.
    # With a sample of one byte and no threshold, it picks the first encoding that fits every byte.
    decoded = from_bytes(
        old, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise AmbiguousTable("it is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV")
    encoding = "utf_8_sig" if decoded.bom and decoded.encoding == "utf_8" else decoded.encoding
    names = list(dict.fromkeys(name for row in rows for name in row))
    ending = re.search(r"\r\n|\n|\r", text)
    delimiter, records, top = _parse(text, names) if text.strip() else (",", [([], "")], 0)
    blank_end = []
    while len(records) > top + 1 and not any(cell.strip() for cell in records[-1][0]):
        blank_end.append(records.pop()[1])

    titles = [_key(cell) for cell in records[top][0]]
    if twice := [name for name in names if titles.count(_key(name)) > 1]:
        raise AmbiguousTable(f"it has two columns named {twice[0]!r}")
    for number, (cells, _) in enumerate(records[top + 1 :], top + 2):
        if any(cell.strip() for cell in cells[len(titles) :]):
            raise AmbiguousTable(f"row {number} has more cells than the header")
    added = [name for name in names if _key(name) not in titles]
    lines = [raw for _, raw in records]
    if added:
        lines[top] += delimiter * bool(titles) + _join(
            [escape_formula(name) for name in added], delimiter
        )
        titles += [_key(name) for name in added]
        for index, (cells, raw) in enumerate(records[top + 1 :], top + 1):
            lines[index] = raw + delimiter * (len(titles) - len(cells)) if raw else raw

    fractional = {_key(k) for row in rows for k, value in row.items() if isinstance(value, float)}
    mark = _decimal_mark(records[top + 1 :], titles, fractional, delimiter) if fractional else "."
    for row in rows:
        values = {_key(name): value for name, value in row.items()}
        lines.append(_join([_cell(values.get(title), mark) for title in titles], delimiter))
    newline = ending[0] if ending else "\n"
    text = newline.join([*lines, *blank_end]) + newline
    try:
        return text.encode(encoding)
    except UnicodeEncodeError:  # Windows-1252 cannot hold the new text. Excel reads this too.
        return text.encode("utf_8_sig", "backslashreplace")


def _key(title: str) -> str:
    return title.strip().removeprefix("'")


def _parse(text: str, names: list[str]) -> tuple[str, list[Record], int]:
    """The delimiter, the rows, and the header's index: where most of the new rows' names stand."""
    wanted, found, failure = {_key(name) for name in names}, [], None
    for delimiter in _DELIMITERS:
        try:
            records = _records(text, delimiter)
        except csv.Error as error:
            failure = failure or error
            continue
        scores = [len(wanted & {_key(cell) for cell in cells}) for cells, _ in records]
        found.append((max(scores), delimiter, records, scores))
    best = max((score for score, *_ in found), default=0)
    if best < 2:
        if not found or (failure and '"' in text):
            raise AmbiguousTable(f"its quotes do not pair up ({failure})")
        raise AmbiguousTable(
            f"no row of it is a header with columns like {names[:3]}, spelt just so"
        )
    (_, delimiter, records, scores), *rivals = [each for each in found if each[0] == best]
    if rivals:
        raise AmbiguousTable("its rows use more than one delimiter")
    if sum(score >= 2 for score in scores) > 1:
        raise AmbiguousTable("it has more than one header row")
    return delimiter, records, scores.index(best)


def _records(text: str, delimiter: str) -> list[Record]:
    lines = io.StringIO(text, newline="").readlines()
    reader, records, start = csv.reader(lines, delimiter=delimiter, strict=True), [], 0
    for cells in reader:
        records.append((cells, "".join(lines[start : reader.line_num]).rstrip("\r\n")))
        start = reader.line_num
    return records


def _decimal_mark(body: list[Record], titles: list[str], ours: set[str], delimiter: str) -> str:
    """The mark in the columns of `ours`, or if they show none, the mark in the other columns."""
    seen: dict[bool, dict[str, str]] = {True: {}, False: {}}
    for cells, _ in body:
        for title, cell in zip(titles, cells, strict=False):
            if (match := _DECIMAL.fullmatch(cell)) and not _THOUSANDS.fullmatch(cell):
                seen[title in ours].setdefault(match[1], cell)
    marks = seen[True] or seen[False]
    if len(marks) > 1:
        raise AmbiguousTable(
            f"it has both decimal points and decimal commas: {marks['.']} and {marks[',']}"
        )
    if not marks and delimiter == ";":
        raise AmbiguousTable(
            "it has semicolons, and no number that shows which decimal mark to use"
        )
    return next(iter(marks), ".")


def _cell(value: object, mark: str) -> str:
    if isinstance(value, Real) and not isinstance(value, bool):
        return escape_formula(str(value)) if value == -math.inf else str(value).replace(".", mark)
    return "" if value is None else escape_formula(str(value))


def _join(cells: list[str], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerow(cells)
    return text.getvalue().removesuffix("\r\n")
