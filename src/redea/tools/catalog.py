"""The list of built-in tools, and what a screen needs to know to show a call of any tool."""

from redea.session.messages import Call, arguments_of
from redea.text import one_line
from redea.tools.bash import BASH
from redea.tools.contract import Tool, ToolKind
from redea.tools.files.edit import EDIT
from redea.tools.files.patch import PATCH
from redea.tools.files.read import READ
from redea.tools.files.search import SEARCH
from redea.tools.files.write import WRITE
from redea.tools.job import JOB
from redea.tools.recall import RECALL
from redea.tools.session_tools import ASK, MCP, TASK, WEB
from redea.tools.todo import TODO

_TITLE_WIDTH = 200
# This is the order in which the model sees them, so changing it changes every request.
_STANDALONE = (READ, WRITE, EDIT, PATCH, BASH, SEARCH, JOB, TODO, RECALL)
BY_NAME = {tool.spec.name: tool for tool in (*_STANDALONE, WEB, TASK, ASK, MCP)}
NAMES = tuple(BY_NAME)


def builtin_tools(*, read_only: bool, patches: bool, small_model: bool) -> list[Tool]:
    """Return the tools to offer a model, apart from those in `session_tools`.

    `patches` offers `apply_patch` in place of `edit`, and a `small_model` gets fewer tools.
    """
    left_out = [WRITE, EDIT, PATCH] if read_only else [EDIT if patches else PATCH]
    left_out += [JOB, TODO, RECALL] if small_model else []
    return [tool for tool in _STANDALONE if tool not in left_out]


def kind_of(name: str) -> ToolKind:
    """Return the kind of a built-in tool, and "other" for any other name."""
    return BY_NAME[name].kind if name in BY_NAME else "other"


def describe(call: Call) -> str:
    """Return a call's one-line title: the tool's name, and the arguments in its `title_from`.

    Where there are none, as for a tool that is not built in, the arguments' JSON follows the name.
    """
    arguments = arguments_of(call := call.understood)
    names = BY_NAME[call.name].title_from if call.name in BY_NAME else ()
    values = " ".join(str(arguments[name]) for name in names if arguments.get(name))
    place = f"(in {arguments['workdir']}) " if values and arguments.get("workdir") else ""
    place += "(outside the sandbox) " if values and arguments.get("outside") else ""
    return one_line(f"{call.name} {place}{values or call.arguments}", _TITLE_WIDTH)
