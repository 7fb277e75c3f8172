"""Through the command, in both native boxes: what is held back, and what happens meanwhile."""

import json

import pytest

from tests.sandbox.test_authority import DONE, GIT, WAITING, tier, user, with_child
from tests.support.cli import bash, call, say

pytestmark = pytest.mark.slow

__all__ = ["tier"]

HOOK = ".husky/pre-commit"


def asked(redea):
    """The requests that were never withdrawn."""
    withdrawn = {event["request"] for event in redea.events("approval_withdrawn")}
    return [one for one in redea.events("approval_requested") if one["seq"] not in withdrawn]


def exists(redea, path):
    return (redea.workspace / path).exists()


def approve(redea):
    for request in asked(redea):
        redea("approve", "s", "--request", str(request["seq"]))
    return redea("resume", "s")


def test_the_run_goes_on_and_asks_at_its_end(redea):
    install = "mkdir -p .husky/_; echo '*' > .husky/_/.gitignore; echo sh > .husky/_/husky.sh"
    script = [bash(install), bash(": > work"), say("Nearly."), bash(": > more"), say("The report.")]
    said = redea.run(script, "--verify", "test -e more", status=WAITING).stderr
    assert "goes on without it" in redea.texts()[0] and not exists(redea, ".husky/_/husky.sh")
    assert [request["summary"] for request in asked(redea)] == ["change .husky/_/husky.sh"]
    assert said.index("The report.") < said.rindex("+sh") < said.rindex("redea approve s")
    assert approve(redea).stdout.endswith("The report.\n")
    assert redea.read(".husky/_/husky.sh") == "sh\n"
    redea.assert_healthy()


def test_a_later_change_replaces_the_held_one(redea):
    steps = ["echo 1 | tee .envrc .exrc", "echo 2 > .envrc", "echo 2 > .envrc"]
    redea.run([*map(bash, steps), DONE], status=WAITING)
    assert [request["summary"] for request in asked(redea)] == ["change .exrc", "change .envrc"]
    assert "replaces the one held before" in redea.texts()[1]
    approve(redea)
    assert (redea.read(".envrc"), redea.read(".exrc")) == ("2\n", "1\n")


def test_nothing_is_asked_about_a_folder_that_is_gone(redea):
    redea.run([bash("mkdir try; echo x > try/.envrc"), bash("rm -r try"), DONE])
    assert not asked(redea) and "try/.envrc" in redea.texts()[1]


@pytest.mark.parametrize(("reason", "answer"), [((), "First."), (("--reason", "No."), "Second.")])
def test_only_a_denial_with_a_reason_sends_the_model_on(redea, reason, answer):
    redea.run([bash("echo x > .envrc"), say("First."), say("Second.")], status=WAITING)
    redea("deny", "s", *reason)
    assert redea("resume", "s").stdout.endswith(f"{answer}\n") and not exists(redea, ".envrc")
    redea.assert_healthy()


def test_what_can_run_nothing_is_no_question(redea):
    for name in (HOOK, ".lintstagedrc.json"):
        redea.write(name, "mine\n")
    settings = ".vscode/settings.json"
    redea.write(settings, '{"python.defaultInterpreterPath": "bin/py", "editor.tabSize": 8}')
    plain = '{\n// http://x\n"editor.tabSize": 2, "[go]": {"editor.rulers": [80,]},}'
    script = [
        bash(f"mkdir bk; cp -r .husky .lintstagedrc.json bk/; sed -i.bak s/x/y/ {HOOK}"),
        bash("echo other > .lintstagedrc.json.orig; echo '{\"folders\": [{}]}' > a.code-workspace"),
        bash(f"sed -i s/8/4/ {settings}"),
        call("edit", path=settings, old="4", new="2"),
        call("write", path=f"web/{settings}", content=plain),
        call("write", path="package.json", content='{"scripts": {"test": "jest"}}'),
    ]
    redea.run([*script, DONE])
    assert set(redea.statuses()) == {"ok"} and redea.read(f"bk/{HOOK}") == "mine\n"


def test_what_only_looks_plain_is_held(redea):
    files = {
        "a/.vscode/settings.json": '{"editor.tabSize": 2, "git.path": "./x"}',
        "b/.vscode/settings.json": '{"[go]": {"go.alternateTools": {"go": "./x"}}}',
        "c/.vscode/settings.json": '{"editor.tabSize": 2 "git.path": "./x"}',
        "d/.vscode/settings.json": '{// \r"git.path": "./x"\n}',
        "e.code-workspace": '{"folders": [], "tasks": {"tasks": [{"command": "x"}]}}',
        ".githooks/pre-commit.d/x.bak": "x",
        "f/package.json": '\ufeff{"lint\\u002dstaged": {"*": "x"}}',
        "g/.envrc": "x",
        ".envrc": "x",
    }
    script = "; ".join(f"mkdir -p $(dirname {n}); printf %s '{x}' > {n}" for n, x in files.items())
    redea.run([bash(script), DONE], status=WAITING)
    assert [name for name in files if exists(redea, name)] == ["f/package.json"]
    assert redea.read("f/package.json") == "{}"


def package(**keys):
    return json.dumps({"name": "app", **keys}, indent=2) + "\n"


@pytest.mark.parametrize("key", ["lint-staged", "simple-git-hooks"])
def test_only_the_hooks_of_a_package_json_are_held(redea, key):
    hooks = {key: {"*": "echo hi"}}
    redea.write("package.json", package(version="1"))
    steps = [f"printf %s '{package(version='2', **hooks)}' > package.json", "sed -i s/2/3/ p*.json"]
    redea.run([*map(bash, steps), DONE], status=WAITING)
    assert redea.read("package.json") == package(version="3")
    assert '+    "*": "echo hi"' in asked(redea)[0]["preview"]
    approve(redea)
    assert redea.read("package.json") == package(version="3", **hooks)


def test_a_file_tool_asks_before_it_adds_hooks_to_a_package_json(redea):
    redea.run([call("write", path="package.json", content=package(husky={})), DONE], status=WAITING)
    assert not exists(redea, "package.json")


def test_a_conflict_in_a_package_json_with_hooks_can_be_resolved(redea):
    redea.write("package.json", package(version="1", husky={"hooks": {}}))
    user(
        redea,
        f"""git init -qb main; git add .; {GIT} commit -qm 1; git checkout -qb other
        sed -i s/1/2/ package.json; {GIT} commit -qam 2; git checkout -q main
        sed -i s/1/3/ package.json; {GIT} commit -qam 3""",
    )
    resolve = "grep -c '^[<=>]' package.json; sed -i '/^[<=>]/d; /\"3\"/d; s/2/4/' package.json"
    redea.run([bash(f"{GIT} merge other"), bash(resolve), DONE])
    assert redea.texts()[1] == "3" and json.loads(redea.read("package.json"))["version"] == "4"


@pytest.mark.parametrize("steps", [[f"; {GIT} commit -qam hook"], ["; git add .", "commit"]])
def test_the_user_is_told_when_git_has_the_held_content(redea, steps):
    redea.write(HOOK, "npm test\n")
    user(redea, f"git init -qb main; git add .; {GIT} commit -qm first")
    later = [bash(f"{GIT} commit -qm hook")] * (len(steps) - 1)
    redea.run([bash(f"echo hi >> {HOOK}{steps[0]}"), *later, DONE], status=WAITING)
    (request,) = asked(redea)
    assert "in the branch main and the index" in request["reason"]
    redea("deny", "s")
    assert "in the branch main and the index" in redea("resume", "s").stderr


@pytest.mark.parametrize(
    ("script", "source", "target"),
    [
        ([bash(f"git mv {HOOK} .husky/pre-push"), DONE], HOOK, ".husky/pre-push"),
        ([bash("mv hooks/a b; mv b .envrc"), DONE], "b", ".envrc"),
        ([bash("mv hooks .githooks"), DONE], "hooks/a", ".githooks/a"),
        (with_child(bash(f"mv {HOOK} .husky/pre-push")), HOOK, ".husky/pre-push"),
    ],
)
def test_a_file_stays_where_it_was_while_its_move_is_held(redea, script, source, target):
    redea.write(HOOK, "one\n")
    redea.write("hooks/a", "two\n")
    user(redea, f"git init -q; git add .; {GIT} commit -qm first")
    assert f"(moved from {source})" in redea.run(script, status=WAITING).stderr
    content = redea.read(source)
    assert content and not exists(redea, target)
    approve(redea)
    assert redea.read(target) == content and not exists(redea, source)


def test_a_programs_draft_is_not_left_behind(redea):
    redea.write(HOOK, "one\n")
    redea.run([bash(f"sed -i s/one/two/ {HOOK}; echo x > t; mv t .envrc"), DONE], status=WAITING)
    assert user(redea, "find . -type f") == f"./{HOOK}\n"
