"""Works out what git needs inside the sandbox, and which of its files must not change there.

Git runs the programs that its hooks and config name, and the user runs git outside the sandbox.
"""

import fnmatch
import os
import re
from collections.abc import Iterator, Mapping

from msgspec import Struct, field

from redea.checkouts import GitRules, checkout_at, checkout_of, read_pointer, work_tree
from redea.sandbox.git.config import (
    ConfigEntries,
    ConfigSetting,
    is_harmless,
    read_settings,
    with_home,
)
from redea.sandbox.paths import list_folder

# Other global keys that are copied inside. Files that they name become readable.
_PERSONAL_KEYS = (
    r"safe\.directory|http\.sslca(info|path)|filter\.lfs\.\w+|init\.templatedir|hook\..+"
    r"|gpg\.ssh\.allowedsignersfile"
)
_HOOK_NAME = r"(pre|post|prepare)-[a-z-]+|(commit|applypatch)-msg|reference-transaction"
# A repository's config can come with a download, so it reveals only files that have such a name.
_RULE_FILE_NAME = r"(?i)(ignore|exclude|attributes)[^/]*$"


class RepositoryAccess(Struct):
    """What a sandbox needs for the repository that holds a folder."""

    readable: list[str] = field(default_factory=list)
    writable: list[str] = field(default_factory=list)
    protected: list[str] = field(default_factory=list)
    hooks: list[str] = field(default_factory=list)  # the folders that `core.hooksPath` names
    settings: ConfigEntries = field(default_factory=list)  # the user's own, to copy inside
    config: list[ConfigSetting] = field(default_factory=list)  # all that applies, for the host


def inspect(folder: str, home: str, environ: Mapping[str, str]) -> RepositoryAccess:
    """Find the repository that holds a folder, and what its config names. Git reads the config."""
    top = checkout.top if (checkout := checkout_of(folder, home)) else folder
    found = RepositoryAccess(readable=[top] if top != folder else [])
    for own in dict.fromkeys((folder, top)):
        if gitdir := (checkout := checkout_at(own)) and checkout.common:
            found.writable.append(gitdir)
            found.readable += _hook_programs(f"{gitdir}/hooks")
        if os.path.isfile(f"{own}/.git") or (gitdir and not gitdir.startswith(f"{own}/")):
            found.protected.append(f"{own}/.git")
        found.protected += _control_files(gitdir or f"{own}/.git")
    settings = found.config = read_settings(folder, environ)
    for scope, origin, key, value in settings:
        path = with_home(value, home)
        if key == "core.hookspath":
            found.hooks.append(hooks := os.path.normpath(os.path.join(top, path)))
            if scope in ("global", "system"):
                found.settings.append((key, path))
                found.readable.append(hooks)
            found.readable += _hook_programs(hooks)
        elif fnmatch.fnmatch(key, "include*.path"):
            source = os.path.join(top, origin.removeprefix("file:"))
            found.protected.append(os.path.join(os.path.dirname(source), path))
        elif scope == "global" and re.fullmatch(_PERSONAL_KEYS, key):
            found.settings.append((key, path))
            if key.startswith(("http", "init", "gpg")) and path.startswith("/"):
                found.readable.append(path)
        elif scope == "global" and re.fullmatch(r"url\..+\.(push)?insteadof", key):
            has_login = re.search(r"https?://[^/]*@", key + value)
            if not has_login:
                found.settings.append((key, value))
        elif scope == "global" and is_harmless(key, value) and not key.startswith("remote"):
            found.settings.append((key, value))
    users = [setting for setting in settings if not setting.from_repository]
    for key, path in _rule_files(users, top, home, environ).items():
        found.settings.append((key, _real(path)))  # even a default, as the home inside may differ
        found.readable += filter(os.path.isfile, [path])
    for path in _rule_files(settings, top, home, environ).values():
        if os.path.isfile(path) and re.search(_RULE_FILE_NAME, _real(path)):
            found.readable.append(path)
    return found


def _hook_programs(folder: str) -> list[str]:
    """Return the hooks in a folder. They may be links to programs that lie elsewhere."""
    hooks = (f"{folder}/{name}" for name in list_folder(folder) if re.fullmatch(_HOOK_NAME, name))
    found = []
    for path in hooks:
        if os.path.isfile(target := os.path.realpath(path)) and os.stat(target).st_mode & 0o100:
            found += [target, path]
    return found


def file_rules(folder: str, home: str, environ: Mapping[str, str]) -> GitRules:
    """Ask git what its config says about the files in a folder."""
    top = checkout.top if (checkout := checkout_of(folder, home)) else folder
    settings = read_settings(top, environ)
    excludes, attributes = map(_real, _rule_files(settings, top, home, environ).values())
    line_ends = {x.key: x.value for x in settings if x.key in ("core.autocrlf", "core.eol")}
    return GitRules(excludes, attributes, tuple(line_ends.items()))


def _rule_files(
    settings: list[ConfigSetting], top: str, home: str, environ: Mapping[str, str]
) -> dict[str, str]:
    """Return the paths of the ignore file and the attributes file, by key. Empty means none."""
    folder = os.path.join(environ.get("XDG_CONFIG_HOME") or f"{home}/.config", "git")
    paths = {"core.excludesfile": f"{folder}/ignore", "core.attributesfile": f"{folder}/attributes"}
    paths |= {setting.key: setting.value for setting in settings if setting.key in paths}
    return {key: path and os.path.join(top, with_home(path, home)) for key, path in paths.items()}


def _real(path: str) -> str:
    return path and os.path.realpath(path)


def _control_files(gitdir: str) -> list[str]:
    """Return the files that tell git what to run, or where to find those that do."""
    found = [f"{gitdir}/{name}" for name in ("config", "hooks", "config.worktree", "commondir")]
    for linked in _subfolders(f"{gitdir}/worktrees"):
        found += [f"{linked}/{name}" for name in ("config.worktree", "commondir", "gitdir")]
        found += filter(os.path.isfile, [read_pointer(linked, "gitdir")])
        for module in _submodule_folders(f"{linked}/modules"):
            found += _control_files(module)
    for module in _submodule_folders(f"{gitdir}/modules"):
        found += _control_files(module)
    if (tree := work_tree(gitdir)) and os.path.isfile(f"{tree}/.git"):
        found.append(f"{tree}/.git")
    return found


def _submodule_folders(folder: str) -> Iterator[str]:
    for path in _subfolders(folder):
        if os.path.isfile(f"{path}/HEAD"):
            yield path
        else:  # a submodule's name may have slashes
            yield from _submodule_folders(path)


def _subfolders(folder: str) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []
