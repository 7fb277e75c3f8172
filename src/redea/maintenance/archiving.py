"""Copies sessions into an archive, with the blobs that they need and without their secrets."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from redea.engine.history.changes import whole_events
from redea.engine.log import load
from redea.engine.services import Services
from redea.journal.records import map_strings
from redea.maintenance import blobs
from redea.maintenance.archive import ArchiveWriter
from redea.redaction.finding import secrets_in_file, usually_holds_secrets
from redea.redaction.redactor import Redactor
from redea.sandbox.settings import HIDE
from redea.session import events as e
from redea.session.changes import Change, SecretFact, Version, digest_of
from redea.session.fields import map_structs, structs_in
from redea.settings.declare import Settings
from redea.text import abridged
from redea.workspace import manifests
from redea.workspace.contract import BadRecord, has_bytes, topmost

_MAX_SECRET_BYTES = 16_384  # more than any private key has


class Archiver:
    """Writes an archive in which no event refers to a blob that is missing.

    With a `redactor`, texts are redacted once more, since a secret may have been learned after it
    was logged. A file is never given a mark: a version that holds a secret is left out. So
    are the files that git ignores.
    """

    def __init__(
        self, services: Services, writer: ArchiveWriter, redactor: Redactor | None
    ) -> None:
        self._services, self._writer, self._redactor = services, writer, redactor
        self._blobs = manifests.StagedBlobs(services.store)  # an export leaves the store as it is
        self._salt = services.random(16)
        self._written: set[str] = set()
        self._lost: set[str] = set()
        self._trees: dict[str, str | None] = {}  # what became of each manifest; None if damaged
        self._holds_secret: dict[tuple[str, str], bool] = {}  # by path and digest
        self._searched: dict[str, bool] = {}  # versions of a large file share most of their pieces
        self._is_hidden: Callable[[str], bool] = lambda _: False

    async def write(self, sessions: Iterable[str], *, files: bool) -> list[str]:
        """Write these sessions, the root first. Returns warnings for the user."""
        store = self._services.store
        for name in sessions:
            # Version 0.1.0 recorded files that its sandbox hid.
            state = (await load(store, name)).state
            settings = Settings({HIDE.key: tuple(state.settings.get(HIDE.key, ()))})
            self._is_hidden = self._services.hidden(settings, state.folder).hides
            log = []
            async for event in whole_events(store, name):
                event = blobs.without_git_contents(event)  # git's objects stay on this machine
                event = _without_ignored(event) if self._redactor else event
                event = event if files else blobs.without_files(event, "was left out of an export")
                log.append(await self._add_blobs_of(await self._without_secrets(event)))
            self._writer.add_session(name, log)
        self._writer.finish()
        warnings = []
        if left_out := sorted({path for (path, _), found in self._holds_secret.items() if found}):
            names = ", ".join(abridged(left_out, 10))
            warnings.append(f"Left out for their secrets: {names}. --secrets keeps them.")
        if self._lost - {blobs.NO_BLOB} or None in self._trees.values():
            warnings.append("Damaged records were left out. `redea doctor` lists them.")
        return warnings

    async def _without_secrets(self, event: e.Event) -> e.Event:
        if isinstance(event, e.Configured):  # settings may hold keys, and no import would use them
            return replace(event, values={}, requested_settings={})
        if (redactor := self._redactor) is None:
            return event
        if isinstance(event, e.Learned):  # a fingerprint helps to guess a weak password
            return replace(
                event, facts=tuple(x for x in event.facts if not isinstance(x, SecretFact))
            )
        kept = {
            c: Change(c.path, await self._kept(c.path, c.before), await self._kept(c.path, c.after))
            for c in structs_in(event)
            if isinstance(c, Change)
        }
        if kept:
            event = map_structs(event, lambda x: kept[x] if isinstance(x, Change) else x)
        if isinstance(event, e.FilesChanged | e.FilesPlanned):
            return event  # a path is never given a mark
        replacements = {}
        for digest in blobs.text_blobs(event):
            text = (await self._blobs.blob(digest) or b"").decode(errors="replace")
            if (clean := redactor.text(text)) != text:
                replacements[digest] = digest_of(clean.encode())
                await self._blobs.put({replacements[digest]: clean.encode()})
        return map_strings(blobs.with_replaced_blobs(event, replacements), redactor.text)

    async def _kept(self, path: str, version: Version | None) -> Version | None:
        """Return the version, marked as not kept if it holds a secret."""
        if not (version and self._redactor and has_bytes(version)):
            return version
        if (key := (path, version.digest)) not in self._holds_secret:
            self._holds_secret[key] = self._is_hidden(path) or await self._has_secret(
                path, version.digest, self._redactor
            )
        if not self._holds_secret[key]:
            return version
        # Its own digest would let anyone test a guess at a file that holds only a password.
        return replace(version, digest=digest_of(self._salt + version.digest.encode()), kept=False)

    async def _has_secret(self, path: str, digest: str, redactor: Redactor) -> bool:
        data = await self._blobs.blob(digest) if usually_holds_secrets(path) else None
        if data and secrets_in_file(path, data):
            return True

        def is_in(data: bytes) -> bool:
            if (key := digest_of(data)) not in self._searched:
                self._searched[key] = any(redactor.find(data.decode(errors="replace")))
            return self._searched[key]

        search = blobs.PieceSearch(is_in, _MAX_SECRET_BYTES)
        await self._services.store.read_blob(digest, search.feed)
        return search.found

    async def _add_blobs_of(self, event: e.Event) -> e.Event:
        """Add an event's blobs, and return the event without those that the store has lost."""
        for manifest in blobs.manifests_of(event):
            if manifest not in self._trees:
                self._trees[manifest] = await self._add_tree(manifest)
            if not (added := self._trees[manifest]):
                event = blobs.without_files(event, "was damaged")
                break
            event = blobs.with_replaced_blobs(event, {manifest: added})
        lost = await self._add_blobs(blobs.direct_blobs(event))
        event = blobs.with_replaced_blobs(event, dict.fromkeys(lost, blobs.NO_BLOB))
        return blobs.without_file_blobs(event, lost.__contains__)

    async def _add_tree(self, manifest: str) -> str | None:
        """Add a recorded tree, and return its manifest in the archive, or None if it is damaged."""
        try:
            tree = await manifests.load_tree(self._blobs, manifest)
            stored = await self._services.tracked_files.stored_tree(self._services.store, tree)
            changes = []
            for path, version in stored.items():
                is_left_out = version.ignored and self._redactor
                new = None if is_left_out else await self._kept(path, version)
                if new != tree[path]:
                    changes.append(Change(path, tree[path], new))
            if changes:
                manifest = await manifests.amend(self._blobs, manifest, changes)
            lost = await self._add_blobs(await manifests.reachable(self._blobs, manifest))
        except BadRecord:
            return None
        return None if lost else manifest

    async def _add_blobs(self, digests: set[str]) -> set[str]:
        """Add blobs, and return those that the store has lost."""
        for digest in sorted(digests - self._written - self._lost):
            if digest not in self._written:  # as a chunk of an earlier one
                (self._written if await self._add_blob(digest) else self._lost).add(digest)
        return digests & self._lost

    async def _add_blob(self, digest: str) -> bool:
        if chunks := await self._services.store.chunks(digest):
            if await self._add_blobs(set(chunks)):
                return False
            self._writer.add_chunk_list(digest, chunks)
        elif (data := await self._blobs.blob(digest)) is not None:
            self._writer.add_blob(digest, data)
        else:
            return False
        return True


def _without_ignored(event: e.Event) -> e.Event:
    """Return an event that only names the ignored paths that it changes, for a rewind to list."""
    if not isinstance(event, e.FilesChanged | e.FilesPlanned):
        return event
    ignored = topmost(change.path for change in event.changes if change.ignored)
    event = replace(event, changes=tuple(c for c in event.changes if not c.ignored))
    if isinstance(event, e.FilesChanged) and event.ours:
        return replace(event, ignored=(*event.ignored, *ignored))
    return event
