"""The routes that only read."""

import time
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.responses import Response

from redea.errors import RedeaError, UsageError
from redea.server.errors import Refusal
from redea.server.routing import ApiCall, EventSeq, Seq, route
from redea.server.streams import frame, seen_by
from redea.server.tokens import DAY
from redea.service.client import Names, Report
from redea.session import events as e
from redea.text import one_line
from redea.views.items import Item, items
from redea.views.rewinds import Branch
from redea.views.stats import Stats
from redea.views.status import Row

_Limit = Annotated[int, Meta(ge=1, le=1000)]
_TRANSCRIPT_PAGE = 200  # events


class Paging(Struct):
    offset: Seq = 0
    limit: _Limit = 50
    search: Annotated[str, Meta(max_length=200)] = ""


class Sessions(Struct):
    sessions: list[Row]
    total: int
    next: int | None  # the offset of the next page


@route("GET", "/v1/sessions")
async def list_sessions(call: ApiCall, query: Paging) -> Sessions:
    """Sessions, with those that need a person first.

    Each word of `search` must be in a session's name, id, first prompt, status or folder.
    """
    only, now = call.token.session, time.time()

    def urgency(found: Row) -> tuple[int, float]:
        stuck = found.status in ("crashed", "failed", "limit") and found.updated > now - DAY
        return {"waiting": 0, "running": 2}.get(found.status, 1 if stuck else 3), -found.updated

    rows = [r for r in await call.server.rows() if (r.id == only if only else not r.parent)]
    rows = rows if call.token.role == "driver" else list(map(_for_spectator, rows))
    if words := query.search.casefold().split():
        rows = [found for found in rows if _has_words(found, words)]
    end = query.offset + query.limit
    page = sorted(rows, key=urgency)[query.offset : end]
    page = [replace(found, prompt=one_line(found.prompt, 200)) for found in page]
    return Sessions(page, len(rows), end if end < len(rows) else None)


def _for_spectator(row: Row) -> Row:
    return replace(row, workspace="", owner=None, prompt="" if row.prompt_rewound else row.prompt)


def _has_words(row: Row, words: list[str]) -> bool:
    folder = (row.repo or row.workspace).rpartition("/")[2]
    text = f"{row.name or ''} {row.id} {row.prompt} {row.status} {folder}".casefold()
    return all(word in text for word in words)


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
    return call.server.streams.open(call.token, call.session, after, "events", await call.visible())


class LogPaging(Struct):
    after: Seq = 0
    limit: _Limit = 500
    branch: bool = False  # leave out what rewinds took back


@route("GET", "/v1/sessions/{id}/log")
async def read_log(call: ApiCall, query: LogPaging) -> list[e.Event]:
    """A page of events. An empty one is the end."""
    after, limit = query.after, query.limit
    if query.branch or call.token.role != "driver":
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
    if query.until and not (await call.visible())(query.until):
        raise Refusal(404, f"Event {query.until} is not on the present branch.")
    return await _transcript(call, query.until)


class Viewing(Struct):
    once: bool = False


@route("GET", "/v1/sessions/{id}/view", media="text/event-stream")
async def stream_view(call: ApiCall, query: Viewing) -> Response:
    """A `snapshot` of the transcript's last page, and then the `items` of each event.

    With Last-Event-ID there is no snapshot. Messages named `delta` have no id, and begin with the
    live text so far. With `once`, the answer ends when it has caught up.
    """
    streams, first = call.server.streams, b": open\n\n"
    if (after := _resumed_at(call)) is None:
        last = await _transcript(call, 0)
        after, first = last.seq, frame(last, name="snapshot", seq=last.seq)
    visible = await call.visible()
    if query.once:
        rest = await streams.catch_up(call.token, call.session, after, visible)
        return Response(first + rest, media_type="text/event-stream")
    return streams.open(call.token, call.session, after, "items", visible, first)


class Step(Struct):
    seq: int
    input: int
    cached: int
    output: int
    cost: float | None


@route("GET", "/v1/sessions/{id}/steps")
async def list_steps(call: ApiCall, query: After) -> list[Step]:
    """The tokens and cost of each model reply, on all branches. A fork has only its own."""
    steps: list[Step] = []
    async for x in call.client.all_events(call.session, query.after):
        if isinstance(x, e.AssistantMessage) and not x.interrupted:
            steps.append(Step(x.seq, x.usage.input, x.usage.cache_read, x.usage.output, x.cost))
        elif isinstance(x, e.Forked) and not x.imported:
            steps.clear()
    return steps


@route("GET", "/v1/sessions/{id}/stats")
async def get_stats(call: ApiCall) -> Stats:
    """Tokens, cost, time and cache hits."""
    return await call.client.stats(call.session)


@route("GET", "/v1/sessions/{id}/branches")
async def list_branches(call: ApiCall) -> list[Branch]:
    """The tree that rewinds have made, with the prompts on each branch.

    A spectator gets only the prompts of the present one.
    """
    visible = await call.visible()
    return [
        replace(b, prompts=[(seq, one_line(text, 200)) for seq, text in b.prompts if visible(seq)])
        for b in await call.client.branches(call.session)
    ]


class At(Struct):
    seq: EventSeq


@route("GET", "/v1/sessions/{id}/output/{seq}", media="text/plain")
async def get_output(call: ApiCall, query: At) -> str:
    """All the output of a call or a job, by the `seq` of its result."""
    # No route takes a blob's digest, since the same store holds files that are not redacted.
    is_visible = (await call.visible())(query.seq)
    if not is_visible or (output := await call.client.output(call.session, query.seq)) is None:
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
    return await names_for(call, call.session, query.kind)


async def names_for(call: ApiCall, session: str, kind: Names) -> dict[str, str]:
    """Of models, only those that the server allows."""
    names = await call.client.names(session, kind)
    for model in list(names) if kind == "models" else ():
        try:
            call.server.ceiling.check_change({"model.name": model})
        except RedeaError:
            del names[model]
    return names
