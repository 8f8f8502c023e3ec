"""`Engine.explain`, and what a run says of its samples unasked."""

import copy
import json
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from tests.engine.debug.planted import HARD_FAULTS, Gate, explained
from tests.support import ROOT, assert_same, torchrun
from trainbus import (
    Backprop,
    Change,
    Engine,
    Eval,
    Every,
    IterEnd,
    RollBackOnSpike,
    RunFolder,
    StopOnNonFinite,
)


def job(folder=None, *, poison=None, lr=0.01, size=8, middle=None, start=0, run=None, **options):
    torch.manual_seed(start)
    x = torch.randn(96, 6)
    y = x[:, :1] - x[:, 1:2]
    if poison is not None:
        y[77] = poison
    model = nn.Sequential(nn.Linear(6, 16), middle or nn.Dropout(0.1), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
    trainer = Engine(
        Backprop(model, optimizer, lambda batch: F.mse_loss(model(batch[0]), batch[1]), **options)
    )
    if folder:
        trainer.attach(RunFolder(folder, progress=False, report=False, **(run or {})))
    data = DataLoader(TensorDataset(x, y), size, shuffle=True)
    return SimpleNamespace(trainer=trainer, data=data, model=model, optimizer=optimizer, x=x, y=y)


def files_in(folder):
    found = (each for each in folder.rglob("*") if each.is_file())
    return {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in found}


def rollbacks_in(folder):
    lines = (folder / "journal.jsonl").read_text().splitlines()
    return [entry for entry in map(json.loads, lines) if entry["kind"] == "rollback"]


@pytest.mark.parametrize("seed", range(16))
def test_a_planted_fault_gets_no_wrong_answer(seed, tmp_path):
    fault, verdict, found = explained(seed, tmp_path)
    assert verdict == "right" or (verdict == "unsure" and fault in HARD_FAULTS), f"{fault}: {found}"


@pytest.mark.parametrize("step", [1, 7, 13, 30])
def test_a_good_step_is_the_runs_own_and_leaves_the_state_before_it(step, tmp_path):
    first, before, metrics = job(tmp_path, ema=0.9), {}, {}

    def note(event):
        before[event.step] = copy.deepcopy((first.model.state_dict(), first.optimizer.state_dict()))
        metrics[event.step] = dict(getattr(event, "metrics", {}))

    note(SimpleNamespace(step=0))
    first.trainer.on(IterEnd)(note)
    first.trainer.fit(first.data, epochs=3)
    files, again = files_in(tmp_path), job(tmp_path, ema=0.9)
    found = again.trainer.explain(step, again.data, epochs=3)

    assert (found.verified, found.culprits, found.first_nonfinite) == (True, [], None)
    assert found.metrics == metrics[step] and found.error is None
    assert torch.equal(found.batches[0][0], again.x[found.indices[0]])
    assert_same((again.model.state_dict(), again.optimizer.state_dict()), before[step - 1])
    assert again.trainer.step == step - 1 and files_in(tmp_path) == files


def test_the_gradient_norms_are_those_of_the_whole_update_before_its_clip():
    made = job(middle=nn.ReLU(), accumulate=2, clip_norm=1e-3)
    found = made.trainer.explain(3, made.data)
    x, y = (torch.cat(each) for each in zip(*found.batches, strict=True))
    F.mse_loss(made.model(x), y).backward()
    expected = {name: float(each.grad.norm()) for name, each in made.model.named_parameters()}
    assert found.grad_norms == pytest.approx(expected) and found.verified is None


def test_a_replay_that_misses_the_record_says_that_first(tmp_path):
    first = job(tmp_path)
    first.trainer.fit(first.data, epochs=1)
    other = job(tmp_path, start=1)
    found = other.trainer.explain(4, other.data, epochs=1)
    assert found.verified is False and str(found).startswith("The replay differs from the record")


def test_a_change_of_the_rate_is_obeyed_although_no_checkpoint_has_it(tmp_path):
    first = job(tmp_path, run={"log_every": Every(steps=1)})

    def steer_and_crash(event):
        if event.step == 6:
            raise MemoryError
        return Change("lr", "halved", {"factor": 0.5}, outside=True) if event.step == 2 else None

    first.trainer.on(IterEnd)(steer_and_crash)
    with pytest.raises(MemoryError):
        first.trainer.fit(first.data, epochs=1)
    again = job(tmp_path)
    assert again.trainer.explain(5, again.data, epochs=1).verified is True


def test_a_rate_that_is_too_high_blames_no_sample():
    made, losses = job(lr=1.5), []
    made.trainer.on(IterEnd)(lambda event: losses.append(event.metrics["train/loss"]))
    made.trainer.fit(made.data, epochs=1)
    first_bad = next(step for step, each in enumerate(losses, 1) if not math.isfinite(each))
    again = job(lr=1.5)
    for step in range(3, first_bad + 2):
        found = again.trainer.explain(step, again.data, epochs=1)
        assert found.culprits == [] and "the rate is too high" in str(found), str(found)


def test_a_nan_gradient_is_traced_from_the_step_whose_loss_shows_it():
    made = job(middle=Gate())
    made.model[1].fault = lambda: "nan backward" if made.trainer.step == 3 else None
    later = made.trainer.explain(5, made.data)
    assert (later.began_at, later.first_nonfinite, made.trainer.step) == (4, "1", 4)
    found = made.trainer.explain(4, made.data)
    assert found.first_nonfinite == "1" and "backward" in str(found)
    assert math.isnan(found.grad_norms["0.weight"]) and math.isfinite(found.grad_norms["2.weight"])


class Attention(nn.Module):
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(torch.arange(16) > 7, -torch.inf)

    def __init__(self):
        super().__init__()
        self.mask, self.soft, self.out = self.Mask(), nn.Softmax(1), nn.Linear(16, 16)

    def forward(self, x):
        return self.out((self.soft(self.mask(x)) - 2).sqrt())


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_harmless_mask_is_passed_over_and_code_between_layers_is_their_parents(compiled):
    made = job(middle=Attention())
    if compiled:
        made.model.compile(backend="aot_eager")
    assert made.trainer.explain(1, made.data).first_nonfinite == "1"


def test_a_nan_in_the_loss_names_no_module():
    made = job(poison=torch.nan, size=96)
    found = made.trainer.explain(1, made.data)
    assert (found.first_nonfinite, found.culprits) == (None, [77])
    assert "outside the modules" in str(found) and f"{__file__}:" in str(found)


def test_data_without_indices_has_its_rows_named():
    made = job(accumulate=2)
    made.x[11, 0] = made.x[14, 2] = torch.inf
    found = made.trainer.explain(1, list(zip(made.x.split(8), made.y.split(8), strict=True)))
    assert (found.indices, found.culprits, found.first_nonfinite) == (None, [11, 14], "0")


@pytest.mark.parametrize("poison", [torch.nan, 500.0])
def test_in_batches_of_one_the_other_batches_tell_the_culprit(poison):
    made = job(poison=poison, accumulate=4)
    found = made.trainer.explain(20, DataLoader(made.data.dataset, 1))
    assert found.culprits == [77]


def test_roll_backs_name_their_samples_and_the_one_that_comes_again(tmp_path):
    made = job(tmp_path, poison=300.0, run={"keep": None})
    made.trainer.attach(RollBackOnSpike()).fit(made.data, epochs=3)
    entries = rollbacks_in(tmp_path)
    assert len(entries) == 3 and all(77 in each["details"]["indices"] for each in entries)
    assert "Sample 77 has now been in 3 skipped batches" in entries[2]["text"]
    for entry in entries:
        call = entry["text"].partition("call ")[2]
        found = eval(call, {"trainer": made.trainer, "data": made.data})
        assert found.culprits == [77] and found.verified is True
        assert found.indices == [entry["details"]["indices"]]
        in_its_place = made.trainer.explain(found.step, made.data, epochs=3)
        assert in_its_place.culprits == [] and in_its_place.verified is True


def test_each_of_several_roll_backs_at_one_step_can_be_explained(tmp_path):
    made = job(tmp_path)
    made.y[17] = made.y[30] = torch.nan
    data = DataLoader(made.data.dataset, 8)
    made.trainer.attach(RollBackOnSpike()).fit(data, epochs=1)
    assert rollbacks_in(tmp_path)[1]["text"].endswith("explain(3, data, epochs=1, skipped=2)")
    found = [made.trainer.explain(3, data, epochs=1, skipped=n).culprits for n in (True, 2)]
    assert found == [[17], [30]]
    with pytest.raises(ValueError, match="2 roll-backs over step 3"):
        made.trainer.explain(3, data, epochs=1, skipped=3)


@pytest.mark.parametrize("name", ["train/loss", "train/grad_norm"])
def test_a_stop_for_a_nan_prints_the_samples_and_the_call_once(name, caplog):
    made = job(middle=Gate(), clip_norm=1.0)
    fault = "nan forward" if name == "train/loss" else "nan backward"
    made.model[1].fault = lambda: fault if made.trainer.step == 1 else None
    result = made.trainer.attach(StopOnNonFinite()).fit(DataLoader(made.data.dataset, 3), steps=9)
    assert result.reason.endswith(f"({name} was nan at step 2)")
    assert caplog.text.count("dataset indices 3, 4, 5. ") == 1
    assert "trainer.explain(2, data, steps=9)" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("in_loader", [False, True])
def test_an_error_gets_a_note_with_the_step_the_epoch_and_the_indices(workers, in_loader):
    def check(rows):
        if 7 in rows:
            raise KeyError("seven")
        return rows

    collate, step = (check, len) if in_loader else (list, lambda rows: len(check(rows)))
    data = DataLoader(range(20), 3, num_workers=workers, collate_fn=collate)
    with pytest.raises(KeyError) as caught:
        Engine(step).fit(data, epochs=2)
    assert "step 3, in epoch 1" in caught.value.__notes__[0]
    assert "dataset indices 6, 7, 8." in caught.value.__notes__[0]


def test_it_walks_back_to_the_sample_that_wrecked_the_weights(tmp_path):
    first = job(tmp_path, poison=-9999.0, lr=0.02)
    step = first.trainer.attach(StopOnNonFinite()).fit(first.data, epochs=3).step
    again = job(tmp_path, poison=-9999.0, lr=0.02)
    found = again.trainer.explain(step, again.data, epochs=3)
    assert found.culprits == [77] and found.began_at < step and "rate is" not in str(found)
    assert again.trainer.step == step - 1


def test_several_bad_rows_of_a_spike_are_named_also_under_a_subset():
    made = job()
    made.y[[82, 85, 86]] += torch.tensor([[40.0], [-25.0], [30.0]])
    found = made.trainer.explain(9, DataLoader(Subset(made.data.dataset, range(16, 96)), 8))
    assert found.culprits == [66, 69, 70] and "under the Subset: 82, 85, 86" in str(found)


def test_a_good_sample_is_not_blamed_for_the_size_of_its_batch():
    made = job(middle=nn.BatchNorm1d(16), size=95)
    found = made.trainer.explain(2, made.data, epochs=2)
    assert found.error and found.culprits == [] and f"{__file__}:" in str(found)


def test_a_replay_that_fails_earlier_than_the_run_did_is_unsure():
    made = job(middle=Gate())
    made.model[1].fault = lambda: 1 / (made.trainer.step - 2) and None
    found = made.trainer.explain(9, made.data)
    assert str(found).startswith("Unsure") and "seed" in str(found) and found.verified is False


@pytest.mark.parametrize("fault", ["step", "loader", "nan"])
def test_a_fault_in_validation_names_its_split_and_samples(fault, caplog):
    def check(rows):
        return 1 / (7 not in rows) and rows

    collate = check if fault == "loader" else list
    step = (lambda x: math.nan if 7 in x else 1.0) if fault == "nan" else lambda x: len(check(x))
    evals = {
        "good": Eval([[1]], len),
        "bad": Eval(DataLoader(range(20), 3, collate_fn=collate), step),
    }
    try:
        Engine(float).fit([1], epochs=2, evals=evals)
        said = caplog.text
    except ZeroDivisionError as error:
        said = " ".join(error.__notes__)
    assert said.count("batch 3 of evals['bad'], with the dataset indices 6, 7, 8.") == 1


def test_a_run_that_has_stayed_diverged_since_its_first_step_is_traced_back_there():
    made = job(middle=nn.Tanh())
    optimizer = torch.optim.Adam(made.model.parameters(), 5.0)
    step = Backprop(made.model, optimizer, lambda x: F.mse_loss(made.model(x[0]), x[1]))
    found = Engine(step).explain(6, made.data)
    assert found.began_at == 1 and "the rate is too high" in str(found)


def test_a_mask_in_every_output_is_not_taken_for_the_cause():
    made = job()
    made.y.abs_()[13] = 0
    model = nn.Sequential(nn.Linear(6, 16), Attention.Mask())

    def loss(batch):
        return (model(batch[0]).logsumexp(1) - batch[1][:, 0].log()).mean()

    trainer = Engine(Backprop(model, torch.optim.SGD(model.parameters(), 0.01), loss))
    found = trainer.explain(2, DataLoader(made.data.dataset, 8))
    assert (found.first_nonfinite, found.culprits) == (None, [13]) and __file__ in str(found)


def test_what_cannot_be_explained_is_refused_with_the_remedy():
    made = job()
    with pytest.raises(ValueError, match="ends at step 12, before step 13"):
        made.trainer.explain(13, made.data, epochs=1)
    with pytest.raises(TypeError, match="epoch"):
        made.trainer.explain(1, made.data, epoch=1)
    made.trainer.fit(made.data, epochs=1)
    with pytest.raises(ValueError, match="Build the job again"):
        made.trainer.explain(3, made.data, epochs=1)
    with pytest.raises(ValueError, match="only what the engine knows of"):
        Engine(len).explain(1, made.data)


@pytest.mark.slow
def test_a_run_of_two_ranks_is_explained_under_torchrun(tmp_path):
    done = torchrun(2, ROOT / "tests/engine/debug/on_ranks.py", tmp_path, timeout=120)
    assert done.stdout.count("named ") == 2 * 10
