"""What tests/fixtures/make_released.py and the tests of its fixtures have in common."""

import contextlib
import fcntl
import os
import shutil
from pathlib import Path

from tests.support.cli import bash, call, say

RELEASE = "1954f29"
FIXTURES = Path(__file__).parents[1] / "fixtures/released" / RELEASE
TOKEN = "redea_made-up-secret-for-tests"

# Each script belongs to the session whose first message is its name. The fixtures hold the
# first replies, and the tests get the rest, so a script can only be changed at its end.
SCRIPTS = {
    "Ask first.": [
        call("count"),
        bash("echo once >> notes.txt"),
        call("count"),
        say("Approved."),
    ],
    "Delegate.": [call("task", prompt="Make a link."), say("Delegated.")],
    "Make a link.": [
        call("write", path="early.txt", content="early\n"),
        bash("ln -s early.txt link"),
        say("Linked."),
    ],
    "Crash.": [bash("echo so far; echo once >> ran; sleep 300"), say("Recovered.")],
    "Take a message.": [say("First."), say("Second.")],
    "Draft the notes.": [call("write", path="draft.txt", content="draft\n"), say("A draft.")],
    "Commit.": [
        bash("echo two > notes.txt; echo new > new.txt; git add -A; git commit -qm Two"),
        say("Committed."),
    ],
    "Stand by.": [say("Ready.")],
    "Outlast the server.": [
        bash("touch began; until [ -e go ]; do sleep 0.05; done; echo once >> ran"),
        say("Outlasted."),
    ],
    "Use the saved rule.": [bash("touch saved.txt"), say("Touched.")],
    "Finish the task.": [bash("echo finished >> notes.txt"), say("Finished.")],
    "Pause the task.": [
        call("write", path="early.txt", content="early\n"),
        bash("cp early.txt late.txt"),
        say("Went on."),
    ],
    "Queue the task.": [bash("echo queued >> notes.txt"), say("Dequeued.")],
}


@contextlib.contextmanager
def recorded_folder(name):
    """Lock and empty the folder that the fixtures record under this name, and remove it after.

    Approvals, trust and a server's runs are bound to a path, so some tests need that very path.
    The lock makes those that want the same one take turns.
    """
    folder = Path(f"/tmp/redea-{RELEASE}-{name}")
    with contextlib.ExitStack() as stack:
        while True:
            folder.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):  # its last holder has just removed it
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                if os.path.samestat(os.fstat(descriptor), folder.stat()):
                    break
        stack.callback(shutil.rmtree, folder)
        for path in folder.iterdir():  # left by a test that was killed
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        yield folder
