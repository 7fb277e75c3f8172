"""What a session has changed: since an event, and as a tree of files."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence

from msgspec.structs import replace

from redea.diff import edits, is_text, lines_of
from redea.engine.log import load, session_rows
from redea.journal.contract import Store, events
from redea.session import events as e
from redea.session.changes import Change, Version
from redea.session.git import STASH, GitChange, id_of
from redea.session.ledger import Ledger
from redea.session.messages import Json
from redea.session.state import State
from redea.views.git import net
from redea.views.rewinds import Loss, losses
from redea.workspace import manifests
from redea.workspace.contract import BadRecord, Blobs, has_bytes, is_folder
from redea.workspace.paths import is_within, parents

EVERYTHING = (".",)
EARLIEST = 3  # the last event before the first prompt, and so the furthest that one can go back


class Since:
    """A summary of what happened after some event, on all branches.

    A change is *doubtful* if it was made while only a background job ran, or during a command that
    did not write that file. It counts as the session's own only if it is at or below a path of
    `include`, in which "." stands for all.
    """

    def __init__(self, include: Collection[str] = (), all_after: int | None = None) -> None:
        """Every change after the event `all_after` counts as the session's own, whoever made it."""
        self._include, self._all_after = include, all_after
        self.own: dict[str, Change] = {}  # the session's changes, from first version to last
        self.doubtful: dict[str, Change] = {}  # likewise
        self.by_others: set[str] = set()  # the paths of all changes that are not its own
        self.interleaved: set[str] = set()  # paths that someone else changed in between
        self.inferred: set[tuple[str, Version | None]] = set()  # seen to change during a command
        self.uncertain: set[str] = set()  # paths that may have changed after a crash
        # Files that commands made before removing one that was not kept, as `gzip` does. They may
        # be the only copy of its content.
        self.last_copies: set[str] = set()
        self.lost: dict[Loss, None] = {}
        self.results: dict[str, e.ToolResult] = {}  # by call
        self.started: set[str] = set()  # calls
        self.settings: list[Json] = []  # each that was recorded
        self.git: list[e.GitChanged] = []
        self._paths_by_call: dict[str, list[str]] = {}
        self._previous: e.Event | None = None
        self.began = 0.0  # the time of the first event

    def includes(self, path: str) -> bool:
        return is_within(path, self._include)

    def narrow_to(self, paths: Collection[str]) -> None:
        """Forget the changes to all but these files and the folders above them."""
        wanted = {*paths, *(folder for path in paths for folder in parents(path))}
        self.own = {path: c for path, c in self.own.items() if path in wanted}
        self.doubtful = {path: c for path, c in self.doubtful.items() if path in wanted}
        self.inferred = {seen for seen in self.inferred if seen[0] in wanted}

    def doubtful_files(self, *, ignored: bool = True) -> list[str]:
        """The files that doubtful changes have left different."""
        changes = (c for c in self.doubtful.values() if c.before != c.after)
        files = (c for c in changes if not is_folder(c.before or c.after))
        return sorted(c.path for c in files if ignored or not c.ignored)

    def net_changes(self) -> list[Change]:
        return sorted((c for c in self.own.values() if c.before != c.after), key=lambda c: c.path)

    def net_git_changes(self) -> list[GitChange]:
        return net(change for x in self.git if self._is_ours(x) for change in x.changes)

    def _is_ours(self, event: e.FilesChanged | e.GitChanged) -> bool:
        return event.ours or self._counts_all(event)

    def _counts_all(self, event: e.Event) -> bool:
        return self._all_after is not None and event.seq > self._all_after

    def stashed(self) -> set[str]:
        """The paths that changed along with git's stash, unless that has ended as it began."""
        moves = [
            (x.call, c) for x in self.git if self._is_ours(x) for c in x.changes if c.name == STASH
        ]
        if not moves or id_of(moves[0][1].before) == id_of(moves[-1][1].after):
            return set()
        return {path for call, _ in moves for path in self._paths_by_call.get(call, ())}

    def switched(self) -> set[str]:
        """The paths that changed along with a switch to another branch, or the making of one."""
        calls = {
            event.call
            for event in self.git
            for c in event.changes
            if c.name == "HEAD" or (c.name.startswith("refs/heads/") and not c.before)
        }
        return {path for call in calls for path in self._paths_by_call.get(call, ())}

    def add(self, event: e.Event) -> None:
        self.began = self.began or event.time
        self.lost.update(dict.fromkeys(losses(event)))
        match event:
            case e.FilesChanged() if event.by != "adopted":
                self._add_changes(event)
            case e.HeldSettled() if isinstance(self._previous, e.FilesChanged):
                self._claim_approved(self._previous.changes)
            case e.GitChanged():
                self.git.append(event)
                self.uncertain.update(
                    c.path for c in event.changes if event.authorship == "uncertain"
                )
            case e.Configured():
                self.settings.append(event.values)
            case e.ToolStarted():
                self.started.add(event.call)
            case e.ToolResult():
                self.results.setdefault(event.call, event)
        self._previous = event

    def _add_changes(self, event: e.FilesChanged) -> None:
        for change in event.changes:
            path = change.path
            # A rewind that took a doubtful change back has made none of its own.
            takes_back = event.by == "rewind" and path in self.doubtful and path not in self.own
            if self._counts_all(event):
                self._add_own(change, event)
            elif takes_back or (is_doubtful(event) and not self.includes(path)):
                self.doubtful[path] = _combined(self.doubtful.get(path), change)
                self.by_others.add(path)
            elif is_doubtful(event) or event.ours:
                self._add_own(change, event)
            else:
                self.by_others.add(path)
        if event.ours and any(c.before and not c.before.kept for c in event.changes):
            files = (path for path, version in self.inferred if not is_folder(version))
            made = (path for path in files if self.own[path].before is None)
            self.last_copies.update(made)

    def _claim_approved(self, changes: Sequence[Change]) -> None:
        """Count a held change that the user has approved as the session's own, from its start.

        The sandbox holds a change back by putting the file back as it was. If a scan comes between
        a job's write and that, the log has A to B (doubtful), B to A (ours), and after the approval
        A to B (ours), so ours add up to nothing. Only the approval proves that B is the session's
        work: a call that stashes and restores the user's own edit leaves the same three changes.
        """
        for change in changes:
            doubt, own = self.doubtful.get(change.path), self.own.get(change.path)
            if doubt and own and (doubt.before, doubt.after) == (change.before, own.before):
                self.own[change.path] = change
                del self.doubtful[change.path]
                self.by_others.discard(change.path)

    def _add_own(self, change: Change, event: e.FilesChanged) -> None:
        earlier = self.own.get(change.path)
        if earlier and earlier.after != change.before:
            self.interleaved.add(change.path)
        self.own[change.path] = _combined(earlier, change)
        self._paths_by_call.setdefault(event.call, []).append(change.path)
        if event.authorship == "inferred":
            self.inferred.add((change.path, change.after))
        elif event.authorship == "uncertain":
            self.uncertain.add(change.path)


def is_doubtful(event: e.FilesChanged | e.GitChanged) -> bool:
    """Whether an event's changes may be the session's or someone else's. See `Since`."""
    return event.by == "job" or (event.by == "outside" and event.authorship != "certain")


def _combined(earlier: Change | None, later: Change) -> Change:
    return Change(later.path, earlier.before, later.after) if earlier else later


async def with_bulk(blobs: Blobs, event: e.FilesChanged) -> e.FilesChanged:
    """The event with the changes of its `bulk` among the others."""
    try:
        old, new = filter(None, event.bulk)
        found = await manifests.differences(blobs, old, new)
    except (BadRecord, ValueError):  # `redea gc` has dropped the trees
        return replace(event, bulk=(), ignored=(*event.ignored, "a build's output"))
    return replace(event, bulk=(), changes=(*found, *event.changes))


async def whole_events(store: Store, session: str, after: int = 0) -> AsyncIterator[e.Event]:
    """A session's events, in which every change to a file is spelled out."""
    async for event in events(store, session, after):
        if isinstance(event, e.FilesChanged) and event.bulk:
            event = await with_bulk(store, event)
        yield event


async def since(store: Store, session: str, seq: int, include: Collection[str] = ()) -> Since:
    found = Since(include)
    async for event in whole_events(store, session, seq):
        found.add(event)
    return found


async def in_copy(store: Store, session: str, ledger: Ledger, after: int, until: int = 0) -> Since:
    """What happened between two events of a session that works in a copy, whoever did it there."""
    found = Since(all_after=ledger.copied_at)
    async for event in whole_events(store, session, after):
        if event.seq == until:
            break
        found.add(event)
    return found


async def work_done(store: Store, session: str) -> Since:
    """All that a subagent or an attempt has done in its copy."""
    ledger = (await load(store, session)).ledger
    return await in_copy(store, session, ledger, ledger.copied_at)


async def size_of(store: Store, changes: Sequence[Change]) -> e.Size:
    """The size of these changes, as git would show them."""
    files = [c for c in changes if not (c.ignored or is_folder(c.after or c.before))]
    added = removed = 0
    for change in files:
        old, new = [
            (await store.blob(side.digest) if side and has_bytes(side) else None) or b""
            for side in (change.before, change.after)
        ]
        if is_text(old) and is_text(new):
            for edit in await asyncio.to_thread(edits, lines_of(old), lines_of(new)):
                added += edit.new_end - edit.new_start
                removed += edit.end - edit.start
    return e.Size(len(files), added, removed)


def included(ledger: Ledger, chosen: Collection[str]) -> Collection[str]:
    """The `include` for a session. Nobody else writes to a task's files."""
    return EVERYTHING if ledger.task else chosen


async def claimed_by_others(
    store: Store, session: str, state: State, happened: Since
) -> dict[str, str]:
    """By path, another session in this folder that also takes one of these changes for its own."""
    claimed: dict[str, str] = {}
    ours = {*happened.inferred, *(x for event in happened.git for x in _git_claims(event))}
    is_shared = not (state.copy_of or state.is_attempt)
    for other in (await session_rows(store)).values() if ours and is_shared else ():
        busy = other.owner or other.updated >= happened.began
        is_beside = other.workspace == state.workspace and not (other.parent or other.isolated)
        if other.id == session or not (is_beside and busy):
            continue
        claims = set[tuple[str, Version | str | None]]()
        async for event in events(store, other.id):
            if isinstance(event, e.Forked):
                claims.clear()  # those were its source's
            elif isinstance(event, e.FilesChanged) and event.by in ("call", "merge"):
                recent = event.time >= happened.began
                claims.update((change.path, change.after) for change in event.changes if recent)
            elif isinstance(event, e.GitChanged) and event.time >= happened.began:
                claims.update(_git_claims(event))
        claimed |= {path: other.id for path, _ in claims & ours}
    return claimed


def _git_claims(event: e.GitChanged) -> list[tuple[str, str]]:
    return [(change.path, id_of(change.after)) for change in event.changes if event.by == "call"]


async def manifest_at(store: Store, session: str, seq: int) -> tuple[str | None, bool]:
    """The manifest of the tree just after an event, and whether it is exact.

    If the first baseline came later, that is used, since the session changed nothing before it. It
    is not exact if it is from a later run, as someone else may have changed files in between.
    """
    manifest, changes, planned, exact = None, list[Change](), tuple[Change, ...](), True
    async for event in events(store, session):
        if event.seq > seq and manifest:
            break
        if isinstance(event, e.Baseline):
            manifest, changes = event.manifest, []
        elif isinstance(event, e.FilesPlanned):
            planned = event.changes
        elif isinstance(event, e.FilesChanged) and manifest:
            if any(event.bulk):
                manifest, changes = event.bulk[-1], []
            changes += event.changes
            planned = ()
        elif isinstance(event, e.RunStarted) and event.seq > max(seq, EARLIEST):
            exact = False
    if manifest is None:
        return None, False
    return await manifests.amend(store, manifest, [*changes, *planned]), exact
