"""The terminal's commands that go to another session, or back to an earlier point of this one."""

import time

from msgspec.structs import replace

from redea.config.paths import local_user
from redea.errors import RedeaError, UsageError
from redea.session.events import UserMessage
from redea.terminal.menu import Menu, Option
from redea.terminal.session import Terminal
from redea.text import duration
from redea.views.rewinds import Preview, RewindRequest, describe_rewind


def _ago(then: float) -> str:
    seconds = max(time.time() - then, 0)
    if seconds >= 86400:
        return time.strftime("%d %b %Y", time.localtime(then))
    largest_unit = duration(int(seconds)).split()[:2]  # "3 h" of "3 h 20 min"
    return f"{' '.join(largest_unit)} ago"


async def new(terminal: Terminal, _: str) -> None:
    await terminal.require_idle()
    await terminal.enter(None)


async def pick_session(terminal: Terminal) -> str | None:
    rows = [row for row in await terminal.client.recent_sessions() if row.id != terminal.session]
    if not rows:
        terminal.say("There is no earlier session in this workspace.")
        return None
    options = [
        Option(r.prompt or "(no prompt)", f"{r.id} · {r.status} · {_ago(r.updated)}") for r in rows
    ]
    chosen = await terminal.screen.choose(Menu("Resume a session", options, search=True))
    return None if chosen is None else rows[chosen].id


async def resume(terminal: Terminal, given: str) -> None:
    await terminal.require_idle()
    known = [row.id for row in await terminal.client.recent_sessions() if row.id.startswith(given)]
    session = (known[0] if len(known) == 1 else given) if given else await pick_session(terminal)
    if session == terminal.session and terminal.status.running:  # its run was cut off
        await terminal.open_and_resume()
    elif session and session != terminal.session:
        await terminal.enter(session)


async def fork(terminal: Terminal, given: str) -> None:
    await terminal.require_idle()
    if given and not (given.isdecimal() and len(given) <= 12):
        raise UsageError("/fork takes the number of an event, as /tree shows them.")
    source = terminal.session
    forked = await terminal.client.fork(source, int(given) if given else None, isolate=True)
    await terminal.enter(forked.id, replay=False)
    how = f"It has its own copy of the files, which /merge brings in. /resume {source} goes back."
    terminal.say("\n".join([f"This is now the fork {forked.id}. {how}", *forked.warnings]))


async def _prompts(terminal: Terminal) -> list[UserMessage]:
    """The user's messages on the present branch, the latest first."""
    await terminal.require_idle()
    events = await terminal.client.events(terminal.session, 0)
    if not (prompts := [event for event in events if isinstance(event, UserMessage)]):
        raise RedeaError("There is no message to go back to.")
    return prompts[::-1]


async def rewind(terminal: Terminal, given: str) -> None:
    if given:
        await terminal.require_idle()
        if not given.isdecimal() or len(given) > 12:
            raise UsageError("/rewind takes the number of an event, as /tree shows them.")
        await _go_back(terminal, int(given), "")
        return
    prompts = await _prompts(terminal)
    options = [Option(prompt.text, _ago(prompt.time)) for prompt in prompts]
    menu = Menu("Rewind to before which message?", options, search=True)
    if (chosen := await terminal.screen.choose(menu)) is not None:
        await _go_back(terminal, prompts[chosen].seq - 1, prompts[chosen].text)


async def undo(terminal: Terminal, _: str) -> None:
    last = (await _prompts(terminal))[0]
    await _go_back(terminal, last.seq - 1, last.text)


async def _go_back(terminal: Terminal, seq: int, prompt: str) -> None:
    """Preview a rewind, ask what should go back, and put `prompt` in the input for another try."""
    client, session = terminal.client, terminal.session
    both = RewindRequest(seq, local_user())
    found = await client.rewind(session, both, preview=True)
    terminal.say(describe_rewind(found, conversation=True, done=False), "")
    advice = f"To keep some files and rewind the rest: redea rewind {session} {seq} --keep PATH"
    note = advice if found.conflicts else ""
    if (request := await terminal.confirm("Rewind?", _ways_back(both, found), note)) is None:
        return
    done = await client.rewind(session, request, preview=False)
    await terminal.catch_up()
    with_git = ", and choose git too" if done.git_changes else ""
    terminal.say(f"To undo this: /rewind {done.undo_to}{with_git}")
    if request.conversation and not terminal.screen.composer.text:
        terminal.screen.composer.put(prompt)


def _ways_back(both: RewindRequest, found: Preview) -> dict[str, RewindRequest]:
    """The rewinds to offer, by label, given the preview of one of conversation and files."""
    ways = {}
    changes_files = found.changes or found.git_changes or found.merged
    if not found.conflicts:
        ways["Rewind the conversation and the files"] = both
    if found.conflicts or changes_files:
        ways["Rewind the conversation only"] = replace(both, files=False)
    if changes_files and not found.conflicts:
        ways["Rewind the files only"] = replace(both, conversation=False)
    if found.git_stays and not found.conflicts:
        ways["Rewind the conversation, the files and git"] = replace(both, git=True)
    if found.left:
        label = "Rewind the conversation and the files, with those that would stay"
        ways[label] = replace(both, include=["."])
    return ways
