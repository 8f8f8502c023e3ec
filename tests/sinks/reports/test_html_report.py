import argparse
import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import Change, Eval, Every, Rollback
from sinks import Monitor, RunFolder, cli
from sinks.reports.summary import thinned
from tests.support import Once, StopAt, job

EVIL = "</script><script>$\\frac{$"


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page)[1])


def test_the_report_is_self_contained_and_escapes_text(tmp_path):
    run = job()
    texts = Eval([0], lambda _: [{"id": EVIL, "text": EVIL}], lambda records: {EVIL: 1})
    config = argparse.Namespace(name=EVIL, data=Path("images"), rate=np.float32(0.5))
    folder = RunFolder(tmp_path / "{a}", best=Monitor(f"val/{EVIL}", "max"), config=config)
    run.trainer.attach(folder).fit(run.data, epochs=3, evals={"val": texts})
    page = (folder.path / "report.html").read_text()
    assert "<script>" not in page and "://" not in page and page.count("</script>") == 2
    assert [each["title"] for each in data_of(page)["charts"]] == ["loss", EVIL, "learning rate"]
    for words in ("Finished at step 18", "step-00000018.pt", "val: &lt;/script&gt;", "images"):
        assert words in page
    assert torch.__version__ in page


def test_thinning_keeps_a_spike_a_gap_and_both_ends():
    values = np.zeros(100_003)
    values[[50_001, 70_000]] = 9, np.nan
    steps, kept = thinned((list(range(len(values))), list(values)), 200)
    assert len(steps) <= 202 and {0, 50_001, 70_000, 100_002} <= set(steps) and 9 in kept


ACTIONS = """<script type="module">
const svg = document.querySelector(".chart svg"), box = svg.getBoundingClientRect(), seen = {};
const at = (share) => ({ clientX: box.left + box.width * share, clientY: box.top + 50 });
const labels = () => [...svg.querySelectorAll("text")].map((each) => each.textContent).join();
svg.setPointerCapture = () => {};
seen.lines = svg.querySelectorAll("path").length;
seen.marks = svg.querySelectorAll(".mark").length;
svg.dispatchEvent(new PointerEvent("pointermove", at(0.97)));
seen.tip = document.getElementById("tip").textContent;
seen.whole = labels();
document.querySelector(".chart input").click();
seen.log = svg.querySelector("path").getAttribute("d");
document.querySelector(".chart input").click();
seen.linear = svg.querySelector("path").getAttribute("d");
svg.dispatchEvent(new PointerEvent("pointerdown", at(0.3)));
svg.dispatchEvent(new PointerEvent("pointerup", at(0.5)));
seen.zoomed = labels();
svg.dispatchEvent(new MouseEvent("dblclick"));
seen.again = labels();
document.body.textContent = `SEEN${JSON.stringify(seen)}SEEN`;
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser_curves_show_values_zoom_and_have_marks(tmp_path):
    halve = Change("lr", "halved", {"factor": 0.5})
    attempts = [("a", StopAt(4)), ("a", Once(at8=halve, at14=Rollback(14, 14))), ("b", Once())]
    for name, extra in attempts:
        run, folder = job(), RunFolder(tmp_path / name, log_every=Every(steps=1))
        run.trainer.attach(folder, extra).fit(run.data, steps=20, resume=folder.latest())
    assert cli.main(["report", str(tmp_path)]) == 0
    page = tmp_path / "comparison.html"
    page.write_text(page.read_text() + ACTIONS)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = [f"--disable-{each}" for each in quiet] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}/.profile", "--dump-dom"]
    done = subprocess.run(["chromium", *flags, page.as_uri()], capture_output=True, text=True)
    seen = json.loads(html.unescape(done.stdout.split("SEEN")[1]))
    last = data_of(page.read_text())["charts"][0]["lines"][1]["values"][-1]
    assert (seen["lines"], seen["marks"]) == (2, 3) and f"b: {last} at step 20" in seen["tip"]
    assert seen["log"] != seen["linear"] and seen["zoomed"] != seen["whole"] == seen["again"]
