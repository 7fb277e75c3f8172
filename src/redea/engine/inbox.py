"""Takes commands from a session's inbox, each at the first moment when it can apply.

Any process can add to the inbox. Only the session's owner takes from it, and a command leaves it in
the same commit as the events that it caused, so a crash neither loses nor repeats one.

Those that must wait until no step is running are carried out by `user_commands`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial

from msgspec.structs import replace

from redea.config.trust import save_rules
from redea.engine.children.subagents import Subagents
from redea.engine.controls import control_work, revoke, withdraw
from redea.engine.log import Log
from redea.engine.recovery import settlement
from redea.engine.runtime import Runtime
from redea.engine.services import Services
from redea.engine.user_commands import (
    command_files,
    expand_command,
    record_message,
    run_user_command,
)
from redea.errors import RedeaError
from redea.journal.contract import Fenced, StoreError
from redea.project.commands import name_and_argument
from redea.session.commands import (
    Approve,
    Command,
    ControlSubagent,
    Decision,
    Deny,
    Interrupt,
    Prompt,
    Rename,
    Resume,
    Revoke,
    Set,
    Settle,
    Slash,
    UserCommand,
    Withdraw,
    WorkControl,
)
from redea.session.effects import INTERRUPTED, End
from redea.session.events import (
    Alert,
    ApprovalDecided,
    Renamed,
    RunEnded,
    RunStarted,
    Settled,
    ToolResult,
    UserMessage,
)
from redea.session.ledger import Ledger
from redea.session.schedule import resumes_subagent, should_run, will_run
from redea.session.state import State
from redea.text import one_line

_RETRY_AFTER = 0.5  # seconds


class Inbox:
    """The driver's side of the inbox."""

    def __init__(
        self, runtime: Runtime, subagents: Subagents, interrupt: Callable[[End], None]
    ) -> None:
        self._runtime, self._log, self._interrupt = runtime, runtime.log, interrupt
        self._subagents = subagents
        self._claimed: set[str] = set()  # prompts for which a run begins: too late to withdraw
        self._controlling = asyncio.Lock()  # held while a job, subagent or port is acted on

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Take the commands that cannot wait for the end of the block, such as interrupts."""
        listener = asyncio.create_task(self._listen())
        try:
            yield
        finally:
            try:
                await self._controlling.acquire()  # its command is taken, and must not be lost
                self._controlling.release()
            finally:
                listener.cancel()
                await asyncio.wait([listener])

    async def _listen(self) -> None:
        seen: set[str] = set()
        while True:
            try:
                await self._runtime.services.store.wait_for_inbox(self._log.lease)
                waiting = {command.id for command in await self._apply_urgent()}
                if not waiting <= seen:
                    seen |= waiting
                    self._runtime.woken.set()
                await self._log.commit()  # with whatever else is staged, such as subagents' reports
            except Fenced:  # another process has the session, and nothing here can be recorded
                self._interrupt(INTERRUPTED)
                return
            except StoreError:  # if it lasts, the driver meets it too and ends the run
                self._runtime.woken.set()
                await asyncio.sleep(_RETRY_AFTER)

    async def _apply_urgent(self) -> list[Command]:
        """Act on the commands that cannot wait. Returns all that were in the inbox."""
        log, entries = self._log, await self._log.inbox_entries()
        commands = [entry.command for entry in entries]
        self._runtime.waiting_changes = [one.values for one in commands if isinstance(one, Set)]
        for place, entry in enumerate(entries):
            command = entry.command
            if log.has_taken(command.id):  # the listener and the driver both look
                continue
            if isinstance(command, Interrupt):
                log.take(command.id)
                # It counts only if it was sent while this process owned the session.
                if entry.fence == log.lease.fence:
                    drop_resumes(log, commands[:place])
                    self._interrupt(_end_by(command))
            elif isinstance(command, Withdraw):
                withdraw(log, command, commands, self._claimed)
            elif isinstance(command, Revoke):
                revoke(self._runtime.services.paths, log, command)
            elif isinstance(command, WorkControl) and not resumes_subagent(command):
                async with self._controlling:  # which also keeps a job's lines in order
                    if not log.has_taken(command.id):
                        await control_work(self._runtime, self._subagents, command)
            elif isinstance(command, Slash) and command.name == "publish" and self._has_commands:
                async with self._controlling:
                    if not log.has_taken(command.id):
                        await run_user_command(self._runtime, command)
            elif isinstance(command, Rename):
                apply_rename(log, command)
            elif isinstance(command, Approve | Deny) and (
                decided := await apply_decision(self._runtime.services, log, command)
            ):
                log.after_commit(partial(self._runtime.permissions.network.answer, decided))
        return commands

    @property
    def _has_commands(self) -> bool:
        """Whether a command or a job runs. It may be a server, which a person wants to open now."""
        return bool(self._log.state.running_command or self._runtime.jobs.live)

    async def apply_waiting(self, *, prompts: bool = True) -> UserCommand | Set | None:
        """Between effects, apply the commands that take no time.

        Returns the first that does take time. It stays in the inbox, for `run_user_command`.
        """
        log = self._log
        for command in await self._apply_urgent():
            if log.has_taken(command.id):
                continue
            if isinstance(command, Settle):
                await apply_decision(self._runtime.services, log, command)
            elif isinstance(command, Resume) and not log.state.running:
                continue  # it stays until a run begins
            elif isinstance(command, Resume) and not command.values:
                log.take(command.id)
            elif isinstance(command, Set):  # which includes a `Resume` with settings
                return command
            elif log.state.open_calls or log.state.crashed:
                continue  # nothing may come between a call and its result
            elif isinstance(command, UserCommand):
                return command
            elif isinstance(command, ControlSubagent) and log.state.running:
                await control_work(self._runtime, self._subagents, command)
            elif isinstance(command, Prompt) and prompts and not command.queue:
                self.record_prompt(command)
        return None

    def record_prompt(self, prompt: Prompt) -> None:
        """Make a prompt the user's next message. One that names a command file is expanded."""
        self._log.take(prompt.id)
        if self._log.state.workflow:
            self._log.record(Alert("A workflow takes no messages."))
            return
        text, referred = prompt.text, tuple[str, ...]()
        if text.startswith("/") and not self._runtime.parent:
            name, argument = name_and_argument(text)
            if found := command_files(self._runtime).get(name):
                text, referred = expand_command(self._runtime, found, argument)
            elif name.startswith("mcp__"):
                referred = (text,)
        sent_as = "" if self._runtime.parent else prompt.id
        message = UserMessage(text, prompt.images, prompt.actor, referred, id=sent_as)
        record_message(self._runtime, message)

    async def next_prompt(self) -> Prompt | None:
        """The oldest prompt that waits, queued or not. It can no longer be withdrawn."""
        waiting = (c for c in await self._log.inbox() if isinstance(c, Prompt))
        if prompt := next(waiting, None):
            self._claimed.add(prompt.id)
        return prompt

    def claim_prompts(self, commands: Sequence[Command]) -> None:
        """Keep the prompts that a run begins for. Without them it would resume stopped work."""
        if not self._log.state.is_held_up:
            self._claimed = {c.id for c in commands if isinstance(c, Prompt) and not c.queue}

    async def cancel_superseded_calls(self) -> None:
        """As a run begins, let a new message cancel the calls that the last run never started."""
        log, commands = self._log, await self._log.inbox()
        has_immediate_prompt = any(
            isinstance(command, Prompt) and not command.queue for command in commands
        )
        if not (has_immediate_prompt and log.state.open_calls) or log.state.workflow:
            return
        if log.state.is_held_up or any(isinstance(command, Approve | Deny) for command in commands):
            log.record(Alert("Your message waits until the open request is approved or denied."))
            return
        for call_state in log.state.open_calls:
            if not (call_state.started or call_state.decision):
                call, text = call_state.call, "Not run: the user sent a new message first."
                log.record(ToolResult(call.id, call.name, "cancelled", text))

    async def end_run(self) -> None:
        """Take the interrupts that came too late, and say which prompts are still queued."""
        commands, self._claimed = await self._log.inbox(), set()
        _take_through_last_interrupt(self._log, commands)
        for prompt in commands:
            if isinstance(prompt, Prompt) and prompt.queue:
                text = one_line(self._runtime.redactor.text(prompt.text), 200)
                self._log.record(Alert(f"Still queued for when a task is done: {text}"))


async def apply_without_runtime(services: Services, log: Log, commands: Iterable[Command]) -> None:
    """Record the decisions and revocations that wait, and refuse commands for work that is gone."""
    for command in commands:
        if isinstance(command, Decision):
            await apply_decision(services, log, command)
        elif isinstance(command, Revoke):
            revoke(services.paths, log, command)
        elif isinstance(command, Rename):
            apply_rename(log, command)
        elif isinstance(command, WorkControl) and not resumes_subagent(command):
            log.take(command.id)
            log.record(Alert("No process runs this session, so it has no work to control."))


def event_for_decision(
    state: State, ledger: Ledger, command: Decision
) -> ApprovalDecided | Settled:
    """The event for an approval, a denial or a settlement. Raises if that cannot apply."""
    if isinstance(command, Settle):
        if (started := ledger.unknown.get(command.started)) is None:
            raise RedeaError(f"Event {command.started} is not a call with an unknown outcome.")
        return settlement(started, command.happened, command.actor, command.note)
    if (request := state.approvals.get(command.request)) is None:
        raise RedeaError(f"Request {command.request} is not waiting for a decision.")
    if isinstance(command, Deny):
        return ApprovalDecided(
            request.seq, False, command.actor, reason=command.reason, summary=request.summary
        )
    if request.approvers and command.actor not in request.approvers:
        raise RedeaError(
            f"Only {' or '.join(request.approvers)} may approve request {request.seq}, "
            f"and this approval came from {command.actor}."
        )
    scope = command.scope if request.rules else "once"
    rules = () if scope == "once" else request.rules
    return ApprovalDecided(
        request.seq, True, command.actor, scope, command.answer, rules, request.summary
    )


def apply_rename(log: Log, command: Rename) -> None:
    log.take(command.id)
    log.record(Renamed(command.name, command.actor))


async def apply_decision(services: Services, log: Log, command: Decision) -> ApprovalDecided | None:
    """Take a decision and record it, or an alert if it no longer applies. It needs no runtime."""
    decided = None
    try:
        event = event_for_decision(log.state, log.ledger, command)
        if isinstance(command, Approve | Deny) and (
            relay := log.state.approvals[command.request].relay
        ):
            # The subagent gets it first, under the same id, so a crash cannot lose or double it.
            passed = replace(command, request=relay.request)
            # The parent records any wider grant, and the subagent inherits it.
            passed = replace(passed, scope="once") if isinstance(passed, Approve) else passed
            await services.store.send(relay.session, passed, {})
        if log.has_taken(command.id):  # by the listener or the driver, during the `await`
            return None
        if isinstance(event, ApprovalDecided) and event.scope == "always":
            save_rules(services.paths, log.state.folder, event.rules)
        recorded = log.record(event)
        decided = recorded if isinstance(recorded, ApprovalDecided) else None
    except StoreError:
        raise
    except RedeaError as error:
        log.record(Alert(str(error)))
    log.take(command.id)
    return decided


async def apply_interrupts(log: Log, now: float, *, supervised: bool) -> None:
    """Between runs, let an interrupt or a withdrawal stop the run that would otherwise start."""
    commands = await log.inbox()
    if withdrawals := [command for command in commands if isinstance(command, Withdraw)]:
        for command in withdrawals:
            withdraw(log, command, commands)
        await log.commit()
        commands = await log.inbox()
    if not (earlier := _take_through_last_interrupt(log, commands)):
        return
    # If the commands before the interrupt would have started a run, and none after it does, record
    # an interrupted run, so that those who wait see an end. Workers go on with a waiting task too.
    would_run = will_run(log.state, earlier, now, supervised=supervised)
    would_run = would_run or (supervised and log.state.outcome == "waiting")
    if would_run and not should_run(log.state, commands[len(earlier) :], now):
        record_empty_run(log, _end_by(earlier[-1]))
    await log.commit()


def _end_by(interrupt: Command) -> End:
    assert isinstance(interrupt, Interrupt)
    return End("limit", interrupt.limit, cause="batch") if interrupt.limit else INTERRUPTED


def _take_through_last_interrupt(log: Log, commands: Sequence[Command]) -> Sequence[Command]:
    """Take each interrupt, and the resumes that it overrules. Returns all up to the last one."""
    places = [place for place, command in enumerate(commands) if isinstance(command, Interrupt)]
    earlier = commands[: places[-1] + 1] if places else ()
    drop_resumes(log, earlier)
    for place in places:
        log.take(commands[place].id)
    return earlier


def drop_resumes(log: Log, commands: Iterable[Command]) -> None:
    for command in commands:
        if isinstance(command, Resume):
            log.take(command.id)


def record_empty_run(log: Log, end: End) -> None:
    """Record a run that takes no step. If the one before it crashed, the next recovers that."""
    log.record(RunStarted(log.state.workspace, log.crashed_at() if log.state.running else None))
    log.record(RunEnded(log.session, end.outcome, end.text, end.wake_at, cause=end.cause))
