"""Reading streams: what providers send, cut anywhere, and damaged."""

import json
import random

import msgspec
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from redea.inference.auth.keys import Keys
from redea.inference.codecs.framing import MAX_EVENT_BYTES
from redea.inference.contract import ProviderError, Reply, Request
from redea.inference.wire import HttpModel
from redea.session.messages import Assistant, Call, Reasoning, Text, Usage, User
from tests.support.inference import Canned, answers, body_of, profile_of, reply_to, sse

PROFILES = {
    "anthropic": profile_of("anthropic/any"),
    "responses": profile_of("openai/any"),
    "chat": profile_of("openai-chat/any"),
}


def block(index, start, *deltas):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}


def message(*events, stop="tool_use"):
    usage = {"input_tokens": 10, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 10}
    start = {"id": "msg_1", "type": "message", "role": "assistant", "model": "real", "content": []}
    return [
        {"type": "message_start", "message": start | {"usage": usage | {"output_tokens": 1}}},
        *events,
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 20}},
        {"type": "message_stop"},
    ]


def response(kind, output, **more):
    usage = {"input_tokens": 100, "output_tokens": 20, "total_tokens": 120}
    usage["input_tokens_details"] = {"cached_tokens": 80, "cache_write_tokens": 10}
    usage["output_tokens_details"] = {"reasoning_tokens": 5}
    whole = {"id": "resp_1", "object": "response", "created_at": 1, "model": "real", "tools": []}
    whole |= {"parallel_tool_calls": True, "tool_choice": "auto", "output": output, "usage": usage}
    return {"type": f"response.{kind}", "sequence_number": 9, "response": whole | more}


def chunk(finish=None, usage=None, **delta):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "real"}
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return head | {"choices": [choice], "usage": usage}


def fragment(index=None, call_id=None, **function):
    return chunk(tool_calls=[{"index": index, "id": call_id, "function": function}])


AT = {"output_index": 0, "sequence_number": 1}
SUMMARY = [{"type": "summary_text", "text": "Hm."}]
PART = {"type": "output_text", "text": "Olá 🌍", "annotations": []}
DONE = {"status": "completed"}
ITEMS = [
    {"type": "reasoning", "id": "rs_1", "summary": SUMMARY, "encrypted_content": "sealed"},
    {"type": "message", "id": "msg_1", "role": "assistant", "phase": "commentary"}
    | {"content": [PART], **DONE},
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "bash"}
    | {"arguments": '{"n": 1}', **DONE},
    {"type": "function_call", "id": "fc_2", "call_id": "b", "name": "bash", "arguments": "{}"},
]
CHAT_USAGE = {"prompt_tokens": 100, "completion_tokens": 20, "total_tokens": 120}
CHAT_USAGE["prompt_tokens_details"] = {"cached_tokens": 80, "cache_write_tokens": 10}
STREAMS = {
    "anthropic": message(
        *block(
            0,
            {"type": "thinking", "thinking": "", "signature": ""},
            {"type": "thinking_delta", "thinking": "Hm."},
            {"type": "signature_delta", "signature": "signed"},
        ),
        *block(1, {"type": "redacted_thinking", "data": "sealed"}),
        *block(2, {"type": "text", "text": ""}, {"type": "text_delta", "text": "Olá 🌍"}),
        *block(
            3,
            {"type": "tool_use", "id": "a", "name": "bash", "input": {}},
            {"type": "input_json_delta", "partial_json": '{"n"'},
            {"type": "input_json_delta", "partial_json": ": 1}"},
        ),
        *block(4, {"type": "tool_use", "id": "b", "name": "bash", "input": {}}),
    ),
    "responses": [
        {"type": "response.reasoning_summary_text.delta", "item_id": "rs_1", "delta": "Hm."}
        | {"summary_index": 0, **AT},
        {"type": "response.output_text.delta", "item_id": "msg_1", "delta": "Olá 🌍"}
        | {"content_index": 0, "logprobs": [], **AT},
        *({"type": "response.output_item.done", "item": item, **AT} for item in ITEMS),
        response("completed", ITEMS),
    ],
    "chat": [
        chunk(role="assistant", reasoning_content="Hm."),
        chunk(content="Olá 🌍"),
        fragment(0, "a", name="bash", arguments='{"n"'),
        fragment(1, "b", name="bash", arguments=""),
        fragment(0, arguments=": 1}"),
        chunk("tool_calls"),
        chunk(usage=CHAT_USAGE) | {"choices": []},
        "[DONE]",
    ],
}
SDK_EVENTS = {
    "anthropic": RawMessageStreamEvent,
    "responses": ResponseStreamEvent,
    "chat": ChatCompletionChunk,
}
each_api = pytest.mark.parametrize("api", STREAMS)


async def read(api, *events):
    return await reply_to(PROFILES[api], Canned([sse(*events)]))


async def sent_back(api, *events):
    blocks = (await read(api, *events)).blocks
    body = body_of(PROFILES[api], [User("Go"), Assistant(blocks), answers(blocks)])
    return [item for item in body.get("messages") or body["input"] if item.get("role") != "system"]


def wire(api):
    events = (e if isinstance(e, str) else json.dumps(e, ensure_ascii=False) for e in STREAMS[api])
    return sse(*events)


def pieces(data, rng):
    cuts = sorted(rng.choices(range(len(data) + 1), k=rng.choice([1, 10, len(data)])))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@each_api
async def test_events_that_the_sdk_accepts_make_the_same_reply_in_every_format(api):
    adapter, deltas = TypeAdapter(SDK_EVENTS[api]), []
    for event in STREAMS[api]:
        if event != "[DONE]":
            adapter.validate_python(event)
    reply = await reply_to(PROFILES[api], Canned([wire(api)]), on_delta=deltas.append)
    plain = [msgspec.structs.replace(b, native=None) for b in reply.blocks]
    assert [b for b in plain if b != Reasoning("")] == [
        Reasoning("Hm."),
        Text("Olá 🌍"),
        Call("a", "bash", '{"n": 1}'),
        Call("b", "bash", "{}"),
    ]
    assert (reply.stop, reply.model, reply.usage) == ("end", "real", Usage(100, 20, 80, 10))
    assert [(d.kind, d.text) for d in deltas] == [("reasoning", "Hm."), ("text", "Olá 🌍")]


async def test_signed_reasoning_goes_back_as_it_came():
    assert (await sent_back("anthropic", *STREAMS["anthropic"]))[1]["content"][:2] == [
        {"type": "thinking", "thinking": "Hm.", "signature": "signed"},
        {"type": "redacted_thinking", "data": "sealed"},
    ]
    assert (await sent_back("responses", *STREAMS["responses"]))[1:5] == ITEMS
    assert (await sent_back("chat", *STREAMS["chat"]))[1]["reasoning_content"] == "Hm."


async def test_encrypted_reasoning_is_found_in_either_place_and_useless_without():
    bare = ITEMS[0] | {"encrypted_content": None}
    for streamed, final, kept in [(bare, ITEMS[0], 1), (ITEMS[0], bare, 1), (bare, bare, 0)]:
        done = [{"type": "response.output_item.done", "item": i} for i in (streamed, ITEMS[2])]
        items = await sent_back("responses", *done, response("completed", [final, ITEMS[2]]))
        assert [item for item in items if item.get("type") == "reasoning"] == [ITEMS[0]] * kept
    assert len((await read("responses", *done, response("completed", []))).blocks) == 2


async def test_each_hosts_form_of_reasoning_is_echoed():
    call = fragment(0, "a", name="bash", arguments="{}")
    detail = {"type": "reasoning.text", "index": 0}
    details = [detail | {"text": "H"}, detail | {"text": "m."}, detail | {"signature": "signed"}]
    routed = [chunk(reasoning=d.get("text"), reasoning_details=[d]) for d in details]
    echoed = (await sent_back("chat", *routed, call, "[DONE]"))[1]
    assert echoed["reasoning_details"] == [detail | {"text": "Hm.", "signature": "signed"}]

    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
    echoed = (await sent_back("chat", chunk(content=[thought]), call, "[DONE]"))[1]
    assert echoed["content"] == [thought]

    signature = {"google": {"thought_signature": "signed"}}
    call["choices"][0]["delta"]["tool_calls"][0]["extra_content"] = signature
    assert (await sent_back("chat", call, "[DONE]"))[1]["tool_calls"][0][
        "extra_content"
    ] == signature


@pytest.mark.parametrize("index", [None, 0])
@pytest.mark.parametrize("ids", [("a", "b"), ("a", "a"), (None, None)])
async def test_calls_are_told_apart_whatever_their_indexes_and_ids(index, ids):
    first = fragment(index, ids[0], name="bash", arguments='{"n": ')
    rest = fragment(index, ids[0], name="bash", arguments="{}}")  # some servers repeat the name
    second = fragment(index, ids[1], name="read", arguments={"n": 2})
    calls = (await read("chat", first, rest, second, chunk("stop"))).blocks
    assert [(c.name, c.arguments) for c in calls] == [("bash", '{"n": {}}'), ("read", '{"n": 2}')]
    assert len({call.id for call in calls} - {""}) == 2


@pytest.mark.parametrize(
    ("usage", "counted", "cost"),
    [
        ({"prompt_cache_hit_tokens": 64}, Usage(100, 20, 64), None),
        ({"cached_tokens": 64}, Usage(100, 20, 64), None),
        ({"total_tokens": 150}, Usage(100, 50), None),
        ({"cost": 0, "prompt_tokens_details": None}, Usage(100, 20), 0.0),
    ],
)
async def test_usage_in_each_hosts_form(usage, counted, cost):
    usage = {"prompt_tokens": 100, "completion_tokens": 20} | usage
    reply = await read("chat", chunk(content="a", usage=usage), chunk("stop", usage))
    assert (reply.usage, reply.cost) == (counted, cost)


REFUSAL = ITEMS[1] | {"content": [{"type": "refusal", "refusal": "No."}]}
FILTERED = {"incomplete_details": {"reason": "content_filter"}}


@pytest.mark.parametrize(
    ("api", "events", "stop"),
    [
        ("anthropic", message(stop="refusal"), "refusal"),
        ("anthropic", message(stop="pause_turn"), "pause"),
        ("anthropic", message({"type": "new_kind"}, stop="new_reason"), "end"),
        ("responses", [response("completed", [REFUSAL])], "refusal"),
        ("responses", [response("incomplete", [], **FILTERED)], "refusal"),
        ("chat", [chunk(refusal="No."), chunk("stop")], "refusal"),
        ("chat", [chunk("content_filter")], "refusal"),
        ("chat", [chunk("stop"), "[DONE]"], "end"),
    ],
)
async def test_stops(api, events, stop):
    assert (await read(api, *events)).stop == stop


async def test_a_call_cut_before_its_arguments_is_not_made_to_look_whole():
    reply = await read("chat", fragment(0, "a", name="bash"), chunk("length"))
    assert reply.blocks == (Call("a", "bash", ""),)


@pytest.mark.parametrize(
    ("api", "events", "failure"),
    [
        ("anthropic", [{"type": "error", "error": {"type": "overloaded_error"}}], "transient"),
        ("anthropic", message(stop="schema_enforcement_failed"), "transient"),
        ("anthropic", message(stop="model_context_window_exceeded"), "overflow"),
        ("responses", [{"type": "error", "code": "context_length_exceeded"}], "overflow"),
        ("responses", [{"type": "error", "error": {"code": "insufficient_quota"}}], "quota"),
        ("responses", [response("failed", [], error={"code": "invalid_image"})], "image"),
        ("responses", [response("failed", [])], "transient"),
        ("chat", [chunk(content="a"), {"error": {"code": 502, "message": "Oh"}}], "transient"),
        ("chat", [{"error": {"code": "tool_use_failed", "type": "invalid_request"}}], "call"),
        ("chat", [chunk(content="a"), chunk("network_error"), "[DONE]"], "transient"),
        ("chat", ["[DONE]"], "transient"),
    ],
)
async def test_failures_inside_a_stream(api, events, failure):
    with pytest.raises(ProviderError) as caught:
        await read(api, *events)
    assert caught.value.failure == failure


async def test_a_character_split_between_events_is_joined_and_a_lone_half_replaced():
    halves = [chunk(content="\ud83c"), chunk(content="\udf0d"), chunk(content="\ud83c!")]
    assert (await read("chat", *halves, chunk("stop"))).blocks == (Text("🌍\ufffd!"),)


async def test_an_endless_event_is_refused():
    megabytes = [b"x" * 1_000_000] * (MAX_EVENT_BYTES // 1_000_000 + 1)
    with pytest.raises(ProviderError, match="exceeded"):
        await reply_to(PROFILES["chat"], Canned([b"data: ", *megabytes]))


@each_api
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
async def test_chunk_boundaries_and_spelling_change_nothing(api, newline):
    expected, rng = await reply_to(PROFILES[api], Canned([wire(api)])), random.Random(1)
    spelt = (
        wire(api)
        .replace(b"\n\n", b"\n\n: ping\n\nevent: x\n")
        .replace(b"data: {", b"data:{\ndata:")
    )
    for data in (b"\xef\xbb\xbf" + spelt, wire(api).rstrip()):
        for _ in range(10):
            chunks = pieces(data.replace(b"\n", newline), rng)
            assert await reply_to(PROFILES[api], Canned(chunks)) == expected


@each_api
async def test_a_stream_cut_at_any_byte_never_passes_for_a_shorter_reply(api):
    data = wire(api)
    whole = await reply_to(PROFILES[api], Canned([data]))
    for end in range(len(data)):
        try:
            assert (await reply_to(PROFILES[api], Canned([data[:end]]))).blocks == whole.blocks
        except ProviderError as error:
            assert error.failure == "transient"


JUNK = [None, True, -1, 1.5, 10**30, "", "x", "\ud800", "error", [], [[]], [None], {}, {"a": {}}]


def mutated(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(JUNK)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del copy[key]
    else:
        copy[key] = mutated(value[key], rng)
    return copy


def damaged(api, rng):
    events = list(STREAMS[api])
    for _ in range(rng.randrange(4)):
        place = rng.randrange(len(events))
        changes = [[mutated(events[place], rng)], [events[place], rng.choice(events)]]
        events[place : place + 1] = rng.choices(changes, [5, 1])[0]
    data = bytearray(sse(*(e if e == "[DONE]" else json.dumps(e) for e in events)))
    for _ in range(rng.choice([0, 0, 1, 3])):
        place = rng.randrange(len(data))
        scraps = [b"", rng.randbytes(2), b"\n", b"\n\n", b"[" * 3000, b"\\ud800", b"9" * 5000]
        data[place : place + rng.randrange(4)] = rng.choice(scraps)
    return bytes(data)


@each_api
async def test_damage_gives_an_error_or_a_reply_that_can_be_stored_and_sent_back(api):
    outcomes = set()
    for seed in range(1500):
        rng, deltas = random.Random(seed), []
        try:
            transport = Canned([damaged(api, rng)])
            reply = await reply_to(PROFILES[api], transport, on_delta=deltas.append)
        except ProviderError as error:
            outcomes.add("error")
            str(error).encode()
        else:
            outcomes.add("reply")
            assert msgspec.json.decode(msgspec.json.encode(reply), type=Reply) == reply, seed
            body_of(PROFILES[api], [User("Go"), Assistant(reply.blocks), answers(reply.blocks)])
        msgspec.json.encode(deltas)
    assert outcomes == {"error", "reply"}


@pytest.mark.parametrize(
    ("api", "events"),
    [
        ("anthropic", message(stop="server_timeout")),
        ("responses", [response("failed", [])]),
        ("chat", [chunk(usage={"prompt_tokens": 100, "completion_tokens": 20}) | {"error": "Oh"}]),
    ],
)
async def test_a_reply_that_fails_leaves_its_usage_on_the_receipt(api, events):
    profile, request = PROFILES[api], Request(b"{}", "digest")
    model = HttpModel(
        profile, Canned([sse(*events)]), Keys(dict.fromkeys(profile.key_env, "made-up"))
    )
    with pytest.raises(ProviderError):
        await model.complete(request, lambda delta: None)
    assert (request.receipt.usage.input, request.receipt.usage.output) == (100, 20)


@each_api
@pytest.mark.parametrize("beat", [": still working", "ping", "keep-alive", "{}", "null", '"ok"'])
async def test_a_keep_alive_that_is_sent_as_data_is_passed_over(api, beat):
    mixed = [item for event in STREAMS[api] for item in (beat, event)]
    assert await read(api, *mixed) == await read(api, *STREAMS[api])


WHOLE = {
    "anthropic": {
        "content": [
            {"type": "text", "text": "Olá 🌍"},
            {"type": "tool_use", "id": "c", "name": "bash", "input": {"a": 1}},
        ],
        "stop_reason": "tool_use",
        "usage": {"input_tokens": 100, "output_tokens": 20},
    },
    "responses": {
        "output": [
            {"type": "tool_search_call", "arguments": {"skipped": True}},
            {"type": "message", "content": [PART]},
            {"type": "function_call", "call_id": "c", "name": "bash", "arguments": {"a": 1}},
        ],
        "error": None,
        "usage": {"input_tokens": 100, "output_tokens": 20},
    },
    "chat": {
        "choices": [
            {
                "message": {
                    "content": "Olá 🌍",
                    "tool_calls": [
                        {"id": "c", "function": {"name": "bash", "arguments": {"a": 1}}}
                    ],
                }
            }
        ],
        "usage": {"prompt_tokens": 100, "completion_tokens": 20},
    },
}


@each_api
async def test_a_whole_reply_is_read_although_a_stream_was_asked_for(api):
    body = b"\n  \n" + json.dumps(WHOLE[api], indent=1, ensure_ascii=False).encode()
    reply = await reply_to(PROFILES[api], Canned(pieces(body, random.Random(0))))
    assert reply.blocks == (Text("Olá 🌍"), Call("c", "bash", '{"a": 1}'))
    assert (reply.stop, reply.usage) == ("end", Usage(100, 20))
    with pytest.raises(ProviderError, match="ended before"):
        await reply_to(PROFILES[api], Canned([body[:-9]]))


async def test_a_message_that_repeats_the_deltas_is_not_added_to_them():
    both = {"delta": {"content": "a"}, "message": {"content": "a"}, "finish_reason": "stop"}
    assert (await read("chat", {"choices": [both]})).text == "a"


@pytest.mark.parametrize(
    "last",
    [
        {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "num_cached_tokens": 4}},
        {"x_groq": {"usage": {"prompt_tokens": 9, "completion_tokens": 2, "cached_tokens": 4}}},
    ],
)
async def test_usage_is_found_where_providers_put_it(last):
    assert (await read("chat", chunk("stop", content="a"), last)).usage == Usage(9, 2, 4)


async def test_a_signature_in_a_thinking_chunk_goes_back():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}], "signature": "s"}
    reply = await read("chat", chunk(content=[thought]), chunk("stop", content="a"))
    sent = body_of(PROFILES["chat"], [User("Go"), Assistant(reply.blocks)])["messages"]
    assert sent[2]["content"][0] == thought
