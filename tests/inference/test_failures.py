"""What each provider's errors mean, and what must never appear in them."""

import json
import time
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redea.errors import UsageError
from redea.inference.contract import ProviderError, Request
from redea.inference.failures import classify
from tests.support.inference import Canned, profile_of, reply_to, sse

KEY = "sk-a-secret-made-up-for-this-test"


def error(message="", **fields):
    return json.dumps({"error": {"message": message, **fields}}).encode()


@pytest.mark.parametrize(
    ("message", "window"),
    [
        ("prompt is too long: 213,462 tokens > 200,000 maximum", 200_000),
        ("input length and `max_tokens` exceed context limit: 150000 + 64000 > 200000", 136_000),
        ("Your input exceeds the context window of this model.", None),
        ("Input tokens exceed the configured limit of 272000 tokens.", 272_000),
        (
            "The input token count (9) exceeds the maximum number of tokens allowed (1048575)",
            1048575,
        ),
        ("This endpoint's maximum context length is 32768 tokens.", 32_768),
        (
            "This model's maximum context length is 8192 tokens. However, you requested 9000 "
            "tokens (7000 in the messages, 2000 in the completion).",
            6192,
        ),
        ("This model's maximum prompt length is 131072 but the request has 537812", 131_072),
        ("Please reduce the length of the messages or completion.", None),
        ("Prompt contains 40000 tokens, too large for model with 32768 maximum context", 32_768),
        ("Your request exceeded model token limit: 262144 (requested: 300000)", 262_144),
        ("Prompt too long", None),
        ("request (5000 tokens) exceeds the available context size (4096 tokens)", 4096),
        ("The number of tokens to keep is greater than the context length (n_ctx: 2048)", 2048),
        ("prompt too long; exceeded max context length by 100918 tokens", None),
        ("Requested token count exceeds the model's maximum context length of 131072", 131_072),
        ("Input length (265330) exceeds model's maximum context length (262144).", 262_144),
        ("litellm.ContextWindowExceededError: Context Window exceeded for given call.", None),
        ("Input is too long for requested model.", None),
        ("Input length 9000 exceeds the maximum allowed input length of 8000 tokens.", 8000),
        ("The input (900 tokens) is longer than the model's context length (800 tokens).", 800),
        ("prompt token count of 130000 exceeds the limit of 128000", 128_000),
        ("invalid params, context window exceeds limit", None),
        ("Prompt has 9,000 tokens, but the configured context size is 8,192 tokens", 8192),
        ("Range of input length should be [1, 98304]", 98_304),
        ("Prompt exceeds max length", None),
        ("decoded body exceeds 50331648 bytes", None),
        ("Request too large for m on tokens per min (TPM): Limit 30000, Requested 342389", 30_000),
    ],
)
def test_overflows(message, window):
    failed = classify(400, error(message))
    assert (failed.failure, failed.window) == ("overflow", window)


@pytest.mark.parametrize(
    ("status", "body", "failure"),
    [
        (408, b"", "transient"),
        (409, b"", "transient"),
        (502, b"<html><h1>Bad Gateway</h1></html>", "transient"),
        (429, error("Too many tokens: reduce the length of the messages"), "transient"),
        (429, error("Slow down", details={"error_code": "ramp_limit_exceeded"}), "transient"),
        (
            400,
            error("Bad call", code="tool_use_failed", failed_generation="spend_limit"),
            "call",
        ),
        (429, error("Check your plan", code="insufficient_quota"), "quota"),
        (429, error("No more", code="project_spend_limit_exceeded"), "quota"),
        (429, error("Later", code="1308"), "quota"),
        (429, error("Capped", details={"error_code": "enforced_spend_limit_reached"}), "quota"),
        (400, error("Your credit balance is too low to access the API"), "quota"),
        (402, b"", "quota"),
        (403, b"Forbidden", "auth"),
        (400, b"[" + error("API key not valid. Please pass a valid API key.") + b"]", "auth"),
        (
            413,
            error("Request too large on tokens per minute", code="rate_limit_exceeded"),
            "overflow",
        ),
        (400, error("Provider error", metadata={"raw": "prompt is too long"}), "overflow"),
        (400, error("Could not be verified", code="invalid_encrypted_content"), "reasoning"),
        (400, error("Item 'rs_1' was provided without its required following item."), "reasoning"),
        (400, error("Function call is missing a thought_signature"), "reasoning"),
        (400, error("'messages.2' : property 'reasoning' is unsupported"), "reasoning"),
        (400, error("messages.0.content.1.image.source: image exceeds 5 MB maximum"), "image"),
        (400, error("unknown variant `image_url`, expected `text`"), "image"),
        (404, error("No endpoints found that support image input"), "image"),
        (500, error("image input is not supported - hint: provide the mmproj"), "image"),
        (400, error("messages: text content blocks must be non-empty"), "rejected"),
        (400, error("Unknown parameter: 'input[3].status'."), "rejected"),
        (400, error("Something that no provider has said before"), "rejected"),
        (404, error("model: claude-nope", type="not_found_error"), "model"),
        (400, error("nope is not a valid model ID"), "model"),
        (403, error("Project `p` does not have access to model `m`"), "model"),
        (400, error("But model did not call a tool", code="tool_use_failed"), "transient"),
        (400, error("'messages[0].role' does not support 'system' with this model."), "fatal"),
        (400, error("No", code="bio_policy"), "safety"),
        (400, error("Content Exists Risk"), "safety"),
        (403, error("Content violates usage guidelines."), "safety"),
        (500, error("litellm.ContentPolicyViolationError: The response was filtered"), "safety"),
        (400, error("Your request was rejected as a result of our safety system."), "safety"),
        (503, error("Content filter service is temporarily unavailable"), "transient"),
        (400, error("Could not parse 'fix content_filter.py and the content policy'"), "rejected"),
        (400, error("No", code="cyber_policy"), "safety"),
        (400, error("No", code="invalid_prompt"), "safety"),
        (400, error("No", code="image_content_policy_violation"), "safety"),
        (400, error("Filtered", innererror={"code": "ResponsibleAIPolicyViolation"}), "safety"),
        (403, error("m requires moderation on OpenAI. Your input was flagged"), "safety"),
        (500, error("Output blocked by content filtering policy"), "safety"),
        (400, error("Unsupported parameter: 'max_tokens'", param="max_tokens"), "fatal"),
        (400, error("thinking.type: Input should be 'enabled' or 'disabled'"), "fatal"),
        (400, error("tools.3.custom.input_schema: JSON schema is invalid"), "fatal"),
        (400, error("library/gemma does not support tools"), "fatal"),
        (400, error('"auto" tool choice requires --enable-auto-tool-choice'), "fatal"),
        (
            422,
            b'{"detail": [{"loc": ["body", "x"], "msg": "Extra inputs are not permitted"}]}',
            "fatal",
        ),
    ],
)
def test_kinds(status, body, failure):
    assert classify(status, body).failure == failure


@pytest.mark.parametrize(
    "body",
    [
        error("messages.12.content.0: bad"),
        error("Invalid value", param="messages[12].content"),
        error("Invalid 'input[12].call_id'"),
        b'{"detail": [{"loc": ["body", "messages", 12, "content"], "msg": "bad"}]}',
    ],
)
def test_the_message_at_fault_is_found(body):
    assert classify(400, body, request=Request(b"", "", {12: 99}.get)).seq == 99


@pytest.mark.parametrize(
    ("headers", "body", "wait"),
    [
        ({"retry-after-ms": "1500", "retry-after": "9"}, b"", 1.5),
        ({"retry-after": "-3"}, b"", 0),
        ({"retry-after": "nan"}, b"", None),
        ({"retry-after": "soon"}, b"", None),
        ({}, error("Please try again in 250ms."), 0.25),
        ({}, error("Exhausted", details=[{"retryDelay": "34s"}]), 34),
    ],
)
def test_retry_after(headers, body, wait):
    assert classify(429, body, headers.get).retry_after == wait


@pytest.mark.parametrize(
    "body",
    [
        error("Invalid schema: 'temperature' is not valid", param="tools[3].function.parameters"),
        error("messages.2.content: invalid text 'temperature'"),
        error("The temperature in Lisbon is lovely"),
    ],
)
def test_an_error_that_only_quotes_a_parameter_drops_nothing(body):
    assert not classify(400, body, request=Request(b'{"temperature": 0.2}', "")).parameters


def test_retry_after_as_a_date():
    date = formatdate(time.time() + 3600, usegmt=True)
    assert 3000 < classify(503, b"", {"retry-after": date}.get).retry_after <= 3600


def test_the_providers_word_on_retrying_is_taken():
    assert classify(500, b"", {"x-should-retry": "false"}.get).failure == "fatal"
    assert classify(400, b"", {"x-should-retry": "true"}.get).failure == "transient"


json_values = st.recursive(
    st.none() | st.integers() | st.text(st.characters(), max_size=6),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["error", "message", "code", "metadata", "raw"]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.binary() | json_values.map(lambda value: json.dumps(value).encode()), st.text())
def test_any_body_gives_a_printable_message(body, header):
    assert str(classify(400, body, lambda name: header)).isprintable()


async def failure_of(name, transport, environ=None):
    with pytest.raises(ProviderError) as caught:
        await reply_to(profile_of(name), transport, environ)
    return caught.value


@pytest.mark.parametrize(
    "transport",
    [
        Canned([error(f"Incorrect API key provided: {KEY}")], 401),
        Canned([error("x" * 1985 + KEY)], 401),
        Canned([sse({"error": {"message": f"Incorrect API key {KEY}"}})]),
    ],
)
async def test_a_refused_key_is_named_by_its_variable_and_never_quoted(transport):
    failed = await failure_of("groq", transport, {"GROQ_API_KEY": f" {KEY}\n"})
    assert failed.failure == "auth"
    assert "GROQ_API_KEY" in str(failed)
    assert KEY[:10] not in repr(failed)
    assert transport.sent[0][1]["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize("environ", [{}, {"GROQ_API_KEY": " "}, {"GROQ_API_KEY": f"{KEY}\n…"}])
async def test_a_missing_or_mangled_key_stops_the_request(environ):
    transport = Canned([])
    with pytest.raises(UsageError, match="GROQ_API_KEY") as caught:
        await reply_to(profile_of("groq"), transport, environ)
    assert KEY not in str(caught.value)
    assert not transport.sent


async def test_answers_that_are_not_streams():
    page = await failure_of("groq", Canned([b"<!doctype html><p>Welcome"]))
    assert page.failure == "fatal" and "base URL" in str(page)
    assert (await failure_of("groq", Canned([error("Prompt too long")]))).failure == "overflow"
    assert "api.groq.com/openai/v1/chat" in str(await failure_of("groq", Canned([], 404)))
    assert (await failure_of("cerebras", Canned([], 400))).failure == "overflow"
    assert (await failure_of("groq", Canned([], 400))).failure == "rejected"


@pytest.mark.parametrize(
    ("name", "url", "headers"),
    [
        ("anthropic", "https://api.anthropic.com/v1/messages", {"anthropic-version": "2026-10-21"}),
        ("azure/mine", "https://example.test/openai/v1/responses", {"api-key": "a-test-key"}),
        ("ollama/any", "http://localhost:11434/v1/chat/completions", {}),
    ],
)
async def test_addresses_and_headers(name, url, headers):
    transport = Canned([], 500)
    await failure_of(name, transport)
    assert transport.sent[0][0] == url
    assert headers.items() <= transport.sent[0][1].items()
    assert ("authorization" in transport.sent[0][1]) == (name == "anthropic")
