"""Forcing a tool call and checking an answer against a schema, for models with no native way to.

A request carries `Constraints`, which a codec sends only if the profile says that they work. The
Directors that ask for them therefore check each reply, and retry with the messages from here.
"""

import re
import sys

import msgspec

from redea.errors import RedeaError, UsageError
from redea.inference import schema_check
from redea.inference.profile import Profile
from redea.nested import check_depth, parse_json
from redea.processes import capture
from redea.session.messages import Json

_PROBLEM_LENGTH = 300
# The keys under which providers' requests and tool definitions hold a schema.
_WRAPPED = (
    *("schema", "json_schema", "response_format", "text", "format", "output_format"),
    *("function", "parameters", "input_schema", "inputSchema"),
)
# The keywords that only a schema has, and no wrapper around one.
_STRUCTURE = {"properties", "items", "required", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_CONSTRAINTS = {
    *_STRUCTURE,
    *("type", "format", "pattern", "multipleOf", "not", "if", "$dynamicRef"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"),
    *("prefixItems", "contains", "minItems", "maxItems", "uniqueItems", "unevaluatedItems"),
    *("patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
}
_DRAFT = r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/schema#?"
# The last group is empty for a fence that never ends, which is then passed over only once.
_FENCED = r"(?sm)^```\w*[ \t]*\n(.*?)(?:\n(```)[ \t]*$|\Z)"


def instruction_to_call(tool: str, profile: Profile) -> str | None:
    """Return words that tell the model to call a tool, or None if a constraint forces it."""
    can_force = profile.force_tool if profile.tool_protocol == "native" else profile.grammar
    return None if can_force == "yes" else f"Call the tool `{tool}` now."


def answer_json(text: str) -> str:
    """Return the JSON in an answer, without the code fence that models like to put around it."""
    fenced = [code for code, end in re.findall(_FENCED, text) if end]
    return (fenced[0] if len(fenced) == 1 else text).strip()


def unwrapped(schema: Json) -> Json:
    """Return the schema inside a provider's wrapper, such as {"name", "strict", "schema"}."""
    is_wrapper = schema.get("type") in (None, "json_schema", "function") and not (
        schema.keys() & _STRUCTURE
    )
    inner = next((schema[key] for key in _WRAPPED if isinstance(schema.get(key), dict)), None)
    return unwrapped(inner) if is_wrapper and inner is not None else schema


def enforces_nothing(schema: Json) -> bool:
    """Whether this has no keyword that constrains an answer, as when it is only an example."""
    schema = unwrapped(schema)
    keys = {key for key in schema if not key.startswith("$")} - {"title", "description"}
    return bool(keys) and not schema.keys() & _CONSTRAINTS


def check_schema(schema: Json) -> None:
    """Raise UsageError for a schema of the wrong shape. This is quick, as it compiles nothing."""
    import jsonschema_rs  # heavy

    check_depth(schema)
    try:
        jsonschema_rs.meta.validate(_in_known_draft(schema))
    except jsonschema_rs.ValidationError as error:
        raise _invalid(schema_check.path_of(error), error.message) from None


async def compile_schema(schema: Json) -> None:
    """Raise UsageError for a bad pattern or reference, before any tokens are spent on it."""
    if re.search(rb'"(pattern|\$ref|\$dynamicRef)', msgspec.json.encode(schema)):
        await _problems(None, schema)


async def schema_mismatch(text: str, schema: Json) -> str | None:
    """Return what is wrong with an answer, for the model, or None if it fits the schema."""
    try:
        value = parse_json(answer_json(text))
    except ValueError as error:
        return f"The answer is not JSON: {error}."
    if (problems := await _problems(value, schema)) is None:
        seconds = schema_check.CPU_SECONDS
        return f"The answer could not be checked against the schema in {seconds} s. Simplify it."
    listed = [f"- {path}: {_shortened(message)}" for path, message in problems]
    return "\n".join(["The answer does not fit the schema:", *listed]) if listed else None


async def _problems(value: object, schema: Json) -> list[list[str]] | None:
    """Return the path and the message of each violation, or None if the check ran into a limit."""
    given = msgspec.json.encode([_in_known_draft(schema), value])
    done = await capture([sys.executable, "-P", schema_check.__file__], given)
    if done.status < 0:
        return None
    if done.status:
        cause = done.errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise RedeaError(f"The schema cannot be checked: {_shortened(cause)}.")
    verdict: dict[str, list[list[str]]] = msgspec.json.decode(done.output)
    if "schema" in verdict:
        raise _invalid(*verdict["schema"][0])
    return verdict["value"]


def _in_known_draft(schema: Json) -> Json:
    """Drop a `$schema` that would have to be fetched. The latest draft then applies."""
    is_known = re.fullmatch(_DRAFT, str(schema.get("$schema")))
    return {key: value for key, value in schema.items() if key != "$schema" or is_known}


def _invalid(path: str, message: str) -> UsageError:
    return UsageError(f"The schema is invalid at {path}: {_shortened(message)}.")


def _shortened(message: str) -> str:
    """Cut the middle of a message, which begins with the bad value and ends with the rule."""
    half = _PROBLEM_LENGTH // 2
    return message if len(message) <= _PROBLEM_LENGTH else f"{message[:half]}...{message[-half:]}"
