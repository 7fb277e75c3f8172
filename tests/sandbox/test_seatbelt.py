"""The backend for macOS, as far as Linux can run it: its profile, and its stub under stand-ins."""

import os
import re
import socket
import sys
from pathlib import Path

import pytest

from redea.sandbox import auto_run
from redea.sandbox.backends import seatbelt
from redea.sandbox.contract import Command, FileError, SandboxError, SearchQuery
from redea.sandbox.stub import darwin, tree
from redea.sandbox.stub_process import BACKENDS
from redea.settings.declare import Settings
from tests.support.box import run, running, start, unique_sleep, until

STAND_IN = f"exec {sys.executable} {Path(__file__).parents[1]}/support/sandbox_exec.py"


@pytest.fixture
def sandbox_exec(tmp_path, monkeypatch):
    """Makes Seatbelt the native backend, with a shell script for `sandbox-exec`."""
    program = tmp_path / "sandbox-exec"
    monkeypatch.setitem(BACKENDS, "native", seatbelt.SeatbeltBackend)
    monkeypatch.setattr(seatbelt, "SANDBOX_EXEC", str(program))

    def install(script):
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    return install


def test_the_profile_has_the_zones_in_order_and_no_path_in_its_text(tmp_path):
    work = tmp_path / 'a") (allow default) ;\n\\'
    (work / ".git").mkdir(parents=True)
    zones = {
        f"{work}/deep/er/key": "hidden",
        f"{work}/.git/hooks": "protected",
        f"{work}/new/.git/hooks": "protected",
        str(work): "write",
        "/usr": "read",
        "/dev": "read",
    }
    text, paths = seatbelt.profile(zones, {8123, 5432}, has_hosts=False)
    assert text.startswith("(version 1)\n(deny default)\n")
    assert "allow default" not in text and str(tmp_path) not in text
    assert text.count("(") == text.count(")")

    def rules(operation):
        found = re.findall(rf'\((\w+) {re.escape(operation)} .*param "(\w+)', text)
        return [(verdict, paths[name].replace(str(work), "W")) for verdict, name in found]

    inside = [("allow", "W"), ("deny", "W/.git/hooks"), ("deny", "W/deep/er/key")]
    for operation in ("file-write* file-link", "network-outbound"):
        assert [rule for rule in rules(operation) if rule != ("deny", "/usr")] == inside
    assert {path: verdict for verdict, path in rules("file-read*")} == {
        "/usr": "allow",
        "W": "allow",
        "W/.git/hooks": "allow",
        "W/deep/er/key": "deny",
    }
    assert rules("file-write-unlink") == [
        ("deny", x) for x in ("W", "W/.git", "W/deep", "W/deep/er")
    ]
    assert re.findall(r'remote \w+ "(.*?)"', text) == ["localhost:5432", "localhost:8123"]
    assert not re.search(r"(?i)launchservices|appleevent|lsopen|security(d|server)|trustd", text)
    wider, _ = seatbelt.profile(zones, {None}, has_hosts=True)
    assert '(remote tcp "localhost:*")' in wider and "trustd" in wider


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "this system has no .*sandbox-exec"),
        (
            'while [ "$1" != -- ]; do shift; done; shift; exec "$@"',
            "write outside.*hidden.*connect",
        ),
        (f'{STAND_IN} read,write "$@"', r"which could connect past the proxy\."),
        (f'{STAND_IN} write,connect "$@"', "which could list a folder outside, read a hidden file"),
        (f'{STAND_IN} read,connect "$@"', "which could write outside"),
        ("exit 0", "it ended"),
        ("echo unbound variable >&2; exit 65", "unbound variable"),
        # It denies every connection, and then the attempt at one shows nothing.
        (
            f'p=$(echo "$2" | grep -v "remote tcp"); shift 2; {STAND_IN} read,write,connect -p "$p" "$@"',  # noqa: E501
            "could not do what is allowed",
        ),
    ],
)
async def test_a_box_that_is_not_proven_does_not_start(
    sandbox_exec, opener, workspace, script, message
):
    if script:
        sandbox_exec(script)
    async with opener(workspace) as box:
        with pytest.raises(SandboxError, match=f"cannot start.*{message}"):
            await run(box, "touch ran", workspace)
    assert not os.listdir(workspace)


async def test_a_box_that_is_confined_works(sandbox_exec, opener, workspace, home):
    sandbox_exec(f'{STAND_IN} read,write,connect "$@"')
    (home / "diary").write_text("made-up-secret")
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        listed, unlisted = one.getsockname()[1], two.getsockname()[1]
        async with opener(workspace, {"network.allow": [f"127.0.0.1:{listed}"]}) as box:
            probe = await box.probe()
            assert (probe.confinement, probe.confined) == ("seatbelt", True)
            assert probe.system.startswith("macOS") and "never run it on a Mac" in probe.caveat
            output, end = await run(
                box, "mkdir d; cd d; export A=1; echo x >a; echo $HOME; yes | :"
            )
            assert (end.cwd, end.variables) == (f"{workspace}/d", {"A": "1"})
            scratch = Path(output.strip()).parent
            assert len((await box.search(SearchQuery(str(workspace), "x"))).hits) == 1
            assert "sandbox.read" in await box.explain((await run(box, f"cat {home}/diary"))[0])
            for script, cause in (("echo \0", "NUL"), ("#" * 8_000_000, "too long")):
                with pytest.raises(FileError, match=cause):
                    await run(box, script)

            ports = (listed, "${HTTP_PROXY##*:}", unlisted)
            ends = [(await run(box, f": </dev/tcp/127.0.0.1/{port}"))[1].status for port in ports]
            assert ends == [0, 0, 1]
            hint = await box.explain(
                f"Failed to connect to localhost port {unlisted}", Command("", "/")
            )
            assert f"127.0.0.1:{unlisted}" in hint
            with pytest.raises(FileError, match="open localhost:3000"):
                await box.publish(3000)

            process, output = await start(box, "read x </dev/tty; echo got $x", input="terminal")
            await process.write(b"it\n")
            await process.exited()
            assert "got it" in output.text
            sleep = unique_sleep()
            assert (await run(box, f"{sleep} &"))[1].survivors
            await until(lambda: running(sleep))
    await until(lambda: not running(sleep))
    assert not [*scratch.parent.glob(f"{scratch.name}*")]


def test_the_first_allowed_host_needs_a_new_profile(environ):
    hosts, more = (Settings({"network.allow": names}) for names in (["pypi"], ["pypi", "npm"]))
    assert not seatbelt.SeatbeltBackend(Settings({}), environ).can_adopt(hosts)
    assert seatbelt.SeatbeltBackend(hosts, environ).can_adopt(more)


def test_a_process_that_left_its_session_is_known_by_its_parent(monkeypatch):
    # By process id: its unique id, its parent's, and its session.
    table = {50: (500, 1, 50), 7: (502, 501, 7), 60: (501, 500, 60), 9: (90, 1, 9)}
    monkeypatch.setattr(darwin, "pids", lambda: list(table))
    monkeypatch.setattr(darwin, "lineage", table.get)
    monkeypatch.setattr(tree, "darwin", darwin, raising=False)
    monkeypatch.setattr(tree, "signal", lambda *_: False)
    finder = tree.ProcessFinder(1)
    assert finder.by_descent({50: 3}) == {3: [50, 60, 7]}
    del table[50], table[60]
    assert finder.by_descent({50: 3}) == {3: [7]}


def test_another_case_is_the_same_name(tmp_path, monkeypatch):
    (tmp_path / "Café").mkdir()
    (tmp_path / "Café/.env").touch()
    monkeypatch.setattr(os.path, "lexists", lambda path: True)  # as on APFS
    assert darwin.as_on_disk(f"{tmp_path}/cafe\u0301/.ENV") == f"{tmp_path}/Café/.env"
    monkeypatch.setattr(auto_run, "IGNORES_CASE", True)
    monkeypatch.setattr(auto_run, "_matcher", auto_run._matcher.__wrapped__)
    assert auto_run.AutoRunPaths([str(tmp_path)]).match(f"{tmp_path}/.ENVRC")
