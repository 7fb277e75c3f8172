"""The real program on a pseudo-terminal, with an emulator to say what a user would see."""

import contextlib
import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time

import pyte

ENTER, ESC, TAB, SHIFT_TAB, UP, DOWN = "\r", "\x1b", "\t", "\x1b[Z", "\x1b[A", "\x1b[B"
IDLE, CHOOSING = "Ask anything", "enter to choose"
_FRAME_BEGINS, _FRAME_ENDS = b"\x1b[?2026h", b"\x1b[?2026l"
# What `python -m redea` does, once the terminal is the process's own.
_LAUNCH = (
    "import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0); "
    "from redea.cli.main import main; main()"
)


class Emulator(pyte.Screen):
    """With a scrollback, and with faint text, which is kept in the place of blinking."""

    def __init__(self, columns, rows):
        super().__init__(columns, rows)
        self.scrollback = []

    def row(self, y):
        return "".join(self.buffer[y][x].data for x in range(self.columns)).rstrip()

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrollback.append(self.row(0))
        super().index()

    def select_graphic_rendition(self, *codes, **_):
        super().select_graphic_rendition(*(5 if code == 2 else code for code in codes))


class Terminal:
    def __init__(self, words, cwd, env, columns=100, rows=24):
        self.screen, self.raw = Emulator(columns, rows), b""
        self._rows = {}
        self._stream = pyte.ByteStream(self.screen)
        self.master, self.slave = os.openpty()
        self.resize(columns, rows)
        self.modes_before = termios.tcgetattr(self.slave)
        self.process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH, *map(str, words)],
            cwd=cwd,
            env={"TERM": "xterm-256color", **env},
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
        )

    def close(self):
        self.process.kill()
        self.process.wait()
        for descriptor in (self.master, self.slave):
            with contextlib.suppress(OSError):
                os.close(descriptor)

    def resize(self, columns, rows):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def read(self, seconds=0.02):
        """Take in what has been written, up to the end of a frame."""
        while select.select([self.master], [], [], seconds)[0]:
            self.raw += (data := os.read(self.master, 1 << 16))
            self._stream.feed(data)
            if self.raw.rfind(_FRAME_BEGINS) <= self.raw.rfind(_FRAME_ENDS):
                return
            seconds = 1

    @property
    def visible(self):
        for y in self.screen.dirty:
            self._rows[y] = self.screen.row(y)
        self.screen.dirty.clear()
        return "\n".join(self._rows[y] for y in range(self.screen.lines)).rstrip()

    @property
    def text(self):
        return "\n".join([*self.screen.scrollback, self.visible])

    def until(self, condition, seconds=40):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"It never happened:\n{self.text}"
            self.read(0.05)

    def expect(self, *texts):
        """Wait until all of these have been shown, in this order, and are still there."""
        pattern = re.compile(".*?".join(map(re.escape, texts)), re.S)
        self.until(lambda: pattern.search(self.text))

    def press(self, keys):
        data = keys.encode()
        while data:
            data = data[os.write(self.master, data) :]

    def answer(self, key):
        """Choose by its key in a menu that appeared unasked."""
        self.press(key)
        self.until(lambda: "enter to confirm" in self.visible)
        self.press(ENTER)

    def send(self, line, key=ENTER):
        self.press(line)
        self.until(lambda: f"❯ {line}"[:30].rstrip() in self._input())
        self.press(key)
        self.until(lambda: f"❯ {line}"[:30] not in self._input() or self.process.poll() is not None)

    def _input(self):
        return "".join(self.visible.split("─\n")[-2:-1])

    def ended(self):
        self.until(lambda: self.process.poll() is not None)
        while select.select([self.master], [], [], 0)[0]:
            self.read()
        return self.process.returncode
