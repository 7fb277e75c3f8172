"""Writes the stubs that stand for old calls and their results.

A stub is one line that says what was called, how it ended, and how `recall` shows the rest. A
compaction records its stubs, so rewording them does not change the requests of a stored session.

Stubs reach the model as a message from the harness, so they never quote a tool's output. They are
not left as calls with placeholders, which a model might copy into a file.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from msgspec import Struct, json

from redea.session.history import weigh
from redea.session.messages import (
    Assistant,
    Call,
    Message,
    Result,
    Results,
    arguments_of,
    strings_in,
)
from redea.text import abridged, count

_SHORT_ARGUMENT = 100  # characters; a longer one is hidden
_SAME_PAGE = 0.8  # the share of a page's lines that a later one must show to replace it


class Exchange(Struct, frozen=True):
    """A call with its result."""

    call: Call
    result: Result
    reply: int  # the `seq` of the reply that holds the call
    age: int  # the number of later replies
    weight: int


def exchanges(messages: Sequence[Message]) -> list[Exchange]:
    """Return the answered calls, the newest first."""
    found, age = [], 0
    for following, reply in pairwise([None, *reversed(messages)]):
        if not isinstance(reply, Assistant):
            continue
        calls = {block.id: block for block in reply.blocks if isinstance(block, Call)}
        for result in reversed(following.results) if isinstance(following, Results) else ():
            call = calls[result.call]
            weight = weigh(Assistant((call,))) + weigh(Results((result,)))
            found.append(Exchange(call.understood, result, reply.seq, age, weight))
        age += 1
    return found


def maskable(newest_first: Sequence[Exchange], keep_from: int) -> list[Exchange]:
    """Return the exchanges before `keep_from`, without those that are never masked.

    The user's answers and denials stay, as do calls of unknown outcome and the latest to-do list.
    """
    lists = (x for x in newest_first if x.call.name == "todo" and x.result.status == "ok")
    todos = next(lists, None)
    return [
        x
        for x in newest_first
        if x.reply < keep_from
        and x is not todos
        and x.call.name != "ask"
        and x.result.status not in ("unknown", "denied")
    ]


def stub(exchange: Exchange) -> str:
    """Return a line such as `bash(command="make") → error, 40 lines: recall(id=52)`."""
    call, result = exchange.call, exchange.result
    arguments = arguments_of(call)
    has_path = any(name.endswith("path") for name in arguments)
    listed = ", ".join(_argument(name, value, has_path) for name, value in arguments.items())
    if result.files and not has_path:  # as for a patch
        listed += f", on {', '.join(abridged([x.rpartition('/')[2] for x in result.files], 5))}"
    is_hidden = not all(map(_is_short, arguments, arguments.values()))
    if is_hidden:
        listed += f": recall(id={exchange.reply})"
    head, output = f"{call.name[:64]}({listed}) → {result.status}", result.text.strip()
    if result.images:
        what = count(len(result.images), "image")
    elif result.lines:
        what = "lines {}-{}".format(*result.lines)
    elif not output or (is_hidden and result.files and "\n" not in output):
        return head  # there is no output, or it only confirms an edit
    else:
        what = _extent(output)
    return f"{head}, {what}: recall(id={result.seq})"


def _is_short(name: str, value: Any) -> bool:
    return name.endswith("path") or len(json.encode(value)) <= _SHORT_ARGUMENT


def _argument(name: str, value: Any, is_body: bool) -> str:
    if _is_short(name, value):
        return f"{name}={json.encode(value).decode()}"
    text = "\n".join(strings_in(value)).strip()
    if is_body:
        return f"{name}=<{_extent(text)}>"
    # It ends between words, so that no half of a secret is left for `purge` to miss.
    opening = (text.partition("\n")[0] + " ")[:_SHORT_ARGUMENT].rpartition(" ")[0]
    return f"{name}={json.encode(opening).decode()}…"


def _extent(text: str) -> str:
    return count(text.count("\n") + 1, "line")


def latest_views(newest_first: Sequence[Exchange], path: str) -> Iterator[Exchange]:
    """Yield what tells the model the file's present text, the newest first.

    That is each page that no later one replaces, or the whole file as it was written, and all that
    has happened to the file since.
    """
    pages: list[tuple[float, float]] = []
    since: list[Exchange] = []
    for exchange in newest_first:
        if path not in exchange.result.files:
            continue
        page = (1, math.inf) if exchange.call.name == "write" else exchange.result.lines
        if page is None:
            since.append(exchange)
        elif not any(_replaces(later, page) for later in pages):
            yield from (*since, exchange)
            pages.append(page)
            since = []
    if not pages:  # a picture, or a file that a patch made or a command showed
        yield from since


def _replaces(later: tuple[float, float], page: tuple[float, float]) -> bool:
    shared = min(later[1], page[1]) - max(later[0], page[0]) + 1
    return shared >= _SAME_PAGE * (page[1] - page[0] + 1)
