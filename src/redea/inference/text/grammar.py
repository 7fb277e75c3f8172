"""GBNF grammars under which a model can only write well-formed calls of the tools on offer."""

import json
from collections.abc import Iterable

from redea.inference.text.schemas import Schemas, dumps, parameters, types
from redea.session.messages import Json

ANSWER = "Answer:"

_VALUES = r"""
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
integer ::= "-"? ("0" | [1-9] [0-9]{0,15})
number ::= integer ("." [0-9]{1,16})?
boolean ::= "true" | "false"
null ::= "null"
array ::= "[" (value ("," " "? value)*)? "]"
object ::= "{" (member ("," " "? member)*)? "}"
member ::= string ":" " "? value
value ::= string | number | boolean | null | array | object
"""
_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


def grammar(protocol: str, schemas: Schemas, *, root: str) -> str:
    """Return a grammar for these tools. `root` is its top rule, which may refer to `call`."""
    build = _xml_call if protocol == "xml" else _json_call
    calls = " | ".join(f"({build(name, schema)})" for name, schema in schemas.items())
    return f"root ::= {root}\ncall ::= {calls}{_VALUES}"


def call_or_answer() -> str:
    """Return a root for one call or a labelled answer, which keeps a small model from chatting."""
    return rf"call | {_literal(ANSWER)} [^\x00]+"


def prose_then_calls(protocol: str) -> str:
    """Return a root for prose and then any number of calls. What opens like a call must be one."""
    opening = "<tool " if protocol == "xml" else '{"name": '
    return rf'{_without(opening)} (call ("\n" call)*)?'


def _xml_call(name: str, schema: Json) -> str:
    needed = schema.get("required") or ()
    arguments = (
        f"({_literal(f'<{key}>')} {_xml_value(key, each)} {_literal(f'</{key}>')})"
        + ("" if key in needed else "?")
        for key, each in parameters(schema).items()
    )
    return " ".join([_literal(f'<tool name="{name}">'), *arguments, '"</tool>"'])


def _xml_value(key: str, schema: Json) -> str:
    if values := schema.get("enum"):
        return _any(_literal(each if isinstance(each, str) else dumps(each)) for each in values)
    kinds = types(schema)
    return _without(f"</{key}>") if "string" in kinds or not kinds else _json_value(schema)


def _json_call(name: str, schema: Json) -> str:
    opening = _literal(f'```json\n{{"name": {dumps(name)}, "arguments": {{')
    return f"{opening} {_members(schema)} " + _literal("}}\n```")


def _members(schema: Json) -> str:
    needed = schema.get("required") or ()
    members = {
        key: f"{_literal(f'{dumps(key)}: ')} {_json_value(each)}"
        for key, each in parameters(schema).items()
    }
    if not members:
        return '""'
    later = [f'(", " {rule})' + ("" if key in needed else "?") for key, rule in members.items()]
    firsts = [" ".join([rule, *later[i + 1 :]]) for i, rule in enumerate(members.values())]
    # Required members come first, so without one, any member may be the first.
    return firsts[0] if next(iter(members)) in needed else f"{_any(firsts)}?"


def _json_value(schema: Json) -> str:
    if values := schema.get("enum"):
        return _any(_literal(dumps(each)) for each in values)
    kinds = [kind for kind in types(schema) if kind in _TYPES]
    return _any(_of_type(kind, schema) for kind in kinds) if kinds else "value"


def _of_type(kind: str, schema: Json) -> str:
    if kind == "object" and schema.get("properties"):
        return f'"{{" {_members(schema)} "}}"'
    if kind == "array" and isinstance(schema.get("items"), dict):
        item = _json_value(schema["items"])
        return f'"[" ({item} (", " {item})*)? "]"'
    return kind


def _without(phrase: str) -> str:
    """Return a rule for any text without `phrase`, whose first character must not recur in it."""
    lead = _code(phrase[0])
    tail = ""
    for character in reversed(phrase[1:]):
        matching = f" | {_literal(character)} {tail}" if tail else ""
        tail = f"([^{lead}{_code(character)}] [^{lead}]*{matching})?"
    return f"[^{lead}]* ({_literal(phrase[0])} {tail})*"


def _any(rules: Iterable[str]) -> str:
    return f"({' | '.join(rules)})"


def _code(character: str) -> str:
    return character if character.isalnum() else f"\\U{ord(character):08x}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
