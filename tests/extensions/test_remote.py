"""`@redea.remote`, in a real sandbox."""

import asyncio
import os
import re
import threading
import xml.sax.saxutils
from pathlib import Path

import pytest

import redea
from redea.errors import UsageError
from redea.extensions.adapter import as_tool
from redea.extensions.host import ExtensionHost
from redea.settings.declare import Settings
from tests.support.box import open_box
from tests.support.tool_calls import Session

WORD = re.compile(r"\w+")
SKIPPED = {"the"}
LOCK = threading.Lock()


def words(text, longest=9):
    return [xml.sax.saxutils.escape(w) for w in WORD.findall(text) if len(w) <= longest]


@redea.remote
def count_words(path: Path, extra: int = 0) -> int:
    print("noise")
    return extra + len([word for word in words(path.read_text()) if word not in SKIPPED])


@redea.remote
async def environment():
    await asyncio.sleep(0)
    return [os.getcwd(), os.environ["REDEA_IDEMPOTENCY_KEY"]]


@pytest.fixture
async def session(tmp_path):
    workspace = tmp_path / "workspace"
    workspace.mkdir()
    (workspace / "a.txt").write_text("the quick fox")
    (workspace / "json.py").write_text("raise SystemExit")
    (tmp_path / "private").mkdir()
    (tmp_path / "private" / "b.txt").write_text("hidden words")
    async with open_box(workspace, private=[tmp_path / "private"]) as box:
        yield Session(workspace, sandbox=box)


async def test_sync_and_async_tools_reach_the_box(session):
    def plain(path: Path):
        return count_words(path, extra=10)

    async def blocking(path: Path):
        return count_words(path)

    async def awaiting():
        return await environment()

    assert (await session.call(as_tool(plain), path="a.txt")).text == "12"
    assert (await session.call(as_tool(blocking), path="a.txt")).text == "2"
    text = (await session.call(as_tool(awaiting))).text
    assert text == f'["{session.workspace}","{session.key}"]'
    hidden = await session.call(as_tool(plain), path="../private/b.txt")
    assert hidden.status == "error" and "(from `count_words`, in the sandbox)" in hidden.text


async def test_failures_are_clear(session):
    @redea.remote
    def act(how):
        if how == "die":
            os._exit(9)
        return {1} if how == "set" else open("missing").read()

    @redea.remote
    def locked():
        return LOCK.locked()

    def indirect():
        return act("set")

    @as_tool
    def attempt(how: str):
        try:
            return locked() if how == "lock" else act(LOCK if how == "argument" else how)
        except FileNotFoundError:
            return "caught"

    async def on_the_loop():
        return indirect()

    for how, text in {
        "open": "caught",
        "set": "the result must be JSON, and set is not",
        "lock": "cannot take `LOCK` along",
        "argument": "The arguments of `act` must be JSON",
    }.items():
        assert text in (await session.call(attempt, how=how)).text
    assert "would block the event loop" in (await session.call(as_tool(on_the_loop))).text
    with pytest.raises(ConnectionError, match="exit status 9"):
        await session.call(attempt, how="die")
    with pytest.raises(UsageError, match="a tool must call it"):
        act("open")


async def test_a_function_without_source_travels_as_bytecode(session):
    names = {"redea": redea}
    exec("@redea.remote\ndef double(n): return 2 * n\ndef use(): return double(4)", names)
    assert (await session.call(as_tool(names["use"]))).text == "8"


async def test_a_worker_reaches_the_box(session):
    file = Path(session.workspace, "mine.py")
    file.write_text(
        "import redea\n"
        "@redea.remote\n"
        "def read(path): return open(path).read()\n"
        "@redea.tool\n"
        "async def show(path: str): return read(path)\n"
    )
    host = ExtensionHost(["mine.py"], Settings(), session.workspace, os.environ)
    try:
        (show,) = (await host.load()).tools
        assert (await session.call(show, path="a.txt")).text == "the quick fox"
        assert (await session.call(show, path="../private/b.txt")).status == "error"
    finally:
        await host.close()
