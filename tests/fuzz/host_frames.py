"""Whatever a stub sends, each call on the host ends in an answer or a `SandboxError`."""

import asyncio
import contextlib
import socket

from redea.sandbox.connection import SandboxProcess
from redea.sandbox.contract import Command, Exit, PathInfo, SandboxError
from redea.sandbox.stub import wire
from tests.fuzz.damage import chunks, damaged
from tests.sandbox.test_failures import fake_link, frame

LOOK, SPAWN = 1, 2  # the numbers of the two calls
SOUND = [
    (wire.REPLY, LOOK, {"path": "/a", "kind": "file"}),
    (wire.REPLY, SPAWN, None),
    (wire.DATA, SPAWN, "output"),
    (wire.CREDIT, SPAWN, 1),
    (wire.TOUCH, 1, [SPAWN, [b"/a"]]),
    (wire.PING, 0, None),
    (wire.EXITED, SPAWN, [{"status": 0, "cwd": "/"}, []]),
    (wire.GONE, SPAWN, [{"status": 0, "cwd": "\0"}, ["new"]]),
]
VALUES = [*(value for *_, value in SOUND), -1, b"x", [], ["file", "", "x"], [{}, []], {"path": 1}]
PIECES = [
    b"\0",
    b"\x91",
    b"\x81\xa1a",
    b"\xdd\xff\xff\xff\xff",
    b"\xa1\xff",
    b"\xc7\0\xff",
    b"\xcb",
]


def generate(chance):
    frames = [(kind, number, wire.pack(value)) for kind, number, value in SOUND]
    for _ in range(chance.randrange(4)):
        at = chance.randrange(len(frames))
        kind, number, payload = frames[at]
        if chance.random() < 0.5:
            kind, payload = chance.randrange(wire.PING + 2), wire.pack(chance.choice(VALUES))
            number = chance.choice([0, LOOK, SPAWN, wire.FIRST_CONNECTION + 1])
        frames[at : at + chance.randrange(2)] = [(kind, number, damaged(chance, payload, PIECES))]
    data = b"".join(frame(*parts) for parts in frames)
    return chunks(chance, damaged(chance, data, PIECES) if chance.random() < 0.3 else data)


def check(parts):
    asyncio.run(_receive(parts))


async def _receive(parts):
    loop, troubles = asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: troubles.append(context))
    link, stub = fake_link()
    _, look = link.call("look", {}, PathInfo)
    _, spawn = link.call("spawn", {}, None)
    job = SandboxProcess(link, SPAWN, Command("", "/"), lambda *_: ())
    waits = (look.result(), spawn.result(), job.exited(), job.gone(), job.pump(_discard))
    results = asyncio.gather(*waits, return_exceptions=True)
    with stub:
        stub.setblocking(False)
        with contextlib.suppress(ConnectionError):  # the host has had enough
            for part in parts:
                await loop.sock_sendall(stub, part)
                await asyncio.sleep(0)
            stub.shutdown(socket.SHUT_WR)
        for result in await results:
            assert isinstance(result, PathInfo | Exit | wire.Failure | SandboxError | None), result
    link.abort("is done")
    assert not troubles, troubles


async def _discard(data):
    pass
