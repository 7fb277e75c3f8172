"""A run's result tells the truth: its answer, its outcome, and what it cost."""

import json
import signal

import pytest

from tests.support import scripted_model
from tests.support.box_refusing import refusing
from tests.support.cli import APIS, REDEA, bash, call, say

pytestmark = pytest.mark.slow

REPORT = (
    "The parser dropped the last field of each line.\n"
    "I fixed that in parse(), and all 14 tests pass. The writer has the same fault."
)
PRICE = ["--set", "model.price={input = 1000, output = 1000}"]
IMPATIENT = ["--set", "shell.patience=0.2"]


def todo(*texts, status="open"):
    return call("todo", items=[{"text": text, "status": status} for text in texts])


def stats(redea):
    return json.loads(redea("stats", "s", "--json").stdout)


def alerts(redea, word):
    return [alert["text"] for alert in redea.events("alert") if word in alert["text"]]


# The answer


@pytest.mark.parametrize("report", [REPORT, "Corrigi o erro em parse()."])
def test_the_report_outlasts_a_reminder(redea, report):
    script = [todo("fix"), say(report), todo("fix", status="done"), say("Marked as done.")]
    assert redea.run(script).stdout == f"{report}\n\nMarked as done.\n"
    redea.assert_healthy()


def test_a_short_report_outlasts_a_wordy_remark(redea):
    remark = "The review is finished, as I described above, and nothing more is left to do. " * 4
    script = [todo("fix"), say(REPORT), todo("fix", status="done"), say(remark)]
    assert redea.run(script).stdout.startswith(REPORT)


def test_the_report_outlasts_several_directors(redea):
    script = [todo("a"), say(REPORT), say("Not needed."), bash("touch ok"), say("Fixed.")]
    done = redea.run(script, "--verify", "test -e ok")
    assert done.stdout == f"{REPORT}\n\nNot needed.\n\nFixed.\n"


def test_a_new_report_replaces_the_old_and_a_new_prompt_starts_afresh(redea):
    again = "The check needed a file named ok, which I made. The parser is fixed, and tests pass."
    script = [say(REPORT), bash("touch ok"), say(again), say("Yes.")]
    assert redea.run(script, "--verify", "test -e ok").stdout == f"{again}\n"
    assert redea("resume", "s", "Sure?").stdout == "Yes.\n"


def test_a_remark_does_not_spoil_an_answer_in_json(redea):
    script = [todo("a"), say('{"n": 1}'), todo("a", status="done"), say("Marked as done.")]
    schema = redea.write("schema.json", '{"type": "object"}')
    assert redea.run(script, "--schema", schema).stdout == '{"n": 1}\n'


DROP = "Drop the legacy table"


@pytest.mark.parametrize("then", [[], [todo(DROP)]])
def test_what_the_user_stopped_is_not_urged(redea, then):
    process = redea.start([todo(DROP), bash("touch begun; sleep 300"), *then, say("Stopped.")])
    redea.await_file("begun")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert redea("resume", "s", "Stop. Do not drop anything.").stdout == "Stopped.\n"
    assert "to-dos are open" not in redea.sent()


def test_what_the_user_denied_is_not_urged_but_a_later_plan_is(redea):
    script = [todo(DROP), bash("touch dropped"), todo(DROP, "docs"), say("Left."), say("No.")]
    redea.run(script, "--mode", "ask", status=3)
    redea("deny", "s")
    redea("resume", "s")
    assert "to-dos are open:\\n- docs\\nFinish" in redea.sent()


# Slow commands


def release_after(redea, words):
    """A hook that lets a command go on once the model has been sent these words."""
    return lambda record: words in json.dumps(record.body) and redea.write("go", "")


@pytest.mark.parametrize(
    "command", [REDEA, refusing("docker", *REDEA)], ids=["namespaces", "landlock"]
)
@pytest.mark.parametrize("daemon", ["", "sleep 300 &"])
def test_a_slow_command_is_waited_for(redea, monkeypatch, command, daemon):
    monkeypatch.setattr("tests.support.cli.REDEA", command)
    slow = f"until [ -e go ]; do sleep 0.02; done; sleep 1; {daemon} touch whole; echo $((6*7))x"
    script = [bash(slow), say(REPORT), say("Waiting."), say("It went well.")]
    flags = [*IMPATIENT, "--verify", "test -e whole"]
    done = redea.run(script, *flags, before_reply=release_after(redea, "have not finished"))
    assert done.stdout.startswith(REPORT) and done.stdout.endswith("It went well.\n")
    assert "exit status 0" in redea.sent() and "42x" in redea.sent()
    assert [check["passed"] for check in redea.events("checked")] == [True]
    redea.assert_healthy()


def test_the_model_can_give_up_a_slow_command(redea):
    script = [bash("sleep 300"), say("Up."), call("job", action="kill", id=1), say("Stopped.")]
    assert redea.run(script, *IMPATIENT).stdout == "Stopped.\n" and len(redea.turns) == 4


def test_the_wait_for_a_slow_command_obeys_the_deadline(redea):
    script = [bash("sleep 300"), say("Begun."), say("Waiting."), say("It was cut short.")]
    redea.run(script, *IMPATIENT, "--deadline", "5", status=4)
    assert redea("resume", "s", "--deadline", "300").stdout.endswith("It was cut short.\n")
    assert "was killed" in redea.sent()


# Loops


@pytest.mark.parametrize(
    ("command", "rounds"),
    [
        ("echo failed in 0.$(date +%N)s; false", 8),
        ("date --rfc-3339=ns; cat /proc/sys/kernel/random/uuid | tr a-f 1-6; mktemp -u; false", 8),
        ("python3 -c 'import os; print(object(), os.urandom(24).hex()); exit(1)'", 8),
        ("seq 20000; false", 8),
        ("tr -dc a-z < /dev/urandom | head -c 20; false", 32),
        ("date +%N >> log; false", 26),
        ("(date +%T.%N; false) | tail -1", 32),
    ],
)
def test_a_loop_is_stopped_whatever_varies_in_its_output(redea, command, rounds):
    assert "repeated the same" in redea.run([bash(command) | {"repeat": 300}], status=1).stderr
    assert len(redea.turns) == rounds


@pytest.mark.parametrize(("polls", "status", "steps"), [(40, 0, 42), (300, 1, 129)])
def test_polling_for_a_job_is_allowed_but_not_for_ever(redea, polls, status, steps):
    script = [bash("sleep 300", background=True), bash("cat result") | {"repeat": polls}]
    redea.run([*script, say("Done.")], status=status)
    assert len(redea.turns) == steps and redea.sent().count("You are repeating") == status


def test_a_failing_command_that_gets_further_may_be_repeated(redea):
    redea.run([bash("echo >> /tmp/n; wc -l < /tmp/n; false") | {"repeat": 14}, say("Done.")])
    assert "You are repeating" not in redea.sent()


# Spending


def test_the_usage_of_replies_that_were_cut_counts(redea):
    redea.run([say("Done.") | {"fault": {"cut_after": 3, "times": 2}}], *PRICE)
    tokens = sum(request.prompt_bytes // 4 for request in redea.model.requests)
    found = stats(redea)
    assert (found["steps"], found["input_tokens"]) == (1, tokens) and found["cost"] > tokens / 1000
    exported = json.loads(redea("export", "s", "--format", "atif").stdout)
    assert exported["final_metrics"]["total_cost_usd"] == pytest.approx(found["cost"])


def test_failed_requests_use_up_the_budget(redea):
    cut = say("Done.") | {"fault": {"cut_after": 3, "times": 9}}
    redea.run([cut], *PRICE, "--max-cost", "0.1", status=4)
    assert len(redea.model.requests) == 1


@pytest.mark.parametrize("events", [1, 3])  # before and after the first text
def test_the_usage_of_an_interrupted_reply_counts(redea, events):
    hanging = say("Half of an answer.") | {"fault": {"cut_after": events, "hang": True}}
    redea.run([hanging], *PRICE, "--deadline", "4", status=4)
    assert stats(redea)["input_tokens"] == redea.model.requests[0].prompt_bytes // 4


def test_summaries_that_came_to_nothing_count(redea, monkeypatch):
    redea.run([bash("true"), say("Done.")], *PRICE)
    monkeypatch.setattr(scripted_model, "SIDE_TEXT", " ")
    redea("compact", "s")
    assert redea.events("compaction")[0]["method"] == "cut"
    assert stats(redea)["input_tokens"] == sum(r.prompt_bytes // 4 for r in redea.model.requests)


@pytest.mark.parametrize(("hang", "status"), [(False, 1), (True, 4)])
def test_a_directors_request_counts_when_it_is_cut_or_interrupted(redea, hang, status):
    flags = redea.serve([say("Done.")])
    plan, cut = redea.model.plan, scripted_model.Fault(cut_after=2, hang=hang)

    def cut_side_requests(dialect, body, record):
        reply, delay, fault = plan(dialect, body, record)
        return reply, delay, cut if record.step is None else fault

    redea.model.plan = cut_side_requests
    redea(
        "run", *flags, "--session", "s", "--goal", "Any.", "--deadline", "5", "Go.", status=status
    )
    assert len(redea.model.requests) == 2
    assert stats(redea)["input_tokens"] == sum(r.prompt_bytes // 4 for r in redea.model.requests)


def test_a_check_has_its_own_time(redea):
    redea.run([say("Done.")], "--verify", "touch made; sleep 0.1")
    spent = sum(check["seconds"] for check in redea.events("checked"))
    assert spent and stats(redea)["seconds"]["checks"] == pytest.approx(spent, abs=0.001)


def test_a_poor_hit_rate_is_said_once_with_its_cause(redea):
    redea.run([bash("seq 3000"), *[say("ok")] * 4])
    assert not alerts(redea, "cache")
    modes = ("read-only", "auto", "read-only")
    shown = "".join(redea("resume", "s", "--mode", mode, "Again.").stderr for mode in modes)
    assert shown.count("The cache hit rate is") == 1 and "change of mode" in shown


# The model


def test_another_model_behind_the_same_name_is_said_once(redea):
    def serve_as(name):
        redea.model.plan = lambda dialect, body, record: plan(
            dialect, body | {"model": name}, record
        )

    redea.run([say("ok")] * 4)
    plan = redea.model.plan
    serve_as("scripted-2")
    for _ in range(2):
        redea("resume", "s", "Again.")
    serve_as("other-1")
    redea("resume", "s", "--model", "anthropic/other", "Again.")
    (said,) = alerts(redea, "answered by")
    assert "scripted-2" in said


PRINTED = '```json\n{"name": "bash", "arguments": {"command": "touch ran"}}\n```'


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("text", [PRINTED, f"It holds:\n{PRINTED}"])
def test_text_is_never_run(redea, api, text):
    redea.write("notes.md", PRINTED)
    done = redea.run([call("read", path="notes.md"), say(text)], api=api)
    assert done.stdout == f"{text}\n" and not (redea.workspace / "ran").exists()


def test_a_user_learns_how_to_have_printed_calls_run(redea):
    advice = redea.run([say(PRINTED)]).stderr.partition("so, set '")[2].partition("'")[0]
    redea("run", *redea.serve([say(PRINTED), say("Done.")]), "--set", advice, "Go.")
    assert (redea.workspace / "ran").exists()


def test_a_call_in_the_wrong_form_is_no_answer(redea):
    right = '<tool name="write"><path>a</path><content>x</content></tool>'
    script = [say("<write><path>a</path><content>x</content></write>"), say(right), say("Done.")]
    done = redea.run(script, "--set", "model.tool_protocol=xml", text_tools=True)
    assert (done.stdout, redea.read("a")) == ("Done.\n", "x")
    assert '<tool name="write"><path>...</path>' in redea.texts()[0]
    redea.assert_healthy()


SCHEMA = {"type": "object", "required": ["n"]}
NAMED = {"name": "count", "strict": True, "schema": SCHEMA}


@pytest.mark.parametrize(
    "wrapped",
    [
        NAMED,
        {"type": "json_schema", "json_schema": NAMED},
        {"format": {"type": "json_schema", **NAMED}},
        {"name": "count", "input_schema": SCHEMA},
    ],
)
def test_a_schema_in_a_providers_wrapper_is_enforced(redea, wrapped):
    path = redea.write("schema.json", json.dumps(wrapped))
    assert redea.run([say("{}"), say('{"n": 1}')], "--schema", path).stdout == '{"n": 1}\n'


def test_an_example_is_not_taken_for_a_schema(redea):
    path = redea.write("schema.json", '{"name": "string", "age": "number"}')
    assert "any answer would fit" in redea.run([], "--schema", path, status=2).stderr


# Changed checks


@pytest.fixture
def project(redea):
    redea.write("calc.py", "def add(a, b):\n    return a - b\n")
    redea.write("test_calc.py", "from calc import add\n\nassert add(1, 2) == 3\n")
    redea.write("check.sh", "python3 -B test_calc.py\n")


FIX = bash("sed -i 's/-/+/' calc.py")


@pytest.mark.parametrize(
    ("steps", "changed"),
    [
        ([bash(": > test_calc.py")], ["test_calc.py"]),
        ([bash("echo true > check.sh")], ["check.sh"]),
        ([FIX], []),
        ([FIX, call("write", path="test_more.py", content="")], []),
        ([bash("cp test_calc.py /tmp; : > test_calc.py"), FIX, bash("cp /tmp/test_calc.py .")], []),
    ],
)
def test_the_result_says_if_the_check_was_changed(redea, project, steps, changed):
    done = redea.run([*steps, say("Done.")], "--verify", "sh check.sh", "--json")
    assert json.loads(done.stdout.splitlines()[-1])["changed_checks"] == changed
    for shown in (done.stderr, redea("wait", "s").stderr, redea("show", "s").stdout):
        assert shown.count(f"changed files that it ran: {''.join(changed)}") == len(changed)
