"""Merges a subagent's changes, three ways, into the files that its parent has now."""

import asyncio
from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from redea.diff import Edit, edits, is_text, lines_of
from redea.session.changes import Change, Version, digest_of
from redea.workspace.contract import Blobs, is_folder, restorable, stored_content
from redea.workspace.disk import read_path
from redea.workspace.held import HeldFiles
from redea.workspace.manifests import put_missing
from redea.workspace.restore import MAX_FILE_BYTES, RestorePlan

_MAX_CONFLICTS_SHOWN, _MAX_LINES_SHOWN, _MAX_LINE_BYTES = 5, 30, 300


class MergeConflict(Struct, frozen=True):
    """Why one path cannot be merged."""

    path: str
    reason: str  # a sentence addressed to the parent's model
    detail: str = ""  # the conflicting lines, as the files have them: redact before showing


class MergeResult(Struct, frozen=True):
    """Either the changes that carry out a merge, or its conflicts."""

    changes: tuple[Change, ...] = ()  # to apply; none if there is a conflict
    conflicts: tuple[MergeConflict, ...] = ()
    skipped: tuple[str, ...] = ()  # paths


class _CannotMerge(Exception):
    """Raised with a conflict's reason and, optionally, its detail."""


async def merge(
    changes: Iterable[Change], root: str, blobs: Blobs, held: HeldFiles | None = None
) -> MergeResult:
    """Return the changes to apply to `root`, or the conflicts. Nothing on disk is changed.

    Each change's `before` is the base. Merged contents are stored. A change whose new bytes are
    neither kept nor `held` is skipped, as is one to an ignored file that cannot be merged.
    """
    merged: list[Change] = []
    conflicts, skipped = [], []
    for path, change in RestorePlan(root, changes).changes.items():
        theirs = change.after
        if not (
            restorable(change) or (held and (not theirs or theirs.kept or held.find(path, theirs)))
        ):
            skipped.append(change.path)
            continue
        try:
            now, data = read_path(root, path, -1)
            if now not in (change.before, theirs):
                now, data = await asyncio.to_thread(read_path, root, path, MAX_FILE_BYTES)
            if (result := await _merge_versions(change, now, data, blobs)) != now:
                merged.append(
                    Change(change.path, now and replace(now, ignored=change.ignored), result)
                )
        except _CannotMerge as clash:
            if change.ignored:  # such as a build's output, which must not hold up the work
                skipped.append(change.path)
            else:
                conflicts.append(MergeConflict(change.path, *clash.args))
        except OSError as error:
            conflicts.append(MergeConflict(change.path, f"It cannot be read: {error.strerror}."))
    reason = (
        "Something of yours is in the way: a file, link or read-only folder above it, "
        "or files in the folder that it replaces."
    )
    obstructed = await asyncio.to_thread(RestorePlan(root, merged).conflicts)
    conflicts += (MergeConflict(path, reason) for path in obstructed)
    conflicts.sort(key=lambda conflict: conflict.path)
    return MergeResult(() if conflicts else tuple(merged), tuple(conflicts), tuple(skipped))


async def _merge_versions(
    change: Change, now: Version | None, data: bytes, blobs: Blobs
) -> Version | None:
    """Return the merged version of one path, where the parent has `now` and `data`."""
    base, theirs = change.before, change.after
    if now in (base, theirs):
        return theirs
    if is_folder(now) and is_folder(theirs):
        return now
    if is_folder(base) and all(side is None or is_folder(side) for side in (now, theirs)):
        return None  # which removes it only if it ends up empty_folder
    if not all(side.kept for side in (base, now, theirs) if side):
        raise _CannotMerge("You both changed a file that is too large to merge, or cannot be read.")
    if not (now and theirs and now.kind == theirs.kind == "file"):
        raise _CannotMerge(
            f"You {_describe_change(base, now)}, and the subagent {_describe_change(base, theirs)}."
        )
    if base and base.kind != "file":
        base = None
    old = await stored_content(blobs, change.path, base) if base else b""
    new = await stored_content(blobs, change.path, theirs)
    content = await asyncio.to_thread(_merge_contents, old, data, new)
    await put_missing(blobs, {digest_of(content): content, now.digest: data})
    start = base.mode if base else now.mode & theirs.mode
    # Each bit of the mode changes if either side changed it.
    mode = start ^ ((start ^ now.mode) | (start ^ theirs.mode))
    return replace(theirs, digest=digest_of(content), mode=mode)


def _describe_change(base: Version | None, side: Version | None) -> str:
    if side is None:
        return "deleted it"
    if base is None:
        return f"created a {side.kind} there"
    return f"changed the {side.kind}" if side.kind == base.kind else f"made it a {side.kind}"


def _merge_contents(base: bytes, ours: bytes, theirs: bytes) -> bytes:
    if ours in (base, theirs) or theirs == base:
        return theirs if ours == base else ours
    if not all(map(is_text, (base, ours, theirs))):
        raise _CannotMerge("You and the subagent both changed this binary file.")
    old, mine, other = map(lines_of, (base, ours, theirs))
    result: list[bytes] = []
    clashes, at = [], 0
    for left, right in _regions(edits(old, mine), edits(old, other)):
        was = old[left.start : left.end]
        yours, its = mine[left.new_start : left.new_end], other[right.new_start : right.new_end]
        if yours not in (was, its) and its != was:
            clashes.append((left.new_start + 1, yours, was, its))
        result += old[at : left.start] + (its if yours == was else yours)
        at = left.end
    if clashes:
        places = "one place" if len(clashes) == 1 else f"{len(clashes)} places"
        raise _CannotMerge(
            f"You and the subagent changed the same or neighbouring lines, in {places}.",
            "".join(_format_conflict(*clash) for clash in clashes[:_MAX_CONFLICTS_SHOWN]),
        )
    return b"".join(result + old[at:])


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


def _format_conflict(line: int, yours: list[bytes], base: list[bytes], its: list[bytes]) -> str:
    return (
        f"<<<<<<< yours, from line {line}\n{_excerpt(yours)}||||||| when the subagent started\n"
        f"{_excerpt(base)}=======\n{_excerpt(its)}>>>>>>> the subagent's\n"
    )


def _excerpt(lines: list[bytes]) -> str:
    """Shorten lines for display. None is cut, since half a secret would get past redaction."""
    shown = [
        line.decode(errors="replace").rstrip("\r\n")
        if len(line) <= _MAX_LINE_BYTES
        else f"[a line of {len(line)} bytes]"
        for line in lines[:_MAX_LINES_SHOWN]
    ]
    shown += [f"[{len(lines) - _MAX_LINES_SHOWN} more lines]"] * (len(lines) > _MAX_LINES_SHOWN)
    return "".join(f"{line}\n" for line in shown)
