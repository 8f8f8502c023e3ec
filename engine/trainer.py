"""`Engine`, the class that users hold."""

import contextlib
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from trainbus._checkpoint.checkpoint import Checkpoint
from trainbus._common.checks import require_count, require_number, require_positive
from trainbus.engine.bus.signals import Bus
from trainbus.engine.cadence import Every
from trainbus.engine.commands import Log
from trainbus.engine.data.loaders import is_one_shot
from trainbus.engine.data.repeat import Repeat, is_endless
from trainbus.engine.data.stream import Loading
from trainbus.engine.debug.explain import explain
from trainbus.engine.debug.explanation import Explanation
from trainbus.engine.debug.range_test import RangeTest, range_test
from trainbus.engine.debug.replay import revisit
from trainbus.engine.protocols import Loadable
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.run.build import build_attempt
from trainbus.engine.run.config import EngineConfig, FitConfig
from trainbus.engine.run.diagnostics import NAME_THEM, check_guards, warn_of_plan
from trainbus.engine.run.evaluation import Eval, Evaluator, Scores, check_evals
from trainbus.engine.run.hosting import Host
from trainbus.engine.run.predictions import PerSample, unwrapped
from trainbus.engine.run.result import Result
from trainbus.engine.run.run_state import contents_of
from trainbus.engine.run.score_process import require_independent
from trainbus.engine.run.trial import run_dry
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.device import choose, open_device
from trainbus.engine.state.registry import State
from trainbus.engine.timers import Timers

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class Engine:
    """Runs `step(batch)` over the data, and tells its subscribers what happened.

    Its attribute `step` is the number of updates done, and `epoch` the current epoch, from 1. Both
    are right inside the step, and after a resume or a roll-back. During `fit`, `batch_index` is the
    place of the latest training batch in its epoch, from 0.

    Args:
        step: Returns a scalar, a `Mean`, a mapping of those, or None. Usually a `Backprop`.
            An engine without one can still `evaluate` and `predict`.
        state: Everything that a checkpoint must hold, by name. A `Backprop` adds its own parts.
        device: Where batches are moved. By default, the model's device. If a device is given, the
            modules in `state` move there too. "auto" takes a GPU if there is one.
        queue_size: How many events a writer may fall behind before the loop waits for it.
        overlap_saves: With False, a snapshot is copied before the next step starts.
        spare_mb: A state below this size gets a second set of host buffers when the disk falls
            behind, so that the loop need not wait for the last write. 0 turns that off.

    Example:
        >>> trainer = Engine(Backprop(model, optimizer, loss))
        >>> trainer.fit(train_loader, epochs=2, evals=evals)
    """

    def __init__(
        self,
        step: Callable[[Any], Any] | None = None,
        *,
        state: Mapping[str, Any] | None = None,
        device: str | torch.device | None = None,
        queue_size: int = 10_000,
        overlap_saves: bool = True,
        spare_mb: float = 500,
    ) -> None:
        if not (step is None or callable(step)):
            raise TypeError(
                "Engine takes a function of one batch, such as Backprop(model, optimizer, loss); "
                f"got {step!r:.80}"
            )
        require_count("queue_size", queue_size)
        if spare_mb != 0:
            require_positive("spare_mb", spare_mb)
        self.bus = Bus()
        parts = State(step, state, None if device is None else choose(device))
        for name, part in parts.parts.items():
            # A ReduceLROnPlateau is here so that a handler can step it with a metric.
            by_cadence = isinstance(part, LRScheduler) and not isinstance(part, ReduceLROnPlateau)
            if parts.step and by_cadence:
                warnings.warn(
                    f"state[{name!r}] is saved, but the engine does not step it. "
                    "For that, attach TorchScheduler(scheduler, every).",
                    stacklevel=2,
                )
        self._config = EngineConfig(
            _no_step if step is None else step, parts, self.bus, queue_size, overlap_saves, spare_mb
        )
        # Held by whichever thread is using the model. That thread may take it again, so that a
        # `def` handler can call `evaluate`.
        self._in_use = threading.RLock()

    @property
    def step(self) -> int:
        return self._config.position.step

    @property
    def epoch(self) -> int:
        return self._config.position.epoch

    @property
    def batch_index(self) -> int:
        return feed.index if (feed := self._config.feed()) else 0

    def attach(self, *subscribers: object) -> Self:
        """Connect the `on_...` methods of each object, and raise now if any method is wrong.

        A subscriber replaces another of its class and name that writes the same files, or that ran
        in an earlier `fit`. So a notebook cell can be run again. Other duplicates cause a warning.
        """
        self.bus.attach(*subscribers)
        return self

    def detach(self, *subscribers: object) -> Self:
        """Remove subscribers, with their saved state and rate factors. It also works in a run.

        Args:
            subscribers: Attached objects or connected functions. A class or a name, such as
                `WarmupCosine` or "notify", removes every subscriber of that class or name.

        Example:
            >>> from trainbus import WarmupCosine
            >>> trainer.detach(WarmupCosine).attach(WarmupCosine(warmup_steps=4))
        """
        self.bus.detach(*subscribers)
        return self

    def on(
        self, event_type: type, *, errors: Literal["raise", "warn"] = "raise"
    ) -> Callable[[F], F]:
        """A decorator that connects one function, `def` or `async def`, to one type of event.

        Args:
            event_type: The event's class.
            errors: With `"warn"`, an exception in the function is a warning and the run goes on.
                The function still gets the later events.

        Example:
            >>> @trainer.on(EpochEnd, errors="warn")
            ... async def tell_the_team(event):
            ...     raise ConnectionError("the chat service is down")
            >>> assert trainer.fit(train_loader, epochs=2).reason == "finished"
        """
        if errors not in ("raise", "warn"):
            raise ValueError(f"errors must be 'raise' or 'warn'; got {errors!r}")
        signal = self.bus.signal(event_type)
        return signal.connect_with_warnings if errors == "warn" else signal.connect

    def emit(self, event: object) -> None:
        """Send an event of your own, from a step or a `def` handler, or a `Log` from a step.

        Args:
            event: An instance of any dataclass. `async def` handlers get a copy of it, with its
                tensors on the host. Making that copy does not wait for the device. A `Log` joins
                the record of the step, or of the validation, that is under way.
        """
        if type(event) is Log and Log not in self.bus.signals:
            if dispatcher := self.bus.dispatcher:
                dispatcher.require_training_thread("log")
                dispatcher.logged_in_step.update(event.values)
            return
        if isinstance(event, type):
            raise TypeError(f"emit takes an instance: write {event.__name__}(...), not the class")
        self.bus.signal(type(event)).send(event)

    def fit(
        self,
        data: Iterable[Any],
        *,
        epochs: int | None = None,
        steps: int | None = None,
        evals: Mapping[str, Eval] | None = None,
        eval_every: Every | None = Every(epochs=1),
        resume: Loadable | Mapping[str, Any] | str | os.PathLike[str] | None = None,
        dry_run: bool = False,
        prefetch: bool = True,
        eval_first: bool = False,
        whole_epochs: bool = False,
        reopen: bool = False,
        apply_changes: bool = False,
        seed_batches: bool = True,
        start_at: tuple[int, int] = (0, 0),
    ) -> Result:
        """Train until `epochs` or `steps`, counted from the start of the run, or until a `Stop`.

        When this returns or raises, all writers have finished.

        Args:
            data: The batches of one epoch: a `DataLoader`, a list or another iterable.
            epochs: The epoch after which the run ends. With `math.inf`, only a `Stop` ends it.
            steps: The update after which the run ends.
            evals: The splits to validate on, by name.
            eval_every: How often to validate. With None, only when a handler returns `Validate()`.
            resume: A `Checkpoint`, its path or its contents, or None to start afresh.
            dry_run: Try a few batches, a save and a load, write no file, and put everything back.
            prefetch: With False, a loader's workers load no batch before its pass has begun. It
                changes no result.
            eval_first: Also validate every split before the first step.
            whole_epochs: Delay saves, and stops that are not final, until the epoch's end. Use it
                for data whose batches cannot be read again.
            reopen: Continue a resumed run that had come to a final stop, such as an early stop.
            apply_changes: On a resume, accept another optimizer, other parameter groups, new
                entries of `state` or another training set. An edited rate or setting always
                applies.
            seed_batches: With False, a loader with workers is read like any other iterable, in
                validation too. It draws as in a plain loop, and a resume loads the epoch's
                earlier batches again.
            start_at: The numbers of steps and whole epochs made before this run, as by another
                engine. A fresh run counts on from there.
        """
        if isinstance(resume, str | os.PathLike):
            resume = Checkpoint.read(resume)
        options = eval_every, prefetch, eval_first, whole_epochs, reopen, apply_changes
        splits = {} if evals is None else evals
        fit = FitConfig(data, epochs, steps, splits, *options, seed_batches, start_at)
        with self._training():
            check_guards(self.bus.subscribers, data)
            state = self._config.state
            of_the_run = self, *state.parts.values(), *state.trained_parameters()
            for name, split in fit.evals.items():
                if split.background and split.score:
                    require_independent(name, split.score, of_the_run)
            if dry_run:
                return run_dry(self._config, fit)
            self._config.as_built = None
            with Collectives().failing_together():
                # In a list, so that this frame lets go of it: it is as large as the state.
                saved = [None if resume is None else contents_of(resume)]
                self._config.state.take_names_from(saved[0]["state"].keys() if saved[0] else ())
                attempt = build_attempt(self._config, fit)
                saves = attempt.run_state.saves
                warn_of_plan(attempt.start, fit, self._config.state, saves, attempt.ranks)
            with self._config.state.modes.training():
                return attempt.execute(saved.pop(), getattr(resume, "path", None))

    def revisit(
        self,
        steps: Iterable[int],
        /,
        data: Iterable[Any],
        probe: Callable[[], T] | None = None,
        **as_for_fit: Any,
    ) -> dict[int, T | None]:
        """Bring back the state after each of some past steps, and return `{step: probe()}`.

        This replays the steps from the nearest attached checkpoint, or else from the model as
        built, and obeys the journal. No file is changed, so the run may be live. The state is left
        as it was after the last step. If the replay differs from the run's record, it warns.

        Args:
            steps: The steps' numbers. They are visited in rising order.
            data: The training data that `fit` had.
            probe: Called after each step. Its random draws and its changes to the state are undone.
            **as_for_fit: The other arguments that `fit` had, such as `epochs` and `evals`.

        Example:
            >>> scores = trainer.revisit([2, 4], train_loader, lambda: trainer.evaluate(evals))
        """
        if not isinstance(steps, Iterable):
            raise TypeError(f"revisit takes a list of steps, like [10, 20]; got {steps!r:.40}")
        for step in (wanted := list(steps)):
            require_number("A step", step, whole=True)
        if not (probe is None or callable(probe)):
            raise TypeError(f"probe is a function with no argument; got {probe!r:.60}")
        fit = self._as_for_fit(data, max([1, *wanted]), as_for_fit)
        with self._training(needs_state="revisit"), self._config.state.modes.training():
            return revisit(self._config, fit, map(int, wanted), probe)

    def explain(
        self, step: int, data: Iterable[Any], *, skipped: int = False, **as_for_fit: Any
    ) -> Explanation:
        """Make a past step again, and find the samples or the module that made it go wrong.

        It reaches the step as `revisit` does. If the weights were already bad, it goes back to the
        step that spoiled them. The model and the optimizer are left as just before the step.

        Args:
            step: The step's number, as the log and the messages give it.
            data: The training data that `fit` had.
            skipped: With True, use the batches that a roll-back skipped at this step. With 2, use
                those that the second roll-back there skipped, and so on.
            **as_for_fit: The other arguments that `fit` had, such as `epochs` and `evals`.

        Example:
            >>> print(trainer.explain(3, train_loader, epochs=2))
        """
        require_count("step", step)
        require_count("skipped", int(skipped) + 1)
        fit = self._as_for_fit(data, step, as_for_fit)
        with self._training(needs_state="explain"), self._config.state.modes.training():
            return explain(self._config, fit, step, int(skipped))

    def _as_for_fit(self, data: Iterable[Any], last: int, arguments: dict[str, Any]) -> FitConfig:
        """Build a replay's `FitConfig`. If the arguments have no limit, it ends at step `last`."""
        given = inspect.signature(Engine.fit).bind(self, data, **arguments)
        given.apply_defaults()
        options = given.arguments
        steps = options["steps"] or (None if options["epochs"] else last)
        names = "eval_every", "prefetch", "eval_first", "seed_batches", "start_at"
        others = {name: options[name] for name in names}
        return FitConfig(data, options["epochs"], steps, options["evals"] or {}, **others)

    def find_lr(
        self, data: Iterable[Any], *, lowest: float = 1e-7, highest: float = 10.0, steps: int = 100
    ) -> RangeTest:
        """Train at a rate that rises evenly on a log scale, until the loss diverges.

        No subscriber gets these steps, and all state is restored afterwards.

        Args:
            data: The training data. It is repeated if it is too short.
            lowest: The rate of the first step.
            highest: The rate of the last.
            steps: The most steps to make.

        Example:
            >>> print(trainer.find_lr(train_loader).suggestion)
        """
        require_positive("lowest", lowest)
        require_count("steps", steps)
        if not (highest > lowest and steps > 1):
            raise ValueError("find_lr needs two steps or more, and highest above lowest.")
        if is_one_shot(data):
            raise ValueError(
                "find_lr would use up part of a generator. Pass a DataLoader or a list."
            )
        rates = [lowest * (highest / lowest) ** (n / (steps - 1)) for n in range(steps)]
        fit = FitConfig(
            data if is_endless(data) else Repeat(data), None, steps, {}, Every(epochs=1)
        )
        with self._training(needs_state="find_lr"):
            return range_test(self._config, fit, rates)

    def evaluate(self, evals: Mapping[str, Eval]) -> Scores:
        """The metrics of one pass over each split. It sends none of the loop's events.

        The result is a dict. Its `records` has each split's records, and its `media` any matrix,
        text or image among the scores. During `fit`, only the training thread may call it.
        """
        config, ranks = self._config, Collectives()
        with self._using_the_model(), contextlib.ExitStack() as stack:
            device = open_device(config.state.device())
            if self.bus.dispatcher is None:  # For the events that the steps themselves emit.
                dispatcher = self.bus.new_dispatcher(
                    Timers(), device, config.queue_size, not ranks.rank
                )
                stack.callback(dispatcher.failures.raise_any)
                stack.callback(dispatcher.drain)
                stack.enter_context(self.bus.running(dispatcher))
                stack.enter_context(ranks.failing_together())
                stack.enter_context(config.state.modes.between_runs())
            evaluator = Evaluator(check_evals(evals), config.state, device, ranks, Loading(device))
            for feed in evaluator.feeds.values():
                stack.callback(feed.close)
            found = evaluator.run()
            ranks.barrier()  # A score may have failed on one rank alone.
        assert found is not None
        return found

    def predict(self, data: Iterable[Any], step: Callable[[Any], Any]) -> list[Any]:
        """One record for each sample, in data order and on the host. It runs as a validation does.

        Args:
            data: The batches. On several ranks every rank gets all records, and `split(data)`
                shares the work.
            step: `step(batch)` returns a list with an item for each sample, a tensor with a row for
                each sample, or a dict or tuple of those. A dict gives a dict for each sample,
                and a tuple gives a tuple.

        Example:
            >>> guesses = trainer.predict(val_loader, lambda batch: model(batch[0]).argmax(1))
        """
        found = self.evaluate({"predict": Eval(data, lambda batch: PerSample(step(batch)))})
        return unwrapped(found.records.get("predict", ()))

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Inside, the models are as in a validation: in eval mode, averaged, and with no gradients.

        The training weights, modes and random streams are restored afterwards. During `fit`, use it
        only in `def` handlers.

        Example:
            >>> with trainer.evaluating():
            ...     guesses = model(next(iter(val_loader))[0])
        """
        state = self._config.state
        with self._using_the_model(), contextlib.ExitStack() as stack:
            if self.bus.dispatcher is None:
                stack.enter_context(state.modes.between_runs())
            stack.enter_context(rng.forked(state.device()))
            stack.callback(stack.enter_context(state.modes.evaluating()))
            yield

    def _host(self, fit: FitConfig, save: Callable[[], None]) -> Host:
        """For the plug-ins, whose loop is another engine's."""
        return Host(self._config, fit, save)

    def __repr__(self) -> str:
        attached = [each.label for each in self.bus.subscribers if not each.parent]
        return f"Engine(state={list(self._config.state.parts)}, subscribers={attached})"

    @contextlib.contextmanager
    def _training(self, needs_state: str | None = None) -> Iterator[None]:
        """Wrap a call that makes steps. `needs_state` is the call's name, if it undoes them."""
        if self._config.step is _no_step:
            _no_step(None)
        if needs_state and not self._config.state.optimizers:
            raise ValueError(
                f"{needs_state} can undo only what the engine knows of. Use {NAME_THEM}."
            )
        with self._using_the_model():
            if self.bus.dispatcher:
                raise RuntimeError(
                    "This engine is running already. Build another for a second run."
                )
            self.bus.read_offers_again()
            with self._config.state.in_a_run():
                yield

    @contextlib.contextmanager
    def _using_the_model(self) -> Iterator[None]:
        if not self._in_use.acquire(blocking=False):
            raise RuntimeError(
                "This engine is running already, on another thread. To evaluate during a run, use "
                "a `def` handler, not an `async def` one. For a second run, build another engine."
            )
        try:
            yield
        finally:
            self._in_use.release()


def _no_step(batch: object) -> None:
    raise TypeError("This engine has no step to train with. Build it as Engine(step, ...).")
