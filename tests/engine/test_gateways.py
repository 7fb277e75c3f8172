"""Servers that refuse a parameter, cannot stream, stall, or do not know the model."""

import itertools
import json
import time

import pytest

from tests.support.cli import APIS, bash, say
from tests.support.gateway import Gateway, error
from tests.support.inference import sse

pytestmark = pytest.mark.slow

RUN = ("run", "--session", "s")
SCRIPT = [bash("echo x >> ledger"), say("Done.")]
UNVERIFIED = "Your organization must be verified to generate reasoning summaries."


@pytest.mark.parametrize(
    ("model", "flags", "sent", "refusal", "name"),
    [
        ("openai/gpt-6.2-sol", [], '"summary"', error(400, UNVERIFIED), "reasoning.summary"),
        (
            "anthropic/claude-sonnet-5-6",
            [],
            '"eager_input_streaming"',
            error(400, "tools.0.custom.eager_input_streaming: Extra inputs are not permitted"),
            "eager_input_streaming",
        ),
        (
            "anthropic/scripted",
            [],
            '"cache_control"',
            error(400, "messages.0.content.0.cache_control: Extra inputs are not permitted"),
            "cache_control",
        ),
        (
            "anthropic/claude-sonnet-5-6",
            [],
            '"max_tokens": 128000',
            error(400, "max_tokens: 128000 > 8192, which is the maximum allowed"),
            "max_tokens",
        ),
        (
            "custom/m",
            ["--effort", "max"],
            '"reasoning_effort"',
            error(400, "This model does not support effort level 'max'."),
            "reasoning_effort",
        ),
        (
            "custom/m",
            [],
            '"stream_options"',
            error(500, "Unsupported param: stream_options"),
            "stream_options",
        ),
        ("custom/m", [], '"stream": true', error(400, "Streaming is not supported."), "stream"),
        (
            "groq/openai/gpt-oss-120b",
            [],
            '"max_tokens": 32768',
            error(413, "Request too large for model on tokens per minute (TPM): Limit 8000"),
            "max_tokens",
        ),
    ],
)
def test_a_refused_parameter_is_dropped_once_and_for_good(redea, model, flags, sent, refusal, name):
    def refuse(request):
        return sent in json.dumps(request.body) and refusal

    gateway = Gateway(redea, SCRIPT, refuse, *model.split("/", 1))
    done = redea(*RUN, *gateway.flags, *flags, "Go.")
    assert done.stdout == "Done.\n" and done.stderr.count(f"refused `{name}`") == 1
    redea("resume", "s", "Again.")
    assert [bool(refuse(request)) for request in gateway.requests] == [True, False, False, False]
    assert [event["name"] for event in redea.events("parameter_dropped")] == [name]
    redea.assert_healthy()


def test_a_dropped_parameter_is_tried_again_with_another_value(redea):
    def refuse(request):
        return request.body.get("reasoning_effort") == "max" and error(400, "Invalid effort")

    gateway = Gateway(redea, [], refuse, "custom")
    redea(*RUN, *gateway.flags, "--effort", "max", "Go.")
    redea("resume", "s", "--effort", "low", "Again.")
    assert [x.body.get("reasoning_effort") for x in gateway.requests] == ["max", None, "low"]


@pytest.mark.parametrize(
    ("api", "message", "requests"),
    [("openai", "Unknown parameter: 'store'.", 1), ("anthropic", "max_tokens is invalid", 2)],
)
def test_what_a_request_needs_is_not_dropped(redea, api, message, requests):
    gateway = Gateway(redea, [], lambda _: error(400, message), api)
    assert message in redea(*RUN, *gateway.flags, "Go.", status=1).stderr
    assert len(gateway.requests) == requests


@pytest.mark.parametrize("api", APIS)
def test_a_server_that_cannot_stream_works(redea, api):
    done = redea.run(SCRIPT, "--set", "model.rules=[{body = {stream = false}}]", api=api)
    assert done.stdout == "Done.\n" and redea.read("ledger") == "x\n"
    assert all(not x.body["stream"] and "stream_options" not in x.body for x in redea.turns)
    assert all(event["usage"]["input"] for event in redea.events("assistant_message"))


@pytest.mark.parametrize(
    ("api", "beat"),
    [
        ("anthropic", sse({"type": "ping"})),
        ("openai", sse({"type": "keepalive", "sequence_number": 3})),
        ("openai-chat", b": still working\n\n"),
        ("openai-chat", sse({"choices": [{"delta": {"content": ""}}]})),
        ("openai-chat", b"\n "),
    ],
)
def test_heartbeats_do_not_keep_a_stalled_reply_open(redea, api, beat):
    beats = (time.sleep(0.05) or beat for _ in itertools.count())
    gateway = Gateway(redea, SCRIPT, lambda _: len(gateway.requests) == 1 and (200, beats), api)
    done = redea(*RUN, *gateway.flags, "--set", "model.silence_timeout=1", "Go.")
    assert done.stdout == "Done.\n" and "made no progress" in done.stderr


@pytest.mark.parametrize("api", APIS)
def test_a_slow_reply_that_grows_is_no_stall(redea, api):
    slow = bash(f"echo {'x' * 900}") | {"chunk_delay": 0.08}
    redea.run([slow, say("Done.")], "--set", "model.silence_timeout=1.5", api=api)
    assert not redea.events("request_failed")


@pytest.mark.parametrize("api", APIS)
def test_an_unknown_models_error_lists_those_that_the_key_reaches(redea, api):
    def answer(sent):
        names = [*(f"other-{n}" for n in range(30)), "coder-2"]
        listing = json.dumps({"data": [{"id": name} for name in names]}).encode()
        return error(404, "The model `coder2` does not exist.") if sent.body else (200, [listing])

    gateway = Gateway(redea, [], answer, api, "coder2")
    shown = redea(*RUN, *gateway.flags, "Go.", status=1).stderr
    assert f"--model {api}/NAME: coder-2, other-" in shown and "and 11 more" in shown
    _, listing = gateway.requests
    assert listing.path.startswith("/v1/models") and "dummy-key" in listing.headers["authorization"]


def test_a_retired_models_error_names_its_successor(redea):
    gateway = Gateway(
        redea, [], lambda _: error(404, "model not found"), "gemini", "gemini-4-argon"
    )
    shown = redea(*RUN, *gateway.flags, "Go.", status=1).stderr
    assert "was retired on 2026-12-15. Its successor is gemini-4-carbon." in shown


@pytest.mark.parametrize("status", [400, 200])
def test_the_model_learns_why_the_provider_refused_its_call(redea, status):
    why = "parameters for tool bash did not match schema: missing properties: 'command'"
    written = json.dumps({"name": "bash", "arguments": {"cmd": "touch ran"}})
    _, [body] = error(400, why, code="tool_use_failed", failed_generation=written)
    refusal = status, [body if status == 400 else sse(body.decode())]
    gateway = Gateway(redea, [], lambda _: len(gateway.requests) == 1 and refusal, "groq")
    redea(*RUN, *gateway.flags, "Go.")
    *_, attempt, result = gateway.requests[1].body["messages"]
    assert "touch ran" in attempt["tool_calls"][0]["function"]["arguments"]
    assert why in result["content"] and not redea.events("tool_started")


def test_a_finished_reply_is_kept_although_its_stream_never_ends(redea):
    whole = sse({"choices": [{"delta": {"content": "Done."}, "finish_reason": "stop"}]})
    chunks = itertools.chain([whole], (time.sleep(0.05) or b":\n\n" for _ in itertools.count()))
    gateway = Gateway(redea, [], lambda _: (200, chunks), "custom")
    assert (
        redea(*RUN, *gateway.flags, "--set", "model.silence_timeout=1", "Go.").stdout == "Done.\n"
    )


def test_replies_that_end_while_reasoning_are_named_as_such(redea):
    cut = sse({"choices": [{"delta": {"reasoning": "Hm"}, "finish_reason": "length"}]})
    gateway = Gateway(redea, [], lambda _: (200, [cut]), "groq")
    shown = redea(*RUN, *gateway.flags, "Go.", status=1).stderr
    assert "output limit while it reasons" in shown and "empty" not in shown


def test_the_cost_limit_counts_what_a_router_charges_to_the_users_own_key(redea):
    usage = {"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.5}}
    function = {"name": "bash", "arguments": '{"command": "true"}'}
    choice = {"delta": {"tool_calls": [{"function": function}]}, "finish_reason": "tool_calls"}
    reply = 200, [sse({"choices": [choice], "usage": usage})]
    gateway = Gateway(redea, [], lambda _: reply, "openrouter", "anthropic/claude-sonnet-5.5")
    assert (
        "$0.5000 spent" in redea(*RUN, *gateway.flags, "--max-cost", "0.01", "Go.", status=4).stderr
    )


@pytest.mark.parametrize(
    ("model", "variable", "form"),
    [("azure/mine", "AZURE_OPENAI_ENDPOINT", "http://{}"), ("ollama/m", "OLLAMA_HOST", "{}")],
)
def test_an_address_can_come_from_the_providers_variable(redea, model, variable, form):
    gateway = Gateway(redea, [], lambda _: error(402, "Reached."))
    env = {variable: form.format(gateway.url.removeprefix("http://"))}
    assert "Reached." in redea(*RUN, "--model", model, "Go.", env=env, status=1).stderr
    assert gateway.requests[0].path in ("/openai/v1/responses", "/v1/chat/completions")


@pytest.mark.parametrize("variable", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"])
def test_a_gateway_gets_the_version_and_the_headers_that_old_ones_know(redea, variable):
    gateway = Gateway(redea, [], lambda _: None)
    env = {"ANTHROPIC_API_KEY": "", variable: "the-key", "ANTHROPIC_BASE_URL": gateway.url}
    redea(*RUN, "--model", "anthropic", "Go.", env=env)
    headers = gateway.requests[0].headers
    assert (
        headers["anthropic-version"] == "2023-06-01"
        and headers["authorization"] == "Bearer the-key"
    )
    assert headers.get("x-api-key") == ("the-key" if variable.endswith("KEY") else None)
