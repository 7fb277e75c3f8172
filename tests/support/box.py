"""Opening a real sandbox in a test.

async with open_box(tmp_path) as box:
    output, end = await run(box, "echo hi")
"""

import asyncio
import contextlib
import glob
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from functools import partial

from redea.sandbox.backends.landlock import LandlockBackend
from redea.sandbox.client import SandboxClient
from redea.sandbox.contract import Command, SandboxOptions
from redea.sandbox.stub_process import BACKENDS
from redea.settings.declare import Settings


@dataclass
class Doorman:
    """A gate that gives one answer and remembers everything."""

    answer: bool = False
    is_repeated: bool = False
    asked: list = field(default_factory=list)
    passages: list = field(default_factory=list)

    async def ask(self, host, port):
        self.asked.append((host, port))
        return self.answer

    async def record(self, passage):
        self.passages.append(passage)


@contextlib.asynccontextmanager
async def open_box(
    workspace,
    settings=None,
    *,
    read_only=False,
    private=(),
    cache=None,
    environ=None,
    gate=None,
    tmp=None,
):
    """`settings` is a `Settings`, or a dict such as {"sandbox.backend": "none"}."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as spare:
        options = SandboxOptions(
            settings if isinstance(settings, Settings) else Settings(settings or {}),
            str(workspace),
            read_only=read_only,
            private=[str(path) for path in private],
            cache=str(cache or spare),
            environ=os.environ if environ is None else environ,
            gate=gate or Doorman(),
            tmp=tmp and str(tmp),
        )
        box = SandboxClient(options)
        try:
            yield box
        finally:
            await box.close()


def use_landlock(monkeypatch):
    """Make the native sandbox start as it does after a refusal of namespaces."""
    monkeypatch.setitem(BACKENDS, "native", partial(LandlockBackend, refusal="for a test"))


class Output:
    """A sink that keeps what it is given."""

    def __init__(self):
        self.data = bytearray()

    async def __call__(self, data):
        self.data += data

    @property
    def text(self):
        return self.data.decode(errors="replace")


async def start(box, script, cwd=None, **options):
    """The process and its output so far."""
    output = Output()
    cwd = str(cwd or (await box.probe()).workspace)
    return await box.spawn(Command(script, cwd, **options), output), output


async def run(box, script, cwd=None, **options):
    """What the shell printed, and its exit."""
    process, output = await start(box, script, cwd, **options)
    end = await process.exited()
    return output.text, end


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def unique_sleep():
    """A command that `running` can tell from every other."""
    return f"sleep 120.{int.from_bytes(os.urandom(4))}"


def running(command):
    """The ids of the processes on this machine whose whole command line is `command`."""
    if sys.platform == "darwin":
        rows = subprocess.check_output(["ps", "-axo", "pid=,command="], text=True).splitlines()
        return [int(row.split()[0]) for row in rows if row.split()[1:] == command.split()]
    found = []
    for path in glob.glob("/proc/[0-9]*/cmdline"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if file.read().replace(b"\0", b" ").strip() == command.encode():
                found.append(int(path.split("/")[2]))
    return found
