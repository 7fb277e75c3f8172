"""The loop that runs a session: ask `decide` for the next effect, carry it out, and repeat.

Each effect appends events to the log, which folds them into the state that `decide` reads next.
After a crash the same loop simply starts on the stored state.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, assert_never

from msgspec.structs import replace

from redea import __version__
from redea.config.declarations import ATTENDED, GRACE
from redea.config.options import Options
from redea.directors.builtin import PLAN
from redea.engine.calls import execute_calls
from redea.engine.children.attempts import AttemptRunner
from redea.engine.children.running import Children
from redea.engine.children.subagents import Subagents
from redea.engine.compaction import Compactor
from redea.engine.delivery import push_work
from redea.engine.directing import DirectorStack
from redea.engine.epochs import update_epoch
from redea.engine.held import settle_held_changes
from redea.engine.history.rewind import plan_rewind, rewind
from redea.engine.hooks import Hooks
from redea.engine.inbox import Inbox
from redea.engine.log import Log
from redea.engine.messages import check_message
from redea.engine.model_request import RequestBuilder, request_reply
from redea.engine.recovery import cancel_open_calls, reconcile_unknown, recover
from redea.engine.results import conclude
from redea.engine.runtime import Parent, Runtime
from redea.engine.services import Services
from redea.engine.setup_command import needs_setup, run_setup
from redea.engine.user_commands import run_user_command
from redea.engine.workflows.runner import WorkflowRunner
from redea.engine.workspaces.places import Workspace
from redea.errors import EnvironmentFault, RedeaError, UsageError
from redea.inference.contract import Delta
from redea.journal.contract import StoreError
from redea.redaction.marks import ANY_ORIGIN
from redea.session import effects as fx
from redea.session import events as e
from redea.session.commands import Compact, Prompt, Resume, Set, Slash, UserCommand
from redea.session.decide import decide, safety_stop
from redea.session.limits import out_of_time, time_left
from redea.session.messages import Said, Text
from redea.session.retries import put_off
from redea.session.schedule import implied_resume
from redea.text import duration, one_line
from redea.views.rewinds import Preview, RewindRequest

_SHORT_TIMER = 10.0  # seconds of waiting that are not worth ending the run for
_SHORTEST_DEADLINE_WAIT = 0.05  # seconds

_Work = Callable[[], Coroutine[Any, Any, fx.End | None]]


@contextlib.asynccontextmanager
async def open_driver(
    services: Services,
    log: Log,
    options: Options,
    workspace: Workspace,
    parent: Parent | None = None,
) -> AsyncIterator["Driver"]:
    """Open a session's files and build its runtime.

    Raises, with nothing recorded, if the settings are bad or the session needs another program.
    """
    _check_can_resume_here(log, options, parent)
    async with workspace.open(log) as files:
        if files.scratch:
            paths = replace(services.paths, scratch=files.scratch, shared_packages=files.packages)
            services = replace(services, paths=paths)
        driver = Driver(Runtime(services, log, options, files, parent))
        async with contextlib.aclosing(driver):
            yield driver


async def _run_child(
    services: Services,
    log: Log,
    options: Options,
    workspace: Workspace,
    parent: Parent,
    prompt: Prompt | None,
) -> e.RunEnded:
    """Run a subagent or an attempt, which is a session like any other."""
    async with open_driver(services, log, options, workspace, parent) as driver:
        await driver.begin(prompt)
        return await driver.run()


class Driver:
    """Runs one session, which this process owns. It can make any number of runs."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.log = runtime, runtime.log
        self._now = runtime.services.now
        self._runner = _EffectRunner(runtime)
        self._requests = RequestBuilder(self.log.get_blob)
        self._directors = DirectorStack(runtime)
        children = Children(runtime, _run_child)
        self._subagents = Subagents(runtime, children)
        self._inbox = Inbox(runtime, self._subagents, self.interrupt)
        self._attempts = AttemptRunner(runtime, children)
        workflow = runtime.options.workflow
        self._workflow = WorkflowRunner(workflow, runtime) if workflow else None
        self._prepared_mode: str | None = None  # None until `prepare`, and after a rewind
        self._is_shutting_down = False
        self._has_run_start_hooks = False

    # A run

    async def begin(
        self,
        prompt: Prompt | None = None,
        blobs: Mapping[str, bytes] = {},
        history: Sequence[Said] = (),
    ) -> None:
        """Record the start of a run, and of the session if it is new. `run` must follow.

        A new session's prompt is recorded at once, after its `history`. An existing session's goes
        through the inbox.
        """
        log, runtime, is_new = self.log, self.runtime, self.log.ledger.seq == 0
        await self._start_parts()
        if is_new:
            log.record(self._session_started())
        elif prompt:
            await self._queue_prompt(prompt, blobs)
        self._inbox.claim_prompts(waiting := await log.inbox())
        resumes = [command for command in waiting if isinstance(command, Resume)]
        crashed_at = log.crashed_at() if log.state.running else None
        log.record(e.RunStarted(runtime.files.path, crashed_at, runtime.options.supervised))
        runtime.sync_settings()
        for resume in resumes:  # taken now, or a run that fails at once would be asked for again
            log.take(resume.id)
            if resume.values:
                await run_user_command(runtime, resume)
        # The prompt or workflow is in the first commit, so that no session exists without it.
        if is_new and runtime.options.workflow:
            log.record(e.Proposed(runtime.options.workflow.name))
        elif is_new and prompt:
            for data in blobs.values():
                log.put_blob(data)
            self._record_history(history)
            self._inbox.record_prompt(prompt)
        await log.commit()

    def _record_history(self, history: Sequence[Said]) -> None:
        for said in history:
            text = self.runtime.secrets.redactor_for(ANY_ORIGIN).text(said.text)
            if said.role == "user":
                self.log.record(e.UserMessage(text))
            else:
                self.log.record(e.AssistantMessage(text, (Text(text),), "", "", given=True))

    async def run(self) -> e.RunEnded:
        """Carry out effects until the run ends, and return its end. Cancelling this interrupts it.

        If a prompt is queued when the model is done, another run follows, and its end is returned.
        """
        async with self._inbox.listening():
            steps = asyncio.create_task(self._take_steps())
            try:
                return await asyncio.shield(steps)
            except asyncio.CancelledError:
                self.interrupt()
                await steps
                raise
            finally:
                self._runner.forced_end = None

    async def _take_steps(self) -> e.RunEnded:
        log, runtime = self.log, self.runtime
        try:
            await self._runner.run(self._set_up_run)
            while True:
                if (end := await self._next_effect()) is None:
                    continue
                if end.outcome != "done" or self._runner.forced_end:
                    break
                if prompt := await self._inbox.next_prompt():
                    log.record(await conclude(runtime, end))
                    log.record(e.RunStarted(runtime.files.path, None, runtime.options.supervised))
                    self._inbox.record_prompt(prompt)
                elif runtime.jobs.live and not runtime.options.keep_jobs:
                    # If they have changed files, the Directors must be asked again.
                    await runtime.end_jobs()
                else:
                    break
        except StoreError:  # the run stays open, and the next one recovers it as a crash
            raise
        except RedeaError as error:
            fault = error.fault if isinstance(error, EnvironmentFault) else None
            end = safety_stop(log.state) or fx.End("failed", str(error), cause=fault)
        if end.is_environment_fault and runtime.options.puts_off_faults:
            end = put_off(end, log.state, log.ledger, self._now())
        return await self._end_run(end)

    async def _next_effect(self) -> fx.End | None:
        """Take waiting commands, and then carry out one effect. Returns an `End` to end the run."""
        log, runtime, runner = self.log, self.runtime, self._runner
        runtime.woken.clear()
        if not runner.forced_end:
            if command := await self._inbox.apply_waiting():
                return await runner.run(partial(self._run_command, command))
            if self._needs_preparing:
                return await runner.run(self.prepare)
            if runtime.parent and runtime.parent.has_new_authority():
                return fx.PAUSED_FOR_SETTINGS
            if runtime.put_off_by_child:
                return runtime.put_off_by_child
            if needs_setup(runtime):
                return await runner.run(partial(run_setup, runtime))
            if log.state.held_answers and not log.state.crashed:
                return await runner.run(partial(settle_held_changes, runtime))
            if log.state.subagents and not log.state.crashed:
                await self._subagents.collect_and_resume()
            if not (log.state.open_calls or log.state.crashed):
                if not self._has_run_start_hooks:
                    return await runner.run(self._run_start_hooks)
                if unchecked := log.state.unchecked:
                    return await runner.run(partial(check_message, runtime, unchecked[0]))
        runtime.jobs.record_ended_unless_asked_for()
        effect = decide(log.state, log.ledger, runtime.settings, self._now())
        # Work that finished just as it was told to stop still counts as done.
        if runner.forced_end and not (isinstance(effect, fx.End) and effect.outcome == "done"):
            return runner.forced_end
        return await self._perform(effect)

    async def _perform(self, effect: fx.Effect) -> fx.End | None:
        runtime, run = self.runtime, self._runner.run
        match effect:
            case fx.End():
                return effect
            case fx.Record():
                self.log.record(effect.event)
                return None
            case fx.RequestReply():
                return await run(self._workflow.advance if self._workflow else self._ask_model)
            case fx.StartAttempts():
                return await run(self._attempts.start)
            case fx.RunAttempts():
                return await run(partial(self._attempts.run, effect.attempts))
            case fx.MergeAttempt():
                return await run(partial(self._attempts.merge, effect.attempt))
            case fx.Execute():
                return await run(partial(execute_calls, runtime, effect.calls))
            case fx.Recover():
                return await run(partial(recover, runtime))
            case fx.CompactHistory():
                return await run(self._compact)
            case fx.SwitchModel():
                runtime.models.current = effect.model
                return await run(self.prepare)
            case fx.ConsultDirector():
                return await run(partial(self._directors.on_stop, effect.index))
            case fx.Push():
                return await run(partial(push_work, runtime))
            case fx.Sleep() if runtime.options.puts_off_faults and self._is_far(effect.until):
                return fx.End("waiting", "", cause="outage")
            case fx.Sleep():
                return await self._runner.idle(
                    partial(self._count_down, effect.until), obeys_deadline=True
                )
            case fx.AwaitCommand():
                wait = partial(self._await_command, effect.job)
                return await self._runner.idle(wait, obeys_deadline=True)
            case fx.Wait():
                return await self._wait(effect.until)
            case _:
                assert_never(effect)

    def _is_far(self, moment: float) -> bool:
        return moment - self._now() >= _SHORT_TIMER

    async def _ask_model(self) -> fx.End | None:
        runtime = self.runtime
        if runtime.options.check_machine:
            runtime.options.check_machine()
        if runtime.parent and (spent := runtime.parent.must_stop()):
            return spent
        # If a Director has added something, `decide` must see that before the request is made.
        if not (await self._directors.before_request() or self.log.state.safety_stop):
            self._compactor().economise()
            tools = runtime.tools.by_name
            await request_reply(runtime.services, self.log, runtime.models, self._requests, tools)
        return None

    async def _run_start_hooks(self) -> None:
        self._has_run_start_hooks = True
        await Hooks(self.runtime).session_start(
            "resume" if self.log.ledger.spent.steps else "startup"
        )

    async def _compact(self, command: Compact | None = None) -> None:
        """Compact, between the hooks for that. They cannot stop what the window forces."""
        hooks, focus = Hooks(self.runtime), command.focus if command else None
        if objection := await hooks.before_compaction(focus):
            self.log.record(e.Alert(f"A hook objects to compacting: {objection}"))
        if command and objection:
            self.log.take(command.id)
            return
        await (self._compactor().run(command) if command else self._compactor().compact())
        await hooks.after_compaction(focus)

    def _compactor(self) -> Compactor:
        runtime = self.runtime
        return Compactor(runtime.services, self.log, runtime.settings, runtime.models)

    async def _end_run(self, end: fx.End) -> e.RunEnded:
        # A shutdown also ends as "interrupted", but leaves calls and subagents for the next run.
        log, runtime, by_user = self.log, self.runtime, end == fx.INTERRUPTED
        runtime.permissions.network.end_run()
        await self._subagents.stop(for_good=by_user)
        # Calls that a crash left open may have run, so they are not called cancelled. They wait for
        # the next run to recover them, as do a workflow's steps, which must keep their keys.
        if log.state.open_calls and not (log.state.crashed or log.state.workflow):
            await cancel_open_calls(runtime, by_user=by_user)
        if runtime.files.is_isolated and not log.ledger.manifest:
            await runtime.recording.scan_before_write()  # the user may work in the copy next
        elif not self._runner.forced_end and runtime.mode != "read-only":
            await runtime.recording.record_baseline_if_quick()
        if runtime.options.keep_jobs:  # `end_jobs` records the last changes to files too
            await runtime.recording.scan_if_watching()
        else:
            await runtime.end_jobs()
        if end.outcome == "limit":  # its text lists open calls, and some were just cancelled
            end = out_of_time(log.state, log.ledger, runtime.settings, self._now()) or end
        for message in log.state.unchecked if by_user else ():
            log.record(e.MessageChecked(message.seq, "The user interrupted its hooks."))
        if end.outcome == "failed" and log.state.failure:
            await Hooks(runtime).run_failed(end.text)
        elif end.outcome == "done" and runtime.settings[ATTENDED] and not runtime.parent:
            await Hooks(runtime).notify("idle_prompt", "redea is waiting for your input")
        ended = await conclude(runtime, end)
        await self._inbox.end_run()
        ended = log.record(ended)
        await log.commit()
        return ended

    # Getting ready

    async def _start_parts(self) -> None:
        """Start what is slow to start, so that it gets ready while the rest is set up."""
        runtime = self.runtime
        if not self._workflow:
            runtime.models.connect()
        # A sandbox that is about to be replaced by a read-only one is not worth starting.
        directors = runtime.options.directors
        will_be_read_only = runtime.settings[PLAN] or any(d.read_only for d in directors)
        if runtime.has_builtin_tools and not will_be_read_only:
            runtime.start_sandbox()
        await runtime.load_plugins()
        await runtime.secrets.search()

    def _session_started(self) -> e.SessionStarted:
        runtime, parent = self.runtime, self.runtime.parent
        origin = (parent.session, parent.call_key, parent.root_nonce) if parent else ()
        nonce = runtime.services.new_id()
        started = e.SessionStarted(
            self.log.session, runtime.files.path, nonce, __version__, *origin
        )
        return replace(started, copy_of=runtime.files.original if runtime.files.is_isolated else "")

    async def _queue_prompt(self, prompt: Prompt, blobs: Mapping[str, bytes]) -> None:
        """Put the prompt of a resumed run in the inbox, since open calls may have to come first."""
        # A flag such as --plan restricts this prompt, so it must be durable before the prompt is.
        if renewed := self._directors.requested_by_flags():
            self.runtime.sync_settings()
            self._directors.install(renewed)
            await self.log.commit()
        prompt = replace(
            prompt, text=self.runtime.secrets.redactor_for(ANY_ORIGIN).text(prompt.text)
        )
        store, session = self.runtime.services.store, self.log.session
        await store.send(session, prompt, blobs)
        # If a crash comes before the run's start, this tells the prompt from an interrupted one.
        if resume := implied_resume(self.log.state, prompt):
            await store.send(session, resume, {})

    async def _set_up_run(self) -> None:
        runtime = self.runtime
        await runtime.recording.finish_interrupted()
        runtime.models.current = runtime.models.chosen  # a fallback lasts for one run
        runtime.put_off_by_child = None
        await self.prepare()
        if needs_setup(runtime):  # before recording starts, so that its files are no change
            await run_setup(runtime)
        if self._workflow:
            await self._workflow.catch_up()
        await self._inbox.cancel_superseded_calls()
        await reconcile_unknown(runtime)
        if runtime.mode != "read-only":
            runtime.recording.start()

    @property
    def _needs_preparing(self) -> bool:
        return self._prepared_mode != self.runtime.mode or self.runtime.folder_was_replaced

    async def prepare(self) -> None:
        """Bring the runtime, the Directors and the epoch in line with the recorded settings."""
        runtime, self._prepared_mode = self.runtime, None
        runtime.sync_settings()
        if self._workflow:
            self._workflow.refuse_late_checks()
        await runtime.load_plugins()
        runtime.record_extensions()
        self._directors.install()  # which can change the mode, and so comes before the sandbox
        await runtime.refresh()
        await update_epoch(runtime, self._subagents)
        self._prepared_mode = runtime.mode

    async def _run_command(self, command: UserCommand | Set) -> None:
        if isinstance(command, Set):
            await self._change_settings(command)
            return
        if self._needs_preparing:
            await self.prepare()
        if isinstance(command, Compact) and not command.undo:
            await self._compact(command)
        else:
            await run_user_command(self.runtime, command)

    async def _change_settings(self, command: Set) -> None:
        """Put a change of settings into effect, or take it back if the session cannot run so."""
        # If the session cannot run as it is, the change may be part of the remedy, and so it stays.
        could_run = not (self._needs_preparing and await self._preparation_error())
        before = self.runtime.configuration
        await run_user_command(self.runtime, command)
        if (error := await self._preparation_error()) and could_run:
            self.runtime.restore_settings(before)
            await self.prepare()
        if error:
            self.log.record(e.Alert(f"{error} The change was taken back." if could_run else error))

    async def _preparation_error(self) -> str:
        """Call `prepare`, and return why it failed, if it did."""
        try:
            await self.prepare()
        except StoreError:
            raise
        except RedeaError as error:
            return str(error)
        return ""

    # Waiting

    async def _wait(self, until: float | None) -> fx.End | None:
        """Wait for a subagent, a person or a timer; or end the run as `waiting`.

        The run waits if a subagent is working, someone attends it, or the timer is short. For an
        approval it also waits `approval_wait` seconds, which a server sets.
        """
        runtime, state, idle = self.runtime, self.log.state, self._runner.idle
        left = None if until is None else max(until - self._now(), 0.001)
        subagent_works = any(number in runtime.jobs.live for number in state.subagents)
        if subagent_works or runtime.settings[ATTENDED] or (left and left < _SHORT_TIMER):
            return await idle(partial(self._sleep, left), obeys_deadline=subagent_works)
        wait = runtime.options.approval_wait
        remaining = self.log.ledger.time + wait - self._now()
        if wait and state.approvals and remaining > 0:
            return await idle(
                partial(self._sleep, min(remaining, left or remaining)), obeys_deadline=False
            )
        if asked := "; ".join(request.summary for request in state.approvals.values()):
            return fx.End("waiting", f"Waiting for approval: {asked}", until)
        if left is None:
            raise RedeaError("A subagent cannot go on. `redea sessions --all` lists it.")
        return fx.End("waiting", f"Waiting for a timer, due in {duration(left)}.", until)

    async def _await_command(self, number: int) -> None:
        """Wait until a job's command has ended, or something else needs the driver."""
        command = one_line(self.log.state.jobs[number].origin.command, 200)
        self.log.observer.delta(Delta("status", f"Waiting for job {number}: {command}"))
        async with asyncio.TaskGroup() as group:
            finishing = group.create_task(self.runtime.jobs.finish(number))
            finishing.add_done_callback(lambda _: self.runtime.woken.set())
            await self._sleep(None)
            finishing.cancel()
        await self.runtime.recording.scan_if_watching()

    async def _count_down(self, until: float) -> None:
        while (left := until - self._now()) > 0 and not self.runtime.woken.is_set():
            self.log.observer.delta(Delta("status", f"Retrying in {duration(math.ceil(left))}"))
            await self._sleep(min(left, 1))

    async def _sleep(self, seconds: float | None) -> None:
        """Sleep until a command arrives, a job ends, or this time has passed."""
        runtime = self.runtime
        with contextlib.ExitStack() as stack:
            if not runtime.jobs.live:
                stack.enter_context(runtime.services.store.idle(self.log.lease))
            stack.enter_context(contextlib.suppress(TimeoutError))
            async with asyncio.timeout(seconds and max(seconds, 0.001)):
                await runtime.woken.wait()

    # Called from outside a run, or beside it

    def interrupt(self, end: fx.End = fx.INTERRUPTED) -> None:
        """Cancel the running effect, and end the run."""
        self._runner.interrupt(end)

    def shut_down(self, grace: float | None, end: fx.End) -> None:
        """Start no new effect, and give the running one `grace` seconds. None is `run.grace`."""
        self._is_shutting_down = True
        self._runner.shut_down(self.runtime.settings[GRACE] if grace is None else grace, end)

    async def process_inbox(self) -> None:
        """Between runs, carry out the commands that need no run."""
        self.runtime.jobs.record_ended()
        while command := await self._inbox.apply_waiting(prompts=False):
            if self._is_shutting_down:
                break
            self._runner.forced_end = None  # an interrupt stops only the command that it met
            async with self._inbox.listening():
                await self._runner.run(partial(self._run_command, command), obeys_deadline=False)
            self.log.take(command.id)  # even if it was interrupted
            if isinstance(command, Slash):  # it may have made a prompt, which comes next
                break
        self._runner.forced_end = None
        await self.log.commit()

    async def rewind(self, request: RewindRequest, *, preview: bool) -> Preview:
        """Between runs, go back to an earlier event, or only say what that would do."""
        log, store = self.log, self.runtime.services.store
        jobs, recording = self.runtime.jobs, self.runtime.recording
        jobs.record_ended()
        await recording.scan_if_watching()
        found = await plan_rewind(store, log, recording, request)
        if preview:
            return found
        if not (found.conflicts or request.only):  # later jobs go first, so they write no more
            later = [number for number in jobs.live if log.state.jobs[number].seq > found.to]
            await asyncio.gather(*(jobs.live[number].kill() for number in later))
            jobs.record_ended("was killed by a rewind")
            await recording.scan_if_watching()
        self._prepared_mode = None
        return await rewind(store, log, recording, request)

    async def aclose(self) -> None:
        try:
            if self.runtime.jobs.live and not self.log.state.running:
                await self.runtime.end_jobs("was killed when the session was closed")
                await self.log.commit()
            if self._has_run_start_hooks and not self.log.state.running:
                await Hooks(self.runtime).session_end()
        finally:
            if self._workflow:
                self._workflow.close()
            await self._subagents.kill()
            await self.runtime.close()


class _EffectRunner:
    """Runs one effect at a time, and cancels it for an interrupt, a shutdown or the deadline."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # How the run must end. Once it is set, no effect starts.
        self.forced_end: fx.End | None = None
        self._task: asyncio.Task[fx.End | None] | None = None
        self._is_idle = False  # the task only waits, so a shutdown need not let it finish

    async def run(self, work: _Work, *, obeys_deadline: bool = True) -> fx.End | None:
        """Run `work`, unless the run must end. The session's deadline can cancel it."""
        if self.forced_end:
            return None
        self._task = task = asyncio.create_task(work())
        if obeys_deadline:
            await self._cancel_at_deadline(task)
        await asyncio.wait([task])
        self._task = None
        return None if task.cancelled() else task.result()

    async def _cancel_at_deadline(self, task: asyncio.Task[fx.End | None]) -> None:
        """Wait until the task ends, or cancel it when the session's time is up."""
        log, settings, now = self._runtime.log, self._runtime.settings, self._runtime.services.now
        left = time_left(log.ledger, settings, now()) or 0
        # There is no deadline; or it has passed, and `decide` allows only work such as recovery.
        if left <= 0:
            return
        while left > 0 and not task.done():  # more than once if it has waited for a person
            await asyncio.wait([task], timeout=max(left, _SHORTEST_DEADLINE_WAIT))
            left = time_left(log.ledger, settings, now()) or 0
        if not task.done():
            self.forced_end = self.forced_end or out_of_time(log.state, log.ledger, settings, now())
            self._cancel()

    async def idle(self, wait: _Work, *, obeys_deadline: bool) -> fx.End | None:
        """Commit, so that watchers see what is waited for, and then run `wait`."""
        self._is_idle = True
        try:
            await self._runtime.log.commit()
            return await self.run(wait, obeys_deadline=obeys_deadline)
        finally:
            self._is_idle = False

    def interrupt(self, end: fx.End) -> None:
        self.forced_end = end
        self._cancel()

    def shut_down(self, grace: float, end: fx.End) -> None:
        self.forced_end = self.forced_end or end
        asyncio.get_running_loop().call_later(0 if self._is_idle else grace, self._cancel)

    def _cancel(self) -> None:
        # A second cancellation would cut the first one's clean-up short.
        if self.forced_end and self._task and not self._task.cancelling():
            self._task.cancel()


def _check_can_resume_here(log: Log, options: Options, parent: Parent | None) -> None:
    """Refuse a session that needs a parent, a workflow or tools that this process lacks."""
    state, session = log.state, log.session
    if state.parent_session and not parent:
        what = "an attempt" if state.is_attempt else "a subagent"
        raise UsageError(f"{session} is {what}. Resume its parent, {state.parent_session}.")
    if log.ledger.seq and state.workflow != (options.workflow.name if options.workflow else ""):
        what = f"the workflow `{state.workflow}`" if state.workflow else "no workflow"
        raise UsageError(
            f"Session {session} runs {what}. Resume it from the program that began it."
        )
    given = {tool.spec.name for tool in options.tools}
    needed = state.epoch.functions if state.epoch else ()
    if missing := [name for name in needed if name not in given]:
        raise UsageError(
            f"Session {session} uses these tools of the program that began it: "
            f"{', '.join(missing)}. Resume it from there, with those tools."
        )
