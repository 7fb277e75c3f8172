"""Erasing a session, or a secret. After an interruption, doing it again finishes the job."""

from collections.abc import Collection
from dataclasses import dataclass, field

from redea.engine.log import session_rows
from redea.engine.services import Services
from redea.errors import UsageError
from redea.journal.contract import Lease, events
from redea.maintenance import folders, kin
from redea.maintenance.scrubbing import Scrubber
from redea.maintenance.secret import Secret
from redea.maintenance.sweeping import spool_keys, sweep_blobs
from redea.session.events import ChildSpent


@dataclass
class Erasure:
    sessions: dict[str, int] = field(default_factory=dict)  # and how many events changed in each
    blobs: int = 0
    spools: int = 0
    folders: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)  # what still holds the secret


async def doomed_with(services: Services, session: str) -> list[str]:
    """What `purge_session` would erase."""
    known = await session_rows(services.store)
    if (root := kin.root_of(known, session)) != session:
        raise UsageError(f"{session} is a subagent. Purge {root} instead.")
    kin.require_idle(known, doomed := kin.family(known, session))
    return doomed


async def purge_session(services: Services, session: str) -> list[str]:
    store, doomed = services.store, await doomed_with(services, session)
    known = await session_rows(store)
    await remove_family(services, doomed)
    others = {row.workspace for name, row in known.items() if name not in doomed}
    for cache in folders.caches(services, {known[name].workspace for name in doomed} - others):
        folders.remove(cache)
    for _, views in folders.all_views(services):
        await views.sweep(spare_checkouts=0)
    await sweep_blobs(store)
    await store.compact()
    return doomed


async def remove_family(services: Services, family: list[str]) -> None:
    """The root goes last, so that nothing is ever left without it."""
    async with kin.held(services.store, family[0]) as root:
        for name in reversed(family[1:]):
            async with kin.held(services.store, name) as lease:
                await _remove(services, lease)
        await _remove(services, root)


async def _remove(services: Services, lease: Lease) -> None:
    names = await _view_names(services, [lease.session])
    for _, views in folders.all_views(services):
        for name in filter(views.exists, names):
            await views.remove(name)
    for key in await spool_keys(services.store, lease.session):
        services.store.spools.open(key).discard()
    for tmp in folders.tmps(services, [lease.session]):
        folders.remove(tmp)
    await services.store.remove(lease)


async def _view_names(services: Services, sessions: Collection[str]) -> set[str]:
    """A view is made before its session. A fork also lists its source's subagents."""
    names = set(sessions)
    for session in sessions:
        async for event in events(services.store, session):
            if isinstance(event, ChildSpent) and event.child.rpartition(".")[0] == session[:110]:
                names.add(event.child)
    return names


async def purge_secret(services: Services, text: str, session: str | None = None) -> Erasure:
    """From one session with its family and forks, or from all."""
    store, secret, erasure = services.store, Secret(text), Erasure()
    known = await session_rows(store)
    scope = await kin.with_forks(store, known, session) if session else list(known)
    kin.require_idle(known, scope)
    scrubber = Scrubber(store, secret)
    # Whatever would be refused is refused before anything is written.
    for name in [name for name in scope if await scrubber.draft(name)]:
        async with kin.held(store, name) as lease:
            erasure.sessions[name] = await scrubber.scrub(lease)
    keys = set(store.spools.modified_times())
    if session:
        keys &= {key for name in scope for key in await spool_keys(store, name)}
    for spool in map(store.spools.open, keys):
        if secret.is_in(data := spool.read()):
            spool.discard()
            spool.append(secret.out_of_bytes(data))
            erasure.spools += 1
    await _purge_views(
        services, secret, await _view_names(services, scope) if session else None, erasure
    )
    busy = folders.caches(services, {row.workspace for row in known.values() if row.owner})
    caches = folders.caches(services, {known[x].workspace for x in scope} if session else None)
    for cache in (*caches, *folders.tmps(services, scope if session else None)):
        if folders.holds(cache, secret):
            (erasure.left if cache in busy else erasure.folders).append(str(cache))
            if cache not in busy:
                folders.remove(cache)
    for history in services.paths.config.glob("projects/*/history"):  # what was typed in terminals
        if secret.is_in(typed := history.read_bytes()):
            history.write_bytes(secret.out_of_bytes(typed))
    dropped = await sweep_blobs(store, damaged=scrubber.unreadable)
    erasure.blobs = len(scrubber.tainted & dropped.keys())
    if scrubber.tainted & (await store.blob_sizes()).keys():
        erasure.left.append("files or output that another session has recorded too")
    await store.compact()
    return erasure


async def _purge_views(
    services: Services, secret: Secret, names: Collection[str] | None, erasure: Erasure
) -> None:
    """A subagent whose view goes gets a new one. What it changed is in its log."""
    for folder, views in folders.all_views(services):
        tainted = [path for path in folders.checkouts(folder) if folders.holds(path, secret)]
        homes = set(folder.glob("view-*"))
        ours = homes if names is None else homes & set(map(views.folder_of, names))
        doomed = {
            home
            for home in ours
            if any(folders.stands_on(home) == path.name for path in tainted)
            or folders.holds(home, secret)
        }
        for home in doomed:
            await folders.remove_view(home)
        await views.sweep(spare_checkouts=0)
        for path in (*tainted, *doomed):
            (erasure.left if path.exists() else erasure.folders).append(str(path))
