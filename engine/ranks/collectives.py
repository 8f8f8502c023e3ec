"""How the ranks' loops agree with each other. With one process, all of it does nothing.

Every exchange begins with the sum of one `Header` from each rank. All headers have one shape. So a
rank that fails, or needs the metrics early, can send its own header in place of the one that the
others expect. One thread sends all headers, in the order in which the training thread asked. The
training thread therefore need not wait for an answer, and can be interrupted when it does.
"""

import contextlib
import logging
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from datetime import timedelta
from itertools import zip_longest
from time import monotonic
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from trainbus._common.threads import JobThread
from trainbus.engine.errors import Abort
from trainbus.engine.ranks import groups
from trainbus.engine.ranks.groups import gloo_group

T = TypeVar("T")
Gather = Callable[[Any], list[Any]]
Share = Callable[[Gather], None]
"""Exchanges the metrics that were held when it was made. It runs on the channel's thread."""

COMPLAIN_AFTER_SECONDS = 5.0
_log = logging.getLogger("trainbus")


class RankError(RuntimeError):
    """Another rank failed, or cannot be reached."""


class Header(NamedTuple):
    """One rank's flags. In a sum of headers, each field counts the ranks that set the flag."""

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
    """The link to the other ranks. Methods that exchange run on its thread, through `submit`."""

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
        self.submit = JobThread("trainbus ranks").submit

    def exchange(self, own: Header, share: Share | None) -> Header:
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
        """Tell the other ranks of a failure, and return once all have been told."""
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
        """Record a failure. Returns the run's first failure, which may be `text`.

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
    """Wait for an answer, and log a warning if that takes long."""
    since, patience = monotonic(), COMPLAIN_AFTER_SECONDS
    while not (answer.done() or futures.wait([answer], patience).done):
        _log.warning(
            "Rank %d has waited %.0f s for %s.", dist.get_rank(), monotonic() - since, what
        )
        patience *= 4
    return answer.result()


def in_turns(by_rank: Iterable[Iterable[T | None]]) -> list[T]:
    """The ranks' items in batch order. None stands for a turn in which a rank had no batch."""
    return [each for turn in zip_longest(*by_rank) for each in turn if each is not None]


GRACE_SECONDS = 5.0
"""How long a rank that has failed waits for the others to learn of the failure."""
_CHANNELS: dict[object, Channel] = {}


class Collectives:
    """Exchanges host values, from the training thread. Every rank makes the same calls."""

    def __init__(self) -> None:
        self.is_distributed = groups.joined()
        self.rank = dist.get_rank() if self.is_distributed else 0
        self.world = dist.get_world_size() if self.is_distributed else 1
        self.writes_shards = False
        self._own_channel: Channel | None = None
        self._last_vote: Future[Header] | None = None
        self._vote_is_spent = False
        self._in_touch = True
        """False once this rank has failed and the others have not answered."""

    @property
    def _channel(self) -> Channel:
        if self._own_channel is None:
            known = _CHANNELS.get(dist.group.WORLD)
            if known is None or known.broken:
                known = _CHANNELS[dist.group.WORLD] = Channel(known.generation + 1 if known else 0)
            self._own_channel = known
        return self._own_channel

    def shard_group(self) -> dist.ProcessGroup:
        self.writes_shards = True
        return gloo_group("shards")

    def _post(self, header: Header) -> Future[Header]:
        channel = self._channel
        share = channel.offer() if channel.offer else None
        return channel.submit(lambda: channel.exchange(header, share))

    def any_rank(self, *flags: bool) -> Sequence[bool]:
        """For each of up to two flags, whether any rank has set it."""
        if not self.is_distributed:
            return flags
        own = dict(zip(("first", "second")[: len(flags)], flags, strict=True))
        total = wait(self._post(Header(**own)))
        return [bool(getattr(total, name)) for name in own]

    def count(self, flag: bool) -> int:
        """How many ranks have set the flag."""
        return wait(self._post(Header(first=flag))).first if self.is_distributed else int(flag)

    def barrier(self) -> None:
        self.any_rank()

    def gather(self, value: T, group: dist.ProcessGroup | None = None) -> list[T]:
        """Every rank's value, on every rank. With a `group`, its own thread may call this."""
        if not self.is_distributed:
            return [value]
        if group is not None:
            values: list[Any] = [None] * self.world
            dist.all_gather_object(values, value, group=group)
            return values
        channel, packed = self._channel, pickle.dumps(value)
        self.barrier()
        return [pickle.loads(each) for each in wait(channel.submit(lambda: channel.gather(packed)))]

    def called_to_meet(self) -> bool:
        """Whether a rank waited in vain at the last boundary, so that all meet at this one."""
        last, self._last_vote = self._last_vote, None
        if self._vote_is_spent:
            self._last_vote = last
        return last is not None and 0 < wait(last).waiting < self.world

    def vote(self, meet: bool, share: bool) -> bool:
        """Return whether all ranks meet at this boundary. Only a rank that wants to `meet` waits.

        `share` asks for the held metrics to be exchanged, which happens in the background.
        """
        if self._vote_is_spent:
            self._vote_is_spent = False
            return False
        self._last_vote = self._post(Header(waiting=meet, voting=1, sharing=share))
        return meet and wait(self._last_vote).waiting == self.world

    @contextlib.contextmanager
    def offering(self, offer: Callable[[], Share]) -> Iterator[None]:
        """Inside, other ranks can get this rank's metrics, even while it waits for gradients."""
        channel = self._channel
        outer, channel.offer = channel.offer, offer
        try:
            yield
        finally:
            channel.offer = outer

    def share_metrics(self, early: bool) -> None:
        """Exchange the held metrics now. If that is `early`, one rank may ask alone.

        An early request pairs with whatever the other ranks send next. If all are waiting, they
        send that again. If not, it was their vote, and the request counts as this rank's vote.
        """
        answer = self._post(Header(sharing=1, reading=early))
        if wait(answer).waiting < self.world:
            self._last_vote, self._vote_is_spent = answer, True

    def record(self, error: BaseException) -> str:
        """Record this rank's error for the other ranks. Returns the run's first failure."""
        text = f"rank {self.rank} failed: {type(error).__name__}: {error}".rstrip(": ")
        text = str(error) if isinstance(error, RankError) else text
        return self._channel.record(text[:2000].encode(errors="backslashreplace").decode())

    def fail(self, error: BaseException, place: object = None, in_step: bool = False) -> bool:
        """Make every rank raise and call this. Returns whether all stand at the same `place`.

        `place` is None where this rank could not be saved. `in_step` says that the others may be
        waiting for its gradients.
        """
        if not self.is_distributed:
            return place is not None
        channel, grace = self._channel, 0 if isinstance(error, Abort) else GRACE_SECONDS
        self.record(error)
        self._in_touch = False
        try:
            heard = futures.wait([channel.submit(channel.announce_failure)], grace).done
        except BaseException:
            channel.submit(lambda: channel.gather(None))
            raise
        own = place if heard else None
        places = channel.submit(lambda: channel.gather(own))
        if own is None and not futures.wait([places], grace if heard else 0).done:
            if in_step:
                groups.hang_up()
            return False
        with contextlib.suppress(RankError):
            same = all(each == own for each in wait(places))
            self._in_touch = True
            return same and own is not None
        return False

    def explain(self, error: BaseException) -> BaseException:
        """The error to raise. A collective's error becomes that of the rank which failed first."""
        if (
            self.is_distributed
            and isinstance(error, RuntimeError)
            and not isinstance(error, RankError)
            and re.search("gloo|nccl", str(error), re.IGNORECASE)
            and not (first := self.record(error)).startswith(f"rank {self.rank} ")
        ):
            cause, error = error, RankError(first)
            error.__cause__ = cause
        return error

    def close(self, error: BaseException | None) -> None:
        """Wait until every rank has ended its run. Raises if one failed and this one did not."""
        if not self.is_distributed:
            return
        channel = self._channel
        if error is not None:
            self.record(error)

        def close_run() -> None:
            try:
                if channel.close_run(error is not None):
                    raise channel.failure("Another rank failed.")
            finally:
                channel.runs += 1

        closed = channel.submit(close_run)
        if self._in_touch:
            with contextlib.suppress(*(() if error is None else (RankError,))):
                wait(closed, "the other ranks to end the run; rank 0 may still be writing")

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If one rank raises inside, the others raise at their next exchange."""
        try:
            yield
        except BaseException as error:
            self.fail(error)
            self.close(error)
            raise
