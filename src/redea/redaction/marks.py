"""Gives secrets their marks, and tells which secret a mark stands for."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from hashlib import sha256

from msgspec.structs import replace

from redea.redaction.known import encode, spellings
from redea.redaction.shapes import Secret

MARK = r"\[redacted:[\w.:#-]{1,80}\]"
# A mark, a garbled one, or one that `[literal:` asks to keep as plain text.
LIKE_A_MARK = r"\\?\[(?P<literal>literal:)?(?:literal:)*redacted:[\w.:#\\-]{1,100}\]?"
# A secret's origin limits which calls may have its mark turned back into the value. This one is for
# what the sandbox can read or the user typed, which may go into any call.
ANY_ORIGIN = ""

_HASH_DIGITS = 6
# This is stored, so it must be too short to confirm a guess at a weak password. It only has to tell
# apart the few values that share a name.
_FINGERPRINT_DIGITS = 4
_MAX_USABLE = 20_000  # a command can print any number of tokens


class Marks:
    """The marks of one conversation.

    A value that is long and random is marked with its name and a hash. Any other gets a label: its
    name, or `NAME#2` and so on if another value has that. Labels must outlast the process, or a
    resumed session could take one value for another. So `recorded` returns each label's
    fingerprint, and `record` stores a new one. The labels of `reserved` are given out first.
    """

    def __init__(
        self,
        recorded: Callable[[], Mapping[str, str]],
        record: Callable[[str, str], None],
        reserved: Iterable[Secret] = (),
    ) -> None:
        self._recorded, self._record = recorded, record
        self._reserved = {secret.name: fingerprint_of(secret.value) for secret in reserved}
        self._usable: dict[tuple[str, str, str], Secret] = {}  # by origin, name and value

    @classmethod
    def in_memory(cls, reserved: Iterable[Secret] = ()) -> "Marks":
        labels: dict[str, str] = {}
        return cls(lambda: labels, labels.__setitem__, reserved)

    def mark(self, secret: Secret) -> str:
        """Return a secret's mark, and record its label if that is new."""
        if secret.hashed:
            return f"[redacted:{secret.name}:{_hash(secret.value)}]"
        fingerprint, recorded = fingerprint_of(secret.value), self._recorded()
        labels = (f"{secret.name}#{n}" if n > 1 else secret.name for n in itertools.count(1))
        label = next(
            x for x in labels if recorded.get(x, self._reserved.get(x)) in (None, fingerprint)
        )
        if label not in recorded:
            self._record(label, fingerprint)
        return f"[redacted:{label}]"

    def allow(self, secret: Secret, origin: str) -> None:
        """Note where a secret came from, so that its mark can be turned back into its value."""
        for text in spellings(secret.value):
            self._usable[origin, secret.name, text] = replace(secret, value=text)
        while len(self._usable) > _MAX_USABLE:
            del self._usable[next(iter(self._usable))]

    def secret(self, mark: str, origins: Collection[str]) -> Secret | None:
        """Return the secret of these origins that a mark stands for, if there is exactly one."""
        label = mark.removeprefix("[redacted:").removesuffix("]")
        name, _, digest = label.partition(":")
        found = [secret for (origin, *_), secret in self._usable.items() if origin in origins]
        if digest:
            found = [x for x in found if _hash(x.value) == digest]
        else:
            stem, fingerprint = re.sub(r"#\d+$", "", name), self._recorded().get(label)
            found = [x for x in found if x.name == stem and fingerprint_of(x.value) == fingerprint]
        return found[0] if len({secret.value for secret in found}) == 1 else None


def could_be(redacted: str, text: str) -> bool:
    """Return whether a text could have been redacted into this one, whatever secrets were known."""
    first, *rest = re.split(MARK, redacted)
    if not rest or not (text.startswith(first) and text.endswith(rest[-1])):
        return redacted == text
    position, end = len(first), len(text) - len(rest[-1])
    for piece in rest[:-1]:
        if (position := text.find(piece, position + 1, end)) < 0:
            return False
        position += len(piece)
    return position < end and redacted.count("\n") == text.count("\n")


def _hash(value: str) -> str:
    return sha256(encode(value)).hexdigest()[:_HASH_DIGITS]


def fingerprint_of(value: str) -> str:
    """Return a hash of a value that is short enough to store in a log."""
    return _hash(value)[:_FINGERPRINT_DIGITS]
