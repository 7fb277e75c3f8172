"""What `--isolate` costs in time and disk: python -m benchmarks.isolation [FILES]

The repository has that many tracked files, and as many again in `node_modules`. That is one npm
package in a local file, so the install that a git worktree needs spends no time on a network.
"""

import json
import shutil
import statistics
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from benchmarks.engine import echoes, trial
from benchmarks.first_command import commit
from benchmarks.recording import plant, source
from tests.support.box_refusing import refusing
from tests.support.cli import REDEA, Redea

ROUNDS = 3
NPM = ["npm", "--offline", "--no-audit", "--no-fund", "--silent"]


def install_packages(redea: Redea, files: int) -> None:
    package = redea.root / "package"
    for number in range(files):
        (path := source(package, number)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"exports.n = {number}\n")
    (package / "package.json").write_text('{"name": "large", "version": "1.0.0"}')
    with tarfile.open(archive := redea.root / "large.tgz", "w:gz") as tar:
        tar.add(package, "package")
    shutil.rmtree(package)
    redea.write("package.json", json.dumps({"dependencies": {"large": f"file:{archive}"}}))
    redea.write(".gitignore", "node_modules\n")
    subprocess.run([*NPM, "install"], cwd=redea.workspace, check=True)


def megabytes(folder: Path) -> float:
    found = subprocess.run(["du", "-sk", folder], capture_output=True).stdout.split()
    return int(found[0]) / 1024 if found else 0.0


def session(redea: Redea, program: list[str], *flags: str) -> tuple[float, float, float]:
    """Seconds to the first request and to the first command's result, and the megabytes added."""
    command = [*program, "run", *redea.serve(echoes(1)), *flags, "Do the task."]
    subprocess.run(["sync"], check=True)
    before, began = megabytes(redea.home), time.time()
    subprocess.run(command, cwd=redea.workspace, env=redea.env, capture_output=True, check=True)
    first, second = (turn.received - began for turn in redea.turns[:2])
    return first, second, megabytes(redea.home) - before


def show(name: str, rounds: list[tuple[float, float, float]], whole: float) -> None:
    request, result, added = map(statistics.median, zip(*rounds, strict=True))
    times = f"first request {request:.2f} s, first result {result:.2f} s"
    print(f"{name}: {times}, {added:.1f} MB ({added / whole:.2%})", flush=True)


def main() -> None:
    files = int(sys.argv[1]) if sys.argv[1:] else 50_000
    with trial() as redea:
        plant(redea.workspace, files, ignored=0)
        install_packages(redea, files)
        commit(redea)
        print(f"The folder takes {(whole := megabytes(redea.workspace)):.0f} MB.")
        session(redea, REDEA)
        show("The first isolated session", [session(redea, REDEA, "--isolate")], whole)
        turns = [(session(redea, REDEA), session(redea, REDEA, "--isolate")) for _ in range(ROUNDS)]
        show("An ordinary session", [ordinary for ordinary, _ in turns], whole)
        show("A later isolated session", [isolated for _, isolated in turns], whole)
        without = refusing("docker", *REDEA)
        show("Isolated without overlays", [session(redea, without, "--isolate")], whole)
        tree, began = redea.root / "tree", time.time()
        subprocess.run(["git", "worktree", "add", "-q", tree], cwd=redea.workspace, check=True)
        added = time.time() - began
        subprocess.run([*NPM, "ci"], cwd=tree, check=True)
        took, size = time.time() - began, megabytes(tree)
        print(f"git worktree add: {added:.2f} s; with npm ci: {took:.2f} s, {size:.0f} MB")


if __name__ == "__main__":
    main()
