"""What the benchmarks that are packages share: their Markdown, and their lists of names."""

import argparse
from collections.abc import Callable, Collection, Sequence


def markdown(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows))


def some_of(known: Collection[str]) -> Callable[[str], list[str]]:
    """An argument's type: names with commas between them."""

    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"no {unknown[0]!r}; choose from {', '.join(known)}")
        return names

    return parse


def count(text: str) -> int:
    """An argument's type."""
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
