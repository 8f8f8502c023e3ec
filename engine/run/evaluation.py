"""One pass over the validation splits. For the training thread."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.cadence import Every
from engine.data.draws import is_endless
from engine.data.eval_feed import EvalFeed
from engine.data.feed import require_iterable
from engine.data.loader_state import LoaderState
from engine.data.passes import END
from engine.media import Image
from engine.metrics.objects import compute
from engine.metrics.values import Reading, mean_of, merge, named, read, tensors_in
from engine.run.records import Record, Records
from engine.runtime import rng
from engine.runtime.collectives import Collectives
from engine.runtime.device import Device, using
from engine.state.registry import State

MAX_MATRIX_METRICS = 256
"""A matrix of scores is logged as a table. Up to this size, each of its cells is a metric too."""


class Scores(dict[str, float]):
    """The metrics of some splits, by name.

    `records` has the records of each split that returned any. `media` has the scores that are no
    numbers, by name: a matrix, text or an `Image`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.records: dict[str, tuple[Record, ...]] = {}
        self.media: dict[str, Any] = {}


@dataclass(frozen=True)
class Eval:
    """A split to evaluate, in eval mode and without gradients.

    Args:
        data: The batches, as a `DataLoader`, a list or another iterable.
        step: `step(batch)` returns a mapping of per-sample tensors, scalars and `Mean`s, or a list
            of records with one dict for each sample. A mapping may hold that list under "records".
        score: `score(records)` returns metrics of the whole split, such as BLEU.
        metrics: Objects with `update`, `compute` and `reset`, as torchmetrics' have. What the step
            returns under the same key is the tuple of arguments for `update`.
        isolate: With True, the random streams are afterwards as they were before. With False,
            validation draws from them as it does in a hand-written loop.
        every: How often to validate this split. By default, `fit`'s `eval_every`.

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

    def __repr__(self) -> str:
        return f"Eval({type(self.data).__name__}, {getattr(self.step, '__name__', 'step')})"

    def __post_init__(self) -> None:
        if not isinstance(self.every, Every | None):
            raise TypeError(f"every needs a unit, like Every(steps=100); got {self.every!r}")
        if not callable(self.step):
            raise TypeError(f"Eval takes (data, step); the step is a {type(self.step).__name__}")
        require_iterable("Eval's data", self.data)
        if is_endless(self.data):
            raise ValueError("This validation would never end. Pass Draws(fn, count=...).")
        if not isinstance(self.isolate, bool):
            raise TypeError(f"isolate must be True or False; got {self.isolate!r}")
        if hasattr(self.score, "compute") or not (self.score is None or callable(self.score)):
            raise TypeError(
                "Eval's score is a function of the records. "
                "A torchmetrics object goes in metrics={'name': metric}."
            )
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


class Evaluator:
    def __init__(
        self,
        evals: Mapping[str, Eval],
        state: State,
        device: Device,
        ranks: Collectives,
        limit: int | None = None,
    ) -> None:
        self._evals, self._state, self._device, self._ranks = evals, state, device, ranks
        parts = state.parts.values()
        self.feeds = {
            name: EvalFeed(spec.data, device, ranks, limit, parts, spec.isolate)
            for name, spec in evals.items()
        }

    def run(
        self,
        should_continue: Callable[[str, int, int | None], bool] = lambda *_: True,
        training: LoaderState | None = None,
        splits: Collection[str] | None = None,
    ) -> Scores | None:
        """The scores of `splits` or of all, or None if `should_continue` said no.

        A validation that is abandoned or raises will be done again, so it leaves the streams and
        the loaders as it found them. `training` is the state of the training loader.
        """
        scores = Scores()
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
                            if not self._split(name, scores, should_continue):
                                abandon()
                                return None
                except BaseException:
                    abandon()
                    raise
            unless_finished.pop_all()
        return scores

    def _isolated(
        self, name: str, shared: list[rng.Generator]
    ) -> contextlib.AbstractContextManager[None]:
        if not self._evals[name].isolate:
            return contextlib.nullcontext()
        own = self.feeds[name].loader_state.generators()
        return rng.forked(self._device.where, [*shared, *own])

    def _split(
        self, name: str, found: Scores, should_continue: Callable[[str, int, int | None], bool]
    ) -> bool:
        """Add one split's scores to `found`. False if the pass is abandoned."""
        spec, feed = self._evals[name], self.feeds[name]
        readings: list[Reading] = []
        own_records = Records(name, self._device)
        for metric in spec.metrics.values():
            metric.reset()
            if hasattr(metric, "to"):
                metric.to(self._device.where)
        feed.open()
        while (batch := feed.next()) is not END:
            if not should_continue(name, feed.taken, feed.length):
                return False
            output = spec.step(batch)
            # A padding batch's output is read too, since reading a DTensor is a collective.
            padding = feed.is_padding
            output, listed = _without_records(output, spec)
            if listed is not None and not padding:
                own_records.add(listed)
            readings.append(read(_reduced(output, spec, padding), feed.size, name, padding))
        if not feed.taken:
            raise ValueError(
                f"evals[{name!r}] gave no batch. Its data is empty, or is a generator that an "
                "earlier pass used up: pass a DataLoader or a list."
            )

        computed = {key: compute(each, self._ranks) for key, each in spec.metrics.items()}
        scores = [read(dict(_flat(computed, found.media, name)), 1, name)]
        self._to_host(readings + scores)  # The split's one sync, which the records arrive before.
        by_rank = self._ranks.gather((merge(readings), own_records.on_host()))
        means, _ = merge(reading for reading, _ in by_rank)
        turns = range(max(len(batches) for _, batches in by_rank))
        records = [r for i in turns for _, own in by_rank if i < len(own) for r in own[i]]
        if spec.score:
            if not records:
                raise ValueError(f"evals[{name!r}] has a score, so its step must return records")
            scored = spec.score(records)
            if not isinstance(scored, Mapping):
                raise TypeError(f"evals[{name!r}]: score must return a mapping, like {{'bleu': x}}")
            scores.append(read(dict(_flat(scored, found.media, name)), 1, name))
            self._to_host(scores)
        for each in scores:
            means |= merge([each])[0]
        found.update(means)
        if records:
            found.records[name] = tuple(records)
        return True

    def _to_host(self, readings: list[Reading]) -> None:
        if places := tensors_in(readings):
            numbers = self._device.download([part[name] for part, name in places])()
            for (part, name), number in zip(places, numbers, strict=True):
                part[name] = number


def _without_records(output: Any, spec: Eval) -> tuple[Any, Iterable[object] | None]:
    if isinstance(output, list | tuple):
        return None, output
    listed = output.get("records") if isinstance(output, Mapping) else None
    if isinstance(listed, list | tuple) and "records" not in spec.metrics:
        return {key: value for key, value in output.items() if key != "records"}, listed
    return output, None


def _reduced(output: Any, spec: Eval, padding: bool) -> dict[str, Any]:
    """The output with per-sample values turned into `Mean`s, and the metric objects updated."""
    if isinstance(output, Tensor) and (output.ndim > 1 or not output.is_floating_point()):
        raise TypeError(
            f"A lone tensor from an Eval's step is the loss, and this is a {output.dtype} tensor "
            f"of shape {tuple(output.shape)}. Name what it measures: {{'acc': guesses == labels}}."
        )
    reduced = {}
    for key, value in named(output).items():
        if key in spec.metrics:
            if not padding:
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
    """Nested mappings and vectors, such as a score for each class, as `name/part` scalars.

    What is no number, nor a small tensor of them, is put into `media`.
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
