"""Recording, `search` and git in the sandbox ignore what the user's git ignores."""

import pytest

from tests.support.cli import bash, call, say
from tests.support.repositories import git, new_repository


def by_default(redea):
    return redea.root / "home/.config/git/ignore"


def under_xdg_config_home(redea):
    redea.env["XDG_CONFIG_HOME"] = str(redea.root / "elsewhere")
    redea.write("../home/.config/git/ignore", "shared*\n")  # which git then does not read
    return redea.root / "elsewhere/git/ignore"


def named_globally(redea):
    redea.write("../home/.gitconfig", "[core]\nexcludesFile = ~/rules\n")
    return redea.root / "home/rules"


def named_by_the_repository(redea):
    git(redea.workspace, "config", "core.excludesFile", redea.root / "home/.gitignore-work")
    return redea.root / "home/.gitignore-work"


def in_the_main_work_tree(redea):
    redea.workspace.rename(main := redea.root / "main")
    git(main, "worktree", "add", "-q", redea.workspace)
    return main / ".git/info/exclude"


@pytest.mark.parametrize(
    "place",
    [
        by_default,
        under_xdg_config_home,
        named_globally,
        named_by_the_repository,
        in_the_main_work_tree,
    ],
)
def test_all_agree_on_an_ignore_file(redea, place):
    new_repository(redea.workspace)
    redea.write(place(redea), "private*\n")
    make = bash("mkdir sub; echo needle | tee {,sub/}{private,shared}.txt")
    searches = [call("search", pattern="needle"), call("search", glob="*.txt", path="sub")]
    redea.run([make, bash("git add -A"), *searches, say("Done.")])
    staged = git(redea.workspace, "diff", "--cached", "--name-only")
    found = redea.texts()[2:]
    for text in (staged, redea("diff", "s").stdout, *found):
        assert "shared.txt" in text and "private.txt" not in text


def test_neither_a_repositorys_config_nor_a_link_in_it_opens_another_file(redea):
    new_repository(redea.workspace)
    diary = redea.write(redea.root / "home/diary", "Dear diary\n")
    redea.write(".env", "KEY=1\n")
    git(redea.workspace, "config", "core.excludesFile", diary)
    (redea.workspace / "ignore").symlink_to(diary)  # as if the workspace held the user's dotfiles
    redea.write("../home/.gitconfig", f"[core]\nexcludesFile = {redea.workspace}/ignore\n")
    redea.run([bash(f"cat {diary} ~/.git-excludes"), say("Done.")], "--set", "sandbox.hide=.env")
    assert "**/.env" in redea.texts()[0] and "Dear" not in redea.texts()[0]
