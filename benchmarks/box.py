"""What the sandbox costs: `python benchmarks/box.py [native|landlock|none]`.

Times are medians. A command's overhead is measured against a bare `bash -c`, turn by turn.
"""

import asyncio
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from redea.sandbox.backends.landlock import LandlockBackend
from redea.sandbox.client import SandboxClient
from redea.sandbox.contract import Command, Sandbox, SandboxOptions, SearchQuery
from redea.sandbox.stub import tree
from redea.sandbox.stub_process import BACKENDS
from redea.settings.declare import Settings

OUTPUT = 500_000_000


async def discard(data: bytes) -> None:
    pass


async def timed(work: Callable[[], Awaitable[object]]) -> float:
    start = time.perf_counter()
    await work()
    return (time.perf_counter() - start) * 1000


def show(name: str, value: float | list[float], unit: str = "ms") -> None:
    print(f"{name:<46}{statistics.median(value) if isinstance(value, list) else value:8.2f} {unit}")


def box_memory(field: str) -> float:
    """Summed over the processes below this one, in MB."""
    family = [os.getpid()]
    for pid in family:
        family += [child for child in tree.pids() if tree.status(child)[1:2] == [b"%d" % pid]]
    statuses = [tree.read_proc(pid, "status").decode().split() for pid in family[1:]]
    return sum(int(status[status.index(field) + 1]) for status in statuses) / 1024


async def launches(opener: Callable[[], Sandbox]) -> None:
    blocked, ready = [], []
    for _ in range(21):
        start = time.perf_counter()
        box = opener()
        blocked.append((time.perf_counter() - start) * 1000)
        ready.append(blocked[-1] + await timed(box.probe))
        await box.close()
    show("launch: the host's own share", blocked)
    show("launch: until the box answers", ready)


async def commands(box: Sandbox, workspace: str) -> None:
    async def boxed(script: str) -> None:
        await (await box.spawn(Command(script, workspace), discard)).exited()

    async def bare(script: str) -> None:
        words = ["bash", "-c", script]
        subprocess.run(words, cwd=workspace, stdin=subprocess.DEVNULL, capture_output=True)

    for script in ("true", "ls"):
        pairs = [
            (await timed(lambda s=script: bare(s)), await timed(lambda s=script: boxed(s)))
            for _ in range(300)
        ]
        show(f"`{script}`: bare bash", [plain for plain, _ in pairs])
        show(f"`{script}`: added by the box", [inside - plain for plain, inside in pairs])
    many = "mkdir d; cd d; seq 1000 | xargs touch; cd ..; rm -r d"
    added = [await timed(lambda: boxed(many)) - await timed(lambda: bare(many)) for _ in range(9)]
    show("create and remove 1,000 files: added", added)
    show("look at a file", [await timed(lambda: box.look(f"{workspace}/a")) for _ in range(300)])
    query = SearchQuery(workspace, "x")
    show("search a small tree", [await timed(lambda: box.search(query)) for _ in range(9)])
    kills = []
    for _ in range(5):
        script = "for i in $(seq 50); do (setsid sleep 60 &); done"
        process = await box.spawn(Command(script, workspace), discard)
        await process.exited()
        kills.append(await timed(process.kill))
    show("kill 50 detached processes", kills)
    show("the box's resident memory, summed", box_memory("VmRSS:"), "MB")
    took = await timed(lambda: boxed(f"head -c {OUTPUT} /dev/zero"))
    show("500 MB of output", took)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    show("peak memory of host and box by then, summed", host + box_memory("VmHWM:"), "MB")


async def main(kind: str = "native") -> None:
    if kind == "landlock":
        BACKENDS["native"] = partial(LandlockBackend, refusal="for the benchmark")
    settings = Settings({"sandbox.backend": "none" if kind == "none" else "native"})
    with tempfile.TemporaryDirectory() as workspace, tempfile.TemporaryDirectory() as cache:
        subprocess.run(["git", "init", "-q", workspace], check=True)
        Path(workspace, "a").write_text("x\n")

        def opener() -> Sandbox:
            return SandboxClient(SandboxOptions(settings, workspace, False, [], cache, os.environ))

        await launches(opener)
        box = opener()
        try:
            print("confinement:", (await box.probe()).confinement)
            await commands(box, workspace)
        finally:
            await box.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
