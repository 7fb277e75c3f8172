"""The routes that only read."""

import time
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.responses import Response

from redea.errors import UsageError
from redea.server.errors import Refusal
from redea.server.routing import ApiCall, Seq, route
from redea.server.streams import frame, seen_by
from redea.server.tokens import DAY
from redea.service.client import Names, Report
from redea.session import events as e
from redea.session.summary import Summary
from redea.text import one_line
from redea.views.rewinds import Branch
from redea.views.stats import Stats
from redea.views.status import Row, Status, Subagent
from redea.views.transcript import Item, items

_Limit = Annotated[int, Meta(ge=1, le=1000)]
_TRANSCRIPT_PAGE = 200  # events


class Paging(Struct):
    offset: Seq = 0
    limit: _Limit = 50


class Sessions(Struct):
    sessions: list[Row]
    total: int
    next: int | None  # the offset of the next page


@route("GET", "/v1/sessions")
async def list_sessions(call: ApiCall, query: Paging) -> Sessions:
    """Sessions, with those that need a person first."""
    only, now = call.token.session, time.time()

    def urgency(found: Row) -> tuple[int, float]:
        stuck = found.status in ("crashed", "failed", "limit") and found.updated > now - DAY
        return {"waiting": 0, "running": 2}.get(found.status, 1 if stuck else 3), -found.updated

    rows = [r for r in await call.server.rows() if (r.id == only if only else not r.parent)]
    end = query.offset + query.limit
    page = [_row_for(call, found) for found in sorted(rows, key=urgency)[query.offset : end]]
    return Sessions(page, len(rows), end if end < len(rows) else None)


def _row_for(call: ApiCall, found: Row) -> Row:
    return found if call.token.role == "driver" else replace(found, workspace="", owner=None)


class Overview(Struct):
    id: str
    status: str
    prompt: str
    parent: str | None
    drivable: bool  # by this token, on this server
    steps: int
    subagents: list[Subagent]
    standing: Status


@route("GET", "/v1/sessions/{id}")
async def get_session(call: ApiCall) -> Overview:
    """Where a session stands: what it waits for, its to-dos, jobs and subagents."""
    session = call.session
    status, summary = await call.client.status(session), Summary(session)
    for event in await call.client.read(session, 0, 4):
        summary.apply(event)
    is_driver = call.token.role == "driver"
    if not is_driver:
        asked = (seen_by(call.token, request) for request in status.approvals)
        shown = tuple(request for request in asked if isinstance(request, e.ApprovalRequested))
        # A message is redacted of the project's secrets only when it is delivered.
        messages = tuple(replace(message, text="") for message in status.messages)
        status = replace(status, workspace="", approvals=shown, messages=messages)
    return Overview(
        session,
        status.phase,
        one_line(summary.title, 200),
        status.parent or None,
        is_driver and call.server.may_drive(status),
        status.spent.steps,
        list(status.subagents),
        status,
    )


class After(Struct):
    after: Seq = 0


def _resumed_at(call: ApiCall) -> int | None:
    if not (given := call.request.headers.get("last-event-id")):
        return None
    try:
        after: int = msgspec.convert(given, Seq, strict=False)
    except msgspec.ValidationError:
        raise UsageError("Last-Event-ID must be the `seq` of an event.") from None
    return after


@route("GET", "/v1/sessions/{id}/events", media="text/event-stream")
async def stream_events(call: ApiCall, query: After) -> Response:
    """The session's events, from the first and then live.

    Each has its `seq` as its id. Messages named `delta` carry live text and have no id.
    """
    resumed = _resumed_at(call)
    after = query.after if resumed is None else resumed
    return call.server.streams.open(call.token, call.session, after, "events")


class LogPaging(Struct):
    after: Seq = 0
    limit: _Limit = 500
    branch: bool = False  # leave out what rewinds took back


@route("GET", "/v1/sessions/{id}/log")
async def read_log(call: ApiCall, query: LogPaging) -> list[e.Event]:
    """A page of events. An empty one is the end."""
    after, limit = query.after, query.limit
    if query.branch:
        ranges = await call.client.branch_ranges(call.session)
        if not (parts := [part for part in ranges if part[-1] > after]):
            return []
        after = max(after, parts[0].start - 1)
        limit = min(limit, parts[0][-1] - after)
    found = await call.client.read(call.session, after, limit)
    return [seen_by(call.token, event) for event in found]


class Before(Struct):
    until: Seq = 0  # by default the latest event


class Transcript(Struct):
    items: list[Item]
    seq: int  # the last event that this covers
    earlier: int | None  # the `until` of the page before


async def _transcript(call: ApiCall, until: int) -> Transcript:
    ranges = await call.client.branch_ranges(call.session, until)
    found: list[e.Event] = []
    for part in reversed(ranges):
        if wanted := part[max(len(part) - (_TRANSCRIPT_PAGE - len(found)), 0) :]:
            found[:0] = await call.client.read(call.session, wanted.start - 1, len(wanted))
    shown = [item for event in found for item in items(seen_by(call.token, event))]
    return Transcript(shown, ranges[-1][-1], found[0].parent if found else None)


@route("GET", "/v1/sessions/{id}/transcript")
async def read_transcript(call: ApiCall, query: Before) -> Transcript:
    """A page of the transcript, counted from its end."""
    return await _transcript(call, query.until)


@route("GET", "/v1/sessions/{id}/view", media="text/event-stream")
async def stream_view(call: ApiCall) -> Response:
    """A `snapshot` of the transcript's last page, and then the `items` of each event.

    With Last-Event-ID there is no snapshot. Messages named `delta` have no id.
    """
    streams = call.server.streams
    if (after := _resumed_at(call)) is not None:
        return streams.open(call.token, call.session, after, "items")
    last = await _transcript(call, 0)
    first = frame(last, name="snapshot", seq=last.seq)
    return streams.open(call.token, call.session, last.seq, "items", first)


class Step(Struct):
    seq: int
    input: int
    cached: int
    output: int
    cost: float | None


@route("GET", "/v1/sessions/{id}/steps")
async def list_steps(call: ApiCall, query: After) -> list[Step]:
    """The tokens and cost of each model reply, on all branches."""
    return [
        Step(x.seq, x.usage.input, x.usage.cache_read, x.usage.output, x.cost)
        async for x in call.client.all_events(call.session, query.after)
        if isinstance(x, e.AssistantMessage) and not x.interrupted
    ]


@route("GET", "/v1/sessions/{id}/stats")
async def get_stats(call: ApiCall) -> Stats:
    """Tokens, cost, time and cache hits."""
    return await call.client.stats(call.session)


@route("GET", "/v1/sessions/{id}/branches")
async def list_branches(call: ApiCall) -> list[Branch]:
    """The tree that rewinds have made, with the prompts on each branch."""
    tree = await call.client.branches(call.session)
    return [replace(b, prompts=[(n, one_line(text, 200)) for n, text in b.prompts]) for b in tree]


class Diff(Struct):
    patch: str
    warnings: list[str]


@route("GET", "/v1/sessions/{id}/diff", driver=True)
async def get_diff(call: ApiCall) -> Diff:
    """The session's own changes as a patch. If it shows a secret's mark, no program applies it."""
    patch = await call.client.diff(call.session)
    return Diff(patch.data.decode(errors="backslashreplace"), patch.warnings)


class At(Struct):
    seq: Annotated[int, Meta(ge=1, le=2**31 - 1)]


@route("GET", "/v1/sessions/{id}/output/{seq}", media="text/plain")
async def get_output(call: ApiCall, query: At) -> str:
    """All the output of a call or a job, by the `seq` of its result."""
    # No route takes a blob's digest, since the same store holds files that are not redacted.
    if (output := await call.client.output(call.session, query.seq)) is None:
        raise Refusal(404, f"Event {query.seq} has no output.")
    return output


class Topic(Struct):
    topic: Report


@route("GET", "/v1/sessions/{id}/reports/{topic}", public=False, driver=True, media="text/plain")
async def get_report(call: ApiCall, query: Topic) -> str:
    """What the terminal's commands of these names print."""
    text = await call.client.report(call.session, query.topic)
    return text.encode(errors="backslashreplace").decode()


class Kind(Struct):
    kind: Names


@route("GET", "/v1/sessions/{id}/names/{kind}", public=False, driver=True)
async def list_names(call: ApiCall, query: Kind) -> dict[str, str]:
    """What a client can offer for completion."""
    return await call.client.names(call.session, query.kind)
