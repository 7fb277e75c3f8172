"""Events and blobs as bytes, for any store.

Each record has a hash of its own and none is chained to another. So damage stays within one
record, and one record can be rewritten to erase a secret while every check still holds.
"""

import functools
import hashlib
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, get_args

import msgspec

from redea.session.commands import Command
from redea.session.events import Damaged, Event
from redea.session.files import digest_of
from redea.session.upgrades import upgraded

E = TypeVar("E", bound=msgspec.Struct)

_COMPRESS_FROM = 16_384
_encode = msgspec.json.Encoder().encode


@functools.lru_cache(256)
def _decoder(opening: bytes) -> Callable[[bytes], Event]:
    """For the kind that a body begins with, since one for every kind takes 4 ms to build."""
    kinds = {b'{"kind":"%s"' % k.__struct_config__.tag.encode(): k for k in get_args(Event)}
    return msgspec.json.Decoder(kinds.get(opening, Event)).decode


class Record(NamedTuple):
    seq: int
    parent: int | None
    kind: str
    digest: bytes
    body: bytes


def _checksum(session: str, data: bytes) -> bytes:
    return hashlib.sha256(b"%s\0%s" % (session.encode(), data)).digest()[:16]


def pack(session: str, event: Event) -> Record:
    body = _encode(event)
    if len(body) >= _COMPRESS_FROM:
        body = zlib.compress(body, 1)
    return Record(event.seq, event.parent, event.kind, _checksum(session, body), body)


def unpack(session: str, record: Record) -> Event:
    body = record.body
    if isinstance(body, bytes) and _checksum(session, body) == record.digest:
        body = body if body.startswith(b"{") else zlib.decompress(body)
        event = _decoder(body[: body.find(b",")])(body)
        if event.seq == record.seq:
            return upgraded(event)
    return Damaged(str(record.kind), seq=record.seq, parent=record.seq - 1 or None)


def seal(session: str, data: bytes) -> bytes:
    return _checksum(session, data) + data


def seal_command(session: str, command: Command) -> bytes:
    return seal(session, _encode(command))


def unseal(session: str, sealed: object) -> bytes | None:
    if isinstance(sealed, bytes) and _checksum(session, sealed[16:]) == sealed[:16]:
        return sealed[16:]
    return None


def pack_blob(data: bytes) -> bytes:
    return zlib.compress(data, 1)


def unpack_blob(digest: str, packed: bytes) -> bytes | None:
    try:
        data = zlib.decompress(packed)
    except (zlib.error, TypeError):
        return None
    return data if digest_of(data) == digest else None


def map_strings(event: E, change: Callable[[str], str]) -> E:
    """The event with `change` applied to each of its strings."""

    def walk(value: Any) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, dict):
            return {key: walk(item) for key, item in value.items()}
        return [walk(item) for item in value] if isinstance(value, list | tuple) else value

    return msgspec.convert(walk(msgspec.to_builtins(event)), type(event))
