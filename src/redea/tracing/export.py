"""Reads the logs of a session and its subagents, and hands their spans to the collector.

The log is the queue. A bookmark moves on once the collector has a batch, so whatever a crash or an
outage held back is sent by the session's next run, and nothing piles up in memory meanwhile.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import Mapping

import msgspec

from redea.journal.contract import Store
from redea.session.changes import digest_of
from redea.session.events import Event, RunStarted, SessionStarted
from redea.settings.declare import Settings
from redea.tracing.collector import Collector, NotRetryable
from redea.tracing.settings import CONTENT, collector_url
from redea.tracing.spans import Bookmark, Span, SpanBuilder

_BATCH_SECONDS = 1.0
_MAX_RETRY_PAUSE_SECONDS = 30.0
_CLOSE_SECONDS = 1.5
_CLOSE_SECONDS_AFTER_FAILURE = 0.25
_BATCH_EVENTS = 256
_BATCH_EVENTS_WITH_CONTENT = 32


class Tracer:
    """Exports a session and its subagents in the background. With no collector it does nothing."""

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], store: Store, session: str
    ) -> None:
        self._store, self._session, self._content = store, session, settings[CONTENT]
        self._collector = Collector(collector_url(settings, environ), environ)
        self._exporter: _SessionExporter | None = None
        self._has_work, self._closing = asyncio.Event(), asyncio.Event()
        self._failure = ""  # why the latest attempt failed, if it did
        self._waits_for_next_run = False
        self._task = asyncio.create_task(self._keep_sending()) if self._collector.url else None

    def event(self, event: Event) -> None:
        """Note that the log has grown. Call this once the event is durable."""
        if isinstance(event, RunStarted):
            self._waits_for_next_run = False
        self._has_work.set()

    async def close(self) -> None:
        """Send what is left, if that takes only a moment. The store must still be open."""
        task, self._task = self._task, None
        if task is None:
            return
        try:
            await self._collector.load_protobuf()  # first, so that it does not use up the time
            self._closing.set()
            self._has_work.set()
            seconds = _CLOSE_SECONDS_AFTER_FAILURE if self._failure else _CLOSE_SECONDS
            await asyncio.wait([task], timeout=seconds)
            if not task.done():
                self._failure = self._failure or "The collector was too slow."
        finally:
            task.cancel()
            await asyncio.wait([task])
            await self._collector.close()
        warn = logging.getLogger("redea").warning
        if self._failure:
            warn("The trace is incomplete until this session runs again. %s", self._failure)
        for remark in self._collector.remarks.values():
            warn("%s", remark)

    async def _keep_sending(self) -> None:
        pause, is_last = _BATCH_SECONDS, False
        while not is_last:
            await self._has_work.wait()
            delay = pause + self._collector.seconds_to_wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), delay)
            self._has_work.clear()
            is_last = self._closing.is_set()
            if self._waits_for_next_run or (is_last and self._collector.seconds_to_wait()):
                continue
            try:
                await self._catch_up()
                pause, self._failure = _BATCH_SECONDS, ""
            except NotRetryable as error:
                self._failure, self._waits_for_next_run = str(error), True
            except Exception as error:  # whatever it is, it must not end the run
                # At random, so that many workers do not all come back at once.
                pause = min(pause * 2, _MAX_RETRY_PAUSE_SECONDS) * random.uniform(0.75, 1)
                self._failure = str(error) or repr(error)
                self._has_work.set()

    async def _catch_up(self) -> None:
        if self._exporter is None:
            if not (page := await self._store.read(self._session, 0, 1)):
                return
            if isinstance(page[0], SessionStarted) and page[0].parent_call:
                return  # a subagent is exported by its parent's tracer
            await self._collector.load_protobuf()
            start = Bookmark(self._session)
            self._exporter = _SessionExporter(self._store, page[0], start, self._content)
        await self._exporter.catch_up(self._collector)


def bookmark_key(session: str, first: Event) -> str:
    """Return the key of a bookmark's spool. The nonce tells apart two sessions of one name."""
    return digest_of(f"trace {session} {getattr(first, 'nonce', '')}".encode())[:32]


class _SessionExporter:
    """Sends one log's spans from its stored bookmark on, and then those of its subagents."""

    def __init__(self, store: Store, first: Event, start: Bookmark, content: bool) -> None:
        self._store, self._content = store, content
        self._spool = store.spools.open(bookmark_key(start.session, first))
        with contextlib.suppress(msgspec.DecodeError):
            start = msgspec.json.decode(self._spool.read(), type=Bookmark)
        self._bookmark, self._builder = start, SpanBuilder(start, content=content)
        self._unsent: list[Span] = []
        self._children: dict[str, _SessionExporter] = {}

    async def catch_up(self, collector: Collector) -> bool:
        """Send all that is new. Returns whether the session and its subagents have finished."""
        at, store = self._bookmark, self._store
        size = _BATCH_EVENTS_WITH_CONTENT if self._content else _BATCH_EVENTS
        await self._send(collector)  # what an earlier attempt could not
        while page := await store.read(at.session, at.seq, size):
            self._unsent += filter(None, map(self._builder.add, page))
            await self._send(collector)
        for name in list(at.children):
            if name not in self._children and (page := await store.read(name, 0, 1)):
                start = Bookmark(name, at.trace)
                self._children[name] = _SessionExporter(store, page[0], start, self._content)
            if name in self._children and await self._children[name].catch_up(collector):
                at.children.remove(name)
                del self._children[name]
        return at.outcome in ("done", "failed") and not at.children

    async def _send(self, collector: Collector) -> None:
        if self._unsent:
            await collector.send(self._unsent)
            self._unsent = []
            self._spool.replace(msgspec.json.encode(self._bookmark))
