"""The watcher for macOS, on FSEvents through the watchdog library.

Events come late. So `drain` makes a marker file and waits for its event, until a round brings no
other. Apple does not promise that events keep their order, and under load they are known not to.
Whenever there is doubt the answer is therefore None, which makes the recorder scan everything.
"""

import contextlib
import os
import sys
import threading
from typing import TYPE_CHECKING, Any

from redea.workspace.disk import opened_folder
from redea.workspace.paths import split

if TYPE_CHECKING:
    from watchdog.events import FileSystemEvent
    from watchdog.observers.api import BaseObserver

MIN_FOLDERS = 100  # a smaller tree is scanned, which is certain and waits for nothing
MAX_PATHS = 200  # more events than this count as load
WAIT_SECONDS = 0.1  # for one marker; the event loop waits too
_ROUNDS = 3
_MAX_TIMEOUTS = 3  # in a row, after which events are given up
_MARKER = ".redea-sync-"
# Flags of FSEvents: events were dropped or merged, the root moved, or a volume came or went.
_RESCAN = 0x1 | 0x2 | 0x4 | 0x20 | 0x40 | 0x80


class FSEventsWatcher:
    """Implements `Watcher` with one stream for the whole tree."""

    def __init__(self, root: str) -> None:
        self._root = os.path.realpath(root)
        self._observer: BaseObserver | None = None
        self._folders: set[str] = set()
        self._linked: set[str] = set()
        self._timeouts = 0
        self._arrived = threading.Condition()  # guards the rest, which the library's thread writes
        self._paths: set[str] = set()
        self._events = 0
        self._marker = ""  # the name that is waited for
        self._lost = False

    def folder(self, path: str, descriptor: int) -> None:
        self._folders.add(path)

    def file(self, path: str, folder: int) -> bool:
        is_new = path not in self._linked
        self._linked.add(path)
        return is_new

    def watches(self, path: str, above: int) -> bool:
        return False  # a folder with an event of its own may have been away, and changed there

    def forget(self, path: str) -> None:
        self._folders.discard(path)

    def drain(self) -> set[str] | None:
        if self._timeouts >= _MAX_TIMEOUTS or len(self._folders) < MIN_FOLDERS:
            self._stop()
            return None
        try:
            is_settled = self._settle() if self._observer else self._start()
        except (OSError, ImportError, RuntimeError):  # such as a folder that cannot take a marker
            self.close()
            return None
        with self._arrived:
            paths, lost = self._paths, self._lost
            self._paths, self._lost = set(), False
        # A write through one name of a file raises no event for its others.
        if lost or not is_settled or paths & self._linked:
            return None
        return {path for path in paths if split(path)[0] in self._folders}

    def close(self) -> None:
        self._timeouts = _MAX_TIMEOUTS
        self._stop()

    def dispatch(self, event: "FileSystemEvent") -> None:
        """Take an event, on the library's thread."""
        kind, top = event.event_type, os.path.join(self._root, "")
        if kind in ("opened", "closed_no_write") or (kind == "modified" and event.is_directory):
            return
        with self._arrived:
            for path in map(os.fsdecode, filter(None, (event.src_path, event.dest_path))):
                if (name := os.path.basename(path)) == self._marker:
                    self._marker = ""
                    self._arrived.notify()
                elif not name.startswith(_MARKER):
                    self._events += 1
                    self._lost |= not path.startswith(top) or len(self._paths) >= MAX_PATHS
                    self._paths.update(() if self._lost else [path.removeprefix(top)])

    def _start(self) -> bool:
        """Start the stream. Returns False, since it has missed what happened until now."""
        observer: Any = _make_observer()
        observer.schedule(self, self._root, recursive=True)
        observer.start()
        self._observer = observer
        return False

    def _stop(self) -> None:
        if observer := self._observer:
            self._observer = None
            with contextlib.suppress(OSError, RuntimeError):
                observer.stop()

    def _settle(self) -> bool:
        """Return whether the events of all that has happened seem to be in."""
        with self._arrived:
            for attempt in range(_ROUNDS):
                before = self._events
                self._mark()
                if not self._arrived.wait_for(lambda: not self._marker, WAIT_SECONDS):
                    self._timeouts += 1
                    return False
                self._timeouts = 0
                if attempt and self._events == before:
                    return True
        return False

    def _mark(self) -> None:
        self._marker = name = _MARKER + os.urandom(6).hex()
        # In git's folder it does not wake the user's own watchers.
        place = ".git" if os.path.isdir(f"{self._root}/.git") else ""
        with opened_folder(self._root, place) as folder:
            os.close(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder))
            os.unlink(name, dir_fd=folder)


def _make_observer() -> "BaseObserver":
    if sys.platform != "darwin":  # so that the rest of this module can be tested elsewhere
        from watchdog.observers import Observer

        return Observer()
    from watchdog.events import EventsLostEvent, FileModifiedEvent
    from watchdog.observers.api import BaseObserver
    from watchdog.observers.fsevents import FSEventsEmitter

    class Emitter(FSEventsEmitter):
        """Passes on every path. The library's own keeps quiet about dropped events."""

        def queue_events(self, timeout: float, events: Any = ()) -> None:
            for event in events:
                lost = event.flags & _RESCAN
                self.queue_event(
                    EventsLostEvent(self.watch.path) if lost else FileModifiedEvent(event.path)
                )

    return BaseObserver(Emitter)
