"""`redea fleet`: both services and some workers, on one machine."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from redea.errors import RedeaError, UsageError
from redea.fleet.services import Postgres, Temporal, find
from redea.processes import ChildProcess

_UNFIT = 15.0  # a worker that exits by itself within these seconds will do so again


def run(folder: Path, count: int, flags: Sequence[str], report: Callable[[str], None]) -> int:
    """Until a signal, whose number this returns."""
    for program in ("postgres", "temporal"):
        find(program)
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    with contextlib.ExitStack() as stack:
        _claim(folder, stack)
        postgres = Postgres(folder / "postgres", 5433)
        temporal = Temporal(folder / "temporal", 7233, pages=8233)
        for service in (postgres, temporal):
            stack.callback(service.stop)
            service.start()
        environ = {
            k: v for k, v in os.environ.items() if not k.startswith(("TEMPORAL_", "REDEA_BLOBS"))
        }
        environ["REDEA_STORE"] = postgres.url
        words = [*flags, "--set", f"fleet.engine={temporal.address}"]
        workers: dict[ChildProcess, float] = {}
        stack.callback(_stop, workers)
        print(f"export REDEA_STORE={postgres.url}", flush=True)
        report(
            'Paste that into another shell, and then: redea submit --repo . "PROMPT"\n'
            f"Temporal is at {temporal.address}, with pages at http://127.0.0.1:{temporal.pages}. "
            f"The data is in {folder}. Ctrl-C stops it all."
        )
        while not signals:
            for service in (postgres, temporal):
                if service.process and service.process.poll() is not None:
                    report(f"{service.name} has stopped. Starting it again.")
                    service.start()
            for worker in [worker for worker in workers if worker.poll() is not None]:
                if time.monotonic() - workers.pop(worker) < _UNFIT and worker.returncode in (1, 2):
                    raise RedeaError("The workers cannot start, for the reason above.")
            while len(workers) < count:
                workers[_start(words, environ)] = time.monotonic()
            time.sleep(0.2)
    return signals[0]


def _claim(folder: Path, stack: contextlib.ExitStack) -> None:
    if os.path.lexists(folder) and not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Choose one with --data.")
    folder.mkdir(mode=0o711, parents=True, exist_ok=True)  # PostgreSQL may run as another user
    if folder.lstat().st_uid != os.geteuid():
        raise UsageError(f"{folder} belongs to another user. Choose a folder with --data.")
    lock = stack.enter_context((folder / "lock").open("a"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UsageError(f"A trial fleet is running in {folder}. Stop it, or use --data.") from None


def _start(words: Sequence[str], environ: dict[str, str]) -> ChildProcess:
    return ChildProcess(
        [sys.executable, "-P", "-m", "redea", "worker", *words],
        env=environ,
        stdin=subprocess.DEVNULL,
        death_signal=signal.SIGTERM,
    )


def _stop(workers: dict[ChildProcess, float]) -> None:
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.wait()
