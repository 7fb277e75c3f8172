"""A stub that dies, hangs or lies, a host that dies, and systems that refuse namespaces."""

import asyncio
import json
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from redea.sandbox import connection
from redea.sandbox.connection import MAX_BUFFERED, SandboxProcess
from redea.sandbox.contract import Command, PathInfo, SandboxError
from redea.sandbox.stub import tree, wire
from tests.support.box import run, running, start, unique_sleep, until
from tests.support.box_refusing import refusing

pytestmark = pytest.mark.slow


def parent(pid):
    return int(tree.status(pid)[1])


async def stub_of(box):
    """A running job, its sleeping process, and the stub's id as this machine knows it."""
    sleep = unique_sleep()
    process, _ = await start(box, f"setsid {sleep}; :")
    await until(lambda: running(sleep))
    return process, sleep, parent(parent(running(sleep)[0]))


async def test_a_dead_stub_is_replaced_and_leaves_nothing(box):
    process, sleep, stub = await stub_of(box)
    os.kill(stub, signal.SIGKILL)
    with pytest.raises(SandboxError, match="ended"):
        await process.exited()
    await process.kill()
    assert (await run(box, "echo again"))[0] == "again\n"
    await until(lambda: not running(sleep))


async def test_a_hung_stub_is_replaced_and_leaves_nothing(box, workspace, monkeypatch):
    _, sleep, stub = await stub_of(box)
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.01)
    os.kill(stub, signal.SIGSTOP)
    with pytest.raises(SandboxError, match="stopped answering"):
        await box.look(str(workspace))
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 1)
    assert (await run(box, "echo again"))[0] == "again\n"
    await until(lambda: not running(sleep))


async def test_a_quiet_command_is_not_a_hung_stub(opener, workspace, monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.1)
    async with opener(workspace) as box:
        assert (await run(box, "sleep 3.5"))[1].status == 0


def host(workspace, settings, script):
    module = [sys.executable, "-m", "tests.support.box_host"]
    return [*module, str(workspace), json.dumps(settings), script]


async def test_everything_dies_with_the_host(backend, request, workspace):
    sleep = unique_sleep()
    argv = host(workspace, backend, f"echo $TMPDIR > tmp; (setsid {sleep} &); {sleep}")
    landlock = "landlock" in request.node.name
    with subprocess.Popen(refusing("docker", *argv) if landlock else argv) as process:
        await until(lambda: len(running(sleep)) == 2)
        process.kill()
    await until(lambda: not running(sleep))
    if landlock:
        await until(lambda: not os.path.exists((workspace / "tmp").read_text().strip()))


@pytest.mark.parametrize("system", ["docker", "ubuntu"])
def test_landlock_takes_over_where_namespaces_are_refused(system, workspace, tmp_path):
    argv = host(workspace, {}, "echo hi > a; cat a; echo x > ../outside")
    result = json.loads(subprocess.check_output(refusing(system, *argv)))
    assert (result["confinement"], result["status"]) == ("landlock", 1)
    assert result["output"].startswith("hi\n")
    assert "weaker" in result["caveat"]
    assert "full sandbox" in result["caveat"]
    assert not (tmp_path / "outside").exists()


async def test_one_refusal_of_namespaces_weakens_only_that_sandbox(
    opener, workspace, tmp_path, monkeypatch
):
    python = shlex.join(refusing("docker", os.path.realpath(sys.executable)))
    (tmp_path / "python").write_text(f'#!/bin/sh\nexec {python} "$@"\n')
    (tmp_path / "python").chmod(0o755)
    monkeypatch.setattr(sys, "_base_executable", str(tmp_path / "python"))
    async with opener(workspace) as first:
        weak = await first.probe()
        monkeypatch.undo()
        async with opener(workspace) as second:
            full = await second.probe()
    assert (weak.confinement, weak.confined, weak.can_mount) == ("landlock", True, False)
    assert (full.confinement, full.confined, full.can_mount) == ("namespaces", True, True)
    assert "unshare" in weak.caveat and not full.caveat


def test_there_is_no_silent_fallback(workspace):
    result = subprocess.check_output(refusing("everything", *host(workspace, {}, ": > ran")))
    assert "--sandbox none" in json.loads(result)["error"]
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("yes", "text instead of starting Python"),
        ("echo redea: ready; cat /dev/urandom", "sent"),
        ("printf 'no route\\033[2J' >&2", r"ended \(no route\?\[2J\)"),
    ],
)
async def test_a_command_that_is_no_stub(opener, workspace, script, message):
    settings = {"sandbox.backend": "command", "sandbox.command": ["sh", "-c", script]}
    async with opener(workspace, settings) as box:
        with pytest.raises(SandboxError, match=message):
            await box.probe()


async def test_a_banner_before_the_stub_does_no_harm(opener, workspace):
    command = ["sh", "-c", 'echo Welcome; cd "$0" && exec "$1"', "{workspace}"]
    async with opener(workspace, {"sandbox.backend": "command", "sandbox.command": command}) as box:
        assert (await run(box, "echo hi"))[0] == "hi\n"


def frame(kind, number, payload):
    return wire.header(len(payload), kind, number) + payload


def fake_link():
    ours, theirs = socket.socketpair()
    return connection.StubConnection(SimpleNamespace(stderr=socket_file()), ours), theirs


def socket_file():
    source, sink = os.pipe()
    os.close(sink)
    return open(source, "rb")


async def test_fuzzed_frames_end_in_an_answer_or_a_sandbox_error():
    dice, troubles, outcomes = random.Random(5), [], set()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: troubles.append(context))
    values = [
        None,
        -1,
        "x",
        b"x",
        [],
        ["file", "", "x"],
        [{"status": 0, "cwd": "\0"}, []],
        [{}, []],
    ]
    values += [{"path": "/a", "kind": "file"}, {"path": 1}]
    payloads = [*map(wire.pack, values), b"", b"\x91" * 5000, b"\xdd\xff\xff\xff\xff", b"\xa1\xff"]

    async def sink(data):
        pass

    for _ in range(1500):
        pipe, stub = fake_link()
        _, look = pipe.call("look", {}, PathInfo)
        number, spawn = pipe.call("spawn", {}, None)
        job = SandboxProcess(pipe, number, Command("", "/"), lambda *_: ())
        data = bytearray()
        for _ in range(dice.randint(1, 4)):
            about = dice.choice([0, 1, 2, 2, wire.FIRST_CONNECTION + 1])
            data += frame(dice.randrange(12), about, dice.choice(payloads))
        if dice.random() < 0.3:
            data[dice.randrange(len(data))] = dice.randrange(256)
        with stub:
            stub.sendall(data)
            stub.shutdown(socket.SHUT_WR)
            waits = (look.result(), spawn.result(), job.exited(), job.gone(), job.pump(sink))
            results = await asyncio.gather(*waits, return_exceptions=True)
        outcomes.update(type(result).__name__ for result in results)
        pipe.abort("is done")
    assert not troubles
    assert outcomes == {"PathInfo", "Exit", "NoneType", "Failure", "SandboxError"}


async def test_a_stub_cannot_fill_the_hosts_memory():
    pipe, stub = fake_link()
    job = SandboxProcess(pipe, pipe.call("spawn", {}, None)[0], Command("", "/"), lambda *_: ())
    stub.setblocking(False)
    with stub, pytest.raises(ConnectionError):
        for _ in range(2 * MAX_BUFFERED >> 16):
            await asyncio.get_running_loop().sock_sendall(stub, frame(wire.DATA, 1, bytes(1 << 16)))
    assert "more output than it had room for" in str(job.error)


async def test_closing_is_final_and_leaks_nothing(opener, workspace, backend):
    before = len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks())
    async with opener(workspace, backend):
        pass
    async with opener(workspace, backend) as box:
        count = "ls /proc/self/fd | wc -l"
        first = (await run(box, count))[0]
        process, _ = await start(box, "sleep 60", input="terminal")
        assert (await run(box, count))[0] == first == "5\n"
    for call in (process.exited(), box.probe()):
        with pytest.raises(SandboxError, match="closed"):
            await call
    assert (len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks())) == before
