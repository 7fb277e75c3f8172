"""Servers for the tests, and a way to use the `mcp` tool without an engine."""

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import socket
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode

import msgspec

from redea.mcp.settings import Server
from redea.mcp.tool import McpServers
from redea.redaction.redactor import Redactor
from redea.settings.declare import Settings
from tests.support.cli import until


class Stdio:
    def __init__(self, folder, *flags):
        self.marker = str(folder / f"heard-{'-'.join(flags)}")
        script = str(Path(__file__).with_name("stdio_server.py"))
        self.entry = {"command": sys.executable, "args": ["-S", script, self.marker, *flags]}

    def heard(self, method):
        path = Path(self.marker)
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [m.get("params") for m in map(json.loads, lines) if m.get("method") == method]

    def calls(self):
        return [params["name"] for params in self.heard("tools/call")]


class Use:
    def __init__(self, folder, entries, settings=None, environ=None):
        (folder / "workspace").mkdir(exist_ok=True)
        self.servers = McpServers(
            msgspec.convert(entries, dict[str, Server]),
            Settings(settings or {}),
            str(folder / "workspace"),
            folder / "redea-home",
            {"PATH": os.environ["PATH"], **(environ or {})},
        )
        self.kept, self.shown = [], []
        self.ctx = SimpleNamespace(
            redactor=Redactor(),
            output_budget=20_000,
            vision=True,
            key="key-1",
            put_blob=self.kept.append,
            progress=self.shown.append,
        )

    async def plan(self, **arguments):
        tool = self.servers.tool
        return await tool.plan(self.ctx, msgspec.convert(arguments, tool.arguments))

    async def __call__(self, **arguments):
        return await (await self.plan(**arguments)).run()


async def eventually(condition):
    return await asyncio.to_thread(until, condition)


class Http:
    """The SDK's own server. `guard` may answer a request in its place."""

    def __init__(self, sse=False):
        from mcp.server.mcpserver import Context, MCPServer

        self.calls, self.requests, self.guard = [], [], lambda request, body: None
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.origin = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self.url = f"{self.origin}/{'sse' if sse else 'mcp'}"
        server = MCPServer("test", log_level="CRITICAL")

        @server.tool()
        async def add(a: int, b: int, ctx: Context) -> int:
            """Add two numbers."""
            self.calls.append("add")
            await ctx.report_progress(1, 2, "halfway")
            return a + b

        @server.tool()
        async def hang() -> str:
            self.calls.append("hang")
            try:
                await asyncio.sleep(300)
            finally:
                self.calls.append("stopped")

        self.add_tool = server.add_tool
        self._app = server.sse_app() if sse else server.streamable_http_app()

    async def _serve(self, scope, receive, send):
        from starlette.requests import Request

        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        self.requests.append(request := Request(scope, receive))
        body = await request.body()
        first = [{"type": "http.request", "body": body}]

        async def again():
            return first.pop() if first else await receive()

        return await (self.guard(request, body) or self._app)(scope, again, send)

    @contextlib.contextmanager
    def running(self):
        import uvicorn

        options = {"log_config": None, "interface": "asgi3", "timeout_graceful_shutdown": 1}
        server = uvicorn.Server(uvicorn.Config(self._serve, **options))
        thread = threading.Thread(target=server.run, args=([self._socket],))
        thread.start()
        try:
            yield self
        finally:
            server.should_exit = True
            thread.join()


class Authority:
    """A guard that wants OAuth, with registration, PKCE and refresh tokens that rotate."""

    def __init__(self, server):
        self.origin, self.url = server.origin, server.url
        self.access = self.refresh = self.challenge = None
        self.grants = []

    def __call__(self, request, body):
        from starlette.responses import JSONResponse, RedirectResponse, Response

        origin, path = self.origin, request.url.path
        if path == "/about":
            return JSONResponse({"resource": self.url, "authorization_servers": [origin]})
        if path == "/.well-known/oauth-authorization-server":
            return JSONResponse(self._metadata())
        if path == "/register":
            return JSONResponse(json.loads(body) | {"client_id": "client"}, 201)
        if path == "/authorize":
            asked = request.query_params
            self.challenge, self.client = asked["code_challenge"], asked["client_id"]
            answer = urlencode({"code": "code", "state": asked["state"], "iss": origin})
            return RedirectResponse(f"{asked['redirect_uri']}?{answer}", 302)
        if path == "/token":
            return JSONResponse(*self._token(dict(parse_qsl(body.decode()))))
        if path == "/mcp" and request.headers.get("authorization") != f"Bearer {self.access}":
            challenge = f'Bearer resource_metadata="{origin}/about"'
            return Response(status_code=401, headers={"www-authenticate": challenge})
        return None

    def _metadata(self):
        return {
            "issuer": self.origin,
            "authorization_endpoint": f"{self.origin}/authorize",
            "token_endpoint": f"{self.origin}/token",
            "registration_endpoint": f"{self.origin}/register",
            "response_types_supported": ["code"],
            "grant_types_supported": ["authorization_code", "refresh_token"],
            "token_endpoint_auth_methods_supported": ["none"],
            "code_challenge_methods_supported": ["S256"],
            "client_id_metadata_document_supported": True,
            "authorization_response_iss_parameter_supported": True,
        }

    def _token(self, form):
        digest = hashlib.sha256(form.get("code_verifier", "").encode()).digest()
        proved = base64.urlsafe_b64encode(digest).decode().rstrip("=") == self.challenge
        if not proved and form.get("refresh_token", "") != self.refresh:
            return {"error": "invalid_grant"}, 400
        self.grants.append(form["grant_type"])
        self.access, self.refresh = os.urandom(12).hex(), os.urandom(12).hex()
        tokens = {"access_token": self.access, "refresh_token": self.refresh}
        return tokens | {"token_type": "Bearer", "expires_in": 3600}, 200
