"""Translates Claude Code's permission rules."""

import os
import re
from typing import Any

from redea.policy.grammar import EXACT, TOOL_ALIASES, check_rule
from redea.sandbox.hosts import Allowlist

_READS = ("Read", "Glob", "Grep", "LS", "NotebookRead")
_EDITS = ("Edit", "Write", "MultiEdit", "NotebookEdit")
_NEVER_ASKED = ("Skill", "SlashCommand")  # a skill is a file that the model reads


def translate_rule(kind: str, text: str, folder: str, anchor: str) -> dict[str, Any]:
    """Return the settings for one rule of the list `kind`. Raises ValueError if there are none.

    A path starts at `folder`, or at `anchor` if it begins with one slash.
    """
    if not (found := re.fullmatch(r"(?s)\s*([\w.*-]+)\s*(?:\((.*)\))?\s*", text)):
        raise ValueError("it is not of the form Tool or Tool(pattern)")
    tool, scope = found[1], (found[2] or "").strip()
    scope = "" if scope == "*" and tool not in (*_READS, *_EDITS) else scope
    if tool in _NEVER_ASKED and kind == "allow":
        return {}
    if (tool, kind) == ("WebSearch", "deny"):
        return {"web.search": False}
    if tool == "WebFetch" and kind == "allow" and scope.startswith("domain:"):
        Allowlist(hosts := [scope.removeprefix("domain:")])
        return {"network.allow": hosts}
    rules = _rules(tool, scope, folder, anchor, restricts=kind != "allow")
    for rule in rules:
        check_rule(rule)
    return {f"policy.{kind}": rules}


def _rules(tool: str, scope: str, folder: str, anchor: str, *, restricts: bool) -> list[str]:
    """Return redea's rules for `Tool(scope)`. An unclear one that `restricts` is read widely."""
    if tool == "NotebookEdit" and not scope:
        return ["edit(*.ipynb)"]
    if tool.startswith("mcp__") and not scope:
        return [tool]
    if not scope and tool not in _NEVER_ASKED:
        # A rule for a tool that redea lacks has nothing to allow or to forbid.
        return [tool] if tool.lower() in TOOL_ALIASES or tool == "*" else []
    if tool == "Bash":
        # Whoever forbids `npm run db:*` also means `db:reset`.
        if restricts and re.fullmatch(r"[\w ./-]+ \w[\w:-]*:\*", scope):
            return [_command_rule(scope), f"bash({scope})"]
        return [_command_rule(scope)]
    if tool in (*_READS, *_EDITS):
        access = "read" if tool in _READS else "edit"
        paths = [_path(one, folder, anchor) for one in _expand_braces(scope)]
        # Brackets may be a class of characters, which redea's rules lack, or a part of the name.
        paths += [re.sub(r"\[[^]/]+\]", "?", path) for path in paths if restricts and "[" in path]
        rules = [f"{access}({path})" for path in paths]
        # What Claude Code may not read, it may not change either.
        return rules + [f"edit({path})" for path in paths if restricts and access == "read"]
    if tool == "PowerShell" and restricts:
        return []
    raise ValueError(f"redea has no rule for a part of {tool}")


def _command_rule(pattern: str) -> str:
    """Return a `bash` rule, which matches words, if it can. A `script` rule matches the text."""
    pattern = re.sub(r"\\([()])", r"\1", re.sub(r":\*$", " *", pattern))
    rule = f"bash({pattern})" if "*" in pattern else f"bash({pattern} {EXACT})"
    try:
        check_rule(rule)
    except ValueError:  # it has a pipe, a variable or the like
        return f"script({pattern})"
    # In Claude Code a wildcard also stands for several words.
    return f"script({pattern})" if "*" in pattern.rstrip("* ") else rule


def _path(pattern: str, folder: str, anchor: str) -> str:
    """Translate a path. In Claude Code, `//x` is absolute and `/x` starts at the `anchor`."""
    if pattern.startswith(("~/", "//")):
        return pattern.removeprefix("/")
    if pattern.startswith("/"):
        return os.path.join(anchor, pattern[1:])
    return os.path.join(folder, pattern.removeprefix("./")) if "/" in pattern[:-1] else pattern


def _expand_braces(pattern: str) -> list[str]:
    """Expand `*.{a,b}`, unless there are so many choices that the result could be huge."""
    if not (group := re.search(r"\{([^{}]*,[^{}]*)\}", pattern)) or pattern.count(",") > 12:
        return [pattern]
    before, after = pattern[: group.start()], pattern[group.end() :]
    return [x for choice in group[1].split(",") for x in _expand_braces(before + choice + after)]
