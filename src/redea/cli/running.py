"""`run`, `resume` and `wait`: follow a session until its work ends, and report how it ended."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from functools import partial

from redea.cli.batches import (
    BATCH,
    BATCH_LIMITS,
    explain_hold_ups,
    limit_layers,
    print_batch,
    refuse_beside_batch,
    retry_batch,
)
from redea.cli.command import (
    SESSION_OR_LAST,
    SETTING_FLAGS,
    WORKSPACE,
    Arguments,
    argument,
    as_json,
    chosen_session,
    command,
    find_session,
    remark,
    say,
    warn,
)
from redea.cli.progress import Progress, is_terminal
from redea.cli.prompts import IMAGE, has_unread_input, read_prompt
from redea.config.declarations import ISOLATE
from redea.config.loading import from_layers
from redea.directors.builtin import GOAL, VERIFY
from redea.errors import RedeaError, UsageError
from redea.inference.contract import Delta
from redea.service.batches import Batches
from redea.service.local import LocalClient, NotRunning
from redea.service.manager import Start
from redea.session.events import AttemptEnded, AttemptsStarted, Event, RunEnded
from redea.session.settings import ATTEMPT_COUNT
from redea.text import count, dollars, duration, one_line, safe
from redea.views.attempts import attempts_table
from redea.views.transcript import Line, changed_checks_warning, how_to_settle

EXIT_STATUS = {"done": 0, "failed": 1, "waiting": 3, "limit": 4, "interrupted": 130}
_EXIT_ON_SIGTERM = 128 + signal.SIGTERM
_QUEUED_HINT_AFTER = 5.0  # seconds

_Printer = Callable[[Event], None]

_PROMPT = argument("prompt", nargs="?", metavar="PROMPT", help="what to do; - reads standard input")
_EVENTS = argument("--json", action="store_true", help="print events instead of the answer")
_SHARED = (_PROMPT, WORKSPACE, IMAGE, _EVENTS, *SETTING_FLAGS)


@command(
    argument("--session", metavar="ID", help="name the session; the same command again resumes it"),
    *_SHARED,
)
async def run(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        session = client.session_name(args.session)
        exists = bool(await client.head(session))
        piped = sys.stdin and not sys.stdin.isatty() and not exists
        given = "-" if args.prompt is None and piped else args.prompt
        prompt, blobs = read_prompt(args, given, adds_input=True)
        if not (exists or prompt):
            raise UsageError('Say what to do: redea run "PROMPT".')
        await refuse_late_flags(client, session, args, has_prompt=False)
        start = Start(prompt, blobs, only_if_new=True, layers=args.layers, workspace=args.workspace)
        return await start_and_follow(client, session, start, json=args.json)


@command(*SESSION_OR_LAST, *_SHARED, BATCH, *BATCH_LIMITS)
async def resume(args: Arguments) -> int:
    if args.batch is not None:
        return await _resume_batch(args)
    if limit_layers(args):
        raise UsageError("A batch's limits need a batch. Name one with --batch.")
    # With --last, a lone word is the prompt.
    given, words = (None, args.id) if args.last and args.prompt is None else (args.id, args.prompt)
    async with LocalClient.connect() as client:
        session = await chosen_session(client, given, args.last, args.workspace or ".")
        await refuse_late_flags(client, session, args, has_prompt=words is not None)
        start = Start(
            *read_prompt(args, words, adds_input=True), layers=args.layers, workspace=args.workspace
        )
        return await start_and_follow(client, session, start, json=args.json)


async def _resume_batch(args: Arguments) -> int:
    """Retry a batch's tasks that have stopped, and wait for all. A lone word is the prompt."""
    refuse_beside_batch(args.prompt, args.last, args.workspace)
    async with LocalClient.connect() as client:
        refuse_beside_batch(args.id and await client.head(args.id))
        layers = [*args.layers, *limit_layers(args)]
        await retry_batch(client, args.batch, Start(*read_prompt(args, args.id), layers=layers))
        return await _wait_for_batch(client, args.batch, json=args.json)


@command(
    argument("ids", nargs="*", metavar="ID", help="with several, print a line as each one ends"),
    BATCH,
    _EVENTS,
)
async def wait(args: Arguments) -> int:
    async with LocalClient.connect() as client:
        if args.batch is not None:
            refuse_beside_batch(args.ids)
            return await _wait_for_batch(client, args.batch, json=args.json)
        if not args.ids:
            raise UsageError("Give sessions' IDs, or --batch NAME. `redea sessions` lists them.")
        sessions = list(dict.fromkeys([await find_session(client, given) for given in args.ids]))
        if len(sessions) > 1:
            return await _wait_for_all(client, sessions, json=args.json)
        async with _explaining_delays(client, sessions):
            return await _follow(client, sessions[0], 0, json=args.json)


async def _wait_for_all(client: LocalClient, sessions: list[str], *, json: bool) -> int:
    """Print a line as each ends. Returns the exit status of the first that is not done."""
    async with _explaining_delays(client, sessions):
        ends = (_print_end(client, session, json=json) for session in sessions)
        return next((status for status in await asyncio.gather(*ends) if status != 0), 0)


async def _wait_for_batch(client: LocalClient, name: str, *, json: bool) -> int:
    batches = Batches(client)
    tasks = await batches.tasks(name)
    explaining = asyncio.create_task(explain_hold_ups(batches, name))
    try:
        status = await _wait_for_all(client, tasks, json=json)
    finally:
        explaining.cancel()
    if not json:
        print()
        await print_batch(client, name, [], json=False)
    return status


async def refuse_late_flags(
    client: LocalClient, session: str, args: Arguments, *, has_prompt: bool
) -> None:
    """Refuse the flags that would do nothing, since the session has begun or is done."""
    if not await client.head(session):
        return
    given, status = from_layers(*args.layers), await client.status(session)
    if given[ISOLATE] and not (status.isolated or status.remote):
        raise UsageError(
            f"Session {session} works in the folder itself. To go on in a copy: "
            f"redea fork {session} --isolate"
        )
    if (
        given[ATTEMPT_COUNT] > 1
        and status.outcome == "done"
        and not (has_prompt or status.attempts or given[VERIFY] or given[GOAL])
    ):
        raise UsageError(f"Session {session} is done, so --attempts needs a prompt.")


async def start_and_follow(
    client: LocalClient, session: str, start: Start, *, json: bool, printer: _Printer | None = None
) -> int:
    """Begin a session or go on with it, show its progress, and return the exit status.

    A `printer` is given each event, and nothing else is then written to standard output.
    """
    was_unread = has_unread_input()  # `read_prompt` has already warned of that
    status = await _run(client, session, start, json=json, printer=printer)
    if start.prompt and has_unread_input() and not was_unread:
        raise RedeaError(
            "Standard input arrived after the run had started, so the model never saw it. To wait "
            f"for all of it, pass - as the prompt: redea resume {session} -"
        )
    return status


async def _run(
    client: LocalClient, session: str, start: Start, *, json: bool, printer: _Printer | None
) -> int:
    seen = await client.head(session)
    follow = partial(_follow, client, session, seen, json=json, printer=printer)
    await client.start(session, start)
    if session in client.owned_sessions:  # it runs in this process, so signals must stop the run
        signals = _Signals(client)
        status = await follow()
        was_terminated = signals.terminated and status == EXIT_STATUS["interrupted"]
        return _EXIT_ON_SIGTERM if was_terminated else status
    # Nothing runs here, so a signal stops only the waiting.
    if (await client.status(session)).running:
        later = " New settings apply from its next step." if start.layers else ""
        warn(f"Session {session} is under way.{later}")
    async with _explaining_delays(client, [session]):
        return await follow()


async def _follow(
    client: LocalClient, session: str, seen: int, *, json: bool, printer: _Printer | None = None
) -> int:
    """Show the events after `seen`, and then how the session stands. Returns the exit status."""
    progress = Progress(session, json=json, can_save_rules=not await client.is_remote(session))
    async for item in client.follow(session, seen):
        progress.add(item)
        if printer and not isinstance(item, Delta):
            printer(item)
    ended = await client.wait(session)
    if json and ended.seq <= seen:  # it had ended before we followed it, so that was not printed
        print(as_json(ended))
    elif ended.outcome == "done" and not (json or printer):
        _print_answer(ended.text, progress)
    await _report(client, session, ended, progress, seen)
    if progress.print_error:
        raise RedeaError(
            f"Events could not be printed: {progress.print_error}. `redea log` has them."
        )
    return EXIT_STATUS[ended.outcome]


def _print_answer(answer: str, progress: Progress) -> None:
    if not (is_terminal(sys.stdout) and progress.streamed_answer):
        print((safe(answer) if sys.stdout.isatty() else answer).removesuffix("\n"), flush=True)


async def _report(
    client: LocalClient, session: str, ended: RunEnded, progress: Progress, seen: int
) -> None:
    """Say why the run stopped, what is still open, and what it has spent."""
    status = await client.status(session)
    if ended.outcome not in ("done", "waiting") and (
        text := progress.without_last_failure(ended.text)
    ):
        progress.show(Line("bad" if ended.outcome == "failed" else "warning", text))
    if ended.changed_checks and ended.seq <= seen:  # or else it was shown as it came
        progress.show(Line("warning", changed_checks_warning(ended), "!"))
    for note in await client.notes_on_result(session, ended):
        progress.show(Line("warning", note))
    for request in status.approvals:
        # Later ones were shown as they came, but the run may have gone on long after a held change.
        if request.seq <= seen or (request.held and request.seq < progress.last_call):
            progress.show_event(request)
    for seq, summary in status.unknown.items():
        progress.show(Line("warning", how_to_settle(session, seq, summary)))
    if status.attempts and any(
        isinstance(x, AttemptsStarted | AttemptEnded) for x in await client.events(session, seen)
    ):
        progress.show(Line("plain", attempts_table(status.attempts)))
        progress.show(
            Line("quiet", "`redea diff ATTEMPT` shows one, and `redea merge ATTEMPT` picks it.")
        )
    if status.isolated:
        progress.show(
            Line("quiet", f"The work is in a copy. To bring it in: redea merge {session}")
        )
    facts = [ended.outcome, count(status.spent.steps, "step"), duration(status.spent.seconds)]
    facts += [dollars(status.spent.cost)] if status.spent.cost else []
    facts.append(f"session {session}" if ended.outcome == "done" else f"redea resume {session}")
    progress.show(Line("quiet", " · ".join(facts)))


async def _print_end(client: LocalClient, session: str, *, json: bool) -> int:
    try:
        ended = await client.wait(session)
    except NotRunning as error:
        ended = RunEnded(session, "failed", str(error))
    max_length = 100 if ended.outcome == "done" else 600  # an error ends with what to do
    line = f"{session}  {ended.outcome}  {one_line(ended.text, max_length)}"
    say(as_json(ended) if json else line)
    if ended.changed_checks and not json:
        warn(f"{session}: {changed_checks_warning(ended)}")
    return EXIT_STATUS[ended.outcome]


@contextlib.asynccontextmanager
async def _explaining_delays(client: LocalClient, sessions: list[str]) -> AsyncIterator[None]:
    """Say why nothing happens, so that a queue or an outage is not taken for a failed task."""

    async def hint() -> None:
        await asyncio.sleep(_QUEUED_HINT_AFTER)
        if not any([await client.owner(session) for session in sessions]):
            remark("Queued, until a `redea worker` has a free slot.")

    client.services.store.wait_out_outages(remark)
    hinting = asyncio.create_task(hint())
    try:
        yield
    finally:
        hinting.cancel()


class _Signals:
    """Makes Ctrl-C interrupt the run, and a second Ctrl-C exit at once.

    SIGTERM and SIGHUP give what is running `run.grace` seconds, and then stop the run.
    """

    def __init__(self, client: LocalClient) -> None:
        self._client, self._loop = client, asyncio.get_running_loop()
        self._tasks: list[asyncio.Task[None]] = []
        self._interrupted = self.terminated = False
        # These are not the loop's handlers, since a second Ctrl-C must work while the loop is
        # stuck.
        signal.signal(signal.SIGINT, self._interrupt)
        signal.signal(signal.SIGTERM, self._terminate)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # which `nohup` asks for
            signal.signal(signal.SIGHUP, self._terminate)
        # A signal may be delivered to another thread, and must then wake the loop in this one.
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        self._loop.add_reader(reader, os.read, reader, 512)

    def _interrupt(self, *_: object) -> None:
        if self._interrupted or self._loop.is_closed():
            os._exit(EXIT_STATUS["interrupted"])
        self._interrupted, self.terminated = True, False
        self._soon(self._client.interrupt_all)

    def _terminate(self, *_: object) -> None:
        self.terminated = not self._interrupted
        if not self._loop.is_closed():
            self._soon(partial(self._client.close, graceful=True))

    def _soon(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        self._loop.call_soon_threadsafe(lambda: self._tasks.append(asyncio.create_task(work())))
