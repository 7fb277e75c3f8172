"""The store grows with what changed, and shrinks on a disk that has little room."""

import json
import os
import random
import re

import pytest

from redea.journal.sqlite import SqliteStore
from redea.maintenance.collecting import collect
from redea.maintenance.purging import purge_secret
from redea.session.changes import digest_of
from tests.support.cli import bash, say
from tests.support.disks import SmallDisk
from tests.support.stores import batch, recorded, said, unpack_format_1

pytestmark = pytest.mark.slow

MB = 1 << 20


def test_a_log_that_grows_is_stored_and_exported_about_once(redea, other):
    redea.write("job.txt", first := os.urandom(700_000).hex())
    job = "while sleep 0.2; do date +%N >> job.txt; done"
    steps = bash("echo {i} >> job.txt") | {"repeat": 40}
    redea.run([bash(job, background=True), steps, say("Done."), say("Done.")])
    assert len(redea.events("files_changed")) >= 40
    assert (redea.home / "journal.db").stat().st_size < 5 * MB
    redea("gc")
    redea("export", "s", "-o", archive := redea.root / "archive")
    assert archive.stat().st_size < 5 * MB
    other("import", archive, "-C", ".")
    assert other.read("job.txt") == redea.read("job.txt")
    redea("rewind", "s", 4, "--yes", "--include", ".", "--restore-uncertain")
    assert redea.read("job.txt") == first


async def test_a_secret_is_found_across_the_end_of_a_chunk(services):
    store, text = services.store, random.Random(0).randbytes(300_000).hex().encode()
    await recorded(store, "s", 1, text, clean := text[:20] + b"-")
    chunks = [await store.blob(digest) for digest in await store.chunks(digest_of(text))]
    secret = chunks[2][-10:] + chunks[3][:10]
    assert not any(secret in chunk for chunk in chunks)
    report = await purge_secret(services, secret.decode())
    assert (report.blobs, report.left) == (1, []) and await store.blob(digest_of(clean)) == clean
    assert not set(map(digest_of, [text, *chunks])) & (await store.blob_sizes()).keys()


async def test_a_chunk_stays_for_as_long_as_any_version_has_it(services):
    store, shared = services.store, os.urandom(2 * MB)
    await recorded(store, "old", 1, os.urandom(MB) + shared)
    await recorded(store, "new", 2, kept := shared + os.urandom(MB))
    assert list((await collect(services, 3 * MB + MB // 2)).file_records) == ["old"]
    assert await store.blob(digest_of(kept)) == kept and await store.size() < 3 * MB + MB // 2


async def fill_store(home, filling):
    """Add 13 sessions of 3 MB each."""
    store = await SqliteStore.open(home)
    for n in range(13):
        files = {"large files": [3 * MB], "small files": [1900] * 1500, "events": [1]}[filling]
        await recorded(store, f"s{n}", n, *map(os.urandom, files))
        if filling == "events":
            log = (said(seq, os.urandom(900).hex()) for seq in range(3, 1500))
            await store.append(await store.acquire(f"s{n}", "me"), batch(*log, session=f"s{n}"))
    await store.close()
    assert 38 * MB < (home / "journal.db").stat().st_size < 43 * MB


@pytest.mark.parametrize("is_old", [False, True], ids=["format 2", "format 1"])
async def test_a_store_that_fills_most_of_its_disk_is_freed(redea, is_old):
    if is_old:
        unpack_format_1(redea.home)
    await fill_store(redea.home, "large files")
    small = SmallDisk(redea, "60m")
    small("gc", "--quota", "15MB", "--delete-sessions")
    assert small.free > 43 * MB


@pytest.mark.parametrize("filling", ["large files", "small files", "events"])
async def test_so_is_one_on_a_disk_without_a_byte_to_spare(redea, filling):
    await fill_store(redea.home, filling)
    small = SmallDisk(redea, "60m")
    small.fill()
    small("gc", "--quota", "30MB", "--delete-sessions")
    assert small.free > 7 * MB and (small.path / "journal.db").stat().st_size <= 30 * MB
    assert "every record" in small("doctor").stdout
    assert "s12" in [row["id"] for row in json.loads(small("sessions", "--all", "--json").stdout)]


@pytest.mark.parametrize("quota", [9, 30])
async def test_a_store_that_began_in_format_1_needs_only_a_megabyte(redea, quota):
    unpack_format_1(redea.home)
    await fill_store(redea.home, "large files")
    small = SmallDisk(redea, "60m")
    small.fill(leaving=MB)
    small("gc", "--quota", f"{quota}MB")
    assert small.free > (38 - quota) * MB and "every record" in small("doctor").stdout
    small("export", "s12", "-o", redea.root / "archive", "--secrets")
    assert (redea.root / "archive").stat().st_size > 3 * MB


async def test_a_purge_says_how_much_room_it_needs_and_gc_finishes_it(redea):
    await fill_store(redea.home, "large files")
    small = SmallDisk(redea, "100m")
    small.fill()
    refusal = small("purge", "s12", "--yes", status=1).stderr
    small.fill(leaving=small.free + int(re.search(r"Free another (\d+) MB", refusal)[1]) * MB)
    small("gc")
    assert not list(small.path.glob("purges/*"))
