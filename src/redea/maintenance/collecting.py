"""`redea gc`: frees space in the store and in redea's folders.

It always removes what nothing needs. To meet a quota it then drops the recorded files of the oldest
sessions and, if that is allowed, whole sessions. Unfinished or unmerged work is never touched, and
nothing is removed unless every log and every recorded tree could be read.
"""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from redea.engine.isolation.merge import is_all_merged
from redea.engine.log import load, session_rows
from redea.engine.services import Services
from redea.errors import RedeaError, UsageError
from redea.journal.contract import Lease, SessionOwned, StoreError, events
from redea.journal.records import pack
from redea.maintenance import held_repositories, sessions
from redea.maintenance.blobs import BlobMarker, require_all_objects, sweep_blobs, without_files
from redea.maintenance.damage import accept_damage
from redea.maintenance.held_files import sweep_held_files
from redea.maintenance.purging import UnfinishedPurges
from redea.session.events import ToolStarted
from redea.tracing.export import bookmark_key
from redea.views.status import Row
from redea.workspace.copies.builder import read_description
from redea.workspace.copies.locks import CopyError

_DAY = 86_400
_CACHE_SECONDS = 30 * _DAY  # how long an unused cache is kept
_MAX_REWRITE_BYTES = 128 << 10  # in one transaction, for which a full disk must have room
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", re.IGNORECASE)


@dataclass
class GcReport:
    """What was removed, with sizes in bytes. `redea gc --json` prints these fields."""

    before: int = 0
    after: int = 0  # an estimate, in a dry run
    blobs: int = 0
    blob_bytes: int = 0
    spools: int = 0
    folders: dict[str, int] = field(default_factory=dict)
    file_records: dict[str, int] = field(default_factory=dict)  # by session
    sessions: dict[str, int] = field(default_factory=dict)
    unmerged: list[str] = field(default_factory=list)  # sessions whose copies were kept
    notes: list[str] = field(default_factory=list)


def parse_size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip())):
        raise UsageError(f"`{text[:40]}` is not a size. Write one such as 500MB or 5GB.")
    return int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))


async def collect(
    services: Services,
    quota: int | None = None,
    *,
    dry: bool = False,
    sessions: bool = False,
    accepting_damage: bool = False,
) -> GcReport:
    """Free space. With `sessions`, whole sessions go too if dropping their files is not enough."""
    if not dry:
        services.store.make_room()
    if accepting_damage:
        lost = await accept_damage(services.store)
    else:
        lost = set()
        await require_all_objects(services.store)
    return await _GarbageCollector(services, dry).run(quota, sessions, lost)


class _GarbageCollector:
    def __init__(self, services: Services, dry: bool) -> None:
        self._services, self._store, self._dry = services, services.store, dry
        self._report = GcReport()
        # These are as `_survey` found them.
        self._rows: dict[str, Row] = {}
        self._finished: list[list[str]] = []  # trees, the oldest first
        self._unfinished: set[str] = set()  # sessions whose tree runs, or has work to recover
        self._spent_copies: set[str] = set()  # the names of those that hold nothing to merge

    async def run(self, quota: int | None, whole_sessions: bool, lost: set[str]) -> GcReport:
        store, report = self._store, self._report
        report.before = await store.size()
        purges = UnfinishedPurges(self._services.paths)
        unfinished_purges = purges.all()
        spools = store.spools.modified_times()  # first, so that each one's call is in a log
        await self._survey()
        garbage = await sweep_blobs(store, dry=self._dry, damaged=lost)
        report.blobs, report.blob_bytes = len(garbage), sum(garbage.values())
        report.after = report.before - report.blob_bytes
        if quota is not None and await store.size() > quota:
            await self._compact()  # half-empty pages are no reason to drop a record
        if quota is not None and report.after > quota:
            await self._meet_quota(quota, whole_sessions)
        await self._sweep_held_files(quota)
        await self._sweep_spools(spools)
        rows = await session_rows(store)
        await self._sweep_copies(rows)
        self._sweep_caches(rows)
        await self._sweep_tmp_folders()
        await self._compact()
        if unfinished_purges and not self._dry:
            try:
                await purges.finish(store, unfinished_purges)
            except StoreError as error:  # what was removed must still be reported
                report.notes.append(str(error))
        return report

    async def _survey(self) -> None:
        """Sort the trees of sessions into finished and unfinished ones."""
        self._rows = rows = await session_rows(self._store)
        copies = [manager for _, manager in sessions.all_copies(self._services)]
        roots = (session for session in rows if sessions.root_of(rows, session) == session)
        for root in sorted(roots, key=lambda session: rows[session].updated):
            folded, tree = await load(self._store, root), sessions.tree_of(rows, root)
            has_jobs = any(not job.end for job in folded.state.jobs.values())
            is_running = any(rows[session].owner for session in tree)
            if (
                is_running
                or has_jobs
                or folded.state.open_calls
                or folded.ledger.unfinished_changes
            ):
                self._unfinished.update(tree)
                continue
            names = {*tree, *(await sessions.copy_names(self._store, tree) if copies else ())}
            with_copy = [name for name in names if any(x.exists(name) for x in copies)]
            unmerged = [name for name in with_copy if await self._has_unmerged_work(name)]
            if unmerged and root in with_copy and root not in unmerged:
                unmerged.append(root)  # its children's copies are mounted on top of its own
            self._report.unmerged += sorted(unmerged)
            self._spent_copies.update(set(with_copy) - set(unmerged))
            if unmerged:  # a merge needs the file records too
                self._unfinished.update(tree)
            else:
                self._finished.append(tree)

    async def _has_unmerged_work(self, session: str) -> bool:
        if not (row := self._rows.get(session)):
            return False  # its copy was made, but it never began
        if not row.parent:
            return not await self._is_merged(session)
        parent = await load(self._store, row.parent)
        if (await load(self._store, session)).state.is_attempt:  # the user may still pick it
            merged = parent.ledger.merged.get(session)
            return parent.ledger.picked() != session or bool(merged and merged.left)
        if session in parent.ledger.merged:
            return False
        calls = [x async for x in events(self._store, session) if isinstance(x, ToolStarted)]
        return any(call.may_write for call in calls)

    async def _is_merged(self, session: str) -> bool:
        with contextlib.suppress(RedeaError):  # it is in use, or cannot be looked at
            return await is_all_merged(self._services, session)
        return False

    async def _changed_since_survey(self, session: str) -> bool:
        latest = await self._store.read(session, await self._store.head(session) - 1, 1)
        return not latest or latest[0].time > self._rows[session].updated

    async def _compact(self, *, sweep: bool = False) -> None:
        """Compact the store, and replace the estimate of its size with a measurement."""
        if not self._dry:
            if sweep:
                await sweep_blobs(self._store)
            self._report.notes = await self._store.compact()
            self._report.after = await self._store.size()

    # The quota

    async def _meet_quota(self, quota: int, whole_sessions: bool) -> None:
        report, (file_bytes, other_bytes) = self._report, await self._savings()
        for tree in self._finished:
            if report.after > quota and tree[0] in file_bytes and await self._drop_files(tree):
                report.file_records[tree[0]] = file_bytes[tree[0]]
                report.after -= file_bytes[tree[0]]
        await self._compact(sweep=True)
        for tree in self._finished if whole_sessions else ():
            if report.after > quota and await self._drop_sessions(tree):
                report.sessions[tree[0]] = other_bytes[tree[0]]
                report.after -= other_bytes[tree[0]]
        await self._compact(sweep=True)

    async def _savings(self) -> tuple[dict[str, int], dict[str, int]]:
        """Return, by root, the bytes of each tree's recorded files and the bytes of the rest.

        A shared blob counts for the last tree to go, since only then is it freed.
        """
        store, sizes, marker = self._store, await self._store.blob_sizes(), BlobMarker(self._store)
        file_bytes, other_bytes = dict[str, int](), dict[str, int]()
        chunked = await store.chunked_blobs()

        async def add(totals: dict[str, int], root: str, blobs: set[str], more: int = 0) -> None:
            for blob in blobs & chunked:
                blobs |= marker.add(set(await store.chunks(blob) or ()))
            totals[root] = totals.get(root, 0) + sum(sizes.get(blob, 0) for blob in blobs) + more

        for tree in [list(self._unfinished), *reversed(self._finished)]:
            for session in tree:
                async for event in events(store, session):
                    size = len(pack(session, event).body)
                    await add(other_bytes, tree[0], marker.mark_conversation(event), size)
                    if without_files(event, "") != event:
                        await add(file_bytes, tree[0], await marker.mark_files(session, event))
        # The newest trees keep their records if all of their bytes belong to unfinished sessions.
        for root in [tree[0] for tree in reversed(self._finished) if tree[0] in file_bytes]:
            if file_bytes[root]:
                break
            del file_bytes[root]
        return file_bytes, other_bytes

    async def _drop_files(self, tree: list[str]) -> bool:
        """Drop a tree's recorded files. Returns False if it has come into use since the survey."""
        if self._dry:
            return True
        try:
            async with sessions.owning(self._store, tree[0]) as root:
                if await self._changed_since_survey(tree[0]):
                    return False
                await self._rewrite_without_files(root)
                for session in tree[1:]:
                    async with sessions.owning(self._store, session) as lease:
                        await self._rewrite_without_files(lease)
        except SessionOwned:
            return False
        return True

    async def _rewrite_without_files(self, lease: Lease) -> None:
        records, size = [], 0
        async for event in events(self._store, lease.session):
            if (bare := without_files(event, "was dropped by `redea gc`")) != event:
                records.append(pack(lease.session, bare))
                size += len(records[-1].body) + 4096  # each may dirty a page of its own
                if size > _MAX_REWRITE_BYTES:
                    await self._store.rewrite(lease, records, [])
                    records, size = [], 0
        await self._store.rewrite(lease, records, [])

    async def _drop_sessions(self, tree: list[str]) -> bool:
        """Delete a tree. Returns False if it has come into use since the survey."""
        if await self._changed_since_survey(tree[0]):
            return False
        try:
            if not self._dry:
                await sessions.remove_tree(self._services, tree)
        except SessionOwned:
            return False
        return True

    # Files outside the database

    async def _sweep_held_files(self, quota: int | None) -> None:
        """Free the bulky files that nothing needs. Past a quota, finished sessions need none."""
        kept, held = self._services.held_files.kept, self._services.paths.held
        if not self._dry:
            await held_repositories.compact(self._services)
        is_over = quota is not None and self._report.after + _size_of(held) > quota
        given_up = [session for tree in self._finished for session in tree] if is_over else []
        if freed := await sweep_held_files(self._services, dry=self._dry, given_up=given_up):
            self._report.folders[str(kept)] = freed
        for folder in await held_repositories.unneeded(self._services, given_up):
            self._remove_folder(folder)

    async def _sweep_spools(self, modified: dict[str, float]) -> None:
        """Remove the output of finished sessions' calls, and day-old spools of no session."""
        needed, finished = set[str](), set[str]()
        for session in self._rows if modified else ():
            in_use = session in self._unfinished or await self._changed_since_survey(session)
            (needed if in_use else finished).update(await sessions.spool_keys(self._store, session))
            needed.update(bookmark_key(session, x) for x in await self._store.read(session, 0, 1))
        for name, time in modified.items():
            key = name.removesuffix(".new")
            if key not in needed and (key in finished or time < self._services.now() - _DAY):
                self._report.spools += 1
                if not self._dry:
                    self._store.spools.open(name).discard()

    async def _sweep_copies(self, rows: dict[str, Row]) -> None:
        """In idle workspaces, remove spent and half-made copies, and checkouts that none needs.

        A copy that this store does not know is kept, since it may belong to another store.
        """
        active = (row for row in rows.values() if row.owner or row != self._rows.get(row.id))
        in_use = {self._services.paths.copies(row.workspace) for row in active}
        for folder, copies in sessions.all_copies(self._services):
            if folder in in_use:
                continue
            spent = set(map(copies.folder_of, self._spent_copies))
            found = set(copies.folders())
            kept = {copy for copy in found - spent if read_description(copy)}
            checkouts = set(map(sessions.checkout_of, kept))
            stale = list(found - kept)
            stale += [path for path in sessions.checkouts_in(folder) if path.name not in checkouts]
            sizes = {path: _size_of(path) for path in stale}
            if not self._dry:
                for name in filter(copies.exists, self._spent_copies):
                    if name in rows and rows[name].isolated and not await self._is_merged(name):
                        continue  # someone has worked in it since the survey
                    with contextlib.suppress(CopyError):  # it is open
                        await copies.remove(name)
                await copies.sweep()
            for path, size in sizes.items():
                if self._dry or not path.exists():  # the sweep spares a copy that is open
                    self._report.folders[str(path)] = size

    def _sweep_caches(self, rows: dict[str, Row]) -> None:
        """Remove the caches of workspaces without a recent session, unless they changed today."""
        paths, now = self._services.paths, self._services.now()
        used = {r.workspace for r in rows.values() if r.owner or r.updated > now - _CACHE_SECONDS}
        for cache in set(sessions.caches(paths)) - set(sessions.caches(paths, used)):
            is_old = all(info.st_mtime < now - _DAY for _, info in sessions.walk(cache))
            if is_old or cache.suffix == sessions.TRASH_SUFFIX:
                self._remove_folder(cache)

    async def _sweep_tmp_folders(self) -> None:
        """Remove each session's /tmp once it is done, or has not run for as long as caches last."""
        paths, now = self._services.paths, self._services.now()
        folders = sessions.tmp_folders(paths)
        rows = {paths.tmp(row.id): row for row in (await session_rows(self._store)).values()}
        for tmp in folders:
            if row := rows.get(tmp):
                is_done = (await load(self._store, row.id)).state.outcome == "done"
                is_idle = not await self._store.owner(row.id)
                is_stale = is_idle and (is_done or row.updated < now - _CACHE_SECONDS)
            else:  # it gets a day, since a sandbox starts before its session's first event
                is_stale = tmp.suffix == sessions.TRASH_SUFFIX or tmp.stat().st_mtime < now - _DAY
            if is_stale:
                self._remove_folder(tmp)

    def _remove_folder(self, folder: Path) -> None:
        self._report.folders[str(folder)] = _size_of(folder)
        if not self._dry:
            sessions.discard_folder(folder)


def _size_of(folder: Path) -> int:
    return sum(info.st_blocks * 512 for _, info in sessions.walk(folder))
