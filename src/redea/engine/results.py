"""What the user must know about a run besides its answer. It is worked out as the run ends."""

import os
import re

from msgspec.structs import replace

from redea.directors.checks import Check
from redea.engine.history.changes import EVERYTHING, since, size_of
from redea.engine.runtime import Runtime
from redea.journal.contract import events
from redea.session import effects as fx
from redea.session.events import Alert, RunEnded, Size
from redea.views.stats import Tally, has_poor_cache, may_have_poor_cache
from redea.views.transcript import changed_checks_warning

_POOR_CACHE = "cache"  # the topic of an alert


async def conclude(runtime: Runtime, end: fx.End) -> RunEnded:
    """Record the run's warnings, and return its end, which is not recorded yet."""
    log = runtime.log
    await _warn_of_poor_cache(runtime)
    _say_where_temporary_files_are(runtime, end.text)
    changed = await _changed_checks(runtime) if end.outcome == "done" else ()
    size = await _size_of_task(runtime) if log.ledger.task and not end.wake_at else None
    ended = RunEnded(
        log.session, end.outcome, end.text, end.wake_at, end.shutdown, changed, end.cause, size
    )
    ended = replace(ended, advice=end.advice)
    if changed:
        log.record(Alert(changed_checks_warning(ended)))
    return ended


async def _size_of_task(runtime: Runtime) -> Size:
    store, log = runtime.services.store, runtime.log
    await log.commit()
    return await size_of(store, (await since(store, log.session, 0, EVERYTHING)).net_changes())


def _say_where_temporary_files_are(runtime: Runtime, answer: str) -> None:
    """An answer may name a file in /tmp, which the user will not find in their own."""
    folder = runtime.services.paths.tmp(runtime.log.session)
    names = dict.fromkeys(re.findall(r"(?<![\w.])/tmp/(\w[\w./+@-]*\w)", answer))
    private = (x for x in names if ".." not in x and not os.path.exists(f"/tmp/{x}"))
    for name in [x for x in private if os.path.exists(folder / x)][:5]:
        runtime.keeps_tmp = True
        where = f"You find it at {folder / name}, until `redea gc` removes it."
        runtime.log.record(Alert(f"/tmp/{name} is in the sandbox's own /tmp. {where}"))


async def _changed_checks(runtime: Runtime) -> tuple[str, ...]:
    """The files of the checks that passed which this session has changed."""
    log, state = runtime.log, runtime.log.state

    def exists(path: str) -> bool:
        return os.path.lexists(os.path.join(runtime.files.root, path))

    checks = [Check(command, state.workspace, exists) for command in state.directors.passed]
    if not checks:
        return ()
    paths = [path.removeprefix(f"{state.workspace}/") for path in state.changed]
    steering = {path for path in paths if any(check.is_steered_by(path) for check in checks)}
    tests = {path for path in paths if any(check.runs_test(path) for check in checks)}
    if not (steering or tests):
        return ()
    await log.commit()
    recorded = (await since(runtime.services.store, log.session, 0, EVERYTHING)).own
    put_back = {path for path, change in recorded.items() if change.before == change.after}
    added = {path for path, change in recorded.items() if change.before is None}
    # A new test cannot make a check pass that would have failed.
    return tuple(sorted((steering | (tests - added)) - put_back))


async def _warn_of_poor_cache(runtime: Runtime) -> None:
    log = runtime.log
    if runtime.parent or _POOR_CACHE in log.state.alerted:
        return
    if not may_have_poor_cache(log.ledger.spent):
        return
    await log.commit()
    tally = Tally()
    async for event in events(runtime.services.store, log.session):
        tally.add(event)
    stats = tally.result(log.state, log.ledger.spent)
    if stats.warning and has_poor_cache(stats):
        log.record(Alert(stats.warning, _POOR_CACHE))
