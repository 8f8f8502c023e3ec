"""Logs that people save, move or delete, and disks that fail under them."""

import csv
import errno
import io
import json
import math
import os
import resource
import shutil

import pytest

from trainbus import Closed, CsvLog, Every, IterEnd, JsonlLog, RunStart, TensorBoardLog
from trainbus._common import aio
from trainbus.sinks.logs import row_file
from trainbus.sinks.support.rows import read_rows

EACH = Every(steps=1)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(row_file, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(aio, "RETRY_SECONDS", 0.1)


async def begin(kind, path, state=None, step=0, **options):
    log = kind(path, every=EACH, **options)
    if state:
        log.load_state_dict(json.loads(state))
    await log.on_run_start(RunStart(step, 1, resumed=bool(state)))
    return log


async def write(log, first, last, **more):
    for step in range(first, last + 1):
        await log.on_iter_end(IterEnd(step, 1, {"train/é": math.sin(step), **more}))
    await log.flush()
    return json.dumps(log.state_dict())


def steps_in(log, path):
    if isinstance(log, TensorBoardLog):
        reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
        return [
            each.step for each in reader.EventAccumulator(str(path)).Reload().Scalars("train/é")
        ]
    with path.open() as file:
        return [
            int(row["step"])
            for row in (csv.DictReader(file) if isinstance(log, CsvLog) else map(json.loads, file))
        ]


def german(text):
    rows = [row[::-1] for row in csv.reader(io.StringIO(text))]
    rows[0] = [title.upper() for title in rows[0]]
    for row in rows[1:]:
        row[0] = f"{float(row[0]):.4f}".replace(".", ",")
    lines = ["Mein Lauf;;;", "", *map(";".join, rows)]
    return "\r\n".join([*lines[:4], ";;;", *lines[4:]])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("resumed", [False, True])
async def test_a_csv_log_is_extended_as_a_spreadsheet_saved_it(resumed, encoding, tmp_path):
    log = await begin(CsvLog, path := tmp_path / "log.csv")
    state = await write(log, 1, 2)
    await write(log, 3, 5)
    path.write_bytes(german(path.read_text()).encode(encoding))
    if resumed:
        log = await begin(CsvLog, path, state, 2)
        await write(log, 3, 5)
    await write(log, 6, 6)
    await write(log, 7, 7, new=0.5)
    lines = path.read_bytes().decode(encoding).split("\r\n")
    assert lines[:5] == [
        "Mein Lauf;;;",
        "",
        "TRAIN/É;EPOCH;STEP;EVENT;new",
        "0,8415;1;1;iter_end;",
        ";;;;",
    ]
    assert [line.split(";")[2] for line in lines[5:-1]] == list("234567")
    assert lines[-2] == f"{math.sin(7)};1;7;iter_end;0.5".replace(".", ",")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_jsonl_log_that_an_editor_saved(encoding, tmp_path):
    log = await begin(JsonlLog, path := tmp_path / "log")
    state = await write(log, 1, 2)
    await write(log, 3, 5)
    whole = path.read_bytes()
    path.write_bytes(whole.decode().strip().replace("\n", "\r\n\r\n").encode(encoding))
    assert [row["step"] for row in read_rows(path)] == [1, 2, 3, 4, 5]
    await write(log := await begin(JsonlLog, path, state, 2), 3, 5)
    assert path.read_bytes() == whole


@pytest.mark.parametrize("kind", [JsonlLog, CsvLog, TensorBoardLog])
@pytest.mark.parametrize("edit", ["move", "empty", "replace"])
async def test_later_rows_and_resumes_are_right_after_an_edit(edit, kind, tmp_path):
    log = await begin(kind, path := tmp_path / "log")
    await write(log, 1, 3)
    file = next(path.iterdir()) if path.is_dir() else path
    if edit == "move":
        path.rename(tmp_path / "elsewhere")
    elif edit == "empty":
        file.write_bytes(b"")
    else:
        os.replace(shutil.copy(file, tmp_path / "copy"), file)
    state = await write(log, 4, 5)
    await write(log, 6, 8)
    await write(await begin(kind, path, state, 5), 6, 9)
    assert steps_in(log, path) == list(range(1 if edit == "replace" else 4, 10))


@pytest.mark.parametrize("kind", [JsonlLog, CsvLog])
async def test_an_older_copy_gets_the_rows_that_it_lacks(kind, tmp_path):
    log = await begin(kind, path := tmp_path / "log")
    await write(log, 1, 2)
    opened = path.read_bytes()
    await write(log, 3, 4, new=1.0)
    path.write_bytes(opened)
    await write(log, 5, 5)
    assert steps_in(log, path) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("kind", [JsonlLog, CsvLog])
async def test_a_file_that_cannot_be_continued_is_kept(kind, tmp_path, caplog):
    log = await begin(kind, path := tmp_path / "log")
    await write(log, 1, 2)
    path.write_text("my notes\n")
    await write(log, 3, 3)
    assert (steps_in(log, path), (tmp_path / "log.old").read_text()) == ([3], "my notes\n")
    assert "cannot be continued" in caplog.text


@pytest.mark.parametrize("kind", [JsonlLog, CsvLog, TensorBoardLog])
async def test_a_short_write_leaves_no_part_of_a_row(kind, tmp_path):
    log = await begin(kind, path := tmp_path / "log", errors="warn")
    await write(log, 1, 2)
    file, limits = (
        next(path.iterdir()) if path.is_dir() else path,
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    before = file.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 9, limits[1]))
    try:
        await write(log, 3, 4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert file.read_bytes() == before
    await write(log, 5, 5)
    assert steps_in(log, path) == [1, 2, 5]


@pytest.mark.parametrize("kind", [JsonlLog, CsvLog, TensorBoardLog])
async def test_what_a_failed_sync_dropped_is_written_again(kind, tmp_path, monkeypatch):
    log = await begin(kind, path := tmp_path / "log")
    await write(log, 1, 2)
    size = (next(path.iterdir()) if path.is_dir() else path).stat().st_size

    def drop(descriptor):
        monkeypatch.setattr(os, "fsync", real)
        os.ftruncate(descriptor, size)
        raise OSError(errno.EIO, "Input/output error")

    real = os.fsync
    monkeypatch.setattr(os, "fsync", drop)
    await write(log, 3, 4)
    log.on_closed(Closed(4, 1))
    assert (os.fsync, steps_in(log, path)) == (real, [1, 2, 3, 4])
