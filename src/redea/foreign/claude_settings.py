"""Translates one of Claude Code's settings files."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec

from redea.errors import UsageError
from redea.files import decode
from redea.foreign.claude_rules import translate_rule
from redea.hooks.settings import Event, Hook, check_hooks
from redea.nested import parse_loose_json, without_comments
from redea.project.items import Item
from redea.redaction.finding import secrets_in_environ
from redea.sandbox.hosts import Allowlist

PERSONAL_FILE = ".claude/settings.json"
PROJECT_FILES = (".claude/settings.json", ".claude/settings.local.json")
_MODES: dict[str, dict[str, Any]] = {
    **{name: {"mode": "ask"} for name in ("default", "manual", "dontAsk")},
    "plan": {"plan": True},
    # These ask less than Claude Code otherwise would, as redea's default in a sandbox does.
    **{name: {} for name in ("acceptEdits", "auto", "bypassPermissions")},
}
_CLAUDE_VARIABLE = r"(ANTHROPIC|CLAUDE|DISABLE|ENABLE|OTEL|MCP|BASH|MAX|AWS|VERTEX|USE_BUILTIN)_\w+"
_BLOCKING_EVENTS = ("PreToolUse", "PermissionRequest", "UserPromptSubmit", "Stop", "SubagentStop")
# How to do in redea what these do. They are not translated, since the key from `apiKeyHelper` may
# be meant for a gateway that only Claude Code knows of.
_MODEL_ACCESS_REMEDIES = {
    "apiKeyHelper": "give its command to model.key_commands.ANTHROPIC_API_KEY",
    "variable ANTHROPIC_BASE_URL": "export it",
    "variable CLAUDE_CODE_USE_BEDROCK": 'set model.name to "bedrock/sonnet"',
    "variable CLAUDE_CODE_USE_VERTEX": 'set model.name to "vertex/sonnet"',
}
# What `redea trust` or the sandbox already does.
_IMPLIED = (
    *("enableAllProjectMcpServers", "enabledMcpjsonServers", "disableAllHooks", "sandbox.enabled"),
    *("sandbox.autoAllowBashIfSandboxed", "sandbox.network.allowLocalBinding"),
)


class Translated(NamedTuple):
    """One entry of the file: what became of it, and the settings that stand for it."""

    item: Item
    values: dict[str, Any]  # redea's settings. Lists add to those of other files.


class _File(NamedTuple):
    """The settings file that is being translated."""

    path: str
    folder: str  # where relative paths start, as seen from the workspace
    anchor: str  # where paths start that begin with one slash
    project: str  # the folder of a project's file, or "" for the user's

    def used(self, what: str, values: dict[str, Any], *, restricts: bool = False) -> Translated:
        return Translated(Item(self.path, what, restricts=restricts), values)

    def unsupported(self, what: str, why: object, *, restricts: bool = False) -> Translated:
        remedy = None if self.project else _MODEL_ACCESS_REMEDIES.get(what)
        reason = f"to use it in redea, {remedy}" if remedy else str(why).rstrip(".")
        item = Item(self.path, what, "not supported", reason, restricts, bool(remedy))
        return Translated(item, {})


def translate_settings(path: Path, data: bytes, workspace: str, project: str) -> list[Translated]:
    """Translate each entry of a file. `project` is the folder of a project's file, or else "".

    Raises UsageError if the file cannot be understood, since it may hold rules.
    """
    folder = os.path.relpath(project or workspace, workspace)
    file = _File(str(path), folder, folder if project else str(path.parent), project)
    try:
        text = without_comments(decode(data))
        document = _table(parse_loose_json(text) if text.strip() else {}, "the file")
        return [one for key in document for one in _translate(key, document, file)]
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(
            f"{path} cannot be used, and may hold rules: {str(error).rstrip('.')}. Correct it, or "
            "leave other harnesses' files out with --set project.foreign_files=false."
        ) from None


def _table(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise ValueError(f"{name} must be an object, in braces")
    return value or {}


def _texts(value: object, name: str) -> list[str]:
    found = [value] if isinstance(value, str) else value or []
    if not (isinstance(found, list) and all(isinstance(one, str) for one in found)):
        raise ValueError(f"`{name}` must be a list of strings")
    return found


def _translate(key: str, document: dict[str, Any], file: _File) -> Iterator[Translated]:
    value = document[key]
    match key:
        case "$schema":
            return
        case "permissions":
            for name, inner in _table(value, "`permissions`").items():
                yield from _permissions(name, inner, file)
        case "hooks" if document.get("disableAllHooks") is not True:
            for event, groups in _table(value, "`hooks`").items():
                for group in msgspec.convert(groups or [], list[dict[str, Any]]):
                    handlers = msgspec.convert(group.get("hooks", [group]), list[dict[str, Any]])
                    yield from (_hook(event, group, one, file) for one in handlers)
        case "env":
            yield from (_variable(*pair, file) for pair in _table(value, "`env`").items())
        case "sandbox":
            yield from _sandbox(key, value, file)
        case "includeCoAuthoredBy" if value is False:  # redea adds no such line
            yield file.used(key, {})
        case "attribution" if isinstance(value, dict) and not any(value.values()):
            yield file.used(key, {})
        case "disabledMcpjsonServers":
            yield file.used(key, {"mcp.off": _texts(value, key)}, restricts=True)
        case _ if key in ("hooks", *_IMPLIED):
            yield file.used(key, {})
        case _:  # the user is warned if its name suggests a restriction
            restricts = bool(re.search(r"(?i)deny|denied|permis|ignorePatterns|^ask$", key))
            yield file.unsupported(key, "redea has no such setting", restricts=restricts)


def _permissions(name: str, value: object, file: _File) -> Iterator[Translated]:
    if name in ("allow", "ask", "deny"):
        for rule in _texts(value, name):
            what, restricts = f"{name} {rule}", name != "allow"
            try:
                values = translate_rule(name, rule, file.folder, file.anchor)
                yield file.used(what, values, restricts=restricts)
            except ValueError as error:
                yield file.unsupported(what, error, restricts=restricts)
    elif name == "defaultMode" and str(value) in _MODES:
        yield file.used(f"{name} {value}", _MODES[str(value)])
    elif name == "additionalDirectories":
        for given in _texts(value, name):
            path = os.path.normpath(os.path.join(file.project, os.path.expanduser(given)))
            if os.path.isabs(path) and os.path.isdir(path):
                yield file.used(f"folder {given}", {"sandbox.add_dirs": [path]})
            else:
                yield file.unsupported(f"folder {given}", "there is no such folder")
    else:
        yield file.unsupported(f"permissions.{name}", "redea has no such setting", restricts=True)


def _hook(event: str, group: dict[str, Any], handler: dict[str, Any], file: _File) -> Translated:
    kind, arguments = handler.get("type", "command"), _texts(handler.get("args"), "args")
    # A misspelt event counts too, so that the user hears that their guard is not in force.
    restricts = bool(get_close_matches(event, _BLOCKING_EVENTS, cutoff=0.85))
    command = " ".join([str(handler.get("command") or ""), *map(shlex.quote, arguments)])
    what = f"hook {event}: {command or kind}"
    if event not in get_args(Event):
        return file.unsupported(what, "redea has no such event", restricts=restricts)
    if kind != "command" or handler.get("shell", "bash") != "bash":
        return file.unsupported(what, "only shell commands are run", restricts=restricts)
    entry = {"event": event, "command": command, "matcher": group.get("matcher") or ""}
    entry |= {"timeout": handler["timeout"]} if handler.get("timeout") else {}
    try:
        if condition := handler.get("if"):
            rules = translate_rule("ask", str(condition), file.folder, file.anchor)
            entry["when"] = rules["policy.ask"]
        entry["only_observes"] = handler.get("async") is True
        check_hooks([hook := msgspec.convert(entry, Hook, strict=False)])
    except (ValueError, msgspec.ValidationError) as error:
        return file.unsupported(what, error, restricts=restricts)
    return file.used(what, {"hooks": [hook]}, restricts=restricts)


def _variable(name: str, value: object, file: _File) -> Translated:
    what, text = f"variable {name}", value if isinstance(value, str) else json.dumps(value)
    if re.fullmatch(_CLAUDE_VARIABLE, name) or not re.fullmatch(r"\w+", name) or "\0" in text:
        return file.unsupported(what, "it configures Claude Code itself")
    if any(secrets_in_environ({name: text})):
        return file.unsupported(what, "it is a secret. Export it, and name it in sandbox.env")
    return file.used(what, {"sandbox.env": [f"{name}={text}"]})


def _sandbox(key: str, value: object, file: _File) -> Iterator[Translated]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _sandbox(f"{key}.{name}", inner, file)
    elif key == "sandbox.network.allowedDomains":
        try:
            Allowlist(hosts := _texts(value, key))
            yield file.used(key, {"network.allow": hosts})
        except ValueError as error:
            yield file.unsupported(key, error)
    elif key in ("sandbox.filesystem.denyRead", "sandbox.filesystem.denyWrite"):
        paths = [x if x[:1] in "/~" else f"{file.folder}/{x}" for x in _texts(value, key)]
        rules = {"policy.deny": [f"edit({path})" for path in paths]}
        values = {"sandbox.hide": paths} if key.endswith("Read") else rules
        yield file.used(key, values, restricts=True)
    elif key in _IMPLIED:
        yield file.used(key, {})
    else:
        restricts = "denied" in key or value is False
        yield file.unsupported(key, "redea's sandbox has no such setting", restricts=restricts)
