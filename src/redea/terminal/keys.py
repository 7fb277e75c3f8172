"""What each key does, beyond the editing keys of Emacs and readline."""

import asyncio
import time
from collections.abc import Callable, Coroutine

from prompt_toolkit.application import get_app
from prompt_toolkit.filters import Condition, has_focus
from prompt_toolkit.input.ansi_escape_sequences import ANSI_SEQUENCES
from prompt_toolkit.key_binding import (
    ConditionalKeyBindings,
    KeyBindings,
    KeyBindingsBase,
    KeyPressEvent,
    merge_key_bindings,
)
from prompt_toolkit.keys import Keys

from redea.service.client import envelope
from redea.session.commands import Interrupt
from redea.session.messages import valid
from redea.terminal import work
from redea.terminal.menu import Menu
from redea.terminal.screen import Screen
from redea.terminal.session import Terminal
from redea.terminal.slash import handle_input

_BURST = 0.05  # seconds within which further keys are taken for part of a paste


@Condition
def _is_lone_key() -> bool:
    """Whether no other key came with this one, as others would with Alt or in a paste."""
    return not get_app().key_processor.input_queue


def bindings(terminal: Terminal) -> KeyBindingsBase:
    for shift_enter in ("\x1b[13;2u", "\x1b[27;2;13~"):
        ANSI_SEQUENCES[shift_enter] = Keys.ControlJ
    screen = terminal.screen
    typing = has_focus(screen.composer.buffer)
    return merge_key_bindings(
        [
            ConditionalKeyBindings(_editing(terminal), typing),
            ConditionalKeyBindings(_steering(terminal), typing),
            ConditionalKeyBindings(_choosing(screen), Condition(lambda: screen.choosing)),
        ]
    )


def _editing(terminal: Terminal) -> KeyBindings:
    keys, composer = KeyBindings(), terminal.screen.composer
    buffer, offering = composer.buffer, Condition(lambda: bool(composer.options))
    pasted_at = 0.0

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        nonlocal pasted_at
        if not _is_lone_key() or time.monotonic() < pasted_at + _BURST:
            # It is part of a paste, from a terminal without bracketed paste.
            pasted_at = time.monotonic()
            buffer.insert_text("\n")
        elif buffer.document.char_before_cursor == "\\" and buffer.cursor_position:
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        elif composer.accept():
            _submit(terminal, queue=False)

    @keys.add("tab")
    def _(event: KeyPressEvent) -> None:
        if not _is_lone_key() and not composer.options:
            buffer.insert_text("\t")
        elif composer.options:
            composer.complete()
        elif terminal.busy:
            _submit(terminal, queue=True)

    @keys.add("up")
    def _(event: KeyPressEvent) -> None:
        if buffer.text or terminal.screen.question or not terminal.take_back():
            buffer.auto_up()
        composer.options = []  # or the next press would move among them

    @keys.add("down")
    def _(event: KeyPressEvent) -> None:
        if terminal.screen.menu and buffer.document.on_last_line:
            terminal.screen.go_to_menu()
        else:
            buffer.auto_down()
        composer.options = []

    @keys.add("c-g")
    @keys.add("c-x", "c-e")
    def _(event: KeyPressEvent) -> None:
        composer.put(composer.text)
        buffer.open_in_editor()

    keys.add("up", filter=offering)(lambda _: composer.move(-1))
    keys.add("down", filter=offering)(lambda _: composer.move(1))
    keys.add("c-j")(lambda _: buffer.insert_text("\n"))
    keys.add("escape", "enter")(lambda _: buffer.insert_text("\n"))
    keys.add(Keys.BracketedPaste)(lambda event: composer.paste(event.data))
    return keys


def _submit(terminal: Terminal, *, queue: bool) -> None:
    """Take what was typed, as the answer to an open question or else as new input."""
    screen = terminal.screen
    composer, is_secret = screen.composer, screen.is_secret
    if not (composer.text.strip() or is_secret):
        return
    text = valid(composer.take(remember=not screen.question))
    text = text if is_secret else text.lstrip("\n").rstrip()
    if not (screen.answer(text) or is_secret):
        terminal.spawn(handle_input(terminal, text, queue=queue))


def _steering(terminal: Terminal) -> KeyBindings:
    keys, cancel_keys = KeyBindings(), _CancelKeys(terminal)
    empty = Condition(lambda: not terminal.screen.composer.buffer.text)

    def start(action: Callable[[Terminal], Coroutine[None, None, None]]) -> None:
        terminal.spawn(action(terminal))

    keys.add("escape", eager=_is_lone_key)(lambda _: cancel_keys.escape())
    keys.add("c-c")(lambda _: cancel_keys.cancel())
    keys.add(Keys.SIGINT)(lambda _: cancel_keys.cancel())
    keys.add("c-d", filter=empty)(lambda _: terminal.quit())
    keys.add("s-tab")(lambda _: terminal.modes.cycle())
    keys.add("c-o")(lambda _: start(work.show_output))
    keys.add("c-b", filter=empty & Condition(lambda: terminal.busy))(
        lambda _: start(work.background)
    )
    keys.add("c-z")(lambda event: event.app.suspend_to_background())
    return keys


def _choosing(screen: Screen) -> KeyBindings:
    keys = KeyBindings()

    @keys.add(Keys.Any)
    def _(event: KeyPressEvent) -> None:
        if not ((menu := screen.menu) and event.data.isprintable()):
            return
        # Several keys at once are a paste, which must not answer.
        is_taken = (menu.search or _is_lone_key()) and menu.type(event.data)
        if menu.unprompted and not is_taken:
            screen.type_past_menu(menu.take_back_key() + event.data)

    def bind(action: Callable[[Menu], None], *names: str) -> None:
        def handle(event: KeyPressEvent) -> None:
            if screen.menu:
                action(screen.menu)

        for name in names:
            keys.add(name, eager=True)(handle)

    bind(lambda menu: menu.move(-1), "up", "c-p")
    bind(lambda menu: menu.move(1), "down", "c-n", "tab")
    bind(lambda menu: menu.accept() if _is_lone_key() else None, "enter")
    bind(Menu.erase, "backspace")
    bind(lambda menu: menu.close(None), "escape", "c-c")
    bind(lambda menu: None, Keys.BracketedPaste)
    return keys


_DOUBLE_PRESS = 1.5  # seconds within which a second press counts


class _CancelKeys:
    """Esc and Ctrl-C, which back out of whatever is nearest, and do more when pressed twice."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal, self._composer = terminal, terminal.screen.composer
        self._pressed = ""
        self._expiry: asyncio.TimerHandle | None = None

    def escape(self) -> None:
        if self._composer.options:
            self._composer.options = []
        elif not self._interrupt() and self._again("esc"):
            if self._composer.text:
                self._composer.take()
            else:
                self._terminal.spawn(handle_input(self._terminal, "/rewind"))

    def cancel(self) -> None:
        if self._composer.text:
            self._composer.take(remember=not self._terminal.screen.is_secret)
        elif self._again("ctrl-c"):
            self._terminal.quit()
        else:
            self._interrupt()

    def _again(self, key: str) -> bool:
        """Whether this key was also the last one, a moment ago."""
        again = self._pressed == key
        self._forget()
        if not again:
            self._pressed = key
            then = "quit" if key == "ctrl-c" else "clear" if self._composer.text else "rewind"
            self._terminal.key_hint = f"{key} again to {then}"
            self._expiry = asyncio.get_running_loop().call_later(_DOUBLE_PRESS, self._forget)
        return again

    def _forget(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._pressed = self._terminal.key_hint = ""
        self._terminal.screen.refresh()

    def _interrupt(self) -> bool:
        """Cancel an open question or the run. Returns whether there was either."""
        terminal = self._terminal
        if not terminal.screen.answer(None) and terminal.busy:
            terminal.spawn(terminal.send(Interrupt(**envelope())))
        return bool(terminal.screen.question) or terminal.busy
