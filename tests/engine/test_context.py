import itertools
import json

import pytest

from redea.context.compaction import updated_memory
from redea.session.events import Memory
from tests.support.cli import APIS, bash, call, say, together
from tests.support.scripted_model import SIDE_TEXT, Rejected

pytestmark = pytest.mark.slow

GOAL = "Port the parser, and keep its tests green."
NOISE = bash("seq -f 'step {i} line %g of noise' 500")


def window(tokens):
    return ["--set", f"context.window={tokens}"]


def repeated(turns):
    return sum(r.common_prefix_bytes for r in turns) / sum(r.prompt_bytes for r in turns)


def side_requests(redea):
    return [json.dumps(r.body) for r in redea.model.requests if r.step is None]


@pytest.mark.parametrize(("tokens", "share"), [(20_000, 0.8), (200_000, 0.95)])
def test_two_hundred_noisy_steps(redea, tokens, share):
    script = [NOISE | {"repeat": 200, "thinking": "Hm."}, say("Done.")]
    redea.run(script, *window(tokens), prompt=GOAL, context_window=tokens)
    assert len(redea.turns) == 201 and redea.events("compaction")
    assert all(r.body["messages"][0]["content"][0]["text"] == GOAL for r in redea.turns)
    assert repeated(redea.turns) >= share
    redea.assert_healthy(appended=False)


@pytest.mark.parametrize("api", APIS)
def test_what_matters_survives_five_summaries(redea, api):
    redea.write("AGENTS.md", "Never commit.")
    quiet = ["--set", "guards.todos=false"]
    wordy = NOISE | {"text": "Thinking aloud. " * 250, "repeat": 20}
    script = [
        call("todo", items=[{"text": "lexer", "status": "done"}, "grammar"]),
        call("write", path="made.txt", content="x"),
        say("Paused."),
        bash("sleep 300 # watcher", background=True),
        wordy,
        bash("git commit -m x"),
        say("Done."),
    ]
    redea.run(
        script, *window(12_000), *quiet, "--set", "policy.deny=git commit", prompt=GOAL, api=api
    )
    redea("resume", "s", "Do not touch the vendor folder.")
    assert sum(event["method"] == "summary" for event in redea.events("compaction")) >= 5
    for fact in (
        GOAL,
        "Do not touch the vendor folder.",
        "Never commit.",
        "deny git commit",
        "made.txt",
    ):
        assert fact in redea.sent()
    for fact in (
        "Open to-dos:\\n- grammar",
        "Finished to-dos:\\n- lexer",
        "job 1: sleep 300 # watcher",
    ):
        assert fact in redea.sent()
    assert not any(SIDE_TEXT in request for request in side_requests(redea))
    assert redea.statuses()[-1] == "denied"
    redea.assert_healthy(appended=False)


def test_a_history_far_beyond_the_window_is_summarised_in_pieces(redea):
    script = [NOISE | {"text": "Notes. " * 300, "repeat": 60}, say("Paused."), say("Done.")]
    redea.run(script, *window(900_000))
    redea.model.context_window = 6000
    redea("resume", "s", *window(6000), "Go on.")
    assert len(side_requests(redea)) > 1
    redea.assert_healthy(appended=False)


def test_one_huge_step_fits(redea):
    script = [
        together(*[NOISE] * 12),
        call("write", path="big", content="word " * 9000),
        say("Done."),
    ]
    redea.run(script, *window(10_000), context_window=10_000)
    redea.assert_healthy(appended=False)


def test_compaction_needs_no_model(redea):
    def refuse_summaries(record):
        if record.step is None:
            raise Rejected("down", 503)

    script = [NOISE | {"text": "Notes. " * 500, "repeat": 12}, say("Done.")]
    redea.run(script, *window(10_000), before_reply=refuse_summaries, context_window=10_000)
    assert "cut" in {event["method"] for event in redea.events("compaction")}
    redea.assert_healthy(appended=False)


def test_a_cheaper_model_summarises_with_a_focus_and_it_can_be_undone(redea):
    script = [
        bash("echo needle-$((6*7))") | {"thinking": "Hm."},
        bash("true"),
        say("One."),
        say("Two."),
    ]
    redea.run(script)
    assert "no compaction" in redea("compact", "s", "--undo", status=1).stderr
    redea("compact", "s", "--focus", "the needle", "--set", "context.summariser=anthropic/cheap")
    (asked,) = side_requests(redea)
    assert all(part in asked for part in ('"cheap"', "the needle", "needle-42"))
    redea("resume", "s", "Next.")
    assert SIDE_TEXT in redea.sent() and "needle-42" not in redea.sent()
    redea("compact", "s", "--undo")
    redea("resume", "s", "Again.")
    assert "needle-42" in redea.sent() and "Next." in redea.sent() and SIDE_TEXT not in redea.sent()
    redea.assert_healthy(appended=False)


def test_compacting_a_running_session_happens_at_its_next_step(redea):
    gate = bash("touch ready; until [ -e go ]; do sleep 0.02; done")
    process = redea.start([bash("echo early-$((6*7))"), gate, say("Done.")])
    redea.await_file("ready")
    redea("compact", "s")
    redea.write("go", "")
    assert process.wait() == 0 and "early-42" not in redea.sent()


def test_recall_finds_what_compaction_took(redea):
    script = [
        bash("echo the port is $((8000+123)); seq 200"),
        NOISE | {"repeat": 12},
        call("recall", query='port "is'),
        say("ok"),
    ]
    redea.run(script, *window(10_000))
    assert "8123" not in redea.sent(-2) and "the port is 8123" in redea.results()[-1]["text"]


@pytest.mark.parametrize("api", APIS)
def test_an_overflow_teaches_the_window_once(redea, api):
    script = [
        bash("seq {i} 1000") | {"repeat": 40},
        say("Paused."),
        bash("seq {i} 1000") | {"repeat": 30},
        say("Done."),
    ]
    redea.run(script, api=api, context_window=20_000)
    redea("resume", "s", "Go on.")
    assert [event["failure"] for event in redea.events("request_failed")] == ["overflow"]


def test_a_window_that_the_fixed_prompt_fills_is_named(redea):
    redea.write("AGENTS.md", "A rule. " * 1500)
    error = redea.run([bash("echo {i}") | {"repeat": 30}], *window(4500), status=1).stderr
    assert "fixed overhead" in error and len(redea.events("compaction")) == 2
    redea("resume", "s", *window(20_000))


def test_a_server_that_cuts_the_prompt_is_noticed(redea, monkeypatch):
    monkeypatch.setattr("tests.support.scripted_model._tokens", lambda size: min(size // 4, 4096))
    error = redea.run([bash("seq {i} 1500") | {"repeat": 6}, say("ok")], api="openai-chat").stderr
    assert error.count("context.window=4096") == 1


def test_an_honest_server_draws_no_warning(redea):
    redea.run([NOISE | {"repeat": 12}, say("ok")], *window(20_000))
    assert not redea.events("alert")


def test_stats_name_the_cause_of_a_poor_hit_rate(redea):
    script = [NOISE, *itertools.repeat(say("ok"), 4)]
    redea.run(script)
    for mode in ("read-only", "auto", "read-only"):
        redea("resume", "s", "--mode", mode, "Again.")
    stats = json.loads(redea("stats", "s", "--json").stdout)
    assert stats["input_tokens"] == sum(r.prompt_bytes // 4 for r in redea.turns)
    assert stats["cache_hit_rate"] < 0.7 and "change of mode" in stats["warning"]
    assert next(iter(stats["context"])) == "bash output"
    assert "Warning: The cache hit rate" in redea("stats", "s").stdout


def test_a_window_that_was_learnt_wrongly_does_not_strand_the_session(redea):
    redea.run(
        [bash("echo a"), bash("echo b") | {"fault": {"status": 413}}, say("Done.")], status=None
    )
    assert redea("resume", "s").stdout == "Done.\n"


@pytest.mark.parametrize(("words", "whole"), [(11_500, True), (30_000, False)])
def test_a_long_new_prompt_is_sent_whole_or_the_user_is_told(redea, words, whole):
    redea.run([say("One."), say("Two."), say("Two.")], *window(20_000), context_window=20_000)
    error = redea("resume", "s", "-", stdin=b"word " * words).stderr
    assert ("word " * (words - 1) in redea.sent(), "shortened" in error) == (whole, not whole)


@pytest.mark.parametrize("stated", [window(20_000), []])
def test_a_first_prompt_that_cannot_fit_does_not_strand_the_session(redea, stated):
    model = redea.serve([bash("true"), say("Done.")], context_window=20_000)
    redea("run", *model, *stated, "--session", "s", "-", stdin=b"word " * 200_000, status=1)
    done = redea("resume", "s", "Only say hello.")
    assert done.stdout == "Done.\n" and "first message does not fit" in done.stderr
    assert "Only say hello." in redea.sent()
    redea("replay", "s")


def test_constraints_survive_poor_summaries_in_any_language(redea):
    alone = ["Nunca mexa nas migrations.", "vendor には触らないでください。"]
    buried = ["Нельзя менять публичный интерфейс.", "Never rename the tables."]
    log = "".join(f"{n} worker took a task from the queue\n" for n in range(100))
    messages = [*alone, *(f"{log}{rule}\n{log}" for rule in buried)]
    messages += [f"Part {n}:\n{log}{log}" for n in range(6)]
    redea.run([say("ok")] * 20, *window(12_000))
    for message in messages:
        redea("resume", "s", message)
    redea("compact", "s")
    redea("resume", "s", "Go on.")
    assert [rule for rule in alone + buried if rule not in redea.sent()] == []
    assert "[…]" in redea.sent() and "no room for all of" in redea("show", "s").stdout
    said = redea.events("compaction")[-1]["memory"]["said"]
    assert len("".join(said).encode()) <= 12_000 * 0.4


def test_messages_that_are_left_out_are_counted():
    messages = [f"Message number {n} of this long session." for n in range(500)]
    memory = updated_memory(Memory(), messages, [], 10_000, 1)
    assert memory.said[0] == messages[0] and memory.said[-1] == messages[-1]
    assert memory.left_out == len(messages) - len(memory.said) > 0


def test_compactions_are_undone_one_after_another_from_other_processes(redea):
    redea.run([x for n in range(2) for x in (bash(f"echo mark-$((40+{n}))"), say(f"Ok {n}."))])
    redea("compact", "s")
    redea("resume", "s", "Next.")
    redea("compact", "s")
    assert "Result: mark-41" in redea("compact", "s", "--show").stdout
    redea("compact", "s", "--undo")
    redea("compact", "s", "--undo")
    assert "no compaction" in redea("compact", "s", "--undo", status=1).stderr
    redea("resume", "s", "Again.")
    assert "mark-40" in redea.sent() and "mark-41" in redea.sent() and SIDE_TEXT not in redea.sent()
    redea.assert_healthy(appended=False)
