"""OAuth for servers over HTTP. A run uses and refreshes tokens, and only `log_in` asks a person."""

from pathlib import Path

import httpx2
from mcp.client.oauth import AuthorizationHandler, FileOAuthStore, OAuthApp, UserAuth

from redea.mcp.settings import Server
from redea.mcp.transports import is_plain_loopback


def auth_for(
    server: Server, config: Path, handler: AuthorizationHandler | None = None
) -> UserAuth | None:
    """None if the entry brings its own credentials, or needs none."""
    own = "authorization" in map(str.lower, server.headers)
    if not server.url or own or httpx2.URL(server.url).userinfo:
        return None
    app = OAuthApp(
        "redea",
        store=FileOAuthStore(config / "mcp", encryption_key=None),
        authorization_handler=handler,
        http_client_factory=lambda: httpx2.AsyncClient(trust_env=not is_plain_loopback(server.url)),
    )
    # Tokens are kept by URL, so another server that takes the name gets none of them.
    return app.auth(server.url, user_id="local")
