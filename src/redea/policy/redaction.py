"""Replaces secrets with marks such as `[redacted:API_KEY]`.

Within one redactor a mark stands for one value, so that an edit can put the value back. No mark
covers a line break, so line numbers hold.
"""

import re
from collections.abc import Iterator, Mapping
from hashlib import sha256

from redea.policy.secrets import SHORTEST
from redea.policy.shapes import LONGEST_PREFIX, Span, Undecided, find_shapes

MARK = r"\[redacted(?::[\w.:#-]{1,80})?\]"
_MARGIN = 16  # where kept text was cut, `task-` may have become `sk-`, so nothing there counts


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
