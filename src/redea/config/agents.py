"""Named subagents, and the settings that each gets from its parent's."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from redea.config.declarations import AGENTS, BUILTIN_TOOLS, ROLE, SUBAGENT, TASK_DEPTH
from redea.config.loading import REGISTRY, from_layers, mode_of, narrowed
from redea.directors.builtin import GOAL, SCHEMA, VERIFY
from redea.errors import UsageError
from redea.inference.catalog import model_of_provider, provider_of
from redea.inference.settings import BASE_URL, EFFORT, MODEL, PRICE, SUMMARISER, TOOL_PROTOCOL
from redea.policy.settings import ALLOW, DENY, MODE
from redea.project.agent_files import AgentFile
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
    named = {n: d for n, d in _definitions(parent, files, ()).items() if n not in _BUILT_IN}
    listed = "".join(f"\n- {name}: {d.get('description', '')}" for name, d in named.items())
    return listed and f"Agents for the task tool:{listed}"


def agent_settings(
    name: str, parent: Settings, files: Mapping[str, AgentFile], tools: Collection[str]
) -> Settings:
    """The parent's settings, narrowed by the table `[subagent]` and then by this agent's own.

    `tools` are the names of the parent's tools.
    """
    if name in files and files[name].flaw and name not in parent[AGENTS]:
        raise UsageError(f"{files[name].flaw} Tell the user, and do not use another in its place.")
    definitions = _definitions(parent, files, tools)
    if name not in definitions:  # as other harnesses spell the built-in ones
        name = "" if name in ("general", "general-purpose") else name
        name = name.lower() if name.lower() in definitions else name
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
        # Where everything runs, it is narrower to ask about all but what some rules allow.
        starts_asking = (mode_of(settings), wanted[MODE]) == ("auto", "ask")
        settings = narrowed(settings, wanted, [*_FREE, ALLOW] if starts_asking else _FREE)[0]
    return settings


def _definitions(
    parent: Settings, files: Mapping[str, AgentFile], tools: Collection[str]
) -> dict[str, dict[str, Any]]:
    """Each agent's table of settings, with its description."""
    usable = {name: _table(file, parent, tools) for name, file in files.items() if not file.flaw}
    return _BUILT_IN | usable | parent[AGENTS]


def _table(file: AgentFile, parent: Settings, tools: Collection[str]) -> dict[str, Any]:
    table: dict[str, Any] = {"description": file.description, ROLE.key: file.instructions}
    if file.tools is not None or file.barred:
        table[BUILTIN_TOOLS.key] = [name for name in NAMES if _may_use(file, name)]
        added = (name for name in tools if name not in NAMES)
        table[DENY.key] = [f"tool({name})" for name in added if not _may_use(file, name)]
    if file.read_only:
        table[MODE.key] = "read-only"
    elif file.rules:
        table |= {MODE.key: "ask", ALLOW.key: file.rules}
    # Anyone's repository can hold such a file, so it cannot send work to another provider.
    if model := model_of_provider(provider_of(parent[MODEL]), file.model or "", parent):
        table[MODEL.key] = model
    return table


def _may_use(file: AgentFile, tool: str) -> bool:
    names = [tool.lower(), *(["edit"] if tool == "apply_patch" else [])]
    is_barred = any(fnmatchcase(name, barred) for name in names for barred in file.barred)
    return not is_barred and (file.tools is None or tool.lower() in file.tools)
