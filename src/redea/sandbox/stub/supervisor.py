"""Tells the host when a command is about to change a file that the host watches.

That is how the host knows a command's changes from the user's, and it also lets the host see the
file first. The command waits for the host's answer, which may be a refusal. Of other
files only the paths are kept, for the host to ask about later.
"""

from __future__ import annotations

import errno
import fcntl
import os
import stat

from redea.sandbox.stub import seccomp, syscalls, tree, wire
from redea.sandbox.stub.direct import DirectConnections
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.seccomp import ALLOW, NOTIFY, argument, when, when_any
from redea.sandbox.stub.syscalls import AT_FOLLOW, SYSCALLS, WRITING, Call, Place, numbers
from redea.sandbox.stub.threads import Thread
from redea.sandbox.stub.wire import ANY_PATH

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

CHANGES = ("mkdir", "mknod", "unlink", "rename", "link", "symlink")  # of names, besides `open`
DESTROYING = ("open", "truncate", "unlink", "rename")
MAX_TOUCHED = 200_000


class Supervisor:
    """Receives the system calls with which commands change files."""

    def __init__(self, loop: Loop, plan: dict[str, Any], direct: DirectConnections) -> None:
        self.direct = direct
        self.loop, self.zones, self.watch = loop, plan["zones"], plan["watch"]
        self.sandbox = plan["sandbox_id"]
        self.thread: Thread | None = None  # under the filter, which the rest of the stub is not
        self.lost_track: set[int] = set()  # the commands for which ANY_PATH was reported
        self.waiting: dict[int, tuple[Call, list[str]]] = {}  # for the host, by question
        self.questions = 0
        self.touched: set[str] = set()  # a path that ends in a slash stands for all below it

    def rules(self) -> bytes:
        """Return the seccomp rules for commands."""
        opens = (
            when(number, flags_of(number), when_any(WRITING, NOTIFY), ALLOW)
            for number in numbers("open")
        )
        others = (
            when(number, NOTIFY) for number in numbers(*CHANGES, "truncate", "mount", "connect")
        )
        return b"".join([*opens, *others, when(syscalls.OPENAT2, seccomp.ABSENT)])

    def run(self, start: Callable[[], int]) -> int:
        """Start a command so that it is supervised. Until it runs, nobody answers its calls."""
        if not self.thread:
            thread = Thread()
            listener = thread.run(lambda: seccomp.listen(self.rules()))
            self.thread, self.loop.readers[listener] = thread, lambda: self.serve(listener)
            try:  # noqa: SIM105 (contextlib is slow to import)
                fcntl.ioctl(listener, syscalls.SET_FLAGS, syscalls.SAME_PROCESSOR)
            except OSError:  # it only saves time, and needs Linux 6.6
                pass
        return self.thread.run(start)

    def serve(self, listener: int) -> None:
        try:
            call = Call(listener)
        except OSError:
            return
        self.handle(call, [])

    def command_of(self, call: Call) -> int:
        return tree.job_of(self.sandbox, call.thread) or tree.NO_JOB

    def on_answer(self, question: int, code: int) -> None:
        """Go on with a call that waited for the host, or fail it with an error number."""
        if question in self.waiting:
            call, cleared = self.waiting.pop(question)
            if code:
                call.answer(0 if code == wire.DONE_BY_HOST else code)
            else:
                self.handle(call, cleared)

    def handle(self, call: Call, cleared: list[str]) -> None:
        """Answer a call, unless the host must first hear of paths other than the `cleared`."""
        try:
            self.decide(call, cleared)
        except (OSError, ValueError, OverflowError, syscalls.Unreadable) as error:
            call.answer(getattr(error, "errno", None) or errno.EACCES)
        finally:
            call.close()

    def decide(self, call: Call, cleared: list[str]) -> None:
        """Answer a call, or leave it waiting for the host. An error is the call's result."""
        if call.operation == "connect":
            if not self.direct.serve(call):
                call.go_ahead()
            return
        if self.lost_track and self.command_of(call) in self.lost_track:
            call.go_ahead()
            return
        try:
            paths = [ANY_PATH] if call.operation == "mount" else self.watched(call, places_of(call))
        except syscalls.Unreadable:
            paths = [ANY_PATH]
        except OSError as error:
            paths = [] if error.errno in syscalls.LEADS_NOWHERE else [ANY_PATH]
        if ANY_PATH in paths:
            self.touched.add(ANY_PATH)
        if self.is_cleared(call, paths, cleared):
            call.go_ahead()
            if ANY_PATH in paths and (command := self.command_of(call)):
                self.lost_track.add(command)

    def watched(self, call: Call, places: list[Place]) -> list[str]:
        """Note the paths of a call, and return those that the host wants to hear of now."""
        for place in places:
            self.note_touched(place.real + "/" * (call.operation == "rename"))
        found = [place.status() for place in places if call.operation in ("rename", "mkdir")]
        if call.operation == "mkdir" and found[0]:
            return []  # it will fail, with the error that callers expect
        if any(info and stat.S_ISDIR(info.st_mode) for info in found):
            return [place.real for place in places]  # a folder may hold anything
        watched = [x.real for x in places if self.is_watched(x.real) or self.is_large(call, x)]
        is_move = watched and call.operation == "rename"  # which the host may have to take back
        return [place.real for place in places] if is_move else watched

    def is_large(self, call: Call, place: Place) -> bool:
        """Return whether a call may destroy a file of which the host may lack a copy."""
        info = place.status() if call.operation in DESTROYING else None
        if not (info and stat.S_ISREG(info.st_mode)):
            return False
        # The host may hold the file by a hard link, which survives its removal but not a write.
        if info.st_nlink > 1:
            return call.operation in ("open", "truncate")
        return bool(info.st_size > self.watch["size"])

    def note_touched(self, path: str) -> None:
        self.touched.add(path if len(self.touched) < MAX_TOUCHED else ANY_PATH)

    def untouched(self, paths: list[bytes], *, forget: bool) -> list[int]:
        """Return the indices of the paths that no command has touched."""
        touched, found = self.touched, []
        for index, path in enumerate(map(os.fsdecode, paths)):
            names = path.split("/")
            folders = ("/".join(names[:count]) + "/" for count in range(1, len(names) + 1))
            if path not in touched and touched.isdisjoint(folders):
                found.append(index)
        if forget:
            self.touched = set()
        return found

    def is_watched(self, path: str) -> bool:
        """Return whether a path may be protected or auto-run. The host makes the exact test."""
        watch, whole = self.watch, path + "/"
        if path in watch["folders"] or whole.startswith(watch["trees"]):
            return True
        return any(
            any(map(whole[len(root) :].__contains__, watch["parts"]))
            for root in watch["roots"]
            if whole.startswith(root + "/")
        )

    def is_cleared(self, call: Call, paths: list[str], cleared: list[str]) -> bool:
        """Return whether the host knows of these paths. If not, ask it, and let the call wait."""
        if not paths or paths == cleared:
            return True
        self.questions = self.questions % 0xFFFFFFFF + 1
        self.waiting[self.questions] = call, paths
        facts = self.command_of(call), [os.fsencode(path) for path in paths]
        self.loop.send(wire.TOUCH, self.questions, wire.pack(facts))
        return False


def flags_of(number: int) -> bytes:
    """Return the seccomp instruction that loads the flags of one of the calls that open."""
    names = SYSCALLS[number][1]
    return argument(names.index("flags")) if "flags" in names else seccomp.constant(WRITING)


def places_of(call: Call) -> list[Place]:
    """Return what a call opens, makes, removes, renames or links."""
    operation, flags = call.operation, call.integer("flags")
    exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    follow = (
        (operation == "open" and not (flags & os.O_NOFOLLOW or exclusive))
        or (operation == "link" and bool(flags & AT_FOLLOW))
        or operation == "truncate"
    )
    path = call.text("path")
    if operation == "link" and not path:  # AT_EMPTY_PATH
        path, follow = call.start("at"), True
    places = [call.place(path, "at", follow=follow)]
    if "new" in call.arguments:
        places.append(call.place(call.text("new"), "new_at", follow=False))
    return places
