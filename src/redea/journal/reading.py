"""From the rows of any store to what the contract promises."""

from collections.abc import Iterable

import msgspec

from redea.journal import records
from redea.journal.contract import InboxEntry, Store, StoreError, events
from redea.session.commands import Command
from redea.session.events import Damaged, Event

EDGE = "kind IN ('run_started', 'run_ended', 'rewound', 'forked')"  # these give a status
FIRST = 4  # the events that hold the first prompt


def event(session: str, record: records.Record) -> Event:
    try:
        return records.unpack(session, record)
    except msgspec.ValidationError as error:  # its hash holds, so it is no damage
        raise StoreError(
            f"Event {record.seq} of session {session} was written by a newer redea ({error}). "
            "Upgrade redea to open it."
        ) from error


def page(session: str, log: Iterable[records.Record], after: int, limit: int) -> list[Event]:
    found: list[Event] = []
    for record in log:
        gap = range(after + 1, min(record.seq, after + 1 + limit))
        found += (Damaged("missing", seq=seq, parent=seq - 1 or None) for seq in gap)
        found.append(event(session, record))
        after = record.seq
    return found[:limit]


def letters(session: str, rows: Iterable[tuple[bytes, int]]) -> list[InboxEntry]:
    return [
        InboxEntry(msgspec.json.decode(data, type=Command), fence)
        for body, fence in rows
        if (data := records.unseal(session, body))
    ]


async def damage(
    store: Store, sessions: Iterable[str], waiting: Iterable[tuple[str, str, bytes]]
) -> list[str]:
    """`waiting` has the session, name and body of each command."""
    problems = [
        f"session {session}: event {found.seq} ({found.was})"
        for session in sessions
        async for found in events(store, session)
        if isinstance(found, Damaged)
    ]
    unreadable = [digest for digest in await store.blob_sizes() if await store.blob(digest) is None]
    kept = await store.blob_sizes() if unreadable else {}  # a collector may have been at work
    problems += (f"blob {digest}" for digest in unreadable if digest in kept)
    for session, command, body in waiting:
        if records.unseal(session, body) is None:
            problems.append(f"session {session}: command {command} in the inbox")
    return problems
