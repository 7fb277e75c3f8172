"""The `Workspace`s that are copies: of a parent's files for its child, or of the user's folder."""

import contextlib
import os
from abc import abstractmethod
from collections.abc import AsyncIterator
from functools import partial

from redea.checkouts import checkout_of
from redea.config.options import check_workspace
from redea.engine.log import Log, load
from redea.engine.recording.commits import GitOutcome, Place, bring_commits
from redea.engine.recording.files import Recording
from redea.engine.services import Services
from redea.engine.workspaces.merging import Receiver, Work, merge_work
from redea.engine.workspaces.past_files import restore_to_event
from redea.engine.workspaces.places import Files, Workspace, in_folder
from redea.engine.workspaces.rebuilding import FileHistory, rebuild
from redea.errors import RedeaError
from redea.sandbox.contract import Probe
from redea.sandbox.settings import ADD_DIRS
from redea.session import events as e
from redea.session.git import GitChange
from redea.session.state import State
from redea.settings.declare import Settings
from redea.views.merges import MergeReport
from redea.workspace import manifests
from redea.workspace.contract import RecordingError
from redea.workspace.copies.builder import ParentFiles
from redea.workspace.recording.recorder import Recorder


class OwnCopy(Workspace):
    """A copy of other files, which lasts until it is discarded. `settings` are its session's."""

    def __init__(self, services: Services, name: str, source: Files, settings: Settings) -> None:
        self._services, self._name, self._source = services, name, source
        self._settings, self._copies = settings, source.copies or services.copies(source.path)

    @property
    def folder(self) -> str:
        """The real folder."""
        return self._source.original

    @property
    def exists(self) -> bool:
        return self._copies.exists(self._name)

    @abstractmethod
    def open(self, log: Log | None = None) -> contextlib.AbstractAsyncContextManager[Files]:
        """Open the copy. If there is none, make it from the source and the log's changes."""

    @contextlib.asynccontextmanager
    async def _opened(
        self, origin: ParentFiles | None, *, mount: bool, is_isolated: bool = False
    ) -> AsyncIterator[Files]:
        copies, source = self._copies, self._source
        copy = await copies.open(self._name, origin, parent=source.copy, mount=mount)
        try:
            yield Files(copy.path, copy.root, source.project, copy, copies, is_isolated=is_isolated)
        finally:
            await copy.close()

    async def _origin(self, manifest: str, recorder: Recorder, probe: Probe) -> ParentFiles:
        services, real = self._services, self._source.original
        return ParentFiles(
            manifest,
            await recorder.unrecorded(),
            services.hidden(self._settings, real).hides,
            probe.tracked_hidden,
            checkout_of(real, str(services.paths.home)),
            services.host_git(real, self._settings[ADD_DIRS]).path,
        )

    async def merge(self, work: Work, receiver: Receiver) -> tuple[MergeReport, list[GitChange]]:
        work.changes = self._copies.own_changes(self._name, work.changes)
        return await merge_work(work, receiver, partial(self._bring_commits, work, receiver))

    async def _bring_commits(self, work: Work, receiver: Receiver) -> GitOutcome:
        if not self.exists:
            return GitOutcome([], work.git)
        target = Place(receiver.sandbox, receiver.recording.log.state.workspace)
        async with self.open() as files, files.place(self._services, self._settings) as source:
            return await bring_commits(work.git, source, target, self._name.rpartition(".")[2])

    async def flatten(self) -> str:
        """Return a folder in which any program finds the files."""
        hides = self._services.hidden(self._settings, self._source.original).hides
        return await self._copies.flatten(self._name, hides, self._source.copy)

    async def discard(self) -> None:
        await self._copies.remove(self._name)


class ChildCopy(OwnCopy):
    """The copy of a subagent or an attempt, which is made from its parent's present files."""

    def __init__(
        self,
        services: Services,
        name: str,
        source: Files,
        settings: Settings,
        parent: tuple[Recording, Probe] | None = None,
    ) -> None:
        """Without the `parent`'s recording and sandbox, only a copy that exists can be opened."""
        super().__init__(services, name, source, settings)
        self._parent = parent

    @contextlib.asynccontextmanager
    async def open(self, log: Log | None = None) -> AsyncIterator[Files]:
        store, origin = self._services.store, None
        if self._parent and not self.exists:
            recording, probe = self._parent
            recorder, ledger = await recording.catch_up(), recording.log.ledger
            assert ledger.manifest
            manifest = await manifests.amend(store, ledger.manifest, [*ledger.amendments.values()])
            origin = await self._origin(manifest, recorder, probe)
        mount = not self._parent or self._parent[1].can_mount
        async with self._opened(origin, mount=mount) as files:
            if origin and log and log.ledger.seq:
                log.record(e.Placed(os.uname().nodename))
                past = await FileHistory.read(store, log.session, log.ledger.copied_at)
                await rebuild(log, store, files.root, past)
            yield files


class Isolated(OwnCopy):
    """The copy of an isolated session, which is made from the user's folder."""

    def __init__(
        self, services: Services, name: str, folder: str | None, settings: Settings
    ) -> None:
        real = check_workspace(folder)
        super().__init__(services, name, Files(real, real, real), settings)

    @contextlib.asynccontextmanager
    async def open(self, log: Log | None = None) -> AsyncIterator[Files]:
        if log and not log.ledger.seq:
            async with self._for_new_session(log) as files:
                yield files
            return
        # A placement that no baseline has followed may be a rebuild that a crash cut short.
        if log and (not self.exists or (log.ledger.placement and not log.ledger.manifest)):
            await self._rebuild(log)
        async with self._opened(None, mount=True, is_isolated=True) as files:
            yield files

    @contextlib.asynccontextmanager
    async def _for_new_session(self, log: Log) -> AsyncIterator[Files]:
        """Make and open the copy, and remove it again if the session never begins."""
        try:
            async with self._made() as (files, _):
                yield files
        finally:
            if not log.ledger.seq:
                await self.discard()

    @contextlib.asynccontextmanager
    async def _made(self) -> AsyncIterator[tuple[Files, str]]:
        """Make and open the copy, in place of any that a crash left. Also yields its manifest."""
        if self.exists:
            await self.discard()
        services, real, settings = self._services, self._source, self._settings
        async with contextlib.AsyncExitStack() as stack:
            recorder = services.recorder(real.path, settings, watch=False)
            stack.push_async_callback(recorder.close)
            place = await stack.enter_async_context(real.place(services, settings))
            try:
                probe, manifest = await place.sandbox.probe(), await recorder.baseline()
            except RecordingError as error:
                raise RedeaError(f"A copy of the files needs recording. {error}") from None
            origin = await self._origin(manifest, recorder, probe)
        async with self._opened(origin, mount=probe.can_mount, is_isolated=True) as files:
            yield files, manifest

    async def _rebuild(self, log: Log) -> None:
        """Make the copy again from the record, as after `redea gc` has removed a merged one."""
        log.record(e.Placed(os.uname().nodename))
        await log.commit()
        async with self._made() as (files, manifest):
            lacking = await restore_to_event(
                self._services, files, manifest, log.session, log.ledger.seq
            )
        text = "The copy of the files was made again, with the packages that the real folder has."
        log.record(e.Notice(" ".join([text, *lacking]), shown=True))

    async def fork_from(self, source: str, state: State, seq: int | None) -> tuple[str, list[str]]:
        """Make the copy for a fork: of the source's files as they are, or were at an event.

        Returns the path at which the fork sees them, and warnings about what they lack.
        """
        services, manifest = self._services, None
        async with contextlib.AsyncExitStack() as stack:
            if state.copy_of and self._copies.exists(source):
                await self._copies.duplicate(source, self._name)
                files = await stack.enter_async_context(self.open())
            else:
                files, manifest = await stack.enter_async_context(self._made())
                if seq is None and (state.copy_of or state.parent_session):
                    seq = await services.store.head(source)
            lacking = await restore_to_event(services, files, manifest, source, seq) if seq else []
            return files.path, lacking


def stored_workspace(
    services: Services, session: str, state: State, settings: Settings
) -> Workspace:
    """The files of a session that has begun, and that is no child of another."""
    if state.copy_of:
        return Isolated(services, session, state.copy_of, settings)
    return in_folder(state.workspace)


@contextlib.asynccontextmanager
async def stored_copy(
    services: Services, session: str, settings: Settings
) -> AsyncIterator[OwnCopy]:
    """The copy of an isolated session or of a child. The caller need not own the session."""
    state = (await load(services.store, session)).state
    if state.copy_of:
        yield Isolated(services, session, state.copy_of, settings)
        return
    if not (parent := state.parent_session):
        raise RedeaError(f"Session {session} works in {state.workspace} itself, and has no copy.")
    above = (await load(services.store, parent)).state
    async with contextlib.AsyncExitStack() as stack:
        if above.copy_of or above.parent_session:
            copy = await stack.enter_async_context(stored_copy(services, parent, settings))
            source = await stack.enter_async_context(copy.open())
        else:
            source = Files(above.workspace, above.workspace, above.workspace)
        yield ChildCopy(services, session, source, settings)
