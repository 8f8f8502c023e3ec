"""Follows a live log, reading only what is new in it."""

import codecs
import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from sinks.control.monitor import Monitor
from sinks.reports.curves import Curves

SAMPLE_BYTES = 1024


class LogTail:
    def __init__(self, path: Path, monitors: Sequence[Monitor]) -> None:
        self._path, self._monitors = path, monitors
        self._start_over()

    def _start_over(self) -> None:
        self.curves = Curves(self._monitors)
        self._offset, self._last_bytes = 0, b""

    def read(self) -> None:
        """A log that was cut back or replaced is read again from its start."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_bytes))
            if file.read(len(self._last_bytes)) != self._last_bytes:
                self._start_over()
                file.seek(0)
            while lines := file.readlines(1 << 20):
                whole = [line for line in lines if line.endswith(b"\n")]
                rows = b",".join(x for x in whole if x.strip()).removeprefix(codecs.BOM_UTF8)
                try:
                    self.curves.add(json.loads(b"[%s]" % rows))
                except (ValueError, LookupError) as error:
                    raise ValueError(f"{self._path} is damaged, or is no JsonlLog") from error
                data = b"".join(whole)
                self._offset += len(data)
                self._last_bytes = (self._last_bytes + data)[-SAMPLE_BYTES:]
                if len(whole) < len(lines):  # The run is in the middle of that line.
                    return
