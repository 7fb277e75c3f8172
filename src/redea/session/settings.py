"""The settings that `decide` obeys."""

from typing import Annotated

from msgspec import Meta

from redea.settings.declare import Setting, always, lower

_Positive = Annotated[float, Meta(gt=0, le=1e9)]

MAX_STEPS: Setting[int | None] = Setting(
    "budget.steps",
    Annotated[int, Meta(ge=1)],
    None,
    "Stop after this many model replies, or steps of a workflow, in the whole session.",
    flag="--max-steps",
    metavar="N",
    guard=lower,
)
MAX_COST: Setting[float | None] = Setting(
    "budget.cost",
    _Positive,
    None,
    "Make no more requests once the session has cost this many US dollars.",
    flag="--max-cost",
    metavar="USD",
    guard=lower,
)
DEADLINE: Setting[float | None] = Setting(
    "budget.seconds",
    _Positive,
    None,
    "Stop once the session has been running for this long in all.",
    flag="--deadline",
    metavar="SECONDS",
    guard=lower,
)
ATTEMPT_COUNT: Setting[int] = Setting(
    "attempts.count",
    Annotated[int, Meta(ge=1, le=16)],
    1,
    "Try the next task this many times at once, each in its own copy of the files, and merge one "
    "that passes --verify or --goal.",
    flag="--attempts",
    metavar="N",
    guard=lower,
    inherited=False,
)
RETRIES: Setting[int] = Setting(
    "retry.attempts",
    Annotated[int, Meta(ge=0)],
    7,
    "How many times in a row to repeat a request that failed for a passing reason.",
    guard=lower,
)
WAIT_FOR_QUOTA: Setting[bool] = Setting(
    "retry.wait_for_quota",
    bool,
    False,
    "Wait out a provider's usage limit instead of ending the run.",
)
FALLBACK: Setting[str | None] = Setting(
    "model.fallback",
    str,
    None,
    "The PROVIDER/MODEL that takes over for the run when retries or the quota are used up.",
)
WINDOW: Setting[int | None] = Setting(
    "context.window",
    Annotated[int, Meta(ge=1000)],
    None,
    "The context window in tokens. By default the model's own, or 128,000 if that is unknown.",
    guard=always,
)
ECONOMY: Setting[bool] = Setting(
    "context.economy",
    bool,
    True,
    "Mask old output before the window is full, when that lowers the cost. `false` never cuts "
    "early.",
    guard=always,
)
