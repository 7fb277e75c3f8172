"""`redea gc --accept-damage`: gives up on what cannot be read, so that space can be freed again."""

from msgspec.structs import replace

from redea.journal.contract import Record, Store, events
from redea.journal.records import pack
from redea.maintenance import blobs
from redea.maintenance.sessions import owning
from redea.session import events as e


async def accept_damage(store: Store) -> set[str]:
    """Mark damaged events as accepted, and drop damaged trees. Returns the blobs that are lost."""
    for summary in await store.sessions():
        if await _replacements(store, summary.id):
            async with owning(store, summary.id) as lease:  # and again, now that nothing can change
                await store.rewrite(lease, await _replacements(store, summary.id), [])
    lost = await store.absent_blobs()
    for digest in await store.chunked_blobs():
        if not (chunks := await store.chunks(digest)) or not lost.isdisjoint(chunks):
            lost.add(digest)
    return lost


async def _replacements(store: Store, session: str) -> list[Record]:
    """Return a new record for each event that would stop a sweep of the blobs."""
    records, marker = [], blobs.BlobMarker(store)
    async for event in events(store, session):
        try:
            await marker.mark(session, event)
        except blobs.Unreadable:
            marker = blobs.BlobMarker(store)  # it would pass over the nodes that it has met
            if isinstance(event, e.Damaged):
                records.append(pack(session, replace(event, accepted=True)))
            else:
                records.append(pack(session, blobs.without_files(event, "was damaged")))
    return records
