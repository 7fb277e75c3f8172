"""Transports for httpx2 that choose the proxy for each request, and trust the user's authorities.

Give one to a client whose `trust_env` is off. This module imports httpx2, which is slow to load.
"""

import contextlib
import ssl
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Generic, TypeVar

import httpx2

from redea.errors import UsageError
from redea.network.authorities import how_to_trust, trust_authorities
from redea.network.proxies import Proxy, proxy_for

_Pool = TypeVar("_Pool", httpx2.HTTPTransport, httpx2.AsyncHTTPTransport)


def open_pool(
    kind: type[_Pool], proxy: Proxy | None, secure: bool, tls: Callable[[], ssl.SSLContext]
) -> _Pool:
    """Return a pool of connections through a proxy or direct, for HTTPS if `secure`."""
    proxy_is_secure = proxy is not None and proxy.url.scheme == "https"
    # Plain HTTP must work even if a bundle is broken, so its context trusts nobody.
    context = tls() if secure or proxy_is_secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    to_proxy = context if proxy_is_secure else None
    through = httpx2.Proxy(proxy.url.geturl(), ssl_context=to_proxy) if proxy else None
    return kind(verify=context, proxy=through)


class _Router(Generic[_Pool]):
    """Keeps a pool of connections for each proxy, with TLS and without."""

    def __init__(self, kind: type[_Pool], environ: Mapping[str, str]) -> None:
        self._kind: type[_Pool] = kind
        self._environ = environ
        self.pools: dict[tuple[Proxy | None, bool], _Pool] = {}

    @contextlib.contextmanager
    def pool_for(self, request: httpx2.Request) -> Iterator[_Pool]:
        """Yield the pool for a request, and add the remedy to a failure to connect."""
        try:
            proxy = proxy_for(str(request.url), self._environ)
            if (route := (proxy, request.url.scheme == "https")) not in self.pools:
                self.pools[route] = open_pool(self._kind, *route, lambda: self._tls)
        except UsageError as error:  # callers of a transport expect only its library's errors
            raise httpx2.ConnectError(str(error)) from None
        try:
            yield self.pools[route]
        except httpx2.ConnectError as error:
            if _is_untrusted(error):
                problem = f"{request.url.host} cannot be trusted: {error}."
                raise httpx2.ConnectError(f"{problem} {how_to_trust(self._environ)}") from None
            if proxy:
                raise httpx2.ConnectError(f"{error} (with {proxy.variable} set)") from None
            raise

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return trust_authorities(httpx2.create_ssl_context(trust_env=False), self._environ)


def _is_untrusted(error: BaseException | None) -> bool:
    while error and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error is not None


class RoutedTransport(httpx2.BaseTransport):
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._router = _Router(httpx2.HTTPTransport, environ)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        with self._router.pool_for(request) as pool:
            return pool.handle_request(request)

    def close(self) -> None:
        for pool in self._router.pools.values():
            pool.close()


class AsyncRoutedTransport(httpx2.AsyncBaseTransport):
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._router = _Router(httpx2.AsyncHTTPTransport, environ)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        with self._router.pool_for(request) as pool:
            return await pool.handle_async_request(request)

    async def aclose(self) -> None:
        for pool in self._router.pools.values():
            await pool.aclose()
