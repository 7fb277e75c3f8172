"""Who may do what."""

import json
import socket
import ssl
import stat
import urllib.request

import msgspec
import pytest
import trustme

from redea.server.app import ROUTES
from redea.session import events as e
from redea.session.changes import Change, Stored, Version
from redea.session.events import Frame, Ruling
from redea.session.messages import Call, Reasoning
from redea.views.spectating import for_spectator
from tests.support.cli import bash, call, say, until
from tests.support.server import read_until

pytestmark = pytest.mark.slow

SECRET = "hunter2-hunter2-hunter2"


def path_of(route, session="s"):
    return route.path.format(
        id=session, seq=1, job=1, share="0" * 8, topic="diff", kind="files", name="b"
    )


def test_each_route_wants_the_right_token(serve):
    server = serve(
        {"Do": [call("task", prompt="Look.", agent="explore"), say("Ok.")], "Look": [say("Seen.")]}
    )
    server.begin()
    (child,) = server.await_status("done")["subagents"]
    spectator, other = server.token("spectator", session="s"), server.token("driver", session="x")
    expired = server.token("driver", seconds=-1)
    for route in ROUTES:

        def status(token, route=route):
            return server.ask(path_of(route), "{}", token=token, method=route.method).status

        assert [status(token) for token in ("", "wrong", expired)] == [401] * 3, route.path
        assert route.driver or route.method == "GET"
        assert not route.driver or status(spectator) == 403, route.path
        assert not (route.everywhere or "{id}" in route.path) or status(other) == 403, route.path
    assert server.ask("/v1/sessions", token=other).body["sessions"] == []
    assert server.get(session=child["id"], token=spectator)["parent"] == "s"
    assert server.ask(f"/v1/sessions?token={server.driver}", token="").status == 401
    assert server.ask("/v1/sessions/none").status == 404

    def statuses_after_rewind(seq):
        rewind = {"seq": seq, "files": False, "preview": False}
        assert server.ask("/v1/sessions/s/rewind", rewind).status == 200
        tokens = spectator, server.token("spectator"), server.driver
        return [server.ask(f"/v1/sessions/{child['id']}/log", token=one).status for one in tokens]

    assert statuses_after_rewind(server.redea.results()[0]["seq"]) == [200, 200, 200]
    assert statuses_after_rewind(server.redea.events("user_message")[0]["parent"]) == [
        404,
        404,
        200,
    ]


def test_a_spectator_sees_no_secret_reasoning_or_file_record(serve, redea):
    redea.write(".env", f"DB_PASSWORD={SECRET}\n")
    step = bash("cat .env; cp .env copy; seq 30000") | {"thinking": "Private musings."}
    server = serve([bash("until [ -e go ]; do sleep 0.05; done"), step, say("Ok.")])
    server.begin()
    token = server.token("spectator")
    streams = [server.stream(rest, token=token) for rest in ("/events", "/view")]
    driver = server.stream()
    redea.write("go", "")
    assert "Private musings." in json.dumps(read_until(driver))
    seen = [read_until(stream) for stream in streams]
    assert [m.id for m in seen[0] if m.id] == [event["seq"] for event in redea.events()]
    output = f"/output/{redea.results()[1]['seq']}"
    seen += [server.get(rest, token=token) for rest in ("", "/log", "/transcript", output)]
    assert "[redacted:DB_PASSWORD]" in seen[-1]
    record = redea.events("files_changed")[-1]["changes"][0]["after"][1]
    for hidden in (SECRET, "musings", record, str(redea.workspace), redea.model.url):
        assert hidden not in json.dumps(seen)
    assert SECRET not in server.get("/diff")["patch"]


@pytest.mark.parametrize(
    "event",
    [
        e.ToolResult(
            "c", "t", "ok", "", facts=(Stored("x", {"text": SECRET}),), view={"text": SECRET}
        ),
        e.Learned((Stored("x", {"k": SECRET}),)),
        e.Configured({"text": SECRET}),
        e.Stacked((Frame("d", {"k": SECRET}, ()),), {"d": SECRET}),
        e.Directed("d", 0, "on_stop", Ruling("push", {"k": SECRET}, pushed=Frame(SECRET, {}, ()))),
        e.ToolStarted("c", "t", "", "read", SECRET, {"text": SECRET}),
        e.FilesPlanned("merge", (Change("a", None, Version("file", SECRET, 0)),)),
        e.Compaction("summary", 1, {1: SECRET}, memory=e.Memory((SECRET,))),
        e.AssistantMessage(
            "", (Reasoning(SECRET), Call("c", "t", "", native={"s": SECRET})), "", ""
        ),
    ],
    ids=lambda event: event.kind,
)
def test_private_fields_are_emptied(event):
    shown = for_spectator(event)
    assert type(shown) is type(event)
    assert SECRET.encode() not in msgspec.json.encode(shown)


def test_tokens_are_hashed_and_revoking_ends_streams_and_shares(serve, redea):
    server = serve([say("Ok.")])
    server.begin()
    secret = redea("token", "--role", "driver", "--name", "bo").stdout.strip()
    share = server.ask("/v1/sessions/s/shares", {}, token=secret).body["secret"]
    brief = server.token("spectator", seconds=4)
    streams = [server.stream(token=token) for token in (brief, secret, share)]
    assert "bo" in redea("token", "--list").stdout
    redea("token", "--revoke", "bo")
    assert all(list(stream) for stream in streams)  # they end
    assert {server.ask("/v1/me", token=token).status for token in (secret, share, brief)} == {401}
    assert stat.S_IMODE((redea.home / "server.db").stat().st_mode) == 0o600
    kept = redea.stored() + server.stop().encode()
    assert not [token for token in (secret, share, server.driver) if token.encode() in kept]


def test_a_driver_cannot_widen_the_server(serve, redea):
    server = serve([say("Ok.")], "--mode", "ask", "--max-steps", "50")
    server.begin(settings={"mode": "read-only"})
    server.await_status("done")
    for values in (
        {"sandbox": "none"},
        {"sandbox": {"add_dirs": [str(redea.root)]}},
        {"mode": "auto"},
        {"network.allow": ["example.org"]},
        {"policy.allow": ["rm"]},
        {"extensions": ["x.py"]},
        {"model.base_url": redea.model.url + "/other"},
        {"model": "openai/other"},
        {"mcp.servers": {"x": {"command": "true"}}},
        {"budget.steps": 51},
        {"run.attended": True},
    ):
        server.command("set", values=values, status=403)
        assert server.ask("/v1/sessions", {"prompt": "Hi.", "settings": values}).status == 403
    assert server.ask("/v1/sessions", {"prompt": "Hi.", "workspace": str(redea.root)}).status == 400
    server.command("set", values={"mode": "ask", "policy.deny": ["rm"], "budget.steps": 9})

    model = ["--model", "anthropic/scripted", "--base-url", redea.model.url]
    (elsewhere := redea.root / "elsewhere").mkdir()
    redea("run", *model, "--session", "far", "-C", elsewhere, "Hi.")
    server.command("prompt", session="far", text="Hi.", status=403)
    elsewhere.rmdir()
    assert server.get(session="far")["standing"]["model"] == "anthropic/scripted"
    redea("run", *model, "--session", "wide", "--sandbox", "none", "--mode", "auto", "Hi.")
    wide = len(redea.events(session="wide"))
    for _ in range(2):  # and again after a rewind to its first settings
        stream = server.stream(session="wide", after=len(redea.events(session="wide")))
        server.command("prompt", session="wide", text="Again.")
        epoch = read_until(stream, "epoch")[-1].data
        assert (epoch["backend"], epoch["mode"]) == ("native", "ask")
        until(lambda: not server.get(session="wide")["standing"]["busy"])
        server.get("/rewind", "wide", body={"seq": wide, "preview": False})


def test_host_origin_size_and_rate(serve):
    server = serve([], "--rate", "3", "--public-url", "https://agent.example.org")
    assert "https://agent.example.org/#token=" in server.greeting
    assert "▄" in server.greeting  # the QR code
    for headers, status in (
        ({"Host": "other.example.org"}, 403),
        ({"Origin": "https://other.example.org"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": server.url}, 200),
        ({"Host": "agent.example.org", "Origin": "https://agent.example.org"}, 200),
    ):
        assert server.ask("/v1/me", headers=headers).status == status, headers
    page = server.ask("/", token="")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert page.headers["referrer-policy"] == "no-referrer"
    assert server.ask("/v1/sessions", "", headers={"Content-Length": str(9 << 20)}).status == 413
    for bad in ("{", "[]", '{"prompt": " "}', '{"prompt": "\\ud800"}', b'{"prompt": "\xff"}'):
        assert server.ask("/v1/sessions", bad).status == 400
    assert any(server.ask("/v1/me").status == 429 for _ in range(300))
    assert server.ask("/v1/me", token=server.token("spectator")).status == 200


def test_wrong_tokens_are_slowed_down_and_lock_nobody_out(serve):
    server = serve([], "--rate", "10000")
    assert server.ask("/v1/me", token="wrong").status == 401
    until(lambda: server.ask("/v1/me", token="wrong").status == 429, pause=0)
    assert server.ask("/v1/me").status == 200


def test_tls_and_mistakes_at_the_start(serve, redea):
    authority, pem = trustme.CA(), redea.root / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    server, context = serve([], "--tls-cert", pem), ssl.create_default_context()
    authority.configure_trust(context)
    client = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    assert json.load(client.open(f"https://127.0.0.1:{server.port}/health")) == {"status": "ok"}
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in redea("serve", "--port", taken.getsockname()[1], status=1).stderr
    assert "--tls-cert" in redea("serve", "--port", 0, "--tls-cert", "none.pem", status=2).stderr


def test_a_driver_cannot_leave_the_sandbox_unless_the_server_allows_it(serve, redea):
    server = serve([bash("touch ~/made", outside=True), say("Done.")])
    server.begin()
    server.await_status("done")
    assert "sandbox.outside is off" in redea.texts()[0]
    server.command("shell", command="touch ~/made", outside=True, status=403)
    for key in ("sandbox.outside", "sandbox.git_login"):
        server.command("set", values={key: True}, status=403)
    server.stop()
    server = serve([say("Done.")], "--set", "sandbox.outside=true")
    server.begin(session="t")
    server.await_status("done", "t")
    assert not (redea.root / "home/made").exists()
    server.command("shell", session="t", command="touch ~/made", outside=True)
    until((redea.root / "home/made").exists)
