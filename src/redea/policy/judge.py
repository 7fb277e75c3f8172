"""Decides whether a call runs, is asked about or is refused.

A call is taken apart into acts: the use of the tool, each command and each file. Every act is
judged alone, and the strictest answer holds for the whole call.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal, NamedTuple

from redea.policy.partial_words import Match, known, readable
from redea.policy.rules import CommandRule, PathRule, Rule, parse_rule
from redea.policy.settings import ALLOW, APPROVERS, ASK, DENY, Mode
from redea.policy.shell.analysis import Analysis, analyse
from redea.settings.declare import Settings

_MOST_PATHS = 256

_SHOWN = 200

_WITH_SUBCOMMANDS = """apt apt-get brew bun bundle cargo conda deno docker dotnet gh git go gradle
    helm just kubectl make mvn npm pip pip3 pnpm podman poetry ruff systemctl terraform uv yarn"""
# Subcommands that say little until the next word.
_GROUPS = "run exec x dlx pip tool compose pr issue repo release api stash remote config -m"
_MILD = """cat cd cmp cut date diff du echo false file grep head jq ls mkdir mypy nl printf pwd
    pytest sleep stat tail test tr true tsc wc which"""
# A rule of one word also names a tool, and these would run anything at all.
_TOO_WIDE = """bash edit job read recall search task todo write sh dash zsh env sudo xargs eval exec
    source . find rm git python python3 node perl ruby npx uvx"""


@dataclass(frozen=True)
class Subject:
    tool: str
    command: str | None
    reads: tuple[str, ...]  # resolved paths
    edits: tuple[str, ...]
    cwd: str
    harmless: bool  # the tool changes nothing outside the session


@dataclass(frozen=True)
class Verdict:
    decision: Literal["allow", "ask", "deny"]
    reason: str = ""
    rules: tuple[str, ...] = ()  # what approving for the session would grant
    approvers: tuple[str, ...] = ()  # empty if anyone may


class Place(NamedTuple):
    workspace: str
    resolved: Mapping[str, str]


@dataclass(frozen=True)
class UseTool:
    name: str
    needs_allowing: bool = False

    def caught_by(self, rule: Rule, place: Place) -> Match:
        return Match.YES if self.covered_by(rule, place) else Match.NO

    def covered_by(self, rule: Rule, place: Place) -> bool:
        return isinstance(rule, CommandRule) and rule.names_tool(self.name)

    def offer(self, place: Place, *, exact: bool) -> str | None:
        return self.name if re.fullmatch(r"[\w.:-]+", self.name) else None

    def __str__(self) -> str:
        return f"the tool {self.name}"


@dataclass(frozen=True)
class Run:
    words: tuple[str, ...]
    variables: tuple[str, ...] = ()
    needs_allowing: bool = True

    def caught_by(self, rule: Rule, place: Place) -> Match:
        if not isinstance(rule, CommandRule):
            return Match.NO
        if rule.covers(self.variables + self.words):
            return Match.YES
        return rule.catches(self.words) if self.words else Match.NO

    def covered_by(self, rule: Rule, place: Place) -> bool:
        return isinstance(rule, CommandRule) and rule.covers(self.variables + self.words)

    def offer(self, place: Place, *, exact: bool) -> str | None:
        return command_offer(self.words, self.variables, exact=exact)

    def __str__(self) -> str:
        return _quoted(" ".join(self.variables + self.words))


@dataclass(frozen=True)
class Touch:
    access: str  # "read", "edit", or "remove", which is an edit of all that is inside too
    path: str  # resolved
    written: str  # before links were followed
    sure: bool = True
    needs_allowing: bool = False

    @property
    def _kind(self) -> str:
        return "read" if self.access == "read" else "edit"

    def caught_by(self, rule: Rule, place: Place) -> Match:
        if not isinstance(rule, PathRule) or rule.access != self._kind:
            return Match.NO
        match = max(rule.catches(path, *place) for path in {self.path, self.written})
        if self.access == "remove" and not rule.floats:
            match = max(match, rule.lies_in(self.written, place.workspace))
        return match if self.sure else min(match, Match.MAYBE)

    def covered_by(self, rule: Rule, place: Place) -> bool:
        if not isinstance(rule, PathRule) or rule.access != self._kind:
            return False
        return rule.covers(self.path, place.workspace)

    def offer(self, place: Place, *, exact: bool) -> str | None:
        return path_offer(self._kind, self.path, place.workspace, exact=exact)

    def __str__(self) -> str:
        return f"{'reading' if self.access == 'read' else 'changing'} {_quoted(self.path)}"


@dataclass(frozen=True)
class Anything:
    """Whatever a command does beyond what could be made out."""

    doubt: str
    needs_allowing: bool = True

    def caught_by(self, rule: Rule, place: Place) -> Match:
        return Match.MAYBE

    def covered_by(self, rule: Rule, place: Place) -> bool:
        return False

    def offer(self, place: Place, *, exact: bool) -> str | None:
        return None

    def __str__(self) -> str:
        return f"this command, since {self.doubt}"


Act = UseTool | Run | Touch | Anything


@dataclass(frozen=True)
class _Question:
    act: Act
    reason: str
    rule: Rule | None = None  # None if only the mode asks
    grantable: bool = True


class Policy:
    def __init__(
        self,
        settings: Settings,
        mode: Mode,
        workspace: str,
        grants: Sequence[str] = (),
        *,
        confined: bool = True,
    ) -> None:
        self._mode, self._workspace = mode, workspace.rstrip("/") or "/"
        self._approvers = [(parse_rule(one.rule), one.by) for one in settings[APPROVERS]]
        self._deny = [parse_rule(rule) for rule in settings[DENY]]
        self._ask = [*map(parse_rule, settings[ASK]), *(rule for rule, _ in self._approvers)]
        self._grants = [parse_rule(rule) for rule in grants]
        self._allow = [*map(parse_rule, settings[ALLOW]), *self._grants]
        # Without a sandbox, only a person can keep a command from writing.
        self._asks = mode == "ask" or (mode == "read-only" and not confined)
        self._idle = not self._asks and not self._deny and not self._ask

    def paths_to_resolve(self, subject: Subject) -> tuple[str, ...]:
        """The paths whose links `judge` needs followed: the command's, and the rules' own."""
        limits = [rule for rule in self._deny + self._ask if isinstance(rule, PathRule)]
        allows = self._asks and any(isinstance(rule, PathRule) for rule in self._allow)
        paths = [rule.root(self._workspace) for rule in limits]
        if subject.command is not None and (limits or allows):
            paths += _paths(analyse(subject.command, subject.cwd))[:_MOST_PATHS]
        touches = subject.command is not None or subject.reads or subject.edits
        return tuple(dict.fromkeys(paths)) if touches else ()

    def judge(
        self, subject: Subject, resolved: Mapping[str, str] = MappingProxyType({})
    ) -> Verdict:
        if self._mode == "read-only" and subject.edits:
            return Verdict("deny", "The mode is read-only, so no file can be changed.")
        if self._idle:
            return Verdict("allow")
        place = Place(self._workspace, resolved)
        acts = list(dict.fromkeys(self._acts(subject, resolved)))
        for act in acts:
            for rule in self._deny:
                if act.caught_by(rule, place) is Match.YES:
                    return Verdict("deny", f"The rule `{rule.text}` in policy.deny forbids {act}.")
        tool = UseTool(subject.tool)
        asks = self._asks and not subject.harmless
        asks = asks and not any(tool.covered_by(rule, place) for rule in self._allow)
        questions = [found for act in acts for found in self._questions(act, place, asks=asks)]
        return self._asking(questions, place) if questions else Verdict("allow")

    def _acts(self, subject: Subject, resolved: Mapping[str, str]) -> Iterator[Act]:
        yield UseTool(subject.tool, needs_allowing=subject.command is None and not subject.edits)
        yield from (Touch("read", path, path) for path in subject.reads)
        yield from (Touch("edit", path, path, needs_allowing=True) for path in subject.edits)
        if subject.command is None:
            return
        analysis = analyse(subject.command, subject.cwd)
        yield from (Run(*part) for part in analysis.parts)
        for access, path, sure, needs_allowing in analysis.uses:
            written = posixpath.normpath(path) if known(path) or ".." not in path else path
            yield Touch(access, resolved.get(path, written), written, sure, needs_allowing)
        if analysis.doubt:
            yield Anything(analysis.doubt)
        elif resolved and len(_paths(analysis)) > _MOST_PATHS:
            yield Anything("it names too many files")

    def _questions(self, act: Act, place: Place, *, asks: bool) -> Iterator[_Question]:
        for rule in self._deny:
            if act.caught_by(rule, place):
                reason = f"The rule `{rule.text}` in policy.deny may apply to {act}."
                yield _Question(act, reason, rule, grantable=False)
        for rule in self._ask:
            if (match := act.caught_by(rule, place)) and not self._answered(act, rule, place):
                applies = "applies" if match is Match.YES else "may apply"
                reason = f"The rule `{rule.text}` asks first, and {applies} to {act}."
                yield _Question(act, reason, rule, grantable=match is Match.YES)
        if asks and act.needs_allowing and not any(act.covered_by(r, place) for r in self._allow):
            yield _Question(act, f"The mode is {self._mode}, and no rule allows {act}.")

    def _answered(self, act: Act, asking: Rule, place: Place) -> bool:
        """A grant answers a rule only if it is as narrow: `git` does not answer `git push`."""
        return any(
            act.covered_by(grant, place)
            and _example(grant, act, place).caught_by(asking, place) is Match.YES
            for grant in self._grants
        )

    def _asking(self, questions: list[_Question], place: Place) -> Verdict:
        questions.sort(key=lambda question: question.rule is None)
        asked = {question.rule for question in questions}
        lists = [names for rule, names in self._approvers if rule in asked]
        approvers = [n for n in lists[0] if all(n in names for names in lists)] if lists else []
        if lists and not approvers:
            reason = "No one is named by all the rules in policy.approvers that apply to this call."
            return Verdict("deny", f"{reason} Make it in separate steps.")
        ruled = {question.act for question in questions if question.rule}
        offers = [
            q.act.offer(place, exact=q.act in ruled) if q.grantable else None for q in questions
        ]
        rules = tuple(dict.fromkeys(filter(None, offers))) if all(offers) else ()
        return Verdict("ask", questions[0].reason, rules, tuple(approvers))


def named_paths(command: str, cwd: str) -> tuple[str, ...]:
    """The files that a command may name. A change to one of them makes an approval lapse."""
    return tuple(_paths(analyse(command, cwd))[:_MOST_PATHS])


def _example(grant: Rule, act: Act, place: Place) -> Act:
    """The widest act that a grant covers."""
    if isinstance(grant, CommandRule):
        if not isinstance(act, Run):
            return act
        return Run(grant.words[len(act.variables) :])
    widest = grant.absolute(place.workspace)
    return Touch(grant.access, widest, widest)


def _paths(analysis: Analysis) -> list[str]:
    return list(dict.fromkeys(use.path for use in analysis.uses if known(use.path)))


def _quoted(text: str) -> str:
    """Safe to show to a person: the text comes from the model."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in readable(text[:_SHOWN]))
    return f"`{shown}{'…' * (len(text) > _SHOWN)}`"


def command_offer(words: Sequence[str], variables: Sequence[str], *, exact: bool) -> str | None:
    """A program and its subcommand where that says what is done, and else the whole command."""
    if not exact and words:
        words = words[: _telling(words)]
    spelled = [*variables, *words]
    if not words or not words[0] or (len(words) == 1 and words[0] in _TOO_WIDE.split()):
        return None
    rule = shlex.join(spelled)
    return (
        rule if len(rule) <= 160 and rule.isprintable() and not re.search(r"[*?]", rule) else None
    )


def path_offer(access: str, path: str, workspace: str, *, exact: bool) -> str | None:
    """A file's folder if that is an ordinary one inside the workspace, and else the file."""
    if not known(path) or not path.isprintable() or re.search(r"[*?]|\{.*,|\s$", path):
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


def _telling(words: Sequence[str]) -> int:
    if words[0] in _MILD.split():
        return 1
    if words[0] not in _WITH_SUBCOMMANDS.split() and not words[0].startswith("python"):
        return len(words)
    count = 2
    while count <= len(words) and words[count - 1] in _GROUPS.split():
        count += 1
    plain = count <= len(words) and re.fullmatch(r"[A-Za-z][\w:./-]*", words[count - 1])
    return count if plain and words[count - 1] not in _TOO_WIDE.split() else len(words)
