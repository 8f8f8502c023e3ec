import contextlib
import io
import json
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.sinks.reports.test_html_report import data_of
from tests.support import At, Once, StopAt, assert_same, job, read_log, until
from trainbus import (
    Checkpoint,
    Checkpoints,
    DamagedCheckpoint,
    Every,
    JsonlLog,
    Mirror,
    Monitor,
    Rollback,
    RunFolder,
    SinkError,
    Stop,
)
from trainbus.sinks import cli, mirror
from trainbus.sinks.mirror import download
from trainbus.sinks.mirror.remote import Remote
from trainbus.sinks.reports.summary import summarise

fsspec = pytest.importorskip("fsspec")
LOSS = Monitor("val/loss", "min")


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(mirror, "POLL_SECONDS", 0.02)


class Server:
    """A real S3-compatible server, in a process of its own on loopback."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.options = {
            "endpoint_url": f"http://127.0.0.1:{self.port}",
            "key": "dummy",
            "secret": "dummy",
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {
                "read_timeout": 0.5,
                "proxies": {},
            },
        }
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    def prepare(self):
        until(self.listens)
        patient = {**self.options, "config_kwargs": {"proxies": {}}}
        self.fs = fsspec.filesystem("s3", use_listings_cache=False, **patient)
        self.fs.mkdir("runs")

    def listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def manifest(self):
        found = self.fs.exists("runs/a/mirror.json")
        return json.loads(self.fs.cat_file("runs/a/mirror.json"))["files"] if found else {}


@pytest.fixture
def s3(monkeypatch):
    pytest.importorskip("moto")
    monkeypatch.setattr(pytest.importorskip("s3fs").S3FileSystem, "retries", 1)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = Server()
    try:
        server.prepare()
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def fit(folder, remote, *extra, start=0, report=False):
    run, files = (
        job(start=start),
        RunFolder(folder, best=LOSS, keep=1, mirror=remote, report=report),
    )
    run.trainer.attach(files, *extra).fit(
        run.data, epochs=4, evals=run.evals, resume=files.latest()
    )
    return files.latest().load(), read_log(folder / "log.jsonl")


def unsent(folder, *more, **options):
    """`fit`, for a run whose last upload fails."""
    with pytest.raises(SinkError, match="The mirror"):
        fit(folder, *more, **options)
    return RunFolder(folder).latest().load(), read_log(folder / "log.jsonl")


@pytest.mark.slow
def test_an_outage_then_a_new_machine(s3, tmp_path, caplog):
    def freeze():
        until(lambda: "checkpoints/step-00000006.pt" in s3.manifest())
        s3.process.send_signal(signal.SIGSTOP)

    def thaw():  # Twelve steps and two saves have gone by without the server.
        until(lambda: "will be tried again" in caplog.text)
        s3.process.send_signal(signal.SIGCONT)
        until(lambda: "up to date again" in caplog.text)

    fit(
        tmp_path / "old",
        Mirror("s3://runs/a", **s3.options),
        At(7, freeze),
        At(19, thaw),
        StopAt(20),
        report=True,
    )
    local = {str(p.relative_to(tmp_path / "old")) for p in (tmp_path / "old").rglob("[!.]*.*")}
    assert "report.html" in local
    assert set(s3.manifest()) == local | {"checkpoints/.steps"}
    assert {name[7:] for name in s3.fs.find("runs/a") if name.endswith(".pt")} == {
        n for n in local if n.endswith(".pt")
    }
    shutil.rmtree(tmp_path / "old")
    resumed = fit(
        tmp_path / "new", Mirror("s3://runs/a", **s3.options), At(20, pytest.fail), start=1
    )
    assert_same(resumed, fit(tmp_path / "unbroken", None))


@pytest.mark.slow
def test_a_server_that_dies_loses_nothing_and_never_means_a_fresh_start(s3, tmp_path, caplog):
    ended = unsent(tmp_path / "run", Mirror("s3://runs/a", **s3.options), At(7, s3.process.kill))
    assert "out of date" in caplog.text
    assert_same(ended, fit(tmp_path / "unbroken", None))
    with pytest.raises(Exception, match="connect"):
        RunFolder(tmp_path / "empty", mirror=Mirror("s3://runs/a", **s3.options)).latest()
    retries = {"retries": {"mode": "standard", "total_max_attempts": 2}, "proxies": {}}
    chained = Mirror("simplecache::s3a://runs/a", s3a={**s3.options, "config_kwargs": retries})
    before = random.getstate()
    with pytest.raises(Exception, match="connect"):
        chained.restore(tmp_path / "empty")
    assert random.getstate() == before


def test_alone_it_mirrors_the_other_subscribers_files_and_refuses_another_run(tmp_path):
    def train(folder):
        run = job()
        run.trainer.attach(
            Mirror(str(tmp_path / "remote")), Checkpoints(folder / "k"), JsonlLog(folder / "log")
        )
        run.trainer.fit(run.data, epochs=1)

    (tmp_path / "a").mkdir()
    (tmp_path / "a/private.txt").touch()
    train(tmp_path / "a")
    before = {p: p.read_bytes() for p in (tmp_path / "remote").rglob("*") if p.is_file()}
    names = {"mirror.json", ".run-id", ".steps", "log", "step-00000006.pt"}
    assert {p.name for p in before} == names
    with pytest.raises(SinkError, match="holds another run"):
        train(tmp_path / "b")
    assert before == {p: p.read_bytes() for p in before}


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "remote[1,2]*")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("unbroken"), None)


def listed(url):
    files = json.loads(Path(url, "mirror.json").read_bytes())["files"]
    return max((int(name[-11:-3]) for name in files if name.endswith(".pt")), default=0)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def latest(folder, url):
    return RunFolder(folder, mirror=url).latest().step


def test_a_job_that_moves_back_and_forth_trains_no_step_twice(tmp_path, url, unbroken):
    for folder, done, stop in [("a", 0, 4), ("b", 4, 9), ("a", 9, 14), ("b", 14, None)]:
        ended = fit(tmp_path / folder, url, At(done, pytest.fail), StopAt(stop), start=done)
    assert_same(ended, unbroken)
    assert len(json.loads((tmp_path / "b/run.json").read_bytes())["attempts"]) == 4
    assert (tmp_path / "a/checkpoints/step-00000004.pt.old").exists()
    assert not Path(url, "set-aside").exists()


def test_a_mirror_that_comes_back_ahead_is_left_until_it_is_passed(
    tmp_path, url, monkeypatch, caplog, unbroken
):
    fit(tmp_path / "a", url, StopAt(3))
    fit(tmp_path / "b", url, StopAt(14))
    before = contents(url)
    for stop in (8, None):
        monkeypatch.setattr(Remote, "read", lambda *_: 1 / 0)
        files, run = RunFolder(tmp_path / "a", best=LOSS, keep=1, mirror=url, report=False), job()
        resume = files.latest()
        monkeypatch.undo()
        assert contents(url) == before
        run.trainer.attach(files, StopAt(stop))
        with pytest.raises(SinkError, match="is ahead") if stop else contextlib.nullcontext():
            run.trainer.fit(run.data, epochs=4, evals=run.evals, resume=resume)
    assert "cannot be read" in caplog.text and "is ahead of this run" in caplog.text
    assert list(Path(url, "set-aside").rglob("step-00000014.pt"))
    assert_same(fit(tmp_path / "b", url, At(24, pytest.fail)), unbroken)


def test_a_deliberate_resume_from_an_earlier_step_holds_everywhere(tmp_path, url):
    run, files = job(), RunFolder(tmp_path / "a", mirror=url, report=False)
    run.trainer.attach(files).fit(run.data, epochs=3)
    assert latest(tmp_path / "b", url) == 18
    earlier = Checkpoint.read(tmp_path / "a/checkpoints/step-00000012.pt")
    with pytest.warns(UserWarning, match="later than step 12"):
        run.trainer.attach(StopAt(14)).fit(run.data, epochs=3, resume=earlier)
    assert [latest(tmp_path / name, url) for name in "abc"] == [14, 14, 14]
    assert list(Path(url, "set-aside").rglob("step-00000018.pt"))


@pytest.mark.parametrize("stop", [3, 20])
def test_another_run_with_its_own_checkpoints_neither_takes_nor_gives(tmp_path, url, caplog, stop):
    fit(tmp_path / "a", url, StopAt(9))
    Path(url, "mirror.json").unlink()
    before = contents(url)
    fit(tmp_path / "b", str(tmp_path / "own"), StopAt(stop), start=5)
    assert latest(tmp_path / "b", url) == stop
    unsent(tmp_path / "b", url)
    assert contents(url) == before and "holds another run" in caplog.text


def test_of_two_live_runs_only_one_is_mirrored(tmp_path, url, caplog):
    def other():
        until(Path(url, ".run-id").exists)
        fit(tmp_path / "b", url, StopAt(4))
        before.update(contents(url))

    before = {}
    unsent(tmp_path / "a", url, At(2, other))
    assert contents(url) == before and "another run" in caplog.text


def test_a_run_that_never_got_a_checkpoint_up_joins_the_one_that_did(tmp_path, url, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Remote, "write", lambda *_: 1 / 0)
        unsent(tmp_path / "a", url, StopAt(3))
    fit(tmp_path / "b", url, StopAt(9))
    assert latest(tmp_path / "a", url) == 9


def test_it_restores_from_whatever_is_whole(tmp_path, url, caplog, unbroken):
    run = job()
    files = RunFolder(tmp_path / "a", best=LOSS, mirror=url, report=False)
    run.trainer.attach(files, StopAt(11)).fit(run.data, epochs=4, evals=run.evals)
    for name in ("mirror.json", "run.json", "checkpoints/step-00000011.pt"):
        Path(url, name).write_bytes(Path(url, name).read_bytes()[:40])
    fit(tmp_path / "b", url, At(6, pytest.fail), StopAt(8))
    assert "step-00000011.pt" in caplog.text and listed(url) == 8
    assert_same(fit(tmp_path / "c", url), unbroken)
    for path in Path(url, "checkpoints").iterdir():
        path.unlink()
    with pytest.raises(DamagedCheckpoint, match="no whole checkpoint"):
        latest(tmp_path / "d", url)


def test_a_restore_that_is_killed_is_finished_without_the_mirror(tmp_path, url, monkeypatch):
    fit(tmp_path / "a", url, StopAt(3))
    fit(tmp_path / "b", url, StopAt(14))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(download, "_replace", lambda *_: sys.exit())
        latest(tmp_path / "a", url)
    shutil.rmtree(url)
    found = []
    ranks = [
        threading.Thread(target=lambda: found.append(latest(tmp_path / "a", url))) for _ in "abc"
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, ranks))
    assert found == [14] * 3
    assert read_log(tmp_path / "a/log.jsonl") == read_log(tmp_path / "b/log.jsonl")


def test_a_checkpoint_that_is_pruned_during_a_slow_upload_still_arrives(tmp_path, url, monkeypatch):
    write, waiting, gate = Remote.write, threading.Event(), threading.Event()

    def slow(self, name, *rest):
        if name == "log.jsonl" and not waiting.is_set():
            waiting.set()
            assert gate.wait(60)
        order.append(name)
        write(self, name, *rest)

    def release():
        until(lambda: not (tmp_path / "a/checkpoints/step-00000006.pt").exists())
        gate.set()

    order, run = [], job()
    monkeypatch.setattr(Remote, "write", slow)
    files = RunFolder(tmp_path / "a", keep=1, mirror=url, report=False)
    run.trainer.attach(files, At(7, lambda: waiting.wait(60)), At(13, release))
    run.trainer.fit(run.data, epochs=3)
    assert order.index("log.jsonl") < order.index("checkpoints/step-00000006.pt")
    assert listed(url) == 18


def test_a_broken_upload_is_never_listed(tmp_path, url, monkeypatch):
    fit(tmp_path / "a", url, StopAt(6))
    write = Remote.write

    def breaks(self, name, source, size, check=bool):
        write(self, name, source, size, (lambda: 1 / 0) if name.endswith(".pt") else check)

    monkeypatch.setattr(Remote, "write", breaks)
    unsent(tmp_path / "a", url)
    assert [path.name for path in Path(url).rglob("*.pt*")] == ["step-00000006.pt"]
    assert latest(tmp_path / "b", url) == 6


class Shell(fsspec.get_filesystem_class("file")):
    """Like sftp, it takes no unknown option and cannot copy. Each call draws as a retry would."""

    protocol = "shell"

    def __init__(self):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("shell://"))

    def cp_file(self, *paths):
        raise NotImplementedError

    def _open(self, *arguments, **options):
        random.random()
        return super()._open(*arguments, **options)


@pytest.mark.parametrize("scheme", ["memory://", "simplecache::file://", "shell://"])
def test_any_url_and_an_output_outside_the_folder(tmp_path, url, scheme, unbroken):
    fsspec.register_implementation("shell", Shell, clobber=True)
    for name, stop in (("a", 8), ("b", None)):
        outside = JsonlLog(tmp_path / name / "logs/extra.jsonl")
        state, rows = fit(tmp_path / name / "run", scheme + url, outside, StopAt(stop))
    assert_same((state["state"], rows), (unbroken[0]["state"], unbroken[1]))
    assert latest(tmp_path / "a/run", scheme + url) == 24


def test_a_mirror_that_hangs_is_given_up(tmp_path, url, monkeypatch, caplog, unbroken):
    gate = threading.Event()
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr(Remote, "write", lambda *_: gate.wait(60))
    try:
        assert_same(unsent(tmp_path / "a", url), unbroken)
    finally:
        gate.set()
    until(lambda: not any(each.name.startswith("trainbus") for each in threading.enumerate()))
    assert "has not answered" in caplog.text and "out of date" in caplog.text


@pytest.mark.slow
def test_a_mistyped_bucket_is_not_created(s3, tmp_path):
    remote = Remote("s3://rums/a", s3.options)
    with pytest.raises(FileNotFoundError):
        remote.write("file", io.BytesIO(b"x"), 1)
    assert not s3.fs.exists("rums")


@pytest.mark.filterwarnings("error::trainbus.ResumeWarning")
def test_a_folders_rows_from_before_a_roll_back_elsewhere_are_not_compared(tmp_path):
    def train(name, *extra):
        cadences = {"log_every": Every(steps=1), "save_every": Every(steps=2), "keep": None}
        folder = RunFolder(tmp_path / name, mirror=str(tmp_path / "m"), report=False, **cadences)
        run = job()
        run.trainer.attach(folder, *extra).fit(run.data, steps=12, resume=folder.latest())
        return read_log(folder.path / "log.jsonl")

    class StopOnceRedone:
        def on_run_start(self, event):
            self.is_redoing = event.rolled_back

        def on_iter_end(self, event):
            return Stop("moved", final=False) if self.is_redoing else None

    train("a", StopAt(5))
    train("b", Once(at6=Rollback(4, 4)), StopOnceRedone())
    rows = train("a")
    assert rows == train("b") and rows[-1]["step"] == 12
    assert (tmp_path / "a/log.jsonl.old").exists()


@pytest.mark.parametrize("place", ["inside", "before", "after"])
def test_a_run_is_finished_only_once_the_mirror_has_it(tmp_path, url, monkeypatch, place):
    def train():
        run, files = job(), RunFolder(folder, mirror=url if place == "inside" else None)
        parts = {"inside": [files], "before": [Mirror(url), files], "after": [files, Mirror(url)]}
        run.trainer.attach(*parts[place]).fit(run.data, epochs=1, resume=files.latest())

    def statuses():
        page = data_of(folder / "report.html")["runs"][0]["status"]
        return summarise(folder).status, page, cli.main(["wait", str(folder)])

    def breaks(self, name, *rest):
        if name.endswith(".pt"):
            meanwhile.add(summarise(folder).status)
            shutil.copyfile(folder / "run.json", tmp_path / "killed/run.json")
            raise PermissionError("expired")
        write(self, name, *rest)

    folder, write, meanwhile = tmp_path / "a", Remote.write, set()
    (tmp_path / "killed").mkdir()
    with monkeypatch.context() as patch, pytest.raises(SinkError, match="expired"):
        patch.setattr(Remote, "write", breaks)
        train()
    assert statuses() == ("failed", "failed", 1) and meanwhile == {"live"}
    assert "cut short" in summarise(tmp_path / "killed").status_in_full
    assert summarise(url).status != "finished"
    train()
    assert statuses() == ("finished", "finished", 0)
    assert summarise(url).status == "finished" and listed(url) == 6
