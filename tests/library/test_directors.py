import json
from dataclasses import dataclass

import pytest

import redea as lib
from tests.support import scripted_model
from tests.support.cli import bash, call, say


def test_a_failed_gate_cannot_be_talked_past(redea):
    script = [say("Done."), say("Really, it is fine."), bash("touch ok"), say("Fixed.")]
    assert redea.run(script, "--verify", "echo checking; test -e ok").stdout == "Fixed.\n"
    assert "checking" in redea.sent(1)
    redea.assert_healthy()


def test_attempts_at_a_gate_are_bounded_and_it_outlives_the_run(redea):
    done = redea.run([say("Done {i}.") | {"repeat": 20}], "--verify", "test -e ok", status=1)
    assert done.stdout == "" and len(redea.turns) == 5
    redea.write("ok", "")
    assert redea("resume", "s").stdout == "Done 4.\n"


def test_a_pass_is_bound_to_the_files_that_were_checked(redea):
    spoiler = "until [ -e /tmp/checked ]; do sleep 0.01; done; rm ok; touch /tmp/spoiled; sleep 300"
    check = "test -e ok && touch /tmp/checked && until [ -e /tmp/spoiled ]; do sleep 0.01; done"
    script = [bash("touch ok"), bash(spoiler, background=True), say("Done.")]
    redea.run(script, "--verify", check, "--set", "verify.attempts=1", status=1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_answer_fits_the_schema(redea, encoding):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    path = redea.write("schema.json", json.dumps(schema).encode(encoding))
    done = redea.run([say("One."), say('{"n": "1"}'), say('{"n": 1}')], "--schema", path)
    assert json.loads(done.stdout) == {"n": 1}
    redea.assert_healthy()


@pytest.mark.parametrize("text", ["{", '{"type": "thing"}', "[]"])
def test_a_bad_schema_is_refused_first(redea, text):
    assert "schema" in redea.run([], "--schema", redea.write("x", text), status=2).stderr


def test_plan_mode_is_read_only_until_that_version_is_approved(redea):
    script = [bash("touch early"), say("Plan A."), say("Plan B."), bash("touch late"), say("Done.")]
    assert "Plan A." in redea.run(script, "--plan", status=3).stderr
    redea("deny", "s", "--reason", "Too bold.")
    assert "Plan B." in redea("resume", "s", status=3).stderr and "Too bold." in redea.sent()
    redea("approve", "s")
    assert redea("resume", "s").stdout == "Done.\n"
    assert [path.name for path in redea.workspace.iterdir()] == ["late"]
    redea.assert_healthy()


def test_changes_of_mode_keep_the_cached_prompt_and_plan_mode_refuses_what_can_write(redea):
    tool = "import redea\n@redea.tool\ndef ship() -> str:\n    'Ship it.'\n    return 'Shipped.'\n"
    (extension := redea.root / "ship.py").write_text(tool)
    tries = [call("write", path="a", content="x"), call("ship")]
    script = [say("Hello."), say("Asked."), *tries, say("My plan."), *tries, say("Done.")]
    redea.run(script, "--extension", extension)
    redea("resume", "s", "--mode", "ask", "Again.")
    redea("resume", "s", "--mode", "auto", "--plan", "Plan it.", status=3)
    assert redea.statuses() == ["denied", "denied"] and "is read-only: invest" in redea.sent()
    redea("approve", "s")
    redea("resume", "s")
    assert redea.statuses()[2:] == ["ok", "ok"] and "no read-only restrictions" in redea.sent()
    assert [x["mode"] for x in redea.events("epoch")] == ["auto", "ask", "read-only", "auto"]
    redea.assert_healthy()


def test_a_judge_decides_whether_the_goal_is_met(redea, monkeypatch):
    def judge(record):
        if record.step is not None:
            met = (redea.workspace / "report").exists()
            monkeypatch.setattr(scripted_model, "SIDE_TEXT", "YES" if met else "NO: no report.")

    script = [say("Done."), bash("touch report"), say("Now done.")]
    assert (
        redea.run(script, "--goal", "A report exists.", before_reply=judge).stdout == "Now done.\n"
    )
    assert "no report" in redea.sent() and len(redea.events("side_request")) == 2


def test_open_todos_earn_one_reminder(redea):
    assert (
        redea.run([call("todo", items=["docs"]), say("Done."), say("Skipped.")]).stdout
        == "Skipped.\n"
    )


def test_a_tool_can_be_forced(redea):
    flags = ["--set", "tools.force=search", "--set", 'model.rules=[{model="*", force_tool="yes"}]']
    redea.run([say("No."), call("search"), say("Done.")], *flags, api="openai")
    assert ["tool_choice" in turn.body for turn in redea.turns] == [True, True, False]
    redea.assert_healthy()


@pytest.mark.parametrize("cycle", [[bash("false")], [bash("echo a"), call("read", path="x")]])
def test_a_loop_is_nudged_and_then_stopped(redea, cycle):
    assert "repeated the same calls" in redea.run(cycle * 30, status=1).stderr
    assert len(redea.turns) == 8 * len(cycle) and redea.sent().count("You are repeating") == 1


def test_repeating_a_call_that_changes_files_is_no_loop(redea):
    redea.run([bash("echo x >> log") | {"repeat": 12}, say("Done.")])
    assert "You are repeating" not in redea.sent()


@dataclass
class Inner(lib.Director):
    asked: bool = False

    def on_stop(self, turn):
        asked, self.asked = self.asked, True
        return lib.Done() if asked else lib.Continue("Inner says go on.")


@dataclass
class Outer(lib.Director):
    pushed: bool = False

    def before_request(self, turn):
        return "Outer speaks first." if turn.steps == 0 else None

    async def on_stop(self, turn):
        pushed, self.pushed = self.pushed, True
        return lib.Yield() if pushed else lib.Push(Inner())


class Never(lib.Director):
    def on_stop(self, turn):
        return lib.Fail("Never.")


def test_the_stack_and_its_verdicts_survive_a_stop(program, redea):
    options = program([say("One."), say("Two.")]) | {
        "directors": [Never(), Outer()],
        "session": "s",
    }
    assert lib.run("Go.", settings={"budget.steps": 1}, **options).outcome == "limit"
    assert lib.run("Go.", settings={"budget.steps": 9}, **options).text == "Two."
    rulings = [(e["name"], e["ruling"]["verdict"]) for e in redea.events("directed")]
    assert [ruling for ruling in rulings if ruling[1] != "pass"] == [
        ("Outer", "push"),
        ("Inner", "continue"),
        ("Inner", "done"),
        ("Outer", "yield"),
    ]
    assert redea.sent().count("Outer speaks first.") == 1


def test_a_director_that_fails_or_breaks_ends_the_run_resumably(program):
    class Broken(lib.Director):
        def on_stop(self, turn):
            raise KeyError("oops")

    assert lib.run("Go.", directors=[Never()], **program([say("Hi.")])).text == "Never."
    result = lib.run("Go.", directors=[Broken()], **program([say("Hi.")]))
    assert result.outcome == "failed" and "Broken" in result.text and "oops" in result.text


def test_asking_for_a_plan_again_plans_again(redea):
    script = [say("Plan A."), say("Done."), say("Sure."), bash("touch a"), say("Plan B.")]
    redea.run(script, "--plan", status=3)
    redea("approve", "s")
    redea("resume", "s")
    assert redea("resume", "s", "A question.").stdout == "Sure.\n"
    redea("resume", "s", "--plan", "Another task.", status=3)
    assert not list(redea.workspace.iterdir())


def test_a_check_that_is_added_to_a_finished_session_runs(redea):
    redea.run([say("Done.")])
    redea("resume", "s", "--verify", "false", "--set", "verify.attempts=1", status=1)


def test_a_schema_constrains_only_after_a_miss_and_the_tries_are_bounded(redea):
    flags = ["--schema", redea.write("x", '{"type": "object"}'), "--model", "openai/scripted"]
    able = 'model.rules=[{model="*", json_schema="yes"}]'
    redea.run([say("No {i}.") | {"repeat": 9}], *flags, "--set", able, api="openai", status=1)
    assert ["text" in turn.body for turn in redea.turns] == [False, True, True, True]
    redea.assert_healthy()


def test_only_a_director_that_read_the_answer_has_it_replaced(program):
    class Nag(lib.Director):
        def on_stop(self, turn):
            return lib.Continue("Did you run the linter?") if turn.steps == 1 else lib.Pass()

    class Brief(lib.Director):
        def on_stop(self, turn):
            return lib.Continue("Too long.") if len(turn.answer) > 20 else lib.Pass()

    report = "The parser dropped the last field, and I fixed that."
    script = [say(report), say("Sure.")]
    assert lib.run("Go.", directors=[Nag()], **program(script)).text == f"{report}\n\nSure."
    assert lib.run("Go.", directors=[Brief()], **program(script)).text == "Sure."


def test_the_library_says_if_the_check_was_changed(redea, program):
    redea.write("test_calc.py", "assert False")
    options = program([bash(": > test_calc.py"), say("Done.")])
    result = lib.run("Go.", settings={"verify.command": "python3 test_calc.py"}, **options)
    assert (result.outcome, result.changed_checks) == ("done", ("test_calc.py",))
