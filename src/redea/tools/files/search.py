"""The `search` tool. The sandbox searches, and this filters, redacts and formats the hits."""

import re
from contextlib import suppress
from functools import partial
from itertools import groupby
from unicodedata import normalize

from msgspec import Struct
from msgspec.structs import replace

from redea.sandbox.contract import FileError, SearchHit, SearchQuery
from redea.session.messages import ToolSpec
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Outcome, Tool
from redea.tools.files.paths import absolute, display_path
from redea.tools.files.read import MAX_FETCHED_WHOLE, excerpt
from redea.tools.files.text import normalized

_MAX_LINE_CHARACTERS = 300
_NOTE_BYTES = 120  # the part of the budget that is reserved for the notes after the hits
_LIKE_A_KEY = r"[A-Za-z0-9+/]{60}|^\W{0,16}(?:[A-Za-z0-9+/=]{4}){2,}(?:\\n)?\W{0,4}$"


class SearchArguments(Struct, frozen=True, forbid_unknown_fields=True):
    pattern: str | None = None
    path: str | None = None
    glob: str | None = None


async def plan(ctx: Context, arguments: SearchArguments) -> Action:
    path = await ctx.sandbox.resolve(absolute(ctx, arguments.path or "."))
    limit = 200 if arguments.pattern else 1000
    query = SearchQuery(path, arguments.pattern or "", arguments.glob or "", limit)
    return Action(partial(_search, ctx, query), reads=(path,))


SEARCH = Tool(
    ToolSpec(
        "search",
        "Find lines by regex `pattern`, or without one list files. `glob` filters names, "
        "like *.py. Skips ignored files.",
        schema_of(SearchArguments),
    ),
    SearchArguments,
    plan,
    effect="read",
    kind="search",
    title_from=("pattern", "path", "glob"),
    confined=True,
)


async def _search(ctx: Context, query: SearchQuery) -> Outcome:
    found = await ctx.sandbox.search(query)
    # Text from a Mac may spell an accented letter as two characters, which no model would type.
    if not found.hits and (apart := normalize("NFD", query.pattern)) != query.pattern:
        with suppress(FileError):
            found = await ctx.sandbox.search(replace(query, pattern=apart))
    lines, room, more = [], ctx.output_budget - _NOTE_BYTES, found.more
    for path, hits in groupby(found.hits, lambda hit: hit.path):
        # The path that was asked for has been judged already, perhaps by a person.
        if path != query.path and not ctx.readable(path):
            continue
        for line in await _result_lines(ctx, list(hits), query.pattern):
            room -= len(line.encode()) + 1
            if room >= 0:
                lines.append(line)
        if room < 0:
            more = True
            break
    if more:
        lines.append("[There are more. Narrow the pattern, path or glob.]")
    if not query.pattern and [hit.path for hit in found.hits] == [query.path]:
        lines.append("[That is a file. Use read to see its text.]")
    nothing = "No matches" if query.pattern else "No files"
    return Outcome("\n".join(lines) or f"{nothing}. Ignored files are left out.")


async def _result_lines(ctx: Context, hits: list[SearchHit], pattern: str) -> list[str]:
    """Format the hits of one file."""
    name = normalized(display_path(ctx, hits[0].path))
    if not hits[0].line:
        return [name]
    texts = await _redacted(ctx, hits)
    return [
        f"{name}:{hit.line}:{_around_match(text, pattern)}"
        for hit, text in zip(hits, texts, strict=True)
    ]


def _around_match(text: str, pattern: str) -> str:
    """Shorten a long line to the part around the match.

    The model's regex could run for ever, so it runs only in the sandbox. This looks for its longest
    word instead.
    """
    if len(text) <= _MAX_LINE_CHARACTERS:
        return text
    words = sorted(re.findall(r"\w+", re.sub(r"\\.", " ", pattern.lower())), key=len, reverse=True)
    found = next((at for word in words if (at := text.lower().find(word)) >= 0), 0)
    start = max(0, found - _MAX_LINE_CHARACTERS // 3)
    return (
        "…" * (start > 0)
        + text[start : start + _MAX_LINE_CHARACTERS]
        + "…" * (len(text) > start + _MAX_LINE_CHARACTERS)
    )


async def _redacted(ctx: Context, hits: list[SearchHit]) -> list[str]:
    """Return the redacted text of each hit in one file.

    Only the preceding lines show that a line is part of a private key, so those are fetched for any
    hit that looks like one.
    """
    texts = [ctx.redactor.text(normalized(hit.text)).replace("\r", " ") for hit in hits]
    suspects = [at for at, text in enumerate(texts) if re.search(_LIKE_A_KEY, text)]
    if not suspects:
        return texts
    entry = await ctx.sandbox.look(hits[0].path, limit=MAX_FETCHED_WHOLE)
    lines: list[str] = []
    first = 1
    for at in range(suspects[0], len(hits)):
        number = hits[at].line
        if number - first >= len(lines) and at in suspects:
            part = await excerpt(ctx, entry, number, ctx.output_budget)
            first, lines = number, part.lines if part else []
        if number - first < len(lines) and "[redacted:" in lines[number - first]:
            texts[at] = lines[number - first]
    return texts
