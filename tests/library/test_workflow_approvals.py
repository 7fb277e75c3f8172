"""A workflow's approval holds for its files and its arguments, up to the effect."""

import dataclasses
import functools
import getpass
import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import redea as lib
from redea import testing
from redea.sandbox.stub import fingerprint
from tests.support.cli import call, say

pytestmark = pytest.mark.slow


@dataclasses.dataclass
class Target:
    name: str


class Client:
    def __init__(self, url):
        self._url, self.sent = url, []


def closure(name):
    return lambda: name


def publish(source: Path) -> str:
    (shutil.copytree if source.is_dir() else shutil.copy)(source, "published")
    return "out"


def append(path: str, line: str) -> None:
    with open(path, "a") as file:
        file.write(f"{line}\n")


def is_sound(path: Path) -> bool:
    return "nonsense" not in path.read_text()


def requests(redea):
    return redea.events("approval_requested")


def ran(redea, name):
    return [e["name"] for e in redea.results() if e["status"] == "ok"].count(name)


@pytest.mark.parametrize(
    "make",
    [
        str,
        Path,
        Target,
        Client,
        closure,
        lambda name: {"targets": [name]},
        lambda name: functools.partial(print, name),
    ],
)
def test_an_approval_is_for_the_arguments_that_it_was_given_for(program, redea, make):
    @lib.workflow
    async def release(flow, target):
        await flow.approve("Release?")
        await flow.step(append, "published", "once")

    assert lib.run(release(make("staging")), session="s").text.endswith(": approve Release?")
    redea("approve", "s")
    refused = lib.run(release(make("production")), session="s")
    assert refused.outcome == "failed" and "another `target`" in refused.text
    assert not (redea.workspace / "published").exists()
    assert lib.run(release(target=make("staging")), session="s").outcome == "done"
    with pytest.raises(lib.UsageError, match="is done"):
        lib.run(release(make("production")), session="s")
    assert lib.run(release(make("staging")), session="s").outcome == "done"
    assert redea.read("published") == "once\n"


PROGRAM = """
import argparse, dataclasses, datetime, logging, os, pathlib, sqlite3, threading, time, uuid
import httpx2, pydantic, redea, xmlrpc.client

class Login(pydantic.BaseModel):
    password: pydantic.SecretStr

class Client:
    def __init__(self, url, password):
        self.url, self.password, self.lock = url, password, threading.Lock()
        self.id, self.since, self.pid = uuid.uuid4().hex, time.time(), os.getpid()
        self.itself = self

    def send(self) -> str:
        return f"sent to {self.url}"

@dataclasses.dataclass
class Plan:
    regions: set
    day: datetime.date
    client: Client

@redea.workflow
async def release(flow, client, *more, token):
    await flow.approve("Release?")
    return await flow.step(client.send)

client = Client("https://staging.example", "hunter2-hunter2")
plan = Plan({"eu", "us", "asia", "africa"}, datetime.date(2030, 1, 1), client)
more = [plan, pathlib.Path("dist"), lambda: client, print, object(), Client, client.send, b"\\xff"]
more += [sqlite3.connect(":memory:"), logging.getLogger("x"), argparse.Namespace(a=1), iter([1])]
more += [xmlrpc.client.ServerProxy("http://127.0.0.1:1"), httpx2.Client()]
more += [Login(password="hunter2")]
print(redea.run(release(client, *more, token="open-sesame-42"), session="s").text)
"""


def test_any_argument_works_in_another_process_and_none_is_stored(redea):
    (program := redea.root / "release.py").write_text(PROGRAM)
    run = functools.partial(
        subprocess.check_output, [sys.executable, program], cwd=redea.workspace, env=redea.env
    )
    assert b"Waiting" in run()
    redea("approve", "s")
    assert run() == run() == b"sent to https://staging.example\n"
    assert b"hunter2" not in redea.stored() and b"open-sesame" not in redea.stored()


def test_a_mistake_in_the_arguments_can_be_mended_while_nothing_is_approved(program, redea):
    @lib.workflow
    async def ship(flow, name):
        return await flow.step(publish, Path(name))

    redea.write("notes", "x")
    assert lib.run(ship("ntoes"), session="s").outcome == "failed"
    assert lib.run(ship("notes"), session="s").text == "out"


def by_name(source: str) -> None:
    shutil.copy(source, "published")


def by_list(sources: list[Path]) -> None:
    shutil.copy(sources[0], "published")


def by_command(command: str) -> None:
    subprocess.run(command, shell=True, check=True)


def by_folder(folder: Path) -> None:
    shutil.copy(folder / "notes", "published")


def by_constant() -> None:
    shutil.copy("out/notes", "published")


@pytest.mark.parametrize(
    "step",
    [
        (publish, "out/notes"),
        (by_name, "./out/notes"),
        (by_name, "link"),
        (by_list, [Path("out/notes")]),
        (by_command, "cp 'out/notes' published"),
        (by_folder, Path("out")),
        (by_constant,),
        (functools.partial(by_name, "out/notes"),),
    ],
)
def test_an_approval_binds_every_later_step_that_gets_the_file(program, redea, step):
    @lib.workflow
    async def ship(flow):
        await flow.gate(is_sound, "out/notes")
        (digest,) = await flow.approve("Ship it?", "out/notes")
        await flow.step(append, "out/notes", "late")
        await flow.step(append, "log", digest)
        await flow.step(*step)

    (redea.workspace / "link").symlink_to(redea.write("out/notes", "first\n"))
    lib.run(ship, session="s")
    redea("approve", "s")
    assert lib.run(ship, session="s").outcome == "waiting"
    assert not (redea.workspace / "published").exists()
    first, second = requests(redea)
    assert "\n+first" in first["preview"] and "\n first\n+late" in second["preview"]
    redea("approve", "s")
    assert lib.run(ship, session="s").outcome == "done"
    assert redea.read("published") == "first\nlate\n" and ran(redea, "is_sound") == 2
    assert redea.read("log") == hashlib.sha256(b"first\n").hexdigest() + "\n"


@lib.workflow
async def amend_and_ship(flow, line):
    await flow.gate(is_sound, Path("notes"))
    await flow.approve("Ship it?", "notes")
    await flow.step(append, "notes", line)
    return await flow.step(publish, "notes")


def test_a_second_check_that_fails_stops_the_run_and_is_tried_again(program, redea):
    redea.write("notes", "first\n")
    lib.run(amend_and_ship("nonsense"), session="s")
    redea("approve", "s")
    assert "did not pass" in lib.run(amend_and_ship("nonsense"), session="s").text
    redea.write("notes", "mended\n")
    assert lib.run(amend_and_ship("nonsense"), session="s").outcome == "waiting"
    redea("deny", "s", "--reason", "Too short.")
    assert "Too short." in lib.run(amend_and_ship("nonsense"), session="s").text
    assert not (redea.workspace / "published").exists()
    redea.write("notes", "first\n")
    assert lib.run(amend_and_ship("nonsense"), session="s").text == "out"
    assert ran(redea, "append") == 1 and len(requests(redea)) == 2


def test_a_crash_around_a_second_approval_repeats_no_effect(program, redea):
    for crash in testing.crashes():
        redea.write("notes", "first\n")
        (redea.workspace / "published").unlink(missing_ok=True)
        result = crash.run(amend_and_ship("late"), approve=True)
        assert redea.read("notes") in ("first\n", "first\nlate\n"), crash
        if result.outcome == "done":
            assert redea.read("published") == "first\nlate\n", crash
        else:
            assert "whether this took effect" in result.text, crash


def test_a_subagent_is_not_given_a_file_that_changed_since_its_approval(program, redea):
    @lib.workflow
    async def announce(flow):
        await flow.approve("Announce it?", "notes")
        await flow.step(append, "notes", "late")
        await flow.agent("Write an announcement from notes.")

    redea.write("notes", "first\n")
    options = program([say("Done.")])
    lib.run(announce, session="s", **options)
    redea("approve", "s")
    assert lib.run(announce, session="s", **options).outcome == "waiting"
    assert not redea.model.requests


def test_a_step_that_waited_for_its_own_approval_is_bound_too(program, redea):
    @lib.workflow
    async def ship(flow):
        await flow.gate(is_sound, Path("notes"))
        await flow.step(lib.tool(approval=True)(by_name), "notes")

    redea.write("notes", "first\n")
    lib.run(ship, session="s")
    redea("approve", "s")
    redea.write("notes", "nonsense\n")
    assert "did not pass" in lib.run(ship, session="s").text
    assert not (redea.workspace / "published").exists()


def test_rounds_of_approval_and_a_file_that_is_moved_away_ask_nothing_extra(program, redea):
    def move(source: str, target: str) -> None:
        shutil.move(source, target)

    @lib.workflow
    async def rounds(flow):
        for name in "abc":
            await flow.step(append, "notes", name)
            await flow.gate(is_sound, Path("notes"))
            await flow.approve(f"Ship {name}?", "notes")
            await flow.step(by_name, "notes")
        await flow.step(move, "notes", "archived")
        await flow.step(append, "log", "Shipped notes")

    while lib.run(rounds, session="s").outcome == "waiting":
        redea("approve", "s")
    assert redea.read("log") == "Shipped notes\n"
    assert len(requests(redea)) == ran(redea, "is_sound") == 3


@lib.workflow
async def ship_folder(flow):
    await flow.approve("Ship it?", "dist")
    return await flow.step(publish, "dist")


CHANGES = {
    "echo two > dist/sub/r.txt": "-one\n+two",
    "echo new > dist/.added": "+++ dist/.added\n@@ -0,0 +1 @@\n+new",
    "rm dist/sub/r.txt": "dist/sub/r.txt (removed)",
    "chmod +x dist/sub/r.txt": "the same text",
    "echo other > elsewhere/linked": "-linked\n+other",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_folder_is_bound_by_its_tree(program, redea, change):
    redea.write("dist/sub/r.txt", "one\n")
    redea.write("dist/picture", b"\0\1\2")
    (redea.workspace / "dist/link").symlink_to(redea.write("elsewhere/linked", "linked\n").parent)
    assert lib.run(ship_folder, session="s").outcome == "waiting"
    redea("approve", "s")
    by_command(change)
    assert lib.run(ship_folder, session="s").outcome == "waiting"
    first, second = (request["preview"] for request in requests(redea))
    assert "+one" in first and "dist/picture (not shown: 3 bytes)" in first
    assert CHANGES[change] in second and "picture" not in second
    redea("approve", "s")
    assert lib.run(ship_folder, session="s").text == "out"


def test_a_huge_folder_is_bound_without_reading_it_all_or_else_refused(program, redea, monkeypatch):
    monkeypatch.setattr(fingerprint, "MAX_READ_FILES", 2)
    for name in "abcd":
        redea.write(f"dist/{name}", "one")
    lib.run(ship_folder, session="s")
    redea("approve", "s")
    by_command("cp -p dist/d kept; printf two > dist/d; touch -r kept dist/d")
    assert lib.run(ship_folder, session="s").outcome == "waiting"
    monkeypatch.setattr(fingerprint, "MAX_ENTRIES", 3)
    assert "Name a smaller folder" in lib.run(ship_folder, session="t").text


def test_the_approver_is_shown_no_secret_and_no_hidden_file_but_both_are_bound(program, redea):
    redea.write("dist/.env", "PAY_SECRET=c2VjcmV0LXZhbHVlLTE\n")
    redea.write("dist/hidden", "for nobody")
    settings = {"sandbox.hide": ["dist/hidden"]}
    lib.run(ship_folder, session="s", settings=settings)
    redea("approve", "s")
    redea.write("dist/hidden", "for nobody else")
    assert lib.run(ship_folder, session="s").outcome == "waiting"
    previews = str(requests(redea))
    assert "PAY_SECRET" in previews and "c2Vj" not in previews and "for nobody" not in previews


def test_a_gate_may_leave_files_in_the_folder_that_it_checks(program, redea):
    def run_tests(folder: Path) -> bool:
        append(str(folder / "report"), "passed")
        return True

    def lint(folder: Path) -> bool:
        return run_tests(folder)

    @lib.workflow
    async def ship(flow, gates):
        for gate in gates:
            await flow.gate(gate, Path("dist"))
        return await flow.step(publish, "dist")

    redea.write("dist/r.txt", "one")
    assert "Stop what writes there" in lib.run(ship([run_tests, lint])).text
    assert lib.run(ship([run_tests])).text == "out"


def test_an_approval_can_name_who_may_give_it(program, redea):
    @lib.workflow
    async def ship(flow):
        await flow.approve("Ship it?", by=getpass.getuser())
        await flow.approve("Really?", by=["ana", "rui"])

    settings = {"policy.ask": ["approve"]}
    lib.run(ship, session="s", settings=settings)
    redea("approve", "s", "--scope", "always")
    assert lib.run(ship, session="s").outcome == "waiting"
    assert "Only ana or rui" in redea("approve", "s", status=1).stderr


@pytest.mark.parametrize("together", [False, True])
def test_the_budget_of_steps_holds(program, redea, together):
    @lib.workflow
    async def long(flow):
        steps = [flow.step(append, "log", str(n)) for n in range(30)]
        for step in [flow.parallel(*steps)] if together else steps:
            await step

    assert lib.run(long, session="s", settings={"budget.steps": 12}).outcome == "limit"
    assert len(redea.read("log").split()) == 12
    assert lib.run(long, session="s", settings={"budget.steps": 30}).outcome == "done"
    assert sorted(map(int, redea.read("log").split())) == list(range(30))


def test_the_budget_of_cost_holds(program, redea):
    @lib.workflow
    async def costly(flow):
        await flow.agent("Think.")
        await flow.step(append, "log", "after")

    settings = {"budget.cost": 0.001, "model.price": {"input": 1000, "output": 1000}}
    options = program([say("Thought."), call("read", path=".")])
    assert lib.run(costly, settings=settings, **options).outcome == "limit"
    assert not (redea.workspace / "log").exists()


class Judge(lib.Director):
    def on_stop(self, turn):
        return lib.Fail("No.")


@pytest.mark.parametrize(
    "check",
    [
        {"settings": {"verify.command": "false"}},
        {"settings": {"goal": "It is out."}},
        {"settings": {"plan": True}},
        {"directors": [Judge()]},
    ],
)
def test_a_check_that_would_come_after_the_effect_is_refused(program, redea, check):
    redea.write("notes", "first\n")
    with pytest.raises(lib.UsageError, match=r"flow\.gate"):
        lib.run(amend_and_ship("late"), session="s", **check)
    assert lib.run(amend_and_ship("late"), session="s").outcome == "waiting"
    redea("approve", "s")
    with pytest.raises(lib.UsageError, match=r"flow\.gate"):
        lib.run(amend_and_ship("late"), session="s", **check)
    assert redea.read("notes") == "first\n"


def test_a_check_in_the_projects_settings_can_be_left_out_for_a_workflow(program, redea):
    redea.write("dist/r.txt", "one")
    redea.write(".redea/config.toml", 'verify.command = "false"')
    redea("trust")
    with pytest.raises(lib.UsageError, match=r"config\.toml"):
        lib.run(ship_folder)
    assert lib.run(ship_folder, settings={"verify.command": ""}).outcome == "waiting"
