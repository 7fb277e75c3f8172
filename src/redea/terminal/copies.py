"""The terminal's commands and questions about isolation, merges and attempts."""

from redea.config.paths import local_user
from redea.errors import RedeaError, UsageError
from redea.terminal.diffs import diff_rows
from redea.terminal.menu import Menu, Option
from redea.terminal.rows import indented
from redea.terminal.session import Terminal
from redea.views.attempts import attempts_table
from redea.views.merges import MergeRequest, describe_merge, request_to_resolve

_ISOLATION = [
    Option("Work in a copy of the files", "/merge brings the work in when you say"),
    Option("Share the folder"),
]


async def offer_isolation(terminal: Terminal) -> None:
    """Before a session begins in a folder where another is at work, offer it a copy of its own."""
    status = terminal.status
    was_offered = terminal.isolation_offered_to == terminal.session
    if status.seq or status.isolated or status.remote or was_offered:
        return
    rows = await terminal.client.recent_sessions()
    if others := [row.id for row in rows if row.owner and not row.isolated]:
        note = (
            f"Session {others[0]} is at work here. Side by side, your diffs and rewinds would mix."
        )
        chosen = await terminal.screen.choose(Menu("Isolate this session?", _ISOLATION, note=note))
        if chosen is None:
            raise RedeaError("Nothing was sent.")
        terminal.isolation_offered_to = terminal.session
        if chosen == 0:
            await terminal.set({"isolate": True})


async def show_diff(terminal: Terminal, session: str) -> None:
    if not (patch := await terminal.client.report(session or terminal.session, "diff")):
        terminal.say(f"{session or 'This session'} has changed no files.")
        return
    rows = diff_rows(patch, terminal.screen.width - 2)
    if not rows[0]:  # `print` adds a blank row of its own
        del rows[0]
    terminal.screen.print(indented(rows, "  ", "  "))


async def merge(terminal: Terminal, branch: str) -> None:
    await terminal.require_idle()
    await merge_session(terminal, terminal.session, branch)


async def merge_session(terminal: Terminal, session: str, branch: str = "") -> None:
    """Preview a merge, ask how it should go, and make it."""
    client, actor = terminal.client, local_user()
    found = await client.merge(session, MergeRequest(actor, branch), preview=True)
    terminal.say(describe_merge(found, done=False), "")
    if found.is_empty and not branch:
        return
    ways = {"Make the branch" if branch else "Merge": MergeRequest(actor, branch)}
    if found.conflicts and session == terminal.session:
        ways["Merge, and have the agent resolve the conflicts"] = MergeRequest(actor, resolve=True)
    if found.left:
        ways["Merge, with those that would stay"] = MergeRequest(actor, include=(*found.left,))
    if (request := await terminal.confirm("Merge?", ways)) is None:
        return
    done = await client.merge(session, request, preview=False)
    await terminal.catch_up()
    if not done.is_complete or done.notes:
        terminal.say(describe_merge(done, done=True), "")
    if done.undo:
        terminal.say(
            f"To undo this: /rewind {done.undo[1]}{', and choose git too' * bool(done.commits)}"
        )
    if done.returned:
        terminal.say("Once the agent has resolved the conflicts, /merge again.")
        await terminal.prompt(request_to_resolve(done.returned))


async def attempts(terminal: Terminal, given: str) -> None:
    """Start attempts at a task, or else show the latest ones and let the user pick."""
    if given:
        count, _, task = given.partition(" ")
        if not (count.isdecimal() and len(count) < 9 and task.strip()):
            raise UsageError(
                "/attempts takes a number and a task, such as /attempts 3 Fix the test."
            )
        await terminal.require_idle()
        await terminal.set({"attempts.count": int(count)})
        await terminal.catch_up()
        status = await terminal.client.status(terminal.session)
        if status.seq and status.attempt_count != int(count):
            raise RedeaError("The task was not sent.")  # the session has said why
        await terminal.prompt(task.strip())
        return
    await terminal.catch_up()
    if not (rows := (await terminal.client.status(terminal.session)).attempts):
        raise RedeaError("This session has made no attempts. /attempts N TASK starts some.")
    terminal.say(attempts_table(rows), "")
    options = [Option(row.id, row.text) for row in rows]
    while (chosen := await terminal.screen.choose(Menu("Look at which?", options))) is not None:
        await show_diff(terminal, (row := rows[chosen]).id)
        if row.merged or terminal.busy:
            continue
        ways = [Option("Look at another"), Option("Use this one")]
        if await terminal.screen.choose(Menu(row.id, ways)) == 1:
            await merge_session(terminal, row.id)
            return
