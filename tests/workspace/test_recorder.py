import asyncio
import mmap
import os
import shutil
import time
from pathlib import Path
from random import Random

import pytest

from redea.errors import RedeaError
from redea.journal.sqlite import SqliteStore
from redea.workspace import disk
from redea.workspace.contract import RecordingError, RestoreError, ScanResult, Unrecordable
from redea.workspace.manifests import amend, load_tree, reachable
from redea.workspace.recording import index
from redea.workspace.restore import apply, checkout, conflicts, current_version
from tests.support.trees import disturb, fill, picture, shell, undone

pytestmark = pytest.mark.usefixtures("either_way")


def paths(changes):
    return [change.path for change in changes]


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that were read."""
    names, content = [], disk.read_content
    monkeypatch.setattr(disk, "read_content", lambda *a: names.append(a[1]) or content(*a))
    return names


@pytest.mark.parametrize("seed", range(10))
async def test_any_moment_comes_back_byte_for_byte(seed, root, blobs, record, tmp_path):
    random = Random(seed)
    fill(tmp_path, {"outside/a": "not ours"})
    for _ in range(20):
        disturb(root, random)
    recorder = await record()
    manifest, log, moments = await recorder.baseline(), [], [(0, picture(root))]
    for _ in range(25):
        if random.random() < 0.25:
            at, then = random.choice(moments)
            assert await apply(str(root), undone(log[at:]), blobs) == []
            assert picture(root) == then
        else:
            for _ in range(random.choice([1, 1, 3, 10])):
                disturb(root, random)
        noticed = await recorder.look()
        assert not noticed.ignored and not noticed.adopted
        log += noticed.changes
        moments.append((len(log), picture(root)))
    manifest = await amend(blobs, manifest, log)
    assert manifest == await (await record()).baseline()
    await checkout(await load_tree(blobs, manifest), tmp_path / "copy", blobs)
    assert picture(tmp_path / "copy") == picture(root)
    assert list(picture(tmp_path / "outside")) == ["a"]


async def test_a_file_that_the_shell_deleted_is_back_with_its_mode(root, record, tmp_path):
    shell(root, "mkdir bin empty; echo x > bin/run; chmod 755 bin/run")
    before, store = picture(root), await SqliteStore.open(tmp_path / "store")
    recorder = await record(store)
    shell(root, "rm -r bin empty")
    noticed = await recorder.look()
    assert paths(noticed.changes) == ["bin", "bin/run", "empty"]
    await apply(str(root), undone(noticed.changes), store)
    assert picture(root) == before
    await store.close()


async def test_rewinding_one_session_keeps_the_work_of_another(root, blobs, record):
    fill(root, {"mine": "1", "theirs": "1"})
    one, two = await record(), await record()
    fill(root, {"mine": "2", "new/mine": "2"})
    mine = (await one.look()).changes
    await two.look()
    fill(root, {"theirs": "2", "new/theirs": "2"})
    assert await apply(str(root), undone(mine), blobs) == ["new"]
    assert {path: data for path, (_, data) in picture(root).items()} == {
        "mine": b"1",
        "theirs": b"2",
        "new": None,
        "new/theirs": b"2",
    }


async def test_touching_or_rewriting_the_same_bytes_is_no_change(root, record):
    fill(root, {"a": "1", "d/b": "2"})
    recorder = await record()
    shell(root, "touch a d; printf 2 > d/b; mkdir x; rmdir x; mkfifo pipe")
    assert await recorder.look() == ScanResult()


async def test_a_change_of_the_same_size_within_one_tick_is_caught(root, record, monkeypatch):
    fill(root, {"a": "00"})
    frozen, lstat = os.lstat(root / "a"), disk.lstat
    monkeypatch.setattr(disk, "lstat", lambda *a: frozen if a[1] == "a" else lstat(*a))
    monkeypatch.setattr(index.time, "time_ns", lambda: frozen.st_ctime_ns)
    recorder = await record()
    fill(root, {"a": "01"})
    assert paths((await recorder.look()).changes) == ["a"]
    assert await (await record()).baseline() != await recorder.baseline()


async def test_a_write_through_a_mapping_is_caught_once_it_ends(root, record):
    fill(root, {"a": "before"})
    with open(root / "a", "r+b") as file:
        mapping = mmap.mmap(file.fileno(), 0)
    recorder = await record()
    mapping[:] = b"after!"
    mapping.close()
    assert list((await recorder.look()).blobs.values()) == [b"after!"]


async def test_a_write_through_a_hard_link_changes_every_name(root, record):
    shell(root, "mkdir d; echo 1 > a; echo 1 > b; ln a ../elsewhere")
    recorder = await record()
    shell(root, "echo 2 >> ../elsewhere")
    assert paths((await recorder.look()).changes) == ["a"]
    shell(root, "ln b d/c; echo 2 >> d/c")
    assert paths((await recorder.look()).changes) == ["b", "d/c"]
    shell(root, "echo 3 >> b")
    assert paths((await recorder.look()).changes) == ["b", "d/c"]


async def test_an_overflowing_queue_loses_nothing(root, record):
    fill(root, {"a": "", "b": "", "d/late": "1"})
    recorder = await record()
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) // 2 + 1):
        os.utime(root / "a")
        os.utime(root / "b")
    fill(root, {"d/late": "2", "e/new": "1"})
    assert paths((await recorder.look()).changes) == ["d/late", "e", "e/new"]
    fill(root, {"e/new": "2"})
    assert paths((await recorder.look()).changes) == ["e/new"]


async def test_running_out_of_watches_loses_nothing(root, record, monkeypatch):
    recorder = await record()

    def refuse(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(disk, "call_libc", refuse)
    for text in "12":
        fill(root, {"d/a": text})
        assert "d/a" in paths((await recorder.look()).changes)


async def test_links_git_and_private_folders_are_never_entered(root, blobs, record, tmp_path):
    fill(tmp_path, {"outside/key": "secret", "root/home/journal": "secret", "root/d/a": "1"})
    fill(root, {".git/HEAD": "secret", "module/.git": "secret", "x/.GIT/config": "secret"})
    shell(root, "ln -s ../outside out; ln -s ../outside/key .gitignore")
    recorder = await record(private=[str(root / "home")])
    tree = await load_tree(blobs, await recorder.baseline())
    assert sorted(tree) == [".gitignore", "d", "d/a", "module", "out", "x"]
    shell(root, "rm -r d; ln -s ../outside d; echo > .git/HEAD; echo > home/journal")
    noticed = await recorder.look(also=["d/key", "../outside/key", ".git/HEAD", "home/journal"])
    assert paths(noticed.changes) == ["d", "d/a"]
    assert not noticed.ignored and b"secret" not in blobs.held.values()


async def test_a_folder_swapped_for_a_link_midway_is_not_followed(
    root, blobs, record, tmp_path, monkeypatch
):
    fill(tmp_path, {"outside/e/a": "secret", "root/d/e/a": "1"})
    lstat = disk.lstat

    def swapping(folder, name):
        info = lstat(folder, name)
        if name == "e" and not (root / "d").is_symlink():
            shell(root, "mv d ../moved; ln -s ../outside d")
        return info

    monkeypatch.setattr(disk, "lstat", swapping)
    await (await record()).look()
    assert (root / "d").is_symlink() and b"secret" not in blobs.held.values()


async def test_recording_only_reads_a_repository_with_a_submodule(root, record, tmp_path):
    git = "git -c user.name=n -c user.email=e -c protocol.file.allow=always"
    shell(tmp_path, f"git init -q inner; cd inner; touch a; git add a; {git} commit -qm a")
    shell(root, f"git init -q; {git} submodule -q add ../inner module")
    times = "find . -printf '%p %C@\\n'"
    before = shell(root, times)
    await (await record()).look()
    assert shell(root, times) == before


async def test_a_second_session_reads_only_what_changed(root, blobs, record, reads):
    fill(root, {f"d{n % 3}/f{n}": str(n) for n in range(300)})
    time.sleep(0.06)
    await record()
    fill(root, {"d0/f0": "changed"})
    reads.clear()
    held = len(blobs.held)
    await record()
    assert reads == ["f0"]
    assert len(blobs.held) - held < 12


@pytest.mark.parametrize(
    "change",
    ["rm d0/f0", "rm -r d1", "mv d1 d4", "chmod 700 d2", "echo f3 > .gitignore", "ln d0/f0 link"],
)
async def test_a_second_session_finds_what_a_first_one_would(change, root, record, tmp_path):
    fill(root, {f"d{n % 3}/f{n}": str(n) for n in range(30)})
    time.sleep(0.06)
    before = await (await record()).baseline()
    shell(root, change)
    after = await (await record()).baseline()
    shell(tmp_path, "rm -r cache")
    assert before != after == await (await record()).baseline()


@pytest.mark.parametrize("name", ["stat", "shelves"])
@pytest.mark.parametrize("harm", ["lost blobs", "cut", "flipped", "a folder"])
async def test_the_cache_is_never_needed(harm, name, root, blobs, record, tmp_path):
    fill(root, {f"d{n % 3}/f{n}": str(n) for n in range(30)})
    time.sleep(0.06)
    manifest, cache = await (await record()).baseline(), tmp_path / "cache" / name
    data = cache.read_bytes()
    if harm == "lost blobs":
        blobs.held.clear()
    elif harm == "a folder":
        shell(tmp_path, f"rm cache/{name}; mkdir cache/{name}")
    else:
        cache.write_bytes(data[:200] + (b"\xff" * 30 + data[230:]) * (harm == "flipped"))
    for recorder in await asyncio.gather(record(), record()):
        assert await recorder.baseline() == manifest
    assert not await blobs.missing(await reachable(blobs, manifest))


async def test_an_oversized_file_is_listed_but_never_restored_or_deleted(root, blobs, record):
    recorder = await record(max_file_mb=1)
    shell(root, "truncate -s 20G huge; truncate -s 1M fits")
    fits, huge = (await recorder.look()).changes
    assert fits.after.kept and not huge.after.kept
    assert current_version(str(root), "huge") == huge.after
    assert conflicts(str(root), undone([huge])) == []
    with pytest.raises(RestoreError, match=r"'huge'.*recording\.max_file_mb"):
        await apply(str(root), undone([fits, huge]), blobs)
    assert sorted(os.listdir(root)) == ["fits", "huge"]


@pytest.mark.parametrize("limit", [{"max_files": 3}, {"enabled": False}])
async def test_past_a_limit_nothing_is_read_or_stored(limit, root, blobs, record, reads):
    shell(root, "truncate -s 1M a b c d")
    with pytest.raises(Unrecordable, match=f"recording.{next(iter(limit))}"):
        await record(**limit)
    assert not reads and not blobs.held


async def test_the_limits_count_what_is_there_now(root, record):
    recorder = await record(max_files=4, max_total_mb=2)
    for _ in range(5):
        shell(root, "mkdir d; truncate -s 1M d/a d/b")
        await recorder.look()
        shell(root, "rm -r d")
        await recorder.look()
    shell(root, "touch a b c d e")
    with pytest.raises(Unrecordable, match=r"\.gitignore"):
        await recorder.look()


async def test_files_that_git_tracks_do_not_count_against_the_limit(root, record):
    shell(root, "touch a b c d e; git init -q; git add a b c")
    await record(max_files=2)
    shell(root, "touch f")
    with pytest.raises(Unrecordable):
        await record(max_files=2)


async def test_adding_a_file_costs_the_same_in_a_full_folder(root, record, monkeypatch, either_way):
    fill(root, {f"d/{inner}f{n}": "" for n in range(100) for inner in ("", "e/")})
    recorder, looked_at, lstat = await record(), [], disk.lstat
    monkeypatch.setattr(disk, "lstat", lambda *a: looked_at.append(a[1]) or lstat(*a))
    shell(root, "touch d/new d; chmod u+w d")
    assert paths((await recorder.look()).changes) == ["d/new"]
    assert sorted(looked_at) == ["d", "new"] or either_way == "scanning"


async def test_a_failure_is_raised_until_a_new_baseline(root, blobs, record, monkeypatch):
    recorder = await record()

    async def full(contents):
        raise RedeaError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(blobs, "put", full)
        fill(root, {"a": bytes(1 << 20)})
        for _ in range(2):
            with pytest.raises(RecordingError, match="disk is full"):
                await recorder.changes()
    assert list(await load_tree(blobs, await recorder.baseline())) == ["a"]
    assert await recorder.look() == ScanResult()


async def test_a_workspace_that_is_replaced_or_removed(root, record):
    fill(root, {"a": "1"})
    recorder = await record()
    shell(root.parent, "mv root old; mkdir root; touch root/b")
    assert paths((await recorder.look()).changes) == ["a", "b"]
    shutil.rmtree(root)
    with pytest.raises(RecordingError, match="No such file"):
        await recorder.look()


async def test_a_cancelled_look_is_reported_by_the_next(root, record):
    recorder = await record()
    fill(root, {f"f{n}": str(n) for n in range(300)})
    look = asyncio.create_task(recorder.changes())
    await asyncio.sleep(0)
    look.cancel()
    assert len((await recorder.look()).changes) == 300
    assert look.cancelled()


async def test_closing_leaves_nothing_open(root, record):
    fill(root, {f"d{n}/f": str(n) for n in range(300)})
    before = os.listdir("/proc/self/fd")
    await (await record()).close()
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize("seed", range(3))
async def test_a_job_that_writes_during_the_baseline_and_looks_is_caught_up_with(
    seed, root, blobs, record
):
    random = Random(seed)

    def write():
        for _ in range(300):
            disturb(root, random)

    job = asyncio.create_task(asyncio.to_thread(write))
    recorder = await record()
    tree = await load_tree(blobs, await recorder.baseline())
    finished = False
    while not finished:
        finished = job.done()
        await asyncio.sleep(0.001)
        noticed = await recorder.look()
        for change in (*noticed.adopted, *noticed.changes):
            assert tree.pop(change.path, None) == change.before
            tree.update({change.path: change.after} if change.after else {})
    await job
    assert tree == await load_tree(blobs, await (await record()).baseline())
