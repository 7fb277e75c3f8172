"""Finds the files that declare MCP servers for a workspace, and whether each is trusted."""

from pathlib import Path

from redea.config.declarations import FOREIGN_FILES, STANDALONE
from redea.config.paths import Paths
from redea.config.trust import is_trusted
from redea.errors import UsageError
from redea.files import read_settings_file
from redea.foreign.servers import CLAUDE_STATE, CODEX_CONFIG, claude_servers, codex_config
from redea.mcp import config
from redea.mcp.config import PROJECT_FILE, DeclaredServer, ServerFile
from redea.project.root import project_folders
from redea.settings.declare import Settings

Entries = dict[str, DeclaredServer]


def declared_servers(
    paths: Paths, settings: Settings, workspace: str, *, ignores_project: bool = False
) -> tuple[Entries, Entries, list[str]]:
    """Return the servers that can be used, those that wait for trust, and warnings."""
    if settings[STANDALONE]:
        entries, warnings = config.find_entries(settings, [])
        return entries, {}, warnings
    folders = [] if ignores_project else project_folders(workspace, paths.home)
    candidates = [(paths.home / name, "") for name in (CODEX_CONFIG, CLAUDE_STATE)]
    candidates.append((config.user_file(paths.config), ""))
    for folder in reversed(folders):
        candidates += [(Path(folder, CODEX_CONFIG), folder)] * (folder != str(paths.home))
        candidates.append((Path(folder, PROJECT_FILE), folder))
    files, trusted, warnings = list[ServerFile](), list[ServerFile](), list[str]()
    for path, folder in candidates:
        is_foreign = str(path).endswith((CODEX_CONFIG, CLAUDE_STATE))
        if not path.exists() or (is_foreign and not settings[FOREIGN_FILES]):
            continue
        try:
            file, data = _read(path, folder, folders)
        except UsageError as error:
            warnings.append(str(error))
            continue
        files.append(file)
        if not folder or is_trusted(paths, folder, {str(path.relative_to(folder)): data}):
            trusted.append(file)
    usable, flaws = config.find_entries(settings, trusted)
    every = config.find_entries(settings, files)[0] if files != trusted else usable
    waiting = {name: entry for name, entry in every.items() if usable.get(name) != entry}
    return usable, waiting, warnings + flaws


def _read(path: Path, folder: str, folders: list[str]) -> tuple[ServerFile, bytes]:
    if path.name == CLAUDE_STATE:
        return ServerFile(str(path), claude_servers(path, folders)), b""
    data = read_settings_file(path) or b""
    if path.suffix == ".toml":
        return ServerFile(str(path), codex_config(path, data)[0], folder), data
    return ServerFile(str(path), config.parse_document(path, data)["mcpServers"], folder), data
