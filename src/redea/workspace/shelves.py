"""The index as a manifest, a shelf at a time. One that is as it was last time is not rebuilt."""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec
from msgspec import Struct

from redea.workspace import trees
from redea.workspace.contract import Blobs, Tree
from redea.workspace.index import Index, unpack
from redea.workspace.paths import join, logged
from redea.workspace.scanner import Scanner, Steps

_FORMAT = b"redea shelves 1"
_encode = msgspec.msgpack.Encoder().encode


class _Built(Struct, array_like=True):
    top: trees.Child | None  # None if all in it is ignored
    nodes: list[str]


class Shelves:
    """The cache is by the content of the listings, so it cannot be out of step with them."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._before: dict[bytes, _Built] = {}
        self._now: dict[bytes, _Built] = {}

    def load(self) -> None:
        with contextlib.suppress(OSError):
            data = self._path.read_bytes()
            if data[:32] == _checksum(data[32:]):
                self._before = msgspec.msgpack.decode(data[32:], type=dict[bytes, _Built])

    async def forget_lost(self, blobs: Blobs) -> None:
        """Only the store knows whether it still has the nodes."""
        lost = await blobs.missing([n for built in self._before.values() for n in built.nodes])
        self._before = {
            k: built for k, built in self._before.items() if lost.isdisjoint(built.nodes)
        }

    def build(self, scanner: Scanner, builder: trees.Builder) -> Steps:
        """New nodes go to the scanner's contents."""
        shelves: dict[str, list[str]] = {}
        for folder in sorted(scanner.index):
            shelves.setdefault(trees.shelf_of(logged(folder)), []).append(folder)
        for shelf, folders in shelves.items():
            key = _key(scanner.index, folders)
            if (built := self._before.get(key)) is None:
                nodes: dict[str, bytes] = {}
                top = trees.build_shelf(_entries(scanner.index, folders), nodes)
                built = _Built(top, list(nodes))
                scanner.contents |= nodes
                scanner.held += sum(map(len, nodes.values()))
            self._now[key] = built
            if built.top:
                builder.add(shelf, built.top)
            yield

    def save(self) -> None:
        if self._now.keys() != self._before.keys():
            data = _encode(self._now)
            with contextlib.suppress(OSError):
                self._path.write_bytes(_checksum(data) + data)


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(_FORMAT + data).digest()


def _key(index: Index, folders: list[str]) -> bytes:
    key = hashlib.sha256()
    for folder in folders:
        key.update(_encode((os.fsencode(folder), sorted(index.get(folder).items()))))
    return key.digest()


def _entries(index: Index, folders: list[str]) -> Tree:
    return {
        logged(join(folder, os.fsdecode(name))): version
        for folder in folders
        for name, packed in index.get(folder).items()
        if (version := unpack(packed).version)
    }
