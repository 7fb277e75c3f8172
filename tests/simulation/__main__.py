"""python -m tests.simulation [COUNT] [--first SEED]: run many seeds, on every core."""

import argparse
import multiprocessing
import sys
import traceback
from collections import Counter

from tests.simulation.simulation import Simulation


def attempt(seed):
    try:
        return Counter(record.kind for _, record in Simulation(seed).run().durable), None
    except Exception:
        return Counter(), f"seed {seed} failed:\n{traceback.format_exc(-6)}"


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("count", type=int, nargs="?", default=100_000)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--jobs", type=int)
args = parser.parse_args()
seen, failures = Counter(), 0
with multiprocessing.get_context("fork").Pool(args.jobs) as pool:
    seeds = range(args.first, args.first + args.count)
    for done, (kinds, failure) in enumerate(pool.imap_unordered(attempt, seeds, 10), 1):
        seen += kinds
        if failure:
            failures += 1
            print(failure, flush=True)
        if done % 1000 == 0:
            print(f"{done:,} seeds, {failures} failed", flush=True)
print(f"{args.count:,} seeds, {failures} failed. Events: {dict(seen.most_common())}")
sys.exit(bool(failures))
