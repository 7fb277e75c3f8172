"""Runs the `task` tool. A subagent is an ordinary session with a driver of its own.

It is named after the call that started it, so running that call again after a crash only resumes
it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from functools import cached_property, partial

import msgspec
from msgspec.structs import replace

from redea.config.agents import agent_settings, describe_agents
from redea.config.declarations import TASK_PARALLEL, TASK_TOTAL
from redea.config.loading import Configuration
from redea.config.options import Options
from redea.engine.calls import CallContext
from redea.engine.held import screen_merge
from redea.engine.log import Log, acquire_log
from redea.engine.runtime import Parent, Runtime
from redea.engine.services import Services
from redea.engine.workspaces import InPlace, OwnCopy, Receiver, Workspace
from redea.errors import RedeaError, UsageError
from redea.inference.contract import Delta
from redea.journal.contract import StoreError
from redea.policy.settings import MODE
from redea.project.agent_files import AgentFile, find_agents
from redea.sandbox.contract import Exit
from redea.session import events as e
from redea.session.commands import Prompt
from redea.session.effects import End
from redea.session.limits import exhausted
from redea.settings.declare import Settings
from redea.tools.contract import Action, Context, Outcome, Refused, Suspended
from redea.tools.session_tools import Task, task_tool
from redea.views.transcript import changed_checks_warning

RunChild = Callable[
    [Services, Log, Options, Workspace, Parent, Prompt | None], Awaitable[e.RunEnded]
]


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


class Subagents:
    """Starts, resumes and merges the subagents of one session."""

    def __init__(self, runtime: Runtime, run_child: RunChild) -> None:
        self._runtime, self._log, self._run_child = runtime, runtime.log, run_child
        self._working = 0
        self._slot_freed = asyncio.Event()
        self._background: dict[int, _BackgroundTask] = {}  # by job number
        self.tool = task_tool(self._plan)

    @cached_property
    def _agent_files(self) -> dict[str, AgentFile]:
        paths = self._runtime.services.paths
        return find_agents(self._runtime.files.project, paths.home, paths.config)

    def describe(self) -> str:
        """The named agents, for the model."""
        return describe_agents(self._runtime.settings, self._agent_files)

    def warnings(self) -> list[str]:
        """For the user, why each agent that cannot be used cannot."""
        return [file.flaw for file in self._agent_files.values() if file.flaw]

    def _settings_for(self, task: Task) -> Settings:
        parent = self._runtime.settings.replaced({MODE.key: self._runtime.mode})
        return agent_settings(task.agent, parent, self._agent_files, self._runtime.tool_names)

    def _session_name(self, key: str) -> str:
        return f"{self._log.session[:110]}.{key[:8]}"

    async def _plan(self, ctx: Context, task: Task) -> Action:
        try:
            self._settings_for(task)
        except UsageError as error:
            raise Refused(str(error)) from None
        name, children = self._session_name(ctx.key), self._log.ledger.children
        if name not in children:
            if len(children) >= ctx.settings[TASK_TOTAL]:
                raise Refused("This session has started all the subagents that task.total allows.")
            self._log.record(e.ChildSpent(name, 0, 0.0))
        run = self._run_in_background if task.background else self._run_in_foreground
        # Starting one needs no approval, since each of its calls is judged under the same rules.
        return Action(partial(run, ctx, task), harmless=True)

    async def _run_in_foreground(self, ctx: Context, task: Task) -> Outcome:
        ended = await self._run(ctx.key, ctx.call, task)
        if self._is_paused(ended):
            raise Suspended
        outcome = await self._merge_and_report(ended, task)
        return _for_workflow(ctx, outcome) if self._log.state.workflow else outcome

    async def _run_in_background(self, ctx: Context, task: Task) -> Outcome:
        workspace = await self._workspace(self._session_name(ctx.key), task)
        if isinstance(workspace, OwnCopy):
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
        probe = await runtime.sandbox.probe()
        return OwnCopy(
            runtime.services, name, runtime.files, runtime.recording, runtime.settings, probe
        )

    async def _run(self, key: str, call: str, task: Task) -> e.RunEnded:
        """Start or resume a subagent, and wait until its run ends."""
        runtime, name = self._runtime, self._session_name(key)
        reporter = _ChildReporter(self._log, name, call)
        await self._log.commit()
        async with (
            self._slot(),
            reporter.committing(),
            acquire_log(runtime.services, name, reporter) as log,
        ):
            reporter.follow(log)
            if (ended := log.state.ended) and ended.outcome == "done":
                return ended
            prompt = None if log.ledger.seq else Prompt(task.prompt, id=key, actor="parent")
            try:
                workspace, options = await self._workspace(name, task), self._options(task)
                parent = self._as_parent(key)
                writes = isinstance(workspace, OwnCopy)
                async with runtime.recording.sharing_git() if writes else contextlib.nullcontext():
                    return await self._run_child(
                        runtime.services, log, options, workspace, parent, prompt
                    )
            except StoreError:
                raise
            except RedeaError as error:
                return e.RunEnded(name, "failed", str(error))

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

    def _options(self, task: Task) -> Options:
        ours, settings = self._runtime.options, self._settings_for(task)
        return Options(
            tools=ours.tools,
            mcp_servers=ours.mcp_servers,
            hostile_project=ours.hostile_project,
            configure=lambda state, layers: Configuration(settings),
        )

    def _as_parent(self, key: str) -> Parent:
        runtime, state = self._runtime, self._log.state
        root_nonce = runtime.parent.root_nonce if runtime.parent else state.nonce
        grants, loaded = runtime.permissions.grants, runtime.plugins.provided
        return Parent(
            self._log.session, key, root_nonce, loaded, grants, self._exhausted, runtime.secrets
        )

    def _exhausted(self) -> End | None:
        """How a subagent must stop if our budget, or that of a session above us, is used up."""
        runtime, log = self._runtime, self._log
        spent = exhausted(log.state, log.ledger, runtime.settings, runtime.services.now())
        return spent or (runtime.parent.exhausted() if runtime.parent else None)

    def _is_paused(self, ended: e.RunEnded) -> bool:
        """Whether it can go on later, after an approval or with a larger budget."""
        return ended.outcome == "waiting" or (ended.outcome == "limit" and bool(self._exhausted()))

    async def _merge_and_report(self, ended: e.RunEnded, task: Task) -> Outcome:
        if ended.outcome != "done":
            text = f"The subagent ended as {ended.outcome}, and nothing was merged.\n{ended.text}"
            return Outcome(text, "error")
        workspace, runtime = await self._workspace(ended.session, task), self._runtime
        screen = partial(screen_merge, runtime)
        receiver = Receiver(runtime.recording, runtime.sandbox, screen, runtime.open_reader)
        merge = await workspace.merge(runtime.services.store, ended.session, receiver)
        text = "\n\n".join(filter(None, [ended.text, changed_checks_warning(ended), merge.report]))
        return Outcome(text, "ok" if merge.is_complete else "error", value_length=len(ended.text))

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
            if not (job.end or number in self._background or asking or self._exhausted()):
                self._background[number] = work = _BackgroundTask(self._run(key, key, task))
                runtime.jobs.attach(number, work, CallContext(runtime, key).output())

    async def _report_job(self, number: int, work: "asyncio.Task[e.RunEnded]", task: Task) -> None:
        jobs = self._runtime.jobs
        if work.cancelled():
            jobs.record_end(number, "was killed", b"", None)
        elif not self._is_paused(ended := work.result()):
            outcome = await self._merge_and_report(ended, task)
            how = "has finished" if outcome.status == "ok" else "has failed"
            room = self._runtime.output_budget
            jobs.record_end(number, how, outcome.text.encode(), outcome.text, room)

    async def stop(self, *, for_good: bool) -> None:
        """Stop the background subagents. The next run resumes them, unless this is for good."""
        await self.kill()
        if not for_good:
            return
        for number in self._log.state.subagents:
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
        raise Refused("A subagent takes no input.")

    async def kill(self) -> None:
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)


class _ChildReporter:
    """Observes a subagent, and records in its parent what it spends, asks and does outside."""

    def __init__(self, parent: Log, name: str, call: str) -> None:
        self._parent, self._name, self._call = parent, name, call
        self._child: Log
        self._urgent = asyncio.Event()

    def follow(self, child: Log) -> None:
        self._child = child
        self._update_parent()

    @contextlib.asynccontextmanager
    async def committing(self) -> AsyncIterator[None]:
        """Commit the parent's log at each question or outside effect, as it may be idle."""

        async def commit() -> None:
            with contextlib.suppress(StoreError):  # the parent's driver meets it too
                while await self._urgent.wait():
                    self._urgent.clear()
                    await self._parent.commit()

        task = asyncio.create_task(commit())
        try:
            yield
        finally:
            task.cancel()

    def event(self, event: e.Event) -> None:
        self._update_parent()
        if isinstance(event, e.ToolStarted):
            self._parent.observer.delta(Delta("status", f"subagent: {event.summary}", self._call))
            if event.outside:
                self._record(e.ChildActed(self._name, f"`{event.summary}`"))
        elif isinstance(event, e.Connection | e.ChildActed | e.SafetyStop):
            self._record(event)

    def delta(self, delta: Delta) -> None:
        if delta.kind == "status":
            self._parent.observer.delta(replace(delta, call=self._call))

    def _record(self, event: e.Event) -> None:
        self._parent.record(event)
        self._urgent.set()

    def _update_parent(self) -> None:
        """Copy the child's totals and its waiting requests to the parent."""
        parent, child = self._parent, self._child
        spent = child.ledger.spent.steps, child.ledger.spent.cost
        if parent.ledger.children.get(self._name) != spent:
            parent.record(e.ChildSpent(self._name, *spent))
        for request in child.state.approvals.values():
            if (relay := e.Relay(self._name, request.seq)) not in parent.ledger.relayed:
                summary = request.summary if request.relay else f"subagent: {request.summary}"
                self._record(replace(request, call=self._call, summary=summary, relay=relay))
        for request in list(parent.state.approvals.values()):
            is_ours = request.relay and request.relay.session == self._name
            if request.relay and is_ours and request.relay.request not in child.state.approvals:
                self._record(e.ApprovalWithdrawn(request.seq))
