"""Finds the ports on which commands listen, and connects the user's programs to them."""

from __future__ import annotations

import _socket
import os
import time

from redea.sandbox.stub import tree, wire
from redea.sandbox.stub.loop import RelayedConnection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from redea.sandbox.stub.jobs import Jobs

POLL_SECONDS = 0.25
LISTENING = b"0A"  # a socket's state in /proc/net/tcp


class Ports:
    """Tells the host whenever the set of listening ports has changed."""

    def __init__(self, jobs: Jobs) -> None:
        self.jobs, self.loop = jobs, jobs.loop
        self.is_ours: dict[bytes, bool] = {}  # by the inode of a listening socket
        self.reported: list[int] = []
        if supervisor := jobs.confinement.supervisor:
            supervisor.direct.own_ports = self.own_ports

    def watch(self) -> None:
        """Keep looking for as long as any command runs."""
        if self.check not in self.loop.timers and tree.LINUX and self.jobs.plan["proxy_env"]:
            self.loop.after(POLL_SECONDS, self.check)

    def own_ports(self) -> list[int]:
        """Return the ports on which commands listen. Without namespaces, others listen here too."""
        sockets = listening_sockets() if self.jobs.running else {}
        if sockets.keys() - self.is_ours.keys():
            held = self.held_sockets()
            self.is_ours = {inode: b"socket:[%s]" % inode in held for inode in sockets}
        return sorted({port for inode, port in sockets.items() if self.is_ours[inode]})

    def check(self) -> None:
        began = time.process_time()
        if (ports := self.own_ports()[:100]) != self.reported:
            self.reported = ports
            self.loop.send(wire.LISTENING, 0, wire.pack(ports))
        if self.jobs.running:  # the tables are long on a busy machine
            self.loop.after(max(POLL_SECONDS, 50 * (time.process_time() - began)), self.check)

    def held_sockets(self) -> set[bytes]:
        """Return where the open descriptors of all commands lead, such as `socket:[123]`."""
        held = set()
        for pid in (pid for members in self.jobs.members().values() for pid in members):
            folder = b"/proc/%d/fd/" % pid
            try:
                names = os.listdir(folder)
            except OSError:
                continue
            for name in names:
                try:
                    held.add(os.readlink(folder + name))
                except OSError:
                    continue
        return held

    def connect(self, stream: int, port: int) -> bool:
        """Join a stream from the host to whatever listens on a port here, if anything does."""
        if port not in self.reported and port not in self.own_ports():
            return False
        confinement = self.jobs.confinement
        for host in confinement.addresses:
            try:
                made = confinement.socket(_socket.AF_INET6 if b":" in host else _socket.AF_INET)
                made.settimeout(0.5)
                made.connect((host, port))
            except OSError:
                continue
            RelayedConnection(self.loop, stream, os.dup(made.fileno()), made.detach())
            return True
        return False


def listening_sockets() -> dict[bytes, int]:
    """Return the port of each listening socket in this network, by its inode."""
    found = {}
    for table in ("tcp", "tcp6"):
        try:
            with open(f"/proc/self/net/{table}", "rb") as file:
                file.readline()
                for row in map(bytes.split, file):
                    if row[3] != LISTENING:  # those come first
                        break
                    found[row[9]] = int(row[1].rpartition(b":")[2], 16)
        except OSError:
            continue
    return found
