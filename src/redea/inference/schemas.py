"""Translates JSON schemas into the subsets that providers accept.

A tool's schema only guides the model, and arguments are checked against the original. So a
translation may allow more than its source, but must never forbid what the source needs.
"""

from collections.abc import Callable, Collection
from typing import TypeVar

from redea.nested import MAX_DEPTH
from redea.session.messages import Json

T = TypeVar("T")

BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
COMBINED = ("anyOf", "oneOf", "allOf")
NESTED = (*COMBINED, "prefixItems", "items", "additionalProperties", "not", "if", "then", "else")
CLOSED_KEYWORDS = {
    *("type", "properties", "required", "additionalProperties", "items", "enum", "const"),
    *("anyOf", "allOf", "description", "title"),
}
STRICT_KEYWORDS = CLOSED_KEYWORDS - {"allOf"} | {"$ref", "$defs"}
MAX_INLINED = 200  # references that refer to others can multiply without bound


def tool_schema(schema: Json, quirks: Collection[str]) -> Json:
    """Return a tool's schema as a provider with these quirks accepts it."""
    if "no_refs" in quirks or "$ref" in schema:
        schema = _inlined(schema)
    if "plain_root" in quirks and any(key in schema for key in COMBINED):
        schema = _plain_root(_inlined(schema))
    if "no_const" in quirks:
        schema = _rewritten(schema, _const_as_enum)
    return {"type": "object", "properties": {}} | schema


def closed_schema(schema: Json) -> Json | None:
    """Translate for a provider that takes few keywords and no open objects, or return None."""
    closed = _rewritten(_inlined(schema), _close)
    return closed if all(_is_closed(node) for node in _nodes(closed)) else None


def is_strict(schema: Json) -> bool:
    """Return whether OpenAI's strict mode takes the schema as it is."""
    return schema.get("type") == "object" and all(
        node.keys() <= STRICT_KEYWORDS
        and ("$ref" in node or _is_closed(node))
        and set(node.get("properties", ())) == set(node.get("required", ()))
        for node in _nodes(schema)
    )


def _with_children(node: Json, change: Callable[[Json], Json]) -> Json:
    """Return the node with `change` applied to each schema directly inside it.

    Only keywords that hold schemas are entered, since a property may itself be named `const`.
    """

    def each(value: object) -> object:
        if isinstance(value, list):
            return [each(member) for member in value]
        return change(value) if isinstance(value, dict) else value

    changed = dict(node)
    for key, value in node.items():
        if key in BY_NAME and isinstance(value, dict):
            changed[key] = {name: each(child) for name, child in value.items()}
        elif key in NESTED:
            changed[key] = each(value)
    return changed


def _rewritten(node: Json, change: Callable[[Json], Json]) -> Json:
    return change(_with_children(node, lambda child: _rewritten(child, change)))


def _nodes(schema: Json) -> list[Json]:
    found: list[Json] = []

    def note(node: Json) -> Json:
        found.append(node)
        return node

    _rewritten(schema, note)
    return found


def _inlined(root: Json) -> Json:
    """Replace references with their targets. A recursive, external or deep one allows anything."""
    budget = MAX_INLINED

    def expand(node: Json, trail: tuple[str, ...], depth: int) -> Json:
        nonlocal budget
        rest = {k: v for k, v in node.items() if k not in ("$ref", "$defs", "definitions")}
        rest = _with_children(rest, lambda child: expand(child, trail, depth + 1))
        reference = node.get("$ref")
        is_spent = budget == 0 or depth > MAX_DEPTH // 2
        if not isinstance(reference, str) or reference in trail or is_spent:
            return rest
        budget -= 1
        return expand(referenced(root, reference), (*trail, reference), depth + 1) | rest

    return expand(root, ("#",), 0)


def referenced(root: Json, reference: str) -> Json:
    """Return the schema within `root` that a `$ref` points to, or {} if there is none."""
    node: object = root if reference.startswith("#/") else None
    for step in reference.split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        node = node.get(name) if isinstance(node, dict) else None
    return node if isinstance(node, dict) else {}


def _plain_root(schema: Json) -> Json:
    """Merge the root's alternatives into one object, which requires what they all require."""
    plain = {key: value for key, value in schema.items() if key not in COMBINED}
    required = _members(plain, "required", str)
    own = plain["properties"] if isinstance(plain.get("properties"), dict) else {}
    options = {name: [option] for name, option in own.items()}
    for key in COMBINED:
        branches = [_plain_root(b) for b in _members(schema, key, dict)]
        for branch in branches:
            for name, option in branch["properties"].items():
                if option not in options.setdefault(name, []):
                    options[name].append(option)
            required += [
                name
                for name in branch["required"]
                if key == "allOf" or all(name in other["required"] for other in branches)
            ]
    properties = {k: v[0] if len(v) == 1 else {"anyOf": v} for k, v in options.items()}
    return plain | {"properties": properties, "required": list(dict.fromkeys(required))}


def _members(node: Json, keyword: str, kind: type[T]) -> list[T]:
    """Return the members of a list that have the right type. A tool's schema may be malformed."""
    given = node.get(keyword)
    return [m for m in given if isinstance(m, kind)] if isinstance(given, list) else []


def _const_as_enum(node: Json) -> Json:
    rest = {key: value for key, value in node.items() if key != "const"}
    return rest | {"enum": [node["const"]]} if "const" in node else node


def _close(node: Json) -> Json:
    """Drop the keywords that are not accepted, and forbid other properties where that is safe."""
    renamed = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
    kept = {key: value for key, value in renamed.items() if key in CLOSED_KEYWORDS}
    named = node.get("properties") and set(node.get("required", ())) <= set(node["properties"])
    if named and "patternProperties" not in node:
        kept.setdefault("additionalProperties", False)
    return kept


def _is_closed(node: Json) -> bool:
    """Whether a node leaves no part of its value undescribed, apart from what its children do."""
    kind = node.get("type", ())
    if "object" in kind:
        return node.get("additionalProperties") is False
    if "array" in kind:
        return isinstance(node.get("items"), dict)
    return any(key in node for key in ("type", "enum", "const", "anyOf"))
