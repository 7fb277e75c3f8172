"""The ASGI application: the routes and the page, behind a guard.

The guard checks every request's host name, origin, token and rate before any route sees it.
"""

import ipaddress
import time
from collections.abc import Awaitable, Callable, Collection
from functools import cache
from importlib.resources import files
from urllib.parse import urlsplit

import msgspec
from starlette import routing
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from redea.errors import RedeaError
from redea.server import access, batches, driving, inspecting, overview, reading, review
from redea.server.errors import Refusal
from redea.server.routing import Route, ServerState, openapi_document, refused
from redea.server.tokens import Token

Endpoint = Callable[[Request], Awaitable[Response]]

ROUTES = [
    found
    for module in (reading, overview, review, inspecting, driving, batches, access)
    for found in vars(module).values()
    if isinstance(found, Route)
]
_MEDIA = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


def application(
    server: ServerState, *, names: Collection[str], public_url: str | None, rate: float
) -> ASGIApp:
    async def health(request: Request) -> Response:
        status, code = ("draining", 503) if server.draining else ("ok", 200)
        return Response(msgspec.json.encode({"status": status}), code, None, "application/json")

    opened = {"/health": health, "/openapi.json": _fixed(_document, "application/json"), **_page()}
    routes = [routing.Route(path, endpoint) for path, endpoint in opened.items()]
    routes += [routing.Route(r.path, r.endpoint(server), methods=[r.method]) for r in ROUTES]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
    app.router.redirect_slashes = False
    return Guard(app, server, open_paths=opened, names=names, public_url=public_url, rate=rate)


def _document() -> bytes:
    return msgspec.json.encode(openapi_document([route for route in ROUTES if route.public]))


def _page() -> dict[str, Endpoint]:
    found = {}
    for file in (files("redea.server") / "static").iterdir():
        path = "/" if file.name == "index.html" else f"/static/{file.name}"
        found[path] = _fixed(file.read_bytes, _MEDIA.get(file.name.split(".")[-1], "text/plain"))
    return found


def _fixed(make: Callable[[], bytes], media: str) -> Endpoint:
    body = cache(make)

    async def respond(request: Request) -> Response:
        return Response(body(), media_type=media)

    return respond


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    response = refused(Refusal(error.status_code, f"{error.detail}. See /openapi.json."))
    response.headers.update(error.headers or {})
    return response


_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"referrer-policy", b"no-referrer"),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]
_BURST = 10  # seconds' worth of requests that may come at once
_FAILURES = 20.0  # a second, from one address
_CALLERS = 10_000


class _RateLimit:
    """Allows each caller `rate` requests a second, with bursts."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._paid_until: dict[str, float] = {}

    def take(self, caller: str) -> None:
        now = time.monotonic()
        until = max(self._paid_until.get(caller, now), now) + 1 / self._rate
        if until > now + _BURST:
            raise Refusal(429, f"Over {self._rate:g} requests a second. Slow down.")
        if len(self._paid_until) >= _CALLERS:
            self._paid_until.clear()
        self._paid_until[caller] = until


class Guard:
    """ASGI middleware. Every path needs a token, except those in `open_paths`."""

    def __init__(
        self,
        app: ASGIApp,
        server: ServerState,
        *,
        open_paths: Collection[str],
        names: Collection[str],
        public_url: str | None,
        rate: float,
    ) -> None:
        self._app, self._service, self._open_paths = app, server, open_paths
        public = urlsplit(public_url or "")
        self._names = {"localhost", *map(str.lower, names), public.hostname or "localhost"}
        self._public_origin = f"{public.scheme}://{public.netloc}".lower()
        self._requests, self._failures = _RateLimit(rate), _RateLimit(_FAILURES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
                self._service.responses[message["status"]] += 1
            await send(message)

        headers, app = Headers(scope=scope), self._app
        try:
            self._check_origin(headers)
            if scope["path"] not in self._open_paths:
                scope["token"] = self._token(headers, (scope.get("client") or ("",))[0])
        except RedeaError as error:
            app = refused(error)
        await app(scope, receive, sending)

    def _check_origin(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if not self._is_ours(host):
            raise Refusal(403, "The server does not go by this name. Start it with --public-url.")
        ours = (f"http://{host}", f"https://{host}", self._public_origin)
        if "origin" in headers and headers["origin"].lower() not in ours:
            raise Refusal(403, "Pages of other sites may not use this server.")

    def _is_ours(self, host: str) -> bool:
        """Whether this is one of our names or an address. Any other name may be DNS rebinding."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _token(self, headers: Headers, address: str) -> Token:
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        token = self._service.tokens.find(secret.strip()) if scheme.lower() == "bearer" else None
        if token is None:
            self._failures.take(address)
            raise Refusal(
                401,
                "The token is missing, expired or revoked. Make one with `redea token`, "
                "and send it as `Authorization: Bearer TOKEN`.",
            )
        self._requests.take(token.id)
        return token
