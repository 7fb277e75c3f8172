"""Runs the `task` tool. A subagent is an ordinary session with a driver of its own.

It is named after the call that started it, so running that call again after a crash only resumes
it. A further message is answered in a fork of that session, which is named in the same way.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Coroutine
from functools import cached_property, partial

import msgspec
from msgspec.structs import replace

from redea.config.agents import agent_settings, describe_agents
from redea.config.declarations import FOREIGN_FILES, ROLE, STANDALONE, TASK_PARALLEL, TASK_TOTAL
from redea.engine.call_context import CallContext
from redea.engine.children.running import Children, ChildReporter, child_copy
from redea.engine.fork import fork_subagent
from redea.engine.held import asking_receiver, holding_receiver
from redea.engine.history.changes import work_done
from redea.engine.recording.commits import can_travel
from redea.engine.runtime import Runtime
from redea.engine.workspaces.copies import ChildCopy
from redea.engine.workspaces.merging import Receiver, Work, plan_merge
from redea.engine.workspaces.places import InPlace, Workspace
from redea.errors import RedeaError, UsageError
from redea.journal.contract import events
from redea.policy.settings import MODE
from redea.project.agent_files import AgentFile, find_agents
from redea.redaction.marks import ANY_ORIGIN
from redea.sandbox.contract import Exit
from redea.session import events as e
from redea.session.changes import Backgrounded, Change, Delegated
from redea.session.commands import Prompt
from redea.session.ledger import Ledger
from redea.settings.declare import Settings
from redea.text import abridged, by_folder, one_line
from redea.tools.contract import Action, Context, Outcome, Refused, Suspended
from redea.tools.session_tools import Task, task_tool
from redea.views.merges import MergeReport, MergeRequest, merge_for_model
from redea.views.transcript import changed_checks_warning
from redea.workspace.copies.locks import CopyError

_LISTED_FILES = 50


def _for_workflow(ctx: Context, outcome: Outcome) -> Outcome:
    """Put the secrets back into a subagent's answer, which a workflow will use as a value."""
    if outcome.value_length is None:
        return outcome
    answer, notes = outcome.text[: outcome.value_length], outcome.text[outcome.value_length :]
    try:
        answer = ctx.restore(answer)
    except Refused:
        return Outcome(f"The answer has the mark of a secret that is not known: {answer}", "error")
    return replace(outcome, text=answer + notes, value_length=len(answer))


def unmerged_note(ledger: Ledger, stopped: e.SubagentStopped) -> str:
    """For the model, what became of the work of a subagent that was stopped."""
    outside = " What it did outside the sandbox stays." * (stopped.child in ledger.acted)
    return f"Nothing of subagent {stopped.name} was merged.{outside}"


def _verb(change: Change) -> str:
    return "removed" if change.after is None else "changed" if change.before else "added"


async def _work_in(name: str, receiver: Receiver) -> Work:
    return await Work.of(name, await work_done(receiver.store, name), receiver)


async def merge_stopped(
    runtime: Runtime, name: str, request: MergeRequest, *, preview: bool
) -> MergeReport:
    """Merge the unfinished work of a subagent that was stopped, as a person asks."""
    log = runtime.log
    if (stopped := log.ledger.stopped.get(name)) is None:
        raise UsageError(f"{name} is a subagent, whose parent merges its work.")
    if request.branch or request.resolve:
        raise UsageError(f"For that, give it a session of its own: redea fork {name} --isolate")
    await runtime.recording.finish_interrupted()
    work = await _work_in(name, receiver := asking_receiver(runtime, request.include))
    work.chosen = request.include
    if preview:
        return await plan_merge(work, receiver)
    await runtime.recording.catch_up()
    before = log.ledger.seq
    report, _ = await (await child_copy(runtime, name)).merge(work, receiver)
    paths = ", ".join(abridged([c.path for c in report.files if not c.ignored], _LISTED_FILES))
    text = f"The user merged the unfinished work of subagent {stopped.name}: {paths or 'no files'}."
    log.record(e.Controlled("merge", request.actor, child=name, name=stopped.name))
    log.record(e.Notice("\n".join([text, *merge_for_model(report)])))
    await log.commit()
    report.undo = log.session, before
    return report


class Subagents:
    """Starts, resumes and merges the subagents of one session."""

    def __init__(self, runtime: Runtime, children: Children) -> None:
        self._runtime, self._log, self._children = runtime, runtime.log, children
        self._working = 0
        self._slot_freed = asyncio.Event()
        self._background: dict[int, _BackgroundTask] = {}  # by job number
        self._leaders: dict[str, ChildReporter] = {}  # by agent
        self._runs: dict[str, asyncio.Task[e.RunEnded]] = {}  # by session
        self._merging: set[str] = set()  # sessions, which it is too late to stop
        self.tool = task_tool(self._plan)

    @cached_property
    def _agent_files(self) -> dict[str, AgentFile]:
        if self._runtime.settings[STANDALONE] and not self._runtime.has_builtin_tools:
            return {}
        paths = self._runtime.services.paths
        return find_agents(
            self._runtime.files.project,
            paths.home,
            paths.config,
            foreign=self._runtime.settings[FOREIGN_FILES],
        )

    def describe(self) -> str:
        """The named agents, for the model."""
        return describe_agents(self._runtime.settings, self._agent_files)

    def warnings(self) -> list[str]:
        """For the user, why each agent that cannot be used cannot."""
        files = self._agent_files.values()
        with_hooks = [f"The hooks in {file.path} are not run." for file in files if file.has_hooks]
        return [file.flaw for file in files if file.flaw] + with_hooks

    def _settings_for(self, task: Task) -> Settings:
        parent = self._runtime.settings.replaced({MODE.key: self._runtime.mode})
        found = agent_settings(task.agent, parent, self._agent_files, self._runtime.tool_names)
        if self._runtime.options.workflow and parent[ROLE] and not found[ROLE]:
            return found.replaced({ROLE.key: parent[ROLE]})  # a workflow has no other use for it
        return found

    def session_name(self, key: str) -> str:
        return f"{self._log.session[:110]}.{key[:8]}"

    def _earlier_messages(self, task: Task, name: str) -> list[Delegated]:
        """The messages that the task's subagent got before the one that session `name` answers."""
        state, wanted = self._log.state, str(task.id)
        if wanted.isdecimal() and (job := state.jobs.get(int(wanted))):  # its job's number will do
            first = self.session_name(job.origin.key)
            wanted = next((x.subagent for x in state.delegations if x.session == first), wanted)
        return [x for x in state.delegations if x.subagent == wanted and x.session != name]

    def _as_further_message(self, task: Task, name: str) -> Task:
        """Return the task with its subagent's own id and agent, or refuse it."""
        state, earlier = self._log.state, self._earlier_messages(task, name)
        if not earlier:
            ids = ", ".join(dict.fromkeys(x.subagent for x in state.delegations)) or "none"
            raise Refused(
                f"No subagent has that `id`. Leave it out to start one. There are: {ids}."
            )
        last = earlier[-1]
        working = (self.session_name(job.origin.key) for job in state.subagents.values())
        if last.session in working or state.open_call(last.call):
            raise Refused(
                f"{last.subagent} is still working. Wait for its answer, or kill its job."
            )
        if task.agent not in ("", last.agent):
            raise Refused(
                f"{last.subagent} cannot become another agent. Leave out `agent` or `id`."
            )
        return replace(task, id=last.subagent, agent=last.agent)

    async def _plan(self, ctx: Context, task: Task) -> Action:
        name, children = self.session_name(ctx.key), self._log.ledger.children
        task = self._as_further_message(task, name) if task.id else task
        try:
            self._settings_for(task)
        except UsageError as error:
            raise Refused(str(error)) from None
        if name not in children:
            if len(children) >= ctx.settings[TASK_TOTAL]:
                raise Refused("This session has started all the subagents that task.total allows.")
            self._log.record(e.ChildSpent(name, 0, 0.0))
        delegations = self._log.state.delegations
        if all(x.session != name for x in delegations):
            subagent = str(task.id or f"s{len({x.subagent for x in delegations}) + 1}")
            start = one_line(self._runtime.redactor.text(task.prompt), 200)
            self._log.record(e.Learned((Delegated(subagent, ctx.call, task.agent, name, start),)))
        run = self._run_in_background if task.background else self._run_in_foreground
        # Starting one needs no approval, since each of its calls is judged under the same rules.
        return Action(partial(run, ctx, task), harmless=True)

    async def _run_in_foreground(self, ctx: Context, task: Task) -> Outcome:
        ended = await self._run(ctx.key, ctx.call, task)
        # A change of mode that waits must hold for the merge too.
        if self._children.is_paused(ended) or self._runtime.authority_is_changing:
            raise Suspended
        outcome = await self._merge_and_report(ended, task)
        return _for_workflow(ctx, outcome) if self._log.state.workflow else outcome

    async def _run_in_background(self, ctx: Context, task: Task) -> Outcome:
        workspace = await self._workspace(self.session_name(ctx.key), task)
        if isinstance(workspace, ChildCopy):
            async with workspace.open():
                pass  # this makes the copy now, before the parent changes more files
        work = _BackgroundTask(self._run(ctx.key, ctx.key, task))
        job = ctx.jobs.adopt(work, ctx.output(), f"task {task.prompt[:200]}", ctx.key)
        self._background[job.job] = work
        text = f"The subagent works as job {job.job}. You will be told its answer."
        return Outcome(text, facts=(replace(job, agent=msgspec.json.encode(task).decode()),))

    async def _workspace(self, name: str, task: Task) -> Workspace:
        """A copy of our files for a subagent that can write, or else our own."""
        runtime = self._runtime
        if not runtime.has_builtin_tools or self._settings_for(task)[MODE] == "read-only":
            return InPlace(runtime.files)
        if not runtime.recording.enabled:
            raise RedeaError('A writing subagent needs recording. Use agent "explore" instead.')
        return await child_copy(runtime, name)

    async def _run(self, key: str, call: str, task: Task) -> e.RunEnded:
        """Start or resume a subagent, and wait until its run ends or the user stops it."""
        name, current = self.session_name(key), asyncio.current_task()
        await self._stop_if_read_only(name)
        if name not in self._log.ledger.stopped:
            self._runs[name] = asyncio.create_task(self._run_session(key, call, task))
            try:
                return await self._runs[name]
            except asyncio.CancelledError:
                if current and current.cancelling():
                    raise
            finally:
                del self._runs[name]
        return e.RunEnded(name, "interrupted", "")

    async def _stop_if_read_only(self, name: str) -> None:
        """Stop a writing subagent once we are read-only, since its work could not be merged."""
        runtime, log = self._runtime, self._log
        if runtime.mode != "read-only" or name in log.ledger.stopped or name in log.ledger.merged:
            return
        if runtime.has_builtin_tools and (await child_copy(runtime, name)).exists:
            self._record_stop(name, "")
            its_id = log.ledger.stopped[name].name
            remedy = f"In another mode, `/agents resume {its_id}` has it go on with its work."
            log.record(e.Alert(f"Subagent {its_id} was stopped, as no file may change. {remedy}"))

    async def _run_session(self, key: str, call: str, task: Task) -> e.RunEnded:
        name, prompt = self.session_name(key), Prompt(task.prompt, id=key, actor="parent")

        async def configure() -> tuple[Settings, Workspace]:
            return self._settings_for(task), await self._workspace(name, task)

        async with self._slot():
            if task.id:
                await self._fork_earlier_session(task, name)
            reporter = ChildReporter(self._log, name, call, "subagent")
            leader = self._leaders.setdefault(task.agent, reporter)
            return await self._children.run(reporter, key, prompt, configure, leader)

    async def _fork_earlier_session(self, task: Task, name: str) -> None:
        services = self._runtime.services
        await self._log.commit()
        # A message that was denied has no session. If none has one, the subagent starts afresh.
        for earlier in reversed(self._earlier_messages(task, name)):
            if earlier.session and await services.store.head(earlier.session):
                files, parent = await self._workspace(name, task), self._log.session
                prompt = self._runtime.secrets.redactor_for(ANY_ORIGIN).text(task.prompt)
                await fork_subagent(services, parent, earlier.session, name, files, prompt)
                return

    @contextlib.asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        """Wait until fewer than `task.parallel` subagents are working."""
        while self._working >= self._runtime.settings[TASK_PARALLEL]:
            self._slot_freed.clear()
            await self._slot_freed.wait()
        self._working += 1
        try:
            yield
        finally:
            self._working -= 1
            self._slot_freed.set()

    async def _merge_and_report(self, ended: e.RunEnded, task: Task) -> Outcome:
        ids = [x.subagent for x in self._log.state.delegations if x.session == ended.session]
        its_id = f"[Its id is {ids[0]}.]" if ids and not self._log.state.workflow else ""
        await self._stop_if_read_only(ended.session)
        if stopped := self._log.ledger.stopped.get(ended.session):
            note = unmerged_note(self._log.ledger, stopped)
            text = f"The user stopped it. {note} Do not start it again."
            if self._runtime.mode == "read-only" and not stopped.actor:
                text = f"It was stopped, as no file may change now. {note} The user can resume it."
            return Outcome(text, "cancelled")
        self._merging.add(ended.session)
        if its_id:
            its_id = "\n".join([*await self._steering_notes(ended.session), its_id])
        if ended.outcome != "done":
            text = f"The subagent ended as {ended.outcome}, and nothing was merged.\n{ended.text}"
            return Outcome(f"{text}\n{its_id}".rstrip(), "error")
        parts, is_complete = [ended.text, changed_checks_warning(ended)], True
        if isinstance(copy := await self._workspace(ended.session, task), ChildCopy):
            report, is_complete = await self._merge(ended.session, copy)
            parts.append(report)
        text = "\n\n".join(filter(None, [*parts, its_id]))
        return Outcome(text, "ok" if is_complete else "error", value_length=len(ended.text))

    async def _steering_notes(self, name: str) -> list[str]:
        """For the model, what the user told a subagent. The user is told of what came too late."""
        if name not in self._log.state.steered:
            return []
        store = self._runtime.services.store
        if any(isinstance(entry.command, Prompt) for entry in await store.inbox(name)):
            self._log.record(e.Alert("The subagent ended before your message reached it."))
        said = [x async for x in events(store, name) if isinstance(x, e.UserMessage)]
        return [
            f"[The user told it: {one_line(x.text, 1000)}]" for x in said if x.actor != "parent"
        ]

    async def _merge(self, name: str, copy: ChildCopy) -> tuple[str, bool]:
        """Merge a subagent's work. Returns the report for the model, and whether all went well."""
        receiver = holding_receiver(self._runtime)
        report, git_left = await copy.merge(await _work_in(name, receiver), receiver)
        notes = [f"[{note}]" for note in merge_for_model(report)]
        if any(map(can_travel, git_left)):
            notes.append("[Its copy is kept, since it has commits that could not be brought.]")
        else:
            with contextlib.suppress(CopyError):  # the user is looking at it; `gc` removes it
                await copy.discard()
        changes = [change for change in report.changes if change.is_of_a_file]
        files = [self._describe(change) for change in changes if not change.ignored]
        for verb in ("added", "changed", "removed"):
            ignored = (x.path for x in changes if x.ignored and _verb(x) == verb)
            files += (f"{verb} {item} (ignored by git)" for item in by_folder(ignored))
        return "\n".join([*notes, *abridged(files, _LISTED_FILES)]), report.is_complete

    def _describe(self, change: Change) -> str:
        """Name a merged file with its size. The parent reads those that it needs."""
        size = ""
        with contextlib.suppress(OSError, ValueError):
            found = os.lstat(os.path.join(self._runtime.files.root, change.path))
            size = f" ({found.st_size:,} bytes)" if change.after else ""
        return f"{_verb(change)} {change.path}{size}"

    async def collect_and_resume(self) -> None:
        """Between steps, report the background subagents that have ended, and resume the rest."""
        runtime, state = self._runtime, self._log.state
        self._slot_freed.set()  # `task.parallel` may have been raised
        for number, job in state.subagents.items():
            task, key = msgspec.json.decode(job.origin.agent, type=Task), job.origin.key
            if (work := self._background.get(number)) and work.task.done():
                del self._background[number], runtime.jobs.live[number]
                await self._report_job(number, work.task, task)
            asking = any(request.call == key for request in state.approvals.values())
            if not (job.end or number in self._background or asking or self._children.must_stop()):
                self._background[number] = work = _BackgroundTask(self._run(key, key, task))
                runtime.jobs.attach(number, work, CallContext(runtime, key).output())

    async def _report_job(self, number: int, work: "asyncio.Task[e.RunEnded]", task: Task) -> None:
        jobs = self._runtime.jobs
        if work.cancelled():
            jobs.record_end(number, "was killed", b"", None)
        elif not self._children.is_paused(ended := work.result()):
            outcome = await self._merge_and_report(ended, task)
            how = "has finished" if outcome.status == "ok" else "has ended with a problem"
            how = "was stopped by the user" if outcome.status == "cancelled" else how
            room = self._runtime.output_budget
            jobs.record_end(number, how, outcome.text.encode(), outcome.text, room)

    async def steer(self, subagent: Delegated, prompt: Prompt) -> None:
        """Give a working subagent a person's message, which enters at its next step."""
        store, name = self._runtime.services.store, subagent.session
        if name in self._merging:
            raise RedeaError(f"{subagent.subagent} has finished, so it got no message.")
        if not await store.head(name):
            raise RedeaError(f"{subagent.subagent} has not begun yet. Send that again in a moment.")
        self._log.record(e.Controlled("steer", prompt.actor, child=name, name=subagent.subagent))
        await store.send(name, prompt, {})

    def stop_one(self, name: str, actor: str) -> None:
        """Stop a working subagent for a person. Its call or its job then reports that."""
        if name in self._merging or name not in self._log.state.working_subagents:
            raise RedeaError("The subagent has finished already.")
        self._record_stop(name, actor)
        if (run := self._runs.get(name)) and not run.cancelling():
            run.cancel()
        for request in list(self._log.state.approvals.values()):
            if request.relay and request.relay.session == name:
                self._log.record(e.ApprovalWithdrawn(request.seq))

    def _record_stop(self, name: str, actor: str) -> None:
        log = self._log
        if name not in log.ledger.stopped:
            subagent = next(x.subagent for x in log.state.delegations if x.session == name)
            log.record(e.SubagentStopped(name, subagent, log.state.working_subagents[name], actor))

    async def resume(self, subagent: Delegated, actor: str) -> None:
        """Between steps, have a stopped subagent go on in its copy, as a job."""
        log, name = self._log, subagent.session
        if not await self._runtime.services.store.head(name):
            raise RedeaError(f"{subagent.subagent} never began. Ask the model to start it again.")
        if name in log.state.working_subagents:
            raise RedeaError(f"{subagent.subagent} is still stopping. Try again in a moment.")
        task = msgspec.json.encode(Task(subagent.task or "Go on.", subagent.agent)).decode()
        number, key = self._runtime.jobs.next_number, log.ledger.stopped[name].key
        log.record(e.Learned((Backgrounded(number, f"task {subagent.task}", key, task),)))
        text = f"The user had subagent {subagent.subagent} go on, as job {number}."
        log.record(e.Notice(f"{text} Leave its task to it. You will be told its answer."))
        log.record(e.Controlled("resume", actor, child=name, name=subagent.subagent))
        self._merging.discard(name)

    async def stop(self, *, for_good: bool) -> None:
        """Stop the background subagents. The next run resumes them, unless this is for good."""
        await self.kill()
        if not for_good:
            return
        state, ledger = self._log.state, self._log.ledger
        plan = ledger.unfinished_changes
        for name in () if state.workflow else state.working_subagents:
            if not (name in ledger.merged or (plan and plan.source == name)):
                self._record_stop(name, "")
        for number in state.subagents:
            self._runtime.jobs.record_end(number, "was stopped by the user's interrupt", b"", "")
        for request in list(self._log.state.approvals.values()):
            if request.relay:
                self._log.record(e.ApprovalWithdrawn(request.seq))

    async def kill(self) -> None:
        """Interrupt the background subagents, and record nothing in our own log."""
        await asyncio.gather(*(work.kill() for work in self._background.values()))
        for number in self._background:
            self._runtime.jobs.live.pop(number, None)
        self._background.clear()


class _BackgroundTask:
    """A subagent behind the `Process` interface, so that the `job` tool can wait for or kill it."""

    def __init__(self, work: Coroutine[None, None, e.RunEnded]) -> None:
        self.task = asyncio.create_task(work)

    async def gone(self) -> Exit:
        await asyncio.wait([self.task])
        return Exit(0, ended_by="kill" if self.task.cancelled() else None)

    exited = gone

    async def write(self, data: bytes, *, close: bool = False) -> None:
        raise Refused("A subagent takes no input. Once it has answered, use `task` with its `id`.")

    async def signal(self, name: str) -> None:
        raise Refused("A subagent takes no signals. It can be killed.")

    async def kill(self) -> None:
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)
