"""The contract that every store meets."""

import asyncio
import random

import pytest

from redea.journal.contract import Fenced, SessionExists, SessionOwned, StoreError
from redea.journal.records import pack
from redea.session.changes import digest_of
from redea.session.commands import Interrupt, Prompt
from redea.session.events import RunEnded, RunStarted, SessionStarted
from tests.support.stores import SOON, STORES, batch, everything, opener, said


@pytest.fixture(params=STORES)
async def reopen(request, tmp_path):
    async with opener(request.param, request, tmp_path / "store") as opens:
        yield opens


@pytest.fixture
async def store(reopen):
    return await reopen()


async def test_events_come_back_in_order_and_sessions_stay_apart(store):
    written = [said(seq, "é" * seq * 30) for seq in range(1, 601)]
    await store.append(await store.acquire("s", "me"), batch(*written))
    await store.append(await store.acquire("t", "me"), batch(said(1), session="t"))
    assert await everything(store) == written
    assert await store.read("s", 10, 2) == written[10:12]
    assert await everything(store, "t") == [said(1)] and await everything(store, "u") == []
    assert {summary.id for summary in await store.sessions()} == {"s", "t"}


async def test_an_append_is_all_or_nothing(store):
    lease = await store.acquire("s", "me")
    await store.append(lease, batch(said(1)))
    with pytest.raises(StoreError):
        await store.append(lease, batch(said(2), said(1), blobs={digest_of(b"x"): b"x"}))
    assert await everything(store) == [said(1)] and await store.blob(digest_of(b"x")) is None


async def test_one_owner_and_a_fence(store):
    first = await store.acquire("s", "the first")
    assert await store.owner("s") == "the first"
    with pytest.raises(SessionOwned, match="the first"):
        await store.acquire("s", "the second")
    await store.release(first)
    assert await store.owner("s") is None
    await store.acquire("s", "the second")
    with pytest.raises(Fenced):
        await store.append(first, batch(said(1)))
    assert await everything(store) == []


async def test_a_command_counts_once_even_after_it_was_taken(store):
    lease = await store.acquire("s", "me")
    prompt, interrupt = Prompt("hi", id="a", actor="x"), Interrupt(id="b", actor="x")
    for command in (prompt, interrupt, prompt):
        await store.send("s", command, {})
    assert [(x.command, x.fence) for x in await store.inbox("s")] == [
        (prompt, lease.fence),
        (interrupt, lease.fence),
    ]
    await store.append(lease, batch(said(1), taken={"a"}))
    await store.send("s", prompt, {})
    assert [entry.command for entry in await store.inbox("s")] == [interrupt]


async def test_blobs_and_snapshots(store):
    one, two = digest_of(b"one"), digest_of(b"two")
    await store.append(
        await store.acquire("s", "me"), batch(said(1), blobs={one: b"one"}, snapshot=b"state")
    )
    assert await store.missing([one, two]) == {two}
    await store.put({two: b"two"})
    assert (await store.blob(one), await store.blob(two), await store.snapshot("s")) == (
        b"one",
        b"two",
        b"state",
    )


async def test_sessions_are_created_together_or_not_at_all(store):
    await store.create({"s": [pack("s", said(1))]})
    with pytest.raises(SessionExists):
        await store.create({name: [pack(name, said(2))] for name in "ts"})
    assert await everything(store) == [said(1)] and await everything(store, "t") == []


async def test_a_revision_replaces_records_and_commands_and_drops_the_snapshot(store):
    lease = await store.acquire("s", "me")
    await store.append(lease, batch(said(1), said(2), snapshot=b"state"))
    await store.send("s", Prompt("old", id="a", actor="x"), {})
    new = Prompt("new", id="a", actor="x")
    await store.rewrite(lease, batch(said(1, "new"), said(3)).records, [new])
    assert await everything(store) == [said(1, "new"), said(2), said(3)]
    assert [x.command for x in await store.inbox("s")] == [new] and not await store.snapshot("s")


async def test_a_removed_session_leaves_its_name_free(store):
    lease = await store.acquire("s", "me")
    await store.append(lease, batch(said(1), said(2), snapshot=b"state"))
    await store.send("s", Interrupt(id="a", actor="x"), {})
    await store.remove(lease)
    with pytest.raises(Fenced):
        await store.append(lease, batch(said(3)))
    await store.release(lease)
    await store.append(await store.acquire("s", "me"), batch(said(1, "new")))
    assert await everything(store) == [said(1, "new")]
    assert not (await store.inbox("s") or await store.snapshot("s"))


async def test_a_summary_follows_its_log(store, reopen):
    log = [RunEnded("s", "done", "", seq=n) if n in (5, 7, 9) else said(n) for n in range(1, 13)]
    log[0] = SessionStarted("s", "/here", "n", "0", seq=1)
    await store.append(lease := await store.acquire("s", "me"), batch(*log))
    await store.acquire("empty", "me")
    for reader in (store, await reopen()):  # the second finds it stored
        (found,) = await reader.sessions("/here")
        assert (found.id, found.owner, found.seq) == ("s", "me", 12)
        assert (found.prompt, found.run) == ("hello", log[8])
    assert await store.sessions("/there") == []
    await store.append(lease, batch(RunStarted("/there", seq=13)))
    assert [x.seq for x in await store.sessions("/there")] == [13]
    assert await store.sessions("/here") == []
    await store.rewrite(lease, batch(said(2, "erased")).records, [])
    assert [x.prompt for x in await store.sessions()] == ["erased"]


async def test_a_large_blob_takes_room_only_for_what_is_new(store):
    first = random.Random(0).randbytes(9 << 20)
    second = b"inserted" + first[: 5 << 20] + first[(5 << 20) + 999 :] + b"appended"
    digest = await store.put_stream(first[n : n + 70_000] for n in range(0, len(first), 70_000))
    before, pieces = await store.size(), []
    assert await store.missing([digest, digest_of(second)]) == {digest_of(second)}
    lease = await store.acquire("s", "me")
    await store.append(lease, batch(said(1), blobs={digest_of(second): second}))
    assert await store.size() - before < 500_000 and await store.blob(digest_of(second)) == second
    assert await store.read_blob(digest, pieces.append) and b"".join(pieces) == first
    assert max(map(len, pieces)) < 1 << 20 and await store.check() == []


@pytest.mark.parametrize("data", [b"", b"small", bytes(1 << 20)], ids=len)
async def test_a_stream_of_any_size_comes_back(store, data):
    assert await store.put_stream([data]) == digest_of(data)
    assert await store.blob(digest_of(data)) == data and await store.blob("0" * 64) is None


async def test_the_next_owner_learns_when_a_run_was_left_open(store, reopen):
    await store.release(await store.acquire("s", "me"), 1234.5)
    lease = await (other := await reopen()).acquire("s", "you")
    assert lease.crashed_at == 1234.5
    await other.release(lease)
    assert (await store.acquire("s", "me")).crashed_at is None


async def test_pending_inboxes_name_the_latest_waiting_command_of_each_session(store, reopen):
    sender, lease = await reopen(), await store.acquire("s", "me")
    await store.acquire("t", "me")
    assert await store.pending_inboxes() == {}
    assert await sender.send("s", Interrupt(id="a", actor="x"), {})
    assert not await sender.send("s", Interrupt(id="a", actor="x"), {})
    assert not await sender.send("unknown", Interrupt(id="a", actor="x"), {})
    await asyncio.wait_for(store.wait_for_any_inbox(), SOON)
    first = await store.pending_inboxes()
    waiting = asyncio.create_task(store.wait_for_any_inbox())
    for session in "st":
        await sender.send(session, Interrupt(id="b\0" * 5000, actor="x"), {})
    await asyncio.wait_for(waiting, SOON)
    later = await store.pending_inboxes()
    assert list(first) == ["s"] and first["s"] < later["s"] < later["t"]
    await store.append(lease, batch(said(1), taken={"a", "b\0" * 5000}))
    assert await store.pending_inboxes() == {"t": later["t"]}


async def test_an_idle_owner_sleeps_until_a_command_comes(store, reopen):
    sender, lease = await reopen(), await store.acquire("s", "me")

    async def asleep():
        for _ in range(3):  # it may first be told of what came before
            waiting = asyncio.create_task(store.wait_for_inbox(lease))
            if not (await asyncio.wait([waiting], timeout=0.2))[0]:
                return waiting
        pytest.fail("it keeps waking")

    for number, source in enumerate((sender, store, sender)):
        with store.idle(lease):
            waiting = await asleep()
            await source.send("s", Interrupt(id=str(number), actor="x"), {})
            await asyncio.wait_for(waiting, SOON)
        assert len(await store.inbox("s")) == number + 1
