"""Rows as CSV, under one header that grows."""

import csv
import io
from collections.abc import Iterable

from sinks.logs.file_log import FileLog
from sinks.logs.metric_log import Row
from sinks.support import aio
from sinks.support.files import atomic_path
from sinks.support.text import escape_formula, printable


class CsvLog(FileLog):
    """Writes the log's rows to a CSV file.

    A new metric becomes a new column, blank in the earlier rows. A true NaN is written `nan`.

    Args:
        path: The file. A fresh run renames an existing one to `NAME.old`.
        **options: `every`, `per_epoch`, `drop_last` and `errors`, as for `MetricLog`.

    Example:
        >>> from sinks import CsvLog
        >>> result = trainer.attach(CsvLog("log.csv")).fit(train_loader, epochs=2, evals=evals)
    """

    def _read_header(self) -> int:
        header = b""
        if self.path.is_file():
            with self.path.open("rb") as file:
                header = file.readline()
        if not self._rows and not header.startswith(b"event,step,epoch"):
            header = b""
        self._titles = next(csv.reader([header.decode("utf-8-sig")])) if header else []
        self._columns: dict[str, int] = {}
        return len(header)

    def _decode(self, line: bytes) -> Row:
        try:  # A line from before the header grew has fewer cells.
            return dict(zip(self._titles, next(csv.reader([line.decode()])), strict=False))
        except csv.Error as error:
            raise ValueError(error) from error

    def _column(self, name: str) -> str:
        known = self._columns.get(name)
        return escape_formula(printable(name)) if known is None else self._titles[known]

    async def write(self, rows: list[Row]) -> None:
        before = len(self._titles)
        for name in dict.fromkeys(name for row in rows for name in row):
            if name not in self._columns:
                title = self._column(name)
                if title not in self._titles:
                    self._titles.append(title)
                self._columns[name] = self._titles.index(title)
        if len(self._titles) > before:
            await self._close_file()
            await aio.run(self._widen, len(self._titles) - before)
        table = []
        for row in rows:
            cells = [""] * len(self._titles)
            for name, value in row.items():
                cells[self._columns[name]] = value
            table.append(cells)
        await self._append(_encode(table), len(rows))

    def _widen(self, added: int) -> None:
        """Rewrite the file with more columns. No cell holds a newline, so each one ends a row."""
        with (
            atomic_path(self.path) as partial,
            partial.open("wb") as new,
            self.path.open("rb") as old,
        ):
            old.readline()
            new.write(_encode([self._titles]))
            while block := old.read(1 << 18):
                new.write(block.replace(b"\n", b"," * added + b"\n"))


def _encode(table: Iterable[list[str]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(table)
    return text.getvalue().encode()
