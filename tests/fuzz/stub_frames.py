"""A real stub answers every call and lives on, whatever the arguments and the order of frames.

The stub trusts the host, so each frame is well formed. The calls only read, in a folder of their
own.
"""

import asyncio
import marshal
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec.structs import asdict, replace

from redea.sandbox.contract import PathInfo, SearchQuery, SearchResult
from redea.sandbox.stub import wire
from tests.fuzz.damage import damaged
from tests.support.box import open_box

NAMES = ["a.txt", "sub", "sub/" + "a" * 100, "loop", "none", "a.txt/b", ""]
PIECES = [*"a/*?[]{},!()+|\\^$ \n\0é\udcff\ud800", "**/", "*a", "{a,", "[:alpha:]", "a{9}"]
SWITCHES = ["ignore_case", "files_only", "multiline", "survey"]
NUMBERS = [0, 1, 2, 1000, 1 << 40, 1 << 70]
STRAYS = [wire.DATA, wire.CREDIT, wire.END, wire.DROP, wire.TOUCH, wire.PING]
ANSWER_SECONDS = 20


def generate(chance):
    def text(*sound):
        return damaged(chance, chance.choice(sound), PIECES)

    def call():
        path, number = text(*NAMES).replace("..", "."), chance.choice(NUMBERS)
        query = SearchQuery(
            chance.choice(NAMES), text("", "t.o"), text("", "**/*.{txt,md}"), number
        )
        options = {name: chance.random() < 0.3 for name in SWITCHES}
        query = replace(query, context=chance.choice([0, 1, 500]), **options)
        return chance.choice(
            [
                ("look", {"path": path, "limit": number}, PathInfo),
                ("resolve", {"path": path}, str),
                ("lines", {"path": path, "first": number, "limit": 1000}, bytes),
                ("search", asdict(query), SearchResult),
            ]
        )

    return [(call(), chance.choice(STRAYS), chance.random() < 0.5) for _ in range(10)]


def check(steps):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sub").mkdir()
        Path(folder, "loop").symlink_to("loop")
        for name in ("a.txt", "sub/" + "a" * 100):
            Path(folder, name).write_text("one\ntwo\n")
        asyncio.run(_send(folder, steps))


async def _send(folder, steps):
    async with open_box(folder, read_only=True) as box, asyncio.timeout(ANSWER_SECONDS):
        await box.probe()
        link, calls = (await box._process.ready()).connection, []
        for (name, arguments, reply), stray, is_about_call in steps:
            path = f"{folder}/{arguments['path']}"
            number, call = link.call(name, arguments | {"path": path}, reply)
            link.send(stray, number + (0 if is_about_call else 1000), marshal.dumps(0))
            calls.append(call)
        for call in calls:
            with suppress(wire.Failure):
                await call.result()
        assert await box.resolve(folder) and not link.error
