"""Saves the commits of a task's checkout in the journal, from which any worker can restore them.

Git runs in a sandbox, so nothing is saved that the task's own commands could not read.
"""

from msgspec.structs import replace

from redea.engine.log import Log
from redea.engine.recording.commits import Place
from redea.sandbox.capture import capture
from redea.sandbox.contract import Command
from redea.session.events import Alert, CommitsSaved

MAX_PACK_MB = 512
_DEADLINE = 600.0  # seconds
_TOO_LARGE = "unsaved commits"  # the topic of an alert
_LIST = """set -e; head=$(git symbolic-ref -q HEAD || git rev-parse HEAD); echo "HEAD $head"
git stash list --format='stash %H'
git for-each-ref --format='%(refname) %(objectname)' refs/heads refs/tags refs/notes"""
# Without compression or deltas, the store finds what two packs share, and `purge` finds a secret.
_PACK = """set -o pipefail; git rev-list --objects --ignore-missing --stdin |
git pack-objects -q --stdout --compression=0 --window=0 --no-reuse-object"""


async def save_commits(log: Log, place: Place) -> None:
    """Record the refs with all their objects that the task's commit lacks, if they have changed."""
    ledger = log.ledger
    assert ledger.task
    if (listed := await place.run(_LIST)) is None:
        return  # the repository is gone or broken, so what was saved last stays
    rows = [line.partition(" ")[::2] for line in listed.split("\n")]
    head, last = rows[0][1], ledger.commits
    refs = {name: target for name, target in rows if name.startswith("refs/")}
    stashes = tuple(target for name, target in rows if name == "stash")
    if last and last.pack and (last.head, last.refs, last.stashes) == (head, refs, stashes):
        return
    tips = [refs.get(head, head), *refs.values(), *stashes, ledger.branch_commit]
    wanted = "".join(f"{tip}\n" for tip in tips if tip.isalnum()) + f"^{ledger.task.commit}\n"
    command = Command(_PACK, place.folder, {}, _DEADLINE, "pipe", stderr=False)
    status, pack = await capture(place.sandbox, command, MAX_PACK_MB << 20, wanted.encode())
    saved = CommitsSaved(head, refs, stashes, "")
    if not status and len(pack) < MAX_PACK_MB << 20:
        saved = replace(saved, pack=log.put_blob(pack))
    elif _TOO_LARGE not in log.state.alerted:
        why = "git cannot read them" if status else f"they are over {MAX_PACK_MB} MB"
        log.record(Alert(f"The task's commits stay on this worker, since {why}.", _TOO_LARGE))
    log.record(saved)
