"""The routes that change something. The actor of each command is the token's name."""

from msgspec import Struct
from msgspec.structs import replace

from redea.config.declarations import ISOLATE
from redea.errors import RedeaError, UsageError
from redea.server.commands import (
    DenyCommand,
    Images,
    InterruptCommand,
    JobCommand,
    PromptCommand,
    Sent,
    SubagentCommand,
    Words,
    to_command,
    to_prompt,
)
from redea.server.errors import Refusal
from redea.server.routing import ApiCall, Seq, SessionId, route
from redea.service.client import Forked
from redea.service.manager import Start
from redea.session import commands as c
from redea.session.messages import Json
from redea.settings.layers import Layer
from redea.views.merges import MergeReport, MergeRequest, request_to_resolve
from redea.views.rewinds import Preview, RewindRequest
from redea.views.status import Status


class Named(Struct):
    id: str


class NewSession(Struct, forbid_unknown_fields=True):
    prompt: Words
    id: SessionId | None = None
    images: Images = ()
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
        prompt, blobs = await to_prompt(sent, call.envelope())
        layers = [Layer("`settings`", body.settings)]
        await call.client.start(session, Start(prompt, blobs, only_if_new=True, layers=layers))
        call.server.forget_rows()
    return Named(session)


@route("POST", "/v1/sessions/{id}/commands", driver=True, status=202)
async def send_command(call: ApiCall, body: Sent) -> Named:
    """Tell a session something, whichever process drives it.

    The answer comes once the command is durable. A repeated `id` does nothing more.
    """
    session, envelope = call.session, call.envelope(body.id)
    status = await _drivable(call)
    # Stopping work widens nothing, so it is allowed even in a session with wider settings.
    stops = isinstance(body, JobCommand | SubagentCommand) and body.action == "stop"
    if not (stops or isinstance(body, InterruptCommand | DenyCommand)):
        await call.server.check_authority(status, session)
    if await call.client.was_sent(session, envelope["id"]):
        return Named(envelope["id"])
    if isinstance(body, PromptCommand):
        await call.client.send(session, *await to_prompt(body, envelope))
    else:
        await call.client.send(session, to_command(call, status, body, envelope))
    return Named(envelope["id"])


class Withdrawal(Struct, forbid_unknown_fields=True):
    message: Words


@route("POST", "/v1/sessions/{id}/withdraw", driver=True)
async def withdraw_message(call: ApiCall, body: Withdrawal) -> Named:
    """Take back a message that waits, by its `id`.

    After a 200 the model never gets it. If it no longer waits, the answer is 409.
    """
    await _drivable(call)
    command = c.Withdraw(body.message, **call.envelope())
    await call.client.withdraw(call.session, command)
    return Named(body.message)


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
    request = RewindRequest(
        body.seq,
        call.token.name,
        body.conversation,
        body.files,
        body.keep,
        body.restore_uncertain,
        body.include,
        body.git,
    )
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
    if forked.warnings and not isolate:  # the usual warning names flags of the command line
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
        raise call.outside_its_session()
    await call.server.check_authority(await _drivable(call, owner), owner)
    request = MergeRequest(call.token.name, body.branch, body.resolve, body.include)
    report = await client.merge(call.session, request, preview=body.preview)
    if report.returned and not body.preview:
        text = request_to_resolve(report.returned)
        await client.send(owner, c.Prompt(text, **call.envelope()))
    return report
