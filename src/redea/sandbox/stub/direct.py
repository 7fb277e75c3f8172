"""Carries the TCP connections of programs that ignore the proxy, such as ssh and psql.

A command's `connect` waits while the host judges the address and connects to it. The command then
gets a socket to the stub in place of its own. Nothing rests on this for safety: a call that goes
ahead finds no route out.

Names are not looked up here. The stub gives each a made-up address, and tells the host the name
when a command connects there.
"""

from __future__ import annotations

import _socket
import errno
import os
import sys

from redea.sandbox.stub import syscalls, tree, wire
from redea.sandbox.stub.loop import Loop, RelayedConnection, count_connections, next_connection
from redea.sandbox.stub.syscalls import Call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

V4, V6 = _socket.AF_INET, _socket.AF_INET6
DNS_PORT, ADDRESS_RECORD, NO_SUCH_NAME = 53, b"\0\1", 3
FIRST_ADDRESS, MAX_NAMES = 0xF0000001, 1 << 16  # 240.0.0.1 and up, which no network uses
OWN_ADDRESSES = ("127.0.0.1", "::1", "0.0.0.0", "::")


def destination(call: Call) -> tuple[int, str, int] | None:
    """Return the family, address and port of a `connect` or `bind`, if it is for IP."""
    try:
        address = call.read("address", 24)
    except (OSError, syscalls.Unreadable):
        return None
    family = int.from_bytes(address[:2], sys.byteorder)
    if family not in (V4, V6) or len(address) < (8 if family == V4 else 24):
        return None
    host = _socket.inet_ntop(family, address[4:8] if family == V4 else address[8:24])
    return family, host, int.from_bytes(address[2:4], "big")


def give(call: Call, made: _socket.socket, flags: int, how: int, number: int = 0) -> None:
    """Move a socket into the calling process."""
    try:
        os.set_blocking(made.fileno(), not flags & os.O_NONBLOCK)
        call.give(made.fileno(), flags, how, number)
    finally:
        made.close()


def replace_socket(call: Call, made: _socket.socket) -> None:
    """End a call by putting a socket that is already connected or bound in place of its own."""
    fd = call.integer("at")
    flags = tree.read_proc(call.thread, f"fdinfo/{fd}").partition(b"flags:")[2].split()
    give(call, made, int(flags[0], 8) if flags else 0, syscalls.AT_NUMBER, fd)
    call.answer(0)


class DirectConnections:
    """Answers the `connect` calls that are for a name server or for another machine."""

    def __init__(self, loop: Loop, make_socket: Callable[[int], _socket.socket]) -> None:
        self.loop, self.make_socket = loop, make_socket
        self.own_ports: Callable[[], list[int]] = list  # on which commands listen
        self.resolvable: list[str] = []  # names, and patterns such as *.example.org or *
        self.addresses: dict[str, str] = {os.uname().nodename.lower(): "127.0.0.1"}  # by name
        self.names: dict[str, str] = {}  # by address

    def serve(self, call: Call) -> bool:
        """Take a call over, or return False if it is not for us."""
        if not (found := destination(call)):
            return False
        family, host, port = found
        plain = host.removeprefix("::ffff:")
        if port != DNS_PORT and plain in OWN_ADDRESSES:
            return False
        if not is_tcp_here(call):
            return False
        if port == DNS_PORT:
            ours, theirs = self.connected_pair(family)
            NameQueries(self, ours)
            replace_socket(call, theirs)
        elif plain.startswith("127.") and port in self.own_ports():
            return False
        elif count_connections(self.loop) >= wire.MAX_CONNECTIONS:
            call.answer(errno.EAGAIN)
        else:
            waiting = WaitingConnection(self.loop, call, *self.connected_pair(family))
            self.loop.send(
                wire.OPEN, waiting.number, wire.pack((self.names.get(plain, plain), port))
            )
        return True

    def connected_pair(self, family: int) -> tuple[int, _socket.socket]:
        """Return our end and a command's end of a new TCP connection."""
        listener, theirs = self.make_socket(V4), self.make_socket(family)
        try:
            listener.bind((b"127.0.0.1", 0))
            listener.listen(1)
            listener.settimeout(1)
            theirs.settimeout(1)
            host = b"127.0.0.1" if family == V4 else b"::ffff:127.0.0.1"
            theirs.connect((host, listener.getsockname()[1]))
            return listener._accept()[0], theirs  # type: ignore[attr-defined]
        finally:
            listener.close()

    def address_of(self, name: str) -> str | None:
        """Return the made-up address of a name, or None if commands may not resolve it."""
        labels = name.split(".")
        patterns = [name, "*", *("*." + ".".join(labels[n:]) for n in range(1, len(labels)))]
        is_wanted = any(pattern in self.resolvable for pattern in patterns)
        if is_wanted and name not in self.addresses and len(self.names) < MAX_NAMES:
            address = _socket.inet_ntoa((FIRST_ADDRESS + len(self.names)).to_bytes(4, "big"))
            self.addresses[name], self.names[address] = address, name
        return self.addresses.get(name)

    def answer(self, query: bytes) -> bytes:
        """Return the reply to a DNS query."""
        labels, at = [], 12
        while size := query[at]:
            labels.append(query[at + 1 : at + 1 + size].decode("ascii").lower())
            at += 1 + size
        address, record = self.address_of(".".join(labels)), b""
        if address and query[at + 1 : at + 3] == ADDRESS_RECORD:
            record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + _socket.inet_aton(address)
        head = bytes([0x81, 0x80 if address else 0x80 | NO_SUCH_NAME, 0, 1, 0, bool(record)])
        return query[:2] + head + bytes(4) + query[12 : at + 5] + record


def is_tcp_here(call: Call) -> bool:
    """Return whether a call's socket is for TCP, and not in a network that a command has made."""
    process = f"/proc/{call.thread}"
    try:
        kind = os.getxattr(f"{process}/fd/{call.integer('at')}", "system.sockprotoname")
        network = os.readlink(f"{process}/ns/net")
        return kind.startswith(b"TCP") and network == os.readlink("/proc/self/ns/net")
    except OSError:
        return False


class NameQueries:
    """Answers the DNS queries on a command's TCP connection to port 53 of any address."""

    def __init__(self, direct: DirectConnections, fd: int) -> None:
        self.direct, self.fd, self.received = direct, fd, b""
        os.set_blocking(fd, False)
        direct.loop.readers[fd] = self.read

    def read(self) -> None:
        try:
            self.received += (data := os.read(self.fd, 4096))
            while len(self.received) >= (end := 2 + int.from_bytes(self.received[:2], "big")):
                reply, self.received = self.direct.answer(self.received[2:end]), self.received[end:]
                os.write(self.fd, len(reply).to_bytes(2, "big") + reply)
        except (OSError, ValueError, IndexError):
            data = b""
        if not data:
            self.direct.loop.close(self.fd)


class WaitingConnection(RelayedConnection):
    """A connection whose `connect` ends when the host gives it credit, or drops it."""

    def __init__(self, loop: Loop, call: Call, ours: int, theirs: _socket.socket) -> None:
        self.call: Call | None = None
        super().__init__(loop, next_connection(), ours, os.dup(ours))
        self.call, self.theirs = call, theirs

    def grant(self, size: int) -> None:
        super().grant(size)
        if call := self.call:
            self.call = None
            try:
                replace_socket(call, self.theirs)
            except OSError:  # the caller was killed
                call.answer(errno.ECONNABORTED)

    def close(self) -> None:
        super().close()
        if self.call:
            self.theirs.close()
            self.call.answer(errno.ENETUNREACH)
