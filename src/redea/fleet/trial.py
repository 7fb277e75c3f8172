"""`redea fleet`: runs PostgreSQL, Temporal and some workers on this machine's loopback."""

import contextlib
import fcntl
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from redea.errors import RedeaError, UsageError
from redea.processes import ChildProcess

_START_TIME = 60.0
_INSTALL = {
    "postgres": "`apt install postgresql`, or conda-forge's `postgresql`",
    "temporal": "https://docs.temporal.io/cli, or conda-forge's `temporalio-cli`",
}


def find(program: str) -> str:
    """The path of a server's program."""
    # Debian keeps PostgreSQL's servers off the path.
    versions = sorted(
        Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: p.parent.name.zfill(9)
    )
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), *map(str, reversed(versions))])
    if found := shutil.which(program, path=path):
        return os.path.realpath(found)
    raise UsageError(f"A trial needs `{program}` on PATH. Get it from {_INSTALL[program]}.")


def free_port(wanted: int = 0) -> int:
    """The wanted port if it is free, or else any other."""
    with socket.socket() as trial:
        trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            trial.bind(("127.0.0.1", wanted))
        except OSError:
            trial.bind(("127.0.0.1", 0))
        return int(trial.getsockname()[1])


class Service:
    """A server that runs as our child."""

    name: str
    _stop_signal: int

    def __init__(self, folder: Path, port: int) -> None:
        """Its data and its port are kept in `folder`, from one start to the next."""
        self.folder = folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(OSError, ValueError):
            port = int((folder / "port").read_text())
        self.port = free_port(port)
        (folder / "port").write_text(str(self.port))
        self._account: dict[str, Any] = {}  # arguments for Popen that run it as another user
        self.process: ChildProcess | None = None

    def _command(self) -> Sequence[str]:
        raise NotImplementedError

    def _answers(self) -> bool:
        raise NotImplementedError

    def start(self) -> None:
        """Start it, and return once it answers."""
        with (self.folder / "log").open("wb") as log:
            self.process = ChildProcess(
                self._command(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                death_signal=self._stop_signal,
                **self._account,
            )
        deadline = time.monotonic() + _START_TIME
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                said = (self.folder / "log").read_text(errors="replace").strip()[-600:]
                raise RedeaError(f"{self.name} did not start. It said:\n{said}")
            time.sleep(0.1)

    def stop(self, number: int | None = None) -> None:
        if process := self.process:
            process.send_signal(number or self._stop_signal)
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


class Postgres(Service):
    name, _stop_signal = "PostgreSQL", signal.SIGINT

    def __init__(self, folder: Path, port: int = 0) -> None:
        self._program = find("postgres")
        super().__init__(folder, port)
        secret = folder / "password"
        if not secret.exists():
            secret.write_text(secrets.token_hex(16))
        self.url = f"postgresql://redea:{secret.read_text()}@127.0.0.1:{self.port}/postgres"
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in (folder, secret):
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        if not (folder / "data").exists():
            self._create(secret)

    def _create(self, secret: Path) -> None:
        shutil.rmtree(draft := self.folder / "draft", ignore_errors=True)
        initdb = Path(self._program).with_name("initdb")
        words = [initdb, "-D", draft, "-U", "redea", "--pwfile", secret, "-A", "scram-sha-256"]
        made = subprocess.run(
            [*map(str, words), "-E", "UTF8", "--no-locale", "--no-sync"],
            cwd="/",
            capture_output=True,
            text=True,
            **self._account,
        )
        if made.returncode:
            as_root = " As root, choose a --data folder that `nobody` can reach."
            hint = as_root if self._account else ""
            raise RedeaError(f"PostgreSQL could not be set up: {made.stderr.strip()[-600:]}{hint}")
        draft.rename(self.folder / "data")

    def _command(self) -> Sequence[str]:
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [self._program, "-D", str(self.folder / "data"), *where]

    def _answers(self) -> bool:
        import psycopg  # an optional extra

        try:
            psycopg.connect(self.url, connect_timeout=2).close()
        except psycopg.OperationalError:
            return False
        return True


class Temporal(Service):
    name, _stop_signal = "Temporal", signal.SIGTERM

    def __init__(self, folder: Path, port: int = 0, *, pages: int | None = None) -> None:
        self._program = find("temporal")
        super().__init__(folder, port)
        self.address = f"127.0.0.1:{self.port}"
        self.pages = pages and free_port(pages)

    def _command(self) -> Sequence[str]:
        return [
            *(self._program, "server", "start-dev", "--ip", "127.0.0.1", "--port", str(self.port)),
            *("--db-filename", str(self.folder / "temporal.db"), "--log-level", "error"),
            *("--sqlite-pragma", "journal_mode=WAL"),
            *(("--ui-port", str(self.pages)) if self.pages else ("--headless",)),
        ]

    def _answers(self) -> bool:
        return b"Server:" in (self.folder / "log").read_bytes()  # printed once it is ready


_EARLY_EXIT = 15.0  # a worker that exits by itself within these seconds will do so again


def run(folder: Path, count: int, flags: Sequence[str], report: Callable[[str], None]) -> int:
    """Keep the services and workers running until a signal comes, and return its number."""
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
                lifetime = time.monotonic() - workers.pop(worker)
                if lifetime < _EARLY_EXIT and worker.returncode in (1, 2):
                    raise RedeaError("The workers cannot start, for the reason above.")
            while len(workers) < count:
                workers[_start(words, environ)] = time.monotonic()
            time.sleep(0.2)
    return signals[0]


def _claim(folder: Path, stack: contextlib.ExitStack) -> None:
    """Lock the data folder, so that two trials do not share it."""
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
