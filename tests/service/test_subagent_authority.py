"""A change of the parent's mode reaches the subagents that are working."""

import asyncio

import pytest

from redea.session import events as e
from redea.session.commands import ControlSubagent, Prompt, Set
from redea.views.status import changes_for
from tests.service.test_client import next_of
from tests.support.cli import bash, call, say, together, until

HOLD = "echo 1 > early; touch {gate}/held; until [ -e {gate}/go ]; do sleep 0.05; done"


@pytest.fixture
def change_mode(redea, client_for):
    """Starts a subagent, and changes the mode between two calls of one of its replies."""

    async def change(mode, *, background):
        (gate := redea.root / "gate").mkdir()
        task = call("task", prompt="Child.", background=background)
        work = together(bash(HOLD.format(gate=gate)), bash("echo 2 > late"))
        script = {"Go.": [task, *[say("Over.")] * 4], "Child.": [work, say("Made them.")]}
        client = client_for(script, **{"sandbox.backend": "none"})
        items = client.watch(await client.new("s"), 0)
        await client.send("s", Set({"mode": "auto"}, id="auto", actor="a"), {})
        await client.send("s", Prompt("Go.", id="1", actor="a"), {})
        await asyncio.to_thread(until, (gate / "held").exists)
        for n, values in enumerate(changes_for(mode)):
            await client.send("s", Set(values, id=f"set{n}", actor="a"), {})
        (gate / "go").touch()
        return client, items

    return change


@pytest.mark.parametrize("background", [False, True])
async def test_in_ask_mode_its_next_call_is_asked_about(change_mode, background):
    _, items = await change_mode("ask", background=background)
    assert "echo 2 > late" in (await next_of(items, e.ApprovalRequested)).summary


@pytest.mark.parametrize("background", [False, True])
async def test_plan_mode_stops_it_and_it_can_go_on_later(redea, change_mode, background):
    client, items = await change_mode("plan", background=background)
    assert (await next_of(items, e.SubagentStopped)).name == "s1"
    await next_of(items, e.ApprovalRequested | e.RunEnded)
    assert not list(redea.workspace.iterdir()) and "Nothing of subagent s1" in redea.sent()
    assert "The user can resume it" in redea.sent()
    for n, values in enumerate(changes_for("auto")):
        await client.send("s", Set(values, id=f"back{n}", actor="a"), {})
    await client.send("s", ControlSubagent("s1", "resume", id="2", actor="a"), {})
    await asyncio.to_thread(redea.await_file, "late")
    assert redea.read("early") == "1\n"
