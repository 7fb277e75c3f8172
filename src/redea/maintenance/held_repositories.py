"""Frees the objects and configs that are held of git repositories, once no rewind can need them."""

import contextlib
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from redea.engine.log import session_rows
from redea.engine.services import Services
from redea.journal.contract import events
from redea.maintenance.blobs import manifests_of
from redea.maintenance.sessions import discard_folder
from redea.session.events import GitChanged
from redea.session.git import REPOSITORY
from redea.workspace.contract import BadRecord
from redea.workspace.disk import run_in_thread
from redea.workspace.git.objects import HeldObjects, all_held
from redea.workspace.git.program import GitError
from redea.workspace.manifests import load_tree
from redea.workspace.tracked import held_repositories_of

_DAY = 86_400
_RECENT_SECONDS = 600  # the event that names a newer folder may not be committed yet


async def unneeded(services: Services, given_up: Collection[str] = ()) -> list[Path]:
    """Return the held repositories that no session needs. The sessions `given_up` do not count.

    A session that has deleted a repository is never given up, since it holds the last copy.
    """
    if not (held := {folder.name: folder for folder in all_held(services.paths.held)}):
        return []
    store, trees = services.store, set[str]()
    rows = await session_rows(store)
    for session in rows:
        named, recorded = set[str](), set[str]()
        async for event in events(store, session):
            if isinstance(event, GitChanged):
                named.update(event.held)
            recorded.update(manifests_of(event))
        if session in given_up and not await deleted_by(services, session):
            continue
        held = {name: folder for name, folder in held.items() if name not in named}
        # A session that never wrote has not recorded git, and one in a copy holds no repository.
        # Yet their trees may name git's objects.
        if not named or rows[session].isolated:
            trees |= recorded
    while held and trees:
        with contextlib.suppress(BadRecord):
            tree = await load_tree(store, trees.pop())
            for name in held_repositories_of(tree):
                held.pop(name, None)
    recent = time.time() - _RECENT_SECONDS * any(row.owner for row in rows.values())
    return [folder for folder in held.values() if folder.stat().st_mtime <= recent]


async def deleted_by(services: Services, session: str) -> list[str]:
    """Return the git folders that a session has deleted, and that only its rewind brings back."""
    exists = dict[str, bool]()
    async for event in events(services.store, session):
        if isinstance(event, GitChanged) and event.held:
            exists |= {c.folder: bool(c.after) for c in event.changes if c.name == REPOSITORY}
    return [folder for folder, is_there in exists.items() if not is_there]


async def sweep(services: Services) -> None:
    for folder in await unneeded(services):
        discard_folder(folder)


async def compact(services: Services) -> None:
    """Remove duplicate objects, if git is installed and the disk has room, and old scratch."""
    for folder in all_held(services.paths.held):
        with contextlib.suppress(OSError, GitError):
            await run_in_thread(HeldObjects(folder).compact)
    for left in services.paths.held.glob("scratch/*"):  # by a process that was killed
        with contextlib.suppress(FileNotFoundError):
            if left.stat().st_mtime < time.time() - _DAY:
                discard_folder(left)


def contents(folder: Path) -> Iterator[bytes]:
    """Yield all that is held of one repository, unpacked and in pieces. Raises GitError."""
    for top in ("setup", "lfs"):
        for path in filter(Path.is_file, (folder / top).rglob("*")):
            with path.open("rb") as file:
                yield from iter(lambda: file.read(1 << 20), b"")
    yield from HeldObjects(folder).stream()
