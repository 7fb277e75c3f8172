"""Children that cannot outlive the process that started them."""

import asyncio
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from redea.processes import ChildProcess, async_child, capture
from tests.support.box import running, unique_sleep, until

PARENTS = {
    "plain": "child = ChildProcess(sys.argv[1:]); print(); child.wait()",
    "async": (
        "async def main():\n"
        "    async with async_child(sys.argv[1:]) as child: print(); await child.wait()\n"
        "asyncio.run(main())"
    ),
    "gentle": "child = ChildProcess(sys.argv[1:], death_signal=15); print(); child.wait()",
}


def parent_of(kind, script):
    code = f"import asyncio, sys; from redea.processes import *\n{PARENTS[kind]}"
    argv = [sys.executable, "-uc", code, "sh", "-c", script]
    parent = subprocess.Popen(argv, stdout=subprocess.PIPE, process_group=0)
    parent.stdout.readline()
    return parent


def own_children():
    tasks = Path("/proc/self/task").iterdir()
    return {pid for task in tasks for pid in (task / "children").read_text().split()}


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_the_childs_whole_group_ends_when_the_parents_group_is_killed(kind):
    sleep = unique_sleep()
    with parent_of(kind, f"trap '' TERM HUP; {sleep} & {sleep}; :") as parent:
        await until(lambda: len(running(sleep)) == 2)
        os.killpg(parent.pid, signal.SIGKILL)
    await until(lambda: not running(sleep))


async def test_a_child_can_be_given_the_time_to_shut_down(tmp_path):
    sleep = unique_sleep()
    with parent_of("gentle", f"trap ': > {tmp_path}/clean' TERM; {sleep}; :") as parent:
        await until(lambda: running(sleep))
        parent.kill()
    await until((tmp_path / "clean").exists)


def test_a_child_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor() as pool:
        started = pool.submit(ChildProcess, ["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert started.result().communicate(b"alive")[0] == b"alive"


async def test_nothing_is_left_of_a_child_that_ended_or_never_started():
    before = own_children(), os.listdir("/proc/self/fd")
    ChildProcess(["true"]).wait()
    polled = ChildProcess(["true"])
    await until(lambda: polled.poll() is not None)
    async with async_child(["true"]) as child:
        await child.wait()
    with pytest.raises(FileNotFoundError):
        ChildProcess(["no-such-program"])
    assert own_children() <= before[0] and len(os.listdir("/proc/self/fd")) <= len(before[1])


async def test_capture_can_be_cancelled_while_the_program_prints(tmp_path):
    script = "head -c 1000000 /dev/zero; touch begun; read x < go; echo more; touch more; sleep 99"
    os.mkfifo(tmp_path / "go")
    running = asyncio.create_task(capture(["sh", "-c", script], cwd=tmp_path))
    while not (tmp_path / "begun").exists():
        await asyncio.sleep(0)
    (tmp_path / "go").write_text("\n")
    while not (tmp_path / "more").exists():  # the loop must not run, so that this stays unread
        os.sched_yield()
    running.cancel()
    await asyncio.wait([running], timeout=30)
    assert running.cancelled()
