"""Brings the work of a task that is done to its branch.

The push is a reconciled effect. Its commit is in the journal before it starts, and the worker looks
at the branch first, so after a crash it is finished and never repeated. No push is ever forced:
each commit follows the one that was pushed before it.
"""

from redea.engine.history.changes import EVERYTHING, since
from redea.engine.recording.saved_commits import save_commits
from redea.engine.runtime import Runtime
from redea.errors import RedeaError
from redea.session.events import Notice, Pushed, PushStarted

_SAME_FILES = 'git diff-tree --quiet "$OLD" "$NEW"'
_MOVE_HEAD = '[ "$(git rev-parse HEAD)" = "$NEW" ] || git reset -q "$NEW" --'


class PushRefused(RedeaError):
    """A push that no other worker could make either."""

    def __init__(self, session: str, branch: str, reason: str) -> None:
        super().__init__(
            f"Nothing was pushed to {branch}, since {reason}. Mend that and resume, or tell the "
            f"task what to change. `redea diff {session}` prints its work."
        )
        self.reason = reason


async def push_work(runtime: Runtime) -> None:
    """Commit what the agent left uncommitted, and push that unless the branch has it."""
    log, ledger = runtime.log, runtime.log.ledger
    assert ledger.task and runtime.files.push
    if runtime.jobs.live:  # if they have changed files, the checks must run again first
        await runtime.end_jobs()
        return
    branch, commit = ledger.task.branch, await _commit_all(runtime, ledger.task.commit)
    if not commit or (ledger.pushed and ledger.pushed.commit == commit):
        log.record(Pushed(branch, commit, ledger.pushed.tip if ledger.pushed else ""))
        return
    await runtime.recording.scan("call")
    await save_commits(log, runtime.place)
    log.record(PushStarted(branch, commit))
    await log.commit()
    try:
        log.record(Pushed(branch, commit, await runtime.files.push(commit)))
    except PushRefused as error:  # or it could not follow a request to mend that
        text = f"Your work is committed as {commit[:12]}, but not pushed, since {error.reason}."
        log.record(Notice(text, "pushed"))
        raise
    text = (
        f"All your work so far is committed and pushed, as {commit[:12]}. Add to it; do not amend."
    )
    log.record(Notice(text, "pushed"))


async def _commit_all(runtime: Runtime, base: str) -> str:
    """Move HEAD to a commit with all of the work, and return that. Empty if there is no work."""
    log, services = runtime.log, runtime.services
    await log.commit()
    changes = (await since(services.store, log.session, 0, EVERYTHING)).own.values()
    earlier, place = log.ledger.branch_commit, runtime.place
    commit = await place.commit_files(changes, log.state.prompt, services.now(), earlier or base)
    if commit and not earlier and await place.succeeds(_SAME_FILES, OLD=base, NEW=commit):
        return ""
    if not (commit and await place.succeeds(_MOVE_HEAD, NEW=commit)):
        raise RedeaError(
            "Nothing was pushed, since git cannot commit in the task's checkout. Send the task a "
            f"message to mend that, or take its work with: redea diff {log.session}"
        )
    return commit
