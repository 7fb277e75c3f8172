"""Frees the bulky files that are held on this machine, once no rewind can need them."""

import contextlib
from collections.abc import Iterable

from redea.engine.history.changes import whole_events
from redea.engine.log import load, session_rows
from redea.engine.services import Services
from redea.journal.contract import Store
from redea.session import events as e
from redea.session.changes import Version
from redea.workspace import manifests
from redea.workspace.contract import BadRecord


async def sweep_held_files(
    services: Services, *, dry: bool = False, given_up: Iterable[str] = ()
) -> int:
    """Delete the held files that no session needs, and return their size in bytes.

    The sessions `given_up` do not count.
    """
    held, needed = services.held_files, set[str]()
    if not held.kept.exists():
        return 0
    for session in (await session_rows(services.store)).keys() - set(given_up):
        needed |= await _needed_by(services.store, session)
    return held.sweep(needed, dry=dry)


async def _needed_by(store: Store, session: str) -> set[str]:
    """Return the digests of the unkept versions that a session's rewinds may restore."""
    versions: list[Version | None] = []
    async for event in whole_events(store, session):
        match event:
            case e.FilesChanged(by="outside", authorship="certain"):
                pass  # no rewind undoes someone else's work
            case e.FilesPlanned() | e.FilesChanged():
                versions += (x for c in event.changes for x in (c.before, c.after))
    folded = await load(store, session)
    state, ledger = folded.state, folded.ledger
    if ledger.manifest and (state.running or state.crashed or state.open_calls):
        # What its last command removed is not in the log yet.
        versions += (change.after for change in ledger.amendments.values())
        with contextlib.suppress(BadRecord):
            versions += (await manifests.load_tree(store, ledger.manifest)).values()
    return {x.digest for x in versions if x and not x.kept} if ledger.manifest else set()
