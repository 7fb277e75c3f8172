import json

import pytest
from msgspec.structs import replace

from redea.config import trust
from redea.config.paths import find_paths
from redea.config.servers import declared_servers
from redea.errors import UsageError
from redea.mcp.settings import SERVERS, Server
from redea.policy.judge import Policy, Subject
from redea.settings.declare import Settings
from redea.settings.layers import Layer, merge


def document(**servers):
    return json.dumps({"mcpServers": servers}).encode()


def find_servers(settings, folder, project_json):
    """The servers that are on, with the workspace written as /w, and the warnings."""
    paths = find_paths({"HOME": str(folder / "home"), "REDEA_HOME": str(folder)})
    (workspace := folder / "w").mkdir()
    (workspace / ".mcp.json").write_bytes(project_json)
    trust.trust(paths, str(workspace), trust.gated_files(str(workspace)))
    usable, _, warnings = declared_servers(paths, settings, str(workspace))
    servers = {name: entry.server for name, entry in usable.items() if entry.on}
    return (
        {
            name: replace(one, cwd=one.cwd.removeprefix(str(folder)))
            for name, one in servers.items()
        },
        [warning.removeprefix(str(folder)) for warning in warnings],
    )


def test_settings_outrank_the_project_which_outranks_the_user(tmp_path):
    user = {name: {"command": "user"} for name in ("a", "b", "c", "d", "noisy")}
    (tmp_path / "mcp.json").write_bytes(document(**user))
    project = document(b={"command": "project"}, c={"command": "project"}, d={"disabled": True})
    settings = Settings({"mcp.servers": {"c": Server(command="set")}, "mcp.off": ("noi*",)})
    servers, warnings = find_servers(settings, tmp_path, project)
    found = {name: (server.command, server.cwd) for name, server in servers.items()}
    assert found == {"a": ("user", ""), "b": ("project", "/w"), "c": ("set", "")}
    assert not warnings


def test_a_sloppy_file_works_and_a_bad_entry_costs_only_itself(tmp_path):
    text = """\ufeff{"mcpServers": { // ours\r
        "My  __Server_": {"command": "a//b,]", "args": [80], "env": {"ON": true}, "url": null,
            "autoApprove": [], /* theirs */ },
        "empty": {}, "socket": {"type": "ws", "url": "ws://x"}, "list": [], "--": {"url": "x"},
    }}"""
    servers, warnings = find_servers(Settings(), tmp_path, text.encode())
    assert servers == {"My_Server": Server("", "a//b,]", ("80",), {"ON": "true"}, "/w")}
    assert len(warnings) == 4


@pytest.mark.parametrize("data", [b"{", b"[]", b'{"servers": {}}', b"[" * 100_000], ids=range(4))
def test_a_broken_file_is_a_warning(tmp_path, data):
    servers, [warning] = find_servers(Settings(), tmp_path, data)
    assert (servers, warning.split()[0]) == ({}, "/w/.mcp.json")


@pytest.mark.parametrize(
    "entry",
    [
        {"env": {"GITHUB_TOKEN": "@"}},
        {"headers": {"Authorization": "Bearer @"}},
        {"headers": {"X-Api-Key": "@"}},
        {"url": "https://example.org/mcp?apiKey=@"},
        {"args": ["--api-key", "@"]},
        {"args": ["--token=@"]},
        {"args": ["--header", "Authorization: Bearer @"]},
        {"args": ["postgresql://me:@@localhost/db"]},
    ],
)
def test_the_recorded_setting_takes_variables_and_refuses_secrets(entry):
    def given(value):
        values = {"mcp.servers": {"s": json.loads(json.dumps(entry).replace("@", value, 1))}}
        return merge({SERVERS.key: SERVERS}, [Layer("--set", values)])[0][SERVERS]

    assert "${NAME}" in repr(given("${NAME}"))
    with pytest.raises(UsageError, match="is a secret") as refusal:
        given("hunter2-abc")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("rule", "applies"),
    [
        ("mcp", True),
        ("mcp__git", True),
        ("mcp__git__*", True),
        ("mcp__git__push__all", True),
        ("mcp__*__push*", True),
        ("mcp__git__push", False),
        ("mcp__gi", False),
        ("mcp__github", False),
    ],
)
def test_a_rule_names_a_tool_a_server_or_all(rule, applies):
    subject = Subject("mcp__git__push__all", None, (), (), "/w", False)
    denying = Policy(Settings({"policy.deny": [rule]}), "auto", "/w").judge(subject)
    allowing = Policy(Settings({"policy.allow": [rule]}), "ask", "/w").judge(subject)
    expected = ("deny", "allow") if applies else ("allow", "ask")
    assert (denying.decision, allowing.decision) == expected


def test_add_list_and_remove(redea, stdio):
    script, path = redea.write("server.py", ""), redea.home / "mcp.json"
    redea("mcp", "add", "a", "-e", "K=v", "--", "nothing", "server.py", "--", "--token=hunter2-abc")
    assert json.loads(path.read_text())["mcpServers"]["a"] == {
        "command": "nothing",
        "args": [str(script), "--", "--token=hunter2-abc"],
        "env": {"K": "v"},
    }
    assert path.stat().st_mode & 0o777 == 0o600
    assert "already has a" in redea("mcp", "add", "a", "other", status=2).stderr
    assert "unclear" in redea("mcp", "add", "b", "docker", "-e", "K=v", "image", status=2).stderr
    redea("mcp", "add", "b", "--", stdio.entry["command"], *stdio.entry["args"])
    redea.write(".mcp.json", document(c={"command": "touch", "args": ["ran"]}))
    listed = redea("mcp", "list", "--check", "--json", status=1).stdout
    a, b, c = json.loads(listed)
    assert (a["state"], b["tools"][0], c["state"]) == ("failed", "echo", "untrusted")
    assert "hunter2" not in listed
    assert not (redea.workspace / "ran").exists()
    assert "--project" in redea("mcp", "remove", "c", status=2).stderr
    redea("mcp", "remove", "a")
    assert list(json.loads(path.read_text())["mcpServers"]) == ["b"]


def test_the_projects_file_keeps_what_it_had_and_takes_no_secret(redea):
    path = redea.write(".mcp.json", '{"other": 1, "mcpServers": {"a": {"command": "x", "y": 2}}}')
    before = json.loads(path.read_text())
    add = ["mcp", "add", "--project", "web", "https://example.org/mcp", "-H"]
    assert "is a secret" in redea(*add, "X-Api-Key: hunter2-abc", status=2).stderr
    redea(*add, "X-Api-Key: ${KEY}")
    after = json.loads(path.read_text())
    assert after["mcpServers"].pop("web")["headers"] == {"X-Api-Key": "${KEY}"}
    assert after == before
