"""Adds rows to a CSV file in the way that a spreadsheet last saved it."""

import csv
import io
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from numbers import Real
from typing import Any, NamedTuple

from charset_normalizer import from_bytes

from trainbus._common.text import as_text, escape_formula

MAX_BYTES = 20_000_000
_DELIMITERS = ",;\t|"
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DECIMAL = re.compile(r"\s*[-+−]?\d*([.,])\d+([eE][-+]?\d+)?\s*%?\s*")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # Like 1,234: either kind of mark.


class Record(NamedTuple):
    cells: list[str]
    text: str
    """Exactly as it stands in the file, without the line's end."""


class AmbiguousTable(ValueError):
    """The table cannot be extended without guessing."""


class Sheet:
    """A CSV file as it was saved. Old cells keep their very text; new columns go on the right.

    Its header is the first row that has two or more of `names`.
    """

    def __init__(self, data: bytes, names: Sequence[str]) -> None:
        text, self._encoding = _decode(data)
        ending = re.search(r"\r\n|\n|\r", text)
        self._newline, self.ended = ending[0] if ending else "\n", text.endswith(("\r", "\n"))
        self._delimiter, records, top = (
            _parse(text, names) if text.strip() else (",", [Record([], "")], 0)
        )
        self._above = [record.text for record in records[:top]]
        self.titles, self._header = records[top]
        self.body = records[top + 1 :]
        self.blank_end: list[str] = []
        self.mark = "."
        while self.body and not "".join(self.body[-1].cells).strip():
            self.blank_end.insert(0, self.body.pop().text)
            self.ended = True
        for number, (cells, _) in enumerate(self.body, top + 2):
            if "".join(cells[len(self.titles) :]).strip():
                raise AmbiguousTable(f"row {number} has more cells than the header")

    def add_columns(self, names: Sequence[str]) -> None:
        added, delimiter = [_cell(name, self.mark) for name in names], self._delimiter
        if added:
            self._header += delimiter * bool(self.titles) + _join(added, delimiter)
            self.titles = [*self.titles, *added]
            for index, (cells, text) in enumerate(self.body):
                blanks = len(self.titles) - len(cells) if text else 0
                self.body[index] = Record(cells + [""] * blanks, text + delimiter * blanks)

    def find_mark(self, ours: Iterable[str], default: str | None = None) -> None:
        """Take the decimal mark of the columns `ours`, or if they show none, of the others."""
        columns = set(find_columns(self.titles, ours).values())
        seen: dict[bool, dict[str, str]] = {True: {}, False: {}}
        for cells, _ in self.body:
            for column, cell in enumerate(cells):
                if (match := _DECIMAL.fullmatch(cell)) and not _THOUSANDS.fullmatch(cell):
                    seen[column in columns].setdefault(match[1], cell)
        marks = seen[True] or seen[False]
        if len(marks) > 1:
            raise AmbiguousTable(
                f"it has both decimal points and decimal commas: {marks['.']} and {marks[',']}"
            )
        if not (marks or default) and self._delimiter == ";":
            raise AmbiguousTable(
                "it has semicolons, and no number that shows which decimal mark to use"
            )
        self.mark = next(iter(marks), default or ".")

    def record(self, values: Iterable[object]) -> Record:
        cells = [_cell(value, self.mark) for value in values]
        return Record(cells, _join(cells, self._delimiter))

    def to_bytes(self) -> bytes:
        lines = [*self._above, self._header, *(each.text for each in self.body), *self.blank_end]
        text = self._newline.join(lines) + self._newline
        try:
            return text.encode(self._encoding)
        except UnicodeEncodeError:  # Windows-1252 cannot hold the new text. Excel reads this too.
            self._encoding = "utf_8_sig"
            return text.encode(self._encoding)

    def encode_rows(self, table: Iterable[Iterable[object]]) -> bytes:
        """The bytes that add rows to the end of `to_bytes()`."""
        text = "".join(self.record(values).text + self._newline for values in table)
        bom = "".encode(self._encoding)
        return text.encode(self._encoding, "backslashreplace").removeprefix(bom)


def extend(old: bytes, rows: Sequence[Mapping[str, Any]]) -> bytes:
    """The file with `rows` added."""
    if len(old) > MAX_BYTES:
        raise AmbiguousTable(f"it is larger than {MAX_BYTES // 1_000_000} MB")
    names = list(dict.fromkeys(name for row in rows for name in row))
    sheet = Sheet(old, names)
    known = find_columns(sheet.titles, names)
    sheet.add_columns([name for name in names if name not in known])
    if fractional := [k for row in rows for k, value in row.items() if isinstance(value, float)]:
        sheet.find_mark(fractional)
    columns = find_columns(sheet.titles, names)
    for row in rows:
        values = {columns[name]: value for name, value in row.items()}
        sheet.body.append(sheet.record(map(values.get, range(len(sheet.titles)))))
    return sheet.to_bytes()


def find_columns(titles: Sequence[str], names: Iterable[str]) -> dict[str, int]:
    """The column of each name that has one. Case matters only where two titles would match."""
    found: dict[str, int] = {}
    names = list(names)
    for key in (_key, _caseless):
        taken, free = set(found.values()), defaultdict(list)
        for column, title in enumerate(titles):
            if column not in taken:
                free[key(title)].append(column)
        for name in names:
            if name not in found and (columns := free.get(key(name))):
                if len(columns) > 1:
                    raise AmbiguousTable(f"it has two columns named {name!r}")
                found[name] = columns[0] if key is _key else columns.pop()
    return found


def _key(title: str) -> str:
    return _writable(title).strip().removeprefix("'")


def _caseless(title: str) -> str:
    return _key(title).casefold()


def _writable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")


def _decode(data: bytes) -> tuple[str, str]:
    """The text and its encoding."""
    # By its own judgement, charset_normalizer takes a short UTF-8 table with "€" for cp1252. With a
    # sample of one byte and no threshold, it picks the first encoding that fits.
    decoded = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=_ENCODINGS
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise AmbiguousTable("it is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV")
    return text, "utf_8_sig" if decoded.bom and decoded.encoding == "utf_8" else decoded.encoding


def _parse(text: str, names: Sequence[str]) -> tuple[str, list[Record], int]:
    """The delimiter, the rows, and the header's index."""
    wanted, found, failure = {_caseless(name) for name in names}, [], None
    for delimiter in _DELIMITERS:
        try:
            records = _records(text, delimiter)
        except csv.Error as error:
            failure = failure or error
            continue
        scores = [len(wanted & set(map(_caseless, cells))) for cells, _ in records]
        found.append((max(scores), delimiter, records, scores))
    best = max((score for score, *_ in found), default=0)
    if best < 2:
        if not found or (failure and '"' in text):
            raise AmbiguousTable(f"its quotes do not pair up ({failure})")
        raise AmbiguousTable(f"no row of it is a header with columns like {list(names[:3])}")
    (_, delimiter, records, scores), *rivals = [each for each in found if each[0] == best]
    if rivals:
        raise AmbiguousTable("its rows use more than one delimiter")
    top, *others = [index for index, score in enumerate(scores) if score >= 2]
    # Values can be names too, as with interval="step". A row of values also has our numbers.
    ours = [_caseless(title) in wanted for title in records[top].cells]
    for index in others:
        if not any(map(_is_number, compress(records[index].cells, ours))):
            raise AmbiguousTable("it has more than one header row")
    return delimiter, records, top


def _is_number(cell: str) -> bool:
    return cell.strip().isdigit() or bool(_DECIMAL.fullmatch(cell))


def _records(text: str, delimiter: str) -> list[Record]:
    lines = io.StringIO(text, newline="").readlines()
    reader, records, start = csv.reader(lines, delimiter=delimiter, strict=True), [], 0
    for cells in reader:
        records.append(Record(cells, "".join(lines[start : reader.line_num]).rstrip("\r\n")))
        start = reader.line_num
    return records


def _cell(value: object, mark: str) -> str:
    if isinstance(value, Real) and not isinstance(value, bool):
        return escape_formula(str(value)) if value == -math.inf else str(value).replace(".", mark)
    return "" if value is None else escape_formula(_writable(as_text(value)))


def _join(cells: list[str], delimiter: str) -> str:
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerow(cells)
    return text.getvalue().removesuffix("\r\n")
