"""Redacted lines from anywhere in a file of any size."""

from msgspec import Struct

from redea.policy.shapes import LONGEST_KEY, LONGEST_TOKEN
from redea.sandbox.contract import PathInfo
from redea.tools.contract import Context
from redea.tools.files.text import SNIFFED, Encoding, decode, legible, sniff, split_lines

WHOLE = 2 << 20  # a larger file is fetched a piece at a time
_LOOK_BACK = (400, 100, 25, 0)  # lines; fewer are tried where they are too long to fetch


class Excerpt(Struct, frozen=True):
    lines: list[str]
    total: int | None  # the number of lines in the file, if its end was seen
    encoding: Encoding


async def excerpt(ctx: Context, entry: PathInfo, first: int, size: int) -> Excerpt | None:
    """Lines from `first` on: more than `size` bytes, unless the file ends. None if it is binary."""
    if entry.data is not None:
        if (document := decode(entry.data)) is None:
            return None
        lines = split_lines(ctx.redactor.text(document.text))
        return Excerpt(lines[first - 1 :], len(lines), document.encoding)
    if (encoding := _sniff_cut(await ctx.sandbox.lines(entry.path, 1, SNIFFED))) is None:
        return None
    # Only the lines before them can tell that these are the middle of a private key.
    for start in dict.fromkeys(max(1, first - back) for back in _LOOK_BACK):
        limit = 4 * (LONGEST_KEY + size + LONGEST_TOKEN)
        data = await ctx.sandbox.lines(entry.path, start, limit)
        text, ended = ctx.redactor.text(_piece(data, encoding, start)), len(data) < limit
        # A secret that the limit cut in two would not be recognised.
        lines = split_lines(text if ended else text[:-LONGEST_TOKEN])
        wanted = lines[first - start :]
        if ended or sum(map(len, wanted)) + len(wanted) > size:
            break
    known = ended and (bool(lines) or start == 1)
    if not ended and len(wanted) > 1:
        wanted.pop()
    return Excerpt(wanted, start - 1 + len(lines) if known else None, encoding)


def _sniff_cut(data: bytes) -> Encoding | None:
    """Half a character at the end must not count against UTF-8."""
    return sniff(data[:-3] + data[-3:].rstrip(bytes(range(128, 256))))


def _piece(data: bytes, encoding: Encoding, start: int) -> str:
    if start == 1:
        data = data.removeprefix(encoding.bom)
    elif encoding.wide:  # the sandbox cuts after the byte 0x0A, which may not end the character
        data = data[len("\n".encode(encoding.name).partition(b"\n")[2]) :]
    if encoding == Encoding():  # a file that began as ASCII may turn out to be something else
        encoding = _sniff_cut(data) or encoding
    return legible(data.decode(encoding.name, "replace"))
