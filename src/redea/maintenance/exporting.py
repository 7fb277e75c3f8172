"""`redea export`: writes a session and its subagents as an archive, or as a document."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal

from msgspec import Struct

from redea.engine.history.secrets import redactor_for_logs
from redea.engine.log import branch_events, load, session_rows
from redea.engine.services import Services
from redea.errors import RedeaError
from redea.journal.contract import Store, events
from redea.maintenance.archive import ArchiveWriter
from redea.maintenance.archiving import Archiver
from redea.maintenance.sessions import tree_of
from redea.redaction.redactor import Redactor
from redea.session import events as e
from redea.session.changes import digest_of
from redea.views import atif, documents
from redea.views.transcript import Line, Transcript

Format = Literal["archive", "markdown", "html", "atif"]

_SUFFIXES: dict[str, Format] = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
    ".json": "atif",
}


class Contents(Struct, frozen=True):
    """What an archive holds besides the conversation."""

    files: bool = True  # the workspace's recorded files
    secrets: bool = False  # also those of them that hold secrets, and workflows' exact values


_USUAL_CONTENTS = Contents()


def format_of(path: str) -> Format:
    """Return the format that a file's suffix asks for."""
    return _SUFFIXES.get(Path(path).suffix.lower(), "archive")


async def export_file(
    services: Services, session: str, path: str, format: Format | None, contents: Contents
) -> list[str]:
    """Export to a file, which appears whole or not at all. Returns warnings for the user."""
    try:
        with _atomic_file(path) as file:
            return await export(services, session, file, format or format_of(path), contents)
    except OSError as error:
        raise RedeaError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None


@contextlib.contextmanager
def _atomic_file(path: str) -> Iterator[IO[bytes]]:
    if os.path.exists(path) and not os.path.isfile(path):  # such as /dev/stdout
        with open(path, "wb") as device:
            yield device
        return
    path = os.path.realpath(path)
    # It has the same name each time, so that running a killed export again leaves no litter.
    fresh = Path(path).with_name(f".redea-export-{digest_of(os.fsencode(path))[:12]}")
    fresh.unlink(missing_ok=True)
    descriptor = os.open(fresh, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        os.replace(fresh, path)
    finally:
        fresh.unlink(missing_ok=True)


async def export(
    services: Services,
    session: str,
    file: IO[bytes],
    format: Format,
    contents: Contents = _USUAL_CONTENTS,
) -> list[str]:
    """Export to an open file. Returns warnings for the user."""
    store = services.store
    names = tree_of(await session_rows(store), session)
    redactor = await redactor_for_logs(services, names)
    if format == "archive":
        with contextlib.closing(ArchiveWriter(file)) as writer:
            archiver = Archiver(services, writer, None if contents.secrets else redactor)
            return await archiver.write(names, files=contents.files)
    if format == "atif":
        file.write(atif.render([await _session_log(store, name) for name in names], redactor.text))
    else:
        render = documents.markdown if format == "markdown" else documents.html
        file.write(render([await _chapter(store, name, redactor) for name in names]).encode())
    return []


async def _session_log(store: Store, session: str) -> atif.SessionLog:
    ledger = (await load(store, session)).ledger
    whole = [event async for event in events(store, session)]
    return atif.SessionLog(session, whole, ledger.path(ledger.seq))


async def _chapter(store: Store, session: str, redactor: Redactor) -> documents.Chapter:
    """Return the current branch of one session, redacted, for Markdown or HTML."""
    folded = await load(store, session)
    transcript, entries = Transcript(output_lines=None), []
    async for event in branch_events(store, session, folded.ledger, folded.ledger.seq):
        lines = transcript.retold(event)
        if isinstance(event, e.UserMessage) and not event.images:
            lines = [Line("user", event.text)]
        if lines:
            text = redactor.text("\n".join(map(str, lines)))
            entries.append(documents.Paragraph(event.seq, event.kind, lines[0].tone, text))
    return documents.Chapter(session, entries)
