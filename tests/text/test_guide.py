"""When a guided model must make a call, when it may end, and which tools it is offered."""

import json

import pytest

from redea.inference.text.syntax import render_call
from redea.session.messages import Assistant, Call, Result, Results, Text, User
from tests.support.cli import say
from tests.text.test_conversation import body, profile
from tests.text.toolbox import TOOLS

TASK = User("Go.")
CHECK_FAILED = [Assistant((Text("Done."),)), User("No.", by_harness=True, check_failed=True)]
RULE = (
    '{model = "scripted", tool_protocol = "json", grammar = "yes", examples = true, guided = true}'
)


def step(status, name="bash", **fields):
    call = Call(id="", name=name, arguments="{}")
    return [Assistant((call,)), Results((Result("", name, status, "Error: denied.", **fields),))]


def grammar(messages, tools=TOOLS, guided=True):
    chosen = profile(tool_protocol="json", grammar="yes", examples=True, guided=guided)
    return body(chosen, [TASK, *messages], tools=tools)["grammar"]


def must_call(rules):
    return rules.startswith("root ::= call\n")


def offered(rules):
    return {tool.name for tool in TOOLS if f'\\"name\\": \\"{tool.name}\\"' in rules}


@pytest.mark.parametrize(
    ("messages", "required"),
    [
        ([], False),
        (step("ok"), False),  # whatever its text says
        (step("error"), True),
        (step("error") * 2, True),
        (step("error") * 3, False),
        (step("error") * 3 + step("ok") + step("error"), True),
        (step("error") + step("ok"), False),
        ([*step("error"), User("Stop.")], False),
        ([*step("error"), User("Summarise.", by_harness=True)], False),
        (CHECK_FAILED, True),
        (step("denied"), False),
        (step("cancelled"), False),
        (step("unknown"), False),
        (step("error", blocked=True), False),
        (step("denied") + step("error"), False),
        (step("denied") + CHECK_FAILED, False),
        ([*step("denied"), User("Try again."), *step("error")], True),
    ],
)
def test_a_failure_requires_a_call_unless_something_was_refused(messages, required):
    assert must_call(grammar(messages)) == required
    assert not must_call(grammar(messages, guided=False))


def test_edit_waits_for_a_success_and_so_does_a_read_that_failed():
    def withheld(messages):
        return {tool.name for tool in TOOLS} - offered(grammar(messages))

    assert withheld([]) == withheld(step("ok") + step("error", "edit")) == {"edit"}
    assert withheld(step("ok") + step("error", "read")) == {"read"}
    assert withheld(step("error", "read") + step("ok")) == set()
    assert offered(grammar(step("error", "read"), tools=TOOLS[:1])) == {"read"}


def calling(name, **arguments):
    return say(render_call("json", name, arguments))


def run(redea, script, *flags):
    """Return whether each request of a run required a call."""
    rule = f"model.rules=[{RULE}]"
    redea.run(script, "--set", rule, *flags, api="openai-chat", text_tools=True)
    redea.assert_healthy()
    return [must_call(turn.body["grammar"]) for turn in redea.turns]


def test_a_run_goes_on_after_an_error_and_after_a_failed_check(redea):
    script = [
        calling("bash", command="false"),
        calling("bash", command="true"),
        say("Answer: Done."),
        calling("bash", command="touch made"),
        say("Answer: Now it is."),
    ]
    assert run(redea, script, "--verify", "test -e made") == [False, True, False, True, False]


def test_refusals_are_told_from_other_errors(redea):
    redea.write("private/a.txt", "x")
    script = [
        calling("read", path="missing.txt"),
        calling("read", path="private/a.txt"),
        calling("write", path="private/b.txt", content="x"),
        calling("bash", command="touch private/b.txt"),
        calling("bash", command="false"),
        say("Answer: I may not."),
    ]
    hidden = json.dumps([str(redea.workspace / "private")])
    assert run(redea, script, "--set", f"sandbox.hide={hidden}") == [False, True, *[False] * 4]
    assert [result.get("blocked", False) for result in redea.results()] == [
        False,
        *[True] * 3,
        False,
    ]
