"""Keeping the server's sessions within its own settings."""

from collections.abc import Mapping
from typing import Any

from redea.config.loading import REGISTRY, configure
from redea.engine import ceiling
from redea.engine.ceiling import BUDGETS
from redea.engine.opening import mode_of
from redea.inference.catalog import provider_of
from redea.inference.settings import BASE_URL, MODEL
from redea.policy.settings import MODE
from redea.server.refusals import Refusal
from redea.settings.declare import Setting, Settings
from redea.settings.layers import Layer, merge

_AUTHORITY = ("policy.", "sandbox.", "network.", "ext", "mcp.", "diagnostics.", "tools.builtin")
_GUARDED = [setting for key, setting in REGISTRY.items() if key.startswith(_AUTHORITY)]


class Ceiling(ceiling.Ceiling):
    def check(self, values: Mapping[str, Any]) -> None:
        """Refuse a driver's change of settings, unless it stays within the server's."""
        for key, value in merge(REGISTRY, [Layer("The change", values)])[0].values.items():
            if not self.may_ask(REGISTRY[key], value):
                raise Refusal(403, f"This value of `{key}` goes beyond the server's own settings.")

    def _of(self, recorded: Mapping[str, Any], *layers: Layer) -> Settings:
        services = self._services
        return configure(
            services.paths, services.environ, self.workspace, recorded, layers
        ).settings

    def exceeded(self, recorded: Mapping[str, Any], *layers: Layer) -> list[Setting[Any]]:
        """Where a session, perhaps begun elsewhere, has more authority than the server."""
        settings = self._of(recorded, *layers)
        wider = [s for s in _GUARDED if not self.allows(s, settings[s])]
        return wider + [MODE] * (not self.allows_mode(settings))

    def to_lower(self, recorded: Mapping[str, Any]) -> list[Setting[Any]]:
        settings = self._of(recorded)
        budgets = [REGISTRY[key] for key in BUDGETS if key in self.settings.values]
        return self.exceeded(recorded) + [s for s in budgets if not self.allows(s, settings[s])]

    def narrowing(self, recorded: Mapping[str, Any]) -> Layer:
        """What brings a session within the server's settings, and leaves its others alone."""
        own, settings, lowered = self.settings, self._of(recorded), self.to_lower(recorded)
        values = {s.key: own[s] for s in lowered if own[s] is not None}
        values |= {key: value for key, value in own.values.items() if not REGISTRY[key].recorded}
        if MODE in lowered:
            values[MODE.key] = mode_of(own)
        if own[BASE_URL] and provider_of(settings[MODEL]) == provider_of(own[MODEL]):
            values[BASE_URL.key] = own[BASE_URL]
        layer = Layer("the server", values)
        if left := self.exceeded(recorded, layer):
            raise too_wide(left)
        return layer


def too_wide(settings: list[Setting[Any]]) -> Refusal:
    keys = ", ".join(setting.key for setting in settings)
    return Refusal(
        403,
        f"This session has wider settings than the server ({keys}), so it can only be watched "
        "from here. Go on with it in a terminal, or start the server with the same settings.",
    )
