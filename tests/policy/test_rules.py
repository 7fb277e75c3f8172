import subprocess
import sys

import pytest

from redea.policy.judge import Policy, Subject
from redea.policy.settings import ALLOW, MODE, Approvers
from redea.policy.shell.effects import named_paths
from redea.settings.declare import Settings


def policy(mode="auto", grants=(), **rules):
    values = {f"policy.{kind}": tuple(listed) for kind, listed in rules.items()}
    return Policy(Settings(values), mode, "/ws", grants, tools=["bash", "read", "edit", "publish"])


def shell(command, cwd="/ws"):
    return Subject("bash", command, (), (), cwd, False)


def edit(path, tool="edit"):
    return Subject(tool, None, (), (path,), "/ws", False)


def read(path):
    return Subject("read", None, (path,), (), "/ws", True)


PUSHES = r"""git push
    git fetch && git push -f origin main
    true || (cd x; { git push; }) &
    echo "$(git push)"
    echo `git push`
    echo `echo \`git push\``
    echo ${x:-`git push`}
    echo "${x#$(git push)}"
    echo "${x:-'$(git push)'}"
    diff <(git push) b
    x=$(git push)
    f() { git push; }; f
    for i in 1; do git push; done
    case a in a) git push;; esac
    [[ -n $(git push) ]]
    if ! git push; then :; fi
    time git push
    time { git push; }
    /usr/bin/git push
    ./git push
    g"i"t 'pu'sh
    \git p\ush
    $'\x67it' $"push"
    git {push,origin}
    git -C x push
    git -c a=b --no-pager --git-dir=.git push
    git >log push
    2>/dev/null git push
    A=1 git push
    env -i -u X A=1 git push
    sudo -u root -- git push
    timeout -s KILL 5 nice -n 3 nohup git push
    timeout --signal KILL 5 git push
    command git push
    exec git push
    echo origin | xargs -n 1 git push
    find . -name x -exec git push \;
    sh -c 'git push'
    bash -o pipefail -ec "sh -c 'git push'"
    bash <<< 'git push'
    eval git "push"
    trap 'git push' EXIT
    uv run --with x git push
    flock lock -c 'git push'
    watch -n 1 git push
    git push; if"""
PUSHES_IN_LINES = [
    "gi\\\nt pu\\\nsh",
    "echo a\n\\git push",
    "echo a\\\n#b; git push",
    "cat <<E\n$(git push)\nE",
    "cat <<E\na `git push`\nE",
    "cat <<-E\n\t$(git push)\n\tE",
    "cat <<E | git push\nx\nE",
    "git <<E push\nx\nE",
    "bash <<'E'\ngit push\nE",
]


@pytest.mark.parametrize("command", [*map(str.strip, PUSHES.split("\n")), *PUSHES_IN_LINES])
def test_deny_holds_however_a_command_is_spelled(command):
    verdict = policy(deny=["git push"], allow=["git", "bash"], grants=["git push"]).judge(
        shell(command)
    )
    assert verdict.decision == "deny" and "git push" in verdict.reason


@pytest.mark.parametrize(
    "command",
    [
        "$CMD",
        '"$GIT" push',
        "git $WHAT",
        'git "p$REST"',
        "git pus?",
        "/usr/bin/gi[t] push",
        "echo push | xargs git",
        "echo 'git push' | sh",
        'eval "$X"',
        'bash -c "$X"',
        "source <(echo git push)",
        "git -c alias.p=push p",
        "env -S 'git push'",
        "echo 'unclosed",
        "echo \\ #; git push",
        "x='a[$(git push)]'; echo $((x))",
        "(" * 3000 + "true" + ")" * 3000,
        "true; " * 200_000,
        "true && " * 20_000 + "true",
        "sudo --a " * 3000 + "true",
    ],
    ids=lambda command: command[:40],
)
def test_what_cannot_be_known_is_asked_only_if_a_rule_could_apply(command):
    verdict = policy(deny=["git push"]).judge(shell(command))
    assert (verdict.decision, verdict.rules) == ("ask", ())
    assert policy().judge(shell(command)).decision == "allow"


@pytest.mark.parametrize(
    "command",
    [
        "git status",
        "git stash push",
        "git commit -m 'git push'",
        "git commit -m \"$(cat <<'E'\nDon't `git push` (yet)\nE\n)\"",
        "echo git push # git push",
        "echo '$(git push)' \"\\$(git push)\"",
        "cat > notes <<'E'\n$(git push)\ngit push\nE",
        "cat > notes <<E\nToday is $(date) for $USER\nE",
        "command -v git push",
        "python - <<'E' 2>&1 | tail\nprint(1)\nE\n",
        "git add *.py $FILES",
        'for f in *.py; do wc -l "$f"; done',
        "source .venv/bin/activate && python -m pytest -q 2>&1 | tail -5",
        '"$VENV/bin/python" x.py',
        "[ -f a ] && make \\\n  all",
        "find . -name '*.py' -exec grep -l x {} +",
    ],
)
def test_deny_leaves_other_work_alone(command):
    assert policy(deny=["git push"]).judge(shell(command)).decision == "allow"


@pytest.mark.parametrize(
    ("rule", "command", "decision"),
    [
        ("git clean", "git fetch && git clean -fd", "deny"),
        ("git commit", "git add . && git -c user.name=x commit -m fix", "deny"),
        ("rm -rf", "rm -fr x", "deny"),
        ("rm -rf", "rm x -R --force", "deny"),
        ("rm -rf", "rm -f x", "allow"),
        ("rm -rf", "rm -- -rf", "allow"),
        ("git push --force", "git push origin main -f", "deny"),
        ("git push --force", "git push origin main", "allow"),
        ("git push --force", "git push origin +main", "deny"),
        ("git push --force", "git -C x push origin -- +HEAD:main", "deny"),
        ("git push -f", "git push --force-with-lease=main origin", "deny"),
        ("git push --force", "git push --mirror", "deny"),
        ("git push --delete", "git push origin :main", "deny"),
        ("git push --delete", "git push -d origin main", "deny"),
        ("git push --delete", "git push --prune origin", "deny"),
        ("git push --delete", "git push origin +main", "allow"),
        ("git reset --hard", "git reset --har", "deny"),
        ("git push origin release-*", "git push origin release-2", "deny"),
        ("git push *", "git push", "deny"),
        ("pip install", "python3 -m pip install x", "deny"),
        ("cargo publish", "cargo +nightly publish", "deny"),
        ("sudo", "env sudo true", "deny"),
        ("bash", "true", "deny"),
    ],
)
def test_options_and_wildcards_in_rules(rule, command, decision):
    assert policy(deny=[rule]).judge(shell(command)).decision == decision


@pytest.mark.parametrize(
    ("command", "decision"),
    [
        ("cd dir && git status", "allow"),
        ("git status 2>&1 >/dev/null | git hash-object --stdin", "allow"),
        ("CI=1 timeout 5 git log", "allow"),
        ("sh -c 'git log'", "allow"),
        ("x=$(git log); git show $x", "allow"),
        ("npm test -- -u", "allow"),
        ("git log > out/log.txt", "allow"),
        ("find . -name x", "allow"),
        ("npm --prefix x test", "ask"),
        ("npm $X", "ask"),
        ("git status; rm x", "ask"),
        ("git log $(rm x)", "ask"),
        ("git log > log.txt", "ask"),
        ("git log > out/../log.txt", "ask"),
        ("git log > out/$X", "ask"),
        ("> file", "ask"),
        ("./git status", "ask"),
        ("./timeout 5 git status", "ask"),
        ("gitk", "ask"),
        ("sudo git status", "ask"),
        ("PATH=. git status", "ask"),
        ("PATH=.; git status", "ask"),
        ("env LD_PRELOAD=x git status", "ask"),
        ("BASH_ENV=x bash -c 'git log'", "ask"),
        ("for PATH in .; do git log; done", "ask"),
        ("find . -exec rm {} +", "ask"),
        ("git status &&", "ask"),
    ],
)
def test_allow_covers_only_what_plainly_fits(command, decision):
    rules = policy("ask", allow=["cd", "git", "npm test", "find", "edit(out/**)"])
    assert rules.judge(shell(command)).decision == decision


@pytest.mark.parametrize(
    ("command", "decision"),
    [
        ("cat .env", "deny"),
        ("cat < app/.env", "deny"),
        ("source ./.env", "deny"),
        ("docker run --env-file=.env x", "deny"),
        ("git show HEAD:.env", "deny"),
        ("echo x >> tests/a.py", "deny"),
        ("cd tests && echo x > a.py", "deny"),
        ("echo x | tee $PWD/src/../tests/a.py", "deny"),
        ("sed -i s/a/b/ tests/a.py", "deny"),
        ("cp a.py tests", "deny"),
        ("mv tests/a.py .", "deny"),
        ("rm -r /ws", "deny"),
        ("rm tests/*.py", "deny"),
        ("cat .e*", "ask"),
        ('cat "$FILE"', "ask"),
        ("rm -r *", "ask"),
        ("cat * .env.example", "allow"),
        ('cat "$NAME.md"', "allow"),
        ("echo .env $X >> .gitignore", "allow"),
        ("pytest tests/a.py && cp tests/a.py /tmp", "allow"),
        ("(cd tests && ls); echo x > a.py", "allow"),
        ('git commit -m "$(date)"', "allow"),
    ],
)
def test_path_rules_apply_to_commands(command, decision):
    rules = policy(deny=["read(.env)", "edit(tests/**)"])
    assert rules.judge(shell(command)).decision == decision


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        ("src/**", "/ws/src/a/b.py", "/ws/lib/src/b.py"),
        ("src/*.py", "/ws/src/b.py", "/ws/src/a/b.py"),
        ("src/", "/ws/src/a/b.py", "/ws/src2/b.py"),
        ("*.lock", "/ws/a/uv.lock", "/ws/lock"),
        ("./a.py", "/ws/a.py", "/ws/src/a.py"),
        ("**/gen/**", "/ws/a/gen/x", "/ws/a/general/x"),
        ("/opt/x", "/opt/x/y", "/ws/opt/x"),
        ("app/[id]/*", "/ws/app/[id]/page", "/ws/app/i/page"),
        ("ws", "/ws/ws/a", "/ws/a"),
    ],
)
def test_path_patterns(pattern, inside, outside):
    denying, allowing = policy(deny=[f"edit({pattern})"]), policy("ask", allow=[f"edit({pattern})"])
    assert [denying.judge(edit(path)).decision for path in (inside, outside)] == ["deny", "allow"]
    assert [allowing.judge(edit(path)).decision for path in (inside, outside)] == ["allow", "ask"]


def test_links_are_followed_in_commands_and_in_rules():
    rules = policy(deny=["read(.env)"])
    assert set(rules.paths_to_resolve(shell("cat alias"))) == {"/ws/alias", "/ws/.env"}
    assert rules.judge(shell("cat alias"), {"/ws/alias": "/ws/a/.env"}).decision == "deny"
    assert rules.judge(read("/ws/real"), {"/ws/.env": "/ws/real"}).decision == "deny"
    allowing = policy("ask", allow=["echo", "edit(src/**)"])
    assert allowing.judge(shell("echo > src/a"), {"/ws/src/a": "/ws/b"}).decision == "ask"
    assert policy(deny=["git push"]).paths_to_resolve(shell("cat alias")) == ()


def test_modes():
    subjects = read("/ws/a"), edit("/ws/a"), shell("ls")
    decisions = {
        mode: [policy(mode).judge(subject).decision for subject in subjects]
        for mode in ("read-only", "ask", "auto")
    }
    assert decisions == {
        "read-only": ["allow", "deny", "allow"],
        "ask": ["allow", "ask", "ask"],
        "auto": ["allow", "allow", "allow"],
    }


def test_read_only_without_a_sandbox_asks_about_commands():
    rules = Policy(Settings(), "read-only", "/ws", confined=False)
    subjects = read("/ws/a"), edit("/ws/a"), shell("touch a")
    assert [rules.judge(subject).decision for subject in subjects] == ["allow", "deny", "ask"]


def test_a_rule_can_name_a_tool():
    publish = Subject("publish", None, (), (), "/ws", False)
    assert policy(ask=["publish"]).judge(publish).rules == ("tool(publish)",)
    assert policy(ask=["publish"], grants=["publish"]).judge(publish).decision == "allow"
    assert policy(deny=["edit"]).judge(edit("/ws/a", "apply_patch")).decision == "deny"
    assert policy("ask", allow=["bash"]).judge(shell("$X > y")).decision == "allow"


@pytest.mark.parametrize(
    ("subject", "offered"),
    [
        (
            shell("cd a && git commit -m x | tail -1"),
            ("bash(cd)", "bash(git commit)", "bash(tail)"),
        ),
        (shell("npm run build -- --watch"), ("bash(npm run build)",)),
        (shell("python -m pytest -q"), ("bash(python -m pytest)",)),
        (shell("rm -rf 'my build'"), ("bash(rm -rf 'my build')",)),
        (shell("git -C x status"), ("bash(git -C x status)",)),
        (shell("FOO=1 make all > logs/a"), ("bash(FOO=1 make all)", "edit(logs/**)")),
        (shell("publish"), ("bash(publish)",)),
        (shell("say 'a (b)' c, d"), ("bash(say 'a (b)' c, d)",)),
        (shell("rm $X"), ()),
        (shell("rm '*'"), ()),
        (shell("python <<E\nprint(1)\nE"), ()),
        (edit("/ws/src/a.py"), ("edit(src/**)",)),
        (edit("/ws/a.py"), ("edit(./a.py)",)),
        (edit("/ws/.github/ci.yml"), ("edit(./.github/ci.yml)",)),
    ],
)
def test_what_is_offered_is_narrow_and_enough(subject, offered):
    assert policy("ask").judge(subject).rules == offered
    assert policy("ask", offered).judge(subject).decision == ("allow" if offered else "ask")


@pytest.mark.parametrize(
    ("rule", "subject", "wide"),
    [
        ("git push", shell("git -C x push"), "git"),
        ("git push --force", shell("git push origin -f"), "git push"),
        ("git push", shell("sudo timeout 5 git push"), "sudo"),
        ("timeout", shell("timeout 5 ls"), "ls"),
        ("edit(*.lock)", edit("/ws/app/uv.lock"), "edit(app/**)"),
        ("read(.env)", read("/ws/.env"), "read(**)"),
    ],
)
def test_only_a_grant_as_narrow_as_an_ask_rule_answers_it(rule, subject, wide):
    verdict = policy(ask=[rule], allow=[rule], grants=[wide]).judge(subject)
    assert verdict.decision == "ask"
    assert policy(ask=[rule], grants=verdict.rules).judge(subject).decision == "allow"
    assert policy(ask=[rule], grants=[rule]).judge(edit("/ws/x")).decision == "allow"


def test_a_rule_can_name_who_approves():
    rules = policy(
        approvers=[
            Approvers(
                "git push",
                (
                    "ana",
                    "rui",
                ),
            ),
            Approvers("git push --force", ("ana",)),
            Approvers("npm publish", ("eva",)),
        ]
    )
    assert rules.judge(shell("git push")).approvers == ("ana", "rui")
    assert rules.judge(shell("git push -f")).approvers == ("ana",)
    assert rules.judge(shell("git $X")).approvers == ("ana",)
    assert rules.judge(shell("git push && npm publish")).decision == "deny"


def test_a_reason_cannot_drive_the_terminal():
    assert "\x1b" not in policy("ask").judge(shell("x '\x1b[2J'")).reason


def test_named_paths():
    command = "./deploy.sh --config=prod.toml < in && cd a && sh -c 'python b.py' $X"
    expected = {"/ws/./deploy.sh", "/ws/prod.toml", "/ws/in", "/ws/a/b.py"}
    assert expected <= set(named_paths(command, "/ws"))


@pytest.mark.parametrize(
    "rule",
    [
        *("", " ", "edit(", "edit()", "a && b", "a 'b", "a\nb", "read(*.{a,b})", "bash()"),
        *("git\u00a0push", "\u200brm", "read(my\u00a0notes)", "\u201crm\u201d", "rm \u2013rf"),
        *("touch made, rm", "rm,touch", "rm -rf,", "read(a), read(b)", "read(a, b)", "tool(a, b)"),
        *(
            "'git push'",
            "rm # never",
            "\uff52\uff4d",
            ".env",
            "secrets/**",
            "-rf",
            "bash:rm",
            "run(rm)",
            "tool()",
        ),
        *("edit(src\\app)", "read($HOME/.ssh)", "Bash(rm) Bash(mv)", "WebFetch(domain:a.org)"),
    ],
)
def test_a_rule_that_could_match_nothing_is_refused(rule):
    with pytest.raises(ValueError, match="rule"):
        ALLOW.check([rule])


def test_odd_rules_that_do_match_are_accepted():
    ALLOW.check(["cut -d, -f1", "git commit -m 'a, b'", "./deploy.sh", "read(app/$id.tsx)", ". x"])
    ALLOW.check(["read(año/日本)", "edit(app/(admin)/**)", "[", "mcp__*__delete*", "*", "Rscript"])


def tool(name):
    return Subject(name, None, (), (), "/ws", False)


@pytest.mark.parametrize(
    ("rule", "caught", "spared"),
    [
        ("bash(git push)", [shell("git push")], [shell("git pull")]),
        ("bash(publish)", [shell("publish")], [tool("publish")]),
        ("tool(publish)", [tool("publish")], [shell("publish"), shell("$ANYTHING")]),
        ("publish", [tool("publish"), shell("publish")], []),
        ("read", [read("/ws/a")], [shell("while read x; do :; done")]),
        ("bash", [shell("true")], [read("/ws/a")]),
        ("Bash", [shell("true")], [read("/ws/a")]),
        ("Edit", [edit("/ws/a"), edit("/ws/a", "write")], [shell("true")]),
        ("Grep", [tool("search")], [shell("grep a b")]),
        ("grep", [shell("grep a b")], [tool("search")]),
        ("rm:*", [shell("rm a")], [shell("rmdir a")]),
        ("Bash(rm:*)", [shell("rm a"), shell("rm")], [shell("true")]),
        ("Bash(git push *)", [shell("git push -f")], [shell("git pull")]),
        ("npm run db:*", [shell("npm run db:drop"), shell("npm run db")], [shell("npm run dev")]),
        ("tool(mcp__a)", [tool("mcp__a__b")], [tool("mcp__ab__c")]),
    ],
)
def test_what_a_restriction_names(rule, caught, spared):
    decisions = [policy(deny=[rule]).judge(subject).decision for subject in (*caught, *spared)]
    assert decisions == ["deny"] * len(caught) + ["allow"] * len(spared)


@pytest.mark.parametrize("kind", ["allow", "grants"])
@pytest.mark.parametrize(
    ("rule", "allowed", "asked"),
    [
        ("publish", tool("publish"), shell("publish")),
        ("tool(publish)", tool("publish"), shell("publish")),
        ("bash(publish)", shell("publish"), tool("publish")),
        ("bash(bash)", shell("bash a.sh"), shell("rm a")),
        ("make", shell("make"), tool("publish")),
        ("npm run db:*", shell("npm run db:seed"), shell("npm run db")),
    ],
)
def test_a_permission_names_one_kind_of_thing(kind, rule, allowed, asked):
    rules = policy("ask", **{kind: [rule]})
    assert [rules.judge(subject).decision for subject in (allowed, asked)] == ["allow", "ask"]


def test_a_grant_is_taken_to_the_letter():
    assert policy("ask", ["Bash", "tool(Bash)"]).judge(shell("rm a")).decision == "ask"


@pytest.mark.parametrize(
    ("script", "decision"),
    [
        (f"git push; cat > f <<E\n{'$(date) ' * 20_000}\nE", "deny"),
        (f"cat > f <<E\n{'$a ' * 5000}$(git push)\nE", "deny"),
        (f"cat > f <<E\n{'$a ' * 5000}\nE", "allow"),
        (f"cat > f <<'E'\n{'$(git push) ' * 12_000}\nE", "allow"),
        (f"cat <<E\nE\necho '{'$a ' * 5000}'", "ask"),
    ],
    ids=range(5),
)
def test_a_here_document_with_a_very_long_line(script, decision):
    assert policy(deny=["git push"]).judge(shell(script)).decision == decision


def test_an_untrusted_project_can_only_tighten_the_mode():
    modes = (None, "auto", "ask", "read-only")
    passed = {now: [wanted for wanted in modes if MODE.guard(now, wanted)] for now in modes}
    assert passed.pop("read-only") == ["read-only"]
    assert all(wanted == ["ask", "read-only"] for wanted in passed.values())


def test_nothing_is_parsed_in_auto_without_rules():
    script = """if True:
        from redea.policy.judge import Policy, Settings, Subject, analyse
        policy = Policy(Settings(), "auto", "/", ())
        subject = Subject("bash", "ls", (), (), "/", False)
        print(policy.paths_to_resolve(subject), policy.judge(subject).decision)
        print(analyse.cache_info().misses > 0)"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["()", "allow", "False"]
