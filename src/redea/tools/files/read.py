"""The `read` tool, which shows part of a text file, a notebook or a PDF, an image or a folder."""

import asyncio
import base64
import re

from msgspec import Struct
from msgspec.structs import replace

from redea.diff import unified
from redea.errors import RedeaError
from redea.redaction.forms import MAX_KEY_BYTES, MAX_TOKEN_BYTES
from redea.sandbox.contract import PathInfo
from redea.session.changes import Fact, Seen, Shown
from redea.session.messages import Image, ToolSpec
from redea.tools import images
from redea.tools.arguments import schema_of
from redea.tools.contract import Action, Context, Outcome, Refused, Tool
from redea.tools.files import notebook, pdf
from redea.tools.files.paths import absolute, display_path, locate, look_again, not_found
from redea.tools.files.text import (
    SAMPLE_BYTES,
    Encoding,
    displayable,
    document_of,
    file_encoding,
    split_lines,
)

_NOTE_BYTES = 480  # the part of the budget that is reserved for the notes after a page
_MIN_REFERENCED_CHARACTERS = 200  # a shorter page is simply sent again

MAX_FETCHED_WHOLE = 2 << 20  # a larger file is fetched a piece at a time
_LOOK_BACK_LINES = (400, 100, 25, 0)  # fewer are tried if the lines are too long to fetch


class ReadArguments(Struct, frozen=True, forbid_unknown_fields=True):
    path: str
    offset: int | None = None
    limit: int | None = None


class Excerpt(Struct, frozen=True):
    """Redacted lines from a file."""

    lines: list[str]
    total: int | None  # the number of lines in the file, if its end was seen
    encoding: Encoding = Encoding()
    pictures: tuple[str, ...] = ()  # a notebook's, in base64
    note: str = ""


async def plan(ctx: Context, arguments: ReadArguments) -> Action:
    if (arguments.limit or 0) < 0:
        raise Refused("`offset` is a line number, from 1, and `limit` a number of lines.")
    located = await locate(ctx, arguments.path)
    path = await ctx.sandbox.resolve(located)
    first = min(arguments.offset or 1, 1 << 48)

    async def run() -> Outcome:
        start = first if first > 0 else await _from_end(ctx, path, -first)
        outcome = await _read(ctx, path, start, arguments.limit or None)
        if located == absolute(ctx, arguments.path):
            return outcome
        note = f"[Its name only looks like the one you gave: {display_path(ctx, located)!a}.]"
        return replace(outcome, text=f"{outcome.text}\n{note}")

    return Action(run, reads=(path,))


READ = Tool(
    ToolSpec(
        "read",
        "Read a file (numbered lines), image, PDF or folder. `offset` is the first line.",
        schema_of(ReadArguments),
    ),
    ReadArguments,
    plan,
    effect="read",
    kind="read",
    title_from=("path",),
    confined=True,
)


async def excerpt(ctx: Context, entry: PathInfo, first: int, size: int) -> Excerpt | None:
    """Return the lines from `first` on, in a file of any size, or None if it is binary.

    They come to more than `size` bytes, unless the file ends first.
    """
    if entry.data is not None:
        if (document := document_of(entry.data)) is None:
            return None
        lines = split_lines(ctx.redactor.text(document.text))
        return Excerpt(lines[first - 1 :], len(lines), document.encoding)
    sample = await ctx.sandbox.lines(entry.path, 1, SAMPLE_BYTES)
    if (encoding := _encoding_of_piece(sample)) is None:
        return None
    # Start earlier, since only the preceding lines show that these are part of a private key.
    for start in dict.fromkeys(max(1, first - back) for back in _LOOK_BACK_LINES):
        limit = 4 * (MAX_KEY_BYTES + size + MAX_TOKEN_BYTES)
        data = await ctx.sandbox.lines(entry.path, start, limit)
        text, ended = ctx.redactor.text(_decode_piece(data, encoding, start)), len(data) < limit
        # A secret that the limit cut in two would not be recognised.
        lines = split_lines(text if ended else text[:-MAX_TOKEN_BYTES])
        wanted = lines[first - start :]
        if ended or sum(map(len, wanted)) + len(wanted) > size:
            break
    known = ended and (bool(lines) or start == 1)
    if not ended and len(wanted) > 1:
        wanted.pop()  # it may be only the start of a line
    return Excerpt(wanted, start - 1 + len(lines) if known else None, encoding)


async def _from_end(ctx: Context, path: str, lines: int) -> int:
    """Return the line number at which the last `lines` lines of a text file begin."""
    entry = await look_again(ctx, path, MAX_FETCHED_WHOLE)
    if entry.kind == "missing":
        raise await not_found(ctx, path)
    is_plain = entry.data is not None and not notebook.is_notebook(path)
    if not (is_plain and (document := document_of(entry.data or b""))):
        raise Refused("A negative `offset` needs a plain text file of up to 2 MB. Use tail.")
    return max(1, len(split_lines(document.text)) - lines + 1)


async def _read(ctx: Context, path: str, first: int, limit: int | None) -> Outcome:
    entry, name = await look_again(ctx, path, MAX_FETCHED_WHOLE), display_path(ctx, path)
    if entry.kind == "missing":
        raise await not_found(ctx, path)
    if entry.kind == "other":
        raise Refused(f"{name} is a device, socket or pipe, which cannot be read as a file.")
    if entry.kind == "folder":
        return Outcome(_listing(ctx, entry, first, limit))
    facts: tuple[Fact, ...] = (Seen(path, entry.digest),) if entry.digest else ()
    if pdf.is_pdf(path, entry.data or await ctx.sandbox.lines(path, 1, SAMPLE_BYTES)):
        return replace(await pdf.read(ctx, entry, first, limit), facts=facts)
    if notebook.is_notebook(path) and entry.size:
        part = await _notebook_excerpt(ctx, entry, first)
    else:
        part = await excerpt(ctx, entry, first, ctx.output_budget)
    if part is None:
        return replace(await _read_binary(ctx, entry), facts=facts)
    if part.total == 0:
        return Outcome(f"{name} is empty.", facts=facts)
    if not part.lines:
        length = f"only {part.total}" if part.total else f"fewer than {first}"
        raise Refused(f"There is no line {first}: {name} has {length} lines.")
    page = _fit(part.lines[:limit], first, ctx.output_budget - _NOTE_BYTES)
    page, pictures, remarks = await _with_pictures(ctx, page, part.pictures)
    last = first + len(page) - 1
    notes = remarks + _notes(part, first, last)
    shorter = await _relative_to_earlier_page(ctx, path, page, first, ends=last == part.total)
    if shorter and not pictures:  # a picture may have changed, though the text has not
        return Outcome(shorter + notes, facts=facts)
    # For `_relative_to_earlier_page`. The blob's last line says whether the file ended there.
    blob = ctx.put_blob("\n".join([*page, "end" if last == part.total else "more"]).encode())
    numbered = "\n".join(f"{number}\t{line}" for number, line in enumerate(page, first))
    return Outcome(
        numbered + notes, facts=(*facts, Shown(path, first, last, blob)), images=pictures
    )


async def _notebook_excerpt(ctx: Context, entry: PathInfo, first: int) -> Excerpt | None:
    """Return a notebook's cells from line `first` on, or else its JSON and a note on why."""
    try:
        data = entry.data or (await look_again(ctx, entry.path, notebook.MAX_BYTES)).data
        if data is None:
            raise ValueError(f"it is over {notebook.MAX_BYTES >> 20} MB")
        if (document := await asyncio.to_thread(document_of, data)) is None:
            return None
        parsed = await asyncio.to_thread(notebook.parse, document.text)
        if not parsed.cells:
            raise ValueError("it has none")
    except ValueError as error:
        part = await excerpt(ctx, entry, first, ctx.output_budget)
        return part and replace(part, note=f"\n[Shown as text, not as cells: {error}.]")
    text, pictures = await notebook.render(parsed, ctx.redactor.text)
    lines, example = split_lines(text), f"{parsed.rule} cell: code {parsed.rule}"
    note = f"\n[Edit the cells as this text, without outputs. A line `{example}` adds a cell.]"
    return Excerpt(lines[first - 1 :], len(lines), document.encoding, tuple(pictures), note)


async def _with_pictures(
    ctx: Context, page: list[str], pictures: tuple[str, ...]
) -> tuple[list[str], tuple[Image, ...], str]:
    """Return the page, ended before it has too many pictures, those pictures, and notes on them."""
    numbers: list[int] = []
    for count, line in enumerate(page if pictures else ()):
        found = [n for n in map(int, re.findall(notebook.PICTURE, line)) if 0 < n <= len(pictures)]
        if ctx.vision and count and len(numbers) + len(found) > images.MAX_PER_RESULT:
            page = page[:count]
            break
        numbers += found
    if numbers and not ctx.vision:
        return page, (), "\n[You cannot see pictures.]"
    shown, notes = [], ""
    for number in numbers[: images.MAX_PER_RESULT]:
        try:
            data = base64.b64decode(pictures[number - 1].encode() + b"==")
            shown.append(await images.attach(ctx, data))
        except (RedeaError, ValueError) as error:
            notes += f"\n[Picture {number} is left out. {error}]"
    if len(numbers) > images.MAX_PER_RESULT:
        notes += f"\n[Only the first {images.MAX_PER_RESULT} pictures of a line are shown.]"
    return page, tuple(shown), notes


async def _read_binary(ctx: Context, entry: PathInfo) -> Outcome:
    name = display_path(ctx, entry.path)
    if not images.is_image(entry.data or await ctx.sandbox.lines(entry.path, 1, 16)):
        return Outcome(f"{name} is a binary file of {entry.size:,} bytes. Inspect it with bash.")
    if not ctx.vision:
        return Outcome(f"{name} is an image of {entry.size:,} bytes, and you cannot see images.")
    data = entry.data or (await look_again(ctx, entry.path, images.LARGEST_FILE)).data
    if data is None:
        raise Refused(f"{name} is an image of over {images.LARGEST_FILE >> 20} MB. Scale it down.")
    try:
        image = await images.attach(ctx, data)
    except RedeaError as error:
        raise Refused(f"{name}: {error}") from None
    return Outcome(f"{name}, shown at {image.width}x{image.height}.", images=(image,))


def _fit(lines: list[str], first: int, room: int) -> list[str]:
    """Return as many whole lines as fit in `room` bytes. A line is cut only if it fills a page."""
    left = room
    for count, line in enumerate(lines):
        left -= len(f"{first + count}\t{line}\n".encode())
        if left < 0 and count:
            return lines[:count]
        if left < 0:
            kept = line.encode()[: max(room, 1)].decode(errors="ignore")
            return [f"{kept}[line cut after {len(kept):,} characters: see the rest with bash]"]
    return lines


def _notes(part: Excerpt, first: int, last: int) -> str:
    notes = part.note
    if part.encoding.guessed:
        notes += f"\n[Not UTF-8: shown as {part.encoding.name}, which may be wrong.]"
    if last != part.total:
        total = f" of {part.total}" if part.total else ""
        notes += f"\n[Lines {first}-{last}{total}. Go on with offset={last + 1}.]"
    return notes


async def _relative_to_earlier_page(
    ctx: Context, path: str, page: list[str], first: int, *, ends: bool
) -> str:
    """Describe the page as "unchanged" or as a diff from one that the model still has.

    Returns "" if that would not be much shorter. `ends` says that the page reaches the file's end.
    Such an answer records no `Shown` fact, so the earlier page is always one that was sent in full.
    """
    shown, size = ctx.shown.get(path), sum(map(len, page))
    if shown is None or size < _MIN_REFERENCED_CHARACTERS or not shown.first <= first <= shown.last:
        return ""
    if (blob := await ctx.get_blob(shown.blob)) is None:
        return ""
    *earlier, edge = blob.decode().split("\n")
    earlier = earlier[first - shown.first :]
    span = f"lines {first}-{first + len(page) - 1} of {display_path(ctx, path)}"
    if earlier == page or (not ends and earlier[: len(page)] == page):
        return f"Unchanged: {span} are as your last full read above shows them."
    # Where a page stops short of the file's end, lines that merely slid out would look deleted.
    if not ((ends and edge == "end") or earlier[-3:] == page[-3:]):
        return ""
    diff = "\n".join(unified(earlier, page, 0, first))
    if len(diff) * 2 > size:
        return ""
    return f"Changed: {span} differ from your last full read above in this way:\n{diff}"


def _listing(ctx: Context, entry: PathInfo, first: int, limit: int | None) -> str:
    title = f"{display_path(ctx, entry.path)} is a folder"
    if not entry.names:
        return f"{title}, and empty."
    names = _fit(list(entry.names[first - 1 :][:limit]), first, ctx.output_budget - _NOTE_BYTES)
    after = first + len(names)
    more = [f"[Go on with offset={after}.]"] if after <= len(entry.names) else []
    return "\n".join([f"{title}:", *names, *more])


def _encoding_of_piece(data: bytes) -> Encoding | None:
    """Return the encoding of part of a file, ignoring a character that the end cuts in two."""
    return file_encoding(data[:-3] + data[-3:].rstrip(bytes(range(128, 256))))


def _decode_piece(data: bytes, encoding: Encoding, start: int) -> str:
    """Decode bytes that were fetched from line `start` on."""
    if start == 1:
        data = data.removeprefix(encoding.bom)
    elif encoding.wide:  # the sandbox cuts after the byte 0x0A, which may not end the character
        data = data[len("\n".encode(encoding.name).partition(b"\n")[2]) :]
    if encoding == Encoding():  # a file that began as ASCII may turn out to be something else
        encoding = _encoding_of_piece(data) or encoding
    return displayable(data.decode(encoding.name, "replace"))
