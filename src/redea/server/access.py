"""The routes about tokens and shares, and about the server itself."""

import contextlib
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from redea import __version__
from redea.config.ceiling import AboveCeiling
from redea.server.errors import Refusal
from redea.server.reading import Kind, names_for
from redea.server.routing import ApiCall, route
from redea.server.tokens import DAY, Token
from redea.service.prompts import PromptName, built_in_prompt
from redea.session.messages import Json
from redea.views.batches import STATUSES
from redea.views.status import MODES, Status, changes_for


class Mode(Struct):
    name: str
    description: str
    changes: list[Json]  # of settings, to be sent in order


class Me(Struct):
    token: Token
    version: str
    new_session: Status | None  # how one would begin, if this token can start one
    modes: list[Mode]  # those that the server allows


@route("GET", "/v1/me", public=False)
async def get_me(call: ApiCall) -> Me:
    """What this token is, and what a new session would have."""
    modes = []
    for name, description in MODES.items():
        with contextlib.suppress(AboveCeiling):
            call.server.ceiling.check_change(changes_for(name)[-1])
            modes.append(Mode(name, description, changes_for(name)))
    if call.token.role != "driver" or call.token.session:
        return Me(call.token, __version__, None, modes)
    async with _draft(call) as draft:
        return Me(call.token, __version__, await call.client.status(draft), modes)


@route("GET", "/v1/names/{kind}", public=False, driver=True, everywhere=True)
async def list_first_names(call: ApiCall, query: Kind) -> dict[str, str]:
    """What a client can offer for completion before a session begins."""
    async with _draft(call) as draft:
        return await names_for(call, draft, query.kind)


@contextlib.asynccontextmanager
async def _draft(call: ApiCall) -> AsyncIterator[str]:
    draft = await call.client.new()
    try:
        yield draft
    finally:
        await call.client.leave(draft)


class BuiltIn(Struct):
    command: PromptName = "review"
    argument: str = ""


@route("GET", "/v1/prompt", public=False, driver=True, media="text/plain")
async def get_prompt(call: ApiCall, query: BuiltIn) -> str:
    """The message that a built-in slash command stands for."""
    return built_in_prompt(query.command, query.argument)


class Values(Struct):
    values: Json


@route("POST", "/v1/settings/check", public=False, driver=True)
async def check_settings(call: ApiCall, body: Values) -> Values:
    """Whether a session may have these settings. Nothing is changed."""
    call.server.ceiling.check_change(body.values)
    return body


class NewShare(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1, max_length=64)] | None = None
    seconds: Annotated[float, Meta(gt=0, le=365 * DAY)] = DAY


class Share(Struct):
    secret: str
    token: Token


@route("POST", "/v1/sessions/{id}/shares", driver=True, status=201)
async def create_share(call: ApiCall, body: NewShare) -> Share:
    """Make a spectator's token for this session. It ends when the caller's does, at the latest."""
    tokens = call.server.tokens
    return Share(*tokens.issue("spectator", body.name, call.session, body.seconds, call.token))


def _shares(call: ApiCall) -> list[Token]:
    tokens = call.server.tokens.in_force()
    return [t for t in tokens if t.role == "spectator" and t.session == call.session]


@route("GET", "/v1/sessions/{id}/shares", driver=True)
async def list_shares(call: ApiCall) -> list[Token]:
    """The spectators' tokens for this session."""
    return _shares(call)


class Which(Struct):
    share: Annotated[str, Meta(pattern="^[0-9a-f]{8}$")]


@route("DELETE", "/v1/sessions/{id}/shares/{share}", driver=True)
async def revoke_share(call: ApiCall, query: Which) -> Token:
    """Revoke a spectator's token, and end its streams."""
    if not (found := next((token for token in _shares(call) if token.id == query.share), None)):
        raise Refusal(404, f"This session has no share {query.share}.")
    call.server.tokens.revoke(found)
    return found


@route("GET", "/metrics", everywhere=True, media="text/plain")
async def get_metrics(call: ApiCall) -> str:
    """Metrics for Prometheus."""
    server, registry = call.server, CollectorRegistry()
    ProcessCollector(registry=registry)
    gauge, counter = partial(Gauge, registry=registry), partial(Counter, registry=registry)
    tasks = [row.status for row in await server.rows() if row.repo]
    running = len(call.client.busy) + tasks.count("running")
    gauge("redea_sessions_running", "Runs under way, here or on the fleet.").set(running)
    by_status = gauge("redea_fleet_tasks", "The fleet's tasks by status.", ["status"])
    for name in sorted({*STATUSES, *tasks}) if tasks else ():
        by_status.labels(name).set(tasks.count(name))
    gauge("redea_sessions_held", "Sessions in memory, idle ones included.").set(
        len(call.client.owned_sessions)
    )
    gauge("redea_streams_open", "Open event streams.").set(len(server.streams.clients))
    counter("redea_streams_dropped", "Clients dropped as too slow.").inc(server.streams.dropped)
    responses = counter("redea_http_responses", "Responses by status.", ["status"])
    for status, number in sorted(server.responses.items()):
        responses.labels(status).inc(number)
    return generate_latest(registry).decode()
