"""The ASGI application: the routes and the page's files, behind the `Guard`."""

from collections.abc import Awaitable, Callable, Collection
from functools import cache
from importlib.resources import files

import msgspec
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from redea.server import access, batches, driving, inspecting, overview, reading, review
from redea.server.errors import Refusal
from redea.server.guard import Guard
from redea.server.openapi import openapi_document
from redea.server.routing import Route, refused
from redea.server.state import ServerState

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
