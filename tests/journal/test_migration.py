"""A store of the first format becomes one of the second, whatever happens meanwhile."""

import contextlib
import fcntl
import gzip
import itertools
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from redea import mounts
from redea.journal.contract import StoreError
from redea.journal.database import FORMAT
from redea.journal.postgres.store import PostgresStore
from redea.journal.records import pack
from redea.journal.sqlite import SqliteStore
from tests.support.cli import until
from tests.support.disks import SmallDisk
from tests.support.killing import killed
from tests.support.stores import batch, everything, said, unpack_format_1

POSTGRES_1 = Path(__file__).parents[1] / "fixtures/postgres-1.sql.gz"
# The kernel kills this process in the middle of the write that would pass the limit.
OPEN_UP_TO = """
import asyncio, pathlib, resource, signal, sys
from redea.journal.sqlite import SqliteStore

async def main():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
    await (await SqliteStore.open(pathlib.Path(sys.argv[1]))).close()

asyncio.run(main())
"""


def connect(home):
    return contextlib.closing(sqlite3.connect(home / "journal.db", isolation_level=None))


def pragma(home, name):
    with connect(home) as sql:
        return sql.execute(f"PRAGMA {name}").fetchone()[0]


def afresh(home):
    shutil.rmtree(home, ignore_errors=True)
    unpack_format_1(home)


async def contents(home):
    store = await SqliteStore.open(home)
    try:
        assert await store.check() == []
        logs = {x.id: await everything(store, x.id) for x in await store.sessions()}
        return logs, await store.blob_sizes()
    finally:
        await store.close()


async def test_a_kill_at_any_statement_loses_nothing(redea):
    afresh(redea.home)
    whole, formats = await contents(redea.home), set()
    for step in itertools.count(1):
        afresh(redea.home)
        if not killed(redea, step, "sessions"):
            break
        formats.add(pragma(redea.home, "user_version"))
        assert await contents(redea.home) == whole
    assert formats == {1, FORMAT}


@pytest.mark.parametrize("limit", [10_000, 34_000, 40_000, 70_000, 200_000])
async def test_a_kill_in_the_middle_of_a_write_loses_nothing(tmp_path, limit):
    afresh(tmp_path / "home")
    whole = await contents(tmp_path / "home")
    afresh(tmp_path / "home")
    died = subprocess.run([sys.executable, "-c", OPEN_UP_TO, tmp_path / "home", str(limit)])
    assert died.returncode == -signal.SIGXFSZ and await contents(tmp_path / "home") == whole


def test_an_older_process_can_finish_its_session_and_do_no_harm(redea):
    unpack_format_1(redea.home)
    with connect(redea.home) as old:  # its statements are those of the first release
        old.execute("UPDATE sessions SET fence = fence + 1, owner = 'old' WHERE id = 'first'")
        (last,) = old.execute("SELECT max(id) FROM events WHERE id >> 32 = 1").fetchone()
        redea("sessions")
        record = pack("first", said(seq := (last & 0xFFFFFFFF) + 1, "Still here."))
        old.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?)", (1 << 32 | seq, *record[1:]))
        old.execute("INSERT INTO blobs VALUES ('new', x'00')")
        for statement in ("UPDATE sessions SET fence = fence + 1", "DELETE FROM blobs"):
            with pytest.raises(sqlite3.Error, match="a newer redea has upgraded it"):
                old.execute(statement)
        assert json.loads(redea("gc", "--json").stdout)["blobs"] == 1
    assert "Still here." in redea("show", "first").stdout


@pytest.mark.system
async def test_so_can_one_on_postgres(postgres, tmp_path):
    url = postgres.new_database()
    postgres.sql(url, gzip.decompress(POSTGRES_1.read_bytes()))
    postgres.sql(url, "SELECT redea.acquire('first', 7, 1, 'old')")
    store = await PostgresStore.open(url, tmp_path, {})
    postgres.sql(url, "SELECT redea.fenced(id, 7, fence) FROM redea.sessions WHERE id = 'first'")
    for statement in ("acquire('fork', 7, 2, 'old')", "drop_blobs(1, '{a}')"):
        with pytest.raises(psycopg.Error, match="a newer redea has upgraded it"):
            postgres.sql(url, f"SELECT redea.{statement}")
    await store.close()


@pytest.mark.system
@pytest.mark.parametrize("server_too", [False, True])
def test_a_kill_in_the_middle_of_a_postgres_migration_loses_nothing(redea, postgres, server_too):
    url = redea.env["REDEA_STORE"] = postgres.new_database()
    postgres.sql(url, gzip.decompress(POSTGRES_1.read_bytes()))
    with contextlib.closing(psycopg.connect(url)) as blocker:
        blocker.execute("LOCK redea.events")  # the migration makes its tables, and then waits
        process = redea.spawn("sessions")
        until(lambda: postgres.sql(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        process.kill()
        process.wait()
        if server_too:
            postgres.restart("immediate")
    assert "every record of 4 sessions matches" in redea("doctor", status=None).stdout
    assert postgres.sql(url, "SELECT max(number) FROM redea.formats") == [(FORMAT,)]


async def test_this_release_stops_in_the_same_way_for_a_later_format(tmp_path):
    store = await SqliteStore.open(tmp_path)
    lease = await store.acquire("s", "me")
    with connect(tmp_path) as sql:
        sql.execute("PRAGMA user_version = 99")
    await store.append(lease, batch(said(1)))
    with pytest.raises(StoreError, match="Upgrade redea"):
        await store.acquire("t", "me")
    await store.close()


def test_on_a_read_only_disk_it_is_read_as_it_is(redea):
    unpack_format_1(redea.home)
    small = SmallDisk(redea, "5m")
    small.make_read_only()
    assert len(json.loads(small("sessions", "--all", "--json").stdout)) == 4
    assert "+two" in small("diff", "first").stdout
    small("export", "first", "-o", redea.root / "archive")
    assert "writable disk" in small("compact", "first", status=1).stderr


def test_a_read_only_copy_keeps_the_commits_in_its_write_ahead_log(redea, tmp_path):
    unpack_format_1(tmp_path / "live")
    with connect(tmp_path / "live") as sql:
        record = pack("new", said(1, "Only in the log."))
        sql.execute("INSERT INTO sessions VALUES (9, 'new', 1, '')")
        sql.execute("INSERT INTO events VALUES (?, ?, ?, ?, ?)", (9 << 32 | 1, *record[1:]))
        shutil.copytree(tmp_path / "live", redea.home, ignore=shutil.ignore_patterns("*-shm"))
    small = SmallDisk(redea, "5m")
    small.make_read_only()
    assert "Only in the log." in small("show", "new").stdout


def test_on_a_full_disk_it_says_how_much_it_needs(redea):
    unpack_format_1(redea.home)
    small = SmallDisk(redea, "5m")
    small.fill()
    assert "1 MB" in small("sessions", status=1).stderr
    small.fill(leaving=48 << 10)  # enough to read, but not to migrate
    assert "+two" in small("diff", "first").stdout
    assert "1 MB" in small("compact", "first", status=1).stderr
    small.fill(leaving=1 << 20)
    small("gc")
    assert (small.path / "journal.db").read_bytes()[63] == FORMAT  # its `user_version`


@pytest.mark.parametrize("is_new", [True, False])
async def test_a_network_disk_gets_no_write_ahead_log(tmp_path, monkeypatch, is_new):
    home, device = tmp_path / "home", tmp_path.stat().st_dev
    mount = f"1 0 {os.major(device)}:{os.minor(device)} / /home rw shared:1 - nfs4 host:/ rw\n"
    (tmp_path / "mounts").write_text(mount)
    if not is_new:
        unpack_format_1(home)
    with monkeypatch.context() as patch:
        patch.setattr(mounts, "_MOUNTS", tmp_path / "mounts")
        store = await SqliteStore.open(home)
        await store.append(await store.acquire("s", "me"), batch(said(1)))
        await store.compact(erase=True)
        assert not list(home.glob("*-wal"))
        await store.close()
    assert (await contents(home))[0]["s"] == [said(1)]  # as on the machine that serves the disk
    assert pragma(home, "journal_mode") != "wal"


async def test_no_checkpoint_can_meet_another_connections_write(tmp_path):
    """That meeting is what loses commits before SQLite 3.51.3."""
    store, unlocked = await SqliteStore.open(tmp_path), []
    folder = os.open(tmp_path, os.O_RDONLY)

    def on_statement(statement):
        if statement.startswith(("COMMIT", "VACUUM", "PRAGMA wal_check", "PRAGMA incremental")):
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(folder, fcntl.LOCK_UN)
                unlocked.append(statement)

    store._db._sql.set_trace_callback(on_statement)
    lease = await store.acquire("s", "me")
    await store.append(lease, batch(said(1)))
    await store.put_stream([os.urandom(1 << 20)])
    await store.sessions()
    await store.remove(lease)
    await store.delete_blobs(await store.blob_sizes())
    await store.compact(erase=True)
    await store.close()
    os.close(folder)
    assert unlocked == []
