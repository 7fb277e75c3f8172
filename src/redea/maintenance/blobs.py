"""Finds the blobs that events refer to, rewrites those references, and deletes unused blobs."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from redea.journal.contract import Store, events
from redea.session import events as e
from redea.session.changes import Version
from redea.session.commands import Command
from redea.session.fields import Field, Role, map_fields, map_structs, structs_in, values_in
from redea.session.messages import map_json, strings_in
from redea.workspace.contract import has_bytes

Item = TypeVar("Item", bound=e.Event | Command)

NO_BLOB = "0" * 64  # stands for a blob that was erased or lost
_DIGEST = re.compile(rb"[0-9a-f]{64}")


def data_blobs(item: e.Event | Command) -> list[str]:
    """Return the blobs that cannot be edited, such as pictures."""
    return _digests(item, Role.DATA_BLOB)


def text_blobs(item: e.Event | Command) -> list[str]:
    """Return the blobs of text, such as a call's whole output or a file's page."""
    return _digests(item, Role.TEXT_BLOB)


def manifests_of(event: e.Event) -> list[str]:
    return _digests(event, Role.MANIFEST)


def file_blobs(event: e.Event) -> list[str]:
    """Return the blobs that hold versions of files, apart from those in a manifest's tree."""
    return [x.digest for x in structs_in(event) if isinstance(x, Version) and has_bytes(x)]


def direct_blobs(event: e.Event) -> set[str]:
    """Return every blob that an event names, except its manifests."""
    return {*data_blobs(event), *text_blobs(event), *file_blobs(event)}


def possible_blobs(item: e.Event | Command) -> set[str]:
    """Return whatever looks like a digest in the fields that are not declared."""
    undeclared = msgspec.json.encode(list(values_in(item, Role.UNDECLARED)))
    return {digest.decode() for digest in _DIGEST.findall(undeclared)}


def _digests(item: e.Event | Command, role: Role) -> list[str]:
    return [digest for digest in strings_in(list(values_in(item, role))) if digest]


def with_replaced_blobs(item: Item, replacements: Mapping[str, str]) -> Item:
    """Return an event or a command with other blobs for its texts, pictures and manifests."""

    def replaced(field: Field, value: object) -> object:
        if field.role not in (Role.TEXT_BLOB, Role.DATA_BLOB, Role.MANIFEST):
            return value
        if isinstance(value, tuple):
            return tuple(replaced(field, digest) for digest in value)
        return map_json(value, lambda digest: replacements.get(digest, digest))

    item = map_fields(item, replaced) if replacements else item
    if isinstance(item, e.ToolResult | e.JobEnded) and item.output == NO_BLOB:
        return replace(item, output=None)  # the event's own text is then all that there is
    return item


def without_file_blobs(event: e.Event, is_gone: Callable[[str], bool]) -> e.Event:
    """Mark versions of files as not kept. A rewind lists such a file, and does not restore it."""

    def marked(struct: object) -> object:
        if isinstance(struct, Version) and has_bytes(struct) and is_gone(struct.digest):
            return replace(struct, kept=False)
        return struct

    return map_structs(event, marked)


def without_files(event: e.Event, why: str) -> e.Event:
    """Drop all of an event's references to files. A baseline becomes an alert that says `why`."""
    if isinstance(event, e.Baseline):
        text = f"The record of the files {why}."
        return e.Alert(text, seq=event.seq, parent=event.parent, time=event.time)
    event = with_replaced_blobs(event, dict.fromkeys(manifests_of(event), ""))
    return without_file_blobs(event, lambda _: True)


async def sweep_blobs(
    store: Store, *, dry: bool = False, damaged: Collection[str] = ()
) -> dict[str, int]:
    """Delete the blobs that nothing refers to, and the `damaged` ones. Returns the size of each.

    Sessions may run meanwhile: a blob that they are about to refer to is pinned.
    """
    marker, read_up_to = BlobMarker(store), dict[tuple[str, float], int]()

    async def mark_log(session: str, after: int) -> int:
        latest, rewritten = after, False
        async for event in events(store, session, after):
            marker.mark_conversation(event)
            await marker.mark_files(event)
            latest, rewritten = event.seq, rewritten or isinstance(event, e.Erased)
        return await mark_log(session, 0) if after and rewritten else latest

    async def catch_up() -> None:
        for excerpt in await store.sessions():
            # The inbox first, since a command that leaves it has become an event.
            for entry in await store.inbox(excerpt.id):
                marker.mark_conversation(entry.command)
            key = excerpt.id, excerpt.first[0].time  # a name can be purged and used again
            read_up_to[key] = await mark_log(excerpt.id, read_up_to.get(key, 0))

    await catch_up()  # the long part comes first, while no writer has to wait for it
    async with store.collecting() as is_pinned:
        await catch_up()
        garbage = {
            digest: size
            for digest, size in (await store.blob_sizes()).items()
            if (digest in damaged or digest not in marker.marked) and not is_pinned(digest)
        }
        if not dry:
            await store.delete_blobs(garbage)
    return garbage


class _ManifestNode(msgspec.Struct):
    children: dict[str, tuple[str, int]] = {}
    entries: dict[str, Version] = {}


class BlobMarker:
    """Collects the blobs that are in use. Each method returns those that were not marked before.

    Unlike `manifests.reachable`, it walks a shared subtree once, and goes on past a damaged node.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._walked: set[str] = set()
        self.marked: set[str] = set()

    def mark_conversation(self, item: e.Event | Command) -> set[str]:
        return self._mark({*data_blobs(item), *text_blobs(item), *possible_blobs(item)})

    async def mark_files(self, event: e.Event) -> set[str]:
        digests = set(file_blobs(event))
        pending = manifests_of(event)
        while pending:
            if (digest := pending.pop()) in self._walked:
                continue
            self._walked.add(digest)
            data = await self._store.blob(digest)
            node = msgspec.json.decode(data or b"{}", type=_ManifestNode)
            pending += (child for child, _ in node.children.values())
            digests.update([digest], (v.digest for v in node.entries.values() if has_bytes(v)))
        return self._mark(digests)

    def _mark(self, digests: set[str]) -> set[str]:
        new = digests - self.marked
        self.marked |= new
        return new
