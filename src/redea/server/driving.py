"""The routes that change something. The actor of each command is the token's name."""

import asyncio
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from redea.engine import decisions, forking
from redea.engine.changes import EARLIEST
from redea.engine.folding import Folded, state_at
from redea.engine.opening import check_id
from redea.engine.rewinding import Wish
from redea.errors import RedeaError, UsageError
from redea.server.ceiling import too_wide
from redea.server.refusals import Refusal
from redea.server.routing import Call, Seq, SessionId, route
from redea.session import commands as c
from redea.session.messages import Json
from redea.views.rewinds import Preview

_Words = Annotated[str, Meta(pattern=r"\S")]
_Images = Annotated[tuple[bytes, ...], Meta(max_length=20)]


class _Sent(Struct, kw_only=True, tag_field="kind"):
    id: Annotated[str, Meta(min_length=1, max_length=200)] | None = None


class PromptCommand(_Sent, tag="prompt"):
    """Starts a run, or steers the one under way. With `queue`, waits for that to be done."""

    text: _Words
    queue: bool = False
    images: _Images = ()


class InterruptCommand(_Sent, tag="interrupt"):
    pass


class ResumeCommand(_Sent, tag="resume"):
    """Goes on with a run that failed, crashed or was interrupted."""


class ApproveCommand(_Sent, tag="approve"):
    """Without `request`, the oldest. `answer` is for a question."""

    request: Seq | None = None
    scope: Literal["once", "session"] = "once"
    answer: str = ""


class DenyCommand(_Sent, tag="deny"):
    request: Seq | None = None
    reason: str = ""


class SettleCommand(_Sent, tag="settle"):
    started: Seq
    happened: bool
    note: str = ""


class CompactCommand(_Sent, tag="compact"):
    focus: str = ""
    undo: bool = False


class SetCommand(_Sent, tag="set"):
    """Changes settings, within the server's own."""

    values: Json


class ShellCommand(_Sent, tag="shell"):
    command: _Words


class SlashCommand(_Sent, tag="slash"):
    name: _Words
    argument: str = ""


_Decision = ApproveCommand | DenyCommand | SettleCommand
_Plain = InterruptCommand | CompactCommand | SetCommand | ShellCommand | SlashCommand
Sent = PromptCommand | ResumeCommand | _Decision | _Plain


class Named(Struct):
    id: str


class NewSession(Struct, forbid_unknown_fields=True):
    prompt: _Words
    id: SessionId | None = None
    images: _Images = ()
    settings: Json = {}


@route("POST", "/v1/sessions", driver=True, everywhere=True, status=201)
async def create_session(call: Call, body: NewSession) -> Named:
    """Start a session in the server's workspace.

    If a session with this `id` exists, nothing more is done.
    """
    service = call.service
    service.ceiling.check(body.settings)
    session = check_id(body.id or service.services.new_id())
    if not await service.services.store.head(session):
        sent = PromptCommand(body.prompt, images=body.images)
        prompt, blobs = await _prompt(sent, _envelope(call, sent))
        await service.host.create(session, prompt, blobs, body.settings)
        service.forget_rows()
    return Named(session)


@route("POST", "/v1/sessions/{id}/commands", driver=True, status=202)
async def send_command(call: Call, body: Sent) -> Named:
    """Tell a session something, whichever process drives it.

    The answer comes once the command is durable. A repeated `id` does nothing more.
    """
    service, session, envelope = call.service, call.session, _envelope(call, body)
    folded = await _drivable(call)
    if not isinstance(body, InterruptCommand | DenyCommand):
        await _check_authority(call, folded)
    if isinstance(body, PromptCommand):
        await service.host.send(session, *await _prompt(body, envelope))
    elif isinstance(body, ResumeCommand):
        if not service.records.was_decided(session, envelope["id"]):  # it never enters the inbox
            await service.host.resume(session)
            service.records.note_decision(session, envelope["id"])
    elif isinstance(body, _Decision):
        if not service.records.was_decided(session, envelope["id"]):
            await service.host.send(session, _decision(body, folded, envelope))
            service.records.note_decision(session, envelope["id"])
    else:
        await service.host.send(session, _plain(call, body, envelope))
    return Named(envelope["id"])


def _envelope(call: Call, sent: _Sent) -> dict[str, Any]:
    return {"id": sent.id or call.service.services.new_id(), "actor": call.token.name}


async def _drivable(call: Call) -> Folded:
    folded = await call.service.host.folded(call.session)
    if parent := folded.state.parent_session:
        raise RedeaError(f"{call.session} is a subagent. Speak to its parent, {parent}.")
    if not (folded.ledger.task or folded.state.workspace == call.service.ceiling.workspace):
        raise Refusal(403, "This session is outside the server's workspace, so only watch it here.")
    if call.session in call.service.rewinding:
        raise RedeaError("The session is being rewound. Try again in a moment.")
    return folded


async def _check_authority(call: Call, folded: Folded) -> None:
    """The server narrows a session as it takes it, which it cannot do for another owner."""
    service, recorded = call.service, folded.state.settings
    if call.session in service.host.held:
        return
    if not folded.ledger.task and await service.services.store.owner(call.session) is None:
        service.ceiling.narrowing(recorded)
    elif wider := service.ceiling.exceeded(recorded):
        raise too_wide(wider)


async def _prompt(
    sent: PromptCommand, envelope: dict[str, Any]
) -> tuple[c.Prompt, dict[str, bytes]]:
    prepared = []
    for picture in sent.images:
        from redea.tools.images import prepare

        try:
            prepared.append(await asyncio.to_thread(prepare, picture))
        except RedeaError as error:
            raise UsageError(str(error)) from None
    images = tuple(image for _, image in prepared)
    blobs = {image.blob: data for data, image in prepared}
    return c.Prompt(sent.text, images, sent.queue, **envelope), blobs


def _decision(sent: _Decision, folded: Folded, envelope: dict[str, Any]) -> c.Command:
    if isinstance(sent, SettleCommand):
        settle = c.Settle(sent.started, sent.happened, sent.note, **envelope)
        decisions.settled(folded.ledger, settle)
        return settle
    request = min(folded.state.approvals, default=None) if sent.request is None else sent.request
    if request is None:
        raise RedeaError("Nothing in this session is waiting for a decision.")
    command = (
        c.Approve(request, sent.scope, sent.answer, **envelope)
        if isinstance(sent, ApproveCommand)
        else c.Deny(request, sent.reason, **envelope)
    )
    decisions.decision(folded.state, command)
    return command


def _plain(call: Call, sent: _Plain, envelope: dict[str, Any]) -> c.Command:
    match sent:
        case InterruptCommand():
            return c.Interrupt(**envelope)
        case CompactCommand():
            return c.Compact(sent.focus, sent.undo, **envelope)
        case SetCommand():
            call.service.ceiling.check(sent.values)
            return c.Set(sent.values, **envelope)
        case ShellCommand():
            return c.Shell(sent.command, **envelope)
        case SlashCommand():
            return c.Slash(sent.name, sent.argument, **envelope)


class Rewind(Struct, forbid_unknown_fields=True):
    seq: Seq
    preview: bool = True
    conversation: bool = True
    files: bool = True
    keep: tuple[str, ...] = ()
    restore_uncertain: bool = False


@route("POST", "/v1/sessions/{id}/rewind", driver=True)
async def rewind_session(call: Call, body: Rewind) -> Preview:
    """Go back to just after an event.

    Unless `preview` is false, this only says what would happen.
    """
    service, session = call.service, call.session
    if not (body.conversation or body.files):
        raise UsageError("Rewind the conversation, the files or both.")
    ledger = (await _drivable(call)).ledger
    what = body.conversation, body.files, body.keep, body.restore_uncertain
    wish = Wish(body.seq, call.token.name, *what)
    if body.preview:
        return await service.host.rewind(session, wish, preview=True)
    service.rewinding.add(session)
    try:
        then = await state_at(service.services.store, session, ledger, max(body.seq, EARLIEST))
        if service.ceiling.to_lower(then.settings) and not service.host.is_busy(session):
            await service.host.release(session)  # taking it anew narrows those settings again
        return await service.host.rewind(session, wish, preview=False)
    finally:
        service.rewinding.discard(session)


class Fork(Struct, forbid_unknown_fields=True):
    seq: Seq | None = None
    id: SessionId | None = None


class Forked(Struct):
    id: str
    warnings: list[str]


@route("POST", "/v1/sessions/{id}/fork", driver=True, everywhere=True, status=201)
async def fork_session(call: Call, body: Fork) -> Forked:
    """Start a new session from an event, by default the latest, on the same files."""
    await _drivable(call)
    services = call.service.services
    name = check_id(body.id or services.new_id())
    lacks = await forking.fork(services, call.session, body.seq, name, None)
    call.service.forget_rows()
    return Forked(name, ["The files stay as they are now."] if lacks else [])
