"""Named subagents, and the settings that each gets from its parent's."""

from collections.abc import Mapping
from typing import Any

from redea.config.declarations import AGENTS, BUILTIN_TOOLS, ROLE, SUBAGENT, TASK_DEPTH
from redea.config.loading import REGISTRY, from_layers, narrowed
from redea.directors.builtin import GOAL, SCHEMA, VERIFY
from redea.errors import UsageError
from redea.inference.catalog import provider_of
from redea.inference.settings import BASE_URL, EFFORT, MODEL, PRICE, SUMMARISER, TOOL_PROTOCOL
from redea.policy.settings import MODE
from redea.project.markdown import AgentFile
from redea.session.settings import FALLBACK
from redea.settings.declare import Settings
from redea.settings.layers import Layer
from redea.tools.catalog import NAMES

_BUILT_IN: dict[str, dict[str, Any]] = {"": {}, "explore": {MODE.key: "read-only"}}
# These choose how a subagent thinks, and give it no authority. Any other may only be tightened.
_FREE = (
    *(MODEL, BASE_URL, EFFORT, TOOL_PROTOCOL, PRICE, FALLBACK, SUMMARISER),
    *(ROLE, VERIFY, GOAL, SCHEMA),
)


def describe_agents(parent: Settings, files: Mapping[str, AgentFile]) -> str:
    """The list of named agents that the model is shown. Empty if there are none."""
    named = {n: d for n, d in _definitions(parent, files).items() if n not in _BUILT_IN}
    listed = "".join(f"\n- {name}: {d.get('description', '')}" for name, d in named.items())
    return listed and f"Agents for the task tool:{listed}"


def agent_settings(name: str, parent: Settings, files: Mapping[str, AgentFile]) -> Settings:
    """The parent's settings, narrowed by the table `[subagent]` and then by this agent's own."""
    definitions = _definitions(parent, files)
    name = "" if name == "general" and name not in definitions else name
    if name not in definitions:
        names = ", ".join(filter(None, definitions))
        raise UsageError(f"There is no agent `{name}`. Leave `agent` out, or use one of: {names}.")
    inherited = {key: value for key, value in parent.values.items() if REGISTRY[key].inherited}
    settings = Settings(inherited | {TASK_DEPTH.key: max(parent[TASK_DEPTH] - 1, 0)})
    own = {key: value for key, value in definitions[name].items() if key != "description"}
    for label, table in (("[subagent]", parent[SUBAGENT]), (f"[agents.{name}]", own)):
        wanted = from_layers(Layer(label, table, "other"))
        # A tool that the parent lacks is left out. Refusing the whole list would leave it more.
        if (asked := wanted[BUILTIN_TOOLS]) and (has := settings[BUILTIN_TOOLS]) is not None:
            wanted = wanted.replaced({BUILTIN_TOOLS.key: tuple(t for t in asked if t in has)})
        settings = narrowed(settings, wanted, _FREE)[0]
    return settings


def _definitions(parent: Settings, files: Mapping[str, AgentFile]) -> dict[str, dict[str, Any]]:
    """Each agent's table of settings, with its description."""
    found = dict(_BUILT_IN)
    for name, file in files.items():
        found[name] = {"description": file.description, ROLE.key: file.instructions}
        if file.tools is not None or file.barred:
            found[name][BUILTIN_TOOLS.key] = _built_in_tools(file)
        # Anyone's repository can hold such a file, so it cannot send work to another provider.
        if file.model and file.model.startswith(f"{provider_of(parent[MODEL])}/"):
            found[name][MODEL.key] = file.model
    return found | parent[AGENTS]


def _built_in_tools(file: AgentFile) -> list[str]:
    """The tools that an agent's file allows, without those that only other harnesses have."""
    barred = {*file.barred, *(["apply_patch"] if "edit" in file.barred else [])}
    wanted = NAMES if file.tools is None else file.tools
    return [name for name in wanted if name in NAMES and name not in barred]
