"""The settings for the mode and for the allow, ask and deny rules."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from redea.policy.rules import parse_rule
from redea.settings.declare import Setting, always, subset

Mode = Literal["read-only", "ask", "auto"]


class Approvers(Struct, frozen=True, forbid_unknown_fields=True):
    """An ask rule whose requests only these people can answer."""

    rule: str
    by: Annotated[tuple[str, ...], Meta(min_length=1)]


def default_mode(backend: str) -> Mode:
    """The mode of a session that chooses none, which depends on its sandbox."""
    return "ask" if backend == "none" else "auto"


def _tighter(current: Mode | None, wanted: Mode | None) -> bool:
    # An unset mode means `ask` without a sandbox, so `auto` is never known to be tighter.
    return wanted == "read-only" or (wanted == "ask" and current != "read-only")


def _check_rules(rules: Sequence[str]) -> None:
    for rule in rules:
        parse_rule(rule)


MODE: Setting[Mode | None] = Setting(
    "mode",
    Mode | None,
    None,
    "What runs without a question: read-only, ask or auto. "
    "The default is auto in a sandbox and ask without one.",
    flag="--mode",
    metavar="read-only|ask|auto",
    guard=_tighter,
)
ALLOW: Setting[tuple[str, ...]] = Setting(
    "policy.allow",
    tuple[str, ...],
    (),
    'Rules for what needs no approval in ask mode, such as "git status" or "edit(src/**)".',
    check=_check_rules,
    guard=subset,
)
ASK: Setting[tuple[str, ...]] = Setting(
    "policy.ask",
    tuple[str, ...],
    (),
    'Rules for what needs approval in every mode, such as "git push".',
    check=_check_rules,
    guard=always,
    accumulates=True,
)
DENY: Setting[tuple[str, ...]] = Setting(
    "policy.deny",
    tuple[str, ...],
    (),
    'Rules for what never runs, such as "git clean" or "read(.env)".',
    check=_check_rules,
    guard=always,
    accumulates=True,
)
APPROVERS: Setting[tuple[Approvers, ...]] = Setting(
    "policy.approvers",
    tuple[Approvers, ...],
    (),
    'Ask rules that only named people can answer: [{rule = "git push", by = ["ana"]}].',
    check=lambda entries: _check_rules([entry.rule for entry in entries]),
    guard=always,
    accumulates=True,
)
