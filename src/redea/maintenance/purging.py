"""`redea purge`: erases a session, or erases a secret from everything that redea has kept."""

import contextlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from redea.config.paths import Paths
from redea.engine.log import session_rows
from redea.engine.services import Services
from redea.errors import RedeaError, UsageError
from redea.files import write_settings_file
from redea.journal.contract import SessionOwned, Store, events
from redea.maintenance import blobs, held_repositories, sessions
from redea.maintenance.erasing import LogEraser
from redea.maintenance.held_files import sweep_held_files
from redea.maintenance.secret import Secret
from redea.session import events as e
from redea.views.status import Row
from redea.workspace.copies.locks import CopyError
from redea.workspace.copies.manager import remove_copy
from redea.workspace.git.objects import all_held


@dataclass
class PurgeReport:
    """Where a secret was found."""

    sessions: dict[str, int] = field(default_factory=dict)  # how many events changed in each
    blobs: int = 0
    spools: int = 0
    folders: list[str] = field(default_factory=list)  # those that were removed
    left: list[str] = field(default_factory=list)  # what still holds the secret


async def preview_purge(services: Services, session: str) -> list[str]:
    """Return the sessions that `purge_session` would erase, or raise if it would refuse."""
    rows = await session_rows(services.store)
    if (root := sessions.root_of(rows, session)) != session:
        raise UsageError(f"{session} is a subagent. Purge {root} instead.")
    _require_unowned(rows, tree := sessions.tree_of(rows, session))
    return tree


async def purge_session(services: Services, session: str) -> list[str]:
    """Erase a session and its subagents, with all that only they use. Returns their names."""
    store, purges = services.store, UnfinishedPurges(services.paths)
    store.make_room()
    tree = [session]
    if await store.head(session) or session not in purges.all():
        tree, rows = await preview_purge(services, session), await session_rows(store)
        await blobs.require_all_objects(store)
        purges.add(session)
        in_use = {row.workspace for row in rows.values() if row.id not in tree}
        for cache in sessions.caches(services.paths, {rows[x].workspace for x in tree} - in_use):
            sessions.discard_folder(cache)
        await sessions.remove_tree(services, tree)
    for _, copies in sessions.all_copies(services):
        await copies.sweep()
    await blobs.sweep_blobs(store)  # first, since it stops at what cannot be read
    await sweep_held_files(services)
    await held_repositories.sweep(services)
    await purges.finish(store, [session])
    return tree


class UnfinishedPurges:
    """Notes on disk of the purges whose bytes may still be in the store's unused space.

    A note is named after its session, so the same command can finish once that is gone.
    """

    OF_A_SECRET = "a secret"  # no session has this name

    def __init__(self, paths: Paths) -> None:
        self._folder = paths.data / "purges"

    def add(self, name: str) -> None:
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            (self._folder / name).touch(0o600)
        except OSError as error:
            raise RedeaError(
                f"Nothing was erased, because {self._folder} cannot be written: {error.strerror}. "
                "Make its disk writable, with 1 MB free."
            ) from error

    def all(self) -> list[str]:
        return [path.name for path in self._folder.glob("*")]

    async def finish(self, store: Store, names: Collection[str]) -> None:
        store.make_room()
        await store.compact(erase=True)
        for name in names:
            (self._folder / name).unlink(missing_ok=True)


async def purge_secret(services: Services, text: str, session: str | None = None) -> PurgeReport:
    """Erase a text from all sessions, or from one session with its subagents and forks."""
    store, paths, secret, report = services.store, services.paths, Secret(text), PurgeReport()
    rows = await session_rows(store)
    scope = await _tree_and_forks(store, rows, session) if session else list(rows)
    _require_unowned(rows, scope)
    await blobs.require_all_objects(store)
    eraser, purges = LogEraser(store, secret), UnfinishedPurges(paths)
    # Every session is planned first, so that a refusal comes before anything is written.
    holding = [name for name in scope if await eraser.plan(name)]
    store.make_room()
    purges.add(purges.OF_A_SECRET)
    for name in holding:
        async with sessions.owning(store, name) as lease:
            report.sessions[name] = await eraser.erase(lease)

    keys = set(store.spools.modified_times())
    if session:
        keys &= {key for name in scope for key in await sessions.spool_keys(store, name)}
    for spool in map(store.spools.open, keys):
        if secret.is_in(data := spool.read()):
            spool.replace(secret.erase_bytes(data))
            report.spools += 1

    copies = await sessions.copy_names(store, scope) if session else None
    await _purge_copies(services, secret, copies, report)
    in_use = sessions.caches(paths, {row.workspace for row in rows.values() if row.owner})
    caches = sessions.caches(paths, {rows[name].workspace for name in scope} if session else None)
    tmp_folders = sessions.tmp_folders(paths, scope if session else None)
    for folder in filter(secret.is_in_folder, caches + tmp_folders):
        if folder in in_use:
            report.left.append(str(folder))
        else:
            sessions.discard_folder(folder)
            report.folders.append(str(folder))
    for held in services.held_files.kept.glob("*"):
        if secret.is_in_file(str(held)):
            held.unlink()
            report.folders.append(str(held))
    for folder in filter(secret.is_in_repository, all_held(paths.held)):
        sessions.discard_folder(folder)
        report.folders.append(str(folder))
    for history in paths.config.glob("projects/*/history"):  # what was typed in terminals
        if secret.is_in(typed := history.read_bytes()):
            write_settings_file(history, secret.erase_bytes(typed), 0o600)

    deleted = await blobs.sweep_blobs(store, damaged=eraser.unreadable_blobs)
    report.blobs = len(eraser.secret_blobs & deleted.keys())
    if eraser.secret_blobs & (await store.blob_sizes()).keys():
        report.left.append("files or output that another session has recorded too")
    await purges.finish(store, [purges.OF_A_SECRET])
    return report


def _require_unowned(rows: Mapping[str, Row], names: Iterable[str]) -> None:
    for session in names:
        if owner := rows[session].owner:
            raise SessionOwned(session, owner, "Nothing was changed, because session")


async def _tree_and_forks(store: Store, rows: Mapping[str, Row], session: str) -> list[str]:
    """Return each session that this one's text can have reached: its whole tree, and all forks."""
    sources = {
        name: {
            x.source
            async for x in events(store, name)
            if isinstance(x, e.Forked) and not x.imported
        }
        for name in rows
    }
    found = sessions.tree_of(rows, sessions.root_of(rows, session))
    for member in found:
        for name in rows:
            if member in sources[name] and name not in found:
                found += [other for other in sessions.tree_of(rows, name) if other not in found]
    return found


async def _purge_copies(
    services: Services, secret: Secret, names: Collection[str] | None, report: PurgeReport
) -> None:
    """Remove the copies, of these names or of any, that hold the secret or overlay it.

    No work is lost: a subagent's changes are in its log, from which it gets a new copy. An isolated
    session's copy stays, as the user's own folder does, since it may have commits and their edits.
    """
    isolated = [row.id for row in (await session_rows(services.store)).values() if row.isolated]
    for folder, copies in sessions.all_copies(services):
        checkouts = list(filter(secret.is_in_folder, sessions.checkouts_in(folder)))
        candidates = set(copies.folders())
        if names is not None:
            candidates &= set(map(copies.folder_of, names))
        found = [
            copy
            for copy in candidates
            if sessions.checkout_of(copy) in [path.name for path in checkouts]
            or secret.is_in_folder(copy)
        ]
        for copy in set(found) - set(map(copies.folder_of, isolated)):
            with contextlib.suppress(CopyError, OSError):  # one that stays is reported below
                await remove_copy(copy)
        await copies.sweep()
        for path in checkouts + found:
            (report.left if path.exists() else report.folders).append(str(path))
