"""The declaration of a hook."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from redea.policy.grammar import check_rule
from redea.settings.declare import Setting

Event = Literal[
    "SessionStart",
    "SessionEnd",
    "UserPromptSubmit",
    "PreToolUse",
    "PermissionRequest",
    "Notification",
    "StopFailure",
    "PostToolUse",
    "PostToolUseFailure",
    "PreCompact",
    "PostCompact",
    "Stop",
    "SubagentStart",
    "SubagentStop",
]
_NAMES_ONLY = r"[\w|, -]+"


class Hook(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A shell command, and when to run it."""

    event: Event
    command: Annotated[str, Meta(pattern=r"\A[^\x00]*[^\s\x00][^\x00]*\Z")]
    matcher: str = ""  # names with bars between them, or a regular expression
    when: tuple[str, ...] = ()  # rules, of which one must apply to the call
    timeout: Annotated[float, Meta(gt=0, le=1e9)] = 600.0
    only_observes: bool = False  # its answer is not used
    project: str = ""  # the folder whose file declares it. If given, it runs in the sandbox.

    def matches(self, *names: str) -> bool:
        """Whether the matcher selects any of these names. An event without names always matches."""
        if self.matcher in ("", "*") or not names:
            return True
        if re.fullmatch(_NAMES_ONLY, self.matcher):
            return any(x.strip() in names for x in re.split("[|,]", self.matcher))
        return any(re.search(self.matcher, name) for name in names)


def check_hooks(hooks: Sequence[Hook]) -> None:
    for hook in hooks:
        for rule in hook.when:
            check_rule(rule)
        try:
            hook.matches("")  # which compiles the matcher
        except re.error as error:
            raise ValueError(f"the matcher {hook.matcher!r} is no pattern: {error}") from None


HOOKS: Setting[tuple[Hook, ...]] = Setting(
    "hooks",
    tuple[Hook, ...],
    (),
    'Commands to run at events: [{event = "PreToolUse", matcher = "Bash", command = "./check"}].',
    check=check_hooks,
    adds=True,
    recorded=False,
)
