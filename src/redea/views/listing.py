"""A session in one row."""

from collections.abc import Sequence

from msgspec import Struct

from redea.session import events as e

_PLACES = (e.SessionStarted, e.RunStarted, e.Rewound, e.Forked)
_EDGES = (e.RunStarted, e.RunEnded, e.Rewound, e.Forked)


class Row(Struct):
    id: str
    status: str  # how the last run ended; or "queued", "running", "crashed", "rewound" or "forked"
    updated: float
    workspace: str
    prompt: str
    owner: str | None
    parent: str | None  # for a subagent
    repo: str | None = None  # for a task of the fleet


def row(session: str, first: Sequence[e.Event], last: Sequence[e.Event], owner: str | None) -> Row:
    starts = (x for x in [*last[::-1], *first] if isinstance(x, _PLACES))
    workspace = next((start.workspace for start in starts), "")
    prompt = next((x.text for x in first if isinstance(x, e.UserMessage)), "")
    edge = next((x for x in last[::-1] if isinstance(x, _EDGES)), None)
    repo = next((x.repo for x in first if isinstance(x, e.Submitted)), None)
    status = "running" if owner else "queued" if repo and not edge else "crashed"
    if edge and not isinstance(edge, e.RunStarted):
        status = edge.outcome if isinstance(edge, e.RunEnded) else edge.kind
        status = "imported" if isinstance(edge, e.Forked) and edge.imported else status
    if repo and isinstance(edge, e.RunEnded) and edge.wake_at and edge.wake_at <= edge.time:
        status = "queued"  # it was handed over
    parent = first[0].parent_session if isinstance(first[0], e.SessionStarted) else ""
    prompt = prompt or next((f"{x.workflow}()" for x in first if isinstance(x, e.Proposed)), "")
    updated = max(x.time for x in last)
    return Row(session, status, updated, workspace, prompt, owner, parent or None, repo)
