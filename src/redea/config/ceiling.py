"""A server's or a worker's own settings, as the most that any of its sessions may have."""

import fnmatch
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import msgspec

from redea.config.declarations import (
    BUILTIN_TOOLS,
    FLEET_ENVIRONMENTS,
    FLEET_REPOS,
    PROCESS_SETTINGS,
    SETUP,
)
from redea.config.loading import (
    REGISTRY,
    Configuration,
    check_models,
    configure,
    configure_session,
    from_layers,
    mode_of,
    narrowed,
    recordable,
    unrecorded,
)
from redea.config.paths import Paths
from redea.directors.builtin import GOAL, PLAN, SCHEMA, VERIFY
from redea.errors import RedeaError, UsageError
from redea.extensions.settings import EXTENSIONS
from redea.inference import catalog
from redea.inference.catalog import price_of, provider_of
from redea.inference.settings import BASE_URL, EFFORT, MODEL, TOOL_PROTOCOL
from redea.policy.judge import Policy, Subject
from redea.policy.settings import MODE, without_void_rules
from redea.sandbox.settings import BACKEND
from redea.session.settings import ATTEMPT_COUNT, DEADLINE, MAX_COST, MAX_STEPS, RETRIES
from redea.session.state import State
from redea.settings.declare import Setting, Settings
from redea.settings.layers import Layer
from redea.text import one_line
from redea.tools.catalog import NAMES

DEFAULT_BUDGETS: dict[Setting[Any], float] = {MAX_STEPS: 2000, MAX_COST: 200.0, DEADLINE: 86400.0}
# These choose how a session works, and give it no authority.
_FREE = (EFFORT, TOOL_PROTOCOL, PLAN, GOAL, SCHEMA, VERIFY, SETUP, ATTEMPT_COUNT)
_WORKER_RETRIES = 2  # before a task gives up its slot, and waits for the provider in the queue
_AUTHORITY_GROUPS = {
    "mode",
    "policy",
    "sandbox",
    "network",
    "extensions",
    "ext",
    "mcp",
    "diagnostics",
    "web",
}
_AUTHORITY = [
    *(setting for key, setting in REGISTRY.items() if key.split(".")[0] in _AUTHORITY_GROUPS),
    BUILTIN_TOOLS,
]


class AboveCeiling(RedeaError):
    """A session or a command asks for more than the server's own settings allow."""


def matches_repo(repo: str, pattern: str) -> bool:
    """Whether a pattern covers a repository. `..` could lead out of what it means to cover."""
    climbs = re.search(r"(^|[/:])(\.|%2e){2}(/|%2f|$)", repo, re.IGNORECASE)
    return pattern == "*" or (fnmatch.fnmatchcase(repo, pattern) and not climbs)


class Ceiling:
    """Reads and checks the settings of a server or a worker, and adds the default budgets."""

    def __init__(
        self, paths: Paths, environ: Mapping[str, str], workspace: str, layers: Sequence[Layer]
    ) -> None:
        self.workspace = workspace
        self._configure = partial(configure_session, paths, environ, workspace)
        self._merge = partial(configure, paths, environ, workspace)
        given = self._configure({}, layers).settings
        check_models(given, paths, environ)
        budgets = {s.key: most for s, most in DEFAULT_BUDGETS.items() if given[s] is None}
        if price_of(catalog.resolve(given[MODEL] or "", given, environ), given) is None:
            budgets.pop(MAX_COST.key, None)
        self.layers = [*layers, Layer("the default budgets", budgets, "other")]
        found = self._configure({}, self.layers)
        self.settings, self.warnings = found.settings, found.warnings

    def allows_repo(self, repo: str) -> bool:
        return any(matches_repo(repo, pattern) for pattern in self.settings[FLEET_REPOS])

    def describe_budgets(self) -> str:
        limits = ((setting.key, self.settings[setting]) for setting in DEFAULT_BUDGETS)
        return ", ".join(f"{key}={limit:g}" for key, limit in limits if limit is not None)

    def _narrow(self, wanted: Settings) -> tuple[Settings, list[str]]:
        """Our settings, changed by each wanted value that stays within them."""
        own, free = self.settings, list[Setting[Any]](_FREE)
        # Another provider would be sent the work, and another local model would be downloaded.
        if provider_of(wanted[MODEL]) == provider_of(own[MODEL]) != "local":
            free.append(MODEL)
        if own[BACKEND] == "none":
            free.append(BACKEND)
        # The default mode depends on the backend, so a stricter backend must not widen it.
        return narrowed(own.replaced({MODE.key: mode_of(own)}), wanted, free)


class WorkerCeiling(Ceiling):
    """A task starts from the worker's settings, and gets what it asks for within them."""

    def __init__(
        self, paths: Paths, environ: Mapping[str, str], workspace: str, layers: Sequence[Layer]
    ) -> None:
        given = configure(paths, environ, workspace, {}, layers).settings
        retries = {} if RETRIES.key in given.values else {RETRIES.key: _WORKER_RETRIES}
        super().__init__(paths, environ, workspace, [*layers, Layer("the fleet", retries, "other")])
        self._with_layers = partial(WorkerCeiling, paths, environ, workspace)
        self.environments = [
            (table["repo"], _environment(table)) for table in self.settings[FLEET_ENVIRONMENTS]
        ]

    def for_repo(self, repo: str) -> "WorkerCeiling":
        """This ceiling, with the environments whose pattern covers a repository."""
        added = [layer for pattern, layer in self.environments if matches_repo(repo, pattern)]
        return self._with_layers([*self.layers, *added]) if added else self

    def configure(self, state: State, layers: Sequence[Layer]) -> Configuration:
        recorded, warnings = without_void_rules(state.requested_settings)
        requested_settings = recordable(
            from_layers(Layer("the session", recorded, "other"), *layers)
        )
        wanted = from_layers(Layer("the session", requested_settings, "other"))
        commands = {SETUP.key: self._after_own(SETUP, wanted[SETUP])}
        if wanted[VERIFY] or not state.workflow:
            commands[VERIFY.key] = self._after_own(VERIFY, wanted[VERIFY])
        settings, refused = self._narrow(wanted.replaced(commands))
        warnings += [
            f"The task asks for {key} = {_shown(requested_settings[key])}, which goes beyond the "
            "worker's settings, so the worker's value holds."
            for key in refused
        ]
        return Configuration(settings, warnings, requested_settings)

    def _after_own(self, setting: Setting[str | None], command: str | None) -> str | None:
        """The task's check or set-up, after the worker's own if it has one.

        Both run without a question, so each must be a command that would need none.
        """
        own = self.settings
        if not command or command == own[setting]:  # an empty one does not switch ours off
            return own[setting]
        policy = Policy(
            own, mode_of(own), self.workspace, confined=own[BACKEND] != "none", tools=NAMES
        )
        verdict = policy.judge(Subject("bash", command, (), (), self.workspace, harmless=False))
        if verdict.decision != "allow":
            what = f"{setting.flag} command" if setting.flag else setting.key
            raise UsageError(
                f"The worker does not allow the task's {what}. {verdict.reason} "
                "Resume with another, or change the workers' policy."
            )
        both = (f"bash -c {shlex.quote(one)}" for one in (own[setting] or "", command))
        return " && ".join(both) if own[setting] else command


def _environment(table: Mapping[str, Any]) -> Layer:
    """One table of `fleet.environments`, whose lists add to the worker's own."""
    values = {key: value for key, value in table.items() if key != "repo"}
    layer = Layer(f"{FLEET_ENVIRONMENTS.key} for {table['repo']}", values, "other", adds=True)
    given = from_layers(layer).values
    if key := next((setting.key for setting in PROCESS_SETTINGS if setting.key in given), None):
        raise UsageError(f"{layer.label}: `{key}` holds for the whole worker. Move it out.")
    return layer


def _shown(value: object) -> str:
    return one_line(msgspec.json.encode(value).decode(), 120)


class ServerCeiling(Ceiling):
    """A session keeps its own settings, except where they go beyond the server's."""

    def configure(self, state: State, layers: Sequence[Layer]) -> Configuration:
        base = [self.lowering(state.settings)] if state.settings else self.layers
        return self._configure(state.settings, [*base, *layers])

    def check_change(self, values: Mapping[str, Any]) -> None:
        """Raise AboveCeiling unless a client may give a session these values."""
        for key in self._narrow(from_layers(Layer("The change", values)))[1]:
            raise AboveCeiling(
                f"This value of `{key}` goes beyond the server's own settings. "
                "Choose another, or ask whoever runs the server."
            )

    def check_lent(self, key: str) -> None:
        """Raise AboveCeiling unless the setting, if any, that lends our user's rights is on."""
        if key and self.settings.values.get(key) is not True:
            raise AboveCeiling(f"That needs a server that was started with --set {key}=true.")

    def check_session(self, recorded: Mapping[str, Any], *layers: Layer) -> None:
        """Raise AboveCeiling if a session has more authority than the server."""
        if wider := self._exceeded(self._merge(recorded, layers).settings, _AUTHORITY):
            raise AboveCeiling(
                "This session has wider settings than the server "
                f"({', '.join(setting.key for setting in wider)}), so it can only be watched from "
                "here. Go on with it in a terminal, or start the server with the same settings."
            )

    def lowering(self, recorded: Mapping[str, Any]) -> Layer:
        """The layer that brings a session within our settings. Raises AboveCeiling if none can."""
        own = self.settings.replaced({MODE.key: mode_of(self.settings)})
        settings = self._merge(recorded, ()).settings
        lowered = self._exceeded(settings, [*_AUTHORITY, *DEFAULT_BUDGETS])
        values = {setting.key: own[setting] for setting in lowered if own[setting] is not None}
        values |= unrecorded(own).values
        if own[BASE_URL] and provider_of(settings[MODEL]) == provider_of(own[MODEL]):
            values[BASE_URL.key] = own[BASE_URL]
        self.check_session(recorded, layer := Layer("the server", values, "other"))
        return layer

    def _exceeded(self, settings: Settings, among: Sequence[Setting[Any]]) -> list[Setting[Any]]:
        """Those settings in which a session has more authority than we do."""
        wanted = settings.replaced({MODE.key: mode_of(settings)}).only(among)
        allowed, refused = self._narrow(Settings(wanted.values))
        if set(wanted[EXTENSIONS]) <= set(self.settings[EXTENSIONS]):
            refused = [key for key in refused if key != EXTENSIONS.key]
        lacking = (s for s in among if s.accumulates and set(allowed[s]) != set(wanted[s]))
        return [*(REGISTRY[key] for key in refused), *lacking]
