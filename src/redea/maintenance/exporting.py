"""`redea export`: writes a session and its subagents as an archive, or as a document."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal

from msgspec.structs import replace

from redea.engine.log import branch_events, load, session_rows
from redea.engine.services import Services
from redea.errors import RedeaError
from redea.journal.contract import Store, events
from redea.maintenance import blobs
from redea.maintenance.archive import ArchiveWriter
from redea.maintenance.sessions import tree_of
from redea.policy.secrets import secrets_in_dotenv
from redea.project.dotenv import Dotenvs
from redea.session import events as e
from redea.views import atif, documents
from redea.views.transcript import Line, Transcript
from redea.workspace import manifests
from redea.workspace.contract import BadRecord

Format = Literal["archive", "markdown", "html", "atif"]

_SUFFIXES: dict[str, Format] = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".json": "atif",
}
_UNREDACTED_WARNING = (
    "The archive holds the workspace's recorded files as they were, with any secrets in them "
    "(.env files too). --no-files leaves them out."
)


def format_of(path: str) -> Format:
    """Return the format that a file's suffix asks for."""
    return _SUFFIXES.get(Path(path).suffix.lower(), "archive")


async def export_file(
    services: Services, session: str, path: str, format: Format | None = None, *, files: bool = True
) -> list[str]:
    """Export to a file, which appears whole or not at all. Returns warnings for the user."""
    try:
        with _atomic_file(path) as file:
            return await export(services, session, file, format or format_of(path), files=files)
    except OSError as error:
        raise RedeaError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None


@contextlib.contextmanager
def _atomic_file(path: str) -> Iterator[IO[bytes]]:
    if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout
        with open(path, "wb") as device:
            yield device
        return
    path = os.path.realpath(path)
    descriptor, fresh = tempfile.mkstemp(prefix=".redea-export-", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(fresh, path)
    finally:
        Path(fresh).unlink(missing_ok=True)


async def export(
    services: Services, session: str, file: IO[bytes], format: Format, *, files: bool = True
) -> list[str]:
    """Export to an open file. Returns warnings for the user."""
    if format == "archive":
        with contextlib.closing(ArchiveWriter(file)) as writer:
            return await _Archiver(services.store, writer).write(session, files)
    names = tree_of(await session_rows(services.store), session)
    if format == "atif":
        file.write(await _trajectory(services, names))
    else:
        render = documents.markdown if format == "markdown" else documents.html
        file.write(render([await _chapter(services, name) for name in names]).encode())
    return []


async def _trajectory(services: Services, names: list[str]) -> bytes:
    """Render sessions in ATIF, the Agent Trajectory Interchange Format."""
    logs, workspaces, redactor = [], set(), services.redactor()
    for name in names:
        folded = await load(services.store, name)
        whole = [event async for event in events(services.store, name)]
        logs.append(atif.SessionLog(name, whole, folded.ledger.path(folded.ledger.seq)))
        workspaces.add(folded.state.workspace)
    for workspace in workspaces:
        for data in Dotenvs(workspace).changed(search=True):
            redactor.add(secrets_in_dotenv(data))
    return atif.render(logs, redactor.text)


async def _chapter(services: Services, session: str) -> documents.Chapter:
    """Return the current branch of one session, redacted, for Markdown or HTML."""
    folded = await load(services.store, session)
    redactor = services.redactor(workspace=folded.state.workspace)
    transcript, entries = Transcript(output_lines=None), []
    async for event in branch_events(services.store, session, folded.ledger, folded.ledger.seq):
        lines = transcript.retold(event)
        if isinstance(event, e.UserMessage) and not event.images:
            lines = [Line("user", event.text)]
        if lines:
            text = redactor.text("\n".join(map(str, lines)))
            entries.append(documents.Paragraph(event.seq, event.kind, lines[0].tone, text))
    return documents.Chapter(session, entries)


class _Archiver:
    """Copies sessions into an archive, so that no event refers to a blob that is not in it."""

    def __init__(self, store: Store, writer: ArchiveWriter) -> None:
        self._store, self._writer = store, writer
        self._written: set[str] = set()
        self._lost: set[str] = set()
        self._is_complete: dict[str, bool] = {}  # by manifest

    async def write(self, session: str, files: bool) -> list[str]:
        recorded = False
        for name in tree_of(await session_rows(self._store), session):
            log = []
            async for event in events(self._store, name):
                event = event if files else blobs.without_files(event, "was left out of an export")
                log.append(event := await self._add_blobs_of(event))
                recorded = recorded or isinstance(event, e.Baseline) or any(blobs.file_blobs(event))
            self._writer.add_session(name, log)
        self._writer.finish()
        lost = self._lost - {blobs.NO_BLOB} or not all(self._is_complete.values())
        damage = "Damaged records were left out. `redea doctor` lists them."
        return ([_UNREDACTED_WARNING] if recorded else []) + ([damage] if lost else [])

    async def _add_blobs_of(self, event: e.Event) -> e.Event:
        """Add an event's blobs, and return the event without those that the store has lost."""
        if isinstance(event, e.Configured):  # settings may hold keys, and no import would use them
            return replace(event, values={}, requested_settings={})
        if isinstance(event, e.Baseline):
            whole = await self._add_tree(event.manifest)
            return event if whole else blobs.without_files(event, "was damaged")
        lost = await self._add_blobs(blobs.direct_blobs(event))
        event = blobs.with_replaced_blobs(event, dict.fromkeys(lost, blobs.NO_BLOB))
        return blobs.without_file_blobs(event, lost.__contains__)

    async def _add_tree(self, manifest: str) -> bool:
        """Add the blobs of a recorded tree, and return whether it is complete."""
        if manifest not in self._is_complete:
            try:
                whole = not await self._add_blobs(await manifests.reachable(self._store, manifest))
            except BadRecord:
                whole = False
            self._is_complete[manifest] = whole
        return self._is_complete[manifest]

    async def _add_blobs(self, digests: set[str]) -> set[str]:
        """Add blobs, and return those that the store has lost."""
        for digest in sorted(digests - self._written - self._lost):
            if (data := await self._store.blob(digest)) is None:
                self._lost.add(digest)
            else:
                self._writer.add_blob(digest, data)
                self._written.add(digest)
        return digests & self._lost
