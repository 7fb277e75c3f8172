"""Draws the screen: scrollback that is only added to, and below it a few rows that are redrawn."""

import asyncio
import contextlib
import os
import select
import sys
import time
from collections.abc import Callable, Iterator

from prompt_toolkit.application import Application
from prompt_toolkit.data_structures import Size
from prompt_toolkit.filters import Condition
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import History
from prompt_toolkit.layout import ConditionalContainer, Dimension, HSplit, Layout, Window
from prompt_toolkit.layout.controls import BufferControl, UIContent, UIControl
from prompt_toolkit.layout.processors import AfterInput, ConditionalProcessor, PasswordProcessor
from prompt_toolkit.output import ColorDepth
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.widgets import SearchToolbar
from rich.text import Text

from redea.terminal.composer import Composer
from redea.terminal.menu import Menu, columns
from redea.terminal.rows import Rows, as_ansi, as_fragments, cut, plain
from redea.text import safe

_FRAME = 1 / 30  # seconds
_QUIET = 0.4  # seconds without a key or a draft, after which an unprompted menu takes keys


class _Application(Application[None]):
    def _on_resize(self) -> None:
        """Move the cursor up by the rows that re-wrapping has added, before redrawing.

        Most terminals re-wrap long rows when they narrow, which prompt_toolkit does not expect.
        xterm and the Linux console cut them instead.
        """
        shown, columns = self.renderer.last_rendered_screen, self.output.get_size().columns
        if shown and "XTERM_VERSION" not in os.environ and os.environ.get("TERM") != "linux":
            cursor = shown.get_cursor_position(self.layout.current_window)
            rows = (shown.data_buffer[y] for y in range(cursor.y))
            ends = (max((x for x, c in row.items() if c.char != " "), default=0) for row in rows)
            self.output.cursor_up(sum(end // columns for end in [*ends, cursor.x]))
        super()._on_resize()


class _RowsControl(UIControl):
    def __init__(self, rows: Callable[[], Rows], colour: bool) -> None:
        self._rows, self._colour = rows, colour

    def create_content(self, width: int, height: int) -> UIContent:
        lines = [as_fragments(row, colour=self._colour) for row in self._rows()] or [[]]
        return UIContent(lines.__getitem__, len(lines))


class Screen:
    """The input, the menus and the live rows, as a prompt_toolkit application."""

    def __init__(self, history: History) -> None:
        self.composer = Composer(history)
        self.menu: Menu | None = None
        self.live: Callable[[], Rows] = list
        self.footer: Callable[[], Text] = Text
        self.placeholder: Callable[[], str] = str
        self.question = ""  # while `ask` waits, the input holds the answer to this
        self._answer: asyncio.Future[str | None] | None = None
        self.is_secret = False  # the question's answer is masked, and is taken exactly as typed
        self._colour = not os.environ.get("NO_COLOR")
        self._output = FrameOutput()
        self._unprinted: list[str] = []
        self._blank = True  # nothing has been printed yet
        self._turn = asyncio.Lock()  # one menu or question is shown at a time
        self._due: asyncio.TimerHandle | None = None  # the next redraw
        self._last_key = 0.0
        self._disarmed: asyncio.Future[int | None] | None = None
        self._shown: dict[str, Rows] = {}
        self.app = _Application(
            self._layout(),
            output=self._output,
            color_depth=ColorDepth.DEPTH_4_BIT if self._colour else ColorDepth.DEPTH_1_BIT,
            include_default_pygments_style=False,
            erase_when_done=True,
            max_render_postpone_time=None,
            terminal_size_polling_interval=None,
            before_render=self._before_render,
            after_render=lambda _: self._output.end_frame(),
        )
        self.app.ttimeoutlen = 0.05
        self.app.key_processor.before_key_press += self._note_key

    @property
    def width(self) -> int:
        return max(self._output.get_size().columns - 1, 10)

    @property
    def choosing(self) -> bool:
        return self.menu is not None and self.menu.armed

    def print(self, rows: Rows, *, gap: bool = True) -> None:
        """Add rows to the scrollback, after a blank line if `gap`."""
        if rows:
            gap, self._blank = gap and not self._blank, False
            self._unprinted.append("\r\n" * gap + as_ansi(rows, colour=self._colour))
            self.refresh()

    def print_text(self, text: str) -> None:
        """Add plain text of any length to the scrollback. The terminal itself wraps it."""
        if text:
            self._unprinted.append(safe(f"{text}\n").replace("\n", "\r\n"))
            self.refresh()

    def emit(self, codes: str) -> None:
        """Send the terminal codes of our own that draw nothing."""
        self._output.write_raw(codes)
        self._output.flush()

    def refresh(self) -> None:
        """Redraw within a frame. Many calls share one redraw, so streamed text cannot slow keys."""

        def redraw() -> None:
            self._due = None
            self.app.invalidate()

        self._due = self._due or asyncio.get_running_loop().call_later(_FRAME, redraw)

    async def choose(self, menu: Menu) -> int | None:
        """Show a menu. Returns the index of the chosen option, or None for Esc."""
        async with self._turn:
            self.menu = menu
            try:
                while not menu.answer.done():
                    await self._await_quiet(menu)
                    self._focus(self._menu_window)
                    self._disarmed = asyncio.get_running_loop().create_future()
                    either = menu.answer, self._disarmed
                    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                return menu.answer.result()
            finally:
                self.menu = None
                self._focus(self._input)

    def type_past_menu(self, text: str) -> None:
        """Send keys to the draft again, so that a message's next `y` or Enter is no answer."""
        if self.menu and self._disarmed and not self._disarmed.done():
            self.menu.armed = False
            self._focus(self._input)
            self.composer.buffer.insert_text(text)
            self._disarmed.set_result(None)

    def go_to_menu(self) -> None:
        """Have a menu that waits take the keys. The draft comes back after it."""
        if self.menu:
            self.menu.armed = True

    async def _await_quiet(self, menu: Menu) -> None:
        """Arm the menu once typing has stopped and there is no draft that Enter should send."""
        self.app.invalidate()
        frame, since = self.app.render_counter, time.monotonic()
        while not menu.armed:
            await asyncio.sleep(0.05)
            now = time.monotonic()
            since = max(since, self._last_key) if self.app.render_counter > frame else now
            if now - since >= _QUIET and not self.composer.buffer.text:
                await asyncio.sleep(0.01)  # keys that wait unread, after a stall, come first
                menu.armed |= self._last_key <= since

    async def ask(self, question: str, *, secret: bool = False) -> str | None:
        """Ask for a line of text. Returns None for Esc. The draft comes back afterwards."""
        async with self._turn:
            self.question, self._answer = question, asyncio.get_running_loop().create_future()
            try:
                with self._draft_aside():
                    self.is_secret = secret
                    self.app.invalidate()
                    return await self._answer
            finally:
                self.question, self.is_secret = "", False

    def answer(self, text: str | None) -> bool:
        """Give `ask` its result. Returns False if it was not waiting for one."""
        if self._answer is None or self._answer.done():
            return False
        self._answer.set_result(text)
        return True

    @contextlib.contextmanager
    def _draft_aside(self) -> Iterator[None]:
        draft = self.composer.buffer.text
        self.composer.put("")
        try:
            yield
        finally:
            self.composer.put(draft)

    def _focus(self, window: Window) -> None:
        self.app.layout.current_window = window
        self.app.invalidate()

    def _note_key(self, _: object) -> None:
        self._last_key = time.monotonic()

    def _before_render(self, _: object) -> None:
        self._output.begin_frame()
        before = sum(map(len, self._shown.values()))
        self._shown = self._parts()
        if self._unprinted or sum(map(len, self._shown.values())) < before:
            self.app.renderer.erase()
            self._output.write_raw("".join(self._unprinted))
            self._unprinted.clear()

    def _parts(self) -> dict[str, Rows]:
        """The redrawn rows. They must stay shorter than the window, or they would scroll away."""
        width, height, composer = self.width, self._output.get_size().rows, self.composer
        under = [cut(self.footer(), width)]
        if self.menu and self.menu.armed:
            under = [cut(plain(f" {self.menu.hint}", "dim"), width)]
        elif composer.options:
            under = columns(composer.options, composer.index, width, max(min(8, height // 3), 1))
        elif self.menu and composer.buffer.text:
            under = [cut(plain(" ↓ to answer first · enter sends your message", "dim"), width)]
        typed = 0 if self.choosing else self._input.preferred_height(width + 1, height).preferred
        room = height - typed - len(under) - 3
        menu = self.menu.rows(width, max(room - 1, 1)) if self.menu else []
        if self.question:
            menu = [cut(plain(f" {self.question}", "bold"), width)]
        room -= len(menu)
        live = [*self.live(), Text()][-room:] if room > 0 else []
        style = "yellow" if menu else "magenta" if composer.buffer.text[:1] == "!" else "dim"
        rule = plain("─" * width, style)
        return {"above": [*live, rule], "menu": menu, "under": [rule, *under]}

    def _part(self, name: str) -> Window:
        def rows() -> Rows:
            return self._shown.get(name, [])

        control = _RowsControl(rows, self._colour)
        return Window(control, height=lambda: len(rows()), always_hide_cursor=True)

    def _layout(self) -> Layout:
        buffer = self.composer.buffer

        def hint() -> StyleAndTextTuples:
            taken = buffer.text or self.question or self.app.layout.is_searching
            text = "" if taken else self.placeholder()
            return [("dim", cut(Text(text), self.width - 2).plain)]

        def prefix(line: int, wraps: int) -> StyleAndTextTuples:
            return [("bold ansicyan", "  " if line or wraps else "❯ ")]

        mask = ConditionalProcessor(PasswordProcessor(), Condition(lambda: self.is_secret))
        search = SearchToolbar(backward_search_prompt="  search history: ", ignore_case=True)
        self._input = Window(
            BufferControl(
                buffer,
                [mask, AfterInput(hint)],
                search_buffer_control=search.control,
                preview_search=True,
            ),
            height=lambda: Dimension(1, max(self._output.get_size().rows // 3, 1)),
            dont_extend_height=True,
            wrap_lines=True,
            get_line_prefix=prefix,
        )
        self._menu_window = self._part("menu")
        typing = ConditionalContainer(self._input, Condition(lambda: not self.choosing))
        above, under = self._part("above"), self._part("under")
        spare = Window(height=Dimension(preferred=0))
        return Layout(HSplit([above, self._menu_window, typing, search, under, spare]), self._input)


def _size() -> Size:
    try:
        columns, rows = os.get_terminal_size(sys.stdout.fileno())
    except OSError:
        columns = rows = 0
    return Size(rows or 24, columns or 80)


class FrameOutput(Vt100_Output):
    """Writes each frame to the terminal in one piece, so that nothing flickers."""

    def __init__(self) -> None:
        # Asking where the cursor is would cost a round trip for each printed row.
        super().__init__(sys.stdout, _size, os.environ.get("TERM"), enable_cpr=False)
        self._held = False

    def begin_frame(self) -> None:
        if not self._held:
            self._held = True
            self.write_raw("\x1b[?2026h")  # synchronised output, which others ignore

    def end_frame(self) -> None:
        self._held = False
        self.write_raw("\x1b[?2026l")
        self.flush()

    def erase_down(self) -> None:
        # From the second column: at the top left, tmux would first copy our rows to its history.
        self.write_raw("\x1b[K\x1b[C\x1b[J\x1b[D")

    def flush(self) -> None:
        if self._held:
            return
        data = memoryview("".join(self._buffer).encode(self.encoding(), "replace"))
        self._buffer = []
        with contextlib.suppress(OSError):  # the window is gone, but the session must still close
            while data:
                try:
                    data = data[os.write(self.fileno(), data) :]
                except BlockingIOError:
                    select.select([], [self.fileno()], [])
