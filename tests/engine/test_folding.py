"""What the state and the ledger make of sequences of events that are hard to bring about."""

from msgspec.structs import replace

from redea.engine.log import Folded
from redea.session import events as e
from redea.session.messages import Call, Text


def folded(*timed_events):
    result = Folded()
    for seq, (time, event) in enumerate(timed_events, 1):
        result.apply(replace(event, seq=seq, time=time))
    return result


def test_a_refusal_is_no_part_of_the_next_runs_answer():
    state = folded(
        (0, e.RunStarted("/w")),
        (0, e.UserMessage("Go.")),
        (1, e.AssistantMessage("No.", (Text("No."),), "", "m", stop="refusal")),
        (1, e.RunEnded("s", "failed", "The model refused: No.")),
        (2, e.RunStarted("/w")),
        (3, e.AssistantMessage("Done.", (Text("Done."),), "", "m")),
    ).state
    assert state.answer == "Done."


def test_the_time_of_a_call_counts_even_if_an_alert_ends_it():
    ledger = folded(
        (0, e.RunStarted("/w")),
        (0, e.AssistantMessage("", (Call("c", "bash", "{}"),), "", "m")),
        (0, e.ToolStarted("c", "bash", "bash", "opaque", "key")),
        (600, e.Alert("No reply came from bash.")),
    ).ledger
    assert ledger.spent.seconds == 600


def test_waiting_in_vain_for_an_approval_is_no_running_time():
    ledger = folded(
        (0, e.RunStarted("/w")),
        (5, e.AssistantMessage("", (Call("c", "bash", "{}"),), "", "m")),
        (5, e.ApprovalRequested("c", "bash", "bash", "The mode is ask.")),
        (899, e.Baseline("manifest")),
        (900, e.RunEnded("s", "waiting", "Waiting for approval.")),
    ).ledger
    assert ledger.spent.seconds == 5
