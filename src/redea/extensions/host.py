"""The engine's interface to a session's extension files, which run in worker processes."""

import asyncio
import collections
import itertools
import os
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from redea.directors.contract import Turn
from redea.errors import RedeaError, UsageError
from redea.extensions import messages as m
from redea.extensions.adapter import CallListener, make_invoke, make_tool, state_changes
from redea.extensions.declare import refuse_while_loading
from redea.extensions.runners import Listener, WorkerPool
from redea.extensions.settings import DECLARED_SETTINGS, EXT, check_keys
from redea.session.changes import Fact, Stored, digest_of
from redea.session.events import Frame, Hook, Ruling
from redea.session.messages import Call, Json, arguments_of
from redea.settings.declare import Settings
from redea.tools.contract import Context, Outcome, Tool

_MAX_FILE_BYTES = 4 << 20
_MAX_COMMAND_LINES = 20
_HOOK_TIMEOUT = 30.0
_COMMAND_TIMEOUT = 300.0
_DIRECTOR_TIMEOUT = 300.0


class LoadedExtensions(Struct):
    """What a session's extension files provide."""

    digests: Mapping[str, str] = {}  # of each file and module as it was loaded, by path
    tools: Sequence[Tool] = ()
    directors: Sequence[Frame] = ()  # to put on the stack, outermost first
    classes: frozenset[str] = frozenset()  # the names of the Director classes that `consult` knows
    commands: Mapping[str, str] = {}  # each slash command's description
    warnings: Sequence[str] = ()  # for the user
    modules: Mapping[str, bytes] = {}  # the source of those that the files import from beside them


class ExtensionHost:
    """Loads extension files, and calls their hooks, slash commands and Directors."""

    def __init__(
        self, paths: Sequence[str], settings: Settings, workspace: str, environ: Mapping[str, str]
    ) -> None:
        refuse_while_loading()
        self._paths, self._workspace = paths, workspace
        self._load = m.Load([], {}, settings[EXT])
        self._pool = WorkerPool(self._load, workspace, environ)
        self._catalog = m.Catalog()

    async def load(self, modules: Mapping[str, bytes] = {}) -> LoadedExtensions:
        """Start a worker on the files. Raises UsageError for a bad file or a bad setting.

        `modules` are sources to import in place of what is at their paths now.
        """
        self._load.siblings = dict(modules)
        files = self._load.files = _read_files(self._paths, self._workspace)
        try:
            if files:
                self._catalog = await self._pool.start()
            declared = {*self._catalog.settings, *DECLARED_SETTINGS}
            warnings = check_keys(self._load.settings, declared)
        except BaseException:
            await self.close()
            raise
        commands, modules = self._functions("command"), self._catalog.siblings
        sources = {file.path: file.code for file in files} | modules
        return LoadedExtensions(
            {path: digest_of(code) for path, code in sources.items()},
            [make_tool(info, self._pool) for info in self._functions("tool").values()],
            self._catalog.directors,
            frozenset(self._catalog.director_classes),
            {name: info.spec.description.partition("\n")[0] for name, info in commands.items()},
            warnings,
            modules,
        )

    async def before_call(self, ctx: Context, call: Call) -> tuple[str | None, tuple[Fact, ...]]:
        """Return a reason to refuse the call, if a hook gives one or fails, and state changes."""
        facts: list[Fact] = []
        for name, hook in self._functions("before_call").items():
            finished = await self._run_hook(ctx, hook, call, {}, facts)
            if finished.failure:
                return f"The hook `{name}` failed: {finished.text}", tuple(facts)
            if finished.text is not None:
                return finished.text or f"The hook `{name}` refused it.", tuple(facts)
        return None, tuple(facts)

    async def after_call(self, ctx: Context, call: Call, outcome: Outcome) -> Outcome:
        """Return the outcome as the hooks leave it. A hook that fails only adds an alert."""
        text, facts, alerts = outcome.text, list(outcome.facts), list(outcome.alerts)
        for name, hook in self._functions("after_call").items():
            result = {"result": text.encode(errors="replace").decode(), "status": outcome.status}
            finished = await self._run_hook(ctx, hook, call, result, facts)
            if finished.failure:
                alerts.append(f"The hook `{name}` failed after `{call.name}`: {finished.text}")
            elif finished.text is not None:
                text = finished.text
        return replace(outcome, text=text, facts=tuple(facts), alerts=tuple(alerts))

    async def command(self, ctx: Context, name: str, argument: str) -> Outcome:
        """Run a slash command. Its text is a prompt for the model, and its alerts are shown."""
        if (info := self._functions("command").get(name)) is None:
            raise UsageError(f"There is no command /{name}.")
        invoke, listener = make_invoke(ctx, info, "run", {"text": argument}), _CommandListener(ctx)
        finished = await self._invoke(invoke, listener, _COMMAND_TIMEOUT)
        facts, alerts = state_changes(info, finished), tuple(listener.lines)
        if finished.failure:
            return Outcome(f"/{name} failed: {finished.text}", "error", alerts=alerts)
        return Outcome(finished.text or "", facts=facts, alerts=alerts)

    async def consult(self, frame: Frame, hook: Hook, turn: Turn) -> Ruling:
        """Call a Director's hook. Raises RedeaError if it fails, or whatever `turn` raises."""
        try:
            async with asyncio.timeout(_DIRECTOR_TIMEOUT) as limit:
                reply = await self._pool.request(m.Consult(frame, hook), _TurnListener(turn, limit))
        except TimeoutError:
            if not limit.expired():
                raise
            reply = _timed_out(_DIRECTOR_TIMEOUT)
        if isinstance(reply, m.Finished):
            raise RedeaError(f"{frame.name}.{hook} failed: {reply.text}")
        assert isinstance(reply, m.Ruled)
        return reply.ruling

    async def close(self) -> None:
        await self._pool.close()

    def _functions(self, kind: m.FunctionKind) -> dict[str, m.FunctionInfo]:
        return {info.spec.name: info for info in self._catalog.functions if info.kind == kind}

    async def _run_hook(
        self, ctx: Context, hook: m.FunctionInfo, call: Call, extra: Json, facts: list[Fact]
    ) -> m.Finished:
        """Run a hook on the state as the unrecorded `facts` will leave it, and add its own."""
        arguments = {"name": call.name, "arguments": arguments_of(call), **extra}
        invoke = make_invoke(ctx, hook, "run", arguments)
        for fact in facts:
            if isinstance(fact, Stored) and fact.scope == hook.scope:
                kept = {k: v for k, v in invoke.state.items() if k not in fact.removed}
                invoke.state = kept | fact.values
        finished = await self._invoke(invoke, CallListener(ctx), _HOOK_TIMEOUT)
        facts += state_changes(hook, finished)
        return finished

    async def _invoke(self, invoke: m.Invoke, listener: Listener, seconds: float) -> m.Finished:
        """Run a hook or a command. A time-out or a crash becomes a failed result."""
        try:
            async with asyncio.timeout(seconds):
                return await self._pool.invoke(invoke, listener)
        except TimeoutError:
            return _timed_out(seconds)
        except RedeaError as error:
            return m.Finished(str(error), "error")


def _timed_out(seconds: float) -> m.Finished:
    return m.Finished(f"It took over {seconds:g} s, and was killed.", "error")


class _CommandListener(CallListener):
    """Keeps a slash command's progress for the user, since it has no call for watchers to see."""

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.lines = collections.deque[str](maxlen=_MAX_COMMAND_LINES)

    def printed(self, text: str) -> None:
        self.lines.append(text)


class _TurnListener(Listener):
    """Answers a Director's questions about its `Turn`."""

    def __init__(self, turn: Turn, limit: asyncio.Timeout) -> None:
        self._turn, self._limit = turn, limit

    async def handle(self, message: m.Interim) -> m.Answer:
        assert isinstance(message, m.AskTurn)
        now = asyncio.get_running_loop().time
        left = (self._limit.when() or 0.0) - now()
        self._limit.reschedule(None)  # a slow check is not the Director's own time
        member = getattr(self._turn, message.member)
        if message.member == "recent":  # a generator, of which the worker asks for one item
            value = next(itertools.islice(member(), int(message.arguments[0]), None), None)
        else:
            value = await member(*message.arguments) if callable(member) else member
        self._limit.reschedule(now() + left)
        return m.Answer(value)


def _read_files(paths: Sequence[str], workspace: str) -> list[m.ExtensionFile]:
    """Read each file once, even if two paths lead to it. Relative paths start at the workspace."""
    files: dict[str, m.ExtensionFile] = {}
    for given in paths:
        path = os.path.abspath(os.path.join(workspace, os.path.expanduser(given)))
        if not os.path.isfile(path):
            what = "is not a file" if os.path.exists(path) else "does not exist"
            raise UsageError(f"The extension {path} {what}. Name a Python file.")
        try:
            with open(path, "rb") as file:
                code = file.read(_MAX_FILE_BYTES + 1)
        except OSError as error:
            raise UsageError(f"The extension {path} cannot be read: {error.strerror}.") from None
        if len(code) > _MAX_FILE_BYTES:
            raise UsageError(f"The extension {path} is over {_MAX_FILE_BYTES >> 20} MiB.")
        # State is tied to the name alone, so it follows a session to another folder or machine.
        scope = f"file:{os.path.basename(path)}"
        if any(other.scope == scope for other in files.values()):
            scope = f"file:{os.path.relpath(path, workspace)}:{len(files)}"
        files.setdefault(os.path.realpath(path), m.ExtensionFile(path, scope, code))
    return list(files.values())
