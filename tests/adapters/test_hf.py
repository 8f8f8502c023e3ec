"""The same job under `trainer.train()` and under `trainbus.hf.train`."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import transformers as hf

import trainbus
from tests.adapters.hf_jobs import Choices, build, outcome, random_choices
from tests.support import ENV, Kill, StopAt, assert_same, read_log
from trainbus import ResumeWarning, RollBackOnSpike, RunFolder


def run(choices, folder, ours=True, resume=None, callbacks=(), **options):
    trainer, calls = build(choices, folder, callbacks)
    output = trainbus.hf.train(trainer, resume, **options) if ours else trainer.train(resume)
    return outcome(trainer, output) | {"calls": calls}


def at_the_end(found):
    return found | {"calls": None}


def killed(choices, folder, step, **options):
    """Ends a run as a kill would, with no last save."""

    class Killer(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == step:
                raise Kill

    with pytest.raises(Kill):
        run(choices, folder, callbacks=[Killer()], **options)


BEST = {"load_best_model_at_end": True, "save_total_limit": 1}
CASES = {
    "plain": Choices(),
    "masking draws as it loads": Choices("masked", args={"gradient_accumulation_steps": 2}),
    "classes": Choices("classes", args=BEST | {"metric_for_best_model": "accuracy"}),
    "peft": Choices("lora", args=BEST | {"bf16": True}),
    "Seq2SeqTrainer": Choices("seq2seq", args={"eval_strategy": "epoch", "max_steps": 8}),
    "SFTTrainer": Choices("sft", args={"gradient_accumulation_steps": 2}),
    "a stream": Choices(stream=True, args={"max_steps": 15, "eval_strategy": "epoch"}),
    "early stop": Choices(patience=3, args=BEST),
    "persistent workers": Choices(
        args={"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    ),
}
JOBS = [pytest.param(each, id=name) for name, each in CASES.items()]
JOBS += [
    pytest.param(random_choices(n), id=f"random {n}", marks=[pytest.mark.slow] * (n > 1))
    for n in range(int(os.environ.get("RANDOM_JOBS", 20)))
]


@pytest.mark.parametrize("choices", JOBS)
def test_a_job_gives_the_trainers_bits_logs_and_events_and_outlives_a_kill(choices, tmp_path):
    theirs = run(choices, tmp_path / "theirs", ours=False)
    assert_same(run(choices, tmp_path / "ours"), theirs)
    killed(choices, tmp_path / "killed", theirs["output"][0] - 1)
    assert_same(at_the_end(run(choices, tmp_path / "killed", resume=True)), at_the_end(theirs))


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_sigkill_in_mid_epoch_changes_no_bit(ranks, tmp_path):
    def in_a_process(name, **arguments):
        choices = dataclasses.asdict(Choices("masked", args={"num_train_epochs": 4}))
        given = json.dumps({"folder": str(tmp_path / name), "choices": choices, **arguments})
        launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
        command = [sys.executable, *launcher * (ranks > 1), "-m", "tests.adapters.hf_jobs", given]
        return subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=200)

    assert not (done := in_a_process("a", ours=False)).returncode, done.stderr
    assert in_a_process("b", ours=True, kill_at=5).returncode
    assert not (done := in_a_process("b", ours=True, resume=True)).returncode, done.stderr
    assert "ResumeWarning" not in done.stderr
    assert_same(*(torch.load(tmp_path / each / "outcome.pt") for each in "ab"))
    assert json.loads((tmp_path / "b/trainbus/run.json").read_text())["attempts"][1]["step"] > 0


@pytest.mark.slow
def test_fsdp2_on_two_ranks_gives_the_trainers_bits_and_resumes_exactly(tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    command = [sys.executable, *launcher, "-m", "tests.adapters.hf_sharded_job", tmp_path]
    done = subprocess.run(command, env=ENV, capture_output=True, text=True, timeout=200)
    assert not done.returncode, done.stderr
    record = json.loads((tmp_path / "paused/trainbus/run.json").read_text())
    assert record["attempts"][1]["step"] == 5


@pytest.mark.parametrize("step", [4, 6], ids=["mid-epoch", "epoch"])
def test_a_folder_of_the_trainers_goes_on_as_it_would_there(step, tmp_path):
    choices = Choices("masked")
    killed(choices, tmp_path / "first", step + 1, ours=False)
    folder = str(tmp_path / f"first/checkpoint-{step}")
    theirs = run(choices, tmp_path / "theirs", False, folder)
    assert_same(run(choices, tmp_path / "ours", True, folder), theirs)
    assert min(row["step"] for row in read_log(tmp_path / "ours/trainbus/log.jsonl")) > step


def test_our_folders_serve_the_trainer_from_pretrained_and_an_exact_resume(tmp_path):
    whole = run(Choices(), tmp_path / "whole", ours=False)
    killed(Choices(), tmp_path / "a", 9)
    folder = str(tmp_path / "a/checkpoint-8")
    assert_same(run(Choices(), tmp_path / "b", False, folder)["weights"], whole["weights"])
    trainer, _ = build(Choices(), tmp_path / "a")
    trainbus.hf.train(trainer, folder)
    trainer.save_model(tmp_path / "final")
    for saved in ("final", "a/checkpoint-18"):
        loaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / saved)
        assert_same(loaded.state_dict(), whole["weights"])
    assert [each.name for each in (tmp_path / "a").glob("trainbus*")] == ["trainbus"]


def test_a_paused_run_and_a_run_made_longer_go_on_exactly(tmp_path):
    def job(steps):
        return Choices("masked", args={"max_steps": steps, "lr_scheduler_type": "constant"})

    run(job(8), tmp_path / "a", subscribers=[StopAt(3)])
    run(job(8), tmp_path / "a", resume=True)
    longer = run(job(11), tmp_path / "a", resume=True)
    assert_same(longer["weights"], run(job(11), tmp_path / "b", ours=False)["weights"])


def test_an_interim_checkpoint_pushes_out_none_of_the_jobs_and_the_next_save_removes_it(tmp_path):
    choices = Choices(args={"max_steps": 6, "ignore_data_skip": True})
    for step, resume in ((3, None), (5, True)):
        paused = run(choices, tmp_path / "a", resume=resume, subscribers=[StopAt(step)])
    assert list(paused["files"]) == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]
    resumed = run(choices, tmp_path / "a", resume=True)
    assert_same(at_the_end(resumed), at_the_end(run(choices, tmp_path / "b", ours=False)))


def test_a_resume_from_the_model_alone_says_that_it_is_not_exact(tmp_path):
    choices = Choices(args={"max_steps": 4, "save_only_model": True})
    killed(choices, tmp_path, 3)
    with pytest.warns(ResumeWarning, match="save_only_model"):
        run(choices, tmp_path, resume=True)


def test_a_callback_may_end_an_epoch_and_finds_the_files_it_is_told_of(tmp_path):
    class Own(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 3

        def on_save(self, args, state, control, **_):
            assert os.path.exists(f"{args.output_dir}/checkpoint-{state.global_step}/optimizer.pt")

    found = [run(Choices(), tmp_path / str(x), x, callbacks=[Own()]) for x in (False, True)]
    assert_same(*found)


def test_saving_does_not_hold_the_loop(tmp_path, monkeypatch):
    gate, save = threading.Event(), hf.PreTrainedTokenizerFast.save_pretrained
    monkeypatch.setattr(
        hf.PreTrainedTokenizerFast, "save_pretrained", lambda *a: gate.wait(60) and save(*a)
    )

    class Opener(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 6:
                gate.set()

    found = run(Choices(args={"save_steps": 4}), tmp_path, callbacks=[Opener()])
    assert gate.is_set() and all("optimizer.pt" in each for each in found["files"].values())


def test_the_run_folder_has_the_curves_and_the_best(tmp_path):
    trainer, _ = build(Choices(args=BEST | {"report_to": ["tensorboard"]}), tmp_path)
    trainbus.hf.train(trainer)
    assert RunFolder(tmp_path / "trainbus").best().metrics["eval/loss"] == trainer.state.best_metric
    assert list(tmp_path.rglob("events.out.tfevents.*"))
    command = [sys.executable, "-m", "trainbus", "show", tmp_path / "trainbus"]
    assert "eval/loss" in subprocess.check_output(command, env=ENV, text=True)


def test_explain_names_the_row_and_the_layer(tmp_path, caplog):
    def job():
        choices = Choices(
            "classes",
            args={
                "gradient_accumulation_steps": 2,
                "max_steps": 3,
                "train_sampling_strategy": "sequential",
                "eval_strategy": "no",
            },
        )
        trainer, _ = build(choices, tmp_path)
        trainer.train_dataset = trainer.train_dataset.map(
            lambda row, n: {"input_ids": [2, *row["input_ids"]] if n == 21 else row["input_ids"]},
            with_indices=True,
        )
        words = trainer.model.bert.embeddings.word_embeddings
        words.register_forward_hook(lambda _, ids, out: out / (ids[0] != 2).unsqueeze(-1))
        return trainer

    trainbus.hf.train(job())
    assert "trainbus.hf.explain(trainer, 3)" in caplog.text
    found = trainbus.hf.explain(job(), 3)
    assert (found.culprits, found.first_nonfinite) == ([5], "bert.embeddings.word_embeddings")


def test_what_cannot_be_done_is_refused_by_name(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="found no checkpoint"):
        run(Choices(), tmp_path, resume=True)
    with pytest.raises(ValueError, match="RollBackOnSpike rolls a run back"):
        run(Choices(), tmp_path, subscribers=[RollBackOnSpike()])
    trainer, _ = build(Choices(), tmp_path)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.40.0")
    with pytest.raises(ImportError, match=r"4\.57 or newer, and 4\.40"):
        trainbus.hf.train(trainer)


def test_a_signal_in_an_evaluation_saves_at_once_and_the_resume_is_exact(tmp_path):
    class Signals(hf.TrainerCallback):
        def on_prediction_step(self, args, state, control, **_):
            if state.global_step == 9:
                signal.raise_signal(signal.SIGTERM)

    choices = Choices(
        "masked", args={"eval_steps": 3, "save_steps": 6, "per_device_eval_batch_size": 2}
    )
    theirs = run(choices, tmp_path / "a", ours=False)
    with pytest.raises(SystemExit):
        run(choices, tmp_path / "b", callbacks=[Signals()])
    assert (tmp_path / "b/checkpoint-9/trainer_state.json").exists()
    assert_same(at_the_end(run(choices, tmp_path / "b", resume=True)), at_the_end(theirs))
