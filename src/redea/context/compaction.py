"""Where a compaction cuts, and whether masking is enough."""

from msgspec import Struct

from redea.context.truncation import fit
from redea.session.history import BYTES_PER_TOKEN, History, compacted, size, weigh
from redea.session.limits import COMPACT_AT
from redea.session.messages import Assistant, Message, Results, User
from redea.session.state import State

# Shares of the window. All that is kept must be cached anew, and brings the next compaction
# nearer, so little is.
_RECENT = 0.1
_AFTER_MASKING = 0.35
_KEPT_AT_MOST = 0.45
_STEPS_OF_ROOM = 6
_SMALLEST_RESULT = 400


class Cut(Struct, frozen=True):
    keep_from: int
    trimmed: dict[int, str]
    summarise: bool


def choose_cut(state: State, window: int, *, asked: bool) -> Cut:
    """A person who asks for a compaction gets a summary of all that can go."""
    history = state.history
    end = (state.head or 0) + 1
    if asked and state.stop is not None:
        return Cut(end, {}, summarise=True)
    start = _recent(history, 0 if asked else window * _RECENT)
    tail = history.messages[start:]
    keep_from = tail[0].seq if tail else end
    first = weigh(history.messages[0])
    excess = history.tokens(first + sum(map(weigh, tail))) - window * _KEPT_AT_MOST
    trimmed = _trim(tail, int(excess * BYTES_PER_TOKEN)) if excess > 0 else {}

    masked = compacted(history.messages, keep_from, "", trimmed)
    after = history.tokens(sum(map(weigh, masked)))
    room = window * COMPACT_AT - after
    if not asked and after <= window * _AFTER_MASKING and room >= _STEPS_OF_ROOM * _step(history):
        return Cut(keep_from, trimmed, summarise=False)
    kept = history.tokens(first + sum(map(weigh, masked[start:])))
    if kept > window * (COMPACT_AT - _RECENT) and not state.open_calls:
        # The last step alone is too large. What the user has just said stays, if it can be sent.
        unseen = [m for m in tail if isinstance(m, User) and m.seq > history.accepted]
        fits = history.tokens(first + sum(map(weigh, unseen))) < window * (1 - _RECENT)
        keep = unseen and unseen[-1] is tail[-1] and fits and not state.futile
        return Cut(unseen[0].seq if keep else end, {}, summarise=True)
    return Cut(keep_from, trimmed, summarise=start > 1)


def _recent(history: History, tokens: float) -> int:
    """Where the messages that stay begin: at the last reply, or earlier if there is room."""
    messages = history.messages
    replies = (i for i in range(len(messages) - 1, 0, -1) if isinstance(messages[i], Assistant))
    start = next(replies, 1)
    weight = sum(map(weigh, messages[start:]))
    for earlier in replies:
        weight += sum(map(weigh, messages[earlier:start]))
        if history.tokens(weight) - history.tokens(0) > tokens:
            break
        start = earlier
    return start


def _step(history: History) -> float:
    """The tokens that a step has added lately."""
    lately = history.messages[1:][-10:]
    steps = sum(isinstance(message, Assistant) for message in lately)
    return (history.tokens(sum(map(weigh, lately))) - history.tokens(0)) / max(steps, 1)


def _trim(messages: list[Message], excess: int) -> dict[int, str]:
    results = [r for m in messages if isinstance(m, Results) for r in m.results]
    if not results:
        return {}
    share = max((sum(size(r.text) for r in results) - excess) // len(results), _SMALLEST_RESULT)
    return {r.seq: fit(r.text, share, r.seq) for r in results if size(r.text) > share}
