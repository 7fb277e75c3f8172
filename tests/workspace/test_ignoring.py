import os
import subprocess
from random import Random

import pytest

from redea.session.changes import Change
from redea.workspace.contract import Threat
from redea.workspace.manifests import amend, load_tree
from redea.workspace.recording import omissions
from redea.workspace.restore import apply
from tests.support.trees import fill, picture, shell, undone

pytestmark = pytest.mark.usefixtures("either_way")

PIECES = ["a", "b", "ab", "*", "*", "**", "?", "/", "/", "[a-b]", "[!a]", "[[:digit:]]", "\\*", " "]


def paths(changes):
    return [change.path for change in changes]


async def recorded(blobs, recorder):
    tree = await load_tree(blobs, await recorder.baseline())
    return sorted(
        path for path, version in tree.items() if version.kind != "folder" and not version.ignored
    )


@pytest.mark.parametrize("seed", range(20))
async def test_the_rules_are_gits(seed, root, blobs, record):
    random = Random(seed)
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/ab/a/"]
    fill(root, {folder + name: "" for folder in folders for name in ("ba", "1", "*", "a ", "aab")})
    shell(root, "git init -q")
    for place in (".gitignore", "a/.gitignore", ".git/info/exclude"):
        globs = ["".join(random.choices(PIECES, k=random.randint(1, 4))) for _ in range(6)]
        globs = [glob for glob in globs if glob.strip("*/ ") and "a**" not in glob]
        lines = [random.choice(["", "", "!"]) + glob for glob in globs if "b**" not in glob]
        fill(root, {place: random.choice(["\n", "\r\n"]).join(lines)})
    command = ["git", "-c", "core.excludesFile=", "ls-files", "-oz", "--exclude-standard"]
    listed = subprocess.check_output(command, cwd=root, text=True).split("\0")[:-1]
    assert await recorded(blobs, await record()) == sorted(listed)


async def test_hostile_patterns_end(root, blobs, record):
    rules = ["*a" * 40 + "b", "**/a/" * 30 + "b", "[", "[z-a]", "\\", "[[:x:]]", "(?P<"]
    fill(root, {".gitignore": "\n".join(rules), "a" * 200: "", "a/" * 60 + "c": ""})
    assert len(await recorded(blobs, await record())) == 3


@pytest.mark.parametrize(
    ("rules", "expected"), [("*.log\n/root/b", ["a"]), ("*", ["a", "b", "c.log"])]
)
async def test_a_repository_above_counts_unless_it_disowns_the_root(
    rules, expected, root, blobs, record
):
    fill(root.parent, {".git/HEAD": "", ".gitignore": rules})
    shell(root, "touch a b c.log")
    assert await recorded(blobs, await record()) == expected


async def test_ignored_changes_are_marked_and_come_back(root, blobs, record):
    fill(root, {".gitignore": "build/\n*.log", "build/x/a": "1", "old.log": "1", "same.log": "1"})
    before, recorder = picture(root), await record()
    shell(root, "echo 2 > build/x/a; rm old.log; echo 2 | tee new.log new")
    noticed = await recorder.look()
    assert paths(c for c in noticed.changes if c.ignored) == ["build/x/a", "new.log", "old.log"]
    await apply(str(root), undone(noticed.changes), blobs)
    assert picture(root) == before and not noticed.ignored


async def test_what_a_tool_can_rebuild_is_named_but_not_kept(root, blobs, record):
    fill(root, {".gitignore": "node_modules\nenv\ntarget\n*.pyc\ndeep", "a.pyc": "no"})
    fill(root, {"env/pyvenv.cfg": "no", "target/CACHEDIR.TAG": "no", "node_modules/a": "no"})
    fill(root, {".venv/.gitignore": "*", ".venv/pyvenv.cfg": "no", "deep/node_modules/a": "no"})
    recorder = await record()
    shell(root, "rm -r a.pyc env target; echo 2 > node_modules/b")
    noticed = await recorder.look()
    assert noticed.ignored == ("a.pyc", "env", "node_modules", "target")
    assert not noticed.changes and b"no" not in blobs.held.values()
    assert not (await recorder.look()).ignored


async def test_a_crowded_folder_costs_its_neighbours_nothing(root, blobs, record, monkeypatch):
    monkeypatch.setattr(omissions, "MAX_NAMES", 100)
    fill(root, {".gitignore": "data", "data/notes/a": "1", "data/db": "1"})
    fill(root, {f"data/images/{n}": "" for n in range(101)})
    recorder = await record(max_files=10)
    threats = [Threat("removes", f"{root}/data")]
    assert await recorder.protect(threats) == ["data/images"]
    assert await recorder.protect([Threat("cleans", str(root))]) == []
    shell(root, "rm -r data")
    noticed = await recorder.look()
    assert paths(noticed.changes) == ["data", "data/db", "data/notes", "data/notes/a"]
    assert noticed.ignored == ("data/images",) and not recorder.has_unprotected_files()


@pytest.mark.parametrize("index", ["--index-version 2", "--index-version 4", "--split-index"])
async def test_a_tracked_file_is_never_ignored(index, root, blobs, record):
    fill(root, {".gitignore": "node_modules\ndist", "dist/a": "1", "dist/b": "1"})
    fill(root, {"node_modules/x/a": "1", "node_modules/x/b": "1", "node_modules/y/a": "1"})
    shell(root, f"git init -q; git add -f dist/a node_modules/x/a; git update-index {index}")
    assert await recorded(blobs, await record()) == [".gitignore", "dist/a", "node_modules/x/a"]


async def test_what_becomes_ignored_is_not_deleted_and_stays_recorded(root, blobs, record):
    fill(root, {"data/a": "1"})
    recorder = await record()
    fill(root, {".gitignore": "data", "data/new": "1"})
    assert paths(c for c in (await recorder.look()).changes if not c.ignored) == [".gitignore"]
    shell(root, "rm -r data")
    gone = [change for change in (await recorder.look()).changes if not change.ignored]
    assert paths(gone) == ["data", "data/a"]
    await apply(str(root), undone(gone), blobs)
    assert paths((await recorder.look()).changes) == ["data", "data/a"]


@pytest.mark.parametrize(
    "script",
    ["rm .gitignore", "echo '!*' >> .gitignore", "mv .env env; mv data kept", "mv pkg renamed"],
)
async def test_what_is_ignored_no_longer_survives_a_rewind(script, root, blobs, record):
    fill(root, {".gitignore": "data\n.env\n/pkg/key", "data/deep/a": "x", ".env": "y"})

    fill(root, {"pkg/key": "z"})
    before, recorder = picture(root), await record()
    shell(root, script)
    noticed = await recorder.look()
    await apply(str(root), undone(noticed.changes), blobs)
    assert picture(root) == before


async def test_a_left_out_folder_that_is_moved_survives_a_rewind(root, blobs, record):
    fill(root, {".gitignore": "node_modules", "node_modules/a": "x"})
    recorder = await record()
    shell(root, "mv node_modules old")
    noticed = await recorder.look()
    assert paths(noticed.adopted) == ["old", "old/a"] and not noticed.changes


async def test_what_was_adopted_has_its_true_before(root, blobs, record):
    fill(root, {".gitignore": "data", "data/a": "1"})
    recorder = await record()
    fill(root, {".gitignore": ""})
    await recorder.look()
    fill(root, {"data/a": "2"})
    [change] = (await recorder.look()).changes
    assert await blobs.blob(change.before.digest) == b"1"


async def test_also_records_an_ignored_path_from_then_on(root, blobs, record):
    fill(root, {".gitignore": "build", "build/deep/a": "1", "build/other": "1"})
    before, recorder = picture(root), await record()
    noticed = await recorder.changes(also=[f"{root}/build/deep/a", "build/new/b"])
    assert not noticed.changes and not noticed.ignored
    assert paths(noticed.adopted) == ["build", "build/deep", "build/deep/a"]
    fill(root, {"build/deep/a": "2", "build/new/b": "2"})
    changes = (await recorder.look()).changes
    assert paths(changes) == ["build/deep/a", "build/new", "build/new/b"]
    await apply(str(root), undone(changes), blobs)
    assert picture(root) == before


async def test_since_tells_changes_from_differences_in_ignoring(root, blobs, record):
    fill(root, {".gitignore": "was\n.env*", "was/a": "1", "will/a": "1", "gone": "1"})
    fill(root, {".env": "1", ".env.same": "1", ".env.unrecorded": "1"})
    first = await record()
    adopted = (await first.look(also=[".env", ".env.same"])).adopted
    # Version 0.1.0 recorded an ignored file only when a tool wrote to it.
    tree = await load_tree(blobs, await first.baseline())
    ignored = [Change(path, version, None) for path, version in tree.items() if version.ignored]
    manifest = await amend(blobs, await first.baseline(), [*ignored, *adopted])
    fill(root, {".gitignore": "will\n.env*", ".env": "2", "new": "1"})
    os.unlink(root / "gone")
    noticed = await (await record()).since(manifest)
    assert paths(noticed.changes) == [".env", ".gitignore", "gone", "new"]
    assert noticed.changes[0].before and noticed.changes[0].after
    assert paths(noticed.adopted) == [".env.unrecorded", "was", "was/a"]
