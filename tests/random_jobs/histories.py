"""Chooses all that happens to one run from a seed, and lives through it three ways.

A history is a few *chapters*, each a script that takes the run some epochs further. The twin runs
each script once. The broken run is stopped and killed on the way, and saves at other steps. The
spared run gets only the batches that the twin kept, and so is never rolled back.
"""

import contextlib
import io
import itertools
import json
import math
import os
import random
import signal
import tempfile
import traceback
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests.support import Kill, assert_same, read_log, seed
from trainbus import (
    Backprop,
    Change,
    EarlyStopping,
    Engine,
    EpochEnd,
    Eval,
    Every,
    JsonlLog,
    Log,
    Monitor,
    ResumeWarning,
    Rollback,
    RollBackOnSpike,
    RunFolder,
    Save,
    Schedule,
    Stop,
)

BATCHES, REACH = 6, 3
ROWS = torch.randn(BATCHES + 1, 4, 5, generator=torch.Generator().manual_seed(0))
EVENTS = ("run_start", "epoch_start", "iter_end", "iter_end", "val_batch", "val_end", "epoch_end")


@dataclass
class Chapter:
    last_epoch: int
    news: set
    """Of "fork", "edit", "ema", "reopen" and "subscribers"."""
    lr: float
    ema: float | None
    has_subscribers: bool
    breaks: list
    """(how, event, n) for each attempt but the last, which ends at the nth such event."""
    ends_by_stop: bool = False


@dataclass
class History:
    chapters: list
    poisoned: set
    """Batches, by their number in the run. `RollBackOnSpike` finds these."""
    skip: int
    suspect: set
    """A handler rolls back over these, `delay` steps later."""
    delay: int
    is_guard: bool
    from_outside: dict
    """Factors on the rate, by step."""
    from_handler: dict
    scheduled: bool
    in_a_loader: bool
    eval_every: Every
    log_every: Every
    save_every: Every | None
    keep: int | None
    best_weights_only: bool


def choose(number):
    source = random.Random(f"history {number}")
    pick, chapters, poisoned, suspect = source.choice, [], set(), set()
    chapter = Chapter(0, set(), 0.02, pick([None, 0.75]), False, [])
    for index in range(pick([1, 2, 2, 2, 3])):
        kinds = ("fork", "edit", "ema", "reopen", "subscribers") if index else ()
        news, first = {each for each in kinds if source.random() < 0.35}, chapter.last_epoch
        chapter.ends_by_stop = "reopen" in news
        chapter = Chapter(
            last_epoch=first + pick([1, 1, 2]),
            news=news,
            lr=chapter.lr / 2 if "edit" in news else chapter.lr,
            ema=0.75 if "ema" in news else chapter.ema,
            has_subscribers=chapter.has_subscribers or "subscribers" in news,
            breaks=[_choose_break(source) for _ in range(pick([1, 1, 2, 3]))],
        )
        chapters.append(chapter)
        for epoch in range(first, chapter.last_epoch):
            # A roll-back to before a subscriber joined shows it steps that depend on the saves.
            least = REACH if epoch == first and "subscribers" in news else 0
            if (trouble := pick(["none", "poison", "poison", "suspect"])) == "poison":
                poisoned.add(epoch * BATCHES + source.randrange(least, BATCHES))
            elif trouble == "suspect":
                suspect.add(epoch * BATCHES + source.randrange(BATCHES - REACH + 1))

    def factors():
        steps = source.sample(range(1, chapter.last_epoch * (BATCHES - 1)), pick([0, 1, 2, 3]))
        return {step: pick([0.25, 0.5, 1.0, 2.0]) for step in steps}

    is_guard = pick([False, True])
    keeps_all = chapter.has_subscribers or (suspect and not is_guard)
    return History(
        chapters=chapters,
        poisoned=poisoned,
        skip=pick([1, 1, 2, REACH]),
        suspect=suspect,
        delay=source.randrange(REACH),
        is_guard=is_guard,
        from_outside=factors(),
        from_handler=factors(),
        scheduled=pick([False, True]),
        in_a_loader=pick([False, True]),
        eval_every=pick([Every(epochs=1), Every(steps=2), Every(steps=3)]),
        log_every=Every(steps=pick([1, 1, 3])),
        save_every=pick([Every(epochs=1), Every(steps=1), *(Every(steps=n) for n in (2, 3, 5))]),
        keep=None if keeps_all else pick([1, 2, None]),
        best_weights_only=pick([False, False, True]),
    )


def _choose_break(source):
    if (how := source.choice(["stop", "kill", "kill", "kill -9"])) == "kill -9":
        return how, source.choice(["replace", "fsync", "unlink"]), source.randint(1, 14)
    event = source.choice(EVENTS)
    return how, event, source.randint(1, 9 if event == "iter_end" else 2)


class Batches(Dataset):
    """Each comes with its number in the run."""

    epoch = 0

    def __init__(self, numbers, poisoned):
        self.numbers, self.poisoned = numbers, poisoned

    def set_epoch(self, epoch):
        self.epoch = epoch

    def _of_epoch(self):
        return [number for number in self.numbers if number // BATCHES == self.epoch]

    def __len__(self):
        return len(self._of_epoch())

    def __getitem__(self, index):
        number = self._of_epoch()[index]
        return number, ROWS[number % BATCHES] * (math.nan if number in self.poisoned else 1)

    def __iter__(self):
        return (self[index] for index in range(len(self)))


class Person:
    """Gives each command once, and again only if a kill has kept it from the journal."""

    def __init__(self, factors):
        self.factors = factors

    def on_run_start(self, event):
        self.given = {x.step for x in event.journal if x.kind == "lr" and not x.by_handler}

    def on_iter_end(self, event):
        if event.step in self.factors.keys() - self.given:
            return Change("lr", "by hand", {"factor": self.factors[event.step]}, outside=True)


class Handler:
    """Gives the same commands whenever it meets the same step."""

    def __init__(self, factors):
        self.factors = factors

    def on_iter_end(self, event):
        if math.isnan(event.metrics["train/loss"]):
            yield Change("lr", "this must go with its step", {"factor": 0.01})
        if event.step in self.factors:
            yield Change("lr", "by rule", {"factor": self.factors[event.step]})
            yield Log({"factor": self.factors[event.step]})


class Suspicious:
    def __init__(self, history, seen):
        self.history, self.seen = history, seen
        self.rollback_reach = REACH * history.is_guard

    def on_run_start(self, event):
        return None if event.resumed else Save()

    def on_iter_end(self, event):
        step = event.step - self.history.delay
        if step > 0 and self.seen["numbers"][step - 1] in self.history.suspect:
            return Rollback(step, step)


def new_model():
    return nn.Sequential(nn.Dropout(0.2), nn.Linear(5, 1, bias=False))


def scores_of(model):
    """The second has its best at any step, and not always at the last."""
    loss = (model(ROWS[-1])[:, 0] - ROWS[-1][:, 1]).square().mean()
    return {"loss": loss, "score": (loss * 1000).sin()}


def folder_of(history, path):
    options = {name: getattr(history, name) for name in ("log_every", "save_every", "keep")}
    options |= {"best": Monitor("val/score", "max"), "best_weights_only": history.best_weights_only}
    return RunFolder(path, progress=False, report=False, **options)


def fit(history, chapter, numbers, path, parent, began_at, ending=None):
    run = folder_of(history, path)
    start = run.latest() or (parent and folder_of(history, parent).latest())
    seed(start.step + 1 if start else 0)
    model, seen = new_model(), {"numbers": []}

    def loss(batch):
        seen["numbers"].append(int(batch[0]))
        return (model(batch[1])[:, 0] - batch[1][:, 1]).square().mean()

    optimizer = torch.optim.SGD(model.parameters(), chapter.lr, momentum=0.5)
    trainer = Engine(Backprop(model, optimizer, loss, ema=chapter.ema), state={"seen": seen})
    trainer.attach(run, RollBackOnSpike(skip=history.skip, threshold=math.inf))
    trainer.attach(Person(history.from_outside), Handler(history.from_handler))
    trainer.attach(Suspicious(history, seen))
    if history.scheduled:
        trainer.attach(Schedule(lambda step: 1 / (1 + step % 4)))
    if chapter.has_subscribers:
        stopper = EarlyStopping(Monitor("val/loss", "min"), patience=100)
        trainer.attach(stopper, JsonlLog(path / "added.jsonl", every=history.log_every))
    if chapter.ends_by_stop:
        trainer.on(EpochEnd)(lambda e: Stop("enough") if e.epoch == chapter.last_epoch else None)
    if ending:
        _end_at(trainer, *ending)
    data = Batches(numbers, history.poisoned)
    result = trainer.fit(
        DataLoader(data, batch_size=None) if history.in_a_loader else data,
        epochs=chapter.last_epoch + chapter.ends_by_stop,
        evals={"val": Eval([0], lambda _: scores_of(model))},
        eval_every=history.eval_every,
        resume=start,
        reopen="reopen" in chapter.news and start.step <= began_at,
        apply_changes=bool(chapter.news & {"edit", "ema"}),
    )
    return result, run


def _end_at(trainer, how, event, count):
    seen = itertools.count(1)

    def end(_):
        if next(seen) != count:
            return None
        if how == "kill":
            raise Kill
        return Stop("pause", final=False)

    getattr(trainer.bus, event).connect(end)


def killed_at(operation, count, job, notes):
    """Run `job` in a child that dies just after its nth such file operation, if it gets there."""
    if not (child := os.fork()):
        real, seen = getattr(os, operation), itertools.count(1)

        def then_die(*args, **options):
            try:
                return real(*args, **options)
            finally:
                if next(seen) == count:
                    os.kill(os.getpid(), signal.SIGKILL)

        try:
            setattr(os, operation, then_die)
            job()
        except BaseException:
            note(notes, traceback.format_exc())
        finally:
            os._exit(0)
    os.waitpid(child, 0)


def note(notes, text):
    with notes.open("a") as file:
        print(json.dumps(text), file=file)


def live(history, numbers, root, broken=False):
    """Returns all that is to be the same at the end."""
    path, parent, step, notes = root / "0", None, 0, root / "notes"
    root.mkdir()
    notes.touch()
    for index, chapter in enumerate(history.chapters):
        if "fork" in chapter.news:
            path, parent = root / str(index), path

        def job(ending=None, given=(history, chapter, numbers, path, parent, step)):
            return fit(*given, ending)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", UserWarning)
            warnings.simplefilter("always", ResumeWarning)
            # A kill -9 may come between a best's weights and the checkpoint of their step.
            warnings.filterwarnings("ignore", r"best-\d+\.pt is later than step")
            if "subscribers" in chapter.news:
                new = r"[^:;]*: ([^ ]+ is new, and starts afresh(; |\.$))+$"
                warnings.filterwarnings("ignore", new)
            warnings.showwarning = lambda message, *_: note(notes, str(message))
            for how, where, count in chapter.breaks if broken else ():
                if how == "kill -9":
                    killed_at(where, count, job, notes)
                else:
                    with contextlib.suppress(Kill):
                        job((how, where, count))
            result, run = job()
        step = result.step
        assert not (said := read_log(notes)), "\n".join(said)
    return _end_of(result, run)


def _end_of(result, run):
    best = new_model()
    run.best().load_into(best)
    with torch.no_grad():
        score = scores_of(best.eval())["score"].item()
    assert result.best["val/score"] == (score, run.best().step)
    journal = run.path / "journal.jsonl"
    entries = read_log(journal) if journal.exists() else []
    gone = {number for entry in entries for number in entry.get("replaces", ())}
    in_force = [x for x in entries if x["number"] not in gone and x["kind"] != "rollback"]
    logs = sorted(set(run.path.glob("*.jsonl")) - {journal})
    return {
        "result": [result.step, result.epoch, result.reason, result.metrics],
        "state": run.latest().load()["state"],
        "bests": {name: list(each) for name, each in result.best.items()},
        "best weights": best.state_dict(),
        "logs": {log.name: read_log(log) for log in logs},
        "changes": sorted([x["step"], x["kind"]] for x in in_force if x["step"] <= result.step),
    }


def check(number):
    """Raises unless all three runs end the same. Returns how many batches were skipped."""
    history = choose(number)
    numbers = range(history.chapters[-1].last_epoch * BATCHES)
    plain = replace(history, save_every=None)
    with tempfile.TemporaryDirectory() as root, contextlib.redirect_stdout(io.StringIO()):
        try:
            twin = live(plain, numbers, Path(root, "twin"))
            assert_same({"broken": live(history, numbers, Path(root, "b"), True)}, {"broken": twin})
            kept = twin["state"]["seen"]["numbers"]
            assert not (history.poisoned | history.suspect) & set(kept)
            if len(kept) < len(numbers):
                spared = live(plain, kept, Path(root, "s"))
                # Where an epoch's last batches are skipped, its last step is validated before
                # anyone knows that it is the last, and so before the row of the steps left over.
                for rows in (*spared["logs"].values(), *twin["logs"].values()):
                    rows.sort(key=lambda row: (row["step"], row["event"]))
                    # A roll-back can go back over the score that ended an earlier chapter.
                    every = history.eval_every.steps or 1
                    rows[:] = [
                        x for x in rows if x["event"] != "val_end" or not int(x["step"]) % every
                    ]
                # A handler's change that a person's overrules is not noted again when it is redone.
                for end in (spared, twin):
                    end["changes"] = sorted(set(map(tuple, end["changes"])))
                assert_same({"spared": spared}, {"spared": twin})
        except Exception as error:
            error.add_note(f"History {number}: {history}")
            raise
    return len(numbers) - len(kept)
