"""The tree of branches that rewinds make of a session."""

from collections.abc import Sequence

from msgspec import Struct

from redea.session import events as e
from redea.session.ledger import Ledger
from redea.text import one_line


class Branch(Struct):
    """A run of events with no rewind between them."""

    first: int
    last: int
    parent: int | None  # the event from which it grows
    current: bool
    prompts: list[tuple[int, str]]


def branches(events: Sequence[e.Event], ledger: Ledger) -> list[Branch]:
    starts = [(1, None), *ledger.jumps]
    ends = [seq - 1 for seq, _ in ledger.jumps] + [ledger.seq]
    return [
        Branch(
            first,
            last,
            parent,
            last == ledger.seq,
            [(x.seq, x.text) for x in events[first - 1 : last] if isinstance(x, e.UserMessage)],
        )
        for (first, parent), last in zip(starts, ends, strict=True)
    ]


def draw(tree: Sequence[Branch]) -> str:
    """The tree as indented text."""
    lines, stack = [], [(tree[0], 0)]
    while stack:
        branch, depth = stack.pop()
        indent = "  " * min(depth, 20)
        origin = f"└ from event {branch.parent}: " if branch.parent else ""
        lines.append(
            f"{indent}{origin}events {branch.first}-{branch.last}{' (current)' * branch.current}"
        )
        lines += (f"{indent}  {seq:>4} > {one_line(text, 70)}" for seq, text in branch.prompts)
        children = [b for b in tree if b.parent and branch.first <= b.parent <= branch.last]
        stack += ((child, depth + 1) for child in reversed(children))
    return "\n".join(lines)
