"""Logging in to a server in the browser, and out of it."""

import asyncio
import contextlib
from dataclasses import replace

import httpx2
from mcp.client.oauth import Challenge, OAuthError, UserAuth, authorize_in_browser

from redea.errors import RedeaError, UsageError
from redea.mcp.connection import Connection, Surroundings
from redea.mcp.oauth import auth_for
from redea.mcp.settings import START_TIMEOUT, Server
from redea.mcp.variables import expanded
from redea.settings.declare import Settings

_PATIENCE = 330.0  # seconds; the SDK gives a person 300
_REVOKING = 10.0


async def log_in(name: str, server: Server, around: Surroundings) -> int:
    """Returns how many tools the server then offers."""
    asked = False

    async def ask(auth: UserAuth, challenge: Challenge | None) -> None:
        nonlocal asked
        asked = True
        await authorize_in_browser(auth, challenge)

    auth = _auth(name, server, around)
    patient = Settings({**around.settings.values, START_TIMEOUT.key: _PATIENCE})
    connection = Connection(name, server, replace(around, settings=patient), ask)
    try:
        # Connecting comes first, because the server's refusal says where and for what to ask.
        await connection.tools()
        if not asked:
            await ask(auth, None)
        return len(await connection.tools())
    except OAuthError as error:
        raise RedeaError(f"{name} answers, but logging in to it failed: {error}.") from None
    finally:
        await connection.close()


async def log_out(name: str, server: Server, around: Surroundings) -> None:
    auth = _auth(name, server, around)
    with contextlib.suppress(OAuthError, TimeoutError):
        async with asyncio.timeout(_REVOKING):
            await auth.delete_tokens()
    try:
        await auth.delete_tokens(revoke=False)
    except OAuthError as error:
        raise RedeaError(f"Cannot delete the tokens in {around.config / 'mcp'}: {error}.") from None


def _auth(name: str, server: Server, around: Surroundings) -> UserAuth:
    try:
        auth = auth_for(expanded(server, around.workspace, around.environ), around.config)
    except (UsageError, ValueError, OAuthError, httpx2.InvalidURL) as error:
        raise UsageError(f"{name} is unavailable: {error}.") from None
    if auth is None:
        raise UsageError(f"{name} has no login: its credentials, if any, are in its entry.")
    return auth
