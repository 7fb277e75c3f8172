import pytest

from redea.engine import recovery
from redea.engine.access.approval import Permissions
from redea.engine.log import Log
from redea.session.events import ToolResult
from tests.simulation.simulation import Simulation, Violation

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_the_promises_hold(first):
    """`python -m tests.simulation 1 --first SEED` repeats one seed."""
    for seed in range(first, first + 50):
        Simulation(seed).run()


@pytest.mark.parametrize(("first", "reason"), [(1, "cold"), (2, "rent")])
def test_the_seeds_reach_early_cuts(first, reason):
    runs = (Simulation(seed).run() for seed in range(first, 300, 4))
    assert any(cut.early == reason for run in runs for cut in run.recorded("compaction"))


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_crash_before_and_after_every_write(seed):
    writes = Simulation(seed, crash_at=-1).run().writes
    assert writes > 10
    for point in range(1, writes + 1):
        Simulation(seed, crash_at=point).run()


def test_a_seed_decides_everything():
    def story():
        return [(session, record.kind) for session, record in Simulation(7).run().durable]

    assert story() == story()


def skip_the_sync_of_tool_started(patch):
    commit = Log.commit

    async def lazily(log):
        if not (log._staged and log._staged[-1].kind == "tool_started"):
            await commit(log)

    patch.setattr(Log, "commit", lazily)


def repeat_opaque_calls(patch):
    async def absent(runtime, call_state):
        return "safe_to_repeat"

    patch.setattr(recovery, "_outcome_after_crash", absent)


def drop_a_result(patch):
    record = Log.record

    def forgetfully(log, event):
        recorded = record(log, event)
        if isinstance(event, ToolResult) and event.name == "read":
            log._batch.records.pop()
        return recorded

    patch.setattr(Log, "record", forgetfully)


def ignore_the_rules(patch):
    async def no_objection(*_):
        return None

    patch.setattr(Permissions, "check_call", no_objection)


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        (skip_the_sync_of_tool_started, "before its start was durable"),
        (repeat_opaque_calls, "twice"),
        (drop_a_result, "is lost|has no result|cannot be rebuilt"),
        (ignore_the_rules, "without approval"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, fault, finding):
    fault(monkeypatch)
    with pytest.raises(Violation, match=finding):
        for seed in range(100):
            Simulation(seed).run()
