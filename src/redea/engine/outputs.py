"""Cuts long output for the model, and gives it the whole as a read-only file in the sandbox.

The store has each whole output as a blob. Its file is made only when a call mentions it, so a cut
costs nothing more, and the file is there again after a resume.
"""

import contextlib

from redea.context.truncation import clip, fit
from redea.engine.log import Log, branch_events
from redea.journal.contract import Store
from redea.sandbox.contract import FileError, Sandbox
from redea.sandbox.stub.outputs import FOLDER_NAME
from redea.session.events import JobEnded, ToolResult

_SAVED_UNNAMED = 20  # the latest, for a call that mentions only the folder


class CutOutputs:
    """The outputs of one session that the model was shown only in part."""

    def __init__(self, log: Log, store: Store) -> None:
        self._log, self._store = log, store
        self.folder = ""  # as the sandbox gives it; empty for a session that has none
        self._blobs: dict[str, str] = {}  # by file name, the latest last
        self._read_up_to = 0

    def cut_result(self, whole: str, budget: int) -> tuple[str, str | None]:
        """Return the text for the next event, and a blob with all of it if that is cut."""
        if clip(whole, budget) is whole:
            return whole, None
        blob = self._log.put_blob(whole.encode())
        return fit(whole, budget, self._log.next_seq, self._path(blob)), blob

    def cut_job_output(self, unread: str, budget: int, blob: str | None) -> str:
        """Cut the unread part of a job's output, for the next event. The blob has all of it."""
        place = blob and self._path(blob)
        return clip(unread, budget, f"all is in {place or f'recall(id={self._log.next_seq})'}")

    def _path(self, blob: str) -> str:
        return self.folder and f"{self.folder}/{_file_name(blob)}"

    async def save_mentioned(self, arguments: str, sandbox: Sandbox) -> None:
        """Make the files that a call with these arguments may be about to read."""
        log = self._log
        if not self.folder or FOLDER_NAME not in arguments:
            return
        await log.commit()
        after, self._read_up_to = self._read_up_to, log.ledger.seq
        async for event in branch_events(
            self._store, log.session, log.ledger, log.ledger.seq, after
        ):
            if isinstance(event, ToolResult | JobEnded) and event.output:
                self._blobs[_file_name(event.output)] = event.output
        named = [name for name in self._blobs if name in arguments]
        for name in named or list(self._blobs)[-_SAVED_UNNAMED:]:
            if data := await log.get_blob(self._blobs[name]):
                with contextlib.suppress(FileError):  # the call then finds no file, and says so
                    await sandbox.save_output(name, data)


def _file_name(blob: str) -> str:
    return f"{blob[:8]}.txt"
