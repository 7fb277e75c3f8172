"""The routes about tokens, and about the server itself."""

import contextlib
import os
import time
from collections.abc import AsyncIterator
from typing import Annotated

from msgspec import Meta, Struct

from redea import __version__
from redea.server.reading import Kind
from redea.server.records import DAY, Token
from redea.server.refusals import Refusal
from redea.server.routing import Call, route
from redea.session.messages import Json
from redea.views.standing import Status


class Me(Struct):
    token: Token
    version: str
    new_session: Status | None  # how one would begin, if this token can start one


@route("GET", "/v1/me")
async def get_me(call: Call) -> Me:
    """What this token is, and what a new session would have."""
    if call.token.role != "driver" or call.token.session:
        return Me(call.token, __version__, None)
    async with _draft(call) as draft:
        return Me(call.token, __version__, await call.service.link.standing(draft))


@route("GET", "/v1/names/{kind}", driver=True, everywhere=True)
async def list_first_names(call: Call, query: Kind) -> dict[str, str]:
    """What a client can offer for completion before a session begins."""
    async with _draft(call) as draft:
        return await call.service.link.names(draft, query.kind)


@contextlib.asynccontextmanager
async def _draft(call: Call) -> AsyncIterator[str]:
    draft = await call.service.link.new()
    try:
        yield draft
    finally:
        await call.service.link.leave(draft)


class Values(Struct):
    values: Json


@route("POST", "/v1/settings/check", driver=True)
async def check_settings(call: Call, body: Values) -> Values:
    """Whether a session may have these settings. Nothing is changed."""
    call.service.ceiling.check(body.values)
    return body


class NewShare(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(min_length=1, max_length=64)] | None = None
    seconds: Annotated[float, Meta(gt=0, le=365 * DAY)] = DAY


class Share(Struct):
    secret: str
    token: Token


@route("POST", "/v1/sessions/{id}/shares", driver=True, status=201)
async def create_share(call: Call, body: NewShare) -> Share:
    """Make a spectator's token for this session. It ends when the caller's does, at the latest."""
    records = call.service.records
    return Share(*records.issue("spectator", body.name, call.session, body.seconds, call.token))


def _shares(call: Call) -> list[Token]:
    tokens = call.service.records.tokens()
    return [t for t in tokens if t.role == "spectator" and t.session == call.session]


@route("GET", "/v1/sessions/{id}/shares", driver=True)
async def list_shares(call: Call) -> list[Token]:
    """The spectators' tokens for this session."""
    return _shares(call)


class Which(Struct):
    share: Annotated[str, Meta(pattern="^[0-9a-f]{8}$")]


@route("DELETE", "/v1/sessions/{id}/shares/{share}", driver=True)
async def revoke_share(call: Call, query: Which) -> Token:
    """Revoke a spectator's token, and end its streams."""
    if not (found := next((token for token in _shares(call) if token.id == query.share), None)):
        raise Refusal(404, f"This session has no share {query.share}.")
    call.service.records.revoke(found)
    return found


@route("GET", "/metrics", everywhere=True, media="text/plain")
async def get_metrics(call: Call) -> str:
    """Metrics for Prometheus."""
    service = call.service
    held, streams = service.host.held, service.streams
    responses = {f'{{status="{status}"}}': n for status, n in sorted(service.responses.items())}
    running = sum(map(service.host.is_busy, held))
    metrics: dict[str, tuple[str, dict[str, float]]] = {
        "redea_sessions_running": ("Sessions with a run under way.", {"": running}),
        "redea_sessions_held": ("Sessions in memory, idle ones included.", {"": len(held)}),
        "redea_streams_open": ("Open event streams.", {"": len(streams.clients)}),
        "redea_streams_dropped_total": ("Clients dropped as too slow.", {"": streams.dropped}),
        "redea_http_responses_total": ("Responses by status.", {**responses}),
        "process_cpu_seconds_total": ("The server's own CPU time.", {"": time.process_time()}),
        "process_open_fds": ("Open file descriptors.", {"": len(os.listdir("/dev/fd"))}),
    }
    lines = []
    for name, (about, samples) in metrics.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP {name} {about}", f"# TYPE {name} {kind}"]
        lines += [f"{name}{labels} {value}" for labels, value in samples.items()]
    return "\n".join([*lines, ""])
