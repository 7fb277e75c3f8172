"""Declares a route once, and derives its permission checks and its parsing from that."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, get_type_hints

import msgspec
from msgspec import Meta
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from redea.config.ceiling import AboveCeiling
from redea.config.options import SESSION_ID, check_session_id
from redea.errors import RedeaError, UsageError
from redea.journal.contract import StoreError
from redea.nested import parse_json
from redea.server.errors import Problem, Refusal
from redea.server.state import ServerState
from redea.server.tokens import Token
from redea.service.client import envelope
from redea.service.interactive import InteractiveClient
from redea.session.events import SessionStarted

BODY_LIMIT = 8 << 20
Seq = Annotated[int, Meta(ge=0, le=2**31 - 1)]
EventSeq = Annotated[int, Meta(ge=1, le=2**31 - 1)]  # events are numbered from 1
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

    def envelope(self, id: str | None = None) -> dict[str, Any]:
        """The `id` and `actor` for a command from this caller."""
        return {"id": id or envelope()["id"], "actor": self.token.name}

    def outside_its_session(self) -> Refusal:
        """The error for a token that is for one session, and asks for more."""
        return Refusal(403, f"This token is for session {self.token.session} alone.")

    async def visible(self) -> Callable[[int], bool]:
        """A test of whether the caller may see the event with a given `seq`.

        A spectator may not see what a rewind has taken back.
        """
        if self.token.role == "driver":
            return lambda seq: True
        present = await self.client.branch_ranges(self.session)
        return lambda seq: seq >= present[-1].start or any(seq in part for part in present)


Handler = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class Route:
    """One operation of the API.

    Its handler takes an `ApiCall`. If it also has a `query` parameter, that is parsed from the
    query string and the path, and a `body` is parsed from JSON, each into its annotated type.
    """

    method: str
    path: str
    handler: Handler
    driver: bool = False  # it needs a driver's token
    everywhere: bool = False  # it needs a token for all sessions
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
            raise call.outside_its_session()
        if self.method != "GET" and call.server.draining:
            raise Refusal(503, "The server is stopping. Try again when it is back.")
        if "{id}" in self.path:
            check_session_id(call.session)
            if call.token.session and call.token.session not in await _lineage(call):
                raise call.outside_its_session()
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
