"""All that the terminal can ask of wherever its sessions run.

Every argument and result is plain data that msgspec can carry as JSON. A method that cannot do
its work raises RedeaError, whose text the terminal shows.
"""

from collections.abc import AsyncIterator, Mapping
from typing import Literal, Protocol

from redea.inference.contract import Delta
from redea.session.commands import Command
from redea.session.events import Event
from redea.views.listing import Row
from redea.views.rewinds import Preview
from redea.views.standing import Status
from redea.views.stats import Stats

# A drawing of the branches, a patch, three tables, and the conversation as a document.
Report = Literal["tree", "diff", "permissions", "mcp", "settings", "markdown", "html"]
# Slash commands with what each does; settings with their descriptions; models; workspace paths.
Names = Literal["commands", "settings", "models", "files"]


class Link(Protocol):
    async def new(self) -> str:
        """Name a session. Every method takes the name, though nothing need be stored yet."""

    async def open(self, session: str) -> None:
        """Take up a stored session, and go on with a run that crashed or was left waiting."""

    async def leave(self, session: str) -> None:
        """The terminal has turned to another session."""

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> None:
        """Returns once the command is durable. `blobs` holds the bytes of a prompt's images."""

    def watch(self, session: str, after: int) -> AsyncIterator[Event | Delta]:
        """Every later event, without gap or repeat and for ever, with live deltas."""

    async def events(self, session: str, after: int) -> list[Event]:
        """The events so far on the present branch."""

    async def standing(self, session: str) -> Status:
        """Asked after each burst of events, and a few times a second while the session is busy."""

    async def stats(self, session: str) -> Stats: ...

    async def report(self, session: str, topic: Report) -> str: ...

    async def names(self, session: str, kind: Names) -> dict[str, str]:
        """What completion offers, each with a description that may be empty."""

    async def sessions(self) -> list[Row]:
        """Those that the user may want to resume, the latest first."""

    async def rewind(
        self, session: str, to: int, *, conversation: bool, files: bool, preview: bool
    ) -> Preview: ...

    async def fork(self, session: str) -> str: ...
