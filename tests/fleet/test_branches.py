"""Tasks whose results are branches, and the environments that they are made in."""

import json

import pytest

from tests.support.cli import bash, say, until
from tests.support.git_server import PASSWORD

pytestmark = pytest.mark.system

TOKEN = "npm_9fK2mQx7Lp4Zr8Tb1Vc6Nd3Hs5Jw0YgAeU2i"


def test_a_branch_gets_the_commits_and_later_ones_and_is_never_overwritten(fleet, redea):
    def log(session):
        return fleet.git("log", "--format=%s", f"redea/{session}", cwd=fleet.origin).splitlines()

    def review(name, text):
        fleet.git("fetch", "-q", str(fleet.origin), "redea/s")
        fleet.git("checkout", "-qB", "review", "FETCH_HEAD")
        fleet.commit({name: text})
        fleet.git("push", "-q", str(fleet.origin), "HEAD:redea/s")

    fleet.serve_git()
    base = fleet.git("rev-parse", "HEAD")
    fleet.serve(
        {
            "Fix it": [
                bash("echo two >> notes.txt; git commit -qam 'Add two'; echo left > left.txt"),
                bash(f"env; cat ~/.gitconfig; git push {fleet.url} HEAD:main"),
                say("Fixed."),
                bash("echo three >> notes.txt; touch draft; git add .; git commit -qm 'Add three'"),
                say("Added."),
                bash("echo four >> notes.txt; git commit -qa --amend -m Amended; rm draft"),
                say("Amended."),
                bash("echo mine > theirs.txt"),
                say("Clashed."),
                bash("rm theirs.txt"),
                say("Yielded."),
            ],
            "idle": [bash("touch x; rm x"), say("Nothing to do.")],
            "failing": [bash("echo x > x"), say("Tried.")],
            "taken": [bash("echo x > x"), say("Done.")],
            "leaky": [bash("echo $NPM_TOKEN > x; git add x; git commit -qm X; rm x; touch y")],
            "telling": [bash('touch x; git add x; git commit -qm X -m "- with $NPM_TOKEN"')],
            "hooked": [bash("touch x"), say("Done.")],
            "large": [bash("seq 200000 > large"), say("Made."), bash("touch x"), say("Added.")],
        }
    )
    flags = "--set", "sandbox.env=NPM_TOKEN", "--set", "recording.max_file_mb=1"
    fleet.worker(*flags, env={"NPM_TOKEN": TOKEN})
    assert "--ref" in redea("submit", "--repo", fleet.url, "Go.", status=2).stderr
    assert (
        "no branch"
        in redea("submit", *fleet.source, "--push", "--session", "a:b", "Go.", status=2).stderr
    )
    redea(
        "submit",
        *fleet.source,
        "--push",
        "--verify",
        "test -f left.txt",
        "--session",
        "s",
        "Fix it",
    )
    assert "The branch redea/s is at" in redea("wait", "s").stderr
    assert log("s") == ["Fix it", "Add two", "A change"] and fleet.branch("s") == fleet.result("s")
    assert fleet.git("rev-parse", "main", cwd=fleet.origin) == base
    assert PASSWORD not in json.dumps(fleet.events("s"))

    patch = redea("diff", "s").stdout
    fleet.commit({"notes.txt": "zero\nfirst\n"})
    fleet.git("apply", "--3way", data=patch)
    assert base in patch and redea.read("notes.txt") == "zero\nfirst\ntwo\n"
    fleet.git("reset", "-q", "--hard")

    until(lambda: not list(fleet.folder.iterdir()))
    redea("resume", "s", "Add three.")
    assert log("s")[:2] == ["Add three", "Fix it"] and fleet.pushes("s") == 2
    review("theirs.txt", "theirs\n")
    assert "someone else's commits" in redea("resume", "s", "Add four.").stderr
    assert fleet.branch("s") == {
        ".gitignore": "build/\n",
        "notes.txt": "first\ntwo\nthree\nfour\n",
        "left.txt": "left\n",
        "theirs.txt": "theirs\n",
    }
    assert "Add three" in log("s") and fleet.pushes("s") == 4
    assert "conflict with it in theirs.txt." in redea("resume", "s", "That too.", status=1).stderr
    assert fleet.branch("s")["theirs.txt"] == "theirs\n"
    redea("resume", "s", "Keep theirs.")
    assert "conflict with it in theirs.txt" in fleet.told("Fix it")

    fleet.git("push", "-q", str(fleet.origin), "HEAD:refs/heads/redea/taken")
    (hook := fleet.origin / "hooks/update").write_text("#!/bin/sh\necho Names need a ticket; false")
    hook.chmod(0o755)
    names = "idle", "taken", "leaky", "telling", "hooked", "large"
    fleet.submit(*names, flags=["--push"])
    fleet.submit("failing", push=True, settings={"verify": {"command": "false", "attempts": 1}})
    lines = redea("wait", "failing", *names, status=1).stdout
    ends = {line.split()[0]: line for line in lines.splitlines()}
    assert " done " in ends["idle"] and "`false` failed" in ends["failing"]
    assert "never overwrites" in ends["taken"] and "value of NPM_TOKEN" in ends["leaky"]
    assert "Names need a ticket" in ends["hooked"] and "value of NPM_TOKEN" in ends["telling"]
    hook.unlink()
    requests = len(redea.turns)
    redea("resume", "hooked")
    branches = fleet.git("branch", "--format=%(refname:short)", cwd=fleet.origin).split()
    assert branches == ["main", "redea/hooked", "redea/s", "redea/taken"]
    assert len(redea.turns) == requests
    (kept,) = (path.parent.parent / "stamp" for path in fleet.folder.glob("*/repo/large"))
    until(kept.exists)
    kept.unlink()  # so that its files are rebuilt, as on another worker
    redea("resume", "large", "Add one.")
    assert fleet.branch("large")["large"].endswith("200000\n") and "x" in fleet.branch("large")
    redea("export", "s", "-o", redea.root / "s.redea")
    redea("import", redea.root / "s.redea", "--session", "brought")
    fleet.assert_healthy()


def test_each_repository_has_its_own_setup_hosts_variables_and_cache(fleet, redea, outside):
    fleet.commit({"prepare.sh": "! grep broken notes.txt || no-such-package\n"})
    fleet.git("clone", "-q", ".", str(other := redea.root / "other"))
    cached = "$npm_config_cache/left-pad"
    install = (
        f"mkdir -p node_modules $npm_config_cache; sh prepare.sh && "
        f"(test -e {cached} || ({outside.touch('left-pad')} && echo $FLAVOUR > {cached})) && "
        f"cp {cached} node_modules && date +%N > installed"
    )
    (config := redea.root / "worker-config").mkdir()
    (config / "config.toml").write_text(
        f"[[fleet.environments]]\nrepo = '{fleet.repo}'\nnetwork.allow = ['{outside.address}']\n"
        f"sandbox.env = ['FLAVOUR=mint']\nsetup.command = '''{install}'''\n"
    )
    use = bash("cat node_modules/left-pad")
    fleet.serve(
        {
            "first": [use, say("Used."), use, bash("echo broken > notes.txt"), say("Broke.")],
            "second": [use, bash("echo $PYTHONUSERBASE $GOBIN"), bash("git add -Av"), say("Used.")],
            "stranger": [
                bash(f"echo ${{FLAVOUR:-none}}; cat {cached} {config}/cache/packages/*/box/npm/*"),
                bash(f"mkdir -p $npm_config_cache; echo bad > {cached}; {outside.touch('no')}"),
                say("Tried."),
            ],
        }
    )
    fleet.worker(env={"REDEA_HOME": str(config)})
    fleet.submit("first")
    redea("wait", "first")
    fleet.submit("stranger", repo=str(other))
    redea("wait", "stranger")
    fleet.submit("second", settings={"setup.command": "touch own"})
    fleet.submit("unready", settings={"setup.command": "echo Bad lockfile; false"})
    assert "Bad lockfile" in redea("wait", "unready", status=1).stderr
    redea("wait", "second")
    redea("resume", "first", "Use it again.")
    texts = {x: [e["text"] for e in fleet.events(x, "tool_result")] for x in redea.model.scripts}
    assert texts["first"][:2] == ["mint", "mint"] and texts["second"][0] == "mint"
    assert all(path.startswith("/tmp/") for path in texts["second"][1].split())
    assert "printed nothing" in texts["second"][2]
    assert "ignores what that made: installed, node_modules/, own." in fleet.told("second")
    assert texts["stranger"][0].startswith("none\n") and "mint" not in texts["stranger"][0]
    assert outside.hits == {"left-pad": 1} and redea("diff", "second").stdout == ""
    assert not fleet.events("unready", "assistant_message")
    redea("resume", "first", "Mend it.")
    assert "fails with your changes" in fleet.told("first")
    fleet.assert_healthy()
