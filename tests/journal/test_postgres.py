"""What a store on another machine adds: lost replies, restarts, and owners that stall or die."""

import asyncio
import contextlib
import os
import signal
import sys
import time

import psycopg
import pytest

from redea.errors import UsageError
from redea.journal.contract import SessionOwned, StoreError
from redea.journal.postgres.store import PostgresStore
from redea.journal.records import pack
from redea.maintenance.blobs import sweep_blobs
from redea.session.changes import digest_of
from redea.session.commands import Interrupt
from tests.support.cli import until
from tests.support.postgres import PASSWORD
from tests.support.s3 import s3_server
from tests.support.stores import SOON, batch, everything, opener, said

pytestmark = pytest.mark.system


@pytest.fixture
async def reopen(request, tmp_path):
    async with opener("postgres", request, tmp_path / "store") as opens:
        yield opens


@contextlib.asynccontextmanager
async def opened(url, home):
    store = await PostgresStore.open(url, home, {})
    try:
        yield store
    finally:
        await store.close()


def stop(id="a"):
    return Interrupt(id=id, actor="x")


def blobs(*contents):
    return {digest_of(data): data for data in contents}


async def eventually(condition):
    async with asyncio.timeout(30):
        while not await condition():
            await asyncio.sleep(0.02)


async def is_free(store, session="s"):
    return await store.owner(session) is None


LAPSE = "CREATE OR REPLACE FUNCTION redea.lapse() RETURNS interval RETURN interval '{}'"
OWNER = """
import asyncio, pathlib, sys
from redea.journal.contract import Batch, Fenced
from redea.journal.postgres.store import PostgresStore
from redea.journal.records import pack
from redea.session.changes import digest_of
from redea.session.events import UserMessage

async def main():
    store = await PostgresStore.open(sys.argv[1], pathlib.Path(sys.argv[2]), {})
    lost, kept = [await store.acquire(name, "the first") for name in "st"]
    await store.put({digest_of(b"pinned"): b"pinned"})
    print("ready", flush=True)
    try:
        while True:
            await store.wait_for_inbox(lost)
    except Fenced as error:
        print(error)
    for lease in (lost, kept):
        try:
            await store.append(lease, Batch([pack(lease.session, UserMessage("late", seq=1))]))
        except Fenced:
            print("refused", lease.session)
        await store.release(lease)
    await store.close()

asyncio.run(main())
"""


@pytest.fixture
async def owner(reopen, tmp_path):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OWNER, reopen.url, tmp_path, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await process.stdout.readline() == b"ready\n"
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def test_a_killed_owner_frees_its_sessions_without_the_wait(reopen, owner):
    store = await reopen()
    with pytest.raises(SessionOwned, match="the first"):
        await store.acquire("s", "the second")
    owner.kill()
    await asyncio.wait_for(eventually(lambda: is_free(store)), SOON)
    leases = [await store.acquire(name, "the second") for name in "st"]
    assert time.time() - 60 < leases[0].crashed_at <= time.time()
    assert list(await sweep_blobs(store)) == [digest_of(b"pinned")]


async def test_a_paused_owner_loses_only_what_was_taken(postgres, reopen, owner):
    store = await reopen()
    os.kill(owner.pid, signal.SIGSTOP)
    assert await store.owner("s") == "the first"
    postgres.sql(reopen.url, LAPSE.format("0.5 s"))
    await eventually(lambda: is_free(store))
    lease = await store.acquire("s", "the second")
    assert await sweep_blobs(store) == {}
    os.kill(owner.pid, signal.SIGCONT)
    assert (await owner.stdout.read()).decode().splitlines() == [
        "Session s was taken over by the second, so this run stops.",
        "refused s",
    ]
    await store.append(lease, batch(said(1)))
    assert await everything(store) == [said(1)] and await store.head("t") == 1


async def test_processes_that_start_together_make_one_store_with_one_owner(reopen):
    stores = await asyncio.gather(*(reopen() for _ in range(8)))
    tries = await asyncio.gather(*(s.acquire("s", "me") for s in stores), return_exceptions=True)
    assert sorted(type(result).__name__ for result in tries) == ["Lease", *["SessionOwned"] * 7]


async def test_waits_end_on_a_notification_and_miss_none(reopen):
    writer, reader = await reopen(), await reopen()
    lease = await writer.acquire("s", "me")
    await writer.wait_for_inbox(lease)
    for seq in range(1, 9):
        waits = asyncio.gather(reader.wait_for_events("s", seq - 1), writer.wait_for_inbox(lease))
        if seq % 2:
            assert not (await asyncio.wait([waits], timeout=0.05))[0] or seq == 1
        await writer.append(lease, batch(said(seq)))
        await reader.send("s", stop(str(seq)), {})
        await asyncio.wait_for(waits, SOON)
    await asyncio.wait_for(reader.wait_for_events("s", 7), SOON)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_a_restart_fails_nothing_and_takes_no_session_away(postgres, reopen, mode):
    store, other = await reopen(), await reopen()
    lease = await store.acquire("s", "me")
    await store.append(lease, batch(said(1)))
    await store.wait_for_inbox(lease)
    await asyncio.to_thread(postgres.stop, mode)
    work = asyncio.gather(store.append(lease, batch(said(2))), other.send("s", stop(), {}))
    await asyncio.sleep(0.3)
    postgres.start()  # which blocks, so the owner has not come back when it returns
    assert postgres.sql(reopen.url, "SELECT redea.is_there(process, true) FROM redea.sessions")[0][
        0
    ]
    assert await work == [None, True]
    await asyncio.wait_for(store.wait_for_inbox(lease), SOON)
    assert await everything(other) == [said(1), said(2)] and len(await store.inbox("s")) == 1


async def test_writes_wait_for_the_primary_and_never_settle_on_a_standby(postgres, tmp_path):
    url = postgres.new_database()
    with postgres.standby() as standby:
        hosts = f"127.0.0.1:{postgres.port},127.0.0.1:{standby.port}"
        both = url.replace(f"127.0.0.1:{postgres.port}", hosts)
        async with opened(both, tmp_path) as store:
            lease = await store.acquire("s", "me")
            await asyncio.to_thread(postgres.stop)
            write = asyncio.create_task(store.append(lease, batch(said(1))))
            await asyncio.wait([write], timeout=1)
            await asyncio.to_thread(postgres.start)
            await write
            assert await everything(store) == [said(1)]
        with pytest.raises(StoreError, match="Point REDEA_STORE at the primary"):
            await PostgresStore.open(standby.url, tmp_path, {})


async def test_a_write_outlasts_a_switchover_that_makes_the_server_read_only(postgres, reopen):
    def read_only(value):
        postgres.sql(postgres.url, f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        postgres.sql(postgres.url, "SELECT pg_reload_conf()")
        query = "SELECT current_setting('transaction_read_only')"
        until(lambda: postgres.sql(postgres.url, query) == [(value,)])

    store = await reopen()
    lease = await store.acquire("s", "me")
    read_only("on")
    try:
        write = asyncio.create_task(store.append(lease, batch(said(1))))
        await asyncio.wait([write], timeout=0.3)
    finally:
        read_only("off")
    await write


@pytest.mark.parametrize("limit", ["statement_timeout", "lock_timeout"])
async def test_the_servers_time_limits_fail_no_write(postgres, tmp_path, limit):
    url = postgres.new_database()
    postgres.sql(postgres.url, f"ALTER DATABASE {url.rpartition('/')[2]} SET {limit} = 200")
    async with opened(url, tmp_path) as store:
        lease = await store.acquire("s", "me")
        with psycopg.connect(url, options=f"-c {limit}=0") as other:
            other.execute("LOCK redea.events")
            write = asyncio.create_task(store.append(lease, batch(said(1))))
            await asyncio.wait([write], timeout=0.6)
        await write


async def test_a_role_that_owns_only_the_schema_can_make_the_store(postgres, tmp_path):
    url = postgres.new_database()
    postgres.sql(url, "CREATE USER \"app@corp\" PASSWORD 'a'")
    postgres.sql(url, 'CREATE SCHEMA redea AUTHORIZATION "app@corp"')
    by_query = url.replace(f"redea:{PASSWORD}@", "") + "?user=app@corp&password=a"
    async with opened(by_query, tmp_path) as store:
        await store.append(await store.acquire("s", "me"), batch(said(1)))


class Wire:
    """Stands between a store and its server, and can keep back the reply to one function."""

    def __init__(self, port):
        self.port, self.doomed = port, None
        self.landed, self.cut = asyncio.Event(), asyncio.Event()
        self.cut.set()

    async def serve(self, client, to_client):
        server, to_server = await asyncio.open_connection("127.0.0.1", self.port)
        marked = False

        async def up():
            nonlocal marked
            while data := await client.read(65536):
                if self.doomed and f"redea.{self.doomed}(".encode() in data:
                    marked, self.doomed = True, None
                to_server.write(data)

        async def down():
            while (data := await server.read(65536)) and not marked:
                to_client.write(data)
            if marked:
                self.landed.set()
                await self.cut.wait()

        pumps = [asyncio.create_task(up()), asyncio.create_task(down())]
        await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        to_client.close()
        to_server.close()
        for pump in pumps:
            pump.cancel()
        await asyncio.gather(*pumps, return_exceptions=True)

    async def losing(self, function, work):
        self.landed.clear()
        self.doomed = function
        result = await work
        assert self.landed.is_set()
        return result

    async def cancelling(self, function, work):
        self.landed.clear()
        self.cut.clear()
        self.doomed, task = function, asyncio.create_task(work)
        await self.landed.wait()
        task.cancel()
        self.cut.set()
        with pytest.raises(asyncio.CancelledError):
            await task


@pytest.fixture
async def wired(postgres, reopen):
    wire = Wire(postgres.port)
    server = await asyncio.start_server(wire.serve, "127.0.0.1", 0)
    port = server.sockets[0].getsockname()[1]
    store = await reopen(reopen.url.replace(f":{postgres.port}/", f":{port}/"))
    yield wire, store
    await store.close()
    server.close()


async def test_a_write_whose_reply_was_lost_happens_once(wired):
    wire, store = wired
    await wire.losing("create_sessions", store.create({"s": [pack("s", said(1))]}))
    lease = await wire.losing("acquire", store.acquire("s", "me"))
    await wire.losing("append", store.append(lease, batch(said(2), said(3), blobs=blobs(b"x"))))
    assert await wire.losing("send", store.send("s", stop(), {}))
    assert await everything(store) == [said(1), said(2), said(3)]
    assert lease.fence == 1 and len(await store.inbox("s")) == 1
    await wire.losing("remove", store.remove(lease))
    assert await store.sessions() == []


async def test_what_was_cancelled_after_it_landed_does_no_harm(wired):
    wire, store = wired
    lease = await store.acquire("s", "me")
    await wire.cancelling("append", store.append(lease, batch(said(1))))
    assert await store.head("s") == 1
    with pytest.raises(StoreError):
        await store.append(lease, batch(said(1, "different"), said(2)))
    await store.append(lease, batch(said(1), said(2)))
    assert await everything(store) == [said(1), said(2)]
    await wire.cancelling("acquire", store.acquire("t", "me"))
    await eventually(lambda: is_free(store, "t"))
    assert await store.owner("s") == "me"


async def collects_safely(reopen, **environ):
    collector, busy = await reopen(**environ), await reopen(**environ)
    await busy.put(blobs(b"stray", b"wanted again"))
    early = await busy.acquire("early", "me")
    await busy.release(early)
    lease = await busy.acquire("s", "me")
    await busy.put(blobs(b"pinned"))
    async with collector.collecting() as is_pinned:
        doomed = [digest for digest in await collector.blob_sizes() if not is_pinned(digest)]
        assert set(doomed) == set(blobs(b"stray", b"wanted again"))
        assert await busy.missing(blobs(b"wanted again")) == set()
        await busy.release(lease)
        await collector.delete_blobs(doomed)
    await collector.compact()
    kept = {digest: await busy.blob(digest) for digest in await busy.blob_sizes()}
    assert kept == blobs(b"pinned", b"wanted again")
    assert set(await sweep_blobs(collector)) == set(kept)
    await collector.compact()


async def test_gc_spares_what_another_process_asks_after_and_blocks_nobody(reopen):
    await collects_safely(reopen)


async def test_sessions_that_end_together_leave_no_blob_pinned(reopen):
    store = await reopen()
    leases = [await store.acquire(name, "me") for name in "st"]
    await store.put(blobs(b"stray"))
    await asyncio.gather(*map(store.release, leases))
    assert set(await sweep_blobs(await reopen())) == set(blobs(b"stray"))


async def test_blobs_in_a_bucket(postgres, reopen):
    from obstore.store import S3Store

    with s3_server() as keys:
        config = {name.lower(): value for name, value in keys.items()}
        bucket = S3Store("blobs", config=config, client_options={"allow_http": True})

        def objects():
            return [item["path"] for item in bucket.list().collect()]

        with pytest.raises(StoreError, match=r"SignatureDoesNotMatch.*AWS_SECRET_ACCESS_KEY"):
            await reopen(REDEA_BLOBS="s3://blobs/team", **keys | {"AWS_SECRET_ACCESS_KEY": "no"})
        with pytest.raises(UsageError, match="AWS_ENDPOINT_URL is not valid"):
            bare = keys["AWS_ENDPOINT_URL"].removeprefix("http://")
            await reopen(REDEA_BLOBS="s3://blobs/team", **keys | {"AWS_ENDPOINT_URL": bare})
        first = await reopen(REDEA_BLOBS="s3://blobs/team/", **keys)
        with pytest.raises(UsageError, match="keeps its blobs in s3://blobs/team\\."):
            await reopen(REDEA_BLOBS="s3://blobs/other", **keys)
        await collects_safely(reopen, **keys)
        assert objects() == []

        large = blobs(os.urandom(100_000))
        await first.append(await first.acquire("s", "me"), batch(said(1), blobs=large))
        follower, (digest,), (name,) = await reopen(**keys), large, objects()
        assert name.startswith("team/") and await follower.blob(digest) == large[digest]
        assert postgres.sql(reopen.url, "SELECT length(data) < 100 FROM redea.blobs") == [(True,)]
        bucket.delete(name)
        assert await follower.check() == [f"blob {digest}"]
        await follower.put(large)
        assert await follower.check() == [] and objects() == [name]
