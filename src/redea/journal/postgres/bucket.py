"""Keeps blobs as objects in S3-compatible storage.

An object's name is its digest and a random suffix, and the database says which name is current.
So a blob that is stored again after it was deleted cannot be hit by the late deletion of its
former object.
"""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from obstore.exceptions import BaseError
from obstore.store import S3Store

from redea.errors import UsageError
from redea.journal.contract import StoreError
from redea.network.s3 import network_options

_T = TypeVar("_T")

_URL = re.compile(r"s3://([A-Za-z0-9][\w.-]*)((?:/[\w=+@-][\w.=+@-]*)*)/?", re.ASCII)
_OBJECT_NAME = re.compile(r"[0-9a-f]{64}-[0-9a-f]{12}")
_MAX_PARALLEL_REQUESTS = 32
_ENDPOINT = r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?"
# For each option of the client: the pattern that it must match, and the variables that can set it.
_VARIABLES = {
    "access_key_id": ("[!-~]+", "AWS_ACCESS_KEY_ID"),
    "secret_access_key": (".+", "AWS_SECRET_ACCESS_KEY"),
    "session_token": ("[!-~]+", "AWS_SESSION_TOKEN"),
    "region": (r"[\w-]+", "AWS_REGION", "AWS_DEFAULT_REGION"),
    "endpoint": (_ENDPOINT, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
}


def checked_url(url: str) -> str:
    """Validate REDEA_BLOBS, which may be empty, and return it without a final slash."""
    if url and not _URL.fullmatch(url):
        raise UsageError(
            "REDEA_BLOBS is not valid. Write s3://BUCKET/PREFIX, and give keys and any endpoint in "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
        )
    return url.removesuffix("/")


def _configuration(environ: Mapping[str, str]) -> dict[str, str]:
    """Read the client's options. It would panic at one that does not fit a URL or a header."""
    config = {}
    for key, (pattern, *names) in _VARIABLES.items():
        if name := next(filter(environ.get, names), None):
            config[key] = environ[name].strip()
            if not re.fullmatch(pattern, config[key], re.ASCII):
                example = " Write it as https://HOST:PORT." * (key == "endpoint")
                raise UsageError(f"{name} is not valid.{example or ' Look for stray characters.'}")
    return config


def _error_code(error: Exception) -> str | None:
    """Return the code in the server's answer, which the client gives only as text."""
    found = re.search(r"<Code>(\w+)</Code>", str(error))
    return found[1] if found else None


def new_object_name(digest: str) -> str:
    return f"{digest}-{os.urandom(6).hex()}"


class Bucket:
    """The objects below one `s3://` URL."""

    def __init__(self, url: str, environ: Mapping[str, str], retry_seconds: float) -> None:
        self._url = url
        self._threads = ThreadPoolExecutor(_MAX_PARALLEL_REQUESTS, "bucket")
        config: Any = _configuration(environ)
        options: Any = {
            "allow_http": config.get("endpoint", "").startswith("http://"),
            "timeout": timedelta(minutes=5),
            **network_options(config, environ),
        }
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        with self._as_store_error():
            self._store = S3Store(
                bucket,
                prefix=prefix or None,
                config=config,
                client_options=options,
                retry_config={
                    "backoff": {
                        "init_backoff": timedelta(seconds=0.1),
                        "max_backoff": timedelta(seconds=2),
                        "base": 2,
                    },
                    "max_retries": 1000,
                    "retry_timeout": timedelta(seconds=retry_seconds),
                },
            )

    async def probe(self) -> None:
        """Raise StoreError unless objects can be written and deleted."""
        name = f"probe-{os.urandom(6).hex()}"
        await self.put({name: b"redea"})
        await self.delete([name])

    async def get(self, name: str) -> bytes | None:
        with self._as_store_error():
            try:
                return await self._in_thread(lambda: bytes(self._store.get(name).bytes()))
            except FileNotFoundError as error:
                if _error_code(error) == "NoSuchBucket":
                    raise
        return None

    async def put(self, objects: Mapping[str, bytes]) -> None:
        put = partial(self._store.put, use_multipart=False)
        uploads = [self._in_thread(partial(put, name, data)) for name, data in objects.items()]
        try:
            with self._as_store_error():
                await asyncio.gather(*uploads)
        finally:
            for upload in uploads:
                upload.cancel()

    async def names(self) -> list[str]:
        """Return the names of the objects that are blobs."""
        with self._as_store_error():
            found = await self._in_thread(lambda: self._store.list().collect())
        return [item["path"] for item in found if _OBJECT_NAME.fullmatch(item["path"])]

    async def delete(self, names: Sequence[str]) -> None:
        with self._as_store_error():
            await self._in_thread(partial(self._store.delete, names))

    def _in_thread(self, request: Callable[[], _T]) -> "asyncio.Future[_T]":
        """Make a blocking request. The client's async ones can abort a process as it exits."""
        return asyncio.get_running_loop().run_in_executor(self._threads, request)

    @contextlib.contextmanager
    def _as_store_error(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            # A server's whole answer may quote the request, with its session token.
            cause = _error_code(error) or re.split(r"[\n<]", str(error))[0].strip(" .:")
            raise StoreError(
                f"Cannot use the blobs in {self._url}: {cause}. Check that the bucket exists, and "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from None
