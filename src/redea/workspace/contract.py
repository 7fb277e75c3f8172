"""What the engine asks of whatever watches a workspace."""

from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from msgspec import Struct

from redea.errors import RedeaError
from redea.session.files import Change, Version

Tree = dict[str, Version]


class RecordingError(RedeaError):
    """Changes may have been missed. The next baseline starts afresh."""


class Unrecordable(RecordingError):
    """Recording is off, or the workspace is past a limit. This recorder will not try again."""


class RestoreError(RedeaError):
    """Files could not be put in place. The message says whether any were."""


class BadRecord(RedeaError):
    """A manifest, a path or a stored content is missing, damaged or forged."""


class Blobs(Protocol):
    """Bytes by their SHA-256. The store is one."""

    async def blob(self, digest: str) -> bytes | None: ...

    async def missing(self, digests: Collection[str]) -> set[str]: ...

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        """Durable on return."""


class ScanResult(Struct, frozen=True):
    changes: tuple[Change, ...] = ()
    blobs: Mapping[str, bytes] = {}  # small new contents, to commit with the event
    ignored: tuple[str, ...] = ()  # ignored files and folders that were seen to change
    # What was there all along, and is recorded from now on. These belong in the tree, ahead of
    # `changes`, but nobody made them: undoing one would delete the user's file.
    adopted: tuple[Change, ...] = ()


class Recorder(Protocol):
    async def baseline(self) -> str:
        """The digest of the first tree's manifest, once it and all its contents are stored."""

    async def changes(self, also: Collection[str] = ()) -> ScanResult:
        """What differs from the last look. If this is cancelled, the next look reports it.

        Name a path in `also` before writing to it. It is recorded from then on, even if it is
        ignored. That is no change, but its bytes are stored, so the look after the write gives
        its true before and after. A path is absolute or as in a `Change`; one outside the
        workspace is passed over.
        """

    async def since(self, manifest: str) -> ScanResult:
        """What differs from a tree that an earlier recorder knew. Call it before any look.

        Unlike the differences between two manifests, this never takes a file that only one of
        the recorders ignored for a deleted or a created one.
        """

    async def unrecorded(self) -> list[str]:
        """As of the last look: what is ignored, each `.git`, and files that were not kept."""

    async def close(self) -> None: ...


def has_bytes(version: Version | None) -> bool:
    return version is not None and version.kind != "folder" and version.kept


def is_folder(version: Version | None) -> bool:
    return version is not None and version.kind == "folder"


def restorable(change: Change) -> bool:
    """The store holds both sides, so it can be applied and undone."""
    return all(version is None or version.kept for version in (change.before, change.after))


def net(changes: Iterable[Change]) -> list[Change]:
    """One change a path, from its first `before` to its last `after`, in the order of paths."""
    found: dict[str, Change] = {}
    for change in changes:
        first = found.get(change.path)
        found[change.path] = Change(change.path, first.before, change.after) if first else change
    return [change for _, change in sorted(found.items()) if change.before != change.after]


async def stored(blobs: Blobs, path: str, version: Version) -> bytes:
    data = await blobs.blob(version.digest)
    if data is None:
        raise BadRecord(
            f"The recorded content of {path!r} is missing from the store or damaged. "
            "Run `redea doctor`, or choose another event."
        )
    return data
