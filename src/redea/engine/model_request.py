"""Builds a request to the model from the session's state, and records the reply or the failure.

A request depends on the log alone, so `replay` can build each one again and check its hash.
"""

import asyncio
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from redea.config.paths import host_path
from redea.context.truncation import truncation_warning
from redea.engine.log import Folded, Log
from redea.engine.services import Services
from redea.errors import RedeaError
from redea.inference import catalog
from redea.inference.auth.keys import Keys
from redea.inference.catalog import price_of
from redea.inference.connect import open_encoder, open_model, prints_a_call, with_tools
from redea.inference.contract import (
    Constraints,
    Delta,
    Encoder,
    Model,
    ProviderError,
    Receipt,
    Reply,
    Request,
    Transport,
    describe_refusal,
)
from redea.inference.parameters import remedy_for
from redea.inference.profile import Price, Profile
from redea.inference.settings import KEY_COMMANDS, SILENCE_TIMEOUT, SUMMARISER
from redea.inference.unknown_models import with_alternatives
from redea.inference.wire import ENCODER_VERSION
from redea.journal.contract import Store, events
from redea.redaction.shapes import Secret
from redea.sandbox.settings import ADD_DIRS
from redea.session.events import (
    Alert,
    AssistantMessage,
    Damaged,
    Erased,
    ParameterDropped,
    RequestFailed,
    SafetyStop,
    SideRequest,
)
from redea.session.history import History, from_harness, images_of, without_images
from redea.session.messages import Call, Reasoning, Text, ToolSpec, Usage, User
from redea.session.retries import QUOTA_PAUSE, backoff
from redea.session.settings import MAX_COST
from redea.session.state import State
from redea.settings.declare import Settings
from redea.tools.aliases import with_translation
from redea.tools.contract import Tool

_SIDE_REQUEST_KEY = "aside"  # takes the place of the session's nonce, in the provider's cache key


class Bill(Struct):
    """What some requests have used in all."""

    usage: Usage = Usage()
    cost: float | None = 0.0  # None if a price is unknown

    def add(self, usage: Usage, cost: float | None) -> None:
        if usage != Usage() or cost:
            self.usage += usage
            self.cost = None if self.cost is None or cost is None else self.cost + cost


class Models:
    """A session's connections to models, each opened when it is first needed."""

    def __init__(
        self,
        services: Services,
        log: Log,
        settings: Settings,
        hide: Callable[[list[Secret]], None] = lambda secrets: None,
    ) -> None:
        """`hide` is given each key from a command or a login."""
        self._services, self._log, self._settings = services, log, settings
        self._has_asked_for_key = False
        self.chosen = catalog.pick_model(settings, services.environ)
        self.current = self.chosen  # or the fallback, once a run has switched to it
        self._profiles: dict[str, Profile] = {}
        self._prices: dict[str, Price | None] = {}
        self._open: dict[str, Model] = {}
        self._transport: Transport | None = None
        added = [log.state.workspace, *settings[ADD_DIRS]]
        path = host_path(services.paths, services.environ, log.state.folder, added)
        self._keys = Keys(
            services.environ,
            settings[KEY_COMMANDS],
            path,
            services.paths.logins,
            services.fetched_keys,
            hide,
        )

    async def learn_key(self) -> None:
        """Fetch the key if no request has, as when a resumed run begins with a call."""
        if not (self._open or self._has_asked_for_key):
            with suppress(RedeaError):  # the next request reports it
                await self._keys.get(self.profile(self.current))
            self._has_asked_for_key = True

    def profile(self, name: str) -> Profile:
        """What is known of a model, and what this session has learned that it refuses."""
        if name not in self._profiles:
            self._profiles[name] = catalog.resolve(name, self._settings, self._services.environ)
        profile, dropped = self._profiles[name], self._log.state.dropped.get(name)
        return replace(profile, omit=(*profile.omit, *dropped)) if dropped else profile

    def connect(self) -> Transport:
        """The HTTP client, which gets ready in the background when it is first asked for."""
        if self._transport is None:
            self._transport = self._services.transport(self._settings, self._services.environ)
        return self._transport

    async def complete(
        self,
        name: str,
        tools: Sequence[ToolSpec],
        request: Request,
        on_delta: Callable[[Delta], None],
    ) -> Reply:
        """Send a request once. Raises ProviderError."""
        profile, keys = self.profile(name), self._keys
        if name not in self._open:
            cache, patience = self._services.paths.cache / "models", self._settings[SILENCE_TIMEOUT]
            self._open[name] = open_model(profile, self.connect(), keys, cache, patience)
        try:
            return await with_tools(self._open[name], profile, tools).complete(request, on_delta)
        except ProviderError as error:
            # An API that insists on a parameter is still sent one after it was dropped.
            error.parameters = [x for x in error.parameters if x not in profile.omit]
            if error.failure == "parameter" and not error.parameters:
                error.failure = "fatal"
            raise await with_alternatives(error, profile, self.connect(), keys) from None

    def learn_from(self, name: str, error: ProviderError) -> None:
        """Record what a failure means for the requests that follow."""
        if error.failure == "safety":
            self._log.record(SafetyStop(str(error)))
        elif error.failure == "parameter":
            self._log.record(ParameterDropped(name, refused := error.parameters[0]))
            text = f"{name} refused `{refused}`, so this session leaves it at its default."
            self._log.record(Alert(f"{text} {remedy_for(refused, self.profile(name).omit)}"))

    async def side_request(self, name: str, system: str, text: str, bill: Bill) -> Reply:
        """Make a request outside the conversation. Even if it fails, add it to `bill`."""

        def show(delta: Delta) -> None:
            if delta.kind == "status":
                self._log.observer.delta(delta)

        while True:
            encoder = open_encoder(self.profile(name), system, (), _SIDE_REQUEST_KEY)
            encoder.extend([User(text)], {})
            request = encoder.request()
            try:
                reply = await self.complete(name, (), request, show)
                if reply.stop == "refusal":
                    raise ProviderError("safety", describe_refusal(reply.text, reply.explanation))
                return reply
            except ProviderError as error:
                self.learn_from(name, error)
                if error.failure != "parameter":
                    raise
            finally:
                bill.add(
                    request.receipt.usage, self.cost(name, request.receipt, self.profile(name))
                )

    async def follow_up(self, text: str, bill: Bill) -> Reply:
        """Send the conversation with one more message, and record neither that nor the reply."""
        state = self._log.state
        assert state.epoch is not None
        request = await RequestBuilder(self._log.get_blob).next(state, from_harness(text, 0))
        return await self._once(
            state.epoch.model, state.epoch.tools, request, epoch_profile(state), bill
        )

    async def search(self, name: str, system: str, query: str, bill: Bill) -> Reply:
        """Make a request outside the conversation, which offers only the provider's web search."""
        profile = self.profile(name)
        assert profile.web_search
        body = profile.body | {"tools": [profile.web_search.tool]}
        profile = replace(profile, body=body, cache_marks=False)  # no later request begins so
        encoder = open_encoder(profile, system, (), _SIDE_REQUEST_KEY)
        encoder.extend([User(query)], {})
        return await self._once(name, (), encoder.request(), profile, bill)

    async def _once(
        self, name: str, tools: Sequence[ToolSpec], request: Request, sent_with: Profile, bill: Bill
    ) -> Reply:
        """Send a request whose refused parameters say nothing about the conversation's."""
        try:
            reply = await self.complete(name, tools, request, lambda _: None)
            if reply.stop == "refusal":
                raise ProviderError("safety", describe_refusal(reply.text, reply.explanation))
            return reply
        except ProviderError as error:
            if error.failure == "safety":
                self.learn_from(name, error)
            raise
        finally:
            bill.add(request.receipt.usage, self.cost(name, request.receipt, sent_with))

    def summarisers(self, current: str) -> list[str]:
        """The models to try for a summary, in order. Under a cost limit, each needs a price."""
        profile = self.profile(current)
        cheaper = profile.summariser and f"{profile.provider}/{profile.summariser}"
        names = dict.fromkeys([self._settings[SUMMARISER] or cheaper or current, current])
        return [n for n in names if self._settings[MAX_COST] is None or self.price(n)]

    def price(self, name: str) -> Price | None:
        if name not in self._prices:
            self._prices[name] = price_of(self.profile(name), self._settings)
        return self._prices[name]

    def cost(self, name: str, receipt: Receipt, sent_with: Profile) -> float | None:
        if receipt.cost is not None:
            return receipt.cost
        price = self.price(name)
        fees = receipt.searches * sent_with.web_search.price if sent_with.web_search else 0
        return price.cost(receipt.usage, sent_with.active_long_cache) + fees if price else None

    async def close(self) -> None:
        for model in self._open.values():
            await model.close()
        if self._transport:
            await self._transport.close()


def epoch_profile(state: State) -> Profile:
    """The profile with which the conversation is sent."""
    assert state.epoch is not None
    profile = msgspec.convert(state.epoch.profile, Profile)
    return replace(profile, uses_long_cache=True) if state.cache.is_long else profile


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
