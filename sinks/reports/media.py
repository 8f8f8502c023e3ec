"""Logged text, images and tables, as files in a run's folder."""

import hashlib
import itertools
from pathlib import Path
from urllib.parse import quote

from trainbus._common import aio, claims
from trainbus._common.files import set_aside
from trainbus.engine import Logged, RunStart, Traits
from trainbus.sinks.reports.predictions import json_list
from trainbus.sinks.reports.samples import media_files
from trainbus.sinks.support import pictures

SLICE_ROWS = 50
MAX_NAME = 200


class MediaFiles:
    """Writes `NAME-stepN.png`, `.txt` or `.json`. A redone step writes its files again."""

    traits = Traits(fork_safe=True)

    def __init__(self, folder: Path) -> None:
        self.outputs = (folder,)

    async def on_run_start(self, event: RunStart) -> None:
        await aio.run(self._rewind, event)

    def _rewind(self, event: RunStart) -> None:
        (folder,) = self.outputs
        claims.require_own(folder)
        if not event.resumed and folder.exists():
            set_aside(folder)
        for _, step, path in media_files(folder):
            if step > event.step:
                path.unlink()

    async def on_logged(self, event: Logged) -> None:
        for name, image in event.images.items():
            await self._write(name, event.step, "png", await aio.once(pictures.png, image))
        for name, text in event.text.items():
            await self._write(name, event.step, "txt", text.encode(errors="backslashreplace"))
        for name, table in event.tables.items():
            await self._write(name, event.step, "json", await json_list(table, SLICE_ROWS))

    async def _write(self, name: str, step: int, suffix: str, data: bytes) -> None:
        await aio.atomic_write(self.outputs[0] / f"{_file_name(name)}-step{step}.{suffix}", data)


def _file_name(name: str) -> str:
    """A name that is too long for a file keeps its start, and ends in a digest of the whole."""
    letters = [quote(x, safe="", errors="backslashreplace").replace(".", "%2E") for x in name]
    if len(safe := "".join(letters)) <= MAX_NAME:
        return safe
    end = f"~{hashlib.sha256(safe.encode()).hexdigest()[:12]}"
    lengths = itertools.accumulate(map(len, letters))
    return "".join(letters[: sum(n + len(end) <= MAX_NAME for n in lengths)]) + end
