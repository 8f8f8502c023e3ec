"""Writes another engine's checkpoints in the background, without the job's code noticing."""

import contextlib
import copy
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, TypeVar

import torch

from trainbus._common import aio
from trainbus._common.threads import JobThread
from trainbus._common.trees import leaves

T = TypeVar("T")

MOST_BYTES = 2**30
"""With more bytes than this still to be written, a further save waits for the earlier ones."""
_ANY_FILE = ("subprocess.Popen", "os.system", "os.posix_spawn")
_BY_PATH = ("open", "os.listdir", "os.scandir", "os.rename", "os.remove", "shutil.rmtree")
_writers: list["Writer"] = []


class _Job(NamedTuple):
    path: str
    size: int
    done: Future[None]


class Writer:
    """Does its jobs in order. Python code that touches a job's path waits for that job first."""

    def __init__(self) -> None:
        self._jobs: deque[_Job] = deque()
        self._thread: JobThread | None = None
        self._process = os.getpid()

    def submit(
        self, path: str | os.PathLike[str], job: Callable[[], object], size: int = 0
    ) -> None:
        """Queue a job. If it fails, it is retried. If that fails too, a later call raises."""
        assert self._thread
        self.check()
        while self._jobs and size + sum(each.size for each in self._jobs) > MOST_BYTES and size:
            self._jobs.popleft().done.result()
        earlier = self._jobs[-1].done if self._jobs else None

        def run() -> None:
            if earlier:
                earlier.result()  # After a failed write, no older checkpoint may be removed.
            aio.retry(job)

        self._jobs.append(_Job(os.path.abspath(path), size, self._thread.submit(run)))

    def check(self) -> None:
        while self._jobs and self._jobs[0].done.done():
            self._jobs.popleft().done.result()

    def finish(self) -> None:
        while self._jobs:
            self._jobs.popleft().done.result()

    def wait_for(self, path: object, lists_it: bool = False) -> None:
        """Wait for the jobs that write to `path`, or with None for all. `check` raises errors."""
        is_foreign = threading.current_thread() is self._thread or os.getpid() != self._process
        if not self._jobs or is_foreign or not isinstance(path, str | os.PathLike | None):
            return
        touched = path and os.path.abspath(path)
        for job in tuple(self._jobs):
            is_inside = touched and f"{touched}{os.sep}".startswith(f"{job.path}{os.sep}")
            if not touched or is_inside or (lists_it and touched == os.path.dirname(job.path)):
                wait([job.done])

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run the writer's thread. On exit, wait until all files are written."""
        _listen()
        stat, self._thread = os.stat, JobThread("trainbus-files")

        def stat_when_written(path: Any, *more: Any, **options: Any) -> os.stat_result:
            self.wait_for(path)
            return stat(path, *more, **options)

        for able in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd):
            able |= {stat_when_written} if stat in able else set()
        _writers.append(self)
        os.stat = stat_when_written  # Unlike the other ways to touch a file, it has no audit event.
        try:
            yield
        finally:
            try:
                self.finish()
            finally:
                os.stat = stat
                _writers.remove(self)
                self._thread.close()


@functools.cache
def _listen() -> None:
    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        for writer in _writers:
            if event in _BY_PATH:
                writer.wait_for(arguments[0] or ".", lists_it=event != "open")
            elif event in _ANY_FILE:
                writer.wait_for(None)

    sys.addaudithook(on_event)


def copy_on_host(state: T) -> tuple[T, int]:
    """Copy state to the host. Also returns its tensors' bytes. Tied tensors stay tied."""
    copies: dict[object, torch.Tensor] = {}
    by_id: dict[int, object] = {}
    for _, each in leaves(state):
        if type(each) is torch.Tensor and each.layout is torch.strided:
            place = each.device, each.data_ptr(), each.dtype, each.shape, each.stride()
            if place not in copies:
                copies[place] = each.detach().to("cpu", copy=True)
            by_id[id(each)] = copies[place]
    return copy.deepcopy(state, by_id), sum(each.nbytes for each in copies.values())
