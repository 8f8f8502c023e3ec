"""Rows as TensorBoard scalars, and what is logged besides numbers."""

import html
import io
import os
import time
from collections.abc import Iterable, Mapping
from itertools import chain, repeat
from typing import Any

from trainbus._common import aio, claims
from trainbus._common.files import StrPath, atomic_copy, resolve
from trainbus.engine import Closed, Logged, RunStart, pause
from trainbus.sinks.logs.metric_log import MetricLog
from trainbus.sinks.logs.windows import Row, Scalars
from trainbus.sinks.support import changes, packages, pictures
from trainbus.sinks.support.appending import AppendFile, LogCalls


class TensorBoardLog(MetricLog):
    """Writes the log's rows and media for TensorBoard. It needs the `tensorboard` extra.

    An epoch's training means are tagged `epoch/train/...`. It frames the records itself, because
    TensorBoard's writer has a thread that cannot be paused and files that cannot be cut back.

    Args:
        folder: Where the event files go.
        **options: `every`, `per_epoch`, `drop_last` and `errors`, as for `MetricLog`.

    Example:
        >>> from trainbus import TensorBoardLog
        >>> log = TensorBoardLog("board")
        >>> result = trainer.attach(log).fit(train_loader, epochs=2, evals=evals)
    """

    _fork_safe = True

    def __init__(self, folder: StrPath, **options: Any) -> None:
        super().__init__(**options)
        self._proto = packages.optional("tensorboard.compat.proto.event_pb2", "tensorboard")
        self._framing = packages.optional("tensorboard.summary.writer.record_writer", "tensorboard")
        self._folder = resolve(folder)
        self.name, self.outputs = self._folder.name, (self._folder,)
        self._sizes: dict[str, int] = {}
        self._file: AppendFile | None = None
        self._calls = LogCalls(may_lose=options.get("errors") == "warn")

    async def on_run_start(self, event: RunStart) -> None:
        await super().on_run_start(event)
        if not event.resumed:
            self._sizes = {}
        if parents := await aio.run(changes.in_parent, event, self._folder):
            for name in (name for name in self._sizes if (parents / name).exists()):
                await aio.run(atomic_copy, parents / name, self._folder / name)
        await aio.run(self._rewind)
        # A new file with a start marker, which tells a running TensorBoard to forget later steps.
        self._file, self._scalars = None, Scalars({})
        marker = self._proto.SessionLog(status=self._proto.SessionLog.START)
        start = self._proto.Event(wall_time=time.time(), step=event.step + 1, session_log=marker)
        await self._append([start])

    def _rewind(self) -> None:
        """Cut the event files back to the sizes that the checkpoint recorded."""
        claims.require_own(self._folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        for path in self._folder.glob("events.out.tfevents.*.trainbus"):
            if path.name in self._sizes:
                os.truncate(path, min(self._sizes[path.name], path.stat().st_size))
            elif path.stat().st_size:  # It is of later steps. Only "tfevents" files are shown.
                path.rename(path.with_name(path.name.replace("tfevents", "superseded")))
                path.touch()  # A running TensorBoard would wait for ever at a file that has gone.

    async def write(self, rows: list[Row]) -> None:
        await self._append(map(self._event, rows, chain(self._row_times, repeat(time.time()))))

    def _event(self, row: Row, wall_time: float) -> Any:
        event = self._proto.Event(wall_time=wall_time, step=row["step"])
        for tag, value in self._scalars.new_in(row).items():
            event.summary.value.add(tag=tag, simple_value=value)
        return event

    async def _write_media(self, event: Logged) -> None:
        await self.flush()  # TensorBoard wants its steps in order.
        images, texts = dict(event.images), {k: _verbatim(v) for k, v in event.text.items()}
        for name, table in event.tables.items():
            if heat := pictures.heat_map(table):
                images[name] = heat
            else:
                texts[name] = _html_table(table)
        record = self._proto.Event(wall_time=event.time, step=event.step)
        for name, image in images.items():
            value = record.summary.value.add(tag=name)
            height, width, channels = image.to_array().shape
            value.image.height, value.image.width, value.image.colorspace = height, width, channels
            value.image.encoded_image_string = pictures.png(image)
        for name, text in texts.items():
            value = record.summary.value.add(tag=name)
            value.metadata.plugin_data.plugin_name, value.tensor.dtype = "text", "DT_STRING"
            value.tensor.string_val.append(text.encode(errors="backslashreplace"))
        with self._outliving_errors(rows=1):
            await self._append([record])

    async def _append(self, events: Iterable[Any]) -> None:
        records = io.BytesIO()
        writer = self._framing.RecordWriter(records)
        for number, event in enumerate(events, 1):
            writer.write(event.SerializeToString())  # Its checksum is computed in pure Python.
            if number % 20 == 0:
                await pause()
        await self._calls.write(self._add, records.getvalue())

    def _add(self, records: bytes) -> None:
        """If somebody has moved, deleted or changed the event file, a new one takes over."""
        if not (self._file and self._file.is_intact()):
            file = AppendFile(self._folder / f"events.out.tfevents.{time.time():.6f}.trainbus")
            file.adopt()
            self._file = file
        version = io.BytesIO()
        if not self._file.size:
            event = self._proto.Event(wall_time=time.time(), file_version="brain.Event:2")
            self._framing.RecordWriter(version).write(event.SerializeToString())
        self._file.append(version.getvalue() + records)
        self._sizes[self._file.path.name] = self._file.size

    def _sync(self) -> None:
        if self._file and self._file.is_intact():
            self._file.sync()

    def on_closed(self, event: Closed) -> None:
        self._file = None

    def state_dict(self) -> dict[str, Any]:
        self._calls.sync(self._sync)
        return {**super().state_dict(), "sizes": self._sizes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._sizes = state["sizes"]


def _verbatim(text: str) -> str:
    """Wrap text in `<pre>`, since TensorBoard reads text as Markdown."""
    return f"<pre>{html.escape(text)}</pre>"


def _html_table(table: pictures.Table) -> str:
    rows = [
        ("th", pictures.columns_of(table)),
        *(("td", row) for row in pictures.first_rows(table)),
    ]
    lines = ("".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) for tag, row in rows)
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
