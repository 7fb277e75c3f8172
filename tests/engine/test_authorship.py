"""Whose changes are whose, in orders of events that a real run only gives by chance."""

from redea.engine.history.changes import Since
from redea.session import events as e
from redea.session.changes import Change, Version

OLD, NEW = (Version("file", digit * 64, 0o644) for digit in "01")
MADE, PUT_BACK = Change(".envrc", OLD, NEW), Change(".envrc", NEW, OLD)


def test_only_an_approval_makes_a_jobs_change_the_sessions_own():
    happened = Since()
    for by, change in (("job", MADE), ("call", PUT_BACK), ("call", MADE)):
        happened.add(e.FilesChanged(by, (change,)))
    assert (happened.net_changes(), happened.doubtful_files()) == ([], [".envrc"])
    happened.add(e.HeldSettled(1, "Approved.", False))
    assert (happened.net_changes(), happened.doubtful_files()) == ([MADE], [])
