"""How each event changes the state.

The fold never fails and never looks at anything but its arguments. It tolerates events whose
predecessors are missing, which is what confines a damaged record to itself.
"""

from collections.abc import Callable
from typing import Any, get_args

from redea.session.events import Event
from redea.session.fold import calls, conversation, direction, runs
from redea.session.state import State

# Snapshots are discarded when this changes. Raise it with any change to the state or the fold.
VERSION = 3


def _kinds(handler: Callable[..., None]) -> tuple[type, ...]:
    annotation = handler.__annotations__["event"]
    return get_args(annotation) or (annotation,)


# A handler is a function `on_…(state, event)`, and its annotation says which events it takes.
_HANDLERS: dict[type, Callable[[State, Any], None]] = {
    kind: handler
    for module in (calls, conversation, direction, runs)
    for name, handler in vars(module).items()
    if name.startswith("on_")
    for kind in _kinds(handler)
}


def evolve(state: State, event: Event) -> None:
    state.head = event.seq
    if handler := _HANDLERS.get(type(event)):
        handler(state, event)
