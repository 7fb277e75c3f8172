"""The blobs that events refer to, and events that do without some of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from redea.journal.contract import Store
from redea.session import events as e
from redea.session.commands import Command, Prompt
from redea.session.facts import Fact, Shown
from redea.session.files import Change, Version
from redea.workspace.contract import has_bytes

T = TypeVar("T", bound=e.Event | Command)

NOTHING = "0" * 64  # the digest of no blob
_PICTURED = (e.UserMessage, e.ToolResult, Prompt)


def pictures(item: e.Event | Command) -> list[str]:
    return [image.blob for image in item.images] if isinstance(item, _PICTURED) else []


def texts(item: e.Event | Command) -> Iterator[str]:
    if isinstance(item, e.ToolResult | e.JobEnded) and item.output:
        yield item.output
    if isinstance(item, e.ToolResult | e.Learned):
        yield from (fact.blob for fact in item.facts if isinstance(fact, Shown))


def contents(event: e.Event) -> Iterator[str]:
    """Of files that changed."""
    for change in event.changes if isinstance(event, e.FilesChanged | e.FilesPlanned) else ():
        yield from (v.digest for v in (change.before, change.after) if v and has_bytes(v))


class _Node(msgspec.Struct):
    children: dict[str, tuple[str, int]] = {}
    entries: dict[str, Version] = {}


class Marks:
    """The blobs that are reachable so far. What trees share is walked once, and a damaged part of
    one hides only what is below it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._walked: set[str] = set()
        self.found: set[str] = set()

    def conversation(self, item: e.Event | Command) -> set[str]:
        """Returns those that are new, as `files` does."""
        return self._add({*pictures(item), *texts(item)})

    async def files(self, event: e.Event) -> set[str]:
        digests = set(contents(event))
        pending = [event.manifest] if isinstance(event, e.Baseline) else []
        while pending:
            if (digest := pending.pop()) in self._walked:
                continue
            self._walked.add(digest)
            data = await self._store.blob(digest)
            node = msgspec.json.decode(data, type=_Node) if data else _Node()
            pending += (child for child, _ in node.children.values())
            digests.update([digest], (v.digest for v in node.entries.values() if has_bytes(v)))
        return self._add(digests)

    def _add(self, digests: set[str]) -> set[str]:
        new = digests - self.found
        self.found |= new
        return new


def redirected(item: T, successors: Mapping[str, str]) -> T:
    """With other blobs for its pictures and texts."""

    def fact(old: Fact) -> Fact:
        known = isinstance(old, Shown) and successors.get(old.blob)
        return replace(old, blob=known) if known else old

    changes: dict[str, object] = {}
    if isinstance(item, _PICTURED):
        changes["images"] = tuple(
            replace(i, blob=successors.get(i.blob, i.blob)) for i in item.images
        )
    if isinstance(item, e.ToolResult | e.JobEnded) and item.output and item.output in successors:
        changes["output"] = None if (new := successors[item.output]) == NOTHING else new
    if isinstance(item, e.ToolResult | e.Learned):
        changes["facts"] = tuple(map(fact, item.facts))
    return replace(item, **changes)


def unkept(version: Version | None, gone: Callable[[str], bool]) -> Version | None:
    """A version without bytes is listed by a rewind, and never restored."""
    lost = version and has_bytes(version) and gone(version.digest)
    return replace(version, kept=False) if version and lost else version


def without_contents(event: e.Event, gone: Callable[[str], bool]) -> e.Event:
    if not isinstance(event, e.FilesChanged | e.FilesPlanned):
        return event
    changes = (Change(c.path, unkept(c.before, gone), unkept(c.after, gone)) for c in event.changes)
    return replace(event, changes=tuple(changes))


def without_files(event: e.Event, why: str) -> e.Event:
    """What changed is still known, but no tree and no bytes."""
    if isinstance(event, e.Baseline):
        text = f"The record of the files {why}."
        return e.Alert(text, seq=event.seq, parent=event.parent, time=event.time)
    return without_contents(event, lambda _: True)
