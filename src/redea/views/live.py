"""What a session is doing right now, for a client that joins in the middle of it."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from redea.inference.contract import Delta
from redea.session import events as e
from redea.session.ledger import Ledger
from redea.session.state import State
from redea.text import count, one_line

_TAIL = 4000  # characters of a command's output


class Activity(Struct, frozen=True):
    """What a run is waiting for."""

    text: str
    since: float


def activity(state: State, ledger: Ledger) -> Activity | None:
    """None unless a run waits for something other than a person."""
    if not state.running or state.awaits_person:
        return None
    if calls := state.running_calls:
        return Activity(f"Running {one_line(calls[0].summary, 100)}", calls[0].time)
    if state.attempts and state.attempts.is_open:
        return Activity("Waiting for the attempts", state.attempts.started.time)
    if state.open_calls or state.workflow:
        return Activity("Working", ledger.time)
    if state.stop_reason == "end":
        return Activity("Waiting for checks and jobs", ledger.time)
    failures = f", after {count(state.failures, 'failed request')}" if state.failures else ""
    model = state.epoch.model if state.epoch else "the model"
    return Activity(f"Waiting for {model}{failures}", ledger.time)


def ends_live_text(event: e.Event) -> bool:
    """Whether this event takes the place of the live text that belongs to no call."""
    replies = e.AssistantMessage | e.RequestFailed | e.SideRequest | e.Compaction
    return isinstance(event, replies | e.RunStarted | e.RunEnded | e.Notice | e.Checked)


class LiveText:
    """Gathers the deltas that no event has replaced yet."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], Delta] = {}  # by call and kind
        self._pieces: dict[tuple[str, str], list[str]] = {}

    def add(self, item: e.Event | Delta) -> None:
        if isinstance(item, Delta):
            self._add_delta(item)
        elif isinstance(item, e.RunEnded):
            self._first, self._pieces = {}, {}
        elif isinstance(item, e.ToolResult):
            self._drop(item.call)
        elif ends_live_text(item):
            self._drop("")

    def deltas(self) -> Iterator[Delta]:
        """One delta of each kind for each call, with all of its text."""
        for key, first in self._first.items():
            yield replace(first, text="".join(self._pieces[key]))

    def _add_delta(self, delta: Delta) -> None:
        key = delta.call, delta.kind
        self._first[key] = self._first.pop(key, delta)  # in the order of their latest pieces
        if delta.kind in ("text", "reasoning"):
            self._pieces.setdefault(key, []).append(delta.text)
        elif delta.kind == "output":
            self._pieces[key] = ["".join([*self._pieces.get(key, ()), delta.text])[-_TAIL:]]
        else:
            self._pieces[key] = [delta.text]

    def _drop(self, call: str) -> None:
        for key in [key for key in self._first if key[0] == call]:
            del self._first[key], self._pieces[key]
