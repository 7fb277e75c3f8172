"""Builds a request to the model from the session's state, and records the reply or the failure.

A request depends on the log alone, so `replay` can build each one again and check its hash.
"""

import asyncio
import io
from collections.abc import Awaitable, Callable, Iterator, Mapping

import msgspec
from msgspec.structs import replace

from redea.context.truncation import truncation_warning
from redea.engine.log import Log
from redea.engine.models import Models, epoch_profile
from redea.engine.services import Services
from redea.inference.connect import open_encoder, prints_a_call
from redea.inference.contract import (
    Constraints,
    Delta,
    Encoder,
    ProviderError,
    Reply,
    Request,
    describe_refusal,
)
from redea.inference.profile import Profile
from redea.session.events import (
    Alert,
    AssistantMessage,
    RequestFailed,
    SafetyStop,
    SideRequest,
)
from redea.session.history import History, images_of, without_images
from redea.session.messages import Call, Reasoning, Text, User
from redea.session.retries import QUOTA_PAUSE, backoff
from redea.session.state import State
from redea.tools.aliases import with_translation
from redea.tools.contract import Tool


class RequestBuilder:
    """Encodes the state as a request, for live runs and for replay alike.

    It keeps its encoder for as long as the history only grows, so a step encodes only new messages.
    """

    def __init__(self, fetch: Callable[[str], Awaitable[bytes | None]]) -> None:
        self._fetch = fetch
        self._encoder: Encoder | None = None
        self._history: History | None = None  # a rewind replaces it
        self._version, self._encoded = (0, False), 0

    async def next(self, state: State, extra: User | None = None) -> Request:
        """Return the next request. After one with an `extra` message, the builder is used up."""
        history, epoch = state.history, state.epoch
        assert epoch is not None
        version = history.revision, state.cache.is_long
        if not self._encoder or self._history is not history or self._version != version:
            profile = epoch_profile(state)
            self._encoder = open_encoder(profile, epoch.system, epoch.tools, state.nonce)
            self._history, self._version, self._encoded = history, version, 0
        messages, images = [], dict[str, bytes]()
        for message in history.messages[self._encoded :]:
            whole = True
            for image in images_of(message):
                if data := await self._fetch(image.blob):
                    images[image.blob] = data
                else:
                    whole = False
            messages.append(message if whole else without_images(message))
        self._encoder.extend(messages, images)
        self._encoded += len(messages)
        if extra:
            self._encoder.extend([extra], {})
            return self._encoder.request()
        demand = state.directors.forced_reply
        return self._encoder.request(Constraints(demand.tool, demand.schema) if demand else None)


async def request_reply(
    services: Services,
    log: Log,
    models: Models,
    requests: RequestBuilder,
    tools: Mapping[str, Tool],
) -> None:
    """Make one attempt at the next reply. `decide` says what follows a failure."""
    state = log.state
    assert state.epoch is not None
    name, profile = state.epoch.model, epoch_profile(state)
    request = await requests.next(state)
    partial, after = io.StringIO(), log.ledger.seq

    def on_delta(delta: Delta) -> None:
        if delta.kind == "text":
            delta = replace(delta, after=after, offset=partial.tell())
            partial.write(delta.text)
        log.observer.delta(delta)

    await log.commit()
    began, receipt = services.now(), request.receipt
    try:
        reply = await models.complete(name, state.epoch.tools, request, on_delta)
    except ProviderError as error:
        failure = _failure(services, error, state.failures, request.digest, began)
        log.record(replace(failure, usage=receipt.usage, cost=models.cost(name, receipt, profile)))
        models.learn_from(name, error)
        return
    except asyncio.CancelledError:
        spent = receipt.usage, models.cost(name, receipt, profile), services.now() - began
        if (text := partial.getvalue()).strip():
            log.record(AssistantMessage(text, (), request.digest, name, "end", True, *spent))
        else:
            log.record(SideRequest(*spent))
        raise
    alerts = list(_alerts(state, reply, models.profile(name)))  # before the reply changes the state
    blocks = _with_unique_ids(reply, state.history.call_ids, log.next_seq)
    log.record(
        AssistantMessage(
            reply.text,
            tuple(with_translation(b, tools) if isinstance(b, Call) else b for b in blocks),
            request.digest,
            reply.model or name,
            reply.stop,
            usage=reply.usage,
            cost=models.cost(name, receipt, profile),
            seconds=services.now() - began,
        )
    )
    if reply.stop == "refusal":
        log.record(SafetyStop(describe_refusal(reply.text, reply.explanation)))
    for alert in alerts:
        if alert.topic not in state.alerted:
            log.record(alert)


def _alerts(state: State, reply: Reply, profile: Profile) -> Iterator[Alert]:
    """Yield what a reply shows about its server or its model that the user must know."""
    assert state.epoch is not None
    name = state.epoch.model
    if text := truncation_warning(state.history, reply.usage.input, profile.window_remedy or ""):
        yield Alert(text, "cut")
    if (before := state.served_by.get(name, reply.model)) != reply.model:
        text = f"{name} is now answered by {reply.model}. Before, it was {before}."
        yield Alert(text, " ".join(["served by", *sorted([before, reply.model])]))
    if prints_a_call(reply, profile, state.epoch.tools):
        rule = msgspec.json.encode(profile.model).decode()
        yield Alert(
            "The reply holds a tool call as text, which was not run. If this model writes its "
            f"calls so, set 'model.rules=[{{model={rule}, calls_in_text=true}}]'.",
            f"calls in text {name}",
        )


def _failure(
    services: Services, error: ProviderError, attempt: int, request: str, began: float
) -> RequestFailed:
    failure, now = error.failure, services.now()
    if failure == "transient" and (error.retry_after or 0) > QUOTA_PAUSE:
        failure = "quota"
    retry_at = now + backoff(failure, attempt, error.retry_after, services.random(1)[0] / 256)
    return RequestFailed(
        failure, str(error), request, retry_at, error.window, error.seq, now - began
    )


def _with_unique_ids(reply: Reply, used: set[str], seq: int) -> Iterator[Text | Reasoning | Call]:
    """The reply's blocks, with a new id for any call whose own is missing or was used before."""
    here: set[str] = set()
    for index, block in enumerate(reply.blocks):
        if isinstance(block, Call):
            if not block.id or block.id in used or block.id in here:
                block = replace(block, id=f"call_{seq}_{index}")
            here.add(block.id)
        yield block
