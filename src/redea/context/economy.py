"""Decides what is worth paying for: an early cut, and the cache's longer lifetime.

Old output costs rent, since each request reads it from the cache again. Masking it costs one
rewrite of the cache. Nobody knows how long a session will go on, so a cut is made once the rent
that was paid since the last one exceeds the rewrite, or when the cache must be rewritten anyway.
"""

from collections.abc import Sequence

from redea.context.masking import Exchange, exchanges, latest_views, maskable, stub
from redea.session.events import Compaction, InputPrice
from redea.session.history import BYTES_PER_TOKEN, size
from redea.session.messages import Assistant, Message, Results
from redea.session.state import State

_RECENT_STEPS = 10  # which stay whole
_IN_PLAY_STEPS = 20  # a file that one of these read or changed is in play
_SMALL_CALL = 400  # the weight of a call and its result
_MAX_VIEW_TOKENS = 32_000  # for the files in play, beyond the recent steps
# Every cut takes the model's earlier reasoning away too, which small savings do not justify.
_MIN_STEPS = 30
_MIN_SAVED_TOKENS = 8000
_CHECK_EVERY = 5  # requests within a turn, since a check reads the whole history


def early_cut(state: State, price: InputPrice, now: float) -> Compaction | None:
    """Return the cut to make before the next request, if one pays for itself."""
    history, cache = state.history, state.cache
    if not (price.read and state.epoch and _may_cut(state)):
        return None
    is_cold = cache.is_cold(state.epoch.profile, now)
    if not is_cold and cache.requests % _CHECK_EVERY and _is_mid_turn(history.messages):
        return None
    replies = [message.seq for message in history.messages if isinstance(message, Assistant)]
    if len(replies) < _MIN_STEPS:
        return None
    calls = exchanges(history.messages)
    kept = _in_use(calls)
    old = [x for x in maskable(calls, replies[-_RECENT_STEPS]) if x.call.id not in kept]
    stubs = {x.result.seq: stub(x) for x in old}
    savings = [(x.weight - size(stubs[x.result.seq]), x.age) for x in old]
    saving = sum(weight for weight, _ in savings)
    if saving < _MIN_SAVED_TOKENS * BYTES_PER_TOKEN:
        return None
    if is_cold:
        return Compaction("mask", 0, stubs=stubs, early="cold")
    rent = sum(weight * min(age - _RECENT_STEPS, cache.requests) for weight, age in savings)
    rewritten = history.fixed + history.weight - saving
    pays = rent * price.read > rewritten * (price.write - price.read)
    return Compaction("mask", 0, stubs=stubs, early="rent") if pays else None


def _may_cut(state: State) -> bool:
    epoch, messages = state.epoch, state.history.messages
    assert epoch is not None
    if state.just_compacted or state.cache.restored or "recall" not in epoch.effects:
        return False
    # A cut drops all reasoning, without which some models stop reasoning until their turn ends.
    if epoch.profile.get("turn_needs_reasoning") and _is_mid_turn(messages):
        return not any(b.native for m in messages if isinstance(m, Assistant) for b in m.blocks)
    return True


def _is_mid_turn(messages: Sequence[Message]) -> bool:
    last = next((m for m in reversed(messages) if isinstance(m, Assistant | Results)), None)
    return isinstance(last, Results)


def _in_use(newest_first: Sequence[Exchange]) -> set[str]:
    """Return the ids of the calls that an early cut keeps, however old they are.

    These are subagents' answers, skills, the latest view of each file in play, and small calls that
    are not much older than the recent steps.
    """
    kept = {x.call.id for x in newest_first if x.call.name == "task"}
    kept |= {x.call.id for x in newest_first if x.age < _IN_PLAY_STEPS and x.weight < _SMALL_CALL}
    in_play = dict.fromkeys(
        path
        for x in newest_first
        for path in x.result.files
        if x.age < _IN_PLAY_STEPS or path.endswith("/SKILL.md")
    )
    room = _MAX_VIEW_TOKENS * BYTES_PER_TOKEN
    for path in sorted(in_play, key=lambda path: not path.endswith("/SKILL.md")):
        for exchange in latest_views(newest_first, path):
            if exchange.age < _RECENT_STEPS or exchange.call.id in kept:
                continue
            if exchange.weight > room:
                break
            room -= exchange.weight
            kept.add(exchange.call.id)
    return kept


def wants_long_cache(state: State, short: InputPrice, long: InputPrice, now: float) -> bool:
    """Whether the longer lifetime would have been cheaper so far, the next request included.

    The choice changes only while the cache is cold. Providers do not say what becomes of a live
    entry that is marked with another lifetime.
    """
    assert state.epoch is not None
    if not state.cache.is_cold(state.epoch.profile, now):
        return state.cache.is_long
    tokens = state.history.tokens()
    cache = state.cache.after_request(state.epoch.profile, now, tokens)
    premium = (state.cache.written + tokens) * (long.write - short.write)
    return cache.lapsed * (short.write - short.read) > premium
