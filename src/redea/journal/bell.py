"""Waking a session's resting owner from another process, through a named pipe."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_POLL = 0.5  # where the file system has no named pipes
_BACKSTOP = 60.0  # for a sender that died before it could ring


def ring(path: Path) -> None:
    with contextlib.suppress(OSError):  # nobody listens, or it has been rung enough
        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b"!")
        finally:
            os.close(descriptor)


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


class Bell:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.patience: float | None = None  # how long a resting owner may go without looking
        self._rung = asyncio.Event()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        loop, descriptor = asyncio.get_running_loop(), self._open()
        if descriptor is not None:
            loop.add_reader(descriptor, self._hear, descriptor)
        self.patience = _POLL if descriptor is None else _BACKSTOP
        self._rung.set()  # what was sent until now went unheard
        try:
            yield
        finally:
            self.patience = None
            self._rung.set()  # which ends a wait that began at rest
            if descriptor is not None:
                loop.remove_reader(descriptor)
                os.close(descriptor)
                remove(self.path)

    def wake(self) -> None:
        self._rung.set()

    def _open(self) -> int | None:
        remove(self.path)  # a crash may have left one
        try:
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            os.mkfifo(self.path, 0o600)
            # Open for writing too, or it would be at its end, and so readable, between senders.
            return os.open(self.path, os.O_RDWR | os.O_NONBLOCK)
        except OSError:
            return None

    def _hear(self, descriptor: int) -> None:
        with contextlib.suppress(OSError):
            os.read(descriptor, 1 << 16)
        self._rung.set()

    async def wait(self, seconds: float) -> None:
        timer = asyncio.get_running_loop().call_later(seconds, self._rung.set)
        try:
            await self._rung.wait()
            self._rung.clear()
        finally:
            timer.cancel()
