"""Keeping on disk what is slow to derive from the package's own files."""

import contextlib
import os
import sys
import zlib
from collections.abc import Callable, Iterable


def memoized(path: str, sources: Iterable[str], make: Callable[[], bytes]) -> bytes:
    """What `make` returns for these files. A copy that is stale, torn or unwritable costs only
    the time to make it again."""
    stamps = [(name, (found := os.stat(name)).st_mtime_ns, found.st_size) for name in sources]
    key = f"{sys.version} {stamps!a}\n".encode()
    with contextlib.suppress(OSError), open(path, "rb") as file:
        kept_key, kept_sum, data = file.read(len(key)), file.read(4), file.read()
        if kept_key == key and kept_sum == _checksum(data):
            return data
    data = make()
    with contextlib.suppress(OSError), open(path, "wb") as file:
        file.write(key + _checksum(data) + data)
    return data


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "big")
