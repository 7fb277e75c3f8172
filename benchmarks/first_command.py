"""Launch to the first command's result: python -m benchmarks.first_command [FILES ...]

The model answers at once, and the sandbox, the synced journal and recording are all on. A tree is
measured in turn with a small repository, so that both meet the same moods of the machine.
"""

import os
import shutil
import statistics
import subprocess
import sys
import time

from benchmarks.engine import echoes, measure, trial
from benchmarks.recording import plant, source
from tests.support.cli import Redea

ROUNDS = 3


def commit(redea: Redea) -> None:
    git = [
        "git",
        "-C",
        redea.workspace,
        "-c",
        "user.name=n",
        "-c",
        "user.email=e",
        "-c",
        "gc.auto=0",
    ]
    for words in ("init -q", "add .", "commit -qm start", "gc -q"):
        subprocess.run([*git, *words.split()], check=True)


def add_installed_and_data(redea: Redea) -> None:
    """Add 50,000 files in node_modules, and 2 GB of ignored data."""
    redea.write(".git/info/exclude", "node_modules\ndata\n")
    for number in range(50_000):
        redea.write(source(redea.workspace / "node_modules", number), f"exports.n = {number}\n")
    for number in range(256):
        redea.write(f"data/{number}.bin", os.urandom(8 << 20))


def first_result(redea: Redea, *, is_first: bool) -> float:
    if is_first:
        shutil.rmtree(redea.home, ignore_errors=True)
    os.sync()
    began = time.time()
    measure(redea, echoes(1))
    return redea.turns[1].received - began


def compare(name: str, large: Redea, small: Redea) -> None:
    for session, is_first in (("the first session", True), ("later sessions", False)):
        rounds = [
            [first_result(redea, is_first=is_first) for redea in (large, small)]
            for _ in range(ROUNDS)
        ]
        took, yardstick = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}, {session}: {took:.2f} s against {yardstick:.2f}, x{took / yardstick:.1f}")


def main() -> None:
    for files in map(int, sys.argv[1:] or [50_000]):
        with trial() as large, trial() as small:
            for redea, count in ((large, files), (small, 50)):
                plant(redea.workspace, count, ignored=0)
                commit(redea)
            compare(f"{files:,} tracked files", large, small)
            add_installed_and_data(large)
            compare("with node_modules and 2 GB of ignored data", large, small)
            shutil.rmtree(large.workspace / ".git")
            large.write(".gitignore", "node_modules\ndata\n")
            compare("the same without git", large, small)


if __name__ == "__main__":
    main()
