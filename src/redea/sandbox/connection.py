"""The host's end of the pipe to one stub: calls, streams and running commands.

`stub.wire` describes the frames. A command may have taken the stub over, so a frame that is too
large, malformed or out of turn ends the connection, and no stream can make the host buffer without
limit.
"""

from __future__ import annotations

import asyncio
import contextlib
import marshal
import os
import socket
import subprocess
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from redea.sandbox.contract import Command, Exit, FileError, SandboxError, Sink
from redea.sandbox.settings import Port
from redea.sandbox.stub import wire

HEARTBEAT_SECONDS = 1.0
MAX_BUFFERED = wire.WINDOW + 3 * wire.DRAIN_LIMIT  # of one command's output, not yet read
_MAX_SILENT_BEATS = 30  # then a stub that has work counts as hung
_KILL_SECONDS = 5.0  # for the stub to end a command, before it is ended itself
_FRAME_LIMITS = {wire.REPLY: wire.FRAME_LIMIT, wire.DATA: wire.WINDOW}
_SMALL_FRAME_LIMIT = 1 << 16  # for all other kinds
_READ_BYTES = 120_000  # a larger buffer is mapped and unmapped for each read
_CHUNK_BYTES = 1 << 17


class ProtocolViolation(Exception):
    """The stub broke the protocol. The message says what it sent."""


class PendingCall:
    """A call that waits for the stub's reply, which must be of `reply_type`."""

    def __init__(self, reply_type: Any) -> None:
        self.reply_type = reply_type
        self.outcome: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

    def settle(self, value: object) -> None:
        if not self.outcome.done():
            self.outcome.set_result(value)

    async def result(self) -> Any:
        # Errors are stored as values, since asyncio would log one that no caller is left to await.
        value = await asyncio.shield(self.outcome)
        if isinstance(value, Exception):
            raise value
        return value


class StubConnection:
    """Sends frames to one stub, and dispatches those that it sends back.

    After `abort` it is dead for good, and `error` says why.
    """

    def __init__(self, process: subprocess.Popen[bytes], pipe: socket.socket) -> None:
        self.process, self._pipe = process, pipe
        self.error: SandboxError | None = None
        self.calls: dict[int, PendingCall] = {}
        self.streams: dict[int, Channel] = {}
        # Takes a stream's number, and the host and port of an OPEN frame.
        self.on_open: Callable[[int, str, int], None] | None = None
        self.on_listening: Callable[[list[int]], None] = lambda ports: None
        self.on_touch: Callable[[int, int, list[str]], None] = lambda n, *_: self.answer_touch(n, 0)
        self.on_heartbeat: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._inbox, self._outbox = bytearray(), bytearray()
        self._ready_marker = b""  # what a remote Python will print, until it has
        self._startup = b""  # the start-up messages, which wait for that marker
        self._stderr_tail = b""
        self._number = self._silent_beats = 0
        self._heartbeat_timer: asyncio.TimerHandle | None = None
        self.started = self.hung = False
        assert process.stderr
        self._stderr = process.stderr
        pipe.setblocking(False)
        os.set_blocking(self._stderr.fileno(), False)
        self._loop.add_reader(pipe, self._read)
        self._loop.add_reader(self._stderr, self._read_stderr)

    def start_through_shell(self, command_line: bytes, ready_marker: bytes) -> None:
        """Send a shell the line that starts Python, which prints the marker once it runs.

        The shell may read ahead, so nothing more is sent until then.
        """
        self._ready_marker = ready_marker
        self._write(command_line)

    def send_startup(self, part: bytes) -> None:
        """Send one of the two messages that come before any frame: the code, and the plan."""
        message = len(part).to_bytes(4, "big") + part
        if self._ready_marker:
            self._startup += message
        else:
            self._write(message)

    def send_plan(self, plan: dict[str, Any], reply_type: Any) -> PendingCall:
        self.send_startup(marshal.dumps(plan, 4))
        return self._expect(0, reply_type)

    @property
    def next_number(self) -> int:
        return self._number + 1

    def call(
        self, name: str, arguments: dict[str, Any], reply_type: Any
    ) -> tuple[int, PendingCall]:
        """Send a call. Returns its number, which also names its stream, and its reply."""
        if self.error:
            raise self.error
        self._number += 1
        self.send(wire.CALL, self._number, marshal.dumps((name, arguments), 4))
        return self._number, self._expect(self._number, reply_type)

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self._write(wire.header(len(payload), kind, number) + payload)

    def _expect(self, number: int, reply_type: Any) -> PendingCall:
        call = self.calls[number] = PendingCall(reply_type)
        if not self._heartbeat_timer:
            self._heartbeat_timer = self._loop.call_later(HEARTBEAT_SECONDS, self._heartbeat)
        return call

    def _heartbeat(self) -> None:
        """Ping a stub that has work, and give up on one that stays silent.

        Beats are counted instead of seconds, so that a host that was suspended does not blame the
        stub.
        """
        self._heartbeat_timer = None
        self._silent_beats = self._silent_beats + 1 if self.calls or self.streams else 0
        if self._silent_beats > _MAX_SILENT_BEATS:
            self.abort("stopped answering", hung=True)
        elif self._silent_beats:
            if self.started:
                self.send(wire.PING, 0)
                self.on_heartbeat()
            self._heartbeat_timer = self._loop.call_later(HEARTBEAT_SECONDS, self._heartbeat)

    def _write(self, data: bytes) -> None:
        if not self.error:
            waiting = bool(self._outbox)
            self._outbox += data
            if not waiting and self._flush():
                self._loop.add_writer(self._pipe, self._on_writable)

    def _flush(self) -> bool:
        """Send what the pipe will take, and return whether more is waiting."""
        try:
            del self._outbox[: self._pipe.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:  # reading will find the end, after any last frames
            self._outbox.clear()
        return bool(self._outbox)

    def _on_writable(self) -> None:
        self._silent_beats = 0
        if not self._flush():
            self._loop.remove_writer(self._pipe)

    def _read_stderr(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._stderr.fileno(), 1 << 16)
            self._stderr_tail = (self._stderr_tail + data)[-600:]
            if not data:
                self._loop.remove_reader(self._stderr)
            elif self._ready_marker:  # such as the progress of an image's download
                self._silent_beats = 0

    def _read(self) -> None:
        try:
            data = self._pipe.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self.abort("ended")
            return
        self._inbox += data
        try:
            if self._ready_marker:
                self._skip_to_ready()
            while not (self._ready_marker or self.error) and self._take_frame():
                self._silent_beats = 0
        except ProtocolViolation as violation:
            self.abort(f"sent {violation}")

    def _skip_to_ready(self) -> None:
        """Discard input up to the ready marker, since a login may print a banner first."""
        _, ready, self._inbox = self._inbox.rpartition(self._ready_marker)
        if ready:
            self._write(self._startup)
            self._startup = self._ready_marker = b""
        elif len(self._inbox) > _SMALL_FRAME_LIMIT:
            raise ProtocolViolation("text instead of starting Python")

    def _take_frame(self) -> bool:
        """Dispatch the next frame. Returns False if it has not fully arrived."""
        if len(self._inbox) < wire.HEADER_SIZE:
            return False
        size, kind, number = wire.parse_header(self._inbox[: wire.HEADER_SIZE])
        if kind > wire.PING or size > _FRAME_LIMITS.get(kind, _SMALL_FRAME_LIMIT):
            raise ProtocolViolation("something that is not a frame")
        if len(self._inbox) < wire.HEADER_SIZE + size:
            return False
        payload = bytes(memoryview(self._inbox)[wire.HEADER_SIZE : wire.HEADER_SIZE + size])
        del self._inbox[: wire.HEADER_SIZE + size]
        self._dispatch(kind, number, payload)
        return True

    def _dispatch(self, kind: int, number: int, payload: bytes) -> None:
        if kind in (wire.REPLY, wire.FAIL):
            self._on_reply(kind, number, payload)
        elif kind == wire.OPEN:
            opened = sum(stream in wire.OUTBOUND for stream in self.streams)
            fresh = number in wire.OUTBOUND and number not in self.streams
            if not (self.on_open and fresh and opened < wire.MAX_CONNECTIONS):
                raise ProtocolViolation("a connection that it may not open")
            self.on_open(number, *_decode(payload, tuple[str, int]))
        elif kind == wire.LISTENING:
            self.on_listening(_decode(payload, list[Port])[:100])
        elif kind == wire.TOUCH:
            command, paths = _decode(payload, tuple[int, list[bytes]])
            if any(path[:1] != b"/" or 0 in path for path in paths):
                raise ProtocolViolation("a path that no command can have named")
            self.on_touch(number, command, list(map(os.fsdecode, paths)))
        elif number in self.streams:
            self.streams[number].receive(kind, payload)
        elif kind != wire.PING and number < wire.FIRST_CONNECTION:
            # A network connection's frame may still arrive after the host has closed it.
            raise ProtocolViolation("a frame for no known command")

    def answer_touch(self, question: int, code: int) -> None:
        """Let a command go on to touch its paths, or with an error number refuse it."""
        self.send(wire.TOUCH, question, marshal.dumps(code))

    def _on_reply(self, kind: int, number: int, payload: bytes) -> None:
        if number not in self.calls:
            raise ProtocolViolation("an answer to no question")
        if kind == wire.REPLY:
            value = _decode(payload, self.calls[number].reply_type)
            self.started = True
        else:
            value = wire.Failure(*_decode(payload, tuple[str, str, str]))
            if number in self.streams:
                self.streams.pop(number).fail(SandboxError("The command did not start."))
        self.calls.pop(number).settle(value)

    def abort(self, what: str, *, hung: bool = False) -> None:
        """Close the pipe, which tells the stub to exit, and fail every call and stream.

        `what` completes the sentence "The sandbox ...".
        """
        if self.error:
            return
        self.hung = hung
        self._read_stderr()
        words = self._stderr_tail.decode(errors="replace").strip().splitlines()[-3:]
        said = "".join(c if c.isprintable() else "?" for c in " ".join(words))
        lead = "The sandbox" if self.started else "The sandbox cannot start: it"
        self.error = SandboxError(f"{lead} {what} ({said})." if said else f"{lead} {what}.")
        if self._heartbeat_timer:
            self._heartbeat_timer.cancel()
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


class Channel:
    """One stream of bytes each way, for a command or a network connection.

    Each side may send only as much as the other has given it credit for.
    """

    def __init__(self, connection: StubConnection, number: int) -> None:
        self.connection, self.number = connection, number
        self.error: SandboxError | None = None
        self.ended = False  # nothing more will come
        self.refusing = False  # the stub takes nothing more
        self.received = 0
        self._held = bytearray()
        self._uncredited = 0
        self._credit = wire.WINDOW  # how much more may be sent
        self._changed = asyncio.Event()
        connection.streams[number] = self

    def receive(self, kind: int, payload: bytes) -> None:
        if kind == wire.DATA:
            self._held += payload
            self.received += len(payload)
            is_command = self.number < wire.FIRST_CONNECTION
            if len(self._held) > (MAX_BUFFERED if is_command else 2 * wire.WINDOW):
                raise ProtocolViolation("more output than it had room for")
        elif kind == wire.CREDIT:
            self._credit = min(self._credit + _decode(payload, int), wire.WINDOW)
        elif kind == wire.END and self.number >= wire.FIRST_CONNECTION:
            self.ended = True
        elif kind == wire.DROP and self.number >= wire.FIRST_CONNECTION:
            self.ended = self.refusing = True
            del self.connection.streams[self.number]
        else:
            raise ProtocolViolation("a frame out of turn")
        self.wake()

    def fail(self, error: SandboxError) -> None:
        self.error, self.ended, self.refusing = error, True, True
        self.wake()

    def wake(self) -> None:
        """Wake the tasks that are now in `wait_for_change`."""
        self._changed.set()
        self._changed.clear()

    async def wait_for_change(self) -> None:
        await self._changed.wait()

    async def read(self) -> bytes:
        """Return the next bytes, or none at the end."""
        while not (self._held or self.ended):
            await self.wait_for_change()
        data = bytes(memoryview(self._held)[: 2 * _CHUNK_BYTES])
        del self._held[: 2 * _CHUNK_BYTES]
        self._uncredited += len(data)
        if self._uncredited >= _CHUNK_BYTES and not self.ended:
            self.connection.send(wire.CREDIT, self.number, marshal.dumps(self._uncredited))
            self._uncredited = 0
        return data

    async def send(self, data: bytes) -> bool:
        """Send bytes as credit allows. Returns False if the other side has gone."""
        for start in range(0, len(data), _CHUNK_BYTES):
            while self._credit <= 0 and not self.refusing:
                await self.wait_for_change()
            if self.refusing:
                return False
            piece = data[start : start + _CHUNK_BYTES]
            self._credit -= len(piece)
            self.connection.send(wire.DATA, self.number, piece)
        return True

    def accept(self) -> None:
        """Tell the stub that the connection which it opened is made."""
        self.connection.send(wire.CREDIT, self.number, marshal.dumps(0))

    def end(self) -> None:
        """Tell the other side that no more bytes will follow."""
        self.connection.send(wire.END, self.number)

    def drop(self) -> None:
        """Have the stub kill the command, or close the connection."""
        self.connection.send(wire.DROP, self.number)

    def close(self) -> None:
        """End a connection. The stub first passes on what it still holds."""
        self.connection.streams.pop(self.number, None)
        self.drop()


class SandboxProcess(Channel):
    """Implements `Process` for one command, whose output is this channel.

    `take_notes` is called at each exit, with whether the whole tree has ended and with the new
    names in the private home.
    """

    def __init__(
        self,
        connection: StubConnection,
        number: int,
        command: Command,
        take_notes: Callable[[bool, list[str]], tuple[str, ...]],
    ) -> None:
        super().__init__(connection, number)
        self._input, self._take_notes = command.input, take_notes
        self._exit: Exit | None = None  # of the shell
        self._end: Exit | None = None  # of the last process
        self._printed = 0  # bytes of output by the time that the shell exited
        self._delivered = 0.0  # bytes that the sink has taken
        self._sink_error: Exception | None = None

    def receive(self, kind: int, payload: bytes) -> None:
        if kind not in (wire.EXITED, wire.GONE):
            super().receive(kind, payload)
            return
        if kind == wire.EXITED and self._exit:
            raise ProtocolViolation("a second exit")
        reported, new_in_home = _decode(payload, tuple[Exit, list[str]])
        cwd = reported.cwd or ""
        is_path = cwd.startswith("/") and "\0" not in cwd
        for name, value in (reported.variables or {}).items():
            if not name.isidentifier() or "\0" in (value or ""):
                raise ProtocolViolation("a variable that no shell can have exported")
        notes = self._take_notes(kind == wire.GONE, new_in_home)
        reported = replace(reported, cwd=cwd if is_path else None, notes=notes)
        if not self._exit:
            self._exit, self._printed = reported, self.received
        if kind == wire.GONE:
            self._end, self.ended, self.refusing = reported, True, True
            del self.connection.streams[self.number]
        self.wake()

    async def pump(self, sink: Sink) -> None:
        """Pass the output to the sink until it ends."""
        try:
            await self._deliver(sink)
        finally:
            self._delivered = float("inf")
            self.wake()

    async def _deliver(self, sink: Sink) -> None:
        while data := await self.read():
            try:
                if not self._sink_error:
                    await sink(data)
            except Exception as error:  # kill a command whose output cannot be kept
                self._sink_error = error
                self.drop()
            self._delivered += len(data)
            self.wake()

    async def exited(self) -> Exit:
        while not (self._exit or self.error):
            await self.wait_for_change()
        size = self._printed if self._exit else self.received
        return await self._after_delivery(self._exit, size)

    async def gone(self) -> Exit:
        while not self.ended:
            await self.wait_for_change()
        return await self._after_delivery(self._end, self.received)

    async def _after_delivery(self, outcome: Exit | None, size: int) -> Exit:
        """Return the outcome once the sink has taken `size` bytes, or raise the error."""
        while self._delivered < size:
            await self.wait_for_change()
        if self._sink_error:
            raise self._sink_error
        if outcome is None:
            assert self.error
            raise self.error
        return outcome

    async def write(self, data: bytes, *, close: bool = False) -> None:
        if self.error:
            raise self.error
        if self._end:
            raise FileError("The command has ended, so it takes no more input.")
        if self._input == "closed":
            raise FileError("The command's input is closed.")
        await self.send(data)
        if close:
            self.end()
            self._input = "closed" if self._input == "pipe" else self._input

    async def signal(self, name: str) -> None:
        _, call = self.connection.call("signal", {"job": self.number, "name": name}, bool)
        try:
            await call.result()
        except wire.Failure as failure:
            raise FileError(f"The signal was not sent: {failure.args[2]}.") from None

    async def kill(self) -> None:
        if self.ended:
            return
        self.drop()
        try:
            async with asyncio.timeout(_KILL_SECONDS):
                while not self.ended:
                    await self.wait_for_change()
        except TimeoutError:
            self.connection.abort("could not end a command, and was ended itself", hung=True)


def _decode(payload: bytes, expected: Any) -> Any:
    try:
        return msgspec.msgpack.decode(payload, type=expected)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ProtocolViolation(f"a malformed answer ({error})") from None
