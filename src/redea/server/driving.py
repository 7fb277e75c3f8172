"""The routes that change something. The actor of each command is the token's name."""

import asyncio
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from redea.config.declarations import ISOLATE
from redea.errors import RedeaError, UsageError
from redea.sandbox.settings import OUTSIDE
from redea.server.errors import Refusal
from redea.server.routing import ApiCall, Seq, SessionId, route
from redea.service.client import Forked, envelope
from redea.service.manager import Start
from redea.session import commands as c
from redea.session.messages import Json
from redea.settings.layers import Layer
from redea.tools.images import prepare
from redea.views.merges import MergeReport, MergeRequest, request_to_resolve
from redea.views.rewinds import Preview, RewindRequest
from redea.views.status import Status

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
    """With `undo`, restores what a `compaction` and all later ones replaced, or the latest."""

    focus: str = ""
    undo: bool = False
    compaction: Seq = 0


class SetCommand(_Sent, tag="set"):
    """Changes settings, within the server's own."""

    values: Json


class ShellCommand(_Sent, tag="shell"):
    command: _Words
    outside: bool = False


class SlashCommand(_Sent, tag="slash"):
    name: _Words
    argument: str = ""


class BackgroundCommand(_Sent, tag="background"):
    """Lets the running command go on as a job."""


class JobCommand(_Sent, tag="job"):
    """Stops a job, or writes `input` to it. Writing nothing closes its input."""

    job: Seq
    action: Literal["write", "stop"]
    input: str = ""


class SubagentCommand(_Sent, tag="subagent"):
    """Sends one of the session's subagents `text`, stops it, or resumes one that was stopped."""

    subagent: _Words
    action: c.SubagentAction
    text: str = ""


class RevokeCommand(_Sent, tag="revoke"):
    """Takes back a rule that an approval allowed."""

    rule: _Words


_Control = ApproveCommand | DenyCommand | SettleCommand | ResumeCommand | InterruptCommand
_OnWork = BackgroundCommand | JobCommand | SubagentCommand | RevokeCommand
_Plain = _Control | _OnWork | CompactCommand | SetCommand | ShellCommand | SlashCommand
Sent = PromptCommand | _Plain


class Named(Struct):
    id: str


class NewSession(Struct, forbid_unknown_fields=True):
    prompt: _Words
    id: SessionId | None = None
    images: _Images = ()
    settings: Json = {}


@route("POST", "/v1/sessions", driver=True, everywhere=True, status=201)
async def create_session(call: ApiCall, body: NewSession) -> Named:
    """Start a session in the server's workspace.

    If a session with this `id` exists, nothing more is done.
    """
    call.server.ceiling.check_change(body.settings)
    session = call.client.session_name(body.id)
    if not await call.client.head(session):
        sent = PromptCommand(body.prompt, images=body.images)
        prompt, blobs = await _prompt(sent, _envelope(call, sent))
        layers = [Layer("`settings`", body.settings)]
        await call.client.start(session, Start(prompt, blobs, only_if_new=True, layers=layers))
        call.server.forget_rows()
    return Named(session)


@route("POST", "/v1/sessions/{id}/commands", driver=True, status=202)
async def send_command(call: ApiCall, body: Sent) -> Named:
    """Tell a session something, whichever process drives it.

    The answer comes once the command is durable. A repeated `id` does nothing more.
    """
    session, fields = call.session, _envelope(call, body)
    status = await _drivable(call)
    stops = isinstance(body, JobCommand | SubagentCommand) and body.action == "stop"
    if not (stops or isinstance(body, InterruptCommand | DenyCommand)):
        await call.server.check_authority(status, session)
    if await call.client.was_sent(session, fields["id"]):
        return Named(fields["id"])
    if isinstance(body, PromptCommand):
        await call.client.send(session, *await _prompt(body, fields))
    else:
        await call.client.send(session, _command(call, status, body, fields))
    return Named(fields["id"])


class Withdrawal(Struct, forbid_unknown_fields=True):
    message: _Words


@route("POST", "/v1/sessions/{id}/withdraw", driver=True)
async def withdraw_message(call: ApiCall, body: Withdrawal) -> Named:
    """Take back a message that waits, by its `id`.

    After a 200 the model never gets it. If it no longer waits, the answer is 409.
    """
    await _drivable(call)
    command = c.Withdraw(body.message, id=envelope()["id"], actor=call.token.name)
    await call.client.withdraw(call.session, command)
    return Named(body.message)


def _envelope(call: ApiCall, sent: _Sent) -> dict[str, Any]:
    return {"id": sent.id or envelope()["id"], "actor": call.token.name}


async def _drivable(call: ApiCall, other: str = "") -> Status:
    """The status of the call's session, or of another. Raises unless we may change it now."""
    status = await call.client.status(session := other or call.session)
    if status.parent:
        raise RedeaError(f"{session} is a subagent. Speak to its parent, {status.parent}.")
    if not call.server.may_drive(status):
        raise Refusal(403, "This session is outside the server's workspace, so only watch it here.")
    if session in call.server.rewinding:
        raise RedeaError("The session is being rewound. Try again in a moment.")
    return status


async def _prompt(sent: PromptCommand, fields: dict[str, Any]) -> tuple[c.Prompt, dict[str, bytes]]:
    prepared = []
    for picture in sent.images:
        try:
            prepared.append(await asyncio.to_thread(prepare, picture))
        except RedeaError as error:
            raise UsageError(str(error)) from None
    images = tuple(image for _, image in prepared)
    blobs = {image.blob: data for data, image in prepared}
    return c.Prompt(sent.text, images, sent.queue, **fields), blobs


def _command(call: ApiCall, status: Status, sent: _Plain, fields: dict[str, Any]) -> c.Command:
    match sent:
        case ApproveCommand():
            request = status.request(call.session, sent.request)
            call.server.ceiling.check_lent(request.needs)
            return c.Approve(request.seq, sent.scope, sent.answer, **fields)
        case DenyCommand():
            return c.Deny(status.request(call.session, sent.request).seq, sent.reason, **fields)
        case SettleCommand():
            return c.Settle(sent.started, sent.happened, sent.note, **fields)
        case ResumeCommand():
            return c.Resume({}, **fields)
        case InterruptCommand():
            return c.Interrupt(**fields)
        case CompactCommand():
            return c.Compact(sent.focus, sent.undo, sent.compaction, **fields)
        case BackgroundCommand():
            return c.Background(**fields)
        case JobCommand():
            return c.ControlJob(sent.job, sent.action, sent.input, **fields)
        case SubagentCommand():
            return c.ControlSubagent(sent.subagent, sent.action, sent.text, **fields)
        case RevokeCommand():
            return c.Revoke(sent.rule, **fields)
        case SetCommand():
            call.server.ceiling.check_change(sent.values)
            return c.Set(sent.values, **fields)
        case ShellCommand():
            call.server.ceiling.check_lent(OUTSIDE.key if sent.outside else "")
            return c.Shell(sent.command, sent.outside, **fields)
        case SlashCommand():
            return c.Slash(sent.name, sent.argument, **fields)


class Rewind(Struct, forbid_unknown_fields=True):
    seq: Seq
    preview: bool = True
    conversation: bool = True
    files: bool = True
    keep: tuple[str, ...] = ()
    restore_uncertain: bool = False
    include: tuple[str, ...] = ()
    git: bool = False
    only: tuple[str, ...] = ()


@route("POST", "/v1/sessions/{id}/rewind", driver=True)
async def rewind_session(call: ApiCall, body: Rewind) -> Preview:
    """Go back to just after an event.

    Unless `preview` is false, this only says what would happen. With `only`, those files go back,
    and neither the conversation nor anything else does.
    """
    server, session = call.server, call.session
    if not (body.conversation or body.files):
        raise UsageError("Rewind the conversation, the files or both.")
    await _drivable(call)
    what = body.conversation, body.files, body.keep, body.restore_uncertain, body.include
    request = RewindRequest(body.seq, call.token.name, *what, git=body.git)
    if body.only:
        request = replace(request, conversation=False, files=True, only=body.only)
    if body.preview:
        return await call.client.rewind(session, request, preview=True)
    server.rewinding.add(session)
    try:
        return await call.client.rewind(session, request, preview=False)
    finally:
        server.rewinding.discard(session)


class Fork(Struct, forbid_unknown_fields=True):
    seq: Seq | None = None
    id: SessionId | None = None
    isolate: bool = False


@route("POST", "/v1/sessions/{id}/fork", driver=True, everywhere=True, status=201)
async def fork_session(call: ApiCall, body: Fork) -> Forked:
    """Start a new session from an event, by default the latest.

    With `isolate` it gets its own copy of the files, as they were. Otherwise it shares them.
    """
    status = await _drivable(call)
    isolate = body.isolate or status.isolated or call.server.ceiling.settings[ISOLATE]
    forked = await call.client.fork(call.session, body.seq, body.id, isolate=isolate)
    call.server.forget_rows()
    if forked.warnings and not isolate:
        return Forked(forked.id, ["The files stay as they are now."])
    return forked


class Merge(Struct, forbid_unknown_fields=True):
    preview: bool = True
    branch: str = ""
    resolve: bool = False
    include: tuple[str, ...] = ()


@route("POST", "/v1/sessions/{id}/merge", driver=True)
async def merge_session(call: ApiCall, body: Merge) -> MergeReport:
    """Merge an isolated session into the real folder, or a child into its parent's files.

    The child is an attempt, or a subagent that was stopped.
    Unless `preview` is false, this only says what would happen. With `resolve`, the agent is asked
    to resolve the conflicts; merge again once it has.
    """
    client, status = call.client, await call.client.status(call.session)
    owner = status.parent or call.session
    if call.token.session not in (None, owner):
        raise Refusal(403, f"This token is for session {call.token.session} alone.")
    await call.server.check_authority(await _drivable(call, owner), owner)
    request = MergeRequest(call.token.name, body.branch, body.resolve, body.include)
    report = await client.merge(call.session, request, preview=body.preview)
    if report.returned and not body.preview:
        text = request_to_resolve(report.returned)
        await client.send(owner, c.Prompt(text, id=envelope()["id"], actor=call.token.name))
    return report
