"""Rows as JSON Lines: writing them, and reading them back."""

import json
from collections.abc import Iterator

from sinks.logs.file_log import FileLog
from sinks.logs.metric_log import Row
from sinks.support.files import StrPath, resolve
from sinks.support.text import to_json

ROW_KEYS = ("event", "step", "epoch")


class JsonlLog(FileLog):
    """Appends one JSON object a line to `path`. Takes the options of `MetricLog`."""

    async def write(self, rows: list[Row]) -> None:
        # One encoder call for the batch. The seam cannot occur inside a name, where a quote would
        # be escaped.
        lines = to_json(rows)[1:-1].replace(b'}, {"event": ', b'}\n{"event": ')
        await self._append(lines + b"\n", len(rows))


def read_rows(path: StrPath) -> Iterator[Row]:
    """The rows of a log, which may be live or end in a torn line. "nan" and "inf" stay text."""
    with resolve(path).open("rb") as file:
        while lines := file.readlines(1 << 20):
            if not lines[-1].endswith(b"\n"):
                lines.pop()
            try:
                rows = json.loads(b"[%s]" % b",".join(line for line in lines if line.strip()))
            except ValueError as error:
                raise ValueError(f"{path} is damaged, or was not written by JsonlLog") from error
            yield from rows
