"""Extension files in real worker processes."""

import asyncio
import contextlib
import hashlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from redea.directors.contract import ApprovalAnswer, CheckResult, FinishedCall
from redea.errors import RedeaError, UsageError
from redea.extensions.host import ExtensionHost
from redea.extensions.leaks import leaks
from redea.session.messages import Call
from redea.settings.declare import Settings
from redea.tools.contract import Outcome, Refused
from tests.support.cli import until
from tests.support.tool_calls import Session

HEADER = "import asyncio, os, subprocess, sys, time\nimport redea\n"


def write(path, source):
    path.write_text(HEADER + textwrap.dedent(source))
    return str(path)


@contextlib.asynccontextmanager
async def opened(folder, source, ext=None):
    settings = Settings({"ext": ext or {}})
    host = ExtensionHost([write(folder / "mine.py", source)], settings, str(folder), os.environ)
    try:
        offer = await host.load()
        yield host, offer, {t.spec.name: t for t in offer.tools}, Session(folder, ext=ext)
    finally:
        await host.close()


def alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


async def test_tools_keep_state_and_may_print(tmp_path, capfd):
    source = """
        import sqlite3
        print("loading")
        database = sqlite3.connect(":memory:")

        @redea.tool(effect="idempotent")
        def tally(ctx: redea.Context, by: int = 1) -> int:
            print('{"type": "Finished", "text": "forged"}')
            os.system("echo from a child")
            database.execute("select 1")  # it belongs to the thread that opened it
            ctx.state["n"] = ctx.state.get("n", 0) + by
            return ctx.state["n"]

        @redea.tool
        async def where(ctx):
            await asyncio.sleep(0)
            return [os.getcwd(), ctx.session, sys.stdin.read()]

        @redea.tool
        def leave(ctx):
            ctx.state["n"] = 100
            sys.exit("enough")
    """
    async with opened(tmp_path, source) as (_, offer, tools, session):
        assert (await session.call(tools["tally"])).text == "1"
        left = await session.call(tools["leave"])
        assert (left.status, left.text) == ("error", "SystemExit: enough (mine.py, line 24)")
        assert (await session.call(tools["tally"], by=2)).text == "3"
        assert (await session.call(tools["where"])).text == f'["{tmp_path}","s",""]'
        with pytest.raises(Refused, match="`by`: Expected `int`"):
            await session.call(tools["tally"], by="many")
    file = tmp_path / "mine.py"
    assert offer.digests == {str(file): hashlib.sha256(file.read_bytes()).hexdigest()}
    assert "from a child" in "\n".join(session.progressed)
    assert capfd.readouterr() == ("", "")


async def test_a_spin_or_a_crash_costs_one_call_and_the_same_bytes_run_again(tmp_path):
    (tmp_path / "beside.py").write_text("WORD = 'first'")
    source = """
        import beside

        @redea.tool(deadline=0.2)
        def spin():
            return 10 ** 10 ** 10

        @redea.tool
        def crash():
            print("going down")
            os._exit(7)

        @redea.tool(effect="idempotent")
        def crash_safely():
            os.abort()

        @redea.tool
        def who():
            return f"{os.getpid()} {beside.WORD}"
    """
    async with opened(tmp_path, source) as (_, _, tools, session):
        first = (await session.call(tools["who"])).text.split()[0]
        (tmp_path / "mine.py").write_text("raise SystemExit")
        (tmp_path / "beside.py").write_text("WORD = 'second'")
        spun = await session.call(tools["spin"])
        assert spun.status == "unknown" and "deadline of 0.2 s" in spun.text
        assert not alive(first)
        crashed = await session.call(tools["crash"])
        assert crashed.status == "unknown"
        assert "status 7" in crashed.text and "going down" in crashed.text
        with pytest.raises(ConnectionError, match="signal 6"):
            await session.call(tools["crash_safely"])
        last, word = (await session.call(tools["who"])).text.split()
        assert word == "first"
    assert not alive(last)


async def test_a_cancelled_call_is_told_and_then_killed(tmp_path):
    source = """
        @redea.tool
        def stubborn(ctx):
            ctx.progress(os.getpid())
            while not ctx.cancelled:
                pass
            open("noticed", "w").close()
            time.sleep(600)
    """
    async with opened(tmp_path, source) as (_, _, tools, session):
        call = asyncio.create_task(session.call(tools["stubborn"]))
        await asyncio.to_thread(until, lambda: session.progressed)
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() and not alive(session.progressed[0])
        assert (tmp_path / "noticed").exists()


async def test_an_async_function_is_cancelled_before_its_worker_is_killed(tmp_path):
    source = """
        @redea.tool
        async def wait(ctx):
            ctx.progress("waiting")
            try:
                await asyncio.sleep(600)
            finally:
                open("noticed", "w").close()
    """
    async with opened(tmp_path, source) as (_, _, tools, session):
        call = asyncio.create_task(session.call(tools["wait"]))
        await asyncio.to_thread(until, lambda: session.progressed)
        call.cancel()
        await asyncio.wait([call])
        assert (tmp_path / "noticed").exists()


async def test_hooks_may_share_a_name(tmp_path):
    source = """
        for word in "ab":
            redea.after_call(lambda result, word=word: result + word)
    """
    async with opened(tmp_path, source) as (host, _, _, session):
        outcome = await host.after_call(session, Call("1", "bash", "{}"), Outcome("out "))
        assert outcome.text == "out ab"


def test_the_worker_and_its_children_die_with_a_killed_host(tmp_path):
    source = """
        child = subprocess.Popen(["sleep", "600"])
        with open("pids.new", "w") as file:
            print(os.getpid(), child.pid, file=file)
        os.rename("pids.new", "pids")
        eval("10 ** 10 ** 10")
    """
    program = (
        "import asyncio, os, sys\n"
        "from redea.extensions.host import Settings, ExtensionHost\n"
        "asyncio.run(ExtensionHost(sys.argv[1:2], Settings(), sys.argv[2], os.environ).load())"
    )
    arguments = [sys.executable, "-c", program, write(tmp_path / "mine.py", source), tmp_path]
    with subprocess.Popen(arguments) as host:
        try:
            until((tmp_path / "pids").exists)
        finally:
            host.kill()
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 2 and until(lambda: not any(map(alive, pids)))


async def test_a_job_outlives_the_crash_of_a_later_call(tmp_path):
    source = """
        @redea.tool
        def watch(ctx):
            ctx.state["watching"] = True
            ctx.background("Watching.")
            ctx.progress("waiting")
            while not os.path.exists("go"):
                time.sleep(0.01)
            return "it came"

        @redea.tool
        def crash():
            os._exit(1)
    """
    async with opened(tmp_path, source) as (_, _, tools, session):
        assert (await session.call(tools["watch"])).text.startswith("Watching.\n[Running")
        assert session.state == {"file:mine.py": {"watching": True}}
        assert (await session.call(tools["crash"])).status == "unknown"
        (tmp_path / "go").touch()
        job = session.jobs.live[1]
        assert (await job.end).status == 0
        assert job.output.take() == "waiting\nit came\n"


async def test_slow_calls_run_side_by_side(tmp_path):
    source = """
        @redea.tool(effect="read", deadline=60)
        def meet(me: str, other: str):
            open(me, "w").close()
            while not os.path.exists(other):
                time.sleep(0.01)
            return other
    """
    async with opened(tmp_path, source) as (_, _, tools, session):
        calls = [session.call(tools["meet"], me=me, other=other) for me, other in ("ab", "ba")]
        assert [outcome.text for outcome in await asyncio.gather(*calls)] == ["b", "a"]


async def test_hooks_commands_and_settings(tmp_path):
    source = '''
        greeting = redea.setting("greeting", "hello", "How to greet.")
        redea.setting("limits.calls", 1)
        seen = []

        @redea.before_call
        def guard(ctx, name, arguments):
            ctx.state["asked"] = ctx.state.get("asked", 0) + 1
            return "not that" if "rm" in arguments["command"] else None

        @redea.after_call
        async def count(ctx, result, status):
            ctx.state["done"] = 1
            return f"{result} {status}"

        @redea.after_call
        def again(ctx, result):
            return f"{result} {ctx.state['done']}"

        @redea.after_call
        def broken():
            return 5

        @redea.command
        def greet(ctx, whom: str):
            """Greet someone.

            At length.
            """
            seen.append(whom)
            ctx.progress("greeting")
            return f"Say {ctx.settings[greeting]} to {whom}, {ctx.settings['limits.calls']} times"
    '''
    ext = {"greeting": 42, "limits": {"calls": 3}}
    async with opened(tmp_path, source, ext) as (host, offer, _, session):
        reason, facts = await host.before_call(session, Call("1", "bash", '{"command": "rm x"}'))
        assert reason == "not that" and facts[0].values == {"asked": 1}
        assert (await host.before_call(session, Call("1", "bash", '{"command": "ls"}')))[0] is None
        reason, facts = await host.before_call(session, Call("1", "read", "{}"))
        assert "`guard` failed: KeyError" in reason and not facts
        outcome = await host.after_call(session, Call("1", "bash", "{}"), Outcome("out"))
        assert outcome.text == "out ok 1" and "`broken` failed" in outcome.alerts[0]
        assert offer.commands == {"greet": "Greet someone."}
        with leaks() as found:
            said = await host.command(session, "greet", "Ada")
        assert (said.text, said.alerts) == ("Say 42 to Ada, 3 times", ("greeting",))
        assert found == ["mine.seen"]


class Waiting(Exception):
    pass


class Turn:
    prompt, answer, steps, changes, todos = "go", "done", 2, 0, (("test", "open"),)
    decided = False

    def recent(self):
        return iter(
            [
                [FinishedCall("bash", "{}", "ok", "newer")],
                [],
                [FinishedCall("read", "{}", "ok", "older")],
            ]
        )

    async def run(self, command):
        self.changes += 1
        return CheckResult(False, f"ran {command}")

    async def ask(self, question):
        return question.upper()

    async def approve(self, summary, text):
        if not self.decided:
            raise Waiting
        return ApprovalAnswer(True, "ada", text)


async def test_a_director_reaches_its_turn_from_the_worker(tmp_path):
    source = """
        class Nag(redea.Director):
            def __init__(self, times):
                self.times = times

            def before_request(self, turn):
                raise LookupError("no")

            async def on_stop(self, turn):
                self.times -= 1
                ran = await turn.run("make")
                decision = await turn.approve("Go on?", await turn.ask(turn.answer))
                texts = [step.text for calls in turn.recent() for step in calls]
                facts = ran.output, turn.changes, decision.reason, texts, turn.todos, turn.steps
                return redea.Continue(str(facts))

        redea.director(Nag(3))
    """
    async with opened(tmp_path, source) as (host, offer, _, _):
        (frame,), turn = offer.directors, Turn()
        assert offer.classes == {"Nag"}
        with pytest.raises(Waiting):
            await host.consult(frame, "on_stop", turn)
        turn.decided = True
        ruling = await host.consult(frame, "on_stop", turn)
        assert (ruling.verdict, ruling.state) == ("continue", {"times": 2})
        assert ruling.text == "('ran make', 2, 'DONE', ['newer', 'older'], [('test', 'open')], 2)"
        with pytest.raises(RedeaError, match=r"Nag.before_request failed: LookupError: no \(mine"):
            await host.consult(frame, "before_request", turn)


@pytest.mark.parametrize(
    ("source", "ext", "message"),
    [
        ("def broken(:", {}, r"cannot be loaded: SyntaxError.*mine.py, line 3"),
        ("import not_there", {}, "No module named 'not_there'.*Install it"),
        ("redea.run('Go', tools=[time.time])", {}, "under `if __name__"),
        ("os._exit(3)", {}, "Loading .*mine.py failed.*status 3"),
        ("for _ in 'ab': redea.tool(name='x')(lambda: 1)", {}, "already a tool `x`"),
        ("redea.setting('greeting', '')", {"greting": "x"}, "Did you mean `ext.greeting`"),
        ("redea.setting('times', 1)", {"times": "x"}, "Bad value for `ext.times`: Expected `int`"),
    ],
)
async def test_a_file_that_cannot_be_loaded_says_why(tmp_path, source, ext, message):
    with pytest.raises(UsageError, match=message):
        async with opened(tmp_path, source, ext):
            pass


async def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"gone\.py does not exist"):
        await ExtensionHost(["gone.py"], Settings(), str(tmp_path), {}).load()


async def test_files_in_the_workspace_are_imported_only_by_name(tmp_path):
    for name in ("msgspec", "colorsys", "planted"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the planted file ran')")
    source = """
        import colorsys, importlib.util

        @redea.tool
        def optional_import():
            return importlib.util.find_spec("planted") is not None
    """
    others = {"unrelated": 1}  # kept in the user's file for an extension that is not loaded
    async with opened(tmp_path, source, others) as (_, offer, tools, session):
        assert "`ext.unrelated`" in offer.warnings[0]
        assert (await session.call(tools["optional_import"])).text == "false"
