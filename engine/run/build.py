"""Wires the parts of one attempt together. Each part gets only the objects that it uses."""

import functools
import math
from dataclasses import dataclass

from trainbus._checkpoint import migration
from trainbus._common.trees import ReadOnlyDict
from trainbus.engine.cadence import Every
from trainbus.engine.data.batches import Job
from trainbus.engine.data.feed import Feed, RepeatFeed
from trainbus.engine.data.repeat import Repeat
from trainbus.engine.data.stream import Loading
from trainbus.engine.data.turns import UPDATE
from trainbus.engine.events import RunStart
from trainbus.engine.metrics.buffer import MetricBuffer, SharedMetrics
from trainbus.engine.optim.backprop import StepContext, can_sit_out
from trainbus.engine.ranks.collectives import Collectives
from trainbus.engine.rates.learning_rates import LearningRates
from trainbus.engine.rates.settings import Settings
from trainbus.engine.run import parts
from trainbus.engine.run.attempt import Attempt
from trainbus.engine.run.config import EngineConfig, FitConfig
from trainbus.engine.run.divergence import Divergence
from trainbus.engine.run.epoch_start import EpochSettings
from trainbus.engine.run.evaluation import Evaluator
from trainbus.engine.run.journal import Journal
from trainbus.engine.run.learning import LearningChecks
from trainbus.engine.run.loop import TrainLoop
from trainbus.engine.run.position import Position, ValidationPlan
from trainbus.engine.run.run_state import RunState
from trainbus.engine.run.scoring import Scorer
from trainbus.engine.run.swaps import OptimizerSwaps
from trainbus.engine.run.trail import Trail
from trainbus.engine.run.updater import Updater
from trainbus.engine.runtime import rng
from trainbus.engine.runtime.device import open_device
from trainbus.engine.state.snapshot import Snapshots
from trainbus.engine.state.subscriber_states import stateful_subscribers
from trainbus.engine.timers import Timers


@dataclass(frozen=True)
class Miniature:
    """Cuts a run's epochs short. The subscribers are still told their real length."""

    train_batches: int | None
    eval_batches: int | None
    is_dry: bool = True
    """A dry run has one epoch, and validates every split after it."""


def build_attempt(
    config: EngineConfig, fit: FitConfig, *, trial: bool = False, small: Miniature | None = None
) -> Attempt:
    """In a `trial`, no `async def` handler runs and nothing is saved."""
    state, bus = config.state, config.bus
    position, timers, ranks = Position(), Timers(), Collectives()
    device = open_device(state.device())
    saves = not trial and bool(bus.snapshot.async_handlers)

    dispatcher = bus.new_dispatcher(timers, device, config.queue_size, not (trial or ranks.rank))
    journal = Journal(bus, dispatcher, ranks)
    rates = LearningRates(state.optimizers)
    holders = {label: each.target for label, each in stateful_subscribers(bus).items()}
    settings = Settings(state, rates, holders | state.parts)
    swaps = OptimizerSwaps(state, rates, settings, holders | state.parts)
    metrics = (
        SharedMetrics(device, ranks, timers, dispatcher.release, bool(state.global_batches()))
        if ranks.is_distributed
        else MetricBuffer(device, timers, on_arrival=dispatcher.release)
    )
    loading = Loading(device, fit.prefetch, fit.seed_batches, saves or trial, timers.beat)
    small = small or Miniature(None, None, is_dry=False)
    evaluator = Evaluator(fit.evals, state, device, ranks, loading, small.eval_batches)
    scorer = Scorer(fit.evals, position, dispatcher, device, timers)
    limit, is_dry = small.train_batches, small.is_dry
    feeding = Job(device, ranks, loading, state.parts.values(), state.global_batches(), limit)
    if isinstance(fit.data, Repeat):
        feed: Feed = RepeatFeed(fit.data.loader, feeding, evaluator.feeds)
    else:
        feed = Feed(fit.data, feeding, evaluator.feeds)
        feed.last_pass = 1 if is_dry else fit.epochs or math.inf
    feed.lends = trial or not can_sit_out(state.step)
    context = StepContext(state.steppers, state.optimizers.values() if saves else None)
    context.before_update = functools.partial(feed.seed_alike, UPDATE)
    overlap, spare_bytes = config.overlap_saves, config.spare_mb * 1e6
    reach = max((each.offers.rollback_reach for each in bus.subscribers), default=0)
    divergence = Divergence(state, position, metrics, device, ranks, reach)
    snapshots = Snapshots(
        state, bus, dispatcher, device, ranks, timers, overlap, spare_bytes, divergence
    )

    streams, subscribers = parts.RandomStreams(ranks, device.where, feed), snapshots.subscribers
    structure, entries = parts.Structure(state, journal, swaps), parts.Entries(state, ranks)
    where, is_saved = device.where, saves or trial
    epoch_settings = EpochSettings(
        bus, state, subscribers, feed, position, where, structure, entries, is_saved
    )
    in_order = [
        structure,
        entries,
        parts.Subscribers(bus, subscribers),
        epoch_settings,
        parts.Data(
            feed,
            position,
            journal,
            state,
            bus,
            subscribers,
            ranks,
            timers,
            where,
            trial,
            fit.whole_epochs,
        ),
        parts.Rates(rates, settings, state, bus, journal),
        streams,
        parts.Progress(position, metrics, journal),
    ]
    saved_objects = state, bus, position, feed, metrics, scorer, snapshots, journal
    cadences = fit.cadences | dict.fromkeys(fit.evals if is_dry else (), Every(epochs=1))
    calls = (each.offers.traits.explain_call for each in bus.subscribers)
    trail = Trail(feed, position, fit, ranks, next(filter(None, calls), None))
    job = migration.Job(
        list(fit.evals),
        feed.data,
        feed.loader_state.path_of,
        feed.sharing,
        feed.describe(),
        rng.mix,
    )
    updater = Updater(config.step, state, context, feed, trail, timers, saves, ranks)
    loop = TrainLoop(
        position=position,
        last_step=fit.steps or math.inf,
        last_epoch=1 if is_dry else fit.epochs or math.inf,
        whole_epochs=fit.whole_epochs,
        plan=ValidationPlan(cadences, (*fit.start_at,) if fit.eval_first else None, ranks),
        bus=bus,
        dispatcher=dispatcher,
        feed=feed,
        epoch_settings=epoch_settings,
        updater=updater,
        trail=trail,
        divergence=divergence,
        evaluator=evaluator,
        scorer=scorer,
        metrics=metrics,
        rates=rates,
        settings=settings,
        run_state=RunState(in_order, streams, *saved_objects, ranks, timers, job, saves),
        journal=journal,
        ranks=ranks,
        timers=timers,
        checks=LearningChecks(
            state, updater, trail, rates, settings, position, bus, saves, not ranks.rank
        ),
    )
    return Attempt(
        config, fit, _start_event(config, fit, loop, device.where.type), loop, device, trial
    )


def _start_event(config: EngineConfig, fit: FitConfig, loop: TrainLoop, device: str) -> RunStart:
    per_epoch = loop.updater.steps_per_epoch()
    by_epochs = fit.epochs * per_epoch if fit.epochs and per_epoch else None
    offers = [each.offers for each in sorted(config.bus.subscribers, key=lambda each: each.label)]
    return RunStart(
        step=0,
        epoch=0,
        total_steps=min(filter(None, (fit.steps, by_epochs)), default=None),
        total_epochs=fit.epochs,
        steps_per_epoch=per_epoch,
        splits=tuple(fit.evals),
        outputs=tuple(sorted({path for each in offers for path in each.outputs or ()})),
        writes=loop.dispatcher.writes,
        device=device,
        rollback_reach=loop.divergence.rollback_reach,
        config=ReadOnlyDict(item for each in offers for item in each.run_config.items()),
        step_limit=fit.steps,
        loading=loop.feed.loading,
    )
