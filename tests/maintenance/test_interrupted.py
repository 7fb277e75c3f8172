"""A command that was killed at any step finishes when it is run again."""

import json
import os
import shutil

import pytest

from tests.support.cli import bash, call, say
from tests.support.killing import killed
from tests.support.trees import picture

pytestmark = pytest.mark.slow

SECRET = b"quince-7731"


def kills(redea, *words, sparseness=3):
    """Kill a command at ever later steps, each time from the same start."""
    folders = {folder: folder.with_suffix(".saved") for folder in (redea.home, redea.workspace)}
    for folder, saved in folders.items():
        shutil.copytree(folder, saved, symlinks=True)
    step = 1
    while killed(redea, step, *words):
        yield
        step += 1 + step // sparseness
        for folder, saved in folders.items():
            shutil.rmtree(folder)
            shutil.copytree(saved, folder, symlinks=True)
    assert step > 1


def listed(redea):
    return [row["id"] for row in json.loads(redea("sessions", "--all", "--json").stdout)]


@pytest.fixture
def worked(redea):
    redea.write("a/b/notes", SECRET)
    redea.write("large", os.urandom(300_000))
    child = [bash("cat a/b/notes; ln -s large link"), say("Made it.")]
    redea.run({"Do the task.": [call("task", prompt="Child"), say("Done.")], "Child": child})
    return redea


def test_an_import(worked, other):
    worked("export", "s", "-o", archive := worked.root / "archive")
    other("sessions")
    words = "import", archive, "-C", ".", "--session", "copy"
    for _ in kills(other, *words, sparseness=12):
        # After its very last step there is nothing left to finish.
        was_over = "copy" in listed(other) and not list(other.workspace.glob(".redea-*"))
        other(*words, status=2 if was_over else 0)
        assert picture(other.workspace) == picture(worked.workspace) and len(listed(other)) == 2


def test_an_import_leaves_what_the_user_has_made_since_the_kill(worked, other):
    worked("export", "s", "-o", archive := worked.root / "archive")
    other("sessions")
    for _ in kills(other, "import", archive, "-C", "."):
        if list(other.workspace.iterdir()):
            break
    other.write("large", "mine")
    other("import", archive, "-C", ".")
    assert (other.read("large"), other.read("a/b/notes")) == ("mine", SECRET.decode())


def test_a_fork(worked):
    words = "fork", "s", "--session", "f", "-C", "copy"
    for _ in kills(worked, *words, sparseness=6):
        was_over = "f" in listed(worked) and not list(worked.workspace.glob("copy/.redea*"))
        worked(*words, status=2 if was_over else 0)
        assert worked.read("copy/a/b/notes") == SECRET.decode()
        assert not list(worked.workspace.glob("copy/.redea*"))


def test_an_export(worked):
    before = set(os.listdir(worked.workspace))
    for _ in kills(worked, "export", "s", "-o", "archive"):
        worked("export", "s", "-o", "archive")
        assert set(os.listdir(worked.workspace)) == {*before, "archive"}


@pytest.mark.parametrize("words", [("s", "--yes"), ("--secret", SECRET.decode())], ids=str)
def test_a_purge(worked, words):
    for _ in kills(worked, "purge", *words):
        was_over = not (listed(worked) or list(worked.home.glob("purges/*")))
        worked("purge", *words, status=2 if was_over else 0)
        assert SECRET not in worked.stored() and not list(worked.home.glob("purges/*"))


def test_a_gc(worked):
    words = "gc", "--quota", "0", "--delete-sessions"
    for _ in kills(worked, *words):
        worked(*words)
        assert listed(worked) == [] and (worked.home / "journal.db").stat().st_size < 100_000
