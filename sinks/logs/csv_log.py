"""Rows as CSV, under one header that grows."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from trainbus._common.text import escape_formula, printable
from trainbus.sinks.logs.file_log import FileLog
from trainbus.sinks.logs.row_file import Line, LoggedRow, RowFile
from trainbus.sinks.logs.windows import ROW_KEYS, Row, is_rate
from trainbus.sinks.support.spreadsheet import Sheet, find_columns

_GROUPED = re.compile(r"\d{1,3}(\D\d{3})+")  # A whole number like 12,000.


class CsvFile(RowFile):
    """A CSV log's file. If a spreadsheet has saved it, new rows follow that file's format."""

    PLAIN = re.compile(rb'([a-z_]+),(\d+),\d+(?:,[^"\r\n]*)?\n')
    _titles: Sequence[str] = ()
    _sheet: Sheet | None = None
    """The format in which a person saved the file, without its rows."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._names: dict[str, str] = {}
        """Each name that this run has written, with its column's title."""
        self._columns: dict[str, int] = {}

    def _match(self, names: Iterable[str]) -> None:
        self._names |= {name: printable(name) for name in names}
        found = find_columns(self._titles, self._names.values())
        self._columns = {name: found[t] for name, t in self._names.items() if t in found}

    def _set_titles(self, titles: Sequence[str], sheet: Sheet | None) -> None:
        self._titles, self._sheet = titles, sheet
        self._match(ROW_KEYS)

    def _read_header(self, file: BinaryIO) -> bool:
        header = file.readline().decode(errors="replace")
        plain = re.fullmatch(r"event,step,epoch(,[^\r\ufffd]*)?\n", header) is not None
        self._set_titles(next(csv.reader([header])) if plain else (), None)
        return plain

    def _row(self, cells: list[str]) -> LoggedRow | None:
        cells = [cell.strip().removeprefix("'").replace("−", "-") for cell in cells]
        try:
            kind, step, epoch = (cells[self._columns[name]] for name in ROW_KEYS)
            step = re.sub(r"\D", "", step) if _GROUPED.fullmatch(step) else step
            row = LoggedRow(kind.lower(), int(float(step.replace(",", "."))))
        except (ValueError, LookupError, OverflowError):
            return None
        return row if kind and epoch else None

    def _filter(self, data: bytes, keeps: Callable[[Line], bool]) -> bytes:
        sheet = Sheet(data, [*dict.fromkeys([*ROW_KEYS, *self._names.values()])])
        if not sheet.titles:
            self._set_titles((), None)
            return b""
        if len(find_columns(sheet.titles, ROW_KEYS)) < len(ROW_KEYS):
            raise ValueError(f"it lacks one of the columns {ROW_KEYS}")
        ours = [title for title in sheet.titles if "/" in title or is_rate(title.lower())]
        sheet.find_mark(ours, self._sheet.mark if self._sheet else None)
        self._set_titles(sheet.titles, sheet)
        last = None if sheet.ended or not sheet.body else sheet.body[-1]
        sheet.body = [
            record
            for record in sheet.body
            if not "".join(record.cells).strip()
            or keeps(Line(record.text, self._row(record.cells), record is not last))
        ]
        sheet.blank_end = []
        data, sheet.body = sheet.to_bytes(), []
        return data

    def _encode(self, rows: list[Row]) -> bytes:
        names = dict.fromkeys(name for row in rows for name in row)
        if names.keys() - self._columns.keys():
            self._match(names)
            added = dict.fromkeys(self._names[n] for n in names if n not in self._columns)
            if added:
                self._widen(list(added))
        table = []
        for row in rows:
            cells: list[object] = [""] * len(self._titles)
            for name, value in row.items():
                cells[self._columns[name]] = value
            table.append(cells)
        return self._sheet.encode_rows(table) if self._sheet else _plain(table)

    def _widen(self, added: list[str]) -> None:
        """Rewrite the file with more columns."""
        if self._sheet:
            sheet = Sheet(self._read(), ROW_KEYS)
            sheet.mark = self._sheet.mark
            sheet.add_columns(added)
            self._replace(sheet.to_bytes())
            sheet.body = []
            self._set_titles(sheet.titles, sheet)
            return
        titles = [*self._titles, *map(escape_formula, added)]
        with self._rewriting() as new, self.path.open("rb") as old:
            old.readline()
            new.write(_plain([titles]))
            while block := old.read(1 << 18):  # No cell holds a newline, so each one ends a row.
                new.write(block.replace(b"\n", b"," * len(added) + b"\n"))
        self._set_titles(titles, None)


class CsvLog(FileLog):
    """Writes the log's rows to a CSV file.

    A new metric becomes a new column, blank in the earlier rows. A true NaN is written `nan`.

    Args:
        path: The file. A fresh run renames an existing one to `NAME.old`.
        **options: `every`, `per_epoch`, `drop_last` and `errors`, as for `MetricLog`.

    Example:
        >>> from trainbus import CsvLog
        >>> result = trainer.attach(CsvLog("log.csv")).fit(train_loader, epochs=2, evals=evals)
    """

    _format = CsvFile


def _plain(table: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(table)
    return text.getvalue().encode()
