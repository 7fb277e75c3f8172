"""Gives commands a private loopback network, without a network namespace.

Landlock can restrict ports but not addresses, and seccomp cannot read an address at all. So
commands make no sockets of their own. Seccomp passes each request to the stub, which hands over a
socket that is bound to the loopback device, and that sends and accepts only packets with the
highest time to live, which other programs do not use. A command can undo neither.

Connecting passes through the stub too, but only so that what cannot work fails at once. Nothing
rests on the address that it reads, which another thread could change. The same goes for binding a
published port. The host listens on that port of 127.0.0.1, so the command's socket gets another
address of the loopback.
"""

from __future__ import annotations

import _socket
import errno
import os

from redea.sandbox.stub import seccomp, syscalls
from redea.sandbox.stub.direct import (
    OWN_ADDRESSES,
    V4,
    V6,
    DirectConnections,
    destination,
    give,
    is_tcp_here,
    replace_socket,
)
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.seccomp import ALLOW, CALLS, DENY, SOCKET_TYPE, argument, when
from redea.sandbox.stub.supervisor import Supervisor
from redea.sandbox.stub.syscalls import Call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SO_BINDTODEVICE, TCP_SYNCNT = 25, 7
IP_MINTTL, IPV6_MINHOPCOUNT, HOPS = 21, 73, 255
TCP = _socket.SOCK_STREAM


class Loopback:
    """Makes the sockets of commands. With `unix`, Landlock confines Unix sockets."""

    def __init__(self, loop: Loop, *, unix: bool) -> None:
        self.unix, self.direct = unix, DirectConnections(loop, self.socket)
        self.published: set[int] = set()  # now or earlier
        self.bound: set[tuple[int, tuple[bytes, int]]] = set()
        self.published_address = _socket.inet_ntoa(b"\x7f\x4d" + os.urandom(2)).encode()
        self.relay_ports: dict[int, int] = {}  # for each forwarded port, that of its relay

    def rules(self, ask: bytes) -> bytes:
        """Return the seccomp rules. `ask` is the action for the calls that the stub handles."""
        tcp = SOCKET_TYPE + when(TCP, ask) + DENY
        families = [
            when(V4, tcp),
            when(V6, tcp),
            when(_socket.AF_NETLINK, argument(2), when(_socket.NETLINK_ROUTE, ALLOW), DENY),
            when(_socket.AF_UNIX, ALLOW if self.unix else DENY),
        ]
        # A datagram socket can write to any named one, even if it was made as half of a pair.
        pairs = SOCKET_TYPE + when(TCP, ALLOW) + when(_socket.SOCK_SEQPACKET, ALLOW) + DENY
        local = argument(0) + when(_socket.AF_UNIX, ALLOW if self.unix else pairs) + DENY
        options = [
            when(level, argument(2), when(name, DENY), ALLOW)
            for level, name in ((0, IP_MINTTL), (_socket.IPPROTO_IPV6, IPV6_MINHOPCOUNT))
        ]
        return b"".join(
            [
                when(CALLS["socket"], argument(0), *families, DENY),
                when(CALLS["socketpair"], local),
                when(CALLS["setsockopt"], argument(1), *options, ALLOW),
                when(CALLS["connect"], ask),
                when(syscalls.numbers("bind")[0], ask),
                *(when(CALLS[name], DENY) for name in seccomp.SYSTEM_V),
            ]
        )

    def socket(self, family: int) -> _socket.socket:
        """Return a TCP socket that can talk only to others that were made here."""
        made = _socket.socket(family, TCP)
        made.setsockopt(_socket.SOL_SOCKET, SO_BINDTODEVICE, b"lo")
        made.setsockopt(_socket.IPPROTO_TCP, TCP_SYNCNT, 1)
        levels = [(_socket.IPPROTO_IP, _socket.IP_TTL, IP_MINTTL)]
        if family == V6:
            levels.append((_socket.IPPROTO_IPV6, _socket.IPV6_UNICAST_HOPS, IPV6_MINHOPCOUNT))
        for level, outgoing, incoming in levels:
            made.setsockopt(level, outgoing, HOPS)
            made.setsockopt(level, incoming, HOPS)
        return made

    def serve(self, call: Call) -> None:
        """Answer a command's `socket`, `bind` or `connect` call."""
        if call.operation == "socket":
            made = self.socket(call.integer("family"))
            give(call, made, call.integer("type"), syscalls.AND_ANSWER)
        elif call.operation == "bind":
            self.bind(call)
        elif not self.direct.serve(call):
            self.connect(call)

    def place_of_published(self, call: Call) -> tuple[int, tuple[bytes, int]] | None:
        """Return a call's family and the place that it stands for, if it names a published port."""
        found = destination(call) if self.published else None
        if not (found and found[2] in self.published and is_tcp_here(call)):
            return None
        family, host, port = found
        address = b"::ffff:" * (family == V6) + self.published_address
        return (family, (address, port)) if host.removeprefix("::ffff:") in OWN_ADDRESSES else None

    def bind(self, call: Call) -> None:
        """Bind a published port at our own address, and let any other `bind` go ahead."""
        if not (found := self.place_of_published(call)):
            call.go_ahead()
            return
        if found in self.bound and found[1][1] in self.direct.own_ports():
            raise OSError(errno.EADDRINUSE, "")
        self.bound.add(found)
        made = self.socket(found[0])
        # A server may bind a port twice, for IPv4 and for IPv6.
        for option in (_socket.SO_REUSEADDR, _socket.SO_REUSEPORT):
            made.setsockopt(_socket.SOL_SOCKET, option, 1)
        made.bind(found[1])
        replace_socket(call, made)

    def connect(self, call: Call) -> None:
        """Redirect a connection to a forwarded port, fail a hopeless one, and allow the rest."""
        if not (found := destination(call)):
            call.go_ahead()
            return
        family, host, port = found
        made = self.socket(family)
        if published := self.place_of_published(call):
            made.settimeout(0.5)
            if not made.connect_ex(published[1]):
                replace_socket(call, made)
            elif port in self.direct.own_ports():  # it listened before it was published
                call.go_ahead()
            else:
                call.answer(errno.ECONNREFUSED)
            return
        if port in self.relay_ports and host.endswith("127.0.0.1"):
            made.connect((host.encode(), self.relay_ports[port]))
            replace_socket(call, made)
        elif code := error_if_not_listening(made, host, port):
            call.answer(code)
        else:
            call.go_ahead()


class SocketSupervisor(Supervisor):
    """Supervises only sockets, on a system that does not let the stub read commands' memory."""

    def __init__(self, loop: Loop, plan: dict[str, Any], loopback: Loopback) -> None:
        self.loopback = loopback
        super().__init__(loop, plan, loopback.direct)

    def rules(self) -> bytes:
        return self.loopback.rules(seccomp.NOTIFY)

    def decide(self, call: Call, cleared: list[str]) -> None:
        self.loopback.serve(call)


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
