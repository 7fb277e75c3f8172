"""The server's host. It keeps sessions under the ceiling, and notes which runs are its own."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from redea.engine.folding import Folded
from redea.engine.host import Host
from redea.engine.log import Log
from redea.engine.opening import Options
from redea.engine.supervisor import STOPPED
from redea.engine.world import Services
from redea.errors import RedeaError
from redea.journal.contract import Owned, events
from redea.server.ceiling import Ceiling
from redea.server.records import Records
from redea.session import events as e
from redea.session.commands import Prompt
from redea.settings.layers import Layer


class ServerHost(Host):
    def __init__(self, services: Services, ceiling: Ceiling, records: Records, idle: float) -> None:
        super().__init__(services, replace(ceiling.options, patience=idle), linger=idle)
        self._ceiling, self._records = ceiling, records
        self._wishes: dict[str, Mapping[str, Any]] = {}
        self._looked_at: dict[str, Folded] = {}
        self.draining = False

    async def folded(self, session: str) -> Folded:
        """A page asks for several views at once, and they share one reading of the log."""
        if session in self.held:
            return await super().folded(session)
        known = self._looked_at.get(session)
        if known is None or known.ledger.seq != await self.services.store.head(session):
            known = await super().folded(session)
            if session not in self.held:  # or it could be the owner's, which changes in place
                self._looked_at[session] = known
                asyncio.get_running_loop().call_later(1, self._looked_at.pop, session, None)
        return known

    def options_for(self, log: Log) -> Options:
        if log.ledger.seq:
            return replace(self.options, layers=[self._ceiling.narrowing(log.state.settings)])
        wished = Layer("`settings`", self._wishes.get(log.session, {}))
        return replace(self.options, layers=[*self.options.layers, wished])

    @contextlib.contextmanager
    def running(self, log: Log) -> Iterator[None]:
        self._records.begin_run(log.session, self._ceiling.workspace, log.ledger.seq)
        yield
        # A run that fails on the store, or that the server stops, goes on after a restart.
        if not (self.draining and _was_stopped(log.state.ended)):
            self._records.end_run(log.session)

    async def create(
        self, session: str, prompt: Prompt, blobs: Mapping[str, bytes], settings: Mapping[str, Any]
    ) -> None:
        self._wishes[session] = settings
        try:
            await self.start(session, prompt, blobs)
        finally:
            self._wishes.pop(session, None)

    async def recover(self) -> list[str]:
        """Go on with the runs that the last server left unfinished. Returns what to report."""
        news = []
        for session, after in self._records.runs(self._ceiling.workspace).items():
            try:
                if await self._is_ours(session, after):
                    await self.resume(session)
                    news.append(f"Going on with session {session}.")
                else:
                    self._records.end_run(session)
            except Owned:
                continue  # another server has it, or a terminal, which the next start will see
            except RedeaError as error:
                news.append(f"Cannot go on with session {session}: {error}")
        return news

    async def _is_ours(self, session: str, after: int) -> bool:
        """Whether the run is unfinished, and nobody else has taken the session up since."""
        store, runs, previous = self.services.store, 0, None
        if not await store.head(session):
            return False
        async for event in events(store, session, after):
            queued = isinstance(previous, e.RunEnded) and previous.outcome == "done"
            runs += isinstance(event, e.RunStarted) and not queued
            if runs > 1 or isinstance(event, e.Rewound | e.Forked):
                return False
            previous = event
        state = (await self.folded(session)).state
        unbegun = not runs and bool(await store.inbox(session))
        return state.running or unbegun or _was_stopped(state.ended)

    async def drain(self) -> None:
        """Take no new step, and give those under way `run.grace` seconds."""
        self.draining = True
        await self.close(None)


def _was_stopped(ended: e.RunEnded | None) -> bool:
    return ended is not None and ended.text == STOPPED.text
