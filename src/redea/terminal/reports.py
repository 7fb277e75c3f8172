"""The local answers to questions about a session and its workspace."""

import io
import os
from collections import deque

import msgspec

from redea.config import trust
from redea.engine.opening import mode_of
from redea.engine.world import Services
from redea.inference import catalog
from redea.inference.settings import MODEL
from redea.journal.contract import events
from redea.policy.settings import ALLOW, ASK, DENY
from redea.sandbox.settings import BACKEND
from redea.session.ledger import Ledger
from redea.session.state import State
from redea.settings.declare import Settings
from redea.text import one_line, table

_PATHS = 50_000
_UNLISTED = {".git", "node_modules", ".venv", "__pycache__"}


def permissions(services: Services, settings: Settings, workspace: str, state: State) -> str:
    saved = trust.saved_rules(services.paths, workspace)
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
    where = trust.rules_file(services.paths, workspace)
    return f"{listed}\nTo take a saved rule back, edit {where}." if saved else listed


def servers(services: Services, settings: Settings, workspace: str) -> str:
    from redea.mcp.config import PROJECT_FILE, find_entries

    project = trust.gated_files(workspace).get(PROJECT_FILE)
    entries, warnings = find_entries(settings, workspace, services.paths.config, project)
    trusted, rows = trust.is_trusted(services.paths, workspace), []
    for name, entry in entries.items():
        waits = not trusted and entry.origin == os.path.join(workspace, PROJECT_FILE)
        rows.append([name, "needs trust" if waits else "on" if entry.on else "off", entry.origin])
    advice = "`redea mcp add` adds a server, and `redea mcp list --check` connects to each."
    return "\n".join([table(rows) if rows else "There are no MCP servers.", *warnings, advice])


def changed_settings(settings: Settings) -> str:
    values = sorted(settings.values.items())
    return table([[key, one_line(msgspec.json.encode(v).decode(), 200)] for key, v in values])


def models(services: Services, settings: Settings) -> dict[str, str]:
    found = {settings[MODEL] or "": "in use"}
    for provider in catalog.list_providers(settings, services.environ):
        if provider.default_model and (provider.key_set or not provider.key_env):
            why = f"{provider.key_env[0]} is set" if provider.key_env else "needs no key"
            found.setdefault(f"{provider.provider}/{provider.default_model}", why)
    return found


async def of_the_log(services: Services, session: str, ledger: Ledger, topic: str) -> str:
    from redea.engine.changes import patch_of
    from redea.views.branches import branches, draw

    if topic == "tree":
        return draw(branches([x async for x in events(services.store, session)], ledger))
    if topic != "diff":
        from redea.maintenance.exporting import export

        await export(
            services, session, file := io.BytesIO(), "html" if topic == "html" else "markdown"
        )
        return file.getvalue().decode()
    patch, warnings = await patch_of(services, session, redacted=True)
    return "\n".join([*warnings, patch.decode(errors="backslashreplace")]).strip("\n")


def paths(workspace: str) -> list[str]:
    """Shallow ones first. Git is not asked, since a repository's settings can run programs."""
    found: list[str] = []
    folders = deque([""])
    while folders and len(found) < _PATHS:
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
