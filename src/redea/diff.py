"""Finds the lines that differ between two texts, and formats them as unified hunks.

`difflib` takes minutes on a long file of similar lines, so this module has its own algorithm. Lines
that occur once on each side anchor the two texts (patience diff), and Myers's algorithm compares
the stretches between the anchors, within a budget. Past the budget, a stretch counts as replaced
whole, which is longer to read but still correct.
"""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import AnyStr, Generic, NamedTuple

_MAX_MYERS_STEPS = 2_000_000  # for one pair of texts

# For each line that is kept, its index in the old and in the new text.
_Matches = list[tuple[int, int]]


class Edit(NamedTuple):
    """Old lines `start:end` become new lines `new_start:new_end`."""

    start: int
    end: int
    new_start: int
    new_end: int


class Hunk(NamedTuple, Generic[AnyStr]):
    """Neighbouring edits, with the unchanged lines around them."""

    header: str  # such as "@@ -1,3 +1,4 @@"
    lines: list[tuple[str, AnyStr]]  # each with its mark: " ", "-" or "+"


def unified(old: Sequence[str], new: Sequence[str], context: int, first: int = 1) -> list[str]:
    """Return the lines of the unified hunks, for texts whose lines are numbered from `first`."""
    found = []
    for hunk in hunks(old, new, context, first):
        found += [hunk.header, *(mark + line for mark, line in hunk.lines)]
    return found


def hunks(
    old: Sequence[AnyStr], new: Sequence[AnyStr], context: int, first: int = 1
) -> Iterator[Hunk[AnyStr]]:
    """Yield the hunks that turn `old` into `new`, with `context` lines around each edit."""
    groups: list[list[Edit]] = []
    for edit in edits(old, new):
        if not groups or edit.start - groups[-1][-1].end > 2 * context:
            groups.append([])
        groups[-1].append(edit)
    for group in groups:
        before, after = min(context, group[0].start), min(context, len(old) - group[-1].end)
        done = group[0].start - before
        old_range = _range(done, group[-1].end + after, first)
        new_range = _range(group[0].new_start - before, group[-1].new_end + after, first)
        lines: list[tuple[str, AnyStr]] = []
        for edit in group:
            lines += ((" ", line) for line in old[done : edit.start])
            lines += (("-", line) for line in old[edit.start : edit.end])
            lines += (("+", line) for line in new[edit.new_start : edit.new_end])
            done = edit.end
        lines += ((" ", line) for line in old[done : done + after])
        yield Hunk(f"@@ -{old_range} +{new_range} @@", lines)


def edits(old: Sequence[AnyStr], new: Sequence[AnyStr]) -> list[Edit]:
    """Return the edits that turn `old` into `new`, in order."""
    found: list[Edit] = []
    budget = _MAX_MYERS_STEPS
    for gap in _gaps(_anchors(old, new), Edit(0, len(old), 0, len(new))):
        start, end, new_start, new_end = gap
        while start < end and new_start < new_end and old[start] == new[new_start]:
            start, new_start = start + 1, new_start + 1
        while start < end and new_start < new_end and old[end - 1] == new[new_end - 1]:
            end, new_end = end - 1, new_end - 1
        pairs, budget = _myers(old[start:end], new[new_start:new_end], budget)
        moved = [(start + x, new_start + y) for x, y in pairs]
        found += _gaps(moved, Edit(start, end, new_start, new_end))
    return found


def is_text(data: bytes) -> bool:
    """Return whether a file's content can be compared line by line."""
    return b"\0" not in data


def lines_of(data: bytes) -> list[bytes]:
    """Split content into lines, which keep their endings. Only a line feed ends one, as in git."""
    *whole, last = data.split(b"\n")
    return [line + b"\n" for line in whole] + ([last] if last else [])


def _range(start: int, end: int, first: int) -> str:
    """Format one side of a hunk's header. An empty range is numbered by the line before it."""
    count = end - start
    return f"{start + first}" if count == 1 else f"{start + first - (not count)},{count}"


def _gaps(pairs: _Matches, span: Edit) -> Iterator[Edit]:
    """Yield the parts of `span` that lie between the matched lines."""
    start, new_start = span.start, span.new_start
    for x, y in [*pairs, (span.end, span.new_end)]:
        if x > start or y > new_start:
            yield Edit(start, x, new_start, y)
        start, new_start = x + 1, y + 1


def _anchors(old: Sequence[AnyStr], new: Sequence[AnyStr]) -> _Matches:
    """Return the longest sequence of lines that occur once in each text, in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: y for y, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    # Patience sorting. Each pile's top is the lowest `y` that ends a sequence of that length.
    tops: list[int] = []
    links: dict[int, tuple[int, int]] = {}  # for each `y`, its `x` and the `y` before it
    for x, line in enumerate(old):
        if (y := places.get(line)) is not None:
            pile = bisect.bisect(tops, y)
            links[y] = (x, tops[pile - 1] if pile else -1)
            tops[pile : pile + 1] = [y]
    pairs, y = [], tops[-1] if tops else -1
    while y >= 0:
        pairs.append((links[y][0], y))
        y = links[y][1]
    return pairs[::-1]


def _myers(old: Sequence[AnyStr], new: Sequence[AnyStr], budget: int) -> tuple[_Matches, int]:
    """Return the lines to keep, and what is left of the budget. None are kept if it runs out."""
    rounds: list[list[int]] = []  # after `d` edits, how far along `old` each diagonal reaches
    while budget > 0 and old and new:
        d, reach = len(rounds), []
        for n in range(d + 1):
            x = first = _start(rounds, d, n)[0]
            y = x - (2 * n - d)
            while x < len(old) and y < len(new) and old[x] == new[y]:
                x, y = x + 1, y + 1
            budget -= 4 + x - first
            reach.append(x)
            if x >= len(old) and y >= len(new):
                return _retrace([*rounds, reach]), budget
        rounds.append(reach)
    return [], budget


def _start(rounds: list[list[int]], d: int, n: int) -> tuple[int, int]:
    """Return where diagonal `n` of round `d` begins, and which earlier diagonal leads there."""
    if not d:
        return 0, 0
    last = rounds[d - 1]
    if n == 0 or (n < d and last[n - 1] < last[n]):
        return last[n], n
    return last[n - 1] + 1, n - 1


def _retrace(rounds: list[list[int]]) -> _Matches:
    """Walk back from the last round, and return the matched lines along the way."""
    pairs: _Matches = []
    n = len(rounds[-1]) - 1
    for d in reversed(range(len(rounds))):
        first, earlier = _start(rounds, d, n)
        pairs += ((x, x - (2 * n - d)) for x in reversed(range(first, rounds[d][n])))
        n = earlier
    return pairs[::-1]
