"""However it is installed, trainbus is one package, and a project may have its own `engine`."""

import re
import shutil
import zipfile

import pytest

from tests.support import ENV, ROOT, python

EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
SCRIPT = f"""from engine import MINE
from sinks import MINE
{EXAMPLE}
import trainbus
print(trainbus.__file__)
"""


def train_beside_namesakes(folder, path):
    folder.mkdir()
    for name in ("engine.py", "sinks.py"):
        (folder / name).write_text("MINE = True")
    (folder / "train.py").write_text(SCRIPT)
    output = python("train.py", cwd=folder, env={**ENV, "PYTHONPATH": str(path)}).stdout
    assert "Ended at step" in output and str(path / "trainbus") in output
    assert (folder / "runs/first/report.html").exists()


def test_a_wheel_holds_one_package_with_all_of_the_source(tmp_path):
    pytest.importorskip("build")
    source, skipped = tmp_path / "source", shutil.ignore_patterns("__pycache__")
    for name in ("engine", "sinks", "trainbus"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=skipped)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    files = [p.relative_to(source) for p in source.glob("*/**/*") if p.is_file()]
    wanted = {f"trainbus/{p}".replace("trainbus/trainbus/", "trainbus/") for p in files}
    python("-m", "build", "--no-isolation", "--outdir", tmp_path, source)  # From the sdist.
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == wanted
    train_beside_namesakes(tmp_path / "project", tmp_path / "site")


def test_a_bare_checkout_trains(tmp_path):
    train_beside_namesakes(tmp_path / "project", ROOT)


def test_the_install_hides_no_folder_of_a_project(tmp_path):
    (tmp_path / "engine").mkdir()  # With no __init__.py, any installed `engine` would win.
    (tmp_path / "engine/trainer.py").write_text("print('mine')")
    done = python("-c", "import engine.trainer", cwd=tmp_path, env={**ENV, "PYTHONPATH": ""})
    assert done.stdout == "mine\n"
