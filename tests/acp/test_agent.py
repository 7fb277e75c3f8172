"""`redea acp` against the SDK's own client."""

import asyncio
import base64
import contextlib
import io
import re

import pytest
from acp import PROTOCOL_VERSION, RequestError, spawn_agent_process
from acp import schema as s
from PIL import Image

from redea.acp.updates import diffs
from tests.mcp.servers import Stdio
from tests.support.cli import REDEA, bash, call, say, together, until
from tests.support.gateway import Gateway
from tests.support.inference import sse

pytestmark = pytest.mark.slow


class Editor:
    def __init__(self, answers):
        self.updates, self.requests, self._answers = [], [], list(answers)
        self.asked = asyncio.Event()

    async def session_update(self, session_id, update, **_):
        self.updates.append(update)

    async def request_permission(self, session_id, tool_call, options, **_):
        self.requests.append((tool_call, options))
        self.asked.set()
        if (answer := self._answers.pop(0)) is None:
            await asyncio.Event().wait()
        return s.RequestPermissionResponse(outcome=s.AllowedOutcome(option_id=answer))

    def of(self, kind):
        return [update for update in self.updates if update.session_update == kind]

    def text(self, kind="agent_message_chunk"):
        return "".join(getattr(update.content, "text", "") for update in self.of(kind))


@contextlib.asynccontextmanager
async def connected(redea, flags, *answers):
    editor = Editor(answers)
    async with spawn_agent_process(editor, *REDEA, "acp", *flags, env=redea.env) as (agent, child):
        hello = await agent.initialize(protocol_version=PROTOCOL_VERSION)
        assert hello.agent_capabilities.load_session
        yield editor, agent
    assert b"Traceback" not in await child.stderr.read()


async def prompt(agent, session, text, *more):
    blocks = [s.TextContentBlock(text=text), *more]
    return (await agent.prompt(session_id=session, prompt=blocks)).stop_reason


async def test_a_session_with_permissions_diffs_plans_and_a_reload(redea):
    path, cwd = redea.write("a.txt", "one\ntwo\n"), str(redea.workspace)
    script = [
        {"thinking": "Hm.", **call("todo", items=[{"text": "Edit", "status": "done"}])},
        call("edit", path="a.txt", old="two", new="2"),
        bash("touch no"),
        call("ask", question="Which?", choices=["Red", "Blue"]),
        say("All done, and this is long enough to come in several pieces."),
        say("Back."),
    ]
    flags = redea.serve(script)
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    encoded = base64.b64encode(picture.getvalue()).decode()
    notes = s.TextResourceContents(uri="file:///my%20notes.txt", text="Unsaved words")
    context = [
        s.ImageContentBlock(data=encoded, mime_type="image/png"),
        s.EmbeddedResourceContentBlock(resource=notes),
    ]
    async with connected(redea, flags, "once", "deny", "choice-1") as (editor, agent):
        new = await agent.new_session(cwd=cwd, mcp_servers=[])
        session = new.session_id
        assert new.modes.current_mode_id == "auto"
        await agent.set_session_mode(session_id=session, mode_id="ask")
        assert await prompt(agent, session, "Go.", *context) == "end_turn"
    assert (editor.text(), editor.text("agent_thought_chunk")) == (script[4]["text"], "Hm.")
    assert [(e.content, e.status) for e in editor.of("plan")[0].entries] == [("Edit", "completed")]
    (edit, _), (command, options), _ = editor.requests
    change = edit.content[0]
    assert (change.path, change.old_text, change.new_text) == (str(path), "one\ntwo\n", "one\n2\n")
    assert "touch no" in command.content[0].content.text and "touch" in options[2].name
    ends = [u for u in editor.of("tool_call_update") if u.status in ("completed", "failed")]
    assert [u.status for u in ends] == ["completed", "completed", "failed", "completed"]
    assert ends[1].content[0] == change and editor.of("usage_update")[-1].used > 0
    assert all(x in redea.sent() for x in ("answered: Blue", "image/png", "Unsaved words"))
    assert [p.name for p in redea.workspace.iterdir()] == ["a.txt"]

    async with connected(redea, flags) as (editor, agent):
        loaded = await agent.load_session(cwd=cwd, session_id=session, mcp_servers=[])
        assert loaded.modes.current_mode_id == "ask"
        assert await prompt(agent, session, "More.") == "end_turn"
    assert editor.text("user_message_chunk").startswith("Go. @/my notes.txt")
    shown = editor.of("user_message_chunk")[1].content
    assert Image.open(io.BytesIO(base64.b64decode(shown.data))).size == (8, 8)
    assert editor.text() == script[4]["text"] + "Back." and len(editor.of("tool_call")) == 4


async def test_cancelling_plan_mode_and_an_answer_from_elsewhere(redea):
    script = [bash("touch began; sleep 99"), say("The plan."), bash("touch a"), say("Done.")]
    async with connected(redea, redea.serve(script), None) as (editor, agent):
        session = (await agent.new_session(cwd=str(redea.workspace), mcp_servers=[])).session_id
        turn = asyncio.create_task(prompt(agent, session, "Go."))
        await asyncio.to_thread(redea.await_file, "began")
        await agent.cancel(session_id=session)
        assert await turn == "cancelled"
        await agent.set_session_mode(session_id=session, mode_id="plan")
        turn = asyncio.create_task(prompt(agent, session, "Plan it."))
        await editor.asked.wait()
        await asyncio.to_thread(redea, "approve", session)
        assert await turn == "end_turn"
    assert editor.requests[0][0].content[0].content.text == "The plan."
    assert editor.of("current_mode_update")[-1].current_mode_id == "auto"
    assert (redea.workspace / "a").exists()


async def test_the_editors_servers_commands_and_mistakes(redea, tmp_path):
    redea.write(".agents/commands/greet.md", "Greet $ARGUMENTS.")
    entry, cwd = Stdio(tmp_path).entry, str(redea.workspace)
    env = [s.EnvVariable(name="API_TOKEN", value="hunter2-abc")]
    server = s.McpServerStdio(name="t", command=entry["command"], args=entry["args"], env=env)
    script = [call("mcp", call="t__surroundings"), say("Done."), {"fault": {"status": 401}}]
    async with connected(redea, redea.serve(script), "once") as (editor, agent):
        with pytest.raises(RequestError, match="absolute path"):
            await agent.new_session(cwd="here", mcp_servers=[])
        with pytest.raises(RequestError, match="no session gone"):
            await agent.load_session(cwd=cwd, session_id="gone", mcp_servers=[])
        session = (await agent.new_session(cwd=cwd, mcp_servers=[server])).session_id
        with pytest.raises(RequestError, match="Choose from auto"):
            await agent.set_session_mode(session_id=session, mode_id="wild")
        assert await prompt(agent, session, "/greet Ada") == "end_turn"
        assert "Greet Ada." in redea.sent() and "[redacted:API_TOKEN]" in redea.sent()
        with pytest.raises(RequestError, match="401"):
            await prompt(agent, session, "Again.")
        await asyncio.to_thread(until, lambda: editor.of("available_commands_update"))
    offered = editor.of("available_commands_update")[0].available_commands
    assert {command.name for command in offered} == {"greet", "compact"}
    assert "hunter2" not in str(redea.events(session=session))


def test_diffs_of_new_files_and_of_lines_that_look_like_headers():
    new = "--- /dev/null\n+++ b/n\n@@ -0,0 +1 @@\n+x\n\\ No newline at end of file\n"
    old = "--- a/q\n+++ b/q\n@@ -1 +1 @@\n--- a\n+++ b\n"
    found = [(d.path, d.old_text, d.new_text) for d in diffs(new + old, "/w")]
    assert found == [("/w/n", None, "x"), ("/w/q", "-- a\n", "++ b\n")]


async def test_compact_undo_restores_the_history(redea):
    flags = redea.serve([bash("seq 2000"), say("Counted.")])
    async with connected(redea, flags) as (_, agent):
        session = (await agent.new_session(cwd=str(redea.workspace), mcp_servers=[])).session_id
        for text in ("Count.", "/compact", "/compact undo"):
            await prompt(agent, session, text)
    kinds = [event["kind"] for event in redea.events(session=session)]
    assert [kind for kind in kinds if "compaction" in kind] == ["compaction", "compaction_undone"]


async def test_a_refusal_and_the_output_limit_are_stop_reasons(redea):
    delta = {"stop_reason": "refusal", "stop_details": {"explanation": "It could do harm."}}
    refusal = sse(
        {"type": "message_start", "message": {}},
        {"type": "message_delta", "delta": delta},
        {"type": "message_stop"},
    )
    script = [{**say("So"), "fault": {"finish_reason": "length"}}] * 8
    gateway = Gateway(redea, script, lambda _: len(gateway.requests) == 1 and (200, [refusal]))
    async with connected(redea, gateway.flags) as (editor, agent):
        session = (await agent.new_session(cwd=str(redea.workspace), mcp_servers=[])).session_id
        assert await prompt(agent, session, "Go.") == "refusal"
        assert await prompt(agent, session, "Something else.") == "max_tokens"
    assert editor.text().count("It could do harm.") == 1


async def test_a_calls_location_follows_cd_and_its_picture_is_shown(redea):
    Image.new("RGB", (8, 8)).save(redea.write("sub/a.png", ""))
    look, cwd = call("read", path="a.png"), str(redea.workspace)
    flags = redea.serve([together(bash("cd sub"), look), say("Seen."), look, say("Again.")])
    async with connected(redea, flags) as (editor, agent):
        session = (await agent.new_session(cwd=cwd, mcp_servers=[])).session_id
        await prompt(agent, session, "Go.")
        started, ended = editor.of("tool_call_update")[-2:]
        assert [place.path for place in started.locations] == [f"{cwd}/sub/a.png"]
        assert ended.content[-1].content.type == "image"

        editor.updates.clear()
        await agent.resume_session(cwd=cwd, session_id=session)
        await prompt(agent, session, "More.")
    assert editor.text() == "Again."
    assert [u.locations[0].path for u in editor.of("tool_call")] == [f"{cwd}/sub/a.png"]


async def test_a_server_may_have_any_title(redea, tmp_path):
    entry = Stdio(tmp_path).entry
    titles = ["文档", "图片", "文档 docs", "图片 docs"]
    servers = [s.McpServerStdio(name=title, env=[], **entry) for title in titles]
    async with connected(redea, redea.serve([say("Done.")])) as (_, agent):
        new = await agent.new_session(cwd=str(redea.workspace), mcp_servers=servers)
        await prompt(agent, new.session_id, "Go.")
    assert re.search(r"mcp tool: docs, docs-\w{6}, server-\w{6}, server-\w{6}\.", redea.sent())


async def test_a_session_without_a_prompt_can_be_loaded_and_is_listed_only_after_one(redea):
    flags, cwd = redea.serve([bash("touch began; sleep 99")]), str(redea.workspace)
    async with connected(redea, flags) as (_, agent):
        session = (await agent.new_session(cwd=cwd, mcp_servers=[])).session_id
        await agent.load_session(cwd=cwd, session_id=session, mcp_servers=[])
        await agent.set_session_mode(session_id=session, mode_id="ask")
    async with connected(redea, flags, "once") as (_, agent):
        loaded = await agent.load_session(cwd=cwd, session_id=session, mcp_servers=[])
        assert loaded.modes.current_mode_id == "ask"
        assert (await agent.list_sessions()).sessions == []
        turn = asyncio.create_task(prompt(agent, session, "Go."))
        await asyncio.to_thread(redea.await_file, "began")
        await agent.close_session(session_id=session)
        assert await turn == "cancelled"
        [listed] = (await agent.list_sessions(cwd=cwd)).sessions
        assert (listed.session_id, listed.cwd, listed.title) == (session, cwd, "Go.")
        assert (await agent.list_sessions(cwd=f"{cwd}/elsewhere")).sessions == []
        await asyncio.to_thread(redea, "purge", session, "--yes")
        with pytest.raises(RequestError, match="no session"):
            await agent.load_session(cwd=cwd, session_id=session, mcp_servers=[])
