import subprocess
from random import Random

import pytest

from redea.session.changes import Change, Version
from redea.workspace.merge import merge
from redea.workspace.restore import apply
from tests.support.trees import fill, picture, shell

START = r"mkdir d; seq 9 > a; seq 3 > d/b; printf '\0' > bin; ln -s a link"


@pytest.fixture
def both(root, blobs, record, tmp_path):
    async def run(parent, child):
        shell(root, START)
        shell(tmp_path, f"cp -a root parent; cd parent; {parent}")
        recorder, before = await record(), picture(tmp_path / "parent")
        shell(root, child)
        merged = await merge((await recorder.look()).changes, str(tmp_path / "parent"), blobs)
        assert picture(tmp_path / "parent") == before
        return merged

    return run


@pytest.mark.parametrize(
    ("parent", "child", "result"),
    [
        ("sed -i 1d a", "echo 10 >> a", None),
        ("chmod +x a", "echo 10 >> a", None),
        ("echo 1 >> bin", "chmod +x bin", None),
        ("mkdir n; touch n/x", "mkdir -p n; touch n/y", None),
        ("rm -f a; echo 1 > n", "rm -f a; echo 1 > n", None),
        ("true", "rm -r d link; echo 1 > d; mkdir link", None),
        ("sed -i s/2/x/ a", "sed -i 's/2/x/; s/8/y/' a", None),
        ("touch d/new", "rm -r d", "touch d/new; rm d/b"),
        ("rm -r d", "touch d/new", "touch d/new; rm d/b"),
    ],
)
async def test_both_sides_work_is_kept(parent, child, result, both, blobs, tmp_path):
    merged = await both(parent, child)
    assert not merged.conflicts
    await apply(str(tmp_path / "parent"), merged.changes, blobs)
    shell(tmp_path, f"mkdir wanted; cd wanted; {START}; {result or f'{parent}; {child}'}")
    assert picture(tmp_path / "parent") == picture(tmp_path / "wanted")


@pytest.mark.parametrize(
    ("parent", "child", "path", "words", "written"),
    [
        ("rm a", "echo >> a", "a", "deleted here, and changed in the copy", "a~theirs"),
        ("echo >> a", "rm a", "a", "changed here, and deleted in the copy", None),
        ("echo 1 > n", "echo 2 > n", "n", "1 place", "n"),
        ("echo 1 >> bin", "echo 2 >> bin", "bin", "binary", "bin~theirs"),
        ("ln -sf x link", "ln -sf y link", "link", "changed here", "link~theirs"),
        ("mkdir n", "touch n", "n", "made a folder", "n~theirs"),
        ("touch d/mine", "rm -r d; touch d", "d", "in the way", "d/b"),
        ("rm -r d; ln -s .. d", "touch d/new", "d/new", "in the way", None),
    ],
)
async def test_a_conflict_holds_nothing_else_back(parent, child, path, words, written, both):
    merged = await both(parent, f"touch harmless; {child}")
    [(found, why)] = (merged.conflicts | merged.left).items()
    assert found == path and words in why
    assert {change.path for change in merged.changes} == {"harmless", written} - {None}


async def test_markers_end_as_the_lines_do(both, blobs, tmp_path):
    merged = await both(r"printf 'x\r\nmine' > n", r"printf 'x\r\nits\r\n' > n")
    await apply(str(tmp_path / "parent"), merged.changes, blobs)
    marked = b"x\r\n<<<<<<< yours\r\nmine\r\n=======\r\nits\r\n>>>>>>> theirs\r\n"
    assert (tmp_path / "parent/n").read_bytes() == marked


async def test_what_was_not_kept_is_skipped(root, blobs):
    huge = Change("huge", None, Version("file", "0" * 64, 0o644, kept=False))
    merged = await merge([huge, small := Change("a", None, blobs.add(b""))], str(root), blobs)
    assert merged.changes == [small] and list(merged.left) == ["huge"]


async def test_text_merges_as_in_git(root, blobs):
    random, clean = Random(0), 0
    for _ in range(100):
        base = [b"%d\r\n" % n for n in range(25)]
        sides = {"base": base, "ours": list(base), "theirs": list(base)}
        for step, name in enumerate(["ours", "theirs"] * 2):
            at, new = random.randrange(25), [b"new %d %d\n" % (step, n) for n in range(2)]
            sides[name][at : at + random.randrange(3)] = new[: random.randrange(3)]
        texts = {name: b"".join(lines) for name, lines in sides.items()}
        fill(root, texts)
        change = Change("ours", blobs.add(texts["base"]), blobs.add(texts["theirs"]))
        merged = await merge([change], str(root), blobs)
        command = ["git", "merge-file", "-p", "ours", "base", "theirs"]
        git = subprocess.run(command, cwd=root, capture_output=True)
        assert bool(merged.conflicts) == bool(git.returncode)
        if not merged.conflicts:
            await apply(str(root), merged.changes, blobs)
            assert (root / "ours").read_bytes() == git.stdout
            clean += 1
    assert 20 < clean < 90
