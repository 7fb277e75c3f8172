"""A subagent's own view of its parent's files: finding, opening and removing it."""

import asyncio
import contextlib
import fcntl
import os
import sys
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from redea.errors import RedeaError
from redea.session.files import Change, Version, digest_of
from redea.settings.declare import Settings
from redea.workspace import manifests
from redea.workspace.contract import BadRecord, Blobs, Recorder, net
from redea.workspace.copies.builder import DESCRIPTION, Layering, Refused, read_description
from redea.workspace.disk import empty_folder, remove_folder, run_in_thread
from redea.workspace.recording.recorder import open_recorder
from redea.workspace.restore import checkout


class CopyError(RedeaError):
    """A view cannot be made, opened or removed."""


class ParentFiles(Struct, frozen=True):
    """The parent's files, just after a look."""

    manifest: str  # with the later changes and adoptions amended
    unrecorded: Sequence[str]  # from its recorder


@dataclass
class Copy:
    root: str  # where the host finds the files while it is open, to merge and apply into
    path: str  # where the child sees them: the workspace of its session and its sandbox
    namespace: int | None  # for the sandbox: the process whose mounts show them there
    borrowed: Sequence[str]  # these can be emptied, but not removed; files are read-only
    cache: Path  # for its recorder
    _stack: contextlib.AsyncExitStack = field(repr=False)

    async def close(self) -> None:
        """Close its sandbox, its recorder and its children's views first. The files stay."""
        await self._stack.aclose()


class Copies:
    """The views of one workspace. Their `folder` holds work, so it is no disposable cache."""

    def __init__(self, workspace: str, folder: Path, blobs: Blobs, private: Sequence[str]) -> None:
        self._place, self._folder = os.path.realpath(workspace), Path(os.path.realpath(folder))
        self._blobs, self._private = blobs, [*private, str(folder)]
        self._checkouts = Checkouts(self._folder / "checkouts", blobs)
        below = (os.path.relpath(os.path.realpath(path), self._place) for path in self._private)
        self._hidden = {path for path in below if path.split("/")[0] != ".."}
        # A mount on the workspace would cover a store that is inside it.
        self._mountable = sys.platform == "linux" and not self._hidden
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
        """Reopen the view of this name, or else make it from `origin`.

        `parent` is the parent's own view, if it has one. Without `mount`, which is for the native
        sandbox, a new view is a copy at a path of its own.
        """
        home = self.folder_of(name)
        mount = mount and self._mountable and (not parent or parent.namespace is not None)
        source, above = (parent.root, parent.namespace) if parent else (self._place, None)
        layering = Layering(home, self._place, source, above, self._checkouts.folder)
        with _explained():
            async with contextlib.AsyncExitStack() as stack:
                stack.enter_context(_owning(home))
                stack.push_async_callback(layering.unmount)
                if not read_description(home) and origin:
                    await self._make(layering, origin, mount)
                if not (description := read_description(home)):
                    raise CopyError(f"The files of subagent {name} are gone. Start a new one.")
                if description.checkout and not mount:
                    raise Refused("this session does not use the native sandbox")
                if mount and not layering.namespace:
                    await layering.mount(description)
                root = layering.root(description)
                return Copy(
                    root,
                    self._place if layering.namespace else root,
                    layering.namespace,
                    description.borrowed,
                    layering.cache(description),
                    stack.pop_all(),
                )

    def recorder(self, view: Copy, settings: Settings) -> Recorder:
        return open_recorder(
            view.root, self._blobs, view.cache, settings, private=self._private, place=self._place
        )

    async def remove(self, name: str) -> None:
        """It must be closed."""
        with _explained():
            await remove_copy(self.folder_of(name))

    async def sweep(self, keep: Sequence[str] | None = None, spare_checkouts: int = 1) -> None:
        """Remove half-made views, closed ones that are not in `keep` if it is given, and the
        checkouts that no view needs, apart from the `spare` that were used last."""
        wanted = None if keep is None else set(map(self.folder_of, keep))
        with _explained():
            for home in self._homes():
                if not read_description(home) or (wanted is not None and home not in wanted):
                    with contextlib.suppress(CopyError):
                        await remove_copy(home)
            await self._checkouts.sweep(
                lambda: {
                    d.checkout for d in map(read_description, self._homes()) if d and d.checkout
                },
                spare_checkouts,
            )

    def folder_of(self, name: str) -> Path:
        return self._folder / f"view-{digest_of(name.encode())[:24]}"

    def _homes(self) -> list[Path]:
        return list(self._folder.glob("view-*"))

    async def _make(self, layering: Layering, origin: ParentFiles, mount: bool) -> None:
        await run_in_thread(empty_folder, str(layering.home))
        if mount and self._overlays:
            try:
                layering.start()
                async with self._checkouts.using():
                    checkout, changes = await self._checkout(origin.manifest)
                    await layering.overlay(checkout, changes, origin.unrecorded, self._blobs)
                return
            except Refused:
                await layering.unmount()
                await run_in_thread(empty_folder, str(layering.home))
        await layering.copy(self._hidden)

    async def _checkout(self, manifest: str) -> tuple[str, list[Change]]:
        if found := await self._checkouts.find(manifest):
            return found
        with _owning(home := self.folder_of(os.urandom(8).hex())):
            try:
                await Layering(home, self._place, self._place, None, home).probe()
            except Refused:
                self._overlays = False
                raise
            finally:
                await run_in_thread(remove_folder, home)
        return await self._checkouts.make(manifest)


@contextlib.contextmanager
def _owning(home: Path) -> Iterator[None]:
    home.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    home.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(home, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CopyError("A subagent's files are in use. Stop its session first.") from None
        yield
    finally:
        os.close(descriptor)


async def remove_copy(home: Path) -> None:
    """Raises ViewError if the view is open."""
    with _owning(home):
        (home / DESCRIPTION).unlink(missing_ok=True)  # first, so that half a view is none
        await run_in_thread(remove_folder, home)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise CopyError(
            f"A subagent's files cannot be mounted again: {refusal}. "
            "Resume with the sandbox, and on the system, that it started with."
        ) from None
    except OSError as error:
        raise CopyError(
            f"Cannot keep a subagent's files: {error.strerror} ({error.filename}). "
            "Check that redea's folder is writable and has room, or run `redea gc`."
        ) from error


# MERGED: Cached checkouts of recorded trees. They never change, so that overlays can stand on them.
NEAR = 200  # the most changes that are written into a view, rather than checking out anew


class Checkouts:
    def __init__(self, folder: Path, blobs: Blobs) -> None:
        self.folder, self._blobs = folder, blobs

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[None]:
        """Nothing is swept meanwhile."""
        async with locked(self.folder / "using.lock", fcntl.LOCK_SH):
            yield

    async def make(self, manifest: str) -> tuple[str, list[Change]]:
        """As `find`, which it tries once more after waiting for any other maker."""
        async with locked(self.folder / "making.lock", fcntl.LOCK_EX):
            if found := await self.find(manifest):
                return found
            partial = self.folder / "partial"
            await run_in_thread(remove_folder, partial)
            await checkout(
                await manifests.load_tree(self._blobs, manifest), partial / "files", self._blobs
            )
            partial.rename(self.folder / manifest)
        return manifest, []

    async def find(self, manifest: str) -> tuple[str, list[Change]] | None:
        """A checkout, and the few changes that lead from it to the manifest."""
        for name in sorted(self._names(), key=manifest.__ne__)[:3]:
            with contextlib.suppress(BadRecord):  # the store has dropped its manifest
                changes = await manifests.differences(self._blobs, name, manifest)
                if len(changes) <= NEAR:
                    os.utime(self.folder / name)
                    return name, net(
                        Change(c.path, _kept(c.before), _kept(c.after)) for c in changes
                    )
        return None

    def _names(self) -> list[str]:
        """The last used first."""
        found = [path for path in self.folder.iterdir() if len(path.name) == 64]
        return [path.name for path in sorted(found, key=lambda path: -path.stat().st_mtime)]

    async def sweep(self, needed: Callable[[], Collection[str]], spare_checkouts: int) -> None:
        async with locked(self.folder / "using.lock", fcntl.LOCK_EX):
            await run_in_thread(remove_folder, partial := self.folder / "partial")
            wanted = needed()
            for name in [name for name in self._names() if name not in wanted][spare_checkouts:]:
                (self.folder / name).rename(partial)  # half a checkout must never pass for one
                await run_in_thread(remove_folder, partial)


def _kept(version: Version | None) -> Version | None:
    return version if version and version.kept else None


@contextlib.asynccontextmanager
async def locked(path: Path, kind: int) -> AsyncIterator[None]:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.open("ab") as file:
        while True:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await asyncio.sleep(0.02)
        yield
