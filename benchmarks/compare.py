"""Every engine on the same work, and the engine's own overhead targets."""

import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator

import numpy as np
import torch

from benchmarks import loops, peers, workloads
from benchmarks.trial import Round, Row, Scenario, Task, interleaved, play, ratios

Contenders = dict[str, Callable[[Task], object] | None]

PLAIN = Scenario("plain")
SAVES = 3
"""In a workload's `steps`."""
LAPS = 4
"""A round beside the peers has this many times those steps, so that no one save decides it."""


def measure(
    label: str,
    work: workloads.Workload,
    scenario: Scenario,
    contenders: Contenders,
    steps: int,
    rounds: int,
    check: bool = True,
) -> Iterator[Row]:
    """The first contender is the baseline. With `check`, all must end on the second's weights.

    `ratio` counts until all is written. `undrained` stops at the last step, as if the run went on.
    """
    present = {name: run for name, run in contenders.items() if run}
    for run in present.values():  # Imports and first-call costs.
        play(run, work, dataclasses.replace(PLAIN, save_steps=scenario.save_steps and 3), 3)
    plays = {n: functools.partial(play, run, work, scenario, steps) for n, run in present.items()}
    results = interleaved(plays, rounds)
    baseline, reference = list(results.values())[:2]
    for name in contenders:
        row = {"workload": label, "scenario": scenario.name, "contender": name}
        if name not in results:
            yield row | {"same work": "missing"}
            continue
        own: list[Round] = results[name]
        seconds, gaps = [r.seconds for r in own], np.array([r.gaps for r in own]) * 1e3
        row |= {
            "samples/s": len(work.batches[0][0]) * steps / statistics.median(seconds),
            **ratios(seconds, [each.seconds for each in baseline]),
            "undrained": ratios(gaps.sum(1) / 1e3, [sum(each.gaps) for each in baseline])["ratio"],
            "p50 ms": np.percentile(gaps, 50),
            "p99 ms": np.percentile(gaps, 99),
            "peak MB": max(each.peak_mb for each in own),
        }
        if own is not baseline:
            if every := scenario.save_steps:
                row["saves"] = f"{min(steps // every, *(r.saves for r in own))} of {steps // every}"
                row["held ms"] = np.median(gaps[:, every - 1 :: every]) - np.median(gaps)
                lost = [a.seconds - b.seconds for a, b in zip(own, baseline, strict=True)]
                row["lost ms"] = statistics.median(lost) / (steps // every) * 1e3
            row["same work"] = _same_work(own, reference[0], steps, check)
        yield row


def _same_work(own: list[Round], reference: Round, steps: int, check: bool) -> str:
    for each in own:
        if each.rows != steps:
            return f"{each.rows} rows"
        if check and not torch.allclose(each.weights, reference.weights, atol=1e-6):
            return "other weights"
    return "yes"


def against_peers(names: list[str], quick: bool) -> Iterator[Row]:
    contenders = {"bare loop": loops.bare, "trainbus": loops.trainbus, "by hand": loops.by_hand}
    contenders |= peers.installed()
    laps, rounds = (1, 1) if quick else (LAPS, 5)
    for name in names[:1] if quick else names:
        work = workloads.find(name)
        steps = max(work.steps // (3 if quick else 1) // SAVES, 2) * SAVES
        saving = Scenario("saves, fast disk", save_steps=steps // SAVES)
        # A disk that needs 60% of the time between two saves for the weights and two moments.
        interval = min(play(loops.bare, work, PLAIN, steps).seconds for _ in range(3)) / SAVES
        size = sum(each.nbytes for each in work.model.parameters()) * 3 / 1e6 + 0.02
        slow = dataclasses.replace(
            saving, name="saves, slow disk", disk_mb_per_second=size / interval / 0.6
        )
        for scenario in (PLAIN, saving, slow):
            yield from measure(name, work, scenario, contenders, steps * laps, rounds)
        slow_log = Scenario("5 ms log", write_seconds=0.005)
        yield from measure(name, work, slow_log, contenders, min(steps, 100), 1 if quick else 3)


def tracker(quick: bool) -> Iterator[Row]:
    """Its figure is `undrained`: at the end of a run, the tracker's last calls are waited for."""
    contenders = {
        "no tracker": loops.trainbus,
        "a 1.5 s tracker": functools.partial(loops.trainbus, tracker=True),
    }
    saving, (steps, rounds) = (
        Scenario("frequent saves", save_steps=200),
        (400, 1) if quick else (6000, 3),
    )
    yield from measure("mlp", workloads.find("mlp"), saving, contenders, steps, rounds)


def overhead(quick: bool) -> Iterator[Row]:
    """Many short rounds, since a shared machine changes speed from one second to the next."""
    work, (steps, rounds) = workloads.find("mlp"), (300, 2) if quick else (1000, 21)
    contenders = {
        "bare loop": loops.bare,
        "by hand": loops.by_hand,
        "by hand, grad = None": functools.partial(loops.by_hand, zero_grad=False),
        "WarmupCosine + JsonlLog": loops.trainbus,
        "WarmupCosine + RunFolder": loops.run_folder,
    }
    yield from measure("mlp", work, PLAIN, contenders, steps, rounds)
    contenders = {"WarmupCosine alone": loops.trainbus_without_log, "with the log": loops.trainbus}
    slow_log = Scenario("50 ms log", write_seconds=0.05)
    yield from measure("mlp", work, slow_log, contenders, 4 * steps, 1 if quick else 5)
    contenders = {"bare loop": loops.bare, "trainbus": loops.trainbus}
    timed = Scenario("saves every 5 s", save_seconds=5)
    work = workloads.find("transformer")
    pace = statistics.median(play(loops.bare, work, PLAIN, 20).gaps)
    steps, rounds = (20, 1) if quick else (round(7 / pace), 3)
    yield from measure("transformer", work, timed, contenders, steps, rounds)
