"""Lists every item of a user's and a project's set-up, and what becomes of it."""

from collections.abc import Iterator
from pathlib import Path

from redea.config.declarations import FOREIGN_FILES
from redea.config.loading import Configuration
from redea.config.paths import Paths
from redea.config.servers import declared_servers
from redea.project.agent_files import find_agents
from redea.project.commands import find_commands
from redea.project.instructions import FoundInstructions
from redea.project.items import Item
from redea.project.root import project_folders
from redea.project.skills import find_skills

_OTHER_PRODUCTS = """
    .cursorrules .cursor/rules .cursor/mcp.json .cursor/hooks.json .cursorignore .windsurfrules
    .windsurf .clinerules .roo .aider.conf.yml .aiderignore GEMINI.md .gemini/settings.json
    .github/copilot-instructions.md .github/instructions .vscode/mcp.json opencode.json .kiro
    .codex/skills .codex/prompts
    .claude/output-styles .claude/plugins
"""


def inventory(paths: Paths, configuration: Configuration, workspace: str) -> list[Item]:
    settings, home = configuration.settings, paths.home
    foreign, items = settings[FOREIGN_FILES], list(configuration.items)
    items += FoundInstructions(workspace, paths.config, home, foreign=foreign).items
    skills, flaws = find_skills(workspace, home, foreign=foreign)
    items += (Item(skill.path, f"skill {skill.name}") for skill in skills)
    commands = find_commands(workspace, home, paths.config, foreign=foreign).values()
    agents = find_agents(workspace, home, paths.config, foreign=foreign).values()
    described = [(x.path, f"command {x.name}", x.flaw) for x in commands if not x.is_skill]
    described += ((x.path, f"agent {x.name}", x.flaw) for x in agents)
    items += (
        Item(path, what, "not supported" if why else "used", why) for path, what, why in described
    )
    items += (
        Item(x.path, f"its {key}", "not supported", "put them in settings", True)
        for x in commands
        for key in x.unused_limits
    )
    with_hooks = [x.path for x in skills if x.has_hooks] + [x.path for x in agents if x.has_hooks]
    items += (
        Item(x, "its hooks", "not supported", "put them in settings", True) for x in with_hooks
    )
    usable, waiting, warnings = declared_servers(paths, settings, workspace)
    items += (
        Item(x.origin, f"MCP server {name}{'' if x.on else ', which is off'}")
        for name, x in usable.items()
    )
    items += (Item(x.origin, f"MCP server {name}", "needs trust") for name, x in waiting.items())
    items += (Item("", "a flawed entry", "not supported", text) for text in (*flaws, *warnings))
    folders = dict.fromkeys([*project_folders(workspace, home), str(home)])
    return [*items, *(item for folder in folders for item in _others(Path(folder)))]


def _others(folder: Path) -> Iterator[Item]:
    for path in (folder / name for name in _OTHER_PRODUCTS.split()):
        if path.exists():
            yield Item(str(path), "another product's file", "not supported", "it is not read")
