"""Writes recorded entries back into git's folders.

Each step is atomic. A repository's HEAD is removed first and written last, so git never takes half
a repository for one. After a crash, the changes that are not made yet are simply written.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from redea.errors import RedeaError
from redea.session.git import (
    REPOSITORY,
    SYMBOLIC,
    Entries,
    GitChange,
    GitState,
    GitValue,
    Kind,
    common_folder,
    id_of,
)
from redea.text import abridged
from redea.workspace.git.folder import GitFolder
from redea.workspace.git.program import plain_config
from redea.workspace.git.refs import PACKED, FileRefs, Refs, copied_tables, parse_packed
from redea.workspace.git.repositories import Repositories
from redea.workspace.paths import decode_path

_ORDER = list(Kind)


def write_changes(
    repositories: Repositories,
    state: GitState,
    changes: Sequence[GitChange],
    blobs: Mapping[str, bytes],
) -> list[str]:
    """Make the changes that `state` does not show yet. Returns what went wrong."""
    if lost := [c.path for c in changes if c.after and c.after.blob and c.after.blob not in blobs]:
        return [f"Git was left as it is, since the store has lost what {lost[0]} was."]
    problems = []
    for folder in sorted({change.folder for change in changes}):
        present = state.get(folder, {})
        todo = [c for c in changes if c.folder == folder and not _is_made(c, present)]
        blocked = [c.path for c in todo if not fits(c, present.get(c.name))]
        if any(c.name == REPOSITORY and not c.after for c in todo):
            refs = present.keys() - {change.name for change in todo}
            blocked += sorted(name for name in refs if name.startswith("refs/"))
        if blocked:
            names = ", ".join(abridged(blocked, 20))
            problems.append(f"{folder} was left, as someone else has changed {names}.")
            continue
        try:
            _Writer(repositories, folder, present, blobs).write(todo)
        except (OSError, RedeaError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            problems.append(
                f"Putting {folder} back stopped part of the way: {cause}. "
                "Put that right and try again, which finishes the job."
            )
    return problems


def _is_made(change: GitChange, present: Entries) -> bool:
    is_removal = change.name == REPOSITORY and not change.after  # its objects may still be there
    return id_of(present.get(change.name)) == id_of(change.after) and not is_removal


def fits(change: GitChange, value: GitValue | None) -> bool:
    """Whether an entry is as the plan found it, or as an interrupted attempt left it."""
    now, ends = id_of(value), (id_of(change.before), id_of(change.after))
    if change.kind is Kind.STASH:  # its ref and its log are written one after the other
        return set(now.split()) <= set(" ".join(ends).split())
    # A reflog is merged, and of a config only the safe part is written.
    return not now or now in ends or change.kind in (Kind.REFLOG, Kind.SETUP)


class _Writer:
    """Makes the changes to one git folder. Raises OSError or GitError."""

    def __init__(
        self, repositories: Repositories, name: str, present: Entries, blobs: Mapping[str, bytes]
    ) -> None:
        self._repositories, self._present, self._blobs = repositories, present, blobs
        self._folder = repositories.folder(name)
        self._is_linked = common_folder(name) != name

    def write(self, changes: Sequence[GitChange]) -> None:
        wanted = {**self._present, **{change.name: change.after for change in changes}}
        form = id_of(wanted.get(REPOSITORY))
        sha256, reftable = "sha256" in form, "reftable" in form
        if not form and any(change.name == REPOSITORY for change in changes):
            self._remove_repository([name for name, value in wanted.items() if value])
        elif form:
            self._put_objects_back(changes, sha256=sha256)
        if form and not (self._is_linked or wanted.get("config")):
            self._folder.replace("config", None, plain_config(sha256=sha256, reftable=reftable))
        # Removals come first, since the ref `a` cannot exist beside `a/b`.
        ordered = sorted(changes, key=lambda c: (c.after is not None, _rank(c), c.name == "HEAD"))
        with self._refs(sha256=sha256, reftable=reftable) as refs:
            for change in ordered:
                self._write(change, refs)
        if reftable:
            self._add_placeholders()

    def _remove_repository(self, staying: list[str]) -> None:
        """Remove all but these entries and the submodules, which are git folders of their own."""
        folder, tops = self._folder, {"modules", *(name.partition("/")[0] for name in staying)}
        tops.update(["hooks"] * ("config" in staying))  # the sandbox has mounts on both
        for name in sorted(set(folder.names("")) - tops, key=lambda name: name != "HEAD"):
            folder.remove(name)
        folder.prune("")

    def _put_objects_back(self, changes: Sequence[GitChange], *, sha256: bool) -> None:
        repositories, name = self._repositories, self._folder.name
        common = repositories.folder(common_folder(name))
        needed = objects_named(changes, self._blobs)
        for index in (c.after for c in changes if c.kind is Kind.INDEX and c.after):
            needed |= repositories.staged_objects(name, self._blobs[index.blob], sha256=sha256)
        is_new = not self._is_linked and any(change.name == REPOSITORY for change in changes)
        for inner in ("objects/info", "objects/pack", "refs") if is_new else ():
            common.make(inner)
        if is_new and not parse_packed(common.read(PACKED)):
            common.remove(PACKED)  # git refuses to work with a damaged one
        if repositories.held and (is_new or repositories.missing(name, needed, held=False)):
            repositories.objects(name).put_back(common.root, common.below)

    @contextlib.contextmanager
    def _refs(self, *, sha256: bool, reftable: bool) -> Iterator[Refs]:
        if not reftable:
            yield FileRefs(self._folder)
            return
        git, folder = self._repositories.git, self._folder
        objects = self._repositories.objects_folder(folder.name, held=True)
        with copied_tables(folder, git, objects, sha256=sha256, write=True) as tables:
            yield tables

    def _write(self, change: GitChange, refs: Refs) -> None:
        folder, name, value = self._folder, decode_path(change.name), change.after
        old, new = _target(self._present.get(change.name)), _target(value)
        data = self._blobs[value.blob] if value and value.blob else b""
        match change.kind:
            case Kind.REF:
                refs.set(name, old, new)
                if old and new and name.startswith("refs/heads/"):
                    _log_move(folder, name, old, new)
            case Kind.STASH:
                refs.set_stash(old, new, data)
            case Kind.SETUP if value:
                if held := self._repositories.held_setup(folder.name, value.held):
                    folder.replace(name, None, held[1], held[0])
            case Kind.REFLOG if value:  # what it has gained since stays
                now, known = folder.read(name), set(data.splitlines(keepends=True))
                gained = (line for line in now.splitlines(keepends=True) if line not in known)
                folder.replace(name, now, data + b"".join(gained))
            case kind if kind not in (Kind.REPOSITORY, None):
                folder.replace(name, None, data if value else None)

    def _add_placeholders(self) -> None:
        """Add the files by which git knows a repository that keeps its refs in tables."""
        if not self._folder.read("HEAD"):
            self._folder.replace("refs/heads", None, b"this repository uses the reftable format\n")
            self._folder.replace("HEAD", b"", b"ref: refs/heads/.invalid\n")


def objects_named(changes: Sequence[GitChange], blobs: Mapping[str, bytes]) -> set[str]:
    """Return the objects that the new refs, stashes and reflogs point at."""
    found = set()
    for change, value in ((change, change.after) for change in changes if change.after):
        if change.kind in (Kind.REF, Kind.STASH):
            found.add(_target(value) or "")
        if change.kind in (Kind.REFLOG, Kind.STASH) and value.blob in blobs:
            lines = os.fsdecode(blobs[value.blob]).split("\n")
            found.update(word for line in lines for word in line.split(" ")[1:2])
    return {name for name in found if name.isalnum() and name.strip("0")}


def _rank(change: GitChange) -> int:
    return _ORDER.index(change.kind or Kind.FILE)


def _target(value: GitValue | None) -> str | None:
    """Return what a ref's value points at. That of the stash has the digest of its log too."""
    text = decode_path(id_of(value))
    return (text if text.startswith(SYMBOLIC) else text.partition(" ")[0]) or None


def _log_move(folder: GitFolder, name: str, old: str, new: str) -> None:
    """Add a line to a branch's reflog, so that git too can find where it was."""
    if (log := folder.read(f"logs/{name}")) and (old + new).isalnum():
        line = f"{old} {new} redea <redea> {int(time.time())} +0000\tredea: rewind\n"
        folder.replace(f"logs/{name}", log, log + line.encode())
