"""The interface through which a front end uses sessions, whether they are local or on a server.

Every argument and result is plain data that can travel as JSON. A method that cannot do its work
raises RedeaError, with a message that can be shown as it is.
"""

import os
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal, Protocol

from msgspec import Struct

from redea.config.paths import local_user
from redea.inference.contract import Delta
from redea.session.commands import Command, Compact, Slash, Withdraw
from redea.session.events import Event
from redea.views.merges import MergeReport, MergeRequest
from redea.views.model_input import CompactionView, ModelRequest
from redea.views.rewinds import Preview, RewindRequest
from redea.views.stats import Stats
from redea.views.status import Row, Status

# A drawing of the branches, a patch, three tables, and the conversation as a document.
Report = Literal["tree", "diff", "permissions", "mcp", "settings", "markdown", "html"]
# Slash commands with what each does; settings with their descriptions; models; workspace paths;
# the rules that approvals have allowed, with where each holds.
Names = Literal["commands", "settings", "models", "files", "grants"]

NOT_BEGUN = "Nothing has happened in this session yet."
_SLASH = r"(?s)/([\w:.-]+)(?:\s+(.*))?"


class Forked(Struct):
    id: str
    warnings: list[str]


class Client(Protocol):
    async def new(self) -> str:
        """Name a new session. It is a draft, and is stored once it is given something to do."""

    async def open(self, session: str) -> None:
        """Get a stored session ready for commands. This asks for no run."""

    async def leave(self, session: str) -> None:
        """Let go of a session that the front end no longer shows."""

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes] = {}) -> None:
        """Send a command, and start a run if it calls for one. Returns once it is durable.

        `blobs` holds the bytes of a prompt's images.
        """

    async def withdraw(self, session: str, command: Withdraw) -> None:
        """Take back a waiting message. If this returns, the model never gets it."""

    async def output(self, session: str, seq: int) -> str | None:
        """All the output of the call or job whose end is this event."""

    async def job_output(self, session: str, job: int | None) -> str:
        """All the output so far of a job, or else of the command that runs in the foreground."""

    async def request(self, session: str, seq: int | None) -> ModelRequest:
        """The request that led to this reply, by default the latest."""

    async def compaction(self, session: str, seq: int) -> CompactionView:
        """What the compaction with this `seq` took from the model, and what it gave instead."""

    def watch(self, session: str, after: int) -> AsyncGenerator[Event | Delta]:
        """Yield each event after this `seq`, without gap or repeat and for ever, and live text."""

    async def events(self, session: str, after: int = 0) -> list[Event]:
        """The events so far on the present branch."""

    async def status(self, session: str) -> Status: ...

    async def stats(self, session: str) -> Stats: ...

    async def report(self, session: str, topic: Report) -> str: ...

    async def names(self, session: str, kind: Names) -> dict[str, str]:
        """The words that completion offers, each with a description that may be empty."""

    async def save_setting(self, session: str, key: str, text: str, *, project: bool) -> list[str]:
        """Write a value, as typed, to the user's or the project's file. Returns what to say."""

    async def recent_sessions(self) -> list[Row]:
        """The sessions that the user may want to resume, the latest first."""

    async def rewind(self, session: str, request: RewindRequest, *, preview: bool) -> Preview:
        """Go back to an earlier event. With `preview`, only say what that would do."""

    async def fork(self, session: str, seq: int | None, *, isolate: bool) -> Forked:
        """Start a session from an event, by default the latest, perhaps with its own files."""

    async def merge(self, session: str, request: MergeRequest, *, preview: bool) -> MergeReport:
        """Merge an isolated session into its real folder, or an attempt into its parent's files."""


def envelope() -> dict[str, Any]:
    """The `id` and `actor` for a new command from this process's user."""
    return {"id": os.urandom(8).hex(), "actor": local_user()}


def split_slash(text: str) -> tuple[str, str] | None:
    """The name and the argument of a message such as `/review the parser`, if it is one."""
    found = re.fullmatch(_SLASH, text)
    return found and (found[1], (found[2] or "").strip())


def slash_command(name: str, argument: str) -> Compact | Slash:
    """The command to send for a slash command that the session carries out."""
    if name != "compact":
        return Slash(name, argument, **envelope())
    if undo := re.fullmatch(r"undo(?:\s+([0-9]{1,9}))?", argument):
        return Compact("", True, int(undo[1] or 0), **envelope())
    return Compact(argument, **envelope())
