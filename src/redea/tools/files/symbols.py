"""Finds where a symbol is defined and used, for `search`.

A language server answers about a place in a file, and the model gives only a name. So the sandbox
finds the word, and the server is asked about each occurrence that no answer so far accounts for.
That also tells apart different symbols of one name, and finds those that a library defines.
"""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby

from msgspec import Struct, field

from redea.sandbox.contract import FileError, SearchHit, SearchQuery
from redea.text import count
from redea.tools.contract import Context, Refused
from redea.tools.files.hits import format_hits
from redea.tools.files.text import document_of, split_lines
from redea.tools.language_servers import MAX_SERVER_CHARACTERS, NoServer, ServerPool, language_of
from redea.tools.lsp import LanguageServer, Place

_MAX_QUESTIONS = 40  # occurrences that each server is asked about
_MAX_SECONDS = 15  # after which it gets no further question
_MAX_PLACES = 300  # of one symbol
_DEFINING = r"\b(?:def|class|func|function|fn|interface|type|struct|enum|trait|const|let|var)\b"


class _Symbol(Struct):
    definitions: list[Place]
    scopes: list[str] = field(default_factory=list)  # the names around its definition
    references: set[Place] = field(default_factory=set)


def pattern_for(symbol: str) -> str:
    """Return the regular expression for the last name in a symbol such as `Cart.total`."""
    name = _names(symbol)[-1]
    return r"\b" * (name[0] != "$") + re.escape(name) + r"\b" * (name[-1] not in "$?!")


def _names(symbol: str) -> list[str]:
    names = re.split(r"\.|::|#|->", symbol.strip().removesuffix("()"))
    if not re.fullmatch(r"[\w$]{1,200}[?!]?", names[-1]):
        raise Refused("`symbol` is a name, such as total or Cart.total. For a regex use `pattern`.")
    return names


async def describe(
    ctx: Context, symbol: str, query: SearchQuery, hits: list[SearchHit], room: int, *, more: bool
) -> str:
    """List the definitions and references of the symbols that these hits of its name stand for.

    `more` says that the hits are not all. Raises NoServer if no server knows any of them.
    """
    *qualifiers, name = _names(symbol)
    lookup = _Lookup(ctx, query, qualifiers[-1] if qualifiers else "")
    await lookup.resolve(hits)
    if not (found := list(lookup.symbols.values())):
        raise NoServer(next(iter(lookup.failures), "none knows a definition of that name"))
    notes = [f"[No language server answered for some files: {x}.]" for x in lookup.failures]
    if not (wanted := list(filter(lookup.is_wanted, found))):
        notes.append(f"[None of these is defined in {lookup.qualifier}.]")
    lines: list[str] = []
    for title, places in _sections(name, wanted or found, with_uses=bool(wanted)):
        near, left_out = await lookup.lines_at(places[:_MAX_PLACES])
        shown, is_all = await format_hits(ctx, near, room := room - len(title.encode()) - 60)
        lines += [title, *shown, *["[Some are in files that cannot be shown.]"] * left_out]
        room -= sum(len(line.encode()) + 1 for line in shown)
        if not is_all or room < 0 or len(places) > _MAX_PLACES:
            more = True
            break
    if more or (lookup.is_cut_short and not (qualifiers and wanted)):
        notes.append("[There may be more. Give the symbol's class, or its file as `path`.]")
    known = {place[:2] for one in wanted or found for place in (*one.definitions, *one.references)}
    if others := sum((hit.path, hit.line) not in known for hit in hits):
        notes.append(f"[The word is also in {count(others, 'other line')}. `pattern` finds all.]")
    return "\n".join([*lines, *notes])


def _sections(
    name: str, symbols: list[_Symbol], *, with_uses: bool
) -> Iterator[tuple[str, list[Place]]]:
    """Yield headings with their places. Definitions come first, so that no uses crowd them out."""
    titles = [".".join([*(x for x in one.scopes if x != name), name])[-200:] for one in symbols]
    for title, one in zip(titles, symbols, strict=True):
        yield f"Definition of {title}:", one.definitions
    for title, one in zip(titles, symbols, strict=True) if with_uses else ():
        if titles.count(title) > 1:
            title += f" of {'/'.join(one.definitions[0].path.split('/')[-2:])}"
        places = sorted(one.references - set(one.definitions), reverse=True)
        uses = sorted({place[:2]: place for place in places}.values())  # the first of each line
        yield f"{count(len(uses), 'reference')} to {title}{':' if uses else '.'}", uses


class _Lookup:
    """One search's requests to the language servers. It collects the symbols, and caches files."""

    def __init__(self, ctx: Context, query: SearchQuery, qualifier: str) -> None:
        self._ctx, self._query, self.qualifier = ctx, query, qualifier
        self._pool: ServerPool = ctx.shared(ServerPool)
        self._texts: dict[str, str | None] = {}
        self.symbols: dict[Place, _Symbol] = {}  # by their first definition
        self.failures: dict[str, None] = {}  # an ordered set
        self.is_cut_short = False

    def is_wanted(self, symbol: _Symbol) -> bool:
        """Return whether the qualifier, if any, names the symbol's class, module or folder."""
        homes = re.findall(r"[\w$]+", " ".join([*symbol.scopes, symbol.definitions[0].path]))
        return not self.qualifier or self.qualifier in homes

    async def resolve(self, hits: list[SearchHit]) -> None:
        by_server: dict[str, list[SearchHit]] = {}
        for path, own in groupby(hits, lambda hit: hit.path):
            try:
                if self._pool.serves(path):
                    by_server.setdefault(await self._pool.script_for(path), []).extend(own)
            except NoServer as cause:
                self.failures[str(cause)] = None
        if not (by_server or self.failures):
            raise NoServer("`diagnostics.servers` names none for these files")
        for served in by_server.values():
            try:
                async with self._pool.server_for(served[0].path) as server:
                    await self._ask(server, await self._likeliest_first(served))
            except NoServer as cause:
                self.failures[str(cause)] = None

    async def lines_at(self, places: Sequence[Place]) -> tuple[list[SearchHit], bool]:
        """Return the lines at these places, with context, and whether some had to be left out."""
        hits: list[SearchHit] = []
        left_out, context = False, self._query.context
        for path, own in groupby(places, lambda place: place.path):
            lines = split_lines(await self._text(path) or "")
            columns = {x.line: x.column for x in own if 0 < x.line <= len(lines)}
            left_out |= not columns
            near = {n + step for n in columns for step in range(-context, context + 1)}
            found = [
                SearchHit(path, number, lines[number - 1], columns.get(number))
                for number in sorted(near & set(range(1, len(lines) + 1)))
            ]
            hits += [SearchHit(path)] if self._query.files_only and found else found
        return hits, left_out

    async def _likeliest_first(self, hits: list[SearchHit]) -> list[SearchHit]:
        """Put first the files that name the qualifier, and the lines that look like definitions."""
        homes = set()
        if self.qualifier:
            word = rf"\b{re.escape(self.qualifier)}\b"
            query = SearchQuery(self._query.path, word, self._query.glob, 1000, files_only=True)
            homes = {hit.path for hit in (await self._ctx.sandbox.search(query)).hits}
        return sorted(hits, key=lambda hit: (hit.path not in homes, not _looks_defining(hit)))

    async def _ask(self, server: LanguageServer, hits: list[SearchHit]) -> None:
        known: set[tuple[str, int]] = set()
        questions, deadline = 0, time.monotonic() + _MAX_SECONDS
        for hit in hits:
            # A method's references may include the definitions of those that override it.
            is_known = (hit.path, hit.line) in known and not _looks_defining(hit)
            if is_known or not (text := await self._text(hit.path)):
                continue
            if (questions := questions + 1) > _MAX_QUESTIONS or time.monotonic() > deadline:
                self.is_cut_short = True
                return
            before = hit.text[: hit.column].encode("utf-16-le", "replace")
            place = Place(hit.path, hit.line, len(before) // 2)
            opened = partial(server.looking_at, hit.path, language_of(hit.path), text)
            async with opened():
                definitions = await server.definitions(place)
            if definitions and self.is_wanted(symbol := await self._symbol(server, definitions)):
                async with opened():
                    symbol.references.update(await server.references(place))
                known |= {found[:2] for found in (*definitions, *symbol.references)}

    async def _symbol(self, server: LanguageServer, definitions: list[Place]) -> _Symbol:
        if (home := definitions[0]) not in self.symbols:
            self.symbols[home] = _Symbol(definitions)
            if text := await self._text(home.path):
                async with server.looking_at(home.path, language_of(home.path), text):
                    self.symbols[home].scopes = await server.enclosing(home)
        return self.symbols[home]

    async def _text(self, path: str) -> str | None:
        """Return a file's text, unless it is large, binary or denied: a server may name any."""
        if path not in self._texts:
            self._texts[path] = None
            with suppress(FileError):
                entry = await self._ctx.sandbox.look(path, limit=MAX_SERVER_CHARACTERS)
                is_readable = entry.path == self._query.path or self._ctx.readable(entry.path)
                if is_readable and entry.data and (document := document_of(entry.data)):
                    self._texts[path] = document.text
        return self._texts[path]


def _looks_defining(hit: SearchHit) -> bool:
    return re.search(rf"{_DEFINING}\W*(\(.*\) *)?$", hit.text[: hit.column][-200:]) is not None
