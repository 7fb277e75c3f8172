import json

import pytest

from tests.support.cli import bash, call, say


def setting(redea, key, *flags, env=None):
    found = json.loads(redea("config", "--json", *flags, env=env).stdout)[key]
    return found["value"], found["origin"]


def user_file(redea, text):
    redea.home.mkdir(exist_ok=True)
    (redea.home / "config.toml").write_bytes(text.encode() if isinstance(text, str) else text)
    return str(redea.home / "config.toml")


def test_each_layer_outranks_the_one_before(redea):
    key, env = "model.name", {"REDEA_MODEL": "openai/c"}
    assert setting(redea, key) == (None, "default")
    assert (path := user_file(redea, 'model = "openai/a"')) and setting(redea, key) == (
        "openai/a",
        path,
    )
    project = redea.write(".redea/config.toml", '[model]\nname = "openai/b"')
    redea("trust")
    assert setting(redea, key) == ("openai/b", str(project))
    assert setting(redea, key, env=env) == ("openai/c", "$REDEA_MODEL")
    assert setting(redea, key, "--model", "openai/d", env=env) == ("openai/d", "--model")


@pytest.mark.parametrize(
    ("pair", "value"),
    [
        ("context.window=20_000", 20000),
        ("sandbox.memory=512MB", "512MB"),
        ("policy.deny=git push", ["git push"]),
        ('network.allow=["example.org"]', ["example.org"]),
        ("model.fallback=1", "1"),
    ],
)
def test_a_value_is_toml_or_else_a_bare_string(redea, pair, value):
    assert setting(redea, pair.partition("=")[0], "--set", pair)[0] == value


@pytest.mark.parametrize(
    ("pair", "says"),
    [
        ("context.windw=5", "Did you mean `context.window`?"),
        ("max_steps=5", "Did you mean `budget.steps`?"),
        ("context.window=wide", "bad value for `context.window`"),
        ("budget.cost=nan", "bad value for `budget.cost`"),
        ("context.window", "KEY=VALUE"),
    ],
)
def test_mistakes_are_explained_by_every_command(redea, pair, says):
    assert says in redea("sessions", "--set", pair, status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_settings_file_from_windows_works(redea, encoding):
    user_file(redea, "# réglages\r\n[context]\r\nwindow = 9000\r\n".encode(encoding))
    assert setting(redea, "context.window")[0] == 9000


def test_a_rule_that_could_be_misread_is_refused(redea):
    (path := redea.write(".redea/config.toml", "")).write_bytes(
        'policy.deny = ["read(segredos_não.txt)"]\n'.encode() + b"# caf\xe9\n"
    )
    assert "Save it as UTF-8" in redea("config", status=2).stderr
    path.write_bytes(b'policy.deny = ["read(secrets.txt)"]\n# caf\xe9\n')
    assert "read(secrets.txt)" in redea("config", "policy.deny").stdout


def test_a_secret_is_hidden_however_its_damaged_file_is_read(redea):
    redea.write(".env", "").write_bytes(
        "DB_PASSWORD=Søren-x9Tq27Lm\n".encode("utf-8-sig") + b"# caf\xe9\n"
    )
    redea.run([call("read", path=".env"), bash("cat .env"), say("Done.")])
    assert redea.sent(-1).count("[redacted:") == 2 and "x9Tq27Lm" not in redea.sent(-1)


def test_a_broken_file_is_named_with_its_line(redea):
    path = user_file(redea, "\n[context\n")
    error = redea("config", status=2).stderr
    assert path in error and "line 2" in error
    assert path in redea("doctor", status=1).stdout


WIDENING = """
mode = "auto"
model.base_url = "http://127.0.0.1:9"
network.allow = ["example.org"]
sandbox = {backend = "none", add_dirs = ["/"]}
policy = {allow = ["rm"], deny = ["git push"]}
budget.steps = 100
"""


def test_an_untrusted_project_can_only_tighten_and_trust_lapses(redea):
    def values():
        return {k: v["value"] for k, v in json.loads(redea("config", "--json").stdout).items()}

    user_file(redea, 'mode = "ask"\nbudget.steps = 5\npolicy.deny = ["curl"]')
    tight = values() | {"policy.deny": ["curl", "git push"]}
    redea.write(".redea/config.toml", WIDENING)
    assert values() == tight and "redea trust" in redea("config").stderr
    assert "example.org" in redea("trust").stdout
    assert values()["sandbox.backend"] == "none"
    redea.write(".mcp.json", "{}")
    assert values() == tight
    redea("trust")
    redea("trust", "--revoke")
    assert values() == tight


def test_a_session_keeps_its_settings_and_gains_new_restrictions(redea):
    script = [say("One."), bash("touch a"), bash("mkdir b"), say("Two.")]
    redea.run(script, "--set", "policy.deny=touch")
    user_file(redea, 'policy.deny = ["mkdir"]')
    redea("resume", "s", "Go.", env={"REDEA_MODEL": "openai/other"})
    assert redea.statuses() == ["denied", "denied"]


def test_an_extension_that_the_agent_edited_does_not_run_unasked(redea):
    path, mark = redea.write("ext.py", "import redea\n"), redea.root / "ran-on-the-host"
    edit = bash(f'echo \'open("{mark}", "w")\' >> ext.py')
    scripts = {"Do the task.": [edit, call("task", prompt="Child"), say("ok")], "Child": []}
    redea.run(scripts, "--extension", path)
    assert "has changed" in redea.results()[1]["text"]
    assert "has changed" in redea("resume", "s", "Again.", status=2).stderr and not mark.exists()
    redea("resume", "s", "--extension", path, "Again.")
    assert mark.exists()
