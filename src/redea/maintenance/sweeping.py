"""Dropping the blobs that nothing refers to, while sessions run."""

from collections.abc import Collection

from redea.journal.contract import Store, events
from redea.maintenance.references import Marks
from redea.session import events as e


async def sweep_blobs(
    store: Store, *, dry: bool = False, damaged: Collection[str] = ()
) -> dict[str, int]:
    """Returns the size of each. Those that are `damaged` go even if they are referred to."""
    marks, read = Marks(store), dict[tuple[str, float], int]()

    async def mark(session: str, after: int) -> int:
        latest, rewritten = after, False
        async for event in events(store, session, after):
            marks.conversation(event)
            await marks.files(event)
            latest, rewritten = event.seq, rewritten or isinstance(event, e.Erased)
        return await mark(session, 0) if after and rewritten else latest

    async def catch_up() -> None:
        for excerpt in await store.sessions():
            # The inbox first, since a command that leaves it has become an event.
            for entry in await store.inbox(excerpt.id):
                marks.conversation(entry.command)
            known = excerpt.id, excerpt.first[0].time  # a name can be purged and used again
            read[known] = await mark(excerpt.id, read.get(known, 0))

    await catch_up()  # the long part, for which nobody has to wait
    async with store.collecting() as is_pinned:
        await catch_up()
        doomed = {
            digest: size
            for digest, size in (await store.blob_sizes()).items()
            if (digest in damaged or digest not in marks.found) and not is_pinned(digest)
        }
        if not dry:
            await store.delete_blobs(doomed)
    return doomed


async def spool_keys(store: Store, session: str) -> set[str]:
    return {x.key async for x in events(store, session) if isinstance(x, e.ToolStarted) and x.key}
