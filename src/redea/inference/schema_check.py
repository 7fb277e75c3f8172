"""A program that checks one value against a JSON schema, within limits on time and memory.

Alternatives that refer to each other take exponential time, and a validator cannot be interrupted.
So `answers` runs this as a process of its own. It reads `[schema, value]`, and prints a verdict as
JSON. It imports nothing of redea, to start quickly.
"""

import json
import resource
import sys
from contextlib import suppress
from itertools import islice
from typing import Any

CPU_SECONDS = 5
_MEMORY_BYTES = 2 << 30
_PATTERN_BYTES = 1 << 27  # once compiled. The default is too small for `\p{L}{1,255}`
_PROBLEMS_SHOWN = 5


def path_of(error: Any) -> str:
    """Return the place of a validation error, as in `$.items[0]`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
    return f"${''.join(steps)}"


def _verdict(schema: Any, value: Any) -> dict[str, list[tuple[str, str]]]:
    import jsonschema_rs  # heavy

    patterns = jsonschema_rs.FancyRegexOptions(size_limit=_PATTERN_BYTES)
    try:
        # Unless it is offline, a validator fetches the URLs and files that a schema refers to.
        validator = jsonschema_rs.validator_for(
            schema, validate_formats=False, pattern_options=patterns, offline=True
        )
    except jsonschema_rs.ValidationError as error:
        is_reference = isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Referencing)
        remedy = "it refers to something that it does not hold. Put that under `$defs`. "
        return {"schema": [(path_of(error), remedy * is_reference + error.message)]}
    errors = () if validator.is_valid(value) else validator.iter_errors(value)
    return {"value": [(path_of(e), e.message) for e in islice(errors, _PROBLEMS_SHOWN)]}


if __name__ == "__main__":
    for kind, limit in (
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))
    print(json.dumps(_verdict(*json.load(sys.stdin.buffer))))
