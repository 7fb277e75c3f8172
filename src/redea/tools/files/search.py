"""The `search` tool. The sandbox searches, and this applies the rules and explains the result."""

from collections import Counter
from contextlib import suppress
from functools import cache, partial
from pathlib import PurePosixPath
from typing import Annotated
from unicodedata import normalize

from msgspec import Meta, Struct
from msgspec.structs import replace

from redea.sandbox.contract import FileError, SearchHit, SearchQuery, SearchResult, SkipReason
from redea.session.messages import ToolSpec
from redea.text import abridged, one_line
from redea.tools.arguments import UNLISTED, schema_of
from redea.tools.contract import Action, Context, Outcome, Refused, Tool
from redea.tools.files import symbols
from redea.tools.files.hits import format_hits
from redea.tools.files.paths import display_path, locate, not_found
from redea.tools.language_servers import NoServer

_NOTE_BYTES = 600  # the part of the budget that is reserved for the notes after the hits
_MAX_SURVEYED = 2000  # files
_MAX_COUNTED = 5000  # lines
_Lines = Annotated[int, Meta(ge=0, le=500)]
_REASONS: dict[SkipReason, str] = {
    "ignored": "ignored",
    "binary": "binary",
    "link": "links",
    "large": "over 16 MB, too large for multiline",
    "hidden": "hidden by the sandbox",
    "unreadable": "unreadable",
    "encoding": "not UTF-8, so only ASCII is sure to match",
}


class SearchArguments(Struct, frozen=True, forbid_unknown_fields=True):
    pattern: str | None = None
    path: str | None = None
    glob: str | None = None
    context: _Lines = 0
    ignore_case: bool = False
    files_only: bool = False
    multiline: bool = False
    symbol: str | None = None
    before: Annotated[_Lines | None, UNLISTED] = None
    after: Annotated[_Lines | None, UNLISTED] = None
    head_limit: Annotated[int, Meta(ge=0), UNLISTED] = 0  # matches to show
    offset: Annotated[int, Meta(ge=0), UNLISTED] = 0  # matches to skip
    count: Annotated[bool, UNLISTED] = False


async def plan(ctx: Context, arguments: SearchArguments) -> Action:
    if arguments.symbol and arguments.pattern not in (None, "", arguments.symbol):
        raise Refused("Give `symbol` or `pattern`, not both.")
    path = await ctx.sandbox.resolve(await locate(ctx, arguments.path or ctx.workspace))
    if (await ctx.sandbox.look(path)).kind == "missing" and ctx.readable(path):
        raise await not_found(ctx, path)
    pattern = symbols.pattern_for(arguments.symbol) if arguments.symbol else arguments.pattern or ""
    lists_files = arguments.files_only or not pattern
    context = max(arguments.context, arguments.before or 0, arguments.after or 0)
    limit = 1000 if lists_files or context or arguments.multiline else 200
    query = SearchQuery(
        path,
        pattern,
        arguments.glob or "",
        limit=_MAX_COUNTED if arguments.count or arguments.offset else limit,
        context=context,
        ignore_case=arguments.ignore_case,
        files_only=arguments.files_only,
        multiline=arguments.multiline,
    )
    if arguments.symbol:
        return Action(partial(_search_symbol, ctx, query, arguments.symbol), reads=(path,))
    return Action(partial(_search, ctx, query, arguments), reads=(path,))


SEARCH = Tool(
    ToolSpec(
        "search",
        "Find lines by regex `pattern`, a `symbol`'s definition and uses, or else list files. "
        "`glob` filters names, like *.py. Skips ignored files.",
        schema_of(SearchArguments),
    ),
    SearchArguments,
    plan,
    effect="read",
    kind="search",
    title_from=("pattern", "symbol", "path", "glob"),
    confined=True,
)


async def _search(ctx: Context, query: SearchQuery, arguments: SearchArguments) -> Outcome:
    found = await ctx.sandbox.search(query)
    # Text from a Mac may spell an accented letter as two characters, which no model would type.
    if not found.hits and (apart := normalize("NFD", query.pattern)) != query.pattern:
        with suppress(FileError):
            found = await ctx.sandbox.search(replace(query, pattern=apart))
    if not (hits := _readable_hits(ctx, query, found)):
        return Outcome(await _nothing_found(ctx, query, found))
    if arguments.count:
        counts = Counter(display_path(ctx, hit.path) for hit in hits if hit.column is not None)
        lines, is_all = [f"{name}:{n}" for name, n in counts.items()], True
    else:
        wanted, has_later = _selected(hits, arguments)
        lines, all_fit = await format_hits(ctx, wanted, ctx.output_budget - _NOTE_BYTES)
        is_all = all_fit and not has_later
    if found.more or not is_all:
        lines.append("[There are more. Narrow the pattern, path or glob.]")
    if not query.pattern and [hit.path for hit in hits] == [query.path]:
        lines.append("[That is a file. Use read to see its text.]")
    if skipped := _skipped(ctx, query, found):
        lines.append(f"[Passed over: {'; '.join(skipped)}.]")
    return Outcome("\n".join(lines))


def _selected(hits: list[SearchHit], arguments: SearchArguments) -> tuple[list[SearchHit], bool]:
    """Return the matches that were asked for, with their context, and whether more follow."""
    matches = [hit for hit in hits if hit.column is not None or not hit.line]
    end = arguments.offset + (arguments.head_limit or len(matches))
    before, after = (
        arguments.context if x is None else x for x in (arguments.before, arguments.after)
    )
    near = {
        (hit.path, line)
        for hit in matches[arguments.offset : end]
        for line in range(hit.line - before, hit.line + after + 1)
    }
    is_whole = (arguments.offset, before) == (0, after) and end >= len(matches)
    return [hit for hit in hits if is_whole or (hit.path, hit.line) in near], end < len(matches)


async def _search_symbol(ctx: Context, query: SearchQuery, symbol: str) -> Outcome:
    plain = replace(query, limit=5000, context=0, files_only=False, multiline=False)
    found = await ctx.sandbox.search(plain)
    if not (hits := _readable_hits(ctx, query, found)):
        return Outcome(await _nothing_found(ctx, query, found))
    try:
        room = ctx.output_budget - _NOTE_BYTES
        return Outcome(await symbols.describe(ctx, symbol, query, hits, room, more=found.more))
    except NoServer as cause:
        note = f"[No language server answered: {cause}. These are matches of its last word.]"
        return Outcome(f"{note}\n{(await _search(ctx, query, SearchArguments())).text}")


def _readable_hits(ctx: Context, query: SearchQuery, found: SearchResult) -> list[SearchHit]:
    """Return the hits in files that may be read. The query's own path was judged already."""
    readable = cache(ctx.readable)
    return [hit for hit in found.hits if hit.path == query.path or readable(hit.path)]


async def _nothing_found(ctx: Context, query: SearchQuery, found: SearchResult) -> str:
    """Say where nothing was found, and what was passed over there.

    That comes from a second walk which ignores the pattern, so it reveals no denied content.
    """
    survey = await ctx.sandbox.search(replace(query, survey=True, limit=_MAX_SURVEYED))
    skipped = _skipped(ctx, query, replace(survey, skipped=(*found.skipped, *survey.skipped)))
    if len(_readable_hits(ctx, query, survey)) < len(survey.hits):
        skipped.append("files that a rule closes")
    if survey.more:
        skipped.append("any other ignored or binary files")
    text = f"No {'matches' if query.pattern and survey.hits else 'files'} in {query.path}"
    text += f" for the glob {query.glob}." if query.glob else "."
    if skipped:
        text += f" Passed over: {'; '.join(skipped)}."
    if any(reason in ("ignored", "binary", "link") for reason, _ in survey.skipped):
        text += " Give one as `path` to search it."
    if not query.multiline and ("\n" in query.pattern or r"\n" in query.pattern):
        text += " A match across lines needs `multiline`."
    if r"\|" in query.pattern:
        text += r" Alternatives are written a|b, and \| matches a bar."
    return text


def _skipped(ctx: Context, query: SearchQuery, found: SearchResult) -> list[str]:
    """Return a phrase for each reason for which files were passed over, with the first names."""
    phrases = []
    for reason, words in _REASONS.items():
        paths = [path for why, path in found.skipped if why == reason]
        # One path of each name comes first, or the few that are shown could all be __pycache__.
        firsts = {PurePosixPath(path).name: path for path in reversed(paths)}
        paths.sort(key=lambda path: firsts[PurePosixPath(path).name] != path)
        names = [one_line(display_path(ctx, x), 100) for x in paths if ctx.readable(x.rstrip("/"))]
        if names and not (reason == "encoding" and query.pattern.isascii()):
            phrases.append(f"{words} ({', '.join(abridged(names, 4))})")
    return phrases
