"""Git's own HTTP backend on loopback, behind a password and, if wanted, TLS."""

import base64
import contextlib
import http.server
import os
import subprocess
import threading

from tests.support.repositories import git, new_repository

PASSWORD = "tr0ub4dor-and-3-horses"


@contextlib.contextmanager
def git_server(root, tls=None):
    """Yields the port. `root / "app.git"` has one commit. Of its users, `reader` cannot push."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            logins = (f"{user}:{PASSWORD}".encode() for user in ("ada", "reader"))
            login, reader = (base64.b64encode(one).decode() for one in logins)
            body = self.body()
            if self.path.startswith("/old.git/"):
                return self.answer(301, [f"Location: {self.path.replace('old', 'app', 1)}"])
            if self.headers["Authorization"] == f"Basic {reader}":
                if "receive-pack" in self.path:
                    return self.answer(403, [])
            elif self.headers["Authorization"] != f"Basic {login}":
                return self.answer(401, ['WWW-Authenticate: Basic realm="git"'])
            path, _, query = self.path.partition("?")
            env = {
                "PATH": os.environ["PATH"],
                "GIT_PROJECT_ROOT": str(root),
                "GIT_HTTP_EXPORT_ALL": "1",
                "REMOTE_USER": "ada",
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers["Content-Type"] or "",
                "HTTP_CONTENT_ENCODING": self.headers["Content-Encoding"] or "",
                "GIT_PROTOCOL": self.headers["Git-Protocol"] or "",
            }
            done = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True)
            head, _, content = done.stdout.partition(b"\r\n\r\n")
            return self.answer(200, head.decode().split("\r\n"), content)

        do_POST = do_GET

        def log_message(self, *words):
            pass

        def body(self):
            if self.headers["Transfer-Encoding"] != "chunked":
                return self.rfile.read(int(self.headers["Content-Length"] or 0))
            data = b""
            while size := int(self.rfile.readline(), 16):
                data += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
            return data

        def answer(self, status, headers, content=b""):
            lines = [f"HTTP/1.0 {status} X", *headers, f"Content-Length: {len(content)}", "", ""]
            self.wfile.write("\r\n".join(lines).encode() + content)

    new_repository(root / "source")
    git(root, "clone", "-q", "--bare", "source", "app.git")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
