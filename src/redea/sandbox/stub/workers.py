"""Turns the work of a call into its reply, at once or in a forked worker."""

from __future__ import annotations

import os

from redea.sandbox.stub import tree, wire
from redea.sandbox.stub.loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable
else:
    import _signal as signal


class Worker:
    """Runs slow work in a fork, which can be killed and leaves the stub free to answer."""

    def __init__(self, loop: Loop, number: int, work: Callable[[], object], path: str) -> None:
        self.loop, self.number, self.path = loop, number, path
        self.answer = bytearray()
        self.source, sink = os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                run_worker(sink, work, path)
            finally:
                os._exit(0)
        os.close(sink)
        os.set_blocking(self.source, False)
        loop.readers[self.source] = self.read

    def read(self) -> None:
        """Collect the worker's reply, and pass it to the host once the pipe has ended."""
        try:
            data = os.read(self.source, 1 << 20)
        except BlockingIOError:
            return
        self.answer += data
        if data:
            return
        self.loop.close(self.source)
        self.source = -1
        size, kind, _ = wire.parse_header(self.answer[: wire.HEADER_SIZE])
        if len(self.answer) == wire.HEADER_SIZE + size:
            self.loop.send(kind, self.number, bytes(self.answer[wire.HEADER_SIZE :]))
        else:
            failure = ("lost", self.path, "the process that worked on it was killed")
            self.loop.send(wire.FAIL, self.number, wire.pack_failure(*failure))
        self.answer.clear()

    def cancel(self) -> None:
        if self.source >= 0:
            tree.signal(-self.pid) or tree.signal(self.pid)  # it may have no group of its own yet


def make_reply(work: Callable[[], object], path: str) -> tuple[int, bytes]:
    """Run the work, and return the kind and payload of the frame that answers its call."""
    try:
        return wire.REPLY, wire.pack(work())
    except wire.Failure as failure:
        return wire.FAIL, wire.pack_failure(*failure.args)
    except OSError as error:
        return wire.FAIL, wire.pack_failure("file", path, error.strerror or str(error))
    except (ValueError, OverflowError, RecursionError, MemoryError) as error:
        return wire.FAIL, wire.pack_failure("file", path, str(error) or type(error).__name__)
    except Exception as error:  # a fault of ours, which need not cost the running jobs
        return wire.FAIL, wire.pack_failure("lost", path, f"the sandbox failed with {error!r}")


def run_worker(sink: int, work: Callable[[], object], path: str) -> None:
    """In the fork, do the work and write its reply to `sink`."""
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    # A copy of a job's input or of the host's pipe would keep it from ever ending.
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2 and fd != sink:
            os.closerange(fd, fd + 1)
    kind, payload = make_reply(work, path)
    with open(sink, "wb") as pipe:
        pipe.write(wire.header(len(payload), kind, 0))
        pipe.write(payload)
