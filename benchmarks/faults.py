"""Passing faults for the soak test, which a training process inflicts on itself."""

import errno
import os
import resource
import sys
import threading
import time
from pathlib import Path

from trainbus import MetricLog

PASSING = ("write error", "sync error", "read error", "stall", "hung tracker", "closed output")
OUTAGE = "mirror outage"
FILE_CALLS = {"open", "os.rename", "os.remove", "os.mkdir", "os.scandir", "shutil.copyfile"}


class Tracker(MetricLog):
    """A tracker whose client can be made to hang for as long as training lasts."""

    def __init__(self) -> None:
        super().__init__(errors="warn")
        self.answers = threading.Event()
        self.answers.set()

    async def write(self, rows: list[dict[str, object]]) -> None:
        self.answers.wait()


class Faults:
    """Each fault lasts for `seconds` from the call to `begin`, except the last two of `PASSING`."""

    def __init__(self, folder: Path, mirror: Path, can_limit_files: bool) -> None:
        self._folder, self._mirror, self._can_limit_files = (
            str(folder),
            str(mirror),
            can_limit_files,
        )
        self._until: dict[str, float] = {}
        self.tracker = Tracker()
        self._reader, writer = os.pipe()
        sys.stdout = open(writer, "w")  # noqa: SIM115
        self._fsync, os.fsync = os.fsync, self._faulty_fsync
        sys.addaudithook(self._on_file_call)

    def begin(self, kind: str, seconds: float) -> None:
        self._until[kind] = time.monotonic() + seconds
        if kind == "hung tracker":
            self.tracker.answers.clear()
        elif kind == "closed output":
            os.dup2(os.open(os.devnull, os.O_RDONLY), self._reader)
        elif kind == "write error" and self._can_limit_files:
            # Real short writes. Not with loader workers, whose shared memory is files too.
            most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
            log = Path(self._folder, "log.jsonl")
            limit = 40 + (log.stat().st_size if log.exists() else 0)
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, most))
            lift = threading.Timer(
                seconds, resource.setrlimit, (resource.RLIMIT_FSIZE, (most, most))
            )
            lift.start()

    def _is_on(self, kind: str) -> bool:
        return time.monotonic() < self._until.get(kind, 0)

    def _faulty_fsync(self, descriptor: int) -> None:
        while self._is_on("stall"):
            time.sleep(0.01)
        if self._is_on("sync error"):
            raise OSError(errno.EIO, "injected")
        self._fsync(descriptor)

    def _on_file_call(self, call: str, arguments: tuple[object, ...]) -> None:
        if call not in FILE_CALLS:
            return
        paths = [str(each) for each in arguments[:2]]
        if self._is_on(OUTAGE) and any(path.startswith(self._mirror) for path in paths):
            raise ConnectionError("injected")
        if call == "open" and paths[0].startswith(self._folder):
            writes = int(str(arguments[2])) & (os.O_WRONLY | os.O_RDWR)
            if self._is_on("write error" if writes else "read error"):
                raise OSError(errno.ENOSPC if writes else errno.EIO, "injected")
