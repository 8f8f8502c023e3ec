import json
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from engine import SinkError
from sinks import Checkpoints, JsonlLog, Mirror, Monitor, RunFolder, mirror
from tests.support import At, StopAt, assert_same, job, read_log

fsspec = pytest.importorskip("fsspec")
LOSS = Monitor("val/loss", "min")


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(mirror, "POLL_SECONDS", 0.02)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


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
    assert set(s3.manifest()) == local
    assert {name[7:] for name in s3.fs.find("runs/a") if name.endswith(".pt")} == {
        n for n in local if n.endswith(".pt")
    }
    shutil.rmtree(tmp_path / "old")
    resumed = fit(
        tmp_path / "new", Mirror("s3://runs/a", **s3.options), At(20, pytest.fail), start=1
    )
    assert_same(resumed, fit(tmp_path / "unbroken", None))


def test_a_server_that_dies_loses_nothing_and_never_means_a_fresh_start(s3, tmp_path, caplog):
    ended = fit(tmp_path / "run", Mirror("s3://runs/a", **s3.options), At(7, s3.process.kill))
    assert "out of date" in caplog.text
    assert_same(ended, fit(tmp_path / "unbroken", None))
    with pytest.raises(Exception, match="connect"):
        RunFolder(tmp_path / "empty", mirror=Mirror("s3://runs/a", **s3.options)).latest()


def test_a_broken_upload_is_never_listed_and_logs_go_first(tmp_path, monkeypatch):
    remote, order, copy = tmp_path / "remote", [], shutil.copyfileobj
    fit(tmp_path / "run", str(remote), StopAt(6))

    def breaks(source, sink, size):
        order.append(source.name.rpartition(".")[2])
        if source.name.endswith(".pt"):
            sink.write(source.read(100))
            raise ConnectionError
        copy(source, sink)

    with monkeypatch.context() as patch:
        patch.setattr(mirror, "POLL_SECONDS", 0.2)
        patch.setattr(shutil, "copyfileobj", breaks)
        fit(tmp_path / "run", str(remote))
    assert order.index("jsonl") < order.index("pt")
    assert [path.name for path in remote.rglob("*.pt")] == ["step-00000006.pt"]
    assert RunFolder(tmp_path / "new", mirror=str(remote)).latest().step == 6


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
    assert {p.name for p in before} == {"mirror.json", "log", "step-00000006.pt"}
    with pytest.raises(SinkError, match="holds another run"):
        train(tmp_path / "b")
    assert before == {p: p.read_bytes() for p in before}


def test_the_last_upload_waits_for_one_that_is_under_way(tmp_path, monkeypatch):
    upload, active, overlaps = Mirror._upload, [], []

    def slow(self):
        overlaps.append(len(active))
        active.append(self)
        time.sleep(0.5)
        upload(self)
        active.pop()

    monkeypatch.setattr(Mirror, "_upload", slow)
    fit(tmp_path / "run", str(tmp_path / "remote"), At(23, lambda: until(lambda: active)))
    assert len(overlaps) > 1 and not any(overlaps)
    assert RunFolder(tmp_path / "new", mirror=str(tmp_path / "remote")).latest().step == 24
