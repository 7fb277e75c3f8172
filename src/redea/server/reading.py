"""The routes that only look."""

import time
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.responses import Response

from redea.engine.changes import patch_of
from redea.errors import UsageError
from redea.server.records import DAY
from redea.server.refusals import Refusal
from redea.server.routing import Call, Seq, route
from redea.server.streams import frame, seen_by
from redea.session import events as e
from redea.terminal.link import Names, Report
from redea.text import one_line
from redea.views.branches import Branch, branches
from redea.views.items import Item, items
from redea.views.listing import Row, row
from redea.views.standing import Status
from redea.views.stats import Stats, Tally

_Limit = Annotated[int, Meta(ge=1, le=1000)]
_SNAPSHOT = 200  # events


class Paging(Struct):
    offset: Seq = 0
    limit: _Limit = 50


class Sessions(Struct):
    sessions: list[Row]
    total: int
    next: int | None  # the offset of the next page


@route("GET", "/v1/sessions")
async def list_sessions(call: Call, query: Paging) -> Sessions:
    """Sessions, with those that need a person first."""
    only, now = call.token.session, time.time()

    def urgency(found: Row) -> tuple[int, float]:
        stuck = found.status in ("crashed", "failed", "limit") and found.updated > now - DAY
        return {"waiting": 0, "running": 2}.get(found.status, 1 if stuck else 3), -found.updated

    rows = [r for r in await call.service.rows() if (r.id == only if only else not r.parent)]
    end = query.offset + query.limit
    page = [_row_for(call, found) for found in sorted(rows, key=urgency)[query.offset : end]]
    return Sessions(page, len(rows), end if end < len(rows) else None)


def _row_for(call: Call, found: Row) -> Row:
    return found if call.token.role == "driver" else replace(found, workspace="", owner=None)


class Subagent(Struct):
    id: str
    steps: int
    cost: float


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
async def get_session(call: Call) -> Overview:
    """Where a session stands: what it waits for, its to-dos, jobs and subagents."""
    service, session = call.service, call.session
    standing, folded = await service.standing(session), await service.host.folded(session)
    state, ledger = folded.state, folded.ledger
    first = await service.services.store.read(session, 0, 4)
    status: str = state.ended.outcome if state.ended else "crashed" if state.running else "idle"
    if standing.busy and state.running:
        status = "waiting" if state.approvals else "running"
    ours = ledger.task is not None or state.workspace == service.ceiling.workspace
    drivable = ours and not state.parent_session
    if call.token.role != "driver":
        asked = (seen_by(call.token, request) for request in standing.approvals)
        shown = tuple(request for request in asked if isinstance(request, e.ApprovalRequested))
        standing, drivable = replace(standing, workspace="", approvals=shown), False
    return Overview(
        session,
        status,
        one_line(row(session, first, first, None).prompt, 200),
        state.parent_session or None,
        drivable,
        ledger.spent.steps,
        [Subagent(name, *spent) for name, spent in ledger.children.items()],
        standing,
    )


class After(Struct):
    after: Seq = 0


def _resumed_at(call: Call) -> int | None:
    if not (given := call.request.headers.get("last-event-id")):
        return None
    try:
        after: int = msgspec.convert(given, Seq, strict=False)
    except msgspec.ValidationError:
        raise UsageError("Last-Event-ID must be the `seq` of an event.") from None
    return after


@route("GET", "/v1/sessions/{id}/events", media="text/event-stream")
async def stream_events(call: Call, query: After) -> Response:
    """The session's events, from the first and then live.

    Each has its `seq` as its id. Messages named `delta` carry live text and have no id.
    """
    resumed = _resumed_at(call)
    after = query.after if resumed is None else resumed
    return call.service.streams.open(call.token, call.session, after, "events")


class LogPaging(Struct):
    after: Seq = 0
    limit: _Limit = 500
    branch: bool = False  # leave out what rewinds took back


@route("GET", "/v1/sessions/{id}/log")
async def read_log(call: Call, query: LogPaging) -> list[e.Event]:
    """A page of events. An empty one is the end."""
    after, limit = query.after, query.limit
    if query.branch:
        ledger = (await call.service.host.folded(call.session)).ledger
        if not (parts := [part for part in ledger.path(ledger.seq) if part[-1] > after]):
            return []
        after = max(after, parts[0].start - 1)
        limit = min(limit, parts[0][-1] - after)
    found = await call.service.services.store.read(call.session, after, limit)
    return [seen_by(call.token, event) for event in found]


class Before(Struct):
    until: Seq = 0  # by default the latest event


class Transcript(Struct):
    items: list[Item]
    seq: int  # the last event that this covers
    earlier: int | None  # the `until` of the page before


async def _transcript(call: Call, until: int) -> Transcript:
    store = call.service.services.store
    ledger = (await call.service.host.folded(call.session)).ledger
    head = min(await store.head(call.session), ledger.seq)
    until = min(until, head) or head
    found: list[e.Event] = []
    for part in reversed(ledger.path(until)):
        if wanted := part[max(len(part) - (_SNAPSHOT - len(found)), 0) :]:
            found[:0] = await store.read(call.session, wanted.start - 1, len(wanted))
    shown = [item for event in found for item in items(seen_by(call.token, event))]
    return Transcript(shown, until, found[0].parent if found else None)


@route("GET", "/v1/sessions/{id}/transcript")
async def read_transcript(call: Call, query: Before) -> Transcript:
    """A page of the transcript, counted from its end."""
    return await _transcript(call, query.until)


@route("GET", "/v1/sessions/{id}/view", media="text/event-stream")
async def stream_view(call: Call) -> Response:
    """A `snapshot` of the transcript's last page, and then the `items` of each event.

    With Last-Event-ID there is no snapshot. Messages named `delta` have no id.
    """
    streams = call.service.streams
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
async def list_steps(call: Call, query: After) -> list[Step]:
    """The tokens and cost of each model reply, on all branches."""
    return [
        Step(x.seq, x.usage.input, x.usage.cache_read, x.usage.output, x.cost)
        async for x in call.service.events(call.session, query.after)
        if isinstance(x, e.AssistantMessage) and not x.interrupted
    ]


@route("GET", "/v1/sessions/{id}/stats")
async def get_stats(call: Call) -> Stats:
    """Tokens, cost, time and cache hits."""
    tally = Tally()
    async for event in call.service.events(call.session):
        tally.add(event)
    return tally.result((await call.service.host.folded(call.session)).state)


@route("GET", "/v1/sessions/{id}/branches")
async def list_branches(call: Call) -> list[Branch]:
    """The tree that rewinds have made, with the prompts on each branch."""
    found = [event async for event in call.service.events(call.session)]
    tree = branches(found, (await call.service.host.folded(call.session)).ledger)
    return [replace(b, prompts=[(n, one_line(text, 200)) for n, text in b.prompts]) for b in tree]


class Diff(Struct):
    patch: str
    warnings: list[str]


@route("GET", "/v1/sessions/{id}/diff", driver=True)
async def get_diff(call: Call) -> Diff:
    """The session's own changes as a patch, with secrets redacted."""
    patch, warnings = await patch_of(call.service.services, call.session, redacted=True)
    return Diff(patch.decode(errors="backslashreplace"), warnings)


class At(Struct):
    seq: Annotated[int, Meta(ge=1, le=2**31 - 1)]


@route("GET", "/v1/sessions/{id}/output/{seq}", media="text/plain")
async def get_output(call: Call, query: At) -> str:
    """All the output of a call or a job, by the `seq` of its result."""
    # Blobs are never named by digest: files are kept unredacted in the same store.
    store = call.service.services.store
    match await store.read(call.session, query.seq - 1, 1):
        case [e.ToolResult(output=None) as result]:
            return result.text
        case [e.ToolResult(output=str(digest)) | e.JobEnded(output=str(digest))]:
            if (data := await store.blob(digest)) is not None:
                return data.decode(errors="replace")
    raise Refusal(404, f"Event {query.seq} has no output.")


class Topic(Struct):
    topic: Report


@route("GET", "/v1/sessions/{id}/reports/{topic}", driver=True, media="text/plain")
async def get_report(call: Call, query: Topic) -> str:
    """What the terminal's commands of these names print."""
    text = await call.service.link.report(call.session, query.topic)
    return text.encode(errors="backslashreplace").decode()


class Kind(Struct):
    kind: Names


@route("GET", "/v1/sessions/{id}/names/{kind}", driver=True)
async def list_names(call: Call, query: Kind) -> dict[str, str]:
    """What a client can offer for completion."""
    return await call.service.link.names(call.session, query.kind)
