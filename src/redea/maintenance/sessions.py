"""Finds and removes what belongs to a session: its subagents, its spools and its folders on disk.

A session's *tree* is the session and its subagents at any depth.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from pathlib import Path

from redea.config.paths import Paths, local_user
from redea.engine.services import Services
from redea.errors import RedeaError
from redea.journal.contract import Lease, Store, events
from redea.session.events import ChildSpent, ToolStarted
from redea.views.status import Row
from redea.workspace.copies.builder import read_description
from redea.workspace.copies.manager import Copies
from redea.workspace.disk import remove_folder

TRASH_SUFFIX = ".doomed"  # of a folder whose removal has begun


def tree_of(rows: Mapping[str, Row], session: str) -> list[str]:
    """Return a session and its subagents at any depth, each after its parent."""
    tree = [session]
    for member in tree:
        tree += [row.id for row in rows.values() if row.parent == member and row.id not in tree]
    return tree


def root_of(rows: Mapping[str, Row], session: str) -> str:
    for _ in rows:  # which ends even if the parents form a cycle
        if (parent := rows[session].parent) not in rows:
            break
        session = str(parent)
    return session


@contextlib.asynccontextmanager
async def owning(store: Store, session: str) -> AsyncIterator[Lease]:
    """Own a session without loading it. Raises SessionOwned."""
    lease = await store.acquire(session, f"the housekeeping of {local_user()} ({os.getpid()})")
    try:
        yield lease
    finally:
        await store.release(lease)


async def remove_tree(services: Services, tree: list[str]) -> None:
    """Delete sessions, with their copies, spools and /tmp. Their blobs are left for a sweep."""
    async with owning(services.store, tree[0]) as root:
        for session in reversed(tree[1:]):
            async with owning(services.store, session) as lease:
                await _remove_session(services, lease)
        await _remove_session(services, root)  # last, so that no subagent is left without a parent


async def _remove_session(services: Services, lease: Lease) -> None:
    store, session = services.store, lease.session
    names = await copy_names(store, [session])
    for _, copies in all_copies(services):
        for name in filter(copies.exists, names):
            await copies.remove(name)
    for key in await spool_keys(store, session):
        store.spools.open(key).discard()
    for tmp in tmp_folders(services.paths, [session]):
        discard_folder(tmp)
    await store.remove(lease)


async def spool_keys(store: Store, session: str) -> set[str]:
    return {x.key async for x in events(store, session) if isinstance(x, ToolStarted) and x.key}


async def copy_names(store: Store, sessions: Collection[str]) -> set[str]:
    """Return the names of the copies that these sessions and their subagents may have.

    The logs are read because a copy is made before its subagent has a session.
    """
    names = set(sessions)
    for session in sessions:
        async for event in events(store, session):
            # A fork's log also names its source's subagents. Its own begin with its name.
            if isinstance(event, ChildSpent) and event.child.rpartition(".")[0] == session[:110]:
                names.add(event.child)
    return names


# Folders


def all_copies(services: Services) -> Iterator[tuple[Path, Copies]]:
    """Yield, for each workspace that has any copies, their folder and their manager.

    The workspace's path is not known here, so the manager can only find and remove copies.
    """
    paths = services.paths
    for folder in sorted(paths.copies("/").parent.glob("*")):
        yield folder, Copies(str(folder), folder, services.store, paths.private)


def checkouts_in(folder: Path) -> list[Path]:
    """Return the checkouts that the copies in one workspace's folder share."""
    return [path for path in folder.glob("checkouts/*") if path.is_dir()]


def checkout_of(copy: Path) -> str | None:
    """Return the name of the checkout that a copy overlays, if there is one."""
    description = read_description(copy)
    return description.checkout if description else None


def caches(paths: Paths, workspaces: Collection[str] | None = None) -> list[Path]:
    """Return the recording and package caches of these workspaces, by default of all."""
    kinds = paths.recording, paths.packages
    if workspaces is None:
        return [path for kind in kinds for path in sorted(kind("/").parent.glob("*"))]
    return [path for kind in kinds for name in workspaces if (path := kind(name)).exists()]


def tmp_folders(paths: Paths, sessions: Collection[str] | None = None) -> list[Path]:
    """Return the folders that these sessions have as /tmp, by default those of all."""
    if sessions is None:
        return sorted(paths.tmp("any").parent.glob("*"))
    return [path for name in sessions if (path := paths.tmp(name)).exists()]


def discard_folder(folder: Path) -> None:
    """Delete a folder if it exists. It is renamed first, so that half of it is never used."""
    renamed = folder.with_name(folder.name.removesuffix(TRASH_SUFFIX) + TRASH_SUFFIX)
    try:
        if folder != renamed:
            remove_folder(renamed)
            folder.rename(renamed)
        remove_folder(renamed)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise RedeaError(f"Cannot remove {folder}: {error.strerror}. Remove it by hand.") from None


def walk(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the path and the status of everything below a folder, without following links."""
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                yield (path := os.path.join(parent, name)), os.lstat(path)
