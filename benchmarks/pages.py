"""How soon the commands answer, and the server's first chart is on the screen."""

import importlib.util
import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from benchmarks.trial import Row
from trainbus import Engine, RunFolder

COMMAND = [sys.executable, "-m", "trainbus"]
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"


def _line(step: int) -> str:
    values = {f"train/{name}": math.sin(step) + 1 / step for name in ("loss", "grad_norm", "aux")}
    return json.dumps({"event": "iter_end", "step": step, "epoch": 1, **values, "lr": 0.1}) + "\n"


def _make_runs(folder: Path, runs: int, rows: int) -> None:
    run = RunFolder(folder / "0", progress=False, report=False)
    Engine(float, state={"nothing": {}}).attach(run).fit([1.0], epochs=1)
    (run.path / "log.jsonl").write_text("".join(map(_line, range(1, rows + 1))))
    for number in range(1, runs):
        shutil.copytree(run.path, folder / str(number))


def _seconds(*arguments: object) -> float:
    began = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def _in_the_browser(folder: Path, runs: int, rows: int) -> dict[str, float]:
    from playwright.sync_api import sync_playwright

    command, found = [*COMMAND, "serve", str(folder), "--port", "0"], {}
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        sync_playwright() as driver,
    ):
        try:
            url = re.search(r"http\S+", server.stdout.readline())[0]
            flags = [f"--disable-{each}" for each in QUIET]
            page = driver.chromium.launch(
                executable_path=shutil.which("chromium"), args=flags
            ).new_page()
            while json.load(urllib.request.urlopen(url.replace("?", "runs?")))["reading"]:
                time.sleep(0.1)
            began = time.perf_counter()
            page.goto(url)
            page.wait_for_selector(f'[data-metric="train/loss"][data-lines="{runs}"]')
            found["first chart of a warm server"] = time.perf_counter() - began
            with (folder / "0/log.jsonl").open("a") as log:
                log.write(_line(rows + 1))
            began = time.perf_counter()
            page.get_by_text(f"of {runs * rows + 1:,} rows").first.wait_for()
            found["a new row in its chart"] = time.perf_counter() - began
        finally:
            server.terminate()
    return found


def run(quick: bool) -> Iterator[Row]:
    has_browser = shutil.which("chromium") and importlib.util.find_spec("playwright")
    for runs, rows in ((1, 10), (3, 5000)) if quick else ((1, 10), (100, 5000), (1, 1_000_000)):
        with tempfile.TemporaryDirectory() as name:
            _make_runs(folder := Path(name), runs, rows)
            if rows == 10:
                times = (1 if quick else 5) * [folder / "0"]
                commands = "show", "watch", "compare", "report", "wait"
                found = {
                    x: statistics.median(_seconds(x, each) for each in times) for x in commands
                }
            else:
                found = {"report": _seconds("report", folder)}
                found |= _in_the_browser(folder, runs, rows) if has_browser else {}
        for what, seconds in found.items():
            yield {"runs": runs, "rows in each": rows, "what": what, "seconds": seconds}
