"""The built-in slash commands that only stand for a prompt."""

from typing import Literal

PromptName = Literal["review", "init"]

_REVIEW = (
    "Review {}. Change nothing. Read enough of the surrounding code to be sure of each point. "
    "Report real defects, the worst first, each with its file and line and the input that shows "
    "it. If you find none, say so."
)
_INIT = (
    "Study this project and write AGENTS.md, or improve the one that is there. Say how to build, "
    "test and lint it, how it is laid out, and which conventions a newcomer would get wrong. "
    "Try the commands that you list, and keep it to one page."
)


def built_in_prompt(name: PromptName, argument: str) -> str:
    if name == "review":
        return _REVIEW.format(argument or "the uncommitted changes")
    return f"{_INIT} {argument}".strip()
