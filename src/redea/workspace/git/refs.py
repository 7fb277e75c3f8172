"""Reads and writes refs and the stash, in either of git's two formats."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from redea.session.git import STASH, SYMBOLIC
from redea.workspace.git.folder import GitFolder
from redea.workspace.git.program import Git, GitError, Scratch

TABLES = "reftable/tables.list"
PACKED = "packed-refs"
STASH_LOG = f"logs/{STASH}"
_LOG_LINE = rb"(?m)^\w+ (\w+) (.*?) <(.*?)> (\d+ [+-]\d+)\t?(.*)$"


def parse_ref(data: bytes) -> str | None:
    """Return what a ref's file says, or None if git would call it broken."""
    found = re.match(rb"ref: refs/\S+|([0-9a-f]{64}|[0-9a-f]{40})\b", data)
    return os.fsdecode(found[0]) if found else None


def parse_packed(data: bytes) -> dict[str, str]:
    lines = re.findall(r"(?m)^([0-9a-f]{64}|[0-9a-f]{40}) (refs/.+)$", os.fsdecode(data))
    return {name: target for target, name in lines}


class Refs(Protocol):
    """Changes refs. Each raises OSError rather than overwrite what has just been changed."""

    def set(self, name: str, old: str | None, new: str | None) -> None: ...

    def set_stash(self, old: str | None, new: str | None, log: bytes) -> None: ...


class FileRefs:
    """Refs in files of their own, and in `packed-refs`."""

    def __init__(self, folder: GitFolder) -> None:
        self._folder = folder

    def set(self, name: str, old: str | None, new: str | None) -> None:
        folder, loose = self._folder, self._folder.read(name)
        # If the file no longer says `old`, `replace` refuses.
        expected = loose if parse_ref(loose) in (old, None) else os.fsencode(f"{old}\n")
        if new is None and name in parse_packed(packed := folder.read(PACKED)):
            line = rb"(?m)^\w+ %s\n(\^\w+\n)?" % re.escape(os.fsencode(name))
            folder.replace(PACKED, packed, re.sub(line, b"", packed))
        folder.replace(name, expected, None if new is None else os.fsencode(f"{new}\n"))

    def set_stash(self, old: str | None, new: str | None, log: bytes) -> None:
        self.set(STASH, old, new)
        self._folder.replace(STASH_LOG, None, log or None)


class TableRefs:
    """Refs in a copy of a folder's reftables. Only git can read and write those."""

    def __init__(self, git: Scratch) -> None:
        self._git = git

    def read(self) -> dict[str, str]:
        fields = "--format=%(refname) %(objectname) %(symref)"
        lines = os.fsdecode(self._git.run("for-each-ref", "--include-root-refs", fields))
        rows = (line.split(" ") for line in lines.split("\n") if line)
        refs = {name: f"{SYMBOLIC}{link}" if link else target for name, target, link in rows}
        # The list lacks a HEAD whose branch is unborn, or is in another folder's tables.
        with contextlib.suppress(GitError):
            refs["HEAD"] = SYMBOLIC + os.fsdecode(self._git.run("symbolic-ref", "HEAD")).strip()
        return refs

    def stash_log(self) -> bytes:
        """Return the stash's entries as the other format keeps them."""
        fields = "--format=%H %gn <%ge> %gD%x09%gs"
        output = self._git.run("log", "-g", "--date=raw", fields, STASH, "--")
        lines = re.sub(rb"> refs/stash@\{(.*?)\}", rb"> \1", output).split(b"\n")[-2::-1]
        ids = [line.partition(b" ")[0] for line in lines]
        olds = [b"0" * len(first) for first in ids[:1]] + ids
        return b"".join(b"%s %s\n" % pair for pair in zip(olds, lines, strict=False))

    def set(self, name: str, old: str | None, new: str | None) -> None:
        if new is None:
            self._git.run("update-ref", "--no-deref", "-d", name)
        elif new.startswith(SYMBOLIC):
            self._git.run("symbolic-ref", name, new.removeprefix(SYMBOLIC))
        else:
            self._git.run("update-ref", "--no-deref", name, new)

    def set_stash(self, old: str | None, new: str | None, log: bytes) -> None:
        self.set(STASH, old, None)
        for fields in re.findall(_LOG_LINE, log):
            commit, name, email, date, message = map(os.fsdecode, fields)
            who = {"NAME": name, "EMAIL": email, "DATE": date}
            environ = {f"GIT_COMMITTER_{key}": value for key, value in who.items()}
            words = ["--create-reflog", "-m", message or "stash", STASH, commit]
            self._git.run("update-ref", *words, environ=environ)
        if new:
            self.set(STASH, None, new)


@contextlib.contextmanager
def copied_tables(
    folder: GitFolder, git: Git, objects: str | Path, *, sha256: bool, write: bool = False
) -> Iterator[TableRefs]:
    """Open a copy of a folder's reftables. With `write`, it replaces them at the end."""
    with git.scratch(objects, sha256=sha256, reftable=True) as scratch:
        (copy := scratch.folder / "reftable").mkdir()
        listed = folder.read(TABLES)
        (scratch.folder / TABLES).write_bytes(listed)
        for name in (old := _table_names(listed)):
            (copy / name).write_bytes(folder.read(f"reftable/{name}"))
        yield TableRefs(scratch)
        if write and (now := (scratch.folder / TABLES).read_bytes()) != listed:
            for name in (new := _table_names(now)) - old:
                folder.replace(f"reftable/{name}", None, (copy / name).read_bytes())
            folder.replace(TABLES, listed, now)
            for name in old - new:
                folder.remove(f"reftable/{name}")


def _table_names(listed: bytes) -> set[str]:
    return set(re.findall(r"(?m)^[\w-]+\.(?:ref|log)$", os.fsdecode(listed)))
