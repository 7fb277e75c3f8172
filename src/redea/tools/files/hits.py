"""Formats a search's hits, redacted: `path:line:text` for a match, and `line-text` for context.

A hit with no `line` stands for a whole file, and one with no `column` is context.
"""

import re
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from redea.sandbox.contract import SearchHit
from redea.tools.contract import Context
from redea.tools.files.paths import display_path
from redea.tools.files.read import MAX_FETCHED_WHOLE, excerpt
from redea.tools.files.text import displayable, document_of, normalized, split_lines

_MAX_LINE_CHARACTERS = 300
_LIKE_A_KEY = r"[A-Za-z0-9+/]{60}|^\W{0,16}(?:[A-Za-z0-9+/=]{4}){2,}(?:\\n)?\W{0,4}$"


async def format_hits(ctx: Context, hits: Sequence[SearchHit], room: int) -> tuple[list[str], bool]:
    """Return the lines that fit in `room` bytes, and whether those are all."""
    lines: list[str] = []
    has_context = any(hit.line and hit.column is None for hit in hits)
    for path, group in groupby(hits, lambda hit: hit.path):
        name, own = normalized(display_path(ctx, path)), list(group)
        texts = await _texts(ctx, own) if own[0].line else [""]
        # The engine learns a file's secrets when a result names the file, as only a matching line
        # does. So context is never shown without one.
        start, has_match, previous = len(lines), False, -1
        for hit, text in zip(own, texts, strict=False):
            place = f"{hit.line}-" if hit.column is None else f"{name}:{hit.line}:"
            new = ["--"] if has_context and lines and hit.line != previous + 1 else []
            new.append(f"{place}{text}" if hit.line else name)
            if (room := room - sum(len(line.encode()) + 1 for line in new)) < 0:
                return lines if has_match else lines[:start], False
            lines += new
            has_match, previous = has_match or hit.column is not None, hit.line
        if own[0].line and not has_match:
            del lines[start:]
    return lines, True


async def _texts(ctx: Context, hits: list[SearchHit]) -> list[str]:
    """Return the text to show for each hit in one file.

    Only the preceding lines show that a line is part of a private key, so those are fetched for any
    hit that looks like one.
    """
    suspects = {at for at, hit in enumerate(hits) if re.search(_LIKE_A_KEY, hit.text)}
    if not (suspects or hits[0].guessed):
        return [_around_match(ctx, hit) for hit in hits]
    entry = await ctx.sandbox.look(hits[0].path, limit=MAX_FETCHED_WHOLE)
    if hits[0].guessed and (document := document_of(entry.data or b"")):
        hits = _as_read(hits, split_lines(document.text))
    texts = [_around_match(ctx, hit) for hit in hits]
    lines: list[str] = []
    first = 1
    for at in range(min(suspects, default=len(hits)), len(hits)):
        number, text = hits[at].line, hits[at].text
        if number - first >= len(lines) and at in suspects:
            part = await excerpt(ctx, entry, number, ctx.output_budget)
            first, lines = number, part.lines if part else []
        # In a long line, only a secret that began on an earlier one needs this.
        line = lines[number - first] if number - first < len(lines) else ""
        head = line if len(text) <= _MAX_LINE_CHARACTERS else line.lstrip()[:20]
        if "[redacted:" in head:
            texts[at] = line[:_MAX_LINE_CHARACTERS] + "…" * (len(line) > _MAX_LINE_CHARACTERS)
    return texts


def _as_read(hits: list[SearchHit], lines: list[str]) -> list[SearchHit]:
    """Give short lines the text that `read` shows, which knows more encodings than the sandbox."""
    return [
        replace(hit, text=lines[hit.line - 1])
        if 0 < hit.line <= len(lines) and len(hit.text) <= _MAX_LINE_CHARACTERS
        else hit
        for hit in hits
    ]


def _around_match(ctx: Context, hit: SearchHit) -> str:
    """Return a hit's redacted line or, if that is long, the part around the match."""
    text = displayable(hit.text).replace("\r", " ")
    start = max(0, min((hit.column or 0) - 100, len(text) - _MAX_LINE_CHARACTERS))
    end, done, pieces = start + _MAX_LINE_CHARACTERS, start, []
    for first, last, mark in ctx.redactor.marks(text):
        if last > start and first < end:
            pieces += [text[done:first], mark]
            done = last
    shown = "…" * (start > 0) + "".join([*pieces, text[done:end]])
    shown += "…" * (max(done, end) < len(text))
    if hit.others and len(text) > _MAX_LINE_CHARACTERS:
        shown += f" [the first of {hit.others + 1}{'+' * (hit.others >= 99)} matches in this line]"
    return shown
