"""Decodes a file for the model, and encodes it again so that untouched bytes stay as they were.

The model sees only valid Unicode with LF line endings. The file keeps its encoding, its byte order
mark, its own line endings, and any bytes that do not decode.
"""

import codecs
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct

from redea.files import encoding_of
from redea.tools.contract import Refused

SAMPLE_BYTES = 8192  # how much of a file's start is looked at to tell whether it is binary
# These codecs drop a byte order mark and write one of their own, which may be the other one. Each
# is replaced by the codec for the file's byte order.
_BOMS = {
    "utf-8-sig": {codecs.BOM_UTF8: "utf-8"},
    "utf-16": {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"},
    "utf-32": {codecs.BOM_UTF32_LE: "utf-32-le", codecs.BOM_UTF32_BE: "utf-32-be"},
}
_UNDECODED = "[\ud800-\udfff]"  # bytes that do not decode are carried as lone surrogates


class Encoding(Struct, frozen=True):
    """A codec's name, and the byte order mark that the file begins with."""

    name: str = "utf-8"
    bom: bytes = b""

    @property
    def guessed(self) -> bool:
        """Whether the bytes may be in another encoding. Legacy ones are hard to tell apart."""
        return not self.name.startswith("utf")

    @property
    def wide(self) -> bool:
        return self.name.startswith(("utf-16", "utf-32"))

    @property
    def errors(self) -> str:
        """The error handler with which bytes that do not decode survive a round trip."""
        return "surrogatepass" if self.wide else "surrogateescape"


class Document(Struct, frozen=True, dict=True):
    """A text file's content, both as it is stored (`raw`) and as the model sees it (`text`)."""

    raw: str = ""  # with the file's own line endings and undecoded bytes
    encoding: Encoding = Encoding()

    @cached_property
    def newline(self) -> str:
        """The line ending that the file mostly uses."""
        feeds = self.raw.count("\n")
        if not feeds:
            return "\r" if "\r" in self.raw else "\n"
        return "\r\n" if self.raw.count("\r\n") * 2 > feeds else "\n"

    @cached_property
    def text(self) -> str:
        """The content that the model sees and matches against: valid Unicode with LF endings."""
        return displayable(self.raw.replace("\r", "\n") if self.newline == "\r" else self.raw)

    def spliced(self, changes: list[tuple[int, int, str]]) -> str:
        """Return `raw` with changes made. Each is (start, end, new text), in order.

        The offsets are those of `text`.
        """
        pieces: list[str] = []
        done = 0
        offsets = self._raw_offsets([edge for change in changes for edge in change[:2]])
        for (_, _, new), start, end in zip(changes, offsets[::2], offsets[1::2], strict=True):
            replacement = _in_file_style(self.raw[start:end], new, self._newline_at(start))
            pieces += self.raw[done:start], replacement
            done = end
        return "".join([*pieces, self.raw[done:]])

    def rewritten(self, text: str) -> bytes:
        """Return the file's bytes with `text` as its whole content.

        The model is never shown a CRLF, so if `text` has one it is deliberate and nothing is
        converted.
        """
        if self.encoding.bom:
            text = text.removeprefix("\ufeff")
        return self.encode(text if "\r\n" in text else _in_file_style(self.raw, text, self.newline))

    def encode(self, raw: str) -> bytes:
        """Return `raw` in the file's encoding. Raises Refused for a character that it lacks."""
        try:
            return self.encoding.bom + raw.encode(self.encoding.name, self.encoding.errors)
        except UnicodeEncodeError as error:
            raise Refused(
                f"The file's encoding, {self.encoding.name}, has no {raw[error.start]!r}. "
                "Use other characters, or first convert the file to UTF-8 with iconv."
            ) from None

    def places(self, offsets: Sequence[int]) -> str:
        """Name the places at these offsets of `text`, as in "lines 3, 8"."""
        numbers = dict.fromkeys(self.text.count("\n", 0, offset) + 1 for offset in offsets)
        return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"

    def _raw_offsets(self, offsets: list[int]) -> list[int]:
        """Convert ascending offsets in `text` to offsets in `raw`, where a CRLF counts twice."""
        found, dropped = [], 0
        pair = self.raw.find("\r\n")
        for offset in offsets:
            while 0 <= pair < offset + dropped:
                dropped += 1
                pair = self.raw.find("\r\n", pair + 2)
            found.append(offset + dropped)
        return found

    def _newline_at(self, offset: int) -> str:
        feed = self.raw.find("\n", offset, offset + SAMPLE_BYTES)
        if feed < 0:
            return self.newline
        return "\r\n" if self.raw[feed - 1 : feed] == "\r" else "\n"


def normalized(text: str) -> str:
    """Return the text with LF for CRLF, and U+FFFD for each undecoded byte."""
    text = text.replace("\r\n", "\n")
    return text if text.isascii() else re.sub(_UNDECODED, "\ufffd", text)


def displayable(text: str) -> str:
    """Return the text as `normalized` does, with U+FFFD for NUL as well."""
    return normalized(text).replace("\0", "\ufffd")


def split_lines(text: str) -> list[str]:
    """Split at LF alone, as compilers and grep do and `str.splitlines` does not."""
    return text.removesuffix("\n").split("\n") if text else []


def document_of(data: bytes) -> Document | None:
    """Decode a file's bytes. Returns None if the file is binary."""
    if (encoding := file_encoding(data)) is None:
        return None
    try:
        raw = data.removeprefix(encoding.bom).decode(encoding.name, encoding.errors)
    except UnicodeError:
        return None
    return Document(raw, encoding)


def file_encoding(data: bytes) -> Encoding | None:
    """Return the encoding in which to read a file and write it back, or None if it is binary."""
    name = encoding_of(data) if data else None
    if name is None:
        return None if _is_binary(data[:SAMPLE_BYTES]) else Encoding()
    for bom, ordered in _BOMS.get(name, {}).items():
        if data.startswith(bom):
            return Encoding(ordered, bom)
    found = Encoding(name)
    # An ASCII file has no encoding to keep, so what is added to it is written as UTF-8.
    return Encoding() if data.isascii() and not found.wide else found


def _is_binary(head: bytes) -> bool:
    """Tell binary data from text with control characters, such as a coloured log.

    A log may hold a NUL or two. Binary data has many, or other control bytes as well.
    """
    controls = re.search(rb"[\x01-\x06\x0e-\x1a]", head) is not None
    return b"\0" in head and (head.count(0) * 20 > len(head) or controls)


def _in_file_style(before: str, new: str, newline: str) -> str:
    """Return `new`, which replaces `before`, with the file's line endings and undecoded bytes.

    A line that `before` also has keeps its exact form.
    """
    if "\r" not in before and "\ufffd" not in new:
        return new.replace("\n", newline)
    undecoded = re.findall(f"{_UNDECODED}|[\0\ufffd]", before)
    if undecoded and len(undecoded) == new.count("\ufffd"):
        in_order = iter(undecoded)
        new = re.sub("\ufffd", lambda _: next(in_order), new)
    forms: defaultdict[str, deque[str]] = defaultdict(deque)
    for line in lines_with_ends(before):
        forms[displayable(line)].append(line)
    return "".join(
        same.popleft() if (same := forms.get(displayable(line))) else line.replace("\n", newline)
        for line in lines_with_ends(new)
    )


def lines_with_ends(text: str) -> list[str]:
    """Split into lines that keep their endings."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)
