"""The conversation as the model sees it, in no provider's format.

The fold keeps three rules, which codecs rely on: all text is valid Unicode; call ids are unique;
and an `Assistant` message with calls is followed at once by one `Results` that answers each.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast

from msgspec import Struct
from msgspec.structs import astuple

from redea.nested import parse_json
from redea.session.fields import DataBlob, Id, Plain

Json = dict[str, Any]


def map_json(value: Any, change: Callable[[str], str], *, keys: bool = False) -> Any:
    """Return a JSON value with `change` applied to each string, and with `keys` to each key too."""
    if isinstance(value, dict):
        return {
            change(key) if keys else key: map_json(item, change, keys=keys)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [map_json(item, change, keys=keys) for item in value]
    return change(value) if isinstance(value, str) else value


def strings_in(value: Any) -> Iterator[str]:
    """Yield each string in a JSON value, apart from keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


ResultStatus = Literal["ok", "error", "denied", "cancelled", "unknown"]
Stop = Literal["end", "length", "refusal", "pause"]


class Block(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="type"):
    # What the provider wants back verbatim: signatures, item ids, encrypted reasoning. Only the
    # codec that wrote it reads it, since an epoch drops it along with all reasoning.
    native: Plain[Json | None] = None


class Text(Block, frozen=True, tag="text"):
    text: Plain[str]


class Reasoning(Block, frozen=True, tag="reasoning"):
    text: Plain[str]


class Call(Block, frozen=True, tag="call"):
    id: Id[str]
    name: Plain[str]
    arguments: Plain[str]  # JSON text as the model wrote it, so perhaps malformed
    problem: Plain[str | None] = None  # why it could not be parsed; it then runs nothing
    # The name and arguments that it stands for, if the model used another harness's.
    translation: Plain[tuple[str, str] | None] = None

    @property
    def understood(self) -> "Call":
        """The call that is judged, run and shown. Only the provider gets it as it was written."""
        return Call(self.id, *self.translation, self.problem) if self.translation else self


class Image(Struct, frozen=True):
    blob: DataBlob[str]
    media_type: Id[str]
    width: Plain[int]
    height: Plain[int]
    size: Plain[int]


class Result(Struct, frozen=True):
    call: str
    name: str
    status: ResultStatus
    text: str
    images: tuple[Image, ...] = ()
    seq: int = 0
    files: tuple[str, ...] = ()  # the paths that the call showed or changed
    lines: tuple[int, int] | None = None  # the first and last that it showed, of a single file
    blocked: bool = False  # the error is a refusal by the sandbox, a setting or a safeguard


class User(Struct, frozen=True, tag="user"):
    text: str
    images: tuple[Image, ...] = ()
    seq: int = 0
    by_harness: bool = False
    has_stubs: bool = False  # it stands for calls that were masked
    check_failed: bool = False  # a Director sends the model on because its check failed


class Assistant(Struct, frozen=True, tag="assistant"):
    blocks: tuple[Text | Reasoning | Call, ...]
    seq: int = 0


class Results(Struct, frozen=True, tag="results"):
    results: tuple[Result, ...]
    seq: int = 0


Message = User | Assistant | Results


class Said(Struct, frozen=True):
    """A message from a conversation that took place before the session."""

    role: Literal["user", "assistant"]
    text: str


class ToolSpec(Struct, frozen=True):
    name: str
    description: str
    schema: Json


class Usage(Struct, frozen=True):
    input: int = 0  # the whole prompt, cached tokens included
    output: int = 0  # reasoning included
    cache_read: int = 0
    cache_write: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(operator.add, astuple(self), astuple(other)))


def arguments_of(call: Call) -> Json:
    """Return a call's arguments, or an empty dict if the model wrote anything but a JSON object."""
    try:
        return cast(Json, parse_json(call.arguments, Json))
    except ValueError:
        return {}


def valid(text: str) -> str:
    """The text without lone surrogates, which no store or provider accepts."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
