"""Search gives the same results with ripgrep and without."""

import asyncio
import random
import shutil
import subprocess

import pytest

from redea.sandbox.contract import FileError, SearchQuery
from redea.settings.declare import Settings
from redea.workspace.contract import without_ignored
from redea.workspace.held import HeldFiles
from redea.workspace.manifests import load_tree
from redea.workspace.recording.recorder import Recorder
from tests.support.box import run
from tests.support.repositories import git, new_repository
from tests.support.trees import MemoryBlobs, git_ignores

TREE = {
    ".gitignore": "*.log\n!keep.log\n/build/\ndocs/**/draft*\n\\#odd\n",
    ".ignore": "generated.py\n",
    ".git/config": "needle",
    ".github/ci.yml": "needle: yes\n",
    "a.py": "one\nneedle two\nthree Needle\n",
    "a/z.py": "needle",
    "a-b.txt": "needle\r\nlast needle\r\n",
    "app.log": "needle",
    "keep.log": "needle",
    "#odd": "needle",
    "binary": b"needle\n\0",
    "build/out": "needle",
    "docs/x/y/draft1": "needle",
    "generated.py": "needle",
    "latin.txt": b"caf\xe9 needle\n",
    "bom.txt": "\ufeffneedle é\n",
    "wide.txt": "needle é\n".encode("utf-16"),
    "src/build/in.ts": "needle",
    "src/.gitignore": "!debug.log\r\nlocal\r\n",
    "src/debug.log": "needle",
    "src/local": "needle",
    "src/trace.log": "needle",
    "vendor/.git/HEAD": "",
    "vendor/own.log": "needle",
}
FOUND = (
    ".github/ci.yml a-b.txt a.py a/z.py bom.txt keep.log latin.txt src/build/in.ts src/debug.log"
)
FOUND += " vendor/own.log wide.txt"


def plant(root, tree):
    for name, content in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


@pytest.fixture(params=["own", pytest.param("ripgrep", marks=pytest.mark.system)])
async def find(request, opener, workspace, environ, tmp_path):
    (tmp_path / "bin").mkdir()
    environ["PATH"] = str(tmp_path / "bin")
    if request.param == "ripgrep":
        (tmp_path / "bin/rg").symlink_to(shutil.which("rg"))
    async with opener(workspace, {"sandbox.backend": "none"}) as box:
        assert ("rg" in (await box.probe()).programs) == (request.param == "ripgrep")

        async def search(pattern="", path="", **options):
            found = await box.search(SearchQuery(str(workspace / path), pattern, **options))
            hits = [(hit.path[len(str(workspace)) + 1 :], hit.line, hit.text) for hit in found.hits]
            return hits + ["more"] * found.more

        yield search


def names(hits):
    return " ".join(dict.fromkeys(hit[0] for hit in hits))


async def test_which_files_are_searched(find, workspace):
    plant(workspace, TREE)
    (workspace / "link.py").symlink_to("a.py")
    (workspace / "a/up").symlink_to("..")
    assert names(await find("needle")) == FOUND
    assert names(await find("needle", "src")) == "src/build/in.ts src/debug.log"
    assert names(await find("needle", "build")) == "build/out"
    assert names(await find("needle", "app.log")) == "app.log"
    assert names(await find(glob="*.py")) == "a.py a/z.py"
    assert names(await find(glob="/*.{py,log}")) == "a.py keep.log"
    assert names(await find("needle", glob="src/**")) == "src/build/in.ts src/debug.log"
    assert names(await find(glob="./a/?.[o-q]y")) == "a/z.py"
    assert names(await find(glob="!*.*")) == "binary"
    shutil.rmtree(workspace / ".git")
    assert names(await find("needle")) == FOUND


async def test_a_linked_work_tree_has_the_ignore_files_of_git(find, workspace, home):
    git(new_repository(home / "main"), "worktree", "add", "-q", workspace)
    plant(home, {"main/.git/info/exclude": "b\n!c", ".config/git/ignore": "c\nd\ne"})
    plant(workspace, {".gitignore": "!e"} | dict.fromkeys("abcde", "needle"))
    assert names(await find("needle")) == "a c e"


async def test_what_patterns_mean(find, workspace):
    plant(workspace, TREE)
    assert await find("(?i)needle", "a.py") == [
        ("a.py", 2, "needle two"),
        ("a.py", 3, "three Needle"),
    ]
    assert await find("t needle$") == [("a-b.txt", 2, "last needle")]
    assert await find("^needle é") == [("bom.txt", 1, "needle é"), ("wide.txt", 1, "needle é")]
    assert await find("caf. n") == [("latin.txt", 1, "café needle")]
    assert names(await find(r"(?<=three )N")) == names(await find(r"\Athree")) == "a.py"
    assert names(await find(r"[[:upper:]]eed")) == names(await find(r"e{,9} two")) == "a.py"
    assert await find(r"one\nneedle") == await find(r"one\s+needle") == await find("--help") == []
    assert await find("needle", limit=1) == [(".github/ci.yml", 1, "needle: yes"), "more"]
    assert "more" not in await find("needle", "a-b.txt", limit=2)


async def test_lines_are_counted_through_large_files(find, workspace):
    plant(workspace, {"big": "filler\r\n" * 400_000 + "x" * 3_000_000 + "needle\nneedle"})
    assert await find("needle") == [
        ("big", 400_001, "x" * 34_000 + "needle"),
        ("big", 400_002, "needle"),
    ]


async def test_bad_queries_are_clear_errors(find, workspace):
    with pytest.raises(FileError, match="pattern is not valid: missing"):
        await find("call(")
    with pytest.raises(FileError, match="glob is not valid"):
        await find(glob="{a,b")
    with pytest.raises(FileError, match="No such file"):
        await find("x", "absent")


async def test_a_catastrophic_pattern_holds_up_nothing(opener, workspace):
    plant(workspace, {"a": "a" * 60 + "!\na"})
    async with opener(workspace) as box:
        query = SearchQuery(str(workspace), "^(a+)+$")
        abandoned, search = (asyncio.create_task(box.search(query)) for _ in range(2))
        assert (await run(box, "echo alive"))[0] == "alive\n"
        abandoned.cancel()
        assert not search.done()
        with pytest.raises(FileError, match="backtracks"):
            await search


async def test_search_works_on_every_backend(box, workspace):
    plant(workspace, TREE)
    found = await box.search(SearchQuery(str(workspace), "needle"))
    assert {hit.path for hit in found.hits} == {f"{workspace}/{name}" for name in FOUND.split()}


async def test_ignore_files_mean_what_they_mean_to_git(find, workspace, environ):
    dice = random.Random(7)
    parts = ["a", "b", "ab", "*", "**", "a*", "?", "*.x", "[ab]", "[!a]*", "c.x"]

    def rule():
        body = "/".join(dice.choices(parts, k=dice.randint(1, 3)))
        return dice.choice(["", "", "!", "/"]) + body + dice.choice(["", "", "/"])

    folders = ["", "a/", "b/", "a/b/", "ab/a/"]
    for case in range(60):
        files = {f"{folder}{name}": "x" for folder in folders for name in ("c.x", "ba", "d")}
        rules = {f"{f}.gitignore": "\n".join(rule() for _ in range(3)) for f in folders[:2]}
        plant(workspace / str(case), {**files, **rules})
    git = [shutil.which("git"), "-C", workspace]
    subprocess.run([*git, "init", "-q"], check=True, env=environ)
    listed = subprocess.check_output([*git, "ls-files", "-o", "--exclude-standard"], env=environ)
    assert names(await find(limit=9999)).split() == listed.decode().split()
    assert names(await find(".", limit=9999)).split() == listed.decode().split()


@pytest.mark.parametrize(
    "rules",
    ["*.{log,tmp}", "f[[:digit:]].txt", "f*\n!f[[:digit:]].txt", "x.log\t", "f[", "d[!a]e", "caf?"],
)
async def test_search_and_recording_ignore_what_git_ignores(rules, find, workspace, tmp_path):
    tree = ["x.log", "x.{log,tmp}", "f1.txt", "fd].txt", "f[", "d/e", "dxe", "café", "cafe"]
    paths = [".gitignore", *tree]
    plant(workspace / "sub", {**dict.fromkeys(tree, "x"), ".gitignore": rules})
    expected = sorted(f"sub/{path}" for path in set(paths) - git_ignores(workspace / "sub", paths))
    shutil.move(workspace / "sub/.git", workspace)
    assert names(await find(".")).split() == expected
    blobs = MemoryBlobs()
    recorder = Recorder(
        str(workspace),
        blobs,
        tmp_path / "stat",
        Settings(),
        held=HeldFiles(tmp_path / "held"),
        private=[],
    )
    recorded = without_ignored(await load_tree(blobs, await recorder.baseline()))
    await recorder.close()
    assert sorted(path for path in recorded if recorded[path].kind == "file") == expected


async def test_a_file_in_an_old_encoding_is_searched_as_it_is_read(find, workspace):
    russian = "# coding: koi8-r\nщи\n".encode("koi8-r")
    tree = {
        "menu": "café 3 €\n".encode("cp1252"),
        "ru.py": russian,
        "torn": "café".encode() + b"\xff",
    }
    plant(workspace, tree)
    both = [("menu", 1, "café 3 €"), ("torn", 1, "café\ufffd")]
    assert await find("café") == await find(r"caf\w") == both
    assert await find("щи") == [("ru.py", 2, "щи")]


async def test_options_mean_the_same_with_ripgrep_and_across_blocks(find, workspace):
    filler = "filler\n" * ((1 << 20) // 7)  # the next line is the first of the second block
    plant(workspace, {"big": f"{filler}É Needle\nafter\n", "other": "é NEEDLE"})
    assert names(await find("é needle", ignore_case=True, files_only=True)) == "big other"
    lines = [hit[1:] for hit in await find("Needle", context=1)]
    assert lines == [(149_796, "filler"), (149_797, "É Needle"), (149_798, "after")]
    assert [hit[1] for hit in await find(r"r\nÉ", multiline=True)] == [149_796, 149_797]
