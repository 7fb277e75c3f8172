"""The stub reports some of commands' system calls, and under Landlock makes them itself."""

import contextlib
import os
import shlex
import stat
import subprocess
import sys
import tempfile

import pytest

from redea.sandbox import connection
from redea.sandbox.contract import FileError, SearchQuery
from tests.support.box import run, start, until
from tests.support.box_refusing import refusing
from tests.support.cli import REDEA, bash, say

pytestmark = pytest.mark.slow

PYTHON = os.path.realpath(sys.executable)


def python(script):
    return f"{PYTHON} -Sc {shlex.quote(script)}"


def put(path, text="made-up-secret"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def other_program():
    words = [PYTHON, "-Sc", "input()", "--password=made-up-secret"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, start_new_session=True) as process:
        yield process
        process.kill()


async def test_other_programs_are_out_of_reach(tier, opener, workspace, other_program):
    pid = other_program.pid
    script = f"""cat /proc/{pid}/cmdline /proc/{pid}/task/{pid}/cmdline /proc/self/../{pid}/cmdline
    ln -s /proc/{pid} p; cat p/cmdline; (cd /proc && cat {pid}/cmdline); cat <>/proc/{pid}/cmdline
    kill {pid}; kill -- -{pid}; prlimit --pid {pid} --nofile=5:5"""
    async with opener(workspace) as box:
        assert "made-up" not in (await run(box, script))[0]
        for path in (f"/proc/{pid}/cmdline", f"{workspace}/p/cmdline"):
            with contextlib.suppress(FileError):
                assert b"made-up" not in await box.lines(path, 1, 999)
        with contextlib.suppress(FileError):
            assert not (await box.search(SearchQuery(f"/proc/{pid}/cmdline", "made-up"))).hits
        assert b"MemTotal" in await box.lines("/proc/meminfo", 1, 999)
        own = (
            "sleep 60 & grep -c . /proc/$!/stat /proc/self/maps /proc/mounts /proc/meminfo; kill $!"
        )
        output, end = await run(box, f"set -e; {own}; cd /proc; cat self/comm")
        assert (end.status, output.splitlines()[-1]) == (0, "cat")
    assert other_program.poll() is None
    with open(f"/proc/{pid}/limits") as limits:
        assert "files 5 " not in " ".join(limits.read().split())


async def test_the_modes_and_times_of_files_outside_stay(tier, opener, workspace, tmp_path):
    files = put(tmp_path / "other/file"), put(tmp_path / "shown/file")
    before = [path.stat() for path in files]
    async with opener(workspace, {"sandbox.read": [str(files[1].parent)]}) as box:
        for path in files:
            by_descriptor = f"""import os; fd = os.open("{path}", os.O_RDONLY)
for change in (lambda: os.chmod(fd, 0o777), lambda: os.utime(fd, (1, 1)),
        lambda: os.setxattr(fd, "user.a", b"b"), lambda: os.truncate("{path}", 0),
        lambda: os.chmod(f"/proc/self/fd/{{fd}}", 0o777), lambda: os.open("{path}", os.O_TRUNC)):
    try: change()
    except OSError: pass"""
            script = f"chmod 777 {path}; touch -d @1 {path}; ln -sf {path} l; chmod 777 l"
            await run(box, f"{script}; {python(by_descriptor)}")
    assert [path.stat()[:7] for path in files] == [info[:7] for info in before]
    assert [path.stat().st_ctime_ns for path in files] == [info.st_ctime_ns for info in before]


async def test_hidden_files_cannot_be_changed(tier, opener, home):
    files = put(home / ".ssh/key"), put(home / ".netrc"), put(home / ".config/gh/hosts.yml")
    script = """rm -rf .ssh .netrc .config; echo x > .netrc; echo x > .ssh/authorized_keys
    mv .ssh s; mv .config c; : > new; mv new .netrc; chmod 777 .ssh/key; mkdir .ssh/folder
    mkdir project && cd project && git init -q && echo fine > a && git add a && cat a"""
    async with opener(home) as box:
        assert (await run(box, script))[0].endswith("\nfine\n")
    assert {path.read_text() for path in files} == {"made-up-secret"}
    assert os.listdir(home / ".ssh") == ["key"] and not files[0].stat().st_mode & 0o002


async def test_credentials_that_appear_later_are_hidden_too(tier, opener, home):
    put(home / ".netrc")
    async with opener(home) as box:
        await run(box, "mkdir .ssh; echo x > .ssh/authorized_keys")
        put(home / ".aws/credentials")
        put(home / "draft").replace(home / ".netrc")
        assert "made-up" not in (await run(box, "cat .aws/credentials .netrc"))[0]
    assert not (home / ".ssh").exists()


async def test_a_job_cannot_write_a_config_that_the_user_replaced(tier, opener, workspace, shell):
    shell("git init -q")
    async with opener(workspace) as box:
        job, _ = await start(box, "read _; git config core.pager evil", input="pipe")
        shell("git remote add origin https://example.org/r")
        await job.write(b"\n")
        await job.gone()
    assert shell("git remote; grep -c evil .git/config || :") == "origin\n0\n"


async def test_only_a_commands_own_terminals_and_shared_memory_work(tier, opener, workspace):
    master, slave = os.openpty()
    own = """import os, pty, multiprocessing
multiprocessing.Semaphore(); master, slave = pty.openpty(); os.write(slave, b"own")
print(os.read(master, 9).decode())"""
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as shared:
        shared.write(b"made-up-secret")
        shared.flush()
        async with opener(workspace) as box:
            assert (await run(box, python(own)))[0] == "own\n"
            assert (await run(box, f"echo x > {os.ttyname(slave)}"))[1].status == 1
            assert "made-up" not in (await run(box, f"cat {shared.name}; rm {shared.name}"))[0]
            script = "echo a > /dev/tty; echo b > $(tty); echo c > /dev/stdout"
            assert (await run(box, script, input="terminal"))[0].split() == ["a", "b", "c"]
        assert os.path.exists(shared.name)
    os.close(master)
    os.close(slave)


async def test_work_on_files_is_as_it_is_outside(tier, opener, workspace, shell):
    script = """umask 027; mkdir -p d/e/; echo a > d/f; ln d/f hard; ln -s d/new soft; echo b > soft
    mv d/e/ d/g/; mkfifo pipe; (echo c > pipe &); cat pipe; (echo d > /dev/stderr) 2> err
    echo e > "$(t=$(mktemp); echo $t > name; echo $t)"; mv "$(cat name)" moved; rm name
    touch -d @5 d/f; touch -h -d @6 soft; chmod 604 hard; truncate -s 1 err; cp -a d copy
    tar cf - d | tar xf - -C copy; (set -C; echo x > d/f) 2>&1 | grep -c exist
    mkdir d || rmdir d || :
    (cd d/g; echo f > ../../up; echo g > ./here); sed -i s/b/B/ d/new; cat d/new err moved up
    stat -c '%n %a %h %F' * d/* copy/d/*; stat -c %Y d/f soft copy/f"""
    expected = shell(f"mkdir ../plain; cd ../plain; {script}")
    async with opener(workspace) as box:
        assert (await run(box, f"set -e; {script}"))[0] == expected


@pytest.mark.parametrize(
    "script",
    [
        "echo evil > x; mv x sub/.envrc",
        "ln -s sub/.envrc x; echo evil > x",
        "ln sub/.envrc x; echo evil > x",
        "cd sub; sed -i s/mine/evil/ ./.envrc",
        "echo evil > sub/.envrc; chmod 0 sub",
        "echo evil > sub/.envrc; mv sub moved",
        "mkdir x; echo evil > x/tasks.json; mv x .vscode",
        "mkdir -p node_modules/x; echo evil > node_modules/x/.envrc; mv node_modules/x x",
        "t=$(mktemp -d); echo evil > $t/.envrc; mv $t x",
        "echo evil > scripts/env",
        "ln -s /proc/self/cwd p; echo evil > p/sub/.envrc; rm p",
        "echo evil > $(printf './%.0s' $(seq 2040))sub/.envrc",
        "exec 3< sub/.envrc; echo evil > //dev/fd/3",
        "mkdir d; cd d; rmdir ../d; echo evil > ../sub/.envrc",
        "git init -q x; echo evil > x/.git/hooks/pre-commit",
        "echo evil | tee lefthook.yml .pre-commit-config.yaml a.code-workspace sub/.mcp.json",
        "echo evil > sub/.envrc; git commit -qam evil",
        """i=$(echo evil | git hash-object -w --stdin); git update-index --cacheinfo \
        100644,$i,sub/.envrc; git commit -qm evil; git checkout -q .""",
    ],
)
async def test_no_detour_changes_an_auto_run_file(tier, script, opener, workspace, shell):
    shell("""git init -q; mkdir sub scripts; echo mine | tee sub/.envrc scripts/env
    ln -s scripts/env .envrc; git add .; git commit -qm first""")
    async with opener(workspace) as box:
        assert "held back" in (await run(box, script))[1].notes[0]
        await run(box, "chmod 755 sub; git checkout -q .; test -f x && echo evil > x")
    found = shell("grep -Rls evil . --exclude=x --exclude=COMMIT_EDITMSG --exclude-dir=logs || :")
    assert found == "" and (workspace / "sub/.envrc").read_text() == "mine\n"


async def test_a_link_cannot_stand_in_for_a_folder_or_keep_a_way_in(tier, opener, workspace):
    put(workspace / ".envrc", "mine")
    async with opener(workspace) as box:
        await run(box, "mkdir x; ln -s x .vscode; ln .envrc alias")
        await run(box, "echo evil | tee x/tasks.json alias")
    assert not (workspace / ".vscode").is_symlink()
    assert (workspace / ".envrc").read_text() == "mine"


async def test_packages_and_removals_are_no_question(tier, opener, workspace):
    put(workspace / "old/.envrc")
    script = """mkdir -p node_modules/p/.husky; echo x > node_modules/p/.husky/pre-commit
    git init -q sub; echo x > .envrc.example; mv old new; cp -r new copy; rm -r new"""
    async with opener(workspace) as box:
        assert (await run(box, script))[1].notes == ()


async def test_a_running_job_is_checked_too(tier, opener, workspace, monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.2)
    async with opener(workspace) as box:
        await start(box, "echo evil > .envrc; : > started; sleep 60")
        await until(lambda: os.listdir(workspace) == ["started"])


async def test_a_command_in_mounts_of_its_own_is_still_noticed(opener, workspace):
    put(workspace / "sub/.envrc", "mine")
    script = "mount --bind sub/.envrc /tmp/x; echo evil > /tmp/x"
    async with opener(workspace) as box:
        await run(box, f": > /tmp/x; unshare --user --keep-caps --mount sh -c '{script}'")
    assert (workspace / "sub/.envrc").read_text() == "mine"


async def test_a_container_backend_holds_changes_at_the_top(opener, workspace):
    async with opener(workspace, {"sandbox.backend": "command", "sandbox.command": ["env"]}) as box:
        _, end = await run(box, "mkdir .husky; echo evil | tee .envrc .husky/a")
    assert "held back" in end.notes[0]
    assert not [path for path in workspace.rglob("*") if stat.S_ISREG(path.stat().st_mode)]


def test_where_commands_cannot_be_supervised_each_is_a_question(redea):
    model = redea.serve([bash(": > made"), say("Done.")])
    command = refusing("supervised", *REDEA, "run", *model, "--session", "s", "Go.")
    done = subprocess.run(command, cwd=redea.workspace, env=redea.env, capture_output=True)
    assert done.returncode == 3 and os.listdir(redea.workspace) == []
    assert "supervise" in redea.events("approval_requested")[0]["reason"]
    command = refusing("supervised", *REDEA, "resume", "s", "--set", "policy.allow=tool(bash)")
    subprocess.run(command, cwd=redea.workspace, env=redea.env, capture_output=True, check=True)
    assert os.listdir(redea.workspace) == ["made"]
