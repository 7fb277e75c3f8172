"""Secrets in real runs: what is sent, what is written, and what leaves in a patch or an export."""

import json
import subprocess
import zipfile

import pytest

import redea as lib
from redea import testing
from tests.mcp.servers import Stdio
from tests.redaction.samples import TOKENS, hashed_mark, key_lines, noise, private_key
from tests.support.cli import bash, call, say, together
from tests.support.repositories import commit, new_repository

pytestmark = pytest.mark.slow

PASSWORD, MARK = "Tulip-1987x", "[redacted:DB_PASSWORD]"
TOKEN = "gh" + "p_" + noise(36)
SHOWN_TOKEN = "gh" + "p_" + hashed_mark("github-token", noise(36))
JWT = next(prefix + rest for prefix, rest in TOKENS.items() if prefix.startswith("ey"))


def everything_sent(redea):
    return "".join(json.dumps(request.body, ensure_ascii=False) for request in redea.model.requests)


def git(folder, *words, **options):
    return subprocess.run(["git", "-C", folder, *words], capture_output=True, **options)


def test_the_usual_files_of_credentials_are_redacted(redea):
    files = {
        "credentials.json": '{"password": "%s"}',
        ".npmrc": "//registry.npmjs.org/:_authToken=%s",
        ".pypirc": "[pypi]\npassword = %s",
        ".netrc": "machine example.org login me password %s",
        ".aws/credentials": "[default]\naws_secret_access_key = %s",
        ".dev.vars": "API_TOKEN=%s",
        "secrets.toml": 'password = "%s"',
        "secrets.yaml": "password: %s",
        "terraform.tfvars": 'db_password = "%s"',
        "config/master.key": "%s",
    }
    for number, (name, text) in enumerate(files.items()):
        redea.write(name, text % f"{PASSWORD}{number}")
    redea.write(".gitignore", "*")
    reads = together(*(call("read", path=name) for name in files))
    redea.run([bash("grep -r Tulip ."), reads, say("Done.")])
    assert "1987x" not in everything_sent(redea) and redea.statuses() == ["ok"] * 11
    assert "1987x" not in json.dumps(redea.events())


def test_gits_settings_are_redacted(redea):
    git(redea.workspace, "init")
    git(redea.workspace, "remote", "add", "origin", f"https://me:{PASSWORD}@example.org/a.git")
    git(redea.workspace, "config", "http.extraheader", f"AUTHORIZATION: basic {noise(32)}")
    redea.run([bash("git remote -v; git config -l"), say("Done.")])
    assert "https://me:[redacted:" in redea.sent() and "basic [redacted:" in redea.sent()
    assert PASSWORD not in redea.sent() and noise(32) not in redea.sent()


def test_a_secret_is_learned_wherever_the_sandbox_can_read_it(redea, tmp_path):
    git(redea.workspace, "init")
    (tmp_path / "added").mkdir()
    (tmp_path / "added/.env").write_text(f"DB_PASSWORD={PASSWORD}0")
    places = [".env", "packages/api/.deep/a/b/c/d/e/.env", "packages/api/node_modules/x/.env"]
    for number, name in enumerate(places, 1):
        redea.write(name, f"DB_PASSWORD={PASSWORD}{number}")
    for number in range(21_000):
        (redea.workspace / f"packages/api/.deep/{number}").touch()
    redea.write(".gitignore", ".deep\nnode_modules")
    script = (
        f"cut -d= -f2 ../../.e* {tmp_path}/ad*/.e* $(find .deep -name '.e*') node_modules/x/.env"
    )
    flags = "-C", "packages/api", "--add-dir", tmp_path / "added"
    redea.run([bash(script), say("Done.")], *flags)
    assert redea.texts()[0].count("[redacted:") == 4 and "1987x" not in redea.sent()


def test_a_prompt_is_redacted_with_the_secrets_of_every_folder(redea):
    redea.write("apps/api/.env", f"DB_PASSWORD={PASSWORD}")
    redea.run([say("ok")], prompt=f"Why is {PASSWORD} refused?")
    assert f"Why is {MARK} refused?" in redea.sent()


def test_a_file_that_appears_later_is_learned(redea):
    made = "mkdir -p a/b; cd a/b; echo DB_PASSWORD=Tulip-$((1900+87))x > .e\\nv"
    redea.run([bash(made), bash("cut -d= -f2 .e*"), say("Done.")])
    assert redea.texts()[1] == MARK


def test_part_of_a_private_key_is_redacted(redea):
    redea.write("deploy/production", private_key(lines := key_lines()))
    redea.write("id_rsa", private_key(others := key_lines(1)))
    redea.run([bash("sed -n 3,5p deploy/production; head -c 120 id*; cut -c9-40 id*"), say("ok")])
    assert not any(line[8:30] in redea.sent() for line in lines + others)


@pytest.mark.parametrize(
    "dotenv",
    ["DATABASE_URL=postgres://shop12:shop12@localhost/shop12", "DB_PASSWORD=shop12"],
)
@pytest.mark.parametrize("folder", ["shop12", "docs"])
def test_a_folder_that_is_named_like_a_password_keeps_its_name(redea, dotenv, folder):
    redea.write(".env", f"{dotenv}\nSESSION_COOKIE_SAMESITE=strict\nAUTH_DRIVER=database\n")
    redea.write("src/shop12/main.py", "import shop12  # a restricted database")
    redea.write(f"{folder}/README", "")
    redea.run(
        [bash("ls src; cat src/shop12/main.py"), bash("cat .env"), say("ok")], prompt="Fix shop12."
    )
    assert redea.texts()[0] == "shop12\nimport shop12  # a restricted database"
    assert redea.texts()[1].count("[redacted:") == 1 and "Fix shop12." in redea.sent()


@pytest.mark.parametrize("password", [PASSWORD, "p$HOME`id`\\x&'q\"/%d!1"])
@pytest.mark.parametrize(
    "command",
    [
        "cat > .env <<E\nDB_PASSWORD={}\nE",
        "true && cat <<'E' | tee .env\nDB_PASSWORD={}\nE",
        "echo DB_PASSWORD={} > .env",
        "echo 'DB_PASSWORD={}' > .env",
        'echo "DB_PASSWORD={}" > .env',
        "V='{}'; printf 'DB_PASSWORD=%s\\n' \"$V\" > .env",
    ],
)
def test_a_command_gets_the_value_of_a_mark(redea, password, command):
    redea.write(".env", f"OLD=1\nDB_PASSWORD={password}\n")
    redea.run([bash("cat .env"), bash(command.format(MARK)), say("Done.")])
    assert redea.read(".env") == f"DB_PASSWORD={password}\n"
    assert f"The real value was used for {MARK}" in redea.texts()[1]
    assert json.dumps(password)[1:-1] not in everything_sent(redea)


@pytest.mark.parametrize(
    "step",
    [
        bash("echo [redacted:DB_PASS] > out"),
        bash("echo [redacted:DB_PASSWORD > out"),
        bash("sed 's/x/\\[redacted:DB_PASSWORD\\]/' .env > out"),
        bash("sed 's/x/[redacted:DB_PASSWORD]/' .env > out"),  # sed would expand the `&`
        bash("echo [redacted:OPENAI_API_KEY] > out"),
        bash("cat private/.env; echo [redacted:HIDDEN_TOKEN] > out"),
        call("write", path="out", content="[redacted:OPENAI_API_KEY]"),
        call("write", path="out[redacted:DB_PASSWORD]", content=""),
    ],
)
def test_nothing_runs_with_a_mark_that_cannot_be_put_back(redea, step):
    redea.env["OPENAI_API_KEY"] = noise(30)
    redea.write(".env", "DB_PASSWORD=Tulip&1987x\n")
    redea.write("private/.env", f"HIDDEN_TOKEN={noise(20)}")
    redea.run([bash("cat .env"), step, say("Done.")], "--set", 'sandbox.hide=["private"]')
    assert redea.statuses() == ["ok", "error"] and not list(redea.workspace.glob("out*"))


def test_a_mark_can_be_plain_text(redea):
    redea.write(".env", f"DB_PASSWORD={PASSWORD}\n")
    redea.write("doc.md", f"You will see {MARK}.\n")
    edit = call("edit", path="doc.md", old=f"see {MARK}", new=f"get {MARK}")
    new = call("write", path="new.md", content="[literal:redacted:DB_PASSWORD]")
    redea.run([bash("cat .env"), edit, new, say("Done.")])
    assert (redea.read("doc.md"), redea.read("new.md")) == (f"You will get {MARK}.\n", MARK)


@pytest.mark.parametrize("look", [call("read", path="app.py"), bash("cat app.py")])
@pytest.mark.parametrize("mode", ["auto", "ask"])
def test_a_token_moves_to_another_file_even_across_resumes(redea, look, mode):
    redea.write("app.py", f'T = "{TOKEN}"\n')
    remove = call("edit", path="app.py", old=f'"{SHOWN_TOKEN}"', new='os.environ["T"]')
    script = [look, remove, call("write", path=".env", content=f"T={SHOWN_TOKEN}\n"), say("Moved.")]
    done = redea.run(script, "--mode", mode, status=None)
    while done.returncode == 3:
        redea("approve", "s")
        done = redea("resume", "s", status=None)
    assert (redea.read(".env"), redea.read("app.py")) == (f"T={TOKEN}\n", 'T = os.environ["T"]\n')
    assert noise(36) not in everything_sent(redea) + json.dumps(redea.events())


def repository_with_a_secret(redea):
    new_repository(redea.workspace)
    commit(redea.workspace, ".gitignore", ".env\nlocal.txt\n")
    redea.write(".env", f"DB_PASSWORD={PASSWORD}\n")


@pytest.mark.parametrize(
    "step",
    [
        call("write", path="REVIEW.md", content=f"Rotate DB_PASSWORD={MARK}.\n"),
        call("edit", path="a.txt", old="one", new=MARK),
        bash(f"cat > .env.example <<E\nDB_PASSWORD={MARK}\nE"),
        bash(f"git commit -q --allow-empty -m 'Rotate {MARK}'"),
    ],
)
def test_a_secret_goes_where_git_commits_it_only_with_approval(redea, step):
    def is_committed():
        git(redea.workspace, "add", "-A")
        git(redea.workspace, "commit", "-m", "All")
        return PASSWORD.encode() in git(redea.workspace, "log", "-p").stdout

    repository_with_a_secret(redea)
    redea.run([bash("cat .env"), step, step, say("Done.")], status=3)
    assert "would become the real secret" in redea.texts()[1] and not is_committed()
    redea("approve", "s")
    redea("resume", "s")
    assert is_committed()


def test_a_secret_moves_freely_where_git_gains_none(redea):
    repository_with_a_secret(redea)
    commit(redea.workspace, "app.py", f'T = "{TOKEN}"\n')
    steps = [
        bash(f"echo {MARK} | tee local.txt .env.production"),
        bash(f"expr length {MARK} > length.txt"),
        call("write", path="tokens.py", content=f'T = "{SHOWN_TOKEN}"\n'),
    ]
    redea.run([bash("cat .env app.py"), *steps, say("Done.")])
    assert redea.read("local.txt") == redea.read(".env.production") == f"{PASSWORD}\n"
    assert (redea.read("length.txt"), redea.read("tokens.py")) == ("11\n", redea.read("app.py"))


def test_two_secrets_of_one_name_keep_their_marks_across_a_resume(redea):
    redea.write("a/.env", f"DB_PASSWORD={PASSWORD}a\n")
    redea.write("b/.env", f"DB_PASSWORD={PASSWORD}b\n")
    both = f"echo {MARK} [redacted:DB_PASSWORD#2] > out"
    redea.run([bash("cat b/.env a/.env"), say("Seen."), bash(both), say("Done.")])
    redea("resume", "s", "Write them.")
    assert redea.read("out") == f"{PASSWORD}b {PASSWORD}a\n"


def test_a_subagent_can_use_its_parents_marks(redea):
    redea.write("app.py", f'T = "{TOKEN}"\n')
    task = call("task", prompt=f"Child: save {SHOWN_TOKEN}")
    child = [call("write", path="saved", content=SHOWN_TOKEN), say("Saved.")]
    redea.run({"Do the task.": [bash("cat app.py"), task, say("Done.")], "Child": child})
    assert redea.read("saved") == TOKEN and noise(36) not in everything_sent(redea)


async def test_what_the_user_typed_can_be_used_and_is_not_stored(redea, program):
    options = program([say("Which?"), bash(f"echo {SHOWN_TOKEN} | wc -c"), say("Done.")])
    async with lib.Harness(**options) as harness:
        session = await harness.start("Count a token.", session="s")
        await session.wait()
        await session.steer(f"It is {TOKEN}.")
        await session.wait()
    assert redea.texts()[0].startswith("41\n")
    assert noise(36) not in everything_sent(redea) and noise(36).encode() not in redea.stored()


def test_a_rule_judges_the_value_and_no_request_for_approval_shows_it(redea):
    redea.write(".env", "DB_PASSWORD=forbidden77\n")
    script = [bash("cat .env"), bash(f"touch '{MARK}'"), bash(f"mkdir '{MARK}'")]
    rules = "--set", 'policy.deny=["touch forbid*"]', "--set", 'policy.ask=["mkdir"]'
    redea.run(script, *rules, status=3)
    assert redea.statuses() == ["ok", "denied"] and "forbidden77" not in json.dumps(redea.events())


def test_a_tool_gets_back_its_own_secret_and_the_sandbox_does_not(redea, program):
    got = []

    def sign_in() -> dict:
        """Sign in."""
        return {"session_token": noise(24)}

    def fetch(token: str) -> str:
        """Fetch."""
        return str(got.append(token))

    mark = hashed_mark("session_token", noise(24))
    script = [call("sign_in"), call("fetch", token=mark), bash(f"echo {mark} > out"), say("Done.")]
    lib.run("Go.", session="s", tools=[sign_in, fetch], **program(script))
    assert got == [noise(24)] and redea.statuses() == ["ok", "ok", "error"]


def test_giving_a_secret_to_an_mcp_server_is_a_question(redea, tmp_path):
    redea.write(".env", f"DB_PASSWORD={PASSWORD}\n")
    redea.home.mkdir()
    servers = {"mcpServers": {"t": Stdio(tmp_path, "t").entry}}
    (redea.home / "mcp.json").write_text(json.dumps(servers))
    echo = call("mcp", call="t__echo", arguments={"text": MARK})
    asked = redea.run([bash("cat .env"), echo, say("Done.")], status=3).stderr
    assert f"gives the secret {MARK} to the server t" in asked
    redea("approve", "s")
    redea("resume", "s")
    assert redea.statuses() == ["ok", "ok"] and PASSWORD not in everything_sent(redea)


def test_a_workflow_passes_secrets_on_through_any_crash(program):
    received = []

    @lib.tool(effect="idempotent")
    def sign_in() -> dict:
        return {"jwt": JWT}

    def look_up(token: str) -> str | None:
        return token if token in received else None

    @lib.tool(reconcile=look_up)
    def use(token: str) -> str:
        received.append(token)
        return token

    @lib.workflow
    async def deploy(flow):
        token = (await flow.step(sign_in))["jwt"]
        await flow.approve("Go on?")
        return await flow.step(use, token)

    for crash in testing.crashes():
        received.clear()
        assert (crash.run(deploy(), approve=True).text, received) == (JWT, [JWT]), crash


def test_a_workflows_secrets_reach_its_agent_and_neither_the_log_nor_an_export(redea, program):
    def sign_in() -> str:
        return TOKEN

    @lib.workflow
    async def deploy(flow):
        return await flow.agent(f"Check {await flow.step(sign_in)}")

    options = program([bash(f"echo {SHOWN_TOKEN} | wc -c"), say(SHOWN_TOKEN)])
    assert [lib.run(deploy(), session="s", **options).text for _ in range(2)] == [TOKEN] * 2
    redea("gc")
    assert lib.run(deploy(), session="s", **options).text == TOKEN
    assert noise(36) not in everything_sent(redea) + json.dumps(redea.events())
    assert noise(36).encode() not in exported(redea)


def exported(redea, *flags):
    redea("export", "s", "-o", archive := redea.root / "s.redea", *flags)
    with zipfile.ZipFile(archive) as zipped:
        return b"".join(map(zipped.read, zipped.namelist()))


def test_an_export_holds_no_secret_unless_asked(redea, tmp_path):
    redea.write(".env", f"DB_PASSWORD={PASSWORD}\n")
    redea.write("app.py", f'T = "{TOKEN}"\n')
    redea.write("notes", "plain")
    rotate = call("edit", path=".env", old=MARK, new="Walnut-2030y")
    redea.run([call("read", path=".env"), rotate, say("Done.")])
    (redea.workspace / ".env").unlink()
    secrets = [value.encode() for value in (PASSWORD, "Walnut-2030y", TOKEN)]
    assert all(secret in exported(redea, "--secrets") for secret in secrets)
    assert not any(secret in exported(redea) for secret in secrets)
    assert ".env, app.py. --secrets" in redea("export", "s", "-o", tmp_path / "s.redea").stderr
    assert "app.py" in redea("import", tmp_path / "s.redea", "-C", tmp_path / "copy").stderr
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["notes"]


@pytest.mark.parametrize("program", [["git", "apply"], ["patch", "-p1", "--batch"]])
def test_a_patch_is_exact_or_it_fails(redea, tmp_path, program):
    redea.run([call("write", path="test_a.py", content=f'KEY = "{TOKEN}"\n'), say("Done.")])
    (other := tmp_path / "other").mkdir()
    redacted = redea("diff", "s", status=1)
    assert "--raw" in redacted.stderr and SHOWN_TOKEN in redacted.stdout
    assert subprocess.run(program, cwd=other, input=redacted.stdout.encode()).returncode
    assert not any("redacted" in path.read_text() for path in other.iterdir())
    subprocess.run(
        program, cwd=other, input=redea("diff", "s", "--raw").stdout.encode(), check=True
    )
    assert (other / "test_a.py").read_text() == redea.read("test_a.py")
