"""Between Director objects and their records, in whichever process holds their classes."""

from collections.abc import Awaitable, Iterator
from typing import Any, get_args

import msgspec

from redea.directors import contract as c
from redea.errors import RedeaError
from redea.session.events import Frame, Hook, Ruling
from redea.session.messages import Json


def frame_of(director: c.Director) -> Frame:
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
    """Every Director class of this process, oldest first. `Push` may name any of them."""
    for kind in base.__subclasses__():
        yield kind
        yield from known_classes(kind)


async def consult(kind: type[c.Director], frame: Frame, hook: Hook, turn: c.Turn) -> Ruling:
    # Made anew from the log each time, so no state can live anywhere else.
    director = kind.__new__(kind)
    vars(director).update(msgspec.json.decode(msgspec.json.encode(frame.state)))
    said = getattr(director, hook)(turn)
    if isinstance(said, Awaitable):
        said = await said
    ruling = _ruling(said, _state(director), hook)
    if ruling is None:
        raise RedeaError(f"{frame.name}.{hook} cannot return {said!r}.")
    return ruling


def _ruling(said: Any, state: Json, hook: Hook) -> Ruling | None:
    match hook, said:
        case _, None:
            return Ruling("pass", state)
        case _, c.Pass():
            return Ruling("pass", state, answer=said.answer)
        case _, c.Fail():
            return Ruling("fail", state, said.reason)
        case "before_request", str():
            return Ruling("pass", state, said)
        case "before_request", c.Tell():
            schema = None if said.schema is None else dict(said.schema)
            return Ruling("pass", state, said.message, tool=said.tool, schema=schema)
        case "on_stop", c.Continue():
            return Ruling("continue", state, said.message.strip() or "Go on.")
        case "on_stop", c.Yield():
            return Ruling("yield", state)
        case "on_stop", c.Push():
            return Ruling("push", state, pushed=frame_of(said.director))
        case "on_stop", c.Done():
            return Ruling("done", state, said.message or "")
    return None
