"""Hands a session's events to any number of watchers, none of which can slow the session down."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from redea.inference.contract import Delta
from redea.journal.contract import Store, StoreError, events
from redea.session.events import Event
from redea.views.live import LiveText

_BACKLOG = 2000  # items; a watcher that falls further behind reads its events from the store
_RETRY_AFTER = 0.5  # seconds


class _Queue:
    def __init__(self) -> None:
        self.items: deque[Event | Delta] = deque(maxlen=_BACKLOG)
        self.ready = asyncio.Event()


class _Broadcast:
    """The `Observer` of a session's log."""

    def __init__(
        self, queues: dict[str, set[_Queue]], live: dict[str, LiveText], session: str
    ) -> None:
        self._queues, self._live, self._session = queues, live, session

    def event(self, event: Event | Delta) -> None:
        if isinstance(event, Delta) or self._session in self._live:
            self._live.setdefault(self._session, LiveText()).add(event)
        for queue in self._queues.get(self._session, ()):
            queue.items.append(event)
            queue.ready.set()

    def delta(self, delta: Delta) -> None:
        self.event(delta)


class Watchers:
    """Events come straight from the log if this process owns the session, or else by polling."""

    def __init__(self, store: Store, is_owned_here: Callable[[str], bool]) -> None:
        self._store, self._is_owned_here = store, is_owned_here
        self._queues: dict[str, set[_Queue]] = {}
        self._live: dict[str, LiveText] = {}
        self._pollers: dict[str, asyncio.Task[None]] = {}
        self._released = asyncio.Event()

    def observer(self, session: str) -> _Broadcast:
        return _Broadcast(self._queues, self._live, session)

    def live_text(self, session: str) -> list[Delta]:
        """The live text so far that no event has replaced, in one piece for each kind and call."""
        return list(self._live[session].deltas()) if session in self._live else []

    async def announce(self, session: str, head: int) -> None:
        """Tell the watchers that another process has written up to this event.

        Only that event is sent. `watch` sees the gap in `seq`, and reads the rest from the store.
        """
        if head and session in self._queues:
            self.observer(session).event((await self._store.read(session, head - 1, 1))[0])

    def released(self, session: str) -> None:
        """Note that this process has let go of a session, which another may now write."""
        self._live.pop(session, None)
        self._released.set()  # wakes the pollers that wait now, and no later ones
        self._released.clear()

    async def watch(
        self, session: str, after: int, until: asyncio.Future[int] | None = None
    ) -> AsyncGenerator[Event | Delta]:
        """Yield each event after this `seq`, and live text.

        If a reply or a command is under way in this process, its `live_text` comes first.
        It ends once the future `until` gives the last `seq` to yield. Without that it never ends.
        """
        queue = _Queue()
        queue.items.extend(self.live_text(session))
        self._queues.setdefault(session, set()).add(queue)
        if until:
            until.add_done_callback(lambda _: queue.ready.set())
        try:
            async for stored in events(self._store, session, after):
                after = stored.seq
                yield stored
            if session not in self._pollers:
                self._pollers[session] = asyncio.create_task(self._poll(session, after))
            _drop_through(queue.items, after)
            while queue.items or not (until and until.done()):
                if not queue.items:
                    queue.ready.clear()
                    await queue.ready.wait()
                elif isinstance(item := queue.items.popleft(), Delta):
                    yield item
                elif item.seq > after:
                    async for missed in self._between(session, after, item.seq):
                        yield missed
                    after = item.seq
                    yield item
            async for missed in self._between(session, after, until.result() + 1):
                yield missed
        finally:
            self._queues[session].discard(queue)
            if not self._queues[session]:
                del self._queues[session]
                if poller := self._pollers.pop(session, None):
                    poller.cancel()

    async def _between(self, session: str, after: int, before: int) -> AsyncIterator[Event]:
        if before > after + 1:
            async for event in events(self._store, session, after):
                if event.seq >= before:
                    break
                yield event

    async def _poll(self, session: str, after: int) -> None:
        """Read for all of a session's watchers, whenever another process may be writing it."""
        while self._pollers.get(session) is asyncio.current_task():
            if self._is_owned_here(session):
                await self._released.wait()
                continue
            try:
                if (head := await self._store.head(session)) > after:
                    await self.announce(session, head)
                    after = head
                await self._store.wait_for_events(session, after)
            except StoreError:  # watchers outlast an outage of the store
                await asyncio.sleep(_RETRY_AFTER)


def _drop_through(items: deque[Event | Delta], seq: int) -> None:
    """Drop the events up to `seq`, and the live text that came before them."""
    seen = [n for n, item in enumerate(items) if not isinstance(item, Delta) and item.seq <= seq]
    for _ in range(seen[-1] + 1 if seen else 0):
        items.popleft()
