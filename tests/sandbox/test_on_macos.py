"""What only a Mac can show. It is collected only there, by .github/workflows/macos.yml."""

import os
import shlex
import socket
import subprocess
import sys

from redea.workspace import disk
from tests.support.box import run, running, start, unique_sleep, until
from tests.support.cli import bash, say

PYTHON = os.path.realpath(sys.executable)


def python(code):
    return f"{PYTHON} -Sc {shlex.quote(code)}"


async def test_everyday_programs_work_without_noise(opener, workspace):
    script = """set -e; git init -q .; cat >a.c <<END
int main(void) { return 0; }
END
    cc a.c; ./a.out; git add a.c; git commit -qm one; rm "$(mktemp)"; id -un >/dev/null; ln a.c b"""
    sockets = "from socket import *; s = create_server('s', family=AF_UNIX)"
    async with opener(workspace) as box:
        assert (await box.probe()).confinement == "seatbelt"
        for one in (script, python(f"{sockets}; socket(AF_UNIX).connect('s')")):
            output, end = await run(box, one)
            assert (output, end.status) == ("", 0)


async def test_hidden_and_protected_files_hold_under_any_name(opener, workspace, home, shell):
    shell("git init -q .; mkdir d; echo made-up-secret | tee d/key ~/diary")
    config = (workspace / ".git/config").read_text()
    script = f"""cat d/key D/KEY {home}/diary /System/Volumes/Data{home}/diary
    ln d/key l; cp -c d/key c; mv d e; mv "$PWD" "$TMPDIR/w"; cat l c e/key "$TMPDIR/w/d/key"
    echo x >>.GIT/CONFIG; mv .git g; mkdir .REDEA; echo x >.ENVRC"""
    async with opener(workspace, {"sandbox.hide": ["d/KEY"]}) as box:
        assert "made-up-secret" not in (await run(box, script))[0]
    assert (workspace / ".git/config").read_text() == config
    assert not (workspace / ".redea").exists() and not (workspace / ".envrc").exists()


async def test_other_programs_are_out_of_reach(opener, workspace, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # the whole path would be too long for a socket
    waiting = [PYTHON, "-c", "import sys; sys.stdin.read()"]
    with (
        subprocess.Popen(waiting, stdin=subprocess.PIPE, env={"A": "made-up-secret"}) as other,
        socket.create_server("s", family=socket.AF_UNIX),
    ):
        variables = f"""from ctypes import *
data, size = create_string_buffer(1 << 18), c_size_t(1 << 18)
CDLL(None).sysctl((c_int * 3)(1, 49, {other.pid}), 3, data, byref(size), None, c_size_t(0))
print(b"made-up-secret" in data.raw)"""
        connect = python("from socket import *; socket(AF_UNIX).connect('../s')")
        async with opener(workspace) as box:
            assert (await run(box, python(variables)))[0] == "False\n"
            for script in (f"kill -0 {other.pid}", connect):
                assert "not permitted" in (await run(box, script))[0]


async def test_limits_and_kills_reach_a_child_in_another_session(opener, workspace):
    sleep = unique_sleep()
    child = python(f"import subprocess; subprocess.run({sleep.split()}, start_new_session=True)")
    async with opener(workspace, {"sandbox.memory": "64MB"}) as box:
        process, _ = await start(box, child)
        await until(lambda: running(sleep))
        await process.kill()
        await until(lambda: not running(sleep))
        hog = python("import os, time; x = os.urandom(200_000_000); time.sleep(60)")
        assert (await run(box, hog))[1].ended_by == "memory"


def test_a_file_is_cloned(tmp_path):
    (tmp_path / "a").write_text("x")
    with disk.opened_folder(str(tmp_path), "") as folder:
        assert disk.duplicate(folder, "a", folder, "b", link=False, copy=False)


def test_a_default_run_in_place_and_on_a_copy(redea):
    redea._fork_server = None  # Apple's libraries do not survive a fork
    assert "seatbelt" in redea("doctor", status=None).stdout
    redea.run([bash("echo one > a"), say("Done.")])
    model = redea.serve([bash("echo two >> a"), say("Done.")])
    redea("run", *model, "--session", "t", "--isolate", "Go.")
    assert (redea.workspace / "a").read_text() == "one\n"
    redea("merge", "t")
    assert (redea.workspace / "a").read_text() == "one\ntwo\n"
