"""Decides whether a call is allowed, needs approval or is denied.

A call is split into `acts`: the use of the tool, each command that it runs, each variable that it
inherits from an earlier command and each file that it touches. Each act is matched against the
rules, and the strictest result holds for the whole call.
"""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from redea.policy.acts import (
    Act,
    CommandRun,
    FileAccess,
    RuleContext,
    ScriptRun,
    ToolUse,
    UnknownEffect,
    VariableUse,
)
from redea.policy.grammar import allowed_by, readings
from redea.policy.partial_words import Match, is_known
from redea.policy.rules import CommandRule, PathRule, Rule, ToolRule
from redea.policy.settings import ALLOW, APPROVERS, ASK, DENY, Mode
from redea.policy.shell.analysis import Analysis, analyse
from redea.policy.shell.pushes import destructive_options
from redea.settings.declare import Settings

_MAX_PATHS = 256


class Subject(Struct, frozen=True):
    """The call to judge."""

    tool: str
    command: str | None
    reads: tuple[str, ...]  # resolved paths
    edits: tuple[str, ...]
    cwd: str
    harmless: bool  # the tool changes nothing outside the session
    variables: Mapping[str, str | None] = {}  # that earlier commands exported; None is unset


class Verdict(Struct, frozen=True):
    """The decision on a call."""

    decision: Literal["allow", "ask", "deny"]
    reason: str = ""
    rules: tuple[str, ...] = ()  # what approving for the session would grant
    approvers: tuple[str, ...] = ()  # empty if anyone may


class _ReasonToAsk(Struct, frozen=True):
    """Why one act needs approval."""

    act: Act
    reason: str
    rule: Rule | None = None  # None if only the mode asks
    grantable: bool = True  # whether a granted rule could stop it from being asked again


class Policy:
    """The rules and the mode of one session.

    `grants` are the rules that people have approved, and `tools` the names of the session's tools.
    """

    def __init__(
        self,
        settings: Settings,
        mode: Mode,
        workspace: str,
        grants: Sequence[str] = (),
        *,
        confined: bool = True,
        tools: Collection[str] = (),
    ) -> None:
        self._mode, self._workspace = mode, workspace.rstrip("/") or "/"
        self._approvers = [(r, one.by) for one in settings[APPROVERS] for r in readings(one.rule)]
        self._deny = [rule for text in settings[DENY] for rule in readings(text)]
        self._ask = [rule for text in settings[ASK] for rule in readings(text)]
        self._ask += (rule for rule, _ in self._approvers)
        self._grants = [rule for text in grants for rule in allowed_by(text, tools, is_grant=True)]
        self.allow = [rule for text in settings[ALLOW] for rule in allowed_by(text, tools)]
        self.allow += self._grants
        # Without a sandbox, only a person can keep a command from writing.
        self._asks = mode == "ask" or (mode == "read-only" and not confined)
        self._allows_all = not self._asks and not self._deny and not self._ask

    def has_grant_for(self, tool: str) -> bool:
        """Tell whether a person has approved every call of exactly this tool."""
        return any(isinstance(rule, ToolRule) and rule.pattern == tool for rule in self._grants)

    def paths_to_resolve(self, subject: Subject) -> tuple[str, ...]:
        """Return the paths whose links the caller must follow and pass to `judge`.

        They are those that the command names, and the roots of the path rules.
        """
        limits = [rule for rule in self._deny + self._ask if isinstance(rule, PathRule)]
        allows = self._asks and any(isinstance(rule, PathRule) for rule in self.allow)
        paths = [rule.root(self._workspace) for rule in limits]
        if subject.command is not None and (limits or allows):
            paths += _paths(analyse(subject.command, subject.cwd))[:_MAX_PATHS]
        touches = subject.command is not None or subject.reads or subject.edits
        return tuple(dict.fromkeys(paths)) if touches else ()

    def judge(
        self, subject: Subject, resolved: Mapping[str, str] = MappingProxyType({})
    ) -> Verdict:
        """Decide on a call. `resolved` maps each of `paths_to_resolve` to where it leads."""
        if self._mode == "read-only" and subject.edits:
            return Verdict("deny", "The mode is read-only, so no file can be changed.")
        if self._allows_all:
            return Verdict("allow")
        acts = list(dict.fromkeys(self._acts(subject, resolved)))
        tool, context = ToolUse(subject.tool), RuleContext(self._workspace, resolved)
        asks = self._asks and not subject.harmless
        # A rule that allows the tool, or this very script, allows all that the call does.
        wholes = tool, ScriptRun(subject.command or "")
        asks = asks and not any(x.covered_by(rule, context) for rule in self.allow for x in wholes)
        return self._judge_acts(acts, context, asks=asks)

    def judge_push(self, words: Sequence[str]) -> Verdict:
        """Decide on a `git push` by the rules for commands alone. Without one it is asked about.

        A grant for ordinary pushes does not cover one that forces or deletes.
        """
        context, act = RuleContext(self._workspace, {}), CommandRun(tuple(words))
        verdict = self._judge_acts([act], context, asks=True)
        if not (needed := set(destructive_options(words))):
            return verdict
        if any(
            rule not in self._grants
            or (isinstance(rule, CommandRule) and needed <= set(destructive_options(rule.words)))
            for rule in self.allow
            if act.covered_by(rule, context)
        ):
            return verdict
        if verdict.decision != "allow" and not verdict.rules:  # no grant could allow it
            return verdict
        offer = act.offer(context, exact=True)
        return replace(verdict, decision="ask", rules=(offer,) if offer else ())

    def _judge_acts(self, acts: Sequence[Act], context: RuleContext, *, asks: bool) -> Verdict:
        for act in acts:
            for rule in self._deny:
                if act.caught_by(rule, context) is Match.YES:
                    return Verdict("deny", f"The rule `{rule.text}` in policy.deny forbids {act}.")
        reasons = [found for act in acts for found in self._reasons_to_ask(act, context, asks=asks)]
        return self._ask_verdict(reasons, context) if reasons else Verdict("allow")

    def _acts(self, subject: Subject, resolved: Mapping[str, str]) -> Iterator[Act]:
        """Split a call into its acts."""
        yield ToolUse(subject.tool, needs_allowing=subject.command is None and not subject.edits)
        yield from (FileAccess("read", path, path) for path in subject.reads)
        yield from (FileAccess("edit", path, path, needs_allowing=True) for path in subject.edits)
        if subject.command is None:
            return
        yield ScriptRun(subject.command)
        analysis = analyse(subject.command, subject.cwd)
        yield from (CommandRun(c.words, c.variables, c.needs_allowing) for c in analysis.commands)
        # A command that only changes variables is not affected by them, and can take one back.
        if any("".join(c.words[:1]) not in ("export", "unset") for c in analysis.commands):
            yield from (VariableUse(*variable) for variable in subject.variables.items())
        if "HOME" in subject.variables and re.search(r"~|\bcd\b", subject.command):
            yield UnknownEffect("an earlier command changed HOME")
        for access, path, sure, needs_allowing in analysis.uses:
            written = posixpath.normpath(path) if is_known(path) or ".." not in path else path
            yield FileAccess(access, resolved.get(path, written), written, sure, needs_allowing)
        if analysis.doubt:
            yield UnknownEffect(analysis.doubt)
        elif resolved and len(_paths(analysis)) > _MAX_PATHS:
            yield UnknownEffect("it names too many files")

    def _reasons_to_ask(
        self, act: Act, context: RuleContext, *, asks: bool
    ) -> Iterator[_ReasonToAsk]:
        for rule in self._deny:
            if act.caught_by(rule, context):
                reason = f"The rule `{rule.text}` in policy.deny may apply to {act}."
                yield _ReasonToAsk(act, reason, rule, grantable=False)
        for rule in self._ask:
            if (match := act.caught_by(rule, context)) and not self._is_granted(act, rule, context):
                applies = "applies" if match is Match.YES else "may apply"
                reason = f"The rule `{rule.text}` asks first, and {applies} to {act}."
                yield _ReasonToAsk(act, reason, rule, grantable=match is Match.YES)
        if asks and act.needs_allowing and not any(act.covered_by(r, context) for r in self.allow):
            yield _ReasonToAsk(act, f"The mode is {self._mode}, and no rule allows {act}.")

    def _is_granted(self, act: Act, asking: Rule, context: RuleContext) -> bool:
        """Return whether a grant overrides an ask rule for this act.

        The grant must be as narrow as the rule: granting `git` does not override `git push`.
        """
        return any(
            act.covered_by(grant, context)
            and _widest_act(grant, act, context).caught_by(asking, context) is Match.YES
            for grant in self._grants
        )

    def _ask_verdict(self, reasons: list[_ReasonToAsk], context: RuleContext) -> Verdict:
        """Combine the reasons into one request, with who may answer it and what it could grant."""
        reasons.sort(key=lambda one: one.rule is None)  # a rule says more than the mode does
        asked = {one.rule for one in reasons}
        lists = [names for rule, names in self._approvers if rule in asked]
        approvers = [n for n in lists[0] if all(n in names for names in lists)] if lists else []
        if lists and not approvers:
            reason = "No one is named by all the rules in policy.approvers that apply to this call."
            return Verdict("deny", f"{reason} Make it in separate steps.")
        ruled = {one.act for one in reasons if one.rule}
        offers = [
            one.act.offer(context, exact=one.act in ruled) if one.grantable else None
            for one in reasons
        ]
        rules = tuple(dict.fromkeys(filter(None, offers))) if all(offers) else ()
        return Verdict("ask", reasons[0].reason, rules, tuple(approvers))


def _widest_act(grant: Rule, act: Act, context: RuleContext) -> Act:
    """Return the most general act of this kind that a grant covers."""
    if isinstance(grant, CommandRule) and isinstance(act, CommandRun):
        return CommandRun(grant.words[len(act.variables) :])
    if not isinstance(grant, PathRule):
        return act
    widest = grant.absolute(context.workspace)
    return FileAccess(grant.access, widest, widest)


def _paths(analysis: Analysis) -> list[str]:
    return list(dict.fromkeys(use.path for use in analysis.uses if is_known(use.path)))
