"""What made a run, `trainbus diff`, and `compare --mean-over`."""

import csv
import json
import statistics
import subprocess

import pytest

from tests.support import ENV, At, job, python
from trainbus import Engine, RunFolder
from trainbus.sinks import cli


def train(folder, *subscribers, start=0, data=None, epochs=3, **config):
    run = job(start=start, data=data)
    files = RunFolder(folder, config=config, progress=False, report=False)
    run.trainer.attach(files, *(each(run) for each in subscribers))
    return run.trainer.fit(run.data, epochs=epochs, evals=run.evals)


def diff(capsys, *folders):
    capsys.readouterr()
    return cli.main(["diff", *map(str, folders)]), capsys.readouterr().out


def test_diff_names_the_first_step_and_whether_its_samples_differ(tmp_path, capsys):
    batches = list(job().data)
    train(tmp_path / "a", data=batches, note="x")
    train(tmp_path / "short", data=batches, epochs=2, note="y")
    status, said = diff(capsys, tmp_path / "a", tmp_path / "short")
    assert status == 0 and "note x → y" in said and "12 steps that they share" in said

    def nudge(run):
        return At(12, lambda: run.model[0].weight.data.add_(1e-3))

    train(tmp_path / "nudged", nudge, data=batches)
    status, said = diff(capsys, tmp_path / "a", tmp_path / "nudged")
    assert status == 1 and "step 13," in said and "samples are the same" in said

    batches[3] = [batches[3][0], batches[3][1].roll(1) * 0]
    train(tmp_path / "relabelled", data=batches)
    assert "step 4," in (said := diff(capsys, tmp_path / "a", tmp_path / "relabelled")[1])
    assert "samples differ" in said
    train(tmp_path / "seeded", start=7)
    assert "0 → 7" in diff(capsys, tmp_path / "a", tmp_path / "seeded")[1]
    (tmp_path / "a/checkpoints/.steps").unlink()
    assert diff(capsys, tmp_path / "a", tmp_path / "short")[0] == 2


@pytest.mark.filterwarnings("ignore:.*hold no weights")
@pytest.mark.parametrize(
    ("metrics", "status"),
    [(lambda x: {"d": x, "g": 0}, 1), (lambda x: {"d_loss": 0, "g_loss": x}, 1), (lambda x: {}, 2)],
)
def test_diff_never_calls_steps_the_same_that_it_cannot_compare(metrics, status, tmp_path, capsys):
    for value in (1, 2):
        files = RunFolder(tmp_path / str(value), progress=False, report=False)
        Engine(lambda _, value=value: metrics(value)).attach(files).fit([0], epochs=2)
    assert diff(capsys, tmp_path / "1", tmp_path / "2")[0] == status


def test_a_fork_shares_its_parents_steps(tmp_path, capsys):
    train(tmp_path / "parent", epochs=1)
    run = job()
    run.trainer.attach(RunFolder(tmp_path / "fork", progress=False, report=False))
    run.trainer.fit(
        run.data, epochs=2, evals=run.evals, resume=RunFolder(tmp_path / "parent").latest()
    )
    assert "The 6 steps that they share" in diff(capsys, tmp_path / "parent", tmp_path / "fork")[1]


def test_mean_over_joins_the_runs_that_differ_only_in_that(tmp_path, capsys):
    losses = {1: [], 2: []}
    for width, seed in ((1, 0), (1, 1), (1, 2), (2, 0)):
        folder = tmp_path / f"runs/{width}-{seed}"
        result = train(folder, start=seed, epochs=1, width=width, seed=seed, out=str(folder))
        losses[width].append(result.metrics["val/loss"])
    arguments = ["compare", str(tmp_path / "runs"), "--csv", str(tmp_path / "table.csv")]
    assert cli.main([*arguments, "--mean-over", "seed"]) == 0
    first, second = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert (first["count"], first["config width"], second["count"]) == ("3", "1", "1")
    assert float(first["last val/loss"]) == pytest.approx(statistics.mean(losses[1]))
    assert float(first["last val/loss sd"]) == pytest.approx(statistics.stdev(losses[1]))
    assert cli.main([*arguments, "--mean-over", "sead"]) == 1
    assert "No run has the setting 'sead'" in capsys.readouterr().err


SCRIPT = """
import sys, helper
from tests.support import job
from trainbus import RunFolder

run, files = job(), RunFolder(sys.argv[1], progress=False)
run.trainer.attach(files).fit(run.data, epochs=int(sys.argv[2]), resume=files.latest())
"""


@pytest.mark.slow
def test_the_commit_the_edits_and_the_packages_are_on_record(tmp_path, capsys):
    def git(*arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "helper.py").write_text("NOTE = 'not committed'\n")
    git("init", "-q"), git("add", "train.py"), git("commit", "-qm", "First")
    python("train.py", "run", 1, cwd=tmp_path)
    python("train.py", "bare", 1, cwd=tmp_path, env={**ENV, "PATH": ""})
    edit = "# an edit of mine\napi_key = 'sk-abcdef0123456789'\n" + "#" * 300_000
    (tmp_path / "train.py").write_text(SCRIPT + edit)
    said = python("train.py", "run", 2, cwd=tmp_path).stdout
    assert "Since the last attempt: edited files: train.py." in said

    attempts = json.loads((tmp_path / "run/run.json").read_text())["attempts"]
    first, second = ((tmp_path / "run" / x["made_with"]["edits"]).read_text() for x in attempts)
    assert "+NOTE = 'not committed'" in first and "an edit of mine" in second
    assert len(second) < 260_000 and "sk-abcdef" not in second
    assert "an edit of mine" not in (tmp_path / "run/report.html").read_text()
    shown = python("-X", "importtime", "-m", "trainbus", "show", tmp_path / "run").stdout
    assert git("rev-parse", "HEAD")[:10] in shown and "numpy " in shown and "seed" in shown
    done = python("-X", "importtime", "-m", "trainbus", "diff", "run", "bare", cwd=tmp_path)
    assert "→ (none)" in done.stdout and " torch\n" not in done.stderr
