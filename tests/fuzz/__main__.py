"""python -m tests.fuzz NAME [--seconds N | --count N] [--first SEED]: fuzz one parser.

A seed decides an input, so `--first SEED --count 1` repeats a failure.
"""

import argparse
import faulthandler
import importlib
import itertools
import random
import resource
import signal
import sys
import time
import traceback

from tests.fuzz import TARGETS

MEMORY_BYTES = 2 << 30
CPU_SECONDS = 3  # for one input. A busy machine does not use them up
HANG_SECONDS = 120  # for one that waits, or that is in code which no signal interrupts
MAX_FAILURES = 10


class TooSlow(BaseException):
    """An input has used up its time. No parser's `except Exception` catches this."""


def interrupt(*_):
    raise TooSlow(f"over {CPU_SECONDS} s of CPU")


def attempt(target, seed):
    """Return a report of how this seed's input fails, or None."""
    given = target.generate(random.Random(seed))
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    try:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            target.check(given)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    except (Exception, TooSlow):
        shown = ascii(given)
        return f"Seed {seed}, {len(shown):,} long: {shown[:600]}\n{traceback.format_exc(-4)[:2000]}"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=TARGETS)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--count", type=int)
    parser.add_argument("--first", type=int, default=0)
    args = parser.parse_args()
    target = importlib.import_module(f"tests.fuzz.{args.name}")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, interrupt)
    end, done, failures = time.monotonic() + args.seconds, 0, 0
    for seed in itertools.count(args.first):
        is_over = time.monotonic() > end if args.count is None else done == args.count
        if is_over or failures == MAX_FAILURES:
            break
        done += 1
        if report := attempt(target, seed):
            failures += 1
            print(report, flush=True)
    print(f"{args.name}: {done:,} inputs, {failures} failed")
    return bool(failures)


sys.exit(main())
