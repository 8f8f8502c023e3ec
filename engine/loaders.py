"""Private copies of a user's `DataLoader` that can skip batches and be split between ranks."""

import contextlib
import copy
import functools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from engine import randomness, ranks
from engine.batches import fingerprint
from engine.subscribers import is_stateful

Data = TypeVar("Data", bound=Iterable[Any])


def is_plain_loader(data: object) -> bool:
    return isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__


def is_indexed(data: Any) -> bool:
    """Whether this is an ordinary loader, whose batches follow from a sampler's indices."""
    return is_plain_loader(data) and not isinstance(data.dataset, IterableDataset)


def order_of(loader: Any) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def altered(loader: Any, order: Any = None, **fields: Any) -> Any:
    """A shallow copy with other fields, which keeps a subclass and all its other settings."""
    clone = copy.copy(loader)
    if order is not None:
        fields["sampler" if loader.batch_sampler is None else "batch_sampler"] = order
    vars(clone).update(fields, _iterator=None)  # DataLoader refuses plain assignment.
    return clone


def parts_of(data: Any) -> list[Any]:
    """A loader, its dataset and its samplers."""
    parts = [data, *(getattr(data, name, None) for name in ("dataset", "sampler", "batch_sampler"))]
    parts += [getattr(parts[-1], name, None) for name in ("sampler", "inner")]
    return list({id(part): part for part in parts if part is not None}.values())


def outline(data: Any) -> int:
    """A checksum of the counters and lists that a user's own sampler or iterable keeps.

    If a freshly built one differs, it carries something from epoch to epoch that is not saved.
    """
    found = []
    for part in parts_of(data):
        ours = type(part).__module__.partition(".")[0] in ("torch", "engine")
        if isinstance(part, Iterable) and not ours and not is_stateful(part):
            for value in getattr(part, "__dict__", {}).values():
                if type(value) in (int, list):
                    found.append(fingerprint(value[:8] if type(value) is list else value))
    return fingerprint(found)


def set_epoch(data: Any, epoch: int) -> None:
    """Tell whatever reshuffles by epoch, as `DistributedSampler` does. It counts from 0."""
    for holder in parts_of(data):
        if callable(tell := getattr(holder, "set_epoch", None)):
            tell(epoch - 1)


class Order:
    """Stands in for a loader's sampler: skips batches unloaded, and seeds workers for each one."""

    def __init__(self, inner: Any, workers: bool) -> None:
        self.inner, self._workers = inner, workers
        self.skip, self.seed = 0, 0
        self.skipped: Any = None
        """The indices of the last batch skipped."""
        self.issued: deque[Any] = deque()
        """The indices of the batches handed to the loader, which runs ahead of the loop."""

    def __len__(self) -> int:
        return len(self.inner)

    def begin(self) -> None:
        self.issued.clear()
        self._rest: Iterator[tuple[int, Any]] | None = None

    def advance(self) -> Iterator[tuple[int, Any]]:
        """Start the sampler, which draws its shuffle, and pass over the skipped batches."""
        if self._rest is None:
            self._rest = enumerate(self.inner)
            for _, self.skipped in islice(self._rest, self.skip):  # noqa: B020
                pass
        return self._rest

    def __iter__(self) -> Iterator[Any]:
        for number, indices in self.advance():
            self.issued.append(indices)
            yield _Seeded(indices, self.seed, number) if self._workers else indices


class _Seeded:
    """Indices that seed the worker which unpickles them, just before it loads their samples.

    A batch's augmentation then depends on its number alone: not on which worker loads it, nor on
    what that worker loaded before. The dataset needs no wrapper.
    """

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


def _seed_worker(indices: Any, seed: int, number: int) -> Any:
    randomness.seed_host(randomness.mix(seed, number))
    return indices


@contextlib.contextmanager
def shielded(loader: Any) -> Iterator[None]:
    """Let the workers started inside outlive the signals that the main process handles.

    A signal to the whole process group would kill them, and torch would then raise in the middle
    of a step, before anything could be saved.
    """
    names = ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, "sigwaitinfo") else ()
    handled = {
        number
        for number in (signal.Signals[name] for name in names)
        if callable(handler := signal.getsignal(number))
        and handler is not signal.default_int_handler
    }
    if not handled or not loader.num_workers:
        yield
        return
    user_init = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(_shield_worker, handled, os.getpid(), user_init)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, handled)  # Inherited, so there is no gap.
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        loader.worker_init_fn = user_init


def _shield_worker(
    handled: set[signal.Signals], trainer: int, user_init: Callable[[int], None] | None, worker: int
) -> None:
    def obey_only_the_trainer() -> None:
        # torch's own watchdog misses a trainer that is killed while this worker starts.
        parent = multiprocessing.parent_process()
        while parent and parent.is_alive():
            received = signal.sigtimedwait(handled, 1)
            if received and received.si_pid == trainer and received.si_signo == signal.SIGTERM:
                break  # This is how torch ends a worker that does not leave when asked.
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, handled)
    threading.Thread(target=obey_only_the_trainer, daemon=True).start()
    if user_init:
        user_init(worker)


class Share:
    """One rank's turn of a sampler's batches, in an order that all ranks draw alike."""

    def __init__(self, inner: Any, group: ranks.Ranks) -> None:
        self.inner, self.rank, self.world = inner, group.rank, group.world
        self.seed = group.gather(torch.initial_seed())[0]
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        set_epoch(self.inner, epoch + 1)

    def __len__(self) -> int:
        return len(range(self.rank, len(self.inner), self.world))

    def __iter__(self) -> Iterator[Any]:
        seed = randomness.mix(self.seed, self.epoch)
        own = [g for g in randomness.generators_in(self.inner) if isinstance(g, torch.Generator)]
        with randomness.forked(generators=own):
            randomness.seed_host(seed)
            for generator in own:
                generator.manual_seed(seed)
            batches = list(islice(self.inner, self.rank, None, self.world))
        yield from batches


class Turns:
    """One rank's turn of the batches of an iterable, which every rank reads whole."""

    def __init__(self, data: Iterable[Any], group: ranks.Ranks) -> None:
        self.dataset, self.rank, self.world = data, group.rank, group.world

    def __iter__(self) -> Iterator[Any]:
        return islice(self.dataset, self.rank, None, self.world)

    def __len__(self) -> int:
        if not isinstance(self.dataset, Sized):
            raise TypeError("This data has no length")
        return len(range(self.rank, len(self.dataset), self.world))


def split(loader: Data) -> Data:
    """Under torchrun, this rank's share of a loader's batches. Otherwise the loader itself.

    The ranks take batches in turn, so one step covers `world_size` batches. No sample is repeated.
    """
    if not ranks.join():
        return loader
    data: Any = loader
    group = ranks.Ranks()
    if isinstance(getattr(data, "sampler", None), DistributedSampler) or (
        isinstance(data, Turns) or isinstance(getattr(data, "batch_sampler", None), Share)
    ):
        raise ValueError("This loader is split already. Drop its DistributedSampler, or split().")
    if is_indexed(data):
        data = altered(data, Share(order_of(data), group))
    elif isinstance(data, Sequence):
        data = data[group.rank :: group.world]
    else:
        data = Turns(data, group)
    return data  # type: ignore[no-any-return]
