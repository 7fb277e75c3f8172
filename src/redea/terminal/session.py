"""Follows one session at a time on the screen, and sends it what the user asks for."""

import asyncio
import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

from rich.text import Text

from redea.errors import RedeaError
from redea.files import read_regular
from redea.inference.contract import Delta
from redea.service.client import Client, envelope
from redea.session import events as e
from redea.session.commands import Command, Prompt, Resume, Set, Withdraw
from redea.session.messages import Image, Json
from redea.terminal import blocks
from redea.terminal.dialogs import ask_decision
from redea.terminal.feed import Feed
from redea.terminal.menu import Menu, Option
from redea.terminal.rows import Rows, cut, plain
from redea.terminal.screen import Screen
from redea.terminal.waiting import Waiting
from redea.text import one_line
from redea.tools.images import LARGEST_FILE, prepare
from redea.views.status import MODES, Status, changes_for
from redea.views.transcript import how_to_settle

T = TypeVar("T")

_REPLAYED_EVENTS, _REPLAYED_PROMPTS = 80, 3  # the most that is printed of an earlier session
_BELL_AFTER = 10  # seconds of work, after which its end rings the bell
_SPINNER_INTERVAL, _STATUS_INTERVAL = 0.1, 0.5  # seconds


class Terminal:
    """The session that is shown, and the tasks that keep its feed and its status current."""

    def __init__(self, client: Client, screen: Screen) -> None:
        self.client, self.screen, self.session = client, screen, ""
        self.status = Status("", "", "", False, "", 1)
        self.feed, self.modes = Feed(screen), ModeSwitch(self)
        self._tasks: set[asyncio.Task[None]] = set()
        self._following: list[asyncio.Task[None]] = []
        self.entered = asyncio.Event()  # set once there is a session to send input to
        self._stale = asyncio.Event()  # set when the status must be fetched again
        self.input_lock = asyncio.Lock()  # what the user enters is handled in order
        self._seen = 0  # the `seq` of the latest event that the feed has had
        self._sending = 0  # how many commands are on their way to the session
        self._waiting = Waiting()
        self.listeners: list[Callable[[e.Event], Awaitable[None]]] = []  # called with new events
        self._asking: tuple[int, asyncio.Task[None]] | None = None  # the request being shown
        self._busy_since = 0.0
        self.isolation_offered_to = ""  # the latest session for which the user has answered
        self.key_hint = ""  # what a second press of the last key would do
        screen.live, screen.footer, screen.placeholder = self._live, self._footer, self._hint

    async def run(self, begin: Coroutine[Any, Any, None]) -> None:
        """Show the screen and start `begin`. Returns when the user leaves."""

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
        """Run work in the background, and show a RedeaError that it raises.

        Any other exception, or any failure of `vital` work, ends the program cleanly.
        """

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

    async def confirm(self, title: str, ways: Mapping[str, T], note: str = "") -> T | None:
        """Offer some ways to do a thing, by label, and "No". Returns the way that is chosen."""
        chosen = await self.screen.choose(Menu(title, [*map(Option, [*ways, "No"])], note=note))
        if chosen is None or chosen == len(ways):
            self.say("Nothing was changed.")
            return None
        return list(ways.values())[chosen]

    @property
    def busy(self) -> bool:
        return self.status.busy or self._sending > 0

    # Following a session

    async def enter(self, session: str | None, *, replay: bool = True) -> None:
        """Turn to a session, or to a new one, and print the end of its transcript."""
        name = session or await self.client.new()
        status = await self.client.status(name)
        past = await self.client.events(name, max(status.seq - _REPLAYED_EVENTS, 0))
        for task in self._following:
            task.cancel()
        if self.session:
            await self.client.leave(self.session)
        self.session, self.status, self._waiting = name, status, Waiting()
        self.feed, self._seen = Feed(self.screen), past[-1].seq if past else 0
        if replay:
            self.screen.print(blocks.banner(status, self.screen.width))
            self._replay(past)
        self._following = [
            self.spawn(work, vital=True) for work in (self._watch(), self._poll_status())
        ]
        self.entered.set()
        self.screen.app.invalidate()
        if status.seq:
            self.spawn(self._while_busy(self.open_and_resume()))

    async def open_and_resume(self) -> None:
        """Open the session, and go on with a run that crashed or was left waiting."""
        status = await self.client.status(self.session)
        if status.stalled and not status.watching:
            await self.client.send(self.session, Resume({}, **envelope()))
        else:
            await self.client.open(self.session)

    def _replay(self, past: list[e.Event]) -> None:
        starts = [n for n, event in enumerate(past) if isinstance(event, e.UserMessage)]
        first = starts[-_REPLAYED_PROMPTS] if len(starts) > _REPLAYED_PROMPTS else 0
        if past and not isinstance(past[first], e.SessionStarted):
            self.say(f"… `redea show {self.session}` prints what came before.")
        for event in past[first:]:
            self.feed.add(event)
        for seq, summary in self.status.unknown.items():
            self.say(how_to_settle(self.session, seq, summary), "yellow")

    async def _watch(self) -> None:
        async for item in self.client.watch(self.session, self._seen):
            await self.feed.prepare(item)
            self.feed.add(item)
            self.screen.refresh()
            await asyncio.sleep(0)  # a backlog must not keep keys waiting
            if not isinstance(item, Delta):
                self._seen = item.seq
                self._stale.set()
                for listener in (self._note_end, *self.listeners):
                    try:
                        await listener(item)
                    except RedeaError as error:
                        self.say(str(error), "red")

    async def _note_end(self, event: e.Event) -> None:
        if not isinstance(event, e.RunEnded):
            return
        was_interrupted = event.outcome == "interrupted"
        if was_interrupted and self._waiting.has_typed_steer(
            await self.client.status(self.session)
        ):
            # The user pressed Esc to have that message read at once.
            self.spawn(self.send(Resume({}, **envelope())))
        elif self._busy_since and time.monotonic() > self._busy_since + _BELL_AFTER:
            self.screen.emit("\a")

    async def _poll_status(self) -> None:
        """Keep the status fresh and the spinner turning. While nothing happens, this sleeps."""
        asked = 0.0
        while True:
            # No event marks the end of work outside a run, so that is polled at every tick.
            interval = _STATUS_INTERVAL if self.status.running or self.status.remote else 0
            if self._stale.is_set() or time.monotonic() > asked + interval:
                self._stale.clear()
                stored = set(self._waiting.stored)
                before, self.status = self.status, await self.client.status(self.session)
                self._waiting.forget(stored)
                asked = time.monotonic()
                self._on_status(before)
            self.screen.refresh()
            moving = self.busy and not self._asking
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SPINNER_INTERVAL if moving else None):
                    await self._stale.wait()

    def _on_status(self, before: Status) -> None:
        now = self.status
        self._busy_since = (self._busy_since or time.monotonic()) if self.busy else 0.0
        self.modes.observe()
        if not self.busy and self._seen >= now.seq:
            self.feed.on_idle()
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
                await self.send(
                    await ask_decision(self.screen, request, can_save=not self.status.remote)
                )
            except RedeaError as error:
                self.say(str(error), "red")
            await asyncio.sleep(2)

    async def catch_up(self) -> None:
        """Wait a few seconds at most for work outside a run, such as a change of settings, to end
        and be shown."""
        for _ in range(100):
            now = await self.client.status(self.session)
            if now.running or not (self.busy or now.busy or self._seen < now.seq):
                return
            await asyncio.sleep(0.03)

    async def require_idle(self) -> None:
        await self.catch_up()
        if self.busy:
            raise RedeaError("A run is under way. Press Esc to interrupt it first.")

    # Sending

    async def _while_busy(self, work: Awaitable[None]) -> None:
        self._sending += 1
        self._stale.set()
        try:
            await work
        finally:
            self._sending -= 1
            self._stale.set()

    async def send(self, command: Command, blobs: Mapping[str, bytes] | None = None) -> None:
        await self._while_busy(self.client.send(self.session, command, blobs or {}))

    async def set(self, values: Json) -> None:
        await self.send(Set(values, **envelope()))

    async def prompt(self, text: str, *, queue: bool = False) -> None:
        images, blobs = _attached_images(text, self.status.workspace)
        self._waiting.add(prompt := Prompt(text, images, queue, **envelope()))
        try:
            await self.send(prompt, blobs)
        finally:
            self._waiting.stored.add(prompt.id)

    def take_back(self) -> bool:
        """Move the user's latest waiting message into the input. Returns whether there was one."""
        if not (own := self._waiting.own(self.status)):
            return False
        self._waiting.withdrawn.add(own[-1].id)
        self.screen.composer.put(text := self._waiting.text_of(own[-1]))
        self.spawn(self._withdraw(own[-1].id, text))
        return True

    async def _withdraw(self, message: str, text: str) -> None:
        async with self.input_lock:  # after the message itself, and before its next version
            try:
                await self.client.withdraw(self.session, Withdraw(message, **envelope()))
            except RedeaError:
                self._waiting.withdrawn.discard(message)
                if self.screen.composer.text == text:
                    self.screen.composer.put("")
                raise

    # What the screen shows

    def _live(self) -> Rows:
        width = self.screen.width
        rows = self.feed.tail(blocks.spinner()) if self.busy else []
        if self._busy_since and not self._asking:
            seconds = time.monotonic() - self._busy_since
            rows += [Text(), blocks.activity(self.status, self.feed.status, seconds, width)]
        for message in self._waiting.all(self.status)[-5:]:
            label = "queued" if message.queue else "next"
            text = one_line(message.text, 200) or f"a message from {message.actor}"
            rows.append(cut(plain(f"  ↳ {label}: {text}", "dim"), width))
        return rows

    def _hint(self) -> str:
        if self.status.watching:
            return "You are watching this session"
        if self.status.running and self._waiting.own(self.status):
            return "Enter steers the run, up takes your last message back"
        if self.busy:
            return "Enter steers the run, tab queues for afterwards"
        return "Ask anything · / for commands · @ for files · ! for the shell"

    def _footer(self) -> Text:
        if self.key_hint:
            return plain(f"  {self.key_hint}", "yellow")
        if not self.session:
            return Text()
        hits = self.feed.cache_hits
        return blocks.footer(self.status, self.modes.shown, hits, self.screen.width)


_MODE_CYCLE = ["auto", "ask", "plan"]
# Plan mode ends the session's jobs, so the modes that one only passes through are never set.
_MODE_DELAY = 0.8


class ModeSwitch:
    """The mode that the user has picked, which is sent once they stop cycling through modes."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self._wanted = ""
        self._unsent: asyncio.TimerHandle | None = None

    @property
    def shown(self) -> str:
        return self._wanted or self._terminal.status.named_mode

    def cycle(self) -> None:
        place = _MODE_CYCLE.index(self.shown) + 1 if self.shown in _MODE_CYCLE else 1
        self.want(_MODE_CYCLE[place % len(_MODE_CYCLE)])

    def want(self, mode: str) -> None:
        assert mode in MODES
        if self._unsent:
            self._unsent.cancel()
        self._wanted = mode
        loop = asyncio.get_running_loop()
        self._unsent = loop.call_later(_MODE_DELAY, lambda: self._terminal.spawn(self.flush()))

    async def flush(self) -> None:
        """Send the picked mode now, so that whatever is sent next finds it."""
        unsent, self._unsent = self._unsent, None
        if unsent:
            unsent.cancel()
            try:
                for values in changes_for(self._wanted):
                    await self._terminal.set(values)
            except RedeaError:
                self._wanted = ""
                raise

    def observe(self) -> None:
        """Forget the picked mode once the status shows it, or shows that it was refused."""
        status = self._terminal.status
        if not self._unsent and (status.named_mode == self._wanted or not self._terminal.busy):
            self._wanted = ""


_MENTION = re.compile(r'(?:^|\s)@(?:"([^"\n]+)"|(\S+))')
_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff")


def _attached_images(text: str, workspace: str) -> tuple[tuple[Image, ...], dict[str, bytes]]:
    """The images that a message names as `@file`, and their bytes by blob.

    The model reads other files itself, under the rules.
    """
    images, blobs = [], {}
    for name in dict.fromkeys(q or bare.rstrip(".,;:?!)") for q, bare in _MENTION.findall(text)):
        path = os.path.join(workspace, os.path.expanduser(name))
        if name.lower().endswith(_SUFFIXES) and os.path.isfile(path):
            try:
                data, image = prepare(read_regular(path, LARGEST_FILE + 1) or b"")
            except (RedeaError, OSError) as error:
                raise RedeaError(f"Cannot attach {name}: {error}") from None
            images.append(image)
            blobs[image.blob] = data
    return tuple(images), blobs
