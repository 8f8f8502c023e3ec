"""Every Python block of the README and the docs runs, and every link leads somewhere."""

import doctest
import inspect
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


PUBLIC = {name: getattr(each, name) for each in (engine, sinks) for name in each.__all__}
EXAMPLES = {
    test.name: "".join(example.source for example in test.examples)
    for name, value in PUBLIC.items()
    for test in doctest.DocTestFinder().find(value, name, module=False)
    if test.examples
}


@pytest.fixture
def given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = job()

    def accuracy(batch):
        return {"acc": run.model(batch[0]).argmax(1) == batch[1]}

    given = {name: getattr(run, name) for name in ("model", "optimizer", "loss", "trainer")}
    given |= {"train_loader": run.data, "val_loader": run.evals["val"].data}
    given["evals"] = {"val": engine.Eval(given["val_loader"], accuracy)}
    return given


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name, given):
    """The README's blocks stand alone. The others may use the names that training.md lists."""
    exec(compile(BLOCKS[name], name, "exec"), {} if name.startswith("README") else given)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_docstrings_example_runs(name, given):
    exec(compile(EXAMPLES[name], name, "exec"), PUBLIC | given)


def test_public_docstrings_give_each_argument_and_an_example():
    gaps = []
    for name, value in PUBLIC.items():
        if not (inspect.isclass(value) and issubclass(value, engine.Event | BaseException)):
            parameters = inspect.signature(value).parameters
            wanted = [f"{each}:" for each in parameters if each[0] != "_"] + [">>>"]
            gaps += [f"{name} lacks {each}" for each in wanted if each not in value.__doc__]
    assert gaps == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in PUBLIC if not re.search(rf"`{name}\b", text)] == []


def test_the_map_of_the_code_is_true():
    text = (ROOT / "docs/development.md").read_text()
    for package in ("engine", "sinks"):
        table = text.partition(f"| In `{package}/` |")[2].partition("\n\n")[0]
        listed = {
            folder.strip(" `") + name
            for _, folder, files, *_ in (row.split("|") for row in table.splitlines()[2:])
            for name in re.findall(r"`(\w+)`", files)
        }
        found = (ROOT / package).rglob("[!_]*.py")
        assert listed == {str(path.relative_to(ROOT / package))[:-3] for path in found}
