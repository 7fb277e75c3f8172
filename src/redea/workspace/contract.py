"""This package's shared types and errors, and small functions over recorded changes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from redea.errors import RedeaError
from redea.session.changes import Change, Version

Tree = dict[str, Version]  # by path, in the log's spelling
# Whether a path from the root is hidden from the agent, with all that is below it.
Hides = Callable[[str], bool]


def nothing_hidden(path: str) -> bool:
    return False


class RecordingError(RedeaError):
    """Changes may have been missed. The next baseline starts afresh."""


class Unrecordable(RecordingError):
    """Recording is off, or the workspace is past a limit. This recorder will not try again."""


class RestoreError(RedeaError):
    """Files could not be put in place. The message says whether any were."""


class BadRecord(RedeaError):
    """A manifest, a path or a stored content is missing, damaged or forged."""


class BlobReader(Protocol):
    """A source of bytes, keyed by their SHA-256, such as an archive."""

    async def blob(self, digest: str) -> bytes | None: ...


class Blobs(BlobReader, Protocol):
    """Storage for bytes. The session store implements it."""

    async def missing(self, digests: Collection[str]) -> set[str]: ...

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        """Store the blobs. They are durable when this returns."""


class ScanResult(Struct, frozen=True):
    """What changed in the workspace since the last scan."""

    changes: tuple[Change, ...] = ()
    blobs: Mapping[str, bytes] = {}  # small new contents, to commit with the event
    ignored: tuple[str, ...] = ()  # what is left out of the record, but was seen to change
    # Files that existed but were left out, and are recorded from now on. They belong in the tree,
    # ahead of `changes`, but nobody created them: undoing one would delete the user's file.
    adopted: tuple[Change, ...] = ()


ThreatKind = Literal[
    "names",  # the file is an argument of a program of which nothing is known
    "overwrites",
    "removes",
    "cleans",  # as `git clean` does: the files in the folder that are neither tracked nor ignored
    "runs",  # a command that does more than print; the threat's `path` is the command's text
]


class Threat(NamedTuple):
    """What a call that is about to run may do to a path, which is absolute and may have `*`."""

    kind: ThreatKind
    path: str


def has_bytes(version: Version | None) -> bool:
    """Return whether the store holds a blob for this version."""
    return version is not None and version.kind != "folder" and version.kept


def is_folder(version: Version | None) -> bool:
    return version is not None and version.kind == "folder"


def changes_only_mode(change: Change) -> bool:
    before, after = change.before, change.after
    return bool(before and after and (before.kind, before.digest) == (after.kind, after.digest))


def without_ignored(tree: Tree) -> Tree:
    return {path: version for path, version in tree.items() if not version.ignored}


def restorable(change: Change) -> bool:
    """Return whether both sides were kept, so that the change can be applied and undone."""
    return all(version is None or version.kept for version in (change.before, change.after))


def net(changes: Iterable[Change]) -> list[Change]:
    """Combine the changes to each path into one, sorted by path. Drop those that cancel out."""
    found: dict[str, Change] = {}
    for change in changes:
        first = found.get(change.path)
        found[change.path] = Change(change.path, first.before, change.after) if first else change
    return [change for _, change in sorted(found.items()) if change.before != change.after]


def topmost(paths: Iterable[str]) -> list[str]:
    """Return, sorted, those paths that are not below another of them."""
    found: list[str] = []
    for path in sorted(paths, key=lambda path: path.split("/")):
        if not (found and path.startswith(f"{found[-1]}/")):
            found.append(path)
    return sorted(found)


async def stored_content(blobs: BlobReader, path: str, version: Version) -> bytes:
    """Return a version's bytes. Raises BadRecord if the store has lost them."""
    data = await blobs.blob(version.digest)
    if data is None:
        raise BadRecord(
            f"The recorded content of {path!r} is missing from the store or damaged. "
            "Run `redea doctor`, or choose another event."
        )
    return data
