import json

import pytest

from redea.config.paths import find_paths
from tests.support.cli import APIS, bash, say
from tests.support.scripted_model import Rejected

pytestmark = pytest.mark.slow

PRICE = ["--set", "model.price={input = 1000, output = 1000}"]


def failing(step, **fault):
    return step | {"fault": fault}


@pytest.mark.parametrize("api", APIS)
def test_passing_faults_are_retried_and_no_call_runs_twice(redea, api):
    step = bash("echo x >> ledger")
    script = [
        failing(step, status=529, retry_after=0),
        failing(step, cut_after=3),
        failing(step, hang=True),
        say("Done."),
    ]
    done = redea.run(script, "--set", "model.silence_timeout=1", api=api)
    assert redea.read("ledger") == "x\n" * 3
    assert len(redea.events("request_failed")) == 3 and "Retrying in" in done.stderr
    redea.assert_healthy()


def test_retry_after_is_obeyed(redea):
    redea.run([failing(say("ok"), status=429, retry_after=1.5)])
    first, second = redea.model.requests
    assert second.arrived - first.finished >= 1.5


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_what_cannot_succeed_is_not_retried_and_can_be_resumed(redea, status):
    done = redea.run([failing(say("ok"), status=status)], status=1)
    assert done.stderr.count(f"HTTP {status}.") == 1 and len(redea.model.requests) == 1
    assert redea("resume", "s").stdout == "ok\n"


def test_a_crash_does_not_reset_the_retries(redea):
    step = failing(say("ok"), status=500, retry_after=0.5, times=99)
    process = redea.start([step], "--set", "retry.attempts=3")
    while "Retrying" not in process.stderr.readline():
        pass
    process.kill()
    process.wait()
    assert "Gave up after 4 attempts" in redea("resume", "s", status=1).stderr
    assert len(redea.events("request_failed")) == 4


def test_a_fallback_takes_over_for_one_run(redea):
    script = [failing(bash("true"), status=500, retry_after=0, times=2), say("One."), say("Two.")]
    redea.run(script, "--set", "retry.attempts=1", "--set", "model.fallback=anthropic/spare")
    redea("resume", "s", "Again.")
    assert [r.body["model"] for r in redea.turns] == ["spare", "spare", "scripted"]


def test_a_long_usage_limit_ends_the_run_unless_the_user_will_wait(redea):
    done = redea.run([failing(say("ok"), status=429, retry_after=7200, times=2)], status=1)
    assert "retry.wait_for_quota" in done.stderr
    process = redea.spawn("resume", "s", "--set", "retry.wait_for_quota=true")
    while "Retrying in 2 h 0 min" not in (line := process.stderr.readline()):
        assert line
    process.terminate()
    assert process.wait() == 143


def test_empty_replies_are_nudged_and_then_fail(redea):
    assert "empty replies" in redea.run([say(" ")] * 5, status=1).stderr
    assert len(redea.turns) == 3
    redea.assert_healthy()


def test_an_answer_cut_by_the_output_limit_is_continued(redea):
    done = redea.run(
        [failing(say("The first half"), finish_reason="length"), say(" and the rest.")]
    )
    assert done.stdout == "The first half and the rest.\n"
    redea.assert_healthy()


def reject(word, message):
    def check(record):
        if word in json.dumps(record.body["messages"]):
            raise Rejected(message)

    return check


@pytest.mark.parametrize("message", ["messages.4.content.0: invalid", "Something is wrong."])
def test_a_rejected_block_is_set_aside(redea, message):
    script = [bash("echo POI''SON"), bash("echo fine"), say("Done.")]
    assert "set aside" in redea.run(script, before_reply=reject("POISON", message)).stderr
    assert len(redea.events("set_aside")) == 1 and "fine" in redea.sent()


def test_a_rejected_prompt_does_not_brick_the_session(redea):
    redea.run([say("ok")] * 3, prompt="POISON", before_reply=reject("POISON", "No."), status=1)
    assert redea("resume", "s", "In other words.").stdout == "ok\n"


def test_rejected_reasoning_is_dropped_once(redea):
    script = [bash("true") | {"thinking": "Hm."}, say("Done.")]
    refusal = reject("signature", "messages.2.content.0: Invalid `signature` in `thinking` block.")
    assert "reasoning" in redea.run(script, before_reply=refusal).stderr
    assert [event["what"] for event in redea.events("set_aside")] == ["reasoning"]


def test_the_provider_can_change_within_a_session(redea):
    script = [
        bash("echo one") | {"thinking": "Hm."},
        say("One."),
        bash("echo two"),
        say("Two."),
        say("Three."),
    ]
    redea.run(script)
    for api, answer in (("openai-chat", "Two.\n"), ("anthropic", "Three.\n")):
        flags = ["--model", f"{api}/other", "--base-url", redea.model.url + APIS[api]]
        assert redea("resume", "s", *flags, "Go on.").stdout == answer
    assert [event["reason"] for event in redea.events("epoch")] == ["start", "model", "model"]
    redea.assert_healthy(appended=False)


def test_the_step_limit_holds_for_the_session_and_says_what_is_open(redea):
    todo = {"name": "todo", "arguments": {"items": [{"text": "alpha", "status": "done"}, "beta"]}}
    script = [{"tool_calls": [todo]}, bash("touch {i}") | {"repeat": 3}, say("Done.")]
    error = redea.run(script, "--max-steps", "2", status=4).stderr
    assert "Finished: 2 steps and 2 calls; alpha; changed" in error and "Open: beta" in error
    redea("resume", "s", status=4)
    assert len(redea.turns) == 2
    assert (
        redea("resume", "s", "--max-steps", "5", "--set", "guards.todos=false").stdout == "Done.\n"
    )
    redea.assert_healthy()


def test_the_cost_limit(redea):
    assert "price" in redea.run([], "--max-cost", "1", status=2).stderr
    redea.run([bash("echo {i}") | {"repeat": 20}], "--max-cost", "2.5", *PRICE, status=4)
    costs = [reply["cost"] for reply in redea.events("assistant_message")]
    assert sum(costs[:-1]) < 2.5 <= sum(costs)
    assert json.loads(redea("stats", "s", "--json").stdout)["cost"] == pytest.approx(sum(costs))


@pytest.mark.parametrize("step", [bash("sleep 300"), failing(say("late"), hang=True)])
def test_the_deadline_cuts_into_a_call_or_a_request(redea, step):
    redea.run([step, say("Done.")], "--deadline", "2", status=4)
    redea("resume", "s", status=4)
    redea("resume", "s", "--deadline", "200")
    redea.assert_healthy()


def test_an_address_in_a_file_gets_no_other_providers_requests(redea):
    own = redea.serve([say("Mine.")], api="openai-chat")[-1]
    other = redea.serve([say("Theirs.")])[-1]
    config = find_paths(redea.env).config_file
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(f'[model]\nname = "custom/llama"\nbase_url = "{own}"')
    done = redea("run", "--model", "anthropic/x", "Go.", env={"ANTHROPIC_BASE_URL": other})
    assert done.stdout == "Theirs.\n" and "is for custom/llama" in done.stderr
    assert redea("run", "Go.").stdout == "Mine.\n"
