"""`prefetch=True`: one set of workers, which go on from the end of a pass into the next.

What they are given of the next pass is a guess. When that pass opens, its sampler runs as usual.
If it gives other indices, or the dataset has changed, the workers start again. So the batches never
depend on what was loaded early, and a checkpoint holds none of it.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any, Self

from trainbus._common import torch_private
from trainbus._common.trees import first_difference
from trainbus.engine.data import samplers
from trainbus.engine.data.loader_workers import held_by_workers
from trainbus.engine.data.samplers import ResumableSampler, Seeded
from trainbus.engine.data.search import has, search
from trainbus.engine.data.sources import SameMoment, SamplerSource, has_true_length
from trainbus.engine.protocols import is_stateful
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.device import Device

AT_A_TIME = 32
"""How many batches' indices are drawn for one swap of the random streams."""

NO_PREFETCH = (
    "prefetch=True leaves the training loader as it is. It needs a plain DataLoader over an "
    "indexed dataset, with num_workers of 1 or more, and without in_order=False."
)


@dataclass(frozen=True)
class Passes:
    """Which pass follows which."""

    are_epochs: bool
    """Whether they are training's, and so told to `set_epoch`."""
    repeat: bool = False
    """Whether each has the number 1, as those of an isolated validation have."""
    last: float = math.inf


def can_prefetch(data: Any) -> bool:
    if is_stateful(data) or not samplers.is_indexed(data):
        return False
    return data.num_workers > 0 and getattr(data, "in_order", True)


def _drawn_apart(sampler: Iterable[Any], seed: int) -> Iterator[Any]:
    """A sampler's indices, drawn with the global streams seeded, and then put back."""
    with rng.forked():
        rng.seed_host(seed)
        rest = (each for each in sampler)  # So that `islice` cannot make it rewind.
        some, streams = list(islice(rest, AT_A_TIME)), rng.capture()
    yield from some
    while len(some) == AT_A_TIME:
        with rng.forked():
            rng.restore(streams)
            some, streams = list(islice(rest, AT_A_TIME)), rng.capture()
        yield from some


class _Order(ResumableSampler):
    """Unlike a generator, it has more to give after it has ended, once another pass opens."""

    def __init__(self, inner: Any) -> None:
        super().__init__(inner, seeds_batches=True)
        self.begin(0)
        self.tasks: Iterator[Seeded] = iter(())

    def indices(self) -> Iterable[Any]:
        return _drawn_apart(super().indices(), self.seed)

    def this_pass(self) -> Iterator[Seeded]:
        return super().__iter__()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Seeded:
        return next(self.tasks)


class PrefetchSource(SamplerSource):
    """All of it runs on the training thread. Only its `Receiver` has another."""

    _order: _Order

    def __init__(self, data: Any, device: Device, rank: int, passes: Passes) -> None:
        super().__init__(data, device, rank, _Order(samplers.order_of(data)))
        self._running.__dict__["persistent_workers"] = False  # There is only one iterator.
        self._passes, self._depth = passes, data.num_workers * data.prefetch_factor
        held = search(held_by_workers(data.dataset, data.collate_fn))
        self._told_epoch = passes.are_epochs and any(has(x.value, "set_epoch") for x in held)
        self._guessed: list[Seeded] = []
        """What the workers have been given of the next pass."""
        if not passes.are_epochs:  # Having a validation must not move training's streams.
            with rng.forked(generators=[data.generator] if data.generator else []):
                self._seed = rng.mix(self._draw_seed())  # Training will draw the same number.

    def prepare(self, number: int) -> None:
        """Start the workers on a pass that will open later."""
        can_keep = torch_private.WorkerQueues.are_known() and not self._needs_new_workers()
        if self._receiver is None and can_keep:
            self._workers_are_stale()
            self._order.tasks = self._noting(self._guess(number))
            self._start_workers(number)

    def open(self, epoch: int, skip: int = 0, check: SameMoment | None = None) -> None:
        order = self._order
        # A replay of the first epoch draws it again, since the shuffle may share its generator.
        if self._seed is None or (epoch == 1 and self._passes.are_epochs):
            self._seed = self._draw_seed()
        keep = not (self._workers_are_stale() or self._needs_new_workers() or order.issued)
        order.begin(skip, self._rereads() if check and skip else 0)
        order.seed = self._seed_of(epoch)
        tasks = order.this_pass()
        first = list(islice(tasks, self._depth))
        guessed, self._guessed = self._guessed, []
        if not (keep and self._receiver and _same(guessed, first[: len(guessed)])):
            self.close()
            guessed = []
        order.tasks = self._tasks(epoch, first, tasks, given=len(guessed))
        if self._receiver is None:
            self._start_workers(epoch)
        else:
            for _ in range(self._depth - len(guessed)):
                self._receiver.queues.hand_out_a_task()
            self._receiver.ask()
        self._pass_over(skip, check)

    def _keeps_workers(self) -> bool:
        return not self._needs_new_workers()

    def _as_in_one_process(self, sampler: Iterable[Any], epoch: int) -> Iterable[Any]:
        return _drawn_apart(sampler, rng.mix(self._seed or 0, epoch, 0))

    def _needs_new_workers(self) -> bool:
        """Whether workers that were kept would differ from those of a resumed run."""
        changed = self._changed_in_workers and not self.data.persistent_workers
        return self._told_epoch or bool(changed)

    def _start_workers(self, number: int) -> None:
        # Workers that are kept get the same `get_worker_info().seed` in whichever pass they start.
        seed = self._seed_of(number if self._needs_new_workers() else 0)
        self._running.generator.manual_seed(seed)
        self._start()
        self._receive_ahead()

    def _tasks(
        self, number: int, first: list[Seeded], rest: Iterator[Seeded], given: int
    ) -> Iterator[Seeded]:
        yield from first[given:]
        yield from rest
        if number < self._passes.last and not self._needs_new_workers():
            repeats = self._passes.repeat
            yield from self._noting(first if repeats else self._guess(number + 1))

    def _noting(self, guesses: list[Seeded]) -> Iterator[Seeded]:
        for task in guesses:
            self._guessed.append(task)
            yield task

    def _guess(self, number: int) -> list[Seeded]:
        """The first tasks of a later pass. Only torch's samplers are sure to bear an extra run."""
        if not has_true_length(self.data):
            return []
        sampler, seed = self._order.inner, self._seed_of(number)
        with rng.forked(self._device.where, rng.generators_in(sampler)):
            try:
                if self._passes.are_epochs:
                    samplers.set_epoch(sampler, number)
                first = islice(_drawn_apart(sampler, seed), self._depth)
                places = map(turns.number, count()) if (turns := self._order.turns) else count()
                return [Seeded(each, seed, next(places)) for each in first]
            except Exception:  # If the cause lasts, it is raised when that pass opens.
                return []
            finally:
                if self._passes.are_epochs:
                    samplers.set_epoch(sampler, number - 1)

    def next(self) -> Any:
        if not self._order.issued:  # Whatever the workers still owe belongs to the next pass.
            raise StopIteration
        return super().next()

    def close(self) -> None:
        super().close()
        self._order.tasks = iter(())


def _same(guessed: list[Seeded], real: list[Seeded]) -> bool:
    one, other = ([task.arguments for task in tasks] for tasks in (guessed, real))
    return len(one) == len(other) and first_difference(one, other) is None
