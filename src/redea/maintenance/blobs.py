"""Finds the blobs that events refer to, rewrites those references, and deletes unused blobs."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from redea.journal.contract import Store, events
from redea.session import events as e
from redea.session.changes import Change, Fact, Shown, Version
from redea.session.commands import Command, Prompt
from redea.workspace.contract import has_bytes

Item = TypeVar("Item", bound=e.Event | Command)

NO_BLOB = "0" * 64  # stands for a blob that was erased or lost
_WITH_IMAGES = (e.UserMessage, e.ToolResult, Prompt)
_WITH_EXACT_VALUES = (e.ToolResult, e.Settled, e.Proposed)


def image_blobs(item: e.Event | Command) -> list[str]:
    return [image.blob for image in item.images] if isinstance(item, _WITH_IMAGES) else []


def text_blobs(item: e.Event | Command) -> Iterator[str]:
    """Yield the blobs that hold a call's whole output, a workflow's value or a file's page."""
    if isinstance(item, e.ToolResult | e.JobEnded) and item.output:
        yield item.output
    if isinstance(item, _WITH_EXACT_VALUES) and item.exact:
        yield item.exact
    if isinstance(item, e.ToolResult | e.Learned):
        yield from (fact.blob for fact in item.facts if isinstance(fact, Shown))


def file_blobs(event: e.Event) -> Iterator[str]:
    """Yield the blobs that hold changed files, before and after. A baseline's are in its tree."""
    for change in event.changes if isinstance(event, e.FilesChanged | e.FilesPlanned) else ():
        yield from (v.digest for v in (change.before, change.after) if v and has_bytes(v))


def direct_blobs(event: e.Event) -> set[str]:
    """Return the blobs of all three kinds above."""
    return {*image_blobs(event), *text_blobs(event), *file_blobs(event)}


def with_replaced_blobs(item: Item, replacements: Mapping[str, str]) -> Item:
    """Return an event or a command with other blobs for its images and texts."""

    def fact(old: Fact) -> Fact:
        new = isinstance(old, Shown) and replacements.get(old.blob)
        return replace(old, blob=new) if new else old

    changes: dict[str, object] = {}
    if isinstance(item, _WITH_IMAGES):
        images = (replace(x, blob=replacements.get(x.blob, x.blob)) for x in item.images)
        changes["images"] = tuple(images)
    if isinstance(item, e.ToolResult | e.JobEnded) and item.output and item.output in replacements:
        changes["output"] = None if (new := replacements[item.output]) == NO_BLOB else new
    if isinstance(item, _WITH_EXACT_VALUES) and item.exact and item.exact in replacements:
        changes["exact"] = replacements[item.exact]
    if isinstance(item, e.ToolResult | e.Learned):
        changes["facts"] = tuple(map(fact, item.facts))
    return replace(item, **changes)


def without_file_blobs(event: e.Event, is_gone: Callable[[str], bool]) -> e.Event:
    """Mark versions of files as not kept. A rewind lists such a file, and does not restore it."""

    def marked(version: Version | None) -> Version | None:
        if version and has_bytes(version) and is_gone(version.digest):
            return replace(version, kept=False)
        return version

    if not isinstance(event, e.FilesChanged | e.FilesPlanned):
        return event
    changes = (Change(c.path, marked(c.before), marked(c.after)) for c in event.changes)
    return replace(event, changes=tuple(changes))


def without_files(event: e.Event, why: str) -> e.Event:
    """Drop all of an event's references to files. A baseline becomes an alert that says `why`."""
    if isinstance(event, e.Baseline):
        text = f"The record of the files {why}."
        return e.Alert(text, seq=event.seq, parent=event.parent, time=event.time)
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
        return self._mark({*image_blobs(item), *text_blobs(item)})

    async def mark_files(self, event: e.Event) -> set[str]:
        digests = set(file_blobs(event))
        pending = [event.manifest] if isinstance(event, e.Baseline) else []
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
