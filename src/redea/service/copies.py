"""What a person can do with a session's own copy of the files, besides merging it."""

import contextlib
from collections.abc import AsyncIterator

from redea.engine.history.changes import EVERYTHING, since
from redea.engine.idle import catch_up
from redea.engine.log import load
from redea.engine.services import Services
from redea.engine.workspaces.copies import OwnCopy, stored_copy
from redea.engine.workspaces.places import Files
from redea.errors import RedeaError
from redea.journal.contract import SessionOwned
from redea.sandbox.auto_run import AutoRunPaths
from redea.settings.declare import Settings
from redea.workspace.paths import decode_path


async def record_changes(services: Services, session: str, settings: Settings) -> None:
    """Record what a person has changed in the copy of a session that is not open."""
    # The record is still worth reading if the copy or the real folder is gone.
    with contextlib.suppress(RedeaError):
        async with stored_copy(services, session, settings) as copy:
            if copy.exists:
                await catch_up(services, session, copy, settings)


@contextlib.asynccontextmanager
async def _ready(services: Services, session: str, settings: Settings) -> AsyncIterator[OwnCopy]:
    """The copy, once it has a baseline. Without that, nobody would notice a person's changes."""
    async with stored_copy(services, session, settings) as copy:
        if not (copy.exists and (await load(services.store, session)).ledger.manifest):
            try:
                await catch_up(services, session, copy, settings)
            except SessionOwned:
                raise RedeaError(
                    f"Session {session} is still starting. Try again in a moment."
                ) from None
        yield copy


@contextlib.asynccontextmanager
async def entered(services: Services, session: str, settings: Settings) -> AsyncIterator[Files]:
    """Open a session's copy, beside any process that works in it."""
    async with _ready(services, session, settings) as copy, copy.open() as files:
        yield files


async def plain_folder(services: Services, session: str, settings: Settings) -> str:
    """A folder in which any program finds a session's copy."""
    async with _ready(services, session, settings) as copy:
        return await copy.flatten()


async def auto_run_changes(services: Services, session: str) -> list[str]:
    """The auto-run files that a session's own calls have written in its copy."""
    folded = await load(services.store, session)
    happened = await since(services.store, session, folded.ledger.copied_at, EVERYTHING)
    paths = AutoRunPaths([folder := folded.state.folder])
    return [
        change.path
        for change in happened.net_changes()
        if (after := change.after)
        and after.kind != "folder"
        and paths.match(f"{folder}/{decode_path(change.path)}", is_link=after.kind == "link")
    ]
