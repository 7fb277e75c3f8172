"""Checks every request's host name, origin, token and rate before any route sees it."""

import ipaddress
import time
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from redea.errors import RedeaError
from redea.server.errors import Refusal
from redea.server.routing import refused
from redea.server.state import ServerState
from redea.server.tokens import Token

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
_FAILURES = 20.0  # requests a second without a valid token, from one address
_CALLERS = 10_000  # the most that a rate limit remembers


class _RateLimit:
    """Allows each caller `rate` requests a second, with bursts.

    This is a leaky bucket. Each request moves the caller's time forward by 1 / `rate`, and is
    refused if that would put it more than `_BURST` ahead of the clock.
    """

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._next_free: dict[str, float] = {}

    def take(self, caller: str) -> None:
        now = time.monotonic()
        until = max(self._next_free.get(caller, now), now) + 1 / self._rate
        if until > now + _BURST:
            raise Refusal(429, f"Over {self._rate:g} requests a second. Slow down.")
        if len(self._next_free) >= _CALLERS:
            self._next_free.clear()
        self._next_free[caller] = until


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
        self._app, self._server, self._open_paths = app, server, open_paths
        public = urlsplit(public_url or "")
        self._names = {"localhost", *map(str.lower, names), public.hostname or "localhost"}
        self._public_origin = f"{public.scheme}://{public.netloc}".lower()
        self._requests, self._failures = _RateLimit(rate), _RateLimit(_FAILURES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
                self._server.responses[message["status"]] += 1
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
        token = self._server.tokens.find(secret.strip()) if scheme.lower() == "bearer" else None
        if token is None:
            self._failures.take(address)
            raise Refusal(
                401,
                "The token is missing, expired or revoked. Make one with `redea token`, "
                "and send it as `Authorization: Bearer TOKEN`.",
            )
        self._requests.take(token.id)
        return token
