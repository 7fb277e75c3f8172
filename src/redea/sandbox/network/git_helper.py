"""Runs in the sandbox in place of the programs with which git connects and signs.

It passes the operation to redea's proxy, which uses the user's login on the host. Its arguments are
its role, and then git's own. It uses only the standard library.
"""

import os
import socket
import subprocess
import sys
import threading
from typing import BinaryIO, NoReturn
from urllib.parse import quote, urlsplit

GIT_HOST = "git.redea.invalid"  # the proxy passes the requests for this name to `git_relay`


def is_in_sandbox(host: str, port: int) -> bool:
    """Return whether a server is one of the sandbox's own, for which no login is meant."""
    forwarded = os.environ.get("REDEA_HOST_PORTS", "").split()
    return host in ("localhost", "127.0.0.1", "::1") and not {"all", str(port)} & set(forwarded)


def run_instead(program: str, *arguments: str) -> NoReturn:
    os.execvp(program, [program, *arguments])


def http(real: str, remote: str, url: str = "") -> NoReturn:
    """Run git's own HTTP helper, with the address rewritten to go through the relay."""
    parts = urlsplit(url := url or remote)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    # The user's own logins are not copied inside, so one in these scopes is the command's.
    asking = ["git", "config", "--show-scope", "--get-regexp", r"\.(helper|extraheader)$"]
    rows = subprocess.run(asking, capture_output=True).stdout.splitlines()
    own_login = parts.password or any(row.startswith((b"command", b"global")) for row in rows)
    if not (own_login or is_in_sandbox(parts.hostname or "", port)):
        url = f"http://{GIT_HOST}/{parts.scheme}/{quote(parts.netloc, safe='')}{parts.path}"
    run_instead(real, remote, url)


def request(head: str, body: bytes = b"") -> tuple[socket.socket, BinaryIO]:
    """Send a request to the proxy, and return the connection after the head of a good answer."""
    proxy = urlsplit(os.environ["REDEA_PROXY"])
    connection = socket.create_connection((proxy.hostname, proxy.port or 0))
    fields = f"\r\nHost: {GIT_HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + fields.encode() + body)
    answer = connection.makefile("rb")
    status = answer.readline()
    while answer.readline().strip():
        pass
    if status.split()[1:2] != [b"200"]:
        sys.exit(answer.read().decode(errors="replace").strip())
    return connection, answer


def ssh(*arguments: str) -> None:
    """Stand in for ssh: have the host run the command, and relay its input and output."""
    destination, command = arguments[-2:]
    port = arguments[arguments.index("-p") + 1] if "-p" in arguments[:-2] else ""
    if is_in_sandbox(destination.rpartition("@")[2], int(port or 22)):
        run_instead("ssh", *arguments)
    fields = {
        "Destination": destination,
        "Port": port,
        "Command": command,
        "Git-Protocol": os.environ.get("GIT_PROTOCOL", ""),
    }
    lines = "".join(f"\r\n{name}: {quote(value)}" for name, value in fields.items())
    connection, answer = request(f"CONNECT {GIT_HOST}:22 HTTP/1.1{lines}")

    def upload() -> None:
        try:
            while data := os.read(0, 1 << 16):
                connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
        except OSError:  # the other side has finished
            return

    threading.Thread(target=upload, daemon=True).start()
    while data := answer.read1(1 << 16):  # type: ignore[attr-defined]
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def sign(*arguments: str) -> None:
    """Answer as gpg does. Git puts whatever kind of signature comes back into the commit."""
    if "-bsau" not in arguments:
        run_instead("gpg", *arguments)
    _, answer = request(f"POST http://{GIT_HOST}/sign HTTP/1.1", sys.stdin.buffer.read())
    sys.stdout.buffer.write(answer.read())
    sys.stderr.write("\n[GNUPG:] SIG_CREATED \n")


if __name__ == "__main__":
    {"http": http, "ssh": ssh, "sign": sign}[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
