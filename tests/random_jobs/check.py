"""Runs one composed job three ways, and compares the ends bit for bit."""

import itertools
import tempfile
import warnings

from tests.random_jobs.by_hand import HandLoop
from tests.random_jobs.compose import EPOCHS, build, choose, factor
from tests.support import assert_same
from trainbus import (
    Backprop,
    Checkpoints,
    EarlyStopping,
    Engine,
    EpochEnd,
    Eval,
    Every,
    Monitor,
    Repeat,
    ResumeWarning,
    Rollback,
    ScaleLR,
    Stop,
    TorchScheduler,
)


def end_of(job):
    named = {**dict(job.model.named_parameters()), "gain": job.gain}
    optimizers = getattr(job.optimizer, "inner", job.optimizer)
    states = [each.state for each in (optimizers if type(optimizers) is tuple else [optimizers])]
    return {
        "model": job.model.state_dict(),
        "modes": [each.training for each in job.model.modules()],
        "gain": job.gain,
        "moments": {k: state[p] for k, p in named.items() for state in states if state.get(p)},
        "state": job.state,
    }


def fit(plan, folder, attempt=0, stop=None):
    job, saver = build(plan, attempt), Checkpoints(folder, every=None, keep=None)
    options = {"accumulate": plan.accumulate, "precision": plan.precision, **plan.clip}
    options |= {"ema": plan.ema, "skip_nonfinite": plan.skip_nonfinite}
    optimizer = list(job.optimizer.inner) if plan.as_a_list else job.optimizer
    trainer = Engine(Backprop(job.model, optimizer, job.loss, **options), state=job.state)
    trainer.attach(saver).on(EpochEnd)(lambda event: job.after_epoch(event.epoch))
    if job.scheduler:
        trainer.attach(TorchScheduler(job.scheduler, Every(steps=1)))
    for signal in (
        (trainer.bus.run_start, trainer.bus.iter_end) if plan.schedule == "factor" else ()
    ):
        signal.connect(scale)
    split = Eval(job.val_data, job.score, isolate=plan.validation == "isolated")
    run = {"epochs": EPOCHS, "evals": {"val": split} if plan.validation else {}}
    run |= {"prefetch": not plan.workers or bool(plan.workers[attempt][2])}
    run |= {"eval_first": plan.eval_first}
    if isinstance(job.data, Repeat):
        run |= {"epochs": None, "steps": 9}
    if plan.dry_run:
        trainer.fit(job.data, **run, dry_run=True)
    if plan.bad_step:
        trainer.attach(RollsBackOnce(plan.bad_step))
    if stop:
        seen = itertools.count(1)
        signal = getattr(trainer.bus, stop[0])
        signal.connect(lambda event: Stop("pause", final=False) if next(seen) == stop[1] else None)
    if plan.validation:
        trainer.attach(EarlyStopping(Monitor("val/loss", "min"), patience=99, check_finite=False))
    result = trainer.fit(job.data, **run, resume=saver.latest())
    if plan.second_fit and attempt:
        result = trainer.fit(job.data, **run, resume=saver.latest())
    if result.reason == "finished":
        assert saver.latest().step == result.step
        assert all(saver.best(name).step == best.step for name, best in result.best.items())
    return end_of(job), result.step, saver.latest().load()["state"].get("ema", {}), result.metrics


class RollsBackOnce:
    rollback_reach = 3

    def __init__(self, step):
        self.step = step

    def on_run_start(self, event):
        self.due = not event.journal

    def on_iter_end(self, event):
        return Rollback(self.step, self.step) if self.due and event.step == self.step + 2 else None


def scale(event):
    return ScaleLR(factor(event.step))


def check(number):
    """Returns "exact", "warned" if only a warning excused it, or "exact, but warned"."""
    plan = choose(number)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            unbroken = fit(plan, f"{folder}/unbroken")
            if not (plan.workers or plan.loader == "repeated stream"):  # As in a plain loop.
                loop = HandLoop(plan, build(plan))
                loop.run()
                by_hand = end_of(loop.job), loop.steps, loop.average
                assert_same({"by hand": unbroken[:3]}, {"by hand": by_hand})
            for attempt, stop in enumerate([*plan.stops, None]):
                resumed = fit(plan, f"{folder}/resumed", attempt, stop)
            warned = any(each.category is ResumeWarning for each in said)
            try:
                assert_same({"resumed": resumed}, {"resumed": unbroken})
            except AssertionError:
                if not warned:
                    raise
                return "warned"
        except Exception as error:
            error.add_note(f"Job {number}: {plan}")
            raise
    return "exact, but warned" if warned else "exact"
