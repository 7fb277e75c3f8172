"""What to do after a request failed, or when it would. No other layer retries a request."""

from redea.errors import Fault
from redea.session import effects as fx
from redea.session.events import RequestFailed, SetAside
from redea.session.history import images_of
from redea.session.ledger import Ledger
from redea.session.messages import Assistant, User
from redea.session.settings import FALLBACK, RETRIES, WAIT_FOR_QUOTA
from redea.session.state import State
from redea.settings.declare import Settings

_OF_THE_CONVERSATION = ("reasoning", "image", "rejected")  # the failures that changing it can mend
_MOST_SET_ASIDE = 4
_LONGEST_BACKOFF = 30.0
QUOTA_PAUSE = 300.0  # a longer Retry-After is a usage limit
_SHORTEST_PAUSE, _LONGEST_OUTAGE = 5.0, 86_400.0  # seconds, for a run that is put off
FAULTS: dict[str, Fault] = {"transient": "outage", "quota": "outage", "auth": "key"}  # by failure


def backoff(failure: str, attempt: int, retry_after: float | None, chance: float) -> float:
    """Seconds before another attempt. `chance`, from 0 to 1, keeps clients out of step."""
    if retry_after is not None:
        return retry_after + chance * 0.25
    if failure == "quota":
        return QUOTA_PAUSE * (1 + chance / 4)
    return min(0.5 * 2.0 ** min(attempt, 10), _LONGEST_BACKOFF) * (0.75 + chance / 2)


def after_failure(state: State, settings: Settings, now: float) -> fx.Effect | None:
    """The effect that must precede another request, or None if it can go ahead."""
    if (failed := state.failure) is None:
        return None
    if failed.failure == "overflow":
        return None  # the fold has learnt the window, so compaction follows
    if failed.failure == "parameter" and state.epoch:
        return fx.SwitchModel(state.epoch.model)  # to the same one, in an epoch without it
    if failed.failure in ("transient", "quota"):
        return _wait_or_switch(state, failed, settings, now)
    if aside := _set_aside(state, failed):
        return fx.Record(aside)
    if failed.failure not in _OF_THE_CONVERSATION or not state.history.accepted:
        return fx.End("failed", failed.text, cause=FAULTS.get(failed.failure))
    remedy = "If the conversation is at fault, `redea compact` replaces it with a summary."
    return fx.End("failed", f"{failed.text}\n{remedy}")


def _wait_or_switch(
    state: State, failed: RequestFailed, settings: Settings, now: float
) -> fx.Effect | None:
    wait = fx.Sleep(failed.retry_at) if now < failed.retry_at else None
    if failed.failure == "transient" and state.failures <= settings[RETRIES]:
        return wait
    fallback = settings[FALLBACK]
    if fallback and state.epoch and fallback != state.epoch.model:
        return fx.SwitchModel(fallback)
    if failed.failure == "transient":
        tried = f"Gave up after {state.failures} attempts. " if state.failures > 1 else ""
        return fx.End("failed", f"{failed.text}\n{tried}Resume to try again.", cause="outage")
    if settings[WAIT_FOR_QUOTA]:
        return wait
    remedy = "Resume later, or set retry.wait_for_quota=true to wait it out."
    return fx.End("failed", f"{failed.text}\n{remedy}", cause="outage")


def put_off(end: fx.End, state: State, ledger: Ledger, now: float) -> fx.End:
    """Turn a run's end by a fault of its environment into a wait, after which it goes on.

    After an outage that is half as long as the outage has lasted. Any other fault is this
    machine's, so another can go on at once.
    """
    text = state.failure.text if state.failure else end.text
    if end.cause != "outage":
        return fx.End("waiting", text, now, cause=end.cause)
    if (lasted := now - (ledger.outage_since or now)) > _LONGEST_OUTAGE:
        return fx.End("failed", f"{text}\nGave up after a day. Resume to try again.")
    allowed_at = state.failure.retry_at if state.failure else end.wake_at or now
    pause = min(max(lasted / 2, _SHORTEST_PAUSE), QUOTA_PAUSE)
    return fx.End("waiting", text, max(allowed_at, now + pause), cause="outage")


def _set_aside(state: State, failed: RequestFailed) -> SetAside | None:
    """The smallest removal not yet tried that might make the provider accept the conversation."""
    if failed.failure not in _OF_THE_CONVERSATION or len(state.set_aside) >= _MOST_SET_ASIDE:
        return None
    history = state.history
    if failed.failure == "image" and history.images:
        text = "The provider rejected an image, so the model sees a note in its place."
        return SetAside("images", text, target=history.messages[-1].seq)
    signed = any(b.native for m in history.messages if isinstance(m, Assistant) for b in m.blocks)
    if failed.failure == "reasoning" and signed:
        return SetAside("reasoning", "The provider rejected earlier reasoning, so it was dropped.")
    # The user's newest words are never taken away: they can reword them, and we cannot.
    newest = next((m for m in history.messages[::-1] if not _by_harness(m)), None)
    suspects = [
        message.seq
        for message in history.messages
        if (message.seq == failed.blames or message.seq > history.accepted)
        and message.seq not in state.set_aside
        and not (message is newest and isinstance(message, User))
        and (history.accepted or not _by_harness(message))
    ]
    if not suspects:
        return None
    target = failed.blames if failed.blames in suspects else suspects[-1]
    assert target is not None
    text = f"The provider rejected the request, so message {target} was set aside."
    return SetAside("message", text, target=target)


def _by_harness(message: object) -> bool:
    return isinstance(message, User) and message.by_harness


def image_excess(state: State) -> fx.Effect | None:
    """Drop the older half of the images when there are more than one request can hold."""
    history = state.history
    if not history.images or state.epoch is None:
        return None
    most = state.epoch.profile.get("max_images") or 100
    room = (state.epoch.profile.get("max_request_bytes") or 20_000_000) - history.weight
    if history.images <= most and history.image_bytes * 4 // 3 <= room:
        return None
    holders = [message.seq for message in history.messages if any(images_of(message))]
    text = "The request could not hold every image, so the model sees notes for the older ones."
    return fx.Record(SetAside("images", text, target=holders[(len(holders) - 1) // 2]))
