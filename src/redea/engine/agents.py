"""Named subagents, and the settings that each gets."""

from functools import cached_property
from typing import Any

from redea.config.declarations import AGENTS, BUILTIN_TOOLS, ROLE, SUBAGENT, TASK_DEPTH
from redea.config.loading import REGISTRY
from redea.directors import builtin as directors
from redea.engine.bench import Bench
from redea.errors import UsageError
from redea.inference.catalog import provider_of
from redea.inference.settings import BASE_URL, EFFORT, MODEL, PRICE, SUMMARISER, TOOL_PROTOCOL
from redea.policy.settings import MODE
from redea.project.markdown import AgentFile, find_agents
from redea.session.settings import FALLBACK
from redea.settings.declare import Settings
from redea.settings.layers import Layer, merge
from redea.tools import catalog

_BUILT_IN: dict[str, dict[str, Any]] = {"": {}, "explore": {MODE.key: "read-only"}}
# These choose how a subagent thinks, and give it no authority. Any other may only be tightened.
_FREE = (MODEL, BASE_URL, EFFORT, TOOL_PROTOCOL, PRICE, FALLBACK, SUMMARISER, ROLE)
_FREE_KEYS = {s.key for s in (*_FREE, directors.VERIFY, directors.GOAL, directors.SCHEMA)}


class Agents:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench

    @cached_property
    def _files(self) -> dict[str, AgentFile]:
        places = self._bench.services.paths
        return find_agents(self._bench.project, places.home, places.config)

    def _definitions(self) -> dict[str, dict[str, Any]]:
        provider = provider_of(self._bench.settings[MODEL])
        found = dict(_BUILT_IN)
        for name, file in self._files.items():
            found[name] = {"description": file.description, ROLE.key: file.instructions}
            if file.tools is not None or file.barred:
                found[name][BUILTIN_TOOLS.key] = _built_in_tools(file)
            # Anyone's repository can hold such a file, so it cannot send work to another provider.
            if file.model and file.model.startswith(f"{provider}/"):
                found[name][MODEL.key] = file.model
        return found | self._bench.settings[AGENTS]

    def summary(self) -> str:
        named = {n: d for n, d in self._definitions().items() if n not in _BUILT_IN}
        listed = "".join(f"\n- {name}: {d.get('description', '')}" for name, d in named.items())
        return listed and f"Agents for the task tool:{listed}"

    def settings(self, name: str) -> Settings:
        parent, definitions = self._bench.settings, self._definitions()
        name = "" if name == "general" and name not in definitions else name
        if name not in definitions:
            names = ", ".join(filter(None, definitions))
            raise UsageError(
                f"There is no agent `{name}`. Leave `agent` out, or use one of: {names}."
            )
        values = {k: v for k, v in parent.values.items() if REGISTRY[k].inherited}
        values |= {MODE.key: self._bench.mode, TASK_DEPTH.key: max(parent[TASK_DEPTH] - 1, 0)}
        own = {key: value for key, value in definitions[name].items() if key != "description"}
        for origin, table in (("[subagent]", parent[SUBAGENT]), (f"[agents.{name}]", own)):
            wanted = merge(REGISTRY, [Layer(origin, table)])[0].values
            for key, value in wanted.items():
                _narrow(values, key, value)
            if BASE_URL.key not in wanted:
                same = provider_of(values[MODEL.key]) == provider_of(parent[MODEL])
                values = values if same else _without(values, parent, BASE_URL.key)
        if values[MODEL.key] != parent[MODEL]:
            values = _without(values, parent, PRICE.key)
        return Settings(values)


def _built_in_tools(file: AgentFile) -> list[str]:
    """A file that was written for another harness names tools that redea does not have."""
    barred = {*file.barred, *(["apply_patch"] if "edit" in file.barred else [])}
    wanted = catalog.NAMES if file.tools is None else file.tools
    return [name for name in wanted if name in catalog.NAMES and name not in barred]


def _narrow(values: dict[str, Any], key: str, wanted: Any) -> None:
    setting = REGISTRY[key]
    current = values.get(key, setting.default)
    if setting.accumulates:
        values[key] = tuple(dict.fromkeys([*(current or ()), *wanted]))
    elif setting is BUILTIN_TOOLS and current is not None:
        values[key] = tuple(tool for tool in wanted if tool in current)
    elif key in _FREE_KEYS or setting.guard(current, wanted):
        values[key] = wanted


def _without(values: dict[str, Any], parent: Settings, key: str) -> dict[str, Any]:
    """Drop a value that was the parent's, and meant for the parent's model."""
    return {k: v for k, v in values.items() if k != key or v != parent.values.get(key)}
