"""A config that differs at a resume goes into the journal, and one that does not is left alone."""

import argparse
import dataclasses
import enum
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import Once, job
from trainbus import Rollback, RunFolder


def fit(folder, config, steps, *subscribers, lr=0.01, **options):
    """The journal's entries about the config, in words."""
    run, files = job(), RunFolder(folder, config=config, report=False)
    run.optimizer.param_groups[0]["lr"] = lr
    options.setdefault("resume", files.latest())
    run.trainer.attach(files, *subscribers).fit(run.data, steps=steps, **options)
    changes = json.loads((folder / "run.json").read_text()).get("changes", [])
    return [(each["step"], each["text"]) for each in changes if each["kind"] == "config"]


def test_a_change_is_printed_and_journalled_once(tmp_path, capsys, caplog):
    fit(tmp_path, {"loss": {"smoothing": 0.0}, "gone": 1, "same": 2}, 2)
    config = {"loss": {"smoothing": 0.1}, "new": "a", "same": 2}
    words = (
        "config: loss.smoothing goes from 0.0 to 0.1; gone goes from 1 to nothing; "
        "new goes from nothing to 'a'"
    )
    assert fit(tmp_path, config, 4) == [(2, words)]
    assert "loss.smoothing" in "".join(capsys.readouterr()) + caplog.text
    assert fit(tmp_path, config, 6) == [(2, words)]


def test_a_run_that_has_ended_refuses_another_config_until_it_is_continued(tmp_path):
    fit(tmp_path, {"size": 1}, 2)
    record = (tmp_path / "run.json").read_bytes()
    with pytest.raises(ValueError, match="had ended at step 2.*size goes from 1 to 2"):
        fit(tmp_path, {"size": 2}, 2)
    assert (tmp_path / "run.json").read_bytes() == record
    assert fit(tmp_path, {"size": 2}, 4) == [(2, "config: size goes from 1 to 2")]


def test_a_roll_back_does_not_repeat_it(tmp_path):
    fit(tmp_path, {"size": 1}, 2)
    assert len(fit(tmp_path, {"size": 2}, 6, Once(at4=Rollback(4, 4)))) == 1


def test_a_fork_journals_how_it_differs_from_its_parent(tmp_path):
    fit(tmp_path / "a", {"size": 1}, 2)
    found = fit(tmp_path / "b", {"size": 2}, 4, resume=RunFolder(tmp_path / "a").latest())
    assert found == [(2, "config: size goes from 1 to 2")]


def test_a_rate_that_apply_changes_journals_is_not_named_again(tmp_path):
    fit(tmp_path, {"lr": 0.01}, 2)
    assert fit(tmp_path, {"lr": 0.02}, 4, lr=0.02, apply_changes=True) == []


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass
class Settings:
    betas: tuple = (0.9, 0.99)


def awkward(order):
    values = {
        "path": Path("data"),
        "mode": Mode.FAST,
        "limit": math.inf,
        "unset": math.nan,
        "by_class": {1: 0.5, 2: (1, 2)},
        "settings": Settings(),
        "dtype": torch.float16,
        "array": np.arange(3),
        "function": lambda: None,
        "objects": [object()],
        "tags": set([0, 8, 16][::order]),  # Their order differs, as that of text does by process.
        "layers": [{"kind": "conv", "size": 3}],
    }
    return dict(list(values.items())[::order])


@pytest.mark.parametrize("wrap", [dict, lambda values: argparse.Namespace(**values)])
def test_the_same_config_is_no_change_whatever_it_holds(wrap, tmp_path):
    configs = [wrap(awkward(order)) for order in (1, -1)]
    assert fit(tmp_path, configs[0], 2) + fit(tmp_path, configs[1], 4) == []
