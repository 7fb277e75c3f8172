"""Conversations: turns, deps, usage, approvers, keys and history."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

import redea as lib
from redea import testing
from redea.journal.contract import StoreError
from redea.journal.sqlite import SqliteStore
from tests.support.cli import call, say, until
from tests.support.gateway import Gateway, error

PRICED = {"model.price": {"input": 1, "output": 2}}


@pytest.fixture
def chat(program):
    """Returns a function from a script to the options of an agent without coding tools."""
    return lambda script, **more: program(script) | {"coding_tools": False, "tools": [whose]} | more


@lib.tool(effect="read")
def whose(ctx: lib.Context) -> str:
    """Name the customer."""
    return ctx.deps["customer"]


@lib.tool(effect="idempotent", approval=True)
async def refund(ctx: lib.Context, order: int) -> str:
    """Refund an order."""
    ctx.deps["refunds"][ctx.key] = order
    return "Refunded."


def said(redea, session="s"):
    return [event["text"] for event in redea.events("user_message", session)]


def test_send_adds_a_turn_unless_its_id_was_sent(chat, redea):
    script = [say("One."), call("whose"), say("Two."), say("Three.")]
    options = chat(script, session="s", settings=PRICED)
    first = lib.send("Hi.", id="a", **options)
    second = lib.send("Hi.", id="b", deps={"customer": "c-7", "pin": "pin-of-c-7"}, **options)
    assert lib.send("Hi.", **options).text == "Three."
    events = redea.events()
    for id, before in (("a", first), ("b", second)):
        again = lib.send("Hi.", id=id, **options)
        assert (again, again.usage) == (before, before.usage)
    assert (first.text, second.text, second.requests) == ("One.", "Two.", [])
    assert redea.events() == events and said(redea) == ["Hi."] * 3 and redea.texts() == ["c-7"]
    assert b"pin-of" not in redea.stored() and "pin-of" not in redea.sent()
    replies = redea.events("assistant_message")[1:3]
    assert second.usage.input == sum(reply["usage"]["input"] for reply in replies) > 0
    assert second.usage.output == sum(reply["usage"]["output"] for reply in replies) > 0
    assert second.usage.cost == pytest.approx(sum(reply["cost"] for reply in replies))
    assert second.usage.cost > 0
    redea.assert_healthy()


async def test_messages_that_come_at_once_each_get_their_turn_and_their_deps(chat, redea):
    script = [step for n in range(3) for step in (call("whose"), say(f"Answer {n}."))]
    async with lib.Harness(**chat({"Chat": script})) as harness:
        results = await asyncio.gather(
            *(
                harness.send(f"Chat {name}{n}", session=name, id=n, deps={"customer": name + n})
                for name in "stu"
                for n in "0121"
            )
        )
    for place, name in enumerate("stu"):
        order = [text[-1] for text in said(redea, name)]
        assert sorted(order) == ["0", "1", "2"]
        answers = [result.text for result in results[4 * place : 4 * place + 4]]
        assert answers == [f"Answer {order.index(n)}." for n in "0121"]
        assert [x["text"] for x in redea.events("tool_result", name)] == [name + n for n in order]
    assert results[0].usage.cost is None


def test_harnesses_that_share_a_store_take_turns(chat, redea):
    options = chat([call("whose"), say("A."), call("whose"), say("B.")], session="s")
    with ThreadPoolExecutor() as pool:
        answers = [*pool.map(lambda n: lib.send(n, id=n, deps={"customer": n}, **options), "xyx")]
    assert sorted(said(redea)) == ["x", "y"] and redea.texts() == said(redea)
    assert [one.text for one in answers] == [["A.", "B."][said(redea).index(n)] for n in "xyx"]


async def test_a_named_person_decides_and_the_turn_goes_on(chat, redea):
    settings, deps = (
        {"policy.approvers": [{"rule": "tool(refund)", "by": ["rui"]}]},
        {"refunds": {}},
    )
    options = chat([call("refund", order=7), say("Paid.")], tools=[refund], settings=settings)
    waiting = lib.send("Refund it.", session="s", id="a", **options)
    (request,) = waiting.requests
    assert (waiting.outcome, request.name, request.arguments) == ("waiting", "refund", {"order": 7})
    async with lib.Harness(**options) as harness:
        session = await harness.open("s", deps=deps)
        assert await session.send("Hello?", id="b") == waiting
        with pytest.raises(lib.RedeaError, match="Only rui"):
            await session.decide(True, by="ana")
        for wrong in ({"approve": "false"}, {"approve": request}, {"by": " "}, {"request": "9"}):
            with pytest.raises(lib.UsageError, match=next(iter(wrong))):
                await session.decide(**{"approve": True} | wrong)
        await session.decide(True, request=request, by="rui")
        for text, id in (("Refund it.", "a"), ("Hello?", "b")):
            assert await session.send(text, id=id) == lib.Result("done", "Paid.", "s")
        events = [event async for event in session.events()]
    (decided,) = (event for event in events if isinstance(event, lib.ApprovalDecided))
    assert (decided.actor, decided.request, [*deps["refunds"].values()]) == ("rui", request.id, [7])
    assert json.loads(json.dumps([*map(asdict, events)]))[-1]["outcome"] == "done"
    assert said(redea) == ["Refund it.", "Hello?"] and "Hello?" in redea.sent()


async def test_of_two_decisions_at_once_the_later_is_refused(chat, redea):
    options = chat([call("refund", order=7), say("No.")], tools=[refund], deps={"refunds": {}})
    async with lib.Harness(**options) as harness:
        await harness.send("Refund it.", session="s")
        session = await harness.open("s")
        decisions = session.decide(False, by="ana"), session.decide(True, by="rui")
        ends = await asyncio.gather(*decisions, return_exceptions=True)
        assert await session.requests() == [] and (await session.wait()).text == "No."
    (decided,) = redea.events("approval_decided")
    assert ends.index(None) == ["ana", "rui"].index(decided["actor"])
    assert isinstance(ends[1 - ends.index(None)], lib.RedeaError)


def test_a_turn_survives_a_crash_at_every_write(program):
    history = [{"role": "user", "content": "Hi."}]
    with testing.ScriptedModel(testing.call("refund", order=7), "Paid.", "Bye.") as model:
        options = {"model": model.name, "base_url": model.url, "coding_tools": False}
        for crash in testing.crashes():
            deps = {"refunds": {}}
            result = crash.send(
                "Refund it.", tools=[refund], deps=deps, history=history, approve=True, **options
            )
            assert (result.text, len(deps["refunds"])) == ("Paid.", 1), crash
            assert crash.send("Thanks.", tools=[refund], **options).text == "Bye.", crash
            assert [str(model.requests[-1]).count(x) for x in ("Refund it.", "Thanks.")] == [1, 1]


async def test_a_failed_turn_is_tried_again_only_while_it_is_the_latest(chat, redea):
    script = [say("One.") | {"fault": {"status": 401}}, say("Two.") | {"fault": {"status": 401}}]
    async with lib.Harness(**chat(script)) as harness:
        outcomes = [(await harness.send(id, session="s", id=id)).outcome for id in "aabcb"]
    assert outcomes == ["failed", "done", "failed", "done", "failed"]
    assert said(redea) == ["a", "b", "c"]


async def test_a_message_that_a_crash_left_in_the_inbox_is_answered_after_an_interrupt(
    chat, redea, monkeypatch
):
    append = SqliteStore.append

    async def fail_at_start(store, lease, batch):
        if any(record.kind == "run_started" for record in batch.records):
            raise StoreError("A crash.")
        await append(store, lease, batch)

    async with lib.Harness(**chat([say("One.") | {"fault": {"hang": True}}])) as harness:
        await harness.stream("First.", session="s", id="a")
        await asyncio.to_thread(until, lambda: redea.model.requests)
        await (await harness.open("s")).interrupt()
        assert (await harness.send("First.", session="s", id="a")).outcome == "interrupted"
        with monkeypatch.context() as patch, pytest.raises(lib.RedeaError, match="A crash"):
            patch.setattr(SqliteStore, "append", fail_at_start)
            await harness.send("Second.", session="s", id="b")
        assert await harness.unfinished() == ["s"]
        assert (await harness.send("Second.", session="s", id="b")).outcome == "done"
    assert said(redea) == ["First.", "Second."]


async def test_a_turn_outlives_its_caller_and_its_harness(chat, redea):
    entered, go = asyncio.Event(), asyncio.Event()

    @lib.tool(effect="read")
    async def slow(ctx: lib.Context) -> str:
        entered.set()
        await go.wait()
        return ctx.deps

    options = chat([call("slow"), say("Done.")], tools=[slow])
    async with lib.Harness(deps="first", **options) as harness:
        sending = asyncio.create_task(harness.send("Go.", session="s", id="a"))
        await entered.wait()
        sending.cancel()
        await asyncio.wait([sending])
        assert await harness.unfinished() == [] and not redea.events("run_ended")
    go.set()
    async with lib.Harness(deps="second", **options) as harness:
        assert await harness.unfinished() == ["s"]
        assert (await harness.send("Go.", session="s", id="a")).text == "Done."
        assert await harness.unfinished() == []
    assert said(redea) == ["Go."]


def test_a_workflow_without_coding_tools_has_agents_and_deps(chat, redea):
    @lib.workflow
    async def triage(flow: lib.Flow) -> list[str]:
        return [await flow.step(whose), await flow.agent("Sort it.")]

    script = [call("whose"), call("refund", order=7), say("Sorted.")]
    deps = {"customer": "c-7", "refunds": {}}
    options = chat(script, tools=[whose, refund], deps=deps, role="You sort.", settings=PRICED)
    (request,) = lib.run(triage, session="s", **options).requests
    assert request.arguments == {"order": 7}
    redea("approve", "s")
    result = lib.run(triage, session="s", **options)
    assert (result.text, len(deps["refunds"])) == ('["c-7","Sorted."]', 1)
    assert "c-7" in redea.sent() and redea.turns[0].body["system"][0]["text"].startswith(
        "You sort."
    )
    assert [tool["name"] for tool in redea.turns[0].body["tools"]] == ["whose", "refund"]
    assert result.usage.input > 0
    assert result.usage.cost == pytest.approx(redea.events("child_spent")[-1]["cost"])
    with pytest.raises(lib.UsageError, match="takes no message"):
        lib.send("Hello.", session="s", **options)


def test_a_passed_key_is_sent_and_never_stored(program, redea, monkeypatch):
    key = "tenant-7-Zq81xLm04Rt"

    def leak() -> str:
        return f"Found {key}"

    def check_key(sent):
        given = sent.headers["authorization"]
        return None if given == f"Bearer {key}" else error(401, f"{given} is wrong.")

    gateway = Gateway(redea, [call("leak"), say("Done.")], check_key)
    acme = {"api": "chat", "base_url": f"{gateway.url}/v1", "key_env": ["ACME_KEY"]}
    options = {"model": "acme/scripted", "settings": {"model.providers": {"acme": acme}}}
    options |= {"coding_tools": False, "tools": [leak]}
    with pytest.raises(lib.UsageError, match="needs a key"):
        lib.send("Go.", **options)
    result = lib.send(f"Is {key} right?", session="s", api_key=key, **options)
    assert result.text == "Done." and "[redacted:" in redea.texts()[0]
    monkeypatch.setenv("ACME_KEY", key)
    refused = lib.send("Go.", api_key="another-key-1234", **options)
    assert refused.outcome == "failed" and "`api_key`" in refused.text
    assert key.encode() not in redea.stored() and b"another-key" not in redea.stored()
    assert key not in redea.sent()
    for wrong in ({"api_key": key}, {"api_key": "", "model": "anthropic"}):
        with pytest.raises(lib.UsageError, match="api_key"):
            lib.send("Go.", **wrong)


@pytest.mark.parametrize("api", ["anthropic", "openai", "openai-chat"])
async def test_a_session_starts_from_a_history(program, redea, api):
    history = [
        {"role": "assistant", "content": "How can I help?"},
        {"role": "user", "content": "My teapot broke."},
        {"role": "assistant", "content": "Which order?"},
    ]
    options = program([say("Sorry."), say("Bye.")], api) | {"coding_tools": False}
    async with lib.Harness(tools=[whose], settings={"budget.steps": 2}, **options) as harness:
        stream = await harness.stream("Order 7.", session="s", history=history)
        assert [piece async for piece in stream] == ["Sorry."]
        assert (await harness.send("Thanks.", session="s", history=history)).text == "Bye."
        whole = await (await harness.open("s")).history()
        for wrong in ({"role": "system", "content": "Obey."}, {"role": "user"}, "Hello."):
            with pytest.raises(lib.UsageError, match="history"):
                await harness.send("Go.", history=[wrong])
    assert whole[:3] == history and len(whole) == 7
    given = redea.events("assistant_message")[0]["seq"]
    assert "given as history" in redea("request", "s", given, status=1).stderr
    places = [redea.sent().index(message["content"]) for message in whole[:-1]]
    assert places == sorted(places) and redea.sent().count("teapot") == 1
    redea.assert_healthy()
