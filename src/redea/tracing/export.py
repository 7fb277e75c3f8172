"""Following a session's log, and its subagents', and sending their spans to a collector.

The log is the queue. A bookmark moves on once the collector has a batch, so whatever a crash or an
outage held back is sent by the session's next run, and nothing piles up in memory meanwhile.
"""

import asyncio
import contextlib
import logging

import msgspec

from redea.journal.contract import Store
from redea.session.events import Event, SessionStarted
from redea.session.files import digest_of
from redea.tracing.otlp import Collector, Rejected
from redea.tracing.spans import Position, Span, Spans

_INTERVAL = 1.0  # seconds between batches
_LONGEST_PAUSE = 30.0
_LEAVING = 1.5
_LEAVING_A_FAILURE = 0.25
_PAGE = 256
_PAGE_WITH_CONTENT = 32


class _Follower:
    def __init__(self, store: Store, first: Event, position: Position, *, content: bool) -> None:
        self._store, self._content = store, content
        name = f"trace {position.session} {getattr(first, 'nonce', '')}"
        self._bookmark = store.spools.open(digest_of(name.encode())[:32])
        with contextlib.suppress(msgspec.DecodeError):
            position = msgspec.json.decode(self._bookmark.read(), type=Position)
        self._spans = Spans(position, content=content)
        self._unsent: list[Span] = []
        self._children: dict[str, _Follower] = {}
        self.refusal = ""

    @property
    def finished(self) -> bool:
        return self._spans.at.outcome in ("done", "failed") and not self._spans.at.children

    async def catch_up(self, collector: Collector) -> None:
        at = self._spans.at
        size = _PAGE_WITH_CONTENT if self._content else _PAGE
        await self._send(collector)
        while page := await self._store.read(at.session, at.seq, size):
            self._unsent += [span for event in page for span in self._spans.take(event)]
            await self._send(collector)
        for name in list(at.children):
            if child := await self._child(name):
                await child.catch_up(collector)
                self.refusal = self.refusal or child.refusal
                if child.finished:
                    at.children.remove(name)
                    del self._children[name]

    async def _send(self, collector: Collector) -> None:
        if not self._unsent:
            return
        try:
            await collector.send(self._unsent)
        except Rejected as error:  # one bad batch must not hold up the rest
            self.refusal = str(error)
        self._unsent = []
        self._bookmark.replace(msgspec.json.encode(self._spans.at))

    async def _child(self, name: str) -> "_Follower | None":
        if name not in self._children and (first := await self._store.read(name, 0, 1)):
            position = Position(name, self._spans.at.trace)
            self._children[name] = _Follower(self._store, first[0], position, content=self._content)
        return self._children.get(name)


class Exporter:
    def __init__(self, store: Store, session: str, collector: Collector, *, content: bool) -> None:
        self._store, self._session, self._collector = store, session, collector
        self._content = content
        self._follower: _Follower | None = None
        self._news, self._closing = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = asyncio.create_task(self._keep_sending())
        self._problem = ""

    def event(self, event: Event) -> None:
        self._news.set()

    async def _keep_sending(self) -> None:
        pause, last = _INTERVAL, False
        while not last:
            await self._news.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), pause)
            self._news.clear()
            last = self._closing.is_set()
            try:
                await self._catch_up()
                pause, self._problem = _INTERVAL, ""
            except Exception as error:  # whatever it is, it must not end the run
                pause, self._problem = min(pause * 2, _LONGEST_PAUSE), str(error) or repr(error)
                self._news.set()

    async def _catch_up(self) -> None:
        if self._follower is None:
            if not (page := await self._store.read(self._session, 0, 1)):
                return
            if isinstance(page[0], SessionStarted) and page[0].parent_call:
                return
            await self._collector.prepare()
            position = Position(self._session)
            self._follower = _Follower(self._store, page[0], position, content=self._content)
        await self._follower.catch_up(self._collector)

    async def close(self) -> None:
        task, self._task = self._task, None
        if task is None:
            return
        try:
            await self._collector.prepare()  # a busy machine must not spend the collector's time
            self._closing.set()
            self._news.set()
            await asyncio.wait([task], timeout=_LEAVING_A_FAILURE if self._problem else _LEAVING)
            if not task.done():
                self._problem = self._problem or "The collector was too slow."
        finally:
            task.cancel()
            await asyncio.wait([task])
            await self._collector.close()
        warn = logging.getLogger("redea").warning
        if self._problem:
            warn("The trace is incomplete until this session runs again. %s", self._problem)
        elif self._follower and self._follower.refusal:
            warn("Part of the trace was refused. %s", self._follower.refusal)
