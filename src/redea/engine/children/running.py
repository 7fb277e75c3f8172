"""Runs a child of a session, which is a subagent or an attempt, and keeps its parent informed."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from msgspec.structs import replace

from redea.config.loading import Configuration
from redea.config.options import Options
from redea.engine.log import Log, acquire_log
from redea.engine.runtime import Parent, Runtime
from redea.engine.services import Services
from redea.engine.workspaces.copies import ChildCopy
from redea.engine.workspaces.places import Workspace
from redea.errors import RedeaError
from redea.inference import catalog
from redea.inference.contract import Delta
from redea.journal.contract import StoreError
from redea.sandbox.settings import GIT_LOGIN, OUTSIDE
from redea.session import events as e
from redea.session.commands import Prompt
from redea.session.decide import safety_stop
from redea.session.effects import End
from redea.session.limits import exhausted
from redea.settings.declare import Settings

_WAIT_FOR_CACHE = 10.0  # seconds that children wait for their leader's reply to begin

RunChild = Callable[
    [Services, Log, Options, Workspace, Parent, Prompt | None], Awaitable[e.RunEnded]
]


class Children:
    """What the subagents and the attempts of one session have in common."""

    def __init__(self, runtime: Runtime, run_child: RunChild) -> None:
        self._runtime, self._log, self._run_child = runtime, runtime.log, run_child

    async def run(
        self,
        reporter: "ChildReporter",
        key: str,
        prompt: Prompt | None,
        configure: Callable[[], Awaitable[tuple[Settings, Workspace]]],
        leader: "ChildReporter",
    ) -> e.RunEnded:
        """Start or resume a child, and wait until its run ends. `prompt` is for a new one.

        `leader` is the first of the children whose requests begin as this one's do.
        """
        runtime, name = self._runtime, reporter.name
        await self._log.commit()
        async with reporter.committing(), acquire_log(runtime.services, name, reporter) as log:
            reporter.follow(log)
            if (ended := log.state.ended) and ended.outcome == "done":
                return ended
            try:
                authority = runtime.authority
                settings, workspace = await configure()
                if leader is not reporter and self._has_cheaper_cache(settings):
                    # A provider's cache has a prefix only once it has read it for someone.
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(leader.has_answered.wait(), _WAIT_FOR_CACHE)
                options, parent = self._options(settings, log), self._as_parent(key, log, authority)
                prompt = None if log.ledger.seq else prompt
                ended = await self._run_child(
                    runtime.services, log, options, workspace, parent, prompt
                )
                if ended.is_put_off:
                    end = End("waiting", ended.text, ended.wake_at, cause=ended.cause)
                    runtime.put_off_by_child = end
                return ended
            except StoreError:
                raise
            except RedeaError as error:
                return e.RunEnded(name, "failed", str(error))

    def _has_cheaper_cache(self, settings: Settings) -> bool:
        environ = self._runtime.services.environ
        profile = catalog.resolve(catalog.pick_model(settings, environ), settings, environ)
        price = catalog.price_of(profile, settings)
        return bool(price and price.cache_read is not None and price.cache_read < price.input)

    def _options(self, settings: Settings, child: Log) -> Options:
        ours, is_attempt = self._runtime.options, child.state.is_attempt
        # What is off by default for a server's session is off for its children too.
        off = (one for one in (OUTSIDE, GIT_LOGIN) if not self._runtime.access.is_granted(one))
        settings = settings.replaced({setting.key: False for setting in off})
        return Options(
            tools=ours.tools,
            directors=ours.directors if is_attempt else (),
            mcp_servers=ours.mcp_servers,
            hostile_project=ours.hostile_project,
            puts_off_faults=ours.puts_off_faults,
            configure=lambda state, layers: Configuration(settings),
        )

    def _as_parent(self, key: str, child: Log, authority: object) -> Parent:
        """`authority` is ours as it was when the child's settings were made."""
        runtime, above = self._runtime, self._runtime.parent
        return Parent(
            self._log.session,
            key,
            above.root_nonce if above else self._log.state.nonce,
            runtime.plugins.provided,
            runtime.permissions.grants,
            self.must_stop,
            lambda: runtime.authority != authority or runtime.authority_is_changing,
            runtime.secrets,
            is_repeated=child.state.is_attempt or bool(above and above.is_repeated),
        )

    def must_stop(self) -> End | None:
        """How a child must stop, if a budget above it is used up or a sibling ends the run."""
        runtime, log = self._runtime, self._log
        spent = exhausted(log.state, log.ledger, runtime.settings, runtime.services.now())
        stop = safety_stop(log.state) or spent or runtime.put_off_by_child
        return stop or (runtime.parent.must_stop() if runtime.parent else None)

    def is_paused(self, ended: e.RunEnded) -> bool:
        """Whether it can go on after an approval, an outage or a change of settings or budget."""
        if ended.outcome == "limit":
            return ended.cause == "settings" or bool(self.must_stop())
        return ended.outcome == "waiting"


async def child_copy(runtime: Runtime, name: str) -> ChildCopy:
    """The copy of a session's files for its child of this name. It is made when first opened."""
    parent = runtime.recording, await runtime.sandbox.probe()
    return ChildCopy(runtime.services, name, runtime.files, runtime.settings, parent)


class ChildReporter:
    """Observes a child, and records in its parent what it spends, asks and does outside."""

    def __init__(self, parent: Log, name: str, call: str, label: str) -> None:
        """The parent shows its requests as those of `call`, after `label`."""
        self._parent, self.name, self._call, self._label = parent, name, call, label
        self.has_answered = asyncio.Event()  # the provider has begun a reply to it, or it is over
        self._child: Log
        self._urgent = asyncio.Event()

    def follow(self, child: Log) -> None:
        self._child = child
        self._update_parent()

    @contextlib.asynccontextmanager
    async def committing(self) -> AsyncIterator[None]:
        """Commit the parent's log at each question or outside effect, as it may be idle."""

        async def commit() -> None:
            with contextlib.suppress(StoreError):  # the parent's driver meets it too
                while await self._urgent.wait():
                    self._urgent.clear()
                    await self._parent.commit()

        task = asyncio.create_task(commit())
        try:
            yield
        finally:
            task.cancel()
            self.has_answered.set()

    def event(self, event: e.Event) -> None:
        self._update_parent()
        if isinstance(event, e.AssistantMessage | e.RequestFailed):
            self.has_answered.set()
        elif isinstance(event, e.ToolStarted):
            self._parent.observer.delta(
                Delta("status", f"{self._label}: {event.summary}", self._call)
            )
            if event.outside:
                self._record(e.ChildActed(self.name, f"`{event.summary}`"))
        elif isinstance(event, e.Connection | e.ChildActed | e.SafetyStop):
            self._record(event)

    def delta(self, delta: Delta) -> None:
        if delta.kind in ("text", "reasoning"):
            self.has_answered.set()
        elif delta.kind == "status":
            self._parent.observer.delta(replace(delta, call=self._call))

    def _record(self, event: e.Event) -> None:
        self._parent.record(event)
        self._urgent.set()

    def _update_parent(self) -> None:
        """Copy the child's totals and its waiting requests to the parent."""
        parent, child = self._parent, self._child
        spent = child.ledger.spent.steps, child.ledger.spent.cost
        if parent.ledger.children.get(self.name) != spent:
            parent.record(e.ChildSpent(self.name, *spent))
        for request in child.state.approvals.values():
            if (relay := e.Relay(self.name, request.seq)) not in parent.ledger.relayed:
                summary = request.summary if request.relay else f"{self._label}: {request.summary}"
                self._record(replace(request, call=self._call, summary=summary, relay=relay))
        for request in list(parent.state.approvals.values()):
            is_ours = request.relay and request.relay.session == self.name
            if request.relay and is_ours and request.relay.request not in child.state.approvals:
                self._record(e.ApprovalWithdrawn(request.seq))
