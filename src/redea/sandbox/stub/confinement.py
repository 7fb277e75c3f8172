"""The base class of the ways in which the stub confines itself."""

from __future__ import annotations

import _socket
import os

from redea.sandbox.stub import zones
from redea.sandbox.stub.loop import Loop, Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any, TypeVar

    from redea.sandbox.stub.supervisor import Supervisor

    T = TypeVar("T")

DEVICES = ("null", "zero", "full", "random", "urandom", "tty")  # in /dev, and open to all commands


class Confinement:
    """Confines nothing. `namespaces`, `landlock` and `seatbelt` override what they need."""

    addresses: Sequence[bytes] = (b"127.0.0.1", b"::1")  # where a published port may be

    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.home: str | None = plan["private_home"]
        self.seen_in_home: set[str] = set()
        self.gaps: list[str] = []  # what this kernel cannot enforce, by names that the host knows
        self.supervisor: Supervisor | None = None
        self.sees_files = False  # the supervisor is told of each change to a file

    def enter(self, loop: Loop) -> None:
        """Confine this process, and so all that it starts."""

    def write_config_files(self) -> None:
        """Write the user's settings for git and package tools, which come without credentials."""
        for path, text in self.plan["files"].items():
            try:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o600)
                with open(fd, "wb") as file:
                    file.write(text)
            except OSError:  # an earlier command put something else there, in the sandbox's cache
                continue

    def link_toolchains(self) -> None:
        """Link the readable parts of the real home into the private one."""
        real, own = self.plan["real_home"], self.plan["scratch"] + "/home"
        for path, zone in sorted(self.plan["zones"].items()):
            link = own + path.removeprefix(real)
            if zone == zones.READ and path.startswith(real + "/") and not os.path.lexists(link):
                os.makedirs(os.path.dirname(link), exist_ok=True)
                os.symlink(path, link)

    def socket(self, family: int = _socket.AF_INET) -> _socket.socket:
        """Return a TCP socket that commands can reach."""
        return _socket.socket(family)

    def publish(self, ports: list[int]) -> None:
        """Keep commands from binding these ports on a loopback where the host listens on them."""

    def forward(self, loop: Loop, port: int) -> None:
        """Forward a port of the sandbox's loopback to the same port on the host's."""
        try:
            Relay(loop, self.socket(), port, port)
        except OSError:  # it is below 1024, or the loopback is shared and the server is on it
            return

    def new_in_home(self) -> list[str]:
        """Return the names that have appeared in the private home since the last call."""
        try:
            names = set(os.listdir(self.home)) if self.home else set()
        except OSError:
            return []
        new, self.seen_in_home = names - self.seen_in_home, names
        return sorted(new)[:20]

    def run(self, work: Callable[..., T], *args: object, **options: object) -> T:
        """Run work on the model's behalf, with the confinement brought up to date first."""
        return work(*args, **options)

    def start_command(self, start: Callable[[], int], terminal: str | None) -> int:
        """Call `start`, which returns the id of a command's first process, under supervision."""
        return self.run(self.supervisor.run, start) if self.supervisor else self.run(start)
