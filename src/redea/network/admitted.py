"""An HTTP transport for requests that a model chose. It imports httpx2, which is slow to load."""

import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence

import httpx2

from redea.network.httpx import open_pool
from redea.network.proxies import proxy_for

_CONNECT_SECONDS = 10


class AdmittedTransport(httpx2.AsyncBaseTransport):
    """Has each request's host and port admitted, and connects only to the addresses that were.

    `admit` returns those addresses, or raises. Where the user has a proxy, the host must still be
    admitted, but the proxy chooses the address.
    """

    def __init__(
        self,
        admit: Callable[[str, int], Awaitable[Sequence[object]]],
        environ: Mapping[str, str],
        tls: Callable[[], ssl.SSLContext],
    ) -> None:
        self._admit, self._environ, self._tls = admit, environ, tls
        self._pools: list[httpx2.AsyncHTTPTransport] = []

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url, is_secure = request.url, request.url.scheme == "https"
        name = url.raw_host.decode().removesuffix(".")
        addresses = await self._admit(name, url.port or (443 if is_secure else 80))
        proxy = proxy_for(str(url), self._environ)
        # A pool of its own, since a connection to one address must not serve another name.
        pool = open_pool(httpx2.AsyncHTTPTransport, proxy, is_secure, self._tls)
        self._pools.append(pool)
        request.extensions.setdefault("timeout", {"connect": _CONNECT_SECONDS})
        if proxy:
            return await pool.handle_async_request(request)
        request.extensions["sni_hostname"] = name
        error: httpx2.TransportError = httpx2.ConnectError("the name does not resolve")
        for address in sorted(map(str, addresses), key=lambda text: ":" in text):  # IPv4 first
            request.url = url.copy_with(host=address)
            try:
                return await pool.handle_async_request(request)
            except (httpx2.ConnectError, httpx2.ConnectTimeout) as failure:
                error = failure
            finally:
                request.url = url
        raise error

    async def aclose(self) -> None:
        for pool in self._pools:
            await pool.aclose()
