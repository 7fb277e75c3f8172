"""Declares `task`, `ask`, `web` and `mcp`, which need more of a session than a `Context` offers.

The package that has a tool's code passes its `plan` to a function such as `task_tool`. The
constants are the declarations alone, for the catalog, and cannot be run.
"""

from collections.abc import Awaitable, Callable
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from redea.session.messages import Json, ToolSpec
from redea.tools.arguments import schema_of, shown_as
from redea.tools.contract import Action, Context, Tool


class Task(Struct, forbid_unknown_fields=True):
    """The arguments of `task`."""

    prompt: Annotated[str, Meta(pattern=r"\S")]
    agent: str = ""
    background: bool = False
    id: Annotated[str | int, shown_as(str)] = ""  # a job's number will do


class Question(Struct, forbid_unknown_fields=True):
    """The arguments of `ask`."""

    question: Annotated[str, Meta(pattern=r"\S", max_length=4000)]
    choices: Annotated[tuple[Annotated[str, Meta(max_length=400)], ...], Meta(max_length=9)] = ()


class WebArguments(Struct, forbid_unknown_fields=True):
    url: str = ""
    query: str = ""


class McpArguments(Struct, forbid_unknown_fields=True):
    search: str = ""
    describe: str = ""
    call: str = ""
    arguments: Json = {}
    read: str = ""


def task_tool(plan: Callable[[Context, Task], Awaitable[Action]]) -> Tool:
    return replace(TASK, plan=plan)


def ask_tool(plan: Callable[[Context, Question], Awaitable[Action]]) -> Tool:
    return replace(ASK, plan=plan)


def web_tool(plan: Callable[[Context, WebArguments], Awaitable[Action]]) -> Tool:
    return replace(WEB, plan=plan)


def mcp_tool(plan: Callable[[Context, McpArguments], Awaitable[Action]]) -> Tool:
    return replace(MCP, plan=plan)


async def _no_plan(ctx: Context, arguments: object) -> Action:
    raise NotImplementedError("This is only the tool's declaration.")


TASK = Tool(
    ToolSpec(
        "task",
        "Have a subagent do a task, and get its answer. It sees only `prompt`. It works on a copy "
        'of the files, and its changes are merged. Agent "explore" only reads. `id` continues one.',
        schema_of(Task),
    ),
    Task,
    _no_plan,
    effect="idempotent",
    title_from=("prompt",),
    confined=True,
    parallel=True,
    resumable=True,
)
ASK = Tool(
    ToolSpec(
        "ask",
        "Ask the user a question that only they can answer, offering choices if there are any.",
        schema_of(Question),
    ),
    Question,
    _no_plan,
    effect="idempotent",
    title_from=("question",),
    confined=True,
)
WEB = Tool(
    ToolSpec("web", "Fetch a `url` as Markdown, or search for a `query`.", schema_of(WebArguments)),
    WebArguments,
    _no_plan,
    effect="read",
    kind="search",
    title_from=("url", "query"),
    confined=True,
)
MCP = Tool(
    ToolSpec(
        "mcp",
        "Use MCP servers. Give one of: search (words or a server; lists tools), describe "
        "(server__tool; shows its arguments), call (server__tool, with arguments), read "
        "(server__URI; a server lists its resources).",
        schema_of(McpArguments),
    ),
    McpArguments,
    _no_plan,
    server=lambda given: (
        (given.call or given.read).strip().removeprefix("mcp__").partition("__")[0]
    ),
)
