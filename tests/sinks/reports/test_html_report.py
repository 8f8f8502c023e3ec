import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from engine import Eval
from sinks import (
    Monitor,
    RunFolder,
)
from tests.support import job


def test_the_report_is_self_contained_and_escapes_text(tmp_path):
    pytest.importorskip("matplotlib")
    evil, run = "<script>$\\frac{$", job()
    texts = Eval([0], lambda _: [{"id": evil, "text": evil}], lambda records: {evil: 1})
    config = argparse.Namespace(name=evil, data=Path("images"), rate=np.float32(0.5))
    folder = RunFolder(tmp_path / "{a}", best=Monitor(f"val/{evil}", "max"), config=config)
    run.trainer.attach(folder).fit(run.data, epochs=3, evals={"val": texts})
    page = (folder.path / "report.html").read_text()
    assert "<script" not in page and "http" not in page.replace("base64", "")[: page.index("<img")]
    assert page.count('src="data:image/svg+xml') == 3
    for words in (
        "Finished at step 18",
        "step-00000018.pt",
        "val: &lt;script&gt;",
        "images",
        torch.__version__,
    ):
        assert words in page


def test_without_matplotlib_the_report_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    run = job()
    run.trainer.attach(RunFolder(tmp_path)).fit(run.data, epochs=1)
    page = (tmp_path / "report.html").read_text()
    assert ".[report]" in page and "<img" not in page
