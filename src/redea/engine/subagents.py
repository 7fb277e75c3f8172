"""The `task` tool. A subagent is an ordinary session, named after the call that began it, so
starting that call again only resumes it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine

import msgspec
from msgspec.structs import replace

from redea.config.declarations import TASK_PARALLEL, TASK_TOTAL
from redea.engine.agents import Agents
from redea.engine.bench import Bench
from redea.engine.call_context import CallContext
from redea.engine.job_events import record_end
from redea.engine.log import Log, own
from redea.engine.opening import Lineage, Options
from redea.errors import RedeaError, UsageError
from redea.inference.contract import Delta
from redea.journal.contract import StoreError
from redea.policy.settings import MODE
from redea.sandbox.contract import Exit
from redea.sandbox.settings import HIDE
from redea.session import events as e
from redea.session.commands import Prompt
from redea.session.effects import End
from redea.session.limits import exhausted
from redea.settings.declare import Settings
from redea.tools.contract import Action, Context, Outcome, Refused, Suspended
from redea.tools.session_tools import Task, task_tool


class Subagents:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._log = bench, bench.log
        self._agents = Agents(bench)
        self._slots = asyncio.Semaphore(bench.settings[TASK_PARALLEL])
        self._background: dict[int, _Background] = {}
        self.summary = self._agents.summary
        self.tool = task_tool(self._plan)

    def _name(self, key: str) -> str:
        return f"{self._log.session[:110]}.{key[:8]}"

    async def _plan(self, ctx: Context, task: Task) -> Action:
        try:
            self._agents.settings(task.agent)
        except UsageError as error:
            raise Refused(str(error)) from None
        name, children = self._name(ctx.key), self._log.ledger.children
        if name not in children and len(children) >= self._bench.settings[TASK_TOTAL]:
            raise Refused("This session has started all the subagents that task.total allows.")
        if name not in children:
            self._log.record(e.ChildSpent(name, 0, 0.0))

        async def in_the_foreground() -> Outcome:
            ended = await self._work(ctx.key, ctx.call, task)
            if self._is_paused(ended):
                raise Suspended
            return await self._report(ended, task)

        async def in_the_background() -> Outcome:
            async with self._options(ctx.key, task):
                pass  # this takes its view of the files as they are right now
            work = _Background(self._work(ctx.key, ctx.key, task))
            job = ctx.jobs.adopt(work, ctx.output(), f"task {task.prompt[:200]}", ctx.key)
            self._background[job.job] = work
            text = f"The subagent works as job {job.job}. You will be told its answer."
            return Outcome(text, facts=(replace(job, agent=msgspec.json.encode(task).decode()),))

        # Its calls are judged one by one, under the same rules.
        return Action(in_the_background if task.background else in_the_foreground, harmless=True)

    def _exhausted(self) -> End | None:
        bench, log = self._bench, self._log
        spent = exhausted(log.state, log.ledger, bench.settings, bench.services.now())
        return spent or (bench.options.lineage.exhausted() if bench.options.lineage else None)

    def _is_paused(self, ended: e.RunEnded) -> bool:
        return ended.outcome == "waiting" or (ended.outcome == "limit" and bool(self._exhausted()))

    def _writes(self, task: Task) -> bool:
        return self._bench.coding and self._agents.settings(task.agent)[MODE] != "read-only"

    @contextlib.asynccontextmanager
    async def _options(
        self, key: str, task: Task, child: Log | None = None
    ) -> AsyncIterator[Options]:
        bench, kin = self._bench, self._bench.options.lineage
        view, views = bench.view, kin.views if kin else None
        async with contextlib.AsyncExitStack() as stack:
            if self._writes(task):
                from redea.engine.child_files import view_for, views_of

                view = await stack.enter_async_context(view_for(bench, self._name(key), child))
                views = views_of(bench)
            settings, workspace = (
                self._agents.settings(task.agent),
                view.path if view else bench.workspace,
            )
            if workspace != bench.workspace:  # what is hidden in the parent is hidden in the copy
                moved = (path.replace(f"{bench.workspace}/", "", 1) for path in settings[HIDE])
                settings = Settings({**settings.values, HIDE.key: (*settings[HIDE], *moved)})
            lineage = Lineage(
                self._log.session,
                key,
                kin.root_nonce if kin else self._log.state.nonce,
                bench.project,
                settings,
                lambda: bench.grants,
                self._log.state.extensions,
                self._exhausted,
                view,
                views,
            )
            given = bench.options
            yield Options(
                workspace,
                tools=given.tools,
                lineage=lineage,
                mcp_servers=given.mcp_servers,
                ceiling=given.ceiling,
            )

    async def _work(self, key: str, call: str, task: Task) -> e.RunEnded:
        from redea.engine.controller import Controller

        services, name = self._bench.services, self._name(key)
        link = _Link(self._log, name, call)
        await self._log.commit()
        async with self._slots, link.committing(), own(services, name, link) as child:
            link.child = child
            link.report()
            if (ended := child.state.ended) and ended.outcome == "done":
                return ended
            first = None if child.ledger.seq else Prompt(task.prompt, id=key, actor="parent")
            try:
                async with (
                    self._options(key, task, child) as options,
                    contextlib.aclosing(Controller(services, child, options)) as driver,
                ):
                    return await driver.run(first)
            except StoreError:
                raise
            except RedeaError as error:
                return e.RunEnded(name, "failed", str(error))

    async def _report(self, ended: e.RunEnded, task: Task) -> Outcome:
        if ended.outcome != "done":
            text = f"The subagent ended as {ended.outcome}, and nothing was merged.\n{ended.text}"
            return Outcome(text, "error")
        if not self._writes(task):
            return Outcome(ended.text)
        from redea.engine.child_files import merge_back

        merged, note = await merge_back(self._bench, ended.session)
        return Outcome(
            f"{ended.text}\n\n{note}" if note else ended.text, "ok" if merged else "error"
        )

    async def tend(self) -> None:
        """Between steps: deliver what background subagents have finished, and resume the rest."""
        bench, state = self._bench, self._log.state
        for number, job in state.subagents.items():
            task, key = msgspec.json.decode(job.origin.agent, type=Task), job.origin.key
            if (work := self._background.get(number)) and work.task.done():
                del self._background[number], bench.jobs.live[number]
                if work.task.cancelled():
                    record_end(bench, number, "was killed", b"", None)
                elif not self._is_paused(ended := work.task.result()):
                    outcome = await self._report(ended, task)
                    how = "has finished" if outcome.status == "ok" else "has failed"
                    record_end(
                        bench, number, how, outcome.text.encode(), outcome.text, bench.budget
                    )
            asking = any(request.call == key for request in state.approvals.values())
            if not (job.end or number in self._background or asking or self._exhausted()):
                self._background[number] = work = _Background(self._work(key, key, task))
                bench.jobs.attach(number, work, CallContext(bench, key).output())

    async def halt(self, *, for_good: bool) -> None:
        """Stop the background subagents. The next run resumes them, unless this is for good."""
        await self.close()
        for number in self._log.state.subagents if for_good else ():
            record_end(self._bench, number, "was stopped by the user's interrupt", b"", "")
        for request in list(self._log.state.approvals.values()) if for_good else ():
            if request.relay:
                self._log.record(e.ApprovalWithdrawn(request.seq))

    async def close(self) -> None:
        await asyncio.gather(*(work.kill() for work in self._background.values()))
        for number in self._background:
            self._bench.jobs.live.pop(number, None)
        self._background.clear()


class _Background:
    """A subagent as the `job` tool sees it."""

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


class _Link:
    """Shows the parent what its child spends, asks and does."""

    def __init__(self, parent: Log, name: str, call: str) -> None:
        self._parent, self._name, self._call = parent, name, call
        self.child: Log | None = None
        self._urgent = asyncio.Event()

    @contextlib.asynccontextmanager
    async def committing(self) -> AsyncIterator[None]:
        """The parent may be idle for long, and a question or an outside effect cannot wait."""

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

    def _tell(self, event: e.Event) -> None:
        self._parent.record(event)
        self._urgent.set()

    def event(self, event: e.Event) -> None:
        self.report()
        if isinstance(event, e.ToolStarted):
            self._parent.observer.delta(Delta("status", f"subagent: {event.summary}", self._call))
        if isinstance(event, e.ToolStarted) and (event.outside or event.git):
            self._tell(e.ChildActed(self._name, f"`{event.summary}`"))
        elif isinstance(event, e.Connection | e.ChildActed):
            self._tell(event)

    def delta(self, delta: Delta) -> None:
        if delta.kind == "status":
            self._parent.observer.delta(replace(delta, call=self._call))

    def report(self) -> None:
        parent, child = self._parent, self.child
        assert child is not None
        spent = child.ledger.spent.steps, child.ledger.spent.cost
        if parent.ledger.children.get(self._name) != spent:
            parent.record(e.ChildSpent(self._name, *spent))
        pending = child.state.approvals
        for request in pending.values():
            if (relay := e.Relay(self._name, request.seq)) not in parent.ledger.relayed:
                summary = f"subagent: {request.summary.removeprefix('subagent: ')}"
                self._tell(replace(request, call=self._call, summary=summary, relay=relay))
        for request in list(parent.state.approvals.values()):
            relay = request.relay or e.Relay("", 0)
            if relay.session == self._name and relay.request not in pending:
                self._tell(e.ApprovalWithdrawn(request.seq))
