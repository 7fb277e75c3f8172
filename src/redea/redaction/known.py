"""Finds values that are known to be secret, in their usual spellings, whole or in part."""

import json
import re
from collections.abc import Iterator
from os.path import commonprefix
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from redea.redaction.forms import LOOK_BACK, Hit, Span, Undecided, starts_word
from redea.redaction.shapes import MIN_SECRET_LENGTH, Reach, Secret, is_random

_NEEDLE_BYTES = 8
_MIN_PART_BYTES = 16  # any run of this length holds one of its value's needles
# What comes before a value that stands in a secret's place: an assignment, a flag, a line of .netrc
# or one of .pgpass.
_PLACE = (
    rb"""(?i)(?:(?:pass|pw|secret|token|key|auth|salt|credential)[\w.-]*["'\]]*"""
    rb"""(?:\s*(?:=>|:-|[=:>,]|value[=:])\s*)\\?["']?|password[ \t]+|(?::[^:\s]*){3}:)\Z"""
)


class _Spelling(Struct, frozen=True):
    """One way to write a secret."""

    data: bytes
    secret: Secret
    in_parts: bool


class KnownValues:
    """An index of secrets by needles, which are their first bytes, or pieces all along them."""

    def __init__(self) -> None:
        self._spellings: dict[bytes, _Spelling] = {}
        self.needles: dict[bytes, set[tuple[bytes, int]]] = {}  # each spelling, and where in it
        self._beginnings: set[bytes] = set()  # that are shorter than a needle

    def add(self, secret: Secret, *, in_parts: bool) -> None:
        """Add a secret, or widen its reach. A value keeps the first name that it was given."""
        for text in spellings(secret.value):
            data = encode(text)
            known = self._spellings.get(data, _Spelling(data, secret, False))
            reach = max(secret.reach, known.secret.reach)
            by_parts = known.in_parts or (in_parts and is_random(text))
            self._spellings[data] = _Spelling(data, replace(known.secret, reach=reach), by_parts)
            last = len(data) - _NEEDLE_BYTES if by_parts else 0
            for offset in range(0, last + 1, _NEEDLE_BYTES):
                needle = data[offset : offset + _NEEDLE_BYTES]
                self.needles.setdefault(needle, set()).add((data, offset))
            self._beginnings.update(data[:length] for length in range(1, _NEEDLE_BYTES))

    def find(self, hit: Hit) -> Iterator[Span | Undecided]:
        """Yield the secrets, and the pieces of secrets, that a needle is part of."""
        data, at = hit.data, hit.start
        for value, offset in self.needles[data[at : hit.end]]:
            spelling, first = self._spellings[value], at - offset
            if first >= 0 and data.startswith(value, first):
                if offset == 0:  # its other needles find the same
                    yield from _whole(hit, spelling.secret, first, first + len(value))
                continue
            start = at - _shared_start(value[:offset][::-1], data[max(first, 0) : at][::-1])
            end = at + _shared_start(value[offset:], data[at : first + len(value)])
            piece = data[start:end]
            if not hit.final and end == len(data):
                yield Undecided(start)
            elif spelling.in_parts and len(piece) >= _MIN_PART_BYTES and _is_random_ascii(piece):
                yield Span(start, end, spelling.secret.name)

    def beginning(self, data: bytes) -> Iterator[Undecided]:
        """Yield where the data ends with too little of a secret for its needle to be found."""
        for length in range(1, min(len(data) + 1, _NEEDLE_BYTES)):
            if data[-length:] in self._beginnings:
                yield Undecided(len(data) - length)


def stands_in_place(text: str, start: int, end: int) -> bool:
    """Return whether this part of a text is where a secret is expected, as after `password=`."""
    return _is_in_place(
        encode(text[max(start - LOOK_BACK, 0) : start]), encode(text[end : end + 2])
    )


def spellings(value: str) -> Iterator[str]:
    """Yield each line of a value as it is, and escaped for JSON, a URL, Python and a shell."""
    for line in map(str.strip, value.split("\n")):
        if len(line) >= MIN_SECRET_LENGTH and not re.fullmatch(r"-----[A-Z0-9 ]+-----", line):
            yield line
            yield json.dumps(line, ensure_ascii=False)[1:-1]
            yield json.dumps(line)[1:-1]
            yield quote(encode(line), safe="")
            yield repr(line)[1:-1]
            yield re.sub(r"""[] !"$&'()*,;<>?[\\^`{|}]|^[#~]""", r"\\\g<0>", line)  # printf %q


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _shared_start(one: bytes, other: bytes) -> int:
    return len(commonprefix([one, other]))  # noqa: RUF071 (these are no paths)


def _is_random_ascii(data: bytes) -> bool:
    return data.isascii() and is_random(data.decode())


def _whole(hit: Hit, secret: Secret, start: int, end: int) -> Iterator[Span | Undecided]:
    """Yield a whole value, if its reach covers the place where it stands."""
    before, after = hit.data[max(start - LOOK_BACK, 0) : start], hit.data[end : end + 2]
    if secret.reach is not Reach.ANYWHERE and not hit.final and after in (b"", b"-", b"."):
        yield Undecided(start)
    elif (
        secret.reach is Reach.ANYWHERE
        or _is_in_place(before, after)
        or (secret.reach is Reach.WORD and _is_a_word(before, after))
    ):
        yield Span(start, end, secret.name, secret.hashed)


def _is_in_place(before: bytes, after: bytes) -> bool:
    if before.endswith(b":") and after.startswith(b"@"):  # as in a URL's user:password@host
        return True
    return not re.match(rb"\w|[.-]\w", after) and re.search(_PLACE, before) is not None


def _is_a_word(before: bytes, after: bytes) -> bool:
    joined = re.search(rb"(?:[_/]|\w[.-])\Z", before) or re.match(rb"[\w/]|[.-]\w", after)
    return starts_word(before, len(before)) and not joined
