"""Many sessions in one process. The library and every long-lived actor are built on this.

A hosted session is a task that owns it: it runs while there is work, lingers if asked to, and
then lets go. Sessions that other processes own can be watched and sent commands all the same.
"""

import asyncio
import contextlib
import math
from asyncio import FIRST_COMPLETED
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from redea.engine import dispatching
from redea.engine.folding import Folded, load
from redea.engine.hub import Hub
from redea.engine.inbox import commands_for, has_due_prompt, letters
from redea.engine.log import Log, own
from redea.engine.opening import Options
from redea.engine.world import Services
from redea.errors import RedeaError, UsageError
from redea.inference.contract import Delta
from redea.journal.contract import Fenced, Owned
from redea.journal.records import reworded
from redea.policy.redaction import Redactor
from redea.session.commands import Approve, Command, Deny, Interrupt, Prompt, Resume, Settle
from redea.session.events import Event, RunEnded
from redea.views.rewinds import Preview

if TYPE_CHECKING:  # a terminal shows its prompt before these are loaded
    from redea.engine.controller import Controller
    from redea.engine.rewinding import Wish

T = TypeVar("T")


class _Hosted:
    def __init__(self) -> None:
        self.task: asyncio.Task[None]
        self.controller: Controller | None = None
        self.begun: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.rested = asyncio.Event()  # no run is under way or asked for
        self.nudged = asyncio.Event()
        self.turn = asyncio.Lock()  # held by a run, and by whatever must not overlap one
        self.wanted = self.leaving = False
        self.asked_since_end = False  # someone has seen the run end, and wants another


class Host:
    def __init__(self, services: Services, options: Options, *, linger: float = 0.0) -> None:
        """For `linger` seconds after a run, a session keeps its owner, sandbox and jobs."""
        self.services, self.options = services, replace(options, keep_jobs=linger > 0)
        self._linger = linger
        self._hosted: dict[str, _Hosted] = {}
        self._options: dict[str, Options] = {}
        self._errors: dict[str, BaseException] = {}
        self._hub = Hub(services.store, self._hosted.__contains__)

    @cached_property
    def _redactor(self) -> Redactor:
        return self.services.redactor()

    def redact(self, text: str) -> str:
        """Hide the secrets of the environment."""
        return self._redactor.text(text)

    async def start(
        self,
        session: str,
        prompt: Prompt | None,
        blobs: Mapping[str, bytes] | None = None,
        options: Options | None = None,
    ) -> None:
        """Begin a session, or go on with it if it exists. Returns once that is durable."""
        if options:
            self._options[session] = replace(options, keep_jobs=self._linger > 0)
        await self._host(session, prompt, blobs or {}, run=True)

    async def resume(self, session: str) -> None:
        if (await self.folded(session)).ledger.task:
            await self.send(session, Resume({}, **self.services.envelope()))
        else:
            await self._host(session, None, {}, run=True)

    async def hold(self, session: str) -> None:
        """Own a session for as long as this host lingers, without starting a run."""
        await self.folded(session)
        await self._host(session, None, {}, run=False)

    async def send(
        self, session: str, command: Command, blobs: Mapping[str, bytes] | None = None
    ) -> None:
        """Returns once the command is durable. A prompt starts a run if there is none, and so does
        a decision that a run was waiting for."""
        store = self.services.store
        if not await store.read(session, 0, 1):
            raise UsageError(f"There is no session {session}.")
        hosted = self._hosted.get(session)
        if not hosted and await dispatching.is_submitted(store, session):
            sent = reworded(command, self.redact)
            await dispatching.post(self.services, session, sent, blobs or {})
            return
        if isinstance(command, Interrupt) and hosted and hosted.controller:
            if await store.send(session, command, {}) and hosted.turn.locked():
                hosted.controller.interrupt()
            return
        if not await store.send(session, reworded(command, self.redact), blobs or {}):
            return
        if isinstance(command, Interrupt):
            return
        with contextlib.suppress(Owned):  # its owner takes the command
            await self._host(session, None, {}, run=await self._calls_for_run(session, command))

    async def _calls_for_run(self, session: str, command: Command) -> bool:
        if not isinstance(command, Approve | Deny | Settle):
            return isinstance(command, Prompt) and command.queue
        state = (await self.folded(session)).state
        # The process that asked may have died since.
        cut_off = state.running and not self.is_busy(session) and not isinstance(command, Settle)
        return state.outcome == "waiting" or cut_off

    async def _host(
        self, session: str, prompt: Prompt | None, blobs: Mapping[str, bytes], *, run: bool
    ) -> None:
        while (hosted := self._hosted.get(session)) and hosted.leaving:
            await asyncio.wait([hosted.task])
        if hosted is None:
            self._errors.pop(session, None)
            self._hosted[session] = hosted = _Hosted()
            hosted.task = asyncio.create_task(self._serve(session, hosted, prompt, blobs))
        hosted.wanted = hosted.wanted or run
        hosted.rested.clear()
        hosted.nudged.set()
        if hosted.controller:
            hosted.controller.wake()
            hosted.asked_since_end = not hosted.controller.log.state.running
        await asyncio.shield(hosted.begun)

    async def _serve(
        self, session: str, hosted: _Hosted, prompt: Prompt | None, blobs: Mapping[str, bytes]
    ) -> None:
        try:
            async with own(self.services, session, self._hub.observer(session)) as log:
                await self._hub.announce(session, log.ledger.seq)  # the last owner's last words
                await self._keep(log, hosted, prompt, blobs)
        except Exception as error:
            if hosted.begun.done():
                self._errors[session] = error
                self._hub.observer(session).delta(Delta("failure", str(error)))
            else:
                hosted.begun.set_exception(error)
                hosted.begun.exception()  # or asyncio prints it, if its caller was cancelled
        finally:
            hosted.leaving = True
            del self._hosted[session]
            self._hub.released()
            hosted.rested.set()
            if not hosted.begun.done():
                hosted.begun.set_result(None)

    def options_for(self, log: Log) -> Options:
        """Asked each time that this host becomes a session's owner."""
        return self._options.get(log.session, self.options)

    def running(self, log: Log) -> contextlib.AbstractContextManager[None]:
        """Surrounds each run, from before its first event until after its last."""
        return contextlib.nullcontext()

    async def _keep(
        self, log: Log, hosted: _Hosted, prompt: Prompt | None, blobs: Mapping[str, bytes]
    ) -> None:
        from redea.engine.controller import Controller

        options = self.options_for(log)
        if log.ledger.seq:
            prompt, options = None, replace(options, workspace=None)
        elif not (prompt or options.workflow or options.blank):
            raise UsageError(f"There is no session {log.session}. A new one needs a prompt.")
        if (
            log.state.outcome == "done"
            and not self._linger
            and not await letters(self.services, log)
        ):
            hosted.leaving = True
            return
        async with contextlib.aclosing(Controller(self.services, log, options)) as controller:
            hosted.controller = controller
            try:
                while not hosted.leaving:
                    async with hosted.turn:
                        await self._work(controller, hosted, prompt, blobs)
                    prompt = None
                    if not hosted.nudged.is_set():
                        hosted.rested.set()
                        hosted.leaving = not await self._await_work(log, hosted)
            finally:
                hosted.leaving = True

    async def _work(
        self,
        controller: "Controller",
        hosted: _Hosted,
        prompt: Prompt | None,
        blobs: Mapping[str, bytes],
    ) -> None:
        log = controller.log
        hosted.nudged.clear()
        wanted, hosted.wanted = hosted.wanted and log.state.outcome != "done", False
        if not (wanted or await has_due_prompt(self.services, log)):
            if not hosted.begun.done():
                hosted.begun.set_result(None)
            if not await controller.tend():
                return
        with self.running(log):
            await controller.begin(prompt, blobs)
            if not hosted.begun.done():
                hosted.begun.set_result(None)
            hosted.asked_since_end = False
            ended = await controller.proceed()
        # What arrived during the run was for that run, unless it came too late for it.
        again = ended.outcome == "done"
        late = [letter.command for letter in await letters(self.services, log)]
        decided = ended.outcome == "waiting" and any(isinstance(c, Approve | Deny) for c in late)
        hosted.wanted = decided
        hosted.nudged.clear()
        if decided or ((again or hosted.asked_since_end) and late):
            hosted.nudged.set()

    async def _await_work(self, log: Log, hosted: _Hosted) -> bool:
        """Linger. False when the time is up, or the host is closing."""
        seen = {letter.command.id for letter in await letters(self.services, log)}
        if self._linger and not hosted.leaving:
            with self.services.store.resting(log.lease):
                waits = (hosted.nudged.wait(), self._await_mail(log, hosted, seen))
                tasks = [asyncio.ensure_future(wait) for wait in waits]
                try:
                    limit = None if math.isinf(self._linger) else self._linger
                    done, _ = await asyncio.wait(tasks, timeout=limit, return_when=FIRST_COMPLETED)
                finally:
                    for task in tasks:
                        task.cancel()
            for task in done:
                task.result()
        return hosted.nudged.is_set() and not hosted.leaving

    async def _await_mail(self, log: Log, hosted: _Hosted, seen: set[str]) -> None:
        """From another process. This ends with no nudge if the session has a newer owner."""
        new: list[Command] = []
        with contextlib.suppress(Fenced):
            while not new:
                await self.services.store.await_mail(log.lease)
                mail = await letters(self.services, log)
                new = [letter.command for letter in mail if letter.command.id not in seen]
            waits = log.state.outcome == "waiting"
            hosted.wanted |= waits and any(isinstance(c, Approve | Deny | Settle) for c in new)
            hosted.rested.clear()
            hosted.nudged.set()

    async def wait(self, session: str) -> RunEnded:
        """How the session's run ends, whichever process drives it."""
        while True:
            if (hosted := self._hosted.get(session)) and not hosted.rested.is_set():
                await hosted.rested.wait()
                if not self._linger:
                    await asyncio.wait([hosted.task])
                continue
            if error := self._errors.get(session):
                raise error
            # The inbox first, or a run could begin unseen.
            mail = await commands_for(self.services.store, session)
            folded = await self.folded(session)
            state = folded.state
            if folded.ledger.task and dispatching.is_unfinished(state, mail, self.services.now()):
                pass
            elif state.ended:
                return state.ended
            elif hosted or await self.services.store.owner(session) is None:
                raise RedeaError(f"Session {session} is not running. Resume it.")
            await self.services.store.await_events(session, folded.ledger.seq)

    @property
    def held(self) -> list[str]:
        """The sessions that this host owns."""
        return list(self._hosted)

    def is_busy(self, session: str) -> bool:
        """Whether this host is running it, or about to."""
        return session in self._hosted and not self._hosted[session].rested.is_set()

    async def folded(self, session: str) -> Folded:
        """The session's state and ledger, to look at only."""
        hosted = self._hosted.get(session)
        if hosted and hosted.controller and (log := hosted.controller.log).ledger.seq:
            return Folded(log.state, log.ledger)
        folded = await load(self.services.store, session)
        if not folded.ledger.seq:
            raise UsageError(f"There is no session {session}.")
        return folded

    def watch(self, session: str, after: int = 0) -> AsyncIterator[Event | Delta]:
        """Every event after this one, without gap or repeat and for ever, with live deltas."""
        return self._hub.watch(session, after)

    async def rewind(self, session: str, wish: "Wish", *, preview: bool) -> Preview:
        async def held(controller: "Controller") -> Preview:
            return await controller.rewind(wish, preview=preview)

        async def unowned() -> Preview:
            from redea.engine.rewinding import rewind_unowned

            observer = self._hub.observer(session)
            return await rewind_unowned(self.services, session, wish, observer, preview=preview)

        return await self._at_rest(session, held, unowned)

    async def _at_rest(
        self,
        session: str,
        held: Callable[["Controller"], Awaitable[T]],
        unowned: Callable[[], Awaitable[T]],
    ) -> T:
        await self.folded(session)
        if self.is_busy(session):
            raise RedeaError(f"Session {session} is running. Interrupt it first.")
        if (hosted := self._hosted.get(session)) and hosted.controller and not hosted.leaving:
            async with hosted.turn:
                return await held(hosted.controller)
        if hosted:
            await asyncio.wait([hosted.task])
        return await unowned()

    def commands(self, session: str) -> dict[str, str]:
        """The slash commands of a session that this host holds, and what each does."""
        from redea.engine import chores

        hosted = self._hosted.get(session)
        kit = hosted.controller.kit if hosted and hosted.controller else None
        return chores.slash_commands(kit.bench, kit.toolbox) if kit else {}

    async def release(self, session: str, grace: float | None = 0) -> None:
        """Let go of a session. Its step gets `grace` seconds to finish; None is `run.grace`."""
        if hosted := self._hosted.get(session):
            hosted.leaving = True
            hosted.nudged.set()
            await asyncio.wait([hosted.begun])
            if hosted.controller:
                hosted.controller.stop(grace)
            await asyncio.wait([hosted.task])

    async def close(self, grace: float | None = 0) -> None:
        await asyncio.gather(*(self.release(session, grace) for session in list(self._hosted)))
