import asyncio
import base64
import io
import json
import sys

import msgspec
import pytest
from PIL import Image

from redea.tools.contract import Refused
from tests.mcp.servers import Stdio, eventually
from tests.support.cli import processes_with


async def test_the_tool_and_the_summary_stay_small_with_fifty_servers(using, stdio):
    many = using({f"server-number-{n}": stdio.entry for n in range(50)}).servers
    assert many.tool.spec == using({}).servers.tool.spec
    assert len(msgspec.json.encode(many.tool.spec)) < 450
    assert len(many.summary()) < 400
    assert many.summary().endswith(" more.")


async def test_search_describe_and_call(using, stdio, tmp_path):
    other = Stdio(tmp_path, "other")
    use = using({"t": stdio.entry, "other": other.entry})
    found = await use(search="t create issues")
    assert found.text.startswith("t__files.createIssue: Open a new ticket")
    assert "echo" not in found.text
    assert "t says: Be brief." in (await use(search="t")).text
    assert '"properties":{"text"' in (await use(describe="t__echo")).text
    said = await use(call="mcp__t__echo", arguments={"text": "olá"})
    assert (said.status, said.text) == ("ok", "olá")
    assert len(stdio.heard("initialize")) == 1
    assert not processes_with(other.marker)


@pytest.mark.parametrize(
    "choice",
    [
        {"disabledTools": ["echo"]},
        {"excludeTools": ["echo"]},
        {"includeTools": ["files.createIssue"]},
    ],
)
async def test_a_tool_that_the_entry_turns_off_is_neither_found_nor_called(using, stdio, choice):
    use = using({"t": stdio.entry | choice})
    found = (await use(search="t")).text
    assert "createIssue" in found and "t__echo" not in found
    assert (await use(call="t__echo", arguments={"text": "x"})).status == "error"
    assert not stdio.heard("tools/call")


async def test_a_servers_own_error_and_an_odd_block_leave_the_outcome_known(using, stdio):
    use = using({"t": stdio.entry})
    refused = await use(call="t__refuse", arguments={"code": -32000, "data": {"why": "down"}})
    assert refused.status == "error" and '"why": "down"' in refused.text
    blocks = [{"type": "text", "text": "created"}, {"type": "hologram"}]
    given = await use(call="t__give", arguments={"content": blocks})
    assert given.status == "ok" and "created" in given.text and "hologram" in given.text


async def test_planning_starts_nothing_and_believes_no_annotation(using, stdio):
    use = using({"t": stdio.entry})
    action = await use.plan(call="t__echo")
    assert (action.target, action.harmless) == ("mcp__t__echo", False)
    assert use.servers.tool.effect == "opaque"
    assert (await use.plan(search="echo")).harmless
    assert not processes_with(stdio.marker)
    for wrong in ({"call": "echo"}, {"call": "t"}, {"describe": "u__x"}, {"arguments": {"a": 1}}):
        with pytest.raises(Refused):
            await use.plan(**wrong)


async def test_only_a_listed_name_is_sent_so_no_spelling_gets_past_a_rule(using, stdio):
    outcome = await using({"t": stdio.entry})(call="t__ECHO")
    assert outcome.status == "error"
    assert "t__echo" in outcome.text
    assert stdio.calls() == []


async def test_results_of_every_kind(using, stdio):
    use = using({"t": stdio.entry})
    Image.new("RGB", (3136, 100)).save(png := io.BytesIO(), "PNG")
    picture = {"type": "image", "mimeType": "image/png"}
    content = [
        picture | {"data": base64.b64encode(png.getvalue()).decode()},
        picture | {"data": "AAAA"},
        {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"},
        {"type": "resource", "resource": {"uri": "file:///a", "text": "inside"}},
    ]
    outcome = await use(call="t__give", arguments={"content": content})
    assert [(image.width, image.size) for image in outcome.images] == [(1568, len(use.kept[0]))]
    assert outcome.text.count("left out") == 2
    assert outcome.text.endswith("[file:///a]\ninside")
    use.ctx.vision = False
    assert not (await use(call="t__give", arguments={"content": content})).images
    result = {"content": [], "structuredContent": {"n": 1}, "isError": True}
    outcome = await use(call="t__give", arguments=result)
    assert (outcome.status, outcome.text) == ("error", '{"n": 1}')
    outcome = await use(call="t__refuse")
    assert (outcome.status, outcome.text) == ("error", "t failed the call: no such ticket.")
    assert (await use(call="t__give", arguments={"content": 7})).status == "unknown"


async def test_a_call_past_its_deadline_is_unknown_cancelled_and_not_repeated(using, stdio):
    use = using({"t": stdio.entry}, settings={"mcp.timeout": 0.3})
    outcome = await use(call="t__hang")
    assert outcome.status == "unknown"
    assert "mcp.timeout" in outcome.text
    await eventually(lambda: stdio.heard("notifications/cancelled"))
    assert stdio.calls() == ["hang"]


async def test_cancelling_tells_the_server_which_lives_on(using, stdio):
    use = using({"t": stdio.entry})
    call = asyncio.create_task(use(call="t__hang"))
    await eventually(stdio.calls)
    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    await eventually(lambda: stdio.heard("notifications/cancelled"))
    assert (await use(call="t__echo")).status == "ok"
    assert len(stdio.heard("initialize")) == 1


async def test_an_exit_is_noticed_though_a_child_holds_the_pipe(using, stdio):
    use = using({"t": stdio.entry}, settings={"mcp.timeout": 1e6})
    await use(call="t__daemon")
    outcome = await use(call="t__die")
    assert outcome.status == "unknown"
    assert "out of cheese\n[exit status 1]" in outcome.text
    await eventually(lambda: not processes_with(stdio.marker))
    assert (await use(call="t__echo")).status == "ok"
    assert stdio.calls() == ["daemon", "die", "echo"]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": "no-such-program"}, "Cannot run no-such-program"),
        ({"command": "bash -c 'echo bad flag >&2; exit 2'"}, "bad flag\n[exit status 2]"),
        ({"command": "true", "cwd": "missing"}, "workspace/missing"),
        ({"command": "true", "env": {"A": "${UNSET}"}}, "the variable UNSET"),
        ({"command": "true", "args": ["\0"]}, "null byte"),
    ],
)
async def test_a_server_that_cannot_start_is_a_plain_error(using, entry, cause):
    outcome = await using({"t": entry})(call="t__echo")
    assert outcome.status == "error"
    assert cause in outcome.text


async def test_a_server_that_never_greets_is_given_up_and_ended(using, tmp_path):
    mute = Stdio(tmp_path, "mute", "stubborn")
    outcome = await using({"t": mute.entry}, settings={"mcp.start_timeout": 0.5})(call="t__echo")
    assert outcome.status == "error"
    assert "mcp.start_timeout" in outcome.text
    await eventually(lambda: not processes_with(mute.marker))


async def test_a_search_of_all_servers_outlasts_none(using, stdio, tmp_path, monkeypatch):
    monkeypatch.setattr("redea.mcp.tool._WAIT_FOR_SLOW_SERVERS", 0.1)
    mute = Stdio(tmp_path, "mute")
    use = using({"t": stdio.entry, "mute": mute.entry}, settings={"mcp.start_timeout": 1e6})
    outcome = await use(search="ticket")
    assert "t__files.createIssue" in outcome.text
    assert "mute has not answered yet" in outcome.text
    await use.servers.close()
    assert not processes_with(mute.marker)


async def test_closing_leaves_no_process(using, tmp_path):
    server = Stdio(tmp_path, "stubborn")
    use = using({"t": server.entry})
    await use(call="t__daemon")
    await eventually(lambda: len(processes_with(server.marker)) == 3)
    await use.servers.close()
    assert not processes_with(server.marker)


async def test_a_server_gets_no_keys_and_a_launcher_no_folder_that_the_agent_can_write(
    using, tmp_path, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "provider-key")
    entry = Stdio(tmp_path, ".", "${UNSET:-x}").entry | {"env": {"API_TOKEN": "${GIVEN}"}}
    use = using({"t": entry}, environ={"ANTHROPIC_API_KEY": "provider-key", "GIVEN": "s3cr3t-v"})
    text = (await use(call="t__surroundings")).text
    seen = json.loads(text)
    assert seen["env"]["API_TOKEN"] == "s3cr3t-v"
    assert "provider-key" not in text
    assert "s3cr3t-v" not in use.ctx.redactor.text(text)
    assert seen["cwd"] == str(tmp_path / "workspace")
    launched = {"command": "sh", "args": ["-c", 'exec "$0" "$@"', entry["command"], *entry["args"]]}
    other = json.loads((await using({"t": launched})(call="t__surroundings")).text)
    assert other["cwd"] == str(tmp_path / "redea-home/mcp/work")
    assert seen["flags"] == [str(tmp_path / "workspace"), "x"]


async def test_a_servers_root_is_the_workspace(using, stdio, tmp_path):
    said = await using({"t": stdio.entry})(call="t__echo", arguments={"text": "roots"})
    assert said.text == (tmp_path / "workspace").as_uri()


async def test_a_third_party_server(using):
    use = using({"time": {"command": sys.executable, "args": ["-m", "mcp_server_time"]}})
    assert (await use(search="convert timezones")).text.startswith("time__convert_time: ")
    arguments = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    assert "T21:00:00+09:00" in (await use(call="time__convert_time", arguments=arguments)).text
    assert (await use(call="time__convert_time")).status == "error"


BUSY = {"error": {"code": -32000, "message": "busy indexing"}}
LOST = "Any state that earlier calls left in the server is gone."


def page(*tools, **more):
    listed = [
        {"name": t, "inputSchema": {"type": "object"}} if type(t) is str else t for t in tools
    ]
    return {"result": {"tools": listed, **more}}


async def test_an_error_in_reply_to_a_listing_does_not_restart_the_server(using, stdio):
    use = using({"t": stdio.entry})
    await use(call="t__echo", arguments={"then": [BUSY]})
    assert (await use(call="t__echo", arguments={"then": [BUSY, BUSY]})).text == "done"
    outcome = await use(call="t__give")
    assert (outcome.status, outcome.text) == ("error", "t is unavailable: busy indexing.")
    assert (await use(call="t__echo")).text == "done"
    assert (len(stdio.heard("initialize")), stdio.calls()) == (1, ["echo"] * 3)


async def test_a_call_does_not_end_a_slow_one_before_it(using, stdio, tmp_path):
    use = using({"t": stdio.entry})
    slow = asyncio.create_task(use(call="t__echo", arguments={"await": f"{tmp_path}/go"}))
    await eventually(stdio.calls)
    assert "t__echo" in (await use(search="t")).text  # while the server reads nothing
    second = asyncio.create_task(use(call="t__echo"))
    (tmp_path / "go").touch()
    assert [outcome.text for outcome in await asyncio.gather(slow, second)] == ["done", "done"]
    assert len(stdio.heard("initialize")) == 1


async def test_the_model_is_told_once_that_a_server_was_replaced(using, stdio):
    use = using({"t": stdio.entry})
    await use(call="t__die")
    await use(search="t")
    outcome = await use(call="t__echo")
    assert outcome.text[: outcome.value_length] == "done"
    assert LOST in outcome.text and LOST in outcome.alerts[0]
    assert (await use(call="t__echo")).text == "done"


@pytest.mark.parametrize(
    "after",
    [page("b"), page("a", "b", nextCursor=""), {"error": {"code": -32602, "message": "cursor"}}],
)
async def test_an_empty_cursor_is_followed_once(using, stdio, after):
    use = using({"t": stdio.entry})
    await use(call="t__echo", arguments={"then": [page("a", nextCursor=""), after]})
    found = (await use(search="t")).text
    assert ("t__a" in found, "t__b" in found) == (True, "result" in after)
    assert stdio.heard("tools/list")[2:] == [None, {"cursor": ""}]


async def test_a_flawed_tool_costs_only_itself(using, stdio):
    use = using({"t": stdio.entry})
    untyped = {"name": "echo", "inputSchema": {"properties": {}}, "annotations": 7}
    flawed = page("a", untyped, {"name": "bad", "inputSchema": {"required": 1}}, 7)
    await use(call="t__echo", arguments={"then": [flawed] * 3})
    found = (await use(search="t")).text
    assert "t__a" in found and "t__bad" not in found and "`bad` is malformed" in found
    assert (await use(call="t__echo")).text == "done"
