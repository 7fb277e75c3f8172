"""What requests hold: cache marks, pictures, demands and each host's quirks."""

import json
from hashlib import sha256

import pytest

from redea.inference.contract import Constraints, ProviderError
from redea.inference.profile import Profile
from redea.inference.wire import ENCODER_VERSION, encoder
from redea.session.messages import Assistant, Call, Image, Reasoning, Result, Results, Text, User
from tests.support.inference import (
    PROVIDERS,
    SYSTEM,
    TOOLS,
    answers,
    body_of,
    profile_of,
    talking,
)

PICTURE = Image("blob", "image/png", 640, 480, 3000)
BYTES = {"blob": b"\xff" * 3000}
ENCODED = "/" * 4000


def step(number):
    blocks = (Text("Next."), Call(f"call_{number}", "bash", '{"command": "ls"}'))
    return [Assistant(blocks, seq=number), answers(blocks)]


def shown(status="ok"):
    result = Result("call_1", "bash", status, "A picture.", (PICTURE,))
    return [User("Look", (PICTURE,), seq=4), step(1)[0], Results((result,), seq=9)]


@pytest.mark.parametrize(
    ("name", "marked"),
    [("anthropic/claude-opus-5-6", [4, 6]), ("openrouter/anthropic/claude-opus-5.5", [0, 5, 7])],
)
def test_cache_marks_sit_on_the_system_prompt_and_the_ends_of_the_last_two_requests(name, marked):
    body = body_of(profile_of(name), [User("Go"), *step(1), *step(2), *step(3)])
    last_blocks = [m["content"][-1] if m["content"] else {} for m in body["messages"]]
    assert [i for i, block in enumerate(last_blocks) if "cache_control" in block] == marked
    assert json.dumps(body).count("cache_control") == 3


def test_the_cache_key_goes_only_where_it_is_understood_and_fits_the_limit():
    assert body_of(profile_of("openai/gpt-6.2-sol"), [])["prompt_cache_key"] == "session"
    assert "session" not in json.dumps(body_of(profile_of("ollama/qwen3"), []))
    request = encoder(profile_of("openai/gpt-6.2-sol"), "", [], "k" * 200).request()
    assert len(json.loads(request.body)["prompt_cache_key"]) == 64


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("status", ["ok", "error"])
def test_pictures_are_sent_from_messages_and_results(provider, status):
    built = encoder(profile_of(f"{provider}/any"), SYSTEM, TOOLS, "k")
    built.extend(shown(status), BYTES)
    request = built.request()
    assert request.body.count(ENCODED.encode()) == 2
    seqs = [request.seq_at(index) for index in range(-1, 9)]
    assert list(dict.fromkeys(seqs)) == [None, 4, 1, 9]


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("changes", "stored", "why"),
    [
        ({"vision": "no"}, BYTES, "cannot see"),
        ({"image_types": ("image/jpeg",)}, BYTES, "does not take image/png"),
        ({}, {}, "no longer stored"),
    ],
)
def test_a_picture_that_cannot_be_sent_becomes_a_note(provider, changes, stored, why):
    text = json.dumps(body_of(profile_of(f"{provider}/any", **changes), shown(), images=stored))
    assert ENCODED not in text
    assert text.count(why) == text.count("640x480") == 2


def test_a_demand_is_sent_only_where_it_is_known_to_work():
    demand = Constraints(tool="bash", schema={"type": "object"}, grammar='root ::= "a"')
    unknown, able = profile_of("openai-chat/new"), profile_of("llamacpp/any", force_tool="yes")
    assert body_of(unknown, [], demand) == body_of(unknown, [])
    assert body_of(able, [], demand).keys() - body_of(able, []).keys() == {"tool_choice", "grammar"}
    assert "tool_choice" not in body_of(able, [], Constraints(tool="not_offered"))
    assert "tool_choice" not in body_of(profile_of("anthropic/claude-opus-5-6"), [], demand)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_digest_tells_apart_requests_that_differ_anywhere(provider):
    def request(system=SYSTEM, tools=TOOLS, text="Go", demand=None, **changes):
        built = encoder(
            profile_of(f"{provider}/any", force_tool="yes", **changes), system, tools, ""
        )
        built.extend([User(text), *step(1)], {})
        return built.request(demand).digest

    others = [request(system="Other"), request(tools=[]), request(text="Stop")]
    others += [
        request(demand=Constraints(tool="bash")),
        request(effort="low"),
        request(model="new"),
    ]
    assert request() == request()
    assert len({request(), *others}) == 7


def test_hosts_get_what_they_insist_on():
    history = [User("Go"), *step(1), User("And then?")]
    assert body_of(profile_of("deepseek"), history)["messages"][2]["reasoning_content"] == ""
    call = body_of(profile_of("gemini"), history)["messages"][2]["tool_calls"][0]
    assert call["extra_content"]["google"]["thought_signature"].startswith("skip_")
    mistral = body_of(profile_of("mistral"), history)
    assert "stream_options" not in mistral
    assert [m["role"] for m in mistral["messages"][-3:]] == ["tool", "assistant", "user"]
    thought = Reasoning("Hm.", native={"chat": {"field": "reasoning"}})
    glm = body_of(profile_of("cerebras/zai-glm-4.7"), [User("Go"), Assistant((thought, Text("A")))])
    assert glm["messages"][2]["content"] == "<think>\nHm.\n</think>\n\nA"


def test_item_ids_go_back_only_with_the_reasoning_that_they_are_tied_to():
    call = Call("call_1", "bash", "{}", native={"responses": {"id": "fc_1"}})
    history = [User("Go"), Assistant((call,)), answers([call])]
    assert "fc_1" not in json.dumps(body_of(profile_of("openai"), history))


async def test_signed_reasoning_survives_blank_text_and_replies_that_only_think():
    script = [
        {"thinking": "Only a thought."},
        {"thinking": "Two.", "text": " \n", "tool_calls": [{"name": "no such tool"}]},
        {"thinking": "Three.", "text": "Paused."},
        {"thinking": "Four.", "text": "Done."},
    ]
    async with talking("anthropic", script) as talk:
        reply = await talk.say(User("Go"))
        reply = await talk.say(Assistant(reply.blocks), User("Well?"))
        reply = await talk.say(Assistant(reply.blocks), answers(reply.blocks, ""))
        reply = await talk.say(Assistant(reply.blocks))
        await talk.say(Assistant(reply.blocks), User("Thanks"))
    assert talk.encoder.request().body.count(b'"signature"') == 3


async def test_reasoning_after_an_edit_is_reported_with_the_message_at_fault():
    async with talking("anthropic", [{"thinking": "Hm.", "text": "Hi."}]) as talk:
        reply = await talk.say(User("Go"))
        talk.encoder = encoder(talk.profile, SYSTEM, TOOLS, "k")
        with pytest.raises(ProviderError) as caught:
            await talk.say(User("Edited", seq=1), Assistant(reply.blocks, seq=5), User("On", seq=6))
    assert (caught.value.failure, caught.value.seq) == ("reasoning", 5)


def test_the_bytes_change_only_with_the_encoders_version():
    """Sessions record the version, and `replay` trusts it."""
    everything = sha256()
    for api in ("anthropic", "responses", "chat"):
        profile = Profile(provider="p", model="m", api=api, cache_marks=api == "anthropic")
        built = encoder(profile, SYSTEM, TOOLS, "key")
        odd = Call("a:b", "a b", "{")
        built.extend([*shown("error"), Assistant((odd,)), answers([odd], ""), User("")], BYTES)
        everything.update(built.request().body + built.request().digest.encode())
    assert (ENCODER_VERSION, everything.hexdigest()[:16]) == (1, "3287ae94297361b4")
