"""Makes room in the context window, by masking old output or by summarising old messages.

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
    log_lines,
    running_jobs,
    summary_requests,
    updated_memory,
)
from redea.engine.log import Log, branch_events
from redea.engine.model_request import Bill, Models
from redea.engine.services import Services
from redea.inference.contract import Delta, ProviderError
from redea.policy.settings import ASK, DENY
from redea.session.commands import Compact
from redea.session.events import (
    IMPORTED,
    Alert,
    ApprovalDecided,
    Compaction,
    CompactionUndone,
    Notice,
    SideRequest,
    UserMessage,
)
from redea.session.history import compacted, weigh
from redea.session.limits import COMPACT_AT, DEFAULT_WINDOW, window
from redea.session.messages import User
from redea.settings.declare import Settings
from redea.text import count


class Compactor:
    def __init__(self, services: Services, log: Log, settings: Settings, models: Models) -> None:
        self._services, self._log, self._settings, self._models = services, log, settings, models

    async def run(self, command: Compact) -> None:
        """Carry out a person's command to compact, or to undo the last compaction."""
        log = self._log
        if command.undo and log.state.before_compaction:
            log.record(CompactionUndone(command.actor))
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
        cut = choose_cut(state, tokens, asked=asked is not None)
        event = Compaction("mask", cut.keep_from, cut.trimmed, focus=asked.focus if asked else "")
        bill, history = Bill(), state.history
        try:
            event = await self._summarised(event, tokens, bill) if cut.summarise else event
        except (asyncio.CancelledError, ProviderError) as error:
            log.record(SideRequest(bill.usage, bill.cost, self._services.now() - began))
            if not isinstance(error, ProviderError):
                raise
            log.record(Alert(f"Nothing was compacted. {error}"))
            return
        if history.messages[0].seq in event.trimmed:
            log.record(Alert("The first message does not fit the window, so it was shortened."))
        after = compacted(history.messages, event.keep_from, event.text, event.trimmed)
        gone = (m for m in history.messages[1:] if history.accepted < m.seq < event.keep_from)
        if event.text and any(isinstance(m, User) and not m.by_harness for m in gone):
            log.record(
                Alert("Your message does not fit the window, so the model gets it shortened.")
            )
        remaining = history.tokens(sum(map(weigh, after)))
        log.record(
            replace(
                event,
                tokens_before=history.tokens(),
                tokens_after=remaining,
                enough=remaining <= tokens * COMPACT_AT,
                actor=asked.actor if asked else "",
                usage=bill.usage,
                cost=bill.cost,
                seconds=self._services.now() - began,
            )
        )
        if not (cut.summarise or asked) and (jobs := running_jobs(state)):
            log.record(Notice(jobs))  # the results that named them are masked now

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
        answers = []
        for piece in summary_requests(entries, goal, focus, tokens, reader):
            while names and (answer := await self._attempt(names[0], piece, bill)) is None:
                names.pop(0)
            if not names or answer is None:
                return None
            answers.append(answer)
        return answers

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
