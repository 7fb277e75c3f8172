"""Where a session's files are: in place, in a copy of its own, or rebuilt from the journal.

Each kind is a `Workspace` that can be opened, merged into another session's files, and discarded.
The fleet adds one more, a git checkout on a worker.
"""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Self

from msgspec import Struct

from redea.checkouts import checkout_of
from redea.config.declarations import BUILTIN_TOOLS
from redea.config.options import check_workspace
from redea.engine.commits import Arrivals, Place, bring_commits, can_travel
from redea.engine.git import GitRecording
from redea.engine.history.changes import EVERYTHING, manifest_at, since, whole_events
from redea.engine.log import Log
from redea.engine.recording import Author, Recording
from redea.engine.services import Services
from redea.engine.set_aside import changes_to_merge
from redea.errors import RedeaError
from redea.journal.contract import Store
from redea.sandbox.contract import Probe, Sandbox
from redea.sandbox.paths import moved
from redea.sandbox.settings import ADD_DIRS
from redea.session import events as e
from redea.session.changes import Change, Version
from redea.session.git import GitChange
from redea.session.state import State
from redea.settings.declare import Settings
from redea.text import abridged
from redea.views.git import as_losses, describe, own_changes
from redea.views.rewinds import losses
from redea.workspace import manifests, restore
from redea.workspace.contract import restorable
from redea.workspace.copies.builder import ParentFiles
from redea.workspace.copies.manager import Copies, Copy
from redea.workspace.disk import remove_folder, run_in_thread
from redea.workspace.git.repositories import Repositories
from redea.workspace.merge import merge
from redea.workspace.patch import patch
from redea.workspace.settings import ENABLED

_REBUILT = "rebuilt"  # the topic of the notice
_LISTED_LOSSES = 30

# Returns those changes of a merge that the receiving session may make, and a note on each other.
Screen = Callable[[Sequence[Change]], Awaitable[tuple[tuple[Change, ...], list[str]]]]


class Files(Struct, frozen=True):
    """An open workspace."""

    path: str  # where the session and its sandbox see the files
    root: str  # where this process finds them
    project: str  # the top session's folder, whose trust, instructions and extensions apply
    copy: Copy | None = None  # if they are a copy that nobody else writes to
    copies: Copies | None = None  # which that copy is one of
    always_recorded: Collection[str] = ()  # paths from the root, even if git ignores them
    scratch: Path | None = None  # on a worker, the folder for temporary files and caches

    @property
    def namespace(self) -> int | None:
        """The process whose mounts show the files at `path`, if they are mounted."""
        return self.copy.namespace if self.copy else None

    @property
    def original(self) -> str:
        """The real folder, whose protections and rules hold wherever a copy of it lies."""
        return self.copies.workspace if self.copies else self.path

    @property
    def borrowed(self) -> Sequence[str]:
        """The paths in a copy that cannot be removed or replaced."""
        return self.copy.borrowed if self.copy else ()

    def on_host(self, path: str) -> str:
        """Where this process finds a path of the session's."""
        return moved(path, self.path, self.root)

    def identity(self) -> tuple[int, int] | None:
        """Changes when someone replaces or removes the folder."""
        try:
            found = os.stat(self.root)
        except OSError:
            return None
        return found.st_dev, found.st_ino

    def recording(
        self, services: Services, log: Log, settings: Settings, other_author: Callable[[], Author]
    ) -> Recording:
        """A recording of the changes to these files."""
        if self.copy and self.copies:
            hidden = services.hidden(settings, self.original)
            rules = partial(services.git_rules, self.original, settings[ADD_DIRS])
            open_recorder = partial(
                self.copies.recorder, self.copy, settings, services.held_files, hidden.names, rules
            )
        else:
            open_recorder = partial(services.recorder, self.root, settings)
        enabled = settings[ENABLED] and settings[BUILTIN_TOOLS] != ()
        return Recording(
            log,
            services.store,
            services.held_files,
            self.root,
            open_recorder if enabled else None,
            other_author,
            self._git(services, log, settings),
            sole_writer=self.copy is not None,
            always_recorded=self.always_recorded,
        )

    def _git(self, services: Services, log: Log, settings: Settings) -> GitRecording:
        """Only the user's own repositories are held. Those of a copy end with it."""
        paths, is_users = services.paths, not (self.copy or self.scratch) and self.path == self.root
        git = services.host_git(self.path, [self.original, *settings[ADD_DIRS]])
        checkout = checkout_of(self.root, str(paths.home)) if is_users else None
        repositories = Repositories(self.root, git, paths.held if is_users else None)
        return GitRecording(log, repositories, checkout)


class Receiver(Struct, frozen=True):
    """The session into whose files a merge goes."""

    recording: Recording
    sandbox: Sandbox
    screen: Screen
    open_reader: Callable[[Files], Sandbox]  # a read-only sandbox like its own, on other files


class Merge(Struct, frozen=True):
    """What a merge did."""

    is_complete: bool = True
    report: str = ""  # for the model


class Workspace(ABC):
    """The files of one session."""

    @abstractmethod
    def open(self, log: Log) -> AbstractAsyncContextManager[Files]:
        """Make the files available. Those that no longer exist are rebuilt from the log."""

    @abstractmethod
    async def discard(self) -> None:
        """Remove the files, if they are the session's own. They must not be open."""

    async def merge(self, store: Store, session: str, receiver: Receiver) -> Merge:
        """Merge the session's recorded changes, three ways, into another session's files.

        On a conflict nothing is changed. Otherwise its commits follow, and the files are discarded.
        It is safe to repeat this after a crash.
        """
        happened, kept_out = await since(store, session, 0, EVERYTHING), list[str]()
        into, unmerged = receiver.recording, list[str]()
        ledger, cwd = into.log.ledger, into.log.state.workspace
        changes = await changes_to_merge(happened, receiver.sandbox, cwd, store)
        diff = (await patch(filter(restorable, changes), store)).decode(errors="replace")
        async with into.merging:
            if changes and session not in ledger.merged:
                await into.scan_before_write([c.path for c in changes if not c.ignored])
                merged = await merge(changes, into.root, store, into.held)
                unmerged += merged.skipped
                if conflicts := merged.conflicts:
                    details = "\n".join(f"{c.path}: {c.reason}\n{c.detail}" for c in conflicts)
                    heading = "[Nothing was merged, because of conflicts.]"
                    return Merge(False, f"{heading}\n{details}\n{diff}")
                allowed, kept_out = await receiver.screen(merged.changes)
                plan = into.log.record(e.FilesPlanned("merge", allowed, session))
                if problem := await into.apply(plan):
                    remedy = f"`redea diff {session}` prints all of its work."
                    return Merge(False, f"[The merge was not finished. {problem} {remedy}]\n{diff}")
            in_git = await self._bring_commits(own_changes(happened.git), receiver)
        if not (stranded := list(filter(can_travel, in_git.left))):
            await self.discard()
        notes = ["[Its changes are merged into your files.]"] if changes else []
        if arrived := "; ".join(abridged(describe(in_git.made), _LISTED_LOSSES)):
            notes.append(f"[Its commits came along: {arrived}.]")
        notes += (f"[{text}]" for text in (*in_git.advice(), *abridged(kept_out, _LISTED_LOSSES)))
        if skipped := ", ".join(ledger.merged.get(session, ())):
            notes.append(f"[But not these, which could not be changed: {skipped}]")
        # What it did outside the sandbox is not lost with its copy.
        lost = [text for kind, text in happened.lost if kind != "outside"] + as_losses(in_git.left)
        lost += [f"changes to {path}, which could not be merged" for path in unmerged]
        if lost:
            fate = "though its copy is kept" if stranded else "and gone with its copy"
            notes.append(f"[Not merged, {fate}: {'; '.join(lost[:_LISTED_LOSSES])}.]")
        return Merge(not skipped, "\n".join([*notes, diff]) if notes else "")

    async def _bring_commits(self, changes: list[GitChange], receiver: Receiver) -> Arrivals:
        return Arrivals([], changes)


class InPlace(Workspace):
    """Files that belong to someone else: the user's own folder, or those of a parent session."""

    def __init__(self, files: Files) -> None:
        self._files = files

    @contextlib.asynccontextmanager
    async def open(self, log: Log) -> AsyncIterator[Files]:
        yield self._files

    async def merge(self, store: Store, session: str, receiver: Receiver) -> Merge:
        return Merge()  # the changes were made where they belong

    async def discard(self) -> None:
        """Leave them, since they are not the session's."""


class OwnCopy(Workspace):
    """A copy of another session's files, which lasts until it is merged or discarded."""

    def __init__(
        self,
        services: Services,
        name: str,
        source: Files,
        recording: Recording,
        settings: Settings,
        sandbox: Probe,
    ) -> None:
        """`recording`, `settings` and `sandbox` are those of the `source`."""
        self._hidden = services.hidden(settings, source.original)
        self._store, self._name, self._sandbox = services.store, name, sandbox
        self._source, self._recording = source, recording
        paths = services.paths
        self._copies = source.copies or Copies(
            source.path,
            paths.copies(source.path),
            services.store,
            paths.private,
            services.tracked_files,
        )

    @contextlib.asynccontextmanager
    async def open(self, log: Log | None = None) -> AsyncIterator[Files]:
        """Open the copy. If there is none, make it from the source and the log's changes."""
        origin = None if self._copies.exists(self._name) else await self._snapshot()
        copy = await self._copies.open(
            self._name, origin, parent=self._source.copy, mount=self._sandbox.can_mount
        )
        try:
            if origin and log and log.ledger.seq:
                log.record(e.Placed(os.uname().nodename))
                await rebuild(log, self._store, copy.root)
            yield Files(copy.path, copy.root, self._source.project, copy, self._copies)
        finally:
            await copy.close()

    async def _bring_commits(self, changes: list[GitChange], receiver: Receiver) -> Arrivals:
        if not (any(map(can_travel, changes)) and self._copies.exists(self._name)):
            return Arrivals([], changes)
        into, label = receiver.recording, self._name.rpartition(".")[2]
        await into.scan_before_write()
        async with self.open() as files, contextlib.AsyncExitStack() as stack:
            stack.push_async_callback((reader := receiver.open_reader(files)).close)
            target = Place(receiver.sandbox, into.log.state.workspace)
            arrivals = await bring_commits(changes, Place(reader, files.path), target, label)
        await into.scan("call", untouched=receiver.sandbox.untouched)
        return arrivals

    async def _snapshot(self) -> ParentFiles:
        await self._recording.scan_before_write()
        ledger, recorder = self._recording.log.ledger, self._recording.start()
        if not (recorder and ledger.manifest):
            raise RedeaError('A writing subagent needs recording. Use agent "explore" instead.')
        manifest = await manifests.amend(
            self._store, ledger.manifest, list(ledger.amendments.values())
        )
        unrecorded = await recorder.unrecorded()
        return ParentFiles(manifest, unrecorded, self._hidden.names, self._sandbox.tracked_hidden)

    async def discard(self) -> None:
        await self._copies.remove(self._name)


class FromJournal(Workspace):
    """A temporary copy of the recorded files, for a session whose own are on another machine."""

    def __init__(self, services: Services) -> None:
        self._store, self._folder = services.store, services.paths.tmp(services.new_id())

    @contextlib.asynccontextmanager
    async def open(self, log: Log) -> AsyncIterator[Files]:
        if log.state.running:
            raise RedeaError(f"Session {log.session} is between workers. Interrupt it first.")
        self._folder.mkdir(mode=0o700, parents=True)
        try:
            if manifest := (await manifest_at(self._store, log.session, log.ledger.seq))[0]:
                tree = await manifests.load_tree(self._store, manifest)
                await restore.checkout(tree, self._folder, self._store)
            yield Files(log.state.workspace, str(self._folder), str(self._folder))
        finally:
            await self.discard()

    async def discard(self) -> None:
        remove_folder(self._folder)


def in_folder(folder: str | None) -> InPlace:
    """The workspace of a session that works directly in this folder."""
    path = check_workspace(folder)
    return InPlace(Files(path, path, path))


class FileHistory:
    """The latest version of each file that a session changed, and what cannot be rebuilt."""

    def __init__(self) -> None:
        self.versions: dict[str, Version | None] = {}
        self.lost: dict[str, None] = {}  # since the last rebuild
        self.git: list[e.GitChanged] = []  # likewise
        self.worked = False  # a call that can write has run since the last rebuild

    @classmethod
    async def read(cls, store: Store, session: str) -> Self:
        history = cls()
        async for event in whole_events(store, session):
            history._add(event)
        return history

    def _add(self, event: e.Event) -> None:
        match event:
            case e.FilesChanged():
                self.versions.update((change.path, change.after) for change in event.changes)
                self.lost.update((f"{path}, which is not recorded", None) for path in event.ignored)
            case e.ToolStarted():
                self.worked = self.worked or event.effect != "read"
                if event.git:
                    self.lost[f"what `{event.summary}` did to git's own data"] = None
            case e.GitChanged():
                self.git.append(event)
            case e.RecordingFailed() | e.Damaged():
                self.lost.update((loss.text, None) for loss in losses(event))
            case e.Notice() if event.topic == _REBUILT:
                self.lost, self.git, self.worked = {}, [], False

    @property
    def unstored(self) -> list[str]:
        """The changed files whose bytes the journal does not hold, as they were too large."""
        return sorted(
            path for path, last in self.versions.items() if last and not (last.kept or last.ignored)
        )


async def rebuild(log: Log, store: Store, root: str) -> None:
    """Apply a session's recorded changes to a fresh copy of the files that it began with.

    The model is told what could not be rebuilt.
    """
    past = await FileHistory.read(store, log.session)
    found = await run_in_thread(
        lambda: {path: restore.current_version(root, path) for path in past.versions}
    )
    changes = [Change(p, found[p], last) for p, last in past.versions.items() if found[p] != last]
    left = {change.path for change in changes if not restorable(change)}
    stored = [change for change in changes if change.path not in left]
    left.update(await run_in_thread(restore.conflicts, root, stored))
    await restore.apply(root, [change for change in stored if change.path not in left], store)
    if not past.worked:
        return
    too_large = [f"changes to {path}, which is too large or was erased" for path in sorted(left)]
    unfinished, in_git = _unfinished_work(log.state), as_losses(own_changes(past.git))
    lost = abridged([*unfinished, *too_large, *in_git, *past.lost], _LISTED_LOSSES)
    listed = "".join(
        f"\n- {item}" for item in [*lost, "whatever was in /tmp and in package caches"]
    )
    text = (
        "The workspace was rebuilt from the record of your changes. These could not be rebuilt, "
        f"so make them again if you need them:{listed}"
    )
    log.record(e.Notice(text, _REBUILT, shown=True))


def _unfinished_work(state: State) -> Iterator[str]:
    """The commands that were running, whose latest changes were never recorded."""
    for started in state.running_calls:
        if started.effect == "opaque" and started.name != "job":
            yield f"any changes to files by `{started.summary}`"
    for job in state.jobs.values():
        if not (job.end or job.origin.agent):
            yield f"job {job.origin.job} (`{job.origin.command[:200]}`), and its latest changes"
