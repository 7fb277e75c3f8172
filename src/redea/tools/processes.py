"""What a session keeps of the commands that it runs: their output, and their background jobs."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Mapping

from msgspec import Struct

from redea.journal.contract import Spool
from redea.policy.redaction import Redactor
from redea.sandbox.contract import Exit, Process, SandboxError
from redea.session.facts import Backgrounded
from redea.session.state import Job

HEAD = 1 << 18
TAIL = 3 * HEAD
_SHOWN = 2000  # of each piece, for those who watch
_SPOOL = 4 * (HEAD + TAIL)
_ESCAPES = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-~]|[=>78])"

_CAUSES = {
    "deadline": "timed out, and was killed with all that it started",
    "memory": "was killed for exceeding the memory cap (sandbox.memory)",
    "processes": "was killed for exceeding the process cap",
    "kill": "was killed",
}
LOST = "was lost with its sandbox; how far it got is unknown"


def terminal_text(data: bytes) -> str:
    """Text as a terminal would have left it: no colours, and each progress bar's last state."""
    text = data.decode(errors="replace").replace("\0", "\ufffd")
    if "\x1b" in text:
        text = re.sub(_ESCAPES, "", text)
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return text


class Output:
    def __init__(self, redactor: Redactor, spool: Spool, show: Callable[[bytes], None]) -> None:
        self._show = show
        self._stream = redactor.stream()
        self._spool = spool
        self._spooled = 0
        self._head = bytearray()
        self._tail = bytearray()
        self._total = 0
        self._taken = 0

    def expect(self) -> None:
        """Making the spool's file takes time, which is free while the command starts."""
        self._spool.append(b"")

    async def write(self, data: bytes) -> None:
        self._keep(self._stream.feed(data))

    def _keep(self, data: bytes) -> None:
        if not data:
            return
        self._show(data[-_SHOWN:])
        self._total += len(data)
        room = HEAD - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[:-TAIL]
        self._spooled += len(data)
        if self._spooled <= _SPOOL:
            self._spool.append(data)
        else:
            self._spool.replace(kept := self.since(0))
            self._spooled = len(kept)

    def finish(self) -> None:
        self._keep(self._stream.flush())

    def since(self, start: int) -> bytes:
        tail_start = self._total - len(self._tail)
        lost = tail_start - max(start, len(self._head))
        gap = f"\n[… {lost:,} bytes were not kept …]\n".encode() if lost > 0 else b""
        return bytes(self._head[start:] + gap + self._tail[max(start - tail_start, 0) :])

    def take(self) -> str:
        """What has arrived since the last time."""
        start, self._taken = self._taken, self._total
        return terminal_text(self.since(start))

    def discard(self) -> None:
        self._spool.discard()


def describe_exit(end: Exit | None) -> str:
    if end is None:
        return LOST
    return _CAUSES[end.ended_by] if end.ended_by else f"ended with exit status {end.status}"


class LiveJob(Struct):
    process: Process
    output: Output
    end: "asyncio.Task[Exit | None]"
    reported: bool = False  # a call has reported its end

    async def kill(self) -> None:
        with contextlib.suppress(SandboxError):
            await self.process.kill()
        await asyncio.wait([self.end])


class Jobs:
    def __init__(self, known: Callable[[], Mapping[int, Job]], on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self.known = known
        self.live: dict[int, LiveJob] = {}

    def adopt(self, process: Process, output: Output, command: str, key: str) -> Backgrounded:
        number = max([*self.known(), *self.live], default=0) + 1
        self.attach(number, process, output)
        return Backgrounded(number, command, key)

    def attach(self, number: int, process: Process, output: Output) -> None:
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
        """Take out the commands that have ended. Subagents are left to whoever started them."""
        known = self.known()
        ended = [n for n, job in self.live.items() if job.end.done() and not known[n].origin.agent]
        return {number: self.live.pop(number) for number in ended}

    async def kill_all(self) -> None:
        await asyncio.gather(*(job.kill() for job in self.live.values()))
