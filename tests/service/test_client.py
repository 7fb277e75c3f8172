"""When a session runs, and when it does not."""

import asyncio
import time

import pytest

from redea.engine.log import load
from redea.journal.contract import StoreError
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session import events as e
from redea.session.commands import Approve, Interrupt, Prompt, Set, Shell
from redea.views.status import changes_for
from tests.support.cli import bash, call, say


async def next_of(items, kind):
    async with asyncio.timeout(30):
        return await anext(item async for item in items if isinstance(item, kind))


async def test_a_prompt_sent_as_an_interrupted_run_ends_starts_the_next(client_for, monkeypatch):
    client = client_for([bash("sleep 99"), say("Second.")])
    items = client.watch(await client.new("s"), 0)
    await client.send("s", Prompt("Go.", id="1", actor="a"), {})
    await next_of(items, e.ToolStarted)
    inbox, sent = client.services.store.inbox, asyncio.Event()

    async def slow_after_the_end(session):
        if (await load(client.services.store, "s")).state.ended:
            await sent.wait()
        return await inbox(session)

    monkeypatch.setattr(client.services.store, "inbox", slow_after_the_end)
    await client.send("s", Interrupt(id="2", actor="a"), {})
    assert (await next_of(items, e.RunEnded)).outcome == "interrupted"
    await client.send("s", Prompt("Again.", id="3", actor="a"), {})
    sent.set()
    assert (await next_of(items, e.RunEnded)).text == "Second."


async def test_plan_mode_can_be_entered_again_during_a_run(redea, client_for):
    script = [say("Plan A."), bash("until [ -e go ]; do sleep 0.05; done"), say("Plan B.")]
    client = client_for(script, plan=True)
    items = client.watch(await client.new("s"), 0)
    await client.send("s", Prompt("Go.", id="1", actor="a"), {})
    await next_of(items, e.ApprovalRequested)
    await asyncio.to_thread(redea, "approve", "s")
    await next_of(items, e.ToolStarted)
    for n, values in enumerate(changes_for("plan")):
        await client.send("s", Set(values, id=f"set{n}", actor="a"), {})
    redea.write("go", "")
    assert (await next_of(items, e.ApprovalRequested)).preview == "Plan B."


async def test_a_queued_message_does_not_restart_a_task_that_was_stopped(client_for, redea):
    client = client_for([bash("sleep 300"), say("Carried on.")])
    await client.start("s", Start(Prompt("Go.", id="1", actor="ana")))
    await next_of(client.watch("s", 0), e.ToolStarted)
    await client.send("s", Prompt("Later.", queue=True, id="2", actor="ana"))
    await client.send("s", Interrupt(id="3", actor="ana"))
    await client.wait("s")
    await client.send("s", Set({"mode": "ask"}, id="4", actor="ana"))
    assert (await client.wait("s")).outcome == "interrupted" and len(redea.turns) == 1
    assert "Later." in redea.events("alert")[-1]["text"]


async def test_waiting_after_a_message_never_gives_the_answer_before_it(client_for, redea):
    owner = client_for([say("First."), say("Second.")])
    await owner.start("s", Start(Prompt("One.", id="1", actor="ana")))
    await owner.wait("s")
    hold = "touch held; until [ -e go ]; do sleep 0.05; done"
    await owner.send("s", Shell(hold, id="2", actor="ana"))
    await asyncio.to_thread(redea.await_file, "held")
    async with LocalClient.connect(environ=redea.env) as other:
        await other.send("s", Prompt("Two.", id="3", actor="bo"))
        waiting = asyncio.create_task(other.wait("s"))
        await asyncio.wait([waiting], timeout=0.3)
        redea.write("go", "")
        assert (await waiting).text == "Second."


async def test_a_message_that_the_owner_left_behind_is_run_by_its_sender(client_for, redea):
    owner = client_for([say("First."), say("Second.")])
    await owner.start("s", Start(Prompt("One.", id="1", actor="ana")))
    await owner.wait("s")
    await owner.send("s", Shell("touch held; sleep 300", id="2", actor="ana"))
    await asyncio.to_thread(redea.await_file, "held")
    async with LocalClient.connect(environ=redea.env) as other:
        await other.send("s", Prompt("Two.", id="3", actor="bo"))
        await owner.leave("s")
        assert (await other.wait("s")).text == "Second."


async def test_another_process_can_interrupt_a_persons_own_command(client_for, redea):
    client = client_for([say("First.")])
    await client.start("s", Start(Prompt("One.", id="1", actor="ana")))
    await client.wait("s")
    await client.send("s", Shell("touch held; sleep 300", id="2", actor="ana"))
    await asyncio.to_thread(redea.await_file, "held")
    await asyncio.to_thread(redea, "interrupt", "s")
    assert (await client.wait("s")).text == "First."


@pytest.mark.parametrize("background", [False, True])
async def test_a_subagents_wait_for_approval_does_not_use_up_the_deadline(client_for, background):
    task = call("task", prompt="Help.", background=background)
    parent = [task, say("Waiting."), say("Done.")]
    scripts, clock = {"Go.": parent, "Help.": [bash("touch made"), say("Helped.")]}, [time.time()]
    client = client_for(
        scripts, lambda: clock[0], **{"policy.ask": ["touch"], "budget.seconds": 0.1}
    )
    await client.start("s", Start(Prompt("Go.", id="1", actor="ana")))
    items = client.watch("s", 0)
    request = await next_of(client.watch("s", 0), e.ApprovalRequested)
    for _ in range(2 if background else 1):  # until the parent has nothing else to do
        await next_of(items, e.AssistantMessage)
    clock[0] += 3600
    await asyncio.sleep(0.3)  # the driver's timer goes off meanwhile
    await client.send("s", Approve(request.seq, id="2", actor="ana"))
    assert (await client.wait("s")).outcome == "done"


async def test_leaving_runs_none_of_the_commands_that_still_wait(client_for, redea):
    client = client_for([say("First.")])
    await client.start("s", Start(Prompt("One.", id="1", actor="ana")))
    await client.wait("s")
    await client.send("s", Shell("touch held; sleep 300", id="2", actor="ana"))
    await client.send("s", Shell("touch second", id="3", actor="ana"))
    await asyncio.to_thread(redea.await_file, "held")
    await client.leave("s")
    assert not (redea.workspace / "second").exists()


async def test_an_approval_arrives_after_the_inbox_could_not_be_read(
    client_for, redea, monkeypatch
):
    client = client_for([bash("touch made"), say("Done.")], mode="ask")
    store, failed = client.services.store, asyncio.Event()
    await client.start("s", Start(Prompt("Go.", id="1", actor="ana")))
    await next_of(client.watch("s", 0), e.ApprovalRequested)

    async def fail_once(session):
        monkeypatch.undo()
        failed.set()
        raise StoreError("The store did not answer.")

    monkeypatch.setattr(store, "inbox", fail_once)
    await asyncio.to_thread(redea, "send", "s", "--queue", "Later.")
    await failed.wait()
    await asyncio.to_thread(redea, "approve", "s")
    await next_of(client.watch("s", 0), e.ToolResult)
    assert (redea.workspace / "made").exists()


async def test_a_prompt_that_is_sent_again_gets_the_run_that_it_lacked(client_for, redea):
    client = client_for([bash("sleep 99"), say("Second.")])
    await client.start("s", Start(Prompt("Go.", id="1", actor="ana")))
    await next_of(client.watch("s", 0), e.ToolStarted)
    await client.send("s", Interrupt(id="2", actor="ana"))
    assert (await client.wait("s")).outcome == "interrupted"
    prompt = Prompt("Again.", id="3", actor="ana")
    await client.services.store.send("s", prompt, {})  # by a sender that then died
    await client.send("s", prompt)
    assert (await client.wait("s")).text == "Second."


async def test_waiting_for_an_approval_does_not_use_up_the_deadline(client_for):
    offset, settings = [0], {"mode": "ask", "budget.seconds": 600}
    client = client_for([bash("true"), say("Done.")], lambda: time.time() + offset[0], **settings)
    await client.start("s", Start(Prompt("Go.", id="1", actor="ana")))
    request = await next_of(client.watch("s", 0), e.ApprovalRequested)
    offset[0] = 3600
    await client.send("s", Set({"budget.steps": 50}, id="2", actor="ana"))
    await next_of(client.watch("s", request.seq), e.Configured)
    await client.send("s", Approve(request.seq, id="3", actor="ana"))
    assert (await client.wait("s")).text == "Done."
    assert (await client.status("s")).spent.seconds < 600


async def test_opening_a_session_that_was_approved_elsewhere_runs_nothing(client_for, redea):
    client = client_for([])
    redea.run([bash("touch made"), say("Done.")], "--mode", "ask", status=3)
    redea("approve", "s")
    await client.open("s")
    assert (await client.wait("s")).outcome == "waiting" and not redea.events("tool_started")
    assert (await client.status("s")).stalled


def test_waiting_for_a_message_that_nothing_will_run_says_so(redea):
    redea.run([say("First.")])
    redea("send", "s", "Two.")
    waited = redea("wait", "s", status=1)
    assert waited.stdout == "" and "redea resume" in waited.stderr


async def test_the_users_own_edit_of_a_hook_is_no_question(client_for, redea):
    redea.write(".husky/pre-commit", "one\n")
    redea.write("build.sh", "echo planted > .exrc; echo planted\n")
    (redea.workspace / "log").symlink_to(".envrc")
    client = client_for([say("First.")])
    await client.start("s", Start(Prompt("One.", id="1", actor="ana")))
    await client.wait("s")
    items = client.watch("s", await client.head("s"))
    typed = "echo two >> .husky/pre-commit; sed -i s/one/1/ .husky/*; sh build.sh > log"
    await client.send("s", Shell(typed, id="2", actor="ana"))
    assert (await next_of(items, e.ApprovalRequested)).summary == "change .envrc, .exrc"
    assert redea.read(".husky/pre-commit") == "1\ntwo\n"
