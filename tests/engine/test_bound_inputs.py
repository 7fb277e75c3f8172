"""An approval holds for the commits, scripts and lists that decide what a command does."""

import json
import subprocess

import pytest

from tests.support.cli import bash, say

pytestmark = pytest.mark.slow

ASK = ["--mode", "ask"]
COMMIT = "git commit -q --allow-empty -m"


def user(redea, script):
    who = {f"GIT_{x}_{y}": "ada" for x in ("AUTHOR", "COMMITTER") for y in ("NAME", "EMAIL")}
    options = {"cwd": redea.workspace, "env": redea.env | who, "text": True}
    return subprocess.check_output(["bash", "-ec", script], **options)


@pytest.fixture
def project(redea):
    scripts = {"deploy": "npm run send", "send": "sh send.sh", "release": "git push o rel"}
    redea.write("package.json", json.dumps({"scripts": scripts}))
    for name in ("dist/r.txt", "send.sh", "Makefile", "web/justfile"):
        redea.write(name, "# one\n")
    user(
        redea,
        f"""git init -qb main; git add .; {COMMIT} first; git init -q --bare .git/o
        git remote add o .git/o; git push -q o main; git checkout -qb rel; {COMMIT} 'The fix'
        git checkout -q main""",
    )
    return redea


def approved_and_then(redea, command, change, status):
    redea.run([bash(command), say("Done.")], *ASK, status=3)
    redea("approve", "s")
    user(redea, change)
    return redea("resume", "s", status=status).stderr


ON_REL = f"git checkout -q rel; {COMMIT} Unseen; git checkout -q main"


@pytest.mark.parametrize(
    ("command", "change", "shown"),
    [
        ("git push o rel", ON_REL, "Unseen"),
        ("cd web && git -C .. push -f o +rel:main", ON_REL, "Unseen"),
        ("git push --all o", ON_REL, "Unseen"),
        ("git push --tags o", "git tag v1", "refs/tags/v1 is at"),
        ("git push o", "git checkout -qb same", "HEAD (same) is at"),
        ("git merge rel", ON_REL, "rel is at"),
        ("git commit -m x", ": > new; git add new", "Staged:"),
        ("npm run release", ON_REL, "Unseen"),
        ("npm run ship", """echo '{"scripts": {"ship": "echo new"}}' > package.json""", "echo new"),
        ("cd web; yarn deploy", "echo two > send.sh", "send.sh changed"),
        ("make deploy", "echo two > GNUmakefile", "GNUmakefile changed"),
        ("cd web && just deploy", "echo two > web/justfile", "web/justfile changed"),
        ("for f in dist/*; do cp $f pub; done", "echo two > dist/r.txt", "+two"),
        ('files=(dist/*.txt); cp "${files[@]}" pub', "echo two > dist/r.txt", "+two"),
        ("d=dist; cp -r $d pub", "echo two > dist/r.txt", "+two"),
        ("ls dist/* | xargs cp -t pub", "echo two > dist/r.txt", "+two"),
        ('cp "dist/$(cat name)" pub', "echo two > dist/r.txt", "+two"),
    ],
)
def test_an_approval_lapses_with_what_decides_the_effect(project, command, change, shown):
    said = approved_and_then(project, command, change, 3)
    assert "lapsed" in said and shown in said and not project.events("tool_started")


@pytest.mark.parametrize(
    ("command", "change"),
    [
        ("git push o rel", f"{COMMIT} other; git tag v1; git fetch -q o; echo two > send.sh"),
        ("git log", f"{COMMIT} other"),
        ("npm run deploy", f"echo two > dist/r.txt; {COMMIT} other"),
        ("ls dist; touch x", "echo two > dist/r.txt"),
        ('rm -f "$NAME"', "echo two > dist/r.txt"),
    ],
)
def test_other_changes_leave_it_alone(project, command, change):
    approved_and_then(project, command, change, 0)


def test_the_request_shows_the_commits_and_the_scripts(project):
    said = project.run([bash("npm run release")], *ASK, status=3).stderr
    assert "The script release is: git push o rel" in said
    assert "The fix" in said and " first" not in said
