"""Translates the names and types that models have learned from other harnesses into redea's own.

A call is translated once, when its reply is recorded, so rules, hooks and screens see only the
result. What cannot be translated without loss is left as it is, for `parse` to refuse.
"""

import json
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from typing import Any

from msgspec.structs import replace

from redea.nested import parse_json
from redea.session.messages import Call, Json
from redea.tools.catalog import BY_NAME
from redea.tools.contract import Tool

# In these tables a name is written as `_plain` leaves it.
_TOOLS = {
    "bash": "shell shellcommand execcommand executebash runshellcommand runterminalcmd",
    "read": "readfile ls listdir",
    "job": "bashoutput killshell killbash",
    "write": "writefile createfile",
    "edit": "multiedit editfile strreplace",
    "search": "grep glob",
    "todo": "todowrite updateplan",
    "task": "agent",
    "web": "webfetch websearch",
}
_ARGUMENTS_OF_ANY_TOOL = {
    "path": "filepath filename file absolutepath targetfile notebookpath dirpath",
    "old": "oldstring oldstr oldtext",
    "new": "newstring newstr newtext",
    "command": "cmd",
}
_ARGUMENTS = {
    "bash": {"workdir": "cwd directory", "background": "runinbackground", "terminal": "tty pty"},
    "read": {"offset": "startline"},
    "write": {"content": "contents filetext text"},
    "edit": {"all": "replaceall"},
    "apply_patch": {"input": "patch patchtext"},
    "search": {"pattern": "query regex", "glob": "include", "ignore_case": "i", "context": "c"},
    "job": {"id": "jobid bashid shellid taskid sessionid", "input": "chars", "until": "pattern"},
    "todo": {"items": "todos plan"},
    "task": {"agent": "subagenttype", "background": "runinbackground", "id": "resume taskid"},
    "ask": {"choices": "options"},
    "mcp": {"arguments": "args"},
}
_JOB_ACTIONS = {"bashoutput": "read", "killshell": "kill", "killbash": "kill"}
# Ripgrep's names for kinds of files, where the name is not the only extension.
_FILE_TYPES = {
    **dict.fromkeys(["py", "python"], "py,pyi"),
    **dict.fromkeys(["ts", "typescript"], "ts,tsx,mts,cts"),
    "js": "js,jsx,mjs,cjs,vue",
    "rust": "rs",
    "ruby": "rb",
    "c": "c,h",
    "cpp": "cpp,cc,cxx,hpp,hh,hxx,h",
    "csharp": "cs",
    "kotlin": "kt,kts",
    "markdown": "md",
    "yaml": "yaml,yml",
}
_MIN_MILLISECONDS = 4000  # a smaller `timeout` is always taken for seconds
_DAY = 86_400  # seconds


def with_translation(call: Call, tools: Mapping[str, Tool]) -> Call:
    """Return the call with `translation` set, if it uses other names or types than the tool's."""
    try:
        given = parse_json(call.arguments.strip() or "{}", Json)
    except ValueError:
        return call
    name, arguments = _tool_call(call.name, given, tools)
    if (tool := tools.get(name)) is None:
        return call
    properties = tool.spec.schema.get("properties", {})
    is_built_in = name in BY_NAME and tool.arguments is BY_NAME[name].arguments
    aliases = _ARGUMENTS_OF_ANY_TOOL | (_ARGUMENTS.get(name, {}) if is_built_in else {})
    arguments = _renamed(arguments, properties, aliases)
    arguments = {key: decoded(value, properties.get(key)) for key, value in arguments.items()}
    if "description" not in properties:  # a title for the user, whom redea shows the call itself
        arguments.pop("description", None)
    if is_built_in and name in _ADAPTERS:
        _ADAPTERS[name](arguments)
    if (name, arguments) == (call.name, given):
        return call
    return replace(call, translation=(name, json.dumps(arguments, ensure_ascii=False)))


def decoded(value: object, schema: object) -> object:
    """Decode a list or an object that came as a string of JSON, as models often send them."""
    if isinstance(value, str) and isinstance(schema, dict):
        try:
            return parse_json(value) if schema.get("type") in ("array", "object") else value
        except ValueError:
            pass
    return value


def _plain(name: str) -> str:
    return re.sub(r"[-_]", "", name).lower()


def _meant(name: str, known: Collection[str], aliases: Mapping[str, str]) -> str:
    """The known name that this is another spelling or an alias of, or else the name itself."""
    if name in known:
        return name
    plain = _plain(name)
    found = [own for own in known if plain in (_plain(own), *aliases.get(own, "").split())]
    return found[0] if len(found) == 1 else name


def _tool_call(name: str, given: Json, tools: Mapping[str, Tool]) -> tuple[str, Json]:
    """Return the tool that is meant, and the arguments with any that its other name implies."""
    if name not in tools and name.startswith("mcp__") and "mcp" in tools:
        return "mcp", {"call": name.removeprefix("mcp__"), "arguments": given}
    meant = _meant(name, tools, _TOOLS)
    if (_plain(name), meant) == ("glob", "search") and "glob" not in given:
        given = {"glob" if key == "pattern" else key: value for key, value in given.items()}
    if meant == "job" and _plain(name) in _JOB_ACTIONS:
        given = {"action": _JOB_ACTIONS[_plain(name)], **given}
    return meant, given


def _renamed(given: Json, known: Collection[str], aliases: Mapping[str, str]) -> Json:
    """Give each argument its known name, unless another with a different value has that."""
    renamed = {key: value for key, value in given.items() if key in known}
    for key, value in given.items():
        if key not in known:
            meant = _meant(key, known, aliases)
            renamed[meant if renamed.get(meant) in (None, value) else key] = value
    return renamed


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _timeout_in_seconds(arguments: Json) -> None:
    """Convert a time-out that seems to be in milliseconds, as other harnesses take it."""
    timeout: Any = arguments.get("timeout")
    if isinstance(timeout, str) and re.fullmatch(r"[0-9]{1,12}", timeout):
        timeout = int(timeout)
    if timeout is None and _is_number(arguments.get("timeout_ms")):
        arguments["timeout"] = min(arguments.pop("timeout_ms"), 1e15) / 1000
    # Hours, given in seconds, are multiples of 3,600, and few of those are multiples of 500.
    elif _is_number(timeout) and _MIN_MILLISECONDS <= timeout < 1e15:
        is_milliseconds = timeout % 500 == 0 or timeout > _DAY
        arguments["timeout"] = timeout / 1000 if is_milliseconds else timeout


def _adapt_bash(arguments: Json) -> None:
    _timeout_in_seconds(arguments)
    match arguments.get("command"):
        case ["bash" | "/bin/bash", "-c" | "-lc", str(script)] | [str(script)]:
            arguments["command"] = script
        case list(words) if all(isinstance(word, str) for word in words):
            arguments["command"] = shlex.join(words)


def _adapt_read(arguments: Json) -> None:
    match arguments:
        case {"limit": int()}:
            return
        case {"view_range": [int(first), int(last)]} if "offset" not in arguments:
            del arguments["view_range"]
        case {"end_line": int(last)} if isinstance(first := arguments.get("offset", 1), int):
            del arguments["end_line"]
        case _:
            return
    arguments.update(offset=first, limit=None if last == -1 else last - first + 1)


def _adapt_write(arguments: Json) -> None:
    # For any other file, a list may as well be its lines.
    is_json = str(arguments.get("path")).endswith(".json")
    if isinstance(content := arguments.get("content"), dict | list if is_json else dict):
        arguments["content"] = json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def _adapt_edit(arguments: Json) -> None:
    if isinstance(edits := arguments.get("edits"), list):
        aliases = _ARGUMENTS_OF_ANY_TOOL | _ARGUMENTS["edit"]
        arguments["edits"] = [
            _renamed(edit, ("old", "new", "all"), aliases) if isinstance(edit, dict) else edit
            for edit in edits
        ]


def _adapt_search(arguments: Json) -> None:
    if arguments.get("-n") is True:  # lines are always numbered
        del arguments["-n"]
    for side, own in (("-A", "after"), ("-B", "before")):
        if side in arguments:
            arguments[own] = arguments.pop(side)
    mode = arguments.get("output_mode")
    if mode in ("content", "files_with_matches", "count") and "files_only" not in arguments:
        del arguments["output_mode"]
        arguments["count" if mode == "count" else "files_only"] = mode != "content"
    glob, kind = arguments.get("glob"), arguments.get("type")
    if isinstance(kind, str) and kind.isalnum() and not glob:
        arguments["glob"] = f"*.{{{_FILE_TYPES.get(arguments.pop('type'), kind)}}}"
    elif isinstance(glob, str) and re.fullmatch(r"\*\.\w+([, ]+\*\.\w+)+", glob):
        extensions = ",".join(re.findall(r"\w+", glob))
        arguments["glob"] = f"*.{{{extensions}}}"


def _adapt_job(arguments: Json) -> None:
    _timeout_in_seconds(arguments)
    for argument, action in (("until", "wait"), ("signal", "signal"), ("input", "write")):
        if arguments.get(argument):
            arguments.setdefault("action", action)


def _adapt_web(arguments: Json) -> None:
    if arguments.get("url"):  # WebFetch's `prompt` selects a part, and `web` returns the whole page
        arguments.pop("prompt", None)


_ADAPTERS: dict[str, Callable[[Json], None]] = {
    "bash": _adapt_bash,
    "read": _adapt_read,
    "write": _adapt_write,
    "edit": _adapt_edit,
    "search": _adapt_search,
    "job": _adapt_job,
    "web": _adapt_web,
}
