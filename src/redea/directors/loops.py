"""The Director that stops a run which goes nowhere."""

import itertools
import re
from collections.abc import Sequence
from typing import ClassVar

from msgspec.structs import replace

from redea.directors.contract import Director, Fail, FinishedCall, Turn
from redea.session.messages import Call, arguments_of

_LONGEST_ROUND = 5  # replies
# How much a repeated round counts towards the limits. The less sure it is that nothing has moved
# on, the longer the model may go on.
_SAME, _ALIKE, _POLLING = 1.0, 1 / 4, 1 / 16
# What differs from one attempt to the next by itself. Small whole numbers may count progress.
_NOISE = (
    r"(?<!\d)\d++(?:[.:-]\d+)+"  # times, dates, fractions of a second and IP addresses
    r"|(?<!\d)\d++ ?(?:[nuµm]?s|sec\w*|m|min\w*|h)\b"  # durations
    r"|\b(?=[\w-]{0,64}\d)[\w-]{4,}"  # ids, ports and memory addresses
    r"|id[=: ]+\d+|/tmp/[\w.-]+"
)


class LoopGuard(Director):
    """Warns, and then stops, a model that repeats a round of calls and gets no further.

    NUDGE and STOP count rounds whose results are the same.
    """

    NUDGE: ClassVar[int] = 4
    STOP: ClassVar[int] = 8

    def __init__(self) -> None:
        self.rounds, self.changes = 0.0, 0  # `rounds` is the weighted count of their replies

    def before_request(self, turn: Turn) -> str | Fail | None:
        period, weight = _latest_repeat(turn)
        if self.rounds and turn.changes != self.changes:
            # Changing files is progress, unless the calls still fail, and perhaps only log that.
            latest = itertools.chain.from_iterable(itertools.islice(turn.recent(), period))
            weight = min(weight, _ALIKE) if any(call.status != "ok" for call in latest) else 0
        if not weight:
            self.rounds = self.changes = 0
            return None
        before = self.rounds or (2 * period - 1) * weight
        self.rounds, self.changes = before + weight, turn.changes
        if self.rounds >= self.STOP * period:
            self.rounds = 0
            return Fail(
                "The model repeated the same calls many times, and got no further. "
                "Resume with a new prompt, or set guards.loops=false."
            )
        if before < self.NUDGE * period <= self.rounds:
            return (
                "You are repeating the same calls and getting no further. Try another way, or "
                "stop. To wait for something, use `job` or one command that loops until it is so."
            )
        return None


def _latest_repeat(turn: Turn) -> tuple[int, float]:
    """The number of replies in the round that was just repeated, and its weight. Zeros if none."""
    recent = list(itertools.islice(turn.recent(), 2 * _LONGEST_ROUND))
    for period in range(1, len(recent) // 2 + 1):
        latest, earlier = recent[:period], recent[period : 2 * period]
        if weight := min(map(_likeness_of_replies, latest, earlier)):
            if not turn.jobs:
                return period, weight
            waits = any(_waits_for_job(call) for calls in latest for call in calls)
            return period, 0 if waits else _POLLING
    return 0, 0


def _likeness_of_replies(calls: Sequence[FinishedCall], earlier: Sequence[FinishedCall]) -> float:
    return min(map(_likeness, calls, earlier), default=0) if len(calls) == len(earlier) else 0


def _likeness(call: FinishedCall, earlier: FinishedCall) -> float:
    if replace(call, text=earlier.text) != earlier:
        return 0
    if call.text == earlier.text:
        return _SAME
    only_noise_differs = re.sub(_NOISE, "", call.text) == re.sub(_NOISE, "", earlier.text)
    if call.status == "ok":
        return _ALIKE if only_noise_differs else 0
    return _SAME if only_noise_differs else _ALIKE


def _waits_for_job(call: FinishedCall) -> bool:
    arguments = arguments_of(Call("", call.name, call.arguments))
    return call.name == "job" and arguments.get("action") == "wait"
