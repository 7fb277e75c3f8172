"""Rebuilds from the log what the model was given: its requests, and what a compaction did."""

from collections.abc import AsyncIterator
from typing import Literal

from msgspec import Struct

from redea.engine.log import Folded, branch_events, state_at
from redea.engine.model_request import RequestBuilder
from redea.errors import RedeaError
from redea.inference.wire import ENCODER_VERSION
from redea.journal.contract import Store, events
from redea.session import events as e
from redea.session.events import (
    AssistantMessage,
    Damaged,
    Erased,
    RequestFailed,
)
from redea.session.ledger import Ledger
from redea.views.model_input import CompactionView, ModelRequest, compaction_view

_Step = e.AssistantMessage | e.RequestFailed


async def request_of(store: Store, session: str, ledger: Ledger, seq: int | None) -> ModelRequest:
    """The request that this event answered or failed. By default the latest on the branch."""
    if seq is None:
        found = branch_events(store, session, ledger, ledger.seq)
        if not (seq := max([x.seq async for x in found if isinstance(x, _Step)], default=0)):
            raise RedeaError(f"Session {session} has made no request yet.")
    step = await _event(store, session, ledger, seq)
    if not isinstance(step, _Step):
        raise RedeaError(f"Event {seq} is no reply of the model. `redea log` numbers the events.")
    if isinstance(step, e.AssistantMessage) and step.given:
        raise RedeaError(f"Event {seq} was given as history, so no request led to it.")
    state = await state_at(store, session, ledger, step.parent or 0)
    if state.epoch is None:
        raise RedeaError(f"The log before event {seq} is damaged, so its request is lost.")
    request = await RequestBuilder(store.blob).next(state)
    body = request.body.decode(errors="replace")
    return ModelRequest(seq, state.epoch.model, body, request.digest == step.request)


async def compaction_of(store: Store, session: str, ledger: Ledger, seq: int) -> CompactionView:
    if not isinstance(await _event(store, session, ledger, seq), e.Compaction):
        raise RedeaError(f"Event {seq} is no compaction.")
    state = await state_at(store, session, ledger, seq)
    assert state.before_compaction is not None
    return compaction_view(seq, state.before_compaction.messages, state.history.messages)


async def _event(store: Store, session: str, ledger: Ledger, seq: int) -> e.Event | None:
    found = await store.read(session, seq - 1, 1) if 1 <= seq <= ledger.seq else []
    return found[0] if found else None


class ReplayCheck(Struct, frozen=True):
    """Whether the request that led to this event could be rebuilt."""

    seq: int
    verdict: Literal["matches", "differs", "damaged", "erased", "other encoder"]


async def replay(store: Store, session: str) -> AsyncIterator[ReplayCheck]:
    """Build each past request again from the log, and compare its digest. Nothing is sent."""
    erasures = [event async for event in events(store, session) if isinstance(event, Erased)]
    folded, requests, damaged = Folded(), RequestBuilder(store.blob), False
    async for event in events(store, session):
        damaged = damaged or isinstance(event, Damaged)
        if isinstance(event, AssistantMessage | RequestFailed) and event.request:
            epoch = folded.state.epoch
            if epoch and epoch.encoder != ENCODER_VERSION:
                yield ReplayCheck(event.seq, "other encoder")
            elif epoch and (await requests.next(folded.state)).digest == event.request:
                yield ReplayCheck(event.seq, "matches")
            elif any(x.events and x.events[0] < event.seq < x.seq for x in erasures):
                # The request held text that has since been erased.
                yield ReplayCheck(event.seq, "erased")
            else:
                yield ReplayCheck(event.seq, "damaged" if damaged else "differs")
        await folded.apply_stored(store, session, event)
