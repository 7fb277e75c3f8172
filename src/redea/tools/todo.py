"""The `todo` tool, which replaces the session's to-do list."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from redea.session.changes import Planned, Todo
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of, shown_as
from redea.tools.contract import Action, Context, Outcome, Refused, Tool

_MAX_ITEM_CHARACTERS = 500
# Models also use the words that other harnesses have taught them.
_STATUSES: dict[str, Literal["open", "doing", "done"]] = {
    "open": "open",
    "pending": "open",
    "todo": "open",
    "doing": "doing",
    "in_progress": "doing",
    "done": "done",
    "completed": "done",
}


class TodoItem(Struct):
    """An item in any form that is accepted. The model is shown the stricter `Todo`."""

    text: str = ""
    content: str = ""
    step: str = ""
    status: str = "open"


class TodoArguments(Struct, forbid_unknown_fields=True):
    items: Annotated[list[Annotated[TodoItem | str, shown_as(Todo)]], Meta(max_length=100)]


async def plan(ctx: Context, arguments: TodoArguments) -> Action:
    items = tuple(map(_todo, arguments.items))

    async def run() -> Outcome:
        done = sum(item.status == "done" for item in items)
        return Outcome(f"{done} of {len(items)} done.", facts=(Planned(items),))

    return Action(run, harmless=True)


TODO = Tool(
    ToolSpec(
        "todo",
        "Replace your to-do list. Keep one for work of several steps.",
        schema_of(TodoArguments),
    ),
    TodoArguments,
    plan,
    effect="idempotent",
    kind="think",
    confined=True,
)


def _todo(given: TodoItem | str) -> Todo:
    item = TodoItem(given) if isinstance(given, str) else given
    text = (item.text or item.content or item.step).strip()
    if not 0 < len(text) <= _MAX_ITEM_CHARACTERS or item.status not in _STATUSES:
        raise Refused(
            f"Each item needs a `text` of up to {_MAX_ITEM_CHARACTERS} characters, "
            "and a `status` of open, doing or done."
        )
    return Todo(text, _STATUSES[item.status])
