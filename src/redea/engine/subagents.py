"""Runs the `task` tool. A subagent is an ordinary session with a driver of its own.

It is named after the call that started it, so running that call again after a crash only resumes
it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from functools import cached_property, partial

import msgspec
from msgspec.structs import replace

from redea.config.agents import agent_settings, describe_agents
from redea.config.declarations import TASK_PARALLEL, TASK_TOTAL
from redea.engine.calls import CallContext
from redea.engine.children import Children, ChildReporter, child_copy
from redea.engine.commits import can_travel
from redea.engine.copies import ChildCopy
from redea.engine.held import holding_receiver
from redea.engine.history.changes import in_copy
from redea.engine.log import load
from redea.engine.merging import Work
from redea.engine.runtime import Runtime
from redea.engine.workspaces import InPlace, Workspace
from redea.errors import RedeaError, UsageError
from redea.policy.settings import MODE
from redea.project.agent_files import AgentFile, find_agents
from redea.sandbox.contract import Exit
from redea.session import events as e
from redea.session.commands import Prompt
from redea.settings.declare import Settings
from redea.tools.contract import Action, Context, Outcome, Refused, Suspended
from redea.tools.session_tools import Task, task_tool
from redea.views.merges import merge_for_model
from redea.views.transcript import changed_checks_warning
from redea.workspace.contract import restorable
from redea.workspace.copies.locks import CopyError
from redea.workspace.patch import patch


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

    def __init__(self, runtime: Runtime, children: Children) -> None:
        self._runtime, self._log, self._children = runtime, runtime.log, children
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
        if self._children.is_paused(ended):
            raise Suspended
        outcome = await self._merge_and_report(ended, task)
        return _for_workflow(ctx, outcome) if self._log.state.workflow else outcome

    async def _run_in_background(self, ctx: Context, task: Task) -> Outcome:
        workspace = await self._workspace(self._session_name(ctx.key), task)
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
        """Start or resume a subagent, and wait until its run ends."""
        name, prompt = self._session_name(key), Prompt(task.prompt, id=key, actor="parent")

        async def configure() -> tuple[Settings, Workspace]:
            return self._settings_for(task), await self._workspace(name, task)

        async with self._slot():
            reporter = ChildReporter(self._log, name, call, "subagent")
            return await self._children.run(reporter, key, prompt, configure)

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
        if ended.outcome != "done":
            text = f"The subagent ended as {ended.outcome}, and nothing was merged.\n{ended.text}"
            return Outcome(text, "error")
        parts, is_complete = [ended.text, changed_checks_warning(ended)], True
        if isinstance(copy := await self._workspace(ended.session, task), ChildCopy):
            report, is_complete = await self._merge(ended.session, copy)
            parts.append(report)
        text = "\n\n".join(filter(None, parts))
        return Outcome(text, "ok" if is_complete else "error", value_length=len(ended.text))

    async def _merge(self, name: str, copy: ChildCopy) -> tuple[str, bool]:
        """Merge a subagent's work. Returns the report for the model, and whether all went well."""
        store, receiver = self._runtime.services.store, holding_receiver(self._runtime)
        happened = await in_copy(store, name, (await load(store, name)).ledger, 0)
        report, git_left = await copy.merge(
            work := await Work.of(name, happened, receiver), receiver
        )
        notes = [f"[{note}]" for note in merge_for_model(report)]
        if any(map(can_travel, git_left)):
            notes.append("[Its copy is kept, since it has commits that could not be brought.]")
        else:
            with contextlib.suppress(CopyError):  # the user is looking at it; `gc` removes it
                await copy.discard()
        diff = (await patch(filter(restorable, work.changes), store)).decode(errors="replace")
        return "\n".join([*notes, diff]) if notes else "", report.is_complete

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
