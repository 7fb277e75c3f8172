"""Decides whether a call is allowed, needs approval or is denied.

A call is split into acts: the use of the tool, each command that it runs, each variable that it
inherits from an earlier command and each file that it touches. Each act is matched against the
rules, and the strictest result holds for the whole call.

Every act has three methods. `caught_by` matches a deny or ask rule, and `covered_by` an allow rule.
`offer` returns a rule that a person could grant, to allow such acts from then on. An act with
`needs_allowing` is asked about in `ask` mode unless a rule covers it.
"""

import posixpath
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Literal, NamedTuple

from msgspec import Struct

from redea.policy.grammar import allowed_by, readings
from redea.policy.partial_words import ANY, GLOB, MANY, Match, is_known, printable
from redea.policy.rules import CommandRule, PathRule, Rule, ScriptRule, ToolRule, VariableRule
from redea.policy.settings import ALLOW, APPROVERS, ASK, DENY, Mode
from redea.policy.shell.analysis import Analysis, analyse, is_harmless_variable
from redea.settings.declare import Settings

_MAX_PATHS = 256

_MAX_QUOTED_CHARACTERS = 200

_WITH_SUBCOMMANDS = """apt apt-get brew bun bundle cargo conda deno docker dotnet gh git go gradle
    helm just kubectl make mvn npm pip pip3 pnpm podman poetry ruff systemctl terraform uv yarn"""
# Subcommands that say little until the next word.
_GROUPS = "run exec x dlx pip tool compose pr issue repo release api stash remote config -m"
# Programs that are offered with any arguments.
_LOW_RISK = """cat cd cmp cut date diff du echo false file grep head jq ls mkdir mypy nl printf pwd
    pytest sleep stat tail test tr true tsc wc which"""
# Programs that do nothing but print, whatever their options.
_ONLY_PRINT = "cat cd cmp cut diff du echo grep head jq ls nl printf pwd stat tail tr true wc"
# Programs that could do anything at all, if they were allowed with any arguments.
_TOO_WIDE = """bash sh dash zsh env sudo xargs eval exec source . find rm git python python3 node
    perl ruby npx uvx task"""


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
        return rule.catches(self.words) if self.words else Match.NO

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
        wholes = tool, ScriptRun(subject.command or "")
        asks = asks and not any(x.covered_by(rule, context) for rule in self.allow for x in wholes)
        return self._judge_acts(acts, context, asks=asks)

    def judge_words(self, words: Sequence[str]) -> Verdict:
        """Decide on one command by the rules for commands alone. Without one it is asked about."""
        context = RuleContext(self._workspace, {})
        return self._judge_acts([CommandRun(tuple(words))], context, asks=True)

    def _judge_acts(self, acts: Sequence[Act], context: RuleContext, *, asks: bool) -> Verdict:
        for act in acts:
            for rule in self._deny:
                if act.caught_by(rule, context) is Match.YES:
                    return Verdict("deny", f"The rule `{rule.text}` in policy.deny forbids {act}.")
        reasons = [found for act in acts for found in self._reasons_to_ask(act, context, asks=asks)]
        return self._ask_verdict(reasons, context) if reasons else Verdict("allow")

    def _acts(self, subject: Subject, resolved: Mapping[str, str]) -> Iterator[Act]:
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
        reasons.sort(key=lambda question: question.rule is None)
        asked = {question.rule for question in reasons}
        lists = [names for rule, names in self._approvers if rule in asked]
        approvers = [n for n in lists[0] if all(n in names for names in lists)] if lists else []
        if lists and not approvers:
            reason = "No one is named by all the rules in policy.approvers that apply to this call."
            return Verdict("deny", f"{reason} Make it in separate steps.")
        ruled = {question.act for question in reasons if question.rule}
        offers = [
            q.act.offer(context, exact=q.act in ruled) if q.grantable else None for q in reasons
        ]
        rules = tuple(dict.fromkeys(filter(None, offers))) if all(offers) else ()
        return Verdict("ask", reasons[0].reason, rules, tuple(approvers))


def named_paths(command: str, cwd: str) -> list[str]:
    """Return the paths that a command may name, each up to its first name with a wildcard.

    An approval lapses if one of them changes.
    """
    analysis, unknown, top = analyse(command, cwd), f"[{ANY}{MANY}]", cwd.rstrip("/") + "/"
    paths = [use.path for use in analysis.uses]
    if any(re.search(unknown, path) for path in paths):
        # It is handed names as it runs. They may be any that it mentions, as in a loop's list.
        paths += (path for path in analysis.mentions if path.startswith(top))
    # Of `dist/$name` it is known that it lies in `dist`, and of `$name` nothing.
    in_folder = rf"^({re.escape(top)}(?:\./)*+[^\x01-\x03]+/[^\x01-\x03/]*){unknown}.*"
    paths = [re.sub(in_folder, rf"\1{GLOB}", path) for path in paths]
    paths = [re.sub(f"({GLOB}[^/]*)/.*", r"\1", path).replace(GLOB, "*") for path in paths]
    return [*filter(is_known, dict.fromkeys(paths))]


def changed_paths(command: str, cwd: str) -> list[str]:
    """Return the paths that a command plainly writes to, with `*` for a wildcard."""
    uses = (use for use in analyse(command, cwd).uses if use.access == "edit" and use.sure)
    return [*filter(is_known, (use.path.replace(GLOB, "*") for use in uses))]


def only_prints(command: str, cwd: str, variables: Collection[str] = ()) -> bool:
    """Tell whether a command, run with these variables, certainly has no effect but its output."""
    if not all(map(is_harmless_variable, variables)):
        return False
    analysis = analyse(command, cwd)
    programs = {"".join([*one.variables, *one.words[:1]]) for one in analysis.commands}
    writes = any(use.access != "read" for use in analysis.uses)
    return programs <= set(_ONLY_PRINT.split()) and not (writes or analysis.doubt)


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


def _quoted(text: str) -> str:
    """Quote text from the model so that it is safe to show to a person."""
    shown = "".join(
        c if c.isprintable() else repr(c)[1:-1] for c in printable(text[:_MAX_QUOTED_CHARACTERS])
    )
    return f"`{shown}{'…' * (len(text) > _MAX_QUOTED_CHARACTERS)}`"


def command_offer(words: Sequence[str], variables: Sequence[str], *, exact: bool) -> str | None:
    """Return a rule that would allow this command, or None if no safe one can be written.

    Unless `exact`, it is only the program and its subcommand where those say what is done.
    """
    if not exact and words:
        words = words[: _significant_words(words)]
    spelled = [*variables, *words]
    if not words or not words[0] or (len(words) == 1 and words[0] in _TOO_WIDE.split()):
        return None
    rule = shlex.join(spelled)
    is_plain = len(rule) <= 160 and rule.isprintable() and not re.search(r"[*?]", rule)
    return f"bash({rule})" if is_plain else None


def path_offer(access: str, path: str, workspace: str, *, exact: bool) -> str | None:
    """Return a rule that would allow this access, or None if no safe one can be written.

    Unless `exact`, it covers the file's folder if that is an ordinary one in the workspace.
    """
    if not is_known(path) or not path.isprintable() or re.search(r"[*?]|\{.*,|\s$", path):
        return None
    if f"{workspace}/".startswith(path.rstrip("/") + "/"):
        return None  # a rule for a folder covers all that is in it
    if not path.startswith(workspace + "/"):
        return f"{access}({path})"
    relative = path.removeprefix(workspace + "/")
    folder = posixpath.dirname(relative)
    if folder and not exact and re.match(r"\w", folder):
        return f"{access}({folder}/**)"
    return f"{access}(./{relative})"


def _significant_words(words: Sequence[str]) -> int:
    """Count the leading words that say what a command does, such as two for `git status -s`."""
    if words[0] in _LOW_RISK.split():
        return 1
    if words[0] not in _WITH_SUBCOMMANDS.split() and not words[0].startswith("python"):
        return len(words)
    count = 2
    while count <= len(words) and words[count - 1] in _GROUPS.split():
        count += 1
    plain = count <= len(words) and re.fullmatch(r"[A-Za-z][\w:./-]*", words[count - 1])
    return count if plain and words[count - 1] not in _TOO_WIDE.split() else len(words)
