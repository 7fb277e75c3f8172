import asyncio
import contextlib
import json
import os
import sqlite3

import pytest

from redea.journal.sqlite import SqliteStore
from redea.maintenance.blobs import sweep_blobs
from redea.maintenance.collecting import collect
from redea.session.changes import digest_of
from tests.support.cli import bash, call, say, until
from tests.support.stores import recorded

MB = 1 << 20


def gc(redea, *flags):
    return json.loads(redea("gc", "--json", *flags).stdout)


async def test_a_baseline_that_no_event_refers_to_yet_is_safe(services, redea):
    old, new = digest_of(b"old"), digest_of(b"new")
    await services.store.put({old: b"old"})
    needed = await recorded(services.store, "t", 1, b"kept")
    running = await SqliteStore.open(redea.home)
    assert await running.missing([old, new]) == {new}
    await running.put({new: b"new"})
    assert await sweep_blobs(services.store) == {}
    async with services.store.collecting():
        late = asyncio.create_task(running.missing([digest_of(b"late")]))
        await asyncio.sleep(0)
        assert not late.done()
    await late
    await running.close()
    assert set(await sweep_blobs(services.store)) == {old, new}
    assert set(await services.store.blob_sizes()) == needed


async def test_the_quota_takes_the_oldest_idle_records_and_no_conversation(services, redea):
    store, shared = services.store, os.urandom(MB)
    for time, name in enumerate(["running", "old", "newer", "newest"]):
        await recorded(store, name, time, shared, os.urandom(MB))
    await store.acquire("running", "me")
    preview = await collect(services, 4 * MB + MB // 2, dry=True)
    assert list(preview.file_records) == ["old"] and await store.size() > 5 * MB
    assert (await collect(services, 4 * MB + MB // 2)).file_records == preview.file_records
    assert (redea.home / "journal.db").stat().st_size <= 4 * MB + MB // 2
    report = await collect(services, 0)
    assert list(report.file_records) == ["newer", "newest"] and not report.sessions
    assert list((await collect(services, 0, sessions=True)).sessions) == ["old", "newer", "newest"]
    assert [summary.id for summary in await store.sessions()] == ["running"]
    assert await store.blob(digest_of(shared)) == shared


@pytest.mark.parametrize("step", ["delete_blobs", "rewrite", "compact"])
async def test_an_interrupted_clean_up_does_no_harm_and_the_next_finishes(services, redea, step):
    store = services.store
    await recorded(store, "old", 1, os.urandom(MB))
    needed = await recorded(store, "new", 2, b"small")
    litter = [redea.home / "locks/pins-dead", redea.home / "spool/x.new"]
    litter.append(services.paths.copies("/w") / "checkouts/partial/file")
    for path in litter:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(100))
        os.utime(path, (0, 0))
    real = getattr(store, step)

    async def interrupted(*arguments):
        await real(*arguments)
        raise asyncio.CancelledError

    setattr(store, step, interrupted)
    with pytest.raises(asyncio.CancelledError):
        await collect(services, MB // 2)
    delattr(store, step)
    assert await store.check() == []
    assert (await collect(services, MB // 2)).after <= MB // 2
    assert set(await store.blob_sizes()) == needed and not any(path.exists() for path in litter)


def test_a_session_without_its_file_records_says_so_and_goes_on(redea):
    redea.write("big", os.urandom(MB))
    redea.run([bash("rm big"), say("Done."), bash("touch new"), say("Again.")])
    assert "not a size" in redea("gc", "--quota", "much", status=2).stderr
    assert "file records of s" in redea("gc", "--set", "storage.quota=500KB").stdout
    redea("resume", "s", "More.")
    redea.assert_healthy()
    assert "big, whose bytes" in redea("rewind", "s", 4, "--yes").stdout
    assert list(redea.workspace.iterdir()) == []


def test_what_a_crashed_session_needs_is_kept(redea):
    scripts = {
        "Do the task.": [call("task", prompt="Child"), say("Done.")],
        "Child": [bash("echo work > b"), bash("echo so-$((1+1))-far; sleep 300"), bash("cat b")],
    }
    process = redea.start(scripts)
    until(lambda: any(b"so-2-far" in path.read_bytes() for path in redea.home.glob("spool/*")))
    assert gc(redea, "--quota", "0")["file_records"] == {}
    process.kill()
    process.wait()
    assert gc(redea, "--quota", "0")["file_records"] == {}
    redea("resume", "s")
    results = redea.events("tool_result", redea.events("child_spent")[0]["child"])
    assert "so-2-far" in results[1]["text"] and results[2]["text"] == "work"
    gc(redea)
    assert redea.read("b") == "work\n" and not list(redea.home.glob("views/*/checkouts/*/"))


DAMAGE = {
    "an event": "UPDATE events SET body = substr(body, 2) WHERE kind = 'baseline'",
    "a lost event": "DELETE FROM events WHERE kind = 'baseline'",
    "a manifest": "UPDATE blobs SET data = x'00' WHERE digest = :manifest",
    "a lost manifest": "DELETE FROM blobs WHERE digest = :manifest",
    "a list of chunks": "UPDATE chunk_lists SET data = substr(data, 2)",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_what_cannot_be_read_stops_the_sweep_until_it_is_given_up(redea, damage):
    redea.write("big", os.urandom(MB))
    redea.run([bash("touch new"), say("Done."), say("Again.")])
    manifest = redea.events("baseline")[0]["manifest"]
    with contextlib.closing(sqlite3.connect(redea.home / "journal.db")) as sql:
        with sql:
            sql.execute(DAMAGE[damage], {"manifest": manifest})
        before = sql.execute("SELECT digest FROM blobs").fetchall()
        for flags in ([], ["--quota", "0", "--delete-sessions"], ["--dry-run"]):
            assert "--accept-damage" in redea("gc", *flags, status=1).stderr
        assert sql.execute("SELECT digest FROM blobs").fetchall() == before
    assert gc(redea, "--accept-damage")["blob_bytes"] > MB
    redea("gc")
    redea("fork", "s", "--session", "fork")
    redea("gc")
    redea("resume", "s", "More.")


def test_a_damaged_session_can_be_purged(redea):
    redea.run([bash("touch new"), say("Done.")])
    with contextlib.closing(sqlite3.connect(redea.home / "journal.db")) as sql, sql:
        sql.execute(DAMAGE["an event"])
    redea("purge", "s", "--yes")


def test_a_copy_with_unmerged_work_is_not_garbage(redea):
    scripts = {
        "Do the task.": [call("task", prompt="Child"), say("Done.")],
        "Child": [bash("echo work > b"), {"fault": {"status": 401}, "repeat": 9}],
    }
    redea.run(scripts)
    child = redea.events("child_spent")[0]["child"]
    assert not (redea.workspace / "b").exists()
    report = gc(redea, "--quota", "0", "--delete-sessions")
    assert report["unmerged"] == [child] and not (report["sessions"] or report["file_records"])
    assert list(redea.home.glob("views/*/view-*")) and "+work" in redea("diff", child).stdout
    redea("purge", "s", "--yes")
    assert not list(redea.home.glob("views/*/view-*"))
