"""Tests that Seatbelt confines the stub, which `sandbox-exec` has started, before any command runs.

The host has made the files and the listener. Each forbidden attempt must be denied: another error
proves nothing. The same calls must work where they are allowed, or the denials prove nothing too.
"""

from __future__ import annotations

import _socket
import errno
import os

from redea.sandbox.stub.confinement import Confinement
from redea.sandbox.stub.loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

DENIED = (errno.EPERM, errno.EACCES, errno.EXDEV)


class Seatbelt(Confinement):
    def enter(self, loop: Loop) -> None:
        try:
            self.try_allowed()
        except OSError as error:
            raise OSError(f"Seatbelt's self-test could not do what is allowed ({error})") from None
        if escapes := self.try_forbidden():
            raise OSError(f"Seatbelt failed its self-test, which could {', '.join(escapes)}")
        self.write_config_files()
        self.link_toolchains()

    def try_allowed(self) -> None:
        open_file(f"{self.home}/.proof", os.O_WRONLY | os.O_CREAT)
        os.unlink(f"{self.home}/.proof")
        open_file(self.plan["proof"]["protected"], os.O_RDONLY)
        listener = self.socket()
        try:
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.bind((b"127.0.0.1", self.plan["proxy_port"]))
            listener.listen()
            connect(self.plan["proxy_port"], _socket.SOCK_STREAM)
        finally:
            listener.close()

    def try_forbidden(self) -> list[str]:
        """Return the attempts that were not denied."""
        proof, spare = self.plan["proof"], f"{self.home}/.proof"
        hidden, protected = proof["hidden"], proof["protected"]
        folder, name = os.path.split(hidden)
        # On a disk that tells the cases apart, the file has no other spelling.
        respelled = next(filter(os.path.exists, [f"{folder}/{name.upper()}"]), hidden)
        attempts: dict[str, Callable[[], object]] = {
            "write outside": lambda: open_file(f"{proof['outside']}/new", os.O_WRONLY | os.O_CREAT),
            "list a folder outside": lambda: os.listdir(proof["outside"]),
            "read a hidden file": lambda: open_file(hidden, os.O_RDONLY),
            "read it in any spelling": lambda: open_file(respelled, os.O_RDONLY),
            "write to a protected file": lambda: open_file(protected, os.O_WRONLY),
            "link to a hidden file": lambda: os.link(hidden, f"{spare}-link"),
            "move its folder": lambda: os.rename(folder, spare),
            "connect past the proxy": lambda: connect(proof["port"], proof["protocol"]),
        }
        escapes = []
        for what, attempt in attempts.items():
            try:
                attempt()
            except OSError as error:
                if error.errno not in DENIED:
                    escapes.append(f"not tell whether it may {what} ({error})")
            else:
                escapes.append(what)
        return escapes


def open_file(path: str, flags: int) -> None:
    os.close(os.open(path, flags, 0o600))


def connect(port: int, protocol: int) -> None:
    client = _socket.socket(_socket.AF_INET, protocol)
    try:
        client.settimeout(5)
        client.connect((b"127.0.0.1", port))
        client.send(b"?")
    finally:
        client.close()
