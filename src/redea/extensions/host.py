"""A session's extension files, which run in processes that can be killed."""

import asyncio
import difflib
import itertools
import os
from collections.abc import Mapping, Sequence

import msgspec

from redea.directors.contract import Turn
from redea.errors import RedeaError, UsageError
from redea.extensions import declare
from redea.extensions import messages as m
from redea.extensions.adapter import BRIEF, Attendant, adapt, invocation, stored
from redea.extensions.contract import Extensions, Offer
from redea.extensions.pool import Pool
from redea.extensions.settings import EXT
from redea.session.events import Frame, Hook, Ruling
from redea.session.facts import Fact, Stored
from redea.session.files import digest_of
from redea.session.messages import Call, Json, arguments_of
from redea.settings.declare import Settings
from redea.tools.contract import Context, Outcome

_LARGEST = 4 << 20
_COMMAND = 300.0
_DIRECTOR = 300.0


def open_extensions(
    paths: Sequence[str], settings: Settings, workspace: str, environ: Mapping[str, str]
) -> Extensions:
    """Nothing is read or started before `load`. Relative paths start at the workspace."""
    declare.refuse_while_loading()
    return _Host(paths, settings, workspace, environ)


class _Host:
    def __init__(
        self, paths: Sequence[str], settings: Settings, workspace: str, environ: Mapping[str, str]
    ) -> None:
        self._paths, self._workspace = paths, workspace
        self._load = m.Load([], {}, settings[EXT])
        self._pool = Pool(self._load, workspace, environ)
        self._catalog = m.Catalog([], {}, {}, [], [], [], {})

    async def load(self) -> Offer:
        files = self._load.files = _read(self._paths, self._workspace)
        try:
            if files:
                self._catalog = await self._pool.start()
            warnings = _stray_keys(self._load.settings, {*self._catalog.options, *declare.OPTIONS})
        except BaseException:
            await self.close()
            raise
        catalog = self._catalog
        return Offer(
            {file.path: digest_of(file.code) for file in files},
            [adapt(description, self._pool) for description in catalog.tools],
            catalog.directors,
            frozenset(catalog.classes),
            {name: description for name, (description, _) in catalog.commands.items()},
            warnings,
        )

    async def _invoke(self, invoke: m.Invoke, attendant: Attendant, limit: float) -> m.Finished:
        try:
            async with asyncio.timeout(limit):
                return await self._pool(invoke, attendant)
        except TimeoutError:
            return m.Finished(f"It took over {limit:g} s, and was killed.", "error")
        except RedeaError as error:
            return m.Finished(str(error), "error")

    async def _hook(
        self, ctx: Context, role: m.Role, hook: tuple[str, str], given: Json, facts: list[Fact]
    ) -> m.Finished:
        """It sees the state as `facts` will leave it, and adds its own changes to them."""
        name, scope = hook
        invoke = invocation(ctx, role, name, scope, given)
        for fact in facts:
            if isinstance(fact, Stored) and fact.scope == scope:
                kept = {k: v for k, v in invoke.state.items() if k not in fact.removed}
                invoke.state = kept | fact.values
        finished = await self._invoke(invoke, Attendant(ctx), BRIEF)
        facts += stored(scope, finished)
        return finished

    async def before_call(self, ctx: Context, call: Call) -> tuple[str | None, tuple[Fact, ...]]:
        facts: list[Fact] = []
        for hook in self._catalog.hooks.get("before_call", ()):
            finished = await self._hook(ctx, "before_call", hook, _about(call), facts)
            if finished.failure:
                return f"The hook `{hook[0]}` failed: {finished.text}", tuple(facts)
            if finished.text is not None:
                return finished.text or f"The hook `{hook[0]}` refused it.", tuple(facts)
        return None, tuple(facts)

    async def after_call(self, ctx: Context, call: Call, outcome: Outcome) -> Outcome:
        text, facts, alerts = outcome.text, list(outcome.facts), list(outcome.alerts)
        for hook in self._catalog.hooks.get("after_call", ()):
            result = text.encode(errors="replace").decode()
            given = _about(call) | {"result": result, "status": outcome.status}
            finished = await self._hook(ctx, "after_call", hook, given, facts)
            if finished.failure:
                alerts.append(f"The hook `{hook[0]}` failed after `{call.name}`: {finished.text}")
            elif finished.text is not None:
                text = finished.text
        return msgspec.structs.replace(outcome, text=text, facts=tuple(facts), alerts=tuple(alerts))

    async def command(self, ctx: Context, name: str, argument: str) -> Outcome:
        if name not in self._catalog.commands:
            raise UsageError(f"There is no command /{name}.")
        scope, attendant = self._catalog.commands[name][1], _Listener(ctx)
        invoke = invocation(ctx, "command", name, scope, {"text": argument})
        finished = await self._invoke(invoke, attendant, _COMMAND)
        facts = stored(scope, finished)
        if finished.failure:
            return Outcome(
                f"/{name} failed: {finished.text}", "error", alerts=tuple(attendant.said)
            )
        return Outcome(finished.text or "", facts=facts, alerts=tuple(attendant.said))

    async def consult(self, frame: Frame, hook: Hook, turn: Turn) -> Ruling:
        limit, now = asyncio.timeout(_DIRECTOR), asyncio.get_running_loop().time

        async def serve(heard: m.Aside) -> m.Answer:
            assert isinstance(heard, m.AskTurn)
            left = (limit.when() or 0.0) - now()
            limit.reschedule(None)  # a check may take as long as it needs
            answer = m.Answer(await _of_turn(turn, heard.member, heard.arguments))
            limit.reschedule(now() + left)
            return answer

        try:
            async with limit:
                reply = await self._pool.request(m.Consult(frame, hook), serve)
        except TimeoutError:
            if not limit.expired():
                raise
            reply = m.Finished(f"It took over {_DIRECTOR:g} s, and was killed.")
        if isinstance(reply, m.Finished):
            raise RedeaError(f"{frame.name}.{hook} failed: {reply.text}")
        assert isinstance(reply, m.Ruled)
        return reply.ruling

    async def close(self) -> None:
        await self._pool.close()


class _Listener(Attendant):
    """A command has no call for watchers to follow, so its progress is what it tells the user."""

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        self.said: list[str] = []

    async def hear(self, news: m.Progress | m.Detach) -> None:
        if isinstance(news, m.Progress):
            self.printed(news.text)

    def printed(self, text: str) -> None:
        self.said = [*self.said[-19:], text]


async def _of_turn(turn: Turn, member: str, arguments: list[str]) -> object:
    if member == "recent":
        return next(itertools.islice(turn.recent(), int(arguments[0]), None), None)
    found = getattr(turn, member)
    return await found(*arguments) if callable(found) else found


def _about(call: Call) -> Json:
    return {"name": call.name, "arguments": arguments_of(call)}


def _read(paths: Sequence[str], workspace: str) -> list[m.Source]:
    files: dict[str, m.Source] = {}
    for given in paths:
        path = os.path.abspath(os.path.join(workspace, os.path.expanduser(given)))
        if not os.path.isfile(path):
            what = "is not a file" if os.path.exists(path) else "does not exist"
            raise UsageError(f"The extension {path} {what}. Name a Python file.")
        try:
            with open(path, "rb") as file:
                code = file.read(_LARGEST + 1)
        except OSError as error:
            raise UsageError(f"The extension {path} cannot be read: {error.strerror}.") from None
        if len(code) > _LARGEST:
            raise UsageError(f"The extension {path} is over {_LARGEST >> 20} MiB.")
        # By its name alone, so that state follows a session to another folder or machine.
        scope = f"file:{os.path.basename(path)}"
        if any(other.scope == scope for other in files.values()):
            scope = f"file:{os.path.relpath(path, workspace)}:{len(files)}"
        files.setdefault(os.path.realpath(path), m.Source(path, scope, code))
    return list(files.values())


def _stray_keys(table: Json, declared: set[str]) -> list[str]:
    """A near miss is an error. Other keys may belong to an extension that is not loaded now."""
    warnings = []
    for name in _undeclared(table, declared):
        problem = f"No loaded extension declares the setting `ext.{name}`."
        if close := difflib.get_close_matches(name, declared, n=1, cutoff=0.8):
            raise UsageError(f"{problem} Did you mean `ext.{close[0]}`?")
        known = ", ".join(f"ext.{one}" for one in sorted(declared)) or "none"
        warnings.append(f"{problem} They declare: {known}.")
    return warnings


def _undeclared(table: Json, declared: set[str], prefix: str = "") -> list[str]:
    names = []
    for part, value in table.items():
        if (name := prefix + part) not in declared:
            names += _undeclared(value, declared, f"{name}.") if isinstance(value, dict) else [name]
    return names
