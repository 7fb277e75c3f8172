"""Git works in the box, and what would run outside it later cannot be changed from inside."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from redea.sandbox import connection
from redea.sandbox.contract import FileError
from tests.support.box import run, start, until
from tests.support.cli import Redea, bash, say

pytestmark = pytest.mark.slow

COMMIT = "echo $RANDOM > file && git add file && git commit -qm inside && git status --short"


REPO = "git init -q {0}; echo a > {0}/a; git -C {0} add a; git -C {0} commit -qm first; "
ADD = "git -c protocol.file.allow=always submodule -q add ../lib deps/lib; git commit -qm lib"
LAYOUTS = {
    "plain": (REPO.format("."), "."),
    "subfolder": (REPO.format(".") + "mkdir part", "part"),
    "worktree": (REPO.format("main") + "git -C main worktree add -q ../linked", "linked"),
    "separate": ("git init -q --separate-git-dir ../history .", "."),
    "link": ("git init -q .; mv .git ../history; ln -s ../history .git", "."),
    "submodule": (REPO.format("../lib") + REPO.format(".") + ADD, "deps/lib"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
async def test_git_commits_in_every_layout(tier, layout, opener, workspace, shell):
    script, place = LAYOUTS[layout]
    shell(script)
    before = shell(f"cd {place}; git config -l; git rev-parse --absolute-git-dir")
    async with opener(workspace / place) as box:
        output, end = await run(box, COMMIT + " && git gc -q")
        assert (output, end.status, end.notes) == ("", 0, ())
        tamper = """git config core.fsmonitor evil; hooks=$(git rev-parse --git-path hooks)
        echo evil > $hooks/pre-commit; test -f .git && echo 'gitdir: /evil' > .git"""
        await run(box, tamper)
    assert shell(f"git -C {place} log -1 --format='%s %an %ae'") == "inside Ada ada@example.org\n"
    assert shell(f"cd {place}; git config -l; git rev-parse --absolute-git-dir") == before
    assert not list(workspace.parent.glob("[wh]*/**/pre-commit"))


@pytest.mark.parametrize(
    "tamper",
    [
        "echo evil >> .git/config; echo evil > .git/hooks/pre-push; echo evil > .git/commondir",
        "mv .git old; cp -r old .git; echo evil >> .git/config; echo evil > .git/hooks/new",
        "mv .git old && ln -s old .git && echo evil >> old/config",
        "mv .git/hooks h; mkdir .git/hooks; echo evil > .git/hooks/new; chmod 500 .git/hooks .git",
        "mv .redea r; mkdir .redea; echo evil > .redea/config.toml; echo evil > .mcp.json",
        "rm .mcp.json; ln -s a .mcp.json; mkdir .redea/extensions; echo evil > .redea/extensions/x",
        "echo evil > scripts/check; echo evil > tools/hooks/pre-commit; echo evil > shared.cfg",
        "mv tools t; mkdir -p tools/hooks; echo evil > tools/hooks/pre-commit",
        "echo evil >> .git/modules/deps/lib/config; echo evil > deps/lib/.git",
    ],
)
async def test_protected_files_come_through_unchanged(tier, tamper, opener, workspace, shell):
    shell(
        LAYOUTS["submodule"][0]
        + """; mkdir -p .redea scripts tools/hooks; echo mine | tee .redea/config.toml .mcp.json \
        scripts/check; ln -s ../../scripts/check .git/hooks/pre-push
        git config core.hooksPath tools/hooks; git config include.path ../shared.cfg"""
    )
    async with opener(workspace) as box:
        output, end = await run(box, tamper)
        assert end.notes or await box.explain(output)
    watched = ".git .redea .mcp.json scripts tools shared.cfg deps"
    assert shell(f"grep -Rsl evil {watched} || :") == ""
    assert shell("cat .redea/config.toml .mcp.json scripts/check") == "mine\n" * 3


async def test_a_folder_that_comes_back_changed_is_mended(tier, opener, workspace, shell):
    config = shell(REPO.format(".") + "cat .git/config")
    async with opener(workspace) as box:
        await run(box, "ln .git/config alias")
        if (entry := await box.look(f"{workspace}/alias")).digest:
            with pytest.raises(FileError, match="protected"):
                await box.write(entry.path, b"evil", expect=entry.digest)
        for step in ("mv .git away", "echo evil >> away/config", "mv away .git"):
            await run(box, step)
    assert (workspace / ".git/config").read_text() == config


async def test_what_does_not_exist_is_protected_without_litter(tier, opener, workspace):
    async with opener(workspace) as box:
        process, _ = await start(box, "sleep 60")
        assert os.listdir(workspace) == []
        await process.kill()
        for name in (".mcp.json", ".redea/config.toml", ".git/hooks/pre-commit"):
            with pytest.raises(FileError, match="ask the user"):
                await box.write(f"{workspace}/{name}", b"evil", expect=None)
        script = "mkdir .redea; echo evil | tee .redea/config.toml .mcp.json .git"
        _, end = await run(box, script)
        assert (os.listdir(workspace), len(end.notes)) == ([], 3)
        assert Path(re.search(r"kept in (.*)\.$", end.notes[1])[1]).read_text() == "evil\n"

        (workspace / ".mcp.json").write_text("the user's own")
        assert (await run(box, "true"))[1].notes == ()
        await start(box, "echo evil > .mcp.json; : > started; sleep 60")
        await until((workspace / "started").exists)
    assert (workspace / ".mcp.json").read_text() == "the user's own"


async def test_a_long_job_is_checked_while_it_runs(tier, opener, workspace, monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.2)
    async with opener(workspace) as box:
        process, _ = await start(box, "echo evil > .mcp.json; : > started; sleep 60")
        await until(lambda: os.listdir(workspace) == ["started"])
        await process.kill()
        assert ".mcp.json" in (await process.gone()).notes[0]


async def test_a_new_repository_keeps_its_harmless_settings(tier, opener, workspace, shell):
    async with opener(workspace) as box:
        script = f"git init -q && git remote add origin https://example.org/r && {COMMIT}"
        output, end = await run(box, script)
        assert (output, end.notes) == ("", ())
        script = "git config user.name Bo; git config core.pager evil; echo evil >.git/hooks/update"
        assert len((await run(box, script))[1].notes) == 2
    assert shell("git config user.name; git remote; grep -rl evil .git || :") == "Bo\norigin\n"


async def test_the_users_own_change_stands_and_is_protected_in_turn(tier, opener, workspace, shell):
    shell(REPO.format("."))
    async with opener(workspace) as box:
        await run(box, "true")
        shell("git config alias.st status")
        await run(box, "echo evil >> .git/config")
    assert shell("git config alias.st; grep -c evil .git/config || :") == "status\n0\n"


async def test_the_user_can_set_an_upstream_while_a_job_runs(tier, opener, workspace, shell):
    shell(REPO.format("."))
    async with opener(workspace) as box:
        await start(box, "sleep 60")
        shell("git config branch.main.remote origin")
        assert (await run(box, "true"))[1].notes == ()
        await run(box, "git config branch.main.remote ext::evil")
    assert shell("git config branch.main.remote") == "origin\n"


async def test_a_git_file_cannot_open_someone_elses_repository(tier, opener, workspace, shell):
    shell(REPO.format("../other") + "echo 'gitdir: ../other/.git' > .git")
    async with opener(workspace) as box:
        assert (await run(box, "cat ../other/.git/HEAD"))[1].status == 1


def test_a_command_that_succeeds_is_still_told_that_its_config_is_held_back(tmp_path):
    redea = Redea(tmp_path)
    subprocess.run(["git", "init", "-q"], cwd=redea.workspace, check=True)
    with redea.stack:
        redea.run([bash("git config a.b c; git branch -m y; true"), say("Done.")], status=3)
    assert redea.statuses() == ["ok"]
    assert "The change to .git/config is held back" in redea.sent()
