"""The host's end of the pipe to one stub. Whatever comes down it may be hostile."""

import asyncio
import contextlib
import marshal
import os
import socket
import subprocess
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from redea.sandbox import launch
from redea.sandbox.contract import SandboxError
from redea.sandbox.stub import wire

PATIENCE = 30  # beats without a word from a stub that owes one
BEAT = 1.0
LIMITS = {wire.REPLY: wire.FRAME_LIMIT, wire.DATA: wire.WINDOW}
SMALL_FRAME = 1 << 16
PIECE = 120_000  # a larger buffer is mapped and unmapped for each read


class Breach(Exception):
    """The stub broke the protocol."""


class Receiver(Protocol):
    def receive(self, kind: int, payload: bytes) -> None: ...

    def fail(self, error: SandboxError) -> None: ...


def decode(payload: bytes, shape: Any) -> Any:
    try:
        return msgspec.msgpack.decode(payload, type=shape)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Breach(f"a malformed answer ({error})") from None


class Call:
    def __init__(self, shape: Any) -> None:
        self.shape = shape
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def settle(self, value: object) -> None:
        if not self.outcome.done():
            self.outcome.set_result(value)

    async def result(self) -> Any:
        # Errors travel as values, as a call may have nobody left to hear of them.
        value = await asyncio.shield(self.outcome)
        if isinstance(value, Exception):
            raise value
        return value


class Link:
    def __init__(self, process: subprocess.Popen[bytes], pipe: socket.socket) -> None:
        self.process, self._pipe = process, pipe
        self.error: SandboxError | None = None
        self.calls: dict[int, Call] = {}
        self.streams: dict[int, Receiver] = {}
        self.on_open: Callable[[int, int], None] | None = None
        self.on_beat: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._inbox, self._outbox = bytearray(), bytearray()
        self._held = b""  # the greeting, until a remote Python is there to take it
        self._complaint = b""
        self._number = self._silence = 0
        self._heart: asyncio.TimerHandle | None = None
        self.started = self.hung = False
        assert process.stderr
        self._stderr = process.stderr
        pipe.setblocking(False)
        os.set_blocking(self._stderr.fileno(), False)
        self._loop.add_reader(pipe, self._read)
        self._loop.add_reader(self._stderr, self._listen)

    def load(self, code: bytes, *, remote: bool) -> None:
        self._held = launch.sized(code) if remote else b""
        self._write(launch.REMOTE if remote else launch.sized(code))

    def greet(self, plan: dict[str, Any], shape: Any) -> Call:
        message = launch.sized(marshal.dumps(plan, 4))
        if self._held:
            self._held += message
        else:
            self._write(message)
        return self._expect(0, shape)

    def call(self, name: str, arguments: dict[str, Any], shape: Any) -> tuple[int, Call]:
        if self.error:
            raise self.error
        self._number += 1
        self.send(wire.CALL, self._number, marshal.dumps((name, arguments), 4))
        return self._number, self._expect(self._number, shape)

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self._write(wire.header(len(payload), kind, number) + payload)

    def _expect(self, number: int, shape: Any) -> Call:
        call = self.calls[number] = Call(shape)
        self._heart = self._heart or self._loop.call_later(BEAT, self._beat)
        return call

    def _beat(self) -> None:
        """Beats are counted instead of seconds, so that a host that slept blames nobody."""
        self._heart = None
        self._silence = self._silence + 1 if self.calls or self.streams else 0
        if self._silence > PATIENCE:
            self.abort("stopped answering", hung=True)
        elif self._silence:
            if self.started:
                self.send(wire.PING, 0)
                self.on_beat()
            self._heart = self._loop.call_later(BEAT, self._beat)

    def _write(self, data: bytes) -> None:
        if not self.error:
            waiting = bool(self._outbox)
            self._outbox += data
            if not waiting and self._flush():
                self._loop.add_writer(self._pipe, self._resume)

    def _flush(self) -> bool:
        try:
            del self._outbox[: self._pipe.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:  # reading finds the end, after any last words
            self._outbox.clear()
        return bool(self._outbox)

    def _resume(self) -> None:
        self._silence = 0
        if not self._flush():
            self._loop.remove_writer(self._pipe)

    def _listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._stderr.fileno(), 1 << 16)
            self._complaint = (self._complaint + data)[-600:]
            if not data:
                self._loop.remove_reader(self._stderr)
            elif self._held:  # such as the progress of an image's download
                self._silence = 0

    def _read(self) -> None:
        try:
            data = self._pipe.recv(PIECE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.abort("ended")
            return
        self._inbox += data
        try:
            if self._held:
                self._await_python()
            while not (self._held or self.error) and self._take_frame():
                self._silence = 0
        except Breach as breach:
            self.abort(f"sent {breach}")

    def _await_python(self) -> None:
        """A login may print a banner first."""
        _, ready, self._inbox = self._inbox.rpartition(launch.READY)
        if ready:
            greeting, self._held = self._held, b""
            self._write(greeting)
        elif len(self._inbox) > SMALL_FRAME:
            raise Breach("text instead of starting Python")

    def _take_frame(self) -> bool:
        if len(self._inbox) < wire.HEADER:
            return False
        size, kind, number = wire.parse(self._inbox[: wire.HEADER])
        if kind > wire.PING or size > LIMITS.get(kind, SMALL_FRAME):
            raise Breach("something that is not a frame")
        if len(self._inbox) < wire.HEADER + size:
            return False
        payload = bytes(memoryview(self._inbox)[wire.HEADER : wire.HEADER + size])
        del self._inbox[: wire.HEADER + size]
        self._dispatch(kind, number, payload)
        return True

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind in (wire.REPLY, wire.FAIL):
            self._answer(kind, number, payload)
        elif kind == wire.OPEN:
            opened = sum(stream >= wire.CONNECTIONS for stream in self.streams)
            fresh = number >= wire.CONNECTIONS and number not in self.streams
            if not (self.on_open and fresh and opened < wire.MOST_CONNECTIONS):
                raise Breach("a connection that it may not open")
            self.on_open(number, decode(payload, int))
        elif number in self.streams:
            self.streams[number].receive(kind, payload)
        elif kind != wire.PING and number < wire.CONNECTIONS:  # a connection's may cross its end
            raise Breach("a frame for no known command")

    def _answer(self, kind: int, number: int, payload: bytes) -> None:
        if number not in self.calls:
            raise Breach("an answer to no question")
        if kind == wire.REPLY:
            value = decode(payload, self.calls[number].shape)
            self.started = True
        else:
            value = wire.Failure(*decode(payload, tuple[str, str, str]))
            if number in self.streams:
                self.streams.pop(number).fail(SandboxError("The command did not start."))
        self.calls.pop(number).settle(value)

    def abort(self, what: str, *, hung: bool = False) -> None:
        """Give up on the stub. Closing the pipe is its signal to end all that it started."""
        if self.error:
            return
        self.hung = hung
        self._listen()
        words = self._complaint.decode(errors="replace").strip().splitlines()[-3:]
        said = "".join(c if c.isprintable() else "?" for c in " ".join(words))
        lead = "The sandbox" if self.started else "The sandbox cannot start: it"
        self.error = SandboxError(f"{lead} {what}{f' ({said})' * bool(said)}.")
        if self._heart:
            self._heart.cancel()
        self._loop.remove_reader(self._pipe)
        self._loop.remove_writer(self._pipe)
        self._loop.remove_reader(self._stderr)
        with contextlib.suppress(OSError):
            self._pipe.shutdown(socket.SHUT_RDWR)
        self._pipe.close()
        self._stderr.close()
        self._inbox, self._outbox = bytearray(), bytearray()
        self.on_end()
        while self.calls:
            self.calls.popitem()[1].settle(self.error)
        while self.streams:
            self.streams.popitem()[1].fail(self.error)
