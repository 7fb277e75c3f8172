"""What recording and copies cost: `python benchmarks/recording.py [FILES ...]`.

The tree has ten source files of about 4.5 KB a folder, and an ignored folder of 2,000 more. Each
session is a process of its own with a real store. Times of repeated steps are medians.
"""

import asyncio
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path

from redea.journal.sqlite import SqliteStore
from redea.settings.declare import Settings
from redea.workspace.copies.builder import ParentFiles
from redea.workspace.copies.manager import Copies
from redea.workspace.held import HeldFiles
from redea.workspace.manifests import amend
from redea.workspace.recording.recorder import Recorder


def show(name: str, value: float | list[float], unit: str = "ms") -> None:
    value = statistics.median(value) if isinstance(value, list) else value
    print(f"  {name:<50}{value:10.3f} {unit}", flush=True)


async def timed(work: Awaitable[object]) -> float:
    start = time.perf_counter()
    await work
    return (time.perf_counter() - start) * 1000


def source(root: Path, number: int) -> Path:
    return root / f"p{number // 500}/m{number // 10}/f{number}.py"


def plant(root: Path, files: int, ignored: int = 2000) -> None:
    chance = random.Random(0)
    lines = [f"value_{n} = compute({chance.random()}, {n})\n" for n in range(5000)]
    for path in [source(root, n) for n in range(files)] + [
        source(root / "build", n) for n in range(ignored)
    ]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(chance.choices(lines, k=100)))
    (root / ".gitignore").write_text("".join(f"*.x{n}\n/out{n}/\n" for n in range(75)) + "build\n")
    os.sync()


def peak_memory() -> float:
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("VmHWM:") + 1]) / 1024


async def baseline(recorder: Recorder, name: str) -> None:
    memory, stall = peak_memory(), 0.0
    taking = asyncio.create_task(timed(recorder.baseline()))
    while not taking.done():
        stall = max(stall, await timed(asyncio.sleep(0.005)) - 5)
    show(f"{name}: baseline", taking.result())
    show(f"{name}: longest stall of the event loop", stall)
    show(f"{name}: peak memory added", peak_memory() - memory, "MB")


async def scans(recorder: Recorder, root: Path) -> None:
    show("a scan, nothing changed", [await timed(recorder.changes()) for _ in range(1000)])
    times = []
    for number in range(300):
        with source(root, number % 10).open("a") as file:
            file.write("more = 1\n")
        times.append(await timed(recorder.changes()))
    show("a scan, one file changed", times)
    show("a scan, one file changed, 99th percentile", statistics.quantiles(times, n=100)[-1])


async def copies(recorder: Recorder, store: SqliteStore, top: Path) -> None:
    every, manifest = Copies(str(top / "root"), top / "views", store, []), await recorder.baseline()
    start = time.perf_counter()
    copy = await every.open("first", ParentFiles(manifest, await recorder.unrecorded()))
    show("the first copy, with the checkout that all share", (time.perf_counter() - start) * 1000)
    await copy.close()
    for number in range(10):
        source(top / "root", number * 100).write_text(f"changed = {number}\n")
    noticed = await recorder.changes()
    await store.put(noticed.blobs)
    times, baselines = [], []
    for name in "abcdefg":
        start = time.perf_counter()
        origin = ParentFiles(
            await amend(store, manifest, noticed.changes), await recorder.unrecorded()
        )
        copy = await every.open(name, origin)
        times.append((time.perf_counter() - start) * 1000)
        assert copy.description.borrowed == ["build"], "overlays do not work here"
        if len(baselines) < 2:
            child = every.recorder(copy, Settings(), HeldFiles(top / "held"))
            baselines.append(await timed(child.baseline()))
            await child.close()
        await copy.close()
        await every.remove(name)
    show("a copy is ready, ten files changed since", times)
    show("the first copy's own baseline", baselines[0])
    show("the next copy's own baseline", baselines[1])


async def session(top: Path, name: str) -> None:
    store = await SqliteStore.open(top / "store")
    recorder = Recorder(
        str(top / "root"),
        store,
        top / "cache",
        Settings(),
        held=HeldFiles(top / "held"),
        private=[],
    )
    await baseline(recorder, f"{name} session")
    await (scans(recorder, top / "root") if name == "first" else copies(recorder, store, top))
    await recorder.close()
    await store.close()


def main() -> None:
    if sys.argv[1:2] == ["--session"]:
        asyncio.run(session(Path(sys.argv[2]), sys.argv[3]))
        return
    for files in map(int, sys.argv[1:] or [5000, 50_000]):
        print(f"{files:,} files", flush=True)
        with tempfile.TemporaryDirectory() as top:
            plant(Path(top, "root"), files)
            for name in ("first", "second"):
                subprocess.run([sys.executable, __file__, "--session", top, name], check=True)


if __name__ == "__main__":
    main()
