"""Gathers a session's tools: built in, from the calling program, from extensions and from MCP."""

import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from redea.config.declarations import STANDALONE
from redea.config.options import Options
from redea.config.servers import declared_servers
from redea.config.trust import CONFIG, EXTENSION_FOLDER, gated_files, is_trusted
from redea.engine.services import Services
from redea.errors import UsageError
from redea.extensions.host import ExtensionHost, LoadedExtensions
from redea.extensions.settings import EXTENSIONS
from redea.files import read_settings_file
from redea.mcp.tool import McpServers
from redea.project.root import project_folders
from redea.redaction.shapes import Secret
from redea.sandbox.contract import Sandbox
from redea.session.changes import digest_of
from redea.settings.declare import Settings
from redea.tools.contract import Tool


class Plugins:
    """The extension files and MCP servers that the settings and a trusted project turn on."""

    def __init__(
        self, services: Services, settings: Settings, options: Options, project: str
    ) -> None:
        self._services, self._settings = services, settings
        self._options, self._project = options, project
        self.is_loaded = False
        self.extensions: ExtensionHost | None = None
        self.provided = LoadedExtensions()  # by the extensions
        self.mcp: McpServers | None = None
        self.warnings: list[str] = []

    async def load(self, earlier: LoadedExtensions, add_dirs: Sequence[str]) -> None:
        """Load them all. `earlier` is what this session, or its parent, loaded before."""
        services = self._services
        if paths := list(dict.fromkeys([*self._settings[EXTENSIONS], *self._project_extensions()])):
            self._refuse_changed_extensions(earlier, [self._project, *add_dirs])
            self.extensions = ExtensionHost(paths, self._settings, self._project, services.environ)
            self.provided = await self.extensions.load(earlier.modules)
            self.warnings += self.provided.warnings
        usable, waiting, warnings = declared_servers(
            services.paths,
            self._settings,
            self._project,
            ignores_project=self._options.hostile_project,
        )
        servers = {name: entry.server for name, entry in usable.items() if entry.on}
        self.warnings += warnings
        for path in dict.fromkeys(x.origin for x in waiting.values() if x.origin.endswith(".toml")):
            self.warnings.append(f"Not used until you read it and run `redea trust`: {path}.")
        if servers := servers | dict(self._options.mcp_servers or {}):
            # A launcher such as npx prefers what is in its folder, and a task's folder is hostile.
            folder = str(services.paths.scratch or self._project)
            self.mcp = McpServers(
                servers, self._settings, folder, services.paths.config, services.environ
            )
        self.is_loaded = True

    def _project_extensions(self) -> Iterator[str]:
        """Yield the paths of those that the user trusts, and warn of the files that they do not."""
        paths = self._services.paths
        ignored = self._options.hostile_project or self._settings[STANDALONE]
        for folder in () if ignored else reversed(project_folders(self._project, paths.home)):
            files = {name: data for name, data in gated_files(folder).items() if name != CONFIG}
            if files and not is_trusted(paths, folder, files):
                names = ", ".join(os.path.relpath(Path(folder, x), self._project) for x in files)
                self.warnings.append(
                    f"Not used until you read them and run `redea trust`: {names}."
                )
                continue
            in_folder = (name for name in files if os.path.dirname(name) == EXTENSION_FOLDER)
            yield from (str(Path(folder, name)) for name in in_folder)

    def _refuse_changed_extensions(self, earlier: LoadedExtensions, writable: list[str]) -> None:
        """An extension runs outside the sandbox, so the agent's edits to one must not be loaded."""
        named = [Path(self._project, os.path.expanduser(one)) for one in self._settings[EXTENSIONS]]
        links = {str(path.resolve()): path for path in named}
        folders = {path.parent for path in (*named, *map(Path, links))}
        for name in sorted(earlier.digests.keys() - earlier.modules.keys()):
            path = links.get(name, Path(name))
            # `redea trust` covers the project's own extensions.
            is_gated = path.is_relative_to(Path(self._project, EXTENSION_FOLDER))
            is_used = path in named or (any(map(path.is_relative_to, folders)) and not is_gated)
            if not (is_used and any(map(path.is_relative_to, writable))):
                continue
            if earlier.digests[name] != digest_of(read_settings_file(path) or b""):
                raise UsageError(
                    f"The extension code in {path} has changed since this session loaded it, "
                    "perhaps by the agent. Read it, and name the extension again with --extension "
                    "to accept it."
                )

    def secrets(self) -> list[Secret]:
        return self.mcp.secrets() if self.mcp else []

    async def close(self) -> None:
        try:
            if self.extensions:
                await self.extensions.close()
        finally:
            if self.mcp:
                await self.mcp.close()


class ToolRegistry:
    """The tools that a session's calls can name."""

    def __init__(self) -> None:
        self._offered: dict[str, Tool] = {}
        self._workflow_steps: dict[str, Tool] = {}
        self.by_name: Mapping[str, Tool] = ChainMap(self._workflow_steps, self._offered)

    def offer(self, tools: Sequence[Tool]) -> None:
        """Replace the tools that the model is offered."""
        by_name = {tool.spec.name: tool for tool in tools}
        if twice := [tool.spec.name for tool in tools if by_name[tool.spec.name] is not tool]:
            raise UsageError(
                f"Two tools are called `{twice[0]}`. Rename yours, or leave the built-in one "
                "out of the setting tools.builtin."
            )
        self._offered.clear()
        self._offered.update(by_name)

    def add_workflow_step(self, tool: Tool) -> None:
        self._workflow_steps[tool.spec.name] = tool


class ToolServers:
    """Helper processes that tools keep in the sandbox between calls, such as language servers."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started: dict[object, Any] = {}

    def get(self, kind: Callable[..., Any], sandbox: Sandbox) -> Any:
        if kind not in self._started:
            self._started[kind] = kind(sandbox, self._settings)
        return self._started[kind]

    async def close(self) -> None:
        for server in self._started.values():
            await server.close()
