"""The messages between the ranks' loops, and the thread that carries them.

Every exchange begins with the sum of one `Header` from each rank. Since all headers have one shape,
a rank that fails, or that needs the metrics early, can send its own in place of whichever the
others expect. One thread sends them all, in the order in which the training thread asked, so the
training thread need not wait for an answer, and can be interrupted when it does.
"""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from queue import SimpleQueue
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from engine.runtime.groups import gloo_group

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]
Share = Callable[[Gather], None]
"""Exchanges the metrics that were held when it was made. It runs on the channel's thread."""

COMPLAIN_AFTER_SECONDS = 5.0
_log = logging.getLogger("trainbus")


class RankError(RuntimeError):
    """Another rank failed, or cannot be reached."""


class Header(NamedTuple):
    """One rank's flags, or for each the number of ranks that raised it."""

    waiting: int = 1
    """The training thread does not go on before it has the answer."""
    voting: int = 0
    sharing: int = 0
    """The held metrics are to be exchanged."""
    reading: int = 0
    """A handler reads metrics early, so this header stands in for the one that was due."""
    failed: int = 0
    first: int = 0
    second: int = 0


class Channel:
    """One for each process group. Methods that exchange run on its thread, through `submit`."""

    def __init__(self, generation: int) -> None:
        self.generation, self._world = generation, dist.get_world_size()
        self._loop, self._closing = f"loop {generation}", f"closing {generation}"
        self._store = gloo_group(self._loop).get_group_store()
        gloo_group(self._closing, timedelta(days=30))  # Rank 0's last upload may take any time.
        self.offer: Callable[[], Share] | None = None
        """Set while a run lasts."""
        self.runs = 0
        """How many runs have been closed, which keeps their failures apart in the store."""
        self.broken = False
        """Whether gloo has closed the connections, as it does at a timeout."""
        self._failure: RankError | None = None
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        # A daemon, so that a message which nobody answers cannot keep the process alive.
        threading.Thread(target=self._serve, name="trainbus ranks", daemon=True).start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        answer: Future[T] = Future()
        self._jobs.put((job, answer))
        return answer

    def _serve(self) -> None:
        while True:
            job, answer = self._jobs.get()
            try:
                answer.set_result(job())
            except BaseException as error:
                answer.set_exception(error)
            del job, answer

    def exchange(self, own: Header, share: Share | None = None) -> Header:
        """The sum of all ranks' headers. After a failure it raises, until `announce_failure`."""
        while self._failure is None:
            total = self._sum(own, self._loop)
            if total.failed or (not total.reading and 0 < total.voting < self._world):
                self._failure = self.failure("The ranks no longer make the same calls.")
                break
            if total.sharing:
                share(self.gather) if share else self.gather(None)
            if own.reading or not total.reading or total.waiting < self._world:
                return total
        raise self._failure

    def announce_failure(self) -> None:
        """Returns once every rank has heard of it."""
        if self._failure is None:
            self._sum(Header(failed=1), self._loop)
        self._failure = None

    def close_run(self, failed: bool) -> bool:
        """Whether any rank failed. It waits for as long as the other ranks live."""
        return bool(self._sum(Header(failed=failed), self._closing).failed)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self._world
        self._call(dist.all_gather_object, self._loop, values, value)
        return values

    def _sum(self, own: Header, purpose: str) -> Header:
        message = torch.tensor(own, dtype=torch.int32, device="cpu")
        self._call(dist.all_reduce, purpose, message)
        return Header(*message.tolist())

    def _call(self, collective: Callable[..., object], purpose: str, *arguments: object) -> None:
        reason = "an earlier message failed"
        if not self.broken:
            try:
                collective(*arguments, group=gloo_group(purpose))
                return
            except RuntimeError as error:  # Its traceback holds the group, so it is not kept.
                self.broken, reason = True, str(error)
        raise self.failure(f"Another rank has died, or did not answer in time: {reason}")

    def record(self, text: str) -> str:
        """Returns the run's first failure, which may be `text`.

        It is kept in the store, where the others find it even when this process has gone.
        """
        with contextlib.suppress(RuntimeError):  # The store may have gone with rank 0.
            return self._store.compare_set(f"failure/{self.runs}", "", text).decode()
        return text

    def failure(self, otherwise: str) -> RankError:
        with contextlib.suppress(RuntimeError):
            if self._store.check([key := f"failure/{self.runs}"]):
                return RankError(self._store.get(key).decode())
        return RankError(otherwise)


def wait(answer: Future[T], what: str = "the other ranks") -> T:
    """The answer. A long wait for it says so."""
    since, patience = monotonic(), COMPLAIN_AFTER_SECONDS
    while not (answer.done() or futures.wait([answer], patience).done):
        _log.warning(
            "Rank %d has waited %.0f s for %s.", dist.get_rank(), monotonic() - since, what
        )
        patience *= 4
    return answer.result()
