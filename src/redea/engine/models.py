"""The models that one session uses, opened when first needed."""

from collections.abc import Sequence

from redea.engine.world import Observer, Services
from redea.errors import UsageError
from redea.inference import catalog
from redea.inference.catalog import price_of
from redea.inference.connect import check_model, open_encoder, open_model, with_tools
from redea.inference.contract import Delta, Model, Reply, Transport
from redea.inference.profile import Price, Profile
from redea.inference.settings import SUMMARISER
from redea.session.messages import ToolSpec, User
from redea.session.settings import FALLBACK, MAX_COST
from redea.settings.declare import Settings


class Models:
    def __init__(self, services: Services, settings: Settings) -> None:
        self._services = services
        self._settings = settings
        self.chosen = catalog.pick_model(settings, services.environ)
        self._profiles: dict[str, Profile] = {}
        self._prices: dict[str, Price | None] = {}
        self._open: dict[str, Model] = {}
        self._transport: Transport | None = None

    def profile(self, name: str) -> Profile:
        if name not in self._profiles:
            self._profiles[name] = catalog.resolve(name, self._settings, self._services.environ)
        return self._profiles[name]

    def check(self) -> None:
        """Refuse now what would otherwise fail after the user has walked away."""
        named = [self.chosen, self._settings[FALLBACK], self._settings[SUMMARISER]]
        for name in filter(None, named):
            check_model(self.profile(name), self._services.environ)
            if self._settings[MAX_COST] is not None and self.price(name) is None:
                raise UsageError(
                    f"--max-cost needs the price of {name}, which is unknown. Give it in dollars "
                    "for a million tokens: --set 'model.price={input = 3, output = 15}'."
                )

    def connect(self) -> Transport:
        if self._transport is None:
            self._transport = self._services.transport(self._settings, self._services.environ)
        return self._transport

    def model(self, name: str, tools: Sequence[ToolSpec]) -> Model:
        profile = self.profile(name)
        if name not in self._open:
            cache = self._services.paths.cache / "models"
            self._open[name] = open_model(profile, self.connect(), self._services.environ, cache)
        return with_tools(self._open[name], profile, tools)

    async def aside(self, name: str, system: str, text: str, observer: Observer) -> Reply:
        """One request that is no part of the conversation."""

        def show(delta: Delta) -> None:
            if delta.kind == "status":
                observer.delta(delta)

        encoder = open_encoder(self.profile(name), system, (), "aside")
        encoder.extend([User(text)], {})
        return await self.model(name, ()).complete(encoder.request(), show)

    def summarisers(self, current: str) -> list[str]:
        """In the order in which to try them."""
        profile = self.profile(current)
        cheaper = profile.summariser and f"{profile.provider}/{profile.summariser}"
        names = dict.fromkeys([self._settings[SUMMARISER] or cheaper or current, current])
        return [n for n in names if self._settings[MAX_COST] is None or self.price(n)]

    def price(self, name: str) -> Price | None:
        if name not in self._prices:
            self._prices[name] = price_of(self.profile(name), self._settings)
        return self._prices[name]

    def cost(self, name: str, reply: Reply) -> float | None:
        if reply.cost is not None:
            return reply.cost
        return price.cost(reply.usage) if (price := self.price(name)) else None

    async def close(self) -> None:
        for model in self._open.values():
            await model.close()
        if self._transport:
            await self._transport.close()
