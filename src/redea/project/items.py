"""The record from which redea tells the user which entries of their files are in force."""

from typing import Literal

from msgspec import Struct

State = Literal["used", "needs trust", "not supported"]


class Item(Struct, frozen=True):
    """One entry of a file, such as a rule, a hook or a setting, and what redea made of it."""

    file: str
    what: str  # such as "deny Bash(rm:*)"
    state: State = "used"
    why: str = ""  # the reason, if it is not used
    restricts: bool = False  # its author relies on it to keep the agent from something
    reaches_model: bool = False  # it configures another harness's access to a model
