"""Taking commands from a session's inbox, each at the first moment when it can apply."""

from collections.abc import Callable

from msgspec.structs import replace

from redea.config.trust import save_rules
from redea.engine import decisions
from redea.engine.bench import Bench
from redea.engine.log import Log
from redea.engine.world import Services
from redea.errors import RedeaError
from redea.journal.contract import Fenced, InboxEntry, Store, StoreError
from redea.project.markdown import expand, find_commands
from redea.session.commands import (
    Approve,
    Command,
    Deny,
    Interrupt,
    Prompt,
    Resume,
    Set,
    Settle,
    UserCommand,
)
from redea.session.events import Alert, ApprovalDecided, ToolResult, UserMessage
from redea.text import one_line


async def commands_for(store: Store, session: str) -> list[Command]:
    """For someone who does not own the session. Its owner asks `letters`."""
    return [letter.command for letter in await store.inbox(session)]


async def letters(services: Services, log: Log) -> list[InboxEntry]:
    waiting = await services.store.inbox(log.session)
    return [letter for letter in waiting if not log.has_taken(letter.command.id)]


async def has_due_prompt(services: Services, log: Log) -> bool:
    """A queued one waits for its task to be done, and must not restart one that was stopped."""
    idle = log.state.stop == "end" and not log.state.open_calls
    commands = (letter.command for letter in await letters(services, log))
    return any(isinstance(c, Prompt) and (idle or not c.queue) for c in commands)


async def apply(
    services: Services, log: Log, command: Approve | Deny | Settle
) -> ApprovalDecided | None:
    decided = None
    try:
        if isinstance(command, Settle):
            log.record(decisions.settled(log.ledger, command))
        else:
            decided = decisions.decision(log.state, command)
            if relay := log.state.approvals[command.request].relay:
                # First, and under the same id, so that a crash can neither lose nor double it.
                passed = replace(command, request=relay.request)
                passed = replace(passed, scope="once") if isinstance(passed, Approve) else passed
                await services.store.send(relay.session, passed, {})
            if log.has_taken(command.id):
                return None
            if decided.scope == "always":
                save_rules(services.paths, log.state.workspace, decided.rules)
            decided = log.record(decided)
    except StoreError:
        raise
    except RedeaError as error:
        log.record(Alert(str(error)))
        decided = None
    log.take(command.id)
    return decided


class Inbox:
    def __init__(self, bench: Bench, interrupt: Callable[[], None]) -> None:
        self._services, self._log, self._bench = bench.services, bench.log, bench
        self._interrupt = interrupt
        self._resumes: set[str] = set()  # these would undo a later interrupt

    async def listen(self) -> None:
        """Take the commands that cannot wait for the running effect to end."""
        seen: set[str] = set()
        try:
            while True:
                await self._services.store.await_mail(self._log.lease)
                for letter in await letters(self._services, self._log):
                    await self._take_urgent(letter)
                    if letter.command.id not in seen:
                        seen.add(letter.command.id)
                        self._bench.woken.set()
                await self._log.commit()  # also what subagents have reported meanwhile
        except Fenced:  # its successor has the session, and nothing here can be recorded
            self._interrupt()
        except StoreError:
            pass  # the driver meets it too, at its next step

    async def _take_urgent(self, letter: InboxEntry) -> None:
        log, command = self._log, letter.command
        if log.has_taken(command.id):  # the listener and the driver both look
            return
        if isinstance(command, Interrupt):
            log.take(command.id)
            if letter.fence == log.lease.fence:  # otherwise it was meant for an earlier owner
                for earlier in self._resumes:
                    log.take(earlier)
                self._interrupt()
        elif isinstance(command, Resume):
            self._resumes.add(command.id)
        elif isinstance(command, Approve | Deny) and (
            decided := await apply(self._services, log, command)
        ):
            log.after_commit(lambda: self._bench.gate.answer(decided))

    async def take(self, *, prompts: bool = True) -> UserCommand | Set | None:
        """Between effects. Returns the first command that takes time to carry out."""
        for letter in await letters(self._services, self._log):
            await self._take_urgent(letter)
            command, state = letter.command, self._log.state
            if isinstance(command, Settle):
                await apply(self._services, self._log, command)
            elif isinstance(command, Set):
                return command
            elif state.open_calls or state.crashed:
                continue
            elif isinstance(command, UserCommand):
                return command
            elif isinstance(command, Prompt) and prompts and not command.queue:
                self.say(command)
        return None

    async def make_way(self) -> None:
        """As a run begins: a message from since the last one outranks the calls that it left."""
        log = self._log
        commands = [letter.command for letter in await letters(self._services, log)]
        steers = any(isinstance(command, Prompt) and not command.queue for command in commands)
        if not (steers and log.state.open_calls) or log.state.workflow:
            return
        if log.state.approvals or any(isinstance(command, Approve | Deny) for command in commands):
            log.record(Alert("Your message waits until the open request is approved or denied."))
            return
        for progress in log.state.open_calls:
            if not (progress.started or progress.decision):
                text = "Not run: the user sent a new message first."
                log.record(ToolResult(progress.call.id, progress.call.name, "cancelled", text))

    async def queued(self) -> Prompt | None:
        commands = (letter.command for letter in await letters(self._services, self._log))
        return next((command for command in commands if isinstance(command, Prompt)), None)

    def say(self, prompt: Prompt) -> None:
        self._log.take(prompt.id)
        if self._log.state.workflow:
            self._log.record(Alert("A workflow takes no messages."))
            return
        text = self._bench.redactor.text(self._expanded(prompt.text))
        self._log.record(UserMessage(text, prompt.images, prompt.actor))

    def _expanded(self, text: str) -> str:
        """A prompt that names a Markdown slash command stands for it."""
        if not text.startswith("/") or self._bench.options.lineage:
            return text
        name, _, argument = text[1:].partition(" ")
        places = self._services.paths
        command = find_commands(self._bench.workspace, places.home, places.config).get(name)
        return expand(command, argument) if command else text

    async def mention_queued(self) -> None:
        for letter in await letters(self._services, self._log):
            if isinstance(prompt := letter.command, Prompt) and prompt.queue:
                text = one_line(self._bench.redactor.text(prompt.text), 200)
                self._log.record(Alert(f"Still queued for when a task is done: {text}"))

    async def drop_interrupts(self) -> None:
        for letter in await letters(self._services, self._log):
            if isinstance(letter.command, Interrupt):
                self._log.take(letter.command.id)
