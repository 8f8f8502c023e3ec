import contextlib
import http.client
import json
import re
import signal
import socket
import subprocess
import sys

import torch

from tests.support import ENV, job, until
from trainbus import EpochEnd, Image, Log, RunFolder
from trainbus.sinks import cli


@contextlib.contextmanager
def serving(folder):
    """Yields the port."""
    command = [sys.executable, "-m", "trainbus", "serve", str(folder), "--port", "0"]
    with subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield int(re.search(r"127.0.0.1:(\d+)", server.stdout.readline())[1])
            with open(f"/proc/{server.pid}/maps") as libraries:
                assert "torch" not in libraries.read()
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def get(port, path, host="localhost", method="GET"):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request(method, path, headers={"Host": f"{host}:{port}"})
        answer = connection.getresponse()
        return answer.status, answer.read()


def news(port, since=""):
    return json.loads(get(port, f"/runs?since={since}")[1])


def fit(folder):
    run = job()
    run.trainer.on(EpochEnd)(lambda event: Log({"picture": Image(torch.rand(3, 4, 4))}))
    run.trainer.attach(RunFolder(folder, progress=False, report=False)).fit(run.data, epochs=1)


def files_in(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def test_it_serves_its_page_and_the_media_and_nothing_else(tmp_path):
    fit(tmp_path / "runs/a")
    (tmp_path / "private-step1.txt").write_text("private")
    (tmp_path / "runs/a/media/link-step1.txt").symlink_to(tmp_path / "private-step1.txt")
    before = files_in(tmp_path)
    with serving(tmp_path / "runs") as port:
        until(lambda: news(port)["names"] == ["a"])
        assert get(port, "/")[1].startswith(b"<!doctype html>")
        assert get(port, "/media?run=0&file=media/picture-step6.png")[1].startswith(b"\x89PNG")
        assert get(port, "/", host="example.com")[0] == 403
        assert get(port, "/", method="POST")[0] == 501
        others = "run.json", "media/../../../private-step1.txt", "media/link-step1.txt", "media/%00"
        paths = "/a/run.json", "/../private-step1.txt", "/details?run=9", "/curves?runs=x"
        for path in (*paths, *(f"/media?run=0&file={each}" for each in others)):
            assert get(port, path)[0] == 404, path
    assert files_in(tmp_path) == before


def test_runs_come_break_mend_and_go_and_only_the_news_is_sent(tmp_path):
    def states():
        return {each["name"]: each["status"] for each in news(port)["changed"]}

    with serving(tmp_path) as port:
        fit(tmp_path / "b")
        fit(tmp_path / "deep/a")
        until(lambda: states() == {"b": "finished", "deep/a": "finished"})
        version, record = news(port)["version"], (tmp_path / "b/run.json").read_text()
        for damage in (record[:50], '{"format": 1, "best": [], "attempts": [{"step": 0}]}'):
            (tmp_path / "b/run.json").write_text(damage)
            until(lambda: states() == {"b": "damaged", "deep/a": "finished"})
            assert [each["name"] for each in news(port, version)["changed"]] == ["b"]
            (tmp_path / "b/run.json").write_text(record)
            until(lambda: states()["b"] == "finished")
        (tmp_path / "b").rename(tmp_path / ".hidden")
        until(lambda: list(states()) == ["deep/a"])


def test_a_taken_port_and_a_missing_folder_get_clear_errors(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", str(tmp_path), "--port", str(taken.getsockname()[1])]) == 1
    assert "is taken. Choose another with --port" in capsys.readouterr().err
    assert cli.main(["serve", str(tmp_path / "nowhere")]) == 1
    assert "does not exist" in capsys.readouterr().err
