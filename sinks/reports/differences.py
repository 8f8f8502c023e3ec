"""What differs between two runs, or between two attempts of one. It needs no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trainbus._common import steps
from trainbus._common.files import CHECKPOINTS, STEPS
from trainbus._common.text import flattened, printable
from trainbus.sinks.reports.record import Record, attempts_that_trained

NAMED = 12
_ROW = np.dtype([("loss", "<f8"), ("samples", "<u4"), ("rate", "<f4")])


def made_with(record: Record) -> dict[str, Any]:
    """That of the last attempt which trained. It is empty for a run from before release 0.4."""
    attempts = attempts_that_trained(record) or record["attempts"]
    return next((dict(x["made_with"]) for x in reversed(attempts) if "made_with" in x), {})


def _some(items: list[str]) -> str:
    return ", ".join(items[:NAMED]) + f" and {len(items) - NAMED} more" * (len(items) > NAMED)


def _pairs(one: Mapping[str, Any], other: Mapping[str, Any], shared_only: bool = False) -> str:
    keys = [k for k in {**one, **other} if not shared_only or (k in one and k in other)]
    pairs = ((key, one.get(key, "(none)"), other.get(key, "(none)")) for key in keys)
    return _some([f"{key} {a} → {b}" for key, a, b in pairs if a != b])


def _by_topic(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, str]:
    commits = [each.get("commit", "(none)")[:10] for each in (one, other)]
    first, second = one.get("files", {}), other.get("files", {})
    return {
        "commit": " → ".join(commits) if commits[0] != commits[1] else "",
        "edited files": _some([x for x in {**first, **second} if first.get(x) != second.get(x)]),
        # Which packages have been imported by the first step is a matter of chance.
        "packages": _pairs(one["packages"], other["packages"], shared_only=True),
        "hardware": _pairs(one["hardware"], other["hardware"]),
    }


def changes_between(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Of two attempts. Their seeds do not count, since a resume restores the random streams."""
    return [f"{topic}: {text}" for topic, text in _by_topic(one, other).items() if text]


def differences(
    folders: tuple[Path, Path], records: tuple[Record, Record]
) -> tuple[list[tuple[str, str]], bool | None]:
    """Each line's title and text, and whether the shared steps are the same, if there are any."""
    trained = [attempts_that_trained(each) or each["attempts"] for each in records]
    configs = [dict(flattened(each[-1]["config"])) for each in trained]
    topics = {"config": _pairs(configs[0], configs[1])}
    seeds = [each["attempts"][0].get("made_with", {}).get("seed") for each in records]
    if None not in seeds and seeds[0] != seeds[1]:
        topics["seed"] = f"{seeds[0]} → {seeds[1]}"
    if all(made := list(map(made_with, records))):
        topics |= _by_topic(*made)
    topics["steps"], is_same = _first_difference(*(each / CHECKPOINTS / STEPS for each in folders))
    return [(title, printable(text)) for title, text in topics.items() if text], is_same


def _first_difference(*paths: Path) -> tuple[str, bool | None]:
    one, other = (np.frombuffer(steps.read_bytes(path), _ROW) for path in paths)
    one, other = one[: len(other)], other[: len(one)]
    shared = ~np.isin(one["samples"], (0, steps.WITNESS))
    shared &= ~np.isin(other["samples"], (0, steps.WITNESS))
    if not shared.any():
        return "The runs have no recorded step in common. Releases before 0.4 recorded none.", None
    rate_from = None
    for place in np.flatnonzero(shared & (one != other)):
        step = int(place) + 1
        a, b = steps.Row(*one[place].item()), steps.Row(*other[place].item())
        if a.has_other_loss(b) or a.has_other_samples(b):
            return _in_words(step, a, b, rate_from), False
        rate_from = rate_from or (step if a.has_other_rate(b) else None)
    if steps.NO_LOSS in (one["loss"][shared].min(), other["loss"][shared].min()):
        return "The samples are the same, but the steps reported no loss to compare.", None
    return f"The {int(shared.sum()):,} steps that they share are the same.", True


def _in_words(step: int, one: steps.Row, other: steps.Row, rate_from: int | None) -> str:
    samples = {
        True: "Its samples differ.",
        False: "Its samples are the same.",
        None: "Its samples are not on record.",
    }[one.has_other_samples(other)]
    loss = f", with the losses {one.loss!r} and {other.loss!r}" * one.has_other_loss(other)
    rate = f" The learning rates differ from update {rate_from} on." if rate_from else ""
    return f"They part at step {step}{loss}. {samples}{rate}"
