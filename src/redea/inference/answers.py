"""Forcing a tool call and checking an answer against a schema, for models with no native way to.

A request carries `Constraints`, which a codec sends only if the profile says that they work. The
Directors that ask for them therefore check each reply, and retry with the messages from here.
"""

import json
import re
from typing import Any

from redea.errors import UsageError
from redea.inference.profile import Profile
from redea.session.messages import Json

_PROBLEMS_SHOWN = 5
_PROBLEM_LENGTH = 300
# Where providers' requests and tool definitions hold a schema, and what marks a schema itself.
_WRAPPED = (
    *("schema", "json_schema", "response_format", "text", "format", "output_format"),
    *("function", "parameters", "input_schema", "inputSchema"),
)
_STRUCTURE = {"properties", "items", "required", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}
_FENCED = r"(?sm)^```\w*[ \t]*\n(.*?)\n```[ \t]*$"


def instruction_to_call(tool: str, profile: Profile) -> str | None:
    """Return words that tell the model to call a tool, or None if a constraint forces it."""
    means = profile.force_tool if profile.tool_protocol == "native" else profile.grammar
    return None if means == "yes" else f"Call the tool `{tool}` now."


def answer_json(text: str) -> str:
    """Return the JSON in an answer, without the code fence that models like to put around it."""
    fenced = re.findall(_FENCED, text)
    return (fenced[0] if len(fenced) == 1 else text).strip()


def unwrapped(schema: Json) -> Json:
    """Return the schema inside a provider's wrapper, such as {"name", "strict", "schema"}."""
    is_wrapper = schema.get("type") in (None, "json_schema", "function") and not (
        schema.keys() & _STRUCTURE
    )
    inner = next((schema[key] for key in _WRAPPED if isinstance(schema.get(key), dict)), None)
    return unwrapped(inner) if is_wrapper and inner is not None else schema


def enforces_nothing(schema: Json) -> bool:
    """Whether this is something else than a schema, such as an example, which any answer fits."""
    from jsonschema import Draft202012Validator  # heavy

    schema = unwrapped(schema)
    keys = {key for key in schema if not key.startswith("$")} - {"title", "description"}
    return bool(keys) and not schema.keys() & Draft202012Validator.VALIDATORS.keys()


def check_schema(schema: Json) -> None:
    """Raise UsageError for an invalid schema, before any tokens are spent on it."""
    from jsonschema import SchemaError  # heavy

    try:
        _validator(schema).check_schema(schema)
    except SchemaError as error:
        raise UsageError(f"The schema is invalid at {error.json_path}: {error.message}.") from None


def schema_mismatch(text: str, schema: Json) -> str | None:
    """Return what is wrong with an answer, for the model, or None if it fits the schema."""
    from referencing.exceptions import Unresolvable  # heavy

    try:
        value = json.loads(answer_json(text), parse_constant=_refuse)
        errors = list(_validator(schema).iter_errors(value))
    except (ValueError, RecursionError) as error:
        return f"The answer is not JSON: {error}."
    except Unresolvable as error:
        raise UsageError(f"The schema refers to {error.ref}, which it does not hold.") from None
    problems = [f"- {e.json_path}: {_shortened(e.message)}" for e in errors[:_PROBLEMS_SHOWN]]
    return "\n".join(["The answer does not fit the schema:", *problems]) if errors else None


def _validator(schema: Json) -> Any:
    from jsonschema import Draft202012Validator  # heavy
    from jsonschema.validators import validator_for
    from referencing import Registry

    # Without a registry of its own, a validator fetches the URLs that a schema refers to.
    named = isinstance(schema.get("$schema"), str)
    kind = validator_for(schema, Draft202012Validator) if named else Draft202012Validator
    return kind(schema, registry=Registry())


def _shortened(message: str) -> str:
    """Cut the middle of a message, which begins with the bad value and ends with the rule."""
    half = _PROBLEM_LENGTH // 2
    return message if len(message) <= _PROBLEM_LENGTH else f"{message[:half]}...{message[-half:]}"


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not a JSON value")
