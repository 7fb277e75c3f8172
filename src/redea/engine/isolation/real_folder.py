"""The real folder's side of an isolated session."""

import contextlib
from collections.abc import AsyncIterator

from redea import __version__
from redea.engine.idle import open_for_files
from redea.engine.log import Log, acquire_log
from redea.engine.runtime import Runtime
from redea.engine.services import Services
from redea.engine.workspaces.places import in_folder
from redea.errors import RedeaError
from redea.journal.contract import events
from redea.policy.settings import MODE
from redea.session import events as e
from redea.settings.declare import Settings


@contextlib.asynccontextmanager
async def real_folder(services: Services, log: Log, settings: Settings) -> AsyncIterator[Runtime]:
    """Open the session that stands for the real folder, once no other merges into it."""
    name, folder = f"{log.session[:110]}.merge", log.state.copy_of
    async with services.copies(folder).merging(), acquire_log(services, name) as its:
        if not its.ledger.seq:
            its.record(e.SessionStarted(name, folder, services.new_id(), __version__, log.session))
        elif its.state.parent_session != log.session:
            raise RedeaError(f"A merge needs the name {name}, which another session has.")
        writable = settings.replaced({MODE.key: "auto"})  # the person decides, and not the model
        async with open_for_files(services, its, in_folder(folder), writable) as runtime:
            yield runtime


async def merge_at(
    services: Services, log: Log, seq: int, *, of_sources: bool = False
) -> e.Merged | None:
    """The merge whose result the real folder had just after an event.

    With `of_sources`, the merges of the sessions that this one was forked from count too.
    """
    found, start = None, 0 if of_sources else log.ledger.copied_at
    async for event in events(services.store, log.session, start):
        if event.seq > seq:
            break
        if isinstance(event, e.Merged) and not event.branch:
            found = event
    return found if found and found.upto else None
