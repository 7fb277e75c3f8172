"""A command's output: redacted as it arrives, capped at both ends, and mirrored on disk."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from redea.journal.contract import Spool

if TYPE_CHECKING:
    from redea.policy.redaction import Redactor

HEAD = 1 << 18
TAIL = 3 * HEAD
_SHOWN = 2000  # of each piece, for those who watch
_SPOOL = 4 * (HEAD + TAIL)
_ESCAPES = r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][0-~]|[=>78])"


def readable(data: bytes) -> str:
    """Text as a terminal would have left it: no colours, and each progress bar's last state."""
    text = data.decode(errors="replace").replace("\0", "\ufffd")
    if "\x1b" in text:
        text = re.sub(_ESCAPES, "", text)
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return text


class Output:
    def __init__(self, redactor: "Redactor", spool: Spool, show: Callable[[bytes], None]) -> None:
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
        return readable(self.since(start))

    def discard(self) -> None:
        self._spool.discard()
