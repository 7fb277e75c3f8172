"""Reads and checks the entries of MCP servers. `config.servers` finds their files."""

import json
import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from redea.errors import UsageError
from redea.files import decode, read_settings_file, write_settings_file
from redea.mcp.settings import OFF, SERVERS, Server
from redea.nested import parse_loose_json, without_comments
from redea.settings.declare import Settings

PROJECT_FILE = ".mcp.json"
_SERVER_TYPES = ("", "stdio", "http", "streamablehttp", "sse")


class DeclaredServer(Struct, frozen=True):
    """A server's entry, and where it was found."""

    server: Server
    origin: str  # a file's path, or the setting's key
    on: bool


class ServerFile(Struct, frozen=True):
    path: str
    entries: dict[str, Any]
    project: str = ""  # the folder of a project's file, where its servers start


def user_file(config: Path) -> Path:
    return config / "mcp.json"


def find_entries(
    settings: Settings, files: Sequence[ServerFile]
) -> tuple[dict[str, DeclaredServer], list[str]]:
    """Return every declared server by name, even if it is off, and a warning for each bad entry.

    A later file overrides an earlier one, and the settings override them all.
    """
    entries: dict[str, DeclaredServer] = {}
    warnings: list[str] = []
    for file in (*files, ServerFile(SERVERS.key, settings[SERVERS])):
        for given, raw in file.entries.items():
            try:
                name, server = normalize_name(given), _in_project(parse_server(raw), file.project)
            except ValueError as error:
                what = f"the MCP server `{given[:60]}`"
                warnings.append(f"{file.path}: {what} was left out: {error}.")
                continue
            off = any(fnmatchcase(n, pattern) for pattern in settings[OFF] for n in (name, given))
            entries[name] = DeclaredServer(server, file.path, server.is_on and not off)
    return dict(sorted(entries.items())), warnings


def _in_project(server: Server, project: str) -> Server:
    """Have a project's server start in the project's folder, or relative to it."""
    if not project or server.cwd.startswith(("~", "$")):
        return server
    return replace(server, cwd=os.path.normpath(os.path.join(project, server.cwd)))


def normalize_name(given: str) -> str:
    """Return a name that rules can spell, and with which `mcp__server__tool` is unambiguous."""
    if not (name := re.sub(r"[^A-Za-z0-9.-]+", "_", given)[:64].strip("_")):
        raise ValueError("its name needs ASCII letters or digits")
    return name


def parse_server(raw: object) -> Server:
    """Convert and check an entry of `mcpServers`. Raises ValueError."""
    try:
        server = msgspec.convert(_stringify(raw), Server, strict=False)
        msgspec.json.encode(server)  # raises for text that is not valid Unicode
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ValueError(str(error)) from None
    if re.sub("[-_]", "", server.type.lower()) not in _SERVER_TYPES:
        raise ValueError(f"its type must be stdio, http or sse, not `{server.type[:40]}`")
    if bool(server.command) == bool(server.url) and server.is_on:
        raise ValueError("it needs either `command` or `url`")
    if server.url and not re.match(r"(?i)https?://|\$\{", server.url):
        raise ValueError("its url must begin with https:// or http://")
    return server


def _stringify(raw: object) -> object:
    """Drop an entry's nulls, and quote the numbers and booleans that people write bare."""
    if not isinstance(raw, dict):
        return raw

    def text(value: object) -> object:
        return json.dumps(value) if isinstance(value, int | float) else value

    entry = {key: value for key, value in raw.items() if value is not None}
    if not isinstance(entry.get("oauth"), dict):  # other programs take true or false
        entry.pop("oauth", None)
    if isinstance(args := entry.get("args"), list):
        entry["args"] = [text(value) for value in args]
    for key in ("env", "headers"):
        if isinstance(table := entry.get(key), dict):
            entry[key] = {name: text(value) for name, value in table.items()}
    return entry


def read_document(path: Path) -> dict[str, Any]:
    return parse_document(path, read_settings_file(path))


def parse_document(path: Path, data: bytes | None) -> dict[str, Any]:
    """Parse a file of servers. Comments and trailing commas are allowed, as in editors."""
    if not (text := without_comments(decode(data or b""))).strip():
        return {"mcpServers": {}}
    try:
        document = parse_loose_json(text)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Correct it.") from None
    if document == {}:
        return {"mcpServers": {}}
    if not isinstance(document, dict) or not isinstance(document.get("mcpServers"), dict):
        raise UsageError(f'{path} must look like {{"mcpServers": {{"NAME": …}}}}. Correct it.')
    return document


def write_document(path: Path, document: dict[str, Any], new_mode: int) -> None:
    """Write a file of servers. An existing file keeps its mode, and a link stays a link."""
    path = Path(os.path.realpath(path))
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    mode = path.stat().st_mode & 0o777 if path.exists() else new_mode
    write_settings_file(path, text.encode(errors="backslashreplace"), mode)
