"""The stores that the contract suite runs on, and events to put in them."""

import contextlib

import pytest

from redea.journal.contract import MAX_WAIT_SECONDS, Batch, events
from redea.journal.records import pack
from redea.journal.sqlite import SqliteStore
from redea.session.events import UserMessage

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
