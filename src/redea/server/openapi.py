"""Builds the OpenAPI document from the routes' declarations."""

import inspect
from collections.abc import Sequence
from typing import Any

import msgspec

from redea import __version__
from redea.server.errors import Problem
from redea.server.routing import Route, Seq, SessionId
from redea.session.messages import Json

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
