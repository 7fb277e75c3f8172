"""The sessions of a store, a row each."""

from redea.journal.contract import Store
from redea.views.listing import Row, row


async def rows(store: Store) -> dict[str, Row]:
    return {s.id: row(s.id, s.first, s.last, s.owner) for s in await store.sessions()}


async def latest(store: Store, workspace: str | None, *, subagents: bool = False) -> list[Row]:
    """Those of one workspace or of all, the latest first."""
    known = (found for found in (await rows(store)).values() if subagents or not found.parent)
    here = (found for found in known if workspace in (None, found.workspace))
    return sorted(here, key=lambda found: -found.updated)
