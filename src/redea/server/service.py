"""What all requests share."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator

from msgspec.structs import replace

from redea.engine.world import Services
from redea.errors import UsageError
from redea.server.ceiling import Ceiling
from redea.server.host import ServerHost
from redea.server.records import Records
from redea.server.streams import Streams
from redea.session.events import ApprovalRequested, Event
from redea.session.limits import window
from redea.settings.declare import Settings
from redea.terminal.local import LocalLink
from redea.text import one_line
from redea.views.listing import Row, row
from redea.views.standing import Status, progress

_PAGE = 128


class Service:
    def __init__(self, services: Services, ceiling: Ceiling, records: Records, idle: float) -> None:
        self.services, self.ceiling, self.records = services, ceiling, records
        self.host = ServerHost(services, ceiling, records, idle)
        self.link = LocalLink(self.host)
        self.streams = Streams(self.host, records)
        self.responses: Counter[int] = Counter()
        self.rewinding: set[str] = set()
        self._rows: list[Row] = []
        self._rows_until = 0.0

    async def rows(self) -> list[Row]:
        """Every session. However many clients ask, this takes a twentieth of the time at most."""
        if (began := time.monotonic()) >= self._rows_until:
            held, rows = set(self.host.held), []
            for listing in await self.services.store.sessions():
                found = row(listing.id, listing.first, listing.last, listing.owner)
                asks = isinstance(listing.last[-1], ApprovalRequested)
                if listing.id in held:
                    asks = bool((await self.host.folded(listing.id)).state.approvals)
                status = "waiting" if asks and found.status == "running" else found.status
                rows.append(replace(found, status=status, prompt=one_line(found.prompt, 200)))
            self._rows, self._rows_until = rows, began + 20 * (time.monotonic() - began)
        return self._rows

    async def standing(self, session: str) -> Status:
        try:
            return await self.link.standing(session)
        except UsageError:  # its folder or its provider is gone, but it can still be read
            folded = await self.host.folded(session)
        state, epoch = folded.state, folded.state.epoch
        model, mode, backend = (epoch.model, epoch.mode, epoch.backend) if epoch else ("", "", "")
        busy = state.running and await self.services.store.owner(session) is not None
        size = window(state, Settings())
        plain = Status(state.workspace, model, mode, False, backend, size, busy)
        return replace(plain, **progress(state, folded.ledger))

    def forget_rows(self) -> None:
        self._rows_until = 0.0

    async def events(self, session: str, after: int = 0) -> AsyncIterator[Event]:
        """A long log is read in turns, so that runs go on meanwhile."""
        while page := await self.services.store.read(session, after, _PAGE):
            for event in page:
                yield event
            after = page[-1].seq
            await asyncio.sleep(0)
