"""Finds the blobs that events refer to, rewrites those references, and deletes unused blobs."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from redea.errors import RedeaError
from redea.journal.contract import Store, events
from redea.session import events as e
from redea.session.changes import Version
from redea.session.commands import Command
from redea.session.fields import Field, Role, map_fields, map_structs, structs_in, values_in
from redea.session.git import GitValue
from redea.session.messages import map_json, strings_in
from redea.text import count
from redea.workspace import manifests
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
    return without_git_contents(without_file_blobs(event, lambda _: True))


def without_git_contents(event: e.Event) -> e.Event:
    """Keep only the names and ids of git's entries. A rewind lists those, and restores none."""
    if isinstance(event, e.GitChanged):
        event = replace(event, state="", contents=(), held=())
        return map_structs(event, lambda x: GitValue(x.id) if isinstance(x, GitValue) else x)
    return replace(event, git=()) if isinstance(event, e.FilesPlanned) else event


class PieceSearch:
    """Searches bytes that arrive in pieces, for something of at most `overlap` bytes."""

    def __init__(self, is_in: Callable[[bytes], bool], overlap: int) -> None:
        self._is_in, self._overlap, self._window = is_in, overlap, b""
        self.found = False

    def feed(self, piece: bytes) -> None:
        self._window = self._window[-self._overlap :] + piece
        self.found = self.found or self._is_in(self._window)


class Unreadable(RedeaError):
    """Something that may refer to blobs cannot be read, so no blob is known to be unused."""

    def __init__(self, what: str, remedy: str = "Restore the store from a backup") -> None:
        super().__init__(
            f"No blob was deleted, because {what}. {remedy}, or give up what cannot be read with "
            "`redea gc --accept-damage`."
        )


async def require_all_objects(store: Store) -> None:
    """Raise Unreadable if the bucket lacks blobs, which may only mean that it is the wrong one."""
    if absent := await store.absent_blobs():
        what = f"the bucket lacks {count(len(absent), 'blob')} of the store {store.name}"
        raise Unreadable(what, "Check AWS_ENDPOINT_URL")


async def sweep_blobs(
    store: Store, *, dry: bool = False, damaged: Collection[str] = ()
) -> dict[str, int]:
    """Delete the blobs that nothing refers to, and the `damaged` ones. Returns the size of each.

    Sessions may run meanwhile: a blob that they are about to refer to is pinned. Raises Unreadable.
    """
    marker, read_up_to = BlobMarker(store), dict[tuple[str, float], int]()

    async def mark_log(session: str, after: int) -> int:
        latest, rewritten = after, False
        async for event in events(store, session, after):
            await marker.mark(session, event)
            latest, rewritten = event.seq, rewritten or isinstance(event, e.Erased)
        return await mark_log(session, 0) if after and rewritten else latest

    async def catch_up() -> None:
        for summary in await store.sessions():
            # The inbox first, since a command that leaves it has become an event.
            for entry in await store.inbox(summary.id):
                marker.mark_conversation(entry.command)
            key = summary.id, summary.started  # a name can be purged and used again
            read_up_to[key] = await mark_log(summary.id, read_up_to.get(key, 0))

    await catch_up()  # the long part comes first, while no writer has to wait for it
    async with store.collecting() as is_pinned:
        await catch_up()
        sizes, chunked = await store.blob_sizes(), await store.chunked_blobs()
        garbage = {
            x for x in sizes if (x in damaged or x not in marker.marked) and not is_pinned(x)
        }
        garbage -= await _chunks_of(store, chunked - garbage)
        if not dry:
            # The lists go first, so that none is left without its chunks. The store spares those
            # that have been pinned meanwhile.
            await store.delete_blobs(lists := garbage & chunked)
            garbage -= await _chunks_of(store, lists & await store.chunked_blobs())
            await store.delete_blobs(garbage - lists)
    return {digest: sizes[digest] for digest in garbage}


async def _chunks_of(store: Store, chunked: Collection[str]) -> set[str]:
    found: set[str] = set()
    for digest in chunked:
        if chunks := await store.chunks(digest):
            found.update(chunks)
        elif digest in await store.chunked_blobs():  # or else another `gc` has deleted it
            raise Unreadable(f"the blob {digest[:12]} is damaged")
    return found


class BlobMarker:
    """Collects the blobs that are in use. Each method returns those that were not marked before.

    Unlike `manifests.reachable`, it walks a shared subtree once.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._walked: set[str] = set()
        self.marked: set[str] = set()

    async def mark(self, session: str, event: e.Event) -> None:
        """Mark all that an event refers to. Raises Unreadable if that cannot be known."""
        if isinstance(event, e.Damaged) and not event.accepted:
            raise Unreadable(f"event {event.seq} of session {session} is damaged")
        self.mark_conversation(event)
        await self.mark_files(session, event)

    def mark_conversation(self, item: e.Event | Command) -> set[str]:
        return self.add({*data_blobs(item), *text_blobs(item), *possible_blobs(item)})

    async def mark_files(self, session: str, event: e.Event) -> set[str]:
        digests = set(file_blobs(event))
        pending = manifests_of(event)
        while pending:
            if (digest := pending.pop()) in self._walked:
                continue
            self._walked.add(digest)
            try:
                node = manifests.decode_node(await self._store.blob(digest) or b"")
            except msgspec.DecodeError:
                raise Unreadable(f"the record of session {session}'s files is damaged") from None
            pending += (child.digest for child in node.children.values())
            digests.update([digest], (v.digest for v in node.entries.values() if has_bytes(v)))
        return self.add(digests)

    def add(self, digests: set[str]) -> set[str]:
        new = digests - self.marked
        self.marked |= new
        return new
