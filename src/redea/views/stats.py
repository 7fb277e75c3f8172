"""A session's statistics: what it has spent, where its time went, and why the cache missed."""

from collections import Counter

from msgspec import Struct, field, json
from msgspec.structs import replace

from redea.session import events as e
from redea.session.cache import Cache
from redea.session.changes import Backgrounded
from redea.session.history import BYTES_PER_TOKEN, size, weigh
from redea.session.ledger import Spent, follows_idleness
from redea.session.messages import Assistant, Call, Json, Results, Usage
from redea.session.state import State
from redea.text import count, dollars, duration

HEALTHY_HIT_RATE = 0.7
# Every session starts with a low hit rate, so a run does not warn of one below these numbers.
_FEW_MISSES, _FEW_AVOIDABLE_MISSES, _FEW_STEPS = 4000, 2000, 5
_NEW_CONTENT = "new content, which no cache can hold"
_CUT_REASONS = {
    "rent": "to lower the cost",
    "cold": "the cache was cold",
    "window": "the window was full",
    "asked": "on request",
}


class Cut(Struct):
    """What a compaction cost, and what it has saved so far. Both are None without a price."""

    seq: int
    method: str
    reason: str  # "rent", "cold", "window" or "asked"
    tokens_before: int
    tokens_after: int
    cost: float | None  # of the summary, and of writing to the cache what could have been read
    saved: float | None  # by later requests, which would have held the removed tokens


class Stats(Struct):
    steps: int = 0  # its own, as are the tokens and the cost
    calls: int = 0
    retries: int = 0
    compactions: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_hit_rate: float = 0.0
    cost: float | None = 0.0  # None if some model's price is unknown
    subagent_steps: int = 0
    subagent_cost: float = 0.0
    total_steps: int = 0  # with its subagents', as budgets and status lines count
    total_cost: float = 0.0  # likewise, as far as prices are known
    seconds: dict[str, float] = field(default_factory=dict)
    context: dict[str, int] = field(default_factory=dict)  # tokens in the window, by source
    cache_misses: dict[str, int] = field(default_factory=dict)  # tokens, by cause
    cuts: list[Cut] = field(default_factory=list)
    warning: str | None = None


class Tally:
    """Gathers, event by event, the statistics that the ledger does not keep."""

    def __init__(self) -> None:
        self._reset()
        self._running: set[str] = set()
        self._time = 0.0
        self._active = False  # a run is under way
        self._waiting = False  # for a retry or a timer
        self._answered = False  # the model is done, and only checks and jobs are left
        self._jobs: set[int] = set()  # those that a run waits for
        self._last_reply: e.AssistantMessage | None = None
        self._rewrite = ""  # what has changed the request's prefix since the last reply
        self._epoch: e.Epoch | None = None
        self._profile: Json = {}
        self._cache = Cache()

    def _reset(self) -> None:
        self._stats = Stats()
        self._seconds = dict.fromkeys(("model", "tools", "checks", "waiting"), 0.0)
        self._misses: Counter[str] = Counter()
        self._cuts = _CutTally()

    def add(self, event: e.Event) -> None:
        self._count_time(event)
        self._cuts.add(event, self._is_cold(event))
        stats = self._stats
        match event:
            case e.AssistantMessage(interrupted=False, given=False):
                self._explain_misses(event)
                self._answered = not any(isinstance(block, Call) for block in event.blocks)
            case e.AssistantMessage() | e.SideRequest():
                self._add_misses("interrupted requests and those of Directors", event.usage)
            case e.Forked(imported=False):  # what came before stays on the source's account
                self._reset()
            case e.RequestFailed():
                stats.retries += 1
                self._add_misses("failed requests", event.usage)
            case e.ToolStarted():
                self._running.add(event.call)
            case e.ToolResult():
                stats.calls += 1
                jobs = (fact for fact in event.facts if isinstance(fact, Backgrounded))
                self._jobs |= {job.job for job in jobs if job.foreground or job.agent}
                self._running.discard(event.call)
            case e.ToolSuspended():
                self._running.discard(event.call)
            case e.JobEnded():
                self._jobs.discard(event.job)
            case e.RunStarted():
                self._running.clear()
            case e.Compaction():
                stats.compactions += 1
                self._add_misses("writing summaries", event.usage)
                self._rewrite = self._rewrite or "compaction"
            case e.CacheLifetime():
                self._cache = replace(self._cache, is_long=event.is_long)
            case e.Epoch() if not (self._epoch and event.has_same_prompt(self._epoch)):
                self._epoch = event
                self._rewrite = f"the change of {event.reason} at event {event.seq}"
                if event.profile.get("model") != self._profile.get("model"):
                    self._cache = Cache()
                self._profile = event.profile
            case e.SetAside() | e.CompactionUndone() | e.Erased() | e.Rewound():
                self._rewrite = f"the {event.kind.replace('_', ' ')} epoch at event {event.seq}"

    def _is_cold(self, event: e.Event) -> bool:
        """Whether a request that ends with this event missed the cache, compaction aside."""
        if not isinstance(event, e.AssistantMessage | e.Compaction):
            return False
        is_rewritten = self._rewrite not in ("", "compaction")
        return is_rewritten or self._cache.is_cold(self._profile, event.time - event.seconds)

    def _count_time(self, event: e.Event) -> None:
        """Give the time since the last event to the model, the tools, a check or a wait."""
        if isinstance(event, e.Damaged):
            return
        gap, self._time = max(event.time - self._time, 0.0), event.time
        if isinstance(event, e.Checked):  # other events may have come during it
            self._seconds["checks"] += event.seconds
        elif self._active and not follows_idleness(event):
            model = min(getattr(event, "seconds", 0.0), gap)
            self._seconds["model"] += model
            if self._running or (self._answered and self._jobs):
                self._seconds["tools"] += gap - model
            elif self._waiting:
                self._seconds["waiting"] += gap - model
        has_timer = isinstance(event, e.ToolSuspended) and event.until is not None
        self._waiting = has_timer or isinstance(event, e.RequestFailed)
        if isinstance(event, e.RunStarted | e.RunEnded | e.Rewound | e.Forked):
            self._active = isinstance(event, e.RunStarted)

    def _add_misses(self, cause: str, usage: Usage) -> None:
        self._misses[cause] += usage.input - usage.cache_read

    def _explain_misses(self, reply: e.AssistantMessage) -> None:
        """Give each token of this request that was not cached to its likeliest cause."""
        last, usage = self._last_reply, reply.usage
        missed = max(usage.input - usage.cache_read, 0)
        avoidable = max(min(last.usage.input, usage.input) - usage.cache_read, 0) if last else 0
        self._misses[_NEW_CONTENT] += missed - avoidable
        if last and avoidable:
            life = self._cache.lifetime(self._profile)
            if life and self._rewrite in ("", "compaction") and self._is_cold(reply):
                cause = f"idle gaps longer than the cache's life of {life:g} s"
            elif self._rewrite:
                cause = self._rewrite
            else:
                cause = "the provider, which did not reuse an unchanged prefix or report it"
            self._misses[cause] += avoidable
        self._last_reply, self._rewrite = reply, ""
        self._cache = self._cache.after_request(
            self._profile, reply.time - reply.seconds, usage.input
        )

    def result(self, state: State, spent: Spent) -> Stats:
        times = self._seconds | {"harness": max(spent.seconds - sum(self._seconds.values()), 0.0)}
        stats = replace(
            self._stats,
            steps=spent.steps - spent.subagent_steps,
            input_tokens=spent.usage.input,
            output_tokens=spent.usage.output,
            cache_read_tokens=spent.usage.cache_read,
            cache_write_tokens=spent.usage.cache_write,
            cache_hit_rate=round(spent.cache_hit_rate, 4),
            cost=None if spent.unpriced else spent.cost - spent.subagent_cost,
            subagent_steps=spent.subagent_steps,
            subagent_cost=spent.subagent_cost,
            total_steps=spent.steps,
            total_cost=spent.cost,
            seconds={name: round(seconds, 3) for name, seconds in times.items()},
            context=_context(state),
            cache_misses=dict((+self._misses).most_common()),
            cuts=self._cuts.all,
        )
        if stats.steps > 1 and stats.cache_misses and stats.cache_hit_rate < HEALTHY_HIT_RATE:
            total = sum(stats.cache_misses.values())
            causes = [c for c, tokens in stats.cache_misses.items() if tokens >= total / 10]
            causes = causes or list(stats.cache_misses)
            stats.warning = (
                f"The cache hit rate is {stats.cache_hit_rate:.0%}, below "
                f"{HEALTHY_HIT_RATE:.0%}. The misses came from {'; and from '.join(causes[:3])}."
            )
        return stats


class _CutTally:
    """Works out what each compaction cost and has saved, at the prices that it recorded."""

    def __init__(self) -> None:
        self.all: list[Cut] = []
        self._in_effect: list[tuple[Cut, e.InputPrice | None]] = []

    def add(self, event: e.Event, is_cold: bool) -> None:
        match event:
            case e.Compaction(price=price):
                reason = event.early or ("asked" if event.actor else "window")
                sizes = event.tokens_before, event.tokens_after
                cut = Cut(event.seq, event.method, reason, *sizes, None, None)
                if price:
                    rewritten = 0 if is_cold else event.tokens_after
                    cut.cost = (event.cost or 0) + rewritten * (price.write - price.read) / 1e6
                    cut.saved = 0.0
                self.all.append(cut)
                self._in_effect.append((cut, price))
            case e.AssistantMessage():
                for cut, price in self._in_effect:
                    if price and cut.saved is not None:
                        rate = price.write if is_cold else price.read
                        cut.saved += (cut.tokens_before - cut.tokens_after) * rate / 1e6
            case e.CompactionUndone():
                del self._in_effect[-1:]
            case e.Rewound(conversation=True):
                self._in_effect = [x for x in self._in_effect if x[0].seq <= event.to]


def may_have_poor_cache(spent: Spent) -> bool:
    """A quick test of the totals, which spares most runs the reading of their log."""
    misses = spent.usage.input - spent.usage.cache_read
    return spent.cache_hit_rate < HEALTHY_HIT_RATE and misses >= _FEW_MISSES


def has_poor_cache(stats: Stats) -> bool:
    """Whether the warning about the cache deserves the attention of someone who did not ask."""
    avoidable = sum(n for cause, n in stats.cache_misses.items() if cause != _NEW_CONTENT)
    return bool(stats.warning) and (avoidable >= _FEW_AVOIDABLE_MISSES or stats.steps >= _FEW_STEPS)


class Figures(Struct, frozen=True):
    """What a session has used, in the words that every screen shows."""

    cost: str  # with its subagents'
    subagent_cost: str  # empty if it has had none
    context: str
    cache_hits: str  # of its own requests


def figures(spent: Spent, tokens: int, window: int) -> Figures:
    return Figures(
        _total_cost(spent.cost, unpriced=spent.unpriced),
        dollars(spent.subagent_cost) if spent.subagent_cost else "",
        f"{tokens:,} of {window:,}",
        f"{round(spent.cache_hit_rate, 4):.0%}",
    )


def _total_cost(cost: float, *, unpriced: bool) -> str:
    if not unpriced:
        return dollars(cost)
    return f"at least {dollars(cost)}" if cost else "unknown"


def stats_rows(stats: Stats) -> list[list[str]]:
    """What was spent, as the rows of a table."""
    work = [count(stats.total_steps, "step"), count(stats.calls, "call")]
    work += [count(stats.retries, "failed request"), count(stats.compactions, "compaction")]
    cost = _total_cost(stats.total_cost, unpriced=stats.cost is None)
    cost += ": set model.price" * (stats.cost is None)
    share = f"{count(stats.subagent_steps, 'step')} and {dollars(stats.subagent_cost)} of that"
    cache = f"{stats.cache_read_tokens:,} tokens read, {stats.cache_write_tokens:,} written"
    return [
        ["Work", ", ".join(work)],
        ["Cost", cost],
        *([["Subagents", share]] if stats.subagent_steps else []),
        ["Tokens", f"{stats.input_tokens:,} in, {stats.output_tokens:,} out"],
        ["Time", ", ".join(f"{name} {duration(spent)}" for name, spent in stats.seconds.items())],
        ["Cache", f"{stats.cache_hit_rate:.0%} hit rate: {cache}"],
    ]


def cut_rows(stats: Stats) -> list[list[str]]:
    """What the cuts cost and saved in all, and then each one, as the rows of a table."""
    if not stats.cuts:
        return []
    cost = sum(cut.cost or 0 for cut in stats.cuts)
    saved = sum(cut.saved or 0 for cut in stats.cuts)
    is_priced = any(cut.cost is not None for cut in stats.cuts)
    total = f"cost about {dollars(cost)}, saved about {dollars(saved)} so far"
    rows = [["Cuts", total if is_priced else "at an unknown price"]]
    for cut in stats.cuts:
        text = f"event {cut.seq}, {cut.method} ({_CUT_REASONS[cut.reason]}): "
        text += f"{cut.tokens_before:,} → {cut.tokens_after:,} tokens"
        if cut.cost is not None:
            text += f", cost {dollars(cut.cost)}, saved {dollars(cut.saved or 0)}"
        rows.append(["", text])
    return rows


def _context(state: State) -> dict[str, int]:
    """The tokens in the context window, by where they came from."""
    weights: Counter[str] = Counter()
    if state.epoch:
        weights["system prompt"] = size(state.epoch.system)
        weights["tool schemas"] = len(json.encode(state.epoch.tools))
    for message in state.history.messages:
        if isinstance(message, Results):
            for result in message.results:
                weights[f"{result.name} output"] += weigh(Results((result,)))
        elif isinstance(message, Assistant):
            weights["model's replies"] += weigh(message)
        else:
            source = "summaries and notices" if message.by_harness else "user's messages"
            weights[source] += weigh(message)
    scale = state.history.tokens() / (weights.total() or BYTES_PER_TOKEN)
    return {source: round(weight * scale) for source, weight in weights.most_common()}
