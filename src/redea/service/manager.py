"""Owns and runs sessions in this process.

Each session that the manager owns is a task, which goes through these stages:

    opening   It takes ownership and builds a driver. A failure is raised to whoever asked.
    busy      It makes runs while `should_run` says so, and carries out commands between them.
    idle      It keeps its sandbox and jobs for `linger` seconds. A command makes it busy again.
    closing   It closes the driver and gives up ownership.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from redea.config.declarations import ISOLATE
from redea.config.loading import configure_session, from_layers, recordable, unrecorded
from redea.config.options import Options, check_workspace
from redea.directors.builtin import GOAL, SCHEMA, VERIFY
from redea.engine.compaction import Compactor
from redea.engine.driver import Driver, open_driver
from redea.engine.history.rewind import plan_rewind, rewind
from redea.engine.idle import open_for_files
from redea.engine.inbox import apply_interrupts, apply_without_runtime, drop_resumes
from redea.engine.isolation.rewind import rewind_with_merges
from redea.engine.log import Folded, Log, acquire_log, load
from redea.engine.models import Models
from redea.engine.runtime import Runtime
from redea.engine.services import Services
from redea.engine.workspaces.copies import Isolated
from redea.engine.workspaces.places import Workspace, in_folder
from redea.errors import RedeaError, UsageError
from redea.extensions.flow import Workflow
from redea.inference.contract import Delta
from redea.journal.contract import Fenced, SessionOwned
from redea.service.watch import Watchers
from redea.session.commands import Command, Compact, Prompt, Resume, Set, UserCommand
from redea.session.effects import SHUT_DOWN, End
from redea.session.ledger import Ledger
from redea.session.messages import Said
from redea.session.schedule import should_run
from redea.session.state import State
from redea.settings.declare import Settings
from redea.settings.layers import Layer
from redea.views.rewinds import Preview, RewindRequest

RunInWorkspace = Callable[[Options, Workspace], Awaitable[None]]
"""Runs a session with these options and files, until the manager lets go of it."""
WorkspaceSetup = Callable[[Log, RunInWorkspace], Awaitable[None]]
"""Sets up a session's files, and runs it in them. A worker of the fleet has one."""

_CACHED_FOR = 1.0  # seconds


class Start(Struct, frozen=True):
    """A request to begin a session, or to go on with one."""

    prompt: Prompt | None = None
    blobs: Mapping[str, bytes] = {}
    only_if_new: bool = False  # a session that exists must have had the prompt, so a retry is safe
    layers: Sequence[Layer] = ()  # settings on top of the manager's
    workspace: str | None = None  # moves a session that exists
    workflow: Workflow | None = None
    history: Sequence[Said] = ()  # what comes before a new session's prompt
    exclusive: bool = False  # raise SessionOwned if the session is open, even in this process

    @property
    def values(self) -> dict[str, Any]:
        """The settings of `layers` that a session records."""
        return recordable(from_layers(*self.layers))

    def prompt_for(self, ledger: Ledger) -> Prompt | None:
        is_repeat = self.prompt and self.prompt.id in ledger.messages
        return None if is_repeat or (self.only_if_new and ledger.seq) else self.prompt

    def wants_run(self, state: State, ledger: Ledger) -> bool:
        """True unless the session is done, and this adds no prompt, check, goal or schema."""
        other = self.workflow and self.workflow.mismatch(state.workflow_arguments, state.nonce)
        if other and state.outcome == "done":
            raise UsageError(f"{other} This session is done, so start a new one.")
        given = self.values
        checks = given.keys() & {VERIFY.key, GOAL.key, SCHEMA.key}
        adds_check = any(given[key] != state.settings.get(key) for key in checks)
        return bool(state.outcome != "done" or self.prompt_for(ledger) or adds_check)


class _Handle:
    """One owned session."""

    def __init__(self) -> None:
        self.task: asyncio.Task[None]
        self.driver: Driver | None = None
        self.start: Start | None = None  # not yet acted on
        self.opened: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.woken = asyncio.Event()  # there may be something to do
        self.idle = asyncio.Event()
        self.working = asyncio.Lock()  # held while busy, and by a rewind or a merge
        self.closing = False

    def mark_opened(self) -> None:
        if not self.opened.done():
            self.opened.set_result(None)


class SessionManager:
    """Runs any number of sessions at once. Others can be watched and sent commands all the same."""

    def __init__(
        self,
        services: Services,
        options: Options,
        *,
        linger: float = 0.0,
        placement: WorkspaceSetup | None = None,
    ) -> None:
        """With `linger`, a session also keeps its background jobs from one run to the next.

        With a `placement`, this is a worker's manager, and supervises its sessions.
        """
        self.services, self.options = services, replace(options, keep_jobs=linger > 0)
        self._linger, self._placement = linger, placement
        self._handles: dict[str, _Handle] = {}
        self._workflows: dict[str, Workflow] = {}
        self._opened_before: set[str] = set()
        self._errors: dict[str, Exception] = {}
        self._cache: dict[str, Folded] = {}
        self.watchers = Watchers(services.store, self._handles.__contains__)

    # Asking for work

    async def start(self, session: str, start: Start) -> None:
        """Begin a session or go on with it. Raises SessionOwned if another process has it.

        If this opens the session, it returns once the run's start is committed. If a run is under
        way here already, `start` is ignored: use a command to reach that.
        """
        if start.exclusive and session in self._handles:
            raise SessionOwned(session, "this process")
        if start.workflow:
            self._workflows[session] = start.workflow
        await self._wake(session, start)

    async def wake(self, session: str) -> None:
        """Own a session, and do whatever its inbox calls for. Raises SessionOwned."""
        await self._wake(session, None)

    async def _wake(self, session: str, start: Start | None) -> None:
        while (handle := self._handles.get(session)) and handle.closing:
            await asyncio.wait([handle.task])
        if handle is None:
            self._errors.pop(session, None)
            self._handles[session] = handle = _Handle()
            handle.task = asyncio.create_task(self._own(session, handle))
        if not (handle.driver and handle.driver.log.state.running and self.is_busy(session)):
            handle.start = handle.start or start
        handle.idle.clear()
        handle.woken.set()
        if handle.driver:
            handle.driver.runtime.woken.set()
        await asyncio.shield(handle.opened)

    def note_fork(self, source: str, fork: str) -> None:
        """Spare a fork this process's flags, if its source has had them already."""
        if source in self._opened_before or source in self._handles:
            self._opened_before.add(fork)

    def interrupt(self, session: str) -> None:
        """Cancel at once whatever this process is doing for a session."""
        if (handle := self._handles.get(session)) and handle.driver and handle.working.locked():
            handle.driver.interrupt()

    async def release(self, session: str, grace: float | None = 0, end: End = SHUT_DOWN) -> None:
        """Let go of a session. Its running step gets `grace` seconds; None is `run.grace`."""
        if handle := self._handles.get(session):
            handle.closing = True
            handle.woken.set()
            if handle.driver:
                handle.driver.shut_down(grace, end)
            await asyncio.wait([handle.task])

    async def close(self, grace: float | None = 0, end: End = SHUT_DOWN) -> None:
        await asyncio.gather(
            *(self.release(session, grace, end) for session in self.owned_sessions)
        )

    # A session's task

    async def _own(self, session: str, handle: _Handle) -> None:
        try:
            async with acquire_log(self.services, session, self.watchers.observer(session)) as log:
                # Watchers may not have seen the previous owner's last events yet.
                await self.watchers.announce(session, log.ledger.seq)
                await self._open(log, handle)
        except Exception as error:
            if handle.opened.done():
                self._errors[session] = error
                self.watchers.observer(session).delta(Delta("failure", str(error)))
            else:
                handle.opened.set_exception(error)
                handle.opened.exception()  # or asyncio prints it, if its caller was cancelled
        finally:
            handle.closing = True
            del self._handles[session]
            self.watchers.released(session)
            handle.idle.set()
            handle.mark_opened()

    async def _open(self, log: Log, handle: _Handle) -> None:
        """Build a driver, unless the session turns out to need none."""
        drive = partial(self._drive, log, handle)
        handle.woken.clear()
        while not await self._needs_driver(log, handle.start):
            await _apply_without_driver(self.services, log, supervised=bool(self._placement))
            if not handle.woken.is_set():
                handle.closing = True
                return
            handle.woken.clear()
        if self._placement:
            await self._placement(log, drive)
            return
        start = handle.start or Start()
        layers = self.options.layers
        # This process's flags are not applied to an interactive session a second time, since they
        # would undo the settings that the user has changed since.
        if self._linger and log.session in self._opened_before:
            layers = [unrecorded(from_layers(*layers))]
        workflow = self._workflows.get(log.session)
        options = replace(self.options, layers=[*layers, *start.layers], workflow=workflow)
        await drive(options, self._workspace(log, options, start.workspace))

    def _workspace(self, log: Log, options: Options, moved_to: str | None) -> Workspace:
        """The files of a session here. Whether they are a copy is decided as it begins."""
        state = log.state
        folder = check_workspace(moved_to or state.folder or options.workspace)
        if state.copy_of and folder != state.copy_of:
            raise UsageError(
                f"Session {log.session} has a copy of {state.copy_of}, and cannot move. Put the "
                f"folder back, or take the work with: redea diff {log.session} | git apply"
            )
        if state.copy_of or not log.ledger.seq:
            settings = options.configuration(
                self.services.paths, self.services.environ, folder, state, options.layers
            ).settings
            if state.copy_of or settings[ISOLATE]:
                return Isolated(self.services, log.session, folder, settings)
        return in_folder(folder)

    async def _needs_driver(self, log: Log, start: Start | None) -> bool:
        if self._linger or await self._should_run(log, start):
            return True
        waiting = (c for c in await log.inbox() if not isinstance(c, Resume))
        return not self._placement and any(isinstance(c, UserCommand | Set) for c in waiting)

    async def _drive(
        self, log: Log, handle: _Handle, options: Options, workspace: Workspace
    ) -> None:
        async with open_driver(self.services, log, options, workspace) as handle.driver:
            try:
                while not handle.closing:
                    handle.woken.clear()
                    handle.driver.runtime.woken.clear()
                    seen = {command.id for command in await log.inbox()}
                    async with handle.working:
                        ran = await self._work(handle.driver, handle)
                    if not (ran or handle.woken.is_set()):
                        handle.idle.set()
                        await self._wait_for_work(log, handle, seen)
            finally:
                handle.closing = True
                if self._linger and log.ledger.seq:
                    self._opened_before.add(log.session)

    async def _work(self, driver: Driver, handle: _Handle) -> bool:
        """Make one run if one is due, or else carry out commands. Returns whether it ran."""
        log = driver.log
        start, handle.start = handle.start, None
        if not await self._should_run(log, start):
            is_first = not handle.opened.done()
            handle.mark_opened()
            if log.state.running:
                # It crashed, and nobody has asked to resume. Only decisions may precede recovery.
                await _apply_without_driver(self.services, log, supervised=False)
                return False
            await driver.process_inbox()  # first, since it may correct settings that do not work
            if is_first:
                await driver.prepare()
                await log.commit()
            if handle.closing or not await self._should_run(log, None):
                return False
        start = start or Start()
        await driver.begin(start.prompt_for(log.ledger), start.blobs, start.history)
        handle.mark_opened()
        ended = await driver.run()
        # It was put off for a fault here, so the fleet must choose when and where it goes on.
        handle.closing |= ended.is_put_off
        return True

    async def _should_run(self, log: Log, start: Start | None) -> bool:
        now, supervised = self.services.now(), self._placement is not None
        await apply_interrupts(log, now, supervised=supervised)
        # To the rule, a `Start` is the same as a `Resume` in the inbox.
        wants_run = start and start.wants_run(log.state, log.ledger)
        asked = [Resume({}, id="", actor="")] if wants_run else []
        return should_run(log.state, [*await log.inbox(), *asked], now, supervised=supervised)

    async def _wait_for_work(self, log: Log, handle: _Handle, seen: set[str]) -> None:
        """Keep an idle session open until a command arrives. After `linger` seconds, close it."""
        if self._linger and not handle.closing:
            with self.services.store.idle(log.lease):
                waits = (
                    handle.woken.wait(),
                    self._wake_on_new_command(log, handle, seen),
                    self._wake_on_news(handle),
                )
                tasks = [asyncio.ensure_future(wait) for wait in waits]
                try:
                    limit = None if math.isinf(self._linger) else self._linger
                    done, _ = await asyncio.wait(
                        tasks, timeout=limit, return_when=asyncio.FIRST_COMPLETED
                    )
                finally:
                    for task in tasks:
                        task.cancel()
            for task in done:
                task.result()
        handle.closing = handle.closing or not handle.woken.is_set()

    async def _wake_on_news(self, handle: _Handle) -> None:
        """Wait for something to record, such as a job that has ended or begun to listen."""
        assert handle.driver
        await handle.driver.runtime.woken.wait()
        handle.woken.set()

    async def _wake_on_new_command(self, log: Log, handle: _Handle, seen: set[str]) -> None:
        """Wait for a command from another process, or for the session to have another owner."""
        with contextlib.suppress(Fenced):
            while all(command.id in seen for command in await log.inbox()):
                await self.services.store.wait_for_inbox(log.lease)
            handle.idle.clear()
            handle.woken.set()

    # Work that needs no driver

    async def apply_unowned(self, session: str, sent: Command, *, supervised: bool) -> None:
        """Own a session just long enough to apply decisions and interrupts. No call runs.

        If `sent` asks for a compaction, that is done too, except in the fleet, whose workers
        have the API keys.
        """
        async with acquire_log(self.services, session, self.watchers.observer(session)) as log:
            await apply_interrupts(log, self.services.now(), supervised=supervised)
            await _apply_without_driver(self.services, log, supervised=supervised)
            if isinstance(sent, Compact) and not supervised and sent in await log.inbox():
                settings = self.settings(log.state)
                models = Models(self.services, log, settings)
                try:
                    await Compactor(self.services, log, settings, models).run(sent)
                finally:
                    await models.close()
                await log.commit()

    async def rewind(
        self,
        session: str,
        request: RewindRequest,
        files: Workspace,
        settings: Settings,
        *,
        preview: bool,
    ) -> Preview:
        """Rewind a session that is not running. `files` and `settings` serve if it is closed."""
        services = self.services
        async with (
            self._between_runs(session) as (log, driver),
            contextlib.AsyncExitStack() as stack,
        ):
            if parent := log.state.parent_session:
                raise UsageError(f"{session} is a subagent. Rewind {parent} instead.")
            if not driver:
                opened = await stack.enter_async_context(files.open(log))
                recording = opened.recording(services, log, settings, lambda: "outside")
                stack.push_async_callback(recording.close)

            async def rewind_own(preview: bool) -> Preview:
                if driver:
                    return await driver.rewind(request, preview=preview)
                act = plan_rewind if preview else rewind
                return await act(services.store, log, recording, request)

            return await rewind_with_merges(
                services, log, settings, request, rewind_own, preview=preview
            )

    @contextlib.asynccontextmanager
    async def idle_runtime(
        self, session: str, files: Workspace, settings: Settings
    ) -> AsyncIterator[Runtime]:
        """The runtime of a session that is not running. The arguments serve if it is closed."""
        async with self._between_runs(session) as (log, driver):
            if driver:
                yield driver.runtime
            else:
                async with open_for_files(self.services, log, files, settings) as runtime:
                    yield runtime

    @contextlib.asynccontextmanager
    async def _between_runs(self, session: str) -> AsyncIterator[tuple[Log, Driver | None]]:
        """Keep a session from running during the block. It has a driver if it is open here."""
        if self.is_busy(session):
            raise RedeaError(f"Session {session} is running. Interrupt it first.")
        if (handle := self._handles.get(session)) and handle.driver and not handle.closing:
            async with handle.working:
                yield handle.driver.log, handle.driver
            return
        if handle:
            await asyncio.wait([handle.task])
        async with acquire_log(self.services, session, self.watchers.observer(session)) as log:
            yield log, None

    # Queries

    @property
    def owned_sessions(self) -> list[str]:
        """The sessions that this process owns."""
        return list(self._handles)

    def is_busy(self, session: str) -> bool:
        """Whether this process is working on the session, or is about to."""
        return session in self._handles and not self._handles[session].idle.is_set()

    async def until_idle(self, session: str) -> None:
        """Wait until this process has no work for the session. Raises what its work failed on."""
        while (handle := self._handles.get(session)) and not (
            self._linger and handle.idle.is_set()
        ):
            await (handle.idle.wait() if self._linger else asyncio.wait([handle.task]))
        if error := self._errors.get(session):
            raise error

    async def until_closed(self, session: str) -> None:
        """If the session is about to be closed after a run, wait for that, but for no later run."""
        handle = self._handles.get(session)
        if handle and handle.driver and handle.opened.done() and handle.driver.log.state.ended:
            await asyncio.wait([handle.task])

    async def folded(self, session: str) -> Folded:
        """The session's state and ledger, which must not be changed.

        For a session that is open here, they include events that are not committed yet.
        """
        handle = self._handles.get(session)
        if handle and handle.driver and (log := handle.driver.log).ledger.seq:
            return Folded(log.state, log.ledger)
        # A web page makes several requests at once, so the result is kept for a moment.
        folded = self._cache.get(session)
        if folded is None or folded.ledger.seq != await self.services.store.head(session):
            self._cache[session] = folded = await load(self.services.store, session)
            asyncio.get_running_loop().call_later(_CACHED_FOR, self._cache.pop, session, None)
        if not folded.ledger.seq:
            raise UsageError(f"There is no session {session}.")
        return folded

    def settings(self, state: State, layers: Sequence[Layer] | None = None) -> Settings:
        """The settings that a session would run with here. The default layers are the manager's."""
        paths, environ = self.services.paths, self.services.environ
        workspace = state.folder or check_workspace(self.options.workspace)
        layers = self.options.layers if layers is None else layers
        return configure_session(paths, environ, workspace, state.settings, layers).settings

    def unrecorded_endings(self, session: str) -> Mapping[int, str]:
        """How the jobs of an open session ended that its next step will report, by number."""
        handle = self._handles.get(session)
        return handle.driver.runtime.jobs.unrecorded_endings() if handle and handle.driver else {}

    def extension_commands(self, session: str) -> Mapping[str, str]:
        """The slash commands of an open session's extensions, each with its description."""
        handle = self._handles.get(session)
        return handle.driver.runtime.plugins.provided.commands if handle and handle.driver else {}


async def _apply_without_driver(services: Services, log: Log, *, supervised: bool) -> None:
    """Record the decisions that wait, which needs no model, sandbox or tool."""
    commands = await log.inbox()
    await apply_without_runtime(services, log, commands)
    # Drop the `Resume`s that came with the decisions, unless a worker will act on them. Otherwise
    # merely opening the session would start a run.
    if not (supervised and should_run(log.state, commands, services.now(), supervised=True)):
        drop_resumes(log, (c for c in commands if isinstance(c, Resume) and c.if_waiting))
    await log.commit()
