"""Reads the Markdown files that define subagents.

An agent has its parent's tools unless its file restricts them, so a restriction that is overlooked
gives it more. Whatever looks like one is therefore either understood or a flaw, and an agent with a
flaw cannot be started. It still hides other agents of its name, which may be allowed more.
"""

import re
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from redea.policy.grammar import TOOL_ALIASES, check_rule
from redea.project.markdown import (
    MAX_VALUE_CHARS,
    LeftOut,
    MarkdownDocument,
    markdown_files,
    parse_document,
    read_whole,
)

# What each key does. Keys are compared in lower case, without hyphens and underscores.
_KEYS = {
    **dict.fromkeys(["tools", "allowedtools"], "allows"),
    **dict.fromkeys(["disallowedtools", "deniedtools"], "bars"),
    **dict.fromkeys(["permission", "permissions"], "permits"),
    **dict.fromkeys(["permissionmode", "readonly"], "mode"),
}
_KEY = r"(?:(?:allowed|disallowed|denied)[-_ ]?)?tools|permission[-_ ]?mode|read[-_]?only"
# These find a key that is meant as front matter, but stands where it would not be read as that.
_HEAD_IN_BODY = rf"""(?im)^[ \t"'{{]*(?:{_KEY}|name|description)["']? *[:=]|\A\s*---\n[\w-]+:"""
_STRAY_IN_HEAD = (
    # Indented, quoted, or without its colon.
    rf"(?im)^[^\w#\n]*({_KEY}).{{0,2}}?(?:[:=\uff1a]| +(?-i:[A-Z\[])|$)",
    # At the end of another key's line.
    rf"(?i)({_KEY})\W?[:=]\W{{0,3}}(?-i:Read|Grep|Bash)\b",
)
_STRAY_IN_BODY = rf"(?im)^(?=(?-i:[a-z]))({_KEY}) *:"  # "Tools:" is prose
_KNOWN_TOOLS = {*TOOL_ALIASES, *TOOL_ALIASES.values(), "recall", "mcp"}
_MAX_KEY_CHARS = 16
_ITEM = r"[\w*][\w*./-]*(?:\([^()]*\))?"
_LEADING_COMMENTS = r"\A(?:\s*+(?:<!--(?s:.*?)-->|(?:#|//).*))++"
_ON, _OFF = ("true", "yes", "on", "1", "allow"), ("false", "no", "off", "0", "deny")
_WRITING_MODES = ("default", "acceptedits", "dontask", "bypasspermissions", "auto", "delegate", "")


class AgentFile(Struct, frozen=True):
    """The definition of a kind of subagent."""

    name: str
    description: str = ""
    instructions: str = ""
    tools: tuple[str, ...] | None = None  # None: whatever its parent has
    barred: tuple[str, ...] = ()  # the tools that it may not use
    # Empty, unless a tool is allowed only in part, as in `Bash(git diff:*)`. Then it has an allow
    # rule for every entry of `tools`.
    rules: tuple[str, ...] = ()
    read_only: bool = False
    model: str | None = None
    flaw: str = ""  # a sentence that says why it cannot be started, and what to do
    path: str = ""
    has_hooks: bool = False


def find_agents(
    workspace: str, home: Path, config: Path, *, foreign: bool = True
) -> dict[str, AgentFile]:
    """Return the agent definitions by name. A project's hides the user's."""
    agents: dict[str, AgentFile] = {}
    for path, _, within in markdown_files("agents", workspace, home, config, foreign):
        name = path.stem
        try:
            text = read_whole(path, within)
            document = parse_document(re.sub(_LEADING_COMMENTS, "", text))
            document = document if document.fields else parse_document(text)
            if name.lower() == "readme" and not document.fields:
                continue
            # Even with broken front matter, it must hide the other agents of the name it gives.
            stray = None if document.fields else re.search(r"(?m)^name: *([\w.-]+) *$", text)
            name = stray[1] if stray else document.name(name)
            agent = _agent(name, document)
        except LeftOut as reason:
            agent = AgentFile(name, flaw=f"The agent in {path} cannot be used: {reason}.")
        agents.setdefault(name, replace(agent, path=str(path)))
    return agents


def _agent(name: str, document: MarkdownDocument) -> AgentFile:
    """Read an agent's front matter, in any harness's spelling. Raises LeftOut for a flaw."""
    _check_placement(document)
    given: list[str] | None = None
    barred, read_only = list[str](), document.word("mode").lower() in ("plan", "read-only")
    for key in document.fields:
        value = _value(document, key)
        match _KEYS.get(_plain(key)):
            case "allows" if value != "":
                if given is not None:
                    raise LeftOut("it has two lists of the tools that it may use. Keep one")
                given = _switched_on(value) if isinstance(value, dict) else _items(key, value)
            case "bars":
                barred += list(value) if isinstance(value, dict) else _items(key, value)
            case "permits" if isinstance(value, dict) and not {"allow", "ask", "deny"} & {*value}:
                barred += [tool for tool in value if tool not in _switched_on(value)]
                barred += ["write"] if "edit" in barred else []
            case "mode" if str(value).lower() in (*_ON, "plan", "read-only", "readonly"):
                read_only = True
            case "mode" if str(value).lower() in (*_OFF, *_WRITING_MODES):
                pass
            case "permits" | "mode":
                raise LeftOut(f"its `{key}` is not understood. Use `tools` or `disallowedTools`")
            case None if key == "hooks":
                pass
            case None if key in _KNOWN_TOOLS and str(value).lower() in _OFF:
                barred.append(key)
            case None:
                _check_other_key(key, str(value))
    for tool in set(_names(barred)) - _KNOWN_TOOLS:
        if close := get_close_matches(tool, _KNOWN_TOOLS, n=1, cutoff=0.75):
            raise LeftOut(f"it bars `{tool}`, which looks like a misspelling of `{close[0]}`")
    given = None if given and "*" in given else given
    return AgentFile(
        name,
        document.description,
        document.body,
        tools=None if given is None else _names(given),
        barred=_names(barred),
        rules=_rules(given or ()),
        read_only=read_only,
        model=document.word("model") or None,
        has_hooks="hooks" in document.fields,
    )


def _check_placement(document: MarkdownDocument) -> None:
    """Refuse a restriction that stands where it would not be read as a key."""
    if not document.fields:
        if re.search(_HEAD_IN_BODY, document.body):
            raise LeftOut("its settings must come first, between two lines that are `---`")
        return
    keys = [_plain(key) for key in re.findall(rf"(?im)^({_KEY})[ \t]*:", document.head)]
    if twice := [key for key, times in Counter(keys).items() if times > 1]:
        raise LeftOut(f"it has `{twice[0]}` twice. Keep one")
    prose = re.sub(r"(?ms)^ *(```|~~~).*?^ *\1", "", document.body)
    strays = [key for pattern in _STRAY_IN_HEAD for key in re.findall(pattern, document.head)]
    for key in [*strays, *re.findall(_STRAY_IN_BODY, prose)]:
        if _plain(key) not in map(_plain, document.fields):
            raise LeftOut(f"`{key}:` must begin a line of its own, between the two `---` lines")


def _check_other_key(key: str, value: str) -> None:
    """Refuse a key that is not known, or a line that follows it, if it seems to be about tools."""
    is_title = key in ("name", "description", "title")
    for line in value.split("\n")[is_title:]:
        label, colon, rest = line.rpartition(":")
        if colon and len(label) < _MAX_KEY_CHARS and _lists_tools(rest):
            raise LeftOut(f"`{line.strip()}` is not understood. Write `tools: Read, Grep`")
    if (
        get_close_matches(_plain(key), _KEYS, cutoff=0.8)
        or (key in _KNOWN_TOOLS and value.lower() in _ON)
        or (re.search("tool|allow|deny", key) and _KNOWN_TOOLS & {*re.split(r"\W", value.lower())})
        or (_lists_tools(value) and not is_title)
    ):
        raise LeftOut(f"its `{key}` is not understood. Use `tools` or `disallowedTools`")


def _lists_tools(text: str) -> bool:
    """Tell whether a text is nothing but tools' names, as other harnesses write them."""
    words = set(re.findall(r"\w+", re.sub(r"\(.*?\)", "", text).lower()))
    return bool(words) and words <= _KNOWN_TOOLS and not text.islower()


def _value(document: MarkdownDocument, key: str) -> object:
    if _plain(key) in _KEYS and len(document.fields[key]) >= MAX_VALUE_CHARS:
        raise LeftOut(f"its `{key}` is over {MAX_VALUE_CHARS:,} characters long. Shorten it")
    value = document.value(key)
    return re.sub(r"(?m)(^|\s)#.*", "", value).strip() if isinstance(value, str) else value


def _switched_on(switches: dict[str, object]) -> list[str]:
    return [tool for tool, switch in switches.items() if str(switch).lower() in _ON]


def _items(key: str, value: object) -> list[str]:
    """Return the entries of a list that is written in YAML or with commas."""
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    text = re.sub(r"(?m)^[ \t]*- ", ",", text)
    # Spaces separate only known names, since "all but Bash" is no list.
    groups = [group.split() for group in re.sub(r"\([^()]*\)", "", text).split(",")]
    spaced = (name for group in groups if len(group) > 1 for name in _names(group))
    if re.search(r"[^\s,]", re.sub(_ITEM, "", text)) or "\n\n" in text or {*spaced} - _KNOWN_TOOLS:
        raise LeftOut(f"its `{key}` is not a list of tools. Write it as `Read, Grep`")
    return re.findall(_ITEM, text)


def _names(items: Iterable[str]) -> tuple[str, ...]:
    """Translate tools' names, such as Claude Code's, into redea's."""
    names = (item.partition("(")[0].strip().lower() for item in items)
    ours = ("mcp" if name.startswith("mcp__") else TOOL_ALIASES.get(name, name) for name in names)
    return tuple(dict.fromkeys(ours))


def _rules(items: Iterable[str]) -> tuple[str, ...]:
    """Return an allow rule for each entry, or none if each entry is a whole tool."""
    rules, is_partial = [], False
    for item in items:
        (tool,), scope = _names([item]), item.partition("(")[2][:-1].strip()
        if scope not in ("", "*") and tool in ("bash", "edit", "write"):
            parts = scope.split(", ") if tool == "bash" else [scope]
            rules += [f"{tool}({part})" for part in parts]
        elif scope not in ("", "*") and tool in ("read", "search"):
            raise LeftOut(f"reading cannot be limited to `{item}`. Deny the rest with rules")
        else:
            rules.append(f"tool({item.partition('(')[0].replace('/', '_')})")
            rules += [f"tool({tool})"] if tool != "mcp" else []
        is_partial |= not rules[-1].startswith("tool(") or item.startswith("mcp__")
    try:
        for rule in rules if is_partial else ():
            check_rule(rule)
    except ValueError as error:
        raise LeftOut(str(error).replace("The rule", "its tool", 1).rstrip(".")) from None
    return tuple(dict.fromkeys(rules)) if is_partial else ()


def _plain(key: str) -> str:
    return re.sub(r"[-_ ]", "", key.lower())
