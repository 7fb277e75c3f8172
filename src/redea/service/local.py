"""The client for the sessions of a store that this process can open."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import Self

from msgspec.structs import replace

from redea.config.loading import check_attempts, check_models
from redea.config.options import Options
from redea.config.paths import find_paths
from redea.engine.children.attempts import pick_attempt
from redea.engine.children.subagents import merge_stopped
from redea.engine.controls import check_control, check_revocation, find_job
from redea.engine.fork import fork
from redea.engine.history.patches import Patch, patch_of
from redea.engine.inbox import event_for_decision
from redea.engine.inspecting import ReplayCheck, compaction_of, replay, request_of
from redea.engine.isolation.merge import merge_isolated
from redea.engine.log import Folded, branch_events, load, session_rows, waiting_commands
from redea.engine.services import Services, open_store
from redea.engine.workspaces.copies import Isolated
from redea.engine.workspaces.places import Files
from redea.errors import RedeaError, UsageError
from redea.inference.contract import Delta
from redea.journal.contract import SessionOwned, Store
from redea.project.commands import expand, find_commands, name_and_argument
from redea.redaction.marks import MARK, could_be
from redea.service import copies
from redea.service.client import Forked
from redea.service.manager import SessionManager, Start
from redea.service.schedulers import Scheduler, scheduler_for
from redea.session import events as e
from redea.session.commands import (
    Command,
    Compact,
    Decision,
    Interrupt,
    Resume,
    Revoke,
    Settle,
    Withdraw,
    WorkControl,
)
from redea.session.effects import INTERRUPTED, SHUT_DOWN
from redea.session.messages import Json
from redea.session.schedule import implied_resume, should_run, will_run
from redea.settings.declare import Settings
from redea.settings.layers import Layer
from redea.tools.processes import terminal_text
from redea.views.merges import MergeReport, MergeRequest
from redea.views.model_input import CompactionView, ModelRequest
from redea.views.rewinds import Branch, Preview, RewindRequest, branches
from redea.views.stats import Stats, Tally
from redea.views.status import Row, Status, status_of

_DELIVERY_POLL = 0.02  # seconds
_WITHDRAWAL_TIME = 10.0  # seconds
_PAGE = 128  # events


class NotRunning(RedeaError):
    """A session has unfinished work, and no process is going to do it."""


class LocalClient:
    """Starts sessions, sends them commands, follows them and reads them.

    For `linger` seconds after its last work, a session keeps its owner, its sandbox and its jobs.
    """

    def __init__(self, services: Services, options: Options, *, linger: float = 0.0) -> None:
        self.services, self._store = services, services.store
        self._manager = SessionManager(services, options, linger=linger)
        self._left_to_owner: set[str] = set()  # sessions whose last command another process got

    @classmethod
    @contextlib.asynccontextmanager
    async def connect(
        cls,
        options: Options | None = None,
        *,
        linger: float = 0.0,
        environ: Mapping[str, str] = os.environ,
        store: Store | None = None,
    ) -> AsyncIterator[Self]:
        """Open the store that the environment names. Leaving the block stops the runs here."""
        paths = find_paths(environ)
        services = Services(store or await open_store(paths, environ), paths, dict(environ))
        client = cls(services, options or Options(), linger=linger)
        try:
            yield client
        finally:
            try:
                await client.close()
            finally:
                await services.store.close()

    # Starting and stopping

    async def start(self, session: str, start: Start) -> None:
        """Begin a session, or go on with it if it exists. See `SessionManager.start`."""
        if not (start.prompt or start.workflow):
            await self._require(session)
        elif start.prompt and start.only_if_new and await self.head(session):
            await self._require_prompt(session, start.prompt.text)
        await (await self._scheduler(session)).start(session, start)

    async def _require_prompt(self, session: str, text: str) -> None:
        """Refuse to go on from another prompt as if it were this one, or from a safety stop."""
        state, paths = (await self._folded(session)).state, self.services.paths
        forms, sent = [text], [state.prompt]
        name, argument = name_and_argument(text)
        if text.startswith("/") and (
            found := find_commands(state.folder, paths.home, paths.config).get(name)
        ):
            forms.append(expand(found, argument))
        if state.ended and state.ended.cause == "refusal":  # a script's retry is nobody's review
            raise RedeaError(f"{state.ended.text} To go on: `redea resume {session}`.")
        first = await self.read(session, 0, _PAGE)
        # A message that was given as history has no actor.
        sent += [x.text for x in first if isinstance(x, e.UserMessage) and x.actor][:1]
        if not (state.workflow or any(could_be(one, other) for one in sent for other in forms)):
            raise UsageError(
                f"Session {session} exists and has another prompt, so nothing was sent. To add "
                f"this one, use `redea resume {session} PROMPT` or `redea send`, or in the library "
                "`redea.send`. To start afresh, choose another name."
            )

    async def close(self, *, graceful: bool = False) -> None:
        """Stop this process's runs. If `graceful`, each running step gets `run.grace` seconds."""
        await self._manager.close(None if graceful else 0, SHUT_DOWN)

    async def interrupt_all(self) -> None:
        """Interrupt this process's runs as a person would, and let go of their sessions."""
        for session in self.owned_sessions:
            self._manager.interrupt(session)
        await self._manager.close(0, INTERRUPTED)

    async def supervised_sessions(self, workspace: str, *, by_server: bool = True) -> list[str]:
        """The sessions that were running in this workspace, and that should go on.

        They are a server's, or without `by_server` all others.
        """
        found, with_commands = [], await self._store.pending_inboxes()
        for summary in await self._store.sessions(workspace):
            ended = isinstance(summary.run, e.RunEnded) and not summary.run.shutdown
            if summary.owner or (ended and summary.id not in with_commands):
                continue  # which saves reading most logs
            state, inbox = (await self._folded(summary.id)).state, await self._inbox(summary.id)
            is_here = state.folder == workspace and not state.parent_session
            is_ours = is_here and state.supervised == by_server
            if is_ours and should_run(state, inbox, self.services.now(), supervised=True):
                found.append(summary.id)
        return found

    # Commands

    async def enqueue(
        self, session: str, command: Command, blobs: Mapping[str, bytes] = {}
    ) -> bool:
        """Check and redact a command, and put it in the inbox. This process starts no run for it.

        Returns False if it does nothing: its id was sent before, or there is nothing to resume.
        """
        folded = await self._folded(session)
        state = folded.state
        (await self._scheduler(session)).check(command)
        if isinstance(command, Decision):
            if state.parent_session and not isinstance(command, Settle):
                parent = state.parent_session
                raise UsageError(f"{session} is a subagent. Answer in its parent, {parent}.")
            event_for_decision(state, folded.ledger, command)
        elif isinstance(command, WorkControl):
            check_control(state, folded.ledger, command)
        elif isinstance(command, Revoke):
            check_revocation(self.services.paths, state.folder, state, folded.ledger, command.rule)
        elif isinstance(command, Compact) and command.compaction not in (0, *state.compactions):
            known = ", ".join(map(str, state.compactions)) or "none"
            raise RedeaError(f"Event {command.compaction} is no compaction in effect ({known}).")
        elif isinstance(command, Resume) and state.outcome == "done" and not command.values:
            return False
        resume = implied_resume(state, command)
        is_new = await self._store.send(session, self.services.redacted(session, command), blobs)
        # An earlier attempt may have stored the command, and then failed to store its `Resume`.
        if resume and (is_new or any(c.id == command.id for c in await self._inbox(session))):
            await self._store.send(session, resume, {})
        return is_new

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes] = {}) -> None:
        """Enqueue a command, and start a run if it calls for one."""
        is_new = await self.enqueue(session, command, blobs)
        if isinstance(command, Interrupt):
            if is_new:
                self._manager.interrupt(session)
        else:
            await self._wake(session)

    async def _wake(self, session: str) -> None:
        """See that the session's inbox is read: here, or by the process that owns it."""
        if await (await self._scheduler(session)).wake(session):
            self._left_to_owner.discard(session)
        else:
            self._left_to_owner.add(session)

    async def apply_without_run(self, session: str, command: Command, seconds: float) -> bool:
        """Have a command applied without starting a run here. Returns whether that was in time.

        If no process owns the session, this one does for as long as the command takes.
        """
        await self.enqueue(session, command)
        command = self.services.redacted(session, command)
        scheduler = await self._scheduler(session)
        for _ in range(int(seconds / _DELIVERY_POLL) + 1):
            if await self.owner(session) is None:
                with contextlib.suppress(SessionOwned):
                    await self._manager.apply_unowned(session, command, supervised=scheduler.remote)
            if all(waiting.id != command.id for waiting in await self._inbox(session)):
                return True
            await asyncio.sleep(_DELIVERY_POLL)
        return False

    async def withdraw(self, session: str, command: Withdraw) -> None:
        """Take back a waiting message. Raises unless it is certain never to reach the model."""
        before = await self.head(session)
        if not await self.apply_without_run(session, command, _WITHDRAWAL_TIME):
            raise RedeaError("The session does not answer, so the message may still be delivered.")
        found = [x async for x in self.all_events(session, before)]
        if not any(isinstance(x, e.MessageWithdrawn) and x.id == command.message for x in found):
            raise RedeaError("That message no longer waits, so it cannot be taken back.")

    async def was_sent(self, session: str, command_id: str) -> bool:
        return await self._store.was_sent(session, command_id)

    @cached_property
    def redact(self) -> Callable[[str], str]:
        """Hides the secrets of this process's environment in a text."""
        return self.services.redactor().text

    # Following

    async def watch(self, session: str, after: int) -> AsyncGenerator[e.Event | Delta]:
        """Yield each event after this `seq`, for ever, and the live text of runs here."""
        async with contextlib.aclosing(self._manager.watchers.watch(session, after)) as items:
            async for item in items:
                yield item

    async def follow(self, session: str, after: int) -> AsyncGenerator[e.Event | Delta]:
        """As `watch`, but it ends with the session's work. `wait` then says how that ended."""

        async def last_seq() -> int:
            with contextlib.suppress(RedeaError):
                await self.wait(session)
            return await self.head(session)

        until = asyncio.create_task(last_seq())
        try:
            items = self._manager.watchers.watch(session, after, until)
            async with contextlib.aclosing(items):
                async for item in items:
                    yield item
        finally:
            until.cancel()

    async def wait(self, session: str) -> e.RunEnded:
        """Wait until the session has no more work, in any process, and return how it ended."""
        await self._require(session)
        remote, folded = await self.is_remote(session), None
        while True:
            await self._manager.until_idle(session)
            # The log is read last, since whatever has left the inbox or its owner is in it by then.
            inbox = await self._inbox(session)
            has_runner = remote or await self.owner(session) is not None
            folded = folded or await load(self._store, session)
            await folded.catch_up(self._store, session)
            state = folded.state
            due = will_run(state, inbox, self.services.now(), supervised=remote)
            is_running_elsewhere = state.running and session not in self.owned_sessions
            if self._manager.is_busy(session):
                continue
            if has_runner and (due or is_running_elsewhere):
                await self._store.wait_for_events(session, folded.ledger.seq)
            elif due and session in self._left_to_owner:  # it exited without seeing our command
                await self._wake(session)
            elif state.ended and not due:
                return state.ended
            else:
                raise NotRunning(
                    f"Session {session} is not running. `redea resume` goes on with it."
                )

    # One session

    async def status(self, session: str) -> Status:
        remote = await self.is_remote(session)
        inbox, folded = await self._inbox(session), await self._folded(session)
        state, now = folded.state, self.services.now()
        if remote:
            busy = should_run(state, inbox, now, supervised=True)
        elif session in self.owned_sessions:
            busy = self._manager.is_busy(session)
        else:
            busy = state.running and await self.owner(session) is not None
        ended = self._manager.unrecorded_endings(session)
        return status_of(state, folded.ledger, inbox=inbox, busy=busy, remote=remote, endings=ended)

    async def is_remote(self, session: str) -> bool:
        """The same as `Status.remote`, without reading the log."""
        return (await self._scheduler(session)).remote

    async def head(self, session: str) -> int:
        """The `seq` of the latest event, or zero if there is no such session."""
        return await self._store.head(session)

    async def owner(self, session: str) -> str | None:
        """The live process that owns the session, described for people."""
        return await self._store.owner(session)

    async def check_settings(self, session: str, layers: Sequence[Layer]) -> None:
        """Raise UsageError if a session could not run with these settings on top of its own."""
        settings = self._manager.settings((await self._folded(session)).state, layers)
        check_models(settings, self.services.paths, self.services.environ)
        check_attempts(settings, self.services.paths, self.services.environ)

    async def recorded_settings(self, session: str) -> Json:
        return (await self._folded(session)).state.settings

    async def events(self, session: str, after: int = 0) -> list[e.Event]:
        """The events after this `seq` on the present branch."""
        ledger = (await self._folded(session)).ledger
        return [x async for x in branch_events(self._store, session, ledger, ledger.seq, after)]

    async def read(self, session: str, after: int, limit: int) -> list[e.Event]:
        """A page of the log, whatever branch each event is on."""
        return await self._store.read(session, after, limit)

    async def all_events(self, session: str, after: int = 0) -> AsyncIterator[e.Event]:
        """The whole log. It pauses between pages, so that runs go on meanwhile."""
        while page := await self.read(session, after, _PAGE):
            for event in page:
                yield event
            after = page[-1].seq
            await asyncio.sleep(0)

    async def branch_ranges(self, session: str, end: int = 0) -> list[range]:
        """The ranges of `seq` on the branch that ends at this event, by default the latest."""
        ledger = (await self._folded(session)).ledger
        head = min(await self.head(session), ledger.seq)  # the rest is not committed yet
        return ledger.path(min(end, head) or head)

    async def branches(self, session: str) -> list[Branch]:
        found = [event async for event in self.all_events(session)]
        return branches(found, (await self._folded(session)).ledger)

    async def output(self, session: str, seq: int) -> str | None:
        """All the output of the call or job whose end is this event."""
        match await self.read(session, seq - 1, 1):
            case [e.ToolResult(output=None) as result]:
                return result.text
            case [e.ToolResult(output=str(digest)) | e.JobEnded(output=str(digest))]:
                if (data := await self._store.blob(digest)) is not None:
                    return data.decode(errors="replace")
        return None

    async def job_output(self, session: str, job: int | None) -> str:
        """All the output so far of a job, or else of the command that runs in the foreground."""
        state = (await self._folded(session)).state
        if job is None and not state.running_command:
            job = min(state.awaited_commands, default=None)
        found = None if job is None else find_job(state, job)
        if not (origin := found.origin if found else state.running_command):
            raise RedeaError("No command of the model's is running.")
        # The spool stays until the job's end is committed.
        data = self._store.spools.open(origin.key).read()
        if found and found.end:
            data = (await self._store.blob(found.end.output) or data) if found.end.output else b""
        elif not data and await self.is_remote(session):
            raise RedeaError("It runs on a worker, so its output can be read once it has ended.")
        return terminal_text(data)

    async def request(self, session: str, seq: int | None) -> ModelRequest:
        return await request_of(self._store, session, (await self._folded(session)).ledger, seq)

    async def compaction(self, session: str, seq: int) -> CompactionView:
        return await compaction_of(self._store, session, (await self._folded(session)).ledger, seq)

    async def stats(self, session: str) -> Stats:
        tally = Tally()
        async for event in self.all_events(session):
            tally.add(event)
        folded = await self._folded(session)
        return tally.result(folded.state, folded.ledger.spent)

    async def diff(
        self, session: str, *, redacted: bool = True, include: Collection[str] = ()
    ) -> Patch:
        """The session's own changes as a patch."""
        await self._record_copy(session)
        return await patch_of(self.services, session, redacted=redacted, include=include)

    async def _record_copy(self, session: str) -> None:
        """Record what a person has changed in the session's copy, if it has one."""
        state = (await self._folded(session)).state
        if (state.copy_of or state.is_attempt) and not await self.owner(session):
            await copies.record_changes(
                self.services, session, await self._stored_settings(session)
            )

    async def exact_text(self, session: str, ended: e.RunEnded) -> str:
        """A run's text. If that is a workflow's answer, it has its secrets and not their marks."""
        has_marks = ended.outcome == "done" and re.search(MARK, ended.text)
        blob = has_marks and (await self._folded(session)).state.exact_answer
        data = await self._store.blob(blob) if blob else None
        return ended.text if data is None else data.decode()

    async def notes_on_result(self, session: str, ended: e.RunEnded) -> list[str]:
        """What the user must know about a finished run because of where it ran."""
        return await (await self._scheduler(session)).notes_on_result(session, ended)

    async def replay(self, session: str) -> list[ReplayCheck]:
        return [check async for check in replay(self._store, session)]

    async def rewind(self, session: str, request: RewindRequest, *, preview: bool) -> Preview:
        state, scheduler = (await self._folded(session)).state, await self._scheduler(session)
        files, settings = scheduler.workspace(session, state), scheduler.settings(state)
        return await self._manager.rewind(session, request, files, settings, preview=preview)

    async def fork(
        self,
        session: str,
        seq: int | None = None,
        name: str | None = None,
        folder: str | None = None,
        *,
        isolate: bool = False,
    ) -> Forked:
        """Copy a session up to an event. With `folder` or `isolate` it gets the files as they were.

        Without a folder, the fork of a session that works in a copy gets a copy too.
        """
        (await self._scheduler(session)).check_fork(session, folder)
        if folder and isolate:
            raise UsageError("Give a fork either a folder or --isolate, not both.")
        name, state, copy = self.session_name(name), (await self._folded(session)).state, None
        if isolate or (not folder and (state.copy_of or state.is_attempt)):
            settings, real = await self._stored_settings(session), await self._real_folder(session)
            copy = Isolated(self.services, name, real, settings)
        warnings = await fork(self.services, session, seq, name, folder, copy)
        self._manager.note_fork(session, name)
        return Forked(name, warnings)

    # A session's own copy of the files

    async def merge(self, session: str, request: MergeRequest, *, preview: bool) -> MergeReport:
        """Merge an isolated session into its real folder, or a child into its parent's files."""
        state = (await self._folded(session)).state
        owner, is_attempt = state.parent_session or session, state.is_attempt
        is_stopped = session in (await self._folded(owner)).ledger.stopped
        if state.parent_session and not (is_attempt or is_stopped):
            raise UsageError(f"{session} is a subagent, whose parent merges its work.")
        state, scheduler = (await self._folded(owner)).state, await self._scheduler(owner)
        if scheduler.remote:
            raise UsageError(
                f"Session {owner} runs on the fleet. `redea diff {session}` prints its work."
            )
        files, settings = scheduler.workspace(owner, state), scheduler.settings(state)
        async with self._manager.idle_runtime(owner, files, settings) as runtime:
            if owner == session:
                return await merge_isolated(runtime, request, preview=preview)
            merge = pick_attempt if is_attempt else merge_stopped
            return await merge(runtime, session, request, preview=preview)

    @contextlib.asynccontextmanager
    async def entered_copy(self, session: str) -> AsyncIterator[Files]:
        """Open a session's copy, so that a person's own commands can run in it."""
        settings = await self._stored_settings(session)
        async with copies.entered(self.services, session, settings) as files:
            yield files

    async def copy_folder(self, session: str) -> str:
        """A folder in which any program finds a session's copy."""
        return await copies.plain_folder(
            self.services, session, await self._stored_settings(session)
        )

    async def auto_run_changes(self, session: str) -> list[str]:
        return await copies.auto_run_changes(self.services, session)

    async def _stored_settings(self, session: str) -> Settings:
        """The settings of a session, under the trust of the real folder even if it is a child's."""
        state = replace(
            (await self._folded(session)).state, copy_of=await self._real_folder(session)
        )
        return (await self._scheduler(session)).settings(state)

    async def _real_folder(self, session: str) -> str:
        state = (await self._folded(session)).state
        return (
            await self._real_folder(state.parent_session) if state.parent_session else state.folder
        )

    # Many sessions

    def session_name(self, given: str | None) -> str:
        """The given name if it is valid, or else a new one if none is given."""
        return self.services.session_name(given)

    @property
    def owned_sessions(self) -> list[str]:
        """The sessions that this process owns."""
        return self._manager.owned_sessions

    @property
    def busy(self) -> list[str]:
        """The sessions that this process is working on."""
        return list(filter(self._manager.is_busy, self.owned_sessions))

    async def sessions(self, workspace: str | None = None, *, subagents: bool = False) -> list[Row]:
        """The sessions of one workspace or repository, or of all, the latest first."""
        rows = []
        for row in (await session_rows(self._store, workspace)).values():
            if subagents or not row.parent:
                # Only the state shows whether a live run is held up by a request.
                asks = row.status == "running" and (await self.status(row.id)).phase == "waiting"
                rows.append(replace(row, status="waiting") if asks else row)
        return sorted(rows, key=lambda row: -row.updated)

    async def session_ids(self) -> list[str]:
        return [summary.id for summary in await self._store.sessions()]

    async def _scheduler(self, session: str) -> Scheduler:
        return await scheduler_for(self._manager, session)

    async def _require(self, session: str) -> None:
        if not await self.head(session):
            raise UsageError(f"There is no session {session}.")

    async def _folded(self, session: str) -> Folded:
        return await self._manager.folded(session)

    async def _inbox(self, session: str) -> list[Command]:
        return await waiting_commands(self._store, session)
