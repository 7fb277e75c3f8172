"""The commands that a client can post to a session, and the session's own command for each."""

import asyncio
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from redea.errors import RedeaError, UsageError
from redea.sandbox.settings import OUTSIDE
from redea.server.routing import ApiCall, Seq
from redea.session import commands as c
from redea.session.messages import Json
from redea.tools.images import prepare
from redea.views.status import Status

Words = Annotated[str, Meta(pattern=r"\S")]
Images = Annotated[tuple[bytes, ...], Meta(max_length=20)]


class _Sent(Struct, kw_only=True, tag_field="kind"):
    id: Annotated[str, Meta(min_length=1, max_length=200)] | None = None


class PromptCommand(_Sent, tag="prompt"):
    """Starts a run, or steers the one under way. With `queue`, waits for that to be done."""

    text: Words
    queue: bool = False
    images: Images = ()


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
    command: Words
    outside: bool = False


class SlashCommand(_Sent, tag="slash"):
    name: Words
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

    subagent: Words
    action: c.SubagentAction
    text: str = ""


class RevokeCommand(_Sent, tag="revoke"):
    """Takes back a rule that an approval allowed."""

    rule: Words


_Control = ApproveCommand | DenyCommand | SettleCommand | ResumeCommand | InterruptCommand
_OnWork = BackgroundCommand | JobCommand | SubagentCommand | RevokeCommand
_Plain = _Control | _OnWork | CompactCommand | SetCommand | ShellCommand | SlashCommand
Sent = PromptCommand | _Plain


async def to_prompt(
    sent: PromptCommand, envelope: dict[str, Any]
) -> tuple[c.Prompt, dict[str, bytes]]:
    prepared = []
    for picture in sent.images:
        try:
            prepared.append(await asyncio.to_thread(prepare, picture))
        except RedeaError as error:
            raise UsageError(str(error)) from None
    images = tuple(image for _, image in prepared)
    blobs = {image.blob: data for data, image in prepared}
    return c.Prompt(sent.text, images, sent.queue, **envelope), blobs


def to_command(call: ApiCall, status: Status, sent: _Plain, envelope: dict[str, Any]) -> c.Command:
    """The session's command for a posted one. Raises if the server's settings do not allow it."""
    match sent:
        case ApproveCommand():
            request = status.request(call.session, sent.request)
            call.server.ceiling.check_lent(request.needs)
            return c.Approve(request.seq, sent.scope, sent.answer, **envelope)
        case DenyCommand():
            return c.Deny(status.request(call.session, sent.request).seq, sent.reason, **envelope)
        case SettleCommand():
            return c.Settle(sent.started, sent.happened, sent.note, **envelope)
        case ResumeCommand():
            return c.Resume({}, **envelope)
        case InterruptCommand():
            return c.Interrupt(**envelope)
        case CompactCommand():
            return c.Compact(sent.focus, sent.undo, sent.compaction, **envelope)
        case BackgroundCommand():
            return c.Background(**envelope)
        case JobCommand():
            return c.ControlJob(sent.job, sent.action, sent.input, **envelope)
        case SubagentCommand():
            return c.ControlSubagent(sent.subagent, sent.action, sent.text, **envelope)
        case RevokeCommand():
            return c.Revoke(sent.rule, **envelope)
        case SetCommand():
            call.server.ceiling.check_change(sent.values)
            return c.Set(sent.values, **envelope)
        case ShellCommand():
            call.server.ceiling.check_lent(OUTSIDE.key if sent.outside else "")
            return c.Shell(sent.command, sent.outside, **envelope)
        case SlashCommand():
            return c.Slash(sent.name, sent.argument, **envelope)
