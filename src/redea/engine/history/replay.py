"""Rebuilds every recorded request from the log alone, to check it against its recorded hash."""

from collections.abc import AsyncIterator
from typing import Literal

from msgspec import Struct

from redea.engine.log import Folded
from redea.engine.model_request import RequestBuilder
from redea.inference.wire import ENCODER_VERSION
from redea.journal.contract import Store, events
from redea.session.events import AssistantMessage, Damaged, Erased, RequestFailed


class Check(Struct, frozen=True):
    """Whether the request that led to this event could be rebuilt."""

    seq: int
    verdict: Literal["matches", "differs", "damaged", "erased", "other encoder"]


async def replay(store: Store, session: str) -> AsyncIterator[Check]:
    erasures = [event async for event in events(store, session) if isinstance(event, Erased)]
    folded, requests, damaged = Folded(), RequestBuilder(store.blob), False
    async for event in events(store, session):
        damaged = damaged or isinstance(event, Damaged)
        if isinstance(event, AssistantMessage | RequestFailed):
            epoch = folded.state.epoch
            if epoch and epoch.encoder != ENCODER_VERSION:
                yield Check(event.seq, "other encoder")
            elif epoch and (await requests.next(folded.state)).digest == event.request:
                yield Check(event.seq, "matches")
            elif any(e.events and e.events[0] < event.seq < e.seq for e in erasures):
                yield Check(event.seq, "erased")
            else:
                yield Check(event.seq, "damaged" if damaged else "differs")
        await folded.follow(store, session, event)
