"""Does for commands what Landlock cannot allow them narrowly enough.

Landlock grants whole trees, and does not cover modes, owners or times. So commands get no right to
write to the user's folders, to read /proc, or to use /dev/pts and /dev/shm. Their calls come here.
The stub resolves each path once, checks where it leads, and acts on that very folder or file. Other
calls go ahead under Landlock's rules, so a command gains nothing by changing a path meanwhile.
"""

from __future__ import annotations

import _thread
import errno
import fcntl
import os
import stat

from redea.sandbox.stub import linux, seccomp, syscalls, tree, zones
from redea.sandbox.stub.linux import AT_FDCWD
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.loopback import Loopback
from redea.sandbox.stub.seccomp import ABSENT, ALLOW, CALLS, NOTIFY, argument, fail, when, when_any
from redea.sandbox.stub.supervisor import CHANGES, Supervisor, flags_of, places_of
from redea.sandbox.stub.syscalls import AT_NOFOLLOW, WRITING, Call, Place, identity, numbers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

METADATA = ("truncate", "chmod", "chown", "utime", "utimes", "utimensat", "setxattr", "rmxattr")
NEWER_METADATA = (463, 466, 469)  # setxattrat, removexattrat and file_setattr, which have fallbacks
PIDFD_SEND_SIGNAL = 424
F_SETOWN, F_SETOWN_EX, SET_OWNER = 8, 15, (0x8901, 0x8902)  # these choose who gets SIGIO
SET_ATTRIBUTES = (0x40086602, 0x401C5820)  # the ioctls of `chattr`
TIOCGPTN, TIOCGPTPEER = 0x80045430, 0x5441
UNNAMED = os.O_TMPFILE & ~os.O_DIRECTORY
MAX_ATTRIBUTE = 1 << 16
SHARED_MEMORY = "/dev/shm/"
NEW_TERMINAL = ("/dev/ptmx", "/dev/pts/ptmx")  # opening one of these makes a pseudo-terminal


class Broker(Supervisor):
    """A supervisor that makes the calls which commands have no right to make themselves.

    `hidden` are the inodes of hidden files in writable folders, and may grow.
    """

    def __init__(
        self, loop: Loop, plan: dict[str, Any], loopback: Loopback, hidden: set[int], signals: bool
    ) -> None:
        """With `signals`, the kernel cannot keep signals inside, and the broker does."""
        self.loopback, self.hidden, self.signals = loopback, hidden, signals
        self.cache, self.may_hide = plan["cache"], bool(plan["nested_hidden"])
        self.terminals: dict[str, int] = {}  # those that commands made, held so as to see them end
        self.shared: set[int] = set()  # the inodes that commands made in /dev/shm
        super().__init__(loop, plan, loopback.direct)

    def rules(self) -> bytes:
        harmless = os.O_PATH | (0 if self.may_hide else os.O_DIRECTORY)
        opens = when_any(WRITING, NOTIFY) + when_any(harmless | linux.UNSUPERVISED, ALLOW) + NOTIFY
        ioctls = {**dict.fromkeys(SET_ATTRIBUTES, errno.EOPNOTSUPP), TIOCGPTPEER: errno.EPERM}
        rules = [
            *(when(number, flags_of(number), opens) for number in numbers("open")),
            *(when(number, NOTIFY) for number in numbers(*CHANGES, *METADATA)),
            *(when(number, ABSENT) for number in (syscalls.OPENAT2, *NEWER_METADATA)),
            when(numbers("prlimit")[0], argument(0), when(0, ALLOW), NOTIFY),
            # A process that closed its memory could no longer write, so that only seems to work.
            when(numbers("prctl")[0], argument(0), when(linux.PR_SET_DUMPABLE, fail(0)), ALLOW),
        ]
        if self.signals:
            ioctls.update(dict.fromkeys(SET_OWNER, errno.EPERM))
            owner = when(F_SETOWN, NOTIFY) + when(F_SETOWN_EX, fail(errno.EPERM))
            rules += [when(number, NOTIFY) for number in numbers("signal")]
            rules += [when(numbers("fcntl")[0], argument(1), owner, ALLOW)]
            rules += [when(PIDFD_SEND_SIGNAL, ABSENT)]
        refused = (when(request, fail(code)) for request, code in ioctls.items())
        rules.append(when(CALLS["ioctl"], argument(1), *refused, ALLOW))
        return b"".join(rules) + self.loopback.rules(seccomp.NOTIFY)

    def decide(self, call: Call, cleared: list[str]) -> None:
        operation = call.operation
        if operation == "open" and not call.integer("flags") & WRITING:
            self.open_to_read(call)
        elif operation in ("socket", "bind", "connect"):
            self.loopback.serve(call)
        elif "pid" in call.arguments:
            if not is_inside(call.integer("pid")):
                raise OSError(errno.EPERM, "")
            call.go_ahead()
        elif operation in METADATA:
            self.change_metadata(call, cleared)
        else:
            self.change(call, cleared)

    def open_to_read(self, call: Call) -> None:
        """Open for the caller what only the stub may read. Any other call goes ahead."""
        try:
            path = call.text("path")
            whole = path if path[:1] == "/" else os.readlink(call.start("at")) + "/" + path
            ours = self.hidden or "/proc/" in whole or whole.startswith(("/dev/", "/etc/mtab"))
            place = places_of(call)[0] if ours else None
        except (OSError, syscalls.Unreadable):
            place = None
        info = place.status() if place else None
        if not (place and info) or stat.S_ISLNK(info.st_mode):
            call.go_ahead()
        elif place.real.startswith("/proc/"):
            owner = place.real.split("/")[2]
            if owner.isdigit() and not is_inside(int(owner)):
                raise OSError(errno.EACCES, "")
            self.open(call, place)
        elif self.is_brokered(place):
            self.open(call, place)
        else:
            call.go_ahead()

    def change(self, call: Call, cleared: list[str]) -> None:
        """Handle a call that writes to a file, or that makes or removes a name."""
        operation, flags = call.operation, call.integer("flags")
        if operation == "open" and flags & os.O_TRUNC and not flags & os.O_ACCMODE:
            raise OSError(errno.EACCES, "")  # Landlock before version 3 takes this for reading
        places = places_of(call)
        if operation == "mkdir" and places[0].status():
            raise OSError(errno.EEXIST, "")
        if not any([self.is_brokered(place) for place in places]):  # noqa: C419 (each may raise)
            call.go_ahead()
            return
        if not all(self.is_writable(place.real) for place in places):
            raise OSError(errno.EXDEV if operation == "link" else errno.EACCES, "")
        if not self.is_cleared(call, self.watched(call, places), cleared):
            return
        makes = operation in ("mkdir", "mknod") or (operation == "open" and not places[0].status())
        own_mask = os.umask(int(call.status_field(b"Umask"), 8)) if makes else None
        try:
            if operation == "open":
                self.open(call, places[0])
            else:
                change_name(call, *places)
                call.answer(0)
        finally:
            if own_mask is not None:
                os.umask(own_mask)
        if places[-1].real.startswith(SHARED_MEMORY) and (info := places[-1].status()):
            self.shared.add(info.st_ino)

    def is_brokered(self, place: Place) -> bool:
        """Return whether only the stub can act at a place. Raises if nobody may."""
        real, zone = place.real, zones.zone(self.zones, place.real)
        info = place.status() if self.hidden else None
        if zone == zones.HIDDEN or (info and identity(info) in self.hidden):
            raise OSError(errno.EACCES, "")
        if zone in (zones.WRITE, zones.PROTECTED):
            return not zones.within(real, self.cache)
        return zone == zones.READ and self.is_own_device(real)

    def is_writable(self, real: str) -> bool:
        zone = zones.zone(self.zones, real)
        writable = zone in (zones.WRITE, zones.PROTECTED, zones.TEMPORARY)
        return writable or (zone == zones.READ and self.is_own_device(real))

    def is_own_device(self, real: str) -> bool:
        """Return whether a path is a terminal or shared memory that is new or a command's."""
        if real.startswith(SHARED_MEMORY):
            top = SHARED_MEMORY + real.split("/")[3]
            return not os.path.lexists(top) or os.lstat(top).st_ino in self.shared
        if real in self.terminals:
            return os.fstat(self.terminals[real]).st_nlink > 0
        return real in NEW_TERMINAL

    def open(self, call: Call, place: Place) -> None:
        """Open a place that has been checked, and give the caller the descriptor."""
        flags, info = call.integer("flags"), place.status()
        if flags & UNNAMED:  # it could not be given a name later, and callers fall back
            raise OSError(errno.EOPNOTSUPP, "")
        if place.name.endswith("/"):  # which would follow a link
            place.name, flags = place.name[:-1], flags | os.O_DIRECTORY
        if info and stat.S_ISFIFO(info.st_mode) and not flags & os.O_EXCL:
            pipe = os.open(place.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=place.folder)
            _thread.start_new_thread(open_pipe, (call, pipe, os.dup(call.listener)))
            return
        mode = call.integer("mode") & 0o7777
        fd = os.open(place.name, flags | os.O_NOFOLLOW | os.O_NOCTTY, mode, dir_fd=place.folder)
        try:
            if place.real in NEW_TERMINAL:
                self.adopt_terminal(fd)
            call.give(fd, flags)
        finally:
            os.close(fd)

    def adopt_terminal(self, master: int) -> None:
        """Note a new pseudo-terminal as a command's own."""
        path = f"/dev/pts/{memoryview(fcntl.ioctl(master, TIOCGPTN, bytes(4))).cast('I')[0]}"
        if path in self.terminals:
            os.close(self.terminals.pop(path))
        self.terminals[path] = os.open(path, os.O_PATH)

    def change_metadata(self, call: Call, cleared: list[str]) -> None:
        """Change a file's size, mode, owner, times or attributes for the caller.

        Landlock would not stop these calls, so none of them may go ahead.
        """
        path = call.text("path") if call.arguments.get("path") else ""
        if path:
            follow = not call.integer("flags") & AT_NOFOLLOW or path.endswith("/")
            place = call.place(path, "at", follow=follow)
            nameless = follow and place.real.startswith("/proc/")
            fd = call.open(place.name, 0 if nameless else os.O_NOFOLLOW, place.folder)
        elif call.integer("at", AT_FDCWD) >= 0:
            fd = call.open(call.start("at"), 0)
        else:
            raise OSError(errno.ENOENT, "")
        real, info = syscalls.path_of(fd), os.fstat(fd)
        named = real[0] == "/" and info.st_nlink
        if (named and not self.is_writable(real)) or identity(info) in self.hidden:
            raise OSError(errno.EACCES, "")
        self.note_touched(real)
        matters = call.operation == "truncate" or zones.zone(self.zones, real) == zones.PROTECTED
        is_large = call.operation == "truncate" and info.st_size > self.watch["size"]
        is_watched = is_large or (matters and self.is_watched(real))
        if self.is_cleared(call, [real] if is_watched else [], cleared):
            set_metadata(call, b"/proc/self/fd/%d" % fd)
            call.answer(0)


def change_name(call: Call, place: Place, new: Place | None = None) -> None:
    """Carry out a call that makes, removes, renames or links a name."""
    folder, name, flags = place.folder, os.fsencode(place.name), call.integer("flags")
    if new and call.operation == "rename":
        rename = numbers("rename")[-1]  # older C libraries lack `renameat2`
        linux.call("syscall", rename, folder, name, new.folder, os.fsencode(new.name), flags)
    elif new:
        linux.call("linkat", folder, name.rstrip(b"/"), new.folder, os.fsencode(new.name), 0)
    elif call.operation == "unlink":
        linux.call("unlinkat", folder, name, flags)
    elif call.operation == "symlink":
        os.symlink(os.fsencode(call.text("text")), name, dir_fd=folder)
    elif call.operation == "mkdir":
        os.mkdir(name, call.integer("mode") & 0o7777, dir_fd=folder)
    else:
        os.mknod(name, call.integer("mode") & 0xFFFF, dir_fd=folder)


def set_metadata(call: Call, path: bytes) -> None:
    """Carry out one of the METADATA calls on a path."""
    operation, arguments = call.operation, call.arguments
    if operation == "truncate":
        os.truncate(path, arguments["size"])
    elif operation == "chmod":
        os.chmod(path, call.integer("mode") & 0o7777)
    elif operation == "chown":
        os.chown(path, call.integer("user"), call.integer("group"))
    elif operation == "rmxattr":
        os.removexattr(path, call.text("text"))
    elif operation == "setxattr":
        size = min(arguments["size"], MAX_ATTRIBUTE + 1)
        value = call.read("value", size) if size > 0 else b""
        os.setxattr(path, call.text("text"), value, call.integer("how"))
    else:
        times = call.read("times", 32).ljust(32, b"\0") if arguments["times"] else None
        linux.call(operation, *(AT_FDCWD,) * (operation == "utimensat"), path, times, 0)


def open_pipe(call: Call, pipe: int, listener: int) -> None:
    """Open a named pipe, in a thread since that waits for the other end."""
    flags, call.listener = call.integer("flags") & ~(os.O_NOFOLLOW | os.O_CREAT), listener
    opened = [pipe, listener]
    try:
        opened.append(os.open(f"/proc/self/fd/{pipe}", flags))
        call.give(opened[-1], flags)
    except OSError as error:
        call.answer(error.errno or errno.EACCES)
    for fd in opened:
        os.close(fd)


def is_inside(pid: int) -> bool:
    """Return whether a process, or a group if negative, is a command's or does not exist."""
    if pid < 0:
        members = (one for one in tree.pids() if tree.status(one)[2:3] == [b"%d" % -pid])
        return pid != -1 and is_inside(next(members, 0))
    fields, stub = tree.status(pid) if pid else [], os.getpid()
    if not fields:
        return True
    while fields and int(fields[1]) != stub:  # the stub adopts orphans
        fields = tree.status(int(fields[1]))
    return bool(fields)
