"""The box where namespaces are refused: Landlock for files, and seccomp for what it leaves open."""

from __future__ import annotations

import _socket
import _thread
import os
import stat

from redea.sandbox.stub import linux, seccomp, zones
from redea.sandbox.stub.confinement import Confinement
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.loopback import Loopback
from redea.sandbox.stub.relay import Relay
from redea.sandbox.stub.spawn import spawn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, TypeVar

    T = TypeVar("T")

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_DEVICES, REFER, TRUNCATE, IOCTL, UNIX_SOCKETS = (
    1 << 6 | 1 << 11,
    1 << 13,
    1 << 14,
    1 << 15,
    1 << 16,
)
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL | UNIX_SOCKETS
READING = EXECUTE | READ_FILE | READ_DIR
RIGHTS_SINCE = {1: REFER - 1, 2: REFER, 3: TRUNCATE, 5: IOCTL, 9: UNIX_SOCKETS}
SCOPES_SINCE = 6  # signals and abstract sockets stay inside
DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "shm")
MOST_HELD = 256


class Ruleset:
    def __init__(self, handled: int, scopes: int = 0) -> None:
        self.handled = handled
        self.fd = linux.call("syscall", CREATE_RULESET, linux.words(8, handled, 0, scopes), 24, 0)

    def allow(self, path: str, rights: int) -> None:
        try:
            fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            return
        try:
            rights &= self.handled & (-1 if stat.S_ISDIR(os.fstat(fd).st_mode) else FILE_RIGHTS)
            rule = linux.words(8, rights) + linux.words(4, fd)
            if rights:
                linux.call("syscall", ADD_RULE, self.fd, 1, rule, 0, about=path)
        finally:
            os.close(fd)

    def allow_around(self, path: str, rights: int, holes: set[int], above: set[int]) -> None:
        """A rule covers all below it, so the folders above a hole get one for each entry."""
        try:
            if inode(path) in holes:
                return
            names = os.listdir(path) if inode(path) in above else None
        except OSError:
            return
        self.allow(path, rights if names is None else rights & READ_DIR)
        for name in names or ():
            self.allow_around(os.path.join(path, name), rights, holes, above)

    def enforce(self) -> None:
        linux.call("syscall", RESTRICT_SELF, self.fd, 0, about="Landlock")
        os.close(self.fd)


class Landlock(Confinement):
    def enter(self, loop: Loop) -> None:
        self.abi = linux.call("syscall", CREATE_RULESET, None, 0, 1, about="Landlock")
        self.abi = min(self.abi, self.plan["landlock"])
        if self.abi < 2 or not seccomp.CALLS:
            raise OSError("it needs Linux 5.19 on x86-64 or ARM64")
        os.mkdir(self.plan["scratch"], 0o700)
        self.pid = os.getpid()
        start_tidier(self.plan["scratch"])
        areas = self.plan["zones"]
        hidden = [path for path, zone in areas.items() if zone == zones.HIDDEN]
        # A rule cannot take back a part of a folder whose entries come and go. See `run`.
        self.nested = self.plan["nested"]
        self.holes: set[int] = set()
        self.above: set[int] = set()
        self.find(self.nested)
        rules = self.rules(areas, hidden)
        linux.drop_privileges()
        rules.enforce()
        self.loopback = Loopback(loop, unix=self.abi >= 9)
        gaps = {
            "signals": self.abi < SCOPES_SINCE,
            "sockets": self.abi < 9,
            "truncate": self.abi < 3,
        }
        gaps.update(network=not self.loopback.open, nested=bool(self.holes))
        self.gaps = [name for name, present in gaps.items() if present]
        self.furnish()
        self.link_toolchains()

    def rules(self, areas: dict[str, str], hidden: list[str]) -> Ruleset:
        everything = sum(rights for abi, rights in RIGHTS_SINCE.items() if abi <= self.abi)
        rules = Ruleset(everything, 0b11 * (self.abi >= SCOPES_SINCE))
        holes, above = inodes(hidden)
        for path, zone in areas.items():
            if zone in (zones.WRITE, zones.TEMPORARY):
                rules.allow(path, everything & ~MAKE_DEVICES)
            elif zone == zones.READ and path != "/dev":
                device = WRITE_FILE | IOCTL if path.startswith("/dev/") else 0
                rules.allow_around(path, READING | device, holes, above)
        for name in DEVICES:
            rules.allow(f"/dev/{name}", everything & ~(MAKE_DEVICES | UNIX_SOCKETS))
        return rules

    def find(self, paths: list[str]) -> None:
        """Hidden files are known by inode, so a new name does not free them."""
        holes, above = inodes(paths)
        # While one is open, no other file can get its number and be hidden in its place.
        for path in paths if holes - self.holes and len(self.holes) < MOST_HELD else ():
            try:
                if inode(path) not in self.holes and len(self.holes) < MOST_HELD:
                    os.open(path, os.O_PATH | os.O_NOFOLLOW)
                    self.holes.add(inode(path))
            except OSError:
                continue
        self.holes |= holes
        self.above |= above

    def link_toolchains(self) -> None:
        real, own = self.plan["home"], self.plan["scratch"] + "/home"
        for path, zone in sorted(self.plan["zones"].items()):
            link = own + path.removeprefix(real)
            if zone == zones.READ and path.startswith(real + "/") and not os.path.lexists(link):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(path, link)

    def socket(self) -> _socket.socket:
        return self.loopback.socket(_socket.AF_INET)

    def forward(self, loop: Loop, port: int) -> None:
        self.loopback.doors[port] = Relay(loop, self.socket(), 0, port).port

    def run(self, work: Callable[..., T], *args: object, **options: object) -> T:
        """Around nested hidden files, work under one more ruleset, made for the tree as it is."""
        self.find(self.nested)
        if not self.holes:
            return work(*args, **options)
        rules = Ruleset(READ_FILE | REFER)
        for path, zone in self.plan["zones"].items():
            if zone in (zones.READ, zones.WRITE, zones.TEMPORARY):
                rules.allow_around(path, READ_FILE | REFER, self.holes, self.above)
        if os.getpid() != self.pid:  # a worker, of one use
            rules.enforce()
            return work(*args, **options)
        return in_thread(rules.enforce, lambda: work(*args, **options))


def in_thread(prepare: Callable[[], None], work: Callable[[], T]) -> T:
    outcome: dict[str, Any] = {}
    done = _thread.allocate_lock()

    def run() -> None:
        try:
            prepare()
            outcome["value"] = work()
        except BaseException as error:
            outcome["error"] = error
        done.release()

    done.acquire()
    _thread.start_new_thread(run, ())
    done.acquire()
    if "error" in outcome:
        raise outcome["error"]
    value: T = outcome["value"]
    return value


def inode(path: str) -> int:
    info = os.lstat(path)
    return info.st_dev << 64 | info.st_ino


def inodes(paths: list[str]) -> tuple[set[int], set[int]]:
    """Of the paths that exist, and of the folders above them."""
    present = [path for path in paths if os.path.lexists(path)]
    folders = set()
    for path in present:
        while path != "/":
            folders.add(path := zones.parent(path))
    return set(map(inode, present)), set(map(inode, folders))


def start_tidier(scratch: str) -> None:
    """A shell that removes the temporary folder when the stub ends, however it ends.

    It is orphaned at once, so that the stub does not count it among its children.
    """
    lifeline, held = os.pipe()
    script = '(read _ <&3; sleep 0.2; chmod -R u+rwx "$0"; rm -rf "$0") >/dev/null 2>&1 &'
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 0)
    wiring = [(os.POSIX_SPAWN_DUP2, lifeline, 3)]
    pid = spawn("/bin/sh", ["sh", "-c", script, scratch], {"PATH": os.defpath}, wiring)
    os.waitpid(pid, 0)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    os.close(lifeline)
    os.set_inheritable(held, False)
