"""The HTTP client, with pooled connections and the user's proxy and certificate authorities."""

import asyncio
import atexit
import sys
import threading
import time
import traceback
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from urllib.parse import urlsplit

from pyreqwest.client import Client, ClientBuilder
from pyreqwest.exceptions import BuilderError, PyreqwestError, RequestTimeoutError
from pyreqwest.proxy import ProxyBuilder
from pyreqwest.response import Response

from redea.errors import UsageError
from redea.inference.contract import ProviderError
from redea.inference.settings import BASE_URL, SILENCE_TIMEOUT
from redea.network.authorities import extra_authorities, how_to_trust
from redea.network.proxies import Proxy, proxy_for
from redea.settings.declare import Settings

CONNECT_SECONDS = 30


class HttpTransport:
    """Implements `Transport`. Proxies and certificates are named by the variables in `environ`."""

    def __init__(self, settings: Settings, environ: Mapping[str, str]) -> None:
        self._silence = settings[SILENCE_TIMEOUT]
        self._environ = environ
        self._clients: dict[tuple[bool, Proxy | None], Client] = {}  # by TLS and proxy
        # Building a client takes 8 ms to read the system's certificates, and releases the GIL.
        # So the likeliest one is built in a thread, while the session starts.
        url = settings[BASE_URL] or "https:"
        self._preparing = threading.Thread(target=self._prepare, args=[url])
        self._preparing.start()

    @asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> AsyncIterator["_Response"]:
        """Send a request, and yield its response as soon as the headers have arrived.

        Cancelling returns at once, and closes the connection once the server has begun to answer.
        """
        self._preparing.join()
        raise_if_cancelled = _cancellation_check()
        try:
            request = self._client(url).request(method, url).headers(headers).body_bytes(body)
            # Without this limit, the response is held back until 64 KB of it have come.
            async with request.streamed_read_buffer_limit(0).build_streamed() as response:
                raise_if_cancelled()
                yield _Response(response, partial(self._failure, url))
            raise_if_cancelled()
        except PyreqwestError as error:
            raise_if_cancelled()
            raise self._failure(url, error) from None

    async def close(self) -> None:
        self._preparing.join()
        while self._clients:
            await self._clients.popitem()[1].close()

    def _prepare(self, url: str) -> None:
        with suppress(UsageError, PyreqwestError, ValueError):  # the first request will raise it
            self._client(url)

    def _client(self, url: str) -> Client:
        route = url.lower().startswith("https:"), proxy_for(url, self._environ)
        if route not in self._clients:
            self._clients[route] = self._build(*route)
        return self._clients[route]

    def _build(self, secure: bool, proxy: Proxy | None) -> Client:
        builder = (
            ClientBuilder()
            .user_agent("redea")
            .no_proxy()  # the process's own variables are not the ones that were passed in
            .follow_redirects(False)  # a redirect would carry the key to another host
            .connect_timeout(timedelta(seconds=min(CONNECT_SECONDS, self._silence)))
            .read_timeout(timedelta(seconds=self._silence))
        )
        if proxy:
            builder = builder.proxy(ProxyBuilder.all(proxy.url.geturl()))
        if secure or (proxy and proxy.url.scheme == "https"):
            for certificate in extra_authorities(self._environ):
                builder = builder.add_root_certificate_pem(certificate)
        return builder.build()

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
            remedy = how_to_trust(self._environ)
            if "CaUsedAsEndEntity" in cause:  # what `openssl req -x509` makes by default
                cause = "its certificate is marked as an authority's"
                remedy = "Make it again with `-addext basicConstraints=critical,CA:FALSE`."
            return ProviderError("fatal", f"{host} cannot be trusted: {cause}. {remedy}")
        if "proxy auth" in cause.lower():
            remedy = "Give or correct them in its variable, as in http://user:password@host:3128."
            return ProviderError("fatal", f"The proxy wants a name and a password. {remedy}")
        if isinstance(error, BuilderError):
            return ProviderError("fatal", f"No request to {host} can be made: {cause}.")
        proxy = proxy_for(url, self._environ)
        route = f"{host} (with {proxy.variable} set)" if proxy else host
        return ProviderError("transient", f"The connection to {route} failed: {cause}.")


class _Response:
    def __init__(self, response: Response, failure: Callable[[PyreqwestError], Exception]) -> None:
        self._response, self._failure = response, failure
        self.status = response.status

    def header(self, name: str) -> str | None:
        return self._response.get_header(name)

    async def chunks(self) -> AsyncIterator[bytes]:
        reader = self._response.body_reader
        while True:
            raise_if_cancelled = _cancellation_check()
            try:
                chunk = await reader.read_chunk()
            except PyreqwestError as error:
                raise_if_cancelled()
                raise self._failure(error) from None
            raise_if_cancelled()
            if chunk is None:
                return
            yield bytes(chunk)


@atexit.register
def _wait_for_library_thread() -> None:
    """Let the library's thread return from waking the event loop.

    It gives up the GIL to do so, and aborts the process if Python has begun to end meanwhile.
    """
    for _ in range(1000):
        frames = (x for top in sys._current_frames().values() for x, _ in traceback.walk_stack(top))
        if all(frame.f_code.co_name != "call_soon_threadsafe" for frame in frames):
            return
        time.sleep(0.001)


def _cancellation_check() -> Callable[[], None]:
    """Return a function that raises if this task has been cancelled since now.

    The library loses a cancellation that comes just as its result does.
    """
    task = asyncio.current_task()
    before = task.cancelling() if task else 0

    def check() -> None:
        if task and task.cancelling() > before:
            raise asyncio.CancelledError

    return check
