"""Merges the changes that were made in a copy, three ways, into the files that a folder has now.

A conflict holds up no other file. Between texts it gets git's markers. Otherwise the folder's
version stays, and the copy's is put beside it, as `NAME~LABEL`.
"""

import asyncio
import re
from collections.abc import Collection, Iterable, Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from redea.diff import Edit, edits, is_text, lines_of
from redea.session.changes import Change, Version, digest_of
from redea.text import count
from redea.workspace.contract import Blobs, is_folder, stored_content
from redea.workspace.disk import read_path
from redea.workspace.held import HeldFiles
from redea.workspace.manifests import put_missing
from redea.workspace.paths import is_within
from redea.workspace.restore import MAX_FILE_BYTES, RestorePlan, has_contents_for

_OBSTRUCTED = (
    "Something is in the way: a file, link or read-only folder above it, "
    "or files in the folder that it replaces."
)


class MergeResult(Struct):
    """The changes that carry out a merge, and what they do not settle."""

    changes: list[Change] = field(default_factory=list)
    conflicts: dict[str, str] = field(default_factory=dict)  # what happened, by path
    left: dict[str, str] = field(default_factory=dict)  # why nothing is done with it, by path


class _Conflict(Exception):
    """Both sides changed a path. If it is a text, `marked` is its version with markers."""

    def __init__(self, reason: str, marked: Version | None = None) -> None:
        self.reason, self.marked = reason, marked


async def merge(
    changes: Iterable[Change],
    root: str,
    blobs: Blobs,
    held: HeldFiles | None = None,
    label: str = "theirs",
    chosen: Collection[str] = (),
    *,
    marks: bool = True,
) -> MergeResult:
    """Return the changes to apply to `root`. Nothing on disk is changed, and contents are stored.

    Each change's `before` is the base. At or below the `chosen` paths, the copy's version wins a
    conflict that markers cannot show. Without `marks`, a conflict between texts is left.
    """
    result = MergeResult()
    beside: dict[str, str] = {}  # for each NAME~LABEL, its NAME
    for path, change in RestorePlan(root, changes).changes.items():
        name, theirs = change.path, change.after
        if not has_contents_for(change, held):
            result.left[name] = "It is too large, and its bytes are not held."
            continue
        try:
            now, data = read_path(root, path, -1)
            if now not in (change.before, theirs):
                now, data = await asyncio.to_thread(read_path, root, path, MAX_FILE_BYTES)
            merged = await _merge_versions(change, now, data, blobs, label)
        except OSError as error:
            result.left[name] = f"It cannot be read: {error.strerror}."
            continue
        except _Conflict as conflict:
            reason, merged = conflict.reason, now
            if is_within(name, chosen) and (change.ignored or not conflict.marked):
                merged = theirs
            elif change.ignored or (conflict.marked and not marks):
                result.left[name] = reason
            elif conflict.marked:
                result.conflicts[name], merged = f"{reason} It has markers.", conflict.marked
            elif not theirs:
                result.conflicts[name] = f"{reason} It stays."
            elif theirs.kept and not is_folder(theirs):
                beside[other := f"{name}~{label}"] = name
                result.conflicts[name] = f"{reason} The copy's version is {other}."
                result.changes.append(Change(other, None, theirs))
            else:
                result.left[name] = reason
        if merged != now:
            result.changes.append(
                Change(name, now and replace(now, ignored=change.ignored), merged)
            )
    # Dropping one change can leave another without its folder, so this is repeated.
    while blocked := set(await asyncio.to_thread(RestorePlan(root, result.changes).conflicts)):
        result.changes = [change for change in result.changes if change.path not in blocked]
        for name in (beside.get(path, path) for path in sorted(blocked)):
            result.left[name] = _OBSTRUCTED
            result.conflicts.pop(name, None)
    return result


def has_markers(data: bytes) -> bool:
    return re.search(rb"(?m)^(<{7}|>{7}) ", data) is not None


async def _merge_versions(
    change: Change, now: Version | None, data: bytes, blobs: Blobs, label: str
) -> Version | None:
    """Return the merged version of one path, where the folder has `now` and `data`."""
    base, theirs = change.before, change.after
    if now in (base, theirs):
        return theirs
    if is_folder(now) and is_folder(theirs):
        return now
    if is_folder(base) and all(side is None or is_folder(side) for side in (now, theirs)):
        return None  # which removes it only if it ends up empty
    if not (now and theirs and now.kind == theirs.kind == "file"):
        raise _Conflict(f"It was {_done(base, now)} here, and {_done(base, theirs)} in the copy.")
    if not all(side.kept for side in (base, now, theirs) if side):
        raise _Conflict("Both sides changed it, and it is too large to merge or cannot be read.")
    if base and base.kind != "file":
        base = None
    old = await stored_content(blobs, change.path, base) if base else b""
    new = await stored_content(blobs, change.path, theirs)
    content, clashes = await asyncio.to_thread(_merge_contents, old, data, new, label)
    await put_missing(blobs, {digest_of(content): content, now.digest: data})
    start = base.mode if base else now.mode & theirs.mode
    # Each bit of the mode changes if either side changed it.
    mode = start ^ ((start ^ now.mode) | (start ^ theirs.mode))
    merged = replace(theirs, digest=digest_of(content), mode=mode)
    if clashes:
        places = count(clashes, "place")
        raise _Conflict(f"Both sides changed the same or neighbouring lines, in {places}.", merged)
    return merged


def _done(base: Version | None, side: Version | None) -> str:
    if side is None:
        return "deleted"
    return "changed" if base and side.kind == base.kind else f"made a {side.kind}"


def _merge_contents(base: bytes, ours: bytes, theirs: bytes, label: str) -> tuple[bytes, int]:
    """Return the merged content, and the number of conflicts that are marked in it."""
    if ours in (base, theirs) or theirs == base:
        return theirs if ours == base else ours, 0
    if not all(map(is_text, (base, ours, theirs))):
        raise _Conflict("Both sides changed this binary file.")
    old, mine, other = map(lines_of, (base, ours, theirs))
    newline = b"\r\n" if mine and mine[0].endswith(b"\r\n") else b"\n"
    result: list[bytes] = []
    clashes = at = 0
    for left, right in _regions(edits(old, mine), edits(old, other)):
        was = old[left.start : left.end]
        yours, its = mine[left.new_start : left.new_end], other[right.new_start : right.new_end]
        result += old[at : left.start]
        if yours not in (was, its) and its != was:
            result += _marked(yours, its, label, newline)
            clashes += 1
        else:
            result += its if yours == was else yours
        at = left.end
    return b"".join(result + old[at:]), clashes


def _marked(yours: list[bytes], its: list[bytes], label: str, newline: bytes) -> list[bytes]:
    """Both versions between markers, which leave out the lines that both begin or end with."""
    start, end, shorter = 0, 0, min(len(yours), len(its))
    while start < shorter and yours[start] == its[start]:
        start += 1
    while start + end < shorter and yours[-end - 1] == its[-end - 1]:
        end += 1
    inside = [
        b"<<<<<<< yours",
        *yours[start : len(yours) - end],
        b"=======",
        *its[start : len(its) - end],
        f">>>>>>> {label}".encode(),
    ]
    ended = (line if line.endswith(b"\n") else line + newline for line in inside)
    return [*yours[:start], *ended, *yours[len(yours) - end :]]


def _regions(ours: list[Edit], theirs: list[Edit]) -> Iterator[tuple[Edit, Edit]]:
    """Yield each stretch of the base where edits overlap or touch, as one edit for each side."""
    pending = sorted([*((edit, 0) for edit in ours), *((edit, 1) for edit in theirs)], reverse=True)
    shifts = [0, 0]
    while pending:
        start = end = pending[-1][0].start
        earlier = list(shifts)
        while pending and pending[-1][0].start <= end:
            edit, side = pending.pop()
            end, shifts[side] = max(end, edit.end), edit.new_end - edit.end
        left, right = (Edit(start, end, start + earlier[n], end + shifts[n]) for n in (0, 1))
        yield left, right
