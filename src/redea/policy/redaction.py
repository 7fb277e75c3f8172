"""Replaces secrets with marks such as `[redacted:API_KEY]`.

Within one redactor a mark stands for one value, so that an edit can put the value back. No mark
covers a line break, so line numbers hold.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from hashlib import sha256

from msgspec import Struct

from redea.policy.secrets import SHORTEST

MARK = r"\[redacted(?::[\w.:#-]{1,80})?\]"
_MARGIN = 16  # where kept text was cut, `task-` may have become `sk-`, so nothing there counts

LONGEST_PREFIX = 48
LONGEST_TOKEN = 8200
LONGEST_KEY = 32_768
_GAP = 256  # between a key's lines: room for line numbers, paths and the headers of a PGP key

_WORD = rb"[\w-]"
_PLAIN = rb"[A-Za-z0-9]"
_TOKENS: tuple[tuple[str, bytes, bytes], ...] = (
    ("api-key", b"sk-ant- sk-proj- sk-svcacct- sk-admin- sk-or-", _WORD + b"{20,512}"),
    ("api-key", b"sk- xai- gsk_ pplx-", _PLAIN + b"{32,512}"),
    ("github-token", b"ghp_ gho_ ghu_ ghs_ ghr_", _PLAIN + b"{30,512}"),
    ("github-token", b"github_pat_", rb"\w{30,512}"),
    ("gitlab-token", b"glpat-", rb"[\w.-]{20,512}"),
    ("slack-token", b"xoxb- xoxp- xoxa- xoxs- xapp-", rb"\d" + _WORD + b"{16,512}"),
    ("stripe-key", b"k_live_ k_test_ whsec_", _PLAIN + b"{24,512}"),
    ("huggingface-token", b"hf_", _PLAIN + b"{34,64}"),
    ("npm-token", b"npm_", _PLAIN + b"{36,64}"),
    ("pypi-token", b"pypi-", b"Ag" + _WORD + b"{48,2048}"),
    ("aws-key", b"AKIA ASIA", rb"[A-Z0-9]{16}(?![A-Za-z0-9])"),
    ("google-key", b"AIza", _WORD + rb"{35}(?![\w-])"),
    ("jwt", b".eyJ", _WORD + rb"{8,7000}+\." + _WORD + b"{16,1024}"),
)
# Enough follows for a body, or may yet; and this is not the end of a word such as `task-`.
_PLAUSIBLE = rb"(?=[\w.-]{16}|[\w.-]*\Z)(?<![aeiou]sk-)(?<![aeiou]sk-or-)(?<![aeiou]sk-admin-)"
_TOKEN_BYTES = bytes(byte for byte in range(128) if chr(byte).isalnum() or chr(byte) in "_.-")
_BASE64_BYTES = bytes(byte for byte in range(128) if chr(byte).isalnum() or chr(byte) in "+/=")

_KEY_HEADER = rb"-----BEGIN [A-Z0-9 ]{0,12}PRIVATE KEY(?: BLOCK)?-----"
# The `n` of an escaped line break is not part of the line that follows it.
_KEY_LINE = rb"-----(?:END|BEGIN)|(?<!\\)([A-Za-z0-9+/]{32,}+={0,2})"
_KEY_LAST_LINE = (
    rb"(?:(?<=\\n)|(?<![\\A-Za-z0-9+/]))([A-Za-z0-9+/]{2,31}+={0,2})"
    rb"""["',+ ]*+(?:\r?\n|\\[rn](?:.{0,12}\n)?)(?:=\S{4}\s+)?[^\n]*\Z"""
)

_compiled = cache(re.compile)


class Span(Struct, frozen=True):
    start: int
    end: int
    label: str
    context: int  # where the text begins that shows this to be a secret
    named: bool = False


class Undecided(Struct, frozen=True):
    """More input may reveal a secret from `start` on. Telling needs the text from `context` on."""

    start: int
    context: int


class Redactor:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._labels: dict[bytes, str] = {}
        self._uses: dict[str, int] = {}
        self.add(secrets)

    def add(self, secrets: Mapping[str, str]) -> None:
        """Hide these values too, from now on and in open streams. Very short ones are ignored."""
        for name, value in secrets.items():
            stem = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:64] or "secret"
            for form in _forms(value):
                if form not in self._labels:
                    count = self._uses[stem] = self._uses.get(stem, 0) + 1
                    self._labels[form] = stem if count == 1 else f"{stem}#{count}"

    def text(self, text: str) -> str:
        pieces: list[str] = []
        done = 0
        for start, end, mark in self.marks(text):
            pieces += text[done:start], mark
            done = end
        return "".join([*pieces, text[done:]])

    def marks(self, text: str) -> list[tuple[int, int, str]]:
        """The stretches of the text that are secret, in order and apart, each with its mark."""
        data = text.encode("utf-8", "surrogatepass")
        spans = [span for span in _find(data, self._labels, final=True) if isinstance(span, Span)]
        found: list[tuple[int, int, str]] = []
        done = characters = 0
        for span in _in_order(spans):
            if span.end <= done:
                continue
            if span.start >= done:
                characters += _length(data[done : span.start])
                found.append((characters, characters, _mark(data, span)))
            characters += _length(data[max(span.start, done) : span.end])
            found[-1] = (found[-1][0], characters, found[-1][2])
            done = span.end
        return found

    def stream(self) -> "Stream":
        return Stream(self._labels)


class Stream:
    """Gives the same result as `Redactor.text`, however the input is cut into chunks."""

    def __init__(self, labels: Mapping[bytes, str]) -> None:
        self._labels = labels
        # What is held back, after as much earlier input as judging it needs, after a margin.
        self._kept = b"\n" * _MARGIN
        self._done = _MARGIN  # how much of that was already given out

    def feed(self, data: bytes) -> bytes:
        return self._advance(self._kept + data, final=False)

    def flush(self) -> bytes:
        return self._advance(self._kept, final=True)

    def _advance(self, data: bytes, *, final: bool) -> bytes:
        hold, keep, spans = len(data), len(data) - LONGEST_PREFIX, []
        for found in _find(data, self._labels, final=final):
            if isinstance(found, Undecided):
                hold, keep = min(hold, found.start), min(keep, found.context)
            elif found.start >= _MARGIN:
                spans.append(found)
        pieces: list[bytes] = []
        done = self._done
        for span in _in_order(spans):
            if span.start >= hold:
                break
            if span.start >= done:
                pieces += data[done : span.start], _mark(data, span).encode()
            done = max(done, span.end)
        pieces.append(data[done:hold])
        # A key that is complete must be found again if an unsettled secret holds back part of it.
        keep = min([keep, *(span.context for span in spans if span.start >= hold)])
        keep = max(0, keep - _MARGIN)
        self._kept, self._done = data[keep:], max(done, hold) - keep
        return b"".join(pieces)


def _find(data: bytes, labels: Mapping[bytes, str], *, final: bool) -> Iterator[Span | Undecided]:
    yield from find_shapes(data, final=final)
    for secret, label in labels.items():
        start = data.find(secret)
        while start >= 0:
            yield Span(start, start + len(secret), label, start, named=True)
            start = data.find(secret, start + 1)
        if not final and (start := _beginning(data, secret)) >= 0:
            yield Undecided(start, start)


def _beginning(data: bytes, secret: bytes) -> int:
    """Where the data ends with the first part of the secret, or -1."""
    start = data.find(secret[0], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[0], start + 1)
    return start


def _in_order(spans: list[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: (span.start, -span.end, not span.named))


def _mark(data: bytes, span: Span) -> str:
    if span.named:  # it may be a short password, which a fingerprint would give away
        return f"[redacted:{span.label}]"
    return f"[redacted:{span.label}:{sha256(data[span.start : span.end]).hexdigest()[:6]}]"


def _length(data: bytes) -> int:
    return len(data.decode("utf-8", "surrogatepass"))


def _forms(value: str) -> Iterator[bytes]:
    """Each line of a value: as it is, as inside a JSON string, and as inside a URL."""
    for line in value.encode("utf-8", "surrogatepass").splitlines():
        line = line.strip()
        if len(line) >= SHORTEST and not re.fullmatch(rb"-----[A-Z0-9 ]+-----", line):
            yield line
            yield re.sub(rb'["\\]', rb"\\\g<0>", line)
            yield re.sub(rb"[^\w.~-]", lambda byte: b"%%%02X" % byte[0][0], line)


def find_shapes(data: bytes, *, final: bool) -> Iterator[Span | Undecided]:
    # Most prompts hold no word as long as a token, and then the scanners are never compiled.
    if not final or len(data) > 4096 or _compiled(rb"[\w.-]{16}").search(data):
        yield from _tokens(data, final)
    if b"-" in data and b"PRIVATE KEY" in data:
        for header in _compiled(_KEY_HEADER).finditer(data):
            yield from _key(data, header, final)


@cache
def _scanners() -> list[tuple[bytes, re.Pattern[bytes], list[tuple[str, bytes]]]]:
    """One pattern for each of a few uncommon bytes, of which every prefix has one.

    `re` runs through text many times faster when a pattern starts with a fixed byte, so each
    starts in the middle of its prefixes and looks behind for the rest.
    """
    by_pivot: dict[bytes, list[tuple[bytes, bytes, str, bytes]]] = {}
    for label, prefixes, body in _TOKENS:
        for prefix in prefixes.split():
            cut = max(map(prefix.rfind, b"_-IJ")) + 1
            shape = (prefix[:cut], prefix[cut:], label, body)
            by_pivot.setdefault(prefix[cut - 1 : cut], []).append(shape)
    scanners = []
    for pivot, shapes in by_pivot.items():
        previous = re.escape(bytes(head[-2] for head, *_ in shapes))
        choices = b"|".join(b"(?<=%s)(?=(%s))" % (re.escape(s[0]), s[1]) for s in shapes)
        source = rb"%s(?<=[%s].)%s(?:%s)" % (pivot, previous, _PLAUSIBLE, choices)
        scanners.append((pivot, re.compile(source), [shape[2:] for shape in shapes]))
    return scanners


def _tokens(data: bytes, final: bool) -> Iterator[Span | Undecided]:
    growing = len(data) + 1 if final else _trailing(data, _TOKEN_BYTES, LONGEST_TOKEN)
    for pivot, scanner, shapes in _scanners():
        for prefix in scanner.finditer(data) if pivot in data else ():
            choice = prefix.lastindex or 1
            start = prefix.end(choice)
            if start >= growing:
                yield Undecided(start, start - LONGEST_PREFIX)
                break
            label, body = shapes[choice - 1]
            if found := _compiled(body).match(data, start):
                yield Span(start, found.end(), label, start - LONGEST_PREFIX)


def _key(data: bytes, header: re.Match[bytes], final: bool) -> Iterator[Span | Undecided]:
    """A key's lines one by one, so that the text around them, line breaks included, stays."""
    limit = header.end() + LONGEST_KEY
    position = header.end()
    spans: list[Span] = []
    while (line := _compiled(_KEY_LINE).search(data, position, limit)) and (
        line.start() - position <= _GAP
    ):
        if line[1] is None:
            last = spans and _compiled(_KEY_LAST_LINE).search(data, position, line.start())
            yield from spans
            if last:
                yield Span(*last.span(1), "private-key", header.start())
            return
        spans.append(Span(*line.span(), "private-key", header.start()))
        position = line.end()
    if final or len(data) >= min(limit, position + _GAP + 32):
        yield from spans
    else:
        first = spans[0].start if spans else _trailing(data, _BASE64_BYTES, 32)
        yield Undecided(first, header.start())


def _trailing(data: bytes, alphabet: bytes, longest: int) -> int:
    """Where the run of these bytes that ends the data begins."""
    tail = data[-longest:]
    return len(data) - len(tail) + len(tail.rstrip(alphabet))
