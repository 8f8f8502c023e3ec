"""The CUDA tests, then the GPU benchmarks. It needs no network, and at most eight minutes."""

import argparse
import dataclasses
import subprocess
import sys
from pathlib import Path

import torch
from torch import nn

from benchmarks import compare, loops, output, peers, workloads
from benchmarks.trial import Scenario, play

parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
parser.add_argument("--cpu", action="store_true", help="try the whole path, small, without a GPU")
parser.add_argument("--out", type=Path, default=Path("benchmark-results/gpu"))
options = parser.parse_args()
if not (options.cpu or torch.cuda.is_available()):
    parser.error("torch sees no GPU. --cpu tries this command's path without one.")

tests = Path(__file__).parent.parent / "tests/test_cuda.py"
marks = "not cuda" if options.cpu else "cuda"
status = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", marks, tests]).returncode


def small_cnn(batch: int) -> workloads.Workload:
    layers = [
        m for n in (3, 64, 64) for m in (nn.Conv2d(n, 64, 3, 2, 1), nn.BatchNorm2d(64), nn.ReLU())
    ]
    batches = [(torch.randn(batch, 3, 32, 32), torch.randint(10, (batch,))) for _ in range(8)]
    return workloads.Workload(
        nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10)), workloads.sgd, batches
    )


# Each contender gets about 34 s on a large model, so that one timed save falls into its run.
if options.cpu:
    seconds, every = 0.4, 0.3
    torch.set_num_threads(1)
    models = {
        "small CNN": lambda: small_cnn(4),
        "ResNet-50": lambda: workloads.resnet50(4, 2, 64),
        "GPT-2": lambda: workloads.language(100, 64, 2, 16, 2, 0),
    }
else:
    seconds, every = 34, 30
    torch.set_float32_matmul_precision("high")
    models = {
        "small CNN": lambda: small_cnn(256),
        "ResNet-50": lambda: workloads.resnet50(64, 128, 224),
        "GPT-2": lambda: workloads.language(50257, 768, 12, 1024, 8, 0),
    }
contenders = {"bare loop": loops.bare, "by hand": loops.by_hand, "trainbus": loops.trainbus}
contenders["Lightning"] = peers.installed()["Lightning"]
rows = []
for name, build in models.items():
    work = build()
    if not options.cpu:
        pinned = [tuple(each.pin_memory() for each in batch) for batch in work.batches]
        work = dataclasses.replace(work, model=work.model.cuda(), batches=pinned)
    pace = min(play(loops.bare, work, compare.PLAIN, 10).seconds for _ in range(2)) / 10
    length = seconds / 6 if name == "small CNN" else seconds  # Its checkpoint is next to nothing.
    scenario = Scenario(f"saves every {every} s", save_seconds=every)
    # GPU kernels are not deterministic, so the weights are compared on the CPU only.
    rows += compare.measure(
        name, work, scenario, contenders, max(round(length / pace), 3), 1, options.cpu
    )
    output.save({"gpu": rows}, options.out)
print(output.table(rows))
sys.exit(status)
