"""The parameters that a request can do without, and how an error names each.

None of them guards privacy or safety. So `store` is not here, nor is any field of a user's own that
redea does not know.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from redea.session.messages import Json

OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# These occur in each tool or in several messages. All others are dotted paths in the request.
CACHE_MARKS, EAGER_ARGUMENTS = "cache_control", "eager_input_streaming"
CACHE_TTL = "cache_control.ttl"
_SCHEMA = r"response.format|json.schema|structured output"
# For each parameter, a pattern that finds it in an error's lower-case text, or "" if its name does.
# The most dispensable come first, since they are dropped in this order.
_OPTIONAL = {
    EAGER_ARGUMENTS: "",
    "stream_options": r"stream.options|include_usage",
    **dict.fromkeys(["return_progress", "tool_stream", "prompt_cache_key", "session_id"], ""),
    "reasoning.summary": r"reasoning\W{1,4}summar",
    "thinking.display": r"\bdisplay\b",
    "thinking.clear_thinking": "clear_thinking",
    **dict.fromkeys(["temperature", "top_p", "top_k", "min_p", "seed"], ""),
    **dict.fromkeys(["frequency_penalty", "presence_penalty", "parallel_tool_calls"], ""),
    "tool_choice": r"tool.choice",
    "response_format": _SCHEMA,
    "text.format": rf"text\W{{1,4}}format|{_SCHEMA}",
    "output_config.format": rf"output.(config\W{{1,4}})?format|{_SCHEMA}",
    "grammar": "",
    **dict.fromkeys(["reasoning.effort", "reasoning_effort", "output_config.effort"], "effort"),
    "output_config": "",
    **dict.fromkeys(OUTPUT_LIMITS, r"max.(\w+.)?tokens"),
    CACHE_TTL: r"\bttl\b",
    CACHE_MARKS: "",
    "include": r"(param:|['\"`])include\b",
    "reasoning": r"(param:|['\"`])reasoning\b(?!\.)",
    "thinking": r"\bthinking\b|budget_tokens",
    "stream": r"(param:|['\"`])stream\b|\bstreaming\b|\bstream ?(=|is |must|mode|this model)",
}


def named_in(error: str, request: bytes) -> tuple[str, ...]:
    """Return the optional parameters of a request that an error's lower-case text names."""
    named = (
        name for name, pattern in _OPTIONAL.items() if re.search(pattern or rf"\b{name}\b", error)
    )
    return sent_in(request, *named)


def sent_in(request: bytes, *names: str) -> tuple[str, ...]:
    """Return those of these parameters that a request has."""
    body: Json = {}
    with suppress(ValueError, RecursionError):
        body = json.loads(request) if names else {}

    def is_sent(name: str) -> bool:
        if name == CACHE_TTL:
            return b'"cache_control":{"type":"ephemeral","ttl":' in request
        if name in (CACHE_MARKS, EAGER_ARGUMENTS):
            return f'"{name}":'.encode() in request  # in a string, the quotes would be escaped
        return body.get(name) is True if name == "stream" else without(body, name) != body

    return tuple(filter(is_sent, names))


def remedy_for(refused: str, omit: Sequence[str]) -> str:
    """Say how to avoid a refusal. `omit` has all that is left out, this parameter included."""
    if refused in OUTPUT_LIMITS:
        return "A rule can give another limit in `max_output`, or its name in `max_output_field`."
    if refused.endswith("effort"):
        return "Try another --effort, or list the levels that it takes in a rule's `efforts`."
    return f"A rule with `omit = {json.dumps(omit)}` never sends it."


def without(options: Json, path: str) -> Json:
    """Return the options without the one at a dotted path. A table that this empties goes too."""
    key, _, rest = path.partition(".")
    others = {name: value for name, value in options.items() if name != key}
    if not rest:
        return others
    if not isinstance(inner := options.get(key), dict) or not inner:
        return options
    return options | {key: left} if (left := without(inner, rest)) else others
