"""What the library needs besides `LocalClient`: turns, a passed key, and what a result reports.

A turn is a message and the work that answers it. Its message is sent only when no run is under way,
and so the sender's process runs it, with the sender's own functions, objects and key.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator

from redea.config.options import check_workspace
from redea.errors import RedeaError, UsageError
from redea.inference import catalog
from redea.inference.auth.key import Key
from redea.inference.auth.keys import PASSED
from redea.inference.contract import Delta
from redea.journal.contract import SessionOwned
from redea.service.local import LocalClient
from redea.service.manager import Start
from redea.session import events as e
from redea.session.commands import Approve, Deny
from redea.session.ledger import Spent, paid_request
from redea.session.messages import Json, Usage, arguments_of
from redea.session.schedule import should_run
from redea.session.state import State

_DECISION_POLL, _DECISION_WAIT = 0.01, 5.0  # seconds


def _is_pause(ended: e.RunEnded) -> bool:
    """Whether the next run goes on with the same turn, even if it brings another message."""
    return ended.outcome == "waiting" or ended.shutdown


class LibraryClient(LocalClient):
    def use_key(self, key: Key) -> None:
        """Send this key to the provider of this client's model, and redact it everywhere."""
        settings, environ = self._manager.settings(State()), self.services.environ
        profile = catalog.resolve(catalog.pick_model(settings, environ), settings, environ)
        if profile.embedded or profile.login == "chatgpt":
            raise UsageError(f"Models of {profile.provider} take no key. Leave `api_key` out.")
        self.services.fetched_keys[PASSED, profile.provider] = key

    async def unfinished(self) -> list[str]:
        """The sessions of this workspace with work that a crash or a shutdown has left undone."""
        workspace = check_workspace(self._manager.options.workspace)
        found = await self.supervised_sessions(workspace, by_server=False)
        return [session for session in found if not await self.is_remote(session)]

    async def decide(self, session: str, decision: Approve | Deny) -> None:
        """Send a decision, and wait for its record. Raises if another came just before it."""
        await self.send(session, decision)
        for _ in range(int(_DECISION_WAIT / _DECISION_POLL)):
            has_owner = await self.owner(session) is not None
            if all(command.id != decision.id for command in await self._inbox(session)):
                break
            if not has_owner:
                if session not in self._left_to_owner:
                    break
                await self._wake(session)  # its owner left without taking the decision
            await asyncio.sleep(_DECISION_POLL)
        ours = isinstance(decision, Approve), decision.actor
        async for event in self.all_events(session, decision.request):
            if isinstance(event, e.ApprovalDecided) and event.request == decision.request:
                if (event.approved, event.actor) != ours:
                    how = "approved" if event.approved else "denied"
                    raise RedeaError(f"{event.actor} has just {how} request {event.request}.")
                return

    # Turns

    async def has_message(self, session: str, id: str) -> bool:
        """Whether the message with this id is in the log, or waits in the inbox."""
        if not await self.head(session):
            return False
        # The inbox is asked first, since the message moves from there to the log.
        return await self.was_sent(session, id) or bool(await self._place_of(session, id))

    async def _place_of(self, session: str, id: str) -> int | None:
        return (await self._folded(session)).ledger.messages.get(id)

    async def begin_turn(self, session: str, start: Start) -> bool:
        """Send the message and start its run. Returns False if the session has an owner now."""
        if await self.head(session) and (name := (await self._folded(session)).state.workflow):
            raise UsageError(f"Session {session} runs the workflow `{name}`, and takes no message.")
        if session in self.owned_sessions or await self.owner(session):
            return False
        with contextlib.suppress(SessionOwned):
            await self.start(session, start)
            return True
        return False

    async def continue_turn(self, session: str, id: str) -> None:
        """Go on with a turn that is unfinished, unless a person or a refusal has stopped it."""
        if await self.owner(session):
            return
        folded = await self._folded(session)
        places, state, ended = folded.ledger.messages, folded.state, folded.state.ended
        is_latest = id not in places or places[id] == max(places.values())
        if ended and not _is_pause(ended):
            can_retry = ended.outcome in ("failed", "limit") and ended.cause != "refusal"
            # A crash can come after the message is put in the inbox, and before its run begins.
            is_due = should_run(state, await self._inbox(session), self.services.now())
            resumes = (is_due and id not in places) or (is_latest and can_retry)
        else:
            resumes = state.running or bool(ended and ended.shutdown)
        with contextlib.suppress(SessionOwned):
            if resumes:
                await self.start(session, Start())
            elif state.outcome == "waiting":  # another process may have left a decision
                await self._wake(session)

    async def turn_begins_after(self, session: str, id: str) -> int:
        """The `seq` before the message's, or the latest if the message is still in the inbox."""
        ledger = (await self._folded(session)).ledger
        return ledger.messages.get(id, ledger.seq + 1) - 1

    async def follow_turn(self, session: str, after: int) -> AsyncGenerator[e.Event | Delta]:
        """As `follow`, for the turn that begins after this `seq`, be it past or under way.

        A turn spans several runs if it has waited for an approval, or was resumed.
        """
        now, has_stopped = await self.head(session), False
        async with contextlib.aclosing(self.follow(session, after)) as items:
            async for item in items:
                if isinstance(item, e.Rewound | e.Forked):
                    return
                if has_stopped and isinstance(item, e.UserMessage):
                    return
                yield item
                if isinstance(item, e.RunEnded):
                    if item.outcome == "done" or item.seq >= now:
                        return
                    has_stopped = not _is_pause(item)

    async def wait_for_turn(self, session: str, after: int) -> e.RunEnded:
        """How the turn that begins after this `seq` ends. It does not wait for later turns."""
        ended = None
        async for item in self.follow_turn(session, after):
            if isinstance(item, e.RunEnded):
                ended = item
            elif isinstance(item, e.AssistantMessage) or (
                ended and _is_pause(ended) and isinstance(item, e.RunStarted)
            ):
                ended = None  # the turn has gone on
        if ended is None:
            return await self.wait(session)  # which raises whatever has kept it from ending
        await self._manager.until_closed(session)
        return ended

    # What a result reports

    async def spent(self, session: str, after: int, end: e.RunEnded) -> Spent:
        """What the requests between two events have used, with those of subagents and attempts."""
        spent = Spent()
        await self._add_requests(spent, session, after, end.seq, (-math.inf, math.inf))
        return spent

    async def _add_requests(
        self, total: Spent, session: str, after: int, last: float, times: tuple[float, float]
    ) -> None:
        paid: list[tuple[Usage, float | None]] = []
        children: set[str] = set()
        first_time = last_time = 0.0
        async for event in self.all_events(session, after):
            if event.seq > last:
                break
            if not times[0] <= event.time <= times[1]:
                continue
            first_time, last_time = first_time or event.time, event.time
            match event:
                case e.Forked(imported=False):  # what came before stays on the source's account
                    paid, children = [], set()
                case e.ChildSpent():
                    children.add(event.child)
                case _ if request := paid_request(event):
                    paid.append(request)
        for usage, cost in paid:
            total.add_request(usage, cost)
        for child in children:  # one may also have worked in an earlier or a later turn
            await self._add_requests(total, child, 0, math.inf, (first_time, last_time))

    async def requests(self, session: str) -> list[tuple[e.ApprovalRequested, Json]]:
        """Each request that waits for a decision, with the arguments of its call."""
        waiting = list((await self._folded(session)).state.approvals.values())
        return [(request, await self._arguments(session, request)) for request in waiting]

    async def _arguments(self, session: str, request: e.ApprovalRequested) -> Json:
        if relay := request.relay:
            own = (await self._folded(relay.session)).state.approvals.get(relay.request)
            return await self._arguments(relay.session, own) if own else {}
        asking = (await self._folded(session)).state.open_call(request.call)
        return arguments_of(asking.call) if asking else {}
