"""Serves a sandbox's connections: out through the proxy, and in to its published ports."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

from redea.sandbox.backends.base import Backend, Plan
from redea.sandbox.connection import Channel, StubConnection
from redea.sandbox.contract import AccessDenied, FileError, SandboxOptions
from redea.sandbox.environment import PROXY_URL, common_variables, registry_variables
from redea.sandbox.hosts import Address, Allowlist, canonical
from redea.sandbox.layout import Layout
from redea.sandbox.network.git_login import GitLogin
from redea.sandbox.network.ports import PublishedPorts
from redea.sandbox.settings import ENV, GIT_LOGIN, NETWORK_ALLOW, PUBLISH
from redea.sandbox.stub import wire
from redea.settings.declare import Settings

if TYPE_CHECKING:
    import h11

    from redea.sandbox.network.git_relay import GitRelay
    from redea.sandbox.network.proxy import Proxy
    from redea.sandbox.network.streams import SandboxStream

_LIVE = (NETWORK_ALLOW.key, PUBLISH.key, ENV.key)  # the settings that may change under a command


class SandboxNetwork:
    """The network of one sandbox, across the restarts of its stub.

    `note` takes what the model must be told, and `start` a task that ends with the sandbox.
    """

    def __init__(
        self,
        options: SandboxOptions,
        note: Callable[[str], None],
        start: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._options, self._note, self._start = options, note, start
        self.settings, self._user = options.settings, options.user
        self._proxy: Proxy | None = None
        self._login: GitLogin | None = None
        self._relay: GitRelay | None = None
        self._connection: StubConnection | None = None
        self._ports = PublishedPorts(self._connect, self._announce)
        self._also_published = self._user.published_ports if self._user else set()
        # Config files were copied without the lines that use these variables. Granting one of them
        # therefore takes a restart.
        self._left_out_of_configs: set[str] = set()
        self._shares_loopback = False
        self._inbound_numbers = itertools.count(wire.FIRST_INBOUND)

    def attach(
        self, connection: StubConnection, backend: Backend, layout: Layout, plan: Plan
    ) -> None:
        """Take charge of a new stub's connections, and add our part to its plan."""
        plan.update(self._live_plan())
        plan["env"] |= common_variables(self.settings, self._options.environ)
        if not plan["proxy_env"]:  # there is no sandbox, so its network is the user's
            return
        self._connection, self._shares_loopback = connection, backend.capabilities.shares_loopback
        referred_to = registry_variables(layout, self._options.environ)
        self._left_out_of_configs = set(referred_to) - backend.variables.keys()
        connection.on_open = partial(self._on_open, connection)
        connection.on_listening = self._ports.on_listening
        if self._user and self._user.uses_git_login and not backend.capabilities.remote:
            self._login = GitLogin(layout, trusts_repository=bool(self.settings[GIT_LOGIN]))
            ports = " ".join(str(port or "all") for port in backend.allowlist.loopback_ports())
            plan["proxy_env"]["REDEA_PROXY"] = PROXY_URL
            with contextlib.suppress(OSError):  # on a full disk git then fails as without a login
                helper = self._login.install_helper(self._options.cache)
                plan["env"] = helper | {"REDEA_HOST_PORTS": ports} | plan["env"]

    async def open_ports(self) -> None:
        """Start listening on the user's loopback for each published port."""
        if self._connection and not self._shares_loopback:  # a relay would take the server's port
            await self._ports.publish(self._published)

    async def adopt(self, settings: Settings) -> bool:
        """As `Sandbox.adopt`. Only additions are adopted: running commands keep what they have."""
        old, keys = self.settings, {*self.settings.values, *settings.values}
        changed = {key for key in keys if old.values.get(key) != settings.values.get(key)}
        only_adds = all(set(old[one]) <= set(settings[one]) for one in (NETWORK_ALLOW, ENV))
        before, after = (Allowlist(one[NETWORK_ALLOW]).loopback_ports() for one in (old, settings))
        if not (self._connection and changed <= set(_LIVE) and only_adds and before == after):
            return False
        if self._left_out_of_configs & common_variables(settings, self._options.environ).keys():
            return False
        self.settings = settings
        if self._proxy:
            self._proxy.router.adopt(settings)
        await self._reconfigure()
        return True

    async def admit(self, host: str, port: int) -> list[Address]:
        """As `Sandbox.admit`."""
        from redea.sandbox.network.router import Refusal  # loaded on first use, like the proxy

        if host in ("localhost", "127.0.0.1", "::1") and self._ports.is_listening(port):
            raise FileError(f"Port {port} is inside the sandbox, so use curl.")
        try:
            return await self.proxy.router.admit(canonical(host, port), port)
        except Refusal as refusal:
            raise AccessDenied(refusal.reason) from None
        except ValueError as error:
            raise FileError(f"{error}.") from None

    async def publish(self, port: int) -> None:
        if self._shares_loopback:
            raise FileError(f"This sandbox shares your ports, so just open localhost:{port}.")
        if not self._ports.is_listening(port):
            raise FileError(f"Nothing in the sandbox listens on port {port}.")
        self._ports.announce_again(port)
        self._also_published.add(port)
        await self._reconfigure()

    def close(self) -> None:
        self._ports.close()

    @property
    def proxy(self) -> Proxy:
        if not self._proxy:
            # It imports h11, which takes 15 ms that most sessions need not spend.
            from redea.sandbox.network.proxy import Proxy

            self._proxy = Proxy(
                self.settings, self._options.environ, self._options.gate, self._note
            )
        # The login is known only once a stub has been launched, which may be after `admit`.
        self._proxy.git_relay = self._serve_git if self._login else None
        return self._proxy

    async def _serve_git(
        self, client: SandboxStream, parser: h11.Connection, head: h11.Request
    ) -> None:
        from redea.sandbox.network.git_relay import GitRelay  # it imports httpx2, which is heavy

        assert self._login and self._user
        if not self._relay:
            self._relay = GitRelay(self._login, self.proxy.router, self._user, self._note)
        await self._relay.serve(client, parser, head)

    @property
    def _published(self) -> set[int]:
        # A port that is forwarded to the user's loopback is left out, since it would make a loop.
        forwarded = Allowlist(self.settings[NETWORK_ALLOW]).loopback_ports()
        return {*self.settings[PUBLISH], *self._also_published} - forwarded

    def _live_plan(self) -> Plan:
        """Return the part of the stub's plan that can change while it runs."""
        names = Allowlist(self.settings[NETWORK_ALLOW]).name_patterns()
        return {
            "resolvable": [*names, *(self._user.other_hosts() if self._user else ())],
            "published": sorted(self._published),
        }

    async def _reconfigure(self) -> None:
        if (connection := self._connection) and not connection.error:
            env = common_variables(self.settings, self._options.environ)
            await connection.call("configure", self._live_plan() | {"env": env}, None)[1].result()
        await self.open_ports()

    def _on_open(self, connection: StubConnection, number: int, host: str, port: int) -> None:
        # The stub is not trusted, so its port is forced into range.
        self._start(self.proxy.serve(Channel(connection, number), port % 65536, host))

    async def _connect(self, port: int) -> Channel | None:
        """Connect to a port in the sandbox, or return None if nothing answers there."""
        if not (connection := self._connection):
            return None
        channel = Channel(connection, next(self._inbound_numbers))
        _, call = connection.call("connect", {"stream": channel.number, "port": port}, bool)
        with contextlib.suppress(wire.Failure):
            if await call.result():
                return channel
        channel.close()
        return None

    def _announce(self, port: int, published_at: int | None) -> None:
        if self._user:
            self._user.on_listening(port, published_at)
