"""The process in which extension files run.

It serves one request at a time, in its main thread. So killing it costs one call, and whatever a
file opened as it loaded (a SQLite connection, say) is used from the thread that opened it.
"""

import contextlib
import contextvars
import os
import signal
import socket
import sys
import threading
from collections.abc import Awaitable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from redea.directors import contract as c
from redea.directors.hosting import consult
from redea.errors import RedeaError, UsageError
from redea.extensions import failures
from redea.extensions import messages as m
from redea.extensions.calling import perform
from redea.extensions.loading import Loaded

if TYPE_CHECKING:
    import asyncio


def main() -> None:
    channel = int(sys.argv.pop())
    _Worker(socket.socket(fileno=channel)).serve()


class _Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._input = channel, channel.makefile("rb")
        self._loaded: Loaded
        self._line: _Line | None = None
        self._runner: asyncio.Runner | None = None
        channel.set_inheritable(False)
        # A forked child that held it open would hide this process's death.
        os.register_at_fork(after_in_child=self._abandon)

    def _abandon(self) -> None:
        os.dup2(os.open(os.devnull, os.O_RDWR), self._channel.fileno(), inheritable=False)

    def serve(self) -> None:
        signal.signal(signal.SIGTERM, self._cancel)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        while data := self._input.readline():
            self._line = line = _Line(self)
            try:
                reply = _encoded(self._answer(msgspec.json.decode(data, type=m.Request), line))
            except (Exception, SystemExit) as error:
                reply = _encoded(m.Finished(failures.explain(error), "error"))
            line.close()
            self._channel.sendall(reply)

    def _cancel(self, number: int, frame: object) -> None:
        if self._line:
            self._line.cancel()

    def _answer(self, request: m.Request, line: "_Line") -> m.Reply:
        if isinstance(request, m.Load):
            self._loaded = Loaded(request)
            return self._loaded.catalog
        if isinstance(request, m.Invoke):
            kind = "tool" if request.role in ("plan", "run", "reconcile") else request.role
            return perform(self._loaded.functions[kind, request.name], request, line)
        if (director := self._loaded.classes().get(request.frame.name)) is None:
            raise UsageError(f"No extension file defines the Director {request.frame.name}.")
        return m.Ruled(line.settle(consult(director, request.frame, request.hook, _Turn(line))))

    def send(self, message: m.Aside) -> None:
        self._channel.sendall(_encoded(message))

    def receive(self) -> m.Answer:
        return msgspec.json.decode(self._input.readline(), type=m.Answer)

    @property
    def runner(self) -> "asyncio.Runner":
        """One loop for all calls, so that a client made in one works in the next."""
        import asyncio

        self._runner = self._runner or asyncio.Runner()
        return self._runner


def _encoded(message: m.Message) -> bytes:
    data = msgspec.json.encode(message)
    if len(data) >= m.LIMIT and isinstance(message, m.Finished) and message.text:
        text, keep = message.text, m.LIMIT // 16
        gap = f"\n[… {len(text) - 2 * keep:,} characters were not kept …]\n"
        message.text = text[:keep] + gap + text[-keep:]
        data = msgspec.json.encode(message)
    if len(data) >= m.LIMIT:
        raise RedeaError(f"It cannot send more than {m.LIMIT >> 20} MiB at once.")
    return data + b"\n"


class _Line:
    """One request's use of the channel. A thread that outlives the request loses it."""

    def __init__(self, worker: _Worker) -> None:
        self.cancelled = False
        self._worker, self._open = worker, True
        self._sending, self._asking = threading.Lock(), threading.Lock()
        self._task: asyncio.Task[Any] | None = None

    def close(self) -> None:
        with self._asking, self._sending:
            self._open, self.cancelled = False, True

    def cancel(self) -> None:
        self.cancelled = True
        if task := self._task:
            task.get_loop().call_soon_threadsafe(task.cancel)

    def tell(self, news: m.Aside) -> None:
        with self._sending:
            if self._open:
                self._worker.send(news)

    def ask(self, question: m.Remote | m.AskTurn) -> m.Answer:
        with self._asking:
            if not self._open:
                raise RedeaError("The call that started this thread has ended.")
            self.tell(question)
            return self._worker.receive()

    def remote(self, program: str) -> m.Answer:
        return self.ask(m.Remote(program))

    def settle(self, awaitable: Awaitable[Any]) -> Any:
        import asyncio

        async def tracked() -> Any:
            self._task = asyncio.current_task()
            with contextlib.suppress(asyncio.CancelledError):
                return await awaitable
            raise ConnectionAbortedError("it was cancelled")

        return self._worker.runner.run(tracked(), context=contextvars.copy_context())


class _Turn:
    """Each member is fetched as it is used, since running a check can change the others."""

    def __init__(self, line: _Line) -> None:
        self._line = line

    def _get(self, kind: Any, member: str, *arguments: str) -> Any:
        return msgspec.convert(self._line.ask(m.AskTurn(member, list(arguments))).value, kind)

    @property
    def prompt(self) -> str:
        return str(self._get(str, "prompt"))

    @property
    def answer(self) -> str:
        return str(self._get(str, "answer"))

    @property
    def steps(self) -> int:
        return int(self._get(int, "steps"))

    @property
    def changes(self) -> int:
        return int(self._get(int, "changes"))

    @property
    def todos(self) -> Sequence[tuple[str, str]]:
        return list(self._get(list[tuple[str, str]], "todos"))

    def recent(self) -> Iterator[Sequence[c.FinishedCall]]:
        back = 0
        while (calls := self._get(list[c.FinishedCall] | None, "recent", str(back))) is not None:
            yield calls
            back += 1

    async def run(self, command: str) -> c.CheckResult:
        ran: c.CheckResult = self._get(c.CheckResult, "run", command)
        return ran

    async def ask(self, question: str) -> str:
        return str(self._get(str, "ask", question))

    async def approve(self, summary: str, text: str) -> c.ApprovalAnswer:
        decision: c.ApprovalAnswer = self._get(c.ApprovalAnswer, "approve", summary, text)
        return decision
