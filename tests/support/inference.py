"""Driving the real codecs and transport in tests."""

import json
from contextlib import asynccontextmanager

from msgspec.structs import replace

from redea.inference.auth.keys import Keys
from redea.inference.catalog import resolve
from redea.inference.transport import HttpTransport
from redea.inference.wire import HttpModel, encoder
from redea.session.messages import Call, Result, Results, ToolSpec, User
from redea.settings.declare import Settings
from tests.support.scripted_model import ScriptedModel

PROVIDERS = ["anthropic", "openai", "openai-chat"]
SYSTEM = "You work in a repository."
TOOLS = [
    ToolSpec(
        "bash", "Run a command.", {"type": "object", "properties": {"command": {"type": "string"}}}
    )
]


def answers(blocks, text="fine"):
    return Results(tuple(Result(b.id, b.name, "ok", text) for b in blocks if isinstance(b, Call)))


class Talk:
    def __init__(self, server, profile, model):
        self.server, self.profile, self.model = server, profile, model
        self.encoder = encoder(profile, SYSTEM, TOOLS, "session")
        self.deltas = []

    async def say(self, *messages):
        self.encoder.extend(messages, {})
        return await self.model.complete(self.encoder.request(), self.deltas.append)


@asynccontextmanager
async def talking(provider, script, settings=None, environ=None, **options):
    with ScriptedModel(script, **options) as server:
        name, url = f"{provider}/scripted", server.url + ("" if provider == "anthropic" else "/v1")
        chosen = Settings({"model.name": name, "model.base_url": url, **(settings or {})})
        profile, transport = resolve(name, chosen, {}), HttpTransport(chosen, environ or {})
        try:
            yield Talk(server, profile, HttpModel(profile, transport, Keys(environ or {})))
        finally:
            await transport.close()


def profile_of(name, **changes):
    environ = {"AZURE_OPENAI_ENDPOINT": "https://example.test"}
    return replace(resolve(name, Settings(), environ), **changes)


def body_of(profile, messages, demand=None, images=None, tools=TOOLS):
    built = encoder(profile, SYSTEM, tools, "session")
    built.extend(messages, images or {})
    return json.loads(built.request(demand).body)


def sse(*events):
    """Text is sent as it is, and anything else as JSON."""
    texts = (event if isinstance(event, str) else json.dumps(event) for event in events)
    return b"".join(b"data: %s\n\n" % text.encode() for text in texts)


class Canned:
    """A transport, and its response, that answers every request with the same chunks."""

    def __init__(self, chunks, status=200, headers=None):
        self._chunks, self.status, self._headers = chunks, status, headers or {}
        self.sent = []

    @asynccontextmanager
    async def request(self, method, url, headers, body):
        self.sent.append((url, dict(headers)))
        yield self

    def header(self, name):
        return self._headers.get(name)

    async def chunks(self):
        for chunk in self._chunks:
            yield chunk


async def reply_to(profile, transport, environ=None, on_delta=lambda delta: None):
    built = encoder(profile, SYSTEM, TOOLS, "session")
    built.extend([User("Go", seq=7)], {})
    environ = dict.fromkeys(profile.key_env, "a-test-key") if environ is None else environ
    return await HttpModel(profile, transport, Keys(environ)).complete(built.request(), on_delta)
