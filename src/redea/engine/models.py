"""A session's connections to models, and the requests that are no step of its conversation."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from redea.config.paths import host_path
from redea.engine.log import Log
from redea.engine.services import Services
from redea.errors import RedeaError
from redea.inference import catalog
from redea.inference.auth.keys import Keys
from redea.inference.catalog import price_of
from redea.inference.connect import open_encoder, open_model, with_tools
from redea.inference.contract import (
    Delta,
    Model,
    ProviderError,
    Receipt,
    Reply,
    Request,
    Transport,
    describe_refusal,
)
from redea.inference.parameters import remedy_for
from redea.inference.profile import Price, Profile
from redea.inference.settings import KEY_COMMANDS, SILENCE_TIMEOUT, SUMMARISER
from redea.inference.unknown_models import with_alternatives
from redea.redaction.shapes import Secret
from redea.sandbox.settings import ADD_DIRS
from redea.session.events import (
    Alert,
    ParameterDropped,
    SafetyStop,
)
from redea.session.messages import ToolSpec, Usage, User
from redea.session.settings import MAX_COST
from redea.session.state import State
from redea.settings.declare import Settings

_SIDE_REQUEST_KEY = "aside"  # takes the place of the session's nonce, in the provider's cache key


class Bill(Struct):
    """What some requests have used in all."""

    usage: Usage = Usage()
    cost: float | None = 0.0  # None if a price is unknown

    def add(self, usage: Usage, cost: float | None) -> None:
        if usage != Usage() or cost:
            self.usage += usage
            self.cost = None if self.cost is None or cost is None else self.cost + cost


class Models:
    """A session's connections to models, each opened when it is first needed."""

    def __init__(
        self,
        services: Services,
        log: Log,
        settings: Settings,
        hide: Callable[[list[Secret]], None] = lambda secrets: None,
    ) -> None:
        """`hide` is given each key from a command or a login."""
        self._services, self._log, self._settings = services, log, settings
        self._has_asked_for_key = False
        self.chosen = catalog.pick_model(settings, services.environ)
        self.current = self.chosen  # or the fallback, once a run has switched to it
        self._profiles: dict[str, Profile] = {}
        self._prices: dict[str, Price | None] = {}
        self._open: dict[str, Model] = {}
        self._transport: Transport | None = None
        added = [log.state.workspace, *settings[ADD_DIRS]]
        path = host_path(services.paths, services.environ, log.state.folder, added)
        self._keys = Keys(
            services.environ,
            settings[KEY_COMMANDS],
            path,
            services.paths.logins,
            services.fetched_keys,
            hide,
        )

    async def learn_key(self) -> None:
        """Fetch the key if no request has, as when a resumed run begins with a call."""
        if not (self._open or self._has_asked_for_key):
            with suppress(RedeaError):  # the next request reports it
                await self._keys.get(self.profile(self.current))
            self._has_asked_for_key = True

    def profile(self, name: str) -> Profile:
        """What is known of a model, and what this session has learned that it refuses."""
        if name not in self._profiles:
            self._profiles[name] = catalog.resolve(name, self._settings, self._services.environ)
        profile, dropped = self._profiles[name], self._log.state.dropped.get(name)
        return replace(profile, omit=(*profile.omit, *dropped)) if dropped else profile

    def connect(self) -> Transport:
        """The HTTP client, which gets ready in the background when it is first asked for."""
        if self._transport is None:
            self._transport = self._services.transport(self._settings, self._services.environ)
        return self._transport

    async def complete(
        self,
        name: str,
        tools: Sequence[ToolSpec],
        request: Request,
        on_delta: Callable[[Delta], None],
    ) -> Reply:
        """Send a request once. Raises ProviderError."""
        profile, keys = self.profile(name), self._keys
        if name not in self._open:
            cache, patience = self._services.paths.cache / "models", self._settings[SILENCE_TIMEOUT]
            self._open[name] = open_model(profile, self.connect(), keys, cache, patience)
        try:
            return await with_tools(self._open[name], profile, tools).complete(request, on_delta)
        except ProviderError as error:
            # An API that insists on a parameter is still sent one after it was dropped.
            error.parameters = [x for x in error.parameters if x not in profile.omit]
            if error.failure == "parameter" and not error.parameters:
                error.failure = "fatal"
            raise await with_alternatives(error, profile, self.connect(), keys) from None

    def learn_from(self, name: str, error: ProviderError) -> None:
        """Record what a failure means for the requests that follow."""
        if error.failure == "safety":
            self._log.record(SafetyStop(str(error)))
        elif error.failure == "parameter":
            self._log.record(ParameterDropped(name, refused := error.parameters[0]))
            text = f"{name} refused `{refused}`, so this session leaves it at its default."
            self._log.record(Alert(f"{text} {remedy_for(refused, self.profile(name).omit)}"))

    async def side_request(self, name: str, system: str, text: str, bill: Bill) -> Reply:
        """Make a request outside the conversation. Even if it fails, add it to `bill`."""

        def show(delta: Delta) -> None:
            if delta.kind == "status":
                self._log.observer.delta(delta)

        while True:
            profile = self.profile(name)
            try:
                return await self._once(
                    name, (), _aside(profile, system, text), profile, bill, show
                )
            except ProviderError as error:
                if error.failure != "parameter":
                    raise
                self.learn_from(name, error)

    async def follow_up(self, request: Request, bill: Bill) -> Reply:
        """Send a request that extends the conversation, and record neither it nor the reply."""
        state = self._log.state
        assert state.epoch is not None
        return await self._once(
            state.epoch.model, state.epoch.tools, request, epoch_profile(state), bill
        )

    async def search(self, name: str, system: str, query: str, bill: Bill) -> Reply:
        """Make a request outside the conversation, which offers only the provider's web search."""
        profile = self.profile(name)
        assert profile.web_search
        body = profile.body | {"tools": [profile.web_search.tool]}
        profile = replace(profile, body=body, cache_marks=False)  # no later request begins so
        return await self._once(name, (), _aside(profile, system, query), profile, bill)

    async def _once(
        self,
        name: str,
        tools: Sequence[ToolSpec],
        request: Request,
        sent_with: Profile,
        bill: Bill,
        on_delta: Callable[[Delta], None] = lambda delta: None,
    ) -> Reply:
        """Send a request whose reply is not recorded. A refusal is raised, and stops the run."""
        try:
            reply = await self.complete(name, tools, request, on_delta)
            if reply.stop == "refusal":
                raise ProviderError("safety", describe_refusal(reply.text, reply.explanation))
            return reply
        except ProviderError as error:
            if error.failure == "safety":
                self.learn_from(name, error)
            raise
        finally:
            bill.add(request.receipt.usage, self.cost(name, request.receipt, sent_with))

    def summarisers(self, current: str) -> list[str]:
        """The models to try for a summary, in order. Under a cost limit, each needs a price."""
        profile = self.profile(current)
        cheaper = profile.summariser and f"{profile.provider}/{profile.summariser}"
        names = dict.fromkeys([self._settings[SUMMARISER] or cheaper or current, current])
        return [n for n in names if self._settings[MAX_COST] is None or self.price(n)]

    def price(self, name: str) -> Price | None:
        if name not in self._prices:
            self._prices[name] = price_of(self.profile(name), self._settings)
        return self._prices[name]

    def cost(self, name: str, receipt: Receipt, sent_with: Profile) -> float | None:
        if receipt.cost is not None:
            return receipt.cost
        price = self.price(name)
        fees = receipt.searches * sent_with.web_search.price if sent_with.web_search else 0
        return price.cost(receipt.usage, sent_with.active_long_cache) + fees if price else None

    async def close(self) -> None:
        for model in self._open.values():
            await model.close()
        if self._transport:
            await self._transport.close()


def _aside(profile: Profile, system: str, text: str) -> Request:
    """A request of one message, which is no part of the conversation."""
    encoder = open_encoder(profile, system, (), _SIDE_REQUEST_KEY)
    encoder.extend([User(text)], {})
    return encoder.request()


def epoch_profile(state: State) -> Profile:
    """The profile with which the conversation is sent."""
    assert state.epoch is not None
    profile = msgspec.convert(state.epoch.profile, Profile)
    return replace(profile, uses_long_cache=True) if state.cache.is_long else profile
