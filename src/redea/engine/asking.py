"""One attempt at a model's reply, and its record."""

import asyncio
from collections.abc import Iterator

from msgspec.structs import replace

from redea.context.truncation import truncation_warning
from redea.engine.log import Log
from redea.engine.models import Models
from redea.engine.requests import Requests
from redea.engine.world import Services
from redea.inference.contract import Delta, ProviderError, Reply
from redea.session.events import Alert, AssistantMessage, RequestFailed
from redea.session.messages import Call, Reasoning, Text
from redea.session.retries import QUOTA_PAUSE, backoff


async def ask(services: Services, log: Log, models: Models, requests: Requests) -> None:
    state = log.state
    assert state.epoch is not None
    name = state.epoch.model
    request = await requests.next(state)
    partial: list[str] = []

    def on_delta(delta: Delta) -> None:
        if delta.kind == "text":
            partial.append(delta.text)
        log.observer.delta(delta)

    await log.commit()
    began = services.now()
    try:
        reply = await models.model(name, state.epoch.tools).complete(request, on_delta)
    except ProviderError as error:
        log.record(_failure(services, error, state.failures, request.digest, began))
        return
    except asyncio.CancelledError:
        if (text := "".join(partial)).strip():
            seconds = services.now() - began
            log.record(
                AssistantMessage(text, (), request.digest, name, interrupted=True, seconds=seconds)
            )
        raise
    warning = truncation_warning(
        state.history, reply.usage.input, models.profile(name).window_remedy or ""
    )
    log.record(
        AssistantMessage(
            reply.text,
            tuple(_with_unique_ids(reply, state.history.call_ids, log.next_seq)),
            request.digest,
            reply.model or name,
            reply.stop,
            usage=reply.usage,
            cost=models.cost(name, reply),
            seconds=services.now() - began,
        )
    )
    if warning and "cut" not in state.alerted:
        log.record(Alert(warning, "cut"))


def _failure(
    services: Services, error: ProviderError, attempt: int, request: str, began: float
) -> RequestFailed:
    failure, now = error.failure, services.now()
    if failure == "transient" and (error.retry_after or 0) > QUOTA_PAUSE:
        failure = "quota"
    retry_at = now + backoff(failure, attempt, error.retry_after, services.chance())
    return RequestFailed(
        failure, str(error), request, retry_at, error.window, error.seq, now - began
    )


def _with_unique_ids(reply: Reply, used: set[str], seq: int) -> Iterator[Text | Reasoning | Call]:
    """Some servers send no ids, or the same ones in every reply."""
    here: set[str] = set()
    for index, block in enumerate(reply.blocks):
        if isinstance(block, Call):
            if not block.id or block.id in used or block.id in here:
                block = replace(block, id=f"call_{seq}_{index}")
            here.add(block.id)
        yield block
