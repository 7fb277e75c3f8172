"""Makes a `Tool` of a user's function. This is the session's side of a call, for either runner."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from redea.errors import RedeaError, UsageError
from redea.extensions import messages as m
from redea.extensions.declare import (
    Callee,
    Declaration,
    UserFunction,
    declaration_of,
    refuse_while_loading,
)
from redea.extensions.leaks import is_looking_for_leaks, report_leaks
from redea.extensions.remote import run_in_sandbox
from redea.extensions.runners import Listener, Runner, ThreadRunner, WorkerCrashed
from redea.extensions.settings import EXT
from redea.extensions.values import JsonType, from_json
from redea.sandbox.contract import Exit
from redea.session.changes import Fact, Stored, digest_of
from redea.session.messages import Json, map_json
from redea.tools.contract import Action, Context, Outcome, Refused, Tool
from redea.tools.processes import Output

_LIBRARY_SCOPE = "functions"  # all functions that are passed to the library share one `ctx.state`
_PLAN_TIMEOUT = 30.0
_CHECK_FIRST = "It may have taken effect wholly, partly or not at all. Check before you repeat it."


def as_tool(function: Callable[..., Any]) -> Tool:
    """Make a tool that runs a function in this process."""
    refuse_while_loading()
    checked = UserFunction(function)
    if (kind := checked.declaration.kind) != "tool":
        raise UsageError(f"`{checked.name}` is no tool. Put a @redea.{kind} in an extension file.")
    return make_tool(checked.describe(_LIBRARY_SCOPE), ThreadRunner(checked))


def make_tool(info: m.FunctionInfo, runner: Runner) -> Tool:
    adapter = _ToolAdapter(info, runner)
    reconcile = adapter.reconcile if info.effect == "reconciled" else None
    return Tool(info.spec, dict, adapter.plan, info.effect, reconcile)


def returned_value(function: Callable[..., Any], text: str) -> Any:
    """Rebuild what a function returned from its result's text, guided by its annotation."""
    try:
        callee = Callee(function, (declaration_of(function) or Declaration()).local_names)
        JsonType(kind := callee.resolve(callee.signature.return_annotation))
    except (UsageError, TypeError, NameError):
        kind = Any
    # A returned string is never quoted, so a text that decodes to one is the string itself.
    with contextlib.suppress(ValueError):
        if type(value := from_json(kind, text)) is not str:
            return value
    with contextlib.suppress(ValueError):
        return JsonType(kind).convert(text, strict=True)
    with contextlib.suppress(ValueError):  # the value does not match the annotation
        return from_json(Any, text)
    return text


def make_invoke(ctx: Context, info: m.FunctionInfo, stage: m.Stage, arguments: Json) -> m.Invoke:
    return m.Invoke(
        info.kind,
        info.spec.name,
        stage,
        arguments,
        key=ctx.key,
        session=ctx.session,
        workspace=ctx.on_host(ctx.workspace),
        cwd=ctx.cwd,
        state=ctx.stored(info.scope),
        settings=ctx.settings[EXT],
        paths={},
        find_leaks=is_looking_for_leaks(),
    )


def state_changes(info: m.FunctionInfo, finished: m.Finished) -> tuple[Fact, ...]:
    """Return the facts that record a call's changes to `ctx.state`, and report its leaks."""
    report_leaks(finished.leaks)
    changed = finished.values or finished.removed
    return (Stored(info.scope, finished.values, finished.removed),) if changed else ()


class CallListener(Listener):
    """Shows a call's progress, runs its remote functions, and notes when it becomes a job."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._job_output: Output | None = None
        self.early_result: asyncio.Future[m.Finished] = asyncio.get_running_loop().create_future()

    async def handle(self, message: m.Interim) -> m.Answer | None:
        match message:
            case m.RunRemote():
                return await run_in_sandbox(self._ctx, message.program)
            case m.BecomeJob():
                self.is_job, self._job_output = True, self._ctx.output()
                self.early_result.set_result(message.result)
            case m.ShowProgress() if self._job_output:
                await self._job_output.write(f"{message.text}\n".encode())
            case m.ShowProgress():
                self.printed(message.text)
        return None

    def printed(self, text: str) -> None:
        if not self.is_job:
            self._ctx.progress(text)


class _ToolAdapter:
    """Implements a tool's `plan`, `run` and `reconcile` by sending each to a runner."""

    def __init__(self, info: m.FunctionInfo, runner: Runner) -> None:
        self._info, self._runner, self._name = info, runner, info.spec.name

    async def plan(self, ctx: Context, arguments: Json) -> Action:
        try:
            async with asyncio.timeout(_PLAN_TIMEOUT):
                invoke = make_invoke(ctx, self._info, "plan", arguments)
                planned = await self._runner.invoke(invoke, CallListener(ctx))
        except (TimeoutError, RedeaError) as error:
            raise Refused(f"Nothing ran. {str(error) or 'Preparing the call timed out.'}") from None
        if planned.failure:
            raise Refused(planned.text)
        key = planned.key
        if key and ctx.redactor.text(key) != key:  # the log must hold the exact key, and no secret
            key = digest_of(key.encode())
        plan: Json = {"key": key, "paths": planned.paths}
        # The intent is recorded, so that `reconcile` has the plan and its arguments after a crash.
        needed = {k: v for k, v in arguments.items() if k in self._info.reconcile_parameters}
        exact = {name: value for name, value in (plan | {"arguments": needed}).items() if value}
        intent = map_json(exact, ctx.redactor.text, keys=True)
        if intent != exact and self._info.reconcile_parameters:
            intent["redacted"] = True
        return Action(
            lambda: self._run(ctx, self._as_planned(ctx, "run", arguments, plan)),
            reads=tuple(dict.fromkeys(planned.paths.values())),
            intent=intent,
            needs_approval=planned.needs_approval,
        )

    async def reconcile(self, ctx: Context, intent: Json) -> Outcome | None:
        try:
            intent = map_json(intent, ctx.restore, keys=True) if intent.get("redacted") else intent
        except Refused:  # a look-up for the wrong value would find nothing
            raise RedeaError("The arguments held a secret, which was not recorded.") from None
        invoke = self._as_planned(ctx, "reconcile", intent.get("arguments", {}), intent)
        finished = await self._runner.invoke(invoke, CallListener(ctx))
        if finished.failure:
            raise RedeaError(finished.text)
        return None if finished.text is None else self._outcome(ctx, finished)

    def _as_planned(self, ctx: Context, stage: m.Stage, arguments: Json, plan: Json) -> m.Invoke:
        """Make an `Invoke` with the key and the resolved paths that the plan chose."""
        invoke = make_invoke(ctx, self._info, stage, arguments)
        paths = {given: ctx.on_host(path) for given, path in plan.get("paths", {}).items()}
        return replace(invoke, key=plan.get("key") or ctx.key, paths=paths)

    async def _run(self, ctx: Context, invoke: m.Invoke) -> Outcome:
        """Run the call. A TimeoutError or ConnectionError hands it to the engine's recovery."""
        listener = CallListener(ctx)
        running = asyncio.create_task(self._runner.invoke(invoke, listener))
        ends = [running, listener.early_result]
        try:
            await asyncio.wait(ends, timeout=self._info.deadline, return_when="FIRST_COMPLETED")
        except asyncio.CancelledError:
            await _stop(running)
            raise
        if listener.is_job:
            return self._start_job(ctx, running, listener.early_result.result())
        if not running.done():
            await _stop(running)
            return self._past_deadline()
        try:
            return self._outcome(ctx, running.result())
        except WorkerCrashed as crash:
            if self._info.effect != "opaque":
                raise ConnectionError(str(crash)) from None
            return _unknown(f"`{self._name}` crashed. {crash}")

    def _past_deadline(self) -> Outcome:
        cause = f"`{self._name}` overran its deadline of {self._info.deadline:g} s"
        if not self._runner.can_kill:
            return _unknown(f"{cause}, and may still be running.")
        if self._info.effect == "read":
            return Outcome(f"{cause}, and was killed.", "error")
        if self._info.effect == "opaque":
            return _unknown(f"{cause}, and was killed.")
        raise TimeoutError(f"{cause}, and was killed.")

    def _outcome(self, ctx: Context, finished: m.Finished) -> Outcome:
        facts = state_changes(self._info, finished)
        if finished.failure == "timeout":
            raise TimeoutError(finished.text)
        if finished.failure == "connection":
            raise ConnectionError(finished.text)
        text, view = finished.text or "", map_json(finished.view, ctx.redactor.text, keys=True)
        return Outcome(text, finished.failure or "ok", facts, string=finished.is_string, view=view)

    def _start_job(
        self, ctx: Context, running: asyncio.Task[m.Finished], result: m.Finished
    ) -> Outcome:
        process = _FunctionProcess(running, ctx.output(), self._runner.can_kill)
        job = ctx.jobs.adopt(process, ctx.output(), self._name, ctx.key)
        note = f"[Running in the background as job {job.job}. You will be told when it ends.]"
        outcome = self._outcome(ctx, result)
        text = f"{outcome.text}\n{note}".lstrip()
        return Outcome(text, facts=(*outcome.facts, job), view=outcome.view)


class _FunctionProcess:
    """Gives a running function the interface of a sandbox `Process`, so that it can be a job."""

    def __init__(self, running: asyncio.Task[m.Finished], output: Output, can_kill: bool) -> None:
        self._running, self._output, self._can_kill = running, output, can_kill

    async def gone(self) -> Exit:
        try:
            await asyncio.wait([self._running])
        finally:
            self._running.cancel()
        if self._running.cancelled():
            if not self._can_kill:
                await self._output.write(b"[It was asked to stop, and may still be running.]\n")
            return Exit(137, ended_by="kill")
        error = self._running.exception()
        finished = m.Finished(str(error), "error") if error else self._running.result()
        report_leaks(finished.leaks)
        await self._output.write(f"{finished.text}\n".encode())
        return Exit(1 if finished.failure else 0)

    exited = gone

    async def write(self, data: bytes, *, close: bool = False) -> None:
        raise Refused("This job is a function, and takes no input.")

    async def signal(self, name: str) -> None:
        raise Refused("This job is a function, and takes no signals. It can be killed.")

    async def kill(self) -> None:
        await _stop(self._running)


def _unknown(cause: str) -> Outcome:
    return Outcome(f"The outcome is unknown: {cause}\n{_CHECK_FIRST}", "unknown", alerts=(cause,))


async def _stop(running: asyncio.Task[m.Finished]) -> None:
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
