"""The training loop: what happens, in what order. All of it runs on the training thread."""

from time import perf_counter
from types import MappingProxyType

from engine.backprop import TURN, Turn
from engine.batches import size_of
from engine.commands import Stop, strongest
from engine.events import EpochEnd, ValBatch, ValEnd
from engine.feed import END
from engine.job import Job
from engine.metrics import Reading, read
from engine.surprises import warn_of_first_output


def train(job: Job) -> Stop:
    """Go from boundary to boundary until a limit or a command ends the run. Returns why."""
    at, plan, delivery = job.at, job.plan, job.delivery
    if at.final_reason is not None:
        return Stop(at.final_reason)
    clock, first = plan.eval_every.start(), at.step + 1
    turn = Turn(job.state.backprops, job.state.optimizers.values() if job.saves else None)
    TURN.set(turn)  # This is how a Backprop, even inside a custom step, learns of a last batch.

    done = delivery.stop is not None or finished(job)
    while not done:
        # A resumed run may first have to complete the boundary at which it was interrupted.
        if not (at.validation_due or at.data_ended):
            stepped = step(job, turn)
            if at.step == first and stepped and job.saves:
                job.snapshots.prepare()
            if plan.evals:
                due = stepped and clock.at_step(at.step)
                due = due or (at.data_ended and clock.at_epoch(at.epoch))
                if plan.eval_every.seconds:
                    (due,) = job.ranks.vote(due)
                at.validation_due = due and at.validated_step != at.step
        if at.validation_due:
            validate(job)
        if at.data_ended and not at.validation_due:
            end_epoch(job)
        done = obey(job)

    stop = delivery.stop or Stop("finished")
    return Stop(stop.reason, stop.final or finished(job))


def finished(job: Job) -> bool:
    at = job.at
    if at.validation_due or at.data_ended:
        return False
    return at.step >= job.last_step or at.epoch - at.in_epoch >= job.last_epoch


def step(job: Job, turn: Turn) -> bool:
    """Make one update and send `IterEnd`. False if the data turned out to have ended already."""
    at, feed, waits, accumulate = job.at, job.feed, job.waits, job.state.accumulate
    start = perf_counter()
    if not at.in_epoch:
        at.epoch += 1
        at.in_epoch = True
        feed.open(at.epoch)
    rates = job.rates.current()
    readings: list[Reading] = []
    while len(readings) < accumulate and not at.data_ended:
        batch = feed.next()
        if batch is END:
            at.data_ended = True
            break
        turn.last, turn.filler = feed.taken == feed.length, feed.filler
        size = size_of(batch)
        fetched = perf_counter()
        output = job.setup.step(batch)
        # A filler is a batch borrowed from another rank, to keep the collectives in step.
        readings.append(read(None if feed.filler else output, size, "train"))
        if not at.step and feed.taken == 1:
            warn_of_first_output(job, output)
        waits["data"] += fetched - start
        start = perf_counter()
        waits["step"] += start - fetched
        if turn.last:
            at.data_ended = feed.exhausted()
            break

    if not feed.taken:
        raise ValueError(
            f"The training data gave no batch in epoch {at.epoch}. "
            + (
                "Check the dataset's length and drop_last."
                if at.epoch == 1
                else "A generator can be read only once: pass a DataLoader or a list."
            )
        )
    if not readings:
        return False
    if accumulate > 1:
        readings += [read(each._finish(), 1, "train") for each in turn.known]
    at.step += 1
    # The ledger posts this IterEnd to the writers, once its numbers are on the host.
    job.delivery.decide(job.ledger.record(at.step, at.epoch, readings, rates))
    return True


def validate(job: Job) -> None:
    """Evaluate every split and send `ValEnd`. If interrupted, the validation stays due."""
    at, delivery = job.at, job.delivery

    def go_on(split: str, batch: int, batches: int | None) -> bool:
        job.background.check()
        earlier, delivery.stop = delivery.stop, None
        delivery.emit(ValBatch(at.step, at.epoch, split, batch, batches))
        asked = delivery.stop
        delivery.stop = strongest(earlier, asked)
        return not job.ranks.vote(asked is not None and not asked.final)[0]

    job.settle()
    start = perf_counter()
    found = job.evaluator.run(go_on, job.feed.generators)
    job.waits["evaluation"] += perf_counter() - start
    if found is not None:
        at.validation, records = found
        at.validation_due, at.validated_step = False, at.step
        metrics = MappingProxyType(at.validation)
        delivery.emit(ValEnd(at.step, at.epoch, metrics, MappingProxyType(records), at.data_ended))


def end_epoch(job: Job) -> None:
    at = job.at
    job.settle()
    at.epoch_means = job.ledger.epoch.means()
    job.ledger.epoch.sums.clear()
    at.in_epoch = at.data_ended = False
    job.delivery.emit(EpochEnd(at.step, at.epoch, MappingProxyType(at.scores())))


def obey(job: Job) -> bool:
    """Carry out a boundary's merged commands: rates, at most one snapshot, and True to stop."""
    delivery, ledger = job.delivery, job.ledger
    job.background.check()
    job.rates.apply()
    save, stop, transfer = delivery.save, delivery.stop is not None, ledger.due()
    if job.ranks.many:
        start = perf_counter()
        save, stop, transfer = job.ranks.vote(save, stop, transfer)
        if stop:
            delivery.stop = strongest(*job.ranks.gather(delivery.stop))
        job.waits["ranks"] += perf_counter() - start
    if transfer:
        ledger.advance()
    done = stop or finished(job)
    if save or done:
        delivery.save = False
        if delivery.stop and delivery.stop.final:
            job.at.final_reason = delivery.stop.reason
        job.save()
    return done
