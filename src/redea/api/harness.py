"""The `Harness`, which runs sessions for a program, and the `Session`, a handle on one."""

import asyncio
import contextlib
import os
import time
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Literal, Self, overload

from redea.api.arguments import History, StrPath, Task, as_history, as_key, as_prompt
from redea.api.events import Delta, Event, public_usage
from redea.api.results import Merge, Request, Result, Rewind
from redea.api.streams import Stream, public_items
from redea.config.declarations import BUILTIN_TOOLS, ROLE, STANDALONE
from redea.config.options import Options, check_session_id
from redea.config.paths import local_user
from redea.directors.builtin import SCHEMA
from redea.directors.contract import Director
from redea.errors import RedeaError, UsageError
from redea.extensions.adapter import as_tool
from redea.extensions.calling import DEPS
from redea.extensions.declare import refuse_while_loading
from redea.extensions.flow import Workflow
from redea.extensions.settings import EXTENSIONS
from redea.extensions.values import from_json, json_schema
from redea.inference.settings import BASE_URL, MODEL
from redea.journal.contract import SessionOwned
from redea.service.client import envelope
from redea.service.library import LibraryClient
from redea.service.manager import Start
from redea.session import commands
from redea.session import events as e
from redea.session.messages import Said, valid
from redea.settings.layers import Layer
from redea.views.merges import MergeRequest
from redea.views.rewinds import RewindRequest

_POLL = 0.05  # seconds between looks at a session that is busy with another turn
_IDLE_OWNER = 10.0  # seconds for which a message waits for an owner that runs nothing


class Harness:
    """Runs any number of sessions at once. Use it with `async with`.

    Leaving the block stops the runs that are under way, and each can be resumed.
    """

    def __init__(
        self,
        *,
        model: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        workspace: StrPath | None = None,
        tools: Sequence[Callable[..., Any]] = (),
        deps: Any = None,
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
        self._answer, self._deps = answer, deps
        self._key = None if api_key is None else as_key(api_key, model)
        self._open: LibraryClient | None = None
        self._exits = contextlib.AsyncExitStack()
        # A session's messages wait for its lock, which keeps them in order.
        self._senders = weakref.WeakValueDictionary[str, asyncio.Lock]()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as exits:
            client = await exits.enter_async_context(await self._connect())
            if self._key:
                client.use_key(self._key)
            self._open, self._exits = client, exits.pop_all()
        return self

    async def _connect(self) -> AbstractAsyncContextManager[LibraryClient]:
        return LibraryClient.connect(self._options)

    async def __aexit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        self._open = None
        await self._exits.aclose()

    @property
    def _client(self) -> LibraryClient:
        if self._open is None:
            raise UsageError("Use the harness inside `async with redea.Harness(...) as harness:`.")
        return self._open

    async def start(
        self, task: Task, *, session: str | None = None, deps: Any = None, history: History = ()
    ) -> "Session":
        """Start a prompt or a workflow. If `session` exists, go on with it instead."""
        name, task = self._client.session_name(session), task() if callable(task) else task
        if not isinstance(task, Workflow):
            start = Start(as_prompt(task), only_if_new=True, history=as_history(history))
        elif history:
            raise UsageError("A workflow takes no `history`. Put it in the prompt of `flow.agent`.")
        else:
            start = Start(workflow=task)
        started = Session(self, name, deps)
        with started._with_deps():
            await self._client.start(name, start)
        return started

    async def run(
        self, task: Task, *, session: str | None = None, deps: Any = None, history: History = ()
    ) -> Result:
        """Start, and wait. Cancelling this interrupts the run."""
        started = await self.start(task, session=session, deps=deps, history=history)
        try:
            return await started.wait()
        except asyncio.CancelledError:
            await started.interrupt()
            raise

    async def send(
        self,
        text: str,
        *,
        session: str | None = None,
        id: str | None = None,
        deps: Any = None,
        history: History = (),
    ) -> Result:
        """Add a turn to a conversation, which starts if need be, and wait for the answer.

        If `id` was sent before, nothing is added: that turn is finished, or reported. Cancelling
        this leaves the turn running.
        """
        stream = await self.stream(text, session=session, id=id, deps=deps, history=history)
        return await stream.wait()

    async def stream(
        self,
        text: str,
        *,
        session: str | None = None,
        id: str | None = None,
        deps: Any = None,
        history: History = (),
    ) -> Stream:
        """As `send`, but return the turn's `Stream` as soon as the message is stored."""
        handle = Session(self, self._client.session_name(session), deps)
        return await handle._begin_turn(as_prompt(text, id=id), as_history(history))

    async def open(self, session: str, *, deps: Any = None) -> "Session":
        """A session that exists. Nothing runs until it is resumed or sent a message."""
        await self._client.status(check_session_id(session))
        return Session(self, session, deps)

    async def unfinished(self) -> list[str]:
        """The ids of this workspace's sessions that a crash or a shutdown has stopped."""
        return await self._client.unfinished()


class Session:
    """A handle on a session, whichever process drives it. The runs that it starts get its deps."""

    def __init__(self, harness: Harness, id: str, deps: Any = None) -> None:
        self._harness, self.id = harness, id
        self._deps = harness._deps if deps is None else deps

    @property
    def _client(self) -> LibraryClient:
        return self._harness._client

    @contextlib.contextmanager
    def _with_deps(self) -> Iterator[None]:
        """A run that starts in this block has this handle's deps."""
        token = DEPS.set(self._deps)
        try:
            yield
        finally:
            DEPS.reset(token)

    async def _enqueue(self, command: commands.Command) -> None:
        with self._with_deps():
            await self._client.send(self.id, command)

    async def send(self, text: str, *, id: str | None = None) -> Result:
        """As `Harness.send`."""
        return await (await self.stream(text, id=id)).wait()

    async def stream(self, text: str, *, id: str | None = None) -> Stream:
        """As `Harness.stream`."""
        return await self._begin_turn(as_prompt(text, id=id), ())

    async def _begin_turn(self, prompt: commands.Prompt, history: Sequence[Said]) -> Stream:
        with self._with_deps():
            if await self._client.has_message(self.id, prompt.id):
                await self._client.continue_turn(self.id, prompt.id)
            else:
                async with self._harness._senders.setdefault(self.id, asyncio.Lock()):
                    await self._send_when_free(prompt, history)
        after = await self._client.turn_begins_after(self.id, prompt.id)

        def events(deltas: bool) -> AsyncGenerator[Event | Delta]:
            return public_items(self._client.follow_turn(self.id, after), after, deltas)

        async def wait() -> Result:
            return await self._result(await self._client.wait_for_turn(self.id, after), after)

        return Stream(self.id, events, wait)

    async def _send_when_free(self, prompt: commands.Prompt, history: Sequence[Said]) -> None:
        """Wait for the run under way, in any process. It may be that of the same message."""
        start, last_busy = Start(prompt, history=history, exclusive=True), time.monotonic()
        while not await self._client.has_message(self.id, prompt.id):
            if await self._client.begin_turn(self.id, start):
                return
            if not await self._client.head(self.id) or (await self._client.status(self.id)).busy:
                last_busy = time.monotonic()
            elif time.monotonic() - last_busy > _IDLE_OWNER:
                raise SessionOwned(self.id, await self._client.owner(self.id))
            await asyncio.sleep(_POLL)
        await self._client.continue_turn(self.id, prompt.id)

    async def wait(self) -> Result:
        """How the present run ends, or how the last one did. Its usage is the whole session's."""
        with self._with_deps():
            return await self._result(await self._client.wait(self.id), 0)

    async def _result(self, ended: e.RunEnded, after: int) -> Result:
        outcome, text, value = ended.outcome, await self._client.exact_text(self.id, ended), None
        if outcome == "done" and self._harness._answer is not None:
            try:
                value = from_json(self._harness._answer, text)
            except ValueError as error:
                outcome, text = "failed", f"The answer is not of the type asked for: {error}"
        spent = await self._client.spent(self.id, after, ended)
        usage = public_usage(spent.usage, None if spent.unpriced else spent.cost)
        requests = [] if ended.outcome == "done" else await self.requests()
        return Result(outcome, text, self.id, value, ended.changed_checks, usage, requests)

    async def requests(self) -> list[Request]:
        """The approvals and questions that wait now, the oldest first."""
        return [
            Request(r.seq, r.name, given, r.summary, r.preview, r.reason, r.choices, r.approvers)
            for r, given in await self._client.requests(self.id)
        ]

    async def history(self) -> list[dict[str, str]]:
        """What the user and the model have said so far, in the form that `history=` takes."""
        return [
            {"role": "user" if isinstance(x, e.UserMessage) else "assistant", "content": x.text}
            for x in await self._client.events(self.id)
            if isinstance(x, e.UserMessage | e.AssistantMessage) and x.text.strip()
        ]

    @overload
    def events(self, after: int = 0, *, deltas: Literal[False] = False) -> AsyncIterator[Event]: ...
    @overload
    def events(self, after: int = 0, *, deltas: bool) -> AsyncIterator[Event | Delta]: ...
    def events(self, after: int = 0, *, deltas: bool = False) -> AsyncIterator[Event | Delta]:
        """The events after this `seq`, up to the end of the present run.

        With `deltas`, the text of each reply comes before its event, whole and once.
        """
        return public_items(self._client.follow(self.id, after), after, deltas)

    async def steer(self, text: str, *, queue: bool = False) -> None:
        """Send a message. It enters at the next step, or with `queue` after the present task.
        If nothing is running, it starts a run."""
        await self._enqueue(as_prompt(text, queue=queue))

    async def resume(self) -> None:
        """Go on with a run that was interrupted, failed or crashed."""
        with self._with_deps():
            await self._client.start(self.id, Start())

    async def decide(
        self,
        approve: bool,
        *,
        request: Request | int | None = None,
        by: str | None = None,
        scope: Literal["once", "session", "always"] = "once",
        reason: str = "",
    ) -> None:
        """Answer a request for approval, by default the oldest. The run then goes on.

        `by` names who decides, and is by default the user who runs this process. `reason` is told
        to the model: why the call was denied, or the answer to its question.
        """
        # Truthiness would approve by mistake: the string "false", a Request or a coroutine is true.
        if approve not in (True, False, None):
            raise UsageError(f"`approve` is True or False, not {approve!r:.60}.")
        if scope not in ("once", "session", "always"):
            raise UsageError(f"`scope` is once, session or always, not {scope!r}.")
        if by is not None and not (isinstance(by, str) and by.strip() and by.isprintable()):
            raise UsageError(f"`by` is the name of who decides, on one line, not {by!r:.60}.")
        if not isinstance(wanted := getattr(request, "id", request), int | None):
            raise UsageError(f"`request` is a Request or its id, a number, not {request!r:.60}.")
        seq = (await self._client.status(self.id)).request(self.id, wanted).seq
        sender = envelope() | ({"actor": by} if by else {})
        decision = (
            commands.Approve(seq, scope, valid(reason), **sender)
            if approve
            else commands.Deny(seq, valid(reason), **sender)
        )
        with self._with_deps():
            await self._client.decide(self.id, decision)

    async def interrupt(self) -> None:
        """Stop the run, and return when it has stopped."""
        await self._enqueue(commands.Interrupt(**envelope()))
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
        return Session(self._harness, forked.id, self._deps)

    async def merge(
        self, *, branch: str = "", include: Sequence[str] = (), preview: bool = False
    ) -> Merge:
        """Bring an isolated session's work into the real folder, or make it a branch there."""
        request = MergeRequest(local_user(), branch, include=tuple(include))
        found = await self._client.merge(self.id, request, preview=preview)
        files = [change.path for change in found.files]
        return Merge(files, found.conflicts, found.left, found.commits, found.lost)
