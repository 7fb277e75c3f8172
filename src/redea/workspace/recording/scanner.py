"""Brings the index up to date with the disk, and notes what differed.

What git ignores is recorded like the rest, with versions marked `ignored`. Only the ignored
names that `omissions` picks are left out, and that is decided when a name is first met:

- What is recorded stays recorded, so it never looks deleted because it became ignored.
- What is left out has a marker in the index, so it never looks created because it stopped being
  ignored. It is *adopted*: recorded from then on, without counting as a change.
- A *pinned* path is never ignored, because a tool is about to write to it. Nor is a tracked one.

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
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from redea.session.changes import Version
from redea.settings.declare import Settings
from redea.workspace import disk, settings
from redea.workspace.contract import Hides, Unrecordable, has_bytes, is_folder, topmost
from redea.workspace.disk import FOLDER_FLAGS, NOT_THERE, open_folder
from redea.workspace.paths import encode_path, is_git, join, split, way_to
from redea.workspace.recording import ignore
from redea.workspace.recording.bulk import StoreBudget
from redea.workspace.recording.clean_files import CleanFiles
from redea.workspace.recording.findings import Findings
from redea.workspace.recording.git_index import GitIndex
from redea.workspace.recording.ignore import IGNORE_EVERYTHING, IgnoreFiles, IgnoreRules
from redea.workspace.recording.index import (
    FileIndex,
    IndexEntry,
    Listing,
    Steps,
    identity_of,
    is_folder_in,
    is_ignored,
    is_kept,
    is_tracked,
    is_unchanged,
    settled_stamp,
    size_in,
    stamp_in,
    stamp_of,
    stored_digest_in,
    unpack,
    with_ignored,
)
from redea.workspace.recording.omissions import Omissions
from redea.workspace.recording.watcher import Watcher

_ENCODING = sys.getfilesystemencoding()
_IGNORES_CASE = sys.platform == "darwin"
_MAX_TRACKED = 1_000_000  # so many more files are allowed if git tracks them
UNREAD = Version("file", "0" * 64, 0)  # stands in for a file that is listed but not read yet


class _Visit(Struct):
    """One folder, while it is open and being scanned."""

    path: str
    descriptor: int
    listing: Listing
    hints: Listing  # its listing in the cache from an earlier session
    adopting: bool  # whether new names in it are adopted, as opposed to created
    has_new_rules: bool
    is_whole: bool  # whether all its names are examined, and all below them
    spelled: set[str] | None  # its names, where `lstat` also finds one in another case


class Scanner:
    """Compares a folder tree with its index.

    For a baseline, run `list_baseline`, `choose_bulky` and `read_unread`. For a scan, run `update`
    and `pin`.
    """

    def __init__(
        self,
        root: str,
        watcher: Watcher,
        limits: Settings,
        private: set[str],
        hides: Hides,
        ignore_files: IgnoreFiles,
        git: GitIndex,
    ) -> None:
        self.root, self.watcher, self.ignore_files, self.git = root, watcher, ignore_files, git
        self.index = FileIndex()
        self.found: Findings | None = None  # None during the baseline
        self.contents: dict[str, bytes] = {}  # blobs that wait to be stored
        self.contents_size = 0
        self.unread: set[str] = set()  # folders with files that are not read yet
        self.to_hold: dict[str, Version | None] = {}  # bulky files that came, or with None went
        self.budget, self.omissions = StoreBudget(limits), Omissions()
        self._limits, self._private, self._hides = limits, private, hides
        self._names_left = limits[settings.MAX_FILES] + min(git.count(), _MAX_TRACKED)
        self.repositories: set[str] = set()  # each `.git`
        self._over_budget: set[str] = set()  # only during the baseline
        self._last_bulky: dict[str, str] = {}  # each path's latest digest as a bulky file
        self._rules: dict[str, IgnoreRules] = {}
        self._pinned: set[str] = set()
        self._wanted: set[str] = set()  # never left out
        self._hints: FileIndex | None = None  # only during `list_baseline`
        self._clean: CleanFiles | None = None  # likewise
        self._waiting = deque[tuple[str, bool]]()  # folders to list, and whether to adopt
        self._touched: Collection[str] = ()
        self._new_link = False  # this scan has met a hard link to a file that it did not watch

    def list_baseline(self, hints: FileIndex, clean: CleanFiles | None) -> Steps:
        """List everything and read nothing, so that too large a tree is refused at once."""
        self._hints, self._clean = hints, clean
        yield from self._list_all("")
        self._hints = self._clean = None

    def choose_bulky(self) -> None:
        """Decide which of the unread files the store has no room for."""
        if self.unread:
            self._over_budget = self.budget.choose_bulky(
                (join(folder, os.fsdecode(name)), size, is_ignored(packed))
                for folder in self.index
                for name, packed in self.index.get(folder).items()
                if (size := size_in(packed))
            )

    def mark_unread(self, lost: Collection[str]) -> Steps:
        """Mark the files with these digests to be read again."""
        for folder in self.index:
            listing = self.index.get(folder)
            for name, packed in listing.items():
                if (digest := stored_digest_in(packed)) and digest.hex() in lost:
                    listing[name] = _unread(size_in(packed), is_ignored(packed))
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
        self._over_budget = set()

    def update(self, touched: Collection[str] | None) -> Steps:
        """Rescan the paths that were touched, or everything if that is not known."""
        self._touched, self._new_link = touched or (), False
        self.budget.renew()
        self.git.refresh()
        self.omissions.begin_scan()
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

    def pin(self, paths: Collection[str]) -> Steps:
        """Record these paths and the folders above them from now on, as not ignored."""
        for path in paths:
            self._pinned.update(way_to(path))
        yield from self.adopt(paths)

    def adopt(self, paths: Iterable[str]) -> Steps:
        """Record these paths and the folders above them from now on, even if they are left out."""
        for path in paths:
            way = way_to(path)
            self._wanted.update(way)
            for step in way:
                (folder, name), known = split(step), self.version(step)
                if folder in self.index and (not known or (known.ignored and step in self._pinned)):
                    yield from self._visit(folder, [name], adopting=True)
                    yield from self._list_waiting()

    def version(self, path: str) -> Version | None:
        folder, name = split(path)
        packed = self.index.get(folder).get(os.fsencode(name))
        return unpack(packed).version if packed else None

    def unrecorded(self) -> list[str]:
        """Return each `.git`, the files that are not kept, and the topmost ignored paths."""
        found, folders = list(self.repositories), [""]
        while folders:
            for name, packed in self.index.get(folder := folders.pop()).items():
                if is_ignored(packed) or not (is_kept(packed) or is_tracked(packed)):
                    found.append(join(folder, os.fsdecode(name)))
                elif is_folder_in(packed):
                    folders.append(join(folder, os.fsdecode(name)))
        return topmost(found)

    def _revisit(self, touched: Collection[str]) -> Steps:
        names: dict[str, list[str]] = {}
        for folder, name in map(split, touched):
            names.setdefault(folder, []).append(name)
        for folder in sorted(names):
            if folder not in self.index:
                yield from self._revisit_left_out(folder)
            elif ignore.GITIGNORE in names[folder] or ".git" in names[folder]:
                yield from self._list_if_rules_changed(folder)
            if folder in self.index:
                yield from self._visit(folder, names[folder])
                yield from self._list_waiting()

    def _revisit_left_out(self, folder: str) -> Steps:
        """Report a change at the top level of a folder that is left out."""
        above, name = split(folder)
        if os.fsencode(name) in self.index.get(above) and not self.version(folder):
            self._note_left_out(folder)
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
            folder, adopting = self._waiting.popleft()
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
        outer = self._rules[split(folder)[0]] if folder else self.ignore_files.above
        if folder and outer.ignores(folder, True):
            return IGNORE_EVERYTHING
        return outer if plain else self.ignore_files.rules_in(outer, folder, descriptor)

    def _visit(self, folder: str, names: Collection[str] | None, adopting: bool = False) -> Steps:
        """Examine the given names in a folder, or with None all of them."""
        with self._opened(folder) as descriptor:
            if descriptor is None:
                return
            listing, rules = self.index.get(folder), self._rules.get(folder)
            is_whole = names is None
            if names is None:
                self.watcher.folder(folder, descriptor)  # first, so that nothing slips between
                present = os.listdir(descriptor)
                plain = not any(name[0] == "." for name in present)
                self._rules[folder] = self._rules_in(folder, descriptor, plain=plain)
                names = {*present, *map(os.fsdecode, listing)}
            hints = self._hints.pop(folder) if self._hints else {}
            has_new_rules = rules != self._rules[folder]
            spelled = set(os.listdir(descriptor)) if _IGNORES_CASE else None
            visit = _Visit(
                folder, descriptor, listing, hints, adopting, has_new_rules, is_whole, spelled
            )
            self.omissions.note_names(folder, names)
            if self._clean:
                names = self._take_clean(visit, names, self._clean)
            if hints and names:
                names = yield from self._take_hints(visit, names)
            for name in names:
                path = join(folder, name)
                if name == ".git":
                    self.repositories.add(path)
                elif not (is_git(name) or self.is_hidden(path)):
                    yield from self._examine(visit, name, path)
                elif path in self._touched and path not in self._private:
                    self._note_left_out(path)
                yield
            self.index.put(folder, listing)
        yield

    def _take_clean(self, visit: _Visit, names: Iterable[str], clean: CleanFiles) -> list[str]:
        """Enter the files whose bytes git has, and return the other names."""
        found, rest = clean.take(visit.path, visit.descriptor, names, self.is_hidden)
        visit.listing |= found
        self._count_names(visit.path, len(found))
        return rest

    def _take_hints(self, visit: _Visit, names: Iterable[str]) -> Generator[None, None, list[str]]:
        """Copy the cached entries of unchanged files, and return the other names.

        Without git, this fast path serves nearly every name of a baseline.
        """
        hints, listing, rest = visit.hints, visit.listing, []
        lead, ignores = join(visit.path, ""), self._rules[visit.path].ignores
        for name in names:
            hint, path = hints.get(key := name.encode(_ENCODING, "surrogateescape")), lead + name
            if (
                not hint
                or is_ignored(hint)
                or not is_unchanged(hint, visit.descriptor, key)
                or self.is_hidden(path)
                or ignores(path, False)
            ):
                rest.append(name)
                continue
            listing[key] = hint
            self._count_names(visit.path, 1)
            if not len(listing) % 64:
                yield
        return rest

    def _examine(self, visit: _Visit, name: str, path: str) -> Iterable[None]:
        """Update one name's entry. Returns the steps that forget what was below it, if any."""
        key = os.fsencode(name)
        info, packed = disk.lstat(visit.descriptor, name), visit.listing.get(key)
        if visit.spelled is not None and name not in visit.spelled:
            info = None  # or a rewind of `mv a A` would take A for a second file, and remove it
        is_same = info and packed and stamp_in(packed) == stamp_of(info)
        # An unchanged file may have stopped being ignored.
        may_show = packed and is_ignored(packed) and (visit.has_new_rules or path in self._pinned)
        if is_same and not may_show and path not in self._touched:
            return ()
        old = unpack(packed) if packed else None
        before = old.version if old else None
        if info is None or not disk.is_recordable(info):
            self._set(visit, path, None)
            return self._drop(path, old) if old else ()
        folder = stat.S_ISDIR(info.st_mode)
        # What was recorded as not ignored stays so, and what was left out stays out.
        ignored = (not before or before.ignored) and self._rules[visit.path].ignores(path, folder)
        omitted = (
            ignored
            and not before
            and (old is not None or self.omissions.omits(path, visit.descriptor, is_folder=folder))
        )
        ignored = ignored and not (path in self._pinned or self.git.tracks(path))
        if ignored and omitted and path not in self._wanted:
            self._mark_left_out(visit, path, info, old)
            return ()
        self._set(visit, path, self._read_entry(visit, path, info, before, ignored))
        if self.found is not None:
            after = unpack(visit.listing[key]).version
            self.found.note_present(
                encode_path(path), old, after, identity_of(info), visit.adopting
            )
        may_have_been_folder = old is not None and (before is None or is_folder(before))
        # The names in a folder that was only touched have their own events, if they changed.
        was_touched = not visit.is_whole and before and before.mode == stat.S_IMODE(info.st_mode)
        if folder and not (was_touched and self.watcher.watches(path, visit.descriptor)):
            # What it held while it was left out or unreadable is not new.
            was_unlisted = may_have_been_folder and path not in self.index
            self._waiting.append((path, visit.adopting or was_unlisted))
        return self._drop_below(path) if may_have_been_folder and not folder else ()

    def _read_entry(
        self, visit: _Visit, path: str, info: os.stat_result, before: Version | None, ignored: bool
    ) -> bytes:
        """Return a name's packed entry. During `list_baseline`, reading it is put off."""
        is_file = stat.S_ISREG(info.st_mode)
        if is_file and info.st_nlink > 1 + (path in self._last_bulky):  # one link may be ours
            self._new_link |= self.watcher.file(path, visit.descriptor)
        if self._hints is not None and not stat.S_ISDIR(info.st_mode):
            hint = visit.hints.get(os.fsencode(split(path)[1]))
            if hint and stamp_in(hint) == stamp_of(info) and is_kept(hint):
                return with_ignored(hint, ignored)
            self.unread.add(visit.path)
            return _unread(info.st_size if info.st_size <= self.budget.largest else 0, ignored)
        stamp = settled_stamp(info)
        is_bulky = is_file and self._is_bulky(visit, path, info, before, ignored)
        limit = -1 if is_bulky else self.budget.largest
        version, data = disk.read_version(visit.descriptor, path, info, limit)
        version = replace(version, ignored=True) if ignored else version
        if is_bulky:
            self._last_bulky[path] = version.digest
        if path in self._last_bulky:
            self.to_hold[path] = version if is_bulky else None
        if has_bytes(version) and version.digest not in self.contents:
            self.contents[version.digest] = data
            self.contents_size += len(data)
        return IndexEntry(version, stamp, len(data)).pack()

    def _is_bulky(
        self, visit: _Visit, path: str, info: os.stat_result, before: Version | None, ignored: bool
    ) -> bool:
        if info.st_size > self.budget.largest or path in self._over_budget:
            return True
        # An unchanged file must keep its version, and so must one that a rewind has brought back.
        if (last := self._last_bulky.get(path)) and (
            last == disk.unkept_version(visit.descriptor, split(path)[1], info, path).digest
        ):
            return True
        # The baseline has used `choose_bulky`, and a file that was not bulky keeps its room.
        has_room = self.found is None or has_bytes(before) or (before and before.kind == "tracked")
        return not (has_room or self.budget.take(info.st_size, ignored=ignored))

    def _mark_left_out(
        self, visit: _Visit, path: str, info: os.stat_result, old: IndexEntry | None
    ) -> None:
        """Put a left-out name's marker in the index, and report it if it changed."""
        name, mark = split(path)[1], IndexEntry(None, identity_of(info))
        if (mark != old or path in self._touched) and not visit.adopting:
            self._note_left_out(path)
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
            self.repositories.discard(join(folder, ".git"))
            for name, packed in self.index.pop(folder).items():
                folders.append(path := join(folder, os.fsdecode(name)))
                self._count_names(folder, -1)
                self._note_gone(path, unpack(packed))
                yield
        for folder in left:
            self._rules.pop(folder, None)
            self.omissions.forget(folder)

    def _note_gone(self, path: str, old: IndexEntry) -> None:
        if self.found is not None:
            self.found.note_gone(encode_path(path), old)
        if path in self._last_bulky:
            self.to_hold[path] = None
        version, rules = old.version, self._rules[split(path)[0]]
        if version and not version.ignored and rules.ignores(path, is_folder(version)):
            self._pinned.update(way_to(path))  # a rewind may bring it back

    def _note_left_out(self, path: str) -> None:
        if self.found is not None:
            self.found.left_out.add(encode_path(path))

    def _set(self, visit: _Visit, path: str, packed: bytes | None) -> None:
        """Replace or remove a name's entry, and keep the count in step."""
        key = os.fsencode(split(path)[1])
        if visit.listing.pop(key, None):
            self._count_names(visit.path, -1)
        if packed:
            visit.listing[key] = packed
            self._count_names(visit.path, 1)

    def _count_names(self, folder: str, count: int) -> None:
        if not self.omissions.is_charged(folder):
            self._names_left -= count
        if self._names_left < 0:
            raise Unrecordable(
                f"The workspace holds more than {self._limits[settings.MAX_FILES]:,} files, so its "
                "changes are not recorded and cannot be rewound. Run in a project's own folder, "
                f"list bulky folders in .gitignore, raise `{settings.MAX_FILES.key}`, or set "
                f"`{settings.ENABLED.key}` to false."
            )


def _unread(size: int, ignored: bool) -> bytes:
    return with_ignored(IndexEntry(UNREAD, size=size).pack(), ignored)
