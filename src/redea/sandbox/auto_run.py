"""Names the auto-run files: those that make a program run without the user choosing to run it.

A commit, a `cd`, or opening the folder in an editor or another agent is enough. Projects track
these files, so they cannot be read-only as git's own are. A change to one is a question instead.
`guard.runnable` says which part of such a file counts.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from redea.globs import compile_glob
from redea.sandbox.paths import list_folder, within_any, words
from redea.sandbox.stub.zones import within

# Each applies in every folder, and covers all that is below it.
_HOOK_MANAGERS = words("""
    .git/hooks .githooks .git-hooks .husky .huskyrc* husky.config.* .cargo-husky .lintstagedrc*
    lint-staged.config.* .pre-commit-config.* prek.toml lefthook.* lefthook-local.* .lefthook*
    .config/lefthook* .overcommit.yml .simple-git-hooks.* simple-git-hooks.* captainhook.json
    grumphp.yml* hk.pkl .nano-staged.* nano-staged.* .nanostagedrc package.json
""")
_SHELLS = words("""
    .envrc .envrc.local .envrc.private .direnv .autoenv* .rvmrc .rtx.toml mise.toml mise.*.toml
    .mise.toml .mise.*.toml mise/config.toml .mise/config.toml .config/mise.toml .config/mise
    .config/direnv
""")
_EDITORS = words("""
    .vscode/tasks.json .vscode/settings.json .vscode/mcp.json *.code-workspace .devcontainer.json
    .devcontainer/devcontainer.json .devcontainer/*/devcontainer.json .idea/workspace.xml
    .idea/startup.xml .idea/watcherTasks.xml .zed/settings.json .zed/tasks.json .helix/config.toml
    .helix/languages.toml .exrc .vimrc .lvimrc .nvimrc .nvim.lua .lazy.lua .config/nvim
    .dir-locals*.el *.sublime-project
""")
_AGENTS = words("""
    .mcp.json .redea .claude/settings.json .claude/settings.local.json
    .claude/hooks .codex/config.toml .codex/hooks* .cursor/hooks* .cursor/mcp.json
    .cursor/environment.json .gemini/settings.json .gemini/hooks .qwen/settings.json
    .windsurf/hooks* .github/hooks .roo/mcp.json .clinerules/hooks .kiro/hooks .kiro/settings
    .amazonq/mcp.json .continue/mcpServers opencode.json* .opencode/opencode.json*
    .opencode/plugin* .aider.conf.yml .pi/extensions
""")
_PATTERNS = (*_HOOK_MANAGERS, *_SHELLS, *_EDITORS, *_AGENTS)
_FOLDERS = {pattern.partition("/")[0] for pattern in _PATTERNS if "/" in pattern}
# Packages come with such files, and nobody commits or opens an editor there.
_PACKAGES = {"node_modules", "site-packages", "vendor", "Pods", ".terraform", ".cache"}


def _fixed_part(pattern: str) -> str:
    """Return the longest text without wildcards in a pattern's first name, with its slashes.

    `.git/hooks` is taken whole, since git writes all the time to the rest of `.git`.
    """
    name = pattern if pattern.startswith(".git/") else pattern.partition("/")[0]
    return max(f"/{name}/".split("*"), key=len)


# Every auto-run path, with a slash added, contains one of these. That makes a quick first test.
PARTS = tuple(dict.fromkeys(map(_fixed_part, _PATTERNS)))
IGNORES_CASE = sys.platform == "darwin"  # where a program that opens `.envrc` gets `.ENVRC`


@cache
def _matcher() -> re.Pattern[str]:
    names = "|".join(compile_glob(f"/{pattern}").pattern for pattern in _PATTERNS)
    return re.compile(rf"(?s)/(?:{names})(?=/|\Z)", re.IGNORECASE if IGNORES_CASE else 0)


class Match(NamedTuple):
    """An auto-run file's path, in two parts."""

    folder: str  # where it has its effect
    name: str  # such as ".husky/pre-commit"


class AutoRunPaths:
    """The auto-run files in some writable folders. `hooks` are the folders of `core.hooksPath`."""

    def __init__(self, roots: Sequence[str], hooks: Sequence[str] = ()) -> None:
        self.roots = [root.rstrip("/") for root in roots]
        self.others = list(hooks)  # paths that count whatever their names
        # A link's target runs in its place. Only those at the top are known without a search.
        links = [link for top in self.at_top() for link in _links_at(top)]
        self.others += map(os.path.realpath, links)
        self.others = [path for path in self.others if path not in self.roots]

    def at_top(self) -> list[str]:
        """Return what is directly in the folders and may be, or hold, an auto-run file."""
        paths = (f"{root}/{name}" for root in self.roots for name in list_folder(root or "/"))
        return [*filter(self.may_lead_to_one, paths), *self.others]

    def may_lead_to_one(self, path: str) -> bool:
        """Return False if the name alone rules out an auto-run file at this path."""
        rest = f"{path[len(self.root_of(path) or '') :]}/"
        rest, parts = (rest.casefold(), map(str.lower, PARTS)) if IGNORES_CASE else (rest, PARTS)
        return any(part in rest for part in parts) or within_any(path, self.others)

    def root_of(self, path: str) -> str | None:
        """Return the root that holds a path, unless the path is in an installed package."""
        root = max((root for root in self.roots if within(path, root)), key=len, default=None)
        if root is None or _PACKAGES.intersection(path[len(root) :].split("/")):
            return None
        return root

    def match(self, path: str, *, is_link: bool = False) -> Match | None:
        """Return None unless this is an auto-run file, or a link that stands for their folder."""
        if (root := self.root_of(path)) is None or not self.may_lead_to_one(path):
            return None
        above, name = os.path.split(path)
        if name.endswith(".sample") and above.endswith("/.git/hooks"):
            return None
        if found := _matcher().search(path, len(root)):
            return Match(path[: found.start()], path[found.start() + 1 :])
        if within_any(path, self.others):
            return Match(root, path[len(root) + 1 :])
        return Match(above, name) if is_link and name in _FOLDERS else None

    def files_at(self, top: str) -> Iterator[tuple[str, Match]]:
        """Yield the auto-run files and links at or below a path. No link is followed."""
        pending = [top] if os.path.realpath(os.path.dirname(top)) == os.path.dirname(top) else []
        while pending:
            path = pending.pop()
            is_link = os.path.islink(path)
            if is_link or not os.path.isdir(path):
                if (found := self.match(path, is_link=is_link)) and os.path.lexists(path):
                    yield path, found
            elif self.root_of(path) is not None:
                names = ["hooks"] if path.endswith("/.git") else list_folder(path)
                pending += (f"{path}/{name}" for name in names)


def _links_at(path: str) -> list[str]:
    """Return the links among a path and its entries that stand for auto-run files or folders."""
    inside = [] if os.path.islink(path) else list_folder(path)
    links = filter(os.path.islink, [path, *(f"{path}/{name}" for name in inside)])
    top = len(os.path.dirname(path))
    return [link for link in links if link[top + 1 :] in _FOLDERS or _matcher().search(link, top)]
