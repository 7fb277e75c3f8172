"""A host that lingers, as the terminal and editors use it."""

import asyncio
import math

import pytest

from redea.config.paths import find_paths
from redea.engine.host import Host
from redea.engine.opening import Options
from redea.engine.world import Services, open_store
from redea.session import events as e
from redea.session.commands import Interrupt, Prompt, Set
from redea.settings.layers import Layer
from redea.terminal.local import LocalLink
from redea.views.standing import changes_for
from tests.support.cli import bash, say


@pytest.fixture
async def hosted(redea):
    paths = find_paths(redea.env)
    services, hosts = Services(await open_store(paths, redea.env), paths, redea.env), []

    def make(script, **values):
        _, model, _, url = redea.serve(script)
        values |= {"model.name": model, "model.base_url": url, "run.attended": True}
        options = Options(str(redea.workspace), [Layer("the test", values)])
        hosts.append(Host(services, options, linger=math.inf))
        return hosts[-1], LocalLink(hosts[-1], "s")

    yield make
    await hosts[-1].close()
    await services.store.close()


async def next_of(items, kind):
    async with asyncio.timeout(30):
        return await anext(item async for item in items if isinstance(item, kind))


async def test_a_prompt_sent_as_an_interrupted_run_ends_starts_the_next(hosted, monkeypatch):
    host, link = hosted([bash("sleep 99"), say("Second.")])
    items = link.watch(await link.new(), 0)
    await link.send("s", Prompt("Go.", id="1", actor="a"), {})
    await next_of(items, e.ToolStarted)
    inbox, sent = host.services.store.inbox, asyncio.Event()

    async def slow_after_the_end(session):
        if (await host.folded("s")).state.ended:
            await sent.wait()
        return await inbox(session)

    monkeypatch.setattr(host.services.store, "inbox", slow_after_the_end)
    await link.send("s", Interrupt(id="2", actor="a"), {})
    assert (await next_of(items, e.RunEnded)).outcome == "interrupted"
    await link.send("s", Prompt("Again.", id="3", actor="a"), {})
    sent.set()
    assert (await next_of(items, e.RunEnded)).text == "Second."


async def test_plan_mode_can_be_entered_again_during_a_run(redea, hosted):
    script = [say("Plan A."), bash("until [ -e go ]; do sleep 0.05; done"), say("Plan B.")]
    _, link = hosted(script, plan=True)
    items = link.watch(await link.new(), 0)
    await link.send("s", Prompt("Go.", id="1", actor="a"), {})
    await next_of(items, e.ApprovalRequested)
    await asyncio.to_thread(redea, "approve", "s")
    await next_of(items, e.ToolStarted)
    for n, values in enumerate(changes_for("plan")):
        await link.send("s", Set(values, id=f"set{n}", actor="a"), {})
    redea.write("go", "")
    assert (await next_of(items, e.ApprovalRequested)).preview == "Plan B."


async def test_a_queued_message_does_not_restart_a_task_that_was_stopped(hosted, redea):
    host, _ = hosted([bash("sleep 300"), say("Carried on.")])
    await host.start("s", Prompt("Go.", id="1", actor="ana"))
    await next_of(host.watch("s"), e.ToolStarted)
    await host.send("s", Prompt("Later.", queue=True, id="2", actor="ana"))
    await host.send("s", Interrupt(id="3", actor="ana"))
    await host.wait("s")
    await host.send("s", Set({"mode": "ask"}, id="4", actor="ana"))
    assert (await host.wait("s")).outcome == "interrupted" and len(redea.turns) == 1
    assert "Later." in redea.events("alert")[-1]["text"]
