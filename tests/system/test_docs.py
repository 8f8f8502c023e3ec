"""Every Python block of the README and the docs runs, and every link leads somewhere."""

import doctest
import inspect
import re
import runpy
import subprocess
import sys

import pytest

import trainbus
from tests.support import ENV, ROOT, job

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.S)


BLOCKS = {
    f"{page.stem}-{number}": code
    for page in PAGES
    if page.stem not in ("tutorial", "api")  # They have tests of their own.
    for number, code in enumerate(blocks_of(page), 1)
}


PUBLIC = {name: getattr(trainbus, name) for name in trainbus.__all__}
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
    given["evals"] = {"val": trainbus.Eval(given["val_loader"], accuracy)}
    return given


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs(name, given):
    """The README's blocks stand alone. The others may use the names that training.md lists."""
    exec(compile(BLOCKS[name], name, "exec"), {} if name.startswith("README") else given)


@pytest.mark.slow
def test_the_tutorial_keeps_its_promises(tmp_path, monkeypatch, capsys):
    setup, by_hand, plain, logged = blocks_of(ROOT / "docs/tutorial.md")
    setup = re.sub(r"EPOCHS = \d+", "EPOCHS = 4", setup)

    def last_line(code, folder):
        (tmp_path / folder).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / folder)
        exec(setup + code, {})
        return capsys.readouterr().out.splitlines()[-1]

    assert last_line(by_hand, "unbroken") == last_line(plain, "unbroken")
    (tmp_path / "killed").mkdir()
    command, options = (
        [sys.executable, "-c", setup + logged],
        {"env": ENV, "stdout": subprocess.PIPE, "text": True},
    )
    with subprocess.Popen(command, cwd=tmp_path / "killed", **options) as process:
        next(line for line in process.stdout if line.startswith("epoch 2"))
        process.kill()
    assert last_line(logged, "killed") == last_line(logged, "unbroken")
    one, other = (path.read_bytes() for path in tmp_path.glob("*/runs/tutorial/log.jsonl"))
    assert one == other


def test_the_api_reference_is_made_from_the_docstrings():
    page = runpy.run_path(ROOT / "docs/build_api.py")["page"]()
    assert page == (ROOT / "docs/api.md").read_text(), "Run `make docs`."
    assert set(re.findall(r"^### (\w+)", page, re.M)) == PUBLIC.keys()


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_docstrings_example_runs(name, given):
    exec(compile(EXAMPLES[name], name, "exec"), PUBLIC | given)


def test_public_docstrings_give_each_argument_and_an_example():
    gaps = []
    for name, value in PUBLIC.items():
        if not (inspect.isclass(value) and issubclass(value, trainbus.Event | BaseException)):
            parameters = inspect.signature(value).parameters
            wanted = [f"{each}:" for each in parameters if each[0] != "_"] + [">>>"]
            gaps += [f"{name} lacks {each}" for each in wanted if each not in value.__doc__]
    assert gaps == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    dead = []
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            dead.append(f"{name}#{anchor}")
    assert dead == []


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def test_the_manual_and_the_examples_teach_one_import():
    other = re.compile(r"^ *(from|import) trainbus[.](engine|sinks|_\w+)\b", re.M)
    files = [*PAGES, *(ROOT / "examples").glob("*.py")]
    assert [file.name for file in files if other.search(file.read_text())] == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []
