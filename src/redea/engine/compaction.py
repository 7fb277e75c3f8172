"""Masks old output or summarises old messages, to make room in the window or to lower the cost.

`redea.context` chooses what goes. This asks the model for the summary and records the result.
"""

import asyncio

from msgspec.structs import replace

from redea.context.compaction import (
    SUMMARISER_PROMPT,
    LogLine,
    briefing,
    choose_cut,
    fallback_summary,
    has_headings,
    log_lines,
    request_for_notes,
    running_jobs,
    summary_requests,
    summary_words,
    updated_memory,
)
from redea.context.economy import early_cut, wants_long_cache
from redea.engine.log import Log, branch_events
from redea.engine.model_request import RequestBuilder
from redea.engine.models import Bill, Models, epoch_profile
from redea.engine.services import Services
from redea.inference.contract import Delta, ProviderError
from redea.inference.profile import Price
from redea.inference.settings import SUMMARISER
from redea.policy.settings import ASK, DENY
from redea.session.commands import Compact
from redea.session.events import (
    IMPORTED,
    Alert,
    ApprovalDecided,
    CacheLifetime,
    Compaction,
    Notice,
    SideRequest,
    UserMessage,
)
from redea.session.history import BYTES_PER_TOKEN, compacted, from_harness, size, without_reasoning
from redea.session.limits import COMPACT_AT, DEFAULT_WINDOW, window
from redea.session.messages import Call, Usage, User
from redea.session.settings import ECONOMY
from redea.settings.declare import Settings
from redea.text import count

_MAX_SHARE_FOR_FOLLOW_UP = 0.9  # of the window, which must also hold the notes
_TOKENS_PER_WORD = 2


class Compactor:
    def __init__(self, services: Services, log: Log, settings: Settings, models: Models) -> None:
        self._services, self._log, self._settings, self._models = services, log, settings, models

    async def run(self, command: Compact) -> None:
        """Carry out a person's command to compact, or to undo a compaction and all later ones."""
        log, in_effect = self._log, self._log.state.compactions
        if command.undo and in_effect and command.compaction in (0, *in_effect):
            first = command.compaction or in_effect[-1]
            for _ in in_effect[in_effect.index(first) :]:
                await log.undo_compaction(command.actor)
        elif command.undo or not (log.state.epoch and log.state.history.messages):
            log.record(Alert(f"There is nothing to {'undo' if command.undo else 'compact'}."))
        else:
            await self.compact(command)
        log.take(command.id)

    async def compact(self, asked: Compact | None = None) -> None:
        """Compact the history. `asked` is None when the window is full."""
        log, state = self._log, self._log.state
        await log.commit()
        began, tokens = self._services.now(), window(state, self._settings)
        event = choose_cut(state, tokens, asked=asked is not None)
        event = replace(event, focus=asked.focus, actor=asked.actor) if asked else event
        bill, history = Bill(), state.history
        try:
            if event.method == "summary":
                event = await self._summarised(event, tokens, bill)
        except (asyncio.CancelledError, ProviderError) as error:
            log.record(SideRequest(bill.usage, bill.cost, self._services.now() - began))
            if not isinstance(error, ProviderError):
                raise
            log.record(Alert(f"Nothing was compacted. {error}"))
            return
        if history.messages[0].seq in event.trimmed:
            log.record(Alert("The first message does not fit the window, so it was shortened."))
        gone = (m for m in history.messages[1:] if history.accepted < m.seq < event.keep_from)
        if event.text and any(isinstance(m, User) and not m.by_harness for m in gone):
            log.record(
                Alert("Your message does not fit the window, so the model gets it shortened.")
            )
        seconds = self._services.now() - began
        self._record(replace(event, usage=bill.usage, cost=bill.cost, seconds=seconds))

    def economise(self) -> None:
        """Before a request, cut early and change the cache's lifetime, if either saves money."""
        log, state, now = self._log, self._log.state, self._services.now()
        if not (state.epoch and (price := self._models.price(state.epoch.model))):
            return
        profile, tokens = epoch_profile(state), state.history.tokens()
        rates = price.of_input(tokens, profile.active_long_cache)
        if self._settings[ECONOMY] and (cut := early_cut(state, rates, now)):
            self._record(cut)
        long = profile.offered_long_cache
        short_rates, long_rates = price.of_input(tokens), price.of_input(tokens, long)
        wanted = bool(long) and wants_long_cache(state, short_rates, long_rates, now)
        if wanted != state.cache.is_long:
            log.record(CacheLifetime(wanted))

    def _record(self, event: Compaction) -> None:
        """Record a compaction with its sizes, and with the price by which `stats` values it."""
        log, state = self._log, self._log.state
        assert state.epoch is not None
        before = state.history.tokens()
        after = state.history.tokens_of(
            filter(None, map(without_reasoning, compacted(state.history.messages, event)))
        )
        price = self._price(state.epoch.model)
        log.record(
            replace(
                event,
                tokens_before=before,
                tokens_after=after,
                enough=after <= window(state, self._settings) * COMPACT_AT,
                price=price and price.of_input(after, epoch_profile(state).active_long_cache),
            )
        )
        if event.method == "mask" and not event.actor and (jobs := running_jobs(state)):
            log.record(Notice(jobs))  # the results that named them are masked now

    def _price(self, name: str) -> Price | None:
        return None if name.startswith(IMPORTED) else self._models.price(name)

    async def _summarised(self, event: Compaction, tokens: int, bill: Bill) -> Compaction:
        """The event, completed with a summary of the messages that it removes."""
        log, state = self._log, self._log.state
        self._log.observer.delta(Delta("status", "Summarising older messages"))
        first = state.history.messages[0]
        entries: list[LogLine] = []
        said = []
        head, after = log.ledger.seq, max(state.memory.until - 1, first.seq)
        async for original in branch_events(
            self._services.store, log.session, log.ledger, head, after
        ):
            if original.seq >= event.keep_from:
                break
            entries += log_lines(original)
            if isinstance(original, UserMessage):
                said.append(original.text)
            elif isinstance(original, ApprovalDecided) and original.reason:
                said.append(original.reason)  # for a denial, or in answer to a question
        goal = first.text if isinstance(first, User) else ""
        answers = await self._summarise(entries, goal, event.focus, tokens, bill) if entries else []
        notes = [fallback_summary(entries)] if answers is None else answers
        memory = updated_memory(state.memory, said, notes, tokens, event.keep_from)
        if lost := len({*state.memory.said, *said} - set(memory.said)):
            text = f"There is no room for all of {count(lost, 'earlier message')} of yours."
            log.record(Alert(f"{text} The model can look up the rest. Repeat what must hold."))
        rules = [f"deny {rule}" for rule in self._settings[DENY]]
        rules += [f"ask before {rule}" for rule in self._settings[ASK]]
        return replace(
            event,
            method="cut" if answers is None else "summary",
            text=briefing(state, log.ledger, memory, rules),
            memory=memory,
        )

    async def _summarise(
        self, entries: list[LogLine], goal: str, focus: str, tokens: int, bill: Bill
    ) -> list[str] | None:
        """Each piece's summary, or None if no model answers. One that fails is not tried again."""
        epoch = self._log.state.epoch
        assert epoch is not None
        current = self._models.chosen if epoch.model.startswith(IMPORTED) else epoch.model
        names = self._models.summarisers(current)
        reader = min(
            [tokens, *(self._models.profile(name).window or DEFAULT_WINDOW for name in names)]
        )
        answers, pieces = [], summary_requests(entries, goal, focus, tokens, reader)
        is_cheaper = names and self._follow_up_is_cheaper(names[0], pieces, tokens)
        if is_cheaper and (notes := await self._follow_up(focus, tokens, bill)):
            return [notes]
        for piece in pieces:
            while names and (answer := await self._attempt(names[0], piece, bill)) is None:
                names.pop(0)
            if not names or answer is None:
                return None
            answers.append(answer)
        return answers

    def _follow_up_is_cheaper(self, summariser: str, pieces: list[str], tokens: int) -> bool:
        """Whether the model can summarise its cached conversation for less than `summariser`."""
        state, cache = self._log.state, self._log.state.cache
        assert state.epoch is not None
        own, other = self._price(state.epoch.model), self._price(summariser)
        if not (own and other) or self._settings[SUMMARISER] or state.failure or state.open_calls:
            return False
        sent, output = state.history.tokens(), summary_words(tokens) * _TOKENS_PER_WORD
        is_cold = cache.is_cold(state.epoch.profile, self._services.now())
        if is_cold or sent > tokens * _MAX_SHARE_FOR_FOLLOW_UP:
            return False
        usage = Usage(sent, output, cache.tokens, max(sent - cache.tokens, 0))
        apart = (other.cost(Usage(size(piece) // BYTES_PER_TOKEN, output)) for piece in pieces)
        return own.cost(usage, epoch_profile(state).active_long_cache) < sum(apart)

    async def _follow_up(self, focus: str, tokens: int, bill: Bill) -> str | None:
        """The model's notes on its own conversation, or None if it fails or goes on working."""
        message = from_harness(request_for_notes(focus, tokens), 0)
        request = await RequestBuilder(self._log.get_blob).next(self._log.state, message)
        try:
            reply = await self._models.follow_up(request, bill)
        except ProviderError as error:
            if error.failure == "safety":
                raise
            return None
        calls = any(isinstance(block, Call) for block in reply.blocks)
        return reply.text if has_headings(reply.text) and not calls else None

    async def _attempt(self, name: str, piece: str, bill: Bill) -> str | None:
        """A model's summary, or None. A safety stop is raised, so that no other model is asked."""
        try:
            reply = await self._models.side_request(name, SUMMARISER_PROMPT, piece, bill)
        except ProviderError as error:
            if error.failure == "safety":
                raise
            self._log.record(Alert(f"{name} could not summarise: {error}"))
            return None
        return reply.text if reply.text.strip() else None
