"""What can be told from a call or its result, for showing it."""

import msgspec

from redea.session.events import ToolResult
from redea.session.messages import Call, Json
from redea.text import one_line

_TELLING = (
    "command",
    "pattern",
    "path",
    "glob",
    "query",
    "action",
    "id",
    "prompt",
    "question",
    "tool",
)


def arguments_of(call: Call) -> Json:
    """None of them, if the model wrote something other than a JSON object."""
    try:
        return msgspec.json.decode(call.arguments, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}


def diff_of(result: ToolResult) -> str:
    view = result.view or {}
    patch = view.get("patch") if view.get("type") == "diff" else None
    return patch if isinstance(patch, str) else ""


def describe(call: Call) -> str:
    arguments = arguments_of(call)
    telling = [str(arguments[name]) for name in _TELLING if arguments.get(name)]
    return one_line(f"{call.name} {' '.join(telling) or call.arguments}", 200)
