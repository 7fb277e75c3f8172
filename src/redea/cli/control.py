"""The commands that tell a session something. They all travel through its inbox."""

from msgspec.structs import replace

from redea.cli.command import SESSION, Arguments, argument, command, find_session, opened, text_of
from redea.cli.progress import Progress
from redea.cli.prompts import IMAGE, read_prompt
from redea.engine import decisions
from redea.engine.dispatching import is_unfinished
from redea.engine.folding import Folded, load
from redea.engine.inbox import commands_for
from redea.engine.opening import Options
from redea.engine.sending import deliver
from redea.engine.world import Services
from redea.errors import RedeaError, UsageError
from redea.journal.contract import events
from redea.session.commands import Approve, Command, Compact, Deny, Interrupt, Settle
from redea.session.events import Alert, ApprovalRequested, Compaction, Event
from redea.views.transcript import Line

_PATIENCE = 5.0
_REQUEST = argument("--request", type=int, metavar="N", help="by default, the oldest")


class _Target:
    def __init__(self, services: Services, session: str, folded: Folded, args: Arguments) -> None:
        self.services, self.session, self._args = services, session, args
        self.state, self.ledger = folded.state, folded.ledger
        self.waits_on_fleet = bool(self.ledger.task) and self.state.outcome == "waiting"
        self.envelope = services.envelope()
        self.progress = Progress(session)

    @classmethod
    async def find(cls, services: Services, args: Arguments) -> "_Target":
        session = await find_session(services.store, args.id)
        return cls(services, session, await load(services.store, session), args)

    def tell(self, text: str) -> None:
        self.progress.show(Line("plain", text))

    def words(self, given: str) -> str:
        return self.services.redactor().text(text_of(given))

    async def deliver(self, sent: Command, patience: float = _PATIENCE) -> bool:
        options = Options(layers=self._args.layers)
        return await deliver(self.services, self.session, sent, self.progress, options, patience)

    async def news(self) -> list[Event]:
        return [event async for event in events(self.services.store, self.session, self.ledger.seq)]

    async def is_on_its_way(self) -> bool:
        """Whether the fleet will run it, though no worker may have it now."""
        if self.ledger.task is None:
            return False
        mail = await commands_for(self.services.store, self.session)
        return is_unfinished(self.state, mail, self.services.now())

    def request(self) -> ApprovalRequested:
        if parent := self.state.parent_session:
            raise UsageError(f"{self.session} is a subagent. Answer in its parent, {parent}.")
        pending, wanted = self.state.approvals, self._args.request
        if not pending:
            raise RedeaError(f"Nothing in session {self.session} is waiting for a decision.")
        if wanted is not None and wanted not in pending:
            waiting = ", ".join(map(str, pending))
            raise RedeaError(
                f"Request {wanted} is not waiting for a decision. These are: {waiting}."
            )
        return pending[wanted or min(pending)]

    async def decide(self, sent: Approve | Deny) -> int:
        decided = decisions.decision(self.state, sent)
        if isinstance(sent, Approve) and decided.scope != sent.scope:
            self.tell("No rule is safe to grant for this request, so the approval is for once.")
        self.tell(f"Request {sent.request}: {self.state.approvals[sent.request].summary}")
        if not await self.deliver(sent):
            self.tell("The decision waits in the inbox for the session's owner.")
        elif self.waits_on_fleet:
            self.tell(f"A worker goes on with it. To follow: redea wait {self.session}")
        elif await self.services.store.owner(self.session) is None:
            program = self.state.workflow or (self.state.epoch and self.state.epoch.functions)
            how = "run its program again" if program else f"redea resume {self.session}"
            self.tell(f"To go on: {how}")
        return 0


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
    async with opened() as services:
        target = await _Target.find(services, args)
        answer = target.words(args.answer)
        sent = Approve(target.request().seq, args.scope, answer, **target.envelope)
        return await target.decide(sent)


@command(SESSION, _REQUEST, argument("--reason", default="", metavar="TEXT", help="for the model"))
async def deny(args: Arguments) -> int:
    async with opened() as services:
        target = await _Target.find(services, args)
        reason = target.words(args.reason)
        return await target.decide(Deny(target.request().seq, reason, **target.envelope))


@command(
    SESSION,
    argument("verdict", choices=["happened", "not-happened"], help="what you found"),
    argument("--call", type=int, metavar="SEQ", help="needed if several are unknown"),
    argument("--note", default="", metavar="TEXT", help="for the model"),
)
async def settle(args: Arguments) -> int:
    async with opened() as services:
        target = await _Target.find(services, args)
        unknown = target.ledger.unknown
        if not unknown:
            raise RedeaError(f"No call in session {target.session} has an unknown outcome.")
        if args.call not in unknown and (args.call is not None or len(unknown) > 1):
            calls = "".join(f"\n  {seq}: {started.summary}" for seq, started in unknown.items())
            raise UsageError(f"Choose one of these with --call:{calls}")
        happened, note = args.verdict == "happened", target.words(args.note)
        sent = Settle(args.call or min(unknown), happened, note, **target.envelope)
        if not await target.deliver(sent, patience=0.2):
            target.tell("The session will take it at its next step.")
        return 0


@command(SESSION)
async def interrupt(args: Arguments) -> int:
    async with opened() as services:
        target = await _Target.find(services, args)
        owner = await services.store.owner(target.session)
        if not (owner or target.waits_on_fleet or await target.is_on_its_way()):
            target.tell(f"Session {target.session} is not running.")
        elif not await target.deliver(Interrupt(**target.envelope)):
            if not target.ledger.task:
                raise RedeaError(
                    f"The session's owner, {owner}, does not answer. It is safe to kill."
                )
            target.tell("Its worker does not answer. The next one to take it will stop it.")
        elif target.ledger.task or target.state.running or await target.news():
            target.tell(f"Interrupted session {target.session}.")
        else:
            target.tell(f"Session {target.session} is not running, though {owner} has it open.")
        return 0


@command(
    SESSION,
    argument("text", metavar="TEXT", help="the message; - reads standard input"),
    argument("--queue", action="store_true", help="wait until the present task is done"),
    IMAGE,
)
async def send(args: Arguments) -> int:
    async with opened() as services:
        target = await _Target.find(services, args)
        prompt, blobs = read_prompt(services, args, args.text)
        assert prompt is not None
        await services.store.send(
            target.session, replace(prompt, text=target.words(prompt.text)), blobs
        )
        if not (await services.store.owner(target.session) or await target.is_on_its_way()):
            target.tell(f"Nothing is running, so it waits for: redea resume {target.session}")
        else:
            target.tell(f"It enters {'after this task' if args.queue else 'at the next step'}.")
        return 0


@command(
    SESSION,
    argument("--focus", default="", metavar="TEXT", help="what the summary must keep"),
    argument("--undo", action="store_true", help="restore what the last compaction replaced"),
)
async def compact(args: Arguments) -> int:
    async with opened() as services:
        target = await _Target.find(services, args)
        if args.undo and target.state.replaced is None:
            raise RedeaError(f"Session {target.session} has no compaction to undo.")
        sent = Compact(target.words(args.focus), args.undo, **target.envelope)
        owner = await services.store.owner(target.session)
        at_rest = not (target.state.running or target.ledger.task)
        if await target.deliver(sent, patience=_PATIENCE if at_rest else 0.2):
            for event in await target.news() if owner else ():  # which did it, and not this process
                if isinstance(event, Alert | Compaction):
                    target.progress.event(event)
        elif target.ledger.task:
            target.tell("A worker will do it before the next step.")
        else:
            target.tell("The session's owner will do it before its next step.")
        return 0
