"""The measurements. `isolated` runs one in namespaces where nothing but loopback is reachable."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import mean, median

from benchmarks.peers.roster import ROSTER
from benchmarks.peers.trial import Run, Trial, Unmeasured, size_of
from tests.support.scripted_model import BYTES_PER_TOKEN

Figures = dict[str, dict[str, float | bool | str]]  # by harness, then by name

MB = 10**6
SPAN = 20  # steps in a median
_ROUNDS, _FEWEST_ROUNDS, _SECONDS_EACH = 15, 3, 6


class Checks:
    def __init__(self, names: list[str], cache: Path, steps: int) -> None:
        self._names, self._cache, self._steps = names, cache, steps
        self._peers = [name for name in names if name != "floor"]
        self.figures: Figures = defaultdict(dict)

    @contextlib.contextmanager
    def _noting(self, name: str) -> Iterator[dict]:
        """One harness's failure does not cost the others their figures."""
        try:
            yield self.figures[name]
        except Unmeasured as error:
            self.figures[name]["error"] = str(error)

    def _by_turns(self, launchers: dict[str, Callable[[], Run]], **measures: str) -> None:
        """Launch each harness many times, and keep the median of each attribute of its runs.

        Taking turns spreads the machine's drift over all. The slow get fewer rounds.
        """
        runs: dict[str, list[Run]] = {name: [] for name in launchers}
        for done in range(_ROUNDS):
            for name, launch in launchers.items():
                spent = sum(run.launch_ms for run in runs[name]) / 1000
                with self._noting(name) as figures:
                    if "error" in figures or (done >= _FEWEST_ROUNDS and spent >= _SECONDS_EACH):
                        continue
                    runs[name].append(launch())
                    for figure, attribute in measures.items():
                        figures[f"{figure}_ms"] = median(getattr(r, attribute) for r in runs[name])
                        figures[f"{figure}_count"] = len(runs[name])

    def launch(self) -> None:
        with contextlib.ExitStack() as stack:
            launchers = {}
            for name in self._names:
                trial = stack.enter_context(Trial(name, self._cache, _echoes(1)))
                with self._noting(name) as figures:
                    first = trial.start()  # which also sets up the home
                    figures["prompt_tokens"] = first.turns[0].prompt_bytes // BYTES_PER_TOKEN
                    launchers[name] = partial(trial.start, turns=2)
            self._by_turns(launchers, launch="launch_ms", first_result="first_result_ms")

    def steps(self) -> None:
        with contextlib.ExitStack() as stack:
            resumers = {}
            for name in self._names:
                trial = stack.enter_context(Trial(name, self._cache, _echoes(self._steps)))
                with self._noting(name) as figures:
                    run = trial.start(turns=self._steps + 1, weigh=True)
                    appends = (t.common_prefix_bytes == t.previous_prompt_bytes for t in run.turns)
                    figures["early_ms"] = median(run.steps_ms[:SPAN])
                    figures["late_ms"] = median(run.steps_ms[-SPAN:])
                    figures["memory_mb"] = run.peak / MB
                    figures["store_mb"] = trial.stored() / MB
                    figures["appending"] = 100 * mean(list(appends)[1:])
                    if trial.harness.resume:
                        resumers[name] = _resumer(trial, run)
            self._by_turns(resumers, resume="launch_ms")

    def growth(self) -> None:
        steps = 10 * self._steps
        for name in (name for name in self._names if name in ("floor", "redea")):
            with Trial(name, self._cache, _echoes(steps)) as trial, self._noting(name) as figures:
                figures["far_ms"] = median(trial.start(turns=steps + 1).steps_ms[-5 * SPAN :])
                figures["far_store_mb"] = trial.stored() / MB

    def crash(self) -> None:
        for name in self._peers:
            command = "echo began >> marks; sleep 3; echo ended >> marks"
            with Trial(name, self._cache, [command]) as trial, self._noting(name) as figures:
                _crash(trial, figures)

    def flood(self) -> None:
        for name in self._peers:
            command = f"yes {'x' * 99} | head -c {200 * MB}"
            with Trial(name, self._cache, [command]) as trial, self._noting(name) as figures:
                figures["flood_memory_mb"] = trial.start(turns=2, weigh=True).peak / MB
                figures["flood_disk_mb"] = size_of(trial.root) / MB

    def sandbox(self) -> None:
        for name in self._peers:
            commands = ["echo x > inside", "echo x >> ../beside"]
            with Trial(name, self._cache, commands) as trial, self._noting(name) as figures:
                (trial.root / "beside").touch()
                trial.start(turns=3)
                if not (trial.workspace / "inside").exists():
                    raise Unmeasured("it could not write in its workspace")
                figures["wrote_beside"] = bool((trial.root / "beside").read_text())


def _echoes(count: int) -> list[str]:
    return [f"echo step {number}" for number in range(count)]


def _resumer(trial: Trial, before: Run) -> Callable[[], Run]:
    def resume() -> Run:
        run = trial.resume()
        if run.turns[0].prompt_bytes < before.turns[-1].prompt_bytes:
            raise Unmeasured("it resumed without the whole conversation")
        return run

    return resume


def _crash(trial: Trial, figures: dict) -> None:
    marks = trial.workspace / "marks"
    trial.start(kill_if=lambda: marks.exists() and time.time() - marks.stat().st_mtime > 1)
    if not marks.exists():
        raise Unmeasured("the command never began")
    time.sleep(3)
    figures["outlives"] = "ended" in marks.read_text()
    if trial.harness.resume:
        trial.model.log_bodies = True
        remembered = "echo began" in json.dumps(trial.resume().turns[0].body)
        repeated = marks.read_text().count("began") > 1
        figures["cut_call"] = "run again" if repeated else "reported" if remembered else "forgotten"


CHECKS = ("launch", "steps", "growth", "crash", "flood", "sandbox")


def isolated(check: str, names: list[str], cache: Path, steps: int) -> Figures:
    """The PID namespace ends whatever a peer leaves behind, and the shell reaps until then."""
    command = ["unshare", *["--map-root-user"] * bool(os.geteuid())]
    command += ["--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    command += ["sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && "$@"; exit', "sh"]
    command += [sys.executable, "-m", __spec__.name, check, str(cache), str(steps), *names]
    done = subprocess.run(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])
    if done.returncode:
        sys.exit(f"The {check} check failed. It needs `ip`, and namespaces from `unshare`.")
    return json.loads(done.stdout)


if __name__ == "__main__":
    _, check, cache, steps, *names = sys.argv
    checks = Checks([name for name in ROSTER if name in names], Path(cache), int(steps))
    getattr(checks, check)()
    print(json.dumps(checks.figures))
