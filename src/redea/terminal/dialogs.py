"""Asks the user to decide a request for approval, or to answer the model's question."""

from functools import partial

from redea.service.client import envelope
from redea.session.commands import Approve, Deny, Interrupt
from redea.session.events import ApprovalRequested, Scope
from redea.terminal.menu import Menu, Option
from redea.terminal.screen import Screen

Answer = Approve | Deny | Interrupt
_TITLES = {
    "bash": "Run this command?",
    "network": "Allow this connection?",
    "access": "Allow this?",
    "director": "Go ahead?",
}
_TITLES |= dict.fromkeys(("write", "edit", "apply_patch", "files"), "Make this change?")


async def ask_decision(screen: Screen, request: ApprovalRequested, *, can_save: bool) -> Answer:
    """Ask until the user answers a request. `can_save` offers to allow its rule for good."""
    screen.emit("\a")
    ask = _question if request.name == "ask" else partial(_approval, can_save=can_save)
    unprompted = True
    while (answer := await ask(screen, request, unprompted)) is None:
        unprompted = False  # they began to type a reply, and went back
    return answer


async def _approval(
    screen: Screen, request: ApprovalRequested, unprompted: bool, *, can_save: bool
) -> Answer | None:
    rules = ", ".join(request.rules)
    grants: dict[Scope, Option] = {"once": Option("Yes", key="y")}
    if rules:
        grants["session"] = Option(f"Yes, and allow for this session: {rules}")
    if rules and can_save:
        grants["always"] = Option(f"Yes, and always allow in this project: {rules}")
    options = [*grants.values(), Option("No", key="n"), Option("No, and say what to do instead")]
    only = f" Only {' or '.join(request.approvers)} may approve." if request.approvers else ""
    title = _TITLES.get(request.name, f"Allow {request.name}?")
    note = "" if request.name == "director" else request.reason + only
    chosen = await screen.choose(
        Menu(title, options, note=note, unprompted=unprompted, escape="interrupt")
    )
    if chosen is None:
        return Interrupt(**envelope())
    if chosen < len(grants):
        return Approve(request.seq, list(grants)[chosen], **envelope())
    reason = "" if chosen == len(grants) else await screen.ask("What should it do instead?")
    return None if reason is None else Deny(request.seq, reason, **envelope())


async def _question(screen: Screen, request: ApprovalRequested, unprompted: bool) -> Answer | None:
    choices = request.choices
    options = [*map(Option, choices), Option("Type an answer"), Option("Decline to answer")]
    chosen = await screen.choose(
        Menu("The model asks", options, unprompted=unprompted, escape="interrupt")
    )
    if chosen is None:
        return Interrupt(**envelope())
    if chosen > len(choices):
        return Deny(request.seq, **envelope())
    text = choices[chosen] if chosen < len(choices) else await screen.ask("Your answer")
    return Approve(request.seq, answer=text, **envelope()) if text else None
