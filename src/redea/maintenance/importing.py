"""`redea import`: adds the sessions of an archive, which anyone may have written.

The conversation and the recorded files are kept, once every path and blob has been checked.
`sanitizing` takes out whatever could make redea act.
"""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from redea.config.options import check_session_id
from redea.engine.services import Services
from redea.errors import UsageError
from redea.journal.chunks import MAX_CHUNK_BYTES
from redea.journal.contract import Store
from redea.journal.records import pack
from redea.maintenance import blobs
from redea.maintenance.archive import MAX_TOTAL_BYTES, MB, ArchiveReader, BadArchive, open_archive
from redea.maintenance.sanitizing import sanitized_logs
from redea.maintenance.sessions import owning
from redea.session import events as e
from redea.session.changes import Change
from redea.session.fields import structs_in
from redea.workspace import manifests
from redea.workspace.contract import BadRecord, Tree
from redea.workspace.filling import FolderFilling

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")  # with a dot it could be a subagent's
_MAX_WALKED_BLOBS = 20_000_000  # over all recorded trees


@dataclass(frozen=True)
class Imported:
    """The name of the new session, and notes about it for the user."""

    session: str
    notes: list[str]


async def import_archive(
    services: Services, path: str, name: str | None = None, folder: str | None = None
) -> Imported:
    """Import an archive, with `folder` as its workspace. A new or empty one gets its files."""
    store = services.store
    with open_archive(path) as archive:
        sessions = archive.sessions()
        filling = FolderFilling(os.path.realpath(folder), archive.id) if folder else None
        # An import that was killed goes on under the name that it had chosen.
        if filling and (earlier := name or filling.session) and filling.was_begun_for(earlier):
            if await store.head(check_session_id(earlier)):  # it was killed at the very end
                filling.finish()
                return Imported(earlier, [])
            name = earlier
        name = await _choose_name(services, name, next(iter(sessions)))
        workspace = os.path.realpath(folder or services.paths.data / "no-workspace" / name)
        if not workspace.isprintable() or os.path.isfile(workspace):
            raise UsageError(f"{workspace!a} cannot be a workspace. Name a folder with -C.")
        logs = sanitized_logs(services, sessions, name, workspace)
        packed = {session: [pack(session, x) for x in log] for session, log in logs.items()}
        needed = await _verify_blobs(archive, (event for log in logs.values() for event in log))
        filling = filling if filling and filling.is_due else None
        tree, notes = await _latest_files(archive, logs[name], workspace) if filling else ({}, [])
        async with owning(store, name):
            await _copy_blobs(archive, needed, store)
            if filling:
                await filling.fill(name, tree, archive)
            await store.create(packed)
            if filling:
                filling.finish()
    if not folder:
        notes.append(
            f"It has no workspace here. `redea fork {name} -C NEW` writes its files out, and "
            f"`redea resume {name} -C DIR` goes on in a folder of yours."
        )
    return Imported(name, notes)


async def _choose_name(services: Services, chosen: str | None, own: str) -> str:
    """Return the name that the user chose, or the archive's own if it is free, or a new one."""
    if chosen is None:
        free = _PLAIN_NAME.fullmatch(own) and not await services.store.head(own)
        return own if free else services.new_id()
    if await services.store.head(check_session_id(chosen)):
        raise UsageError(f"Session {chosen} exists. Choose another name with --session.")
    return chosen


async def _verify_blobs(archive: ArchiveReader, log: Iterable[e.Event]) -> set[str]:
    """Check and return the blobs that the events need.

    All must be in the archive. Otherwise its author could read a blob of this store by its digest.
    """
    needed, checked, walked = set[str](), set[str](), 0
    try:
        for event in log:
            needed.update(blobs.direct_blobs(event))
            for change in (x for x in structs_in(event) if isinstance(x, Change)):
                manifests.check(change.path, change.before)
                manifests.check(change.path, change.after)
            for manifest in set(blobs.manifests_of(event)) - checked:
                checked.add(manifest)
                needed |= (tree := await manifests.reachable(archive, manifest))
                if (walked := walked + len(tree)) > _MAX_WALKED_BLOBS:
                    raise BadArchive("the archive has more recorded trees than can be checked")
    except BadRecord as error:
        raise BadArchive(f"a record of files in it is forged: {str(error).rstrip('.')}") from None
    needed.discard(blobs.NO_BLOB)
    for digest in needed:
        archive.verify(digest)
    return needed


async def _latest_files(
    archive: ArchiveReader, log: Sequence[e.Event], folder: str
) -> tuple[Tree, list[str]]:
    """Return the session's latest tree, and notes about any files that it lacks."""
    starts = [event for event in log if isinstance(event, e.Baseline)]
    if not starts:
        return {}, [f"The archive has no record of the files, so {folder} is empty."]
    tree: Tree = await manifests.load_tree(archive, starts[-1].manifest)
    for event in log[starts[-1].seq :]:
        for change in event.changes if isinstance(event, e.FilesChanged) else ():
            tree.pop(change.path, None)
            tree.update({change.path: change.after} if change.after else {})
    if sum(archive.size_of(version.digest) for version in tree.values()) > MAX_TOTAL_BYTES:
        raise BadArchive(f"its files add up to more than {MAX_TOTAL_BYTES // MB:,} MB")
    lacking = sorted(path for path, version in tree.items() if not version.kept)
    return tree, [f"The archive does not hold the bytes of {path}." for path in lacking]


async def _copy_blobs(archive: ArchiveReader, digests: set[str], store: Store) -> None:
    batch, size = {}, 0
    for digest in await store.missing(digests):
        if archive.size_of(digest) > MAX_CHUNK_BYTES:
            await store.put_stream(archive.pieces(digest))
            continue
        batch[digest] = data = await archive.blob(digest)
        if (size := size + len(data)) >= 8 * MB:
            await store.put(batch)
            batch, size = {}, 0
    await store.put(batch)
