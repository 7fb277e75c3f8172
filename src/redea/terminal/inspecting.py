"""The terminal's commands that show what the model is given: requests and summaries."""

import re

from redea.errors import RedeaError, UsageError
from redea.service.client import slash_command
from redea.session import events as e
from redea.session.messages import Call
from redea.terminal.menu import Menu, Option
from redea.terminal.rows import cut, indented, plain
from redea.terminal.session import Terminal
from redea.text import count
from redea.tools.catalog import describe
from redea.views.model_input import INEXACT, readable

_PREVIEW_LINES = 8


async def request(terminal: Terminal, given: str) -> None:
    if given and not (given.isdecimal() and len(given) < 10):
        raise UsageError("/request takes the number of a reply's event. Alone, it lists them.")
    if (seq := int(given) if given else await _pick_step(terminal)) is None:
        return
    found = await terminal.client.request(terminal.session, seq)
    terminal.say(f"The request to {found.model} before event {found.seq}:", "bold")
    terminal.screen.print_text(readable(found))
    if not found.exact:
        terminal.say(INEXACT, "yellow")


async def _pick_step(terminal: Terminal) -> int | None:
    events = await terminal.client.events(terminal.session)
    if not (steps := [x for x in events if isinstance(x, e.AssistantMessage | e.RequestFailed)]):
        raise RedeaError("The model has been sent nothing yet.")
    options = [Option(_title(step), f"event {step.seq}") for step in reversed(steps)]
    chosen = await terminal.screen.choose(Menu("The request of which step?", options, search=True))
    return None if chosen is None else steps[-1 - chosen].seq


def _title(step: e.AssistantMessage | e.RequestFailed) -> str:
    blocks = step.blocks if isinstance(step, e.AssistantMessage) else ()
    return step.text or "; ".join(describe(b) for b in blocks if isinstance(b, Call)) or "(empty)"


async def compact(terminal: Terminal, given: str) -> None:
    if re.fullmatch(r"(show|undo)\s+(?![1-9][0-9]{0,8}$)\S+", given):  # a mistake, not a focus
        raise UsageError(
            "/compact show and /compact undo take the number of a compaction's event. Alone, each "
            "acts on the latest."
        )
    if not (shown := re.fullmatch(r"show(?:\s+([0-9]{1,9}))?", given)):
        await terminal.send(slash_command("compact", given))
        return
    in_effect = (await terminal.client.status(terminal.session)).compactions
    if not (shown[1] or in_effect):
        raise RedeaError("No compaction is in effect.")
    await _show_compaction(terminal, int(shown[1] or in_effect[-1]), whole=True)
    if len(in_effect) > 1:
        terminal.say(f"The compactions in effect are events {', '.join(map(str, in_effect))}.")


async def show_new_summary(terminal: Terminal, event: e.Event) -> None:
    """Show a compaction that a person asked for, and say how to see any other summary."""
    if not isinstance(event, e.Compaction) or terminal.status.watching:
        return
    if event.actor:
        await _show_compaction(terminal, event.seq, whole=False)
    if event.actor or event.text:
        seq = event.seq
        terminal.say(f"/compact show {seq} prints it all, and /compact undo {seq} restores it.")


async def _show_compaction(terminal: Terminal, seq: int, *, whole: bool) -> None:
    view, screen = await terminal.client.compaction(terminal.session, seq), terminal.screen
    lines = [line for line in view.replaced.split("\n") if line]
    terminal.say(
        f"It replaced {count(len(lines), 'line')}:" if lines else "It replaced nothing.", "bold"
    )
    if whole:
        screen.print_text(view.replaced)
    else:
        shown = ["…"] * (len(lines) > _PREVIEW_LINES) + lines[-_PREVIEW_LINES:]
        rows = [cut(plain(line[:400], "dim"), screen.width - 2) for line in shown]
        screen.print(indented(rows, "  ", "  "), gap=False)
    if view.summary:
        terminal.say("The model has this instead:", "bold")
        screen.print_text(view.summary)
