"""Builds the baseline's manifest from the index, and caches its parts for the next session."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from redea.workspace import manifests
from redea.workspace.contract import Blobs, Tree
from redea.workspace.paths import encode_path, join
from redea.workspace.recording.index import FileIndex, Steps, unpack

_FORMAT = b"redea shelves 1"


class _BuiltBucket(Struct, array_like=True):
    """One bucket of a manifest: its top node, and the digests of all its nodes."""

    top: manifests.NodeRef | None  # None if all in it is left out
    nodes: list[str]


class ManifestCache:
    """Turns the index into a manifest, reusing the buckets that are as they were last time.

    A bucket is keyed by the content of its listings, so the cache cannot be out of step with them.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._before: dict[bytes, _BuiltBucket] = {}
        self._now: dict[bytes, _BuiltBucket] = {}

    def load(self) -> None:
        with contextlib.suppress(OSError):
            data = self._path.read_bytes()
            if data[:32] == _checksum(data[32:]):
                self._before = msgspec.msgpack.decode(data[32:], type=dict[bytes, _BuiltBucket])

    async def forget_lost(self, blobs: Blobs) -> None:
        """Drop the buckets whose nodes the store no longer has."""
        lost = await blobs.missing([n for built in self._before.values() for n in built.nodes])
        self._before = {
            k: built for k, built in self._before.items() if lost.isdisjoint(built.nodes)
        }

    def build(
        self,
        index: FileIndex,
        builder: manifests.ManifestBuilder,
        keep: Callable[[dict[str, bytes]], None],
    ) -> Steps:
        """Add every bucket to `builder`, and pass the new nodes to `keep`."""
        buckets: dict[str, list[str]] = {}
        for folder in sorted(index):
            buckets.setdefault(manifests.bucket_of(encode_path(folder)), []).append(folder)
        for bucket, folders in buckets.items():
            key = _bucket_key(index, folders)
            if (built := self._before.get(key)) is None:
                nodes: dict[str, bytes] = {}
                top = manifests.build_bucket(_bucket_entries(index, folders), nodes)
                built = _BuiltBucket(top, list(nodes))
                keep(nodes)
            self._now[key] = built
            if built.top:
                builder.add(bucket, built.top)
            yield

    def save(self) -> None:
        if self._now.keys() != self._before.keys():
            data = msgspec.msgpack.encode(self._now)
            with contextlib.suppress(OSError):
                self._path.write_bytes(_checksum(data) + data)


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(_FORMAT + data).digest()


def _bucket_key(index: FileIndex, folders: list[str]) -> bytes:
    key = hashlib.sha256()
    for folder in folders:
        key.update(os.fsencode(folder) + b"\x00" + index.encoded(folder))
    return key.digest()


def _bucket_entries(index: FileIndex, folders: list[str]) -> Tree:
    return {
        encode_path(join(folder, os.fsdecode(name))): version
        for folder in folders
        for name, packed in index.get(folder).items()
        if (version := unpack(packed).version)
    }
