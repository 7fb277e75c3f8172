"""Reads the entries of one git folder, and later tells cheaply whether any may have changed."""

import os
import re
import stat
import time

from redea.session.changes import Version, digest_of
from redea.session.git import POINTER, REPOSITORY, STASH, Entries, GitValue, Kind, kind_of
from redea.workspace import disk
from redea.workspace.disk import unless_missing
from redea.workspace.git.folder import LARGEST_FILE, GitFolder
from redea.workspace.git.program import uses_sha256
from redea.workspace.git.refs import PACKED, STASH_LOG, TABLES, parse_packed, parse_ref
from redea.workspace.paths import encode_path, join

_FOLDERS = (
    r"(refs|hooks|rebase-merge|rebase-apply|sequencer|logs/refs/heads)(/.+)?"
    r"|info|logs|logs/refs|reftable"
)
# Git replaces a file by renaming, which shows in its folder. Only in a folder of at most this many
# names is each file looked at too, to notice a command that writes to it directly.
_FEW_NAMES = 32
_CLOCK_TICK_NS = 20_000_000  # within which two changes may get the same time

_Stamp = tuple[int, int, int] | None  # the inode, the size and the time of the last change


class Stamps:
    """What `stat` said of some paths, just before they were read."""

    def __init__(self) -> None:
        self._stamps: dict[str, _Stamp] = {}
        self._began = time.time_ns()
        self.newest = 0  # the time of the latest change, in nanoseconds

    def add(self, path: str) -> _Stamp:
        self._stamps[path] = stamp = _stamp(path)
        self.newest = max(self.newest, stamp[2] if stamp else 0)
        return stamp

    def are_current(self) -> bool:
        """Return whether no path has changed. One that was read as it changed always may have."""
        is_settled = self.newest < self._began - _CLOCK_TICK_NS
        return is_settled and all(_stamp(path) == old for path, old in self._stamps.items())

    def is_in_place(self) -> bool:
        """Return whether the first path, which is the git folder itself, is unchanged."""
        path = next(iter(self._stamps))
        return _stamp(path) == self._stamps[path]

    def places(self) -> set[str]:
        """Return the paths below the first, and the folders that hold those."""
        return {x for path in list(self._stamps)[1:] for x in (path, os.path.dirname(path))}

    def object_sizes(self) -> dict[str, int]:
        """Return the size of each pack or loose object among the paths."""
        pattern = r".*/objects/(pack/.*\.(pack|idx)|\w\w/\w+)"
        return {p: x[1] for p, x in self._stamps.items() if x and re.fullmatch(pattern, p)}


class Reading:
    """What one pass over a git folder has found. `Repositories` adds what only git can read."""

    def __init__(self, folder: GitFolder) -> None:
        self.folder = folder
        self.entries: Entries = {}
        self.contents: dict[str, tuple[Version, bytes]] = {}  # of the entries that are files
        self.inner: list[str] = []  # the git folders of its linked work trees and submodules
        self.stamps = Stamps()
        self.is_sha256 = self.has_tables = False
        self.failure = ""  # why it could not be read or held

    def read_pointer(self) -> None:
        """Read the folder's `.git` file, if it has one."""
        self.stamps.add(f"{self.folder.path}/{POINTER}")
        with unless_missing(), self.folder.opened("") as descriptor:
            info = os.lstat(POINTER, dir_fd=descriptor)
            if not stat.S_ISDIR(info.st_mode):
                self._add_file(POINTER, *disk.read_version(descriptor, POINTER, info, 4096))

    def read(self, common: GitFolder) -> None:
        """Read a repository's folder. For a linked work tree, `common` is another one."""
        is_linked = common.name != self.folder.name
        pending = [""]
        while pending:
            with unless_missing():
                pending += self._read_folder(pending.pop())
        self.is_sha256 = uses_sha256(common.read("config"))
        self.has_tables = bool(self.folder.read(TABLES))
        needed = () if is_linked else ("objects", "refs")
        is_whole = all(os.path.isdir(f"{self.folder.path}/{name}") for name in needed)
        is_whole &= "HEAD" in self.entries
        if self.has_tables:
            self.entries.pop("HEAD", None)  # the file is only there for older versions of git
        # After the loose refs, since git packs a ref before it removes its file.
        self.add_refs(parse_packed(self.folder.read(PACKED)))
        if is_whole:
            hashing = "sha256" if self.is_sha256 else "sha1"
            self.entries[REPOSITORY] = GitValue(hashing + " reftable" * self.has_tables)
        self.add_stash(self.folder.read(STASH_LOG))
        if not is_linked:
            self._read_objects()
            for above in {"worktrees", "modules"}.intersection(self.folder.names("")):
                self._find_inner(above)

    def add_refs(self, refs: dict[str, str]) -> None:
        for name, target in refs.items():
            if kind_of(name) in (Kind.REF, Kind.STASH):
                self.entries.setdefault(encode_path(name), GitValue(encode_path(target)))

    def add_stash(self, log: bytes) -> None:
        """Make one entry of the stash's ref and its log, which is the list of stashes.

        Its id is the ref's target, the log's digest and the number of stashes.
        """
        if log:
            tip, digest = self.entries.get(STASH, GitValue("")).id, digest_of(log)
            self.entries[STASH] = GitValue(f"{tip} {digest} {len(log.splitlines())}", digest)
            self.contents[STASH] = Version("file", digest, 0o666), log

    def _read_folder(self, above: str) -> list[str]:
        """Read the files in one folder, and return the folders in it that are to be read."""
        self.stamps.add(f"{self.folder.path}/{above}".rstrip("/"))
        folders = []
        with self.folder.opened(above) as descriptor:
            found = list(os.scandir(descriptor))
            is_small = not above or (len(found) <= _FEW_NAMES and not above.startswith("logs/"))
            for item in found:
                name = join(above, item.name)
                if item.is_dir(follow_symlinks=False):
                    folders += [name] if re.fullmatch(_FOLDERS, name) else []
                    continue
                kind = kind_of(name) if name != POINTER else None
                if (kind and is_small) or name in (PACKED, STASH_LOG, TABLES):
                    self.stamps.add(f"{self.folder.path}/{name}")
                if kind and (info := disk.lstat(descriptor, item.name)):
                    self._add_file(
                        name, *disk.read_version(descriptor, item.name, info, LARGEST_FILE)
                    )
        return folders

    def _add_file(self, name: str, version: Version, data: bytes) -> None:
        kind, digest = kind_of(name), version.digest
        if not version.kept or (version.kind != "file" and kind is not Kind.SETUP):
            return
        if kind in (Kind.REF, Kind.STASH):
            self.add_refs({name: target} if (target := parse_ref(data)) else {})
            return
        if kind is Kind.SETUP:
            value = GitValue(setup_id(version))
        elif kind is Kind.REFLOG:  # it counts as changed only when it loses its oldest line
            value = GitValue(digest_of(data.partition(b"\n")[0]), digest)
        else:
            value = GitValue(digest, digest)
        self.entries[encode_path(name)], self.contents[encode_path(name)] = value, (version, data)

    def _read_objects(self) -> None:
        """Stamp the packs and the newest commits, which is enough to notice objects going."""
        tips = [x.id for name, x in self.entries.items() if name.startswith("refs/heads/")]
        loose = (f"objects/{tip[:2]}/{tip[2:]}" for tip in tips[:4] if tip.isalnum())
        packs = (f"objects/pack/{name}" for name in self.folder.names("objects/pack"))
        for name in ("objects", "objects/pack", *loose, *packs):
            self.stamps.add(f"{self.folder.path}/{name}")
        if data := self.folder.read(name := "objects/info/alternates"):
            self._add_file(name, Version("file", digest_of(data), 0o666), data)

    def _find_inner(self, above: str) -> None:
        self.stamps.add(f"{self.folder.path}/{above}")
        for name in (join(above, name) for name in self.folder.names(above)):
            if "HEAD" in (names := self.folder.names(name)):
                self.inner.append(join(self.folder.name, encode_path(name)))
            elif names and name.count("/") < _FEW_NAMES:  # a submodule's name may have slashes
                self._find_inner(name)


def setup_id(version: Version) -> str:
    """Return the id of a config or a hook. It changes with its kind and its executable bit too."""
    return f"{version.kind}-{'x' * bool(version.mode & 0o100)}{version.digest}"


def _stamp(path: str) -> _Stamp:
    try:
        info = os.lstat(path)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_ctime_ns
