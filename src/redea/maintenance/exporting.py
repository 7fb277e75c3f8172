"""A session as an archive, or as a document."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Literal

from msgspec.structs import replace

from redea.engine.log import branch, load, session_rows
from redea.engine.services import Services
from redea.errors import RedeaError
from redea.journal.contract import Store, events
from redea.maintenance import kin
from redea.maintenance import references as refs
from redea.maintenance.archive import Writer
from redea.policy.redaction import Redactor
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
_UNREDACTED = (
    "The archive holds the workspace's recorded files as they were, with any secrets in them "
    "(.env files too). --no-files leaves them out."
)


def format_of(path: str) -> Format:
    return _SUFFIXES.get(Path(path).suffix.lower(), "archive")


async def export_file(
    services: Services, session: str, path: str, form: Format | None = None, *, files: bool = True
) -> list[str]:
    """The file appears whole or not at all. Returns what the user should know about it."""
    try:
        with _replacing(path) as file:
            return await export(services, session, file, form or format_of(path), files=files)
    except OSError as error:
        raise RedeaError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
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
    services: Services, session: str, file: IO[bytes], form: Format, *, files: bool = True
) -> list[str]:
    if form == "archive":
        with contextlib.closing(Writer(file)) as writer:
            return await _Archiver(services.store, writer).write(session, files)
    names = kin.family(await session_rows(services.store), session)
    if form == "atif":
        file.write(await _trajectory(services, names))
    else:
        render = documents.markdown if form == "markdown" else documents.html
        file.write(render([await _chapter(services, name) for name in names]).encode())
    return []


def _redactor(services: Services, *workspaces: str) -> Redactor:
    redactor = services.redactor()
    for workspace in workspaces:
        for data in Dotenvs(workspace).changed(search=True):
            redactor.add(secrets_in_dotenv(data))
    return redactor


async def _trajectory(services: Services, names: list[str]) -> bytes:
    logs, workspaces = [], set()
    for name in names:
        folded = await load(services.store, name)
        whole = [event async for event in events(services.store, name)]
        logs.append(atif.SessionLog(name, whole, folded.ledger.path(folded.ledger.seq)))
        workspaces.add(folded.state.workspace)
    return atif.render(logs, _redactor(services, *workspaces).text)


async def _chapter(services: Services, session: str) -> documents.Chapter:
    folded = await load(services.store, session)
    redactor = _redactor(services, folded.state.workspace)
    transcript, entries = Transcript(output_lines=None), []
    async for event in branch(services.store, session, folded.ledger, folded.ledger.seq):
        lines = transcript.retold(event)
        if isinstance(event, e.UserMessage) and not event.images:
            lines = [Line("user", event.text)]
        if lines:
            text = redactor.text("\n".join(map(str, lines)))
            entries.append(documents.Paragraph(event.seq, event.kind, lines[0].tone, text))
    return documents.Chapter(session, entries)


class _Archiver:
    """Nothing in an archive refers to a blob that is not in it."""

    def __init__(self, store: Store, writer: Writer) -> None:
        self._store, self._writer = store, writer
        self._written: set[str] = set()
        self._lost: set[str] = set()
        self._trees: dict[str, bool] = {}  # whether each is whole

    async def write(self, session: str, files: bool) -> list[str]:
        recorded = False
        for name in kin.family(await session_rows(self._store), session):
            log = []
            async for event in events(self._store, name):
                event = event if files else refs.without_files(event, "was left out of an export")
                log.append(event := await self._carry(event))
                recorded = recorded or isinstance(event, e.Baseline) or any(refs.contents(event))
            self._writer.session(name, log)
        self._writer.finish()
        lost = self._lost - {refs.NOTHING} or not all(self._trees.values())
        damage = "Damaged records were left out. `redea doctor` lists them."
        return [_UNREDACTED] * recorded + [damage] * bool(lost)

    async def _carry(self, event: e.Event) -> e.Event:
        if isinstance(event, e.Configured):  # they may hold keys, and no import would use them
            return replace(event, values={})
        if isinstance(event, e.Baseline):
            whole = await self._tree(event.manifest)
            return event if whole else refs.without_files(event, "was damaged")
        lost = await self._copy({*refs.pictures(event), *refs.texts(event), *refs.contents(event)})
        event = refs.redirected(event, dict.fromkeys(lost, refs.NOTHING))
        return refs.without_contents(event, lost.__contains__)

    async def _tree(self, manifest: str) -> bool:
        if manifest not in self._trees:
            try:
                whole = not await self._copy(await manifests.reachable(self._store, manifest))
            except BadRecord:
                whole = False
            self._trees[manifest] = whole
        return self._trees[manifest]

    async def _copy(self, digests: set[str]) -> set[str]:
        """Returns those that the store has lost."""
        for digest in sorted(digests - self._written - self._lost):
            if (data := await self._store.blob(digest)) is None:
                self._lost.add(digest)
            else:
                self._writer.blob(digest, data)
                self._written.add(digest)
        return digests & self._lost
