"""A route is declared once. Its checks, its parsing and its OpenAPI entry all follow from that."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_type_hints

import msgspec
from msgspec import Meta
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from redea.engine.opening import check_id
from redea.errors import RedeaError, UsageError
from redea.journal.contract import StoreError
from redea.server.records import Token
from redea.server.refusals import Problem, Refusal
from redea.server.service import Service
from redea.session.events import SessionStarted

BODY_LIMIT = 8 << 20
Seq = Annotated[int, Meta(ge=0, le=2**31 - 1)]
SessionId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.:@+-]{0,127}$")]


@dataclass(frozen=True)
class Call:
    service: Service
    token: Token
    request: Request

    @property
    def session(self) -> str:
        return str(self.request.path_params["id"])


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

    @property
    def types(self) -> dict[str, Any]:
        return get_type_hints(self.handler, include_extras=True)

    def endpoint(self, service: Service) -> Callable[[Request], Awaitable[Response]]:
        types = self.types

        async def respond(request: Request) -> Response:
            try:
                call = Call(service, request.scope["token"], request)
                await self._admit(call)
                result = await self.handler(call, **await _arguments(request, types))
            except RedeaError as error:
                return refused(error)
            if isinstance(result, Response):
                return result
            body = result if isinstance(result, str) else msgspec.json.encode(result)
            return Response(body, self.status, media_type=self.media)

        return respond

    async def _admit(self, call: Call) -> None:
        if self.driver and call.token.role != "driver":
            raise Refusal(403, "This needs a driver's token. A spectator can only watch.")
        if self.everywhere and call.token.session:
            raise Refusal(403, f"This token is for session {call.token.session} alone.")
        if self.method != "GET" and call.service.host.draining:
            raise Refusal(503, "The server is stopping. Try again when it is back.")
        if "{id}" in self.path:
            if not await _covers(call, check_id(call.session)):
                raise Refusal(403, f"This token is for session {call.token.session} alone.")
            if not await call.service.services.store.head(call.session):
                raise Refusal(404, f"There is no session {call.session}.")


def route(method: str, path: str, **options: Any) -> Callable[[Handler], Route]:
    return lambda handler: Route(method, path, handler, **options)


async def _covers(call: Call, session: str) -> bool:
    """A token for one session also covers its subagents."""
    seen = set()
    while call.token.session not in (None, session):
        seen.add(session)
        first = await call.service.services.store.read(session, 0, 1)
        session = first[0].parent_session if first and isinstance(first[0], SessionStarted) else ""
        if not session or session in seen:
            return False
    return True


async def _arguments(request: Request, types: dict[str, Any]) -> dict[str, Any]:
    found = {}
    try:
        if "query" in types:
            given = {**request.query_params, **request.path_params}
            found["query"] = msgspec.convert(given, types["query"], strict=False)
        if "body" in types:
            found["body"] = msgspec.json.decode(await _body(request) or b"{}", type=types["body"])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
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
    status = 400 if isinstance(error, UsageError) else 503 if isinstance(error, StoreError) else 409
    status = error.status if isinstance(error, Refusal) else status
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}.get(status)
    text = str(error).encode(errors="backslashreplace").decode()
    return Response(msgspec.json.encode(Problem(text)), status, headers, "application/json")
