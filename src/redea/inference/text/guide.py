"""Decides from the conversation so far what a small model may do in its next reply.

Left alone, such a model edits text that it has not seen, and answers as soon as a call fails.
"""

from collections.abc import Sequence

from redea.inference.text.schemas import Schemas
from redea.session.messages import Message, Result, Results, User

_MAX_FAILURES = 3  # in a row, after which the model may give up


class Guide:
    """Follows the messages, and says which tools may be called and whether one must be."""

    def __init__(self) -> None:
        self.must_call = False
        self._withheld = {"edit"}  # tools that are not offered until some call succeeds
        self._failures = 0
        self._was_stopped = False  # a call was denied or interrupted since the user last spoke

    def follow(self, message: Message) -> None:
        # Only the newest message can require a call, so a request for a summary never does.
        self.must_call = False
        match message:
            case Results(results):
                self._follow_results(results)
            case User(by_harness=False):
                self._failures, self._was_stopped = 0, False
                self._withheld.discard("read")
            case User(check_failed=True):  # the Director that checks has its own limit on tries
                self._failures, self.must_call = 0, not self._was_stopped

    def allowed(self, schemas: Schemas) -> Schemas:
        """Return the tools that the next reply may call."""
        left = {name: schema for name, schema in schemas.items() if name not in self._withheld}
        return left or schemas

    def _follow_results(self, results: Sequence[Result]) -> None:
        for result in results:
            self._was_stopped |= result.blocked or result.status not in ("ok", "error")
            if result.status == "ok":
                self._withheld.clear()
            elif result.name in ("read", "edit") and not self._was_stopped:
                self._withheld.add(result.name)
        failed = any(result.status == "error" for result in results)
        self._failures = self._failures + 1 if failed else 0
        self.must_call = 0 < self._failures < _MAX_FAILURES and not self._was_stopped
