"""The built-in tools as a model sees them. Their code is loaded apart, since the first request
needs none of it."""

from collections.abc import Callable
from importlib import import_module
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from redea.session.messages import ToolSpec
from redea.tools.contract import Tool

MODULES: set[str] = set()  # that hold the code


def _later(module: str, function: str) -> Callable[..., Any]:
    MODULES.add(name := f"redea.tools.{module}")
    return lambda *arguments: getattr(import_module(name), function)(*arguments)


class ReadArguments(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    offset: int | None = None
    limit: int | None = None


READ = Tool(
    ToolSpec(
        "read",
        "Read a file (numbered lines), image or folder. `offset` is the first line.",
        {
            "type": "object",
            "properties": {
                "path": {"type": "string"},
                "offset": {"type": "integer"},
                "limit": {"type": "integer"},
            },
            "required": ["path"],
        },
    ),
    ReadArguments,
    _later("files.read", "plan"),
    "read",
)


class WriteArguments(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    content: str


WRITE = Tool(
    ToolSpec(
        "write",
        "Create or overwrite a file.",
        {
            "type": "object",
            "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
            "required": ["path", "content"],
        },
    ),
    WriteArguments,
    _later("files.write", "plan"),
    "reconciled",
    _later("files.change", "reconcile"),
)


class EditArguments(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    old: str
    new: str
    all: bool = False


EDIT = Tool(
    ToolSpec(
        "edit",
        "Replace exact text in a file. `old` must occur once, unless `all`.",
        {
            "type": "object",
            "properties": {
                "path": {"type": "string"},
                "old": {"type": "string"},
                "new": {"type": "string"},
                "all": {"type": "boolean"},
            },
            "required": ["path", "old", "new"],
        },
    ),
    EditArguments,
    _later("files.edit", "plan"),
    "reconciled",
    _later("files.change", "reconcile"),
)


class PatchArguments(Struct, frozen=True, forbid_unknown_fields=True):
    input: str


PATCH = Tool(
    ToolSpec(
        "apply_patch",
        "Change files. `input` is:\n*** Begin Patch\n*** Update File: path\n@@ enclosing line\n"
        " context\n-old\n+new\n*** Add File: path\n+line\n*** Delete File: path\n*** End Patch",
        {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]},
    ),
    PatchArguments,
    _later("files.patch", "plan"),
    "reconciled",
    _later("files.change", "reconcile"),
)


class BashArguments(Struct):
    command: str
    timeout: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    background: bool = False
    terminal: bool = False


BASH = Tool(
    ToolSpec(
        "bash",
        "Run a command with no input. The directory persists; variables do not. "
        "A slow or background command becomes a job.",
        {
            "type": "object",
            "properties": {
                "command": {"type": "string"},
                "timeout": {"type": "number", "description": "Seconds until it is killed"},
                "background": {"type": "boolean"},
                "terminal": {"type": "boolean", "description": "As a job with a terminal"},
            },
            "required": ["command"],
        },
    ),
    BashArguments,
    _later("bash", "plan"),
)


class SearchArguments(Struct, frozen=True, forbid_unknown_fields=True):
    pattern: str | None = None
    path: str | None = None
    glob: str | None = None


SEARCH = Tool(
    ToolSpec(
        "search",
        "Find lines by regex `pattern`, or without one list files. `glob` filters names, "
        "like *.py. Skips ignored files.",
        {
            "type": "object",
            "properties": {
                "pattern": {"type": "string"},
                "path": {"type": "string"},
                "glob": {"type": "string"},
            },
        },
    ),
    SearchArguments,
    _later("files.search", "plan"),
    "read",
)


class JobArguments(Struct):
    action: Literal["list", "read", "wait", "write", "kill"]
    id: int | None = None
    input: str = ""
    timeout: Annotated[float, Meta(ge=0, le=1e9)] | None = None


JOB = Tool(
    ToolSpec(
        "job",
        "Manage background jobs, which die when the run ends. Writing nothing closes the input.",
        {
            "type": "object",
            "properties": {
                "action": {"type": "string", "enum": ["list", "read", "wait", "write", "kill"]},
                "id": {"type": "integer"},
                "input": {"type": "string"},
                "timeout": {"type": "number"},
            },
            "required": ["action"],
        },
    ),
    JobArguments,
    _later("job", "plan"),
)


class TodoItem(Struct):
    text: str = ""
    content: str = ""
    status: str = "open"


class TodoArguments(Struct):
    items: Annotated[list[TodoItem | str], Meta(max_length=100)]


TODO = Tool(
    ToolSpec(
        "todo",
        "Replace your to-do list. Keep one for work of several steps.",
        {
            "type": "object",
            "properties": {
                "items": {
                    "type": "array",
                    "items": {
                        "type": "object",
                        "properties": {
                            "text": {"type": "string"},
                            "status": {"type": "string", "enum": ["open", "doing", "done"]},
                        },
                        "required": ["text"],
                    },
                }
            },
            "required": ["items"],
        },
    ),
    TodoArguments,
    _later("todo", "plan"),
    "idempotent",
)


class RecallArguments(Struct):
    query: Annotated[str, Meta(max_length=1000)] = ""
    id: Annotated[int, Meta(ge=1, lt=1 << 31)] | None = None
    offset: Annotated[int, Meta(ge=0)] = 0


RECALL = Tool(
    ToolSpec(
        "recall",
        "Search earlier messages and output that were cut or hidden, or page through one by id.",
        {
            "type": "object",
            "properties": {
                "query": {"type": "string"},
                "id": {"type": "integer"},
                "offset": {"type": "integer"},
            },
        },
    ),
    RecallArguments,
    _later("recall", "plan"),
    "read",
)


# In the order in which a model is told of them.
_ALL = (READ, WRITE, EDIT, PATCH, BASH, SEARCH, JOB, TODO, RECALL)
# The last three need more of a session than a `Context` gives, so `engine.toolbox` adds them.
NAMES = (*(tool.spec.name for tool in _ALL), "task", "ask", "mcp")


def builtin_tools(*, read_only: bool, patches: bool, few: bool) -> list[Tool]:
    left_out = [WRITE, EDIT, PATCH] if read_only else [EDIT if patches else PATCH]
    left_out += [JOB, TODO, RECALL] if few else []
    return [replace(tool, confined=True) for tool in _ALL if tool not in left_out]
