"""The terminal's commands for work under way: the running command, jobs and subagents."""

from typing import cast, get_args

from redea.errors import RedeaError, UsageError
from redea.service.client import envelope
from redea.session import events as e
from redea.session.commands import Background, ControlJob, ControlSubagent, SubagentAction
from redea.terminal import blocks, copies
from redea.terminal.feed import Feed
from redea.terminal.rows import Rows, indented, plain
from redea.terminal.screen import Screen
from redea.terminal.session import Terminal
from redea.text import count, dollars, one_line, table
from redea.views.status import Subagent

_JOBS = "/jobs read N, write N [TEXT], close N (its input), stop N, or look N (the model does)"
_AGENTS = "/agents open ID, steer ID TEXT, stop ID; for one that was stopped, resume ID or merge ID"
_SYNONYMS = {"kill": "stop", "show": "read", "open": "read"}


def _words(given: str) -> tuple[str, str, str]:
    """The action, its target and the rest. A target alone is to be read."""
    action, target, rest = [*given.split(None, 2), "", ""][:3]
    return (_SYNONYMS.get(action, action), target, rest) if target else ("read", action, "")


async def background(terminal: Terminal, _: str = "") -> None:
    await terminal.send(Background(**envelope()))


async def show_output(terminal: Terminal) -> None:
    """Print all the output of the running command, or else the latest thing that was folded."""
    client, session = terminal.client, terminal.session
    if terminal.status.can_background and not terminal.status.watching:
        _print_output(terminal, "The command so far", await client.job_output(session, None))
    elif result := terminal.feed.unfold():
        whole = await client.output(session, result.seq)
        _print_output(terminal, f"All the output of {result.name}", whole or result.text)


def _print_output(terminal: Terminal, title: str, text: str) -> None:
    terminal.say(f"{title}:", "bold")
    terminal.screen.print_text(text.rstrip() or "(no output)")


async def jobs(terminal: Terminal, given: str) -> None:
    client, session = terminal.client, terminal.session
    known = {str(job.number): job for job in (await client.status(session)).jobs}
    if not given:
        rows = [[n, j.ending or "is running", one_line(j.command, 80)] for n, j in known.items()]
        terminal.say(f"{table(rows)}\n{_JOBS}" if rows else "There are no jobs.", "")
        return
    action, number, text = _words(given)
    if not number.isdecimal() or (text and action != "write"):
        raise UsageError(f"Use {_JOBS}.")
    if (job := known.get(number)) is None:
        raise UsageError(f"There is no job {number}. /jobs lists them.")
    if action == "read":
        title = f"Job {number} {job.ending or 'is running'}"
        if job.subagent and not job.ending:
            raise UsageError(f"Job {number} is a subagent. /agents open shows its work.")
        _print_output(terminal, title, await client.job_output(session, job.number))
    elif action == "look":
        await terminal.prompt(f"Look at the output of job {number}, and deal with any problem.")
    elif action == "stop":
        await terminal.send(ControlJob(job.number, "stop", **envelope()))
    elif action == "close":
        await terminal.send(ControlJob(job.number, "write", "", **envelope()))
    elif action != "write":
        raise UsageError(f"Use {_JOBS}.")
    else:
        line = text or await terminal.screen.ask(f"A line for job {number}", secret=True)
        if line is not None:
            await terminal.send(ControlJob(job.number, "write", f"{line}\n", **envelope()))


async def agents(terminal: Terminal, given: str) -> None:
    # A subagent that got further messages has a session for each. The latest stands for it.
    known = {
        x.name: x for x in (await terminal.client.status(terminal.session)).subagents if x.name
    }
    if not given:
        rows = [
            [x.name, x.state, count(x.steps, "step"), dollars(x.cost), one_line(x.task, 60)]
            for x in known.values()
        ]
        terminal.say(f"{table(rows)}\n{_AGENTS}" if rows else "There are no subagents.", "")
        return
    action, name, text = _words(given)
    if (subagent := known.get(name)) is None or bool(text) != (action == "steer"):
        raise UsageError(f"Use {_AGENTS}. The subagents are: {', '.join(known) or 'none'}.")
    if action == "read":
        await _open(terminal, subagent)
    elif action == "merge":
        if subagent.state != "stopped":
            raise RedeaError(f"{name} was not stopped. Work is merged when its subagent is done.")
        await terminal.require_idle()
        await copies.merge_session(terminal, subagent.id)
    elif action in get_args(SubagentAction):
        chosen = cast(SubagentAction, action)
        await terminal.send(ControlSubagent(subagent.id, chosen, text, **envelope()))
    else:
        raise UsageError(f"Use {_AGENTS}.")


class _Quoted:
    """Prints another session's rows behind a bar."""

    def __init__(self, screen: Screen) -> None:
        self._screen, self.width = screen, screen.width - 4

    def print(self, rows: Rows, *, gap: bool = True) -> None:
        bar = plain("  │ ", "dim")
        rows = [plain(""), *rows] if gap and rows else rows
        self._screen.print(indented(rows, bar, bar), gap=False)


async def _open(terminal: Terminal, subagent: Subagent) -> None:
    """Print a subagent's transcript so far."""
    events = await terminal.client.events(subagent.id)
    terminal.say(f"Subagent {subagent.name} ({subagent.state}), session {subagent.id}:", "bold")
    feed = Feed(printer := _Quoted(terminal.screen))
    for event in events:
        if not isinstance(event, e.RunEnded) or event.outcome != "interrupted":
            feed.add(event)
    printer.print(feed.tail(blocks.spinner()), gap=False)


class Offers:
    """Says what the user can do about a job's end or a stopped subagent, once no run goes on."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._jobs: list[int] = []  # that have ended since the model last replied
        self._stopped: list[str] = []
        self._killed = 0  # the job that a person last stopped, whose end is no news

    async def note(self, event: e.Event) -> None:
        terminal = self._terminal
        if isinstance(event, e.AssistantMessage):
            self._jobs = []
        elif isinstance(event, e.Controlled) and event.what == "stop":
            self._killed = event.job
        elif isinstance(event, e.JobEnded) and event.text and event.job != self._killed:
            self._jobs.append(event.job)
        elif isinstance(event, e.SubagentStopped):
            self._stopped.append(event.child)
        if not (isinstance(event, e.JobEnded | e.RunEnded) and (self._jobs or self._stopped)):
            return
        if (status := await terminal.client.status(terminal.session)).running or status.watching:
            return
        if isinstance(event, e.JobEnded) and self._stopped:  # the end of its run is about to show
            return
        offers = [
            f"/jobs read {n} shows its output, and /jobs look {n} has the model look."
            for n in (job.number for job in status.jobs if not job.subagent)
            if n in self._jobs
        ]
        offers += [
            f"/agents resume {x.name} goes on with it, and /agents merge {x.name} merges its files."
            for x in status.subagents
            if x.id in self._stopped and x.state == "stopped"
        ]
        self._jobs, self._stopped = [], []
        if offers:
            terminal.say("\n".join(offers), "")
