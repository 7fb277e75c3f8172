"""Unified diffs in bounded time."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher

_MATCHED = 2000  # lines; difflib's time grows with the square, or worse

Stretch = tuple[int, int, int, int]  # lines of the old text, and those that replace them


def unified(old: Sequence[str], new: Sequence[str], context: int, first: int = 1) -> list[str]:
    """The hunks, for lines that are numbered from `first`."""
    groups: list[list[Stretch]] = []
    for stretch in _differences(old, new):
        if groups and stretch[0] - groups[-1][-1][1] <= 2 * context:
            groups[-1].append(stretch)
        else:
            groups.append([stretch])
    lines = []
    for group in groups:
        before, after = min(context, group[0][0]), min(context, len(old) - group[-1][1])
        done = group[0][0] - before
        was = _range(done, group[-1][1] + after, first)
        lines.append(f"@@ -{was} +{_range(group[0][2] - before, group[-1][3] + after, first)} @@")
        for start, end, new_start, new_end in group:
            lines += [f" {line}" for line in old[done:start]]
            lines += [f"-{line}" for line in old[start:end]]
            lines += [f"+{line}" for line in new[new_start:new_end]]
            done = end
        lines += [f" {line}" for line in old[done : done + after]]
    return lines


def shared_ends(old: Sequence[str], new: Sequence[str]) -> tuple[int, int]:
    """How many items at the start, and how many more at the end, are the same."""
    most = min(len(old), len(new))
    head = next((at for at in range(most) if old[at] != new[at]), most)
    tail = next((at for at in range(most - head) if old[~at] != new[~at]), most - head)
    return head, tail


def _differences(old: Sequence[str], new: Sequence[str]) -> Iterator[Stretch]:
    head, tail = shared_ends(old, new)
    end, new_end = len(old) - tail, len(new) - tail
    if max(end, new_end) - head <= _MATCHED:
        for tag, a, b, c, d in SequenceMatcher(
            None, old[head:end], new[head:new_end]
        ).get_opcodes():
            if tag != "equal":
                yield head + a, head + b, head + c, head + d
    elif end == new_end:
        yield from ((at, at + 1, at, at + 1) for at in range(head, end) if old[at] != new[at])
    else:
        yield head, end, head, new_end


def _range(start: int, end: int, first: int) -> str:
    count = end - start
    return f"{start + first}" if count == 1 else f"{start + first - (not count)},{count}"
