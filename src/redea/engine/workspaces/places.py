"""Where a session's files are: in place, in a copy of its own, or rebuilt from the journal.

Each kind is a `Workspace` that can be opened, merged into another session's files, and discarded.
The copies are in `copies`. The fleet adds one more kind, a git checkout on a worker.
"""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from msgspec import Struct

from redea.checkouts import Checkout, checkout_of
from redea.config.declarations import BUILTIN_TOOLS
from redea.config.options import check_workspace
from redea.engine.history.changes import manifest_at
from redea.engine.log import Log
from redea.engine.recording.commits import Place
from redea.engine.recording.files import Author, Recording
from redea.engine.recording.git import GitRecording, OnRefsChanged
from redea.engine.services import Services
from redea.engine.workspaces.merging import Receiver, Work
from redea.errors import RedeaError
from redea.sandbox.contract import SandboxOptions
from redea.sandbox.paths import moved
from redea.sandbox.settings import ADD_DIRS, NETWORK_ALLOW
from redea.session.git import GitChange
from redea.settings.declare import Settings
from redea.views.merges import MergeReport
from redea.workspace import manifests, restore
from redea.workspace.copies.manager import Copies, Copy
from redea.workspace.disk import remove_folder
from redea.workspace.git.repositories import Repositories
from redea.workspace.settings import ENABLED


class Files(Struct, frozen=True):
    """An open workspace."""

    path: str  # where the session and its sandbox see the files
    root: str  # where this process finds them
    project: str  # the top session's folder, whose trust, instructions and extensions apply
    copy: Copy | None = None  # if they are a copy
    copies: Copies | None = None  # which that copy is one of
    always_recorded: Collection[str] = ()  # paths from the root, even if git ignores them
    scratch: Path | None = None  # on a worker, the folder for temporary files and caches
    is_isolated: bool = False  # they are a copy that the user may work in too
    packages: str = ""  # on a worker, the package caches that the repository's tasks share
    # On a worker, brings a saved commit to the task's branch, and returns the branch's tip.
    push: Callable[[str], Awaitable[str]] | None = None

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
        return self.copy.description.borrowed if self.copy else ()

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
        self,
        services: Services,
        log: Log,
        settings: Settings,
        other_author: Callable[[], Author],
        on_refs: OnRefsChanged | None = None,
    ) -> Recording:
        """A recording of the changes to these files."""
        if self.copy and self.copies:
            hidden = services.hidden(settings, self.original)
            rules = partial(services.git_rules, self.original, settings[ADD_DIRS])
            open_recorder = partial(
                self.copies.recorder, self.copy, settings, services.held_files, hidden.hides, rules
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
            self._git(services, log, settings, on_refs),
            sole_writer=self.copy is not None and not self.is_isolated,
            always_recorded=self.always_recorded,
        )

    def repositories(self, services: Services, added: Sequence[str]) -> Repositories:
        """Only the user's own repositories are held. Those of a copy end with it."""
        git = services.host_git(self.path, [self.original, *added])
        held = services.paths.held if self._is_users else None
        copy = str(self.copy.folder) if self.copy and not services.paths.scratch else ""
        return Repositories(self.root, git, held, copy)

    @property
    def _is_users(self) -> bool:
        """Whether these are the user's own files: no copy, and not on a worker."""
        return not (self.copy or self.scratch) and self.path == self.root

    def _git(
        self, services: Services, log: Log, settings: Settings, on_refs: OnRefsChanged | None
    ) -> GitRecording:
        # A repository above the workspace counts only if it is the user's, or the copy overlays it.
        is_own = self._is_users or (self.copy and self.copy.description.git)
        checkout = checkout_of(self.path, str(services.paths.home)) if is_own else None
        if checkout:
            prefix = self.root.removesuffix(self.path)
            checkout = Checkout(*(prefix + path for path in checkout))
        return GitRecording(log, self.repositories(services, settings[ADD_DIRS]), checkout, on_refs)

    @contextlib.asynccontextmanager
    async def place(
        self, services: Services, settings: Settings, *, writable: bool = False
    ) -> AsyncIterator[Place]:
        """Open a sandbox on these files for redea's own commands, with no network."""
        options = SandboxOptions(
            settings.replaced({NETWORK_ALLOW.key: ()}),
            self.path,
            read_only=not writable,
            private=services.paths.private,
            cache=str(services.paths.packages(self.original)),
            environ=services.environ,
            namespace=self.namespace,
            original=self.original,
            shared=False,
        )
        sandbox = services.sandbox(options)
        try:
            yield Place(sandbox, self.path)
        finally:
            await sandbox.close()


class Workspace(ABC):
    """The files of one session."""

    @abstractmethod
    def open(self, log: Log) -> AbstractAsyncContextManager[Files]:
        """Make the files available. Those that no longer exist are rebuilt from the log."""

    @abstractmethod
    async def discard(self) -> None:
        """Remove the files, if they are the session's own. They must not be open."""

    async def merge(self, work: Work, receiver: Receiver) -> tuple[MergeReport, list[GitChange]]:
        """Merge work that was done here into another session's files. See `merge_work`.

        By default there is nothing to do, since the changes were made where they belong.
        """
        return MergeReport(receiver.recording.log.state.workspace), []


class InPlace(Workspace):
    """Files that belong to someone else: the user's own folder, or those of a parent session."""

    def __init__(self, files: Files) -> None:
        self._files = files

    @contextlib.asynccontextmanager
    async def open(self, log: Log) -> AsyncIterator[Files]:
        yield self._files

    async def discard(self) -> None:
        """Leave them, since they are not the session's."""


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
