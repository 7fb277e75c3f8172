"""Brings the index up to date with the disk, and notes what differed.

Ignore rules only decide whether to start recording a name:

- What is recorded stays recorded, so it never looks deleted because it became ignored.
- What is ignored has a marker in the index, so it never looks created because it stopped being
  ignored. It is *adopted*: recorded from then on, without counting as a change.
- A *pinned* path is recorded whatever the rules say, because a tool is about to write to it.

What is hidden from the agent is in no index, and is never read.

The work is in generators that pause every few names. The recorder decides on which thread they
run, and stores the contents that pile up.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping

from msgspec import Struct

from redea.session.changes import Change, Version
from redea.settings.declare import Settings
from redea.workspace import disk, settings
from redea.workspace.contract import Hides, ScanResult, Unrecordable, has_bytes, is_folder, net
from redea.workspace.disk import FOLDER_FLAGS, MB, NOT_THERE, open_folder
from redea.workspace.paths import encode_path, is_git, join, parents, split
from redea.workspace.recording import ignore
from redea.workspace.recording.ignore import IGNORE_EVERYTHING, IgnoreRules
from redea.workspace.recording.index import (
    FileIndex,
    IndexEntry,
    Listing,
    Steps,
    identity_of,
    is_kept,
    settled_stamp,
    size_if_unchanged,
    size_in,
    stamp_in,
    stamp_of,
    stored_digest_in,
    unpack,
)
from redea.workspace.recording.watcher import Watcher

_ENCODING = sys.getfilesystemencoding()
UNREAD = Version("file", "0" * 64, 0)  # stands in for a file that is listed but not read yet


class _Visit(Struct):
    """One folder, while it is open and being scanned."""

    path: str
    descriptor: int
    listing: Listing
    hints: Listing  # its listing in the cache from an earlier session
    adopting: bool  # whether new names in it are adopted, as opposed to created


class Scanner:
    """Compares a folder tree with its index.

    For a baseline, run `list_baseline` and then `read_unread`. For a scan, run `update` and `pin`.
    """

    def __init__(
        self,
        root: str,
        watcher: Watcher,
        limits: Settings,
        private: set[str],
        hides: Hides,
        outer: IgnoreRules,
    ) -> None:
        self.root, self.watcher, self.outer = root, watcher, outer
        self.index = FileIndex()
        self.found: Findings | None = None  # None during the baseline
        self.contents: dict[str, bytes] = {}  # blobs that wait to be stored
        self.contents_size = 0
        self.unread: set[str] = set()  # folders with files that are not read yet
        self.unrecorded: set[str] = set()
        self.limit = limits[settings.MAX_FILE_MB] * MB
        self._limits, self._private, self._hides = limits, private, hides
        self._names_left = limits[settings.MAX_FILES]
        self._bytes_left = limits[settings.MAX_TOTAL_MB] * MB
        self._rules: dict[str, IgnoreRules] = {}
        self._pinned: set[str] = set()
        self._hints: FileIndex | None = None  # only during `list_baseline`
        self._waiting: list[tuple[str, bool]] = []  # folders to list, and whether to adopt
        self._touched: Collection[str] = ()
        self._new_link = False

    def list_baseline(self, hints: FileIndex) -> Steps:
        """List everything and read nothing, so that too large a tree is refused at once."""
        self._hints = hints
        yield from self._list_all("")
        self._hints = None

    def mark_unread(self, lost: Collection[str]) -> Steps:
        """Mark the files with these digests to be read again."""
        for folder in self.index:
            listing = self.index.get(folder)
            for name, packed in listing.items():
                if (digest := stored_digest_in(packed)) and digest.hex() in lost:
                    listing[name] = IndexEntry(UNREAD, size=size_in(packed)).pack()
                    self.unread.add(folder)
            self.index.put(folder, listing)
            yield

    def read_unread(self) -> Steps:
        while self.unread:
            folder = self.unread.pop()
            listing = self.index.get(folder)
            names = [os.fsdecode(n) for n in listing if unpack(listing[n]).version == UNREAD]
            yield from self._visit(folder, names)
            yield from self._list_waiting()

    def update(self, touched: Collection[str] | None) -> Steps:
        """Rescan the paths that were touched, or everything if that is not known."""
        self._touched, self._new_link = touched or (), False
        if touched is not None:
            yield from self._revisit(touched)
        # A write through a new hard link also changes the file under its older names.
        if touched is None or self._new_link:
            yield from self._list_all("")
        self._touched = ()

    def keep(self, blobs: Mapping[str, bytes]) -> None:
        """Add blobs to those that wait to be stored."""
        self.contents |= blobs
        self.contents_size += sum(map(len, blobs.values()))

    def is_hidden(self, path: str) -> bool:
        return path in self._private or self._hides(path)

    def is_pinned(self, path: str) -> bool:
        return path in self._pinned

    def pin(self, paths: Iterable[str]) -> Steps:
        """Record these paths and the folders above them from now on, even if they are ignored."""
        for path in paths:
            way = [*reversed([*parents(path)]), path]
            self._pinned.update(way)
            for step in way:
                folder, name = split(step)
                if folder in self.index and not self.version(step):
                    yield from self._visit(folder, [name], adopting=True)
                    yield from self._list_waiting()

    def version(self, path: str) -> Version | None:
        folder, name = split(path)
        packed = self.index.get(folder).get(os.fsencode(name))
        return unpack(packed).version if packed else None

    def _revisit(self, touched: Collection[str]) -> Steps:
        names: dict[str, list[str]] = {}
        for folder, name in map(split, touched):
            names.setdefault(folder, []).append(name)
        for folder in sorted(names):
            if folder not in self.index:
                yield from self._revisit_ignored(folder)
            elif ignore.GITIGNORE in names[folder] or ".git" in names[folder]:
                yield from self._list_if_rules_changed(folder)
            if folder in self.index:
                yield from self._visit(folder, names[folder])
                yield from self._list_waiting()

    def _revisit_ignored(self, folder: str) -> Steps:
        """Report a change at the top level of an ignored folder."""
        above, name = split(folder)
        if os.fsencode(name) in self.index.get(above) and not self.version(folder):
            self._note_ignored(folder)
            yield from self._visit(above, [name])
            yield from self._list_waiting()

    def _list_if_rules_changed(self, folder: str) -> Steps:
        with self._opened(folder) as descriptor:
            same = descriptor is None or self._rules_in(folder, descriptor) == self._rules[folder]
        if not same:
            yield from self._list_all(folder)

    def _list_all(self, folder: str) -> Steps:
        self._waiting.append((folder, False))
        yield from self._list_waiting()

    def _list_waiting(self) -> Steps:
        while self._waiting:
            folder, adopting = self._waiting.pop()
            yield from self._visit(folder, None, adopting)

    @contextlib.contextmanager
    def _opened(self, folder: str) -> Iterator[int | None]:
        """Open a folder, or give None if it is unreadable or gone.

        An unreadable folder keeps its last record. One that is gone is noticed from its parent.
        """
        try:
            descriptor = open_folder(self.root, folder)
        except OSError as error:
            if not folder or error.errno not in (*NOT_THERE, errno.EACCES):
                raise
            yield None
            return
        try:
            yield descriptor if os.access(".", os.X_OK, dir_fd=descriptor) else None
        finally:
            os.close(descriptor)

    def _rules_in(self, folder: str, descriptor: int, *, plain: bool = False) -> IgnoreRules:
        """Return a folder's rules. It is `plain` if it has no ignore file and no .git."""
        outer = self._rules[split(folder)[0]] if folder else self.outer
        if folder and outer.ignores(folder, True):
            return IGNORE_EVERYTHING
        return outer if plain else ignore.rules_in(outer, folder, descriptor)

    def _visit(self, folder: str, names: Iterable[str] | None, adopting: bool = False) -> Steps:
        """Examine the given names in a folder, or with None all of them."""
        with self._opened(folder) as descriptor:
            if descriptor is None:
                return
            listing = self.index.get(folder)
            if names is None:
                self.watcher.folder(folder, descriptor)  # first, so that nothing slips between
                present = os.listdir(descriptor)
                plain = not any(name[0] == "." for name in present)
                self._rules[folder] = self._rules_in(folder, descriptor, plain=plain)
                names = {*present, *map(os.fsdecode, listing)}
            hints = self._hints.pop(folder) if self._hints else {}
            visit = _Visit(folder, descriptor, listing, hints, adopting)
            if hints:
                names = yield from self._take_hints(visit, names)
            for name in names:
                path = join(folder, name)
                if name == ".git":
                    self.unrecorded.add(path)
                elif not (is_git(name) or self.is_hidden(path)):
                    yield from self._examine(visit, name, path)
                elif path in self._touched and path not in self._private:
                    self._note_ignored(path)
                yield
            self.index.put(folder, listing)
        yield

    def _take_hints(self, visit: _Visit, names: Iterable[str]) -> Generator[None, None, list[str]]:
        """Copy the cached entries of unchanged files, and return the other names.

        This fast path serves nearly every name of a baseline.
        """
        hints, listing, rest = visit.hints, visit.listing, []
        lead, ignores = join(visit.path, ""), self._rules[visit.path].ignores
        for name in names:
            hint, path = hints.get(key := name.encode(_ENCODING, "surrogateescape")), lead + name
            size = hint and size_if_unchanged(hint, visit.descriptor, key)
            if not hint or not size or self.is_hidden(path) or ignores(path, False):
                rest.append(name)
                continue
            listing[key] = hint
            self._count_against_limits(size)
            if not len(listing) % 64:
                yield
        return rest

    def _examine(self, visit: _Visit, name: str, path: str) -> Iterable[None]:
        """Update one name's entry. Returns the steps that forget what was below it, if any."""
        key = os.fsencode(name)
        info, packed = disk.lstat(visit.descriptor, name), visit.listing.get(key)
        if info and packed and stamp_in(packed) == stamp_of(info) and path not in self._touched:
            return ()
        old = unpack(packed) if packed else None
        before = old.version if old else None
        if info is None or not disk.is_recordable(info):
            self._set(visit, path, None)
            return self._drop(path, old) if old else ()
        folder = stat.S_ISDIR(info.st_mode)
        if not (before or path in self._pinned) and self._rules[visit.path].ignores(path, folder):
            self._mark_ignored(visit, path, info, old)
            return ()
        self._set(visit, path, self._read_entry(visit, name, path, info))
        if self.found is not None:
            after = unpack(visit.listing[key]).version
            self.found.note_present(
                encode_path(path), old, after, identity_of(info), visit.adopting
            )
        may_hold = old is not None and (before is None or is_folder(before))
        if folder:  # what it held while it was ignored or unreadable is not new
            self._waiting.append((path, visit.adopting or (may_hold and path not in self.index)))
        return self._drop_below(path) if may_hold and not folder else ()

    def _read_entry(self, visit: _Visit, name: str, path: str, info: os.stat_result) -> bytes:
        """Return a name's packed entry. During `list_baseline`, reading it is put off."""
        if stat.S_ISREG(info.st_mode) and info.st_nlink > 1:
            self._new_link |= self.watcher.file(path, visit.descriptor)
        if self._hints is not None and not stat.S_ISDIR(info.st_mode):
            hint = visit.hints.get(os.fsencode(name))
            if hint and stamp_in(hint) == stamp_of(info):
                return hint
            self.unread.add(visit.path)
            return IndexEntry(UNREAD, size=info.st_size if info.st_size <= self.limit else 0).pack()
        stamp = settled_stamp(info)
        version, data = disk.read_version(visit.descriptor, name, info, self.limit)
        if has_bytes(version) and version.digest not in self.contents:
            self.contents[version.digest] = data
            self.contents_size += len(data)
        return IndexEntry(version, stamp, len(data)).pack()

    def _mark_ignored(
        self, visit: _Visit, path: str, info: os.stat_result, old: IndexEntry | None
    ) -> None:
        """Put an ignored name's marker in the index, and report it if it changed."""
        name, mark = split(path)[1], IndexEntry(None, identity_of(info))
        if (mark != old or path in self._touched) and not visit.adopting:
            self._note_ignored(path)
        self._set(visit, path, mark.pack())
        if stat.S_ISDIR(info.st_mode):  # its top level only, to be able to say that it changed
            with contextlib.suppress(OSError):
                descriptor = os.open(name, FOLDER_FLAGS, dir_fd=visit.descriptor)
                self.watcher.folder(path, descriptor)
                os.close(descriptor)

    def _drop(self, path: str, old: IndexEntry) -> Steps:
        self._note_gone(path, old)
        yield from self._drop_below(path)

    def _drop_below(self, top: str) -> Steps:
        folders, left = [top], []
        while folders:
            left.append(folder := folders.pop())
            self.watcher.forget(folder)
            self.unrecorded -= {join(folder, ".git")}
            for name, packed in self.index.pop(folder).items():
                folders.append(path := join(folder, os.fsdecode(name)))
                self.unrecorded.discard(path)
                self._names_left += 1
                self._bytes_left += size_in(packed)
                self._note_gone(path, unpack(packed))
                yield
        for folder in left:
            self._rules.pop(folder, None)

    def _note_gone(self, path: str, old: IndexEntry) -> None:
        if self.found is not None:
            self.found.note_gone(encode_path(path), old)
        if old.version and self._rules[split(path)[0]].ignores(path, is_folder(old.version)):
            self._pinned.update([path, *parents(path)])  # a rewind may bring it back

    def _note_ignored(self, path: str) -> None:
        if self.found is not None:
            self.found.ignored.add(encode_path(path))

    def _set(self, visit: _Visit, path: str, packed: bytes | None) -> None:
        """Replace or remove a name's entry, and keep the totals in step."""
        key = os.fsencode(split(path)[1])
        if old := visit.listing.pop(key, None):
            self.unrecorded.discard(path)
            self._names_left += 1
            self._bytes_left += size_in(old)
        if packed:
            visit.listing[key] = packed
            if not is_kept(packed):
                self.unrecorded.add(path)
            self._count_against_limits(size_in(packed))

    def _count_against_limits(self, size: int) -> None:
        self._names_left -= 1
        self._bytes_left -= size
        if self._names_left < 0 or self._bytes_left < 0:
            raise self._too_large()

    def _too_large(self) -> Unrecordable:
        many = self._names_left < 0
        setting = settings.MAX_FILES if many else settings.MAX_TOTAL_MB
        return Unrecordable(
            f"The workspace holds more than {self._limits[setting]:,} "
            f"{'files' if many else 'MB'}, so its changes are not recorded and cannot be rewound. "
            "Run in a project's own folder, list bulky folders in .gitignore, "
            f"raise `{setting.key}`, or set `{settings.ENABLED.key}` to false."
        )


class Findings:
    """What the scans since the last report have found."""

    def __init__(self) -> None:
        self.ignored: set[str] = set()
        self._changes: list[Change] = []
        self._adopted: list[Change] = []
        self._created: dict[int, str] = {}  # new paths, by identity
        self._moved_away: set[int] = set()  # the identities of ignored things that left their place

    def note_present(
        self,
        path: str,
        old: IndexEntry | None,
        after: Version | None,
        identity: int,
        adopting: bool,
    ) -> None:
        """Note a recorded path, as changed, adopted or created."""
        if old and old.version:
            if old.version != after:
                self._changes.append(Change(path, old.version, after))
        elif old or adopting:
            self._adopted.append(Change(path, None, after))
            if old and old.stamp != identity:
                self.ignored.add(path)
        else:
            self._changes.append(Change(path, None, after))
            self._created[identity] = path

    def note_gone(self, path: str, old: IndexEntry) -> None:
        if old.version:
            self._changes.append(Change(path, old.version, None))
        else:
            self.ignored.add(path)
            self._moved_away.add(old.stamp)

    def adopt_moved(self) -> bool:
        """Turn the renames of ignored files into adoptions. Returns whether anything is adopted.

        Otherwise, undoing `mv .env .env.old` would delete the new name and leave neither file.
        """
        if moved := {
            self._created[identity] for identity in self._moved_away & self._created.keys()
        }:
            changes, self._changes = self._changes, []
            for change in changes:
                old = not change.before and not moved.isdisjoint(
                    [change.path, *parents(change.path)]
                )
                (self._adopted if old else self._changes).append(change)
        self._created, self._moved_away = {}, set()
        return bool(self._adopted)

    def is_empty(self) -> bool:
        return not (self._changes or self._adopted or self.ignored)

    def result(self, contents: Mapping[str, bytes]) -> ScanResult:
        changes = net(self._changes)
        needed = {change.after.digest for change in changes if change.after}
        blobs = {digest: data for digest, data in contents.items() if digest in needed}
        ignored = sorted(path for path in self.ignored if self.ignored.isdisjoint(parents(path)))
        return ScanResult(tuple(changes), blobs, tuple(ignored), tuple(net(self._adopted)))
