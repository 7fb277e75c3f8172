"""Gives each worker a network namespace of its own, whose link can lose the packets of one service.

The services keep listening on 127.0.0.1 of the namespace that this process runs in. A worker's own
loopback stays down, and it reaches that address over its link.
"""

import contextlib
import itertools
import os
import socket
import subprocess

from tests.support.cli import until


def is_alone():
    """Whether this process is in a new network namespace, where it can do no harm."""
    return [name for _, name in socket.if_nameindex()] == ["lo"] and not _run("ip", "-4", "address")


def _run(*words):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


class Hosts:
    def __init__(self, stack):
        assert is_alone()
        self._stack, self._numbers = stack, itertools.count(1)
        _run("ip", "link", "set", "lo", "up")

    def add(self):
        holder = self._stack.enter_context(subprocess.Popen(["unshare", "--net", "sleep", "1d"]))
        self._stack.callback(holder.kill)
        until(lambda: os.readlink(f"/proc/{holder.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
        return Host(holder.pid, next(self._numbers))


class Host:
    def __init__(self, holder, number):
        self.enter = ["nsenter", f"--net=/proc/{holder}/ns/net"]  # goes before a command
        link, ours, self._theirs = f"link{number}", f"10.9.{number}.1", f"10.9.{number}.2"
        # Each side has a routing table that leads only to a neighbour that does not exist.
        self._tables = dict.fromkeys([(), tuple(self.enter)], str(100 + number))
        _run("ip", "link", "add", link, "type", "veth", "peer", "name", link, "netns", str(holder))
        for (side, table), address in zip(self._tables.items(), (ours, self._theirs), strict=True):
            nobody = f"10.9.{number}.3"
            _run(*side, "sysctl", "-qw", f"net.ipv4.conf.{link}.route_localnet=1")
            _run(*side, "ip", "address", "add", f"{address}/24", "dev", link)
            _run(*side, "ip", "link", "set", link, "up")
            _run(
                *side, "ip", "neighbour", "add", nobody, "lladdr", "02:00:00:00:00:01", "dev", link
            )
            _run(*side, "ip", "route", "add", "default", "via", nobody, "table", table)
        _run(*self.enter, "ip", "route", "add", "127.0.0.1", "via", ours)

    @contextlib.contextmanager
    def cut_off(self, port):
        """Drop the packets between this host and one port, both ways and without any error."""
        matches = [("to", self._theirs, "sport", str(port)), ("dport", str(port))]
        rules = list(zip(self._tables.items(), matches, strict=True))
        for (side, table), match in rules:
            _run(*side, "ip", "rule", "add", *match, "table", table)
        try:
            yield
        finally:
            for (side, table), match in rules:
                _run(*side, "ip", "rule", "delete", *match, "table", table)
