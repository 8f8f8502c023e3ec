"""One pass over some splits, for a validation or for `predict`. For the training thread."""

import contextlib
import logging
import math
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainbus._common.checks import require_cadence, require_number
from trainbus._common.trees import map_tensors
from trainbus.engine.cadence import Every
from trainbus.engine.data.batches import BATCHES_COMPARED, EvalFeed, Job
from trainbus.engine.data.cursor import END
from trainbus.engine.data.indices import as_indices, listed
from trainbus.engine.data.loader_state import LoaderState
from trainbus.engine.data.loaders import require_iterable
from trainbus.engine.data.repeat import is_endless
from trainbus.engine.data.stream import Loading
from trainbus.engine.media import Image
from trainbus.engine.metrics.objects import MetricObjects
from trainbus.engine.metrics.values import Reading, bring_to_host, mean_of, merge, named, read
from trainbus.engine.ranks.collectives import Collectives, RankError, in_turns
from trainbus.engine.run.predictions import PerSample
from trainbus.engine.run.split_marks import Measure, totals_of
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.device import Device, Wait, using
from trainbus.engine.state.registry import State

Record = dict[str, Any]

MAX_MATRIX_METRICS = 256
"""A matrix of scores is logged as a table. Up to this size, each of its cells is a metric too."""


class Scores(dict[str, float]):
    """The metrics of some splits, by name.

    `records` has the records of each split that returned any. `media` has, by name, the scores that
    are not numbers: matrices, text and `Image`s.
    """

    def __init__(self) -> None:
        super().__init__()
        self.records: dict[str, tuple[Record, ...]] = {}
        self.media: dict[str, Any] = {}
        self.measures: dict[str, Measure] = {}
        self.splits: list[str] = []
        self.under_way: dict[str, Future[bytes]] = {}


@dataclass(frozen=True)
class Eval:
    """A split to evaluate, in eval mode and without gradients.

    Args:
        data: The batches, as a `DataLoader`, a list or another iterable.
        step: `step(batch)` returns a mapping of per-sample tensors, scalars and `Mean`s, or a list
            of records with one dict for each sample. A mapping may hold that list under "records".
            It may also hold text or an `Image`, which is logged for the first batch only.
        score: `score(records)` returns metrics of the whole split, such as BLEU.
        metrics: Objects with `update`, `compute` and `reset`, as torchmetrics' have. What the step
            returns under the same key is the tuple of arguments for `update`.
        isolate: With True, the random streams are restored after validation. With False, validation
            draws from them as it does in a hand-written loop.
        every: How often to validate this split. By default, `fit`'s `eval_every`.
        seed: With a seed, every pass draws the same random numbers, such as diffusion noise.
        write_records: With False, only `score` gets the records. No subscriber or file does.
        background: During `fit`, run `score` in another process while training goes on. `score`
            must depend only on its records. Weights, logs, bests and stops stay the same.

    Example:
        >>> def accuracy(batch):
        ...     return {"acc": model(batch[0]).argmax(1) == batch[1]}
        >>> trainer.evaluate({"val": Eval(val_loader, accuracy)})
    """

    data: Iterable[Any]
    step: Callable[[Any], Any]
    score: Callable[[list[Record]], Mapping[str, Any]] | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    isolate: bool = field(default=True, kw_only=True)
    every: Every | None = field(default=None, kw_only=True)
    seed: int | None = field(default=None, kw_only=True)
    write_records: bool = field(default=True, kw_only=True)
    background: bool = field(default=False, kw_only=True)

    def __repr__(self) -> str:
        return f"Eval({type(self.data).__name__}, {getattr(self.step, '__name__', 'step')})"

    def __post_init__(self) -> None:
        if self.every is not None:
            require_cadence("every", self.every)
        if not callable(self.step):
            raise TypeError(f"Eval takes (data, step); the step is a {type(self.step).__name__}")
        require_iterable("Eval's data", self.data)
        if is_endless(self.data):
            raise ValueError(
                "This validation would never end. Give Draws a count, or leave out Repeat."
            )
        if not isinstance(self.isolate, bool):
            raise TypeError(f"isolate must be True or False; got {self.isolate!r}")
        if self.seed is not None:
            require_number("seed", self.seed, whole=True)
            if not self.isolate:
                raise ValueError("A seed would reseed training too. Leave out isolate=False.")
        if hasattr(self.score, "compute") or not (self.score is None or callable(self.score)):
            raise TypeError(
                "Eval's score is a function of the records. "
                "A torchmetrics object goes in metrics={'name': metric}."
            )
        if self.background and not (self.score and self.isolate):
            raise ValueError("background=True needs a score, and does not go with isolate=False.")
        for name, metric in self.metrics.items():
            if not all(hasattr(metric, method) for method in ("update", "compute", "reset")):
                raise TypeError(f"metrics[{name!r}] needs update, compute and reset methods")


def check_evals(evals: object) -> dict[str, Eval]:
    if not isinstance(evals, Mapping) or not all(isinstance(e, Eval) for e in evals.values()):
        raise TypeError("evals maps names to Evals, like evals={'val': Eval(loader, step)}")
    for name in evals:
        if not isinstance(name, str) or name in ("", "train", "lr") or "/" in name:
            raise ValueError(
                f"{name!r} cannot name a split. Use text without '/', and not 'train' or 'lr'."
            )
    return dict(evals)


class Listener:
    """Is told of each stage of an evaluation. This base class, for `evaluate`, does nothing."""

    def split_start(self, split: str) -> None:
        pass

    def before_batch(self, split: str, batch: int, batches: int | None) -> bool:
        """Return False to abandon the evaluation."""
        return True

    def score(self, split: str, spec: Eval, records: list[Record]) -> object:
        """Call the split's `score`. A subclass may return a future of the result."""
        return spec.score and spec.score(records)

    def split_end(self, split: str, metrics: Mapping[str, float]) -> Mapping[str, Any]:
        """Return any further scores for the split."""
        return {}


class Evaluator:
    def __init__(
        self,
        evals: Mapping[str, Eval],
        state: State,
        device: Device,
        ranks: Collectives,
        loading: Loading,
        limit: int | None = None,
    ) -> None:
        self._evals, self._state, self._device, self._ranks = evals, state, device, ranks
        self._on_any_ranks = bool(state.global_batches())
        window = ranks.world if self._on_any_ranks else None
        self._told_of_nan: set[str] = set()
        loading = replace(loading, is_saved=False)
        job = Job(device, ranks, loading, state.parts.values(), window, limit)
        self.feeds = {k: EvalFeed(v.data, job, v.isolate, v.seed) for k, v in evals.items()}

    def run(
        self,
        listener: Listener | None = None,
        training: LoaderState | None = None,
        splits: Collection[str] | None = None,
        to_measure: Collection[str] = (),
        leaves_no_trace: bool = False,
    ) -> Scores | None:
        """Evaluate `splits`, or all. Returns None if the listener abandons the evaluation.

        A validation that is abandoned or raises will be repeated, so the random streams and the
        loaders are restored. `leaves_no_trace` restores them in any case. `training` is the state
        of the training loader. Each split in `to_measure` gets a `Measure`.
        """
        scores, listener = Scores(), listener or Listener()
        where = self._device.where
        streams, before = rng.capture(where), [feed.state_dict() for feed in self.feeds.values()]
        shared = training.generators() if training else []
        shared_states = [rng.state_of(each) for each in shared]

        def undo() -> None:
            for feed, state in zip(self.feeds.values(), before, strict=True):
                feed.load_state_dict(state)
            rng.set_states(shared, shared_states)
            rng.restore(streams, where)

        with using(where), contextlib.ExitStack() as unless_finished:
            unless_finished.callback(undo)
            with self._state.modes.evaluating() as abandon:
                try:
                    for name in self.feeds if splits is None else splits:
                        with self._isolated(name, shared):
                            if not self._split(name, scores, listener, name in to_measure):
                                abandon()
                                return None
                except BaseException:
                    abandon()
                    raise
                if leaves_no_trace:
                    abandon()
            if not leaves_no_trace:
                unless_finished.pop_all()
        return scores

    @contextlib.contextmanager
    def _isolated(self, name: str, shared: list[rng.Generator]) -> Iterator[None]:
        spec = self._evals[name]
        with contextlib.ExitStack() as stack:
            if spec.isolate:
                own = self.feeds[name].loader_state.generators()
                stack.enter_context(rng.forked(self._device.where, [*shared, *own]))
            if spec.seed is not None:
                stack.enter_context(rng.all_forked())
                torch.manual_seed(spec.seed + self._ranks.rank)
                rng.seed_host(spec.seed + self._ranks.rank)
            yield

    def _split(self, name: str, found: Scores, listener: Listener, measures: bool) -> bool:
        """Add one split's scores to `found`. False if the pass is abandoned."""
        spec, feed = self._evals[name], self.feeds[name]
        readings: list[Reading] = []
        own_records = Records(name, self._device)
        for metric in spec.metrics.values():
            metric.reset()
            if hasattr(metric, "to"):
                metric.to(self._device.where)
        objects = MetricObjects(spec.metrics, self._ranks, self._on_any_ranks)
        listener.split_start(name)
        feed.open()
        samples, totals, indices = 0, [], list[object]()
        with (
            self._naming_the_batch(name, indices),
            self._state.modes.undoing_train_mode() as after_batch,
        ):
            while (batch := feed.next()) is not END:
                indices.append(feed.indices() if feed.indexed_loader else None)
                if not listener.before_batch(name, feed.taken, feed.length):
                    return False
                # A padding batch's output is read too, since reading a DTensor is a collective.
                padding = feed.is_padding
                if measures and not padding:
                    samples += feed.size
                    totals += [read({"total": each}, 1, name) for each in totals_of(batch)]
                output = spec.step(batch)
                after_batch()
                if isinstance(output, PerSample):
                    output = output.records(batch, feed.size, feed.knows_size)
                output, given = _without_records(output, spec)
                if given is not None and not padding:
                    own_records.add(given)
                if isinstance(output, dict):
                    media = {k: v for k, v in output.items() if isinstance(v, Image | str)}
                    found.media = {f"{name}/{k}": v for k, v in media.items()} | found.media
                    output = (
                        {k: v for k, v in output.items() if k not in media} if media else output
                    )
                left_out = objects.synced if feed.is_whole_on_each_rank else spec.metrics
                output = _reduced(output, spec, left_out if padding else ())
                readings.append(read(output, feed.size, name, padding))
                objects.after_batch()
        feed.seed_alike()
        if not feed.taken:
            raise ValueError(
                f"evals[{name!r}] gave no batch. Its data is empty, or is a generator that an "
                "earlier pass used up: pass a DataLoader or a list."
            )
        scores = [read(dict(_flat(objects.compute(), found.media, name)), 1, name)]
        bring_to_host(readings + scores + totals, self._device)  # The only sync.
        self._name_a_bad_loss(name, readings, indices)
        if measures:
            own_total = [
                value for values, _ in totals for value in values.values() if math.isfinite(value)
            ]
            counts, sums = zip(*self._ranks.gather((samples, own_total)), strict=True)
            found.measures[name] = Measure(sum(counts), math.fsum(x for own in sums for x in own))
        own = readings if self._on_any_ranks else [merge(readings)]
        by_rank = self._ranks.gather((own, own_records.on_host()))
        means, _ = merge(in_turns(each for each, _ in by_rank))
        records = [each for batch in in_turns(each for _, each in by_rank) for each in batch]
        means |= merge(scores)[0]
        if spec.score:
            if not records:
                raise ValueError(f"evals[{name!r}] has a score, so its step must return records")
            if isinstance(scored := listener.score(name, spec, records), Future):
                found.under_way[name] = scored
            else:
                means |= numbers_in(scored, name, found.media, self._device)
        if more := listener.split_end(name, means):
            means |= numbers_in(more, name, found.media, self._device)
        found.update(means)
        found.splits.append(name)
        if records:
            found.records[name] = tuple(records)
        return True

    @contextlib.contextmanager
    def _naming_the_batch(self, split: str, indices: list[object]) -> Iterator[None]:
        """Add the failing batch to any error raised inside. `indices` has an item per batch."""
        try:
            yield
        except Exception as error:
            feed = self.feeds[split]
            frames = traceback.walk_tb(error.__traceback__)
            in_loader = any(frame.f_code is EvalFeed.next.__code__ for frame, _ in frames)
            if in_loader:
                indices.append(feed.indices_due() if feed.indexed_loader else None)
            if not isinstance(error, RankError):
                where = self._batch_in_words(split, len(indices), indices[-1:])
                error.add_note(f"It failed {'loading' if in_loader else 'on'} {where}.")
            raise

    def _name_a_bad_loss(self, split: str, readings: list[Reading], indices: list[object]) -> None:
        """Warn of a loss that is not finite. Other scores are often NaN where undefined."""
        for number, (values, counts) in enumerate(readings, 1):
            for name, value in values.items():
                is_bad = "loss" in name and counts[name] and not math.isfinite(value)
                if is_bad and name not in self._told_of_nan:
                    self._told_of_nan.add(name)
                    where = self._batch_in_words(split, number, indices[number - 1 : number])
                    logging.getLogger("trainbus").warning("%r is %s in %s.", name, value, where)

    def _batch_in_words(self, split: str, number: int, given: list[object]) -> str:
        words = f"batch {number} of evals[{split!r}]"
        words += f" on rank {self._ranks.rank}" * self._ranks.is_distributed
        feed = self.feeds[split]
        is_ahead = self._ranks.is_distributed and number <= BATCHES_COMPARED and not feed.is_split
        if given and not is_ahead and (known := as_indices(given[0])):
            words += f", with the dataset indices {listed(known, feed.data)}"
        return words

    def records_to_write(self, found: Scores) -> dict[str, tuple[Record, ...]]:
        return {k: v for k, v in found.records.items() if self._evals[k].write_records}


def numbers_in(
    scored: object, split: str, media: dict[str, Any], device: Device
) -> dict[str, float]:
    """Return the numbers in a `score`'s result, and put the other values into `media`."""
    if not isinstance(scored, Mapping):
        raise TypeError(f"evals[{split!r}]: score must return a mapping, like {{'bleu': x}}")
    readings = [read(dict(_flat(scored, media, split)), 1, split)]
    bring_to_host(readings, device)
    return merge(readings)[0]


def _without_records(output: Any, spec: Eval) -> tuple[Any, Iterable[object] | None]:
    if isinstance(output, list | tuple):
        return None, output
    given = output.get("records") if isinstance(output, Mapping) else None
    if isinstance(given, list | tuple) and "records" not in spec.metrics:
        return {key: value for key, value in output.items() if key != "records"}, given
    return output, None


def _reduced(output: Any, spec: Eval, left_out: Collection[str]) -> dict[str, Any]:
    """The output with per-sample values turned into `Mean`s, and the metric objects updated."""
    if isinstance(output, Tensor) and (output.ndim > 1 or not output.is_floating_point()):
        raise TypeError(
            f"A lone tensor from an Eval's step is the loss, and this is a {output.dtype} tensor "
            f"of shape {tuple(output.shape)}. Name what it measures: {{'acc': guesses == labels}}."
        )
    reduced = {}
    for key, value in named(output).items():
        if key in spec.metrics:
            if key not in left_out:
                spec.metrics[key].update(*(value if isinstance(value, tuple) else (value,)))
            continue
        if hasattr(value, "compute"):
            raise TypeError(
                f"Pass the metric object as Eval(..., metrics={{{key!r}: metric}}), and return "
                f"its arguments from the step: {{{key!r}: (predictions, targets)}}."
            )
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.tensor(value)
        if isinstance(value, Tensor) and value.ndim:
            value = mean_of(value)
        reduced[key] = value
    return reduced


def _flat(
    scores: Mapping[str, Any], media: dict[str, Any], split: str, prefix: str = ""
) -> Iterable[tuple[str, Any]]:
    """Flatten nested mappings and vectors, such as per-class scores, into `name/part` scalars.

    Matrices, lists, text and images go into `media`. A small matrix is flattened too.
    """
    for key, value in scores.items():
        is_matrix = isinstance(value, Tensor | np.ndarray) and value.ndim == 2
        if is_matrix or isinstance(value, str | Image | list):
            media[f"{split}/{prefix}{key}"] = value
            if not is_matrix or value.shape[0] * value.shape[1] > MAX_MATRIX_METRICS:
                continue
        if isinstance(value, Tensor | np.ndarray) and np.prod(value.shape) > 1:
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            yield from _flat(value, media, split, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


MAX_PINNED_BYTES = 2**28
"""With more bytes than this in transfer, wait for older batches and free their pinned memory."""


class Records:
    """Copies each batch's records to the host, since the step may reuse its tensors."""

    def __init__(self, split: str, device: Device) -> None:
        self._split, self._device = split, device
        self._batches: list[list[Record]] = []
        self._arriving: deque[tuple[Wait | None, Tensor, list[Tensor]]] = deque()
        """For each transfer: a function that waits for it, its buffer, and the tensors to fill."""
        self._pinned_bytes = 0

    def add(self, records: Iterable[object]) -> None:
        """Copy one batch's records. Device tensors of one dtype are joined into one transfer."""
        by_dtype: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = defaultdict(list)

        def copy(tensor: Tensor) -> Tensor:
            plain = type(tensor) is Tensor and tensor.layout is torch.strided
            if not (self._device.streams(tensor) and plain) or tensor.is_nested:
                return tensor.to("cpu", copy=True)
            place = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            by_dtype[tensor.dtype].append((tensor, place))
            return place

        self._batches.append(
            [
                {key: map_tensors(value, copy, _copy_array) for key, value in record.items()}
                for record in map(self._checked, records)
            ]
        )
        while self._pinned_bytes > MAX_PINNED_BYTES:
            self._unpack_oldest()
        for pairs in by_dtype.values():
            joined = torch.cat([tensor.reshape(-1) for tensor, _ in pairs])
            buffer, arrive = self._device.copy_to_host(joined)
            self._arriving.append((arrive, buffer, [place for _, place in pairs]))
            self._pinned_bytes += buffer.nbytes

    def on_host(self) -> list[list[Record]]:
        """Wait for the transfers, and return each batch's records. Scalars become numbers."""
        if self._arriving and (newest := self._arriving[-1][0]):
            newest()
        while self._arriving:
            self._unpack_oldest()
        for records in self._batches:
            for record in records:
                for key, value in record.items():
                    if isinstance(value, Tensor | np.ndarray | np.generic) and not value.ndim:
                        record[key] = value if isinstance(value, str) else value.item()
        return self._batches

    def _unpack_oldest(self) -> None:
        arrive, buffer, places = self._arriving.popleft()
        if arrive:
            arrive()
        parts = torch.split(buffer, [place.numel() for place in places])
        for place, part in zip(places, parts, strict=True):
            place.view(-1).copy_(part)
        self._pinned_bytes -= buffer.nbytes

    def _checked(self, record: object) -> Mapping[str, Any]:
        if not isinstance(record, Mapping):
            raise TypeError(
                f"The step of evals[{self._split!r}] returned a sequence of "
                f"{type(record).__name__}. Return a mapping of metrics, or a list with one dict "
                "for each sample."
            )
        return record


def _copy_array(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray) else value
