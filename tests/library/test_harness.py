import asyncio
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import redea as lib
from redea import testing
from tests.support.cli import bash, call, say


@lib.tool(effect="idempotent")
def tally(ctx: lib.Context) -> int:
    """Count one more."""
    ctx.state["n"] = ctx.state.get("n", 0) + 1
    return ctx.state["n"]


def test_run_is_once_for_a_session(program, redea):
    options = program([call("tally"), call("tally"), say("Two.")]) | {
        "tools": [tally],
        "session": "s",
    }
    assert (
        lib.run("Count.", **options)
        == lib.run("Count.", **options)
        == lib.Result("done", "Two.", "s")
    )
    assert [result["text"] for result in redea.results()] == ["1", "2"]
    assert "tally" in redea("resume", "s", "Again.", status=2).stderr


async def test_run_works_inside_a_running_loop(program):
    assert lib.run("Hello.", **program([say("Hi.")])).text == "Hi."


def test_mistakes_are_usage_errors(program):
    with pytest.raises(lib.UsageError, match=r"context\.window"):
        lib.run("Hello.", settings={"context.windw": 1}, **program([]))
    with pytest.raises(lib.UsageError, match="prompt"):
        lib.run(" ", **program([]))


def test_importing_loads_no_engine():
    code = "import redea, sys; redea.tool, redea.Director; print(*sys.modules)"
    assert "redea.engine" not in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_an_agent_without_coding_tools_gives_a_typed_answer(program, redea):
    @dataclass
    class Count:
        n: int

    options = program([call("tally"), say("It is one."), say('```json\n{"n": 1}\n```')])
    result = lib.run(
        "Count.", tools=[tally], coding_tools=False, role="You count.", answer=Count, **options
    )
    assert (result.text, result.value) == ('{"n": 1}', Count(1))
    assert [tool["name"] for tool in redea.turns[0].body["tools"]] == ["tally"]
    assert redea.turns[0].body["system"][0]["text"].startswith("You count.")


async def test_events_stream_without_gaps_and_steering_enters(program, redea):
    gate = bash("until [ -e go ]; do sleep 0.02; done")
    async with lib.Harness(**program([gate, say("One."), say("Two.")])) as harness:
        session, seen = await harness.start("Go.", session="s"), []
        async for event in session.events(deltas=True):
            seen.append(event)
            if event.kind == "tool_started":
                await session.steer("Hurry.")
                redea.write("go", "")
        assert [x.seq for x in seen if hasattr(x, "seq")] == [x["seq"] for x in redea.events()]
        assert "".join(x.text for x in seen if x.kind == "text") == "One."
        assert "Hurry." in redea.sent()
        await session.steer("More.")
        assert (await session.wait()).text == "Two."
        assert [x.kind async for x in session.events(seen[-1].seq)][-1] == "run_ended"


async def test_a_decision_lets_the_run_go_on(program, redea):
    options = program([bash("touch a"), bash("touch b"), say("Done.")])
    async with lib.Harness(settings={"mode": "ask"}, **options) as harness:
        session = await harness.start("Go.", session="s")
        for approve in (True, False):
            assert (await session.wait()).outcome == "waiting"
            await session.decide(approve)
        assert (await session.wait()).outcome == "done"
        with pytest.raises(lib.RedeaError, match="waiting"):
            await session.decide(True)
    assert redea.statuses() == ["ok", "denied"]


@pytest.mark.parametrize("how", ["interrupt", "cancel"])
async def test_a_run_stopped_during_its_only_tool_goes_on_later(program, redea, how):
    entered = asyncio.Event()

    async def forever() -> None:
        entered.set()
        await asyncio.Event().wait()

    async with lib.Harness(tools=[forever], **program([call("forever"), say("Fine.")])) as harness:
        running = asyncio.create_task(harness.run("Go.", session="s"))
        await entered.wait()
        session = await harness.open("s")
        if how == "cancel":
            running.cancel()
        else:
            await session.interrupt()
        await asyncio.wait([running])
        assert (await session.wait()).outcome == "interrupted"
        assert (await harness.run("Go.", session="s")).text == "Fine."
    assert redea.statuses() == ["cancelled"]
    redea.assert_healthy()


async def test_tool_state_rewinds_and_forks(program, redea):
    script = [call("tally"), call("tally"), say("Done.")]
    async with lib.Harness(tools=[tally], **program(script)) as harness:
        session = await harness.start("Go.", session="s")
        await session.wait()
        first = redea.results()[0]["seq"]
        fork = await session.fork(first, session="f")
        await session.rewind(first)
        for one in (session, fork):
            await one.resume()
            await one.wait()
    assert [result["text"] for result in redea.results()] == ["1", "2", "2"]
    assert [result["text"] for result in redea.events("tool_result", "f")] == ["1", "2"]


async def test_a_harness_watches_and_steers_another_process(program, redea):
    process = redea.start([bash("touch ready; sleep 300")])
    await asyncio.to_thread(redea.await_file, "ready")
    async with lib.Harness() as harness:
        session = await harness.open("s")
        with pytest.raises(lib.RedeaError, match=str(process.pid)):
            await session.resume()
        async for event in session.events():
            if event.kind == "tool_started":
                await session.interrupt()
        assert event.outcome == "interrupted"


def test_users_can_crash_their_agent_everywhere(program):
    places, sent = [], set()

    def find(ctx: lib.Context) -> str | None:
        return "found" if sent else None

    with testing.ScriptedModel(testing.call("publish"), "Published.") as model:
        for crash in testing.crashes():
            sent.clear()

            @lib.tool(effect="reconciled", reconcile=find)
            def publish(ctx: lib.Context) -> str:
                assert not sent
                sent.add(ctx.key)
                return "sent"

            options = {"model": model.name, "base_url": model.url, "coding_tools": False}
            assert crash.run("Publish.", tools=[publish], **options).text == "Published."
            assert len(sent) == 1
            places.append(crash.place)
    assert "before writing tool_result" in places and places[-1] is None


def test_a_subagents_tool_works_on_the_subagents_files(program, redea):
    def save(path: Path) -> None:
        path.write_text("saved")

    scripts = {
        "Go.": [call("task", prompt="Child"), say("Done.")],
        "Child": [call("save", path="f"), bash("cat f"), say("ok")],
    }
    lib.run("Go.", tools=[save], session="s", **program(scripts))
    assert "+saved" in redea("diff", "s").stdout and "saved" in redea.sent(-2)


async def test_decide_answers_the_models_question(program, redea):
    options = program([call("ask", question="Which colour?"), say("Noted.")])
    async with lib.Harness(settings={"run.attended": True}, **options) as harness:
        session = await harness.start("Paint it.", session="s")
        async for event in session.events():
            if event.kind == "approval_requested":
                await session.decide(True, reason="Blue")
        assert (await session.wait()).text == "Noted."
    assert redea.texts() == ["The user answered: Blue"]
