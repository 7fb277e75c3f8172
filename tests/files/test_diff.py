import random
import subprocess

import pytest

from redea.diff import unified


@pytest.mark.parametrize("size", [0, 1, 5, 40, 5000])
@pytest.mark.parametrize("grows", [False, True])
def test_git_accepts_a_diff_and_arrives_at_the_new_text(tmp_path, size, grows):
    rng = random.Random(size)
    old = [str(rng.randrange(size)) for _ in range(size)]
    new = [line if at and rng.random() < 0.9 else "changed" for at, line in enumerate(old)]
    if grows or not size:
        new.insert(len(new) // 2, "added")
    (tmp_path / "f").write_text("".join(f"{line}\n" for line in old))
    diff = "\n".join(["--- a/f", "+++ b/f", *unified(old, new, 3), ""])
    subprocess.run(["git", "apply"], input=diff, text=True, cwd=tmp_path, check=True)
    assert (tmp_path / "f").read_text().splitlines() == new
