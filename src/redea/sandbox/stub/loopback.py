"""Gives commands a private loopback network, without a network namespace.

Landlock can restrict ports but not addresses, and seccomp cannot read an address at all. So
commands make no sockets of their own. Seccomp passes each request to the stub, which hands over a
socket that is bound to the loopback device, and that sends and accepts only packets with the
highest time to live, which other programs do not use. A command can undo neither. While ports are
published, a filter on each socket also lets other programs connect to those.

Connecting passes through the stub too, but only so that what cannot work fails at once. Nothing
rests on the address that it reads, which another thread could change.
"""

from __future__ import annotations

import _socket

from redea.sandbox.stub import linux, seccomp, syscalls
from redea.sandbox.stub.direct import (
    DirectConnections,
    complete_connect,
    destination,
    error_if_not_listening,
    give,
)
from redea.sandbox.stub.loop import Loop
from redea.sandbox.stub.seccomp import ALLOW, CALLS, DENY, SOCKET_TYPE, argument, instruction, when
from redea.sandbox.stub.supervisor import Supervisor
from redea.sandbox.stub.syscalls import Call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SO_BINDTODEVICE, TCP_SYNCNT = 25, 7
IP_MINTTL, IPV6_MINHOPCOUNT, HOPS = 21, 73, 255
SO_ATTACH_FILTER = 26
SO_FILTERS = (SO_ATTACH_FILTER, 27, 50)  # with SO_DETACH_FILTER and SO_ATTACH_BPF
IP_HEADER, SYN_ACK = -0x100000, 0x12  # the first is where a socket's filter finds that header
V4, V6, TCP = _socket.AF_INET, _socket.AF_INET6, _socket.SOCK_STREAM


class Loopback:
    """Makes the sockets of commands. With `unix`, Landlock confines Unix sockets."""

    def __init__(self, loop: Loop, *, unix: bool) -> None:
        self.unix, self.direct = unix, DirectConnections(loop, self.socket)
        self.published: list[int] = []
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
        fixed = {
            0: (IP_MINTTL,),
            _socket.IPPROTO_IPV6: (IPV6_MINHOPCOUNT,),
            _socket.SOL_SOCKET: SO_FILTERS,
        }
        options = [
            when(level, argument(2), *(when(name, DENY) for name in names), ALLOW)
            for level, names in fixed.items()
        ]
        return b"".join(
            [
                when(CALLS["socket"], argument(0), *families, DENY),
                when(CALLS["socketpair"], local),
                when(CALLS["setsockopt"], argument(1), *options, ALLOW),
                when(CALLS["connect"], ask),
                *(when(CALLS[name], DENY) for name in seccomp.SYSTEM_V),
            ]
        )

    def socket(self, family: int) -> _socket.socket:
        made = _socket.socket(family, TCP)
        made.setsockopt(_socket.SOL_SOCKET, SO_BINDTODEVICE, b"lo")
        made.setsockopt(_socket.IPPROTO_TCP, TCP_SYNCNT, 1)
        levels = [(_socket.IPPROTO_IP, _socket.IP_TTL, IP_MINTTL)]
        if family == V6:
            levels.append((_socket.IPPROTO_IPV6, _socket.IPV6_UNICAST_HOPS, IPV6_MINHOPCOUNT))
        for level, outgoing, incoming in levels:
            made.setsockopt(level, outgoing, HOPS)
            made.setsockopt(level, incoming, 0 if self.published else HOPS)
        if self.published:
            program = linux.filter_program(_code := packet_filter(self.published))
            linux.call(
                "setsockopt", made.fileno(), _socket.SOL_SOCKET, SO_ATTACH_FILTER, program, 16
            )
        return made

    def serve(self, call: Call) -> None:
        """Answer a command's `socket` or `connect` call."""
        if call.operation == "socket":
            made = self.socket(call.integer("family"))
            give(call, made, call.integer("type"), syscalls.AND_ANSWER)
        else:
            self.connect(call)

    def connect(self, call: Call) -> None:
        """Redirect a connection to a forwarded port, fail a hopeless one, and allow the rest."""
        if self.direct.serve(call):
            return
        if not (found := destination(call)):
            call.go_ahead()
            return
        family, host, port = found
        made = self.socket(family)
        if port in self.relay_ports and host.endswith("127.0.0.1"):
            made.connect((host.encode(), self.relay_ports[port]))
            complete_connect(call, made)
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


def packet_filter(published: list[int]) -> bytes:
    """Return a filter that passes commands' packets, and others' to a published port.

    It never passes another program's answer to a connection, so a command cannot make one by
    sending from such a port.
    """
    byte, halfword, mask, result = 0x30, 0x28, 0x54, 0x06  # instructions
    keep, drop = instruction(result, -1), instruction(result, 0)
    rules = [
        instruction(byte, IP_HEADER) + instruction(mask, 0xF0),
        when(0x40, instruction(byte, IP_HEADER + 8), when(HOPS, keep)),
        instruction(byte, IP_HEADER) + instruction(mask, 0xF0),
        when(0x60, instruction(byte, IP_HEADER + 7), when(HOPS, keep)),
        instruction(byte, 13) + instruction(mask, SYN_ACK) + when(SYN_ACK, drop),
        instruction(halfword, 2),  # the port that it is for
        *(when(port, keep) for port in published),
    ]
    return b"".join([*rules, drop])
