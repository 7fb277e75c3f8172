"""The terminal's entry point, and the part that ties its screen to one session at a time."""

import asyncio
import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from difflib import get_close_matches
from typing import Any

from prompt_toolkit.history import History, InMemoryHistory
from rich.text import Text

from redea.engine.world import local_user
from redea.errors import RedeaError, UsageError
from redea.inference.contract import Delta
from redea.session import events as e
from redea.session.commands import Command, Prompt, Set, Shell, Slash
from redea.session.messages import Json, valid
from redea.terminal import approvals, blocks, keys, slash, status, travel
from redea.terminal.attachments import attach
from redea.terminal.escapes import Escapes
from redea.terminal.feed import Feed
from redea.terminal.link import Link
from redea.terminal.modes import Modes
from redea.terminal.names import Lists
from redea.terminal.rows import Rows, cut, plain
from redea.terminal.screen import Screen
from redea.text import one_line
from redea.views.standing import Status

_SLASH = re.compile(r"/([\w:.-]+)(?:\s+(.*))?", re.S)
_REPLAYED_EVENTS, _REPLAYED_PROMPTS = 80, 3
_TICK, _ASK_EVERY = 0.1, 0.5


async def run_terminal(
    link: Link,
    session: str | None = None,
    prompt: str | None = None,
    *,
    pick: bool = False,
    history: History | None = None,
    welcome: Callable[[Screen], Awaitable[None]] | None = None,
) -> str | None:
    """Run until the user leaves. Returns the last session, unless that never began.

    With no `session` it starts a new one, or with `pick` first offers the earlier ones.
    """
    terminal = Terminal(link, Screen(history or InMemoryHistory()))

    async def begin() -> None:
        if welcome:
            await welcome(terminal.screen)
        await terminal.enter(await travel.pick_session(terminal) if pick else session)
        if prompt:
            terminal.spawn(terminal.obey(prompt))

    await terminal.run(begin())
    return terminal.session if terminal.standing.seq else None


class Terminal:
    def __init__(self, link: Link, screen: Screen) -> None:
        self.link, self.screen, self.session = link, screen, ""
        self.standing = Status("", "", "", False, "", 1)
        self.feed, self.modes, self._lists = Feed(screen), Modes(self), Lists(self)
        self._tasks: set[asyncio.Task[None]] = set()
        self._following: list[asyncio.Task[None]] = []
        self._entered, self._stale = asyncio.Event(), asyncio.Event()
        self._in_order = asyncio.Lock()
        self._seen = self._sending = 0
        self._unheard: list[Prompt] = []  # sent, but not yet part of the conversation
        self._asking: tuple[int, asyncio.Task[None]] | None = None
        self._busy_since = 0.0
        self.escapes = Escapes(self)
        screen.live, screen.footer, screen.placeholder = self._live, self._footer, self._hint
        screen.composer.names = self._lists.get
        screen.app.key_bindings = keys.bindings(self)

    async def run(self, begin: Coroutine[Any, Any, None]) -> None:
        def start() -> None:
            self.spawn(begin, vital=True)

        loop = asyncio.get_running_loop()
        sys.setswitchinterval(0.001)  # so that a thread at work delays no key
        for number in (signal.SIGTERM, signal.SIGHUP):
            loop.add_signal_handler(number, self.quit)
        try:
            with contextlib.suppress(EOFError):
                await self.screen.app.run_async(start, set_exception_handler=False)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def spawn(self, work: Coroutine[Any, Any, None], *, vital: bool = False) -> asyncio.Task[None]:
        """A mistake is shown. A bug, or any failure of vital work, ends the program cleanly."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            error = None if task.cancelled() else task.exception()
            if isinstance(error, RedeaError) and not vital:
                self.say(str(error), "red")
            elif error and not self.screen.app.is_done and self.screen.app.is_running:
                self.screen.app.exit(exception=error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)
        return task

    def quit(self) -> None:
        if self.screen.app.is_running and not self.screen.app.is_done:
            self.screen.app.exit()

    def say(self, text: str, style: str = "dim") -> None:
        self.screen.print(blocks.note(text, style, self.screen.width))

    @property
    def busy(self) -> bool:
        return self.standing.busy or self._sending > 0

    # Following a session

    async def enter(self, session: str | None, *, replay: bool = True) -> None:
        name = session or await self.link.new()
        standing = await self.link.standing(name)
        past = await self.link.events(name, max(standing.seq - _REPLAYED_EVENTS, 0))
        for task in self._following:
            task.cancel()
        if self.session:
            await self.link.leave(self.session)
        self.session, self.standing, self._unheard = name, standing, []
        self.feed, self._seen = Feed(self.screen), past[-1].seq if past else 0
        if replay:
            self.screen.print(status.banner(standing, self.screen.width))
            self._replay(past)
        self._following = [self.spawn(work, vital=True) for work in (self._watch(), self._track())]
        self._entered.set()
        self.screen.app.invalidate()
        if session:
            self.spawn(self._while_busy(self.link.open(name)))

    def _replay(self, past: list[e.Event]) -> None:
        starts = [n for n, event in enumerate(past) if isinstance(event, e.UserMessage)]
        first = starts[-_REPLAYED_PROMPTS] if len(starts) > _REPLAYED_PROMPTS else 0
        if past and not isinstance(past[first], e.SessionStarted):
            self.say(f"… `redea show {self.session}` prints what came before.")
        for event in past[first:]:
            self.feed.add(event)
        for seq, summary in self.standing.unknown.items():
            settle = f"redea settle {self.session} --call {seq} happened|not-happened"
            self.say(f"Still unknown: {summary}\nOnce you know: {settle}", "yellow")

    async def _watch(self) -> None:
        async for item in self.link.watch(self.session, self._seen):
            await self.feed.prepare(item)
            self.feed.add(item)
            self.screen.refresh()
            await asyncio.sleep(0)  # a backlog must not keep keys waiting
            if not isinstance(item, Delta):
                self._seen = item.seq
                self._stale.set()
                self._heard(item)

    def _heard(self, event: e.Event) -> None:
        if isinstance(event, e.UserMessage) and self._unheard:
            # Redaction may have changed its text. Those that steer enter before the queued.
            self._unheard.remove(min(self._unheard, key=lambda p: (p.text != event.text, p.queue)))
        elif isinstance(event, e.RunEnded):
            if event.outcome == "interrupted" and any(not p.queue for p in self._unheard):
                self.spawn(self.link.open(self.session))  # Esc has made way for that message
            elif self._busy_since and time.monotonic() > self._busy_since + 10:
                self.screen.emit("\a")

    async def _track(self) -> None:
        """Keep the standing fresh, and the spinner turning. At rest nothing wakes this."""
        asked = 0.0
        while True:
            # No event marks the end of work outside a run.
            patience = _ASK_EVERY if self.standing.running or self.standing.afar else 0
            if self._stale.is_set() or time.monotonic() > asked + patience:
                self._stale.clear()
                before, self.standing = self.standing, await self.link.standing(self.session)
                asked = time.monotonic()
                self._follow(before)
            self.screen.refresh()
            moving = self.busy and not self._asking
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK if moving else None):
                    await self._stale.wait()

    def _follow(self, before: Status) -> None:
        now = self.standing
        self._busy_since = (self._busy_since or time.monotonic()) if self.busy else 0.0
        self.modes.observe()
        if not self.busy and self._seen >= now.seq:
            self.feed.rest()
        if now.model != before.model:
            self.say(f"The model is now {now.model}.")
        if before.busy and now.running and not now.busy:
            self.say(f"The run was cut off. To go on: /resume {self.session}", "yellow")
        answerable = (now.running or now.waiting) and not now.watching
        waiting = {r.seq: r for r in now.approvals if answerable and r.seq <= self._seen}
        if self._asking and self._asking[0] not in waiting:  # answered, here or elsewhere
            self._asking[1].cancel()
            self._asking = None
        if waiting and not self._asking:
            self._asking = min(waiting), self.spawn(self._ask(waiting[min(waiting)]))

    async def _ask(self, request: e.ApprovalRequested) -> None:
        while True:  # until the request closes, since an answer can be refused
            try:
                await self.send(await approvals.decide(self, request))
            except RedeaError as error:
                self.say(str(error), "red")
            await asyncio.sleep(2)

    async def settle(self) -> None:
        """Give brief work outside a run, such as a change of settings, time to end and show."""
        for _ in range(100):
            now = await self.link.standing(self.session)
            if now.running or not (self.busy or now.busy or self._seen < now.seq):
                return
            await asyncio.sleep(0.03)

    # Sending

    def envelope(self) -> dict[str, Any]:
        return {"id": os.urandom(8).hex(), "actor": local_user()}

    async def _while_busy(self, work: Awaitable[None]) -> None:
        self._sending += 1
        self._stale.set()
        try:
            await work
        finally:
            self._sending -= 1
            self._stale.set()

    async def send(self, command: Command, blobs: Mapping[str, bytes] | None = None) -> None:
        await self._while_busy(self.link.send(self.session, command, blobs or {}))

    async def set(self, values: Json) -> None:
        await self.send(Set(values, **self.envelope()))

    async def prompt(self, text: str, *, queue: bool = False) -> None:
        images, blobs = attach(text, self.standing.workspace)
        self._unheard.append(prompt := Prompt(text, images, queue, **self.envelope()))
        try:
            await self.send(prompt, blobs)
        except RedeaError:
            self._unheard = [other for other in self._unheard if other is not prompt]
            raise

    def submit(self, *, queue: bool) -> None:
        composer, question = self.screen.composer, self.screen.question
        if not composer.text.strip():
            return
        text = valid(composer.take(remember=not question)).strip("\n").rstrip()
        if question and not question[1].done():
            question[1].set_result(text)
        else:
            self.spawn(self.obey(text, queue=queue))

    async def obey(self, text: str, *, queue: bool = False) -> None:
        await self._entered.wait()
        try:
            async with self._in_order:
                await self.modes.flush()
                if found := _SLASH.fullmatch(text):
                    await self._slash(found[1], (found[2] or "").strip())
                elif text.startswith("!") and text[1:].strip():
                    await self.send(Shell(text[1:].strip(), **self.envelope()))
                else:
                    await self.prompt(text, queue=queue)
        except RedeaError:
            if not (self.screen.composer.text or _SLASH.fullmatch(text)):
                self.screen.composer.put(text)  # so that nothing typed is lost
            raise

    async def _slash(self, name: str, argument: str) -> None:
        if name not in ("quit", "exit"):
            echo = plain(one_line(f"❯ /{name} {argument}", 200), "dim")
            self.screen.print([cut(echo, self.screen.width)])
        if own := slash.COMMANDS.get(slash.ALIASES.get(name, name)):
            await own[0](self, argument)
            return
        known = await self.link.names(self.session, "commands")
        # Extensions name their commands once they are loaded, which is when the session begins.
        if name not in known and self.standing.seq:
            close = get_close_matches(name, [*slash.COMMANDS, *known], n=1)
            advice = f"Did you mean /{close[0]}?" if close else "/help lists them."
            raise UsageError(f"There is no command /{name}. {advice}")
        await self.send(Slash(name, argument, **self.envelope()))

    # What the screen shows

    def _live(self) -> Rows:
        width = self.screen.width
        rows = self.feed.tail(status.spinner()) if self.busy else []
        if self._busy_since and not self._asking:
            seconds = time.monotonic() - self._busy_since
            rows += [Text(), status.activity(self.standing, self.feed.status, seconds, width)]
        for prompt in self._unheard[-5:]:
            label = "queued" if prompt.queue else "next"
            rows.append(cut(plain(f"  ↳ {label}: {one_line(prompt.text, 200)}", "dim"), width))
        return rows

    def _hint(self) -> str:
        if self.standing.watching:
            return "You are watching this session"
        if self.busy:
            return "Enter steers the run, tab queues for afterwards"
        return "Ask anything · / for commands · @ for files · ! for the shell"

    def _footer(self) -> Text:
        if hint := self.escapes.hint:
            return plain(f"  {hint}", "yellow")
        if not self.session:
            return Text()
        hits = self.feed.cache_hits
        return status.footer(self.standing, self.modes.shown, hits, self.screen.width)
