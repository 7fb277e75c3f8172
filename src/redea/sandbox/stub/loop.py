"""The stub's event loop, and the streams that it carries to the host with back-pressure."""

from __future__ import annotations

import _socket
import os
import select
import sys
import time

from redea.sandbox.stub import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

READ_BYTES = 1 << 17


class Loop:
    """A `poll` loop, since asyncio is slow to import. It owns the pipes to the host."""

    def __init__(self) -> None:
        self.readers: dict[int, Callable[[], object]] = {}
        self.writers: dict[int, Callable[[], object]] = {}
        self.timers: dict[Callable[[], object], float] = {}
        self.children: dict[int, Callable[[int], object]] = {}  # called with the exit status
        self.streams: dict[int, Stream] = {}
        self.outbox = bytearray()
        # Commands must not inherit the host's pipes, and `dup` makes copies that they do not.
        self.source, self.sink = os.dup(0), os.dup(1)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)
        os.close(nothing)
        os.set_blocking(self.sink, False)

    def after(self, seconds: float, action: Callable[[], object]) -> None:
        self.timers[action] = time.monotonic() + seconds

    def send(self, kind: int, number: int, payload: bytes = b"") -> None:
        self.outbox += wire.header(len(payload), kind, number)
        self.outbox += payload

    def flush(self) -> None:
        try:
            del self.outbox[: os.write(self.sink, self.outbox)]
        except BlockingIOError:
            pass
        except OSError:
            raise SystemExit from None
        if self.outbox:
            self.writers[self.sink] = self.flush
        else:
            self.writers.pop(self.sink, None)

    def close(self, fd: int) -> None:
        self.readers.pop(fd, None)
        self.writers.pop(fd, None)
        os.close(fd)

    def run_once(self) -> None:
        """Wait for a descriptor or a timer, and run the actions that are due."""
        if self.outbox:
            self.flush()
        wait = min(self.timers.values(), default=1e18) - time.monotonic()
        for fd in self.ready(min(max(wait, 0), 3600)):
            action = self.readers.get(fd) or self.writers.get(fd)
            if action:
                action()
        now = time.monotonic()
        for action in list(self.timers):
            if self.timers.get(action, now) < now:
                del self.timers[action]
                action()

    def ready(self, seconds: float) -> list[int]:
        """Wait for descriptors that can be read or written, and return them."""
        if sys.platform == "darwin":  # whose `poll` does not take terminals
            readable, writable, _ = select.select(self.readers, self.writers, (), seconds)
            return readable + writable
        poll = select.poll()
        for fd in self.readers:
            poll.register(fd, select.POLLIN)
        for fd in self.writers:
            poll.register(fd, select.POLLOUT)
        return [fd for fd, _ in poll.poll(seconds * 1000)]

    def reap(self) -> bool:
        """Collect the children that have ended, and return whether any are left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if not pid:
                return True
            if pid in self.children:
                code = os.waitstatus_to_exitcode(status)
                self.children.pop(pid)(code if code >= 0 else 128 - code)


class Stream:
    """Carries bytes from `source` to the host, and from the host to `sink`, which may be -1."""

    def __init__(self, loop: Loop, number: int, source: int, sink: int) -> None:
        self.loop, self.number, self.source, self.sink = loop, number, source, sink
        self.credit = 0
        self.pending = bytearray()
        self.ending = self.dropped = False
        for fd in {source, sink} - {-1}:
            os.set_blocking(fd, False)
        loop.streams[number] = self
        self.grant(wire.WINDOW)

    def grant(self, size: int) -> None:
        """Add credit from the host, and so resume reading."""
        self.credit += size
        if self.credit > 0 and self.source >= 0:
            self.loop.readers[self.source] = self.read

    def read(self) -> int:
        """Send the host what the source has now, and return how many bytes that was."""
        try:
            data = os.read(self.source, READ_BYTES)
        except BlockingIOError:
            return 0
        except OSError:  # how a terminal or a reset connection ends
            data = b""
        if not data:
            self.end_source()
            return 0
        self.loop.send(wire.DATA, self.number, data)
        self.credit -= len(data)
        if self.credit <= 0:
            self.loop.readers.pop(self.source, None)
        return len(data)

    def drain(self) -> None:
        """Send what has been written so far, with credit or without."""
        left = wire.DRAIN_LIMIT
        while left > 0 and self.source >= 0 and (size := self.read()):
            left -= size

    def end_source(self) -> None:
        self.loop.close(self.source)
        self.source = -1

    def take(self, data: bytes, end: bool = False) -> None:
        """Accept bytes from the host. With `end`, the sink is closed once they are written."""
        self.pending += data
        self.ending |= end
        self.write()

    def write(self) -> None:
        """Write as much as the sink takes now, and give the host that much credit."""
        try:
            done = os.write(self.sink, self.pending) if self.pending else 0
        except BlockingIOError:
            done = 0
        except OSError:
            done = len(self.pending)
            self.on_broken_sink()
        if done:
            del self.pending[:done]
            self.loop.send(wire.CREDIT, self.number, wire.pack(done))
        if self.pending:
            self.loop.writers[self.sink] = self.write
            return
        self.loop.writers.pop(self.sink, None)
        if self.dropped:
            self.close()
        elif self.ending and self.sink >= 0:
            self.end_sink()

    def on_broken_sink(self) -> None:
        """React to a sink that nobody reads any more. What was pending is thrown away."""

    def end_sink(self) -> None:
        self.loop.close(self.sink)
        self.sink = -1

    def drop(self) -> None:
        """Close, once what is pending has been written."""
        self.dropped = True
        self.write()

    def close(self) -> None:
        for fd in {self.source, self.sink} - {-1}:
            self.loop.close(fd)
        self.source = self.sink = -1
        self.loop.streams.pop(self.number, None)


class RelayedConnection(Stream):
    """A command's TCP connection, carried to the host's proxy."""

    def end_source(self) -> None:
        super().end_source()
        self.loop.send(wire.END, self.number)

    def on_broken_sink(self) -> None:
        self.dropped = True
        self.loop.send(wire.DROP, self.number)

    def end_sink(self) -> None:
        end = _socket.socket(fileno=self.sink)
        try:
            end.shutdown(_socket.SHUT_WR)
        except OSError:
            pass
        finally:
            end.detach()
        super().end_sink()


_connection_numbers = iter(wire.OUTBOUND[1:])


def next_connection() -> int:
    return next(_connection_numbers)


def count_connections(loop: Loop) -> int:
    """Return how many connections commands have open to the host."""
    return sum(number in wire.OUTBOUND for number in loop.streams)


class Relay:
    """Accepts connections for the proxy or, if `target` is not 0, for that port on the host."""

    def __init__(self, loop: Loop, listener: _socket.socket, port: int, target: int) -> None:
        self.loop, self.listener, self.target = loop, listener, target
        listener.bind((b"127.0.0.1", port))  # text would import the IDNA codec
        listener.listen(1024)
        listener.setblocking(False)
        self.port: int = listener.getsockname()[1]
        self.listen()

    def listen(self) -> None:
        self.loop.readers[self.listener.fileno()] = self.accept

    def accept(self) -> None:
        if count_connections(self.loop) >= wire.MAX_CONNECTIONS:
            del self.loop.readers[self.listener.fileno()]
            self.loop.after(0.05, self.listen)
            return
        try:
            fd, _ = self.listener._accept()  # type: ignore[attr-defined]
        except OSError:
            return
        number = next_connection()
        self.loop.send(wire.OPEN, number, wire.pack(("", self.target)))
        RelayedConnection(self.loop, number, fd, os.dup(fd))
