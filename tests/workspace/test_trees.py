import json
from random import Random

import pytest

from redea.session.changes import Change, Version
from redea.workspace.contract import BadRecord
from redea.workspace.manifests import amend, differences, load_tree, lookup, reachable
from redea.workspace.restore import apply, checkout
from tests.support.trees import save_tree

HOSTILE = [
    "../x",
    "/x",
    "a//b",
    "",
    "a/./b",
    "a/.Git/x",
    ".g\u200cit",
    "a\0",
    "a\0002f",
    "\0c3\0a9",
]


@pytest.mark.parametrize("seed", range(15))
async def test_amending_gives_the_manifest_of_the_amended_tree(seed, blobs):
    random, tree = Random(seed), {}
    manifest = await save_tree(blobs, tree)
    for _ in range(8):
        old, folder = dict(tree), random.choice(["", "a/", "a/b/"])
        for _ in range(random.choice([1, 30, 300])):
            tree[f"{folder}{random.randrange(200)}"] = blobs.add(random.randbytes(1))
        for path in random.sample(sorted(tree), int(len(tree) * random.choice([0, 0.1, 0.7, 1]))):
            del tree[path]
        changes = [Change(path, old.get(path), tree.get(path)) for path in sorted(old | tree)]
        changes = [change for change in changes if change.before != change.after]
        amended = await amend(blobs, manifest, changes)
        assert await load_tree(blobs, amended) == tree
        assert await differences(blobs, manifest, amended) == changes
        assert amended == await save_tree(blobs, tree)
        manifest = amended
        assert await lookup(blobs, manifest, "a/7") == tree.get("a/7")


@pytest.mark.parametrize("folders", [1, 500])
async def test_cost_follows_the_difference(folders, blobs):
    version = blobs.add(b"1")
    manifest = await save_tree(blobs, {f"{n % folders}/{n}": version for n in range(5000)})
    assert await reachable(blobs, manifest) == blobs.held.keys()
    change, held = Change("0/0", version, blobs.add(b"2")), set(blobs.held)
    blobs.reads = 0
    assert await differences(blobs, manifest, await amend(blobs, manifest, [change])) == [change]
    assert blobs.reads < 30
    assert sum(len(blobs.held[digest]) for digest in blobs.held.keys() - held) < 12_000


@pytest.mark.parametrize("path", HOSTILE)
async def test_a_hostile_path_is_refused_everywhere(path, root, blobs):
    version = blobs.add(b"x")
    with pytest.raises(BadRecord):
        await load_tree(blobs, await save_tree(blobs, {path: version}))
    with pytest.raises(BadRecord):
        await checkout({path: version}, root, blobs)
    with pytest.raises(BadRecord):
        await apply(str(root), [Change(path, None, version)], blobs)


@pytest.mark.parametrize("data", [b"", b"[]", b"\xff", b'{"x":1}', b'{"entries":{"a":["fifo"]}}'])
async def test_a_node_that_is_no_node_is_refused(data, blobs):
    with pytest.raises(BadRecord, match="doctor"):
        await load_tree(blobs, blobs.add(data).digest)


@pytest.mark.parametrize("entries", [{}, {"a": ["folder", "", 0o755]}])
async def test_a_manifest_cannot_multiply_itself(entries, blobs):
    node = blobs.add(json.dumps({"entries": entries}).encode())
    for _ in range(20):
        children = {digit: [node.digest, 1] for digit in "0123456789abcdef"}
        node = blobs.add(json.dumps({"children": children}).encode())
    with pytest.raises(BadRecord):
        await reachable(blobs, node.digest)


async def test_a_forged_tree_writes_nothing(root, blobs):
    file = blobs.add(b"x")
    for tree in (
        {"a": blobs.add(b"..", "link"), "a/x": file},
        {"a": blobs.add(b"x", mode=0o4755)},
        {"a": file, "b": blobs.add(b"\0", "link")},
        {"a": Version("file", "not a digest", 0o644)},
    ):
        with pytest.raises(BadRecord):
            await checkout(tree, root, blobs)
    assert list(root.parent.rglob("*")) == [root]
