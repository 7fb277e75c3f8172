"""Manifests: trees of files, stored as blobs that share their structure.

A manifest is a trie on a hash of each path, which begins with a hash of the path's folder so that
neighbours stay together. Equal trees have equal manifests, and a change rewrites a few small
nodes, even in a huge folder. A node is checked against its place when it is read, so a forged
manifest can neither name a path outside the root nor repeat a node to blow itself up.
"""

import asyncio
import functools
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from redea.session.files import Change, Version, digest_of
from redea.workspace.contract import BadRecord, Blobs, Tree, has_bytes
from redea.workspace.disk import LINK_MODE
from redea.workspace.paths import checked_path, split

V = TypeVar("V")

_LEAF = 64  # the most entries in one
_SHELF = 2  # above this depth, every node branches, so a tree can be built a shelf at a time
_FOLDER_DIGITS = 5
_DIGEST = re.compile("[0-9a-f]{64}")


class Child(Struct, frozen=True, array_like=True):
    digest: str
    count: Annotated[int, Meta(ge=1)]


class _Node(Struct, omit_defaults=True, forbid_unknown_fields=True):
    children: dict[Annotated[str, Meta(pattern=r"\A[0-9a-f]\Z")], Child] = {}
    entries: Tree = {}


_encode = msgspec.json.Encoder(order="deterministic").encode
_decode = msgspec.json.Decoder(_Node).decode


def shelf_of(folder: str) -> str:
    return _folder_key(folder)[:_SHELF]


class Builder:
    """Builds a manifest without the whole tree in memory. Store `nodes` as they pile up."""

    def __init__(self, nodes: dict[str, bytes]) -> None:
        self._nodes = nodes
        self._shelves: dict[str, dict[str, Child]] = {}

    def add(self, shelf: str, top: Child) -> None:
        self._shelves.setdefault(shelf[0], {})[shelf[1]] = top

    def finish(self) -> str:
        children = {digit: self.seal(_Node(below)) for digit, below in self._shelves.items()}
        return self.seal(_Node(children)).digest

    def build(self, entries: Tree, depth: int) -> Child:
        if depth >= _SHELF and len(entries) <= _LEAF:
            return self.seal(_Node(entries=entries))
        groups = _grouped(entries, depth)
        return self.seal(_Node({d: self.build(group, depth + 1) for d, group in groups.items()}))

    def seal(self, node: _Node) -> Child:
        data = _encode(node)
        self._nodes[digest := digest_of(data)] = data
        return Child(digest, _count(node))


def build_shelf(entries: Tree, nodes: dict[str, bytes]) -> Child | None:
    """From all that is in the folders of one shelf."""
    return Builder(nodes).build(entries, _SHELF) if entries else None


async def load_tree(blobs: Blobs, manifest: str) -> Tree:
    return await _entries(blobs, await _load(blobs, manifest, ""), "")


async def reachable(blobs: Blobs, manifest: str) -> set[str]:
    """Every blob that the manifest needs: its own nodes, and the contents that were kept."""
    found = {manifest}
    async for node in _walk(blobs, await _load(blobs, manifest, ""), ""):
        found.update(child.digest for child in node.children.values())
        found.update(version.digest for version in node.entries.values() if has_bytes(version))
    return found


async def differences(blobs: Blobs, old_manifest: str, new_manifest: str) -> list[Change]:
    changes: list[Change] = []

    async def compare(old: str | None, new: str | None, place: str) -> None:
        if old == new:
            return
        left, right = await _load(blobs, old, place), await _load(blobs, new, place)
        if left.children and right.children:
            for digit in left.children.keys() | right.children.keys():
                await compare(_below(left, digit), _below(right, digit), place + digit)
            return
        before, after = await _entries(blobs, left, place), await _entries(blobs, right, place)
        pairs = (Change(path, before.get(path), after.get(path)) for path in before | after)
        changes.extend(change for change in pairs if change.before != change.after)

    await compare(old_manifest, new_manifest, "")
    return sorted(changes, key=lambda change: change.path)


async def amend(blobs: Blobs, manifest: str, changes: Iterable[Change]) -> str:
    """The manifest with each change's `after` in place, in order. `before` is not consulted."""
    nodes: dict[str, bytes] = {}
    builder, source = Builder(nodes), _Staged(blobs, nodes)

    async def rewrite(digest: str | None, place: str, edits: Mapping[str, Version | None]) -> Child:
        node = await _load(blobs, digest, place)
        if not node.children:
            entries = {path: new for path, new in {**node.entries, **edits}.items() if new}
            return builder.build(entries, len(place))
        for digit, group in _grouped(edits, len(place)).items():
            node.children[digit] = await rewrite(_below(node, digit), place + digit, group)
            if not node.children[digit].count:
                del node.children[digit]
        if len(place) >= _SHELF and _count(node) <= _LEAF:
            node = _Node(entries=await _entries(source, node, place))
        return builder.seal(node)

    edits = {change.path: change.after for change in changes}
    for path, version in edits.items():
        check(path, version)
    top = await rewrite(manifest, "", edits)
    await put_missing(blobs, nodes)
    return top.digest


async def lookup(blobs: Blobs, manifest: str, path: str) -> Version | None:
    node, place = await _load(blobs, manifest, ""), ""
    for digit in _key(path):
        if not node.children:
            break
        node = await _load(blobs, _below(node, digit), place := place + digit)
    return node.entries.get(path)


async def put_missing(blobs: Blobs, contents: Mapping[str, bytes]) -> None:
    if contents and (missing := await blobs.missing(contents)):
        await blobs.put({digest: contents[digest] for digest in missing})


def check(path: str, version: Version | None) -> str:
    """The system's spelling of the path, if the recorder could have made this entry."""
    match version:
        case None:
            sound = True
        case Version(kind="folder"):
            sound = version.kept and not version.digest and 0 <= version.mode <= 0o7777
        case Version(kind="link") if version.mode != LINK_MODE:
            sound = False
        case _:
            sound = bool(_DIGEST.fullmatch(version.digest)) and 0 <= version.mode <= 0o777
    if not sound:
        raise BadRecord(f"The record of {path[:200]!r} is not one that redea makes.")
    return checked_path(path)


class _Staged:
    """The store, with nodes that are not in it yet."""

    def __init__(self, blobs: Blobs, nodes: Mapping[str, bytes]) -> None:
        self._blobs, self._nodes = blobs, nodes

    async def blob(self, digest: str) -> bytes | None:
        return self._nodes.get(digest) or await self._blobs.blob(digest)


async def _load(blobs: Blobs | _Staged, digest: str | None, place: str) -> _Node:
    if digest is None:
        return _Node()
    await asyncio.sleep(0)  # a local store never suspends, and a large tree has many nodes
    try:
        node = _decode(await blobs.blob(digest) or b"")
    except (msgspec.DecodeError, UnicodeError):
        node = None
    if node is None or not _belongs(node, place):
        raise BadRecord(
            f"Part {digest[:12]!r} of a record of the workspace is missing from the store or "
            "damaged. Run `redea doctor`, or choose another event."
        )
    return node


def _belongs(node: _Node, place: str) -> bool:
    if node.children:
        return not node.entries and len(place) < _FOLDER_DIGITS + 32
    for path, version in node.entries.items():
        check(path, version)
    placed = all(_key(path).startswith(place) for path in node.entries)
    return placed and bool(node.entries or not place)


async def _walk(blobs: Blobs | _Staged, node: _Node, place: str) -> AsyncIterator[_Node]:
    pending = [(child.digest, place + digit) for digit, child in node.children.items()]
    yield node
    while pending:
        digest, place = pending.pop()
        yield (node := await _load(blobs, digest, place))
        pending += ((child.digest, place + digit) for digit, child in node.children.items())


async def _entries(blobs: Blobs | _Staged, top: _Node, place: str) -> Tree:
    tree: Tree = {}
    async for node in _walk(blobs, top, place):
        tree.update(node.entries)
    return tree


def _below(node: _Node, digit: str) -> str | None:
    return node.children[digit].digest if digit in node.children else None


def _count(node: _Node) -> int:
    return len(node.entries) + sum(child.count for child in node.children.values())


def _grouped(entries: Mapping[str, V], depth: int) -> dict[str, dict[str, V]]:
    groups: dict[str, dict[str, V]] = {}
    for path, value in entries.items():
        key = _folder_key(split(path)[0]) if depth < _FOLDER_DIGITS else _key(path)
        groups.setdefault(key[depth], {})[path] = value
    return groups


def _key(path: str) -> str:
    return _folder_key(split(path)[0]) + digest_of(path.encode())


@functools.lru_cache(maxsize=256)
def _folder_key(folder: str) -> str:
    return digest_of(folder.encode())[:_FOLDER_DIGITS]
