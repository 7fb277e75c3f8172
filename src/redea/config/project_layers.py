"""Makes layers of settings from a project's files and from other harnesses', at any depth."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from redea.config.paths import Paths
from redea.config.trust import is_trusted
from redea.files import read_settings_file
from redea.foreign.claude_settings import (
    PERSONAL_FILE,
    PROJECT_FILES,
    Translated,
    translate_settings,
)
from redea.foreign.servers import unused_by_codex_files
from redea.hooks.settings import HOOKS
from redea.policy.grammar import moved_rule
from redea.project.items import Item
from redea.settings.layers import Layer

_RULES = ("policy.allow", "policy.ask", "policy.deny")
_PATHS = ("sandbox.hide", "sandbox.read", "sandbox.add_dirs", "extensions")


def seen_from(values: Mapping[str, Any], folder: str, workspace: str) -> dict[str, Any]:
    """The checked values of a file in `folder`, with its paths leading there from the workspace."""
    found, way = dict(values), os.path.relpath(folder, workspace)
    if HOOKS.key in found:  # which makes them run in the sandbox
        found[HOOKS.key] = [replace(hook, project=folder) for hook in found[HOOKS.key]]
    if folder == workspace:
        return found
    for key in found.keys() & _RULES:
        found[key] = [moved_rule(rule, way) for rule in found[key]]
    for key in found.keys() & _PATHS:
        found[key] = [x if x.startswith("~") else os.path.join(way, x) for x in found[key]]
    if approvers := found.get("policy.approvers"):
        found["policy.approvers"] = [replace(x, rule=moved_rule(x.rule, way)) for x in approvers]
    return found


def foreign_layers(paths: Paths, folders: list[str]) -> tuple[list[Layer], list[Item]]:
    """Layers for Claude Code's files, the weakest first, and what became of each item."""
    layers, items = list[Layer](), list[Item]()
    for path, folder, data in _claude_files(paths, folders):
        trusted = not folder or is_trusted(paths, folder, {str(path.relative_to(folder)): data})
        translated = translate_settings(path, data, folders[0], folder)
        used = [one for one in translated if trusted or not _widens(one)]
        items += (x.item if x in used else replace(x.item, state="needs trust") for x in translated)
        values: dict[str, Any] = {}
        for key, value in (pair for one in used for pair in one.values.items()):
            values[key] = values.get(key, []) + value if isinstance(value, list) else value
        if folder:
            values = seen_from(values, folder, folder)
        layers.append(Layer(str(path), values, "project" if folder else "other", trusted, True))
    for folder in dict.fromkeys([*folders, str(paths.home)]):
        items += unused_by_codex_files(Path(folder)) if os.path.isdir(f"{folder}/.codex") else ()
    return layers, items


def _widens(translated: Translated) -> bool:
    lists = ("policy.allow", "network.allow", "sandbox.add_dirs", "sandbox.env", HOOKS.key)
    return any(translated.values.get(key) for key in lists)


def _claude_files(paths: Paths, folders: list[str]) -> Iterator[tuple[Path, str, bytes]]:
    """Yield each file that exists, with the project's folder that it is in, and its content."""
    personal = paths.home / PERSONAL_FILE
    found = [(Path(folder, name), folder) for folder in reversed(folders) for name in PROJECT_FILES]
    for path, folder in [(personal, ""), *(pair for pair in found if pair[0] != personal)]:
        if (data := read_settings_file(path)) is not None:
            yield path, folder, data
