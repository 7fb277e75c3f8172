"""A shell that was started ahead must be as good as a new one."""

import os
import signal
from pathlib import Path

import pytest

from tests.support.box import run, running, start, unique_sleep, until

KEY = {"REDEA_IDEMPOTENCY_KEY": "a key"}


@pytest.fixture
async def box(opener, workspace):
    async with opener(workspace) as opened:
        yield opened


def shells(box):
    def below(pid):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return [found for child in children for found in (int(child), *below(child))]

    everyone = below(box.keeper.stub.link.process.pid)
    return [pid for pid in everyone if Path(f"/proc/{pid}/comm").read_text() == "bash\n"]


async def spare(box):
    await run(box, "true", env={"REDEA_IDEMPOTENCY_KEY": "an earlier key"})
    await box.resolve("/")  # the stub starts it before it answers this
    (pid,) = shells(box)
    return pid


@pytest.mark.parametrize(
    "script",
    [
        "env | sort; echo $# $0 $? $- $SHLVL $LINENO; umask; trap; shopt; set -o",
        "ls /proc/self/fd; cat; grep Sig[BI] /proc/self/status",
        "  printf '[%s]' ' a\\b ' \"$IFS\" \\\n 'c'  \n\n",
        "no-such-program",
        "echo a\nif",
        "mkdir -p sub; cd sub; exit 7",
        "echo 'é\x01\t' | od -c",
        f"echo {'x' * 5000} | wc -c",
        "",
    ],
    ids=range(9),
)
async def test_a_command_cannot_tell_which_shell_it_got(box, script):
    first = await run(box, script, env=KEY)
    await spare(box)
    assert await run(box, script, env=KEY) == first


async def test_it_runs_one_command_whose_tree_is_then_held_like_any_other(box):
    pid, survivor = await spare(box), unique_sleep()
    process, _ = await start(box, f"setsid {survivor} & wait", env=KEY)
    await until(lambda: running(survivor))
    assert shells(box) == [pid]
    await process.kill()
    assert not running(survivor) and not os.path.exists(f"/proc/{pid}")


async def test_there_is_none_beside_a_job(box):
    await spare(box)
    await start(box, f"exec {(job := unique_sleep())}", input="pipe")
    await until(lambda: running(job))
    await run(box, "true", env=KEY)
    await box.resolve("/")
    assert shells(box) == []


async def test_a_folder_that_was_replaced_meanwhile_is_the_one_that_counts(box, workspace):
    (folder := workspace / "sub").mkdir()
    await run(box, "true", folder)
    await box.resolve("/")
    folder.rename(workspace / "old")
    folder.mkdir()
    await run(box, "touch made", folder)
    assert os.listdir(folder) == ["made"] and not os.listdir(workspace / "old")


async def test_one_that_was_killed_costs_no_command(box):
    os.kill(pid := await spare(box), signal.SIGKILL)
    await until(lambda: not os.path.exists(f"/proc/{pid}"))
    assert (await run(box, "echo $REDEA_IDEMPOTENCY_KEY", env=KEY))[0] == "a key\n"


async def test_a_start_up_file_runs_only_with_a_command(opener, workspace):
    (workspace / "rc").write_text("echo ran >> count\n")
    async with opener(workspace, {"sandbox.env": [f"BASH_ENV={workspace}/rc"]}) as box:
        await run(box, "true")
        await box.resolve("/")
        assert shells(box) == [] and (workspace / "count").read_text() == "ran\n"
