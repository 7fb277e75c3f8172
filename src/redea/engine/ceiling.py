"""A server's or a worker's own settings, as the most that any of its sessions may have."""

import shlex
from typing import Any

from msgspec.structs import replace

from redea.config.loading import REGISTRY, Configuration, recordable
from redea.directors.builtin import GOAL, PLAN, SCHEMA, VERIFY
from redea.engine.models import Models
from redea.engine.opening import Options, mode_of, settings_of, workspace_of
from redea.engine.world import Services
from redea.errors import UsageError
from redea.extensions.settings import EXTENSIONS
from redea.inference.catalog import provider_of
from redea.inference.settings import EFFORT, MODEL, PRICE, TOOL_PROTOCOL
from redea.policy.judge import Policy, Subject
from redea.policy.settings import ALLOW, MODE
from redea.sandbox.settings import BACKEND
from redea.session.settings import DEADLINE, MAX_COST, MAX_STEPS
from redea.session.state import State
from redea.settings.declare import Setting, Settings
from redea.settings.layers import Layer

BUDGETS = {MAX_STEPS.key: 2000, MAX_COST.key: 200.0, DEADLINE.key: 86400.0}
# These choose how a session works, and give it no authority.
_FREE = (EFFORT, TOOL_PROTOCOL, PLAN, GOAL, SCHEMA, VERIFY)
_MODES = ["read-only", "ask", "auto"]


class Ceiling:
    def __init__(self, services: Services, options: Options) -> None:
        self._services, self.workspace = services, workspace_of(State(), options)
        given = settings_of(services, State(), self.workspace, options).settings
        models = Models(services, given)
        models.check()
        budgets = {key: most for key, most in BUDGETS.items() if given.values.get(key) is None}
        if models.price(models.chosen) is None:
            budgets.pop(MAX_COST.key, None)
        layers = [*options.layers, Layer("the default budgets", budgets)]
        self.options = replace(options, workspace=self.workspace, layers=layers)
        found = settings_of(services, State(), self.workspace, self.options)
        self.settings, self.warnings = found.settings, found.warnings

    @property
    def budgets(self) -> str:
        values = self.settings.values
        return ", ".join(f"{key}={values[key]:g}" for key in BUDGETS if key in values)

    def may_ask(self, setting: Setting[Any], wanted: Any) -> bool:
        return setting in _FREE or setting.accumulates or self.allows(setting, wanted)

    def allows(self, setting: Setting[Any], wanted: Any) -> bool:
        most = self.settings[setting]
        if setting is MODE:
            return self.allows_mode(Settings({**self.settings.values, MODE.key: wanted}))
        if setting is MODEL:  # another provider would get the work, or a model would be downloaded
            same = provider_of(wanted) == provider_of(most) != "local"
            return bool(wanted == most or same)
        if setting.accumulates:
            return set(most) <= set(wanted)
        if setting in (ALLOW, EXTENSIONS):
            return set(wanted) <= set(most)
        if setting is BACKEND and most == "none":
            return True
        return bool(wanted == most or (wanted is not None and setting.guard(most, wanted)))

    def allows_mode(self, settings: Settings) -> bool:
        wanted, most = (mode_of(each) for each in (settings, self.settings))
        return _MODES.index(wanted) <= _MODES.index(most)

    def clamp(self, wishes: Settings) -> Configuration:
        """These settings, changed by each wish that stays within them."""
        own = self.settings
        values, origins, refused = dict(own.values), dict(own.origins), []
        for key, wanted in wishes.values.items():
            setting = REGISTRY[key]
            if wanted == own[setting] or not setting.recorded:
                continue
            # An extension can be a guard, so leaving one out is no restraint.
            if setting is EXTENSIONS or not self.may_ask(setting, wanted):
                refused.append(key)
                continue
            if setting.accumulates:
                wanted = type(wanted)(dict.fromkeys([*own[setting], *wanted]))
            elif setting is VERIFY:
                wanted = self._with_check(wanted)
            values[key], origins[key] = wanted, wishes.origins[key]
        if values[MODEL.key] != own[MODEL]:
            values.pop(PRICE.key, None)
        if not self.allows_mode(Settings(values)):  # the default mode goes with the backend
            values[MODE.key] = mode_of(own)
        warning = (
            f"A task cannot go beyond the worker's settings, which hold for: {', '.join(refused)}."
        )
        return Configuration(
            Settings(values, origins), [warning] if refused else [], recordable(wishes)
        )

    def _with_check(self, command: str) -> str:
        """A task's check runs without a question, so it must be a command that would need none."""
        own = self.settings
        policy = Policy(own, mode_of(own), self.workspace, confined=own[BACKEND] != "none")
        verdict = policy.judge(Subject("bash", command, (), (), self.workspace, harmless=False))
        if verdict.decision != "allow":
            raise UsageError(
                f"The worker does not allow the task's --verify command. {verdict.reason} "
                "Resume with another, or change the workers' policy."
            )
        both = (f"bash -c {shlex.quote(check)}" for check in (own[VERIFY] or "", command))
        return " && ".join(both) if own[VERIFY] else command
