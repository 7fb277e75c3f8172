"""The `recall` tool, which searches and pages through the log, including what was compacted."""

import asyncio
import re
import sqlite3
from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct

from redea.session import events as e
from redea.session.messages import Call, ToolSpec, arguments_of
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Outcome, Refused, Tool
from redea.tools.processes import terminal_text

_MAX_HITS = 8
_PASSAGE_CHARACTERS = 1500
_LEAD_CHARACTERS = 200  # shown before a match; twice as many follow it
_WORDS = re.compile(r"[^\W_]+")


class RecallArguments(Struct, forbid_unknown_fields=True):
    query: Annotated[str, Meta(max_length=1000)] = ""
    id: Annotated[int, Meta(ge=1, lt=1 << 31)] | None = None
    offset: Annotated[int, Meta(ge=0)] = 0


async def plan(ctx: Context, arguments: RecallArguments) -> Action:
    if _WORDS.search(arguments.query):
        return Action(lambda: _search(ctx, arguments))
    if (seq := arguments.id) is None:
        raise Refused("Give `query` (words to find) or `id` (a text to show).")
    return Action(lambda: _page(ctx, seq, arguments.offset))


RECALL = Tool(
    ToolSpec(
        "recall",
        "Search earlier messages and output that were cut or hidden, or page through one by id.",
        schema_of(RecallArguments),
    ),
    RecallArguments,
    plan,
    effect="read",
    kind="search",
    title_from=("query", "id"),
    confined=True,
)


class _SearchIndex:
    """A full-text index of the log, in a temporary SQLite file.

    It is built on first use. So ordinary steps never pay for it, it works with any store, and it
    leaves nothing that must be erased later.
    """

    def __init__(self, *_: object) -> None:  # `Context.shared` passes a sandbox and settings
        self._sql = sqlite3.connect("")
        self._sql.execute(
            "CREATE VIRTUAL TABLE passages USING fts5(text, seq UNINDEXED, start UNINDEXED)"
        )
        self._last_seq = 0
        self._updating = asyncio.Lock()

    async def update(self, ctx: Context) -> None:
        """Add the events that were logged since the last update."""
        async with self._updating:
            if self._last_seq and await _event(ctx, self._last_seq) is None:  # it was rewound
                self._sql.execute("DELETE FROM passages")
                self._last_seq = 0
            async for event in ctx.events(self._last_seq):
                if not (isinstance(event, e.ToolResult) and event.name == "recall"):
                    rows = [(p, event.seq, at) for at, p in _passages(await _text(ctx, event))]
                    self._sql.executemany("INSERT INTO passages VALUES (?, ?, ?)", rows)
                self._last_seq = event.seq
                await asyncio.sleep(0)  # a long log must not hold up an interrupt

    def search(self, query: str, seq: int | None) -> list[tuple[str, int, int]]:
        """Return (text, seq, offset) for the best passages, within event `seq` if it is given.

        It tries the phrase, then all of its words, then any of them.
        """
        words = _WORDS.findall(query)
        quoted = [f'"{word}"' for word in words]
        for match in (f'"{" ".join(words)}"*', " ".join(quoted), " OR ".join(quoted)):
            if found := self._sql.execute(
                "SELECT * FROM passages WHERE passages MATCH ?1 AND (?2 IS NULL OR seq = ?2)"
                " ORDER BY rank, seq DESC LIMIT ?3",
                (match, seq, _MAX_HITS),
            ).fetchall():
                return found
        # The index cannot find part of a word, or a word in a script that has no spaces.
        return self._sql.execute(
            "SELECT * FROM passages WHERE instr(text, ?1) AND (?2 IS NULL OR seq = ?2) LIMIT ?3",
            (query, seq, _MAX_HITS),
        ).fetchall()

    async def close(self) -> None:
        self._sql.close()


async def _event(ctx: Context, seq: int) -> e.Event | None:
    """Return the event with this number, or None if the present branch does not have it."""
    event = await anext(ctx.events(seq - 1), None)
    return event if event and event.seq == seq else None


def _passages(text: str) -> Iterator[tuple[int, str]]:
    """Yield (offset, passage) for pieces of the text, cut at white space if possible."""
    start = 0
    while start < len(text):
        end = start + _PASSAGE_CHARACTERS
        if end < len(text):
            breaks = (text.rfind(mark, start + _PASSAGE_CHARACTERS // 2, end) + 1 for mark in "\n ")
            end = next(filter(None, breaks), end)
        yield start, text[start:end]
        start = end


async def _text(ctx: Context, event: e.Event) -> str:
    """Return an event's searchable text. For a result, that is its whole output."""
    match event:
        case e.ToolResult() | e.JobEnded():
            whole = await ctx.get_blob(event.output) if event.output else None
            return event.text if whole is None else terminal_text(whole)
        case e.AssistantMessage():
            calls = (b for b in event.blocks if isinstance(b, Call) and b.name != "recall")
            return "\n".join([event.text, *map(_call_text, calls)]).strip()
        case e.UserMessage():
            return event.text
    return ""


def _call_text(call: Call) -> str:
    """Return a call with its strings unescaped, so that code in it can be found and copied."""

    def lines(name: str, value: object) -> Iterator[str]:
        if isinstance(value, dict | list):
            for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from lines(f"{name}.{key}".lstrip("."), inner)
        else:
            yield f"{name}: {value}"

    arguments = arguments_of(call)
    return "\n".join([call.name, *(lines("", arguments) if arguments else [call.arguments])])


async def _search(ctx: Context, arguments: RecallArguments) -> Outcome:
    index: _SearchIndex = ctx.shared(_SearchIndex)
    await index.update(ctx)
    words = sorted(_WORDS.findall(arguments.query.lower()), key=len, reverse=True)
    hits = []
    for passage, seq, start in index.search(arguments.query, arguments.id):
        places = (passage.lower().find(word) for word in [arguments.query.lower(), *words])
        at = max(next((place for place in places if place >= 0), 0) - _LEAD_CHARACTERS, 0)
        hits.append(
            f"[id={seq} offset={start + at}]\n{passage[at : at + 3 * _LEAD_CHARACTERS].strip()}"
        )
    return Outcome("\n\n".join(hits) or "Nothing matches.")


async def _page(ctx: Context, seq: int, offset: int) -> Outcome:
    event = await _event(ctx, seq)
    images = event.images if isinstance(event, e.ToolResult) and not offset else ()
    if not (text := await _text(ctx, event) if event else "") and not images:
        raise Refused(f"There is no text with id {seq}. Search with `query` to find one.")
    if offset and offset >= len(text):
        raise Refused(f"That text has only {len(text)} characters.")
    room = ctx.output_budget - 100  # bytes, less what the note below needs
    page = text[offset : offset + room].encode()[:room].decode(errors="ignore")
    end = offset + len(page)
    more = f"\n[{len(text) - end:,} more characters: recall(id={seq}, offset={end})]"
    return Outcome(page + (more if end < len(text) else ""), images=images)
