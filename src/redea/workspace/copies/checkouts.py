"""The read-only layers that the overlays of one workspace share: checkouts, and large files.

None of them may change while an overlay needs it.
"""

import contextlib
import fcntl
import os
import stat
from collections.abc import AsyncIterator, Callable, Collection
from pathlib import Path

from redea.session.changes import Change, Version, digest_of
from redea.workspace import manifests
from redea.workspace.contract import BadRecord, Blobs, net, without_ignored
from redea.workspace.copies.copying import skip_unreachable
from redea.workspace.copies.locks import locked
from redea.workspace.disk import (
    copy_file,
    each_in_folder,
    lstat,
    opened_folder,
    remove_folder,
    run_in_thread,
    sync_all,
)
from redea.workspace.paths import parents, split
from redea.workspace.recording.clean_files import write_checkout_index
from redea.workspace.restore import checkout
from redea.workspace.tracked import TrackedFiles

_MAX_CHANGES_FROM_CHECKOUT = 200  # with more, a new checkout is made
_CHECKOUTS_TRIED = 3


class Checkouts:
    """Cached checkouts of recorded trees, named by manifest, and copies of large files."""

    def __init__(self, folder: Path, blobs: Blobs, tracked: TrackedFiles | None) -> None:
        self.folder, self._blobs, self._tracked = folder, blobs, tracked
        self._files = folder.with_name("files")

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[None]:
        """Keep checkouts from being swept during the block."""
        async with locked(self.folder / "using.lock", fcntl.LOCK_SH):
            yield

    async def make(self, manifest: str) -> tuple[str, list[Change]]:
        """Check out a manifest, unless another process did while this one waited its turn."""
        async with locked(self.folder / "making.lock", fcntl.LOCK_EX):
            if found := await self.find(manifest):
                return found
            partial = self.folder / "partial"
            await run_in_thread(remove_folder, partial)
            tree = without_ignored(await manifests.load_tree(self._blobs, manifest))
            await checkout(tree, partial / "files", self._blobs, self._tracked)
            await run_in_thread(write_checkout_index, partial / "files", tree, partial / "cache")
            partial.rename(self.folder / manifest)
        return manifest, []

    async def find(self, manifest: str) -> tuple[str, list[Change]] | None:
        """Return a checkout that is close to the manifest, and the changes that lead there."""
        exact_first = sorted(self._names(), key=lambda name: name != manifest)
        for name in exact_first[:_CHECKOUTS_TRIED]:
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

    async def sweep(self, needed: Callable[[], Collection[str]]) -> None:
        """Remove the checkouts that `needed` does not name, and the files that no layer links to.

        `needed` is called once no copy is being made.
        """
        async with locked(self.folder / "using.lock", fcntl.LOCK_EX):
            await run_in_thread(remove_folder, partial := self.folder / "partial")
            for name in set(self._names()).difference(needed()):
                (self.folder / name).rename(partial)  # half a checkout must never pass for one
                await run_in_thread(remove_folder, partial)
            for file in self._files.glob("*"):
                if file.stat().st_nlink == 1:
                    file.unlink()

    def link(self, source: str, paths: Collection[str], target: Path) -> None:
        """Give a read-only layer these files of the source, as links to one copy of each.

        Call it while `using` the checkouts.
        """
        self._files.mkdir(exist_ok=True)
        for path, old, name in each_in_folder(source, paths):
            with skip_unreachable(), opened_folder(str(self._files), "") as files:
                info = os.lstat(name, dir_fd=old)
                key = digest_of(ascii((path, info[:2], info.st_size, info.st_mtime_ns)).encode())
                if not lstat(files, key):
                    copy_file(old, name, files, draft := os.urandom(8).hex())
                    sync_all(str(self._files))
                    os.rename(draft, key, src_dir_fd=files, dst_dir_fd=files)
                with opened_folder(str(target), split(path)[0], create=True) as new:
                    os.link(key, name, src_dir_fd=files, dst_dir_fd=new)
        # A folder has the mode that its topmost layer gives it.
        above = {folder for path in paths for folder in parents(path)}
        for path, old, name in each_in_folder(source, sorted(above, reverse=True)):
            with skip_unreachable():
                (target / path).chmod(stat.S_IMODE(os.lstat(name, dir_fd=old).st_mode))


def _kept(version: Version | None) -> Version | None:
    """Return the version as a checkout has it, which lacks ignored and bulky files."""
    return version if version and version.kept and not version.ignored else None
