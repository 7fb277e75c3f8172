"""The HTTP client, with pooled connections and the user's proxy and certificate authorities."""

import ipaddress
import re
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from pyreqwest.client import Client, ClientBuilder
from pyreqwest.exceptions import BuilderError, PyreqwestError, RequestTimeoutError
from pyreqwest.proxy import ProxyBuilder
from pyreqwest.response import Response

from redea.errors import UsageError
from redea.inference.contract import ProviderError
from redea.inference.settings import BASE_URL, SILENCE_TIMEOUT
from redea.settings.declare import Settings

CONNECT_SECONDS = 30
CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
CERTIFICATE = rb"(?s)-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----"


class HttpTransport:
    """Implements `Transport`. Proxies and certificates are named by the variables in `environ`."""

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self._silence = settings[SILENCE_TIMEOUT]
        self._environ = environ
        self._clients: dict[tuple[bool, str | None], Client] = {}
        # Building a client takes 8 ms to read the system's certificates, and releases the GIL.
        self._first = threading.Thread(target=self._prepare, args=[settings[BASE_URL] or "https:"])
        self._first.start()

    def post(
        self, url: str, headers: Mapping[str, str], body: bytes
    ) -> AbstractAsyncContextManager["_Response"]:
        return self.request("POST", url, headers, body)

    @asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> AsyncIterator["_Response"]:
        """Send a request, and yield its response as soon as the headers have arrived.

        Cancelling returns at once, and closes the connection once the server has begun to answer.
        """
        self._first.join()
        try:
            request = self._client(url).request(method, url).headers(headers).body_bytes(body)
            # Without this limit, the response is held back until 64 KB of it have come.
            async with request.streamed_read_buffer_limit(0).build_streamed() as response:
                yield _Response(response, partial(self._failure, url))
        except PyreqwestError as error:
            raise self._failure(url, error) from None

    async def close(self) -> None:
        self._first.join()
        while self._clients:
            await self._clients.popitem()[1].close()

    def _prepare(self, url: str) -> None:
        with suppress(UsageError, PyreqwestError, ValueError):  # the first request will raise it
            self._client(url)

    def _client(self, url: str) -> Client:
        route = url.lower().startswith("https:"), self._proxy_variable(url)
        if route not in self._clients:
            self._clients[route] = self._build(*route)
        return self._clients[route]

    def _build(self, secure: bool, proxy_variable: str | None) -> Client:
        builder = (
            ClientBuilder()
            .user_agent("redea")
            .no_proxy()  # the process's own variables are not the ones that were passed in
            .follow_redirects(False)  # a redirect would carry the key to another host
            .connect_timeout(timedelta(seconds=min(CONNECT_SECONDS, self._silence)))
            .read_timeout(timedelta(seconds=self._silence))
        )
        if proxy_variable:
            builder = builder.proxy(self._proxy(proxy_variable))
        for certificate in self._authorities() if secure else ():
            builder = builder.add_root_certificate_pem(certificate)
        return builder.build()

    def _variable(self, *names: str) -> str | None:
        """Return the first of these variables that is set, as given or in upper case."""
        spellings = (spelling for name in names for spelling in (name, name.upper()))
        return next((name for name in spellings if self._environ.get(name)), None)

    def _exempt(self) -> str:
        return self._environ.get("no_proxy") or self._environ.get("NO_PROXY", "")

    def _proxy_variable(self, url: str) -> str | None:
        """Return the name of the variable whose proxy applies to this URL, if any."""
        parts = urlsplit(url)
        name = self._variable(f"{parts.scheme}_proxy", "all_proxy")
        # The library applies "*" to names alone, and people mean addresses too.
        if not name or _is_loopback(parts.hostname or "") or self._exempt().strip() == "*":
            return None
        return name

    def _proxy(self, name: str) -> ProxyBuilder:
        address = self._environ[name]
        try:
            proxy = ProxyBuilder.all(address if "://" in address else f"http://{address}")
        except ValueError:
            raise UsageError(f"{name} is not a proxy's URL, such as http://host:3128.") from None
        return proxy.no_proxy(self._exempt())

    def _authorities(self) -> list[bytes]:
        if not (name := self._variable(*CA_VARIABLES)):
            return []
        path = self._environ[name]
        try:
            certificates: list[bytes] = re.findall(CERTIFICATE, Path(path).read_bytes())
        except OSError as error:
            raise UsageError(f"{name} names {path}, which cannot be read: {error}.") from None
        if not certificates:
            raise UsageError(f"{name} names {path}, which holds no certificate in PEM format.")
        return certificates

    def _failure(self, url: str, error: PyreqwestError) -> ProviderError:
        """Convert the library's error to one that names the cause and the remedy."""
        host = urlsplit(url).netloc
        causes = (getattr(error, "details", None) or {}).get("causes") or []
        cause = causes[-1]["message"] if causes else error.message
        if isinstance(error, RequestTimeoutError):
            wait = (
                f"{CONNECT_SECONDS} s to connect, {SILENCE_TIMEOUT.key} = {self._silence:g} s after"
            )
            return ProviderError("transient", f"{host} was silent for too long ({wait}).")
        if "certificate" in cause.lower():
            remedy = "If a private authority signs it, name that one's PEM file in SSL_CERT_FILE."
            if name := self._variable(*CA_VARIABLES):
                remedy = f"Check the authorities in {self._environ[name]}, which {name} names."
            if "CaUsedAsEndEntity" in cause:  # what `openssl req -x509` makes by default
                cause = "its certificate is marked as an authority's"
                remedy = "Make it again with `-addext basicConstraints=critical,CA:FALSE`."
            return ProviderError("fatal", f"{host} cannot be trusted: {cause}. {remedy}")
        if "proxy auth" in cause.lower():
            remedy = "Give them in its variable, as in http://user:password@host:3128."
            return ProviderError("fatal", f"The proxy wants a name and a password. {remedy}")
        if isinstance(error, BuilderError):
            return ProviderError("fatal", f"No request to {host} can be made: {cause}.")
        proxy = self._proxy_variable(url)
        route = f"{host} (with {proxy} set)" if proxy else host
        return ProviderError("transient", f"The connection to {route} failed: {cause}.")


class _Response:
    def __init__(self, response: Response, failure: Callable[[PyreqwestError], Exception]) -> None:
        self._response, self._failure = response, failure
        self.status = response.status

    def header(self, name: str) -> str | None:
        return self._response.get_header(name)

    async def chunks(self) -> AsyncIterator[bytes]:
        reader = self._response.body_reader
        try:
            while (chunk := await reader.read_chunk()) is not None:
                yield bytes(chunk)
        except PyreqwestError as error:
            raise self._failure(error) from None


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified
