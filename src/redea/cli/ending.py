"""How a run's end is shown: the answer, what is still open, and the exit status."""

import sys

from redea.cli.progress import Progress, is_terminal
from redea.engine.folding import Folded
from redea.engine.log import Log
from redea.session.events import RunEnded
from redea.text import count, dollars, duration, safe
from redea.views.transcript import Line

STATUSES = {"done": 0, "failed": 1, "waiting": 3, "limit": 4, "interrupted": 130}


def shown(answer: str) -> str:
    return (safe(answer) if sys.stdout.isatty() else answer).removesuffix("\n")


def report(
    session: str, log: Folded | Log, ended: RunEnded, progress: Progress, begun: int, *, json: bool
) -> None:
    """The requests up to `begun` are shown again, since their events were not."""
    ledger = log.ledger
    if ended.outcome == "done":
        if not json and not (is_terminal(sys.stdout) and progress.streamed_answer):
            print(shown(ended.text), flush=True)
    elif ended.outcome != "waiting" and (text := progress.unshown(ended.text)):
        progress.show(Line("bad" if ended.outcome == "failed" else "warning", text))
    if ended.outcome == "limit" and ledger.task:
        progress.show(Line("quiet", "If that is the workers' own limit, raise it on the workers."))
    for request in log.state.approvals.values():
        if request.seq <= begun:
            progress.show(*progress.transcript.lines(request), *progress.how_to_answer(request))
    for started in ledger.unknown.values():
        settle = f"redea settle {session} --call {started.seq} happened|not-happened"
        progress.show(
            Line("warning", f"Still unknown: {started.summary}\n  Once you know: {settle}")
        )
    facts = [ended.outcome, count(ledger.spent.steps, "step"), duration(ledger.spent.seconds)]
    facts += [dollars(ledger.spent.cost)] if ledger.spent.cost else []
    facts.append(f"session {session}" if ended.outcome == "done" else f"redea resume {session}")
    progress.show(Line("quiet", " · ".join(facts)))
