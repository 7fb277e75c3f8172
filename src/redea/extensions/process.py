"""A worker, as the session sees it."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from redea.extensions import messages as m
from redea.extensions.adapter import GRACE, Crashed
from redea.processes import ChildProcess

_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
# Without -P the workspace would come first on the path, and the model could plant a module there.
_ARGUMENTS = (
    *("-P", "-u", "-Xfaulthandler", "-c"),
    f"import sys; sys.path.append({_ROOT!r}); from redea.extensions.worker import main; main()",
)
_TAIL = 2000
_PARTING = 1.0
_DECODER: msgspec.json.Decoder[m.Reply | m.Aside] = msgspec.json.Decoder(m.Reply | m.Aside)

Serve = Callable[[m.Aside], Awaitable[m.Answer | None]]


class Worker:
    def __init__(self, workspace: str, environ: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._prints, prints = os.pipe()
        try:
            self._process = ChildProcess(
                [sys.executable, *_ARGUMENTS, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=prints,
                stderr=prints,
                pass_fds=(theirs.fileno(),),
                cwd=workspace,
                env=environ,
            )
        except OSError as error:
            self._release()
            raise Crashed(f"The extensions' process cannot start: {error}.") from None
        finally:
            theirs.close()
            os.close(prints)
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._printed: Callable[[str], None] | None = None
        self._tail, self._partial, self._killed = b"", b"", False
        self._loop = asyncio.get_running_loop()
        os.set_blocking(self._prints, False)
        self._loop.add_reader(self._prints, self._drain)

    @property
    def alive(self) -> bool:
        return not self._killed and not (self._streams and self._streams[0].at_eof())

    def _drain(self) -> None:
        try:
            data = os.read(self._prints, 1 << 16)
        except BlockingIOError:
            return
        if not data:
            self._loop.remove_reader(self._prints)
        self._tail = (self._tail + data)[-2 * _TAIL :]
        lines, _, rest = (self._partial + data).rpartition(b"\n")
        self._partial = rest[-_TAIL:]
        if lines and self._printed:
            self._printed(_whole_lines(lines))

    async def request(
        self, request: m.Request, serve: Serve, printed: Callable[[str], None] | None = None
    ) -> m.Reply:
        """Raises Crashed. If it raises anything at all, the process is gone by then."""
        self._printed, self._tail = printed, b""
        try:
            await self._send(request)
            while not isinstance(heard := await self._receive(), m.Reply):
                if answer := await serve(heard):
                    await self._send(answer)
            self._drain()
            return heard
        except asyncio.CancelledError:
            await self._warn_and_kill()
            raise
        except BaseException:
            await self.kill()
            raise
        finally:
            self._printed = None

    async def _send(self, message: m.Message) -> None:
        if self._streams is None:
            self._streams = await asyncio.open_unix_connection(sock=self._socket, limit=m.LIMIT)
        with contextlib.suppress(ConnectionError):  # reading will tell how it ended
            self._streams[1].write(msgspec.json.encode(message) + b"\n")
            await self._streams[1].drain()

    async def _receive(self) -> m.Reply | m.Aside:
        assert self._streams
        try:
            return _DECODER.decode(await self._streams[0].readline())
        except (ConnectionError, ValueError, msgspec.DecodeError):
            await self.kill()
        status = self._process.returncode
        how = (
            f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"status {status}"
        )
        last = _whole_lines(self._tail).strip()
        last = f" Its last output:\n{last}" if last else ""
        raise Crashed(f"The extensions' process ended with {how}.{last}")

    async def _warn_and_kill(self) -> None:
        try:
            if self._streams and not self._killed:
                os.kill(self._process.pid, signal.SIGTERM)  # which sets `ctx.cancelled`
                with contextlib.suppress(TimeoutError, Crashed):
                    async with asyncio.timeout(GRACE):
                        while isinstance(await self._receive(), m.Progress):
                            pass
        finally:
            await self.kill()

    async def close(self) -> None:
        """An idle worker leaves by itself, so that its files are flushed and `atexit` runs."""
        try:
            if self._streams and self.alive:
                with contextlib.suppress(OSError):  # TimeoutError is one
                    self._streams[1].write_eof()
                    await asyncio.wait_for(self._streams[0].read(), _PARTING)
        finally:
            await self.kill()

    async def kill(self) -> None:
        if not self._killed:
            self._killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)  # not yet reaped, so the id is its own
            self._drain()
            self._loop.remove_reader(self._prints)
            if self._streams:
                self._streams[1].transport.abort()
            self._release(socket_too=not self._streams)
        while self._process.poll() is None:
            await asyncio.sleep(0.002)

    def _release(self, *, socket_too: bool = True) -> None:
        os.close(self._prints)
        if socket_too:
            self._socket.close()


def _whole_lines(data: bytes) -> str:
    """The end of some output. A secret that was cut in two would not be recognised."""
    if len(data) > _TAIL:
        data = data[-_TAIL:].partition(b"\n")[2]
    return data.decode(errors="replace")
