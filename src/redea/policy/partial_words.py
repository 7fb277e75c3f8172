"""Shell words that are only partly known before the command runs, such as `src/$NAME.py`.

Such a word is a string in which a control character stands for each unknown part. Matching one
against a pattern can therefore give MAYBE.
"""

import posixpath
import re
from enum import IntEnum
from fnmatch import fnmatchcase

ANY = "\x01"  # any text, within this one word
MANY = "\x02"  # any text, which may vanish or become several words
GLOB = "\x03"  # part of a file's name
_UNKNOWN = re.compile("[\x01-\x03]")


class Match(IntEnum):
    """The result of a match. It is ordered, so `min` means "and" and `max` means "or"."""

    NO = 0
    MAYBE = 1
    YES = 2


def is_known(word: str) -> bool:
    return _UNKNOWN.search(word) is None


def known_ends(word: str) -> tuple[str, str]:
    """Return the text that the word certainly begins with, and that it certainly ends with."""
    pieces = _UNKNOWN.split(word)
    return pieces[0], pieces[-1]


def printable(word: str) -> str:
    """Return the word with visible characters in place of its unknown parts."""
    return _UNKNOWN.sub("…", word.replace(GLOB, "*"))


def with_home(path: str) -> str:
    return posixpath.expanduser(path) if path == "~" or path.startswith("~/") else path


def fits(word: str, pattern: str) -> Match:
    """Match a word against a rule's pattern, in which only `*` and `?` are special."""
    if is_known(word):
        return Match.YES if fnmatchcase(word, pattern.replace("[", "[[]")) else Match.NO
    if MANY in word:
        return Match.MAYBE
    (head, tail), (first, last) = known_ends(word), known_ends(re.sub(r"[*?]", ANY, pattern))
    begins = first.startswith(head) or (first != pattern and head.startswith(first))
    finishes = last.endswith(tail) or (last != pattern and tail.endswith(last))
    return Match.MAYBE if begins and finishes else Match.NO
