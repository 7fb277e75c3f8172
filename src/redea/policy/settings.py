"""The settings for the mode and for the allow, ask and deny rules."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from redea.policy.grammar import check_rule
from redea.settings.declare import Setting, always, subset

Mode = Literal["read-only", "ask", "auto"]


class Approvers(Struct, frozen=True, forbid_unknown_fields=True):
    """An ask rule whose requests only these people can answer."""

    rule: str
    by: Annotated[tuple[str, ...], Meta(min_length=1)]


def default_mode(backend: str) -> Mode:
    """Return the mode of a session that sets none, given its sandbox's backend."""
    return "ask" if backend == "none" else "auto"


def _tighter(current: Mode | None, wanted: Mode | None) -> bool:
    # An unset mode means `ask` without a sandbox, so `auto` is never known to be tighter.
    return wanted == "read-only" or (wanted == "ask" and current != "read-only")


def _check_rules(rules: Sequence[str]) -> None:
    for rule in rules:
        check_rule(rule)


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
    'Rules for what needs no approval in ask mode, such as "bash(git status)" or "edit(src/**)".',
    check=_check_rules,
    guard=subset,
)
ASK: Setting[tuple[str, ...]] = Setting(
    "policy.ask",
    tuple[str, ...],
    (),
    'Rules for what needs approval in every mode, such as "bash(git push)" or "tool(publish)".',
    check=_check_rules,
    guard=always,
    accumulates=True,
)
DENY: Setting[tuple[str, ...]] = Setting(
    "policy.deny",
    tuple[str, ...],
    (),
    'Rules for what never runs, such as "bash(git clean)" or "read(.env)".',
    check=_check_rules,
    guard=always,
    accumulates=True,
)
APPROVERS: Setting[tuple[Approvers, ...]] = Setting(
    "policy.approvers",
    tuple[Approvers, ...],
    (),
    'Ask rules that only named people can answer: [{rule = "bash(git push)", by = ["ana"]}].',
    check=lambda entries: _check_rules([entry.rule for entry in entries]),
    guard=always,
    accumulates=True,
)

_RULE_KEYS = (ALLOW.key, ASK.key, DENY.key, APPROVERS.key)


def rule_texts(values: Mapping[str, Any]) -> list[str]:
    """Return the text of every rule in some settings' values, decoded or as they are stored."""
    entries = (entry for key in _RULE_KEYS for entry in values.get(key, ()))
    return [_text_of(entry) for entry in entries]


def without_void_rules(recorded: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return recorded settings without the rules that are refused today, and a warning for each.

    Version 0.1.0 accepted rules that match nothing, and nobody could take one out of a session.
    """
    values, flaws = dict(recorded), dict[str, str]()
    for text in rule_texts(recorded):
        try:
            check_rule(text)
        except ValueError as error:
            flaws[text] = f"{error} It is left out of this session's settings."
    if flaws:
        for key in values.keys() & _RULE_KEYS:
            values[key] = [entry for entry in values[key] if _text_of(entry) not in flaws]
    return values, list(flaws.values())


def _text_of(entry: str | Approvers | Mapping[str, Any]) -> str:
    if isinstance(entry, str):
        return entry
    return entry.rule if isinstance(entry, Approvers) else str(entry["rule"])
