"""Finds, opens and removes the copies of one workspace, and the checkouts that they share."""

import asyncio
import contextlib
import fcntl
import os
import sys
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from redea.checkouts import GitRules
from redea.errors import RedeaError, cause_of
from redea.session.changes import Change, Version, digest_of
from redea.settings.declare import Settings
from redea.workspace import manifests
from redea.workspace.contract import (
    BadRecord,
    Blobs,
    Hides,
    Recorder,
    net,
    nothing_hidden,
    without_ignored,
)
from redea.workspace.copies.builder import (
    DESCRIPTION_FILE,
    CopyBuilder,
    MountRefused,
    ParentFiles,
    read_description,
)
from redea.workspace.disk import empty_folder, remove_folder, run_in_thread
from redea.workspace.held import HeldFiles
from redea.workspace.recording.recorder import open_recorder
from redea.workspace.restore import checkout
from redea.workspace.tracked import TrackedFiles

_MAX_CHANGES_FROM_CHECKOUT = 200  # with more, a new checkout is made


class CopyError(RedeaError):
    """A copy cannot be made, opened or removed."""


class Copy(Struct):
    """An open copy. No other process can open or remove it meanwhile."""

    root: str  # where the host finds the files while it is open, to merge and apply into
    path: str  # where the subagent sees them: the workspace of its session and its sandbox
    namespace: int | None  # for the sandbox: the process whose mounts show them there
    borrowed: Sequence[str]  # these can be emptied, but not removed; files are read-only
    cache: Path  # for its recorder
    _stack: contextlib.AsyncExitStack

    async def close(self) -> None:
        """Unmount it, keeping its files. First close its sandbox, recorder and child copies."""
        await self._stack.aclose()


class Copies:
    """The copies of one workspace, which are kept in `folder` and named after their subagents."""

    def __init__(
        self,
        workspace: str,
        folder: Path,
        blobs: Blobs,
        private: Sequence[str],
        tracked: TrackedFiles | None = None,
    ) -> None:
        self.workspace, self._folder = os.path.realpath(workspace), Path(os.path.realpath(folder))
        self._blobs, self._private = blobs, [*private, str(folder)]
        self._checkouts = _Checkouts(self._folder / "checkouts", blobs, tracked)
        below = (os.path.relpath(os.path.realpath(path), self.workspace) for path in self._private)
        self._private_inside = {path for path in below if path.split("/")[0] != ".."}
        # A mount on the workspace would cover a store that is inside it.
        self._mountable = sys.platform == "linux" and not self._private_inside
        self._overlays = self._mountable  # until one is refused

    def exists(self, name: str) -> bool:
        return read_description(self.folder_of(name)) is not None

    async def open(
        self,
        name: str,
        origin: ParentFiles | None,
        *,
        parent: Copy | None = None,
        mount: bool = True,
    ) -> Copy:
        """Reopen the copy of this name, or else make it from `origin`.

        `parent` is the parent's own copy, if it has one. Pass `mount` only if the sandbox can show
        a copy at the workspace's path. Without it, a new copy is a plain one at a path of its own.
        """
        folder = self.folder_of(name)
        mount = mount and self._mountable and (not parent or parent.namespace is not None)
        source, above = (parent.root, parent.namespace) if parent else (self.workspace, None)
        builder = CopyBuilder(folder, self.workspace, source, above, self._checkouts.folder)
        with _as_copy_error():
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(_lock_copy(folder))
                stack.push_async_callback(builder.unmount)
                if not read_description(folder) and origin:
                    await self._make(builder, origin, mount)
                if not (description := read_description(folder)):
                    raise CopyError(f"The files of subagent {name} are gone. Start a new one.")
                if description.checkout and not mount:
                    raise MountRefused("this session does not use the native sandbox")
                if mount and not builder.namespace:
                    await builder.mount(description)
                root = builder.root(description)
                return Copy(
                    root,
                    self.workspace if builder.namespace else root,
                    builder.namespace,
                    description.borrowed,
                    builder.cache(description),
                    stack.pop_all(),
                )

    def recorder(
        self,
        copy: Copy,
        settings: Settings,
        held: HeldFiles,
        hides: Hides = nothing_hidden,
        git_rules: Callable[[], GitRules] = GitRules,
    ) -> Recorder:
        """Start a recorder for an open copy."""
        return open_recorder(
            copy.root,
            self._blobs,
            copy.cache,
            settings,
            held=held,
            private=self._private,
            hides=hides,
            workspace=self.workspace,
            git_rules=git_rules,
        )

    async def remove(self, name: str) -> None:
        """Delete a copy, which must be closed."""
        with _as_copy_error():
            await remove_copy(self.folder_of(name))

    async def sweep(self, keep: Sequence[str] | None = None, spare_checkouts: int = 1) -> None:
        """Remove half-made copies and, if `keep` is given, the closed ones that it does not name.

        Then remove the checkouts that no copy needs, apart from the `spare_checkouts` used last.
        """
        wanted = None if keep is None else set(map(self.folder_of, keep))
        with _as_copy_error():
            for folder in self._copy_folders():
                if not read_description(folder) or (wanted is not None and folder not in wanted):
                    with contextlib.suppress(CopyError):
                        await remove_copy(folder)
            await self._checkouts.sweep(
                lambda: {
                    d.checkout
                    for d in map(read_description, self._copy_folders())
                    if d and d.checkout
                },
                spare_checkouts,
            )

    def folder_of(self, name: str) -> Path:
        return self._folder / f"view-{digest_of(name.encode())[:24]}"

    def _copy_folders(self) -> list[Path]:
        return list(self._folder.glob("view-*"))

    async def _make(self, builder: CopyBuilder, origin: ParentFiles, mount: bool) -> None:
        await run_in_thread(empty_folder, str(builder.folder))
        if mount and self._overlays:
            try:
                builder.start_helper()
                async with self._checkouts.using():
                    checkout, changes = await self._checkout(origin.manifest)
                    await builder.make_overlay(checkout, changes, origin, self._blobs)
                return
            except MountRefused:
                await builder.unmount()
                await run_in_thread(empty_folder, str(builder.folder))
        await builder.make_plain(origin, self._private_inside)

    async def _checkout(self, manifest: str) -> tuple[str, list[Change]]:
        """Return a checkout and the changes from it to the manifest, making one if need be."""
        if found := await self._checkouts.find(manifest):
            return found
        with _lock_copy(folder := self.folder_of(os.urandom(8).hex())):
            try:
                await CopyBuilder(folder, self.workspace, self.workspace, None, folder).probe()
            except MountRefused:
                self._overlays = False
                raise
            finally:
                await run_in_thread(remove_folder, folder)
        return await self._checkouts.make(manifest)


async def remove_copy(folder: Path) -> None:
    """Delete the copy in a folder. Raises CopyError if it is open."""
    with _lock_copy(folder):
        # The description goes first, so that half a copy never passes for one.
        (folder / DESCRIPTION_FILE).unlink(missing_ok=True)
        await run_in_thread(remove_folder, folder)


class _Checkouts:
    """Cached checkouts of recorded trees, named by manifest. Overlays need them unchanged."""

    def __init__(self, folder: Path, blobs: Blobs, tracked: TrackedFiles | None) -> None:
        self.folder, self._blobs, self._tracked = folder, blobs, tracked

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[None]:
        """Keep checkouts from being swept during the block."""
        async with _locked(self.folder / "using.lock", fcntl.LOCK_SH):
            yield

    async def make(self, manifest: str) -> tuple[str, list[Change]]:
        """Check out a manifest, unless another process did while this one waited its turn."""
        async with _locked(self.folder / "making.lock", fcntl.LOCK_EX):
            if found := await self.find(manifest):
                return found
            partial = self.folder / "partial"
            await run_in_thread(remove_folder, partial)
            tree = without_ignored(await manifests.load_tree(self._blobs, manifest))
            if self._tracked:
                tree = await self._tracked.stored_tree(self._blobs, tree)
            await checkout(tree, partial / "files", self._blobs)
            partial.rename(self.folder / manifest)
        return manifest, []

    async def find(self, manifest: str) -> tuple[str, list[Change]] | None:
        """Return a checkout that is close to the manifest, and the changes that lead there."""
        for name in sorted(self._names(), key=manifest.__ne__)[:3]:
            with contextlib.suppress(BadRecord):  # the store has dropped its manifest
                found = await manifests.differences(self._blobs, name, manifest)
                if self._tracked:
                    found = await self._tracked.stored_changes(self._blobs, found)
                changes = net(Change(c.path, _kept(c.before), _kept(c.after)) for c in found)
                if len(changes) <= _MAX_CHANGES_FROM_CHECKOUT:
                    os.utime(self.folder / name)
                    return name, changes
        return None

    def _names(self) -> list[str]:
        """Return the checkouts' names, the most recently used first."""
        found = [path for path in self.folder.iterdir() if len(path.name) == 64]
        return [path.name for path in sorted(found, key=lambda path: -path.stat().st_mtime)]

    async def sweep(self, needed: Callable[[], Collection[str]], spare_checkouts: int) -> None:
        async with _locked(self.folder / "using.lock", fcntl.LOCK_EX):
            await run_in_thread(remove_folder, partial := self.folder / "partial")
            wanted = needed()
            for name in [name for name in self._names() if name not in wanted][spare_checkouts:]:
                (self.folder / name).rename(partial)  # half a checkout must never pass for one
                await run_in_thread(remove_folder, partial)


@contextlib.contextmanager
def _lock_copy(folder: Path) -> Iterator[None]:
    """Create and lock a copy's folder. Raises CopyError if it is in use."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CopyError("A subagent's files are in use. Stop its session first.") from None
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _as_copy_error() -> Iterator[None]:
    try:
        yield
    except MountRefused as refusal:
        raise CopyError(
            f"A subagent's files cannot be mounted again: {refusal}. "
            "Resume with the sandbox, and on the system, that it started with."
        ) from None
    except OSError as error:
        raise CopyError(
            f"Cannot keep a subagent's files: {cause_of(error)}. "
            "Check that redea's folder is writable and has room, or run `redea gc`."
        ) from error


def _kept(version: Version | None) -> Version | None:
    return version if version and version.kept and not version.ignored else None


@contextlib.asynccontextmanager
async def _locked(path: Path, kind: int) -> AsyncIterator[None]:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.open("ab") as file:
        while True:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.02)
        yield
