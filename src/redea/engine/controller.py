"""The one driver. It asks `decide` what comes next, and does it."""

import asyncio
import contextlib
import math
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, assert_never

from msgspec.structs import replace

from redea import __version__
from redea.config.declarations import ATTENDED, GRACE
from redea.engine.asking import ask
from redea.engine.inbox import Inbox, has_due_prompt
from redea.engine.job_events import end_jobs, reap_jobs
from redea.engine.kit import Kit
from redea.engine.log import Log
from redea.engine.opening import Options
from redea.engine.requests import Requests
from redea.engine.supervisor import INTERRUPTED, STOPPED, Supervisor
from redea.engine.world import Services
from redea.errors import RedeaError
from redea.inference.contract import Delta
from redea.journal.contract import StoreError
from redea.session import effects as fx
from redea.session import events as e
from redea.session.commands import Prompt
from redea.session.decide import decide
from redea.session.limits import out_of_time
from redea.text import duration
from redea.tracing.settings import tracer_for

if TYPE_CHECKING:
    from redea.engine.rewinding import Wish
    from redea.engine.workflows import Runner
    from redea.views.rewinds import Preview

_SHORT_TIMER = 10.0  # seconds that are not worth ending the process for


class Controller:
    def __init__(self, services: Services, log: Log, options: Options) -> None:
        self._services, self.log, self._options = services, log, options
        self.kit = Kit(services, log, options)
        self._bench = self.kit.bench
        self._requests = Requests(log.fetch)
        self._inbox = Inbox(self._bench, self.interrupt)
        self._flow: Runner | None = None
        if options.workflow:
            from redea.engine import workflows

            self._flow = workflows.Runner(options.workflow, self._bench)
        self._effects = Supervisor(log, lambda: self.kit.settings, services.now)

    async def aclose(self) -> None:
        try:
            if self._bench.jobs.live and not self.log.state.running:
                await end_jobs(self._bench, "was killed when the session was closed")
                await self.log.commit()
        finally:
            if self._flow:
                self._flow.close()
            await self.kit.close()
            if self.log.tracer:
                await self.log.tracer.close()

    def interrupt(self) -> None:
        self._effects.interrupt()

    def stop(self, grace: float | None = None, end: fx.End = STOPPED) -> None:
        """Take no new step, and give the running one time to finish."""
        self._effects.stop(self.kit.settings[GRACE] if grace is None else grace, end)

    def wake(self) -> None:
        """Look at the inbox now."""
        self._bench.woken.set()

    async def run(
        self, prompt: Prompt | None = None, blobs: Mapping[str, bytes] | None = None
    ) -> e.RunEnded:
        """Go on until the session stops. Cancelling this interrupts the run."""
        await self.begin(prompt, blobs or {})
        return await self.proceed()

    async def begin(self, prompt: Prompt | None, blobs: Mapping[str, bytes]) -> None:
        log, services, bench = self.log, self._services, self._bench
        if not self._flow:
            self.kit.models.connect()  # this too goes on in the background
        if bench.coding and not self.kit.may_change_mode:
            _ = bench.sandbox  # it boots while the rest is set up
        await self.kit.toolbox.load()
        if not (log.tracer or self._options.lineage):
            log.tracer = tracer_for(
                self.kit.settings, services.environ, services.store, log.session
            )
            if log.tracer:
                await log.tracer.start()
        fresh = log.ledger.seq == 0
        if prompt and not fresh:
            if renew := self.kit.asked_for_again():  # durable before the prompt, which it restrains
                self.kit.record_settings_once()
                self.kit.directing.install(renew)
                await log.commit()
            # Open calls may come first, so it waits like any other message.
            text = bench.redactor.text(prompt.text)
            await services.store.send(log.session, replace(prompt, text=text), blobs)
        if fresh:
            kin = self._options.lineage
            origin = (kin.session, kin.call, kin.root_nonce) if kin else ()
            nonce = services.new_id()
            log.record(e.SessionStarted(log.session, bench.workspace, nonce, __version__, *origin))
        log.record(e.RunStarted(bench.workspace, log.crashed_at() if log.state.running else None))
        self.kit.record_settings_once()
        # In the first commit, so that no session exists without its task.
        if fresh and self._options.workflow:
            log.record(e.Proposed(self._options.workflow.name))
        elif fresh and prompt:
            for data in blobs.values():
                log.keep(data)
            self._inbox.say(prompt)
        while self.kit.warnings:
            log.record(e.Alert(self.kit.warnings.pop()))
        await log.commit()

    async def proceed(self) -> e.RunEnded:
        listener = asyncio.create_task(self._inbox.listen())
        driver = asyncio.create_task(self._drive())
        try:
            return await asyncio.shield(driver)
        except asyncio.CancelledError:
            self.interrupt()
            await driver
            raise
        finally:
            self._effects.halt = None
            listener.cancel()
            await asyncio.wait([listener])

    async def tend(self) -> bool:
        """Between runs: take what needs no model, and say whether there is now cause for a run."""
        reap_jobs(self._bench)
        await self._inbox.drop_interrupts()
        self._effects.halt = None
        self.kit.record_settings_once()
        while True:
            if not self.kit.is_aligned:
                await self.kit.align()
            if (chore := await self._inbox.take(prompts=False)) is None:
                break
            self._effects.halt, before = None, self.log.state.prompt
            await self._effects.do(partial(self.kit.obey, chore), timed=False)
            self.log.take(chore.id)
            if self.log.state.prompt is not before:  # a slash command has made one
                return True
        self._effects.halt = None
        await self.log.commit()
        return await has_due_prompt(self._services, self.log)

    async def rewind(self, wish: "Wish", *, preview: bool) -> "Preview":
        """Between runs."""
        from redea.engine import rewinding

        bench, log = self._bench, self.log
        reap_jobs(bench)
        await bench.recording.last_look(bench.job_author())
        found = await rewinding.plan_rewind(self._services, log, bench.recording, wish)
        if preview:
            return found
        if not found.conflicts:  # jobs that began after the target go first, so they write no more
            later = [n for n in bench.jobs.live if log.state.jobs[n].seq > found.to]
            await asyncio.gather(*(bench.jobs.live[number].kill() for number in later))
            reap_jobs(bench, "was killed by a rewind")
            await bench.recording.last_look(bench.job_author())
        return await rewinding.rewind(self._services, log, bench.recording, wish)

    async def _drive(self) -> e.RunEnded:
        log = self.log
        try:
            await self._effects.do(self._set_up)
            while True:
                if (end := await self._step()) is None:
                    continue
                if end.outcome != "done" or self._effects.halt:
                    break
                if queued := await self._inbox.queued():
                    log.record(e.RunEnded(log.session, end.outcome, end.text))
                    log.record(e.RunStarted(self._bench.workspace))
                    self._inbox.say(queued)
                elif self._bench.jobs.live and not self._options.keep_jobs:
                    await end_jobs(self._bench)  # their last changes may reopen a check
                else:
                    break
        except StoreError:
            raise
        except RedeaError as error:
            end = fx.End("failed", str(error))
        return await self._end(end)

    async def _set_up(self) -> None:
        bench = self._bench
        if plan := self.log.ledger.plan:
            await bench.recording.carry_out(plan)
        await self.kit.switch()
        if self._flow:
            await self._flow.catch_up()
        await self._inbox.make_way()
        if self.log.ledger.unknown:
            from redea.engine.recovery import look_again

            await look_again(bench)
        if bench.mode != "read-only":
            bench.recording.start()

    async def _step(self) -> fx.End | None:
        log, kit = self.log, self.kit
        self._bench.woken.clear()
        if not self._effects.halt:
            if chore := await self._inbox.take():
                return await self._effects.do(partial(kit.obey, chore))
            if not kit.is_aligned:
                return await self._effects.do(kit.align)
            if log.state.subagents and not log.state.crashed:
                await kit.toolbox.subagents.tend()
        reap_jobs(self._bench)
        effect = decide(log.state, log.ledger, kit.settings, self._services.now())
        if self._effects.halt and not (isinstance(effect, fx.End) and effect.outcome == "done"):
            return self._effects.halt
        return await self._perform(effect)

    async def _perform(self, effect: fx.Effect) -> fx.End | None:
        match effect:
            case fx.End():
                return effect
            case fx.Record():
                self.log.record(effect.event)
                return None
            case fx.Ask():
                return await self._effects.do(self._flow.advance if self._flow else self._ask)
            case fx.Execute():
                from redea.engine.calls import execute_all

                return await self._effects.do(partial(execute_all, self._bench, effect.calls))
            case fx.Recover():
                return await self._effects.do(self._recover)
            case fx.Shrink():
                return await self._effects.do(self.kit.compactor.compact)
            case fx.Switch():
                return await self._effects.do(partial(self.kit.switch, effect.model))
            case fx.Direct():
                return await self._effects.do(partial(self.kit.directing.on_stop, effect.index))
            case fx.Sleep():
                return await self._effects.wait(partial(self._count_down, effect.until), timed=True)
            case fx.Wait():
                return await self._wait(effect.until)
            case _:
                assert_never(effect)

    async def _ask(self) -> fx.End | None:
        if (kin := self._options.lineage) and (spent := kin.exhausted()):
            return spent
        if not await self.kit.directing.before_request():
            await ask(self._services, self.log, self.kit.models, self._requests)
        return None

    async def _recover(self) -> None:
        from redea.engine.recovery import recover

        await recover(self._bench)

    async def _count_down(self, until: float) -> None:
        while (left := until - self._services.now()) > 0 and not self._bench.woken.is_set():
            self.log.observer.delta(Delta("status", f"Retrying in {duration(math.ceil(left))}"))
            await self._nap(min(left, 1))

    async def _nap(self, seconds: float | None) -> None:
        idle = not self._bench.jobs.live
        rest = self._services.store.resting(self.log.lease) if idle else contextlib.nullcontext()
        with rest, contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds and max(seconds, 0.001)):
                await self._bench.woken.wait()

    async def _wait(self, until: float | None) -> fx.End | None:
        left = None if until is None else max(until - self._services.now(), 0.001)
        working = any(number in self._bench.jobs.live for number in self.log.state.subagents)
        if working or self.kit.settings[ATTENDED] or (left and left < _SHORT_TIMER):
            return await self._effects.wait(partial(self._nap, left), timed=working)
        patience = self.log.ledger.time + self._options.patience - self._services.now()
        if self._options.patience and self.log.state.approvals and patience > 0:
            nap = partial(self._nap, min(patience, left or patience))
            return await self._effects.wait(nap, timed=False)
        if asked := "; ".join(request.summary for request in self.log.state.approvals.values()):
            return fx.End("waiting", f"Waiting for approval: {asked}", until)
        if left is None:
            raise RedeaError("A subagent cannot go on. `redea sessions --all` lists it.")
        return fx.End("waiting", f"Waiting for a timer, due in {duration(left)}.", until)

    async def _end(self, end: fx.End) -> e.RunEnded:
        log, bench, by_user = self.log, self._bench, end is INTERRUPTED
        bench.gate.answer(None)
        await self.kit.toolbox.subagents.halt(for_good=by_user)
        # What a crash left open is not ours to call cancelled, and a workflow's steps keep their
        # keys. Both wait for the next run, which recovers them.
        if log.state.open_calls and not (log.state.crashed or log.state.workflow):
            from redea.engine.recovery import cancel

            why = "the user interrupted the run" if by_user else "the run had to stop"
            await cancel(bench, why, unstarted=by_user)
        if not self._effects.halt and bench.mode != "read-only":
            await bench.recording.base_if_quick()
        if self._options.keep_jobs:
            await bench.recording.last_look(bench.job_author())
        else:
            await end_jobs(bench)
        if end.outcome == "limit":  # now that the calls are closed, the report is final
            end = out_of_time(log.state, log.ledger, self.kit.settings, self._services.now()) or end
        await self._inbox.drop_interrupts()
        await self._inbox.mention_queued()
        ended = log.record(e.RunEnded(log.session, end.outcome, end.text, end.wake_at))
        await log.commit()
        return ended
