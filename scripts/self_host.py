"""Run redea's own lint, types and tests inside its default sandbox, through `redea run`.

    uv run python -m scripts.self_host [--sample N] [--only lint,types,tests] [TESTS ...]

A scripted model issues the commands that AGENTS.md gives, in this checkout. Many tests start a box
inside that box, which Linux refuses to root. So for root, `nobody` runs them in a clone of HEAD.
"""

import argparse
import json
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.common import count, some_of
from tests.support.cli import KEY, REDEA, bash, say
from tests.support.scripted_model import ScriptedModel

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [".venv/bin/pytest", "-q", "--tb=short", "-m", "not system and not hub"]
CHECKS = {
    "lint": [".venv/bin/ruff check .", ".venv/bin/ruff format --check .", ".venv/bin/lint-imports"],
    "types": [".venv/bin/mypy"],
    "tests": [],
}
HOUR = 3600
NOBODY = 65534


def sample(paths: list[str], size: int) -> list[str]:
    """The same few tests from each folder every time."""
    listing = subprocess.run([*PYTEST, "--co", *paths], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        sys.exit(listing.stdout + listing.stderr)
    folders = defaultdict(list)
    for test in (line for line in listing.stdout.splitlines() if "::" in line):
        folders[Path(test.partition("::")[0]).parent].append(test)
    picks = (random.Random(0).sample(tests, min(size, len(tests))) for tests in folders.values())
    return [test for picked in picks for test in sorted(picked)]


def run(commands: dict[str, str]) -> bool:
    """Prints each result under its label, and tells whether all passed."""
    script = [*(bash(command, timeout=HOUR) for command in commands.values()), say("Done.")]
    labels, passed, backend = iter(commands), 0, None
    with ScriptedModel(script) as model, tempfile.TemporaryDirectory() as home:
        flags = ["--json", "--model", "anthropic/scripted", "--base-url", model.url]
        # A home of its own, so that the user's settings cannot widen the box.
        env = {**os.environ, "REDEA_HOME": home, "REDEA_STORE": "", "ANTHROPIC_API_KEY": KEY}
        words = [*REDEA, "run", *flags, "Run the checks."]
        with subprocess.Popen(words, cwd=ROOT, env=env, stdout=subprocess.PIPE) as redea:
            for event in map(json.loads, redea.stdout):
                if event["kind"] == "epoch":
                    backend = event["backend"]
                elif event["kind"] == "tool_result":
                    passed += (ok := event["status"] == "ok")
                    shown = event["text"].splitlines()[-1] if ok else f"\n{event['text']}"
                    print(f"{'passed' if ok else 'FAILED'}  {next(labels)}: {shown}", flush=True)
    print(f"{passed} of {len(commands)} passed, with the sandbox {backend}.")
    return passed == len(commands) and backend == "native" and redea.returncode == 0


def rerun_as_nobody() -> int:
    """With the system's Python, since one in root's home is out of that user's reach."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        clone, path = Path(home, "redea"), "/usr/local/bin:/usr/bin:/bin"
        python = shutil.which("python3", path=path) or sys.exit("Run this as an ordinary user.")
        subprocess.run(["git", "clone", "-q", "--no-hardlinks", ROOT, clone], check=True)
        # Before the install, whose files are links into root's cache and must stay root's.
        subprocess.run(["chown", "-R", f"{NOBODY}:{NOBODY}", home], check=True)
        sync = ["uv", "sync", "-q", "--frozen", "--compile-bytecode", "--python", python]
        subprocess.run(sync, cwd=clone, env=os.environ | {"VIRTUAL_ENV": ""}, check=True)
        return subprocess.call(
            [clone / ".venv/bin/python", "-m", __spec__.name, *sys.argv[1:]],
            cwd=clone,
            env={"HOME": home, "PATH": path, "LANG": "C.UTF-8"},
            user=NOBODY,
            group=NOBODY,
            extra_groups=[],
        )


def main() -> None:
    parser = argparse.ArgumentParser("scripts.self_host", description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("paths", nargs="*", metavar="TESTS", help="as pytest takes them; by default all")
    add("--only", type=some_of(CHECKS), default=list(CHECKS), help=f"of {','.join(CHECKS)}")
    add("--sample", type=count, metavar="N", help="only so many tests from each folder")
    add("--workers", type=count, metavar="N", help="run the tests in so many processes")
    options = parser.parse_args()
    if os.geteuid() == 0:
        sys.exit(rerun_as_nobody())
    commands = {command: command for name in options.only for command in CHECKS[name]}
    if "tests" in options.only:
        chosen = sample(options.paths, options.sample) if options.sample else options.paths
        workers = ["-n", str(options.workers)] if options.workers else []
        commands["tests"] = shlex.join([*PYTEST, *workers, *chosen])
    sys.exit(not run(commands))


if __name__ == "__main__":
    main()
