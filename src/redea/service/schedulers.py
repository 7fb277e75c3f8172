"""Who runs a session: this process, or the workers of a fleet.

What differs between the two is here, or follows from `Scheduler.remote`. Workers find their work in
the store's inboxes, so a client that can reach the store can steer the fleet, and needs no
connection to it.
"""

from collections.abc import Mapping
from typing import Protocol

from redea import __version__
from redea.config.loading import from_layers
from redea.engine.log import acquire_log
from redea.engine.services import Services
from redea.engine.workspaces.copies import stored_workspace
from redea.engine.workspaces.places import FromJournal, Workspace
from redea.engine.workspaces.rebuilding import FileHistory
from redea.errors import UsageError
from redea.journal.contract import SessionOwned, Store
from redea.policy.settings import without_void_rules
from redea.service.client import envelope
from redea.service.manager import SessionManager, Start
from redea.session import events as e
from redea.session.commands import Approve, Command, Resume
from redea.session.messages import Json
from redea.session.state import State
from redea.settings.declare import Settings
from redea.settings.layers import Layer


class Scheduler(Protocol):
    remote: bool  # the fleet's workers run the session, and resume it by themselves

    async def start(self, session: str, start: Start) -> None:
        """Have the session run, with this prompt and these settings."""

    def check(self, command: Command) -> None:
        """Refuse a command that makes no sense where the session runs."""

    async def wake(self, session: str) -> bool:
        """See that the inbox is read. False if that was left to another process that owns it."""

    def settings(self, state: State) -> Settings:
        """The session's settings, as far as they are known here."""

    def workspace(self, session: str, state: State) -> Workspace:
        """The files that a rewind or a merge acts on."""

    def check_fork(self, session: str, folder: str | None) -> None:
        """Refuse a fork that would have no files."""

    async def notes_on_result(self, session: str, ended: e.RunEnded) -> list[str]:
        """What the user must know about a finished run because of where it ran."""


async def scheduler_for(manager: SessionManager, session: str) -> Scheduler:
    if await is_task(manager.services.store, session):
        return FleetScheduler(manager)
    return LocalScheduler(manager)


async def is_task(store: Store, session: str) -> bool:
    """Whether a session was submitted to the fleet, which its second event says."""
    return any(isinstance(event, e.Submitted) for event in await store.read(session, 1, 1))


class LocalScheduler:
    """Runs the session in this process, unless another owns it."""

    remote = False

    def __init__(self, manager: SessionManager) -> None:
        self._manager = manager

    async def start(self, session: str, start: Start) -> None:
        await self._manager.start(session, start)

    def check(self, command: Command) -> None:
        """Every command can be carried out here."""

    async def wake(self, session: str) -> bool:
        try:
            await self._manager.wake(session)
        except SessionOwned:
            return False
        return True

    def settings(self, state: State) -> Settings:
        return self._manager.settings(state, ())

    def workspace(self, session: str, state: State) -> Workspace:
        return stored_workspace(self._manager.services, session, state, self.settings(state))

    def check_fork(self, session: str, folder: str | None) -> None:
        """Without a folder, the fork shares its source's or gets a copy."""

    async def notes_on_result(self, session: str, ended: e.RunEnded) -> list[str]:
        return []


class FleetScheduler:
    """A worker makes the run, once it finds a `Resume` or other work in the inbox."""

    remote = True

    def __init__(self, manager: SessionManager) -> None:
        self._manager, self._services = manager, manager.services

    async def start(self, session: str, start: Start) -> None:
        if start.workspace:
            raise UsageError(
                f"Session {session} runs on the fleet. To work here: redea fork -C DIR."
            )
        store, folded = self._services.store, await self._manager.folded(session)
        if prompt := start.prompt_for(folded.ledger):
            await store.send(session, self._services.redacted(session, prompt), start.blobs)
        if start.values or start.wants_run(folded.state, folded.ledger):
            await store.send(session, Resume(start.values, **envelope()), {})

    def check(self, command: Command) -> None:
        if isinstance(command, Approve) and command.scope == "always":
            raise UsageError(
                "The workers' settings decide what later tasks may do. Use the scope `session`."
            )

    async def wake(self, session: str) -> bool:
        return True  # the workers watch every inbox

    def settings(self, state: State) -> Settings:
        """The recorded ones alone, since this machine's files and keys have no say."""
        recorded, _ = without_void_rules(state.settings or state.requested_settings)
        return from_layers(Layer("the session", recorded, "other"))

    def workspace(self, session: str, state: State) -> Workspace:
        return FromJournal(self._services)

    def check_fork(self, session: str, folder: str | None) -> None:
        if not folder:
            raise UsageError(
                f"Session {session} runs on the fleet, so its fork needs a folder: -C DIR."
            )

    async def notes_on_result(self, session: str, ended: e.RunEnded) -> list[str]:
        notes = []
        if ended.outcome == "limit" and ended.cause != "batch":
            notes.append("If that is the workers' own limit, raise it on the workers.")
        if large := ", ".join(
            (await FileHistory.read(self._services.store, session)).unstored[:20]
        ):
            notes.append(f"Too large for the diff, and kept on the worker for a day: {large}")
        return notes


async def submit_task(
    services: Services,
    session: str,
    origin: e.Submitted,
    requested_settings: Json,
    first: e.UserMessage | e.Proposed,
    blobs: Mapping[str, bytes],
) -> bool:
    """Store a new session for the fleet to run. False if one of this name exists."""
    try:
        async with acquire_log(services, session) as log:
            if log.ledger.seq:
                return False
            # Workers find tasks by their inboxes, so a crash must not leave one without this.
            await services.store.send(session, Resume({}, **envelope()), {})
            for data in blobs.values():
                log.put_blob(data)
            log.record(e.SessionStarted(session, "", services.new_id(), __version__))
            for event in (origin, e.Configured({}, requested_settings), first):
                log.record(event)
            await log.commit()
    except SessionOwned:
        return False
    return True
