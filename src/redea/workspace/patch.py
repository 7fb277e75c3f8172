"""Formats recorded changes as a patch that `git apply` accepts."""

import asyncio
import base64
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from redea.diff import hunks, is_text, lines_of
from redea.session.changes import Change, Version
from redea.workspace.contract import Blobs, is_folder, net, restorable, stored_content
from redea.workspace.git.conversion import Converter, object_id
from redea.workspace.paths import checked_path, parents

Redact = Callable[[str], str]

_CONTEXT_LINES = 3
_NEEDS_QUOTING = re.compile(rb"[^ !#-\[\]-~]")
_LENGTH_LETTERS = b" ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


async def patch(
    changes: Iterable[Change],
    blobs: Blobs,
    redact: Redact | None = None,
    converter: Converter | None = None,
) -> bytes:
    """Return the patch. Comments at its top name the files that were left out or redacted.

    A redacted file's hunks have headers that git and `patch` reject, so that no mark lands in a
    file. The format has no empty folders, and no modes beyond whether a file is executable. Ignored
    files are left out. With a `converter`, contents have the form and the ids that git gives them.
    """
    files = file_changes(changes)
    notes = [_note(b"Left out, as it was not kept", c.path) for c in files if not restorable(c)]
    files = list(filter(restorable, files))
    moved = renames(files)
    parts = [_rename(old, new) for new, old in moved.items()]
    renamed = {*moved, *moved.values()}
    edited = [change for change in files if change.path not in renamed]
    for change in (half for whole in edited for half in _split_kind_change(whole)):
        old, new = [
            await stored_content(blobs, change.path, version) if version else b""
            for version in (change.before, change.after)
        ]
        part, redacted = await asyncio.to_thread(_file_patch, change, old, new, redact, converter)
        parts.append(part)
        if redacted:
            notes.append(_note(b"Redacted, so it cannot be applied", change.path))
    return b"".join([*notes, *parts])


def file_changes(changes: Iterable[Change]) -> list[Change]:
    """Return the changes as git sees them: no folders, no ignored files, and its own modes."""
    shown = (change for change in net(changes) if not change.ignored)
    return net(Change(c.path, _as_file(c.before), _as_file(c.after)) for c in shown)


def _as_file(version: Version | None) -> Version | None:
    """Return a version with git's mode, or None for a folder."""
    if version is None or is_folder(version):
        return None
    mode = 0o120000 if version.kind == "link" else 0o100755 if version.mode & 0o100 else 0o100644
    return Version(version.kind, version.digest, mode, version.kept)


def _note(text: bytes, path: str) -> bytes:
    return b"# %s: %s\n" % (text, _quoted_name(b"", path))


def _quoted_name(side: bytes, path: str) -> bytes:
    name = side + os.fsencode(checked_path(path))
    # Git misreads some bare names with spaces.
    if not _NEEDS_QUOTING.search(name) and b" " not in name:
        return name
    return b'"%s"' % _NEEDS_QUOTING.sub(lambda match: b"\\%03o" % ord(match[0]), name)


def renames(files: list[Change]) -> dict[str, str]:
    """Map new paths to old, for files that moved unchanged and do not swap with a folder."""
    paths = {change.path for change in files}
    folders = {above for path in paths for above in parents(path)}
    plain = [c for c in files if c.path not in folders and paths.isdisjoint(parents(c.path))]
    gone: dict[Version | None, list[str]] = {}
    for change in reversed(plain):
        if change.before and change.before.kind == "file" and not change.after:
            gone.setdefault(change.before, []).append(change.path)
    return {c.path: gone[c.after].pop() for c in plain if not c.before and gone.get(c.after)}


def _rename(old: str, new: str) -> bytes:
    return b"diff --git %s %s\nsimilarity index 100%%\nrename from %s\nrename to %s\n" % (
        *(_quoted_name(b"a/", old), _quoted_name(b"b/", new)),
        *(_quoted_name(b"", old), _quoted_name(b"", new)),
    )


def _split_kind_change(change: Change) -> list[Change]:
    """Split a change between file and link into a deletion and a creation, as git does."""
    if change.before and change.after and change.before.kind != change.after.kind:
        return [Change(change.path, change.before, None), Change(change.path, None, change.after)]
    return [change]


def _file_patch(
    change: Change, old: bytes, new: bytes, redact: Redact | None, converter: Converter | None
) -> tuple[bytes, bool]:
    """Return one file's part of the patch, and whether redacting altered it."""
    version = change.before or change.after
    if converter and old != new and version and version.kind == "file":
        old, new = converter.convert(checked_path(change.path), old, new)
    render = partial(_render, change, sha256=bool(converter and converter.sha256))
    whole = render(old, new, with_ids=converter is not None)
    if redact is None:
        return whole, False
    # Whole files, since a hunk may hold only the middle of a key, and a binary one hides it.
    clean_old, clean_new = (
        redact(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
        for data in (old, new)
    )
    is_same = (clean_old, clean_new) == (old, new)
    if is_same or (clean := render(clean_old, clean_new)) == render(old, new):
        return whole, False
    head, binary, _ = clean.partition(b"\nGIT binary patch\n")
    if binary or b"\n@@ -" not in clean:  # nothing that changed can be shown
        left, right = (_quoted_name(side, change.path) for side in (b"a/", b"b/"))
        head = b"diff --git %s %s\n--- %s\n+++ %s\n@@ -0,0 +0,0 @@\n" % (left, right, left, right)
    return re.sub(rb"(?m)^(@@ -[\d,]+ \+[\d,]+) @@", rb"\1 redacted @@", head), True


def _render(
    change: Change, old: bytes, new: bytes, *, sha256: bool, with_ids: bool = False
) -> bytes:
    before, after = change.before, change.after
    left, right = _quoted_name(b"a/", change.path), _quoted_name(b"b/", change.path)
    head = b""
    if before and after and before.mode != after.mode:
        head = b"old mode %o\nnew mode %o\n" % (before.mode, after.mode)
    elif before and not after:
        head = b"deleted file mode %o\n" % before.mode
    elif after and not before:
        head = b"new file mode %o\n" % after.mode
    if old == new:
        body = b""
    elif is_text(old) and is_text(new):
        body = _index_line(change, old, new, sha256) if with_ids else b""
        body += b"--- %s\n" % (left if before else b"/dev/null")
        body += b"+++ %s\n" % (right if after else b"/dev/null")
        body += b"".join(_hunks(lines_of(old), lines_of(new)))
    else:
        body = _index_line(change, old, new, sha256)
        body += b"GIT binary patch\n" + _binary_literal(new) + _binary_literal(old)
    return b"diff --git %s %s\n%s%s" % (left, right, head, body) if head or body else b""


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for hunk in hunks(old, new, _CONTEXT_LINES):
        yield f"{hunk.header}\n".encode()
        for mark, line in hunk.lines:
            yield mark.encode() + line
            if not line.endswith(b"\n"):
                yield b"\n\\ No newline at end of file\n"


def _index_line(change: Change, old: bytes, new: bytes, sha256: bool) -> bytes:
    """Name both contents as git does, by which `git apply --3way` finds the base of its merge."""
    before, after = change.before, change.after
    ids = (object_id(data, sha256=sha256).encode() for data in (old, new))
    left, right = (x if v else b"0" * len(x) for x, v in zip(ids, (before, after), strict=True))
    mode = b" %o" % after.mode if before and after and before.mode == after.mode else b""
    return b"index %s..%s%s\n" % (left, right, mode)


def _binary_literal(data: bytes) -> bytes:
    """Encode content in git's binary format: deflated, then base 85 in rows of 52 bytes."""
    packed = zlib.compress(data)
    pieces = (packed[at : at + 52] for at in range(0, len(packed), 52))
    rows = (b"%c%s\n" % (_LENGTH_LETTERS[len(p)], base64.b85encode(p, pad=True)) for p in pieces)
    return b"literal %d\n%s\n" % (len(data), b"".join(rows))
