"""Handing a session's events to any number of watchers, none of whom can slow it down."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable

from redea.inference.contract import Delta
from redea.journal.contract import Store, events
from redea.session.events import Event

_BACKLOG = 2000


class _Watcher:
    def __init__(self) -> None:
        # What overflows is lost from here only: events are read again from the store.
        self.items: deque[Event | Delta] = deque(maxlen=_BACKLOG)
        self.ready = asyncio.Event()


class _Channel:
    def __init__(self, watchers: dict[str, set[_Watcher]], session: str) -> None:
        self._watchers, self._session = watchers, session

    def event(self, event: Event | Delta) -> None:
        for watcher in self._watchers.get(self._session, ()):
            watcher.items.append(event)
            watcher.ready.set()

    def delta(self, delta: Delta) -> None:
        self.event(delta)


class Hub:
    def __init__(self, store: Store, is_local: Callable[[str], bool]) -> None:
        self._store, self._is_local = store, is_local
        self._watchers: dict[str, set[_Watcher]] = {}
        self._pollers: dict[str, asyncio.Task[None]] = {}
        self._released = asyncio.Event()

    async def announce(self, session: str, head: int) -> None:
        """Another process wrote up to here. Each watcher then reads that far at its own pace."""
        if head and session in self._watchers:
            self.observer(session).event((await self._store.read(session, head - 1, 1))[0])

    def released(self) -> None:
        """This process has let go of a session, so another may now write it."""
        self._released.set()
        self._released.clear()

    def observer(self, session: str) -> _Channel:
        return _Channel(self._watchers, session)

    async def watch(self, session: str, after: int) -> AsyncIterator[Event | Delta]:
        watcher = _Watcher()
        self._watchers.setdefault(session, set()).add(watcher)
        try:
            async for stored in events(self._store, session, after):
                after = stored.seq
                yield stored
            if session not in self._pollers:
                self._pollers[session] = asyncio.create_task(self._poll(session, after))
            # Deltas that came before the newest event read above belong to the past.
            stale = [
                i
                for i, x in enumerate(watcher.items)
                if not isinstance(x, Delta) and x.seq <= after
            ]
            for _ in range(stale[-1] + 1 if stale else 0):
                watcher.items.popleft()
            while True:
                while not watcher.items:
                    watcher.ready.clear()
                    await watcher.ready.wait()
                item = watcher.items.popleft()
                if isinstance(item, Delta):
                    yield item
                    continue
                if item.seq > after + 1:
                    async for missed in events(self._store, session, after):
                        if missed.seq >= item.seq:
                            break
                        yield missed
                if item.seq > after:
                    after = item.seq
                    yield item
        finally:
            self._watchers[session].discard(watcher)
            if not self._watchers[session]:
                del self._watchers[session]
                if poller := self._pollers.pop(session, None):
                    poller.cancel()

    async def _poll(self, session: str, after: int) -> None:
        """One reader for all of a session's watchers, while some other process may write it."""
        while True:
            if self._is_local(session):
                await self._released.wait()
                continue
            if (head := await self._store.head(session)) > after:
                after = head
                await self.announce(session, head)
            await self._store.await_events(session, after)
