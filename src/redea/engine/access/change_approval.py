"""Asks the user about the changes to auto-run files that the sandbox holds back."""

import os
from collections.abc import Callable, Sequence

from redea.context.truncation import clip
from redea.engine.access.approval import MAX_PREVIEW, RUNS_LATER, Permissions
from redea.engine.log import Log
from redea.policy.rules import PathRule
from redea.redaction.redactor import Redactor
from redea.sandbox.contract import HeldChange
from redea.session.events import (
    ApprovalRequested,
    ApprovalWithdrawn,
    Notice,
)
from redea.text import abridged


class ChangeApproval:
    """Answers the sandbox about changes to auto-run files, and records its questions."""

    def __init__(
        self, log: Log, permissions: Permissions, redactor: Redactor, wake: Callable[[], None]
    ) -> None:
        self._log, self._permissions, self._redactor, self._wake = log, permissions, redactor, wake

    def allows_change(self, path: str, folder: str) -> bool:
        workspace, other = self._permissions.workspace, os.path.join(folder, "file")
        return any(
            isinstance(rule, PathRule)
            and rule.access == "edit"
            and rule.covers(path, workspace)
            and not rule.covers(other, workspace)
            for rule in self._permissions.allow_rules()
        )

    def waiting(self) -> list[str]:
        return [change for request in self._log.state.held_requests for change in request.held]

    def ask_about(self, changes: Sequence[HeldChange]) -> None:
        left = {change.id: change for change in changes}
        for request in self._log.state.held_requests:
            kept = [left.pop(change) for change in request.held if change in left]
            if len(kept) != len(request.held) or self._reason(kept) != request.reason:
                self._log.record(ApprovalWithdrawn(request.seq))
                self._ask(kept)
        self._ask(list(left.values()))

    def _ask(self, changes: Sequence[HeldChange]) -> None:
        if not changes:
            return
        log, redact = self._log, self._redactor.text
        held, paths = tuple(change.id for change in changes), [change.path for change in changes]
        names = [path.removeprefix(f"{log.state.workspace}/") for path in paths]
        summary = redact(f"change {', '.join(abridged(names, 5))}")
        verdict = self._permissions.judge_files("bash", edits=paths)
        if verdict.decision == "deny":
            said = [f"Nobody is asked to {summary}.", verdict.reason, redact(git_warning(changes))]
            log.record(Notice(" ".join(filter(None, said)), shown=True))
            return
        preview = clip(redact("".join(change.diff for change in changes)), MAX_PREVIEW)
        reason, rules = self._reason(changes), self._permissions.offers(paths)
        log.record(
            ApprovalRequested(
                "", "files", summary, reason, "", preview, rules, verdict.approvers, held=held
            )
        )
        self._wake()

    def _reason(self, changes: Sequence[HeldChange]) -> str:
        text = f"The change is held back. {RUNS_LATER} {git_warning(changes)}"
        return self._redactor.text(text.strip())


def git_warning(changes: Sequence[HeldChange]) -> str:
    """A warning that git has versions which are not approved, or "" if it has none."""
    if not (places := dict.fromkeys(place for change in changes for place in change.in_git)):
        return ""
    return (
        f"Git already has the new content, in {' and '.join(abridged(list(places), 3))}, so a "
        "checkout of yours could install it. Committing the version that is on disk takes it out, "
        "which is a revert if it came with a pull."
    )
