"""Confines the stub without namespaces: with Landlock for files, and seccomp for the network."""

from __future__ import annotations

import _socket
import _thread
import errno
import fcntl
import os
import stat
import sys

from redea.sandbox.stub import linux, seccomp, zones
from redea.sandbox.stub.confinement import Confinement
from redea.sandbox.stub.loop import Loop, Relay
from redea.sandbox.stub.seccomp import ALLOW, CALLS, DENY, SOCKET_TYPE, argument, when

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
MAX_HELD_OPEN = 256


# For seccomp's notifications: the ioctls, and their flags.
RECEIVE, SEND, ADD_FD = 0xC0502100, 0xC0182101, 0x40182103
AT_NUMBER, AND_ANSWER, GO_AHEAD = 1, 2, 1
SO_BINDTODEVICE, TCP_SYNCNT = 25, 7
IP_MINTTL, IPV6_MINHOPCOUNT, HOPS = 21, 73, 255
V4, V6, TCP = _socket.AF_INET, _socket.AF_INET6, _socket.SOCK_STREAM


class Landlock(Confinement):
    """Enforces the zones with Landlock, apart from the protected ones, which the host restores."""

    def enter(self, loop: Loop) -> None:
        self.abi = linux.call("syscall", CREATE_RULESET, None, 0, 1, about="Landlock")
        self.abi = min(self.abi, self.plan["max_abi"])
        if self.abi < 2 or not seccomp.CALLS:
            raise OSError("it needs Linux 5.19 on x86-64 or ARM64")
        os.mkdir(self.plan["scratch"], 0o700)
        self.pid = os.getpid()
        start_cleaner(self.plan["scratch"])
        zone_map = self.plan["zones"]
        hidden = [path for path, zone in zone_map.items() if zone == zones.HIDDEN]
        # A rule cannot exclude part of a writable folder, whose entries change. See `run`.
        self.nested = self.plan["nested_hidden"]
        self.hidden_inodes: set[int] = set()
        self.above: set[int] = set()
        self.track_hidden(self.nested)
        rules = self.rules(zone_map, hidden)
        linux.drop_privileges()
        rules.enforce()
        self.loopback = Loopback(loop, unix=self.abi >= 9)
        gaps = {
            "signals": self.abi < SCOPES_SINCE,
            "sockets": self.abi < 9,
            "truncate": self.abi < 3,
        }
        gaps.update(network=not self.loopback.open, nested=bool(self.hidden_inodes))
        self.gaps = [name for name, present in gaps.items() if present]
        self.write_config_files()
        self.link_toolchains()

    def rules(self, zone_map: dict[str, str], hidden: list[str]) -> Ruleset:
        everything = sum(rights for abi, rights in RIGHTS_SINCE.items() if abi <= self.abi)
        rules = Ruleset(everything, 0b11 * (self.abi >= SCOPES_SINCE))
        hidden_inodes, above = inodes(hidden)
        for path, zone in zone_map.items():
            if zone in (zones.WRITE, zones.TEMPORARY):
                rules.allow(path, everything & ~MAKE_DEVICES)
            elif zone == zones.READ and path != "/dev":
                device = WRITE_FILE | IOCTL if path.startswith("/dev/") else 0
                rules.allow_around(path, READING | device, hidden_inodes, above)
        for name in DEVICES:
            rules.allow(f"/dev/{name}", everything & ~(MAKE_DEVICES | UNIX_SOCKETS))
        return rules

    def track_hidden(self, paths: list[str]) -> None:
        """Remember hidden files by inode, so that a new name does not reveal them."""
        hidden_inodes, above = inodes(paths)
        # While one is open, no other file can get its number and be hidden in its place.
        for path in (
            paths
            if hidden_inodes - self.hidden_inodes and len(self.hidden_inodes) < MAX_HELD_OPEN
            else ()
        ):
            try:
                if (
                    inode(path) not in self.hidden_inodes
                    and len(self.hidden_inodes) < MAX_HELD_OPEN
                ):
                    os.open(path, os.O_PATH | os.O_NOFOLLOW)
                    self.hidden_inodes.add(inode(path))
            except OSError:
                continue
        self.hidden_inodes |= hidden_inodes
        self.above |= above

    def link_toolchains(self) -> None:
        """Link the readable parts of the real home into the private one."""
        real, own = self.plan["real_home"], self.plan["scratch"] + "/home"
        for path, zone in sorted(self.plan["zones"].items()):
            link = own + path.removeprefix(real)
            if zone == zones.READ and path.startswith(real + "/") and not os.path.lexists(link):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(path, link)

    def socket(self) -> _socket.socket:
        return self.loopback.socket(_socket.AF_INET)

    def forward(self, loop: Loop, port: int) -> None:
        self.loopback.relay_ports[port] = Relay(loop, self.socket(), 0, port).port

    def run(self, work: Callable[..., T], *args: object, **options: object) -> T:
        """If a writable folder has hidden files, add a ruleset for the tree as it is now.

        A ruleset cannot be lifted, so it is enforced in a thread or a worker that then ends.
        """
        self.track_hidden(self.nested)
        if not self.hidden_inodes:
            return work(*args, **options)
        rules = Ruleset(READ_FILE | REFER)
        for path, zone in self.plan["zones"].items():
            if zone in (zones.READ, zones.WRITE, zones.TEMPORARY):
                rules.allow_around(path, READ_FILE | REFER, self.hidden_inodes, self.above)
        if os.getpid() != self.pid:  # a worker, which does nothing else
            rules.enforce()
            return work(*args, **options)
        return in_thread(rules.enforce, lambda: work(*args, **options))


class Ruleset:
    """A Landlock ruleset. The `handled` rights are denied wherever no rule allows them."""

    def __init__(self, handled: int, scopes: int = 0) -> None:
        self.handled = handled
        self.fd = linux.call(
            "syscall", CREATE_RULESET, linux.pack_ints(8, handled, 0, scopes), 24, 0
        )

    def allow(self, path: str, rights: int) -> None:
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
        os.close(self.fd)


class Loopback:
    """Gives commands a private loopback network, without a network namespace.

    Landlock can restrict ports but not addresses, and seccomp cannot read an address at all. So
    commands make no sockets of their own. Seccomp passes each request to the stub, which hands over
    a socket that is bound to the loopback device, and that sends and accepts only packets with the
    highest time to live, which other programs do not use. A command can undo neither.

    Connecting passes through the stub too, but only so that what cannot work fails at once. Nothing
    rests on the address that it reads, which another thread could change.
    """

    def __init__(self, loop: Loop, *, unix: bool) -> None:
        self.relay_ports: dict[int, int] = {}  # for each forwarded port, that of its relay
        # The stub is under the filter as well, and passes it by an argument that nobody can guess.
        self.secret = int.from_bytes(os.urandom(8), "big")
        try:
            self.listener = seccomp.install(self.rules(seccomp.NOTIFY, unix), listen=True)
        except OSError as error:
            if error.errno != errno.EBUSY:  # an outer sandbox has the only listener allowed
                raise
            seccomp.install(self.rules(DENY, unix))
            self.open = False
        else:
            loop.readers[self.listener] = self.serve
            self.open = True

    def rules(self, ask: bytes, unix: bool) -> bytes:
        """Return the seccomp rules. `ask` is the action for the calls that the stub handles."""
        low, high = argument(5), seccomp.load(seccomp.ARGUMENTS + 44)
        ours = low + when(self.secret & 0xFFFFFFFF, high, when(self.secret >> 32, ALLOW))
        tcp = SOCKET_TYPE + when(TCP, ask) + DENY
        families = [
            when(V4, tcp),
            when(V6, tcp),
            when(_socket.AF_NETLINK, argument(2), when(_socket.NETLINK_ROUTE, ALLOW), DENY),
            when(_socket.AF_UNIX, ALLOW if unix else DENY),
        ]
        # A datagram socket can write to any named one, even if it was made as half of a pair.
        pairs = SOCKET_TYPE + when(TCP, ALLOW) + when(_socket.SOCK_SEQPACKET, ALLOW) + DENY
        local = argument(0) + when(_socket.AF_UNIX, ALLOW if unix else pairs) + DENY
        options = [
            when(level, argument(2), when(name, DENY), ALLOW)
            for level, name in ((0, IP_MINTTL), (_socket.IPPROTO_IPV6, IPV6_MINHOPCOUNT))
        ]
        return b"".join(
            [
                when(CALLS["socket"], ours, argument(0), *families, DENY),
                when(CALLS["socketpair"], local),
                when(CALLS["setsockopt"], ours, argument(1), *options, ALLOW),
                when(CALLS["connect"], ours, ask),
                *(when(CALLS[name], DENY) for name in seccomp.SYSTEM_V),
            ]
        )

    def privileged(self, name: str, *arguments: int | bytes) -> int:
        """Make a system call with the secret that lets it through the filter."""
        return linux.call("syscall", CALLS[name], *(*arguments, 0, 0)[:5], self.secret)

    def socket(self, family: int) -> _socket.socket:
        fd = self.privileged("socket", family, TCP | _socket.SOCK_CLOEXEC, 0)
        made = _socket.socket(family, TCP, 0, fd)
        made.setsockopt(_socket.SOL_SOCKET, SO_BINDTODEVICE, b"lo")
        made.setsockopt(_socket.IPPROTO_TCP, TCP_SYNCNT, 1)
        levels = [(_socket.IPPROTO_IP, _socket.IP_TTL, IP_MINTTL)]
        if family == V6:
            levels.append((_socket.IPPROTO_IPV6, _socket.IPV6_UNICAST_HOPS, IPV6_MINHOPCOUNT))
        for level, outgoing, incoming in levels:
            made.setsockopt(level, outgoing, HOPS)
            self.privileged("setsockopt", fd, level, incoming, linux.pack_ints(4, HOPS), 4)
        return made

    def serve(self) -> None:
        """Answer one command's `socket` or `connect` call."""
        request = bytearray(80)
        try:
            fcntl.ioctl(self.listener, RECEIVE, request)
        except OSError:  # the caller was interrupted or killed
            return
        name, fields = bytes(request[:8]), memoryview(request).cast("I")
        try:
            if fields[4] == CALLS["socket"]:
                self.give(name, self.socket(fields[8]), fields[10], AND_ANSWER)
            else:
                self.connect(name, fields[2], fields[8], fields[11] << 32 | fields[10])
        except OSError as error:
            self.answer(name, error.errno or errno.EACCES)

    def connect(self, name: bytes, pid: int, fd: int, pointer: int) -> None:
        """Redirect a connection to a forwarded port, fail a hopeless one, and allow the rest."""
        address = peek(f"/proc/{pid}/mem", 24, pointer)
        family = int.from_bytes(address[:2], sys.byteorder)
        port = int.from_bytes(address[2:4], "big")
        if len(address) < 24 or family not in (V4, V6):
            self.answer(name, 0, GO_AHEAD)
            return
        host = _socket.inet_ntop(family, address[4:8] if family == V4 else address[8:24])
        made = self.socket(family)
        if port in self.relay_ports and host.endswith("127.0.0.1"):
            relay = address[:2] + self.relay_ports[port].to_bytes(2, "big") + address[4:] + bytes(4)
            self.privileged("connect", made.fileno(), relay, len(relay))
            flags = peek(f"/proc/{pid}/fdinfo/{fd}", 200, 0).partition(b"flags:")[2].split()
            self.give(name, made, int(flags[0], 8) if flags else 0, AT_NUMBER, fd)
            self.answer(name, 0)
        elif code := error_if_not_listening(made, host, port):
            self.answer(name, code)
        else:
            self.answer(name, 0, GO_AHEAD)

    def give(self, name: bytes, made: _socket.socket, flags: int, how: int, fd: int = 0) -> None:
        """Put a socket into the calling process, in answer to the notification `name`."""
        try:
            os.set_blocking(made.fileno(), not flags & os.O_NONBLOCK)
            request = linux.pack_ints(4, how, made.fileno(), fd, flags & os.O_CLOEXEC)
            fcntl.ioctl(self.listener, ADD_FD, name + request)
        finally:
            made.close()

    def answer(self, name: bytes, code: int, flags: int = 0) -> None:
        try:
            fcntl.ioctl(
                self.listener, SEND, name + linux.pack_ints(4, 0, 0, -code & 0xFFFFFFFF, flags)
            )
        except OSError:
            return


def in_thread(prepare: Callable[[], None], work: Callable[[], T]) -> T:
    """Run `prepare` and then `work` in a new thread, and wait for the result."""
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


def error_if_not_listening(probe: _socket.socket, host: str, port: int) -> int:
    """Return the error for connecting to an address, or 0 if something listens there."""
    try:
        probe.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        probe.bind((host.encode(), port))
    except OSError as error:
        codes = {errno.EADDRINUSE: 0, errno.EACCES: errno.ECONNREFUSED}
        return codes.get(error.errno or 0, errno.ENETUNREACH)
    finally:
        probe.close()
    return errno.ECONNREFUSED


def peek(path: str, size: int, offset: int) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return os.pread(file.fileno(), size, offset)
    except (OSError, OverflowError):
        return b""
