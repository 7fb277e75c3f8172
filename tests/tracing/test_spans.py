import json

import msgspec

from redea.tracing.spans import Bookmark, SpanBuilder
from tests.tracing.story import CHILD, PARENT


def project(events, session="s", **options):
    spans = SpanBuilder(Bookmark(session), **options)
    return [span for event in events if (span := spans.add(event))]


def test_one_tree_across_a_crash_a_subagent_and_a_later_run():
    failed, chat, task, malformed, last, run, later = project(PARENT)
    child_chat, child = project(CHILD, "s.child")
    every = [failed, chat, task, malformed, last, run, later, child_chat, child]
    assert len({span.trace for span in every}) == 1
    assert len({span.id for span in every}) == len(every)
    assert {span.parent for span in (failed, chat, task, malformed, last, later)} == {run.id}
    assert (run.parent, child.parent, child_chat.parent) == ("", task.id, child.id)
    assert (run.name, run.end - run.start) == ("invoke_agent redea", 12)
    assert [name for _, name in run.marks] == ["redea.resumed"]
    assert (task.name, task.end - task.start) == ("execute_tool task", 3)
    assert task.attributes["redea.attempts"] == 2
    assert [span for span in every if "error.type" in span.attributes] == [failed, malformed, later]


def test_a_reply_follows_the_conventions():
    chat = project(PARENT)[1]
    assert (chat.name, chat.kind, chat.end - chat.start) == ("chat pro", "client", 0.75)
    assert {k[7:]: v for k, v in chat.attributes.items() if k.startswith("gen_ai.")} == {
        "operation.name": "chat",
        "conversation.id": "s",
        "provider.name": "gcp.gemini",
        "request.model": "pro",
        "response.model": "pro-1",
        "response.finish_reasons": ["tool_call"],
        "usage.input_tokens": 100,
        "usage.output_tokens": 20,
        "usage.cache_read.input_tokens": 60,
        "usage.cache_creation.input_tokens": 30,
    }


def test_content_comes_only_when_asked_for_and_only_once():
    assert "PRIVATE" not in repr(project(PARENT))
    _, chat, task, _, last, *_ = (span.attributes for span in project(PARENT, content=True))
    assert json.loads(chat["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "PRIVATE prompt"}]}
    ]
    assert task["gen_ai.tool.call.arguments"] == '{"prompt": "PRIVATE"}'
    assert task["gen_ai.tool.call.result"] == "PRIVATE result"
    assert [m["role"] for m in json.loads(last["gen_ai.input.messages"])] == ["tool", "tool"]


def test_a_bookmark_holds_no_content_and_is_enough_to_go_on_from():
    for cut in range(len(PARENT)):
        before = SpanBuilder(Bookmark("s"), content=True)
        done = sum(bool(before.add(event)) for event in PARENT[:cut])
        saved = msgspec.json.encode(before.at)
        assert b"PRIVATE" not in saved
        after = SpanBuilder(msgspec.json.decode(saved, type=Bookmark))
        assert list(filter(None, map(after.add, PARENT[cut:]))) == project(PARENT)[done:]


def test_a_fork_has_a_trace_of_its_own():
    assert project(PARENT, "fork")[0].trace != project(PARENT)[0].trace
