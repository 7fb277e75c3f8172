"""Gathering a session's tools: built in, from the program, from extensions and from MCP servers."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from redea.config.declarations import ATTENDED, BUILTIN_TOOLS, TASK_DEPTH
from redea.config.trust import gated_files, is_trusted
from redea.engine.bench import Bench
from redea.engine.subagents import Subagents
from redea.errors import UsageError
from redea.extensions.settings import EXTENSIONS
from redea.files import read_settings_file
from redea.inference.profile import Profile
from redea.sandbox.settings import ADD_DIRS
from redea.session.events import ExtensionsLoaded
from redea.session.files import digest_of
from redea.tools.catalog import builtin_tools
from redea.tools.contract import Tool

if TYPE_CHECKING:
    from redea.extensions.contract import Offer
    from redea.mcp.tool import McpServers


class Toolbox:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self.subagents = Subagents(bench)
        self.offer: Offer | None = None
        self._mcp: McpServers | None = None
        self._loaded = self._was_loaded = False

    async def load(self) -> None:
        """Start what the settings and a trusted project turn on."""
        if self._loaded:
            return
        bench, services = self._bench, self._bench.services
        project = {} if bench.options.ceiling else gated_files(bench.project)
        project.pop(".redea/config.toml", None)
        if project and not is_trusted(services.paths, bench.project, project):
            names = ", ".join(project)
            bench.warnings.append(f"Not used until you read them and run `redea trust`: {names}.")
            project = {}
        paths = [str(Path(bench.project, name)) for name in project if name.count("/") == 2]
        if paths := list(dict.fromkeys([*bench.settings[EXTENSIONS], *paths])):
            from redea.extensions.host import open_extensions

            self._refuse_changed_extensions()
            bench.extensions = open_extensions(
                paths, bench.settings, bench.project, services.environ
            )
            self.offer = await bench.extensions.load()
            bench.warnings += self.offer.warnings
        self._connect(project.get(".mcp.json"))
        self._loaded = self._was_loaded = True

    def _refuse_changed_extensions(self) -> None:
        """The agent can edit a file in its workspace, and an extension runs outside the sandbox."""
        bench, kin = self._bench, self._bench.options.lineage
        named_again = bench.settings.origin(EXTENSIONS).kind == "caller"
        if named_again and not (kin or self._was_loaded):
            return
        known = kin.extensions if kin else bench.log.state.extensions
        writable = (bench.project, *bench.settings[ADD_DIRS])
        for given in bench.settings[EXTENSIONS]:
            path = os.path.join(bench.project, os.path.expanduser(given))
            digest = known.get(path) or known.get(os.path.realpath(path))
            exposed = any(Path(path).is_relative_to(folder) for folder in writable)
            if digest and exposed and digest != digest_of(read_settings_file(Path(path)) or b""):
                raise UsageError(
                    f"The extension {path} has changed since this session loaded it, perhaps by "
                    "the agent. Read it, and name it again with --extension to accept it."
                )

    def _connect(self, project: bytes | None) -> None:
        from redea.mcp.config import find_servers

        bench, services = self._bench, self._bench.services
        servers, warnings = find_servers(
            bench.settings, bench.project, services.paths.config, project
        )
        bench.warnings += warnings
        servers |= bench.options.mcp_servers or {}
        if servers:
            from redea.mcp.tool import McpServers

            # A launcher such as npx prefers what is in its folder, and a task's is hostile.
            folder = str(services.paths.scratch or bench.project)
            self._mcp = McpServers(
                servers, bench.settings, folder, services.paths.config, services.environ
            )
            bench.redactor.add(self._mcp.secrets())

    def record(self) -> None:
        digests = dict(self.offer.digests) if self.offer else {}
        if digests != self._bench.log.state.extensions:
            self._bench.log.record(ExtensionsLoaded(digests))

    def tools(self, profile: Profile) -> list[Tool]:
        bench = self._bench
        read_only, few = bench.mode == "read-only", profile.prompt == "short"
        tools = builtin_tools(read_only=read_only, patches=profile.edit_format == "patch", few=few)
        if bench.settings[TASK_DEPTH] and not few:
            tools.append(self.subagents.tool)
        asked = any(progress.call.name == "ask" for progress in bench.log.state.open_calls)
        attended = bench.settings[ATTENDED] or bench.options.patience
        if asked or (attended and not (few or bench.options.lineage)):
            from redea.engine.questions import asking_tool

            tools.append(asking_tool(bench))
        if (wanted := bench.settings[BUILTIN_TOOLS]) is not None:
            names = {*wanted, *(["apply_patch"] if "edit" in wanted else [])}
            tools = [tool for tool in tools if tool.spec.name in names]
        added = [*bench.options.tools, *(self.offer.tools if self.offer else ())]
        if self._mcp and (not bench.options.lineage or wanted is None or "mcp" in wanted):
            added.append(self._mcp.tool)
        tools += [tool for tool in added if not read_only or tool.effect == "read"]
        by_name = {tool.spec.name: tool for tool in tools}
        if twice := [tool.spec.name for tool in tools if by_name[tool.spec.name] is not tool]:
            raise UsageError(
                f"Two tools are called `{twice[0]}`. Rename yours, or leave the built-in one "
                "out of the setting tools.builtin."
            )
        bench.tools = by_name
        return tools

    def news(self) -> dict[str, str]:
        """By topic, what the model can use besides its tools. It may change, so it is appended."""
        bench = self._bench
        skills = "".join(f"\n- {s.name}: {s.description} ({s.path})" for s in bench.skills)
        return {
            "skills": skills and f"Skills. When one fits the task, read its file first:{skills}",
            "servers": self._mcp.summary() if self._mcp and "mcp" in bench.tools else "",
            "agents": self.subagents.summary() if "task" in bench.tools else "",
        }

    async def close(self) -> None:
        extensions, mcp = self._bench.extensions, self._mcp
        self._bench.extensions, self._mcp, self.offer, self._loaded = None, None, None, False
        try:
            if extensions:
                await extensions.close()
        finally:
            if mcp:
                await mcp.close()
