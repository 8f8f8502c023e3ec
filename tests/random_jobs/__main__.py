"""Checks many random jobs and histories, and counts how they ended. The first wrong one raises."""

import argparse
import logging
from collections import Counter

import torch

from tests.random_jobs import histories
from tests.random_jobs.check import check
from tests.random_jobs.compose import choose
from tests.startup import sitecustomize  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--jobs", type=int, default=2000)
parser.add_argument("--histories", type=int, default=300)
parser.add_argument("--first", type=int, default=0, help="the seed of the first of each")
args = parser.parse_args()

torch.set_num_threads(1)
logging.getLogger("trainbus").setLevel(logging.ERROR)
verdicts = {number: check(number) for number in range(args.first, args.first + args.jobs)}
for verdict, count in Counter(verdicts.values()).most_common():
    loaders = Counter(choose(n).loader for n, found in verdicts.items() if found == verdict)
    causes = "" if verdict == "exact" else f", with the loaders {dict(loaders)}"
    print(f"{verdict}: {count} of {args.jobs} ({count / args.jobs:.1%}){causes}")

skipped = {n: histories.check(n) for n in range(args.first, args.first + args.histories)}
chapters = [chapter for n in skipped for chapter in histories.choose(n).chapters]
met = Counter(each for x in chapters for each in (*x.news, *(how for how, _, _ in x.breaks)))
print(f"exact histories: {len(skipped)}, {sum(map(bool, skipped.values()))} with roll-backs")
print(f"planned in them: {dict(sorted(met.items()))}")
