"""Keeps what the user has decided about a project: that its files are trusted, and saved rules."""

import functools
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from redea.config.paths import Paths
from redea.errors import UsageError
from redea.files import decode, read_settings_file, write_settings_file
from redea.foreign.claude_settings import PROJECT_FILES
from redea.foreign.servers import CODEX_CONFIG
from redea.nested import parse_toml
from redea.policy.grammar import readings
from redea.project.root import project_folders
from redea.session.changes import digest_of

CONFIG = ".redea/config.toml"
EXTENSION_FOLDER = ".redea/extensions"
# Each of these is trusted by itself, since its own product rewrites it all the time.
FOREIGN = (*PROJECT_FILES, CODEX_CONFIG)


def gated_files(workspace: str, *, foreign: bool = False) -> dict[str, bytes]:
    """The contents of the project's files that could run code on the host or widen access."""
    root = Path(workspace)
    paths = [root / CONFIG, root / ".mcp.json", *sorted(root.glob(f"{EXTENSION_FOLDER}/**/*.py"))]
    paths += [root / name for name in FOREIGN if foreign]
    contents = {str(path.relative_to(root)): read_settings_file(path) for path in paths}
    return {name: data for name, data in contents.items() if data is not None}


def _fingerprint(files: dict[str, bytes]) -> bytes:
    lines = (f"{digest_of(files[name])} {name!a}\n" for name in sorted(files))
    return "".join(lines).encode()


def is_trusted(folders: Paths, workspace: str, read: Mapping[str, bytes] | None = None) -> bool:
    """Whether the user has trusted the project's files as they are now.

    Pass in `read` the files that will be used, so that they cannot change between check and use.
    Other harnesses' files count only if they are among those.
    """
    if (known := read_settings_file(folders.project(workspace) / "trusted")) is None:
        return False
    lines, read = set(known.splitlines()), read or {}
    foreign = {name: read[name] for name in FOREIGN if name in read}
    if not set(_fingerprint(foreign).splitlines()) <= lines:
        return False
    if foreign and len(foreign) == len(read):
        return True
    own = {k: v for k, v in {**gated_files(workspace), **read}.items() if k not in FOREIGN}
    endings = tuple(f" {name!a}".encode() for name in FOREIGN)
    return {x for x in lines if not x.endswith(endings)} == set(_fingerprint(own).splitlines())


def project_files(paths: Paths, workspace: str) -> dict[str, dict[str, bytes]]:
    """The files that need trust, by folder, from the workspace up to the project's root."""
    folders = project_folders(workspace, paths.home)
    return {x: gated_files(x, foreign=x != str(paths.home)) for x in folders}


def trust(folders: Paths, workspace: str, files: dict[str, bytes]) -> None:
    write_settings_file(folders.project(workspace) / "trusted", _fingerprint(files))


def keep_trust(folders: Paths, workspace: str, old: bytes, new: bytes) -> None:
    """If the project's settings file was trusted as `old`, trust the user's own change to it."""
    path, line = folders.project(workspace) / "trusted", _fingerprint({CONFIG: old})
    if line in (known := read_settings_file(path) or b""):
        write_settings_file(path, known.replace(line, _fingerprint({CONFIG: new})))


def rules_file(folders: Paths, workspace: str) -> Path:
    return folders.project(workspace) / "rules.toml"


def saved_rules(folders: Paths, workspace: str) -> list[str]:
    """The rules that the user has approved for good in this workspace."""
    path = rules_file(folders, workspace)
    return list(_rules_in(path, read_settings_file(path) or b""))


@functools.lru_cache(16)
def _rules_in(path: Path, data: bytes) -> list[str]:
    try:
        rules = parse_toml(decode(data)).get("allow", [])
        for rule in (rules := msgspec.convert(rules, list[str])):
            if not rule.startswith("network("):
                readings(rule)
        return list(rules)
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(
            f"{path} must hold `allow`, a list of rules: {str(error).rstrip('.')}."
        ) from None


def save_rules(folders: Paths, workspace: str, rules: Iterable[str]) -> None:
    _write_rules(folders, workspace, dict.fromkeys([*saved_rules(folders, workspace), *rules]))


def remove_rule(folders: Paths, workspace: str, rule: str) -> None:
    if rule in (rules := saved_rules(folders, workspace)):
        _write_rules(folders, workspace, (other for other in rules if other != rule))


def _write_rules(folders: Paths, workspace: str, rules: Iterable[str]) -> None:
    import tomlkit  # slow to import, and most runs save nothing

    (allowed := tomlkit.array().multiline(True)).extend(rules)
    write_settings_file(rules_file(folders, workspace), tomlkit.dumps({"allow": allowed}).encode())
