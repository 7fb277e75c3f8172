"""Makes and mounts one copy.

Where overlays work, a copy is a writable layer over a cached checkout of the recorded tree. Small
unrecorded files and folders are copied into the layer. Large ones are *borrowed*: mounted from the
parent, each folder under a layer of its own. Elsewhere every file is copied. What is hidden from
the agent is never copied, and the sandbox covers it in what is borrowed.

A copy exists once its description is on disk. Until then, making it starts over.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import marshal
import os
import shutil
import stat
import subprocess
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from redea.processes import isolated_python
from redea.session.changes import Change, digest_of
from redea.workspace.contract import Blobs, Hides, nothing_hidden
from redea.workspace.disk import (
    MB,
    NOT_THERE,
    chmod,
    clone,
    each_in_folder,
    lstat,
    opened_folder,
    run_in_thread,
    sync_all,
)
from redea.workspace.paths import decode_path, encode_path, join, split
from redea.workspace.restore import apply

DESCRIPTION_FILE = "view.json"
_MAX_NAMES_COPIED, _MAX_BYTES_COPIED = 64, 2 * MB  # an unrecorded path with more is borrowed
_MAX_BORROWED = 200
# Read once, as redea may be installed inside the workspace, where a command could rewrite it.
_HELPER_SOURCE = Path(__file__).with_name("mount_helper.py").read_text()


class MountRefused(Exception):
    """This system, or this file system, will not mount the copy."""


class ParentFiles(Struct, frozen=True):
    """The parent's files just after a scan, from which a new copy is made."""

    manifest: str  # the baseline, amended with all changes and adoptions since
    unrecorded: Sequence[str]  # from its recorder
    hides: Hides = nothing_hidden
    stand_ins: Sequence[str] = ()  # hidden files that git would otherwise take for deleted


class CopyDescription(Struct):
    """How to mount a copy again. It is stored in the copy's folder."""

    checkout: str | None = None  # the manifest under the overlay, or None for a plain copy
    borrowed: list[str] = []


def read_description(folder: Path) -> CopyDescription | None:
    """Return the description of the copy in a folder, or None if it has no whole copy."""
    try:
        return msgspec.json.decode((folder / DESCRIPTION_FILE).read_bytes(), type=CopyDescription)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


class CopyBuilder:
    """Fills and mounts the copy that is kept in `folder`.

    `source` is where the host finds the parent's files, and `parent_namespace` is the process that
    keeps them mounted, if the parent works on a copy too.
    """

    def __init__(
        self,
        folder: Path,
        workspace: str,
        source: str,
        parent_namespace: int | None,
        checkouts: Path,
    ) -> None:
        self.folder, self.workspace, self.source = folder, workspace, source
        self.parent_namespace, self.checkouts = parent_namespace, checkouts
        self._helper: MountHelper | None = None

    @property
    def namespace(self) -> int | None:
        return self._helper.pid if self._helper else None

    def root(self, description: CopyDescription) -> str:
        """Return where the host finds the copy's files."""
        overlaid = f"/proc/{self.namespace}/root{self.workspace}"
        return overlaid if description.checkout else str(self.folder / "files")

    def cache(self, description: CopyDescription) -> Path:
        """Return the recorder's cache folder. All copies on one checkout can share it."""
        return (
            self.checkouts / description.checkout if description.checkout else self.folder
        ) / "cache"

    def start_helper(self) -> MountHelper:
        self._helper = self._helper or MountHelper()
        return self._helper

    async def unmount(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            await helper.close()

    async def probe(self) -> None:
        """Raise `MountRefused` if overlays do not work here, before a checkout is wasted."""
        (self.folder / "empty").mkdir()
        try:
            await self.start_helper().mount(
                None, self.workspace, self.folder / "empty", self.folder / "layer"
            )
        finally:
            await self.unmount()

    async def mount(self, description: CopyDescription) -> None:
        """Mount an existing copy. A plain one that cannot be mounted stays at its own path."""
        try:
            await self._mount_base(description)
            await self._borrow(description.borrowed)
        except MountRefused:
            await self.unmount()
            if description.checkout:
                raise

    async def make_overlay(
        self, checkout: str, changes: list[Change], origin: ParentFiles, blobs: Blobs
    ) -> None:
        """Make the copy from a checkout, the changes since, and the unrecorded paths."""
        small, large = await run_in_thread(_split_by_size, self.source, origin.unrecorded)
        await self._mount_base(description := CopyDescription(checkout))
        await apply(self.root(description), changes, blobs)
        refused = await self._borrow(large)
        await _copy(self.source, self.root(description), [*small, *refused], origin.hides)
        await run_in_thread(_make_stand_ins, self.source, self.root(description), origin.stand_ins)
        description.borrowed = [path for path in large if decode_path(path) not in refused]
        await run_in_thread(self._write_description, description)

    async def make_plain(self, origin: ParentFiles, private: Collection[str]) -> None:
        """Make the copy by copying every file, apart from the hidden and the `private` ones."""
        os.mkdir(root := str(self.folder / "files"))
        await _copy(self.source, root, [""], lambda path: path in private or origin.hides(path))
        await run_in_thread(_make_stand_ins, self.source, root, origin.stand_ins)
        await run_in_thread(sync_all, str(self.folder))
        await run_in_thread(self._write_description, CopyDescription())

    async def _mount_base(self, description: CopyDescription) -> None:
        lower, layer = self.folder / "files", None
        if description.checkout:
            lower, layer = self.checkouts / description.checkout / "files", self.folder / "layer"
        await self.start_helper().mount(self.parent_namespace, self.workspace, lower, layer)

    async def _borrow(self, paths: list[str]) -> list[str]:
        layers = {
            decode_path(p): f"{self.folder}/layer-{digest_of(p.encode())[:16]}" for p in paths
        }
        return await self.start_helper().borrow(layers)

    def _write_description(self, description: CopyDescription) -> None:
        with (self.folder / DESCRIPTION_FILE).open("wb") as file:
            file.write(msgspec.json.encode(description))
            file.flush()
            os.fsync(file.fileno())
        with opened_folder(str(self.folder), "") as folder:
            os.fsync(folder)


class MountHelper:
    """The host's handle on a `mount_helper` process.

    It starts at once, so that its interpreter boots while the caller works out what to mount.
    """

    def __init__(self) -> None:
        self._process = isolated_python(
            _HELPER_SOURCE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.pid = self._process.pid

    async def mount(
        self, parent: int | None, workspace: str, lower: Path, layer: Path | None
    ) -> None:
        """Show `lower` at `workspace`, under a writable layer if one is given."""
        await run_in_thread(
            self._ask, (parent, workspace, str(lower), str(layer) if layer else None)
        )

    async def borrow(self, layers: dict[str, str]) -> list[str]:
        """Mount the parent's paths under these layers. Returns those that were refused.

        This is the helper's second and last request.
        """
        return await run_in_thread(self._ask, layers)

    def _ask(self, request: Any) -> list[str]:
        assert self._process.stdin and self._process.stdout
        try:
            marshal.dump(request, self._process.stdin)
            self._process.stdin.flush()
            answer = marshal.load(self._process.stdout)
        except (OSError, EOFError, ValueError):
            answer = "the program that mounts it ended early"
        if not isinstance(answer, list):
            raise MountRefused(answer)
        return answer

    async def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            await run_in_thread(self._process.communicate)  # unmounting syncs the file system


def _split_by_size(source: str, unrecorded: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the paths to copy, decoded, and those to borrow, in the log's spelling."""
    small: list[str] = []
    large: list[str] = []
    for path in map(decode_path, unrecorded):
        if split(path)[1] == "__pycache__":  # stale anyway, since a checkout's times are new
            continue
        found = [
            info
            for _, info in itertools.islice(_walk(source, path, nothing_hidden), _MAX_NAMES_COPIED)
        ]
        size = sum(info.st_size for info in found if stat.S_ISREG(info.st_mode))
        if (len(found) == _MAX_NAMES_COPIED or size > _MAX_BYTES_COPIED) and len(
            large
        ) < _MAX_BORROWED:
            large.append(encode_path(path))
        else:
            small.append(path)
    return small, large


async def _copy(source: str, target: str, tops: list[str], hides: Hides) -> None:
    steps = (step for top in tops for step in _copy_tree(source, target, top, hides))
    try:
        while await run_in_thread(_run_for_a_while, steps):
            pass
    finally:
        steps.close()


def _run_for_a_while(steps: Iterator[None]) -> bool:
    """Run steps for a moment, so that a copy can be cancelled. Returns True if more remain."""
    deadline = time.monotonic() + 0.05
    return any(time.monotonic() > deadline for _ in steps)


def _walk(root: str, top: str, hides: Hides) -> Iterator[tuple[str, os.stat_result]]:
    """Yield `top` and all below it, folders first. What is unreadable or gone is left out."""
    folders = [] if top else [""]
    with _skip_unreachable(), opened_folder(root, split(top)[0]) as folder:
        if top and (info := lstat(folder, split(top)[1])):
            yield top, info
            folders += [top] if stat.S_ISDIR(info.st_mode) else []
    while folders:
        with _skip_unreachable(), opened_folder(root, above := folders.pop()) as folder:
            for name in os.listdir(folder):
                if not hides(path := join(above, name)) and (info := lstat(folder, name)):
                    yield path, info
                    folders += [path] if stat.S_ISDIR(info.st_mode) else []


def _copy_tree(source: str, target: str, top: str, hides: Hides) -> Iterator[None]:
    """Copy `top`, pausing after each file. Times are kept, so build tools see nothing to do."""
    modes = {}
    for path, info in _walk(source, top, hides):
        above, name = split(path)
        with (
            _skip_unreachable(),
            opened_folder(source, above) as old,
            opened_folder(target, above, create=True) as new,
        ):
            if stat.S_ISDIR(info.st_mode):
                modes[path] = stat.S_IMODE(info.st_mode)
                os.mkdir(name, 0o700, dir_fd=new)
            elif stat.S_ISLNK(info.st_mode):
                os.symlink(os.readlink(name, dir_fd=old), name, dir_fd=new)
            elif stat.S_ISREG(info.st_mode):
                _copy_file(old, new, name)
        yield
    for path, folder, name in each_in_folder(target, reversed(modes)):
        with _skip_unreachable():
            chmod(folder, name, modes[path])


def _copy_file(old: int, new: int, name: str) -> None:
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=old), "rb") as one:
        info = os.fstat(one.fileno())
        if not stat.S_ISREG(info.st_mode):
            return
        with contextlib.suppress(FileNotFoundError):  # what a refused mount left in its place
            os.unlink(name, dir_fd=new)
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=new), "wb") as two:
            if not clone(one.fileno(), two.fileno()):
                shutil.copyfileobj(one, two)
                two.flush()
            os.fchmod(two.fileno(), info.st_mode & 0o777)
            os.utime(two.fileno(), ns=(info.st_atime_ns, info.st_mtime_ns))


def _make_stand_ins(source: str, target: str, paths: Sequence[str]) -> None:
    """Give the copy files that have the size and time of these, and nothing of their content."""
    for path, old, name in each_in_folder(source, paths):
        with _skip_unreachable(), opened_folder(target, split(path)[0], create=True) as new:
            if (info := lstat(old, name)) and stat.S_ISREG(info.st_mode):
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with open(os.open(name, flags, info.st_mode & 0o777, dir_fd=new), "wb") as file:
                    file.truncate(info.st_size)
                    os.utime(file.fileno(), ns=(info.st_atime_ns, info.st_mtime_ns))


@contextlib.contextmanager
def _skip_unreachable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (*NOT_THERE, errno.EACCES, errno.EEXIST, errno.EINVAL, errno.EISDIR):
            raise
