"""Roll-backs: a run that meets bad batches ends on the bits of one that never had them."""

import json
import math
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.support import (
    At,
    Kill,
    Once,
    Rows,
    StopAt,
    assert_same,
    job,
    kill,
    read_log,
    seed,
    state_of,
)
from trainbus import (
    Backprop,
    Checkpoint,
    Checkpoints,
    CsvLog,
    Engine,
    Eval,
    Every,
    IterEnd,
    Log,
    Monitor,
    Plateau,
    ResumeWarning,
    Rollback,
    RollBackOnSpike,
    RunEnd,
    RunFolder,
    RunStart,
    Stop,
    StopOnNonFinite,
    WarmupCosine,
)
from trainbus.sinks import cli

LOSS = Monitor("val/loss", "min")
EACH_STEP = Every(steps=1)


def batches(count=30, bad=(), without=(), size=1e4):
    rows = torch.randn(count, 8, 5, generator=torch.Generator().manual_seed(0))
    return [x * size if n in bad else x for n, x in enumerate(rows, 1) if n not in without]


def fit(folder, data, *extra, every=3, accumulate=1, epochs=1, resume=None, **options):
    seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def loss(x):
        return (model(x[:, :4])[:, 0] - x[:, 4]).square().mean()

    options = {"best": LOSS, "keep": 1, "report": False, "progress": False, **options}
    run = RunFolder(folder, save_every=Every(steps=every), log_every=Every(steps=2), **options)
    trainer = Engine(Backprop(model, optimizer, loss, accumulate=accumulate, ema=0.9))
    trainer.attach(run, WarmupCosine(total_steps=60), Plateau(LOSS, factor=0.5, patience=1), *extra)

    def records(x):
        return {"loss": loss(x), "records": [{}]}

    evals = {"val": Eval(batches(2), records)}
    result = trainer.fit(
        data, epochs=epochs, evals=evals, eval_every=Every(steps=4), resume=resume or run.latest()
    )
    return {
        "state": run.latest().load()["state"],
        "best": run.best().load()["state"],
        "log": read_log(run.path / "log.jsonl"),
        "predictions": sorted(path.name for path in run.path.glob("predictions/*")),
        "result": (result.step, result.reason, dict(result.best)),
    }


def journal(folder):
    return [json.loads(line) for line in (folder / "journal.jsonl").read_text().splitlines()]


@pytest.fixture(params=["at once", "late"])
def metrics(request, monkeypatch):
    if request.param == "late":
        from trainbus.engine.metrics.buffer import MetricBuffer

        build = MetricBuffer.__init__

        def late(self, *arguments, **options):
            build(self, *arguments, **options)
            self._always_late = True

        monkeypatch.setattr(MetricBuffer, "__init__", late)


@pytest.mark.parametrize(
    ("bad", "every", "size"),
    [
        ((14,), 3, 1e4),
        ((1,), 100, math.nan),
        ((5,), 100, 1e4),
        ((12, 13, 20), 1, math.inf),
        ((17, 30), 7, 1e4),
    ],
    ids=["one", "the first", "before any save", "in a row", "the last"],
)
def test_poison_is_passed_over(bad, every, size, metrics, tmp_path):
    sent, clean = Rows(every=EACH_STEP), Rows(every=EACH_STEP)
    data = batches(bad=bad, size=size)
    guards = RollBackOnSpike(), StopOnNonFinite()
    healed = fit(tmp_path / "a", data, *guards, sent, every=every, epochs=2)
    assert_same(healed, fit(tmp_path / "b", batches(without=bad), clean, epochs=2))
    assert sent.rows == clean.rows
    assert len(journal(tmp_path / "a")) == 2 * len(bad)


@pytest.mark.slow
@settings(max_examples=10)
@given(
    st.sets(st.sampled_from([3, 8, 9, 14, 20, 29]), min_size=1, max_size=3),
    st.sampled_from([1, 2, 5, 50]),
    st.lists(st.integers(1, 40), max_size=3),
    st.booleans(),
)
def test_any_cadence_and_any_kills_end_on_the_same_bits(tmp_path_factory, bad, every, kills, stop):
    folder, data = tmp_path_factory.mktemp("kills"), batches(bad=bad, size=math.nan)
    for count in kills:
        steps = iter(range(count, 0, -1))

        class Interrupt:
            def on_iter_end(self, event, steps=steps):
                if next(steps, None) == 1:
                    return Stop("pause", final=False) if stop else kill()

        try:
            fit(folder / "a", data, RollBackOnSpike(), Interrupt(), every=every, epochs=2)
        except (Kill, AttributeError):  # The second is from a stop before the first best.
            continue
    healed = fit(folder / "a", data, RollBackOnSpike(), every=every, epochs=2)
    assert_same(healed, fit(folder / "b", batches(without=bad), epochs=2))


@pytest.mark.slow
@pytest.mark.parametrize("every", [1, 4, 100])
def test_a_long_skip_keeps_its_checkpoint_and_its_best(every, metrics, tmp_path):
    sent, clean = Rows(every=EACH_STEP), Rows(every=EACH_STEP)
    healed = fit(tmp_path / "a", batches(bad=[22]), RollBackOnSpike(skip=9), sent, every=every)
    assert_same(healed, fit(tmp_path / "b", batches(without=range(14, 23)), clean))
    assert sent.rows == clean.rows
    assert len(list(tmp_path.glob("a/checkpoints/*.pt"))) <= 6


def test_a_step_is_all_its_batches(tmp_path):
    healed = fit(tmp_path / "a", batches(29, bad=[15, 29]), RollBackOnSpike(), accumulate=2)
    assert_same(healed, fit(tmp_path / "b", batches(29, without=[15, 16, 29]), accumulate=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("commands", "without"),
    [
        ({"at12": Rollback(9, 10)}, [9, 10]),
        ({"at5": Rollback(8, 8)}, [8]),
        ({"at12": Rollback(9, 10), "at20": Rollback(7, 9)}, range(7, 12)),
        ({"at12": Rollback(10, 10), "at20": Rollback(5, 6)}, [5, 6, 10]),
        ({"at20": [Rollback(5, 6), Rollback(6, 7), Rollback(15, 15)]}, [5, 6, 7, 15]),
    ],
    ids=["past", "future", "around another", "before another", "several at once"],
)
def test_a_handlers_own_rollbacks(commands, without, metrics, tmp_path):
    logs = CsvLog(tmp_path / "a.csv"), CsvLog(tmp_path / "b.csv")
    healed = fit(tmp_path / "a", batches(), Once(**commands), logs[0], keep=None)
    assert_same(healed, fit(tmp_path / "b", batches(without=without), logs[1]))
    assert (tmp_path / "a.csv").read_text() == (tmp_path / "b.csv").read_text()


def test_the_journal_repeats_a_rollback_that_no_handler_gives_again(tmp_path):
    once = Once(at14=Rollback(12, 13))

    class Killer:
        def on_iter_end(self, event):
            return kill() if not once.at and event.step == 9 else None

    with pytest.raises(Kill):
        fit(tmp_path / "a", batches(), Killer(), once, every=7, keep=None)
    assert_same(fit(tmp_path / "a", batches()), fit(tmp_path / "b", batches(without=[12, 13])))


def test_a_kill_before_the_bad_checkpoints_are_deleted(tmp_path):
    with pytest.raises(Kill):
        fit(tmp_path / "a", batches(), At(17, kill), keep=None)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    fit(tmp_path / "b", batches(), Once(at18=Rollback(10, 11)), keep=None)
    shutil.copy(tmp_path / "b/journal.jsonl", tmp_path / "a")
    with pytest.warns(UserWarning, match="is later than step 9"):
        healed = fit(tmp_path / "a", batches())
    assert_same(healed, fit(tmp_path / "c", batches(without=[10, 11])))


def test_a_damaged_journal_is_named_and_nothing_is_lost(tmp_path):
    fit(tmp_path / "a", batches(bad=[14]), RollBackOnSpike(), StopAt(20))
    path = tmp_path / "a/journal.jsonl"
    whole = path.read_bytes()
    for damaged in (whole[:40], whole.replace(b'"first": 14', b'"first": "x"'), b"\xff\xfe\x00"):
        path.write_bytes(damaged)
        before = {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()}
        with pytest.raises(ValueError, match="journal.jsonl is damaged in line 1"):
            fit(tmp_path / "a", batches(bad=[14]), RollBackOnSpike())
        assert {each: each.read_bytes() for each in before} == before
    path.unlink()
    healed = fit(tmp_path / "a", batches(bad=[14]), RollBackOnSpike())
    assert_same(healed, fit(tmp_path / "b", batches(without=[14])))
    assert path.read_bytes() == whole


def test_without_progress_it_stops_and_keeps_the_last_good_checkpoint(metrics, tmp_path, capsys):
    ended = fit(tmp_path, batches(bad=range(14, 31)), RollBackOnSpike(tries=2), every=1)
    assert ended["result"][1].startswith("diverged: train/loss was")
    assert RunFolder(tmp_path).latest().step == 13
    assert capsys.readouterr().out.count("to skip the batches of step 14") == 2
    cli.main(["show", str(tmp_path)])
    assert "diverged" in capsys.readouterr().out


def test_what_cannot_be_rolled_back_is_refused_and_the_run_is_saved(tmp_path):
    with pytest.raises(ValueError, match="no checkpoint before it. Keep more"):
        fit(tmp_path, batches(), Once(at20=Rollback(2, 2)))
    assert RunFolder(tmp_path).latest().step == 20
    assert not (tmp_path / "journal.jsonl").exists()
    run = job()
    with pytest.raises(ValueError, match="Attach a RunFolder or Checkpoints"):
        run.trainer.attach(RollBackOnSpike()).fit(run.data, epochs=1)
    run.trainer.attach(Checkpoints(tmp_path / "c"))
    with pytest.raises(ValueError, match="a generator can be read only once"):
        run.trainer.fit(iter(run.data), epochs=1)
    with pytest.raises(ValueError, match="finds no 'train/los'. There are"):
        run.trainer.attach(RollBackOnSpike("train/los")).fit(run.data, epochs=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "prefetch"),
    [
        ({}, False),
        ({"num_workers": 1}, False),
        ({"num_workers": 1, "persistent_workers": True}, False),
        ({"num_workers": 1}, True),
    ],
)
def test_whichever_checkpoint_is_used_the_end_is_the_same(loader, prefetch, tmp_path):
    def end(every):
        run, saver = job(loader=loader), Checkpoints(tmp_path / str(every), every=every, keep=None)
        saver.rollback_reach = 1  # Which saves step 0.
        run.trainer.attach(saver, Once(at15=Rollback(11, 13)))
        result = run.trainer.fit(run.data, epochs=3, evals=run.evals, prefetch=prefetch)
        return state_of(run), result.step

    first = end(None)
    assert first[1] == 15
    for every in (EACH_STEP, Every(steps=4), Every(epochs=1)):
        assert_same(end(every), first)


def test_a_hand_written_loop_that_skips_those_batches_agrees(tmp_path):
    run = job()
    run.trainer.attach(Checkpoints(tmp_path), Once(at10=Rollback(8, 9))).fit(run.data, epochs=3)
    plain = job()
    for number, batch in enumerate((x for _ in range(3) for x in plain.data), 1):
        if number not in (8, 9):
            plain.optimizer.zero_grad()
            plain.loss(batch).backward()
            plain.optimizer.step()
    assert_same(state_of(run), state_of(plain))


def test_subscribers_hear_one_more_start_and_a_stop_from_outside_still_holds(tmp_path):
    run, heard = job(), []
    for kind in (RunStart, RunEnd):
        run.trainer.on(kind)(heard.append)
    once = Once(at9=[Rollback(8, 9), Stop("signal", final=False)])
    result = run.trainer.attach(Checkpoints(tmp_path), once).fit(run.data, epochs=3)
    assert [(type(x), x.step) for x in heard] == [(RunStart, 0), (RunStart, 6), (RunEnd, 6)]
    assert heard[1].rolled_back and heard[1].resumed and result.reason == "signal"
    assert result.waits["rolled back"] > 0


def test_media_and_the_mirror_lose_the_bad_steps_and_the_report_shows_them(tmp_path):
    class Notes:
        def on_iter_end(self, event):
            return Log({"note": "text"}) if event.step == 30 else None

    options = {"mirror": str(tmp_path / "mirror"), "keep": None, "report": True}
    fit(tmp_path / "a", batches(), Notes(), StopAt(29), **options)
    healed = fit(tmp_path / "a", batches(), Notes(), Once(at30=Rollback(10, 20)), **options)
    assert not list(tmp_path.glob("a/media/*"))
    assert "to skip the batches of steps 10 to 20" in (tmp_path / "a/report.html").read_text()
    moved = RunFolder(tmp_path / "b", mirror=options["mirror"]).latest()
    assert moved.step == 19 and journal(tmp_path / "b") == journal(tmp_path / "a")
    assert_same(Checkpoint.read(moved.path).load()["state"], healed["state"])


def test_a_tracker_that_cannot_take_steps_back_is_named(tmp_path, caplog):
    fit(tmp_path, batches(), Once(at20=Rollback(5, 5)), Rows(), keep=None)
    assert "Rows has been sent steps that are now rolled back" in caplog.text


def test_state_that_the_data_hides_is_still_warned_of(tmp_path):
    class Counting(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return (x * self.passes for x in super().__iter__())

    with pytest.warns(ResumeWarning):
        fit(tmp_path, Counting(batches()), Once(at12=Rollback(11, 11)))


def test_a_dry_run_goes_back_to_no_real_checkpoint(tmp_path):
    run = job()
    run.trainer.attach(Checkpoints(tmp_path)).fit(run.data, epochs=1)
    before = json.dumps(sorted(path.name for path in tmp_path.iterdir()))
    run.trainer.on(IterEnd)(lambda event: Rollback(7, 7))
    assert run.trainer.fit(run.data, epochs=1, dry_run=True).step == 1
    assert json.dumps(sorted(path.name for path in tmp_path.iterdir())) == before
