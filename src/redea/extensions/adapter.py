"""A user's function as a `Tool`, whichever process it runs in."""

import asyncio
from typing import Any, Protocol

import msgspec

from redea.errors import RedeaError
from redea.extensions import leaks
from redea.extensions.boxed import run_in_box
from redea.extensions.messages import Answer, Description, Detach, Finished, Invoke, Progress, Role
from redea.extensions.settings import EXT
from redea.sandbox.contract import Exit
from redea.session.facts import Fact, Stored
from redea.session.files import digest_of
from redea.session.messages import Json
from redea.tools.contract import Action, Context, Outcome, Refused, Tool
from redea.tools.processes import Output

GRACE = 0.25  # seconds that a cancelled function has to notice and clean up
BRIEF = 30.0  # seconds for a plan or a hook
_CHECK_FIRST = "It may have taken effect wholly, partly or not at all. Check before you repeat it."


class Crashed(RedeaError):
    """The function's process ended while it ran."""


class Attendant:
    """Serves one call while it runs."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.detached: asyncio.Future[Finished] = asyncio.get_running_loop().create_future()
        self._output: Output | None = None

    async def hear(self, news: Progress | Detach) -> None:
        if isinstance(news, Detach):
            self._output = self._ctx.output()
            self.detached.set_result(news.result)
        elif self._output:
            await self._output.write(f"{news.text}\n".encode())
        else:
            self._ctx.progress(news.text)

    def printed(self, text: str) -> None:
        if not self._output:
            self._ctx.progress(text)

    async def remote(self, program: str) -> Answer:
        return await run_in_box(self._ctx, program)


class Runner(Protocol):
    killable: bool

    async def __call__(self, invoke: Invoke, attendant: Attendant) -> Finished:
        """When cancelled, it stops the function as far as it can before it returns."""


def invocation(ctx: Context, role: Role, name: str, scope: str, arguments: Json) -> Invoke:
    place = ctx.session, ctx.on_host(ctx.workspace), ctx.cwd
    state, settings = ctx.stored(scope), ctx.settings[EXT]
    return Invoke(role, name, arguments, ctx.key, *place, state, settings, {}, bool(leaks.watchers))


def stored(scope: str, finished: Finished) -> tuple[Fact, ...]:
    leaks.report(finished.leaks)
    changed = finished.values or finished.removed
    return (Stored(scope, finished.values, finished.removed),) if changed else ()


def adapt(description: Description, runner: Runner) -> Tool:
    adapter = _Adapter(description, runner)
    reconcile = adapter.reconcile if description.effect == "reconciled" else None
    return Tool(description.spec, dict, adapter.plan, description.effect, reconcile)


class _Adapter:
    def __init__(self, description: Description, runner: Runner) -> None:
        self.about, self.runner, self.name = description, runner, description.spec.name

    def _invocation(self, ctx: Context, role: Role, arguments: Json, plan: Json) -> Invoke:
        invoke = invocation(ctx, role, self.name, self.about.scope, arguments)
        return msgspec.structs.replace(
            invoke,
            key=plan.get("key") or ctx.key,
            paths={k: ctx.on_host(v) for k, v in plan.get("paths", {}).items()},
        )

    async def plan(self, ctx: Context, arguments: Json) -> Action:
        try:
            async with asyncio.timeout(BRIEF):
                invoke = self._invocation(ctx, "plan", arguments, {})
                planned = await self.runner(invoke, Attendant(ctx))
        except (TimeoutError, RedeaError) as error:
            raise Refused(f"Nothing ran. {str(error) or 'Preparing the call timed out.'}") from None
        if planned.failure:
            raise Refused(planned.text)
        key = planned.key
        if key and ctx.redactor.text(key) != key:  # it has to be recorded exactly
            key = digest_of(key.encode())
        plan: Json = {"key": key, "paths": planned.paths}
        needed = {k: v for k, v in arguments.items() if k in self.about.reconcile_takes}
        exact = {name: value for name, value in (plan | {"arguments": needed}).items() if value}
        intent = _redacted(ctx, exact)
        if intent != exact and self.about.reconcile_takes:
            intent["redacted"] = True
        return Action(
            lambda: self._run(ctx, self._invocation(ctx, "run", arguments, plan)),
            reads=tuple(dict.fromkeys(planned.paths.values())),
            intent=intent,
            needs_approval=planned.approval,
        )

    async def _run(self, ctx: Context, invoke: Invoke) -> Outcome:
        attendant = Attendant(ctx)
        running = asyncio.create_task(self.runner(invoke, attendant))
        ends = [running, attendant.detached]
        try:
            await asyncio.wait(ends, timeout=self.about.deadline, return_when="FIRST_COMPLETED")
        except asyncio.CancelledError:
            await _stop(running)
            raise
        if attendant.detached.done():
            return self._as_job(ctx, running, attendant.detached.result())
        if not running.done():
            await _stop(running)
            return self._overran()
        try:
            return self._outcome(ctx, running.result())
        except Crashed as crash:
            if self.about.effect != "opaque":
                raise ConnectionError(str(crash)) from None
            return _unknown(f"`{self.name}` crashed. {crash}")

    def _overran(self) -> Outcome:
        cause = f"`{self.name}` overran its deadline of {self.about.deadline:g} s"
        if not self.runner.killable:
            return _unknown(f"{cause}, and may still be running.")
        if self.about.effect == "read":
            return Outcome(f"{cause}, and was killed.", "error")
        if self.about.effect == "opaque":
            return _unknown(f"{cause}, and was killed.")
        raise TimeoutError(f"{cause}, and was killed.")

    def _outcome(self, ctx: Context, finished: Finished) -> Outcome:
        facts = stored(self.about.scope, finished)
        if finished.failure == "timeout":
            raise TimeoutError(finished.text)
        if finished.failure == "connection":
            raise ConnectionError(finished.text)
        status: Any = finished.failure or "ok"
        return Outcome(
            finished.text or "",
            status,
            facts,
            string=finished.string,
            view=_redacted(ctx, finished.view),
        )

    def _as_job(self, ctx: Context, running: "asyncio.Task[Finished]", result: Finished) -> Outcome:
        process = _Job(running, ctx.output(), self.runner.killable)
        job = ctx.jobs.adopt(process, ctx.output(), self.name, ctx.key)
        note = f"[Running in the background as job {job.job}. You will be told when it ends.]"
        outcome = self._outcome(ctx, result)
        text = f"{outcome.text}\n{note}".lstrip()
        return Outcome(text, facts=(*outcome.facts, job), view=outcome.view)

    async def reconcile(self, ctx: Context, intent: Json) -> Outcome | None:
        if intent.get("redacted"):  # a look-up for the wrong value would find nothing
            raise RedeaError("The arguments held a secret, so they were not recorded exactly.")
        invoke = self._invocation(ctx, "reconcile", intent.get("arguments", {}), intent)
        finished = await self.runner(invoke, Attendant(ctx))
        if finished.failure:
            raise RedeaError(finished.text)
        return None if finished.text is None else self._outcome(ctx, finished)


def _unknown(cause: str) -> Outcome:
    return Outcome(f"The outcome is unknown: {cause}\n{_CHECK_FIRST}", "unknown", alerts=(cause,))


async def _stop(running: "asyncio.Task[Finished]") -> None:
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)


def _redacted(ctx: Context, value: Any) -> Any:
    if isinstance(value, dict):
        return {ctx.redactor.text(key): _redacted(ctx, member) for key, member in value.items()}
    if isinstance(value, list):
        return [_redacted(ctx, member) for member in value]
    return ctx.redactor.text(value) if isinstance(value, str) else value


class _Job:
    """A running function, as the `Process` that a job has."""

    def __init__(self, running: "asyncio.Task[Finished]", output: Output, killable: bool) -> None:
        self._running, self._output, self._killable = running, output, killable

    async def gone(self) -> Exit:
        try:
            await asyncio.wait([self._running])
        finally:
            self._running.cancel()
        if self._running.cancelled():
            if not self._killable:
                await self._output.write(b"[It was asked to stop, and may still be running.]\n")
            return Exit(137, ended_by="kill")
        error = self._running.exception()
        finished = Finished(str(error), "error") if error else self._running.result()
        leaks.report(finished.leaks)
        await self._output.write(f"{finished.text}\n".encode())
        return Exit(1 if finished.failure else 0)

    exited = gone

    async def write(self, data: bytes, *, close: bool = False) -> None:
        raise Refused("This job is a function, and takes no input.")

    async def kill(self) -> None:
        await _stop(self._running)
