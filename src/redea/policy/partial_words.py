"""Words of which only a part is known before the shell runs.

Such a word is a string with control characters standing for what is unknown.
"""

import posixpath
import re
from enum import IntEnum
from fnmatch import fnmatchcase

ANY = "\x01"  # any text, within this one word
MANY = "\x02"  # any text, which may vanish or become several words
GLOB = "\x03"  # part of a file's name
_WILD = re.compile("[\x01-\x03]")


class Match(IntEnum):
    NO = 0
    MAYBE = 1
    YES = 2


def known(word: str) -> bool:
    return _WILD.search(word) is None


def ends(word: str) -> tuple[str, str]:
    """What the word is sure to begin and to end with."""
    pieces = _WILD.split(word)
    return pieces[0], pieces[-1]


def readable(word: str) -> str:
    return _WILD.sub("…", word.replace(GLOB, "*"))


def with_home(path: str) -> str:
    return posixpath.expanduser(path) if path == "~" or path.startswith("~/") else path


def fits(word: str, pattern: str) -> Match:
    """Whether a word fits a rule's pattern, in which only `*` and `?` are special."""
    if known(word):
        return Match.YES if fnmatchcase(word, pattern.replace("[", "[[]")) else Match.NO
    if MANY in word:
        return Match.MAYBE
    (head, tail), (first, last) = ends(word), ends(re.sub(r"[*?]", ANY, pattern))
    begins = first.startswith(head) or (first != pattern and head.startswith(first))
    finishes = last.endswith(tail) or (last != pattern and tail.endswith(last))
    return Match.MAYBE if begins and finishes else Match.NO
