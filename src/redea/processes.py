"""Starts child processes that cannot outlive this one.

Each child leads a new session, so the user's Ctrl-C does not reach it. Beside it runs a watchdog: a
shell that waits on a pipe from this process. The kernel closes that pipe however this process ends,
even by SIGKILL, and the watchdog then signals the child's process group. The child need not
cooperate, so this also ends one that is stuck in a C library.

Linux's PR_SET_PDEATHSIG is not used. It fires when the *thread* that started the child ends, it
reaches only one process, and setting it needs `preexec_fn`, which is unsafe with threads.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from subprocess import PIPE
from typing import Any, NamedTuple

_WATCHDOG = 'read -r group || exit; read -r _; kill -"$1" -"$group"'
_SUPERVISOR = os.path.join(os.path.dirname(__file__), "supervisor.py")


class ChildProcess(subprocess.Popen[bytes]):
    """A `Popen` whose process group gets `death_signal` if this process ends first.

    The watchdog ends when `poll` or `wait` finds that the child has.
    """

    def __init__(
        self, argv: Sequence[str], *, death_signal: int = signal.SIGKILL, **options: Any
    ) -> None:
        self._watchdog = _Watchdog(death_signal)
        try:
            super().__init__(argv, start_new_session=True, **options)
        except BaseException:
            self._watchdog.close()
            raise
        self._watchdog.watch(self.pid)

    def poll(self) -> int | None:
        if (status := super().poll()) is not None:
            self._watchdog.close()
        return status

    def wait(self, timeout: float | None = None) -> int:
        status = super().wait(timeout)
        self._watchdog.close()
        return status


@contextlib.asynccontextmanager
async def async_child(
    argv: Sequence[str | os.PathLike[str]], **options: Any
) -> AsyncIterator[asyncio.subprocess.Process]:
    """Start an asyncio subprocess whose process group is killed if this process ends first.

    The watchdog ends with the block, so wait for the child inside it.
    """
    with contextlib.closing(_Watchdog(signal.SIGKILL)) as watchdog:
        process = await asyncio.create_subprocess_exec(*argv, start_new_session=True, **options)
        watchdog.watch(process.pid)
        yield process


class Finished(NamedTuple):
    status: int
    output: bytes
    errors: bytes


async def capture(
    argv: Sequence[str], given: bytes = b"", *, limit: int = sys.maxsize, **options: Any
) -> Finished:
    """Run a program to its end with this input, and return what it printed.

    Its process group is killed if it prints `limit` bytes to a stream, or if this is cancelled.
    """
    async with async_child(argv, stdin=PIPE, stdout=PIPE, stderr=PIPE, **options) as child:

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

        async def read(stream: asyncio.StreamReader | None) -> bytes:
            assert stream
            try:
                data = await stream.readexactly(limit)
            except asyncio.IncompleteReadError as end:
                return end.partial
            kill()
            await stream.read()  # asyncio reports the exit only once the pipes are at their end
            return data

        assert child.stdin
        child.stdin.write(given)
        child.stdin.close()
        try:
            output, errors = await asyncio.gather(read(child.stdout), read(child.stderr))
            return Finished(await child.wait(), output, errors)
        except asyncio.CancelledError:
            kill()
            await child.communicate()  # `wait` would hang while a pipe holds unread output
            raise


def base_python() -> str:
    """Return this interpreter's real path, outside any virtual environment."""
    # Links are resolved, since a sandboxed command could replace one such as .venv/bin/python.
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def isolated_python(code: str, **options: Any) -> ChildProcess:
    """Run `code` in this interpreter, with only the standard library and none of our variables."""
    env = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    return ChildProcess([base_python(), "-ISB", "-Xutf8", "-c", code], env=env, cwd="/", **options)


def supervised(argv: Sequence[str]) -> list[str]:
    """Return a command line that runs `argv` under `supervisor.py`, for a library to start.

    The program and all its descendants end when the pipe to its standard input is closed.
    """
    return [sys.executable, "-I", "-S", _SUPERVISOR, *argv]


class _Watchdog:
    """The shell that signals a process group once this process has ended."""

    def __init__(self, death_signal: int) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG, "redea-watchdog", str(int(death_signal))],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={},
            cwd="/",
            start_new_session=True,  # or a signal to our process group would end it with us
        )

    def watch(self, group: int) -> None:
        assert self._shell.stdin
        self._shell.stdin.write(b"%d\n" % group)

    def close(self) -> None:
        """End the watchdog without sending the signal."""
        assert self._shell.stdin
        self._shell.kill()
        self._shell.wait()
        self._shell.stdin.close()


def stop_signal(announce: Callable[[], None]) -> asyncio.Future[int]:
    """Return a future for the number of the first SIGINT or SIGTERM that this process gets.

    That one calls `announce`. A SIGINT after it exits at once.
    """
    loop = asyncio.get_running_loop()
    stop: asyncio.Future[int] = loop.create_future()

    def handle(number: int) -> None:
        if not stop.done():
            announce()
            stop.set_result(number)
        elif number == signal.SIGINT:
            os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, handle, number)
    return stop
