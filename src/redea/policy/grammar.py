"""Reads rules such as `bash(git push)`, `tool(publish)`, `read(.env)` and `edit(src/**)`.

Text without a kind is a command, and a single word may also be a tool. So one text can have several
readings. A deny or ask rule holds under all of them, and an allow rule under only one kind.
"""

import posixpath
import re
import shlex
import unicodedata
from collections.abc import Callable, Collection
from functools import lru_cache

from redea.policy.rules import CommandRule, PathRule, Rule, ScriptRule, ToolRule, VariableRule

MAX_RULE_CHARS = 4096
EXACT = "$"  # as the last word of a command's rule: no more words may follow
_HELP = 'Write "bash(git push)", "tool(publish)", "read(PATH)" or "edit(PATH)".'
_WITH_KIND = r"\s*(\w+)\s*\((.*)\)\s*"
_TOOL_NAME = r"[\w.:*?-]+"
# `read` is a part of the shell's syntax, and the tool `bash` already stands for every command.
_NEVER_A_PROGRAM = r"read|bash|mcp__.*"
# The names that other harnesses give to the built-in tools, in lower case.
TOOL_ALIASES = {
    **{name: name for name in ("bash", "read", "write", "edit", "search", "task", "todo")},
    **dict.fromkeys(["glob", "grep", "ls", "list"], "search"),
    **dict.fromkeys(["multiedit", "notebookedit"], "edit"),
    **dict.fromkeys(["bashoutput", "killbash", "killshell"], "job"),
    **dict.fromkeys(["todoread", "todowrite"], "todo"),
    **dict.fromkeys(["web", "webfetch", "websearch"], "web"),
    "notebookread": "read",
    "agent": "task",
    "shell": "bash",
    "patch": "apply_patch",
    "askuserquestion": "ask",
}

_LIST = "looks like a list. Give each rule by itself"
_AS_PATH = 'looks like a path. Write "read(PATH)" or "edit(PATH)"'
# What is a file's name even if no such file exists yet. `deploy.sh` may be a program.
_FILE_NAME = (
    r"(?i)\S*\.(env|jsonc?|toml|ya?ml|ini|cfg|conf|xml|lock|md|txt|csv|log|sql|sqlite3?|pem|crt|p12"
    r"|tfvars|tfstate)\*?|(\S*/)?\*\.(?!(ba)?sh$)\S+|\S*/\.\w[^/\s]*"
)
# Patterns for text that parses, and yet would not match what its author meant.
_COMMAND_FLAWS = {
    r"^\S*,|,\s+[^\s-]|(?<!-\w),\s*$": f"{_LIST}, or put a comma that is meant in quotes",
    r"\s#": "has a comment. Remove it, or put a # that is meant in quotes",
    r"^(\.\w[^/\s]*|\S*\*\*\S*|\S+/)$": _AS_PATH,
    r"(?i)^(-|!\S|(bash|tool|read|edit|write):(?!\*$))": f"names no program. {_HELP[:-1]}",
    r"[\u2018-\u201f]|^\S*[\uff01-\uff5e]|\s[\u2010-\u2015\u2212]": (
        "has a typographic quote or dash, or a full-width letter. Type the plain one"
    ),
}
_PATH_FLAWS = {
    r",\s|\)[\s,]*\w+\(": f"{_LIST}, or write ? for a comma that is meant",
    r"\\": "has a backslash. Separate folders with /, and escape nothing",
    r"^\$(\{|[A-Z_]+(/|$))": "has a variable. Write the path, with ~ for your home folder",
    r"^[\u2018-\u201f]": "has a typographic quote. A path needs no quotes",
}


@lru_cache(maxsize=1024)
def readings(text: str, *, aliases: bool = True) -> tuple[Rule, ...]:
    """Return all that a rule could mean. Raises ValueError if it is malformed.

    With `aliases`, other harnesses' spellings count too: `Bash` for the tool, and `rm:*` for `rm`.
    """
    if script := re.fullmatch(r"(?s)script\(\s*(\S.*)\)", text):
        return (ScriptRule(text, script[1].strip()),)
    if re.search(r"[\x00-\x08\x0a-\x1f]", text):
        raise ValueError(f"The rule {text!r} has a control character. {_HELP}")
    kind, body = _split(text)
    if kind in ("read", "edit", "write") and body:
        access = "read" if kind == "read" else "edit"
        return tuple(_path_rule(text, access, one) for one in _patterns(text, body))
    if kind == "tool" and re.fullmatch(_TOOL_NAME, body):
        return _tool_rules(text, body, aliases=aliases)
    if kind == "env" and re.fullmatch(r"[\w*]+(=.*)?", body):
        return (VariableRule(text, body),)
    if kind not in ("", "bash"):
        raise ValueError(f"The rule {text!r} is not understood. {_HELP}")
    if kind and body.endswith(f" {EXACT}"):
        return (CommandRule(text, _words(text, body[:-2]), is_exact=True),)
    words = _words(text, body)
    commands = [CommandRule(text, words)]
    if aliases and (prefix := body.removesuffix(":*").strip()) not in (body, ""):
        commands.append(CommandRule(text, _words(text, prefix)))
    if kind or len(words) > 1:
        return tuple(commands)
    tools = _tool_rules(text, words[0], aliases=aliases)
    return tools if re.fullmatch(_NEVER_A_PROGRAM, words[0]) else (*tools, *commands)


def allowed_by(text: str, tools: Collection[str], *, is_grant: bool = False) -> tuple[Rule, ...]:
    """Return what an allow rule allows. A single word is one of these tools, or else a program.

    A grant was written by redea itself, so other harnesses' spellings do not apply to it.
    """
    # Without a kind, `npm run test:*` has always meant the scripts whose names begin so.
    is_literal = is_grant or (not _split(text)[0] and len(text.split()) > 1)
    found = readings(text, aliases=not is_literal)
    if isinstance(found[0], PathRule):
        return found[:1]
    named = tuple(rule for rule in found if isinstance(rule, ToolRule))
    return named if any(rule.covers(tool) for rule in named for tool in tools) else found


def check_rule(text: str) -> None:
    """Raise ValueError for a rule that is malformed, or could not match as its author meant."""
    if len(text) > MAX_RULE_CHARS:
        raise ValueError(f"The rule {text[:40]!r}… is over {MAX_RULE_CHARS:,} characters long.")
    rule, *_ = readings(text)
    if isinstance(rule, ScriptRule):
        return
    if odd := next((c for c in text if not c.isprintable() and c != "\t"), None):
        name = unicodedata.name(odd, "character that cannot be seen").lower()
        raise ValueError(
            f"The rule {text!r} has a {name} (U+{ord(odd):04X}). Type the rule again, "
            "or write ? where that character is meant."
        )
    if isinstance(rule, VariableRule):
        return
    kind, body = _split(text)
    if isinstance(rule, CommandRule) or not kind:
        body = body.removesuffix(f" {EXACT}")
        program = _words(text, body)[0]
        if " " in program and "/" not in program:
            raise ValueError(f"The rule {text!r} has quotes around several words. Remove them.")
        if not kind and re.fullmatch(_FILE_NAME, body):
            raise ValueError(f"The rule {text!r} {_AS_PATH}.")
        body = _unquoted(body)
    for pattern, flaw in (_PATH_FLAWS if isinstance(rule, PathRule) else _COMMAND_FLAWS).items():
        if re.search(pattern, body):
            raise ValueError(f"The rule {text!r} {flaw}.")


def moved_rule(text: str, folder: str) -> str:
    """Return a rule whose path starts at `folder`, if it starts at the workspace."""
    rule = readings(text)[0]
    if not isinstance(rule, PathRule) or rule.in_any_folder or rule.pattern[0] in "/~":
        return text
    return f"{rule.access}({posixpath.normpath(posixpath.join(folder, rule.pattern))})"


def names_missing_tool(text: str, tools: Collection[str], servers: Collection[str]) -> bool:
    """Tell whether this is a `tool(…)` rule that fits none of these tools and MCP servers."""
    rules = [rule for rule in readings(text) if isinstance(rule, ToolRule)]
    return _split(text)[0] == "tool" and not any(
        any(map(rule.covers, tools)) or any(map(rule.concerns_server, servers)) for rule in rules
    )


def misread_path(text: str, kind_of: Callable[[str], str]) -> str | None:
    """Return how a rule misses the workspace's file that it seems to name, if it does.

    `kind_of` says whether a path from the workspace is a "program", a "file", a "folder" or "".
    """
    (rule, *others), (kind, body) = readings(text), _split(text)
    if isinstance(rule, PathRule) and not others and (top := re.match(r"/[^/*?]+(?=/|$)", body)):
        if kind_of(f".{top[0]}") and not kind_of(top[0]):
            meant = f"{rule.access}(.{body})"
            return f'The rule {text!r} starts at the root, which has no {top[0]}. Write "{meant}".'
    elif not kind and len(body.split()) == 1:
        path = re.sub(r"/[^/]*[*?].*", "", body)
        if kind_of(path) == "file" or (path == body and kind_of(path) == "folder"):
            return f'The rule {text!r} {_AS_PATH}, or "bash({body})" for a program.'
    return None


def _patterns(text: str, path: str) -> tuple[str, ...]:
    """Return what a path could mean, the likeliest first."""
    # In Claude Code, whose kinds have capitals, `/src` is in the project, and `//src` at the root.
    if path.startswith("//"):
        return (path[1:],)
    return (f".{path}", path) if path[0] == "/" and text.lstrip()[0].isupper() else (path,)


def _split(text: str) -> tuple[str, str]:
    """Return a rule's kind in lower case, which is empty if it has none, and the rest."""
    call = re.fullmatch(_WITH_KIND, text)
    return (call[1].lower(), call[2].strip()) if call else ("", text.strip())


def _tool_rules(text: str, name: str, *, aliases: bool) -> tuple[ToolRule, ...]:
    # In lower case, a name such as `grep` is the program, or a tool of the user's.
    alias = TOOL_ALIASES.get(name.lower()) if aliases and not name.islower() else None
    return tuple(ToolRule(text, one) for one in (name, alias) if one)


def _path_rule(text: str, access: str, pattern: str) -> PathRule:
    if re.search(r"\{.*,.*\}|^[!\"']", pattern):
        raise ValueError(
            f"The rule {text!r} is not understood. A path takes the wildcards *, ? and **, "
            "and no braces, quotes or negation."
        )
    return PathRule(text, access, pattern)


def _words(text: str, command: str) -> tuple[str, ...]:
    """Split the command of the rule `text` into words, without any `*` at its end."""
    if re.search(r"[;&|<>()`$]", _unquoted(command)):
        raise ValueError(f"The rule {text!r} is not one plain command. {_HELP}")
    try:
        words = shlex.split(command)
    except ValueError:
        raise ValueError(f"The rule {text!r} has an open quote or a stray backslash.") from None
    if not words or not words[0]:
        raise ValueError(f"A rule is empty. {_HELP}")
    while len(words) > 1 and words[-1] == "*":
        words.pop()
    return tuple(words)


def _unquoted(command: str) -> str:
    """Return a command with a placeholder for each quoted or escaped part."""
    return re.sub(r"""\\.|'[^']*'|"[^"]*\"""", "_", command)
