"""Asks the user about a connection while its command waits, and records each connection."""

import asyncio
import re
from collections.abc import Callable, Iterable, Sequence

from redea.config.declarations import ATTENDED
from redea.engine.log import Log
from redea.sandbox.contract import NetworkDecision
from redea.session.events import (
    ApprovalDecided,
    ApprovalRequested,
    Connection,
)
from redea.settings.declare import Settings

_MAX_OPEN_HOST_QUESTIONS = 20
_REFUSALS_TOLD = 5


def granted_hosts(grants: Iterable[str]) -> dict[str, str]:
    """The host that each grant of a connection names, by that host with its port."""
    found = filter(None, (re.fullmatch(r"network\(((\S+):\d+)\)", rule) for rule in grants))
    return {match[1]: match[2] for match in found}


class NetworkApproval:
    """Answers the sandbox's proxy about hosts that are not listed, and records its connections."""

    def __init__(
        self,
        log: Log,
        settings: Callable[[], Settings],
        grants: Callable[[], Sequence[str]],
        is_repeated: bool,
    ) -> None:
        self._log, self._settings, self._grants = log, settings, grants
        self.is_repeated = is_repeated
        self._questions: dict[str, tuple[int, asyncio.Future[bool]]] = {}  # by rule
        self._refusals: dict[str, None] = {}
        self._denied: set[str] = set()  # so that a program that retries does not ask again

    async def ask(self, host: str, port: int) -> bool:
        """Whether the sandbox may reach this host. If someone attends the run, they are asked."""
        rule = f"network({host}:{port})"
        if rule in self._grants():
            return True
        summary, reason = f"connect to {host}:{port}", "network.allow does not list it"
        reason = "each of the other attempts may do so too" if self.is_repeated else reason
        return await self.ask_now(
            rule, ApprovalRequested("", "network", summary, reason, rules=(rule,))
        )

    async def ask_now(self, topic: str, request: ApprovalRequested) -> bool:
        """Ask while a command waits. It is refused if nobody attends, or was denied in this run."""
        if topic in self._denied or not (self._settings()[ATTENDED] and self._log.state.running):
            return False
        if topic not in self._questions:  # a package manager opens many connections at once
            if len(self._questions) >= _MAX_OPEN_HOST_QUESTIONS:
                return False
            answer = asyncio.get_running_loop().create_future()
            self._questions[topic] = self._log.record(request).seq, answer
        _, answer = self._questions[topic]
        await self._log.commit()
        return await asyncio.shield(answer)

    def answer(self, decision: ApprovalDecided) -> None:
        """Pass a committed decision to the connections that wait for it, if any do."""
        for rule, (request, answer) in list(self._questions.items()):
            if decision.request == request:
                del self._questions[rule]
                if not decision.approved:
                    self._denied.add(rule)
                answer.set_result(decision.approved)

    def end_run(self) -> None:
        """Refuse the connections that still wait, and forget this run's denials."""
        for _, answer in self._questions.values():
            answer.set_result(False)
        self._questions.clear()
        self._denied.clear()

    async def record(self, decision: NetworkDecision) -> None:
        self._log.record(
            Connection(decision.host, decision.port, decision.allowed, decision.reason)
        )
        if not decision.allowed:
            self._refusals[decision.reason] = None
        await self._log.commit()

    def take_refusals(self) -> list[str]:
        """The reasons for recent refusals. Programs often hide them, so results repeat them."""
        refusals, self._refusals = list(self._refusals), {}
        return refusals[:_REFUSALS_TOLD]
