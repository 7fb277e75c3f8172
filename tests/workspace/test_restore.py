import asyncio
import itertools
import os
import shutil
import signal
import sqlite3
import tempfile
import traceback
from pathlib import Path
from random import Random

import pytest

from redea.journal.sqlite import SqliteStore
from redea.session.changes import Change, Version
from redea.settings.declare import Settings
from redea.workspace import disk, restore
from redea.workspace.contract import BadRecord, RestoreError
from redea.workspace.held import HeldFiles
from redea.workspace.recording.recorder import Recorder
from redea.workspace.restore import apply, checkout, conflicts
from tests.support.trees import disturb, fill, picture, shell, undone

WRITES = ["write", "fchmod", "chmod", "replace", "unlink", "rmdir", "mkdir", "symlink"]
forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def in_a_child(work):
    """Its exit code, or the negative of the signal that ended it."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        asyncio.run(work())
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def die_at(step):
    count = itertools.count()

    def mortal(call):
        def run(*arguments, **options):
            if next(count) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*arguments, **options)

        return run

    for name in WRITES:
        setattr(os, name, mortal(getattr(os, name)))


@forks
@pytest.mark.parametrize("seed", range(2))
async def test_a_kill_at_any_step_is_finished_by_applying_again(seed, root, blobs, record):
    random = Random(seed)
    shell(root, "mkdir -p x/deep m; echo 1 > x/deep/f; echo 2 > y; ln -s y z; chmod 750 m")
    before, recorder = picture(root), await record()
    shell(root, "rm -r x y z; echo 3 > x; mkdir y z; echo 4 > y/f; chmod 755 m")
    for _ in range(6):
        disturb(root, random)
    after, changes = picture(root), (await recorder.look()).changes
    for step in itertools.count():

        async def rewind(step=step):
            die_at(step)
            await apply(str(root), undone(changes), blobs)

        ended = in_a_child(rewind)
        await apply(str(root), undone(changes), blobs)
        assert picture(root) == before
        await apply(str(root), changes, blobs)
        assert picture(root) == after
        if ended != -signal.SIGKILL:
            break
    assert ended == 0 and step > 10


@pytest.mark.parametrize(
    ("script", "clashing"),
    [
        ("echo mine > d/a", ["d/a"]),
        ("chmod 600 d/a", ["d/a"]),
        ("rm d/a", ["d/a"]),
        ("rm d/a; mkfifo d/a", ["d/a"]),
        ("echo mine > gone", ["gone"]),
        ("touch swap/mine", ["swap"]),
        ("mkdir swap/.git", ["swap"]),
        ("mv d ../outside; ln -s ../outside d", ["d/a", "d/gone"]),
    ],
)
async def test_a_conflict_changes_nothing(script, clashing, root, blobs, record):
    fill(root, {"d/a": "1", "d/gone": "1", "gone": "1", "swap": "1", "z": "1"})
    recorder = await record()
    shell(root, "echo 2 | tee d/a z; rm d/gone gone swap; mkdir swap; touch swap/f")
    changes = undone((await recorder.look()).changes)
    shell(root, script)
    before = picture(root.parent)
    assert conflicts(str(root), changes) == clashing
    with pytest.raises(RestoreError, match="Nothing was changed"):
        await apply(str(root), changes, blobs)
    assert picture(root.parent) == before


@pytest.mark.parametrize("script", ["mv d ../outside; ln -s ../outside d", "echo mine > d/a"])
async def test_a_change_after_the_check_is_not_overwritten(script, root, blobs, monkeypatch):
    fill(root, {"d/a": "1"})
    clear, seen = restore._clear, {}

    def late(plan):
        clear(plan)
        shell(root, script)
        seen.update(picture(root.parent))

    monkeypatch.setattr(restore, "_clear", late)
    with pytest.raises(RestoreError, match="part of the way"):
        await apply(str(root), [Change("d/a", blobs.add(b"1"), blobs.add(b"2"))], blobs)
    assert picture(root.parent) == seen


async def test_an_emptied_blob_harms_only_its_own_record(root, record, tmp_path):
    fill(root, {"a": "1", "b": "2"})
    store = await SqliteStore.open(tmp_path / "store")
    recorder = await record(store)
    fill(root, {"a": "3", "b": "4"})
    b, a = undone((await recorder.look()).changes)
    sql = sqlite3.connect(tmp_path / "store/journal.db", isolation_level=None)
    sql.execute(
        "UPDATE blobs SET data = x'' WHERE digest IN (?, ?)", (b.after.digest, a.before.digest)
    )
    sql.close()
    with pytest.raises(BadRecord, match="'b'"):
        await apply(str(root), [a, b], store)
    assert shell(root, "cat a b") == "34"
    await apply(str(root), [a], store)
    assert shell(root, "cat a b") == "14"
    assert await store.blob(a.before.digest) == b"3"  # stored anew before it was overwritten
    await store.close()


async def test_a_folder_that_someone_removed_is_made_again(root, blobs):
    await apply(str(root), [Change("d/e/a", None, blobs.add(b"1"))], blobs)
    assert (root / "d/e/a").read_text() == "1"


def test_a_files_mode_is_set_with_a_c_library_that_always_follows_links(root, monkeypatch):
    def chmod(*_, **__):
        raise NotImplementedError

    shell(root, "touch a; ln -s a link")
    monkeypatch.setattr(os, "chmod", chmod)
    with disk.opened_folder(str(root), "") as folder:
        disk.chmod(folder, "a", 0o640)
        with pytest.raises(OSError, match="symbolic links"):
            disk.chmod(folder, "link", 0o777)
    assert (root / "a").stat().st_mode & 0o777 == 0o640


async def test_checkout_leaves_out_what_was_not_kept_and_overwrites_nothing(root, blobs):
    tree = {"a": blobs.add(b"1"), "huge": Version("file", "0" * 64, 0o644, kept=False)}
    await checkout(tree, root, blobs)
    assert os.listdir(root) == ["a"]
    with pytest.raises(RestoreError, match="not empty"):
        await checkout({"a": blobs.add(b"2")}, root, blobs)
    assert shell(root, "cat *") == "1"


@forks
def test_shut_files_and_folders_for_a_user_who_is_not_root(blobs):
    top = Path(tempfile.mkdtemp())
    top.chmod(0o777)

    async def work():
        if os.getuid() == 0:
            os.setuid(65534)
        (root := top / "root").mkdir()
        shell(root, "mkdir r shut; echo 1 | tee r/a shut/a; chmod 555 r; chmod 0 shut")
        recorder = Recorder(
            str(root), blobs, top / "cache", Settings(), held=HeldFiles(top / "held"), private=[]
        )
        await recorder.baseline()

        async def after(script):
            shell(root, script)
            noticed = await recorder.changes()
            await blobs.put(noticed.blobs)
            return noticed.changes

        assert [change.path for change in await after("chmod 755 shut")] == ["shut"]
        assert [change.path for change in await after("chmod 0 shut")] == ["shut"]
        await after("chmod 755 shut")
        before = picture(root)
        await apply(str(root), undone(await after("chmod 755 r; rm -r r")), blobs)
        assert picture(root) == before
        await after("true")
        assert conflicts(str(root), undone(await after("echo 2 > r/a"))) == ["r/a"]
        [change] = await after("chmod 0 shut/a")
        assert not change.after.kept
        shell(root, "chmod -R u+rwx .")

    assert in_a_child(work) == 0
    shutil.rmtree(top)
