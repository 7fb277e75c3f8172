"""Replaces secrets with marks such as `[redacted:API_KEY]`, in a whole text or in a stream.

A secret is either a value that the redactor was given, or is recognised by its form: a vendor's
token or a private key. Such a form has a public prefix and a secret body. Only the body is hidden,
so a stream need not hold back text just because a prefix might be starting.

Within one redactor a mark stands for one value, so that an edit can put the value back. No mark
covers a line break, so line numbers stay right.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from hashlib import sha256

from msgspec import Struct

from redea.policy.secrets import MIN_SECRET_LENGTH

MARK = r"\[redacted(?::[\w.:#-]{1,80})?\]"
_MARGIN = 16  # matches this near a buffer's start are ignored: a cut can turn `task-` into `sk-`

_MAX_PREFIX_BYTES = 48
MAX_TOKEN_BYTES = 8200
MAX_KEY_BYTES = 32_768
_MAX_KEY_LINE_GAP = (
    256  # between a key's lines: room for line numbers, paths and the headers of a PGP key
)

_WORD = rb"[\w-]"
_PLAIN = rb"[A-Za-z0-9]"
# Each has a label, its prefixes, and a pattern for the body.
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
# A body follows or may still arrive, and the prefix is not the end of a word such as `task-`.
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


class _Secret(Struct, frozen=True):
    """The position of a secret in the data."""

    start: int
    end: int
    label: str
    context: int  # where the text begins that shows this to be a secret
    named: bool = False  # it is a given value, and was not recognised by its form


class _Undecided(Struct, frozen=True):
    """A secret may begin at `start`. Deciding takes more input, and the text from `context` on."""

    start: int
    context: int


class Redactor:
    """Hides the given secrets, by name, and any others that have a known form."""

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
        """Return the text with a mark in place of each secret."""
        pieces: list[str] = []
        done = 0
        for start, end, mark in self.marks(text):
            pieces += text[done:start], mark
            done = end
        return "".join([*pieces, text[done:]])

    def marks(self, text: str) -> list[tuple[int, int, str]]:
        """Return (start, end, mark) for each secret in the text, in order and without overlaps."""
        data = text.encode("utf-8", "surrogatepass")
        spans = [
            span for span in _find(data, self._labels, final=True) if isinstance(span, _Secret)
        ]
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

    def stream(self) -> "RedactingStream":
        return RedactingStream(self._labels)


class RedactingStream:
    """Redacts a stream, with the same result as `Redactor.text` however it is cut into chunks."""

    def __init__(self, labels: Mapping[bytes, str]) -> None:
        self._labels = labels
        # A margin, then the earlier input that is needed as context, then what is held back.
        self._kept = b"\n" * _MARGIN
        self._done = _MARGIN  # how much of that has already been returned

    def feed(self, data: bytes) -> bytes:
        """Return what can be shown so far. Bytes that may begin a secret are held back."""
        return self._advance(self._kept + data, final=False)

    def flush(self) -> bytes:
        return self._advance(self._kept, final=True)

    def _advance(self, data: bytes, *, final: bool) -> bytes:
        hold, keep, spans = len(data), len(data) - _MAX_PREFIX_BYTES, []
        for found in _find(data, self._labels, final=final):
            if isinstance(found, _Undecided):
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


def _find(
    data: bytes, labels: Mapping[bytes, str], *, final: bool
) -> Iterator[_Secret | _Undecided]:
    """Yield the secrets in the data. `final` says that no more input will follow."""
    yield from _find_by_form(data, final=final)
    for secret, label in labels.items():
        start = data.find(secret)
        while start >= 0:
            yield _Secret(start, start + len(secret), label, start, named=True)
            start = data.find(secret, start + 1)
        if not final and (start := _beginning(data, secret)) >= 0:
            yield _Undecided(start, start)


def _beginning(data: bytes, secret: bytes) -> int:
    """Return the offset of a start of the secret that the data ends with, or -1."""
    start = data.find(secret[0], max(0, len(data) - len(secret) + 1))
    while start >= 0 and not secret.startswith(data[start:]):
        start = data.find(secret[0], start + 1)
    return start


def _in_order(spans: list[_Secret]) -> list[_Secret]:
    return sorted(spans, key=lambda span: (span.start, -span.end, not span.named))


def _mark(data: bytes, span: _Secret) -> str:
    if span.named:  # it may be a short password, which a fingerprint would give away
        return f"[redacted:{span.label}]"
    return f"[redacted:{span.label}:{sha256(data[span.start : span.end]).hexdigest()[:6]}]"


def _length(data: bytes) -> int:
    return len(data.decode("utf-8", "surrogatepass"))


def _forms(value: str) -> Iterator[bytes]:
    """Yield each line of a value as it is, escaped for a JSON string, and escaped for a URL."""
    for line in value.encode("utf-8", "surrogatepass").splitlines():
        line = line.strip()
        if len(line) >= MIN_SECRET_LENGTH and not re.fullmatch(rb"-----[A-Z0-9 ]+-----", line):
            yield line
            yield re.sub(rb'["\\]', rb"\\\g<0>", line)
            yield re.sub(rb"[^\w.~-]", lambda byte: b"%%%02X" % byte[0][0], line)


def _find_by_form(data: bytes, *, final: bool) -> Iterator[_Secret | _Undecided]:
    # Most prompts hold no word as long as a token, and then the scanners are never compiled.
    if not final or len(data) > 4096 or _compiled(rb"[\w.-]{16}").search(data):
        yield from _tokens(data, final)
    if b"-" in data and b"PRIVATE KEY" in data:
        for header in _compiled(_KEY_HEADER).finditer(data):
            yield from _private_key(data, header, final)


@cache
def _scanners() -> list[tuple[bytes, bytes, list[tuple[str, bytes]]]]:
    """Return the patterns that find tokens' prefixes, grouped by an uncommon byte in the prefix.

    `re` is many times faster when a pattern starts with a fixed byte. So each pattern starts at
    that byte, and looks behind and ahead for the rest of its prefixes.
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
        scanners.append((pivot, source, [shape[2:] for shape in shapes]))
    return scanners


def _tokens(data: bytes, final: bool) -> Iterator[_Secret | _Undecided]:
    growing = len(data) + 1 if final else _trailing(data, _TOKEN_BYTES, MAX_TOKEN_BYTES)
    for pivot, scanner, shapes in _scanners():
        for prefix in _compiled(scanner).finditer(data) if pivot in data else ():
            choice = prefix.lastindex or 1
            start = prefix.end(choice)
            if start >= growing:
                yield _Undecided(start, start - _MAX_PREFIX_BYTES)
                break
            label, body = shapes[choice - 1]
            if found := _compiled(body).match(data, start):
                yield _Secret(start, found.end(), label, start - _MAX_PREFIX_BYTES)


def _private_key(
    data: bytes, header: re.Match[bytes], final: bool
) -> Iterator[_Secret | _Undecided]:
    """Yield each line of a key as a secret of its own, so that the text between them stays."""
    limit = header.end() + MAX_KEY_BYTES
    position = header.end()
    spans: list[_Secret] = []
    while (line := _compiled(_KEY_LINE).search(data, position, limit)) and (
        line.start() - position <= _MAX_KEY_LINE_GAP
    ):
        if line[1] is None:
            last = spans and _compiled(_KEY_LAST_LINE).search(data, position, line.start())
            yield from spans
            if last:
                yield _Secret(*last.span(1), "private-key", header.start())
            return
        spans.append(_Secret(*line.span(), "private-key", header.start()))
        position = line.end()
    if final or len(data) >= min(limit, position + _MAX_KEY_LINE_GAP + 32):
        yield from spans
    else:
        first = spans[0].start if spans else _trailing(data, _BASE64_BYTES, 32)
        yield _Undecided(first, header.start())


def _trailing(data: bytes, alphabet: bytes, longest: int) -> int:
    """Return the offset of the run of `alphabet` bytes with which the data ends."""
    tail = data[-longest:]
    return len(data) - len(tail) + len(tail.rstrip(alphabet))
