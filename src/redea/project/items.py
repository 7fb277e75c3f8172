"""What became of each thing that a user's or a project's files ask for."""

from typing import Literal

from msgspec import Struct

State = Literal["used", "needs trust", "not supported"]


class Item(Struct, frozen=True):
    file: str
    what: str  # such as "deny Bash(rm:*)"
    state: State = "used"
    why: str = ""
    restricts: bool = False  # its author relies on it to keep the agent from something
    reaches_model: bool = False  # it is how its author reaches a model
