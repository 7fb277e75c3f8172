"""The routes for reviewing a session's changes. They show files, so all need a driver."""

from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from redea.server.errors import Refusal
from redea.server.routing import ApiCall, EventSeq, Seq, route
from redea.session import events as e
from redea.views.review import Review

_BYTES = "application/octet-stream"


class Diff(Struct):
    patch: str
    warnings: list[str]


@route("GET", "/v1/sessions/{id}/diff", driver=True)
async def get_diff(call: ApiCall) -> Diff:
    """The session's own changes as a patch. If it shows a secret's mark, no program applies it."""
    patch = await call.client.diff(call.session)
    return Diff(patch.data.decode(errors="backslashreplace"), patch.warnings)


@route("GET", "/v1/sessions/{id}/patch", public=False, driver=True, media=_BYTES)
async def download_patch(call: ApiCall) -> Response:
    """The same patch as bytes, which is exact for files in any encoding."""
    return Response((await call.client.diff(call.session)).data, media_type=_BYTES)


class OneFile(Struct):
    path: str | None = None


@route("GET", "/v1/sessions/{id}/changes", public=False, driver=True)
async def get_changes(call: ApiCall, query: OneFile) -> Review:
    """The changed files with their diffs. Large ones have their lines only if `path` names them."""
    return await call.client.review(call.session, query.path)


class Side(Struct):
    path: str = ""
    side: Literal["before", "after"] = "after"


@route("GET", "/v1/sessions/{id}/changes/picture", public=False, driver=True, media=_BYTES)
async def get_changed_picture(call: ApiCall, query: Side) -> Response:
    """One version of a picture that the session changed."""
    data = await call.client.picture(call.session, query.path, before=query.side == "before")
    return Response(data, media_type=_BYTES)


class Attachment(Struct):
    seq: EventSeq
    index: Seq = 0


@route("GET", "/v1/sessions/{id}/pictures/{seq}", public=False, driver=True, media=_BYTES)
async def get_attached_picture(call: ApiCall, query: Attachment) -> Response:
    """A picture of a message or of a call's result."""
    for event in await call.client.read(call.session, query.seq - 1, 1):
        images = event.images if isinstance(event, e.UserMessage | e.ToolResult) else ()
        for data in filter(None, await call.client.image_data(images[query.index :][:1])):
            return Response(data, media_type=_BYTES)
    raise Refusal(404, f"Event {query.seq} has no such picture.")
