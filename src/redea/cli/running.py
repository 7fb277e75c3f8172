"""`run` and `resume`."""

import _signal  # type: ignore[import-not-found]
import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Mapping

from redea.cli.command import (
    SESSION_OR_LAST,
    SETTING_FLAGS,
    WORKSPACE,
    Arguments,
    argument,
    as_json,
    chosen_session,
    command,
    opened,
)
from redea.cli.ending import STATUSES, report, shown
from redea.cli.progress import Progress
from redea.cli.prompts import IMAGE, has_unread_input, read_prompt
from redea.config.loading import REGISTRY, recordable
from redea.directors.builtin import GOAL, SCHEMA, VERIFY
from redea.engine.controller import Controller
from redea.engine.dispatching import is_submitted
from redea.engine.folding import load
from redea.engine.inbox import letters
from redea.engine.log import Log, own
from redea.engine.opening import Options, check_id
from redea.engine.world import Services
from redea.errors import RedeaError, UsageError
from redea.journal.records import reworded
from redea.session.commands import Prompt, Resume
from redea.settings.layers import merge
from redea.views.transcript import Line

_PROMPT = argument("prompt", nargs="?", metavar="PROMPT", help="what to do; - reads standard input")
_EVENTS = argument("--json", action="store_true", help="print events instead of the answer")
_SHARED = (_PROMPT, WORKSPACE, IMAGE, _EVENTS, *SETTING_FLAGS)


@command(
    argument("--session", metavar="ID", help="name the session; if it exists, go on with it"),
    *_SHARED,
)
async def run(args: Arguments) -> int:
    async with opened() as services:
        session = services.new_id() if args.session is None else check_id(args.session)
        piped = (
            sys.stdin and not sys.stdin.isatty() and not await services.store.read(session, 0, 1)
        )
        given = "-" if args.prompt is None and piped else args.prompt
        prompt, blobs = read_prompt(services, args, given)
        if given != "-" and has_unread_input():
            print("Standard input is not read. To send it, pass - as the prompt.", file=sys.stderr)
        return await _drive(services, session, args, prompt, blobs, once=True)


@command(*SESSION_OR_LAST, *_SHARED)
async def resume(args: Arguments) -> int:
    # With --last, a lone word is the prompt.
    given, words = (None, args.id) if args.last and args.prompt is None else (args.id, args.prompt)
    async with opened() as services:
        session = await chosen_session(services.store, given, args.last, args.workspace or ".")
        prompt, blobs = read_prompt(services, args, words)
        return await _drive(services, session, args, prompt, blobs, once=False)


async def _drive(
    services: Services,
    session: str,
    args: Arguments,
    prompt: Prompt | None,
    blobs: Mapping[str, bytes],
    *,
    once: bool,
) -> int:
    if await is_submitted(services.store, session):
        return await _leave_to_fleet(services, session, args, None if once else prompt, blobs)
    progress = Progress(session, json=args.json)
    async with own(services, session, progress) as log:
        if not (log.ledger.seq or prompt):
            raise UsageError('Say what to do: redea run "PROMPT".')
        if log.ledger.seq and prompt and once:
            note = f"Session {session} exists, so the prompt is not sent. To send one: redea resume"
            progress.show(Line("quiet", f"{note} {session} PROMPT"))
            prompt = None
        ended, begun = log.state.ended, log.ledger.seq
        news = prompt or _adds_a_check(args, log) or await letters(services, log)
        if ended and ended.outcome == "done" and not news:
            print(as_json(ended) if args.json else shown(ended.text))
            return 0
        controller = Controller(services, log, Options(args.workspace, args.layers))
        async with contextlib.aclosing(controller):
            signals = _Signals(controller)
            ended = await controller.run(prompt, blobs)
        report(session, log, ended, progress, begun, json=args.json)
    if progress.lost:
        raise RedeaError(f"Events could not be printed: {progress.lost}. `redea log` has them.")
    stopped = signals.stopped and ended.outcome == "interrupted"
    return 143 if stopped else STATUSES[ended.outcome]


async def _leave_to_fleet(
    services: Services,
    session: str,
    args: Arguments,
    prompt: Prompt | None,
    blobs: Mapping[str, bytes],
) -> int:
    from redea.cli.waiting import follow

    if args.workspace:
        raise UsageError(f"Session {session} runs on the fleet. To work here: redea fork -C DIR.")
    seen = await load(services.store, session)
    if prompt:
        redacted = reworded(prompt, services.redactor().text)
        await services.store.send(session, redacted, blobs)
    values = recordable(merge(REGISTRY, args.layers)[0])
    if prompt or values or seen.state.outcome != "done":
        await services.store.send(session, Resume(values, **services.envelope()), {})
    if seen.state.running:
        later = " New settings apply from its next step." * bool(values)
        print(f"Session {session} is under way.{later}", file=sys.stderr)
    return await follow(services, session, seen, json=args.json)


def _adds_a_check(args: Arguments, log: Log) -> bool:
    given = recordable(merge(REGISTRY, args.layers)[0])
    keys = given.keys() & {VERIFY.key, GOAL.key, SCHEMA.key}
    return any(given[key] != log.state.settings.get(key) for key in keys)


class _Signals:
    def __init__(self, controller: Controller) -> None:
        self._controller = controller
        self._loop = asyncio.get_running_loop()
        self._interrupted = self.stopped = False
        # Not the loop's handlers: a second Ctrl-C must work even while the loop is stuck.
        # The public wrapper would describe the handler that it replaces, and import for 5 ms.
        _signal.signal(signal.SIGINT, self._interrupt)
        signal.signal(signal.SIGTERM, self._stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # which `nohup` asks for
            signal.signal(signal.SIGHUP, self._stop)
        # A signal may be given to another thread, and must then wake the loop in this one.
        heard, told = os.pipe()
        os.set_blocking(told, False)
        signal.set_wakeup_fd(told, warn_on_full_buffer=False)
        self._loop.add_reader(heard, os.read, heard, 512)

    def _interrupt(self, *_: object) -> None:
        if self._interrupted or self._loop.is_closed():
            os._exit(130)
        self._interrupted, self.stopped = True, False
        self._loop.call_soon_threadsafe(self._controller.interrupt)

    def _stop(self, *_: object) -> None:
        self.stopped = not self._interrupted
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._controller.stop)
