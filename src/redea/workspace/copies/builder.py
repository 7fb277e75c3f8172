"""Putting one view together.

Where overlays work, a view is a layer for changes over a cached checkout of the recorded tree.
Small unrecorded things are copied into the layer. Large ones are borrowed from the parent, each
folder under a layer of its own. Elsewhere a view is a copy.

A view exists once its description is on disk. Until then, making it starts over.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import itertools
import marshal
import os
import shutil
import stat
import subprocess
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from redea.processes import isolated_python
from redea.session.files import Change, digest_of
from redea.workspace.contract import Blobs
from redea.workspace.disk import (
    ABSENT,
    MB,
    beside,
    chmod,
    lstat,
    opened_folder,
    run_in_thread,
    sync_all,
)
from redea.workspace.paths import decode_path, encode_path, join, split
from redea.workspace.restore import apply

DESCRIPTION = "view.json"
_SMALL_NAMES, _SMALL_BYTES = 64, 2 * MB
_MOST_BORROWED = 200


class Description(Struct):
    checkout: str | None = None  # None for a copy
    borrowed: list[str] = []


def read_description(home: Path) -> Description | None:
    try:
        return msgspec.json.decode((home / DESCRIPTION).read_bytes(), type=Description)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


@dataclass
class Layering:
    home: Path
    place: str  # the real workspace
    source: str  # the parent's files, for the host
    above: int | None  # the namespace of the parent's view
    checkouts: Path
    _holder: Holder | None = None

    @property
    def namespace(self) -> int | None:
        return self._holder.pid if self._holder else None

    def root(self, description: Description) -> str:
        overlaid = f"/proc/{self.namespace}/root{self.place}"
        return overlaid if description.checkout else str(self.home / "files")

    def cache(self, description: Description) -> Path:
        """A checkout's files have the same stamps in every view, so one stat cache serves all."""
        return (
            self.checkouts / description.checkout if description.checkout else self.home
        ) / "cache"

    def start(self) -> Holder:
        self._holder = self._holder or Holder()
        return self._holder

    async def unmount(self) -> None:
        holder, self._holder = self._holder, None
        if holder:
            await holder.close()

    async def probe(self) -> None:
        """Raises `Refused` where overlays do not work, before a checkout is wasted."""
        (self.home / "empty").mkdir()
        try:
            await self.start().mount(None, self.place, self.home / "empty", self.home / "layer")
        finally:
            await self.unmount()

    async def mount(self, description: Description) -> None:
        """A copy that cannot be mounted stays at its own path."""
        try:
            await self._mount_base(description)
            await self._borrow(description.borrowed)
        except Refused:
            await self.unmount()
            if description.checkout:
                raise

    async def overlay(
        self, checkout: str, changes: list[Change], unrecorded: Sequence[str], blobs: Blobs
    ) -> None:
        small, large = await run_in_thread(_by_size, self.source, unrecorded)
        await self._mount_base(description := Description(checkout))
        await apply(self.root(description), changes, blobs)
        refused = await self._borrow(large)
        await _copy(self.source, self.root(description), [*small, *refused], ())
        description.borrowed = [path for path in large if decode_path(path) not in refused]
        await run_in_thread(self._describe, description)

    async def copy(self, private: Collection[str]) -> None:
        (self.home / "files").mkdir()
        await _copy(self.source, str(self.home / "files"), [""], private)
        await run_in_thread(sync_all, str(self.home))
        await run_in_thread(self._describe, Description())

    async def _mount_base(self, description: Description) -> None:
        lower, layer = self.home / "files", None
        if description.checkout:
            lower, layer = self.checkouts / description.checkout / "files", self.home / "layer"
        await self.start().mount(self.above, self.place, lower, layer)

    async def _borrow(self, paths: list[str]) -> list[str]:
        layers = {decode_path(p): f"{self.home}/layer-{digest_of(p.encode())[:16]}" for p in paths}
        return await self.start().borrow(layers)

    def _describe(self, description: Description) -> None:
        with (self.home / DESCRIPTION).open("wb") as file:
            file.write(msgspec.json.encode(description))
            file.flush()
            os.fsync(file.fileno())
        with opened_folder(str(self.home), "") as folder:
            os.fsync(folder)


def _by_size(source: str, unrecorded: Sequence[str]) -> tuple[list[str], list[str]]:
    """What to copy, in the system's spelling, and what to borrow, in the log's."""
    small: list[str] = []
    large: list[str] = []
    for path in map(decode_path, unrecorded):
        if split(path)[1] == "__pycache__":  # void anyway, since a checkout's times are new
            continue
        found = [info for _, info in itertools.islice(walk(source, path, ()), _SMALL_NAMES)]
        size = sum(info.st_size for info in found if stat.S_ISREG(info.st_mode))
        if (len(found) == _SMALL_NAMES or size > _SMALL_BYTES) and len(large) < _MOST_BORROWED:
            large.append(encode_path(path))
        else:
            small.append(path)
    return small, large


async def _copy(source: str, target: str, tops: list[str], private: Collection[str]) -> None:
    steps = (step for top in tops for step in copy(source, target, top, private))
    try:
        while await run_in_thread(_for_a_while, steps):
            pass
    finally:
        steps.close()


def _for_a_while(steps: Iterator[None]) -> bool:
    deadline = time.monotonic() + 0.05
    return any(time.monotonic() > deadline for _ in steps)


# MERGED: Starting and ending the process that holds a view's mounts.
# Read once, as redea may be installed inside the workspace, where a command could rewrite it.
_SOURCE = Path(__file__).with_name("mount_helper.py").read_text()


class Refused(Exception):
    """This system, or this file system, will not mount the view."""


class Holder:
    def __init__(self) -> None:
        """The interpreter starts at once, while the caller works out what to mount."""
        self._process = isolated_python(
            _SOURCE, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        self.pid = self._process.pid

    async def mount(self, parent: int | None, place: str, lower: Path, layer: Path | None) -> None:
        """Show `lower` at `place`, under a layer for changes if one is given."""
        await run_in_thread(self._ask, (parent, place, str(lower), str(layer) if layer else None))

    async def borrow(self, layers: dict[str, str]) -> list[str]:
        """The second and last request. Returns the paths that could not be mounted."""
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
            raise Refused(answer)
        return answer

    async def close(self) -> None:
        if self._process.returncode is None:
            self._process.kill()
            await run_in_thread(self._process.communicate)  # unmounting syncs the file system


# MERGED: Copying between two roots without following a link in either, sharing blocks where it can.
_CLONE = 0x40049409  # FICLONE


def walk(root: str, top: str, private: Collection[str]) -> Iterator[tuple[str, os.stat_result]]:
    """`top` and all below it, folders first. What is shut or gone is left out."""
    folders = [] if top else [""]
    with _passing_over(), opened_folder(root, split(top)[0]) as folder:
        if top and (info := lstat(folder, split(top)[1])):
            yield top, info
            folders += [top] * stat.S_ISDIR(info.st_mode)
    while folders:
        with _passing_over(), opened_folder(root, above := folders.pop()) as folder:
            for name in os.listdir(folder):
                if (path := join(above, name)) not in private and (info := lstat(folder, name)):
                    yield path, info
                    folders += [path] * stat.S_ISDIR(info.st_mode)


def copy(source: str, target: str, top: str, private: Collection[str]) -> Iterator[None]:
    """Pauses after each file. Times are kept, so that build tools see nothing to do."""
    modes = {}
    for path, info in walk(source, top, private):
        above, name = split(path)
        with (
            _passing_over(),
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
    for path, folder, name in beside(target, reversed(modes)):
        with _passing_over():
            chmod(folder, name, modes[path])


def _copy_file(old: int, new: int, name: str) -> None:
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=old), "rb") as one:
        info = os.fstat(one.fileno())
        if not stat.S_ISREG(info.st_mode):
            return
        with contextlib.suppress(FileNotFoundError):  # what a refused mount left in its place
            os.unlink(name, dir_fd=new)
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=new), "wb") as two:
            if not _clone(one.fileno(), two.fileno()):
                shutil.copyfileobj(one, two)
                two.flush()
            os.fchmod(two.fileno(), info.st_mode & 0o777)
            os.utime(two.fileno(), ns=(info.st_atime_ns, info.st_mtime_ns))


def _clone(source: int, target: int) -> bool:
    with contextlib.suppress(OSError):
        return sys.platform == "linux" and fcntl.ioctl(target, _CLONE, source) == 0
    return False


@contextlib.contextmanager
def _passing_over() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (*ABSENT, errno.EACCES, errno.EEXIST, errno.EINVAL, errno.EISDIR):
            raise
