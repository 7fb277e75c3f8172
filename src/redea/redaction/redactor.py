"""Replaces secrets with marks, in a whole text or in a stream."""

import copy
from collections.abc import Callable, Iterable, Iterator

from ahocorasick_rs import BytesAhoCorasick, Implementation

from redea.redaction.forms import LOOK_BACK, Hit, Span, Undecided, finders
from redea.redaction.known import KnownValues, encode
from redea.redaction.marks import Marks
from redea.redaction.shapes import Secret

Marker = Callable[[Secret], str]  # returns a secret's mark

_MAX_NEEDLES_IN_DFA = 4000  # a DFA is three times as fast, but takes 2 KB for each needle
_CONTEXT = 2 * LOOK_BACK


class Redactor:
    """Hides the secrets that it was given, and any others that have a known form."""

    def __init__(self, secrets: Iterable[Secret] = (), marker: Marker | None = None) -> None:
        self._scanner = _Scanner()
        self._marker = marker or Marks.in_memory().mark
        self.add(secrets)

    def add(self, secrets: Iterable[Secret], *, in_parts: bool = False) -> None:
        """Hide these values too, from now on and in open streams. Very short ones are ignored.

        `in_parts` also hides long pieces of random values. It is only for values that the sandbox
        can read anyway, since a command could find out any other by trying pieces.
        """
        for secret in secrets:
            self._scanner.known.add(secret, in_parts=in_parts)

    def with_marker(self, marker: Marker) -> "Redactor":
        """Return a redactor that shares this one's secrets, and gets its marks from `marker`."""
        other = copy.copy(self)
        other._marker = marker
        return other

    def text(self, text: str) -> str:
        """Return the text with a mark in place of each secret."""
        pieces: list[str] = []
        done = 0
        for start, end, secret in self.find(text):
            pieces += text[done:start], self._marker(secret)
            done = end
        return "".join([*pieces, text[done:]])

    def marks(self, text: str) -> list[tuple[int, int, str]]:
        """Return (start, end, mark) for each secret in the text, in order and without overlaps."""
        return [(start, end, self._marker(secret)) for start, end, secret in self.find(text)]

    def find(self, text: str) -> Iterator[tuple[int, int, Secret]]:
        """Yield (start, end, secret) for each secret in the text, without giving it a mark."""
        data = encode(text)
        spans, _ = self._scanner.scan(data, final=True)
        done = position = 0
        for start, end, secret in _disjoint(data, spans, 0):
            position += len(_decode(data[done:start]))
            yield position, position + len(secret.value), secret
            done, position = end, position + len(secret.value)

    def stream(self) -> "RedactingStream":
        return RedactingStream(self._scanner, self._marker)


class RedactingStream:
    """Redacts a stream as `Redactor.text` would, however it is cut into chunks.

    The exception is a piece of a secret that lacks its beginning. What came of it in earlier chunks
    has been shown by the time that it is recognised.
    """

    def __init__(self, scanner: "_Scanner", marker: Marker) -> None:
        self._scanner, self._marker = scanner, marker
        # The earlier input that is needed as context, and then what is held back.
        self._kept = b"\n" * _CONTEXT
        self._done = _CONTEXT  # how much of that has already been returned

    def feed(self, data: bytes) -> bytes:
        """Return what can be shown so far. Bytes that may begin a secret are held back."""
        return self._advance(self._kept + data, final=False)

    def flush(self) -> bytes:
        return self._advance(self._kept, final=True)

    def _advance(self, data: bytes, *, final: bool) -> bytes:
        spans, undecided = self._scanner.scan(data, final=final, first=LOOK_BACK)
        hold = min((found.start for found in undecided), default=len(data))
        pieces: list[bytes] = []
        done = self._done
        for start, end, secret in _disjoint(data, [x for x in spans if x.start < hold], done):
            pieces += data[done:start], self._marker(secret).encode()
            done = end
        pieces.append(data[done:hold])
        # The lines of a key are only found again from its header.
        waiting: list[Span | Undecided] = [*undecided, *(x for x in spans if x.start >= hold)]
        keep = max(min([hold, *(x.header for x in waiting if x.header is not None)]) - _CONTEXT, 0)
        self._kept, self._done = data[keep:], max(done, hold) - keep
        return b"".join(pieces)


class _Scanner:
    """Searches for the needles of all forms and known values in one pass."""

    def __init__(self) -> None:
        self.known = KnownValues()
        self._automaton: BytesAhoCorasick | None = None
        self._needles: list[bytes] = []

    def scan(
        self, data: bytes, *, final: bool, first: int = 0
    ) -> tuple[list[Span], list[Undecided]]:
        """Return the secrets in the data, and the places where more input may complete one.

        Needles before `first` are ignored, since a cut there can turn `task-` into `sk-`.
        """
        forms = finders()
        if self._automaton is None or len(self._needles) != len(forms) + len(self.known.needles):
            self._needles = [*self.known.needles, *forms]
            few = len(self._needles) <= _MAX_NEEDLES_IN_DFA
            kind = Implementation.DFA if few else Implementation.ContiguousNFA
            self._automaton = BytesAhoCorasick(self._needles, implementation=kind)
        known: list[Span | Undecided] = [] if final else list(self.known.beginning(data))
        by_form: list[Span | Undecided] = []
        for index, start, end in self._automaton.find_matches_as_indexes(data, overlapping=True):
            if start < first:
                continue
            hit = Hit(data, start, end, final)
            if index < len(self.known.needles):
                known += self.known.find(hit)
            else:
                by_form += forms[self._needles[index]](hit)
        found = known + by_form  # where both match the same text, the known name is used
        spans = [span for span in found if isinstance(span, Span)]
        # `token = "ghp_…"` is marked as GitHub's token, which tells the model more.
        ends = {span.end for span in by_form if isinstance(span, Span) and not span.generic}
        spans = [span for span in spans if not (span.generic and span.end in ends)]
        return spans, [place for place in found if isinstance(place, Undecided)]


def _disjoint(data: bytes, spans: list[Span], done: int) -> Iterator[tuple[int, int, Secret]]:
    """Yield the spans after `done` in order. Of two that overlap, the later one is shortened."""
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.end > done:
            start, done = max(span.start, done), span.end
            yield start, done, Secret(span.name, _decode(data[start:done]), hashed=span.hashed)


def _decode(data: bytes) -> str:
    """Undo `encode`. A command's output may be no valid UTF-8, and then bytes are replaced."""
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return data.decode("utf-8", "replace")
