"""The commands that move between sessions, or back within one."""

import time
from typing import TYPE_CHECKING

from redea.errors import RedeaError, UsageError
from redea.session.events import UserMessage
from redea.terminal.menu import Menu, Option
from redea.text import duration
from redea.views.rewinds import describe_rewind

if TYPE_CHECKING:
    from redea.terminal.app import Terminal

# Whether the conversation goes back, and whether the files do.
_WAYS = {
    "Rewind the conversation and the files": (True, True),
    "Rewind the conversation only": (True, False),
    "Rewind the files only": (False, True),
}


def _ago(then: float) -> str:
    seconds = max(time.time() - then, 0)
    if seconds >= 86400:
        return time.strftime("%d %b %Y", time.localtime(then))
    return f"{' '.join(duration(int(seconds)).split()[:2])} ago"


async def _require_rest(terminal: "Terminal") -> None:
    await terminal.settle()
    if terminal.busy:
        raise RedeaError("A run is under way. Press Esc to interrupt it first.")


async def new(terminal: "Terminal", _: str) -> None:
    await _require_rest(terminal)
    await terminal.enter(None)


async def pick_session(terminal: "Terminal") -> str | None:
    rows = [row for row in await terminal.link.sessions() if row.id != terminal.session]
    if not rows:
        terminal.say("There is no earlier session in this workspace.")
        return None
    options = [
        Option(r.prompt or "(no prompt)", f"{r.id} · {r.status} · {_ago(r.updated)}") for r in rows
    ]
    chosen = await terminal.screen.choose(Menu("Resume a session", options, search=True))
    return None if chosen is None else rows[chosen].id


async def resume(terminal: "Terminal", given: str) -> None:
    await _require_rest(terminal)
    known = [row.id for row in await terminal.link.sessions() if row.id.startswith(given)]
    session = (known[0] if len(known) == 1 else given) if given else await pick_session(terminal)
    if session == terminal.session and terminal.standing.running:  # its run was cut off
        await terminal.link.open(session)
    elif session and session != terminal.session:
        await terminal.enter(session)


async def fork(terminal: "Terminal", _: str) -> None:
    await _require_rest(terminal)
    source = terminal.session
    await terminal.enter(await terminal.link.fork(source), replay=False)
    terminal.say(f"This is now the fork {terminal.session}. /resume {source} goes back.")


async def _prompts(terminal: "Terminal") -> list[UserMessage]:
    await _require_rest(terminal)
    events = await terminal.link.events(terminal.session, 0)
    if not (prompts := [event for event in events if isinstance(event, UserMessage)]):
        raise RedeaError("There is no message to go back to.")
    return prompts[::-1]


async def rewind(terminal: "Terminal", given: str) -> None:
    if given:
        await _require_rest(terminal)
        if not given.isdecimal() or len(given) > 12:
            raise UsageError("/rewind takes the number of an event, as /tree shows them.")
        await _go_back(terminal, int(given), "")
        return
    prompts = await _prompts(terminal)
    options = [Option(prompt.text, _ago(prompt.time)) for prompt in prompts]
    menu = Menu("Rewind to before which message?", options, search=True)
    if (chosen := await terminal.screen.choose(menu)) is not None:
        await _go_back(terminal, prompts[chosen].seq - 1, prompts[chosen].text)


async def undo(terminal: "Terminal", _: str) -> None:
    last = (await _prompts(terminal))[0]
    await _go_back(terminal, last.seq - 1, last.text)


async def _go_back(terminal: "Terminal", seq: int, prompt: str) -> None:
    link, session, head = terminal.link, terminal.session, terminal.standing.seq
    found = await link.rewind(session, seq, conversation=True, files=True, preview=True)
    terminal.say(describe_rewind(found, conversation=True, done=False), "")
    ways = list(_WAYS)[1:2] if found.conflicts else list(_WAYS)[: 3 if found.changes else 1]
    advice = f"To keep some files and rewind the rest: redea rewind {session} {seq} --keep PATH"
    menu = Menu("Rewind?", [*map(Option, ways), Option("No")], note=advice * bool(found.conflicts))
    if (chosen := await terminal.screen.choose(menu)) is None or chosen == len(ways):
        terminal.say("Nothing was changed.")
        return
    conversation, files = _WAYS[ways[chosen]]
    await link.rewind(session, seq, conversation=conversation, files=files, preview=False)
    await terminal.settle()
    terminal.say(f"To undo this: /rewind {head}")
    if conversation and not terminal.screen.composer.text:
        terminal.screen.composer.put(prompt)
