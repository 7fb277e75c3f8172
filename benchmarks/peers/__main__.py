"""Install the pinned peers, run them beside redea, and judge redea by its targets.

    uv run python -m benchmarks.peers [--only floor,redea,pi] [--checks launch,steps] [--steps 50]

Needs Linux, uv, npm, git, `unshare` and `ip`, and a machine that is doing nothing else.
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path

from benchmarks.common import count, some_of
from benchmarks.peers import report
from benchmarks.peers.checks import CHECKS, Figures, isolated
from benchmarks.peers.installing import CACHE, PINS, install
from benchmarks.peers.roster import ROSTER


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks.peers", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--only", type=some_of(ROSTER), default=list(ROSTER), help=f"of {','.join(ROSTER)}")
    add(
        "--checks",
        type=some_of(CHECKS),
        default="launch,steps,growth",
        help=f"of {','.join(CHECKS)}; by default %(default)s, which have targets",
    )
    add("--steps", type=count, default=300, help="of the long run; growth takes ten times as many")
    add("--cache", type=Path, default=CACHE, help="where the peers go; by default %(default)s")
    add("--json", type=Path, metavar="FILE", help="also save the figures, after each check")
    options = parser.parse_args()
    if not shutil.which("unshare"):
        parser.error("the peers run only in a network namespace, which needs Linux's `unshare`")
    cache = options.cache.resolve()
    for name in filter(PINS.__contains__, options.only):
        install(name, cache)
    figures: Figures = {name: {} for name in options.only}
    for check in options.checks:
        began = time.monotonic()
        for name, found in isolated(check, options.only, cache, options.steps).items():
            figures[name] |= found
            if "error" in found:
                print(f"{name} failed the {check} check: {found['error']}", file=sys.stderr)
        print(f"{check}: {time.monotonic() - began:.0f} s", file=sys.stderr)
        if options.json:
            options.json.write_text(json.dumps(figures, indent=1))
    print(report.table(figures, options.steps), report.verdicts(figures, options.steps), sep="\n\n")
    sys.exit(any("error" in own for own in figures.values()))


if __name__ == "__main__":
    main()
