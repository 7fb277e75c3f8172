"""Handing a script to the shell so that we learn in which folder it ended."""

from __future__ import annotations

import os

PIECE = 30_000  # characters: Linux takes 128 kB in one variable
SYNTAX = frozenset(";&|<>(){}$`\\\n")
# These can change folder or run what does, and `setsid` acts differently in the shell's place.
SPECIAL = ("cd", "pushd", "popd", "source", "eval", "trap", "command", "builtin", "time", "setsid")


def is_simple(script: str) -> bool:
    """One program and its arguments. The shell can become it, which saves a process."""
    program = script.partition(" ")[0]
    plain = program.replace("/", "").replace(".", "").replace("-", "").isalnum()
    return plain and program not in SPECIAL and len(script) < PIECE and SYNTAX.isdisjoint(script)


def words(shell: str, text: str) -> list[str]:
    return [os.path.basename(shell), "-c", "--", text]


def evaluating(preamble: str, report: int) -> str:
    """The preamble puts the script in `_redea`, where `pkill -f` cannot match its own shell."""
    trap = f"trap '{{ command pwd >&{report}; }} 2>/dev/null || :' EXIT"
    return f'{preamble};{trap};eval " $_redea"'  # with the space, it cannot pass for an option


def wrap(script: str, report: int) -> tuple[str, dict[str, str]]:
    """The script travels in the environment."""
    pieces = {f"_REDEA{at}": script[at : at + PIECE] for at in range(0, len(script) + 1, PIECE)}
    preamble = f"_redea={''.join('$' + name for name in pieces)};unset {' '.join(pieces)}"
    return evaluating(preamble, report), pieces
