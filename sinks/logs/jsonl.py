"""Rows as JSON Lines: writing them, and reading them back."""

import json
from collections.abc import Iterator

from sinks.logs.file_log import FileLog
from sinks.logs.metric_log import Row
from sinks.support.files import StrPath, resolve
from sinks.support.text import to_json


class JsonlLog(FileLog):
    """Writes the log's rows to a file, as one JSON object a line.

    Args:
        path: The file. A fresh run renames an existing one to `NAME.old`.
        **options: `every`, `per_epoch`, `drop_last` and `errors`, as for `MetricLog`.

    Example:
        >>> from engine import Every
        >>> from sinks import JsonlLog
        >>> log = JsonlLog("log.jsonl", every=Every(steps=2))
        >>> result = trainer.attach(log).fit(train_loader, epochs=2, evals=evals)
    """

    async def write(self, rows: list[Row]) -> None:
        # One encoder call is faster than one a row. Its list is then split between the rows: that
        # text cannot occur inside a name, where the quotes would be escaped.
        lines = to_json(rows)[1:-1].replace(b'}, {"event": ', b'}\n{"event": ')
        await self._append(lines + b"\n", len(rows))

    def _decode(self, line: bytes) -> Row:
        return dict(json.loads(line))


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
