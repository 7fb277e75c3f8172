"""Other machines change a shared file system with no event in this kernel."""

import os
import subprocess
from pathlib import Path

import pytest

from redea import mounts


@pytest.fixture(params=["root", "root/below"])
def mounted(request, tmp_path):
    """A folder as a mount namespace sees it. Its `disk/shared` is also at, or below, its `root`."""
    script = (
        "mkdir -p disk root/below; mount -t tmpfs none disk; mkdir disk/shared; "
        f"mount --bind disk/shared {request.param}; echo; exec cat"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-ec", script], cwd=tmp_path, **pipes) as holder:
        assert holder.stdout.readline() == b"\n"
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


@pytest.fixture
def root(mounted):
    return mounted / "root"


@pytest.mark.parametrize("kind", ["gfs2", "fuse.sshfs"])
async def test_a_change_with_no_event_is_recorded(mounted, record, tmp_path, monkeypatch, kind):
    device = (mounted / "disk").stat().st_dev
    table = tmp_path / "mounts"
    table.write_text(f"1 0 {os.major(device)}:{os.minor(device)} / /x rw - {kind} host rw\n")
    monkeypatch.setattr(mounts, "_MOUNTS", table)
    (file := mounted / "disk/shared/a").write_text("one")
    recorder = await record()
    await recorder.look()
    os.link(file, unwatched := mounted / "disk/other-name")
    unwatched.write_text("three")
    assert [Path(change.path).name for change in (await recorder.look()).changes] == ["a"]
