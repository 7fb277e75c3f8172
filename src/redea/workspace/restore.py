"""Makes the files on disk match a record, by applying changes or by checking out a whole tree.

Applying needs no journal of its own. Each step is atomic, and each state on the way is one that
the check accepts, so after a crash the same changes are simply applied again.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import itertools
import os
import stat
from collections.abc import AsyncIterator, Iterable

from redea.errors import cause_of
from redea.session.changes import Change, Version, digest_of
from redea.text import abridged
from redea.workspace import disk
from redea.workspace.contract import (
    BadRecord,
    BlobReader,
    Blobs,
    RestoreError,
    Tree,
    changes_only_mode,
    has_bytes,
    is_folder,
    net,
    restorable,
    stored_content,
)
from redea.workspace.disk import (
    FOLDER_FLAGS,
    MB,
    chmod,
    each_in_folder,
    empty_folder,
    opened_folder,
    run_in_thread,
    set_owner,
    sync_all,
    write,
)
from redea.workspace.held import HeldFiles
from redea.workspace.manifests import check
from redea.workspace.paths import checked_path, decode_path, encode_path, join, parents, split
from redea.workspace.settings import LARGEST_FILE_MB, MAX_FILE_MB
from redea.workspace.tracked import TrackedFiles

_Batch = list[tuple[str, Version, bytes]]
MAX_FILE_BYTES = LARGEST_FILE_MB * MB


def current_version(root: str, path: str, like: Version | None = None) -> Version | None:
    """Return what is at a path now, as a recorder with the default size limit sees it.

    A bulky file has two versions, kept and not. If one of them is `like`, that one is returned.
    """
    try:
        if like and disk.read_path(root, checked_path(path), -1)[0] == like:
            return like
        return disk.read_path(root, checked_path(path), MAX_FILE_MB.default * MB)[0]
    except OSError as error:
        raise RestoreError(f"Cannot read {path!r} in {root}: {error.strerror}.") from error


def conflicts(root: str, changes: Iterable[Change]) -> list[str]:
    """Return the paths that hold neither their `before` nor their `after`, or are obstructed."""
    return RestorePlan(root, changes).conflicts()


async def apply(
    root: str, changes: Iterable[Change], blobs: Blobs, held: HeldFiles | None = None
) -> list[str]:
    """Turn each `before` into its `after`. Returns the folders left for what else they hold.

    Versions that are not kept come out of `held`, and go into it.
    """
    plan = RestorePlan(root, changes)
    if lost := await run_in_thread(_secure_bulky, plan, held):
        raise RestoreError(
            f"Nothing was changed, since the bytes of {_list_some(lost)} were too large to keep or "
            f"could not be read. Raise `{MAX_FILE_MB.key}` to keep such files in future."
        )
    if clashing := await run_in_thread(plan.conflicts):
        raise RestoreError(
            f"Nothing was changed, since {_list_some(clashing)} changed in the meantime, or "
            "something is in the way. Move that aside or undo it, then try again."
        )
    wanted = {path: change.after for path, change in plan.changes.items() if change.after}
    try:
        await _verify_contents(plan, blobs)
        await run_in_thread(_clear, plan)
        async for batch in _batches(wanted, blobs):
            await run_in_thread(_replace, plan, batch, held)
        return await run_in_thread(_finish, plan)
    except OSError as error:
        raise RestoreError(
            f"Restoring files in {root} stopped part of the way: {cause_of(error)}. "
            "Put that right and try again, which finishes the job."
        ) from error


async def overwrite(
    root: str, changes: Iterable[Change], blobs: Blobs, held: HeldFiles | None = None
) -> list[str]:
    """Give each path its `after`, whatever it holds now. Returns those that cannot get it."""

    def plan() -> tuple[list[Change], list[str]]:
        found = (Change(c.path, current_version(root, c.path, c.before), c.after) for c in changes)
        needed = [change for change in found if change.before != change.after]
        left = {change.path for change in needed if not has_contents_for(change, held)}
        left.update(conflicts(root, (change for change in needed if change.path not in left)))
        return [change for change in needed if change.path not in left], sorted(left)

    possible, left = await run_in_thread(plan)
    await apply(root, possible, blobs, held)
    return left


def has_contents_for(change: Change, held: HeldFiles | None) -> bool:
    """Return whether the new bytes are at hand, and there is a place to keep the old ones."""
    if held is None:
        return restorable(change)
    new = change.after
    return not new or new.kept or held.find(decode_path(change.path), new) is not None


async def checkout(
    tree: Tree,
    folder: str | os.PathLike[str],
    blobs: BlobReader,
    tracked: TrackedFiles | None = None,
) -> None:
    """Write a tree into a new or empty folder, without the files whose bytes were not kept.

    With `tracked`, the files that were left to git come straight from its objects.
    """
    root = os.fspath(folder)
    wanted = await run_in_thread(_checked, tree)
    stored = {path: version for path, version in wanted.items() if version.kept}
    try:
        os.makedirs(root, exist_ok=True)
        if os.listdir(root):
            raise RestoreError(f"{root} is not empty. Choose a new or empty folder.")
        try:
            async for batch in _batches(stored, blobs):
                await run_in_thread(_create, root, batch)
            if tracked:
                await _create_tracked(root, wanted, tracked)
            await run_in_thread(_finish_checkout, root, wanted)
        except BaseException:
            await run_in_thread(empty_folder, root)
            raise
    except OSError as error:
        raise RestoreError(f"Cannot write the files into {root}: {cause_of(error)}.") from error


class RestorePlan:
    """A set of checked changes, and the test of whether they fit the files as they are now."""

    def __init__(self, root: str, changes: Iterable[Change]) -> None:
        self.root = root
        self.changes: dict[str, Change] = {}  # by decoded path, folders first
        for change in net(changes):
            check(change.path, change.before)
            self.changes[check(change.path, change.after)] = change

    def conflicts(self) -> list[str]:
        return [change.path for path, change in self.changes.items() if not self._can_apply(path)]

    def current(self, path: str, limit: int = MAX_FILE_BYTES) -> Version | None:
        """Return what is at a path now. With a limit of -1, no file is read."""
        return disk.read_path(self.root, path, limit)[0]

    def names(self, path: str) -> list[str]:
        with opened_folder(self.root, path) as folder:
            return os.listdir(folder)

    def accepts(self, path: str) -> bool:
        """Return whether a path is as before, as after, or as an interrupted attempt left it."""
        change, current = self.changes[path], self.current(path, -1)
        ends = (change.before, change.after)
        folder_modes = [end.mode for end in ends if end and is_folder(end)]
        # A change to or from a folder passes through nothing, or through a folder of any mode.
        has_steps = len(folder_modes) == 1
        if current is None:
            return None in ends or has_steps
        if is_folder(current):  # `_clear` makes it writable
            return has_steps or any(current.mode in (mode, mode | 0o700) for mode in folder_modes)
        return current in ends or self.current(path) in ends

    def _can_apply(self, path: str) -> bool:
        after = self.changes[path].after
        try:
            if not self.accepts(path):
                return False
            current = self.current(path, -1)
            replaces_folder = after and is_folder(current) and not is_folder(after)
            if replaces_folder and not self._will_be_empty(path):
                return False
            return (
                (not after and not current)
                or self._is_reachable(path)
                or self.current(path) == after
            )
        except PermissionError:
            # An earlier attempt that made a folder unreadable had finished with what it holds.
            return any(self._is_locked_as_recorded(above) for above in parents(path))
        except OSError:  # such as a name that is too long
            return False

    def _is_locked_as_recorded(self, path: str) -> bool:
        """Return whether a folder already has the mode that its change gives it."""
        try:
            change = self.changes.get(path)
            return (
                change is not None
                and is_folder(current := self.current(path, -1))
                and current == change.after
            )
        except OSError:
            return False

    def _will_be_empty(self, top: str) -> bool:
        """Return whether the changes delete everything below a folder."""
        pending = [top]
        while pending:
            folder = pending.pop()
            for path in (join(folder, name) for name in self.names(folder)):
                if path not in self.changes or self.changes[path].after:
                    return False
                if is_folder(self.current(path, -1)):
                    pending.append(path)
        return True

    def _is_reachable(self, path: str) -> bool:
        """Return whether a path's folder can be written, or will be once it is made."""
        needed = self.changes[path].after is not None
        for above in parents(path):
            if change := self.changes.get(above):
                return not needed or is_folder(change.after)
            if current := self.current(above, -1):
                return is_folder(current) and self._is_writable(above, path)
        return self._is_writable("", path)

    def _is_writable(self, above: str, path: str) -> bool:
        change = self.changes[path]
        if above == split(path)[0] and is_folder(change.before) and is_folder(change.after):
            return True
        with opened_folder(self.root, above) as folder:
            return os.access(".", os.W_OK | os.X_OK, dir_fd=folder)


def _list_some(paths: list[str]) -> str:
    return ", ".join(abridged(list(map(repr, paths)), 5))


def _secure_bulky(plan: RestorePlan, held: HeldFiles | None) -> list[str]:
    """Hold the bulky files that are about to go. Returns the paths that cannot be changed."""

    def is_safe(path: str, change: Change, held: HeldFiles) -> bool:
        before, after, now = change.before, change.after, plan.current(path, -1)
        if changes_only_mode(change):
            return True
        if after and not after.kept and now != after and not held.find(path, after):
            return False
        return not before or before.kept or now != before or held.keep(plan.root, path, before)

    bulky = {path: change for path, change in plan.changes.items() if not restorable(change)}
    return [c.path for path, c in bulky.items() if not (held and is_safe(path, c, held))]


async def _verify_contents(plan: RestorePlan, blobs: Blobs) -> None:
    """Check that all new contents are in the store, and store what is about to be replaced."""
    for path, change in plan.changes.items():
        await asyncio.sleep(0)
        if change.after and has_bytes(change.after):
            await _content(blobs, path, change.after)
        if (old := change.before) and has_bytes(old) and await blobs.blob(old.digest) is None:
            current, data = await run_in_thread(disk.read_path, plan.root, path, MAX_FILE_BYTES)
            if current == old:
                await blobs.put({old.digest: data})


async def _content(blobs: BlobReader, path: str, version: Version) -> bytes:
    data = await stored_content(blobs, encode_path(path), version) if has_bytes(version) else b""
    if version.kind == "link" and (not 0 < len(data) < 4096 or b"\0" in data):
        raise BadRecord(
            f"The record of the link {encode_path(path)!r} is not one that redea makes."
        )
    return data


async def _batches(wanted: Tree, blobs: BlobReader) -> AsyncIterator[_Batch]:
    """Yield the entries with their contents, a few at a time, each folder before what it holds."""
    batch: _Batch = []
    size = 0
    for path in sorted(wanted):
        data = await _content(blobs, path, wanted[path])
        batch.append((path, wanted[path], data))
        size += len(data)
        if size >= MB or len(batch) >= 128:
            yield batch
            batch, size = [], 0
    yield batch


def _clear(plan: RestorePlan) -> None:
    """Make the folders writable, then remove what is deleted or changes between folder and file."""
    for _, folder, name in each_in_folder(plan.root, plan.changes):
        info = disk.lstat(folder, name)
        if info and stat.S_ISDIR(info.st_mode) and ~info.st_mode & 0o700:
            chmod(folder, name, stat.S_IMODE(info.st_mode) | 0o700)
    for path, folder, name in each_in_folder(plan.root, reversed(plan.changes)):
        if disk.lstat(folder, _temporary_name(name)):
            os.unlink(_temporary_name(name), dir_fd=folder)
        info, after = disk.lstat(folder, name), plan.changes[path].after
        if not info or (after and is_folder(after) == stat.S_ISDIR(info.st_mode)):
            continue
        _recheck(plan, path)
        if not stat.S_ISDIR(info.st_mode):
            os.unlink(name, dir_fd=folder)
        elif after or not plan.names(path):
            os.rmdir(name, dir_fd=folder)


def _replace(plan: RestorePlan, batch: _Batch, held: HeldFiles | None) -> None:
    """Create folders, and swap each file or link into place from a temporary name."""
    for path, version, data in batch:
        above, name = split(path)
        with opened_folder(plan.root, above, create=True) as folder:
            owner = disk.lstat(folder, name)
            limit = MAX_FILE_BYTES if version.kept else -1
            if owner and (is_folder(version) or plan.current(path, limit) == version):
                continue
            if owner and not version.kept and changes_only_mode(plan.changes[path]):
                _recheck(plan, path)
                disk.chmod(folder, name, version.mode)
                continue
            made = name if is_folder(version) else _temporary_name(name)
            try:
                if held and not version.kept:
                    held.place(path, version, folder, made)
                else:
                    write(folder, made, version, data, sync=True)
                set_owner(folder, made, owner or os.fstat(folder))
                if made != name:
                    _recheck(plan, path)
                    os.replace(made, name, src_dir_fd=folder, dst_dir_fd=folder)
                if held and not version.kept:
                    os.fsync(folder)
                    held.placed(version)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(_temporary_name(name), dir_fd=folder)
                raise


def _recheck(plan: RestorePlan, path: str) -> None:
    """Raise if a path has changed since the first check, which may be seconds old."""
    if not plan.accepts(path):
        raise OSError(errno.EBUSY, "someone else has just changed a file", path)


def _finish(plan: RestorePlan) -> list[str]:
    """Sync the folders and set their modes, innermost first. Returns those that were not empty."""
    left = []
    touched = {above for path in plan.changes for above in parents(path)}
    innermost_first = sorted({*touched, *plan.changes}, reverse=True)
    for path, folder, name in each_in_folder(plan.root, innermost_first):
        info, change = disk.lstat(folder, name), plan.changes.get(path)
        if not info or not stat.S_ISDIR(info.st_mode):
            continue
        if change and not change.after:
            left.append(change.path)
        descriptor = os.open(name, FOLDER_FLAGS, dir_fd=folder)
        try:
            version = change and (change.after or change.before)
            if version and version.mode != stat.S_IMODE(info.st_mode):
                os.fchmod(descriptor, version.mode)
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    with opened_folder(plan.root, "") as folder:
        os.fsync(folder)
    return sorted(left)


def _checked(tree: Tree) -> Tree:
    """Return a tree's entries by decoded path. Raises BadRecord for an impossible tree."""
    wanted = {check(path, version): version for path, version in tree.items()}
    for folder in {split(path)[0] for path in wanted}:
        for above in (folder, *parents(folder)):
            if above in wanted and not is_folder(wanted[above]):
                raise BadRecord(
                    f"The record puts files inside {encode_path(above)!r}, which is no folder."
                )
    return wanted


async def _create_tracked(root: str, wanted: Tree, tracked: TrackedFiles) -> None:
    """Create the files that were left to git. Raises BadRecord if an object is lost."""
    paths: dict[str, list[str]] = {}  # of the files that are still to be created, by digest
    for path in sorted(path for path, version in wanted.items() if version.kind == "tracked"):
        paths.setdefault(wanted[path].digest, []).append(path)

    async def create(contents: dict[str, bytes]) -> None:
        batch = [(x, wanted[x], data) for key, data in contents.items() for x in paths.pop(key)]
        await run_in_thread(_create, root, batch)

    await tracked.read(paths, create)
    if lost := [encode_path(first) for first, *_ in paths.values()]:
        raise BadRecord(f"Git's objects for {_list_some(lost)} are missing or damaged.")


def _create(root: str, batch: _Batch) -> None:
    for above, entries in itertools.groupby(batch, lambda entry: split(entry[0])[0]):
        with opened_folder(root, above, create=True) as folder:
            for path, version, data in entries:
                write(folder, split(path)[1], version, data, sync=False)


def _finish_checkout(root: str, wanted: Tree) -> None:
    folders = sorted((path for path in wanted if is_folder(wanted[path])), reverse=True)
    for path, folder, name in each_in_folder(root, folders):
        chmod(folder, name, wanted[path].mode)
    sync_all(root)


def _temporary_name(name: str) -> str:
    """Return a fixed temporary name, so that a second attempt finds what the first left."""
    return f".redea-{digest_of(os.fsencode(name))[:24]}.tmp"
