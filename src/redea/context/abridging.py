"""Fits the user's messages into a fixed room, in any language.

No rule here knows a word. Short messages stay whole, and a long one keeps its least repetitive
sentences, since what makes a message long is mostly pasted output or code.
"""

import re
from collections import Counter
from collections.abc import Sequence

from redea.session.history import size

_GAP = "[…] "
_SMALLEST_SHARE = 300  # bytes, below which an excerpt says too little
# A sentence, a line, or as much of either as is worth judging by itself.
_PIECE = r"(?s).{1,240}?(?:[.!?\u0964\u061f]\s+|[\u3002\uff01\uff1f\n]\s*|\Z)|.{1,240}\s|.{1,240}"


def oldest_and_newest(texts: Sequence[str], room: int, most: int | None = None) -> list[str]:
    """Return the distinct texts that fit, each counted as at most `most` bytes.

    Those in the middle are dropped, as rules come early and corrections late.
    """
    rest, front, back = list(dict.fromkeys(texts)), list[str](), list[str]()
    while rest:
        side, place = (back, -1) if len(back) <= len(front) else (front, 0)
        room -= min(size(rest[place]), most or room + 1)
        if room < 0:
            break
        side.append(rest.pop(place))
    return front + back[::-1]


def fit_messages(texts: Sequence[str], room: int) -> tuple[list[str], int]:
    """Return the messages as they fit in `room` bytes, and how many were left out altogether.

    The newest, which is likely the present task, may take half. The rest share equally.
    """
    *older, newest = list(dict.fromkeys(reversed(texts)))[::-1]
    newest = _abridged(newest, max(room // 2, room - sum(map(size, older))))
    room -= size(newest)
    kept = oldest_and_newest(older, room, _SMALLEST_SHARE)
    fitted = {}
    for done, text in enumerate(sorted(kept, key=size)):
        fitted[text] = _abridged(text, room // (len(kept) - done))
        room -= size(fitted[text])
    return [*map(fitted.__getitem__, kept), newest], len(older) - len(kept)


def _abridged(text: str, room: int) -> str:
    """Return the text's rarest pieces that fit, in order, with a mark for each gap."""
    if size(text) <= room:
        return text
    # An earlier gap stays one: it is an empty piece, which is never chosen.
    pieces = [p for part in text.split(_GAP) for p in ("", *re.findall(_PIECE, part))][1:]
    words = [set(re.findall(r"\w+", re.sub(r"\b\w*\d\w*", "0", piece))) for piece in pieces]
    counts = Counter(word for found in words for word in found)

    def rarity(index: int) -> float:
        # People say what they want before or after what they paste.
        bonus = 2 if index in (0, len(pieces) - 1) else 1
        return bonus * sum(1 / counts[word] for word in words[index]) / len(words[index])

    chosen, room = set(), room - size(_GAP)
    for index in sorted((i for i, found in enumerate(words) if found), key=rarity, reverse=True):
        if (cost := size(pieces[index]) + size(_GAP)) <= room:
            chosen.add(index)
            room -= cost
    return "".join(
        piece if index in chosen else _GAP if index == 0 or index - 1 in chosen else ""
        for index, piece in enumerate(pieces)
    )
