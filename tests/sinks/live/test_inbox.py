"""Commands to a run in another process."""

import json
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import assert_same, job, python, read_log, state_of, until
from trainbus import Engine, Every, IterEnd, RunFolder
from trainbus.sinks import cli
from trainbus.sinks.checkpoints.store import Store
from trainbus.sinks.live.sender import send
from trainbus.sinks.mirror.upload import Uploader

FORK = multiprocessing.get_context("fork")


def train(folder, steps=10**9, step=None, mirror=None):
    run = job(data=list(job().data))
    trainer = Engine(step) if step else run.trainer
    options = {"keep": None, "report": False, "mirror": mirror}
    saved = RunFolder(folder, save_every=None, log_every=Every(steps=1), **options)
    trainer.attach(saved).on(IterEnd)(lambda event: time.sleep(0.005) if steps == 10**9 else None)
    trainer.fit(run.data, steps=steps, resume=saved.latest())
    return run


@pytest.fixture
def start(tmp_path):
    started = []

    def start(**options):
        earlier = set(tmp_path.glob("commands/*"))
        started.append(FORK.Process(target=train, args=(tmp_path,), kwargs=options))
        started[-1].start()
        until(lambda: set(tmp_path.glob("commands/*")) - earlier)
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.join()


def last_step(folder):
    rows = (folder / "log.jsonl").read_bytes().split(b"\n")[:-1]
    return json.loads(rows[-1])["step"] if rows else 0


def test_save_and_stop_return_when_the_checkpoint_is_there(start, tmp_path, capsys):
    process = start()
    assert cli.main(["save", str(tmp_path)]) == 0
    assert f"Saved step {RunFolder(tmp_path).latest().step}." in capsys.readouterr().out
    assert cli.main(["show", str(tmp_path)]) == 0
    assert "of 1,000,000,000" in (shown := capsys.readouterr().out) and " left" in shown
    assert cli.main(["stop", str(tmp_path)]) == 0
    step = RunFolder(tmp_path).latest().step
    assert f"saved at step {step}." in capsys.readouterr().out
    process.join(60)
    assert process.exitcode == 0 and not (tmp_path / "commands").exists()
    kinds = [each["kind"] for each in json.loads((tmp_path / "run.json").read_text())["changes"]]
    assert kinds == ["save", "stop"]
    train(tmp_path, steps=step + 5)
    assert RunFolder(tmp_path).latest().step == step + 5


def test_a_command_does_not_import_torch(start, tmp_path):
    start()
    code = "import sys; from trainbus.sinks.cli import main; print(main(), 'torch' in sys.modules)"
    said = python("-c", code, "lr", tmp_path, 0.5).stdout
    assert "every rate is 0.5 times the script's" in said and said.endswith("0 False\n")


def test_stop_returns_when_the_mirror_has_the_last_step(
    start, tmp_path, tmp_path_factory, monkeypatch
):
    pytest.importorskip("fsspec")
    upload, began, gate = Uploader.upload, FORK.Event(), FORK.Event()

    def held(self, everything):
        if everything:
            began.set()
            assert gate.wait(60)
            upload(self, everything)

    monkeypatch.setattr(Uploader, "upload", held)
    url, elsewhere = str(tmp_path_factory.mktemp("mirror")), tmp_path_factory.mktemp("elsewhere")
    start(mirror=url)
    with ThreadPoolExecutor() as pool:
        stopped = pool.submit(send, tmp_path, "stop")
        assert began.wait(60)
        still_live = Store(tmp_path / "checkpoints").lock.is_taken()
        gate.set()
        assert still_live and stopped.result() == RunFolder(elsewhere, mirror=url).latest().step


def test_after_a_kill_each_rate_comes_again_at_its_step(start, tmp_path):
    process = start()
    changes = {send(tmp_path, "lr", factor): factor for factor in (0.3, 0.1)}
    until(lambda: last_step(tmp_path) > max(changes))
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    assert RunFolder(tmp_path).latest().step < max(changes)
    steps = last_step(tmp_path) + 10
    resumed, plain = train(tmp_path, steps), job(data=list(job().data))
    for step in range(steps):
        if step in changes:
            plain.optimizer.param_groups[0]["lr"] = 0.01 * changes[step]
        plain.optimizer.zero_grad()
        plain.loss(plain.data[step % 6]).backward()
        plain.optimizer.step()
    assert_same(state_of(resumed)["model"], state_of(plain)["model"])
    assert read_log(tmp_path / "log.jsonl")[-1]["lr"] == 0.01 * 0.1


@pytest.mark.parametrize("command", [["save"], ["stop"], ["lr", "0.5"]])
def test_a_run_that_is_not_live_is_refused(command, tmp_path, capsys):
    arguments = [command[0], str(tmp_path), *command[1:]]
    assert cli.main(arguments) == 1 and "has no run.json" in capsys.readouterr().err
    train(tmp_path, steps=2)
    before = set(tmp_path.rglob("*"))
    assert cli.main(arguments) == 1 and "is not live" in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


def test_a_command_never_reaches_the_next_attempt(start, tmp_path):
    process, errors = start(), []
    send(tmp_path, "save")
    os.kill(process.pid, signal.SIGSTOP)

    def send_stop():
        with pytest.raises(ValueError, match="ended before it answered") as error:
            send(tmp_path, "stop")
        errors.append(error)

    (sender := threading.Thread(target=send_stop)).start()
    (command,) = until(lambda: list(tmp_path.glob("commands/*/*.json")))
    data = command.read_bytes()
    process.kill()
    sender.join()
    command.parent.mkdir(parents=True, exist_ok=True)
    command.write_bytes(data)  # As if the sender had been killed too.
    process = start()
    send(tmp_path, "save")
    assert errors and process.is_alive() and not command.exists()


def test_bad_commands_are_refused_and_the_run_goes_on(start, tmp_path, capsys):
    process = start(step=lambda batch: torch.tensor(1.0))
    (folder,) = tmp_path.glob("commands/*")
    for number, data in enumerate(
        [b"{", b'{"action": "lr", "factor": -1}', b"[]", b"\xff" * 10**6]
    ):
        (folder / f"{number}.json").write_bytes(data)
        reply = until(lambda number=number: list(folder.glob(f"{number}.reply")))
        assert "is damaged" in json.loads(reply[0].read_text())["problem"]
    for factor, words in (("nan", "must be a finite number"), ("0.5", "names no torch optimizer")):
        assert cli.main(["lr", str(tmp_path), factor]) == 1 and words in capsys.readouterr().err
    assert process.is_alive() and not (tmp_path / "journal.jsonl").exists()


def test_bad_command_files_silence_no_other(start, tmp_path):
    process = start()
    (inbox,) = tmp_path.glob("commands/*")
    (inbox / "0.json").mkdir()
    (inbox / "0.reply").mkdir()
    os.mkfifo(inbox / "00.json")
    for name, text in enumerate(["[" * 9000, json.dumps({"action": "lr", "factor": 10**400})]):
        (inbox / "draft").write_text(text)
        (inbox / "draft").rename(inbox / f"0{name}x.json")
    assert send(tmp_path, "stop") == RunFolder(tmp_path).latest().step
    process.join(60)
    assert process.exitcode == 0
