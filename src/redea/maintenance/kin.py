"""Which sessions belong together, and taking hold of them."""

import contextlib
import os
from collections.abc import AsyncIterator, Iterable

from redea.config.paths import local_user
from redea.journal.contract import Lease, SessionOwned, Store, events
from redea.session.events import Forked
from redea.views.status import Row


def family(known: dict[str, Row], session: str) -> list[str]:
    """A session and its subagents at any depth, each after its parent."""
    found = [session]
    for member in found:
        found += [r.id for r in known.values() if r.parent == member and r.id not in found]
    return found


def root_of(known: dict[str, Row], session: str) -> str:
    for _ in known:
        if (parent := known[session].parent) not in known:
            break
        session = str(parent)
    return session


async def with_forks(store: Store, known: dict[str, Row], session: str) -> list[str]:
    """All that a session's text can have flowed into: its whole family, and their forks."""
    sources = {
        name: {
            x.source async for x in events(store, name) if isinstance(x, Forked) and not x.imported
        }
        for name in known
    }
    found = family(known, root_of(known, session))
    for member in found:
        for name in known:
            if member in sources[name] and name not in found:
                found += [kin for kin in family(known, name) if kin not in found]
    return found


def require_idle(known: dict[str, Row], sessions: Iterable[str]) -> None:
    for session in sessions:
        if owner := known[session].owner:
            raise SessionOwned(session, owner, "Nothing was changed, because session")


@contextlib.asynccontextmanager
async def held(store: Store, session: str) -> AsyncIterator[Lease]:
    lease = await store.acquire(session, f"the housekeeping of {local_user()} ({os.getpid()})")
    try:
        yield lease
    finally:
        await store.release(lease)
