"""A task, and the sandbox in which anything that a model wrote is run."""

import shlex
import tomllib
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from secrets import token_hex

from redea.sandbox.contract import Sandbox
from tests.support import box

FOLDERS = {
    "scored": Path(__file__).resolve().with_name("suite"),
    "tuning": Path(__file__).resolve().with_name("tuning"),
}
# Hidden by name, since a checkout under /opt or on PATH would be readable.
HIDDEN = (*map(str, FOLDERS.values()), str(FOLDERS["scored"].parents[2] / ".git"))
_CHECK_SECONDS = 60

_PRELUDE = """\
import subprocess, sys
from pathlib import Path

def text(name):
    return Path(name).read_text()

def python(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True)

def output(*words):
    return python(*words).stdout.strip()

sys.path.append(".")
"""


@dataclass(frozen=True)
class Task:
    name: str
    prompt: str
    solution: str  # shell
    check: str  # Python, after the prelude
    files: dict[str, str] = field(default_factory=dict)

    def lay_out(self, workspace: Path) -> None:
        workspace.mkdir()
        for name, text in self.files.items():
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name).write_text(text)

    async def solved(self, workspace: Path) -> bool:
        """The check is never on disk, and passes only by reaching its last line."""
        proof = token_hex()
        program = f"{_PRELUDE}\n{self.check}\nprint({proof!r})"
        async with sandbox(workspace) as inside:
            command = f"python3 -IB -c {shlex.quote(program)}"
            printed, end = await box.run(inside, command, deadline=_CHECK_SECONDS)
        return end.status == 0 and printed.rstrip().endswith(proof)


def sandbox(workspace: Path) -> AbstractAsyncContextManager[Sandbox]:
    return box.open_box(workspace, {"sandbox.hide": HIDDEN})


def _load(path: Path) -> Task:
    return Task(path.stem.partition("-")[2], **tomllib.loads(path.read_text()))


SUITES = {name: list(map(_load, sorted(path.glob("*.toml")))) for name, path in FOLDERS.items()}
TASKS = {task.name: task for suite in SUITES.values() for task in suite}
