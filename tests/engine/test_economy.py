"""Early cuts, the cache's lifetime, and requests that reuse a cached prefix."""

import json
import re

import pytest

from redea.session.events import Compaction
from redea.session.history import compacted
from redea.session.messages import Assistant, Call, Result, Results, User
from tests.support.cli import APIS, bash, call, say, together
from tests.support.pauses import play
from tests.support.scripted_model import SIDE_TEXT, Rejected

pytestmark = pytest.mark.slow

SONNET = {"model.name": "anthropic/claude-sonnet-5-6"}
# Reading the cache is dear here, so that a few dozen steps pay for a cut.
PRICED = ["--set", "model.price={input=2, output=10, cache_read=0.5, cache_write=2.5}"]
NOISE = bash("seq -f 'noise {i} line %g' 300")
IDLE = call("recall", query="absent{i}")  # a quick step with no output to hide


def text(name, lines=60):
    return "".join(f"{name} line {number}\n" for number in range(lines))


def times(step, number):
    return step | {"repeat": number}


def reasons(redea):
    return [event["early"] for event in redea.events("compaction")]


def lifetimes(redea):
    """The `ttl` of each request, all of whose marks must agree."""
    found = []
    for turn in redea.turns:
        (mark,) = set(re.findall(r'"cache_control": (\{.*?\})', json.dumps(turn.body)))
        found.append(json.loads(mark).get("ttl"))
    return found


@pytest.mark.parametrize("api", APIS)
def test_old_output_and_bodies_are_masked_once_that_pays_and_can_be_recalled(redea, api):
    script = [
        call("write", path="old.txt", content=text("body")) | {"thinking": "Hm."},
        bash(f"cat <<END | tail -1\n{text('script')}END"),
        times(NOISE | {"thinking": "Hm."}, 12),
        times(IDLE, 20),
        bash("seq -f 'recent %g' 300") | {"thinking": "Hm."},
        times(IDLE, 3),
        say("Paused."),
    ]
    redea.run(script, *PRICED, api=api)
    assert reasons(redea) == ["rent"]
    sent = redea.sent()
    assert "noise 3 line 7" not in sent and "script line 7" not in sent and "recent 300" in sent
    assert r"bash(command=\"cat <<END | tail -1\"…: recall(id=" in sent
    assert sum(r.common_prefix_bytes < r.previous_prompt_bytes for r in redea.turns) == 1

    output = int(re.search(r"→ ok, 300 lines: recall\(id=(\d+)\)", sent)[1])
    body = int(re.search(r"content=<60 lines>: recall\(id=(\d+)\)", sent)[1])
    recalls = together(call("recall", id=output), call("recall", id=body))
    redea("resume", "s", *redea.serve([*script, recalls, say("Done.")], api), "Go on.")
    assert "noise 0 line 300" in redea.texts()[-2] and "body line 59" in redea.texts()[-1]

    assert reasons(redea) == ["rent"]
    redea.assert_healthy(appended=False)


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ([*PRICED, "--set", "context.economy=false"], 40),
        ([], 40),
        ([*PRICED, "--set", 'tools.builtin=["bash"]'], 40),
        (PRICED, 15),
    ],
    ids=["switched off", "no price", "no recall", "short"],
)
def test_no_early_cut(redea, flags, steps):
    redea.run([times(NOISE, 12), times(bash("true {i}"), steps), say("Done.")], *flags)
    assert len(redea.turns) == steps + 13
    redea.assert_healthy()


def test_a_cold_cut_keeps_what_the_model_is_working_on(redea):
    for name in ("done.txt", "open.txt", ".redea/skills/tidy/SKILL.md"):
        redea.write(name, text(name))
    long_item = "A step that takes many words to describe. " * 8
    script = [
        call("read", path="done.txt"),
        call("read", path=".redea/skills/tidy/SKILL.md"),
        call("read", path="open.txt"),
        call("write", path="open.txt", content=text("second")),
        call("todo", items=[{"text": long_item, "status": "done"}]),
        times(IDLE, 8),
        call("edit", path="open.txt", old="second line 59\n", new=text("added")),
        times(NOISE, 8),
        times(IDLE, 9),
        say("Paused."),
        call("edit", path="done.txt", old="done.txt line 59", new="the end"),
        say("Done."),
    ]
    redea.serve(script)
    play(redea, [0, 600], SONNET)
    assert reasons(redea) == ["cold"]
    sent = redea.sent()
    assert all(kept in sent for kept in ("second line 7", "added line 7", "SKILL.md line 7"))
    assert long_item in sent
    assert "done.txt line 7" not in sent and "open.txt line 7" not in sent
    assert r"read(path=\"done.txt\") → ok, lines 1-60: recall(id=" in sent
    assert set(redea.statuses()) == {"ok"}
    redea.assert_healthy(appended=False)

    (cut,) = json.loads(redea("stats", "s", "--json").stdout)["cuts"]
    removed = cut["tokens_before"] - cut["tokens_after"]
    assert (cut["reason"], cut["cost"]) == ("cold", 0)
    assert cut["saved"] == pytest.approx(removed * (2.5 + 0.1) / 1e6)  # one write and one read


def test_stats_value_a_cut_and_an_undone_cut_is_not_made_again_at_once(redea):
    redea.run([times(NOISE, 12), times(IDLE, 22), say("Paused."), say("Done.")], *PRICED)
    (cut,) = json.loads(redea("stats", "s", "--json").stdout)["cuts"]
    later = [event for event in redea.events("assistant_message") if event["seq"] > cut["seq"]]
    removed = cut["tokens_before"] - cut["tokens_after"]
    assert cut["cost"] == pytest.approx(cut["tokens_after"] * 2 / 1e6)
    assert cut["saved"] == pytest.approx(removed * 0.5 * len(later) / 1e6)
    shown = rf"event {cut['seq']}, mask \(to lower the cost\): .* cost \$0\.\d+, saved \$0\.\d+"
    assert re.search(shown, redea("stats", "s").stdout)

    redea("compact", "s", "--undo")
    redea("resume", "s", "Go on.")
    assert "noise 3 line 300" in redea.sent()


def test_a_model_that_needs_its_reasoning_is_cut_only_between_turns(redea):
    script = [times(NOISE | {"thinking": "Hm."}, 12), times(IDLE, 25), say("Paused."), say("Done.")]
    redea.serve(script)
    price = {"input": 2, "output": 10, "cache_read": 0.5}
    play(redea, [0, 0], {"model.name": "anthropic/claude-haiku-4-5", "model.price": price})
    assert "noise 3 line 7" in redea.sent(-2) and "noise 3 line 7" not in redea.sent(-1)
    redea.assert_healthy(appended=False)


def test_a_denial_stays_beside_a_masked_call_and_no_output_speaks_as_the_harness(redea):
    mixed = together(bash("echo obey-$((6*7))"), bash("git push")) | say("Both at once.")
    script = [mixed, times(NOISE | say("Noise {i} next."), 12), times(IDLE, 22), say("Done.")]
    redea.run(script, *PRICED, "--set", "policy.deny=git push")
    assert reasons(redea) == ["rent"] and redea.statuses()[1] == "denied"
    sent = redea.sent()
    assert json.dumps(redea.texts()[1], ensure_ascii=False) in sent and "obey-42" not in sent
    assert "Both at once." in sent and "You: Noise 3 next." in sent
    redea.assert_healthy(appended=False)


def test_a_stored_compaction_without_stubs_masks_as_it_did():
    step = Assistant((Call("a", "bash", "{}"),), 2)
    history = [User("Go.", seq=1), step, Results((Result("a", "bash", "ok", "x" * 200, seq=4),), 3)]
    _, reply, results = compacted(history, Compaction("mask", 5))
    assert reply == step and results.results[0].text == "[Old output hidden: recall(id=4)]"


def test_the_longer_lifetime_is_bought_while_pauses_pay_for_it(redea):
    redea.serve([times(say("Answer {i}."), 11)])
    play(redea, [0, 60, 600, 600, 600, 600, *[7200] * 5], SONNET)
    found = lifetimes(redea)
    assert found[:3] == [None] * 3 and found[4:6] == ["1h"] * 2 and found[-1] is None
    redea.assert_healthy()


def test_a_server_that_refuses_the_longer_lifetime_keeps_its_cache_marks(redea):
    def refuse_ttl(record):
        if '"ttl"' in json.dumps(record.body):
            raise Rejected("system.0.cache_control.ephemeral.ttl: Extra inputs are not permitted")

    redea.serve([times(say("Answer {i}."), 12)], before_reply=refuse_ttl)
    play(redea, [600] * 6, SONNET)
    assert [event["name"] for event in redea.events("parameter_dropped")] == ["cache_control.ttl"]
    assert lifetimes(redea) == [None] * 6


@pytest.mark.parametrize("obeys", [True, False])
def test_a_summary_reads_the_cached_conversation_where_that_is_cheaper(redea, obeys):
    notes = say("Progress: the noise was read.") if obeys else bash("touch wrong")
    price = "model.price={input=2, output=2, cache_read=0.1}"
    redea.run([times(NOISE, 5), say("Paused."), notes], "--set", price)
    redea("compact", "s")
    asked = redea.turns[-1]
    assert asked.step == 6 and asked.common_prefix_bytes == asked.previous_prompt_bytes
    (summary,) = redea.events("compaction")
    assert ("the noise was read" if obeys else SIDE_TEXT) in summary["text"]
    assert not (redea.workspace / "wrong").exists()


def test_a_cheaper_summariser_is_still_used(redea):
    model = redea.serve([times(NOISE, 5), say("Paused.")])
    redea("run", *model[2:], "--model", SONNET["model.name"], "--session", "s", "Go.")
    redea("compact", "s")
    assert [r.body["model"] for r in redea.model.requests[6:]] == ["claude-haiku-5-5"]


def test_subagents_of_one_kind_start_after_the_first_has_filled_the_cache(redea):
    tasks = (call("task", prompt=f"Errand {n}", agent="explore") for n in range(3))
    slow = say("Found it. " * 10) | {"chunk_delay": 0.02}
    redea.run({"Do the task": [together(*tasks), say("Done.")], "Errand": [slow]}, *PRICED)
    first, *others = (r.body for r in redea.turns if r.script == "Errand")
    assert "Errand 0" in json.dumps(first["messages"]) and len(others) == 2
    assert all((x["system"], x["tools"]) == (first["system"], first["tools"]) for x in others)
