"""The session's side of the network proxy: it asks, and it records."""

import asyncio
from collections.abc import Callable, Sequence

from redea.config.declarations import ATTENDED
from redea.engine.log import Log
from redea.sandbox.contract import NetworkDecision
from redea.session.events import ApprovalDecided, ApprovalRequested, Connection
from redea.settings.declare import Settings

_MOST_QUESTIONS = 20


class NetworkGate:
    def __init__(
        self, log: Log, settings: Callable[[], Settings], grants: Callable[[], Sequence[str]]
    ) -> None:
        self._log, self._settings, self._grants = log, settings, grants
        self._questions: dict[str, tuple[int, asyncio.Future[bool]]] = {}
        self._refusals: dict[str, None] = {}
        self._denied: set[str] = set()  # so that a program that retries does not ask again

    async def ask(self, host: str, port: int) -> bool:
        rule = f"network({host}:{port})"
        if rule in self._grants():
            return True
        if rule in self._denied or not (self._settings()[ATTENDED] and self._log.state.running):
            return False
        if rule not in self._questions:  # a package manager opens many connections at once
            if len(self._questions) >= _MOST_QUESTIONS:
                return False
            summary, reason = f"connect to {host}:{port}", "network.allow does not list it"
            request = ApprovalRequested("", "network", summary, reason, rules=(rule,))
            answer = asyncio.get_running_loop().create_future()
            self._questions[rule] = self._log.record(request).seq, answer
        _, answer = self._questions[rule]
        await self._log.commit()
        return await asyncio.shield(answer)

    def answer(self, decision: ApprovalDecided | None) -> None:
        """None refuses every connection that still waits, as a run ends."""
        if decision is None:
            self._denied.clear()
        for rule, (request, answer) in list(self._questions.items()):
            if decision is None or decision.request == request:
                del self._questions[rule]
                if decision and not decision.approved:
                    self._denied.add(rule)
                answer.set_result(decision is not None and decision.approved)

    async def record(self, decision: NetworkDecision) -> None:
        self._log.record(
            Connection(decision.host, decision.port, decision.allowed, decision.reason)
        )
        if not decision.allowed:
            self._refusals[decision.reason] = None
        await self._log.commit()

    def take_refusals(self) -> list[str]:
        """Programs often hide why a proxy refused them, so the next result tells the model."""
        refusals, self._refusals = list(self._refusals), {}
        return refusals[:5]
