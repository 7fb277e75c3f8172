"""Any history that the fold can produce, begun on any provider, suits every other."""

import json
import re
from functools import cache
from itertools import pairwise

import msgspec
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from pydantic import TypeAdapter

from redea.inference.contract import Constraints
from redea.inference.wire import encoder
from redea.session.messages import Assistant, Call, Image, Reasoning, Result, Results, Text, User
from tests.support import scripted_model
from tests.support.inference import SYSTEM, TOOLS, body_of, profile_of

MODELS = [
    "anthropic/claude-sonnet-5-6",
    "openai/gpt-6.2-sol",
    "openai-chat/gpt-6-luna",
    "gemini/gemini-4-argon",
    "openrouter/anthropic/claude-sonnet-5.5",
    "mistral/mistral-medium-latest",
    "deepseek/deepseek-v4-pro",
    "xai/grok-4.7",
    "groq/openai/gpt-oss-120b",
]
DIALECTS = {
    "anthropic": scripted_model.MESSAGES,
    "responses": scripted_model.DIALECTS["/v1/responses"],
    "chat": scripted_model.CHAT,
}
SDK_TYPES = {
    "anthropic": MessageCreateParamsStreaming,
    "responses": ResponseCreateParamsStreaming,
    "chat": CompletionCreateParamsStreaming,
}
PICTURES = {"png": b"\x89PNG", "gif": b"GIF89a"}

texts = st.sampled_from(["", " ", "\n\t", "\u2003", '"}]}', "\0"]) | st.text(max_size=8)
images = st.lists(
    st.sampled_from([Image(kind, f"image/{kind}", 4, 3, 4) for kind in ("png", "gif", "jpeg")]),
    max_size=2,
).map(tuple)
call_ids = st.sampled_from(["", "call_1", "functions.bash:0", "a|b", "x" * 41, "y" * 300, "é\n"])
arguments = texts | st.sampled_from(
    ['{"a": 1}', "[]", "null", '{"a": ', '{"a": "\\ud800"}', '{"a": NaN}', "[" * 5000, " {} "]
)
signed = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
reasoning = st.builds(
    Reasoning, texts, native=st.sampled_from([None, {"responses": signed}, {"other": {"x": 1}}])
)
calls = st.builds(Call, call_ids | st.text(max_size=4), st.just("bash") | texts, arguments)
turns = st.builds(User, texts, images) | st.lists(
    st.builds(Text, texts) | reasoning | calls, max_size=4
)


@st.composite
def histories(draw):
    history, ids = [], set()
    for turn in draw(st.lists(turns, max_size=6)):
        if isinstance(turn, User):
            history.append(turn)
            continue
        blocks, results = [], []
        for block in turn:
            if isinstance(block, Call):
                if block.id in ids:
                    continue
                ids.add(block.id)
                status = draw(st.sampled_from(["ok", "error", "unknown"]))
                results.append(Result(block.id, block.name, status, draw(texts), draw(images)))
            blocks.append(block)
        history += [Assistant(tuple(blocks)), *([Results(tuple(results))] if results else [])]
    return history


@cache
def adapter(api):
    return TypeAdapter(SDK_TYPES[api])


def forced(value):
    """Pydantic checks an iterable's members only as they are read."""
    if isinstance(value, dict):
        return {key: forced(member) for key, member in value.items()}
    if isinstance(value, str) or not hasattr(value, "__iter__"):
        return value
    return [forced(member) for member in value]


def check_against_sdk(api, body):
    # Unknown keys are dropped by validation, so equality also shows that there are none.
    assert forced(adapter(api).validate_python(body)) == body


def nodes(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from nodes(member)


def check_documented_limits(profile, body):
    """What real providers refuse and the scripted one lets through."""
    items = body.get("messages") or body["input"]
    roles = [item.get("role") for item in items if item.get("role") != "system"]
    assert roles[0] == "user" and roles[-1] != "assistant"
    limit = "{9}" if profile.call_ids == "nine" else "{1,40}" if profile.api == "chat" else "{1,64}"
    for node in nodes(items):
        if node.get("type") in ("tool_use", "function", "function_call"):
            function = node.get("function", node)
            assert re.fullmatch(r"[\w-]" + limit, node.get("call_id") or node["id"], re.ASCII)
            assert re.fullmatch(r"[\w-]{1,64}", function["name"], re.ASCII)
            assert isinstance(json.loads(function.get("arguments", "{}")), dict)
        if node.get("is_error") or node.get("role") == "tool":
            assert not any("image" in part["type"] for part in nodes(node["content"]))
        if "role" in node:
            assert node["content"] or node["tool_calls"]
    for item, following in pairwise([*items, {}]):
        if item.get("type") == "reasoning":
            assert following.get("role") == "assistant" or following["type"] in (
                "reasoning",
                "function_call",
            )
    if profile.alternate_roles:
        assert all(a == "assistant" for a, b in pairwise(roles) if b == "user")
        assert ("assistant", "assistant") not in pairwise(roles)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(history=histories())
def test_every_history_is_accepted_and_only_ever_grows(name, history):
    profile = profile_of(name)
    dialect, live, previous = DIALECTS[profile.api], encoder(profile, SYSTEM, TOOLS, "k"), b""
    for message in history:
        live.extend([message], PICTURES)
        if not isinstance(message, Assistant):
            body = json.loads(live.request().body)
            dialect.check(body)
            assert dialect.prompt(body).startswith(previous)
            previous = dialect.prompt(body)
    request = live.request()
    body = json.loads(request.body)
    dialect.check(body)
    check_documented_limits(profile, body)
    if name in MODELS[:3]:
        check_against_sdk(profile.api, body)

    stored = msgspec.json.decode(msgspec.json.encode(profile, order="sorted"), type=type(profile))
    resumed = encoder(stored, SYSTEM, TOOLS, "k")
    resumed.extend(history, PICTURES)
    again = resumed.request()
    assert (again.body, again.digest) == (request.body, request.digest)


@pytest.mark.parametrize("name", [*MODELS[:3], "anthropic/claude-haiku-4-5"])
def test_demands_and_effort_fit_the_sdks_types(name):
    profile = profile_of(name, effort="high", force_tool="yes")
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    body = body_of(profile, [User("Go")], Constraints(tool="bash", schema=schema))
    check_against_sdk(profile.api, body)
    assert "bash" in json.dumps(body["tool_choice"])
    assert '"required": ["n"]' in json.dumps(body)
    assert '"high"' in json.dumps(body) or body["thinking"]["budget_tokens"] < body["max_tokens"]


def test_the_sdk_check_can_fail():
    body = body_of(profile_of(MODELS[0]), [User("Go")])
    body["messages"][0]["content"][0]["txet"] = "misspelt"
    with pytest.raises(AssertionError):
        check_against_sdk("anthropic", body)
