"""Declares a route once, and derives its checks, its parsing and its OpenAPI entry from that.

Each route is handed the `ServerState` that all requests share.
"""

import inspect
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, get_type_hints

import msgspec
from msgspec import Meta
from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from redea import __version__
from redea.config.ceiling import AboveCeiling, ServerCeiling
from redea.config.options import SESSION_ID, check_session_id
from redea.errors import RedeaError, UsageError
from redea.journal.contract import SessionOwned, StoreError
from redea.nested import parse_json
from redea.server.errors import Problem, Refusal
from redea.server.streams import Streams
from redea.server.tokens import Token, TokenStore
from redea.service.batches import Batches
from redea.service.interactive import InteractiveClient
from redea.service.manager import Start
from redea.session import events as e
from redea.session.events import SessionStarted
from redea.session.messages import Json
from redea.views.status import Row, Status

_SEARCHED = 2000  # characters of a session's first prompt


class ServerState:
    def __init__(
        self, client: InteractiveClient, ceiling: ServerCeiling, tokens: TokenStore
    ) -> None:
        self.client, self.ceiling, self.tokens = client, ceiling, tokens
        self.streams, self.batches = Streams(client, tokens), Batches(client)
        self.responses: Counter[int] = Counter()  # by status
        self.rewinding: set[str] = set()
        self.draining = False
        self._rows: list[Row] = []
        self._rows_until = 0.0

    async def rows(self) -> list[Row]:
        """Every session. The list is cached, so that making it takes a twentieth of the time."""
        if (began := time.monotonic()) >= self._rows_until:
            rows = await self.client.sessions(subagents=True)
            self._rows = [replace(row, prompt=row.prompt[:_SEARCHED]) for row in rows]
            self._rows_until = began + 20 * (time.monotonic() - began)
        return self._rows

    def may_drive(self, status: Status) -> bool:
        """Whether a session is one that this server's clients may change, and not only watch."""
        return not status.parent and (status.remote or status.workspace == self.ceiling.workspace)

    async def check_authority(self, status: Status, session: str) -> None:
        """Refuse a session with wider settings than ours, unless we will run it and lower them."""
        client = self.client
        recorded = await client.recorded_settings(session)
        if session in client.owned_sessions or not (status.remote or await client.owner(session)):
            self.ceiling.lowering(recorded)
        else:
            self.ceiling.check_session(recorded)

    def forget_rows(self) -> None:
        self._rows_until = 0.0

    async def recover(self) -> list[str]:
        """Go on with the runs that the last server left unfinished. Returns what to report."""
        workspace, reports = self.ceiling.workspace, []
        sessions = await self.client.supervised_sessions(workspace)
        for session, after in self.tokens.take_format_1_runs(workspace).items():
            if await self._is_untouched(session, after):
                sessions.append(session)
        for session in sessions:
            try:
                await self.client.start(session, Start())
                reports.append(f"Going on with session {session}.")
            except SessionOwned:
                continue  # another server or a terminal has it
            except RedeaError as error:
                reports.append(f"Cannot go on with session {session}: {error}")
        return reports

    async def _is_untouched(self, session: str, after: int) -> bool:
        """Whether the run that began after this event is unfinished, and nobody has taken it up."""
        later = [event async for event in self.client.all_events(session, after)]
        starts = sum(isinstance(event, e.RunStarted | e.Rewound | e.Forked) for event in later)
        done = sum(isinstance(event, e.RunEnded) and event.outcome == "done" for event in later)
        return starts == done + 1

    async def drain(self) -> None:
        """Take no new step, and give those under way `run.grace` seconds."""
        self.draining = True
        await self.client.close(graceful=True)


BODY_LIMIT = 8 << 20
Seq = Annotated[int, Meta(ge=0, le=2**31 - 1)]
SessionId = Annotated[str, Meta(pattern=f"^{SESSION_ID}$")]


@dataclass(frozen=True)
class ApiCall:
    """One authenticated request."""

    server: ServerState
    token: Token
    request: Request

    @property
    def client(self) -> InteractiveClient:
        return self.server.client

    @property
    def session(self) -> str:
        return str(self.request.path_params["id"])

    async def visible(self) -> Callable[[int], bool]:
        """Tells by its `seq` whether the caller may see an event: a spectator, no rewound one."""
        if self.token.role == "driver":
            return lambda seq: True
        present = await self.client.branch_ranges(self.session)
        return lambda seq: seq >= present[-1].start or any(seq in part for part in present)


Handler = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler  # takes a `Call`, and `query` (the path's other parts too) or `body`
    driver: bool = False  # spectators may not
    everywhere: bool = False  # a token for one session may not
    status: int = 200
    media: str = "application/json"
    public: bool = True  # if not, only our own clients use it, and /openapi.json leaves it out

    @property
    def types(self) -> dict[str, Any]:
        return get_type_hints(self.handler, include_extras=True)

    def endpoint(self, server: ServerState) -> Callable[[Request], Awaitable[Response]]:
        types = self.types

        async def respond(request: Request) -> Response:
            try:
                call = ApiCall(server, request.scope["token"], request)
                await self._admit(call)
                result = await self.handler(call, **await _arguments(request, types))
            except RedeaError as error:
                return refused(error)
            if isinstance(result, Response):
                return result
            body = result if isinstance(result, str) else msgspec.json.encode(result)
            return Response(body, self.status, media_type=self.media)

        return respond

    async def _admit(self, call: ApiCall) -> None:
        if self.driver and call.token.role != "driver":
            raise Refusal(403, "This needs a driver's token. A spectator can only watch.")
        if self.everywhere and call.token.session:
            raise Refusal(403, f"This token is for session {call.token.session} alone.")
        if self.method != "GET" and call.server.draining:
            raise Refusal(503, "The server is stopping. Try again when it is back.")
        if "{id}" in self.path:
            check_session_id(call.session)
            if call.token.session and call.token.session not in await _lineage(call):
                raise Refusal(403, f"This token is for session {call.token.session} alone.")
            if not await call.client.head(call.session):
                raise Refusal(404, f"There is no session {call.session}.")
            if call.token.role != "driver" and await _is_rewound_child(call):
                raise Refusal(404, f"{call.session} is not on its parent's present branch.")


def route(method: str, path: str, **options: Any) -> Callable[[Handler], Route]:
    return lambda handler: Route(method, path, handler, **options)


async def _lineage(call: ApiCall) -> list[str]:
    """The call's session and those above it, as far as the one that its token is for."""
    found = [call.session]
    while found[-1] != call.token.session:
        first = await call.client.read(found[-1], 0, 1)
        parent = first[0].parent_session if first and isinstance(first[0], SessionStarted) else ""
        if not parent or parent in found:
            break
        found.append(parent)
    return found


async def _is_rewound_child(call: ApiCall) -> bool:
    """Whether a rewind took back the step that began this session, or one above it."""
    for child, parent in pairwise(await _lineage(call)):
        if len(await call.client.branch_ranges(parent)) > 1:
            status = await call.client.status(parent)
            named = (one.id for one in status.subagents if one.name)
            if child not in (*named, *(one.id for one in status.attempts)):
                return True
    return False


async def _arguments(request: Request, types: dict[str, Any]) -> dict[str, Any]:
    found = {}
    try:
        if "query" in types:
            given = {**request.query_params, **request.path_params}
            found["query"] = msgspec.convert(given, types["query"], strict=False)
        if "body" in types:
            text = (await _body(request)).decode("utf-8-sig")  # JSON over HTTP is always UTF-8
            found["body"] = parse_json(text or "{}", types["body"])
    except ValueError as error:
        raise UsageError(f"The request is not valid: {error}. See /openapi.json.") from None
    return found


async def _body(request: Request) -> bytes:
    too_large = Refusal(413, f"The request is over {BODY_LIMIT >> 20} MB.")
    if int(request.headers.get("content-length", 0)) > BODY_LIMIT:
        raise too_large
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > BODY_LIMIT:
                raise too_large
    except ClientDisconnect:
        raise UsageError("The request was cut short.") from None
    return bytes(data)


def refused(error: RedeaError) -> Response:
    """The response for an error."""
    kinds = {UsageError: 400, AboveCeiling: 403, StoreError: 503}
    status = next((code for kind, code in kinds.items() if isinstance(error, kind)), 409)
    status = error.status if isinstance(error, Refusal) else status
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status)
    text = str(error).encode(errors="backslashreplace").decode()
    return Response(msgspec.json.encode(Problem(text)), status, headers, "application/json")


_FAILURES = {
    "400": "The request is not valid.",
    "401": "The token is missing, expired or revoked.",
    "403": "The token, the origin or the server's settings do not allow this.",
    "404": "There is no such thing.",
    "409": "The session's present state does not allow this.",
    "413": "The body is too large.",
    "429": "Too many requests.",
    "503": "The server is stopping, or cannot use its store.",
}


class _Schemas:
    """Collects types, and fills their schemas in later, since shared ones are named together."""

    def __init__(self) -> None:
        self._wanted: list[tuple[Any, Json]] = []

    def of(self, kind: Any) -> Json:
        place: Json = {}
        self._wanted.append((kind, place))
        return place

    def fill(self) -> Json:
        kinds = [kind for kind, _ in self._wanted]
        schemas, named = msgspec.json.schema_components(
            kinds, ref_template="#/components/schemas/{name}"
        )
        for (_, place), schema in zip(self._wanted, schemas, strict=True):
            place.update(schema)
        return named


def openapi_document(routes: Sequence[Route]) -> Json:
    schemas, paths = _Schemas(), dict[str, Json]()
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas)
    about = "Only the page, this document and `/health` are served without a token."
    return {
        "openapi": "3.1.0",
        "info": {"title": "redea", "version": __version__, "description": about},
        "paths": paths,
        "security": [{"token": []}],
        "components": {
            "schemas": schemas.fill(),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(route: Route, schemas: _Schemas) -> Json:
    types, problem = route.types, {"application/json": {"schema": schemas.of(Problem)}}
    answer = schemas.of(types["return"] if route.media == "application/json" else str)
    summary, _, details = (inspect.getdoc(route.handler) or "").partition("\n")
    needs = ["Needs a driver's token."] if route.driver else []
    needs += ["Needs a token for all sessions."] if route.everywhere else []
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": summary,
        "description": " ".join([*details.split(), *needs]),
        "parameters": _parameters(route, schemas),
        "responses": {
            str(route.status): {
                "description": summary,
                "content": {route.media: {"schema": answer}},
            },
            **{code: {"description": why, "content": problem} for code, why in _FAILURES.items()},
        },
    }
    if "body" in types:
        content = {"application/json": {"schema": schemas.of(types["body"])}}
        operation["requestBody"] = {"required": True, "content": content}
    return operation


def _parameters(route: Route, schemas: _Schemas) -> list[Json]:
    def one(name: str, place: str, kind: Any) -> Json:
        return {"name": name, "in": place, "required": place == "path", "schema": schemas.of(kind)}

    found = [one("id", "path", SessionId)] if "{id}" in route.path else []
    if query := route.types.get("query"):
        for field in msgspec.structs.fields(query):
            place = "path" if f"{{{field.name}}}" in route.path else "query"
            found.append(one(field.name, place, field.type))
    if route.media == "text/event-stream":
        found.append(one("Last-Event-ID", "header", Seq))
    return found
