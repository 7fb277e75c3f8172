import asyncio
import shutil
import sys
from pathlib import Path

import pytest

from redea.settings.declare import Settings
from redea.tools import diagnostics
from redea.tools.diagnostics import check_syntax
from redea.tools.files.edit import EDIT
from redea.tools.files.write import WRITE
from tests.files.desk import open_desk
from tests.support.box import run

# A server that asks for its configuration first, and pushes diagnostics slowly and with no version.
PUSHER = r"""
import json, os, sys, time
def send(**message):
    body = json.dumps(message).encode()
    os.write(1, b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
while header := sys.stdin.buffer.readline():
    sys.stdin.buffer.readline()
    message = json.loads(sys.stdin.buffer.read(int(header.split()[1])))
    method, params = message.get("method"), message.get("params")
    if method == "initialize":
        greeting = message["id"]
        send(id="q", method="workspace/configuration", params={"items": [{}]})
    elif message.get("result") == [None]:
        send(id=greeting, result={"capabilities": {}})
    elif method in ("textDocument/didOpen", "textDocument/didChange"):
        while os.path.exists("hold"):
            time.sleep(0.01)
        text = params.get("contentChanges", [params["textDocument"]])[0]["text"]
        found = [
            {"range": {"start": {"line": number}}, "message": line}
            for number, line in enumerate(text.split("\n")) if "bad" in line
        ]
        if os.path.exists("cold"):  # it has not loaded the project yet
            found = os.remove("cold") or []
        report = {"uri": params["textDocument"]["uri"], "diagnostics": found}
        send(method="textDocument/publishDiagnostics", params=report)
    elif method == "textDocument/didClose":
        time.sleep(0.2)
        report = {"uri": params["textDocument"]["uri"], "diagnostics": []}
        send(method="textDocument/publishDiagnostics", params=report)
        time.sleep(0.2)
"""


@pytest.fixture
def patient(monkeypatch):
    """Keeps the tests right on a busy machine, where a server may need more than a second."""
    monkeypatch.setattr(diagnostics, "WAIT_SECONDS", 60)


def install_ty(desk):
    target = desk.root / ".venv/bin/ty"
    target.parent.mkdir(parents=True)
    shutil.copy(Path(sys.executable).with_name("ty"), target)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("a.py", "x = '\\d'\n", "x = 1\ndef f(:\n"),
        ("a.json", '{"a": 1}', '{"a": 1,\n"b"}'),
        ("tsconfig.json", '{"a": "//", // why\n"b": [1,],}', '{"a": 1 // why\n"b": 2}'),
        ("a.toml", "a = 1\n", "a = 1\na = 2\n"),
        ("a.yml", "a: !Ref ${{ b }}\n---\nc: d\n", "a: 1\nb: c: d\n"),
        ("a.xml", "<?xml version='1.0' encoding='utf-16'?><a/>", "<a>\n</b>"),
    ],
)
def test_syntax(name, good, bad):
    assert check_syntax(f"/{name}", good) is None
    assert check_syntax(f"/{name}", bad).line == 2


@pytest.mark.parametrize("name", ["a.py", "a.json", "a.toml", "a.yaml", "a.xml", "a.jsonc"])
def test_odd_text_does_not_break_a_checker(name):
    for text in ("a = " + "[" * 100_000, "[" * 100_000, "-" * 100_000 + "1", "\0", "9" * 9000):
        problem = check_syntax(name, text)
        assert problem is None or problem.message


async def test_only_a_syntax_error_that_is_new_is_reported(desk):
    assert "a.py:2: syntax" in await desk.ok(WRITE, path="a.py", content="x = 1\ny = (\n")
    assert await desk.ok(EDIT, path="a.py", old="x = 1", new="\nx = 2") == "Edited a.py at line 1."
    assert await desk.ok(EDIT, path="a.py", old="(", new="()") == "Edited a.py at line 3."


async def test_a_real_server_reports_what_an_edit_introduced(desk, patient):
    install_ty(desk)
    desk.settings = Settings()
    desk.put("my app/a.py", "print(old_mistake)\nx = 1\n")
    text = await desk.ok(EDIT, path="my app/a.py", old="print(", new="x = new_mistake\nprint(")
    assert "my app/a.py:1:" in text and "new_mistake" in text and "old_mistake" not in text
    assert "problems" not in await desk.ok(EDIT, path="my app/a.py", old="new_mistake", new="2")
    assert "problems" not in await desk.ok(WRITE, path="b.py", content="def f(): ...\n")
    text = await desk.ok(WRITE, path="c.py", content="from b import f\nf(1)\n")
    assert "c.py:2:" in text and "c.py:1:" not in text
    await run(desk.sandbox, "echo 'def g(): ...' >> b.py; echo 'h = 1' > d.py")
    text = await desk.ok(WRITE, path="e.py", content="from b import g\nfrom d import h\n")
    assert "problems" not in text


@pytest.mark.system
async def test_typescripts_server_blames_no_edit_for_an_old_error(desk, patient):
    shutil.copytree(Path.home() / ".cache/redea-ci/typescript", desk.root, True, dirs_exist_ok=True)
    desk.settings = Settings()
    desk.put("a.ts", "export const old: string = 9;\nexport const n: number = 0;\n")
    for n in range(3):
        assert "problems" not in await desk.ok(
            EDIT, path="a.ts", old=f"= {n};\n", new=f"= {n + 1};\n"
        )
    text = await desk.ok(EDIT, path="a.ts", old="= 3;", new="= true;")
    assert "a.ts:2: Type 'boolean'" in text and "a.ts:1:" not in text


async def test_a_list_that_is_empty_from_a_start_or_a_close_is_not_believed(desk, patient):
    desk.put("server.py", PUSHER)
    desk.settings = Settings({"diagnostics.servers": {"x": "python3 server.py"}})
    desk.put("cold", "")
    desk.put("a.x", "bad before\n0\n")
    assert "bad" not in await desk.ok(EDIT, path="a.x", old="0", new="1")
    assert "bad" not in await desk.ok(EDIT, path="a.x", old="1", new="2")
    text = await desk.ok(EDIT, path="a.x", old="2", new="bad now")
    assert text.endswith("New problems:\na.x:2: bad now")


@pytest.mark.parametrize("values", [{"mode": "ask"}, {"sandbox.backend": "none", "mode": "auto"}])
async def test_no_server_starts_unasked_where_commands_need_more_care(tmp_path, patient, values):
    async with open_desk(tmp_path, values) as desk:
        desk.settings = Settings(values)
        desk.put(".venv/bin/ty", "#!/bin/sh\ntouch started\n").chmod(0o755)
        await desk.ok(WRITE, path="a.py", content="x = 1\n")
        assert not (tmp_path / "started").exists()


async def test_a_slow_server_does_not_hold_the_step_and_is_heard_later(desk):
    desk.put("server.py", PUSHER)
    desk.settings = Settings({"diagnostics.servers": {"x": "python3 server.py"}})
    hold = desk.put("hold", "")
    desk.put("a.x", "bad before\n")
    assert "bad" not in await desk.ok(WRITE, path="a.x", content="bad now\nbad before\n")
    hold.unlink()
    async with asyncio.timeout(60):
        while "bad" not in (text := await desk.ok(WRITE, path="other", content="")):
            await asyncio.sleep(0.05)
    assert text.endswith("An earlier change had these problems:\na.x:1: bad now")


@pytest.mark.parametrize(
    "script",
    [
        "no-such-server",
        "yes",
        r"printf 'Content-Length: 999999999\r\n\r\n'; sleep 99",
        r"printf 'Content-Length: 2\r\n\r\n[]'; sleep 99",
        r"""read; printf 'Content-Length: 19\r\n\r\n{"id":1,"result":7}'; sleep 99""",
    ],
)
async def test_a_broken_server_costs_the_edit_nothing_and_is_given_up(desk, patient, script):
    desk.settings = Settings({"diagnostics.servers": {"x": f"echo >> starts; {script}"}})
    for number in range(4):
        assert (await desk.ok(WRITE, path=f"{number}.x", content="a")).endswith("(1 line).")
    assert (desk.root / "starts").read_text() == "\n\n"
