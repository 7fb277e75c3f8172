"""Reads the MCP servers in Claude Code's and Codex's own files, and lists what else Codex's set."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from redea.errors import UsageError
from redea.files import decode, read_regular, read_settings_file
from redea.nested import parse_loose_json, parse_toml
from redea.project.items import Item

CODEX_CONFIG = ".codex/config.toml"
CLAUDE_STATE = ".claude.json"
_MAX_STATE_BYTES = 32 << 20  # it also holds the history of every project
_CODEX_NAMES = {
    "http_headers": "headers",
    "enabled_tools": "includeTools",
    "disabled_tools": "disabledTools",
}


def claude_servers(path: Path, folders: list[str]) -> dict[str, Any]:
    """Return the user's servers: those for all projects, and those for one of these folders."""
    try:
        data = read_regular(path, _MAX_STATE_BYTES) or b""
        state = parse_loose_json(decode(data)) if b"mcpServers" in data else {}
        own = (state.get("projects", {}).get(folder, {}) for folder in reversed(folders))
        return {k: v for one in (state, *own) for k, v in (one.get("mcpServers") or {}).items()}
    except (OSError, ValueError, AttributeError) as error:
        raise UsageError(f"The MCP servers in {path} cannot be read: {error}.") from None


def codex_config(path: Path, data: bytes | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a config's servers as entries of `mcpServers`, and its other settings."""
    try:
        config = parse_toml(decode(data or b""))
        servers = config.pop("mcp_servers", {})
        return {name: _codex_server(entry) for name, entry in servers.items()}, config
    except (ValueError, AttributeError, TypeError) as error:
        raise UsageError(f"The MCP servers in {path} cannot be read: {error}.") from None


def unused_by_codex_files(folder: Path) -> Iterator[Item]:
    """Yield what Codex's files in a folder ask for besides servers."""
    why = "only Codex's MCP servers and AGENTS.md are read"
    for path in filter(Path.exists, [folder / ".codex/rules", folder / ".codex/hooks.json"]):
        yield Item(str(path), f"Codex's {path.stem}", "not supported", why, restricts=True)
    try:
        others = codex_config(path := folder / CODEX_CONFIG, read_settings_file(path))[1]
    except UsageError:  # which is reported when its servers are read
        return
    for key, value in others.items():
        restricts = (key, value) in (
            ("sandbox_mode", "read-only"),
            ("approval_policy", "untrusted"),
        )
        yield Item(str(path), key, "not supported", why, restricts)


def _codex_server(given: dict[str, Any]) -> dict[str, Any]:
    entry = {_CODEX_NAMES.get(key, key): value for key, value in given.items()}
    headers = {name: f"${{{x}}}" for name, x in given.get("env_http_headers", {}).items()}
    if variable := given.get("bearer_token_env_var"):
        headers["Authorization"] = f"Bearer ${{{variable}}}"
    passed = {name: f"${{{name}:-}}" for name in given.get("env_vars", ())}
    return entry | {
        "headers": entry.get("headers", {}) | headers,
        "env": passed | entry.get("env", {}),
    }
