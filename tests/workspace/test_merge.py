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
    ("parent", "child", "path", "words"),
    [
        ("rm a", "echo >> a", "a", "You deleted it, and the subagent changed the file"),
        ("echo >> a", "rm a", "a", "You changed the file, and the subagent deleted it"),
        ("echo 1 > n", "echo 2 > n", "n", "one place"),
        ("echo 1 >> bin", "echo 2 >> bin", "bin", "binary"),
        ("ln -sf x link", "ln -sf y link", "link", "changed the link"),
        ("mkdir n", "touch n", "n", "created a folder"),
        ("touch d/mine", "rm -r d; touch d", "d", "in the way"),
        ("rm -r d; ln -s .. d", "touch d/new", "d/new", "in the way"),
    ],
)
async def test_a_conflict_holds_everything_back(parent, child, path, words, both):
    merged = await both(parent, f"touch harmless; {child}")
    [conflict] = merged.conflicts
    assert conflict.path == path and words in conflict.reason
    assert not merged.changes


async def test_a_conflict_shows_the_lines(both):
    [conflict] = (await both("sed -i '1d; s/5/mine/' a", "sed -i s/5/its/ a")).conflicts
    assert conflict.detail == (
        "<<<<<<< yours, from line 4\nmine\n||||||| when the subagent started\n5\n"
        "=======\nits\n>>>>>>> the subagent's\n"
    )


async def test_what_was_not_kept_is_skipped(root, blobs):
    huge = Change("huge", None, Version("file", "0" * 64, 0o644, kept=False))
    merged = await merge([huge, small := Change("a", None, blobs.add(b""))], str(root), blobs)
    assert merged.changes == (small,)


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
