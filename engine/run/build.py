"""Wires the parts of one run together. Each part is given only what it works with."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from engine.bus.dispatch import Dispatcher
from engine.bus.subscribers import outputs_of
from engine.cadence import Every
from engine.data.feed import Feed
from engine.events import Frozen, RunStart
from engine.metrics.buffer import MetricBuffer
from engine.metrics.shared import SharedMetrics
from engine.optim.backprop import Backprop
from engine.optim.learning_rates import LearningRates
from engine.run.checkpointing import Checkpointer
from engine.run.config import EngineConfig, FitConfig
from engine.run.evaluation import Evaluator
from engine.run.journal import Journal
from engine.run.lifecycle import Run
from engine.run.loop import TrainLoop
from engine.run.rollback import Rollbacks
from engine.run.updater import Updater
from engine.run.validation_plan import ValidationPlan
from engine.runtime.collectives import Collectives
from engine.runtime.device import open_device
from engine.runtime.timers import Timers
from engine.schema import Position
from engine.state.snapshot import Snapshots


@dataclass(frozen=True)
class Miniature:
    """Cuts a run down to one short epoch. The subscribers are still told its real length."""

    train_batches: int
    eval_batches: int


def build_run(
    config: EngineConfig, fit: FitConfig, *, writes: bool = True, small: Miniature | None = None
) -> Run:
    """With `writes=False`, no `async def` handler runs and nothing is saved."""
    state, bus = config.state, config.bus
    position, timers, ranks = Position(), Timers(), Collectives()
    device = open_device(state.device())
    saves = writes and bool(bus.snapshot.async_handlers)

    dispatcher = Dispatcher(timers, device, config.queue_size, writes and not ranks.rank)
    rates = LearningRates(state.optimizers)
    metrics = (
        SharedMetrics(device, ranks, timers, on_arrival=dispatcher.release)
        if ranks.is_distributed
        else MetricBuffer(device, timers, on_arrival=dispatcher.release)
    )
    evaluator = Evaluator(fit.evals, state, device, ranks, small.eval_batches if small else None)
    limit = small.train_batches if small else None
    feed = Feed(fit.data, device, ranks, limit, state.parts.values(), evaluator.feeds)
    if fit.prefetch:
        feed.prefetch(1 if small else fit.epochs or math.inf)
    updater = Updater(config.step, state, feed, timers, saves, ranks.world)
    snapshots = Snapshots(
        state,
        bus,
        dispatcher.pool,
        device,
        ranks,
        timers,
        overlap=config.overlap_saves,
        plain_step=isinstance(config.step, Backprop),
        spare_bytes=config.spare_mb * 1e6,
    )
    journal = Journal(bus, dispatcher, ranks, writes)
    parts = position, feed, metrics, rates, snapshots, journal
    checkpointer = Checkpointer(state, bus, *parts, ranks, timers, device.where, saves)
    cadences = dict.fromkeys(fit.evals, Every(epochs=1)) if small else fit.cadences
    loop = TrainLoop(
        position=position,
        last_step=fit.steps or math.inf,
        last_epoch=1 if small else fit.epochs or math.inf,
        whole_epochs=fit.whole_epochs,
        plan=ValidationPlan(cadences, fit.eval_first, ranks),
        bus=bus,
        dispatcher=dispatcher,
        feed=feed,
        updater=updater,
        evaluator=evaluator,
        metrics=metrics,
        rates=rates,
        checkpointer=checkpointer,
        journal=journal,
        ranks=ranks,
        timers=timers,
    )
    return Run(
        start=_start_event(config, fit, feed.length, dispatcher.writes, device.where.type),
        loop=loop,
        checkpointer=checkpointer,
        position=position,
        bus=bus,
        dispatcher=dispatcher,
        metrics=metrics,
        rates=rates,
        ranks=ranks,
        timers=timers,
        feeds=[feed, *evaluator.feeds.values()],
        snapshots=snapshots,
        journal=journal,
        rollbacks=Rollbacks(position, bus, dispatcher, checkpointer, journal, ranks, timers),
        fit=fit,
        writes=writes,
    )


def _start_event(
    config: EngineConfig, fit: FitConfig, length: int | None, writes: bool, device: str
) -> RunStart:
    per_epoch = math.ceil(length / config.state.accumulate) if length else None
    by_epochs = fit.epochs * per_epoch if fit.epochs and per_epoch else None
    outputs = {path for known in config.bus.subscribers for path in outputs_of(known.target)}
    by_label = sorted(config.bus.subscribers, key=lambda known: known.label)
    offered = [getattr(known.target, "run_config", None) for known in by_label]
    return RunStart(
        step=0,
        epoch=0,
        total_steps=min(filter(None, (fit.steps, by_epochs)), default=None),
        total_epochs=fit.epochs,
        steps_per_epoch=per_epoch,
        splits=tuple(fit.evals),
        outputs=tuple(sorted(outputs)),
        writes=writes,
        device=device,
        rollback_reach=max((known.rollback_reach for known in by_label), default=0),
        config=Frozen(
            item for each in offered if isinstance(each, Mapping) for item in each.items()
        ),
    )
