"""Rows as JSON Lines: writing them, and reading them back."""

import io
import json
import re
from collections.abc import Callable

from trainbus._common.text import to_json
from trainbus.sinks.logs.file_log import FileLog
from trainbus.sinks.logs.row_file import Line, LoggedRow, RowFile
from trainbus.sinks.logs.windows import Row
from trainbus.sinks.support.rows import decoded


class JsonlFile(RowFile):
    """A JSON Lines log's file. After an edit it is made strict again: UTF-8, LF, no blank lines."""

    PLAIN = re.compile(rb'\{"event": "(\w+)", "step": (\d+),.*\}\n')

    def _encode(self, rows: list[Row]) -> bytes:
        # One encoder call is faster than one a row. Its list is then split between the rows: that
        # text cannot occur inside a name, where the quotes would be escaped.
        return to_json(rows)[1:-1].replace(b'}, {"event": ', b'}\n{"event": ') + b"\n"

    def _parse(self, line: str) -> LoggedRow | None:
        try:
            cells = json.loads(line)
            return LoggedRow(str(cells["event"]), int(cells["step"]))
        except (ValueError, LookupError, TypeError):
            return None

    def _filter(self, data: bytes, keeps: Callable[[Line], bool]) -> bytes:
        lines = []
        for text in filter(str.strip, decoded(io.BytesIO(data))):
            row = self._parse(text)  # A torn line is no JSON.
            lines.append(Line(text.strip(), row, row is not None or text.endswith("\n")))
        ended = [line.text for line in lines if line.ended]
        if ended and not any(text[0] + text[-1] == "{}" for text in ended):
            raise ValueError("none of its lines is a row")
        text = "".join(f"{line.text}\n" for line in lines if keeps(line))
        return text.encode(errors="replace")


class JsonlLog(FileLog):
    """Writes the log's rows to a file, as one JSON object a line.

    Args:
        path: The file. A fresh run renames an existing one to `NAME.old`.
        **options: `every`, `per_epoch`, `drop_last` and `errors`, as for `MetricLog`.

    Example:
        >>> from trainbus import Every, JsonlLog
        >>> log = JsonlLog("log.jsonl", every=Every(steps=2))
        >>> result = trainer.attach(log).fit(train_loader, epochs=2, evals=evals)
    """

    _format = JsonlFile
