"""Decides whether a call or a connection may go ahead: by the rules, or by a person's approval."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from redea.config.loading import mode_of
from redea.context.truncation import clip
from redea.engine.access.binding import Description, fingerprints, last_approved, too_large
from redea.engine.access.command_inputs import CommandInputs
from redea.engine.access.network_approval import NetworkApproval
from redea.engine.access.pushes import PlannedPush
from redea.engine.log import Log
from redea.policy.judge import Policy, Subject, Verdict
from redea.policy.offers import path_offer
from redea.policy.rules import Rule
from redea.policy.settings import DENY, Mode
from redea.policy.shell.effects import changed_paths, only_prints, stages_everything
from redea.sandbox.contract import FileError, Fingerprint
from redea.sandbox.paths import moved
from redea.sandbox.settings import BACKEND, GIT_LOGIN, OUTSIDE
from redea.session.changes import digest_of
from redea.session.events import (
    ApprovalRequested,
    ToolResult,
)
from redea.session.state import CallState
from redea.settings.declare import Settings
from redea.text import abridged
from redea.tools.catalog import describe
from redea.tools.contract import Action, Context, Outcome, Tool
from redea.tools.session_tools import Question, ask_tool

MAX_PREVIEW = 200_000  # bytes
_RUNS_OUTSIDE = "It runs outside the sandbox, with all your rights, files and logins."
_STAGES_HELD = (
    "Nothing ran. Git has a newer version of {} than the disk, where the change waits for the "
    "user. Staging everything would revert it, so name the files to add or commit."
)
RUNS_LATER = "Such a file makes programs run outside the sandbox, without being asked to."


class Permissions:
    """The rules and grants that are in force in one session.

    A grant is an allow rule that a person added, by approving with the scope `session` or `always`.
    """

    def __init__(
        self,
        log: Log,
        settings: Callable[[], Settings],
        saved_grants: Callable[[], Sequence[str]],
        parent_grants: Callable[[], Sequence[str]],
        tools: Callable[[], Collection[str]],
        *,
        allows_network_grants: bool,
        copied_from: str | None = None,
        is_repeated: bool = False,
    ) -> None:
        """If the files are a copy, the rules see them in the folder they were `copied_from`."""
        self._log, self._settings, self._copied_from = log, settings, copied_from
        self._tools = tools
        self._saved_grants, self._parent_grants, self._allows_network_grants = (
            saved_grants,
            parent_grants,
            allows_network_grants,
        )
        self._cached: tuple[object, Policy] | None = None
        self.network = NetworkApproval(log, settings, self.grants, is_repeated)

    @property
    def mode(self) -> Mode:
        return "read-only" if self._log.state.directors.read_only else mode_of(self._settings())

    def grants(self) -> list[str]:
        """The rules that approvals have allowed: for good, in a parent, and in this session."""
        state = self._log.state
        # An attempt has a copy of its parent's grants, which the parent may have taken back since.
        own = [] if state.parent_session else self._log.ledger.unrevoked(state.grants)
        grants = [*self._saved_grants(), *self._parent_grants(), *own]
        # A worker of the fleet never asks for network access, so it ignores a grant of that.
        return [
            rule
            for rule in grants
            if self._allows_network_grants or not rule.startswith("network(")
        ]

    def allow_rules(self) -> list[Rule]:
        """The allow rules of the settings, and the grants that are not about the network."""
        return self._policy(self.mode).allow

    @property
    def workspace(self) -> str:
        """The folder that the rules are about."""
        return self._copied_from or self._log.state.workspace

    def _policy(self, mode: Mode) -> Policy:
        settings, workspace, tools = self._settings(), self.workspace, self._tools()
        grants = [rule for rule in self.grants() if not rule.startswith("network(")]
        basis = settings, mode, workspace, grants, tools
        if self._cached is None or self._cached[0] != basis:
            confined = settings[BACKEND] != "none"
            policy = Policy(settings, mode, workspace, grants, confined=confined, tools=tools)
            self._cached = basis, policy
        return self._cached[1]

    def _in_original(self, path: str) -> str:
        return moved(path, self._log.state.workspace, self.workspace)

    def _subject(
        self, tool: str, command: str | None, reads: Sequence[str], edits: Sequence[str]
    ) -> Subject:
        """A call as the rules see it, which is in the real folder."""
        state = self._log.state
        command = command and command.replace(state.workspace, self.workspace)
        reads, edits = (tuple(map(self._in_original, paths)) for paths in (reads, edits))
        variables = {
            name: value and value.replace(state.workspace, self.workspace)
            for name, value in state.variables.items()
        }
        return Subject(tool, command, reads, edits, self._in_original(state.cwd), True, variables)

    def judge_files(
        self, tool: str, *, reads: Sequence[str] = (), edits: Sequence[str] = ()
    ) -> Verdict:
        """What the rules say to touching these resolved paths. The mode asks nothing."""
        return self._policy(self.mode).judge(self._subject(tool, None, reads, edits))

    def may_apply(self, rules: Sequence[str], subject: Subject) -> bool:
        """Whether one of these rules applies to a call, or might."""
        policy = Policy(Settings({DENY.key: tuple(rules)}), "auto", self.workspace)
        seen = self._subject(subject.tool, subject.command, subject.reads, subject.edits)
        return policy.judge(seen).decision != "allow"

    def objection_to(self, script: str) -> str:
        """Why a script that the user's command file names may not run unasked, or ""."""
        mode = self.mode if self._settings()[BACKEND] == "none" else "auto"
        return self._policy(mode).judge(self._subject("bash", script, (), ())).reason

    def intended_by(self, actor: str, command: str) -> list[str]:
        """The files that a person's own command plainly changes, if they could approve that.

        What a script or an installer changes besides may be the model's doing.
        """
        named = changed_paths(command, os.path.realpath(self._log.state.cwd))
        matches = (glob.glob(glob.escape(one).replace("[*]", "*")) or [one] for one in named)
        # No link is followed, since the model may have made it.
        paths = (os.path.normpath(path) for found in matches for path in found)
        return [
            path
            for path in paths
            if actor in (self.judge_files("bash", edits=(path,)).approvers or (actor,))
        ]

    def offers(self, paths: Sequence[str]) -> tuple[str, ...]:
        """The rules that would allow changes to just these files, if each can have one."""
        rules = [path_offer("edit", path, self.workspace, exact=True) for path in paths]
        return tuple(filter(None, rules)) if all(rules) else ()

    async def check_call(
        self,
        ctx: Context,
        call_state: CallState,
        tool: Tool,
        action: Action,
        pushes: Sequence[PlannedPush],
    ) -> ToolResult | ApprovalRequested | None:
        """A denial or a request for approval to record, or None if the planned call may run."""
        call, redact = call_state.call, ctx.redactor.text
        verdict = await self._judge(ctx, call.name, tool, action)
        verdict = self._ask_if_as_user(verdict, action, pushes)
        if action.command and (reverted := await self._would_revert(ctx, action.command)):
            return ToolResult(call.id, call.name, "error", _STAGES_HELD.format(reverted))
        if verdict.decision == "deny":
            return ToolResult(call.id, call.name, "denied", redact(f"Not run. {verdict.reason}"))
        if verdict.decision == "allow":
            return None
        inputs, files, digest = await _bind(ctx, call_state, tool, action, pushes)
        # A call is judged again after its approval, which counts if nothing has changed since.
        if (request := call_state.request) and (decision := call_state.decision):
            entitled = not verdict.approvers or decision.actor in verdict.approvers
            if decision.approved and entitled and request.digest == digest:
                return None
        shown, has_lapsed = Description(ctx, files), call_state.decision is not None
        always_asks = action.needs_approval or action.approvers is not None
        if files and not action.edits and (has_lapsed or always_asks):  # an edit shows its own diff
            await shown.add_contents(await last_approved(ctx, files), only_changes=not always_asks)
        else:
            await shown.add_folders()
        reasons = [_lapse(shown.changed) * has_lapsed, verdict.reason, too_large(files)]
        preview = action.preview() if action.preview else action.command or call.arguments
        title = describe(call if action.approvers is None else replace(call, arguments=preview))
        return ApprovalRequested(
            call.id,
            call.name,
            redact(title),
            redact(" ".join(filter(None, reasons))),
            digest,
            "\n".join(
                [clip(redact(preview), MAX_PREVIEW), *map(redact, inputs.lines + shown.lines)]
            ),
            verdict.rules if all(redact(rule) == rule for rule in verdict.rules) else (),
            verdict.approvers,
            choices=tuple(map(redact, action.choices or ())),
            snapshot=shown.save(),
            needs=OUTSIDE.key if action.outside else GIT_LOGIN.key if pushes else "",
        )

    async def _would_revert(self, ctx: Context, command: str) -> str:
        """The held files, as after a pull, whose old content this command would stage."""
        held = [change for request in self._log.state.held_requests for change in request.held]
        if not (held and stages_everything(command, ctx.cwd)):
            return ""
        changes = await ctx.sandbox.describe_held(held)
        return ", ".join(abridged([one.path for one in changes if one.is_staged], 5))

    def judge_push(self, words: Sequence[str]) -> Verdict:
        """What the rules say to a `git push`. It is asked about unless a rule allows it."""
        if self.mode == "read-only":
            return Verdict("deny", "The mode is read-only.")
        return self._policy("ask").judge_push(words)

    def _judge_planned(self, push: PlannedPush) -> Verdict:
        """A rule such as `git push origin fix-*` also allows `git push origin HEAD:fix-1`."""
        verdict = self.judge_push(push.words)
        by_destination = [re.sub(r"^[\w/.-]+:(?=\w[\w/.-]*$)", "", x) for x in push.words[3:]]
        other = self.judge_push([*push.words[:3], *by_destination])
        return other if (verdict.decision, other.decision) == ("ask", "allow") else verdict

    def _ask_if_as_user(
        self, verdict: Verdict, action: Action, pushes: Sequence[PlannedPush]
    ) -> Verdict:
        """No mode allows a push with the user's login, and nothing allows a command outside."""
        if verdict.decision == "deny" or not (action.outside or pushes):
            return verdict
        if self.mode == "read-only":
            return Verdict("deny", "The mode is read-only.")
        if action.outside:
            return Verdict("ask", _RUNS_OUTSIDE, approvers=verdict.approvers)
        unruled = [self._judge_planned(push) for push in pushes]
        if denial := next((one for one in unruled if one.decision == "deny"), None):
            return denial
        if verdict.decision == "allow" and all(one.decision == "allow" for one in unruled):
            return verdict
        offers = (verdict if verdict.decision == "ask" else unruled[0]).rules
        if offers and self._allows_network_grants:
            offers += tuple(dict.fromkeys(grant for push in pushes for grant in push.grants))
        reason = " ".join([*map(str, pushes), verdict.reason]).strip()
        return Verdict("ask", reason, offers, verdict.approvers)

    async def _judge(self, ctx: Context, name: str, tool: Tool, action: Action) -> Verdict:
        runs_command = action.command and tool.confined and self.mode == "auto"
        too_weak = (await ctx.sandbox.probe()).ask_first if runs_command else ""
        mode = "auto" if action.is_approved and self.mode == "ask" else self.mode
        acts_outside = not (tool.confined or tool.effect == "read" or action.harmless)
        is_planning = self._log.state.directors.read_only and not self._log.state.workflow
        if is_planning and acts_outside and not tool.server:
            return Verdict("deny", f"The mode is read-only, and `{name}` can make changes.")
        # Only a person can tell whether a tool of an MCP server merely reads.
        policy = self._policy("ask" if too_weak or (is_planning and acts_outside) else mode)
        subject = self._subject(action.target or name, action.command, action.reads, action.edits)
        subject = replace(subject, harmless=action.harmless or tool.effect == "read")
        resolved = {}
        for path in policy.paths_to_resolve(subject):
            with contextlib.suppress(FileError):
                own = moved(path, self.workspace, ctx.workspace)
                resolved[path] = self._in_original(await ctx.sandbox.resolve(own))
        verdict = policy.judge(subject, resolved)
        if verdict.decision == "ask" and is_planning and acts_outside:
            verdict = replace(verdict, reason="In plan mode, allow it only if it changes nothing.")
        if verdict.decision == "ask" and too_weak:
            return replace(verdict, reason=too_weak)
        if verdict.decision != "deny" and tool.confined:
            verdict = await self._ask_if_auto_run(ctx, action, verdict)
        if verdict.decision != "deny" and action.caution:
            return Verdict("ask", action.caution, approvers=verdict.approvers)
        if verdict.decision != "deny" and action.choices is not None:
            return Verdict("ask", "The model asks.")
        if verdict.decision != "deny" and action.approvers is not None:
            return _ask_named(action.approvers, verdict.approvers)
        if verdict.decision == "allow" and action.needs_approval and not policy.has_grant_for(name):
            # In a workflow an approval covers one step, so no rule is offered for later ones.
            rules = () if self._log.state.workflow else (f"tool({name})",)
            return Verdict("ask", f"`{name}` always needs approval.", rules)
        return verdict

    async def _ask_if_auto_run(self, ctx: Context, action: Action, verdict: Verdict) -> Verdict:
        paths = [
            path
            for path in action.edits
            if await ctx.sandbox.needs_approval(path, content=action.contents.get(path))
        ]
        if not paths:
            return verdict
        rules = (
            (*verdict.rules, *self.offers(paths))
            if verdict.rules or verdict.decision == "allow"
            else ()
        )
        reason = f"It changes {', '.join(paths)}. {RUNS_LATER}"
        return Verdict("ask", reason, tuple(dict.fromkeys(rules)), verdict.approvers)


def _ask_named(named: tuple[str, ...], by_rule: tuple[str, ...]) -> Verdict:
    """The verdict on a workflow's request. Its approver must be named by it and by the rules."""
    approvers = tuple(name for name in named if name in by_rule) if named and by_rule else None
    if approvers == ():
        return Verdict("deny", "No one is named by both this step and policy.approvers.")
    return Verdict("ask", "The workflow asks.", (), approvers or named or by_rule)


async def has_approval(
    ctx: Context, call_state: CallState, tool: Tool, action: Action, pushes: Sequence[PlannedPush]
) -> bool:
    """Whether a person has approved the call as it is now, whatever the rules say to it."""
    request, decision = call_state.request, call_state.decision
    if not (request and decision and decision.approved):
        return False
    *_, digest = await _bind(ctx, call_state, tool, action, pushes)
    return digest == request.digest


async def _bind(
    ctx: Context, call_state: CallState, tool: Tool, action: Action, pushes: Sequence[PlannedPush]
) -> tuple[CommandInputs, dict[str, Fingerprint], str]:
    """What decides a call's effect: its command's inputs, its files, and a digest of all that."""
    inputs = CommandInputs(ctx)
    if action.command:
        inputs.add_surroundings(with_variables=not action.outside)
        await inputs.add(action.command, ctx.cwd)
    files = await _bound_files(ctx, tool, action, inputs.paths)
    return inputs, files, _digest(ctx, call_state, action, files, [*inputs.git, *map(str, pushes)])


async def _bound_files(
    ctx: Context, tool: Tool, action: Action, of_command: Sequence[str]
) -> dict[str, Fingerprint]:
    """The files and folders that decide what a call does."""
    paths = [*action.reads, *action.edits, *of_command]
    # A log that grows in some folder must not keep a mere search of it from being approved.
    only_looks = only_prints(action.command, ctx.cwd) if action.command else tool.effect == "read"
    return await fingerprints(ctx, paths, confined=tool.confined, trees=not only_looks)


def _digest(
    ctx: Context,
    call_state: CallState,
    action: Action,
    found: Mapping[str, Fingerprint],
    git: Sequence[str],
) -> str:
    """A digest of the call, and of its files and commits. An approval holds for this alone."""
    files = [(one.path, one.kind, one.digest) for one in found.values() if one.kind != "unreadable"]
    facts = [call_state.call.name, call_state.call.arguments, ctx.cwd, action.intent, ascii(files)]
    variables = sorted(ctx.variables.items()) if action.command else []
    return digest_of(msgspec.json.encode([*facts, *git, *variables]))


def _lapse(changed: Sequence[str]) -> str:
    if not changed:
        return "The earlier approval lapsed, because what it concerned has changed."
    return (
        f"The earlier approval lapsed, because {', '.join(abridged(changed, 3))} changed. "
        "If a program keeps writing there, stop it before you approve."
    )


def question_tool(log: Log) -> Tool:
    """The `ask` tool. Its question is an approval request, and the decision's reason the answer."""

    async def plan(ctx: Context, asked: Question) -> Action:
        async def run() -> Outcome:
            call_state = log.state.open_call(ctx.call)
            assert call_state and call_state.decision
            return Outcome(f"The user answered: {call_state.decision.reason or 'yes'}")

        return Action(run, preview=lambda: asked.question, harmless=True, choices=asked.choices)

    return ask_tool(plan)
