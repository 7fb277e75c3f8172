"""Tells the host when a command is about to change a file that the host watches.

That is how the host knows a command's changes from the user's, and it also lets the host see the
file first. The command waits for the host's answer, which may be a refusal.
"""

from __future__ import annotations

import errno
import fcntl
import os
import select
import stat

from redea.sandbox.stub import seccomp, syscalls, wire, zones
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.seccomp import ALLOW, NOTIFY, argument, when, when_any
from redea.sandbox.stub.syscalls import AT_FOLLOW, SYSCALLS, WRITING, Call, Place, numbers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CHANGES = ("mkdir", "mknod", "unlink", "rename", "link", "symlink")  # of names, besides `open`
ANYTHING = "/"  # reported for a command whose paths cannot be followed


class Supervisor:
    """Receives the system calls that change files, from one listener for each command."""

    def __init__(self, loop: Loop, plan: dict[str, Any]) -> None:
        self.loop, self.zones, self.watch = loop, plan["zones"], plan["watch"]
        self.commands: dict[int, int] = {}  # by listener
        self.lost_track: set[int] = set()  # of these commands
        self.waiting: dict[int, tuple[Call, list[str]]] = {}  # for the host, by question
        self.questions = 0
        self.filter = self.rules()

    def rules(self) -> bytes:
        """Return the seccomp rules for commands."""
        opens = (
            when(number, flags_of(number), when_any(WRITING, NOTIFY), ALLOW)
            for number in numbers("open")
        )
        others = (when(number, NOTIFY) for number in numbers(*CHANGES, "truncate", "mount"))
        return b"".join([*opens, *others, when(syscalls.OPENAT2, seccomp.ABSENT)])

    def attach(self, command: int) -> None:
        """Supervise this thread, which is about to start a command, and so that command."""
        listener = seccomp.listen(self.filter)
        self.commands[listener] = command
        self.loop.readers[listener] = lambda: self.serve(listener)
        try:
            fcntl.ioctl(listener, syscalls.SET_FLAGS, syscalls.SAME_PROCESSOR)
        except OSError:  # it only saves time, and needs Linux 6.6
            return

    def detach(self, listener: int) -> None:
        """Close a listener that no process uses any more."""
        del self.commands[listener]
        self.loop.close(listener)
        self.waiting = {n: w for n, w in self.waiting.items() if w[0].listener != listener}

    def serve(self, listener: int) -> None:
        # The loop also wakes for a listener whose processes have ended, which would block.
        poll = select.poll()
        poll.register(listener, select.POLLIN)
        events = sum(events for _, events in poll.poll(0))
        if events & select.POLLHUP:
            self.detach(listener)
        elif events & select.POLLIN:
            try:
                call = Call(listener)
            except OSError:
                return
            self.handle(call, [])

    def on_answer(self, question: int, code: int) -> None:
        """Go on with a call that waited for the host, or fail it with an error number."""
        if question in self.waiting:
            call, cleared = self.waiting.pop(question)
            if code:
                call.answer(code)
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
        if self.commands[call.listener] in self.lost_track:
            call.go_ahead()
            return
        try:
            paths = [ANYTHING] if call.operation == "mount" else self.watched(call, places_of(call))
        except syscalls.Unreadable:
            paths = [ANYTHING]
        except OSError:  # the kernel will find the same
            paths = []
        if self.is_cleared(call, paths, cleared):
            call.go_ahead()
            if ANYTHING in paths:
                self.lost_track.add(self.commands[call.listener])

    def watched(self, call: Call, places: list[Place]) -> list[str]:
        """Return the paths of a call that the host wants to hear of."""
        found = [place.status() for place in places] if call.operation == "rename" else []
        if any(info and stat.S_ISDIR(info.st_mode) for info in found):
            return [place.real for place in places]  # a folder may hold anything
        return [place.real for place in places if self.is_watched(place.real)]

    def is_watched(self, path: str) -> bool:
        watch, whole = self.watch, path + "/"
        if path in watch["folders"] or whole.startswith(watch["trees"]):
            return True
        inside = (whole[len(root) :] for root in watch["roots"] if zones.within(path, root))
        return any(part in rest for rest in inside for part in watch["parts"])

    def is_cleared(self, call: Call, paths: list[str], cleared: list[str]) -> bool:
        """Return whether the host knows of these paths. If not, ask it, and let the call wait."""
        if not paths or paths == cleared:
            return True
        self.questions = self.questions % 0xFFFFFFFF + 1
        self.waiting[self.questions] = call, paths
        facts = self.commands[call.listener], [os.fsencode(path) for path in paths]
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
