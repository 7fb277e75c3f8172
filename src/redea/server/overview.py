"""Where one session stands, and what the caller can do about it. The page draws just this."""

import shlex
import time
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from redea.config.ceiling import AboveCeiling
from redea.errors import RedeaError
from redea.server.errors import Refusal
from redea.server.routing import ApiCall, route
from redea.server.streams import seen_by
from redea.session import events as e
from redea.session.commands import Rename
from redea.session.messages import Json
from redea.session.settings import DEADLINE, MAX_COST, MAX_STEPS
from redea.session.summary import Summary
from redea.text import one_line
from redea.views.patches import DiffLine, patch_lines
from redea.views.stats import Figures, figures
from redea.views.status import Status, Subagent

_OPENING = 32  # events at the start of a branch, among which its first prompt is sought
_RENAME_TIME = 5.0  # seconds


class Restriction(Struct):
    """Why the caller cannot drive a session."""

    reason: str
    command: str = ""  # which would drive it, in a terminal
    may_stop: bool = False  # interrupts and denials still work


class Request(Struct):
    """The oldest request that waits, as it is shown."""

    request: e.ApprovalRequested
    lines: list[DiffLine]  # of its preview
    refusal: str  # why the caller cannot approve it


class Overview(Struct):
    id: str
    status: str
    prompt: str
    parent: str | None
    drivable: bool  # by this token, on this server
    steps: int
    subagents: list[Subagent]
    standing: Status  # everything else about it; `status` is this in one word
    figures: Figures
    now: float  # the server's time
    restriction: Restriction | None = None
    request: Request | None = None
    owner: str | None = None  # another process that has it, which rules out rewinds and merges
    # After a limit, the settings that let it go on. None if the server allows no more.
    larger_budget: Json | None = {}


@route("GET", "/v1/sessions/{id}")
async def get_session(call: ApiCall) -> Overview:
    """Where a session stands: what it waits for, its to-dos, jobs and subagents."""
    session, client, is_driver = call.session, call.client, call.token.role == "driver"
    status = await client.status(session)
    status = status if is_driver else await _for_spectator(call, status)
    found = Overview(
        session,
        status.phase,
        one_line(await _prompt(call), 200),
        status.parent or None,
        is_driver and call.server.may_drive(status),
        status.spent.steps,
        list(status.subagents),
        status,
        figures(status.spent, status.tokens, status.window),
        time.time(),
        await _restriction(call, status),
    )
    if status.approvals:
        first = status.approvals[0]
        found.request = Request(first, patch_lines(first.preview), _refusal(call, first))
    if is_driver and session not in client.owned_sessions:
        found.owner = await client.owner(session)
    if status.outcome == "limit" and not found.restriction:
        found.larger_budget = await _larger_budget(call, status)
    return found


async def _prompt(call: ApiCall) -> str:
    """The first prompt of the present branch. If that has none, a driver gets the first of all."""
    parts = await call.client.branch_ranges(call.session)
    if call.token.role == "driver":
        parts.append(range(1, _OPENING))
    for part in parts:
        for size in (4, _OPENING):  # it is nearly always among the first four, and this is polled
            summary = Summary(call.session)
            for event in await call.client.read(call.session, part.start - 1, len(part[:size])):
                summary.apply(event)
            if summary.title:
                return summary.title
    return ""


async def _for_spectator(call: ApiCall, status: Status) -> Status:
    asked = (seen_by(call.token, request) for request in status.approvals)
    present = await call.client.branch_ranges(call.session)
    return replace(
        status,
        workspace="",
        # A message is redacted of the project's secrets only when it is delivered.
        messages=tuple(replace(message, text="") for message in status.messages),
        subagents=tuple(one for one in status.subagents if one.name or len(present) == 1),
        approvals=tuple(request for request in asked if isinstance(request, e.ApprovalRequested)),
        unknown={n: text for n, text in status.unknown.items() if any(n in x for x in present)},
    )


async def _restriction(call: ApiCall, status: Status) -> Restriction | None:
    if status.parent:
        return Restriction(f"This is {'an attempt' if status.is_attempt else 'a subagent'}.")
    if call.token.role != "driver":
        return Restriction("You are watching as a spectator.")
    resume = f"redea resume {shlex.quote(call.session)}"
    if not call.server.may_drive(status):
        return Restriction(f"It works in {status.workspace}, outside this server's folder.", resume)
    if call.session in call.client.owned_sessions:
        return None
    if status.needs_program and not (status.remote or await call.client.owner(call.session)):
        return Restriction("Only the program that began it can run it.", may_stop=True)
    try:
        await call.server.check_authority(status, call.session)
    except RedeaError as error:  # also if its settings are not valid here
        return Restriction(str(error), resume, may_stop=True)
    return None


def _refusal(call: ApiCall, request: e.ApprovalRequested) -> str:
    if request.approvers and call.token.name not in request.approvers:
        return f"Only {' or '.join(request.approvers)} may approve."
    try:
        call.server.ceiling.check_lent(request.needs)
    except AboveCeiling as error:
        return str(error)
    return ""


async def _larger_budget(call: ApiCall, status: Status) -> Json | None:
    """Twice what was spent of each budget that is used up, as far as the server allows."""
    recorded, spent, larger = await call.client.recorded_settings(call.session), status.spent, {}
    for budget, used in (MAX_STEPS, spent.steps), (MAX_COST, spent.cost), (DEADLINE, spent.seconds):
        if (limit := recorded.get(budget.key)) is not None and used >= limit:
            most = call.server.ceiling.settings.values.get(budget.key) or 2 * used
            if most <= used:
                return None
            larger[budget.key] = min(2 * used, most)
    return larger


class NewName(Struct, forbid_unknown_fields=True):
    name: Annotated[str, Meta(max_length=100)]


@route("POST", "/v1/sessions/{id}/name", driver=True)
async def name_session(call: ApiCall, body: NewName) -> NewName:
    """Give a session a name for lists and searches. An empty one takes its name away."""
    if not call.server.may_drive(await call.client.status(call.session)):
        raise Refusal(403, "This session can only be watched here.")
    name = call.client.redact(" ".join(body.name.split()))
    command = Rename(name, **call.envelope())
    await call.client.apply_without_run(call.session, command, _RENAME_TIME)
    call.server.forget_rows()
    return NewName(name)
