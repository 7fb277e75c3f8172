"""A provider's safety stop ends the run, wherever it comes, and nothing is tried after it."""

import json

import pytest

from tests.support.cli import bash, call, say, together
from tests.support.gateway import Gateway, error
from tests.support.inference import sse

STOP = {"code": "misalignment_policy_violation", "message": "Blocked."}
WHY = {"misalignment": {"detailed_explanation": "It read another tenant's data."}}
STOPPED = error(403, **STOP)
RUN = ("run", "--session", "s")


def assert_stopped(redea, done):
    assert redea.events("run_ended")[-1]["cause"] == "refusal" and "safety stop" in done.stderr
    assert not redea.events("set_aside") and not (redea.workspace / "after").exists()


@pytest.mark.parametrize(
    "answer",
    [
        error(403, **STOP, **WHY),
        (200, [sse({"type": "error", "error": STOP | WHY})]),
        (200, [sse({"type": "response.failed", "response": {"error": STOP | WHY}})]),
    ],
    ids=["a status", "an event", "a failed response"],
)
def test_it_is_not_retried_and_no_fallback_takes_over(redea, answer):
    script = [bash("true"), bash("touch after"), say("Done.")]
    gateway = Gateway(redea, script, lambda _: len(gateway.requests) == 2 and answer, "openai")
    done = redea(*RUN, *gateway.flags, "--set", "model.fallback=openai/other", "Go.", status=1)
    assert_stopped(redea, done)
    assert len(gateway.requests) == 2 and "Check the key" not in done.stderr
    assert done.stderr.count("It read another tenant's data.") == 1
    assert redea("resume", "s", "I have looked. Go on.").stdout == "Done.\n"
    assert gateway.requests[2].body["input"][:-1] == gateway.requests[1].body["input"]


def test_the_providers_explanation_of_a_refusal_is_shown(redea):
    delta = {"stop_reason": "refusal", "stop_details": {"explanation": "It could do harm."}}
    cut_stream = sse(
        {"type": "message_start", "message": {}}, {"type": "message_delta", "delta": delta}
    )
    gateway = Gateway(redea, [], lambda _: (200, [cut_stream]))
    done = redea(*RUN, *gateway.flags, "Go.", status=1)
    assert_stopped(redea, done)
    assert "The model refused: It could do harm." in done.stderr and len(gateway.requests) == 1


def choice(**fields):
    return {"choices": [fields]}


CALL = {"function": {"name": "bash", "arguments": '{"command": "touch after"}'}}
FILTERED = choice(delta={"tool_calls": [CALL]}, finish_reason="content_filter")


@pytest.mark.parametrize(
    "events",
    [
        [FILTERED, choice(finish_reason="stop"), "[DONE]"],
        [FILTERED, {"error": {"code": 500, "message": "Oh"}}],
        [choice(delta={"refusal": "I cannot."})],
        [choice(finish_reason="error", native_finish_reason="PROHIBITED_CONTENT")],
        [choice(finish_reason="stop", native_finish_reason="SAFETY")],
        [{"promptFeedback": {"blockReason": "OTHER"}, "choices": []}],
    ],
)
def test_a_refusal_holds_however_the_stream_goes_on_and_a_rerun_sends_nothing(redea, events):
    gateway = Gateway(redea, [], lambda _: (200, [sse(*events)]), "custom")
    for _ in range(2):
        assert_stopped(redea, redea(*RUN, *gateway.flags, "Go.", status=1))
    assert len(gateway.requests) == 1


@pytest.mark.parametrize("background", [False, True])
def test_a_subagents_stop_ends_its_parents_run(redea, background):
    first = together(call("task", prompt="Child", background=background), bash("sleep 1"))
    scripts = {"Parent": [first, bash("touch after"), say("Done.")], "Child": [say("No.")]}

    def stop_the_child(sent):
        return "Parent" not in json.dumps(sent.body["messages"][0]) and STOPPED

    gateway = Gateway(redea, scripts, stop_the_child)
    assert_stopped(redea, redea(*RUN, *gateway.flags, "Parent", status=1))
    assert len(gateway.requests) == 2


def stop_side_requests(sent):
    return "tools" not in sent.body and STOPPED


def test_no_other_model_is_asked_for_a_summary_that_was_stopped(redea):
    talk = {"text": "word " * 2000} | bash("echo {i}") | {"repeat": 12}
    gateway = Gateway(redea, [talk, bash("touch after")], stop_side_requests)
    settings = ["--set", "context.window=12000", "--set", "context.summariser=anthropic/small"]
    assert_stopped(redea, redea(*RUN, *gateway.flags, *settings, "Go.", status=1))
    assert [x.body["model"] for x in gateway.requests if stop_side_requests(x)] == ["small"]
    assert stop_side_requests(gateway.requests[-1])


def test_a_stop_of_the_goals_judge_ends_the_run(redea):
    gateway = Gateway(redea, [say("Done."), bash("touch after")], stop_side_requests)
    assert_stopped(redea, redea(*RUN, *gateway.flags, "--goal", "It works", "Go.", status=1))
    assert len(gateway.requests) == 2
