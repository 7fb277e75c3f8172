"""Whether a planned call may run: by the rules, or by an approval of exactly this action."""

import contextlib

import msgspec

from redea.context.truncation import clip
from redea.engine.bench import Bench
from redea.policy.judge import Subject, Verdict, named_paths
from redea.sandbox.contract import FileError
from redea.session.events import ApprovalRequested, ToolResult
from redea.session.files import digest_of
from redea.session.state import CallState
from redea.tools.catalog import describe
from redea.tools.contract import Action, Tool

_PREVIEW = 200_000


async def objection(
    bench: Bench, progress: CallState, tool: Tool, action: Action
) -> ToolResult | ApprovalRequested | None:
    call, cwd, policy = progress.call, bench.log.state.cwd, bench.policy
    harmless = action.harmless or tool.effect == "read"
    subject = Subject(
        action.target or call.name, action.command, action.reads, action.edits, cwd, harmless
    )
    resolved = {}
    for path in policy.paths_to_resolve(subject):
        with contextlib.suppress(FileError):
            resolved[path] = await bench.sandbox.resolve(path)
    verdict = policy.judge(subject, resolved)
    if verdict.decision == "deny":
        return ToolResult(call.id, call.name, "denied", f"Not run. {verdict.reason}")
    if action.choices is not None:
        verdict = Verdict("ask", "The model asks.")
    if verdict.decision == "allow" and action.needs_approval and call.name not in bench.grants:
        # A workflow's approval is of one artifact, so there is nothing wider to grant.
        rules = () if bench.log.state.workflow else (call.name,)
        verdict = Verdict("ask", f"`{call.name}` always needs approval.", rules)
    if verdict.decision == "allow":
        return None
    digest = await _fingerprint(bench, progress, action)
    reason = verdict.reason
    if progress.request and progress.decision:
        approvers = verdict.approvers
        entitled = not approvers or progress.decision.actor in approvers
        if progress.decision.approved and entitled and progress.request.digest == digest:
            return None
        reason = f"The earlier approval lapsed, because what it concerned has changed. {reason}"
    preview = action.preview() if action.preview else action.command or call.arguments
    return ApprovalRequested(
        call.id,
        call.name,
        bench.redactor.text(describe(call)),
        reason,
        digest,
        clip(bench.redactor.text(preview), _PREVIEW),
        verdict.rules,
        verdict.approvers,
        choices=tuple(map(bench.redactor.text, action.choices or ())),
    )


async def _fingerprint(bench: Bench, progress: CallState, action: Action) -> str:
    cwd = bench.log.state.cwd
    paths = [*action.reads, *action.edits, *named_paths(action.command or "", cwd)]
    files = []
    for path in dict.fromkeys(paths):
        with contextlib.suppress(FileError):
            entry = await bench.sandbox.look(path)
            files.append((entry.path, entry.kind, entry.digest))
    facts = [progress.call.name, progress.call.arguments, cwd, action.intent, ascii(files)]
    return digest_of(msgspec.json.encode(facts))
