"""Ports that the user opens, and connections of programs that ignore the proxy."""

import contextlib
import socket
import socketserver
import threading
import urllib.request

import pytest

import redea as library
from tests.support.cli import bash, say, until

WAIT = bash("until [ -e go ]; do sleep 0.02; done")


def free_port():
    """One below the ephemeral range, as a dev server takes."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        start = 10_000 + spare.getsockname()[1] % 20_000
    for port in range(start, 32_000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


def page(address):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"{address}/index.html", timeout=20).read()


def dev_server(port, host="127.0.0.1"):
    return bash(f"python3 -m http.server {port} --bind {host}", background=True)


def connecting(host, port):
    client = f"import socket; s = socket.create_connection(({host!r}, {port}), 20)"
    return bash(f"python3 -c \"{client}; s.sendall(b'ping'); print(s.recv(9).decode())\"")


@contextlib.contextmanager
def echo_server(host, port=0):
    class Echo(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(self.request.recv(9).upper())

    with socketserver.ThreadingTCPServer((host, port), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


def listening(redea, count=1):
    def found():
        with contextlib.suppress(library.RedeaError):
            return redea.events("listening")[count - 1 :]

    return until(found, pause=0.1)[0]


def test_a_published_port_opens_and_another_is_only_offered(redea, both_boxes):
    redea.write("index.html", content := b"x" * 3_000_000)
    shown, hidden = free_port(), free_port()
    script = [dev_server(shown, "0.0.0.0"), dev_server(hidden), WAIT, say("Done.")]
    run = redea.start(script, "--set", f"network.publish=[{shown}]")
    listening(redea, 2)
    assert page(f"http://127.0.0.1:{shown}") == content
    with pytest.raises(OSError):
        socket.create_connection(("127.0.0.1", hidden), 0.3)
    redea.write("go", "")
    printed = run.communicate()[1]
    assert f"is open at http://localhost:{shown}" in printed
    assert f"--set 'network.publish=[{shown},{hidden}]'" in printed
    socket.create_server(("127.0.0.1", shown)).close()


def test_a_published_port_is_no_way_to_the_users_other_servers(redea, both_boxes):
    port = free_port()
    with echo_server("127.0.0.1") as private:
        client = (
            f"import socket; s = socket.socket(); s.settimeout(1); s.bind(('127.0.0.1', {port}));"
            f"s.connect(('127.0.0.1', {private})); s.sendall(b'ping'); print(s.recv(9))"
        )
        script = [bash(f'python3 -c "{client}"'), say("Done.")]
        redea.run(script, "--set", f"network.publish=[{port}]")
    assert redea.statuses() == ["error"] and "PING" not in redea.texts()[0]


def test_any_program_reaches_what_is_listed_and_nothing_else(redea, both_boxes):
    with echo_server("127.0.0.2") as port, echo_server("127.0.0.3", port):
        script = [
            connecting("127.0.0.2", port),
            connecting("127.0.0.3", port),
            connecting("unlisted.invalid", port),
            say("Done."),
        ]
        redea.run(script, "--set", f'network.allow=["127.0.0.2:{port}"]')
    reached, refused, unknown = redea.texts()
    assert reached == "PING" and f'"127.0.0.3:{port}"]' in refused and "gaierror" in unknown
    passages = [(one["host"], one["allowed"]) for one in redea.events("connection")]
    assert passages == [("127.0.0.2", True), ("127.0.0.3", False)]
