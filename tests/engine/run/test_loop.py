import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.support import At, Noisy, StopAt, assert_same, job, state_of
from trainbus import (
    Backprop,
    Checkpoints,
    CsvLog,
    Engine,
    EpochEnd,
    EpochStart,
    Eval,
    Every,
    IterEnd,
    RunEnd,
    RunFolder,
    RunStart,
    Save,
    ScaleLR,
    SinkError,
    Snapshot,
    Stop,
    ValEnd,
)


@pytest.mark.parametrize("eval_every", [Every(epochs=1), Every(epochs=3), Every(steps=4), None])
@pytest.mark.parametrize("own_generator", [False, True])
def test_weights_equal_a_hand_written_loops(eval_every, own_generator, tmp_path):
    def build():
        generator = torch.Generator().manual_seed(5) if own_generator else None
        return job(loader={"generator": generator}, clip_norm=1.0)

    plain = build()
    for _ in range(3):
        for batch in plain.data:
            plain.optimizer.zero_grad()
            plain.loss(batch).backward()
            nn.utils.clip_grad_norm_(plain.model.parameters(), 1.0)
            plain.optimizer.step()
    stream = torch.get_rng_state()

    ours = build()
    val = Eval(DataLoader(Noisy(6), 3, shuffle=True, generator=ours.data.generator), ours.loss)
    options = {"evals": {"val": val}, "eval_every": eval_every} if eval_every else {}
    ours.trainer.attach(RunFolder(tmp_path, report=False)).fit(ours.data, epochs=3, **options)
    assert_same(state_of(ours), state_of(plain))
    assert torch.equal(torch.get_rng_state(), stream)


@pytest.mark.parametrize("sized", [True, False])
def test_the_order_of_events(sized):
    class Unsized:
        def __iter__(self):
            return iter([1, 2, 3])

    trainer, seen = Engine(float, state={"model": nn.Linear(1, 1)}), []
    for kind in (RunStart, IterEnd, ValEnd, EpochEnd, RunEnd):
        trainer.on(kind)(lambda e: seen.append(f"{type(e).__name__[0]}{e.step}"))
    trainer.on(EpochEnd)(lambda event: seen.append(dict(event.metrics)))
    evals = {"a": Eval([4], float), "b": Eval([5], float)}
    result = trainer.fit(
        [1, 2, 3] if sized else Unsized(), epochs=2, evals=evals, eval_every=Every(steps=2)
    )
    both = {"train/loss": 2, "a/loss": 4, "b/loss": 5}
    assert seen == [
        *("R0", "I1", "I2", "V2", "I3", "E3", {"train/loss": 2}),
        *("I4", "V4", "I5", "I6", "V6", "E6", both, "R6"),
    ]
    assert (result.step, result.epoch, result.reason, result.metrics) == (6, 2, "finished", both)
    assert {"data", "step", "evaluation", "subscriber:<lambda>"} <= result.waits.keys()


def test_saves_at_one_boundary_merge_and_see_all_of_it():
    class Counter:
        seen = 0

        def on_epoch_end(self, event):
            self.seen += 1
            return Save(), Stop("enough")

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    run, snapshots = job(), []
    run.trainer.attach(Counter()).on(IterEnd)(lambda event: Save() if event.step == 6 else None)

    @run.trainer.on(Snapshot)
    async def note(event):
        snapshots.append((event.step, event.contents["subscribers"]))

    run.trainer.fit(run.data, epochs=5)
    assert snapshots == [(6, {"Counter": {"seen": 1}})]


def test_the_training_thread_opens_no_file_between_steps(tmp_path):
    opened, watching = [], []
    main = threading.get_ident()

    def audit(name, arguments):
        if watching and name in ("open", "os.rename", "os.mkdir") and threading.get_ident() == main:
            opened.append(arguments[0])

    sys.addaudithook(audit)
    run = job()
    run.trainer.attach(At(7, lambda: watching.append(1)), At(23, watching.clear))
    run.trainer.attach(RunFolder(tmp_path, report=False), CsvLog(tmp_path / "log.csv"))
    run.trainer.fit(run.data, epochs=4, evals=run.evals)
    assert opened == []


def nested(depth):
    return [nested(depth - 1)] if depth else torch.ones(2)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Engine(float).fit([], epochs=1), "no batch in epoch 1"),
        (lambda: Engine(float).fit(iter([1]), epochs=2), "epoch 2. A generator"),
        (lambda: Engine(float).fit([1]), "epochs=10"),
        (lambda: Engine(float).fit([1], steps=1.5), "whole number"),
        (lambda: Engine(float).fit(3, steps=1), "iterable of batches"),
        (lambda: Engine(float).fit([1], steps=1, eval_every=5), r"Every\(steps"),
        (lambda: Engine(float).fit([1], steps=1, evals=Eval([1], float)), "maps names"),
        (lambda: Engine(float).fit([1], steps=1, evals={"train": Eval([1], float)}), "split"),
        (lambda: Engine(float).fit([1], steps=1, resume=True), "a Checkpoint, its path or None"),
        (
            lambda: Engine(lambda b: dict.fromkeys(map(str, range(10_001)), 0)).fit([1], steps=1),
            "limit is 10,000",
        ),
        (lambda: Engine(lambda b: None).fit([nested(33)], steps=1), "32 levels"),
        (lambda: Engine(3), "function of one batch"),
        (lambda: Engine(float, state={"w": 1.5}), "lone number in a dict"),
        (lambda: Engine(float, device="gpu"), "unknown"),
        (lambda: Every(steps=1, epochs=1), "exactly one"),
        (lambda: Every(steps=0), "1 or more"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_modes():
    run, modes = job(), set()
    teacher = nn.Linear(1, 1).eval()
    run.model[1].eval()

    def look(where):
        modes.add((where, run.model.training, run.model[1].training, teacher.training))

    state = {"model": run.model, "optimizer": run.optimizer, "teacher": teacher}
    trainer = Engine(lambda batch: look("train"), state=state)
    trainer.fit([0], epochs=2, evals={"val": Eval([0], lambda batch: look("val"))})
    assert modes == {("train", True, False, False), ("val", False, False, False)}
    run.model.eval()  # As from_pretrained leaves a model.
    trainer.fit([0], epochs=1)
    assert run.model[2].training


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_auto_falls_back_to_the_cpu_and_says_so(caplog):
    Engine(float, device="auto").fit([1], steps=1)
    assert "uses the CPU" in caplog.text


def test_an_epoch_starts_before_its_data_is_asked_for_and_its_commands_come_first():
    class Data:
        def __iter__(self):
            seen.append("iter")
            yield from (1, 2)

    optimizer, seen = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0), []
    trainer = Engine(lambda _: seen.append(optimizer.param_groups[0]["lr"]), state={"o": optimizer})

    @trainer.on(EpochStart)
    def start(event):
        seen.append((event.epoch, event.step))
        return Stop("enough") if event.epoch == 3 else ScaleLR(1 / event.epoch)

    assert trainer.fit(Data(), epochs=9).step == 4
    assert seen == [(1, 0), "iter", 1, 1, (2, 2), "iter", 0.5, 0.5, (3, 4)]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("stop", ["in the epoch", "at its start", "before it"])
def test_only_a_resume_in_mid_epoch_starts_that_epoch_again(stop, workers, tmp_path):
    def fit(folder, stop):
        run, saver = job(loader={"num_workers": workers}), Checkpoints(folder)

        @run.trainer.on(EpochStart)
        def start(event):
            starts.append(event.epoch)
            return Stop("test", final=False) if (stop, event.epoch) == ("at its start", 2) else None

        run.trainer.attach(saver, StopAt({"in the epoch": 8, "before it": 6}.get(stop)))
        run.trainer.fit(run.data, epochs=3, resume=saver.latest())
        return state_of(run)

    starts = []
    fit(tmp_path / "b", stop)
    assert_same(fit(tmp_path / "b", None), fit(tmp_path / "a", None))
    assert starts == [1, 2, *[2] * (stop != "before it"), 3, 1, 2, 3]


def test_a_save_at_the_start_holds_step_0_and_resumes(tmp_path):
    whole, saver = job(), Checkpoints(tmp_path, keep=None)
    first = whole.model[3].bias.clone()
    whole.trainer.attach(saver).on(RunStart)(lambda event: Save())
    whole.trainer.fit(whole.data, epochs=1)
    saved, run = torch.load(tmp_path / "step-00000000.pt"), job(start=1)
    assert torch.equal(saved["state"]["model"]["3.bias"], first)
    run.trainer.attach(Checkpoints(tmp_path / "again")).fit(run.data, epochs=1, resume=saved)
    assert_same(state_of(run), state_of(whole))


def test_only_the_training_thread_may_evaluate_during_a_run():
    run, scores = job(), []
    run.trainer.attach(At(1, lambda: scores.append(run.trainer.evaluate(run.evals))))

    @run.trainer.on(IterEnd)
    async def too_late(event):
        run.trainer.evaluate(run.evals)

    with pytest.raises(SinkError, match="use a `def` handler"):
        run.trainer.fit(run.data, epochs=1)
    assert list(scores[0]) == ["val/loss"]


def test_a_handler_may_train_a_probe_of_its_own(tmp_path):
    run, probe = job(), nn.Linear(1, 1)
    before = probe.bias.item()

    @run.trainer.attach(Checkpoints(tmp_path)).on(EpochEnd)
    def train_probe(event):
        step = Backprop(probe, torch.optim.SGD(probe.parameters(), 1.0), probe, accumulate=2)
        step(torch.zeros(1)), step(torch.zeros(1))

    run.trainer.fit(run.data, epochs=1)
    assert probe.bias.item() == pytest.approx(before - 1)
