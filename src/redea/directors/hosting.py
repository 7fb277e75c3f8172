"""Converts between Director objects and their records in the log, and calls their hooks.

This runs in whichever process has the Director's class: the engine's, or an extension's worker.
"""

from collections.abc import Awaitable, Iterator
from typing import Any, get_args

import msgspec

from redea.directors import contract as c
from redea.errors import RedeaError
from redea.session.events import Frame, Hook, Ruling
from redea.session.messages import Json


def frame_of(director: c.Director) -> Frame:
    """Return a Director's record: its class's name, its state and the hooks that it defines."""
    kind = type(director)
    hooks = tuple(h for h in get_args(Hook) if getattr(kind, h) is not getattr(c.Director, h))
    return Frame(kind.__name__, _state(director), hooks, kind.read_only)


def _state(director: c.Director) -> Json:
    try:
        state: Json = msgspec.json.decode(msgspec.json.encode(vars(director)))
    except TypeError as error:
        name = type(director).__name__
        raise RedeaError(f"The attributes of the Director {name} must be JSON: {error}.") from None
    return state


def known_classes(base: type[c.Director] = c.Director) -> Iterator[type[c.Director]]:
    """Yield every Director class in this process, oldest first. `Push` may have named any one."""
    for kind in base.__subclasses__():
        yield kind
        yield from known_classes(kind)


async def consult(kind: type[c.Director], frame: Frame, hook: Hook, turn: c.Turn) -> Ruling:
    """Rebuild a Director from its record, call one hook, and return the verdict and new state."""
    # It is rebuilt each time, so that it can keep no state outside the log.
    director = kind.__new__(kind)
    vars(director).update(msgspec.json.decode(msgspec.json.encode(frame.state)))
    returned = getattr(director, hook)(turn)
    if isinstance(returned, Awaitable):
        returned = await returned
    ruling = _ruling(returned, _state(director), hook)
    if ruling is None:
        raise RedeaError(f"{frame.name}.{hook} cannot return {returned!r}.")
    return ruling


def _ruling(returned: Any, state: Json, hook: Hook) -> Ruling | None:
    """Convert what a hook returned. Returns None if this hook may not return that."""
    match hook, returned:
        case _, None:
            return Ruling("pass", state)
        case _, c.Pass():
            return Ruling("pass", state, answer=returned.answer)
        case _, c.Fail():
            return Ruling("fail", state, returned.reason)
        case "before_request", str():
            return Ruling("pass", state, returned)
        case "before_request", c.Tell():
            schema = None if returned.schema is None else dict(returned.schema)
            return Ruling("pass", state, returned.message, tool=returned.tool, schema=schema)
        case "on_stop", c.Continue():
            return Ruling("continue", state, returned.message.strip() or "Go on.")
        case "on_stop", c.Yield():
            return Ruling("yield", state)
        case "on_stop", c.Push():
            return Ruling("push", state, pushed=frame_of(returned.director))
        case "on_stop", c.Done():
            return Ruling("done", state, returned.message or "")
    return None
