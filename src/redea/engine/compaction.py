"""Makes room in the context window, by masking old output or by summarising old messages.

`redea.context` chooses what goes. This asks the model for the summary and records the result.
"""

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
from redea.engine.model_request import Models
from redea.engine.services import Services
from redea.inference.contract import Delta, ProviderError, Reply
from redea.policy.settings import ASK, DENY
from redea.session.commands import Compact
from redea.session.events import IMPORTED, Alert, Compaction, CompactionUndone, Notice, UserMessage
from redea.session.history import compacted, weigh
from redea.session.limits import COMPACT_AT, DEFAULT_WINDOW, window
from redea.session.messages import Usage, User
from redea.settings.declare import Settings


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
        if cut.summarise:
            event = await self._summarised(event, tokens)
        history = state.history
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
                seconds=self._services.now() - began,
            )
        )
        if not (cut.summarise or asked) and (jobs := running_jobs(state)):
            log.record(Notice(jobs))  # the results that named them are masked now

    async def _summarised(self, event: Compaction, tokens: int) -> Compaction:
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
        goal = first.text if isinstance(first, User) else ""
        replies = await self._summarise(entries, goal, event.focus, tokens) if entries else []
        answers = [reply.text for _, reply in replies or []]
        if replies is None:
            answers = [fallback_summary(entries)]
        memory = updated_memory(state.memory, said, answers, tokens, event.keep_from)
        rules = [f"deny {rule}" for rule in self._settings[DENY]]
        rules += [f"ask before {rule}" for rule in self._settings[ASK]]
        costs = [self._models.cost(name, reply) for name, reply in replies or []]
        return replace(
            event,
            method="cut" if replies is None else "summary",
            text=briefing(state, log.ledger, memory, rules),
            memory=memory,
            usage=sum((reply.usage for _, reply in replies or []), Usage()),
            cost=None if None in costs else sum(filter(None, costs)),
        )

    async def _summarise(
        self, entries: list[LogLine], goal: str, focus: str, tokens: int
    ) -> list[tuple[str, Reply]] | None:
        """Each piece's summary, with the model that wrote it. None if no model answers.

        A model that fails once is not tried again.
        """
        epoch = self._log.state.epoch
        assert epoch is not None
        current = self._models.chosen if epoch.model.startswith(IMPORTED) else epoch.model
        names = self._models.summarisers(current)
        reader = min(
            [tokens, *(self._models.profile(name).window or DEFAULT_WINDOW for name in names)]
        )
        replies = []
        for piece in summary_requests(entries, goal, focus, tokens, reader):
            while names and (reply := await self._attempt(names[0], piece)) is None:
                names.pop(0)
            if not names or reply is None:
                return None
            replies.append((names[0], reply))
        return replies

    async def _attempt(self, name: str, piece: str) -> Reply | None:
        try:
            reply = await self._models.side_request(
                name, SUMMARISER_PROMPT, piece, self._log.observer
            )
        except ProviderError as error:
            self._log.record(Alert(f"{name} could not summarise: {error}"))
            return None
        return reply if reply.stop != "refusal" and reply.text.strip() else None
