"""Whole exchanges with the scripted provider, over real HTTP."""

import asyncio
import json

import msgspec
import pytest

from redea.inference.contract import ProviderError
from redea.inference.wire import encoder
from redea.session.messages import Assistant, Call, Message, User
from tests.support.box import until
from tests.support.inference import PROVIDERS, SYSTEM, TOOLS, answers, talking

pytestmark = pytest.mark.parametrize("provider", PROVIDERS)

CALLS = [
    {"name": "bash", "arguments": {"command": "echo 'héllo 🌍' " * 9}},
    {"name": "bash", "arguments": {}},
]


async def test_parallel_calls_are_answered_and_each_request_extends_the_last(provider):
    script = [{"text": "Looking.", "thinking": "Hm.", "tool_calls": CALLS, "repeat": 3}]
    async with talking(provider, [*script, {"text": "Done."}]) as talk:
        reply = await talk.say(User("Go"))
        for _ in range(3):
            calls = [block for block in reply.blocks if isinstance(block, Call)]
            assert [json.loads(call.arguments) for call in calls] == [c["arguments"] for c in CALLS]
            reply = await talk.say(Assistant(reply.blocks), answers(reply.blocks))
    assert [block.text for block in reply.blocks] == ["Done."]
    assert (reply.stop, reply.model) == ("end", "scripted")
    assert "".join(d.text for d in talk.deltas if d.kind == "text") == "Looking." * 3 + "Done."
    last = talk.server.requests[-1]
    assert reply.usage.input == last.prompt_bytes // 4
    assert reply.usage.cache_read == last.previous_prompt_bytes // 4 > 0
    assert all(r.common_prefix_bytes == r.previous_prompt_bytes for r in talk.server.requests)


async def test_a_resumed_conversation_replays_its_reasoning_unchanged(provider):
    script = [{"thinking": "Hm.", "tool_calls": CALLS}, {"text": "Done."}]
    async with talking(provider, script) as talk:
        reply = await talk.say(User("Go"))
        history = [User("Go"), Assistant(reply.blocks), answers(reply.blocks)]
        stored = msgspec.json.decode(msgspec.json.encode(history), type=list[Message])
        talk.encoder = encoder(talk.profile, SYSTEM, TOOLS, "session")
        assert (await talk.say(*stored)).blocks[0].text == "Done."
    replayed = b'"thinking":"Hm."' in talk.encoder.request().body
    assert replayed == (provider == "anthropic")


async def test_malformed_arguments_arrive_as_written_and_do_not_block_the_next_request(provider):
    fault = {"raw_arguments": '{"command": "ls', "finish_reason": "length"}
    async with talking(provider, [{"tool_calls": CALLS[:1], "fault": fault}, {"text": "Oh."}]) as t:
        reply = await t.say(User("Go"))
        assert (reply.stop, reply.blocks[0].arguments) == ("length", '{"command": "ls')
        assert (await t.say(Assistant(reply.blocks), answers(reply.blocks))).stop == "end"


@pytest.mark.parametrize(
    ("fault", "failure", "wait"),
    [
        ({"status": 429, "retry_after": 2}, "transient", 2),
        ({"status": 529}, "transient", None),
        ({"status": 401}, "auth", None),
        ({"status": 404}, "fatal", None),
        ({"status": 413}, "overflow", None),
        ({"cut_after": 0}, "transient", None),
        ({"cut_after": 3}, "transient", None),
        ({"hang": True}, "transient", None),
        ({"hang": True, "cut_after": 2}, "transient", None),
    ],
)
async def test_a_fault_costs_one_attempt_and_the_next_succeeds(provider, fault, failure, wait):
    settings = {"model.silence_timeout": 0.4} if "hang" in fault else {}
    async with talking(provider, [{"text": "word " * 40, "fault": fault}], settings) as talk:
        with pytest.raises(ProviderError) as caught:
            await talk.say(User("Go"))
        assert (caught.value.failure, caught.value.retry_after) == (failure, wait)
        assert ("silent" in str(caught.value)) == ("hang" in fault)
        assert len(talk.server.requests) == 1
        assert (await talk.say()).blocks[0].text == "word " * 40


async def test_an_overflow_names_the_real_window_where_the_provider_does(provider):
    async with talking(provider, [], context_window=500) as talk:
        with pytest.raises(ProviderError) as caught:
            await talk.say(User("long " * 1000))
    assert caught.value.failure == "overflow"
    assert caught.value.window == (None if provider == "openai" else 500)


@pytest.mark.parametrize("fault", [{"hang": True}, {"hang": True, "cut_after": 5}])
async def test_cancelling_returns_and_hangs_up_on_a_reply_that_has_begun(provider, fault):
    async with talking(provider, [{"text": "word " * 40, "fault": fault}]) as talk:
        attempt = asyncio.create_task(talk.say(User("Go")))
        await until(lambda: talk.server.requests and talk.server.requests[0].error)
        if "cut_after" in fault:
            await until(lambda: talk.deltas)
        attempt.cancel()
        with pytest.raises(asyncio.CancelledError):
            await attempt
        if "cut_after" in fault:
            await until(lambda: talk.server.requests[0].finished)  # the server saw the client leave
        assert (await talk.say()).stop == "end"


async def test_steps_share_connections(provider):
    async with talking(provider, [{"text": "Hello.", "chunk_delay": 0.001, "repeat": 20}]) as talk:
        seen = set()
        for _ in range(20):
            await talk.say(User("Again"))
            seen |= talk.server._server.connections
    # Another thread returns a connection to the pool, and on a busy machine a step can beat it.
    assert len(seen) <= 5
