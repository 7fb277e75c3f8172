import os
import stat
import subprocess
from random import Random

import pytest

from redea.diff import edits
from redea.session.changes import Change, Version
from redea.workspace.patch import patch
from tests.support.trees import disturb, fill, picture, shell


def as_git_sees(root):
    return {
        path: (stat.S_IFMT(mode), mode & 0o100, data)
        for path, (mode, data) in picture(root).items()
        if data is not None
    }


def git_apply(folder, text, *flags):
    environ = {"PATH": os.environ["PATH"], "GIT_CEILING_DIRECTORIES": str(folder.parent)}
    command = ["git", "apply", "--allow-empty", *flags]
    done = subprocess.run(command, input=text, cwd=folder, env=environ, capture_output=True)
    assert done.returncode == 0, (done.stderr, text)


@pytest.mark.parametrize("seed", range(30))
async def test_git_applies_the_patch_of_any_changes(seed, root, blobs, record, tmp_path):
    random = Random(seed)
    for _ in range(30):
        disturb(root, random)
    shell(tmp_path, "cp -a root copy; find copy -mindepth 1 -type d -empty -delete")
    recorder, changes = await record(), []
    for _ in range(random.choice([2, 20])):
        disturb(root, random)
        changes += (await recorder.look()).changes
    git_apply(tmp_path / "copy", await patch(changes, blobs))
    assert as_git_sees(tmp_path / "copy") == as_git_sees(root)


async def test_a_patch_reads_like_gits_and_can_be_reversed(root, blobs, record):
    fill(root, {"a": "".join(f"{n}\n" for n in range(20)), "old": "same", "bin": b"\0\1"})
    before, recorder = picture(root), await record()
    shell(root, r"sed -i s/^9/nine/ a; chmod +x a; mv old new; printf '\0\2' > bin")
    text = await patch((await recorder.look()).changes, blobs)
    assert text.startswith(
        b"diff --git a/old b/new\nsimilarity index 100%\nrename from old\nrename to new\n"
        b"diff --git a/a b/a\nold mode 100644\nnew mode 100755\n--- a/a\n+++ b/a\n"
        b"@@ -7,7 +7,7 @@\n 6\n 7\n 8\n-9\n+nine\n 10\n 11\n 12\n"
    )
    git_apply(root, text, "--reverse")
    assert picture(root) == before


async def test_what_is_redacted_or_not_kept_is_named(root, blobs):
    far = b"SECRET\n" + b"\n" * 9
    fill(root, {"far": far})
    changes = [
        Change("binary", None, blobs.add(b"\0\xffSECRET")),
        Change("far", blobs.add(far), blobs.add(far + b"more\n")),
        Change("huge", None, Version("file", "0" * 64, 0o644, kept=False)),
        Change("text", None, blobs.add(b"key=SECRET\n")),
    ]
    text = await patch(changes, blobs, lambda text: text.replace("SECRET", "[gone]"))
    assert [line for line in text.splitlines() if line.startswith(b"#")] == [
        b"# Left out, as it was not kept: huge",
        b"# Redacted, so it cannot be applied: binary",
        b"# Redacted, so it cannot be applied: text",
    ]
    with pytest.raises(AssertionError, match="corrupt patch"):
        git_apply(root, text)
    assert [path.name for path in root.iterdir()] == ["far"]
    git_apply(root, await patch(changes[1:3], blobs, lambda text: text.replace("SECRET", "[gone]")))
    assert (root / "far").read_bytes() == far + b"more\n"
    assert b"SECRET" not in text


@pytest.mark.parametrize(("length", "kinds"), [(0, 1), (5, 2), (40, 3), (40, 50), (20_000, 2)])
def test_edits_turn_the_old_lines_into_the_new(length, kinds):
    random = Random(length)
    for _ in range(300 if length < 100 else 1):
        old, new = (random.choices(range(kinds), k=random.randint(0, length)) for _ in "ab")
        result = list(old)
        for edit in reversed(edits(old, new)):
            result[edit.start : edit.end] = new[edit.new_start : edit.new_end]
        assert result == new


def test_small_edits_among_repeated_lines_stay_small():
    old = [b"a", b"b"] * 5000
    assert len(edits(old, [*old[:10], b"x", *old[10:9000], b"y", *old[9000:]])) == 2
