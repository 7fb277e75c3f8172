"""Stores trees of files as manifests, which are blobs that share their structure.

A manifest is a trie, and is named by the digest of its top node. A path's key is a hash of its
folder followed by a hash of the whole path, so that neighbours stay together. Each level consumes
one hex digit, and a node's `prefix` is the digits that lead to it. Equal trees have equal
manifests, and a change rewrites a few small nodes, even in a huge folder.

A node is checked against its prefix when it is read, so a forged manifest can neither name a path
outside the root nor repeat a node to expand without bound.
"""

import asyncio
import functools
import re
from collections.abc import AsyncIterator, Collection, Iterable, Mapping
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from redea.session.changes import Change, Version, digest_of
from redea.workspace.contract import BadRecord, BlobReader, Blobs, Tree, has_bytes
from redea.workspace.disk import LINK_MODE
from redea.workspace.paths import checked_path, split

V = TypeVar("V")

_MAX_LEAF_ENTRIES = 64
# Above this depth every node branches. The subtrees at it are buckets, built one at a time.
_BUCKET_DEPTH = 2
_FOLDER_DIGITS = 5  # how much of a key comes from the folder
_DIGEST = re.compile("[0-9a-f]{64}")


class NodeRef(Struct, frozen=True, array_like=True):
    """A node's digest, and the number of paths below it."""

    digest: str
    count: Annotated[int, Meta(ge=1)]


class Node(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """A branch, which has `children`, or a leaf, which has `entries`."""

    children: dict[Annotated[str, Meta(pattern=r"\A[0-9a-f]\Z")], NodeRef] = {}
    entries: Tree = {}


_encode = msgspec.json.Encoder(order="deterministic").encode
decode_node = msgspec.json.Decoder(Node).decode


def bucket_of(folder: str) -> str:
    """Return the prefix of the bucket that holds a folder's entries."""
    return _folder_key(folder)[:_BUCKET_DEPTH]


class ManifestBuilder:
    """Builds a manifest without the whole tree in memory. It adds new blobs to `nodes`."""

    def __init__(self, nodes: dict[str, bytes]) -> None:
        self._nodes = nodes
        self._buckets: dict[str, dict[str, NodeRef]] = {}

    def add(self, bucket: str, top: NodeRef) -> None:
        self._buckets.setdefault(bucket[0], {})[bucket[1]] = top

    def finish(self) -> str:
        """Join the buckets that were added, and return the manifest."""
        children = {digit: self.add_node(Node(below)) for digit, below in self._buckets.items()}
        return self.add_node(Node(children)).digest

    def build(self, entries: Tree, depth: int) -> NodeRef:
        """Build the subtree for entries whose keys share their first `depth` digits."""
        if depth >= _BUCKET_DEPTH and len(entries) <= _MAX_LEAF_ENTRIES:
            return self.add_node(Node(entries=entries))
        groups = _grouped(entries, depth)
        return self.add_node(Node({d: self.build(group, depth + 1) for d, group in groups.items()}))

    def add_node(self, node: Node) -> NodeRef:
        data = _encode(node)
        self._nodes[digest := digest_of(data)] = data
        return NodeRef(digest, _count(node))


def build_bucket(entries: Tree, nodes: dict[str, bytes]) -> NodeRef | None:
    """Build one bucket from all its entries, adding its blobs to `nodes`."""
    return ManifestBuilder(nodes).build(entries, _BUCKET_DEPTH) if entries else None


async def load_tree(blobs: BlobReader, manifest: str) -> Tree:
    return await _entries(blobs, await _load(blobs, manifest, ""), "")


async def reachable(blobs: BlobReader, manifest: str) -> set[str]:
    """Return every blob that an archived manifest needs: its nodes, and the contents kept."""
    found = {manifest}
    async for node in _walk(blobs, await _load(blobs, manifest, ""), ""):
        if any(version.kind == "tracked" for version in node.entries.values()):
            raise BadRecord("The record refers to git's objects on another machine.")
        found.update(child.digest for child in node.children.values())
        found.update(version.digest for version in node.entries.values() if has_bytes(version))
    return found


async def differences(blobs: Blobs, old_manifest: str, new_manifest: str) -> list[Change]:
    """Return the changes that lead from one manifest to another, sorted by path.

    A file that only one of them ignores is among them, with equal versions.
    """
    changes: list[Change] = []

    async def compare(old: str | None, new: str | None, prefix: str) -> None:
        if old == new:
            return
        left, right = await _load(blobs, old, prefix), await _load(blobs, new, prefix)
        if left.children and right.children:
            for digit in left.children.keys() | right.children.keys():
                await compare(
                    _child_digest(left, digit), _child_digest(right, digit), prefix + digit
                )
            return
        before, after = await _entries(blobs, left, prefix), await _entries(blobs, right, prefix)
        pairs = (Change(path, before.get(path), after.get(path)) for path in before | after)
        changes.extend(c for c in pairs if _encode(c.before) != _encode(c.after))

    await compare(old_manifest, new_manifest, "")
    return sorted(changes, key=lambda change: change.path)


async def amend(blobs: Blobs, manifest: str, changes: Iterable[Change]) -> str:
    """Store and return a manifest with each change's `after` in place. `before` is ignored."""
    staged = StagedBlobs(blobs)
    builder = ManifestBuilder(staged.new)

    async def rewrite(
        digest: str | None, prefix: str, edits: Mapping[str, Version | None]
    ) -> NodeRef:
        node = await _load(blobs, digest, prefix)
        if not node.children:
            entries = {path: new for path, new in {**node.entries, **edits}.items() if new}
            return builder.build(entries, len(prefix))
        for digit, group in _grouped(edits, len(prefix)).items():
            node.children[digit] = await rewrite(_child_digest(node, digit), prefix + digit, group)
            if not node.children[digit].count:
                del node.children[digit]
        if len(prefix) >= _BUCKET_DEPTH and _count(node) <= _MAX_LEAF_ENTRIES:
            node = Node(entries=await _entries(staged, node, prefix))
        return builder.add_node(node)

    edits = {change.path: change.after for change in changes}
    for path, version in edits.items():
        check(path, version)
    top = await rewrite(manifest, "", edits)
    await put_missing(blobs, staged.new)
    return top.digest


async def lookup(blobs: Blobs, manifest: str, path: str) -> Version | None:
    node, prefix = await _load(blobs, manifest, ""), ""
    for digit in _key(path):
        if not node.children:
            break
        node = await _load(blobs, _child_digest(node, digit), prefix := prefix + digit)
    return node.entries.get(path)


async def put_missing(blobs: Blobs, contents: Mapping[str, bytes]) -> None:
    """Store those of the blobs that the store does not have yet."""
    if contents and (missing := await blobs.missing(contents)):
        await blobs.put({digest: contents[digest] for digest in missing})


def check(path: str, version: Version | None) -> str:
    """Return the decoded path. Raises BadRecord unless the recorder could have made this entry."""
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


class StagedBlobs:
    """Implements `Blobs` on top of a store, but keeps what is `put` in memory."""

    def __init__(self, store: Blobs) -> None:
        self._store = store
        self.new: dict[str, bytes] = {}

    async def blob(self, digest: str) -> bytes | None:
        return self.new[digest] if digest in self.new else await self._store.blob(digest)

    async def missing(self, digests: Collection[str]) -> set[str]:
        return await self._store.missing(set(digests) - self.new.keys())

    async def put(self, blobs: Mapping[str, bytes]) -> None:
        self.new.update(blobs)


async def _load(blobs: BlobReader, digest: str | None, prefix: str) -> Node:
    """Read and check the node at a prefix. No digest gives an empty node."""
    if digest is None:
        return Node()
    await asyncio.sleep(0)  # a local store never suspends, and a large tree has many nodes
    try:
        node = decode_node(await blobs.blob(digest) or b"")
    except (msgspec.DecodeError, UnicodeError):
        node = None
    if node is None or not _is_valid_at(node, prefix):
        raise BadRecord(
            f"Part {digest[:12]!r} of a record of the workspace is missing from the store or "
            "damaged. Run `redea doctor`, or choose another event."
        )
    return node


def _is_valid_at(node: Node, prefix: str) -> bool:
    if node.children:
        return not node.entries and len(prefix) < _FOLDER_DIGITS + 32
    for path, version in node.entries.items():
        check(path, version)
    placed = all(_key(path).startswith(prefix) for path in node.entries)
    return placed and bool(node.entries or not prefix)


async def _walk(blobs: BlobReader, node: Node, prefix: str) -> AsyncIterator[Node]:
    pending = [(child.digest, prefix + digit) for digit, child in node.children.items()]
    yield node
    while pending:
        digest, prefix = pending.pop()
        yield (node := await _load(blobs, digest, prefix))
        pending += ((child.digest, prefix + digit) for digit, child in node.children.items())


async def _entries(blobs: BlobReader, top: Node, prefix: str) -> Tree:
    tree: Tree = {}
    async for node in _walk(blobs, top, prefix):
        tree.update(node.entries)
    return tree


def _child_digest(node: Node, digit: str) -> str | None:
    return node.children[digit].digest if digit in node.children else None


def _count(node: Node) -> int:
    return len(node.entries) + sum(child.count for child in node.children.values())


def _grouped(entries: Mapping[str, V], depth: int) -> dict[str, dict[str, V]]:
    """Group entries by the digit of their key at `depth`."""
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
