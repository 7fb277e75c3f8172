"""Turns events, commands and blobs into the bytes that both stores keep, and back.

Each record has a checksum of its own, and none is chained to another. So damage stays within one
record, and one record can be rewritten to erase a secret while every check still holds.
"""

import contextlib
import hashlib
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import msgspec

from redea.journal.contract import InboxEntry, Record, Store, StoreError, events
from redea.session import summary
from redea.session.changes import digest_of
from redea.session.commands import Command
from redea.session.events import Damaged, Event
from redea.session.messages import map_json
from redea.session.summary import Summary
from redea.session.upgrades import decode_event

S = TypeVar("S", bound=msgspec.Struct)

# An SQL condition for the events that a summary needs, besides the first and the latest.
SUMMARIZED = f"kind IN {summary.KINDS}"

_MIN_COMPRESSED_BYTES = 16_384
_SAMPLE_BYTES = 2048
_CHECKSUM_BYTES = 16
_encode = msgspec.json.Encoder().encode


def pack(session: str, event: Event) -> Record:
    body = _encode(event)
    if len(body) >= _MIN_COMPRESSED_BYTES:
        body = zlib.compress(body, 1)
    return Record(event.seq, event.parent, event.kind, _checksum(session, body), body)


def unpack(session: str, record: Record) -> Event:
    """Return a record's event in today's shape, or a `Damaged` if it fails its checksum."""
    body = record.body
    if isinstance(body, bytes) and _checksum(session, body) == record.checksum:
        try:
            event = decode_event(body if body[:1] == b"{" else zlib.decompress(body))
        except msgspec.ValidationError as error:  # the checksum holds, so this is not damage
            raise StoreError(
                f"Event {record.seq} of session {session} was written by a newer redea ({error}). "
                "Upgrade redea to open it."
            ) from error
        if event.seq == record.seq:
            return event
    return _damaged(str(record.kind), record.seq)


def unpack_page(session: str, log: Iterable[Record], after: int, limit: int) -> list[Event]:
    """Unpack the records that follow `after`, with a `Damaged` for each `seq` that they skip."""
    page: list[Event] = []
    for record in log:
        gap = range(after + 1, min(record.seq, after + 1 + limit))
        page += (_damaged("missing", seq) for seq in gap)
        page.append(unpack(session, record))
        after = record.seq
    return page[:limit]


def pack_command(session: str, command: Command) -> bytes:
    return with_checksum(session, _encode(command))


def unpack_inbox(session: str, rows: Iterable[tuple[bytes, int]]) -> list[InboxEntry]:
    """Unpack each row's command and fencing token. A damaged one is left for `find_damage`."""
    return [
        InboxEntry(msgspec.json.decode(data, type=Command), fence)
        for body, fence in rows
        if (data := verified(session, body))
    ]


def pack_blobs(blobs: Mapping[str, bytes]) -> dict[str, bytes]:
    return {digest: zlib.compress(data, _level(data)) for digest, data in blobs.items()}


def _level(data: bytes) -> int:
    """Choose no compression for data such as video, where trying is slow and gains nothing."""
    if len(data) < _MIN_COMPRESSED_BYTES:
        return 1
    sample = data[len(data) // 2 :][:_SAMPLE_BYTES]
    return int(len(zlib.compress(sample, 1)) < len(sample))


def unpack_blob(digest: str, packed: bytes) -> bytes | None:
    """Return a blob's bytes, or None if they do not match its digest."""
    try:
        data = zlib.decompress(packed)
    except (zlib.error, TypeError):
        return None
    return data if digest_of(data) == digest else None


def pack_summary(found: Summary) -> tuple[int, str, str, bytes]:
    """Return a summary's columns: its `seq`, the keys of its two places, and its bytes."""
    data = with_checksum(f"{found.id} {summary.VERSION}", _encode(found))
    return found.seq, place_key(found.workspace), place_key(found.repo), data


def unpack_summary(session: str, stored: object) -> Summary:
    """Return a stored summary, or an empty one if it is absent, damaged or of another version."""
    if data := verified(f"{session} {summary.VERSION}", stored):
        with contextlib.suppress(msgspec.DecodeError):
            return msgspec.json.decode(data, type=Summary)
    return Summary(session)


def place_key(place: str) -> str:
    return digest_of(place.encode(errors="replace"))[:32]


def with_checksum(session: str, data: bytes) -> bytes:
    return _checksum(session, data) + data


def verified(session: str, stored: object) -> bytes | None:
    """Undo `with_checksum`. Returns None if the value is absent or damaged."""
    if not isinstance(stored, bytes):
        return None
    data = stored[_CHECKSUM_BYTES:]
    return data if _checksum(session, data) == stored[:_CHECKSUM_BYTES] else None


async def find_damage(
    store: Store, sessions: Iterable[str], commands: Iterable[tuple[str, str, bytes]]
) -> list[str]:
    """Describe each damaged event, blob and command. A command is a session, a name and a body."""
    problems = [
        f"session {session}: event {event.seq} ({event.was})"
        for session in sessions
        async for event in events(store, session)
        if isinstance(event, Damaged)
    ]
    sizes, chunked = await store.blob_sizes(), await store.chunked_blobs()
    unreadable = [digest for digest in sizes.keys() - chunked if await store.blob(digest) is None]
    sound = sizes.keys() - unreadable
    for digest in chunked & sound:  # their chunks have just been read
        if not (chunks := await store.chunks(digest)) or not sound.issuperset(chunks):
            unreadable.append(digest)
    remaining = await store.blob_sizes() if unreadable else {}  # `gc` may have deleted some
    problems += (f"blob {digest}" for digest in unreadable if digest in remaining)
    for session, name, body in commands:
        if verified(session, body) is None:
            problems.append(f"session {session}: command {name} in the inbox")
    return problems


def map_strings(struct: S, change: Callable[[str], str]) -> S:
    """Return an event or a command with `change` applied to each of its string values."""
    return msgspec.convert(map_json(msgspec.to_builtins(struct), change), type(struct))


def _checksum(session: str, data: bytes) -> bytes:
    """Hash the session's name too, so that a row which strays into another session is noticed."""
    return hashlib.sha256(b"%s\0%s" % (session.encode(), data)).digest()[:_CHECKSUM_BYTES]


def _damaged(kind: str, seq: int) -> Damaged:
    return Damaged(kind, seq=seq, parent=seq - 1 or None)
