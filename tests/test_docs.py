"""Every Python block of the README and the docs runs, and every link leads somewhere."""

import re

import pytest

import engine
import sinks
from tests.support import ROOT, job

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S), 1)
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name, tmp_path, monkeypatch):
    """The README's blocks stand alone. The others may use the names that training.md lists."""
    monkeypatch.chdir(tmp_path)
    run = job()

    def accuracy(batch):
        return {"acc": run.model(batch[0]).argmax(1) == batch[1]}

    given = {name: getattr(run, name) for name in ("model", "optimizer", "loss", "trainer")}
    given |= {"train_loader": run.data, "val_loader": run.evals["val"].data}
    given["evals"] = {"val": engine.Eval(given["val_loader"], accuracy)}
    assert "fit(" in BLOCKS[name] or "evaluate(" in BLOCKS[name] or "verify_resume(" in BLOCKS[name]
    exec(compile(BLOCKS[name], name, "exec"), {} if name.startswith("README") else given)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in engine.__all__ + sinks.__all__ if f"`{name}" not in text] == []
