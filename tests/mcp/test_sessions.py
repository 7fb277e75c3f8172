import json

import pytest

from tests.mcp.servers import Stdio
from tests.support.cli import call, processes_with, say, together, until

pytestmark = pytest.mark.slow


def echo(server="t", text="hello"):
    return call("mcp", call=f"{server}__echo", arguments={"text": text})


def configure(redea, **servers):
    redea.home.mkdir(exist_ok=True)
    (redea.home / "mcp.json").write_text(json.dumps({"mcpServers": servers}))


def test_an_unreachable_server_costs_the_first_turn_nothing(redea, tmp_path):
    mute = Stdio(tmp_path, "mute")
    configure(redea, mute=mute.entry)
    redea.env["PYTHONPROFILEIMPORTTIME"] = "1"
    imports = redea.run([say("Done.")], "--set", "mcp.start_timeout=1e6").stderr
    assert "MCP servers, through the mcp tool: mute." in redea.sent(0)
    assert not mute.heard("server/discover")
    assert "redea.mcp.tool" in imports
    assert not [heavy for heavy in ("mcp_types", "pydantic", "jsonschema") if heavy in imports]


def test_in_plan_mode_a_servers_tool_needs_an_approval_or_a_rule(redea, stdio):
    configure(redea, t=stdio.entry, u=stdio.entry)
    script = [echo("t"), echo("u"), say("My plan.")]
    redea.run(script, "--plan", "--set", 'policy.allow=["mcp__t__echo"]', status=3)
    assert redea.statuses() == ["ok"]
    assert "u__echo" in redea.events("approval_requested")[0]["summary"]
    redea("approve", "s")
    assert "My plan." in redea("resume", "s", status=3).stderr and redea.statuses() == ["ok", "ok"]


def test_the_prefix_survives_a_reconnection_and_a_new_server(redea, stdio):
    secret = {"env": {"API_TOKEN": "hunter2-abc"}}
    configure(redea, t=stdio.entry | secret)
    dies, shows = call("mcp", call="t__die"), call("mcp", call="t__surroundings")
    redea.run([call("mcp", search="t"), dies, shows, say("Done."), echo("late"), say("Again.")])
    configure(redea, t=stdio.entry | secret, late=stdio.entry)
    redea("resume", "s", "Once more.")
    assert redea.statuses() == ["ok", "unknown", "ok", "ok"]
    assert "mcp tool: late, t." in redea.sent()
    assert "[redacted:API_TOKEN]" in redea.sent()
    (redea.home / "mcp.json").unlink()
    assert b"hunter2" not in redea.stored()
    assert not processes_with(stdio.marker)
    redea.assert_healthy()


def test_after_kill_9_no_process_is_left_and_the_call_is_not_repeated(redea, tmp_path):
    server = Stdio(tmp_path, "stubborn")
    configure(redea, t=server.entry)
    script = [call("mcp", call="t__daemon"), call("mcp", call="t__hang"), say("Done.")]
    process = redea.start(script)
    until(lambda: "hang" in server.calls())
    assert len(processes_with(server.marker)) == 3
    process.kill()
    until(lambda: not processes_with(server.marker))
    redea("resume", "s")
    assert redea.statuses() == ["ok", "unknown"]
    assert server.calls() == ["daemon", "hang"]


def test_an_interrupt_cancels_the_call(redea, stdio):
    configure(redea, t=stdio.entry)
    process = redea.start([call("mcp", call="t__hang"), say("Done.")])
    until(stdio.calls)
    process.send_signal(2)
    assert "Traceback" not in process.communicate()[1]
    assert (process.returncode, redea.statuses()) == (130, ["cancelled"])
    assert stdio.heard("notifications/cancelled")
    assert not processes_with(stdio.marker)


def test_a_projects_servers_wait_for_trust_and_obey_rules(redea, stdio):
    redea.write(".mcp.json", json.dumps({"mcpServers": {"t": stdio.entry}}))
    untrusted = redea("run", *redea.serve([echo(), say("Done.")]), "Try.")
    assert "redea trust" in untrusted.stderr
    assert not stdio.heard("initialize")
    redea("trust")
    first = together(call("mcp", search="t"), call("mcp", call="t__die"), echo())
    rules = ["--mode", "ask", "--set", "policy.deny=mcp__t__die"]
    redea.run([first, echo(text="again"), say("Done.")], *rules, status=3)
    [request] = redea.events("approval_requested")
    assert (request["rules"], stdio.calls()) == (["tool(mcp__t__echo)"], [])
    assert "t__echo" in request["summary"]
    redea("approve", "s", "--scope", "session")
    redea("resume", "s")
    assert redea.statuses() == ["ok", "denied", "ok", "ok"]


def test_a_tool_may_be_called_by_name_and_no_argument_is_dropped(redea):
    stdio = Stdio(redea.root, "closed")
    configure(redea, t=stdio.entry)
    extra = call("mcp", call="t__echo", arguments={"text": "x", "dry_run": True})
    redea.run([call("mcp__t__echo", text="hello", description="Greet"), extra, say("Done.")])
    assert redea.statuses() == ["ok", "error"] and "hello" in redea.texts()[0]
    assert "no argument `dry_run`. It takes: text" in redea.texts()[1]
    assert len(stdio.heard("tools/call")) == 1
