"""The stores that the contract suite runs on, and events to put in them."""

import contextlib
import gzip
from pathlib import Path

import pytest

from redea.journal.contract import MAX_WAIT_SECONDS, Batch, events
from redea.journal.records import pack
from redea.journal.sqlite import SqliteStore
from redea.session.changes import Version, digest_of
from redea.session.events import Baseline, SessionStarted, UserMessage
from redea.workspace import manifests
from tests.support.trees import save_tree

STORES = ["sqlite", pytest.param("postgres", marks=pytest.mark.system)]
SOON = MAX_WAIT_SECONDS - 0.5  # a wait that ends by then was woken


@contextlib.asynccontextmanager
async def opener(kind, request, folder):
    """Gives a function that opens one new store again and again, as other processes would."""
    url = request.getfixturevalue("postgres").new_database() if kind == "postgres" else None

    async def opens(url=url, **environ):
        if url:
            from redea.journal.postgres.store import PostgresStore

            store = await PostgresStore.open(url, folder, environ)
        else:
            store = await SqliteStore.open(folder)
        stack.push_async_callback(store.close)
        return store

    opens.url = url
    async with contextlib.AsyncExitStack() as stack:
        yield opens


def said(seq, text="hello"):
    return UserMessage(text, seq=seq, parent=seq - 1 or None)


def batch(*found, session="s", **more):
    return Batch([pack(session, event) for event in found], **more)


async def everything(store, session="s"):
    return [event async for event in events(store, session)]


def unpack_format_1(home):
    """Put a store of the first format into a folder. It has four sessions."""
    home.mkdir(exist_ok=True)
    packed = (Path(__file__).parents[1] / "fixtures/store-1.db.gz").read_bytes()
    (home / "journal.db").write_bytes(gzip.decompress(packed))


async def recorded(store, name, time, *contents):
    """Add a session that has recorded files with these contents. Returns the blobs of its tree."""
    await store.put({digest_of(data): data for data in contents})
    tree = {f"f{n}": Version("file", digest_of(data), 0o644) for n, data in enumerate(contents)}
    manifest = await save_tree(store, tree)
    log = [
        SessionStarted(name, "/w", "n", "0", seq=1, time=time),
        Baseline(manifest, seq=2, time=time),
    ]
    lease = await store.acquire(name, "me")
    await store.append(lease, batch(*log, session=name))
    await store.release(lease)
    return await manifests.reachable(store, manifest)
