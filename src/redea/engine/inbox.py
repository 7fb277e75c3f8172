"""Takes commands from a session's inbox, each at the first moment when it can apply.

Any process can add to the inbox. Only the session's owner takes from it, and a command leaves it in
the same commit as the events that it caused, so a crash neither loses nor repeats one.

`run_user_command` carries out those that must wait until no step is running: `!` and `/` commands,
compaction and changes of settings.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from redea.config.declarations import FOREIGN_FILES, STANDALONE
from redea.config.trust import save_rules
from redea.context.truncation import clip
from redea.engine.calls import HOST, CallContext
from redea.engine.compaction import Compactor
from redea.engine.controls import control_work, revoke, withdraw
from redea.engine.log import Log
from redea.engine.recovery import settlement
from redea.engine.runtime import Runtime
from redea.engine.services import Services
from redea.engine.subagents import Subagents
from redea.errors import RedeaError
from redea.hooks.settings import HOOKS
from redea.inference.contract import Delta
from redea.journal.contract import Fenced, StoreError
from redea.project.commands import (
    SlashCommand,
    expand,
    find_commands,
    name_and_argument,
    references,
)
from redea.project.root import project_folders
from redea.redaction.marks import ANY_ORIGIN
from redea.sandbox.contract import Command as ShellCommand
from redea.sandbox.contract import FileError
from redea.session.changes import Moved
from redea.session.commands import (
    Approve,
    Command,
    Compact,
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
    Shell,
    Slash,
    UserCommand,
    Withdraw,
    WorkControl,
)
from redea.session.effects import INTERRUPTED, End
from redea.session.events import (
    Alert,
    ApprovalDecided,
    Learned,
    Notice,
    Renamed,
    RunEnded,
    RunStarted,
    Settled,
    ToolResult,
    UserMessage,
)
from redea.session.ledger import Ledger
from redea.session.schedule import should_run, will_run
from redea.session.state import State
from redea.text import one_line
from redea.tools.bash import quote_for_shell
from redea.tools.contract import Refused
from redea.tools.processes import describe_exit
from redea.tools.settings import DEADLINE

_RETRY_AFTER = 0.5  # seconds
_ROOM_FOR_NOTICE = 1000  # bytes, for the words around a command's output


class Inbox:
    """The driver's side of the inbox."""

    def __init__(
        self, runtime: Runtime, subagents: Subagents, interrupt: Callable[[End], None]
    ) -> None:
        self._runtime, self._log, self._interrupt = runtime, runtime.log, interrupt
        self._subagents = subagents
        self._claimed: set[str] = set()  # prompts for which a run begins: too late to withdraw
        self._controlling = asyncio.Lock()  # held while a job or a subagent is acted on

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
            elif isinstance(command, WorkControl) and not _needs_run(command):
                async with self._controlling:  # which also keeps a job's lines in order
                    if not log.has_taken(command.id):
                        await control_work(self._runtime, self._subagents, command)
            elif isinstance(command, Rename):
                apply_rename(log, command)
            elif isinstance(command, Approve | Deny) and (
                decided := await apply_decision(self._runtime.services, log, command)
            ):
                log.after_commit(partial(self._runtime.permissions.network.answer, decided))
        return commands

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
                text, referred = _expanded(self._runtime, found, argument)
            elif name.startswith("mcp__"):
                referred = (text,)
        sent_as = "" if self._runtime.parent else prompt.id
        message = UserMessage(text, prompt.images, prompt.actor, referred, id=sent_as)
        _record_message(self._runtime, message)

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


def _needs_run(command: WorkControl) -> bool:
    return isinstance(command, ControlSubagent) and command.action == "resume"


async def apply_without_runtime(services: Services, log: Log) -> None:
    """Record the decisions and revocations that wait, and refuse commands for work that is gone."""
    for command in await log.inbox():
        if isinstance(command, Decision):
            await apply_decision(services, log, command)
        elif isinstance(command, Revoke):
            revoke(services.paths, log, command)
        elif isinstance(command, Rename):
            apply_rename(log, command)
        elif isinstance(command, WorkControl) and not _needs_run(command):
            log.take(command.id)
            log.record(Alert("No process runs this session, so it has no work to control."))


def _expanded(runtime: Runtime, found: SlashCommand, argument: str) -> tuple[str, tuple[str, ...]]:
    """A command's prompt and its references."""
    text = expand(found, argument)
    if found.unused_limits:
        keys = " and ".join(found.unused_limits)
        runtime.log.record(Alert(f"Not in force from {found.path}: its {keys}."))
    return text, references(found, argument)


def _record_message(runtime: Runtime, message: UserMessage) -> None:
    redact, hooks = runtime.secrets.redactor_for(ANY_ORIGIN).text, runtime.settings[HOOKS]
    has_hooks = not runtime.parent and any(hook.event == "UserPromptSubmit" for hook in hooks)
    referred = tuple(map(redact, message.references)) if runtime.has_builtin_tools else ()
    needs_check = has_hooks or bool(referred)
    runtime.log.record(
        replace(message, text=redact(message.text), references=referred, needs_check=needs_check)
    )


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
            # The subagent's copy goes first, under the same id, so a crash cannot lose or double
            # it.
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


async def run_user_command(runtime: Runtime, command: UserCommand | Set) -> None:
    """Take the command from the inbox and carry it out."""
    log = runtime.log
    if isinstance(command, Compact):
        await Compactor(runtime.services, log, runtime.settings, runtime.models).run(command)
        return
    log.take(command.id)  # committed before it runs, so a crash never repeats it
    if isinstance(command, Shell):
        await _run_shell(runtime, command)
    elif isinstance(command, Slash):
        await _run_slash(runtime, command)
    else:
        try:
            runtime.change_settings(command.values)
        except RedeaError as error:
            log.record(Alert(str(error)))


class ScriptResult(NamedTuple):
    passed: bool
    output: str
    cwd: str  # in which it ended
    status: int | None = None  # none if it did not run


async def run_script(
    runtime: Runtime,
    script: str,
    cwd: str,
    intended: Sequence[str] = (),
    *,
    outside: bool = False,
    is_recorded: bool = True,
) -> ScriptResult:
    """Run shell text in the sandbox, or `outside`. No model wrote it, so no rule judges it.

    Its changes to the `intended` paths are the user's own, and need no approval. Unless it
    `is_recorded`, its changes are not the session's.
    """
    runtime.log.observer.delta(Delta("status", f"Running {script}"))
    ctx = CallContext(runtime, runtime.services.new_id(), origin=HOST if outside else ANY_ORIGIN)
    if is_recorded:
        await runtime.recording.scan_before_write()
    await runtime.secrets.learn(runtime.secrets.named_files([script], cwd))
    try:
        script = ctx.restore(script, quote_for_shell)  # the client has redacted what the user typed
        place = runtime.host if outside else runtime.sandbox
    except Refused as refusal:
        return ScriptResult(False, str(refusal), cwd)
    await runtime.log.commit()
    output = ctx.output()
    command = ShellCommand(script, cwd, deadline=runtime.settings[DEADLINE])
    try:
        process = await place.spawn(command, output.write, intended=intended)
        try:
            end = await process.exited()
        finally:
            await process.kill()
            if is_recorded:
                await runtime.recording.scan("call", untouched=place.untouched)
        output.finish()
    finally:
        output.discard()
    passed = not (end.status or end.ended_by)
    await runtime.secrets.learn()
    text = ctx.redactor.text(output.take().rstrip("\n"))
    text += "" if passed else f"\n[The command {describe_exit(end)}.]"
    text = clip(text, runtime.output_budget - _ROOM_FOR_NOTICE).strip()
    return ScriptResult(passed, text, end.cwd or cwd, end.status)


async def _run_shell(runtime: Runtime, command: Shell) -> None:
    log, workspace = runtime.log, runtime.files.path
    if "\0" in command.command:
        log.record(Alert("A command cannot hold a NUL character, so it was not run."))
        return
    script = runtime.redactor.text(command.command)
    where = " outside the sandbox" * command.outside
    log.record(Alert(f"{command.actor} runs{where}: {script}", command=script))
    try:
        intended = runtime.permissions.intended_by(command.actor, command.command)
        # Typing a push approves it.
        with runtime.access.approved(command.id, await runtime.pushes_in(script, log.state.cwd)):
            _, text, cwd, _ = await run_script(
                runtime, command.command, log.state.cwd, intended, outside=command.outside
            )
        if cwd != log.state.cwd and not command.outside:
            log.record(Learned((Moved(cwd),)))
            text = f"{text}\n[The working directory is now {cwd}.]".lstrip()
    except FileError as error:  # the working directory is gone
        log.record(Learned((Moved(workspace),)))
        text = f"{error} The working directory is {workspace} again."
    text = text or "(no output)"
    log.record(Notice(f"The user ran `{script}`{where}:\n{text}", shown=True, command_output=text))


def command_files(runtime: Runtime) -> dict[str, SlashCommand]:
    """The slash commands that Markdown files define, by name."""
    if runtime.settings[STANDALONE]:
        return {}
    paths = runtime.services.paths
    files = runtime.files
    where = files.project if project_folders(files.project, paths.home)[1:] else files.root
    return find_commands(where, paths.home, paths.config, foreign=runtime.settings[FOREIGN_FILES])


async def _run_slash(runtime: Runtime, command: Slash) -> None:
    """Run an extension's command or expand a file's. Either can make the user's next message."""
    if command.name == "publish":
        try:
            if not re.fullmatch(r"\s*[0-9]{1,5}\s*", command.argument):
                raise FileError("Give one port, as in /publish 3000.")
            await runtime.sandbox.publish(int(command.argument))
        except FileError as error:
            runtime.log.record(Alert(str(error)))
        return
    referred: tuple[str, ...] = ()
    if command.name.startswith("mcp__") and runtime.plugins.mcp:
        referred = (prompt := f"/{command.name} {command.argument}".strip(),)
    elif command.name in runtime.plugins.provided.commands:
        prompt = await _run_extension_command(runtime, command)
    elif (found := command_files(runtime).get(command.name)) and not found.flaw:
        prompt, referred = _expanded(runtime, found, command.argument)
    else:
        runtime.log.record(Alert(found.flaw if found else f"There is no command /{command.name}."))
        return
    if not prompt.strip():
        return
    if not runtime.log.state.running:
        resume = Resume({}, id=f"{command.id} resume", actor=command.actor)
        await runtime.services.store.send(runtime.log.session, resume, {})
    _record_message(runtime, UserMessage(prompt, (), command.actor, referred))


async def _run_extension_command(runtime: Runtime, command: Slash) -> str:
    """Returns the prompt that the command makes, which is empty if it makes none or fails."""
    log, extensions = runtime.log, runtime.plugins.extensions
    assert extensions is not None
    await log.commit()
    try:
        ctx = CallContext(runtime, command.id)
        outcome = await extensions.command(ctx, command.name, ctx.restore(command.argument))
    except (RedeaError, Refused) as error:
        log.record(Alert(runtime.redactor.text(str(error))))
        return ""
    if outcome.facts:
        log.record(Learned(outcome.facts))
    failed = outcome.status != "ok"
    for alert in [*outcome.alerts, *([outcome.text] if failed else [])]:
        log.record(Alert(runtime.redactor.text(alert)))
    return "" if failed else outcome.text
