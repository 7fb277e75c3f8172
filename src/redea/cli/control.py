"""The commands that tell a session something. None of them makes a run in this process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from msgspec.structs import replace

from redea.cli.batches import BATCH, interrupt_batch, refuse_beside_batch
from redea.cli.command import (
    SESSION,
    SESSION_OR_LAST,
    Arguments,
    argument,
    command,
    find_session,
    say,
    text_of,
)
from redea.cli.progress import Progress
from redea.cli.prompts import IMAGE, read_prompt
from redea.config.options import Options
from redea.errors import RedeaError, UsageError
from redea.inference.contract import Delta
from redea.service.client import envelope
from redea.service.local import LocalClient
from redea.session import events as e
from redea.session.commands import Approve, Command, Compact, Deny, Interrupt, Settle
from redea.views.status import Status
from redea.views.transcript import Line

_DELIVERY_TIME = 5.0  # seconds to wait for a session's owner to take a command
_BRIEF_DELIVERY_TIME = 0.2  # for a command that it takes only between steps
_REQUEST = argument("--request", type=int, metavar="N", help="by default, the oldest")
_RESULTS = (e.ApprovalDecided, e.Settled, e.Alert, e.Compaction, e.CompactionUndone)


class _Target:
    """The session that a command names, with its status from before the command."""

    def __init__(self, client: LocalClient, session: str, status: Status) -> None:
        self.client, self.session, self.status = client, session, status
        self._progress = Progress(session)

    def tell(self, text: str) -> None:
        self._progress.show(Line("plain", text))

    async def deliver(self, sent: Command, seconds: float = _DELIVERY_TIME) -> bool:
        """Have the command applied, and show what it did. Returns whether that was in time."""
        waiting = asyncio.create_task(self._show_waits())
        try:
            applied = await self.client.apply_without_run(self.session, sent, seconds)
        finally:
            waiting.cancel()
        async for event in self.client.all_events(self.session, self.status.seq):
            if isinstance(event, _RESULTS):
                self._progress.add(event)
        return applied

    async def _show_waits(self) -> None:
        async for item in self.client.watch(self.session, self.status.seq):
            if isinstance(item, Delta):
                self._progress.add(item)

    async def decide(self, request: e.ApprovalRequested, sent: Approve | Deny) -> int:
        if isinstance(sent, Approve) and sent.scope != "once" and not request.rules:
            self.tell("No rule is safe to grant for this request, so the approval is for once.")
        self.tell(f"Request {request.seq}: {request.summary}")
        # A worker may hold an ended task for a moment to apply the decision, and then lets it go.
        has_ended_remotely = self.status.remote and self.status.outcome is not None
        if not await self.deliver(sent):
            self.tell("The decision waits in the inbox for the session's owner.")
        elif self.status.remote and self.status.waiting:
            self.tell(f"A worker goes on with it. To follow: redea wait {self.session}")
        elif has_ended_remotely or await self.client.owner(self.session) is None:
            resume = f"redea resume {self.session}"
            self.tell(
                f"To go on: {'run its program again' if self.status.needs_program else resume}"
            )
        return 0


@contextlib.asynccontextmanager
async def _target(args: Arguments) -> AsyncIterator[_Target]:
    async with LocalClient.connect(Options(layers=args.layers)) as client:
        session = await find_session(client, args.id)
        yield _Target(client, session, await client.status(session))


@command(
    SESSION,
    _REQUEST,
    argument(
        "--scope",
        choices=["once", "session", "always"],
        default="once",
        help="also allow what the request's rule matches: in this session, or in this workspace",
    ),
    argument("--answer", default="", metavar="TEXT", help="if the request is a question"),
)
async def approve(args: Arguments) -> int:
    async with _target(args) as target:
        request = target.status.request(target.session, args.request)
        sent = Approve(request.seq, args.scope, text_of(args.answer), **envelope())
        return await target.decide(request, sent)


@command(SESSION, _REQUEST, argument("--reason", default="", metavar="TEXT", help="for the model"))
async def deny(args: Arguments) -> int:
    async with _target(args) as target:
        request = target.status.request(target.session, args.request)
        return await target.decide(request, Deny(request.seq, text_of(args.reason), **envelope()))


@command(
    SESSION,
    argument("verdict", choices=["happened", "not-happened"], help="what you found"),
    argument("--call", type=int, metavar="SEQ", help="needed if several are unknown"),
    argument("--note", default="", metavar="TEXT", help="for the model"),
)
async def settle(args: Arguments) -> int:
    async with _target(args) as target:
        if not (unknown := target.status.unknown):
            raise RedeaError(f"No call in session {target.session} has an unknown outcome.")
        if args.call not in unknown and (args.call is not None or len(unknown) > 1):
            calls = "".join(f"\n  {seq}: {summary}" for seq, summary in unknown.items())
            raise UsageError(f"Choose one of these with --call:{calls}")
        happened = args.verdict == "happened"
        sent = Settle(args.call or min(unknown), happened, text_of(args.note), **envelope())
        if not await target.deliver(sent, _BRIEF_DELIVERY_TIME):
            target.tell("The session will take it at its next step.")
        return 0


@command(SESSION_OR_LAST[0], BATCH)
async def interrupt(args: Arguments) -> int:
    if args.batch is not None:
        refuse_beside_batch(args.id)
        async with LocalClient.connect() as client:
            await interrupt_batch(client, args.batch, _DELIVERY_TIME)
        return 0
    if args.id is None:
        raise UsageError("Give a session's ID, or --batch NAME. `redea sessions` lists them.")
    async with _target(args) as target:
        client, session, status = target.client, target.session, target.status
        owner = await client.owner(session)
        if not (owner or (status.remote and (status.busy or status.waiting))):
            target.tell(f"Session {session} is not running.")
        elif not await target.deliver(Interrupt(**envelope())):
            if not status.remote:
                raise RedeaError(
                    f"The session's owner, {owner}, does not answer. It is safe to kill."
                )
            target.tell("Its worker does not answer. The next one to take it will stop it.")
        elif status.busy or await client.head(session) > status.seq:
            target.tell(f"Interrupted session {session}.")
            if status.batch:
                target.tell(f"To stop its whole batch: redea interrupt --batch {status.batch}")
        else:
            target.tell(f"Session {session} is not running, though {owner} has it open.")
        return 0


@command(
    SESSION,
    argument("text", metavar="TEXT", help="the message; - reads standard input"),
    argument("--queue", action="store_true", help="wait until the present task is done"),
    IMAGE,
)
async def send(args: Arguments) -> int:
    async with _target(args) as target:
        client, session = target.client, target.session
        prompt, blobs = read_prompt(args, args.text)
        assert prompt is not None
        await client.enqueue(session, replace(prompt, queue=args.queue), blobs)
        if await client.owner(session) or (await client.status(session)).busy:
            target.tell(f"It enters {'after this task' if args.queue else 'at the next step'}.")
        else:
            target.tell(f"Nothing is running, so it waits for: redea resume {session}")
        return 0


@command(
    SESSION,
    argument("--focus", default="", metavar="TEXT", help="what the summary must keep"),
    argument("--undo", action="store_true", help="restore what the last compaction replaced"),
    argument("--show", action="store_true", help="print its summary, and what that replaced"),
    argument(
        "--event", type=int, metavar="SEQ", help="show or undo this one; later ones are undone too"
    ),
)
async def compact(args: Arguments) -> int:
    async with _target(args) as target:
        status = target.status
        if args.undo + args.show + bool(args.focus) > 1 or (
            args.event and not (args.undo or args.show)
        ):
            raise UsageError(
                "Give one of --focus, --undo and --show. --event needs one of the last two."
            )
        if (args.undo or args.show) and not (status.compactions or args.event):
            verb = "undo" if args.undo else "show"
            raise RedeaError(f"Session {target.session} has no compaction to {verb}.")
        if args.show:
            view = await target.client.compaction(
                target.session, args.event or status.compactions[-1]
            )
            say(f"It replaced:\n\n{view.replaced}\n\nThe model has this instead:\n\n{view.summary}")
            return 0
        sent = Compact(text_of(args.focus), args.undo, args.event or 0, **envelope())
        seconds = _BRIEF_DELIVERY_TIME if status.running or status.remote else _DELIVERY_TIME
        if not await target.deliver(sent, seconds):
            target.tell("Whichever process runs the session will do it before its next step.")
        return 0
