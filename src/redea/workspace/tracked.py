"""Lets a manifest name a file by its git object, so that a baseline need not read or store it.

Such a version has the kind "tracked". Its digest is the name of the folder that holds the objects
of its repository, followed by the object's id. It occurs only in manifests: before it goes into an
event or an archive, `TrackedFiles` puts its bytes in the store and makes it a "file".
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

from msgspec.structs import replace

from redea.session.changes import Change, Version, digest_of
from redea.workspace.contract import Blobs, Tree
from redea.workspace.disk import run_in_thread
from redea.workspace.git.objects import HeldObjects, held_folder, held_named
from redea.workspace.git.program import Git, GitError
from redea.workspace.manifests import put_missing

_FOLDER_DIGITS = 24
_BATCH = 1000
_BATCHES_AT_ONCE = 3  # so that git reads one while another is being written


class TrackedFiles:
    """Reads tracked versions out of the objects that are held on this machine."""

    def __init__(self, held: Path, home: str, *, is_wanted: bool) -> None:
        """`is_wanted` lets a baseline make tracked versions. Other machines could not read them.

        `home` is the user's home folder, which is needed to find a workspace's repository.
        """
        self._held, self.home, self.is_wanted = held, home, is_wanted
        self.git = Git(held / "scratch")

    def objects_of(self, git_folder: str) -> HeldObjects:
        return HeldObjects(held_folder(self._held, git_folder), self.git)

    async def stored_changes(self, blobs: Blobs, changes: Iterable[Change]) -> list[Change]:
        """Return the changes with no tracked version in them. Some may then change nothing."""
        changes = list(changes)
        files = await self._store(blobs, (x for c in changes for x in (c.before, c.after)))
        if not files:
            return changes
        return [
            Change(
                c.path, c.before and _as_file(c.before, files), c.after and _as_file(c.after, files)
            )
            for c in changes
        ]

    async def stored_tree(self, blobs: Blobs, tree: Tree) -> Tree:
        files = await self._store(blobs, tree.values())
        return {path: _as_file(version, files) for path, version in tree.items()}

    async def _store(self, blobs: Blobs, versions: Iterable[Version | None]) -> dict[str, str]:
        """Store the tracked versions' bytes. Returns the SHA-256 of each, or "" if it is lost."""
        files = {x.digest: "" for x in versions if x and x.kind == "tracked"}

        async def store(contents: dict[str, bytes]) -> None:
            files.update((digest, digest_of(data)) for digest, data in contents.items())
            await put_missing(blobs, {files[digest]: data for digest, data in contents.items()})

        await self.read(files, store)
        return files

    async def read(
        self, digests: Iterable[str], take: Callable[[dict[str, bytes]], Awaitable[None]]
    ) -> None:
        """Pass the bytes of tracked versions to `take`, by digest. Lost ones are left out.

        They come in batches, of which several are taken at once.
        """
        ids: dict[str, list[str]] = {}
        for digest in digests:
            ids.setdefault(digest[:_FOLDER_DIGITS], []).append(digest[_FOLDER_DIGITS:])
        turn = asyncio.Semaphore(_BATCHES_AT_ONCE)

        async def read_batch(folder: str, batch: list[str]) -> None:
            objects = HeldObjects(held_named(self._held, folder), self.git)
            async with turn:
                with contextlib.suppress(GitError):
                    found = await run_in_thread(objects.read, batch)
                    await take({folder + name: data for name, data in found.items()})

        try:
            async with asyncio.TaskGroup() as group:
                for folder, wanted in ids.items():
                    for start in range(0, len(wanted), _BATCH):
                        group.create_task(read_batch(folder, wanted[start : start + _BATCH]))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None


def git_id_of(version: Version) -> bytes:
    """Return the id of a tracked version's object."""
    return bytes.fromhex(version.digest[_FOLDER_DIGITS:])


def held_repositories_of(tree: Tree) -> set[str]:
    """Return the names of the folders whose objects a tree's tracked versions need."""
    return {x.digest[:_FOLDER_DIGITS] for x in tree.values() if x.kind == "tracked"}


def _as_file(version: Version, files: dict[str, str]) -> Version:
    if version.kind != "tracked":
        return version
    digest = files[version.digest]
    return replace(version, kind="file", digest=digest or version.digest, kept=bool(digest))
