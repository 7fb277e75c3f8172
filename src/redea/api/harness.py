"""The library's face of the engine."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Literal, Self

from msgspec.structs import replace

from redea.config.declarations import BUILTIN_TOOLS, ROLE
from redea.config.paths import find_paths
from redea.directors.builtin import SCHEMA
from redea.directors.contract import Director
from redea.engine import forking
from redea.engine.decisions import decision
from redea.engine.host import Host
from redea.engine.opening import Options, check_id
from redea.engine.rewinding import Wish
from redea.engine.world import Services, local_user, open_store
from redea.errors import RedeaError, UsageError
from redea.extensions.declare import refuse_while_loading
from redea.extensions.flow import Workflow
from redea.extensions.settings import EXTENSIONS
from redea.inference.contract import Delta
from redea.inference.settings import BASE_URL, MODEL
from redea.session import commands
from redea.session.events import Event
from redea.session.messages import valid
from redea.settings.layers import Layer

StrPath = str | os.PathLike[str]
Task = str | Workflow | Callable[[], Workflow]


@dataclass(frozen=True)
class Result:
    outcome: Literal["done", "failed", "waiting", "limit", "interrupted"]
    text: str  # the answer, or why there is none
    session: str
    value: Any = None  # the answer as the type that was asked for


@dataclass(frozen=True)
class Rewind:
    files: list[str]  # put back, or to be
    conflicts: dict[str, str]  # why, by path; any conflict stops a rewind
    irreversible: list[str]


class Harness:
    """Runs any number of sessions at once. Use it with `async with`.

    Leaving the block stops the runs that are under way, and each can be resumed.
    """

    def __init__(
        self,
        *,
        model: str | None = None,
        base_url: str | None = None,
        workspace: StrPath | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        directors: Sequence[Director] = (),
        extensions: Sequence[StrPath] = (),
        role: str | None = None,
        coding_tools: bool = True,
        answer: Any = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        refuse_while_loading()
        named: dict[str, object] = {
            MODEL.key: model,
            BASE_URL.key: base_url,
            ROLE.key: role,
            BUILTIN_TOOLS.key: None if coding_tools else [],
            EXTENSIONS.key: [os.path.abspath(path) for path in extensions] or None,
        }
        if answer is not None:
            from redea.extensions.shapes import json_schema

            named[SCHEMA.key] = json_schema(answer)
        if tools:
            from redea.extensions.functions import as_tool
        if wrong := [d for d in directors if not isinstance(d, Director)]:
            raise UsageError(f"`directors` takes instances of redea.Director, not {wrong[0]!r}.")
        given = {key: value for key, value in named.items() if value is not None}
        self._options = Options(
            os.path.abspath(workspace or "."),
            [Layer("`settings`", dict(settings or {})), Layer("An argument", given)],
            [as_tool(function) for function in tools],
            tuple(directors),
        )
        self._answer = answer
        self._open: Host | None = None

    async def __aenter__(self) -> Self:
        self._open = Host(await self._services(), self._options)
        return self

    async def _services(self) -> Services:
        paths = find_paths(os.environ)
        return Services(await open_store(paths, os.environ), paths, dict(os.environ))

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        host, self._open = self._host, None
        try:
            await host.close()
        finally:
            await host.services.store.close()

    @property
    def _host(self) -> Host:
        if self._open is None:
            raise UsageError("Use the harness inside `async with redea.Harness(...) as harness:`.")
        return self._open

    async def start(self, task: Task, *, session: str | None = None) -> "Session":
        """Start a prompt or a workflow. If `session` exists, go on with it instead."""
        host = self._host
        name = host.services.new_id() if session is None else check_id(session)
        started = Session(self, name)
        task = task() if callable(task) else task
        if isinstance(task, Workflow):
            await host.start(name, None, options=replace(self._options, workflow=task))
        else:
            await host.start(name, started._prompt(task, queue=False))
        return started

    async def run(self, task: Task, *, session: str | None = None) -> Result:
        """Start, and wait. Cancelling this interrupts the run."""
        started = await self.start(task, session=session)
        try:
            return await started.wait()
        except asyncio.CancelledError:
            await started.interrupt()
            raise

    async def open(self, session: str) -> "Session":
        """A session that exists. Nothing runs until it is resumed or sent a message."""
        await self._host.folded(check_id(session))
        return Session(self, session)


class Session:
    """A handle on a session, whichever process drives it."""

    def __init__(self, harness: Harness, id: str) -> None:
        self._harness, self.id = harness, id

    @property
    def _host(self) -> Host:
        return self._harness._host

    def _prompt(self, text: str, *, queue: bool) -> commands.Prompt:
        if not isinstance(text, str) or not text.strip():
            raise UsageError("A prompt is a string that says what to do.")
        return commands.Prompt(valid(text), queue=queue, **self._host.services.envelope())

    async def wait(self) -> Result:
        """How the present run ends, or how the last one did."""
        ended = await self._host.wait(self.id)
        value = None
        if ended.outcome == "done" and self._harness._answer is not None:
            from redea.extensions.shapes import from_json

            try:
                value = from_json(self._harness._answer, ended.text)
            except ValueError as error:
                return Result(
                    "failed", f"The answer is not of the type asked for: {error}", self.id
                )
        return Result(ended.outcome, ended.text, self.id, value)

    async def events(self, after: int = 0, *, deltas: bool = False) -> AsyncIterator[Any]:
        """The events after this `seq`, up to the end of the present run. Each has the fields that
        `redea log --json` shows. Deltas have `kind` and `text`, but no `seq`."""
        host = self._host
        ending = asyncio.ensure_future(self._end())
        try:
            async with contextlib.aclosing(host.watch(self.id, after)) as items:  # type: ignore[type-var]
                while not (ending.done() and after >= ending.result()):
                    item = await _next(items, ending, after)
                    if item is not None and not isinstance(item, Delta):
                        after = item.seq
                    if item is not None and (deltas or not isinstance(item, Delta)):
                        yield item
        finally:
            ending.cancel()

    async def _end(self) -> int:
        with contextlib.suppress(RedeaError):  # `wait` is where that is raised
            await self._host.wait(self.id)
        return await self._host.services.store.head(self.id)

    async def steer(self, text: str, *, queue: bool = False) -> None:
        """Send a message. It enters at the next step, or with `queue` after the present task.
        If nothing is running, it starts a run."""
        await self._host.send(self.id, self._prompt(text, queue=queue))

    async def resume(self) -> None:
        await self._host.resume(self.id)

    async def decide(
        self,
        approve: bool,
        *,
        request: int | None = None,
        scope: Literal["once", "session", "always"] = "once",
        reason: str = "",
    ) -> None:
        """Answer a request for approval, by default the oldest. The run then goes on."""
        state = (await self._host.folded(self.id)).state
        if request is None and not state.approvals:
            raise RedeaError(f"Nothing in session {self.id} is waiting for a decision.")
        if scope not in ("once", "session", "always"):
            raise UsageError(f"`scope` is once, session or always, not {scope!r}.")
        number = min(state.approvals) if request is None else request
        sent = (
            commands.Approve(number, scope, **self._host.services.envelope())
            if approve
            else commands.Deny(number, valid(reason), **self._host.services.envelope())
        )
        decision(state, sent)
        await self._host.send(self.id, sent)

    async def interrupt(self) -> None:
        """Stop the run, and return when it has stopped."""
        await self._host.send(self.id, commands.Interrupt(**self._host.services.envelope()))
        await self._end()

    async def rewind(
        self, seq: int, *, conversation: bool = True, files: bool = True, preview: bool = False
    ) -> Rewind:
        """Go back to just after an event. With `preview`, only say what that would do."""
        wish = Wish(seq, local_user(), conversation, files)
        found = await self._host.rewind(self.id, wish, preview=preview)
        return Rewind(
            [change.path for change in found.changes], found.conflicts, found.irreversible
        )

    async def fork(
        self,
        seq: int | None = None,
        *,
        session: str | None = None,
        workspace: StrPath | None = None,
    ) -> "Session":
        """A new session from an event. With `workspace`, it gets the files as they were."""
        services = self._host.services
        name = services.new_id() if session is None else check_id(session)
        await forking.fork(
            services, self.id, seq, name, os.fspath(workspace) if workspace else None
        )
        return Session(self._harness, name)


async def _next(
    items: AsyncIterator[Event | Delta], ending: "asyncio.Future[int]", after: int
) -> Event | Delta | None:
    """The next item, or None once it is clear that there will be no more."""
    item = asyncio.ensure_future(anext(items))
    try:
        either: list[asyncio.Future[Any]] = [item, ending]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return await item if item.done() or after < ending.result() else None
    finally:
        item.cancel()
        await asyncio.wait([item])
