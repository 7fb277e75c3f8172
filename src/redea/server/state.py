"""What all of a server's requests share, and the runs that it takes up when it starts."""

import time
from collections import Counter

from msgspec.structs import replace

from redea.config.ceiling import ServerCeiling
from redea.errors import RedeaError
from redea.journal.contract import SessionOwned
from redea.server.streams import Streams
from redea.server.tokens import TokenStore
from redea.service.batches import Batches
from redea.service.interactive import InteractiveClient
from redea.service.manager import Start
from redea.session import events as e
from redea.views.status import Row, Status

_SEARCHED = 2000  # characters of a session's first prompt


class ServerState:
    def __init__(
        self, client: InteractiveClient, ceiling: ServerCeiling, tokens: TokenStore
    ) -> None:
        self.client, self.ceiling, self.tokens = client, ceiling, tokens
        self.streams, self.batches = Streams(client, tokens), Batches(client)
        self.responses: Counter[int] = Counter()  # by status
        self.rewinding: set[str] = set()  # sessions that take no commands for the moment
        self.draining = False
        self._rows: list[Row] = []
        self._rows_until = 0.0

    async def rows(self) -> list[Row]:
        """Every session.

        Pages poll this, so it is cached for twenty times as long as it took to make.
        """
        if (began := time.monotonic()) >= self._rows_until:
            rows = await self.client.sessions(subagents=True)
            self._rows = [replace(row, prompt=row.prompt[:_SEARCHED]) for row in rows]
            self._rows_until = began + 20 * (time.monotonic() - began)
        return self._rows

    def may_drive(self, status: Status) -> bool:
        """Whether a session is one that this server's clients may change, and not only watch."""
        return not status.parent and (status.remote or status.workspace == self.ceiling.workspace)

    async def check_authority(self, status: Status, session: str) -> None:
        """Raise if a session could do more than this server's settings allow.

        If this server will run it, its settings are lowered to the server's, so only those that
        cannot be lowered are refused. If another process runs it, any wider setting is.
        """
        client = self.client
        recorded = await client.recorded_settings(session)
        if session in client.owned_sessions or not (status.remote or await client.owner(session)):
            self.ceiling.lowering(recorded)
        else:
            self.ceiling.check_session(recorded)

    def forget_rows(self) -> None:
        self._rows_until = 0.0

    async def recover(self) -> list[str]:
        """Go on with the runs that the last server left unfinished. Returns what to report."""
        workspace, reports = self.ceiling.workspace, []
        sessions = await self.client.supervised_sessions(workspace)
        for session, after in self.tokens.take_format_1_runs(workspace).items():
            if await self._is_untouched(session, after):
                sessions.append(session)
        for session in sessions:
            try:
                await self.client.start(session, Start())
                reports.append(f"Going on with session {session}.")
            except SessionOwned:
                continue  # another server or a terminal has it
            except RedeaError as error:
                reports.append(f"Cannot go on with session {session}: {error}")
        return reports

    async def _is_untouched(self, session: str, after: int) -> bool:
        """Whether the run that began after this event is unfinished, and nobody has taken it up."""
        later = [event async for event in self.client.all_events(session, after)]
        starts = sum(isinstance(event, e.RunStarted | e.Rewound | e.Forked) for event in later)
        done = sum(isinstance(event, e.RunEnded) and event.outcome == "done" for event in later)
        return starts == done + 1

    async def drain(self) -> None:
        """Take no new step, and give those under way `run.grace` seconds."""
        self.draining = True
        await self.client.close(graceful=True)
