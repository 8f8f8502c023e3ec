"""Measures trainbus beside a bare loop and the other engines."""

import argparse
import importlib.util
import multiprocessing
import time
from pathlib import Path

import torch

from benchmarks import (
    around,
    compare,
    growth,
    instructions,
    output,
    pages,
    ranks,
    save_cost,
    saving,
    whole_job,
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument(
    "parts",
    nargs="*",
    help="default: peers, job and saving, which compare engines. The others are overhead, tracker, "
    "save-cost, ranks, growth, around, pages and instructions, or all",
)
parser.add_argument("--quick", action="store_true", help="a minute's smoke test: do not quote it")
parser.add_argument("--workload", action="append", help="mlp, cnn, transformer or module:function")
parser.add_argument("--threads", type=int, default=1, help="torch threads; default: 1")
parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
options = parser.parse_args()

parts = {
    "overhead": compare.overhead,
    "peers": lambda quick: compare.against_peers(
        options.workload or ["mlp", "cnn", "transformer"], quick
    ),
    "job": whole_job.run,
    "tracker": compare.tracker,
    "instructions": instructions.run,
    "saving": saving.run,
    "save-cost": save_cost.run,
    "ranks": ranks.run,
    "growth": growth.run,
    "around": around.run,
    "pages": pages.run,
}
names = options.parts or (["peers"] if options.workload else ["peers", "job", "saving"])
names = list(parts) if names == ["all"] else names
if unknown := set(names) - parts.keys():
    parser.error(f"no part {sorted(unknown)}; choose from {list(parts)}")
torch.set_num_threads(options.threads)
multiprocessing.set_start_method("fork", force=True)  # As before Python 3.14.
results = {}
for name in names:
    print(f"\n## {name}\n", flush=True)
    began = time.monotonic()
    results[name] = list(parts[name](options.quick))
    print(output.table(results[name]), f"\n\n{time.monotonic() - began:.0f} s", flush=True)
    output.save(results, options.out)
if "peers" in results and importlib.util.find_spec("matplotlib"):
    output.chart(results["peers"], options.out / "throughput.png")
print(f"\nThe results are in {options.out}.")
