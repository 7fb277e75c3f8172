"""The contract for commands, on every backend."""

import asyncio
import hashlib
import os

import pytest

from redea.sandbox.connection import MAX_BUFFERED
from redea.sandbox.contract import Command, FileError
from tests.support.box import run, running, start, unique_sleep, until


async def test_output_status_and_folder(box, workspace):
    (workspace / "sub dir").mkdir()
    output, end = await run(box, "echo out; echo err >&2; cd 'sub dir'; exit 3")
    assert (output, end.status, end.cwd) == ("out\nerr\n", 3, f"{workspace}/sub dir")
    assert (end.survivors, end.ended_by, end.notes) == (False, None, ())
    assert (await run(box, "echo out; echo err >&2", stderr=False))[0] == "out\n"
    with pytest.raises(FileError, match=r"working directory .*gone"):
        await run(box, "touch ran", workspace / "gone")
    assert not (workspace / "ran").exists()
    for script, folder in (("cd ..", workspace.parent), ("ls ..", workspace), ("'cd' /", "/")):
        assert (await run(box, script))[1].cwd == str(folder)
    assert (await run(box, "--help"))[1].status == 127
    assert (await run(box, "kill -SEGV $$"))[1].status == 139
    assert (await run(box, "set -e; false"))[1].status == 1
    assert (await run(box, 'echo "$A" $#', env={"A": "$(no) 'é'"}))[0] == "$(no) 'é' 0\n"
    assert (await run(box, "yes | head -1"))[0] == "y\n"
    assert "REDEA" not in (await run(box, "env | cut -d= -f1"))[0]


async def test_scripts_of_any_reasonable_size_run_and_the_rest_are_refused(box, workspace):
    text = "é\U0001f600 $x\n" * 50_000
    assert (await run(box, f"cat > big <<'END'\n{text}END"))[1].status == 0
    assert (workspace / "big").read_text() == text
    for script, cause in (("echo \0", "NUL"), ("#" * 8_000_000, "too long"), ("\ud800", "Unicode")):
        with pytest.raises(FileError, match=cause):
            await run(box, script)
    assert (await run(box, ""))[1].status == 0


async def test_nothing_waits_for_a_person(box):
    script = """git init -q .
    for i in 1 2 3; do git -c user.name=a -c user.email=a@b commit -qm $i --allow-empty; done
    git log | grep -c ''; git --paginate log -1 --format=%s
    cat; test -t 0 || test -t 1 || echo plain
    (: </dev/tty) 2>/dev/null || echo no terminal"""
    assert (await run(box, script))[0] == "17\n3\nplain\nno terminal\n"


@pytest.mark.parametrize(
    "shape", ["{} &", "(setsid env -i {} >/dev/null 2>&1 &)", "(ulimit -Sx 7; {} &)"]
)
async def test_a_survivor_outlives_the_shell_and_dies_with_its_job(box, shape):
    mine, other = unique_sleep(), unique_sleep()
    await start(box, shape.format(other))
    process, output = await start(box, f"{shape.format(mine)}\necho done")
    assert (await process.exited()).survivors
    assert output.text == "done\n"
    await until(lambda: running(mine) and running(other))
    await process.kill()
    assert not running(mine)
    assert running(other)
    assert (await process.gone()).ended_by == "kill"
    await box.close()
    await until(lambda: not running(other))


async def test_gone_waits_for_the_last_process_and_its_output(box, workspace):
    process, output = await start(box, "mkfifo go; (setsid sh -c 'read _ <go; echo late' &)")
    assert (await process.exited()).survivors
    await run(box, "echo >go")
    end = await process.gone()
    assert (output.text, end.survivors, end.ended_by) == ("late\n", False, None)


async def test_a_deadline_ends_the_whole_tree(box):
    sleep = unique_sleep()
    process, _ = await start(box, f"trap '' TERM; setsid {sleep} & {sleep}", deadline=0.2)
    end = await process.exited()
    assert (end.status, end.ended_by, end.survivors) == (137, "deadline", False)
    assert not running(sleep)


async def test_caps_count_the_whole_tree(opener, workspace, backend):
    hog = "(setsid sh -c '(head -c 40000000 /dev/zero; sleep 60) | tail' &)"
    caps = {"sandbox.memory": "64MB", "sandbox.processes": 30}
    async with opener(workspace, {**backend, **caps}) as box:
        assert (await run(box, f"{hog}; {hog}; sleep 60"))[1].ended_by == "memory"
        sleep = unique_sleep()
        _, end = await run(box, f"for i in $(seq 50); do (setsid {sleep} &); done; sleep 60")
        assert end.ended_by == "processes"
        assert not running(sleep)
        # Forks share their pages, so they are within the cap.
        shared = "x=$(head -c 6000000 /dev/zero | tr '\\0' a); for i in $(seq 12); do "
        assert (await run(box, shared + "(sleep 0.3; :) & done; wait"))[1].ended_by is None


async def test_input_through_a_pipe(box):
    data = os.urandom(3_000_000)
    process, output = await start(box, "sha256sum", input="pipe")
    await process.write(data, close=True)
    await process.exited()
    assert output.text.split()[0] == hashlib.sha256(data).hexdigest()
    with pytest.raises(FileError, match="ended"):
        await process.write(b"more")
    deaf, _ = await start(box, "exec <&-; sleep 0.1", input="pipe")
    await deaf.write(data)
    closed, _ = await start(box, "sleep 60")
    with pytest.raises(FileError, match="closed"):
        await closed.write(b"x")


async def test_a_terminal_on_request(box):
    script = "stty size; read -p 'name? ' name </dev/tty; echo hi $name; cat; echo more; sleep 60"
    process, output = await start(box, script, input="terminal")
    await until(lambda: "name? " in output.text)
    await process.write(b"Ada\n", close=True)
    await until(lambda: "more" in output.text)
    await process.write(b"\x03")
    await until(lambda: "^C" in output.text)
    await process.kill()
    assert output.text.startswith("24 120\r\nname? Ada\r\nhi Ada\r\nmore\r\n")


async def test_a_slow_sink_holds_back_its_own_command_only(box, workspace):
    release, sizes = asyncio.Event(), []

    async def sink(data):
        sizes.append(len(data))
        await release.wait()

    total = 5 * MAX_BUFFERED
    process = await box.spawn(Command(f"head -c {total} /dev/zero; >done", str(workspace)), sink)
    endless = await box.spawn(Command("yes", str(workspace)), lambda data: release.wait())
    assert (await run(box, "sleep 0.1; ls"))[0] == ""
    await endless.kill()
    release.set()
    await process.exited()
    assert sum(sizes) == total


async def test_a_sink_that_fails_ends_its_command(box, workspace):
    async def sink(data):
        raise OSError("disk full")

    process = await box.spawn(Command("yes", str(workspace)), sink)
    with pytest.raises(OSError, match="disk full"):
        await process.gone()


async def test_many_commands_at_once_keep_apart(box):
    results = await asyncio.gather(*(run(box, f"echo {n}; exit {n}") for n in range(40)))
    assert [(text, end.status) for text, end in results] == [(f"{n}\n", n) for n in range(40)]


async def test_the_environment_is_an_allowlist(opener, workspace, backend, environ):
    environ.update(ACME_API_KEY="made-up-1", MY_FLAG="on", TZ="Europe/Lisbon")
    environ.update(PIP_INDEX_URL="https://ada:made-up-2@pkgs.example/simple")
    async with opener(workspace, {**backend, "sandbox.env": ["MY_*", "MODE=test"]}) as box:
        lines = (await run(box, "env"))[0].splitlines()
    assert {"MY_FLAG=on", "MODE=test", "NO_COLOR=1", "GIT_TERMINAL_PROMPT=0"} <= set(lines)
    assert not [line for line in lines if "made-up" in line]
