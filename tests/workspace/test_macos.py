"""Recording and copying as on macOS. On Linux, watchdog takes its events from inotify."""

import os
import sys
import threading
from random import Random

import pytest
from watchdog.events import EventsLostEvent

from redea.workspace import disk
from redea.workspace.copies.copying import copy_paths
from redea.workspace.manifests import amend
from redea.workspace.recording import fsevents, recorder, scanner
from redea.workspace.restore import apply
from tests.support import trees
from tests.support.trees import disturb, fill, picture, shell, undone


@pytest.fixture
def watchers(monkeypatch):
    made = []
    monkeypatch.setattr(fsevents, "MIN_FOLDERS", 0)
    monkeypatch.setattr(fsevents, "WAIT_SECONDS", 5)
    monkeypatch.setattr(
        recorder,
        "open_watcher",
        lambda root: made.append(fsevents.FSEventsWatcher(root)) or made[-1],
    )
    return made


async def changed(made):
    return [change.path for change in (await made.look()).changes]


async def test_events_add_up_to_the_tree(watchers, root, blobs, record, tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "NAMES", ["a", "b", "d d", "new\nline"])  # APFS takes only UTF-8
    random = Random(1)
    fill(tmp_path, {"outside/a": "not ours"})
    made = await record()
    manifest, log = await made.baseline(), []
    for _ in range(20):
        for _ in range(random.choice([1, 3])):
            disturb(root, random)
        log += (await made.look()).changes
        fresh = await record()
        assert await amend(blobs, manifest, log) == await fresh.baseline()
        await fresh.close()


async def test_late_lost_and_missing_events_lose_no_change(watchers, root, record, monkeypatch):
    fill(root, {"d/a": "1", ".git/HEAD": ""})
    made = await record()
    (watcher,) = watchers
    assert await changed(made) == []
    fill(root, {"d/a": "2"})
    assert any("d/a" in (watcher.drain() or ()) for _ in range(3))  # so it is not only scanning
    deliver = watcher.dispatch

    def late(event):
        threading.Event().wait(0.005)
        deliver(event)

    def overflowing(event):
        deliver(event if ".git" in event.src_path else EventsLostEvent(str(root)))

    for name, dispatch in (("late", late), ("lost", overflowing), ("missing", lambda event: None)):
        monkeypatch.setattr(fsevents, "WAIT_SECONDS", 0.01 if name == "missing" else 5)
        watcher.dispatch = dispatch
        fill(root, {f"d/{name}": "1"})
        assert f"d/{name}" in await changed(made)
    assert os.listdir(root / ".git") == ["HEAD"]


async def test_a_rename_to_another_case_is_rewound(watchers, root, blobs, record, monkeypatch):
    def lstat_as_on_apfs(folder, name, lstat=disk.lstat):
        return lstat(
            folder, next((x for x in os.listdir(folder) if x.lower() == name.lower()), name)
        )

    monkeypatch.setattr(scanner, "_IGNORES_CASE", True)
    monkeypatch.setattr(disk, "lstat", lstat_as_on_apfs)
    fill(root, {"readme": "text"})
    before, made = picture(root), await record()
    shell(root, "mv readme README")
    changes = (await made.look()).changes
    assert {c.path: bool(c.after) for c in changes} == {"readme": False, "README": True}
    monkeypatch.undo()
    await apply(str(root), undone(changes), blobs)
    assert picture(root) == before


async def test_copies_are_clones_where_that_works(root, tmp_path, monkeypatch):
    cloned, real = [], disk.call_libc

    def call_libc(function, source, folder, name, flags):
        if name == b"refused":
            raise OSError(45, "Operation not supported")
        cloned.append((function, name))
        if sys.platform == "darwin":
            return real(function, source, folder, name, flags)
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=folder), "wb") as new:
            return new.write(os.pread(source, 99, 0))

    monkeypatch.setattr(disk, "_CAN_CLONE_AS", True)
    monkeypatch.setattr(disk, "call_libc", call_libc)
    shell(root, "echo 1 > run; chmod 750 run; echo 2 > refused; mkdir ../copy")
    await copy_paths(str(root), str(tmp_path / "copy"))
    assert cloned == [("fclonefileat", b"run")]
    assert picture(tmp_path / "copy") == picture(root)
