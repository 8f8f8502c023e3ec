"""Logged text, images and tables, as files in a run's folder."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from engine import Logged, RunStart, Traits, pause
from sinks.support import aio, pictures
from sinks.support.files import set_aside
from sinks.support.text import to_json

_FILE = re.compile(r"(.*)-step(\d+)\.(png|txt|json)")
SLICE_ROWS = 50


class MediaFiles:
    """Writes `NAME-stepN.png`, `.txt` or `.json`. A redone step writes its files again."""

    traits = Traits(fork_safe=True)

    def __init__(self, folder: Path) -> None:
        self.outputs = (folder,)

    async def on_run_start(self, event: RunStart) -> None:
        await aio.run(self._rewind, event)

    def _rewind(self, event: RunStart) -> None:
        (folder,) = self.outputs
        if not event.resumed and folder.exists():
            set_aside(folder)
        for _, step, path in _files(folder):
            if step > event.step:
                path.unlink()

    async def on_logged(self, event: Logged) -> None:
        for name, image in event.images.items():
            await self._write(name, event.step, "png", await aio.once(pictures.png, image))
        for name, text in event.text.items():
            await self._write(name, event.step, "txt", text.encode(errors="backslashreplace"))
        for name, table in event.tables.items():
            slices = []
            for start in range(0, len(table), SLICE_ROWS):
                slices.append(to_json(table[start : start + SLICE_ROWS])[1:-1])
                await pause()
            await self._write(name, event.step, "json", b"[%s]\n" % b",\n".join(slices))

    async def _write(self, name: str, step: int, suffix: str, data: bytes) -> None:
        safe = quote(name, safe="", errors="backslashreplace").replace(".", "%2E")[:200]
        await aio.atomic_write(self.outputs[0] / f"{safe}-step{step}.{suffix}", data)


def _files(folder: Path) -> Iterator[tuple[str, int, Path]]:
    for path in sorted(folder.glob("*")):
        if match := _FILE.fullmatch(path.name):
            yield unquote(match[1]), int(match[2]), path


Shown = tuple[int, bytes | str | tuple[list[str], list[list[str]]]]
"""A step, and a PNG file, text, or a table's columns and rows."""


def read_media(folder: Path, moments: int) -> dict[str, list[Shown]]:
    """For each name, what was logged at a few steps from first to last. Of tables, the last."""
    by_name: dict[str, list[tuple[int, Path]]] = defaultdict(list)
    for name, step, path in _files(folder):
        by_name[name].append((step, path))
    found = {}
    for name, files in by_name.items():
        files.sort()
        picks = {round(n * (len(files) - 1) / (moments - 1)) for n in range(moments)}
        picks = {len(files) - 1} if files[-1][1].suffix == ".json" else picks
        found[name] = [_shown(*files[index]) for index in sorted(picks)]
    return found


def _shown(step: int, path: Path) -> Shown:
    data = path.read_bytes()
    if path.suffix != ".json":
        return step, data if path.suffix == ".png" else data.decode()[:5000]
    if heat := pictures.heat_map(table := json.loads(data)):
        return step, pictures.png(heat)
    return step, (pictures.columns_of(table), pictures.first_rows(table))
