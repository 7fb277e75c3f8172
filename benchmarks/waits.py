"""What a user waits for in a large Python repository: python -m benchmarks.waits FOLDER

The repository is copied first. A call's time runs from the reply that makes it to the next request,
and a command's from its launch to its exit.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.engine import trial
from redea.config.options import Options
from redea.service.interactive import InteractiveClient
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session.commands import Prompt
from redea.settings.layers import Layer
from redea.terminal.composer import ranked
from tests.support.cli import call, say

SESSIONS = 2000


@contextlib.contextmanager
def timed(name):
    began = time.perf_counter()
    yield
    print(f"{name}: {time.perf_counter() - began:.2f} s", flush=True)


def calls(redea, path):
    def edit(number):
        return call("edit", path=path, old=f"mark = {number}", new=f"mark = {number + 1}")

    steps = {
        "the first search": call("search", pattern=r"def async_\w+_reauth\("),
        "a search with many matches": call("search", pattern="import"),
        "a search with none": call("search", pattern="no such words"),
        "a read": call("read", path=path),
        "the first edit, with diagnostics": edit(0),
        "a later edit": edit(1),
        "the first subagent": call("task", prompt="child one"),
        "a later subagent": call("task", prompt="child two"),
    }
    child = [call("bash", command="date +%N >> child.txt"), say("Done.")]
    redea.run({"Do the task": [*steps.values(), say("Done.")], "child": child})
    assert set(redea.statuses()) == {"ok"}, redea.texts()
    turns = [turn for turn in redea.turns if turn.script == "Do the task"]
    for name, before, after in zip(steps, turns, turns[1:], strict=False):
        print(f"{name}: {after.arrived - before.finished:.2f} s", flush=True)


def commands(redea):
    with timed("diff"):
        assert "mark = 2" in redea.spawn("diff", "s").communicate()[0]
    for name, flags in (("a rewind's preview", ()), ("a rewind", ("--yes",))):
        with timed(name):
            assert redea.spawn("rewind", "s", 4, *flags).communicate()[0]


async def completion(redea, path):
    async with InteractiveClient.connect(
        Options(str(redea.workspace)), environ=redea.env
    ) as client:
        with timed("the first @"):
            names = await client.names("s", "files")
    print(f"  it offers {len(names):,} paths")
    for name, typed in (("a key after @", path[-12:]), ("a key with a loose match", path[::5])):
        with timed(name):
            assert ranked(typed, names)


async def many_sessions(redea):
    flags = redea.serve({"Hello": [say("Hello.")]})
    settings = {"model.name": flags[1], "model.base_url": flags[3], "tools.builtin": []}
    options = Options(str(redea.workspace), [Layer("the benchmark", settings)])
    async with LocalClient.connect(options, environ=redea.env) as client:
        for number in range(SESSIONS):
            prompt = Prompt(f"Hello {number}", id="1", actor="ana")
            await client.start(f"s{number}", Start(prompt))
            await client.wait(f"s{number}")


def main(folder):
    with trial() as redea:
        subprocess.run(["cp", "-a", f"{folder}/.", redea.workspace], check=True)
        subprocess.run(["git", "status", "-s"], cwd=redea.workspace, check=True)
        files = sorted(redea.workspace.glob("*/*.py"), key=lambda file: file.stat().st_size)
        path = str(files[-1].relative_to(redea.workspace))
        redea.write(path, redea.read(path) + "mark = 0\n")
        redea.env["PATH"] += f":{Path(sys.executable).parent}"  # for the language server
        os.sync()
        calls(redea, path)
        commands(redea)
        asyncio.run(completion(redea, path))
    with trial() as redea:
        asyncio.run(many_sessions(redea))
        for name in (f"the first list of {SESSIONS:,} sessions", "a later list"):
            with timed(name):
                assert len(redea.spawn("sessions").communicate()[0].splitlines()) > SESSIONS


if __name__ == "__main__":
    main(sys.argv[1])
