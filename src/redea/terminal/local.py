"""The link to sessions that run in the terminal's own process."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping

from msgspec.structs import replace

from redea.config.loading import REGISTRY
from redea.directors.builtin import GOAL, PLAN
from redea.engine.dispatching import is_due
from redea.engine.folding import Folded, branch
from redea.engine.host import Host
from redea.engine.inbox import commands_for
from redea.engine.opening import Options, mode_of, settings_of, workspace_of
from redea.engine.world import local_user
from redea.errors import RedeaError
from redea.inference import catalog
from redea.inference.contract import Delta
from redea.inference.settings import MODEL
from redea.journal.contract import Owned, events
from redea.project.markdown import find_commands
from redea.sandbox.settings import BACKEND
from redea.session.commands import Command, Interrupt, Prompt, Set
from redea.session.events import Event
from redea.session.limits import window
from redea.session.state import State
from redea.settings.declare import Settings
from redea.settings.layers import Layer, merge
from redea.terminal import reports
from redea.terminal.link import Names, Report
from redea.views.listing import Row
from redea.views.rewinds import Preview
from redea.views.standing import Status, progress
from redea.views.stats import Stats, Tally


class _Draft:
    """A session that has a name and settings, but that nobody has asked anything yet."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.begun = asyncio.Event()


class LocalLink:
    def __init__(self, host: Host, name: str | None = None) -> None:
        """The host should linger. `name` is for the first new session."""
        self._host, self._services, self._name = host, host.services, name
        self._drafts: dict[str, _Draft] = {}
        self._in_order = asyncio.Lock()
        self._known: tuple[object, Settings] | None = None

    async def new(self) -> str:
        session, self._name = self._name or self._services.new_id(), None
        self._drafts[session] = _Draft(self._host.options)
        return session

    async def open(self, session: str) -> None:
        folded = await self._host.folded(session)
        state = folded.state
        if folded.ledger.task:  # workers run it, and need only be told of a message that waits
            mail = await commands_for(self._services.store, session)
            steers = any(isinstance(command, Prompt) and not command.queue for command in mail)
            if steers and state.outcome == "interrupted":
                await self._host.resume(session)
            return
        waiting = state.outcome == "waiting"
        unfinished = state.running or waiting or any(r.call for r in state.approvals.values())
        with contextlib.suppress(Owned):  # it can be watched and steered all the same
            await (self._host.resume if unfinished else self._host.hold)(session)

    async def leave(self, session: str) -> None:
        self._drafts.pop(session, None)
        await self._host.release(session)

    async def send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> None:
        async with self._in_order:  # or two commands could both begin one session
            await self._send(session, command, blobs)

    async def _send(self, session: str, command: Command, blobs: Mapping[str, bytes]) -> None:
        if draft := self._drafts.get(session):
            if isinstance(command, Interrupt):
                return
            if isinstance(command, Set):
                layers = [*draft.options.layers, Layer("The change", command.values)]
                options = replace(draft.options, layers=layers)
                self._work_out(State(), options)  # a bad change is refused here
                draft.options = options
                return
            prompt = command if isinstance(command, Prompt) else None
            draft.begun.set()
            await self._host.start(session, prompt, blobs, replace(draft.options, blank=True))
            self._drafts.pop(session, None)
            if prompt:
                return
        await self._host.send(session, command, blobs)

    async def watch(self, session: str, after: int) -> AsyncIterator[Event | Delta]:
        if draft := self._drafts.get(session):
            await draft.begun.wait()
        async with contextlib.aclosing(self._host.watch(session, after)) as items:  # type: ignore[type-var]
            async for item in items:
                yield item

    async def _folded(self, session: str) -> Folded:
        return Folded() if session in self._drafts else await self._host.folded(session)

    async def events(self, session: str, after: int) -> list[Event]:
        ledger = (await self._folded(session)).ledger
        return [x async for x in branch(self._services.store, session, ledger, ledger.seq, after)]

    def _work_out(self, state: State, options: Options) -> Settings:
        settings = settings_of(
            self._services, state, workspace_of(state, options), options
        ).settings
        catalog.resolve(settings[MODEL] or "", settings, self._services.environ)
        return settings

    def _settings(self, session: str, folded: Folded) -> Settings:
        state = folded.state
        if folded.ledger.task:  # this machine's files and keys have no say
            return merge(REGISTRY, [Layer("the session", state.settings or state.wishes)])[0]
        draft = self._drafts.get(session)
        basis = draft.options if draft else state.settings
        if self._known is None or self._known[0] is not basis:
            self._known = basis, self._work_out(state, draft.options if draft else Options())
        return self._known[1]

    def _workspace(self, state: State) -> str:
        return state.workspace or workspace_of(state, self._host.options)

    async def standing(self, session: str) -> Status:
        folded = await self._folded(session)
        state, settings = folded.state, self._settings(session, folded)
        chosen = Status(
            self._workspace(state),
            state.epoch.model if state.epoch else settings[MODEL] or "",
            mode_of(settings),
            settings[PLAN],
            settings[BACKEND],
            window(state, settings),
            busy=await self._is_busy(session, folded),
            afar=folded.ledger.task is not None,
            goal=settings[GOAL] or "",
        )
        if state.epoch is None:
            return replace(chosen, seq=folded.ledger.seq)
        return replace(chosen, **progress(state, folded.ledger))

    async def _is_busy(self, session: str, folded: Folded) -> bool:
        state = folded.state
        if folded.ledger.task:
            mail = await commands_for(self._services.store, session)
            return is_due(state, mail, self._services.now())
        if self._host.is_busy(session):
            return True
        return state.running and await self._services.store.owner(session) is not None

    async def stats(self, session: str) -> Stats:
        tally = Tally()
        async for event in events(self._services.store, session):
            tally.add(event)
        return tally.result((await self._folded(session)).state)

    async def report(self, session: str, topic: Report) -> str:
        folded = await self._folded(session)
        settings, workspace = self._settings(session, folded), self._workspace(folded.state)
        if topic == "permissions":
            return reports.permissions(self._services, settings, workspace, folded.state)
        if topic == "mcp":
            return reports.servers(self._services, settings, workspace)
        if topic == "settings":
            return reports.changed_settings(settings)
        if not folded.ledger.seq:
            raise RedeaError("Nothing has happened in this session yet.")
        return await reports.of_the_log(self._services, session, folded.ledger, topic)

    async def names(self, session: str, kind: Names) -> dict[str, str]:
        folded, places = await self._folded(session), self._services.paths
        workspace = self._workspace(folded.state)
        if kind == "settings":
            return {key: setting.description for key, setting in sorted(REGISTRY.items())}
        if kind == "models":
            return reports.models(self._services, self._settings(session, folded))
        if kind == "files":
            return dict.fromkeys(await asyncio.to_thread(reports.paths, workspace), "")
        files = find_commands(workspace, places.home, places.config)
        return {name: c.description for name, c in files.items()} | self._host.commands(session)

    async def sessions(self) -> list[Row]:
        from redea.engine.listing import latest

        return await latest(self._services.store, self._workspace(State()))

    async def rewind(
        self, session: str, to: int, *, conversation: bool, files: bool, preview: bool
    ) -> Preview:
        from redea.engine.rewinding import Wish

        wish = Wish(to, local_user(), conversation, files)
        return await self._host.rewind(session, wish, preview=preview)

    async def fork(self, session: str) -> str:
        from redea.engine import forking

        if session in self._drafts:
            raise RedeaError("Nothing has happened in this session yet.")
        await forking.fork(self._services, session, None, name := self._services.new_id(), None)
        return name
