"""Writes and reads one call, in each of the two syntaxes.

JSON, fenced or not: `{"name": "read", "arguments": {"path": "a.txt"}}`

XML: `<tool name="read"><path>a.txt</path></tool>`

The second only looks like XML: its values are raw, so that code needs no escapes. The spellings
that models were trained on, `<function=x><parameter=y>` and `<invoke name="x"><parameter
name="y">`, are read as well.
"""

import json
import re

from msgspec import Struct

from redea.inference.text.schemas import Schemas, dumps, parameters
from redea.nested import parse_loose_json
from redea.session.messages import Call, Json

NAME = r"[\w.:-]{1,128}"
UNNAMED = "unknown"
CUT_OFF = "The reply reached the output limit inside this call. Do the work in smaller calls."

# Patterns are compiled on first use, which most runs never reach. `re` caches them.
_NAME_KEYS = ("name", "tool", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")

_STRING = r'"(?:[^"\\]|\\.)*+"'
_TOKEN = rf'(?s){_STRING}|[{{}}\[\]"]|```'
_REPAIRABLE = rf"(?s){_STRING}|,(?=\s*[}}\]])|\b(?:True|False|None)\b"
_REPAIRS = {",": " ", "True": "true", "False": "false", "None": "null"}
_ESCAPE = r'\\(?:(["\\/bfnrt]|u[0-9a-fA-F]{4})|(\'))?'
_NAMES = rf"""["'](?:{"|".join(_NAME_KEYS)})["']\s*:\s*["']({NAME})["']"""
_HAS_ARGUMENTS = rf"""["'](?:{"|".join(_ARGUMENT_KEYS)})["']\s*:"""
_SHAPE = 'Write {"name": "TOOL", "arguments": {...}}.'

_NAMED = rf"""(?:\s+name)?\s*=\s*["']?({NAME})["']?\s*"""
_XML_OPEN = rf"<(?:tool|function|invoke){_NAMED}(/?)>"
_XML_CLOSE = r"\s*</(?:tool|function|invoke)\s*>"
_ARGUMENT = rf"\s*<(?:(parameter|param|arg){_NAMED}|({NAME})\s*)(/?)>"
_ELEMENT = (
    rf"<(?P<element>{NAME})"
    rf"(?:\s+(?P<attribute>\w+)\s*=|\s*>(?=\s*<(?P<child>\w+)>)?)"
)
_END = r"\s*(?:```\s*)?\Z"
_CDATA = r"(?s)\s*<!\[CDATA\[(.*)\]\]>\s*"
_SPLIT_END = "]]]]><![CDATA[>"  # XML's way to put "]]>" in a CDATA section
_CALL_TAG = rf"{_XML_OPEN}|(?P<close></(?:tool|function|invoke)\s*>)"


class ParsedCall(Struct, frozen=True):
    """One call, with either its arguments or the problem that it has."""

    name: str
    end: int  # the position in the text just after it
    arguments: Json | None = None
    problem: str | None = None


def malformed_call(name: str, text: str, problem: str) -> Call:
    """Return a call that runs nothing. It keeps the model's text, which the feedback is about."""
    return Call(id="", name=name, arguments=text, problem=problem)


def render_json_call(name: str, arguments: Json) -> str:
    return f"```json\n{dumps({'name': name, 'arguments': arguments})}\n```"


def json_end(text: str, start: int) -> int | None:
    """Return where the object or array that opens at `start` ends, or None if it does not."""
    depth = 0
    for token in re.compile(_TOKEN).finditer(text, start):
        if token[0] in ('"', "```"):  # a string that never ends, or the end of the fence
            return None
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth == 0:
            return token.end()
    return None


def json_reach(text: str, start: int) -> int:
    """Return where the value at `start` ends, or else where its fence or the text does."""
    return json_end(text, start) or _end_of_fence(text, start)


def read_json_calls(text: str, start: int, schemas: Schemas, cut: bool) -> list[ParsedCall]:
    """Return the calls in the JSON value at `start`, or none if it is only data."""
    stop = json_reach(text, start)
    source = text[start:stop]
    try:
        value = parse_loose_json(re.sub(_REPAIRABLE, _repaired, source), strict=False)
    except ValueError as error:
        named = re.search(_NAMES, source)
        if not named or not (named[1] in schemas or re.search(_HAS_ARGUMENTS, source)):
            return []
        # A stray quote can end the value early, and what follows is still part of the call.
        stop = _end_of_fence(text, stop)
        problem = CUT_OFF if cut and stop == len(text) else _explained(error)
        return [ParsedCall(named[1], stop, problem=problem)]
    if isinstance(value, dict) and isinstance(value.get("tool_calls"), list):
        value = value["tool_calls"]
    calls = [
        _call_in_json(each, stop, schemas)
        for each in (value if isinstance(value, list) else [value])
    ]
    return [call for call in calls if call] if all(calls) else []


def _call_in_json(value: object, end: int, schemas: Schemas) -> ParsedCall | None:
    """Return the call that a JSON value spells, or None if it is only data."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not isinstance(value, dict) or "description" in value:  # a tool's definition is data
        return None
    name = next((value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)), None)
    key = next((key for key in _ARGUMENT_KEYS if key in value), None)
    if name is None:
        if list(value) == ["arguments"] and isinstance(value["arguments"], dict):
            return ParsedCall(UNNAMED, end, problem=f"No tool is named. {_SHAPE}")
        return None
    shaped = isinstance(value.get("arguments"), dict) and re.fullmatch(NAME, name)
    if name not in schemas and not shaped:
        return None
    if key is None:
        return _flat(name, value, end, schemas[name])
    arguments = _decoded(value[key])
    if not isinstance(arguments, dict):
        return ParsedCall(name, end, problem=f'"{key}" must be an object. {_SHAPE}')
    return ParsedCall(name, end, arguments)


def _flat(name: str, value: Json, end: int, schema: Json) -> ParsedCall | None:
    """Read arguments that stand beside the name, but only if they are just what the tool takes."""
    arguments = {key: each for key, each in value.items() if key not in _NAME_KEYS}
    needed, known = set(schema.get("required") or ()), set(schema.get("properties") or ())
    fits = needed <= set(arguments) <= known and (arguments or not known)
    return ParsedCall(name, end, arguments) if fits else None


def _decoded(arguments: object) -> object:
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        return parse_loose_json(arguments, strict=False)
    except ValueError:
        return arguments


def _repaired(token: re.Match[str]) -> str:
    """Repair only what has one meaning: a trailing comma, Python's constants, a bad escape.

    Libraries for this also guess. They close a call that was cut off, and change what strings hold.
    """
    if token[0] in _REPAIRS:
        return _REPAIRS[token[0]]
    return re.sub(_ESCAPE, lambda escape: escape[0] if escape[1] else escape[2] or "\\\\", token[0])


def _explained(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"The JSON is nested too deeply, or a number is too long. {_SHAPE}"
    if not error.doc[error.pos :].strip():
        return f"The JSON ends before every {{ and [ is closed. {_SHAPE}"
    near = error.doc[max(0, error.pos - 30) : error.pos + 20].strip()
    return (
        f"The JSON is invalid: {error.msg.removesuffix(' at')} near `{near}`. "
        'Use double quotes, and write \\" for a quote inside a string.'
    )


def _end_of_fence(text: str, start: int) -> int:
    closing = re.compile(r"^[ \t]*```|</tool_call>", re.M).search(text, start)
    return closing.start() if closing else len(text)


def render_xml_call(name: str, arguments: Json) -> str:
    given = [(key, value) for key, value in arguments.items() if value is not None]
    body = "".join(f"<{key}>{_spelled(key, value)}</{key}>" for key, value in given)
    return f'<tool name="{name}">{body}</tool>'


def render_call(protocol: str, name: str, arguments: Json) -> str:
    render = render_xml_call if protocol == "xml" else render_json_call
    return render(name, arguments)


def misshapen_call(text: str, schemas: Schemas, protocol: str) -> Call | None:
    """Find a call whose element is named after the tool, and return it with the right form.

    Models learn `<write><path>` and `<write_to_file path="…">` from other harnesses. Neither runs,
    since an answer about XML can look the same.
    """
    for tag in re.finditer(_ELEMENT, text):
        element, first = tag["element"], tag["attribute"] or tag["child"]
        words = {element, *re.split("[_-]", re.sub("(?<=[a-z])(?=[A-Z])", "_", element).lower())}
        named = [name for name in schemas if name in words]
        taking = [name for name, schema in schemas.items() if _is_among(first, parameters(schema))]
        if element in schemas and not first:  # as in <bash>ls</bash>
            fitting = named if f"</{element}>" in text and _begins_line(text, tag.start()) else []
        else:
            fitting = [name for name in named if name in taking] or taking * ("_" in element)
        if fitting:
            name, schema = fitting[0], schemas[fitting[0]]
            example = dict.fromkeys(schema.get("required") or parameters(schema), "...")
            problem = (
                f"<{element}> is not a call, so nothing ran. Call one of your tools in this form:\n"
                f"{render_call(protocol, name, example)}\nTo only show it, put it in backticks."
            )
            return malformed_call(name, "", problem)
    return None


def _is_among(given: str | None, names: Json) -> bool:
    """Whether an argument is one of these, perhaps with a prefix, as `file_path` is `path`."""
    return bool(given and (given in names or given.rpartition("_")[2] in names))


def _begins_line(text: str, at: int) -> bool:
    return not text[text.rfind("\n", 0, at) + 1 : at].strip()


def _spelled(key: str, value: object) -> str:
    """Write an argument's value for XML: raw, or as CDATA if it could be misread."""
    if not isinstance(value, str):
        return dumps(value).replace("</", "<\\/")
    marks = (f"<{key}", f"</{key}", "</tool", "</function", "</invoke", "<![CDATA[")
    if value.startswith("\n") or any(mark in value for mark in marks):
        return f"<![CDATA[{value.replace(']]>', _SPLIT_END)}]]>"
    return value


def read_xml_call(text: str, start: int, schemas: Schemas, cut: bool) -> ParsedCall:
    """Read the call that opens at `start`. `cut` says that the text stops at the output limit."""
    opening = re.compile(_XML_OPEN).match(text, start)
    if not opening:
        return _broken(text, start, UNNAMED, 'A call must begin with <tool name="NAME">.', cut)
    name, at = opening[1], opening.end()
    if opening[2]:
        return ParsedCall(name, at, {})
    unused = set(parameters(schemas.get(name, {})))
    arguments: Json = {}
    while not re.compile(_XML_OPEN).match(text, at) and (
        tag := re.compile(_ARGUMENT).match(text, at)
    ):
        key, element = tag[2] or tag[3], tag[1] or tag[3]
        if key in arguments:
            problem = f"<{key}> is given twice. Give each call a <tool> of its own."
            return _broken(text, at, name, problem, cut)
        unused.discard(key)
        span = (tag.end(), tag.end()) if tag[4] else _closing(text, tag.end(), element, unused)
        if span is None:
            return _broken(text, at, name, f"<{element}> is not closed by </{element}>.", cut)
        arguments[key], at = _unwrapped(key, text[tag.end() : span[0]]), span[1]
    if closing := re.compile(_XML_CLOSE).match(text, at):
        return ParsedCall(name, closing.end(), arguments)
    if arguments and not cut and re.compile(_END).match(text, at):
        return ParsedCall(name, at, arguments)
    found = text[at : at + 200].strip()[:40]
    example = next(iter(parameters(schemas.get(name, {}))), "NAME")
    problem = f"Expected an argument, as in <{example}>...</{example}>, or </tool>"
    return _broken(text, at, name, f"{problem}, but found {dumps(found)}.", cut)


def _closing(text: str, start: int, element: str, unused: set[str]) -> tuple[int, int] | None:
    """Return the span of the tag that ends a raw value, which may itself hold such tags.

    The best is one that balances the nested tags, and is followed by an `unused` argument or the
    call's end. Failing that, it is the first with such a sequel, and then the first of all.
    """
    if text.startswith("<![CDATA[", start) and (end := text.find(f"]]></{element}>", start)) > 0:
        return end + 3, end + len(f"]]></{element}>")
    depth, first, fitting = 0, None, None
    tags = re.compile(rf"<(/?){re.escape(element)}(?:[\s=][^<>]*)?>")
    for tag in tags.finditer(text, start, _before_next_call(text, start)):
        if not tag[1]:
            # After a fitting end, this is more likely another argument than a nested tag.
            if fitting and depth < 0:
                break
            depth += 1
            continue
        depth -= 1
        first = first or tag.span()
        if _may_follow(text, tag.end(), unused):
            if depth < 0:
                return tag.span()
            fitting = fitting or tag.span()
        elif depth < 0 and re.compile(_ARGUMENT).match(text, tag.end()):
            fitting = fitting or tag.span()  # before an argument that the tool does not have
    return fitting or first


def _before_next_call(text: str, start: int) -> int:
    """Return where the next call begins, which a value that was left open must not run into.

    Calls that are quoted inside the value do not count.
    """
    open_calls = 1
    for tag in re.compile(_CALL_TAG).finditer(text, start):
        if open_calls <= 0 and not tag["close"]:
            return tag.start()
        open_calls += -1 if tag["close"] else not tag[2]
    return len(text)


def _may_follow(text: str, at: int, unused: set[str]) -> bool:
    """Return whether the text at `at` could follow a value: another argument, or the end."""
    if re.compile(_XML_CLOSE).match(text, at) or re.compile(_END).match(text, at):
        return True
    tag = re.compile(_ARGUMENT).match(text, at)
    return bool(tag and (tag[1] or tag[3] in unused))


def _unwrapped(key: str, value: str) -> str:
    if section := re.fullmatch(_CDATA, value):
        return section[1].replace(_SPLIT_END, "]]>")
    if not value.startswith("\n"):
        return value
    # A value on lines of its own: the line breaks around it are layout, but a file keeps its last.
    return value[1:] if key == "content" else value[1:].removesuffix("\n")


def _broken(text: str, at: int, name: str, problem: str, cut: bool) -> ParsedCall:
    """Return a call with a problem, which extends to its closing tag or to the end of the text."""
    closing = re.compile(r"</(?:tool|function|invoke)\s*>").search(text, at)
    if closing is None:
        return ParsedCall(name, len(text), problem=CUT_OFF if cut else problem)
    return ParsedCall(name, closing.end(), problem=problem)
