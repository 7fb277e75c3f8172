"""Finds, opens and removes the copies of one workspace."""

import contextlib
import fcntl
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from msgspec import Struct

from redea.checkouts import GitRules
from redea.errors import cause_of
from redea.session.changes import Change, digest_of
from redea.settings.declare import Settings
from redea.workspace.contract import BadRecord, Blobs, Hides, nothing_hidden
from redea.workspace.copies.builder import (
    DESCRIPTION_FILE,
    CopyBuilder,
    CopyDescription,
    ParentFiles,
    is_own_change,
    read_description,
)
from redea.workspace.copies.checkouts import Checkouts
from redea.workspace.copies.locks import (
    CopyError,
    announce_mount,
    announced_mounts,
    lock_copy,
    locked,
)
from redea.workspace.copies.mounting import MountRefused
from redea.workspace.disk import empty_folder, remove_folder, run_in_thread
from redea.workspace.held import HeldFiles
from redea.workspace.recording.recorder import Recorder
from redea.workspace.tracked import TrackedFiles


class Copy(Struct):
    """An open copy. Other processes can open it too, but none can remove it meanwhile."""

    root: str  # where the host finds the files while it is open, to merge and apply into
    path: str  # where its session and its sandbox see them
    namespace: int | None  # for the sandbox: the process whose mounts show them there
    folder: Path  # where it is kept
    description: CopyDescription
    cache: Path  # for its recorder
    _stack: contextlib.AsyncExitStack

    async def close(self) -> None:
        """Unmount it, keeping its files. First close its sandbox, recorder and child copies."""
        await self._stack.aclose()


class Copies:
    """The copies of one workspace, which are kept in `folder` and named after their sessions."""

    def __init__(
        self,
        workspace: str,
        folder: Path,
        blobs: Blobs,
        private: Sequence[str],
        tracked: TrackedFiles | None = None,
    ) -> None:
        self.workspace, self._folder = os.path.realpath(workspace), Path(os.path.realpath(folder))
        self._blobs, self._private, self._tracked = blobs, [*private, str(folder)], tracked
        self._checkouts = Checkouts(self._folder / "checkouts", blobs, tracked)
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
        builder = self._builder(name, parent)
        folder, is_new = builder.folder, origin and not self.exists(name)
        # A copy of a copy is mounted in its parent's namespace, so the parent must have one.
        is_below_plain = is_new and parent and parent.namespace is None
        mount = mount and self._mountable and not is_below_plain
        with _as_copy_error():
            async with contextlib.AsyncExitStack() as stack:
                lock = stack.enter_context(
                    lock_copy(folder, fcntl.LOCK_EX if is_new else fcntl.LOCK_SH)
                )
                stack.push_async_callback(builder.unmount)
                if origin and not self.exists(name):  # again, now that it is locked
                    await self._make(builder, origin, mount)
                if not (description := read_description(folder)):
                    raise CopyError(f"The files of {name} are gone. Start a new session.")
                if description.checkout and not mount:
                    raise MountRefused("this session does not use the native sandbox")
                if mount and not description.is_relocated:
                    await self._mount(builder, description, stack)
                fcntl.flock(lock, fcntl.LOCK_SH)
                root, namespace = builder.root(description), builder.namespace
                path, cache = self.workspace if namespace else root, builder.cache(description)
                return Copy(root, path, namespace, folder, description, cache, stack.pop_all())

    async def _mount(
        self, builder: CopyBuilder, description: CopyDescription, stack: contextlib.AsyncExitStack
    ) -> None:
        """Mount a copy, or join a process that has it mounted, and announce that until closing."""
        mounts = builder.folder / "mounts"
        async with locked(builder.folder / "mounting.lock"):
            for other in () if builder.namespace else announced_mounts(mounts):
                if await builder.join(other):
                    break
            if not builder.namespace:
                await builder.mount(description)
            if builder.namespace:
                stack.enter_context(announce_mount(mounts, builder.namespace))

    async def duplicate(self, source: str, name: str) -> None:
        """Make a copy that has what another has now, and that does not depend on it."""
        builder, other = self._builder(name, None), self.folder_of(source)
        with _as_copy_error(), lock_copy(other, fcntl.LOCK_SH), lock_copy(builder.folder):
            if not (description := read_description(other)):
                raise CopyError(f"The files of {source} are gone.")
            await run_in_thread(empty_folder, str(builder.folder))
            await builder.make_like(other, description)

    async def flatten(self, name: str, hides: Hides, parent: Copy | None) -> str:
        """Return a folder in which any program finds a copy's files, making one if need be."""
        builder = self._builder(name, parent)
        description = read_description(builder.folder)
        if description and description.git:
            raise CopyError(
                "This folder's git data lies outside it, so only a program that starts in the "
                f"copy's mounts can see it. Start your editor with: redea shell {name} -- EDITOR ."
            )
        if description and not description.is_relocated:
            with _as_copy_error(), lock_copy(builder.folder):
                try:
                    await builder.flatten(description, hides)
                finally:
                    await builder.unmount()
        return f"{builder.folder}/files"

    def own_changes(self, name: str, changes: Iterable[Change]) -> list[Change]:
        """Return a copy's changes without the parent's, which show through what it borrows."""
        folder = self.folder_of(name)
        borrowed = description.borrowed if (description := read_description(folder)) else []
        return [change for change in changes if is_own_change(folder, borrowed, change.path)]

    def merging(self) -> AbstractAsyncContextManager[None]:
        """Wait until no other process merges into the real folder, and keep them waiting."""
        return locked(self._folder / "merging.lock")

    def _builder(self, name: str, parent: Copy | None) -> CopyBuilder:
        source, above = (parent.root, parent.namespace) if parent else (self.workspace, None)
        return CopyBuilder(self.folder_of(name), self.workspace, source, above, self._checkouts)

    def recorder(
        self,
        copy: Copy,
        settings: Settings,
        held: HeldFiles,
        hides: Hides = nothing_hidden,
        git_rules: Callable[[], GitRules] = GitRules,
    ) -> Recorder:
        """Start a recorder for an open copy."""
        return Recorder(
            copy.root,
            self._blobs,
            copy.cache,
            settings,
            held=held,
            private=self._private,
            hides=hides,
            workspace=self.workspace,
            tracked=self._tracked,
            git_rules=git_rules,
        )

    async def remove(self, name: str) -> None:
        """Delete a copy, which must be closed."""
        with _as_copy_error():
            await remove_copy(self.folder_of(name))

    async def sweep(self) -> None:
        """Remove the half-made copies that are not in use, and the checkouts that no copy needs."""

        def needed() -> set[str]:
            descriptions = map(read_description, self.folders())
            return {x.checkout for x in descriptions if x and x.checkout}

        with _as_copy_error():
            for folder in self.folders():
                if not read_description(folder):
                    with contextlib.suppress(CopyError):
                        await remove_copy(folder)
            await self._checkouts.sweep(needed)

    def folder_of(self, name: str) -> Path:
        return self._folder / f"view-{digest_of(name.encode())[:24]}"

    def folders(self) -> list[Path]:
        """Return the folder of each copy, whole or half made."""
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
            except (MountRefused, BadRecord):  # a plain copy needs neither mounts nor the record
                await builder.unmount()
                await run_in_thread(empty_folder, str(builder.folder))
        await builder.make_plain(origin, self._private_inside, mount)

    async def _checkout(self, manifest: str) -> tuple[str, list[Change]]:
        """Return a checkout and the changes from it to the manifest, making one if need be."""
        if found := await self._checkouts.find(manifest):
            return found
        builder = self._builder(os.urandom(8).hex(), None)
        with lock_copy(folder := builder.folder):
            try:
                await builder.probe()
            except MountRefused:
                self._overlays = False
                raise
            finally:
                await run_in_thread(remove_folder, folder)
        return await self._checkouts.make(manifest)


async def remove_copy(folder: Path) -> None:
    """Delete the copy in a folder. Raises CopyError if it is open."""
    with lock_copy(folder):
        # The description goes first, so that half a copy never passes for one.
        (folder / DESCRIPTION_FILE).unlink(missing_ok=True)
        await run_in_thread(remove_folder, folder)


@contextlib.contextmanager
def _as_copy_error() -> Iterator[None]:
    try:
        yield
    except MountRefused as refusal:
        raise CopyError(
            f"The copy of the files cannot be mounted again: {refusal}. "
            "Resume with the sandbox, and on the system, that it started with."
        ) from None
    except OSError as error:
        raise CopyError(
            f"Cannot keep a copy of the files: {cause_of(error)}. "
            "Check that redea's folder is writable and has room, or run `redea gc`."
        ) from error
