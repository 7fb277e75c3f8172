"""A bash that starts between commands and waits for the next one, which saves that one 2 ms.

It serves one command. It exists only while no job does, so nothing in the box can see or change
it, and a command that it might run differently from a new shell gets a new shell.
"""

from __future__ import annotations

import os

from redea.sandbox.stub.script import evaluating

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

GATE = 188
LONGEST = 2048  # bash reads a pipe byte by byte, and this much is written whole


def waiting(names: list[str], report: int) -> str:
    """The script of a shell that reads the values of these exported variables, and its own."""
    reads = "".join(f"IFS= read -rd '' -u{GATE} {name} || exit;" for name in [*names, "_redea"])
    return evaluating(f"{reads}exec {GATE}<&-;SECONDS=0", report)


def terms(command: dict[str, Any]) -> object:
    """What a shell is started with. The folder must be entered, and may have been replaced."""
    here = os.stat(".")
    wiring = command["input"], command["stderr"]
    return command["cwd"], here.st_dev, here.st_ino, sorted(command["env"]), wiring


def serves(command: dict[str, Any]) -> bool:
    """Variables of our own mean nothing to a shell as it starts."""
    ours = all(name.startswith("REDEA_") and name.isidentifier() for name in command["env"])
    return bool(command["input"] == "closed" and ours)


def message(command: dict[str, Any]) -> bytes | None:
    """`read` has had faults with control codes and with some locales' characters."""
    texts = [*(command["env"][name] for name in sorted(command["env"])), command["script"]]
    whole = "".join(texts)
    if len(whole) < LONGEST and whole.isascii() and whole.replace("\n", "").isprintable():
        return "".join(f"{text}\0" for text in texts).encode()
    return None
