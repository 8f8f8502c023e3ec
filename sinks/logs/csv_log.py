"""Rows as CSV, under one header that grows."""

import csv
import io
from collections.abc import Iterable

from sinks.logs.file_log import FileLog
from sinks.logs.metric_log import Row
from sinks.support.files import committed
from sinks.support.text import inert, printable


class CsvLog(FileLog):
    """Appends rows to the CSV file `path`. Takes the options of `MetricLog`.

    A new metric becomes a new column, blank in the earlier rows. A true NaN is written `nan`.
    """

    def _read_header(self) -> int:
        header = b""
        if self._rows and self.path.is_file():
            with self.path.open("rb") as file:
                header = file.readline()
        self._titles = next(csv.reader([header.decode("utf-8-sig")])) if header else []
        self._columns: dict[str, int] = {}
        return len(header)

    async def write(self, rows: list[Row]) -> None:
        before = len(self._titles)
        for name in dict.fromkeys(name for row in rows for name in row):
            if name not in self._columns:
                title = inert(printable(name))
                if title not in self._titles:
                    self._titles.append(title)
                self._columns[name] = self._titles.index(title)
        if len(self._titles) > before:
            self._widen(len(self._titles) - before)
            await self._open()
        table = []
        for row in rows:
            cells = [""] * len(self._titles)
            for name, value in row.items():
                cells[self._columns[name]] = value
            table.append(cells)
        await self._append(_encode(table), len(rows))

    def _widen(self, added: int) -> None:
        """Rewrite the file with more columns. Rows hold no text, so bytes can do it quickly."""
        with (
            committed(self.path) as partial,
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
