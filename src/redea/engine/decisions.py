"""Checking the commands with which a person decides something. Senders check them too."""

from redea.errors import RedeaError
from redea.session.commands import Approve, Deny, Settle
from redea.session.events import ApprovalDecided, Settled, ToolStarted
from redea.session.ledger import Ledger
from redea.session.state import State


def decision(state: State, command: Approve | Deny) -> ApprovalDecided:
    if (request := state.approvals.get(command.request)) is None:
        raise RedeaError(f"Request {command.request} is not waiting for a decision.")
    if isinstance(command, Deny):
        return ApprovalDecided(request.seq, False, command.actor, reason=command.reason)
    if request.approvers and command.actor not in request.approvers:
        raise RedeaError(
            f"Only {' or '.join(request.approvers)} may approve request {request.seq}, "
            f"and this approval came from {command.actor}."
        )
    scope = command.scope if request.rules else "once"
    rules = () if scope == "once" else request.rules
    return ApprovalDecided(request.seq, True, command.actor, scope, command.answer, rules)


def settled(ledger: Ledger, command: Settle) -> Settled:
    if (started := ledger.unknown.get(command.started)) is None:
        raise RedeaError(f"Event {command.started} is not a call with an unknown outcome.")
    return settlement(started, command.happened, command.actor, command.note)


def settlement(started: ToolStarted, happened: bool, actor: str, note: str) -> Settled:
    verdict = "did take effect" if happened else "did not take effect"
    text = f"The call `{started.summary}` {verdict}, according to {actor}. {note}".strip()
    return Settled(started.seq, started.call, happened, actor, text, note)
