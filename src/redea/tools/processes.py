"""What a session keeps of the commands that it runs: their output, and their background jobs."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from redea.journal.spools import Spool
from redea.redaction.redactor import Redactor
from redea.sandbox.contract import Exit, Process, SandboxError
from redea.session.changes import Backgrounded
from redea.session.state import Job

# Of a long output, only this much of the start and of the end is kept.
HEAD_BYTES = 1 << 20
TAIL_BYTES = 3 * HEAD_BYTES
_LIVE_BYTES = 2000  # how much of each chunk watchers are shown
_MAX_SPOOL_BYTES = 4 * (HEAD_BYTES + TAIL_BYTES)
_ESCAPES = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-~]|[=>78])"

_KILL_CAUSES = {
    "deadline": "timed out, and was killed with all that it started",
    "memory": "was killed for exceeding the memory cap (sandbox.memory)",
    "processes": "was killed for exceeding the process cap",
    "kill": "was killed",
}
_LOST = "was lost with its sandbox; how far it got is unknown"


class Output:
    """Collects a command's output, redacting it as it arrives and keeping its start and end.

    It is mirrored in a spool on disk, from which recovery reads it after a crash.
    """

    def __init__(self, redactor: Redactor, spool: Spool, show: Callable[[bytes], None]) -> None:
        self._show = show
        self._stream = redactor.stream()
        self._spool = spool
        self._spooled = 0
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0  # of all that has arrived
        self._taken = 0

    def open_spool(self) -> None:
        """Create the spool's file now, so that the time for that overlaps the command's start."""
        self._spool.append(b"")

    async def write(self, data: bytes) -> None:
        self._keep(self._stream.feed(data))

    def _keep(self, data: bytes) -> None:
        if not data:
            return
        self._show(data[-_LIVE_BYTES:])
        self.size += len(data)
        room = HEAD_BYTES - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-TAIL_BYTES]
        self._spooled += len(data)
        if self._spooled <= _MAX_SPOOL_BYTES:
            self._spool.append(data)
        else:
            self._spool.replace(kept := self.since(0))
            self._spooled = len(kept)

    def finish(self) -> None:
        """Take in the last bytes, which the redactor held back in case they began a secret."""
        self._keep(self._stream.flush())

    def since(self, start: int) -> bytes:
        """Return the output from byte `start` on, with a note in place of what was not kept."""
        tail_start = self.size - len(self._tail)
        lost = tail_start - max(start, len(self._head))
        gap = f"\n[… {lost:,} bytes were not kept …]\n".encode() if lost > 0 else b""
        return bytes(self._head[start:] + gap + self._tail[max(start - tail_start, 0) :])

    def take(self) -> str:
        """Return the text that has arrived since the last call of this method."""
        start, self._taken = self._taken, self.size
        return terminal_text(self.since(start))

    def discard(self) -> None:
        self._spool.discard()


class LiveJob(Struct):
    """A background job's process, and the task that waits for its end."""

    process: Process
    output: Output
    end: "asyncio.Task[Exit | None]"
    reported: bool = False  # a call has already told the model that it ended
    unmatched_from: int = 0  # where in its output a wait for a pattern begins to look

    async def kill(self) -> None:
        with contextlib.suppress(SandboxError):
            await self.process.kill()
        await asyncio.wait([self.end])


class Jobs:
    """The processes of a session's background jobs.

    The log says which jobs exist, and `known` returns those. `live` holds the ones that this
    process runs. `on_end` is called whenever one of them ends.
    """

    def __init__(self, known: Callable[[], Mapping[int, Job]], on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self.known = known
        self.live: dict[int, LiveJob] = {}
        self._waits: set[asyncio.Timeout] = set()  # for commands in the foreground

    async def wait_for(self, process: Process, seconds: float) -> Exit | Literal["slow", "user"]:
        """Wait for a command's exit, or say why it becomes a job. Cancelling kills it."""
        wait = asyncio.timeout(seconds)
        try:
            async with wait:
                self._waits.add(wait)
                return await process.exited()
        except TimeoutError:
            return "slow" if wait in self._waits else "user"  # `stop_waiting` empties the set
        except asyncio.CancelledError:
            self._waits.discard(wait)
            with contextlib.suppress(SandboxError):
                await process.kill()
            raise
        finally:
            self._waits.discard(wait)

    def stop_waiting(self) -> bool:
        """Make jobs of the commands in the foreground. Returns whether there were any."""
        waits, self._waits = self._waits, set()
        for wait in waits:
            if not wait.expired():
                wait.reschedule(0)
        return bool(waits)

    @property
    def next_number(self) -> int:
        return max([*self.known(), *self.live], default=0) + 1

    def adopt(self, process: Process, output: Output, command: str, key: str) -> Backgrounded:
        """Make a running command a new job, and return the fact that records it."""
        number = self.next_number
        self.attach(number, process, output)
        return Backgrounded(number, command, key)

    def attach(self, number: int, process: Process, output: Output) -> None:
        """Watch a process as the job with this number."""

        async def watch() -> Exit | None:
            try:
                return await process.gone()
            except SandboxError:
                return None
            finally:
                output.finish()

        self.live[number] = LiveJob(process, output, asyncio.create_task(watch()))
        self.live[number].end.add_done_callback(lambda _: self._on_end())

    def reap(self) -> dict[int, LiveJob]:
        """Remove and return the commands that have ended. Subagents are left to the engine."""
        known = self.known()
        ended = [n for n, job in self.live.items() if job.end.done() and not known[n].origin.agent]
        return {number: self.live.pop(number) for number in ended}

    async def kill_all(self) -> None:
        """Kill the commands. Subagents have sandboxes of their own, and are left to the engine."""
        known = self.known()
        commands = (
            job for n, job in self.live.items() if not (n in known and known[n].origin.agent)
        )
        await asyncio.gather(*(job.kill() for job in commands))


def terminal_text(data: bytes) -> str:
    """Decode output as a terminal would leave it: without colours or overwritten lines."""
    text = data.decode(errors="replace").replace("\0", "\ufffd")
    if "\x1b" in text:
        text = re.sub(_ESCAPES, "", text)
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return text


def describe_exit(end: Exit | None) -> str:
    """Say how a command ended, as a phrase to follow its subject. None means it was lost."""
    if end is None:
        return _LOST
    return _KILL_CAUSES[end.ended_by] if end.ended_by else f"ended with exit status {end.status}"
