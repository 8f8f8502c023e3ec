"""Benchmark results as tables, JSON and a chart."""

import json
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.trial import Row

_PACKAGES = ("trainbus", "torch", "lightning", "pytorch-ignite", "mmengine", "transformers")


def table(rows: list[Row]) -> str:
    def cell(value: Any) -> str:
        if not isinstance(value, float):
            return str(value)
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.{1 if abs(value) >= 10 else 2}f}"

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([cell(row.get(name, "")) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def save(results: dict[str, list[Row]], folder: Path) -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    setup = {
        "processor": processor[1] if processor else platform.machine(),
        "cores": os.cpu_count(),
        "torch threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        **{
            name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps({"setup": setup, **results}, indent=1) + "\n")


def chart(rows: list[Row], path: Path) -> None:
    """Each contender's share of the bare loop's throughput, for each workload and scenario."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if "ratio" in row and row["contender"] != "bare loop"]
    loads, scenarios = (
        list(dict.fromkeys(row[key] for row in rows)) for key in ("workload", "scenario")
    )
    figure = Figure(
        figsize=(2.6 * len(scenarios) + 1, 1.7 * len(loads) + 0.6), layout="constrained"
    )
    grid = figure.subplots(len(loads), len(scenarios), sharex=True, sharey=True, squeeze=False)
    for load, line in zip(loads, grid, strict=True):
        for scenario, axes in zip(scenarios, line, strict=True):
            own = [row for row in rows if (row["workload"], row["scenario"]) == (load, scenario)][
                ::-1
            ]
            colours = ["#d9480f" if row["contender"] == "trainbus" else "#9aa5b1" for row in own]
            bars = axes.barh(
                [r["contender"] for r in own], [100 / r["ratio"] for r in own], color=colours
            )
            axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
            axes.set_title(f"{load}: {scenario}", fontsize=9)
            axes.set_xlim(0, 120)
            axes.tick_params(labelsize=8, length=0)
            axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Throughput, as % of a bare loop that neither logs nor saves", fontsize=11)
    figure.savefig(path, dpi=110)
