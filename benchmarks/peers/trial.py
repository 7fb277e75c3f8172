"""One harness with a home, a workspace and a scripted model of its own."""

import contextlib
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from string import Template

from benchmarks.peers.installing import NPM, PYPI, search_path
from benchmarks.peers.roster import ROSTER
from tests.support.cli import KEY, call, say
from tests.support.scripted_model import Record, ScriptedModel

_PATIENCE = 900  # seconds for one launch
_SAMPLE = 0.05


class Unmeasured(Exception):
    """The harness did not get as far as the check needs."""


@dataclass(frozen=True)
class Run:
    began: float
    turns: list[Record]  # the accepted requests that offered tools
    peak: int  # bytes

    @property
    def launch_ms(self) -> float:
        return 1000 * (self.turns[0].received - self.began)

    @property
    def first_result_ms(self) -> float:
        """Until the request that carries the first command's result."""
        return 1000 * (self.turns[1].received - self.began)

    @property
    def steps_ms(self) -> list[float]:
        return [1000 * (late.received - early.finished) for early, late in pairwise(self.turns)]


class Trial(contextlib.ExitStack):
    """The model runs each of `commands`, and then ends the run."""

    def __init__(self, name: str, cache: Path, commands: Sequence[str] = ()) -> None:
        super().__init__()
        if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
            sys.exit("A peer may only run where loopback is the whole network.")
        self.harness = harness = ROSTER[name]
        script = [
            call(harness.tool, **{harness.parameter: command}, **harness.arguments)
            for command in (*commands, *filter(None, [harness.farewell]))
        ]
        self.model = self.enter_context(ScriptedModel([*script, say("Done.")]))
        # Sandboxes tend to leave /tmp writable, and it may be in memory, where a sync is free.
        folder = tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True)
        self.root = Path(self.enter_context(folder))
        self.home, self.workspace = self.root / "home", self.root / "workspace"
        self.home.mkdir()
        (self.root / "tmp").mkdir()
        subprocess.run(["git", "init", "-q", self.workspace], check=True)
        programs = cache / name / ("node_modules/.bin" if name in NPM else "bin")
        self._names = {
            "url": self.model.url,
            "home": self.home,
            "installed": cache / name,
            "bin": programs if name in NPM | PYPI else Path(sys.executable).parent,
            "python": sys.executable,
            "benchmarks": Path(__file__).parents[1],
        }
        self._env = {
            "PATH": search_path(cache),
            "HOME": str(self.home),
            "TMPDIR": str(self.root / "tmp"),
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
            "ANTHROPIC_API_KEY": KEY,
            "OPENAI_API_KEY": KEY,
        } | {variable: self._filled(value) for variable, value in harness.env.items()}
        for path, text in harness.files.items():
            (self.home / path).parent.mkdir(parents=True, exist_ok=True)
            (self.home / path).write_text(self._filled(text))

    def _filled(self, text: str) -> str:
        return Template(text).substitute(self._names)

    def start(
        self, *, turns: int = 1, weigh: bool = False, kill_if: Callable[[], bool] = lambda: False
    ) -> Run:
        """A new session. Weighing takes processor time, so launches are timed without it."""
        self._names |= {"session": uuid.uuid4(), "prompt": "Do the task."}
        self.model.restart()
        return self._run(self.harness.start, turns, weigh, kill_if)

    def resume(self) -> Run:
        self._names["prompt"] = "Go on."
        return self._run(self.harness.resume, 1, False, lambda: False)

    def _run(self, command: str, turns: int, weigh: bool, kill_if: Callable[[], bool]) -> Run:
        words = [self._filled(word) for word in shlex.split(command)]
        log, seen, peak = self.root / "output", len(self.model.requests), 0
        with log.open("wb") as output:
            pipes = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            began = time.time()
            process = subprocess.Popen(
                words, cwd=self.workspace, env=self._env, start_new_session=True, **pipes
            )
        while process.poll() is None:
            if weigh:
                sizes = list(_memory(process.pid))
                peak = max(peak, sum(now for now, _ in sizes), *(most for _, most in sizes))
            if kill_if() or time.time() - began > _PATIENCE:
                process.kill()  # and none of its children, as in a crash
            time.sleep(_SAMPLE)
        made = [request for request in self.model.requests[seen:] if request.step is not None]
        if len(made) < turns:
            said = log.read_text(errors="replace")[-500:]
            status = process.returncode
            raise Unmeasured(f"{len(made)} of {turns} requests, exit status {status}: {said}")
        return Run(began, made, peak)

    def stored(self) -> int:
        return sum(map(size_of, self.home.glob(self.harness.store)))


def size_of(top: Path) -> int:
    return sum(path.stat().st_size for path in (top, *top.rglob("*")) if path.is_file())


def _memory(pid: int, parent: bytes = b"") -> Iterator[tuple[int, int]]:
    """For each process of a tree, its resident bytes now and at their highest."""
    folder = Path("/proc", str(pid))
    with contextlib.suppress(OSError):  # it has just ended
        command = (folder / "cmdline").read_bytes()
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        if command != parent and "VmRSS" in status:  # a mere fork has its parent's pages
            yield int(status["VmRSS"].split()[0]) << 10, int(status["VmHWM"].split()[0]) << 10
        for children in folder.glob("task/*/children"):
            with contextlib.suppress(OSError):
                for child in children.read_text().split():
                    yield from _memory(int(child), command)
