"""The acts into which a call is split, such as running one command or changing one file.

Every act has three methods. `caught_by` matches a deny or ask rule, and `covered_by` an allow rule.
`offer` returns a rule that a person could grant, to allow such acts from then on. An act with
`needs_allowing` is asked about in `ask` mode unless a rule covers it.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from redea.policy.offers import command_offer, path_offer
from redea.policy.partial_words import Match, is_known, printable
from redea.policy.rules import CommandRule, PathRule, Rule, ScriptRule, ToolRule, VariableRule
from redea.policy.shell.analysis import is_harmless_variable
from redea.policy.shell.pushes import destructive_options

_MAX_QUOTED_CHARACTERS = 200


class RuleContext(NamedTuple):
    """What a path rule needs in order to match."""

    workspace: str
    resolved: Mapping[str, str]  # where paths lead once their links are followed


class ToolUse(Struct, frozen=True):
    """The act of calling a tool."""

    name: str
    needs_allowing: bool = False

    def caught_by(self, rule: Rule, context: RuleContext) -> Match:
        return Match.YES if self.covered_by(rule, context) else Match.NO

    def covered_by(self, rule: Rule, context: RuleContext) -> bool:
        return isinstance(rule, ToolRule) and rule.covers(self.name)

    def offer(self, context: RuleContext, *, exact: bool) -> str | None:
        return f"tool({self.name})" if re.fullmatch(r"[\w.:-]+", self.name) else None

    def __str__(self) -> str:
        return f"the tool {self.name}"


class CommandRun(Struct, frozen=True):
    """The act of running one simple command, with the variables that are set for it."""

    words: tuple[str, ...]
    variables: tuple[str, ...] = ()
    needs_allowing: bool = True

    def caught_by(self, rule: Rule, context: RuleContext) -> Match:
        if isinstance(rule, ScriptRule):
            return Match.YES if rule.matches(" ".join(self.words)) else Match.NO
        if not isinstance(rule, CommandRule):
            return Match.NO
        if rule.covers(self.variables + self.words):
            return Match.YES
        found = rule.catches(self.words) if self.words else Match.NO
        if implied := destructive_options(self.words):  # as by `+main` or `--mirror`
            return max(found, rule.catches([x for x in self.words if x != "--"] + implied))
        return found

    def covered_by(self, rule: Rule, context: RuleContext) -> bool:
        words = self.variables + self.words
        if isinstance(rule, ScriptRule):
            return all(map(is_known, words)) and rule.matches(" ".join(words))
        return isinstance(rule, CommandRule) and rule.covers(words)

    def offer(self, context: RuleContext, *, exact: bool) -> str | None:
        return command_offer(self.words, self.variables, exact=exact)

    def __str__(self) -> str:
        return _quoted(" ".join(self.variables + self.words))


class ScriptRun(Struct, frozen=True):
    """The act of running a whole script, whatever its commands are."""

    script: str
    needs_allowing: bool = False

    def caught_by(self, rule: Rule, context: RuleContext) -> Match:
        return Match.YES if isinstance(rule, ScriptRule) and rule.matches(self.script) else Match.NO

    def covered_by(self, rule: Rule, context: RuleContext) -> bool:
        """A wildcard could stand for more commands, so only the very text is covered."""
        return isinstance(rule, ScriptRule) and rule.pattern == self.script.strip()

    def offer(self, context: RuleContext, *, exact: bool) -> str | None:
        return None

    def __str__(self) -> str:
        return _quoted(self.script)


class VariableUse(Struct, frozen=True):
    """The act of running a command with a variable that an earlier one exported or unset."""

    name: str
    value: str | None

    @property
    def needs_allowing(self) -> bool:
        return not is_harmless_variable(self.name)

    @property
    def _assignment(self) -> str:
        return f"{self.name}={self.value or ''}"

    def caught_by(self, rule: Rule, context: RuleContext) -> Match:
        return Match.YES if self.covered_by(rule, context) else Match.NO

    def covered_by(self, rule: Rule, context: RuleContext) -> bool:
        return isinstance(rule, VariableRule) and rule.covers(self._assignment)

    def offer(self, context: RuleContext, *, exact: bool) -> str | None:
        text = self._assignment
        is_plain = len(text) <= 400 and text.isprintable() and not re.search(r"[*?]", text)
        return f"env({text})" if is_plain else None

    def __str__(self) -> str:
        if self.value is None:
            return f"commands without {_quoted(self.name)}, which an earlier one unset"
        return f"commands with {_quoted(self._assignment)}, which an earlier one exported"


class FileAccess(Struct, frozen=True):
    """The act of reading or changing a path."""

    access: str  # "read", "edit", or "remove", which is an edit of all that is inside too
    path: str  # resolved
    written: str  # before links were followed
    sure: bool = True  # False if the command may mean another path, depending on a `cd`
    needs_allowing: bool = False

    @property
    def _kind(self) -> str:
        return "read" if self.access == "read" else "edit"

    def caught_by(self, rule: Rule, context: RuleContext) -> Match:
        if not isinstance(rule, PathRule) or rule.access != self._kind:
            return Match.NO
        match = max(rule.catches(path, *context) for path in {self.path, self.written})
        if self.access == "remove" and not rule.in_any_folder:
            match = max(match, rule.lies_in(self.written, context.workspace))
        return match if self.sure else min(match, Match.MAYBE)

    def covered_by(self, rule: Rule, context: RuleContext) -> bool:
        if not isinstance(rule, PathRule) or rule.access != self._kind:
            return False
        return rule.covers(self.path, context.workspace)

    def offer(self, context: RuleContext, *, exact: bool) -> str | None:
        return path_offer(self._kind, self.path, context.workspace, exact=exact)

    def __str__(self) -> str:
        return f"{'reading' if self.access == 'read' else 'changing'} {_quoted(self.path)}"


class UnknownEffect(Struct, frozen=True):
    """Whatever else a command does, where the analysis could not follow it."""

    doubt: str
    needs_allowing: bool = True

    def caught_by(self, rule: Rule, context: RuleContext) -> Match:
        return Match.MAYBE

    def covered_by(self, rule: Rule, context: RuleContext) -> bool:
        return False

    def offer(self, context: RuleContext, *, exact: bool) -> str | None:
        return None

    def __str__(self) -> str:
        return f"this command, since {self.doubt}"


Act = ToolUse | CommandRun | ScriptRun | VariableUse | FileAccess | UnknownEffect


def _quoted(text: str) -> str:
    """Quote text from the model so that it is safe to show to a person."""
    shown = "".join(
        c if c.isprintable() else repr(c)[1:-1] for c in printable(text[:_MAX_QUOTED_CHARACTERS])
    )
    return f"`{shown}{'…' * (len(text) > _MAX_QUOTED_CHARACTERS)}`"
