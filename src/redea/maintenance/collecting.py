"""Freeing space. Each step is whole by itself, so an interruption only leaves work for later."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from redea.engine.log import load, session_rows
from redea.engine.services import Services
from redea.errors import UsageError
from redea.journal.contract import Lease, SessionOwned, events
from redea.journal.records import pack
from redea.maintenance import folders, kin
from redea.maintenance.purging import remove_family
from redea.maintenance.references import Marks, without_files
from redea.maintenance.sweeping import spool_keys, sweep_blobs
from redea.views.status import Row

_DAY = 86_400
_CACHE_LIFE = 30 * _DAY
_BOOKMARK = 64  # a spool this small may say how far a trace was exported
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", re.IGNORECASE)


@dataclass
class Report:
    """Sizes are in bytes."""

    before: int = 0
    after: int = 0  # an estimate, in a dry run
    blobs: int = 0
    blob_bytes: int = 0
    spools: int = 0
    folders: dict[str, int] = field(default_factory=dict)
    file_records: dict[str, int] = field(default_factory=dict)  # by session
    sessions: dict[str, int] = field(default_factory=dict)


def parse_size(text: str) -> int:
    if not (found := _SIZE.fullmatch(text.strip())):
        raise UsageError(f"`{text[:40]}` is not a size. Write one such as 500MB or 5GB.")
    return int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower()))


async def collect(
    services: Services, quota: int | None = None, *, dry: bool = False, sessions: bool = False
) -> Report:
    """With `sessions`, whole sessions go too if dropping their file records is not enough."""
    store, report = services.store, Report(await services.store.size())
    collector = _Collector(services, report, dry)
    await collector.survey()
    garbage = await sweep_blobs(store, dry=dry)
    report.blobs, report.blob_bytes = len(garbage), sum(garbage.values())
    report.after = report.before - report.blob_bytes
    if quota is not None and not dry and await store.size() > quota:
        await store.compact()  # half-empty pages are no reason to drop a record
        report.after = await store.size()
    if quota is not None and report.after > quota:
        await collector.meet(quota, sessions)
    await collector.sweep_spools()
    await collector.sweep_folders()
    await collector.sweep_tmps()
    if not dry:
        await store.compact()
        report.after = await store.size()
    return report


class _Collector:
    def __init__(self, services: Services, report: Report, dry: bool) -> None:
        self._services, self._store, self._report, self._dry = services, services.store, report, dry
        self._known: dict[str, Row] = {}
        self._unfinished: set[str] = set()  # families that run, or have work to recover
        self._views: set[str] = set()
        self._spools: dict[str, float] = {}

    async def survey(self) -> None:
        self._spools = (
            self._store.spools.modified_times()
        )  # first, so that each one's call is in a log
        self._known = known = await session_rows(self._store)
        for root in (name for name in known if kin.root_of(known, name) == name):
            folded = await load(self._store, root)
            state, family = folded.state, kin.family(known, root)
            jobs = any(not job.end for job in state.jobs.values())
            running = any(known[name].owner for name in family)
            if running or jobs or state.open_calls or folded.ledger.plan:
                self._unfinished.update(family)
                self._views.update(family, folded.ledger.children)

    async def meet(self, quota: int, sessions: bool) -> None:
        report, families = self._report, self._idle_families()
        files, talk = await self._weigh(families)
        for family in families:
            if report.after > quota and family[0] in files and await self._drop_files(family):
                report.file_records[family[0]] = files[family[0]]
                report.after -= files[family[0]]
        await self._settle()
        for family in families if sessions else ():
            if report.after > quota and await self._drop_family(family):
                report.sessions[family[0]] = talk[family[0]]
                report.after -= talk[family[0]]
        await self._settle()

    async def _settle(self) -> None:
        if not self._dry:
            await sweep_blobs(self._store)
            await self._store.compact()
            self._report.after = await self._store.size()

    def _idle_families(self) -> list[list[str]]:
        """The oldest first."""
        known = self._known
        roots = [n for n in known if kin.root_of(known, n) == n and n not in self._unfinished]
        return [kin.family(known, n) for n in sorted(roots, key=lambda n: known[n].updated)]

    async def _weigh(self, families: list[list[str]]) -> tuple[dict[str, int], dict[str, int]]:
        """What dropping each frees once the older ones are gone: its files, and the rest."""
        store, sizes, marks = self._store, await self._store.blob_sizes(), Marks(self._store)
        files, talk = dict[str, int](), dict[str, int]()
        for family in filter(None, [list(self._unfinished), *reversed(families)]):
            root = family[0]
            for name in family:
                async for event in events(store, name):
                    said = sum(sizes.get(digest, 0) for digest in marks.conversation(event))
                    talk[root] = talk.get(root, 0) + said + len(pack(name, event).body)
                    if without_files(event, "") != event:
                        held = sum(sizes.get(digest, 0) for digest in await marks.files(event))
                        files[root] = files.get(root, 0) + held
        # Dropping records is for nothing if all their bytes belong to sessions that stay.
        for root in [family[0] for family in reversed(families) if family[0] in files]:
            if files[root]:
                break
            del files[root]
        return files, talk

    async def _drop_files(self, family: list[str]) -> bool:
        if self._dry:
            return True
        try:
            async with kin.held(self._store, family[0]) as root:
                if await self._has_moved(family[0]):
                    return False
                await self._strip(root)
                for name in family[1:]:
                    async with kin.held(self._store, name) as lease:
                        await self._strip(lease)
        except SessionOwned:
            return False
        return True

    async def _has_moved(self, session: str) -> bool:
        latest = await self._store.read(session, await self._store.head(session) - 1, 1)
        return not latest or latest[0].time > self._known[session].updated

    async def _strip(self, lease: Lease) -> None:
        records = [
            pack(lease.session, bare)
            async for event in events(self._store, lease.session)
            if (bare := without_files(event, "was dropped by `redea gc`")) != event
        ]
        await self._store.rewrite(lease, records, [])

    async def _drop_family(self, family: list[str]) -> bool:
        if await self._has_moved(family[0]):
            return False
        try:
            if not self._dry:
                await remove_family(self._services, family)
        except SessionOwned:
            return False
        return True

    async def sweep_spools(self) -> None:
        wanted, spent = set[str](), set[str]()
        for name in self._known if self._spools else ():
            idle = name not in self._unfinished and not await self._has_moved(name)
            (spent if idle else wanted).update(await spool_keys(self._store, name))
        for key, written in self._spools.items():
            call, spool = key.removesuffix(".new"), self._store.spools.open(key)
            orphan = written < self._services.now() - _DAY and len(spool.read()) > _BOOKMARK
            if call not in wanted and (call in spent or orphan):
                self._report.spools += 1
                if not self._dry:
                    spool.discard()

    async def sweep_folders(self) -> None:
        services, now = self._services, await session_rows(self._store)
        busy = {row.workspace for row in now.values() if row.owner}
        changed = {r.workspace for r in now.values() if r != self._known.get(r.id)}
        in_use = {services.paths.views(workspace) for workspace in busy | changed}
        for folder, views in folders.all_views(services):
            if folder in in_use:
                continue
            kept = set(map(views.folder_of, self._views))
            bases = set(map(folders.stands_on, kept))
            stale = [home for home in folder.glob("view-*") if home not in kept]
            stale += [path for path in folders.checkouts(folder) if path.name not in bases]
            sizes = {path: folders.measure(path)[0] for path in stale}
            if not self._dry:
                await views.sweep(list(self._views), spare_checkouts=0)
            self._note({path: n for path, n in sizes.items() if self._dry or not path.exists()})
        recent = {r.workspace for r in now.values() if r.updated > services.now() - _CACHE_LIFE}
        for cache in set(folders.caches(services)) - set(folders.caches(services, busy | recent)):
            size, touched = folders.measure(cache)
            if touched < services.now() - _DAY or cache.suffix == ".doomed":
                self._note({cache: size})
                if not self._dry:
                    folders.remove(cache)

    async def sweep_tmps(self) -> None:
        """A session that is not done keeps its /tmp for as long as a cache lasts."""
        services, found = self._services, folders.tmps(self._services)
        rows = {
            services.paths.tmp(row.id): row for row in (await session_rows(self._store)).values()
        }
        for tmp in found:
            if row := rows.get(tmp):
                done = (await load(self._store, row.id)).state.outcome == "done"
                idle = not await self._store.owner(row.id)
                spent = idle and (done or row.updated < services.now() - _CACHE_LIFE)
            else:  # a box starts before its session's first event
                spent = tmp.suffix == ".doomed" or tmp.stat().st_mtime < services.now() - _DAY
            if spent:
                self._note({tmp: folders.measure(tmp)[0]})
                if not self._dry:
                    folders.remove(tmp)

    def _note(self, sizes: dict[Path, int]) -> None:
        self._report.folders |= {str(path): size for path, size in sizes.items()}
