"""Git never takes a hidden file that it tracks for deleted."""

import pytest

from tests.support.box import run

HIDE = {"sandbox.hide": ["deploy/secrets", "key.pem"]}
TREE = """
git init -q .; mkdir -p deploy/secrets/deep; echo a > a; echo b > deploy/b
for name in key.pem deploy/secrets/one deploy/secrets/deep/two; do echo hush > $name; done
chmod +x deploy/secrets/one; ln -s one deploy/secrets/link
touch -hd '1 hour ago' key.pem deploy/secrets/{one,link,deep/two}
git add -A; git commit -qm first; echo hush > deploy/secrets/untracked
"""
WAYS = [
    "git commit -qam x",
    "git add -A && git commit -qm x",
    "git commit -qm x .",
    "git stash -q && git stash pop -q && git commit -qam x",
    "git reset -q --hard && echo again >> a && git commit -qam x",
]


@pytest.fixture
def shell(shell):
    shell(TREE)
    return shell


async def test_hidden_files_look_unchanged(tier, opener, workspace, shell):
    async with opener(workspace, HIDE) as box:
        assert (await run(box, "git status --short; git diff HEAD"))[0] == ""
        for way in WAYS:
            await run(box, "echo more >> a")
            output, end = await run(box, way)
            if tier == "namespaces":  # without them, git cannot read back the objects that it makes
                assert (output, end.status) == ("", 0), way
            assert shell("git log -1 --format= --name-status --diff-filter=DM") in ("M\ta\n", "")
        assert "hush" not in (await run(box, "cat key.pem deploy/secrets/{one,link,untracked}"))[0]
    assert shell("git status --short deploy key.pem") == "?? deploy/secrets/untracked\n"


@pytest.mark.parametrize("name", ["key.pem", "deploy/secrets/one"])
async def test_one_that_the_user_changed_stops_git_with_a_hint(name, opener, workspace, shell):
    shell(f"echo changed >> {name}")
    async with opener(workspace, HIDE) as box:
        for way in WAYS[:4]:
            output, end = await run(box, f"echo more >> a; {way}")
            assert end.status
            assert "name the files" in await box.explain(output), output
        assert (await run(box, "git commit -qm x a"))[1].status == 0
    assert shell("git log -1 --format= --name-status") == "M\ta\n"
    assert (workspace / name).read_text() == "hush\nchanged\n"


@pytest.mark.parametrize("settings", [{}, {"sandbox.hide": [".env"]}])
async def test_git_keeps_the_users_rules(tier, opener, workspace, environ, home, shell, settings):
    environ["XDG_CONFIG_HOME"] = str(home / "xdg")
    shell("git init -q; touch .env private; mkdir -p ~/xdg/git")
    (home / "xdg/git/ignore").write_text("private\n")
    (home / "xdg/git/attributes").write_text("* mine\n")
    async with opener(workspace, settings) as box:
        output, _ = await run(box, "git check-ignore private; git check-attr mine a")
    assert output == "private\na: mine: set\n"
