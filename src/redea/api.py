"""The library: `redea.run`, and the `Harness` and `Session` that it is built on."""

import asyncio
import contextlib
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Literal, Self, TypeVar

from redea.config.declarations import BUILTIN_TOOLS, ROLE, STANDALONE
from redea.config.options import Options, check_session_id
from redea.config.paths import local_user
from redea.directors.builtin import SCHEMA
from redea.directors.contract import Director
from redea.errors import RedeaError, UsageError
from redea.extensions.adapter import as_tool
from redea.extensions.declare import refuse_while_loading
from redea.extensions.flow import Workflow
from redea.extensions.settings import EXTENSIONS
from redea.extensions.values import from_json, json_schema
from redea.inference.contract import Delta
from redea.inference.settings import BASE_URL, MODEL
from redea.service.client import envelope
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session import commands
from redea.session.messages import valid
from redea.settings.layers import Layer
from redea.views.merges import MergeRequest
from redea.views.rewinds import RewindRequest

StrPath = str | os.PathLike[str]
Task = str | Workflow | Callable[[], Workflow]


@dataclass(frozen=True)
class Result:
    """How a run ended."""

    outcome: Literal["done", "failed", "waiting", "limit", "interrupted"]
    text: str  # the answer, or why there is none
    session: str
    value: Any = None  # the answer as the type that was asked for
    changed_checks: tuple[str, ...] = ()  # files of a check that passed, which the session changed


@dataclass(frozen=True)
class Rewind:
    """What a rewind has done, or would do."""

    files: list[str]  # put back, or to be
    conflicts: dict[str, str]  # why, by path; any conflict stops a rewind
    irreversible: list[str]
    left: dict[str, str] = field(default_factory=dict)  # why, by path; `include` takes one back
    git: list[str] = field(default_factory=list)  # the changes to git that are undone, or would be
    git_stays: list[str] = field(default_factory=list)  # those that only `git=True` undoes


@dataclass(frozen=True)
class Merge:
    """What a merge has done, or would do."""

    files: list[str]
    conflicts: dict[str, str]  # what happened, by path
    left: dict[str, str]  # why a change stays in the copy, by path; `include` takes it
    commits: list[str]  # what happened to git, in words
    lost: list[str]  # what no merge can bring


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
            STANDALONE.key: None if coding_tools or STANDALONE.key in (settings or {}) else True,
            EXTENSIONS.key: [os.path.abspath(path) for path in extensions] or None,
        }
        if answer is not None:
            named[SCHEMA.key] = json_schema(answer)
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
        self._open: LocalClient | None = None
        self._exits = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._open = await self._exits.enter_async_context(await self._connect())
        return self

    async def _connect(self) -> AbstractAsyncContextManager[LocalClient]:
        return LocalClient.connect(self._options)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._open = None
        await self._exits.aclose()

    @property
    def _client(self) -> LocalClient:
        if self._open is None:
            raise UsageError("Use the harness inside `async with redea.Harness(...) as harness:`.")
        return self._open

    async def start(self, task: Task, *, session: str | None = None) -> "Session":
        """Start a prompt or a workflow. If `session` exists, go on with it instead."""
        name, task = self._client.session_name(session), task() if callable(task) else task
        if isinstance(task, Workflow):
            await self._client.start(name, Start(workflow=task))
        else:
            await self._client.start(name, Start(_prompt(task), only_if_new=True))
        return Session(self, name)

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
        await self._client.status(check_session_id(session))
        return Session(self, session)


class Session:
    """A handle on a session, whichever process drives it."""

    def __init__(self, harness: Harness, id: str) -> None:
        self._harness, self.id = harness, id

    @property
    def _client(self) -> LocalClient:
        return self._harness._client

    async def wait(self) -> Result:
        """How the present run ends, or how the last one did."""
        ended = await self._client.wait(self.id)
        value, text = None, await self._client.exact_text(self.id, ended)
        if ended.outcome == "done" and self._harness._answer is not None:
            try:
                value = from_json(self._harness._answer, text)
            except ValueError as error:
                return Result(
                    "failed", f"The answer is not of the type asked for: {error}", self.id
                )
        return Result(ended.outcome, text, self.id, value, ended.changed_checks)

    async def events(self, after: int = 0, *, deltas: bool = False) -> AsyncIterator[Any]:
        """The events after this `seq`, up to the end of the present run. Each has the fields that
        `redea log --json` shows. Deltas have `kind` and `text`, but no `seq`."""
        async with contextlib.aclosing(self._client.follow(self.id, after)) as items:
            async for item in items:
                if deltas or not isinstance(item, Delta):
                    yield item

    async def steer(self, text: str, *, queue: bool = False) -> None:
        """Send a message. It enters at the next step, or with `queue` after the present task.
        If nothing is running, it starts a run."""
        await self._client.send(self.id, _prompt(text, queue=queue))

    async def resume(self) -> None:
        """Go on with a run that was interrupted, failed or crashed."""
        await self._client.start(self.id, Start())

    async def decide(
        self,
        approve: bool,
        *,
        request: int | None = None,
        scope: Literal["once", "session", "always"] = "once",
        reason: str = "",
    ) -> None:
        """Answer a request for approval, by default the oldest. The run then goes on.

        `reason` is told to the model: why the call was denied, or the answer to its question.
        """
        seq = (await self._client.status(self.id)).request(self.id, request).seq
        if scope not in ("once", "session", "always"):
            raise UsageError(f"`scope` is once, session or always, not {scope!r}.")
        if approve:
            await self._client.send(
                self.id, commands.Approve(seq, scope, valid(reason), **envelope())
            )
        else:
            await self._client.send(self.id, commands.Deny(seq, valid(reason), **envelope()))

    async def interrupt(self) -> None:
        """Stop the run, and return when it has stopped."""
        await self._client.send(self.id, commands.Interrupt(**envelope()))
        with contextlib.suppress(RedeaError):  # `wait` is where that is raised
            await self._client.wait(self.id)

    async def rewind(
        self,
        seq: int,
        *,
        conversation: bool = True,
        files: bool = True,
        preview: bool = False,
        include: Sequence[str] = (),
        git: bool = False,
        keep: Sequence[str] = (),
        restore_uncertain: bool = False,
    ) -> Rewind:
        """Go back to just after an event. With `preview`, only say what that would do."""
        request = RewindRequest(
            seq, local_user(), conversation, files, keep, restore_uncertain, include, git
        )
        found = await self._client.rewind(self.id, request, preview=preview)
        return Rewind(
            [change.path for change in (*found.changes, *found.merged)],
            found.conflicts,
            found.irreversible,
            found.left,
            found.git,
            found.git_stays,
        )

    async def fork(
        self,
        seq: int | None = None,
        *,
        session: str | None = None,
        workspace: StrPath | None = None,
        isolate: bool = False,
    ) -> "Session":
        """A new session from an event. `workspace` or `isolate` gives it the files as they were."""
        folder = os.fspath(workspace) if workspace else None
        forked = await self._client.fork(self.id, seq, session, folder, isolate=isolate)
        return Session(self._harness, forked.id)

    async def merge(
        self, *, branch: str = "", include: Sequence[str] = (), preview: bool = False
    ) -> Merge:
        """Bring an isolated session's work into the real folder, or make it a branch there."""
        request = MergeRequest(local_user(), branch, include=tuple(include))
        found = await self._client.merge(self.id, request, preview=preview)
        files = [change.path for change in found.files]
        return Merge(files, found.conflicts, found.left, found.commits, found.lost)


def _prompt(text: str, *, queue: bool = False) -> commands.Prompt:
    if not isinstance(text, str) or not text.strip():
        raise UsageError("A prompt is a string that says what to do.")
    return commands.Prompt(valid(text), queue=queue, **envelope())


T = TypeVar("T")


def run(
    prompt: Task,
    *,
    model: str | None = None,
    base_url: str | None = None,
    workspace: StrPath | None = None,
    session: str | None = None,
    tools: Sequence[Callable[..., Any]] = (),
    directors: Sequence[Director] = (),
    extensions: Sequence[StrPath] = (),
    role: str | None = None,
    coding_tools: bool = True,
    answer: Any = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Run a prompt or a workflow until it stops. If `session` exists, go on with it instead, or
    report how it ended."""
    harness = Harness(
        model=model,
        base_url=base_url,
        workspace=workspace,
        tools=tools,
        directors=directors,
        extensions=extensions,
        role=role,
        coding_tools=coding_tools,
        answer=answer,
        settings=settings,
    )

    async def work() -> Result:
        async with harness:
            return await harness.run(prompt, session=session)

    return block_on(work())


def block_on(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, from code that is not async."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _in_a_thread(work)
    return asyncio.run(work)


def _in_a_thread(work: Coroutine[Any, Any, T]) -> T:
    """Run it on a loop of its own, since the caller's, as in a notebook, is already running."""
    outcome: Future[T] = Future()
    started: Future[asyncio.Task[Any] | None] = Future()

    async def main() -> None:
        started.set_result(asyncio.current_task())
        try:
            outcome.set_result(await work)
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=asyncio.run, args=[main()], name="redea")
    thread.start()
    try:
        return outcome.result()
    except KeyboardInterrupt:
        if task := started.result():
            with contextlib.suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(task.cancel)
        raise
    finally:
        thread.join()
