"""Describes a session's settings and workspace, for slash commands and completion."""

import os
from collections import deque
from collections.abc import Mapping

import msgspec

from redea.config import trust
from redea.config.loading import mode_of
from redea.config.paths import Paths
from redea.inference import catalog
from redea.inference.settings import MODEL
from redea.mcp.config import PROJECT_FILE, find_entries
from redea.policy.settings import ALLOW, ASK, DENY
from redea.sandbox.settings import BACKEND
from redea.session.state import State
from redea.settings.declare import Settings
from redea.text import one_line, table

_MAX_FILE_NAMES = 50_000
_UNLISTED = {".git", "node_modules", ".venv", "__pycache__"}


def of_settings(paths: Paths, settings: Settings, workspace: str, state: State, topic: str) -> str:
    """A table of the session's permissions, its MCP servers, or its changed settings."""
    if topic == "permissions":
        return _permissions(paths, settings, workspace, state)
    return _servers(paths, settings, workspace) if topic == "mcp" else _changed_settings(settings)


def _permissions(paths: Paths, settings: Settings, workspace: str, state: State) -> str:
    saved = trust.saved_rules(paths, workspace)
    rows = {
        "Mode": ["read-only" if state.direction.read_only else mode_of(settings)],
        "Sandbox": [settings[BACKEND]],
        "Hosts": settings.values.get("network.allow", ["the default list"]),
        "Never": settings[DENY],
        "Always ask": settings[ASK],
        "Allowed by settings": settings[ALLOW],
        "Allowed in this session": [rule for rule in state.grants if rule not in saved],
        "Allowed for good": saved,
    }
    listed = table([[title, ", ".join(items) or "-"] for title, items in rows.items()])
    where = trust.rules_file(paths, workspace)
    return f"{listed}\nTo take a saved rule back, edit {where}." if saved else listed


def _servers(paths: Paths, settings: Settings, workspace: str) -> str:
    project = trust.gated_files(workspace).get(PROJECT_FILE)
    entries, warnings = find_entries(settings, workspace, paths.config, project)
    trusted, rows = trust.is_trusted(paths, workspace), []
    for name, entry in entries.items():
        waits = not trusted and entry.origin == os.path.join(workspace, PROJECT_FILE)
        rows.append([name, "needs trust" if waits else "on" if entry.on else "off", entry.origin])
    advice = "`redea mcp add` adds a server, and `redea mcp list --check` connects to each."
    return "\n".join([table(rows) if rows else "There are no MCP servers.", *warnings, advice])


def _changed_settings(settings: Settings) -> str:
    values = sorted(settings.values.items())
    return table([[key, one_line(msgspec.json.encode(v).decode(), 200)] for key, v in values])


def models(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """The model in use, and the default model of each provider that can be used."""
    found = {settings[MODEL] or "": "in use"}
    for provider in catalog.list_providers(settings, environ):
        if provider.default_model and (provider.key_set or not provider.key_env):
            why = f"{provider.key_env[0]} is set" if provider.key_env else "needs no key"
            found.setdefault(f"{provider.provider}/{provider.default_model}", why)
    return found


def file_names(workspace: str) -> list[str]:
    """The paths in a workspace, shallow ones first.

    Git is not asked for them, since a repository's settings can make it run programs.
    """
    found: list[str] = []
    folders = deque([""])
    while folders and len(found) < _MAX_FILE_NAMES:
        folder = folders.popleft()
        try:
            with os.scandir(os.path.join(workspace, folder)) as listing:
                entries = sorted((x.name, x.is_dir(follow_symlinks=False)) for x in listing)
        except OSError:
            continue
        if folder and any(name in ("CACHEDIR.TAG", "pyvenv.cfg") for name, _ in entries):
            continue
        for name, is_folder in entries:
            if name not in _UNLISTED and name.isprintable():
                found.append(f"{folder}{name}{'/' * is_folder}")
                folders.extend(found[-1:] if is_folder else ())
    return found
