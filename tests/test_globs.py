"""The one matcher for ignore files, held to real git."""

import re
from random import Random

import pytest

from redea.globs import is_ignored, parse_ignore_file
from tests.support.trees import fill, git_ignores

PIECES = [
    *("a", "b", "1", "é", ".x", "*", "*", "**", "?", "/", "/", " ", "\t", "#", "!", "\\", "\\*"),
    *("{a,b}", "[ab]", "[!a]", "[a-b]", "[]a]", "[\\]]", "[[:digit:]]", "[[:x:]]", "[é]", "["),
]
NAMES = ["ab", "ba", "1", "é", "aé", "a.x", "*", "a ", "]", "[", "#", "!a", "{a,b}", "a\t"]
PATHS = [folder + name for folder in ("", "a/", "b/a/", "a/b/a/") for name in NAMES]
# Git versions differ on `a**/b`, and no name has the slash that `[a/b]` or `\/` would escape.
UNDEFINED = r"[^/*]\*\*|\[.*/|\\/"


def ours(content, path):
    files, names = [parse_ignore_file(content)], path.split("/")
    folders = ("/".join(names[:depth]) for depth in range(1, len(names)))
    return any(is_ignored(files, one, True) for one in folders) or is_ignored(files, path, False)


@pytest.mark.parametrize("seed", range(5))
def test_an_ignore_file_means_what_it_means_to_git(seed, tmp_path):
    random, cases = Random(seed), {}
    for case in range(40):
        lines = ["".join(random.choices(PIECES, k=random.randint(1, 4))) for _ in range(6)]
        lines = [random.choice(["", "", "!"]) + x for x in lines if not re.search(UNDEFINED, x)]
        cases[case] = random.choice(["\n", "\r\n"]).join(lines).encode()
        fill(tmp_path, {f"{case}/.gitignore": cases[case]})
        (tmp_path / f"{case}/a/b/a").mkdir(parents=True)
        (tmp_path / f"{case}/b/a").mkdir(parents=True)
    ignored = git_ignores(tmp_path, [f"{case}/{path}" for case in cases for path in PATHS])
    for case, content in cases.items():
        expected = [path for path in PATHS if f"{case}/{path}" in ignored]
        assert [path for path in PATHS if ours(content, path)] == expected, content
