"""Holds a repository's objects in a folder of redea's, so that no command can destroy them.

Git never changes a pack or a loose object, so holding means adding the files whose names are new.
Each is a reflink where the file system has those. Elsewhere the first ones are copied, and the rest
are hard links, which cost no time but share the damage if a command overwrites a file in place.
Whatever is read is therefore checked against its name.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import msgspec

from redea.checkouts import read_text
from redea.workspace.disk import (
    MB,
    copy_file,
    lstat,
    opened_file,
    opened_folder,
    set_owner,
    sync_all,
    unless_missing,
)
from redea.workspace.git.program import Git, Scratch
from redea.workspace.paths import join, split

_TOPS = ("objects", "lfs/objects")
_FOLDER = r"objects(/pack|/[0-9a-f]{2})?|lfs/objects(/[0-9a-f]{2}){0,2}"
_FILE = r"[0-9a-f]{38,64}|(pack|loose)-[0-9a-f]{40,64}\.(pack|idx|promisor|mtimes)"
_CACHE = r"commit-graph(-chain)?|multi-pack-index|.*\.(rev|bitmap|graph)"
_COPIED_BYTES, _COPIED_FILES = 128 * MB, 1000
_SETTLED_NS = 2_000_000_000  # a folder that changed within this time may change again unseen
_MOST_ALTERNATES = 16


def held_folder(held: Path, git_folder: str) -> Path:
    """Return the folder below `held` for the objects of the repository at this real path."""
    return held_named(held, _key(git_folder))


def held_named(held: Path, name: str) -> Path:
    """Return the folder that `held_folder` gave this name."""
    return held / "git" / name


def all_held(held: Path) -> list[Path]:
    return sorted((held / "git").glob("*"))


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:24]


class CopyBudget:
    """How much more may be copied, before hard links are made instead."""

    def __init__(self) -> None:
        self._bytes, self._files = _COPIED_BYTES, _COPIED_FILES

    def take(self, size: int) -> bool:
        if fits := self._files > 0 and size <= self._bytes:
            self._files, self._bytes = self._files - 1, self._bytes - size
        return fits


class HeldObjects:
    """The objects that one repository has had, in a folder that no sandbox sees.

    The methods block, and several threads or processes may use one folder at once.
    """

    def __init__(self, folder: Path, git: Git | None = None) -> None:
        self.folder, self._git = folder, git or Git(folder)
        self.objects = folder / "objects"  # for git, which finds the borrowed ones from there

    def keep(self, root: str, git_folder: str = "", budget: CopyBudget | None = None) -> None:
        """Add the new objects of a repository and of its alternates. Raises OSError.

        The repository is at `git_folder` below `root`, where no link is followed.
        """
        (self.objects / "info").mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            os.utime(self.folder)  # so that `gc` spares it until an event names it
            holding = _HoldingPass(self.folder / "listed.json", budget or CopyBudget())
            for top in _TOPS:
                holding.add(root, git_folder, top, self.folder)
            # These stay apart, since a command can name any folder as an alternate, and `put_back`
            # must not hand it another repository's objects.
            for lender in _alternates(os.path.join(root, git_folder)):
                holding.add(lender, "", "objects", self.folder / "borrowed")
                if not (link := self.objects / "info/alternates").exists():
                    link.write_text("../borrowed/objects\n")
            holding.save()

    def read(self, ids: Sequence[str]) -> dict[str, bytes]:
        """Return these objects' contents, without the missing or damaged. Raises GitError.

        Each call starts git, so ask for many at once.
        """
        ids = [x for x in ids if re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", x)]
        if not (ids and self.objects.is_dir()):
            return {}
        sha256 = len(ids[0]) == 64
        with self._git.scratch(self.objects, sha256=sha256) as git:
            output = git.run("cat-file", "--batch", "--buffer", data="\n".join(ids).encode())
        found, start = {}, 0
        while (end := output.find(b"\n", start)) >= 0:
            name, *header = output[start:end].split()
            start = end + 1
            if len(header) == 2:
                content = output[start : start + int(header[1])]
                start += len(content) + 1
                digest = hashlib.new("sha256" if sha256 else "sha1", b"%s %s\0" % tuple(header))
                digest.update(content)
                if digest.hexdigest() == name.decode():
                    found[name.decode()] = content
        return found

    def put_back(self, root: str, git_folder: str = "") -> bool:
        """Copy in each held file that a repository lacks or has damaged. False if there is none."""
        owner, copied = os.stat(root), False
        for path, _, names in chain(*(os.walk(self.folder / top) for top in _TOPS)):
            if names := _object_files(names):
                below = join(git_folder, os.path.relpath(path, self.folder))
                with (
                    opened_folder(path, "") as source,
                    opened_folder(root, below, create=True) as target,
                ):
                    for name in (name for name in names if not _is_same(source, name, target)):
                        if lstat(target, name):  # whatever damaged it has damaged the caches too
                            _remove_caches(root, git_folder)
                        copied |= _copy(source, name, target)
                        set_owner(target, name, owner)
                    set_owner(target, ".", owner)
        if copied:
            sync_all(root)
        return copied

    def stream(self) -> Iterator[bytes]:
        """Yield the contents of all the objects, in pieces. Raises GitError."""
        with self._scratch() as git:
            yield from git.stream("cat-file", "--batch-all-objects", "--unordered", "--batch")

    def compact(self) -> None:
        """Keep only one copy of each object, if the repository has been repacked as a whole."""
        with self._locked(), self._scratch() as git:
            packs = {path: path.stat() for path in self.objects.glob("pack/*.pack")}
            half = max((info.st_size for info in packs.values()), default=0) / 2
            whole = [path for path in packs if packs[path].st_size >= half]
            if len(whole) > 1 and not any(self.objects.glob("pack/*.promisor")):
                newest = max(whole, key=lambda path: packs[path].st_mtime)
                no_extras = ["-c", "repack.writeBitmaps=false"]
                git.run(*no_extras, "repack", "-adklnq", f"--keep-pack={newest.name}")

    def _scratch(self) -> contextlib.AbstractContextManager[Scratch]:
        names = (path.name for path in self.objects.glob("*/*") if re.fullmatch(_FILE, path.name))
        is_sha256 = len(next(names, "")) > 60  # no file of a SHA-1 repository has so long a name
        return self._git.scratch(self.objects, sha256=is_sha256)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with opened_folder(str(self.folder), "") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


class _HoldingPass:
    """Holds a repository's new object files. It lists only folders that changed since last time.

    `file` has the change time of each folder whose files are all known to be held.
    """

    def __init__(self, file: Path, budget: CopyBudget) -> None:
        self._file, self._budget = file, budget
        try:
            self._listed = msgspec.json.decode(file.read_bytes(), type=dict[str, int])
        except (FileNotFoundError, msgspec.DecodeError):
            self._listed = {}
        self._saved = dict(self._listed)
        self._can_clone = True

    def add(self, root: str, git_folder: str, path: str, held: Path) -> None:
        """Hold the files at and below a folder."""
        key = _key(os.path.join(root, git_folder, path))
        is_leaf = bool(re.fullmatch(r"objects/\w+|lfs/objects/../..", path))
        names = []
        with unless_missing(), opened_folder(root, join(git_folder, path)) as source:
            changed = os.fstat(source).st_ctime_ns
            if is_leaf and self._listed.get(key) == changed:
                return
            settled = changed < time.time_ns() - _SETTLED_NS
            names = os.listdir(source)
            # A copy is not synced, so a later pass checks that it reached the disk.
            if is_leaf and not self._add_files(source, names, held / path) and settled:
                self._listed[key] = changed
        for inner in sorted(() if is_leaf else names, reverse=True):  # the packs come first
            if re.fullmatch(_FOLDER, f"{path}/{inner}"):
                self.add(root, git_folder, f"{path}/{inner}", held)

    def save(self) -> None:
        if self._listed != self._saved:
            self._file.write_bytes(msgspec.json.encode(self._listed))

    def _add_files(self, source: int, names: list[str], folder: Path) -> bool:
        """Hold those of a folder's files that are new. Returns whether any was copied."""
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        copied = False
        with opened_folder(str(folder), "") as target:
            for name in _object_files(names):
                if (held := lstat(target, name)) and held.st_size:
                    continue
                with contextlib.suppress(FileNotFoundError):  # git has just packed it
                    copied |= self._add_file(source, name, target)
        return copied

    def _add_file(self, source: int, name: str, target: int) -> bool:
        """Hold one file. Returns whether that made a copy, as opposed to a hard link."""
        info = os.stat(name, dir_fd=source, follow_symlinks=False)
        if not stat.S_ISREG(info.st_mode):
            return False
        if not (self._budget.take(info.st_size) and _has_room(target, info.st_size)):
            if self._can_clone and _copy(source, name, target, only_clone=True):
                return True
            self._can_clone = False
            with contextlib.suppress(OSError):  # another file system, or another user's file
                os.link(name, name, src_dir_fd=source, dst_dir_fd=target, follow_symlinks=False)
                return False
            if not _has_room(target, info.st_size):
                remedy = "Free some space there, or set REDEA_HOME to the repository's disk"
                raise OSError(errno.ENOSPC, f"{self._file.parent} has no room for it. {remedy}")
        return _copy(source, name, target)


def _has_room(folder: int, size: int) -> bool:
    """Return whether a copy would take less than half of the disk's free space."""
    disk = os.statvfs(folder)
    return 2 * size < disk.f_bavail * disk.f_frsize


def _object_files(names: list[str]) -> list[str]:
    """Select the names of objects and packs. An index is last, since git looks for those."""
    return sorted(filter(re.compile(_FILE).fullmatch, names), key=lambda x: x.endswith(".idx"))


def _copy(source: int, name: str, target: int, *, only_clone: bool = False) -> bool:
    """Copy an object file between open folders, atomically. Returns whether it did."""
    draft = f"tmp_redea_{name}"
    with contextlib.suppress(FileNotFoundError):  # a crash may have left it
        os.unlink(draft, dir_fd=target)
    if not copy_file(source, name, target, draft, 0o444, only_clone=only_clone):
        return False
    try:
        os.replace(draft, name, src_dir_fd=target, dst_dir_fd=target)
    except OSError:
        os.unlink(draft, dir_fd=target)
        raise
    return True


def _remove_caches(root: str, git_folder: str) -> None:
    """Remove the files that git derives from the objects, and can do without."""
    for name in ("objects/info", "objects/info/commit-graphs", "objects/pack"):
        with unless_missing(), opened_folder(root, join(git_folder, name)) as folder:
            for cache in filter(re.compile(_CACHE).fullmatch, os.listdir(folder)):
                os.unlink(cache, dir_fd=folder)


def _is_same(source: int, name: str, target: int) -> bool:
    """Return whether two open folders have the same bytes under a name."""
    if not (there := lstat(target, name)) or not stat.S_ISREG(there.st_mode):
        return False
    with opened_file(source, name) as one, opened_file(target, name) as other:
        if os.path.sameopenfile(one, other):
            return True
        while (data := os.read(one, MB)) == os.read(other, MB):
            if not data:
                return True
    return False


def _alternates(git_folder: str) -> Iterator[str]:
    """Yield the git folders whose objects a repository borrows, directly or not."""
    found = [git_folder]
    for borrower in found:
        for line in read_text(f"{borrower}/objects/info/alternates").splitlines():
            lender, name = split(os.path.realpath(os.path.join(borrower, "objects", line)))
            if name == "objects" and lender not in found and len(found) <= _MOST_ALTERNATES:
                found.append(lender)
                yield lender
