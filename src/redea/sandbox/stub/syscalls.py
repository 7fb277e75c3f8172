"""Describes the system calls that the stub supervises, and reads one that a command is making.

Seccomp stops the command and notifies the stub, which then fails the call, lets it go ahead, or
does the work itself. What it reads from the command's memory may change before the kernel reads it
again, so letting a call go ahead is safe only where the kernel would refuse the wrong one.
"""

from __future__ import annotations

import errno
import fcntl
import os

from redea.sandbox.stub import linux, tree
from redea.sandbox.stub.linux import AT_FDCWD

# Each row has a call's numbers on x86-64 and ARM64, its operation, and the names of its arguments.
# `at` is the descriptor of the folder that `path` starts from or, without a path, of the file.
# "mount" stands for all that gives files other paths.
_TABLE = """
      2   - open      path flags mode
     85   - open      path mode flags=0o1101
    257  56 open      at path flags mode
     83   - mkdir     path mode
    258  34 mkdir     at path mode
    133   - mknod     path mode
    259  33 mknod     at path mode
     84   - unlink    path flags=0x200
     87   - unlink    path
    263  35 unlink    at path flags
     82   - rename    path new
    264  38 rename    at path new_at new
    316 276 rename    at path new_at new flags
     86   - link      path new
    265  37 link      at path new_at new flags
     88   - symlink   text path
    266  36 symlink   text at path
     76  45 truncate  path size
     90   - chmod     path mode
     91  52 chmod     at mode
    268  53 chmod     at path mode
    452 452 chmod     at path mode flags
     92   - chown     path user group
     93  55 chown     at user group
     94   - chown     path user group flags=0x100
    260  54 chown     at path user group flags
    132   - utime     path times
    235   - utimes    path times
    261   - utimes    at path times
    280  88 utimensat at path times flags
    188   5 setxattr  path text value size how
    189   6 setxattr  path text value size how flags=0x100
    190   7 setxattr  at text value size how
    197  14 rmxattr   path text
    198  15 rmxattr   path text flags=0x100
    199  16 rmxattr   at text
     62 129 signal    pid
    129 138 signal    pid
    200 130 signal    pid
    234 131 signal    pid
    297 240 signal    pid
     72  25 fcntl     at command pid
    302 261 prlimit   pid
    157 167 prctl     option
    165  40 mount
    155  41 mount
    161  51 mount
    304 265 mount
    308 268 mount
    428 428 mount
    429 429 mount
    430 430 mount
    467 467 mount
     41 198 socket    family type
     42 203 connect   at address
     49 200 bind      at address
"""
_COLUMN = int(os.uname().machine == "aarch64")
SYSCALLS = {
    int(row[_COLUMN]): (row[2], row[3:])
    for row in map(str.split, _TABLE.strip().splitlines())
    if row[_COLUMN] != "-"
}
OPENAT2 = 437  # its flags are in memory, where no filter sees them; callers fall back to `openat`

AT_NOFOLLOW, AT_FOLLOW = 0x100, 0x400
# Why a path leads nowhere, for the caller as for the stub.
LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.EFAULT, errno.ESRCH)
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
PATH_MAX = 4096
# The ioctls of a listener, and their flags.
RECEIVE, SEND, ADD_FD, SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
AT_NUMBER, AND_ANSWER, GO_AHEAD, SAME_PROCESSOR = 1, 2, 1, 1
MAX_LINKS = 40


def numbers(*operations: str) -> list[int]:
    """Return this machine's numbers for the calls that have these operations."""
    return [number for number, (name, _) in SYSCALLS.items() if name in operations]


def identity(info: os.stat_result) -> int:
    """Return a file's device and inode as one number."""
    return info.st_dev << 64 | info.st_ino


def path_of(fd: int) -> str:
    return os.readlink(f"/proc/self/fd/{fd}")


def is_path(target: str) -> bool:
    """Return whether a link in /proc names a file, and not a pipe or one that was deleted."""
    return target[0] == "/" and not target.endswith(" (deleted)")


class Unreadable(Exception):
    """The calling process has closed its memory to others."""


class Place:
    """Where a path leads: an open folder, a name in it, and the real path of that."""

    def __init__(self, folder: int, name: str, real: str) -> None:
        self.folder, self.name, self.real = folder, name, real

    def status(self) -> os.stat_result | None:
        try:
            return os.stat(self.name.rstrip("/"), dir_fd=self.folder, follow_symlinks=False)
        except OSError:
            return None


class Call:
    """A system call that waits for its answer. `close` it once it has one."""

    def __init__(self, listener: int) -> None:
        """Receive the next call. Raises OSError if its caller was interrupted or killed."""
        request = bytearray(80)
        fcntl.ioctl(listener, RECEIVE, request)
        self.listener, self.id = listener, bytes(request[:8])
        fields = memoryview(request).cast("i")
        self.thread = fields[2]
        self.operation, names = SYSCALLS[fields[4]]
        self.arguments = dict(zip(names, memoryview(request).cast("q")[4:]))  # noqa: B905
        if names and "=" in names[-1]:
            self.arguments["flags"] = int(names[-1].partition("=")[2], 0)
        self.opened: list[int] = []
        self.links = 0  # followed for the latest path

    def integer(self, name: str, default: int = 0) -> int:
        """Return an argument of the C type `int`."""
        return (self.arguments.get(name, default) + (1 << 31) & 0xFFFFFFFF) - (1 << 31)

    def read(self, name: str, size: int) -> bytes:
        """Return up to `size` bytes from where an argument points."""
        try:
            return linux.read_memory(self.thread, self.arguments[name], size)
        except PermissionError:
            raise Unreadable from None

    def text(self, name: str) -> str:
        """Return the C string that an argument points to."""
        if b"\0" not in (data := self.read(name, 256)):
            data = self.read(name, PATH_MAX)
        return os.fsdecode(data.partition(b"\0")[0])

    def status_field(self, name: bytes) -> bytes:
        return tree.read_proc(self.thread, "status").partition(name + b":\t")[2].partition(b"\n")[0]

    def start(self, at: str) -> str:
        """Return a link to the folder or file that an argument such as `at` stands for."""
        fd = self.integer(at, AT_FDCWD)
        return f"/proc/{self.thread}/cwd" if fd == AT_FDCWD else f"/proc/{self.thread}/fd/{fd}"

    def open(self, path: str, flags: int, folder: int | None = None) -> int:
        """Open a path only to refer to it, until this call is closed."""
        self.opened.append(os.open(path, os.O_PATH | flags, dir_fd=folder))
        return self.opened[-1]

    def place(self, path: str, at: str, *, follow: bool) -> Place:
        """Resolve a path as the caller would. A link to what has no path is not followed."""
        if not path:
            raise OSError(errno.ENOENT, "")
        folder, self.links = None if path[0] == "/" else self.open(self.start(at), 0), 0
        while True:
            above, slash, name = (path.rstrip("/") or "/.").rpartition("/")
            if name in (".", ".."):
                above, slash, name = path, "/", "."
            folder, real = self.enter(folder, above + slash)
            target = self.link_target(folder, name) if follow else None
            if target is None or (real.startswith("/proc/") and not is_path(target)):
                real = real if name == "." else f"{real.rstrip('/')}/{name}"
                return Place(folder, name + "/" * path.endswith("/"), real)
            path = target

    def enter(self, folder: int | None, path: str) -> tuple[int, str]:
        """Open a folder, from `folder` if the path is relative. Returns it and its real path."""
        if folder is None or path[:1] == "/":
            try:
                if path_of(folder := self.open(path, os.O_DIRECTORY)) + "/" == path:
                    return folder, path[:-1]  # as nearly always, no link was on the way
            except OSError:
                pass
            folder = self.open("/", 0)
        # Name by name, since /proc/self would lead the stub to itself.
        for name in filter(None, path.split("/")):
            if (target := self.link_target(folder, name)) is None:
                folder = self.open(name, os.O_DIRECTORY | os.O_NOFOLLOW, folder)
            elif path_of(folder).startswith("/proc/"):  # such as a process's `cwd`
                folder = self.open(name, os.O_DIRECTORY, folder)
            else:
                folder = self.enter(folder, target)[0]
        return folder, path_of(folder)

    def link_target(self, folder: int, name: str) -> str | None:
        """Return where a link leads for the caller, or None if the name is no link."""
        try:
            target = os.readlink(name, dir_fd=folder)
        except OSError:
            return None
        self.links += 1
        if self.links > MAX_LINKS:
            raise OSError(errno.ELOOP, "")
        if name in ("self", "thread-self") and path_of(folder) == "/proc":
            pid = int(self.status_field(b"Tgid") or self.thread)
            return str(pid) if name == "self" else f"{pid}/task/{self.thread}"
        return target

    def answer(self, code: int, flags: int = 0) -> None:
        """End the call with an error number, or with 0 for success."""
        reply = self.id + bytes(8) + (flags << 32 | -code & 0xFFFFFFFF).to_bytes(8, "little")
        try:
            fcntl.ioctl(self.listener, SEND, reply)
        except OSError:  # the caller was killed
            return

    def go_ahead(self) -> None:
        self.answer(0, GO_AHEAD)

    def give(self, fd: int, flags: int, how: int = AND_ANSWER, number: int = 0) -> None:
        """Put a copy of a descriptor into the caller, by default as the call's result."""
        request = linux.pack_ints(4, how, fd, number, flags & os.O_CLOEXEC)
        fcntl.ioctl(self.listener, ADD_FD, self.id + request)

    def close(self) -> None:
        while self.opened:
            os.close(self.opened.pop())
