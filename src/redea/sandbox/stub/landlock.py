"""Confines the stub without namespaces, with Landlock and seccomp.

The stub gets the rights of the zones. Each command gets fewer, and `broker` makes up the rest.
"""

from __future__ import annotations

import _socket
import os
import stat

from redea.sandbox.stub import linux, seccomp, syscalls, zones
from redea.sandbox.stub.broker import Broker
from redea.sandbox.stub.confinement import DEVICES, Confinement
from redea.sandbox.stub.loop import Loop, Relay
from redea.sandbox.stub.loopback import Loopback, SocketSupervisor
from redea.sandbox.stub.threads import in_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR = 1, 2, 4, 8
MAKE_DEVICES, MAKE_SOCKET = 1 << 6 | 1 << 11, 1 << 9
REFER, TRUNCATE, IOCTL, UNIX_SOCKETS = 1 << 13, 1 << 14, 1 << 15, 1 << 16
FILE_RIGHTS = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL | UNIX_SOCKETS
READING = EXECUTE | READ_FILE | READ_DIR
# The rights that each version of Landlock's interface added.
RIGHTS_SINCE = {1: REFER - 1, 2: REFER, 3: TRUNCATE, 5: IOCTL, 9: UNIX_SOCKETS}
SCOPES_SINCE = 6  # signals and abstract sockets stay inside
SHARED = ["/proc", "/dev/pts", "/dev/ptmx", "/dev/shm"]  # with the user's other programs
MAX_HELD_OPEN = 256


class Landlock(Confinement):
    """Enforces the zones with Landlock, and what that cannot express with the broker."""

    def enter(self, loop: Loop) -> None:
        self.abi = linux.call("syscall", CREATE_RULESET, None, 0, 1, about="Landlock")
        self.abi = min(self.abi, self.plan["max_abi"])
        if self.abi < 2 or not seccomp.CALLS:
            raise OSError("it needs Linux 5.19 on x86-64 or ARM64")
        os.mkdir(self.plan["scratch"], 0o700)
        self.pid = os.getpid()
        start_cleaner(self.plan["scratch"])
        self.everything = sum(rights for abi, rights in RIGHTS_SINCE.items() if abi <= self.abi)
        self.scopes = 0b11 * (self.abi >= SCOPES_SINCE)
        # A rule cannot exclude part of a writable folder, whose entries change. See `current`.
        self.nested = self.plan["nested_hidden"]
        self.hidden_inodes: set[int] = set()
        self.above: set[int] = set()  # the inodes of the folders above those
        self.usual: dict[str, Ruleset] = {}  # while no file is hidden, rules need no renewing
        self.track_hidden(self.nested)
        rules = self.stub_rules()
        linux.drop_privileges()
        rules.enforce()
        seccomp.install(b"")
        self.loopback = Loopback(loop, unix=self.abi >= 9)
        if not seccomp.can_listen():
            seccomp.install(self.loopback.rules(seccomp.DENY))
        elif linux.can_read_children():
            hidden, self.sees_files = self.hidden_inodes, True
            self.supervisor = Broker(loop, self.plan, self.loopback, hidden, not self.scopes)
        else:
            self.supervisor = SocketSupervisor(loop, self.plan, self.loopback)
        gaps = {"unsupervised": not self.sees_files, "network": not self.supervisor}
        gaps.update(sockets=self.abi < 9, nested=bool(self.hidden_inodes))
        self.gaps = [name for name, present in gaps.items() if present]
        self.write_config_files()
        self.link_toolchains()

    def stub_rules(self) -> Ruleset:
        """Return the rules for the stub itself, and so the most that any command can have."""
        rules, zone_map = Ruleset(self.everything, self.scopes), self.plan["zones"]
        hidden_inodes, above = inodes([path for path in zone_map if zone_map[path] == zones.HIDDEN])
        for path, zone in zone_map.items():
            if zone in (zones.WRITE, zones.TEMPORARY):
                rules.allow(path, self.everything & ~MAKE_DEVICES)
            elif zone == zones.READ and path != "/dev":
                rules.allow_around(path, READING | device_rights(path), hidden_inodes, above)
        for path in (*(f"/dev/{name}" for name in DEVICES), *SHARED[1:]):
            rules.allow(path, self.everything & ~(MAKE_DEVICES | UNIX_SOCKETS))
        return rules

    def command_rules(self, terminal: str | None) -> Ruleset:
        """Return the rules that take from a command what the broker does for it."""
        left_as_is = EXECUTE | READ_DIR | MAKE_SOCKET | IOCTL | UNIX_SOCKETS
        rules = Ruleset(self.everything & ~left_as_is)
        shared, above_shared = inodes(SHARED)
        hidden, above = self.hidden_inodes | shared, self.above | above_shared
        for path, zone in self.plan["zones"].items():
            if zone == zones.TEMPORARY or path == self.plan["cache"]:
                rules.allow(path, self.everything)
            elif zone == zones.WRITE:
                rules.allow_around(path, READ_FILE, self.hidden_inodes, self.above)
            elif zone == zones.READ and path != "/dev":
                rules.allow_around(path, READ_FILE | device_rights(path), hidden, above)
        for path in filter(None, (*(f"/dev/{name}" for name in DEVICES), terminal)):
            rules.allow(path, self.everything)
        return rules

    def track_hidden(self, paths: list[str]) -> None:
        """Remember hidden files by inode, so that a new name does not reveal them."""
        hidden_inodes, above = inodes(paths)
        # While one is open, no other file can get its number and be hidden in its place.
        for path in paths if hidden_inodes - self.hidden_inodes else ():
            if len(self.hidden_inodes) >= MAX_HELD_OPEN:
                break
            try:
                if inode(path) not in self.hidden_inodes:
                    os.open(path, os.O_PATH | os.O_NOFOLLOW)
                    self.hidden_inodes.add(inode(path))
            except OSError:
                continue
        self.hidden_inodes |= hidden_inodes
        self.above |= above

    def socket(self, family: int = _socket.AF_INET) -> _socket.socket:
        return self.loopback.socket(family)

    def publish(self, ports: list[int]) -> None:
        self.loopback.published.update(ports)
        self.addresses = [self.loopback.published_address, *Confinement.addresses]

    def forward(self, loop: Loop, port: int) -> None:
        self.loopback.relay_ports[port] = Relay(loop, self.socket(), 0, port).port

    def reading_rules(self, *, shared: bool) -> Ruleset:
        """Return the rules against reading hidden files and, unless `shared`, those in SHARED."""
        rules, (others, above) = Ruleset(READ_FILE | REFER), inodes([] if shared else SHARED)
        hidden, above = self.hidden_inodes | others, self.above | above
        for path, zone in self.plan["zones"].items():
            if zone == zones.READ:
                rules.allow_around(path, READ_FILE | REFER, hidden, above)
            elif zone in (zones.WRITE, zones.TEMPORARY):
                rules.allow_around(path, READ_FILE | REFER, self.hidden_inodes, self.above)
        for name in os.listdir("/proc"):
            if not name.isdigit():
                rules.allow(f"/proc/{name}", READ_FILE)
        return rules

    def current(self, kind: str, make: Callable[[], Ruleset]) -> Ruleset:
        """Return rules for the tree as it is now. They are reused while no file is hidden."""
        self.track_hidden(self.nested)
        if self.hidden_inodes:
            return make()
        self.usual[kind] = self.usual.get(kind) or make()
        return self.usual[kind]

    def start_command(self, start: Callable[[], int], terminal: str | None) -> int:
        if not self.sees_files:
            rules = self.current("command", lambda: self.reading_rules(shared=True))
        elif terminal:
            self.track_hidden(self.nested)
            rules = self.command_rules(terminal)
        else:
            rules = self.current("command", lambda: self.command_rules(None))
        if not self.supervisor:
            return in_thread(rules.enforce, start)
        return self.supervisor.run(lambda: in_thread(rules.enforce, start))

    def run(self, work: Callable[..., T], *args: object, **options: object) -> T:
        """A ruleset cannot be lifted, so it is enforced in a thread or a worker that then ends."""
        if os.getpid() != self.pid:  # a worker, which has closed the stub's descriptors
            self.track_hidden(self.nested)
            self.reading_rules(shared=False).enforce()
            return work(*args, **options)
        rules = self.current("file", lambda: self.reading_rules(shared=False))
        return in_thread(rules.enforce, lambda: work(*args, **options))


class Ruleset:
    """A Landlock ruleset. The `handled` rights are denied wherever no rule allows them."""

    def __init__(self, handled: int, scopes: int = 0) -> None:
        self.handled = handled
        self.fd = linux.call(
            "syscall", CREATE_RULESET, linux.pack_ints(8, handled, 0, scopes), 24, 0
        )

    def allow(self, path: str, rights: int) -> None:
        """Allow a path and all below it, if it exists."""
        try:
            fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        except OSError:
            return
        try:
            rights &= self.handled & (-1 if stat.S_ISDIR(os.fstat(fd).st_mode) else FILE_RIGHTS)
            rule = linux.pack_ints(8, rights) + linux.pack_ints(4, fd)
            if rights:
                linux.call("syscall", ADD_RULE, self.fd, 1, rule, 0, about=path)
        finally:
            os.close(fd)

    def allow_around(
        self, path: str, rights: int, hidden_inodes: set[int], above: set[int]
    ) -> None:
        """Allow a path, apart from the hidden files below it.

        A rule covers all that is below it, so each folder `above` a hidden file gets one rule for
        each of its entries.
        """
        try:
            if inode(path) in hidden_inodes:
                return
            names = os.listdir(path) if inode(path) in above else None
        except OSError:
            return
        self.allow(path, rights if names is None else rights & READ_DIR)
        for name in names or ():
            self.allow_around(os.path.join(path, name), rights, hidden_inodes, above)

    def enforce(self) -> None:
        linux.call("syscall", RESTRICT_SELF, self.fd, 0, about="Landlock")

    def __del__(self) -> None:
        if hasattr(self, "fd"):
            os.close(self.fd)


def device_rights(path: str) -> int:
    """Return what a readable path needs besides: a granted device, such as a GPU, is written."""
    return WRITE_FILE | IOCTL if path.startswith("/dev/") else 0


def inode(path: str) -> int:
    return syscalls.identity(os.lstat(path))


def inodes(paths: list[str]) -> tuple[set[int], set[int]]:
    """Return the inodes of the paths that exist, and those of the folders above them."""
    present = [path for path in paths if os.path.lexists(path)]
    folders = set()
    for path in present:
        while path != "/":
            folders.add(path := zones.parent(path))
    return set(map(inode, present)), set(map(inode, folders))


def start_cleaner(scratch: str) -> None:
    """Start a shell that removes the temporary folder when the stub ends, however it ends.

    It is orphaned at once, so that the stub does not count it among its children.
    """
    lifeline, held = os.pipe()
    script = '(read _ <&3; sleep 0.2; chmod -R u+rwx "$0"; rm -rf "$0") >/dev/null 2>&1 &'
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 0)
    wiring = [(os.POSIX_SPAWN_DUP2, lifeline, 3)]
    pid = linux.spawn("/bin/sh", ["sh", "-c", script, scratch], {"PATH": os.defpath}, wiring)
    os.waitpid(pid, 0)
    linux.prctl(linux.PR_SET_CHILD_SUBREAPER, 1)
    os.close(lifeline)
    os.set_inheritable(held, False)
