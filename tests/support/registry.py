"""An npm registry on loopback that has one package, and wants a token."""

import contextlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "registry-token-of-a-test-0123456789"
MANIFEST = {"name": "left-pad", "version": "1.0.0"}


def tarball():
    files = {"package.json": json.dumps(MANIFEST), "index.js": "module.exports = 'padded'"}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        for name, text in files.items():
            (entry := tarfile.TarInfo(f"package/{name}")).size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        version = MANIFEST | {"dist": {"tarball": f"http://{self.headers['Host']}/a.tgz"}}
        listing = MANIFEST | {"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
        is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        body = tarball() if self.path.endswith(".tgz") else json.dumps(listing).encode()
        self.send_response(200 if is_known else 401)
        self.end_headers()
        self.wfile.write(body if is_known else b"{}")


@contextlib.contextmanager
def npm_registry(home):
    """Yields its port. The user's .npmrc names it, and takes the token from NPM_TOKEN."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        place = f"//127.0.0.1:{server.server_port}/"
        settings = f"registry=http:{place}\n{place}:_authToken=${{NPM_TOKEN}}\naudit=false\n"
        (home / ".npmrc").write_text(settings)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
