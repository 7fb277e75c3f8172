"""Runs the server's process: opens its socket, prints its greeting, and shuts it down in order."""

import asyncio
import contextlib
import fcntl
import ipaddress
import logging
import os
import resource
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import segno
import uvicorn
from starlette.types import ASGIApp

from redea.config.ceiling import ServerCeiling
from redea.config.loading import mode_of
from redea.config.options import Options
from redea.config.paths import find_paths, local_user
from redea.errors import RedeaError, UsageError
from redea.inference.settings import MODEL
from redea.processes import stop_signal
from redea.sandbox.settings import BACKEND, GIT_LOGIN
from redea.server.app import application
from redea.server.state import ServerState
from redea.server.streams import STALL
from redea.server.tokens import DAY, TokenStore
from redea.service.interactive import InteractiveClient
from redea.settings.layers import Layer
from redea.text import safe

_SIGN_IN_DAYS = 7
_SIOCGIFADDR = 0x8915


@dataclass(frozen=True)
class Listening:
    """Where and how a server listens."""

    host: str
    port: int
    public_url: str | None
    certificate: str | None
    key: str | None
    idle: float  # seconds until an idle session's sandbox is released
    rate: float  # requests a second for each token


class _Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        """Leave signals to `serve`, which stops the runs first so that watchers see them end."""
        return contextlib.nullcontext()


async def serve(
    workspace: str, layers: Sequence[Layer], how: Listening, report: Callable[[str], None]
) -> None:
    """Serve a workspace until SIGINT or SIGTERM."""
    _allow_many_files()
    paths = find_paths(os.environ)
    ceiling = ServerCeiling(paths, os.environ, workspace, layers)
    options = Options(
        workspace, approval_wait=how.idle, supervised=True, configure=ceiling.configure
    )
    async with InteractiveClient.connect(options, linger=how.idle) as client:
        with contextlib.closing(TokenStore(paths.data)) as tokens, _listen(how) as listener:
            await _serve(ServerState(client, ceiling, tokens), how, listener, report)


async def _serve(
    server: ServerState, how: Listening, listener: socket.socket, report: Callable[[str], None]
) -> None:
    machine = socket.gethostname()
    names = [how.host, machine, f"{machine}.local"]
    app = application(server, names=names, public_url=how.public_url, rate=how.rate)
    http = _Server(_configure(app, how))
    stop = stop_signal(
        lambda: report("Stopping. Unfinished runs go on when the server is started again.")
    )
    serving = asyncio.create_task(http.serve([listener]))
    sweeping = asyncio.create_task(server.streams.sweep())
    try:
        _greet(server, how, listener, report)
        for line in [*server.ceiling.warnings, *await server.recover()]:
            report(line)
        endings: list[asyncio.Future[Any]] = [serving, sweeping, stop]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await server.drain()
        await asyncio.sleep(0.05)  # the last events are on their way to watchers
        server.streams.close()
        http.should_exit = True
        sweeping.cancel()
        await serving
        await server.drain()  # whatever a request that was under way has begun


def _allow_many_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _listen(how: Listening) -> socket.socket:
    family = socket.AF_INET6 if ":" in how.host else socket.AF_INET
    try:
        listener = socket.create_server((how.host, how.port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        why = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise RedeaError(
            f"Cannot listen on {how.host} port {how.port}: {why}. Change --host or --port."
        ) from None
    # Connections inherit these. The second has the kernel drop a peer that takes nothing.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALL * 2000))
    return listener


def _configure(app: ASGIApp, how: Listening) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        timeout_keep_alive=30,
        timeout_graceful_shutdown=2,
        ssl_certfile=how.certificate,
        ssl_keyfile=how.key,
    )
    # uvicorn logs an unfinished response as an error, but that is how a stalled client is dropped.
    logging.getLogger("uvicorn.error").addFilter(lambda r: "without completing" not in str(r.msg))
    try:
        config.load()
    except OSError as error:
        raise UsageError(
            f"Cannot use --tls-cert and --tls-key: {error}. Give a PEM certificate and its key."
        ) from None
    return config


def _greet(
    server: ServerState, how: Listening, listener: socket.socket, report: Callable[[str], None]
) -> None:
    address, port = listener.getsockname()[:2]
    bound, settings = ipaddress.ip_address(address), server.ceiling.settings
    name = _own_address() if bound.is_unspecified else how.host
    scheme = "https" if how.certificate else "http"
    url = how.public_url or f"{scheme}://{f'[{name}]' if ':' in name else name}:{port}"
    secret, token = server.tokens.issue("driver", local_user(), None, _SIGN_IN_DAYS * DAY)
    link = f"{url.rstrip('/')}/#token={secret}"
    print(safe(f"Serving {server.ceiling.workspace} on port {port}"))
    print(safe(f"{settings[MODEL]} · {mode_of(settings)} mode · sandbox {settings[BACKEND]}"))
    if settings[GIT_LOGIN] is None:
        print(f"Sessions do not push or sign as you, unless you --set {GIT_LOGIN.key}=true")
    print(f"Each session stops at: {server.ceiling.describe_budgets()}\n\nSign in: {link}\n")
    if how.public_url or not bound.is_loopback:
        segno.make(link, error="l").terminal(compact=True)
    print(f"The link works for {_SIGN_IN_DAYS} days, or until: redea token --revoke {token.id}")
    sys.stdout.flush()
    if not (bound.is_loopback or url.startswith("https:")):
        report("Warning: without TLS, others on this network can read tokens. See --tls-cert.")


def _own_address() -> str:
    """The address of the interface with the default route, or else this machine's name."""
    with contextlib.suppress(OSError, StopIteration), socket.socket() as unused:
        routes = map(str.split, Path("/proc/net/route").read_text().splitlines())
        interface = next(route[0] for route in routes if route[1] == "00000000")
        found = fcntl.ioctl(unused, _SIOCGIFADDR, interface.encode().ljust(256, b"\0"))
        return socket.inet_ntoa(found[20:24])
    return socket.gethostname()
