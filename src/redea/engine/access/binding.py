"""Binds an approval to files and folders, and describes them to the person who is asked.

Calls and workflows both use this. What an approver was shown is kept in a blob, so that a later
request can show only the difference. That blob is a cache: without it, the content is shown again.
"""

import asyncio
import contextlib
import os
from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct

from redea.context.truncation import clip
from redea.diff import is_text, unified
from redea.files import decode
from redea.sandbox.contract import FileError, Fingerprint
from redea.sandbox.stub.fingerprint import MAX_ENTRIES, MAX_LISTED
from redea.session.events import ApprovalDecided, ApprovalRequested
from redea.text import abridged, count
from redea.tools.contract import Context

_MAX_FILE_BYTES = 256 << 10  # of a file whose content is shown
_MAX_SHOWN_FILES = 50
_MAX_SHOWN_BYTES = 100_000
_SMALL_FOLDER_FILES, _SMALL_FOLDER_BYTES = 5, 2000


class Snapshot(Struct):
    """The files of one bound path, by their own paths, as an approver was shown them."""

    versions: dict[str, str] = {}
    texts: dict[str, str] = {}  # redacted, and only of those whose content was shown


async def fingerprints(
    ctx: Context, paths: Iterable[str], *, confined: bool, trees: bool = True
) -> dict[str, Fingerprint]:
    """Fingerprint each path where the effect will read it: in the sandbox, or else on the host."""
    if not (paths := list(dict.fromkeys(paths))):
        return {}
    if confined:
        found = await ctx.sandbox.fingerprints(paths, trees=trees)
    else:
        found = await asyncio.to_thread(ctx.host_fingerprints, paths)
    return dict(zip(paths, found, strict=True))


def too_large(found: Mapping[str, Fingerprint]) -> str:
    """A sentence that names a folder which cannot be bound whole, or "" if there is none."""
    for path, one in found.items():
        if not one.whole:
            return f"{path} has over {MAX_ENTRIES:,} entries, too many to notice every change."
    return ""


async def last_approved(ctx: Context, paths: Iterable[str]) -> dict[str, Snapshot]:
    """For each of these paths that was approved before in this session, what it held then."""
    asked, approved = dict[int, str](), list[str]()
    async for event in ctx.events(0):
        if isinstance(event, ApprovalRequested) and event.snapshot:
            asked[event.seq] = event.snapshot
        elif isinstance(event, ApprovalDecided) and event.approved and event.request in asked:
            approved.append(asked[event.request])
    wanted, found = set(paths), dict[str, Snapshot]()
    while approved and wanted - found.keys():
        with contextlib.suppress(msgspec.DecodeError):
            data = await ctx.get_blob(approved.pop()) or b"{}"
            found = msgspec.json.decode(data, type=dict[str, Snapshot]) | found
    return found


class Description:
    """What an approver is told of the bound files. It is short, and says what it leaves out."""

    def __init__(self, ctx: Context, found: Mapping[str, Fingerprint]) -> None:
        self._ctx, self._found = ctx, found
        self._snapshots = {path: Snapshot(_versions(path, one)) for path, one in found.items()}
        self._room = _MAX_SHOWN_BYTES
        self.lines: list[str] = []
        self.changed: list[str] = []  # the files that differ from what was approved before

    async def add_contents(self, before: Mapping[str, Snapshot], *, only_changes: bool) -> None:
        """Show each file: as a diff if it was approved before, or else whole."""
        for path, one in self._found.items():
            now, old = self._snapshots[path], before.get(path, Snapshot())
            names = sorted(old.versions.keys() | now.versions.keys())
            changed = [name for name in names if old.versions.get(name) != now.versions.get(name)]
            now.texts = {n: old.texts[n] for n in old.texts.keys() - set(changed)}
            self.changed += map(self._relative, changed if path in before else ())
            if not changed and (only_changes or not one.digest):
                continue
            self.lines += ["", f"{self._relative(path)}  sha256:{one.digest or 'none'}"]
            if path in before:
                self.lines.append(f"Since it was last approved: {count(len(changed), 'change')}.")
            for name in changed[:_MAX_SHOWN_FILES]:
                self.lines += await self._difference(name, old, now)
            if rest := [self._relative(name) for name in changed[_MAX_SHOWN_FILES:]]:
                self.lines.append(f"Not shown: {', '.join(abridged(rest, 200))}")
            if len(one.files) >= MAX_LISTED:
                self.lines.append(
                    f"Files after the first {MAX_LISTED:,} are bound, but not listed."
                )

    async def add_folders(self) -> None:
        """Say what the folders hold, in one line each unless that is very little."""
        for path, one in self._found.items():
            if not one.files:
                continue
            now, lines = self._snapshots[path], []
            for name in now.versions if len(one.files) <= _SMALL_FOLDER_FILES else ():
                lines += await self._difference(name, Snapshot(), now)
            size = count(len(one.files), "file") + " or more" * (len(one.files) >= MAX_LISTED)
            self.lines += ["", f"{self._relative(path)} holds {size}."]
            self.lines += lines if sum(map(len, lines)) <= _SMALL_FOLDER_BYTES else ()

    def save(self) -> str:
        """Store what was shown, and return the blob's digest."""
        if not self._snapshots:
            return ""
        return self._ctx.put_blob(msgspec.json.encode(self._snapshots))

    async def _difference(self, path: str, old: Snapshot, now: Snapshot) -> list[str]:
        name = self._relative(path)
        if path not in now.versions:
            return [f"--- {name} (removed)"]
        text, reason = await self._text(path)
        if text is None:
            return [f"+++ {name} (not shown: {reason})"]
        hunks = unified(old.texts.get(path, "").splitlines(), text.splitlines(), 3)
        body = "\n".join(hunks) or ("(the same text)" if path in old.texts else "(empty)")
        if (shown := clip(body, self._room)) == body:
            now.texts[path] = text
        self._room -= len(shown)
        return [f"+++ {name}", shown]

    async def _text(self, path: str) -> tuple[str | None, str]:
        """A file's redacted text, or why there is none to show."""
        if self._room < _SMALL_FOLDER_BYTES:
            return None, "the request is long already"
        try:  # through the sandbox, so that nothing that it hides reaches the log
            info = await self._ctx.sandbox.look(path, limit=_MAX_FILE_BYTES)
        except FileError:
            return None, "the sandbox cannot read it"
        if not self._ctx.readable(info.path):
            return None, "a rule restricts reading it"
        if info.kind != "file":
            return None, "a link, or no regular file"
        if info.data is None or not is_text(info.data):
            return None, f"{info.size:,} bytes"
        return self._ctx.redactor.text(decode(info.data)), ""

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self._ctx.workspace}/")


def _versions(path: str, found: Fingerprint) -> dict[str, str]:
    if found.kind == "file":
        return {path: found.digest or ""}
    folder = os.path.dirname(path) if "*" in os.path.basename(path) else path
    return {os.path.normpath(f"{folder}/{name}"): version for name, version in found.files.items()}
