"""How an idle owner of a local session learns of a command when its named pipe is unusable."""

import asyncio
import os

import pytest

from redea.session.commands import Interrupt
from tests.support.stores import SOON, opener


@pytest.fixture
async def reopen(request, tmp_path):
    async with opener("sqlite", request, tmp_path) as opens:
        yield opens


async def is_woken(store, sender, lease):
    with store.idle(lease):
        await store.wait_for_inbox(lease)
        waiting = asyncio.create_task(store.wait_for_inbox(lease))
        await sender.send("s", Interrupt(id=os.urandom(4).hex(), actor="x"), {})
        await asyncio.wait_for(waiting, SOON)
    return bool(await store.inbox("s"))


async def test_it_polls_where_no_pipe_can_be_made(reopen, tmp_path):
    store = await reopen()
    (tmp_path / "bells").write_text("in the way")
    assert await is_woken(store, await reopen(), await store.acquire("s", "me"))


async def test_a_pipe_that_a_crash_left_stops_nobody_and_is_cleared(reopen, tmp_path):
    store, sender = await reopen(), await reopen()
    with store.idle(lease := await store.acquire("s", "me")):
        (pipe,) = (tmp_path / "bells").iterdir()
    os.mkfifo(pipe)
    assert await sender.send("s", Interrupt(id="unheard", actor="x"), {})
    assert await is_woken(store, sender, lease)
    os.mkfifo(pipe)
    await store.release(lease)
    assert not pipe.exists()


async def test_heartbeats_go_on_as_soon_as_the_owner_is_busy_again(reopen, tmp_path):
    store = await reopen()
    with store.idle(lease := await store.acquire("s", "me")):
        await store.wait_for_inbox(lease)
        waiting = asyncio.create_task(store.wait_for_inbox(lease))
        await asyncio.sleep(0)
        os.utime(lock := next((tmp_path / "locks").iterdir()), (1, 1))
    await asyncio.wait_for(waiting, SOON)
    assert lock.stat().st_mtime > 1
