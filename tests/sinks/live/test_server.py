import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from typing import NamedTuple

import torch

from tests.support import ENV, At, StopAt, job, until
from trainbus import EpochEnd, Image, Log, RunFolder
from trainbus.sinks import cli


class Served(NamedTuple):
    url: str
    port: int
    key: str
    process: subprocess.Popen


@contextlib.contextmanager
def serving(folder, port=0):
    command = [sys.executable, "-m", "trainbus", "serve", str(folder), "--port", str(port)]
    with subprocess.Popen(command, env=ENV, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://127.0.0.1:(\d+)/\?key=(\w+)", server.stdout.readline())
            yield Served(address[0], int(address[1]), address[2], server)
            with open(f"/proc/{server.pid}/maps") as libraries:
                assert "torch" not in libraries.read()
        finally:
            server.send_signal(signal.SIGCONT)
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0


def get(server, path, host="localhost", method="GET"):
    path += f"{'&' if '?' in path else '?'}key={server.key}"
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request(method, path, headers={"Host": f"{host}:{server.port}"})
        answer = connection.getresponse()
        return answer.status, answer.read()


def news(server, since=0):
    return json.loads(get(server, f"/runs?since={since}")[1])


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
    with serving(tmp_path / "runs") as server:
        until(lambda: news(server)["names"] == ["a"])
        assert get(server, "/")[1].startswith(b"<!doctype html>")
        assert get(server, "/media?run=0&file=media/picture-step6.png")[1].startswith(b"\x89PNG")
        assert get(server, "/", host="example.com")[0] == 403
        assert get(server, "/", method="POST")[0] == 501
        for key in ("", server.key[:-1], "%C3%A9", "%ff"):
            for path in ("/", "/runs", "/media?run=0&file=media/picture-step6.png"):
                assert get(server._replace(key=key), path)[0] == 403
        others = "run.json", "media/../../../private-step1.txt", "media/link-step1.txt", "media/%00"
        paths = "/a/run.json", "/../private-step1.txt", "/details?run=9", "/curves?runs=x"
        for path in (*paths, *(f"/media?run=0&file={each}" for each in others)):
            assert get(server, path)[0] == 404, path
    assert files_in(tmp_path) == before


def test_runs_come_break_mend_and_go_and_only_the_news_is_sent(tmp_path):
    def states():
        return {each["name"]: each["status"] for each in news(server)["changed"]}

    with serving(tmp_path) as server:
        fit(tmp_path / "b")
        fit(tmp_path / "deep/a")
        until(lambda: states() == {"b": "finished", "deep/a": "finished"})
        assert json.loads(get(server, "/differences?run=0&other=1")[1])[-1][0] == "steps"
        version, record = news(server)["version"], (tmp_path / "b/run.json").read_text()
        for damage in (record[:50], '{"format": 1, "best": [], "attempts": [{"step": 0}]}'):
            (tmp_path / "b/run.json").write_text(damage)
            until(lambda: states() == {"b": "damaged", "deep/a": "finished"})
            assert [each["name"] for each in news(server, version)["changed"]] == ["b"]
            (tmp_path / "b/run.json").write_text(record)
            until(lambda: states()["b"] == "finished")
        (tmp_path / "b").rename(tmp_path / ".hidden")
        until(lambda: list(states()) == ["deep/a"])


def test_a_run_that_is_endless_odd_or_stuck_stops_no_other(tmp_path):
    def states():
        return {each["name"]: each["status"] for each in news(server)["changed"]}

    for name in ("a-stuck", "odd"):
        fit(tmp_path / name)
    record = json.loads((tmp_path / "odd/run.json").read_text())
    record["attempts"][0]["time"]["seconds"] = 10**400
    (tmp_path / "odd/run.json").write_text(json.dumps(record))
    (tmp_path / "a-stuck/log.jsonl").unlink()
    os.mkfifo(tmp_path / "a-stuck/log.jsonl")  # Opening it never returns, as on a lost mount.
    run, folder = job(), RunFolder(tmp_path / "endless", progress=False, report=False)
    seen = At(30, lambda: until(lambda: any(x.get("pace") for x in news(server)["changed"])))
    with serving(tmp_path) as server:
        run.trainer.attach(folder, seen, StopAt(31)).fit(run.data, steps=sys.maxsize)
        until(lambda: states() == {"odd": "damaged", "endless": "stopped"})
        assert news(server)["late"] == ["a-stuck"]


def test_scores_that_are_added_later_are_noticed(tmp_path):
    fit(tmp_path)
    with serving(tmp_path) as server:
        until(lambda: news(server)["names"])
        RunFolder(tmp_path, report=False).add_scores({"late": 0.5}, step=3)
        until(lambda: news(server)["changed"][0]["added"] == ["late"])
        curves = json.loads(get(server, "/curves?metric=late&runs=0&points=9")[1])
        assert curves == [{"steps": [3], "values": [0.5], "count": 1}]


def test_a_taken_port_and_a_missing_folder_get_clear_errors(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert cli.main(["serve", str(tmp_path), "--port", str(taken.getsockname()[1])]) == 1
    assert "is taken. Choose another with --port" in capsys.readouterr().err
    assert cli.main(["serve", str(tmp_path / "nowhere")]) == 1
    assert "does not exist" in capsys.readouterr().err
