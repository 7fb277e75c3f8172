"""A `Profile` holds all that is known about one model on one provider. Each epoch records one.

Stored profiles must still open and encode to the same bytes, so a new field needs a default that
changes nothing.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from redea.inference.parameters import CACHE_MARKS, CACHE_TTL
from redea.session.events import InputPrice
from redea.session.messages import Json, Usage

Api = Literal["anthropic", "responses", "chat"]
Known = Literal["yes", "no", "unknown"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Count = Annotated[int, Meta(gt=0)]
Rate = Annotated[float, Meta(ge=0, le=1e9)]


class Rates(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Prices in USD for a million tokens. A cache rate that is None is the same as `input`."""

    input: Rate
    output: Rate
    cache_read: Rate | None = None
    cache_write: Rate | None = None


class Tier(Rates, frozen=True, kw_only=True):
    """Other rates for long prompts."""

    above: Count  # a prompt of more tokens than this pays these rates for the whole request


class LongCache(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A longer lifetime for the cache, which a provider sells."""

    ttl: str  # as a cache mark names it
    seconds: Count
    write_factor: Rate  # the price of a write, as a multiple of the input rate


class WebSearch(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A search that the provider runs for the model."""

    tool: Json  # its entry in a request's `tools`
    price: Rate  # in USD for each search, besides the tokens


class Route(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a cloud addresses a model. Its paths and its base URL hold names such as `{model}`."""

    path: str
    unstreamed_path: str
    not_in_body: tuple[str, ...] = ()  # the fields of a request that the path stands for
    variables: dict[str, tuple[str, ...]] = {}  # by name, the variables that may give its value
    region_urls: dict[str, str] = {}  # the base URLs that do not follow the pattern
    # A model whose name starts with one of `plain_models` gets a prefix, such as "eu.". Each of
    # `model_prefixes` is the start of a region's name, and the prefix for such regions.
    plain_models: tuple[str, ...] = ()
    model_prefixes: tuple[tuple[str, str], ...] = ()


class Price(Rates, frozen=True, kw_only=True):
    tiers: tuple[Tier, ...] = ()

    def cost(self, usage: Usage, long: LongCache | None = None) -> float:
        """Return the cost of one request in USD. `long` is the lifetime that it asked for."""
        rates, cache = self._rates(usage.input), self.of_input(usage.input, long)
        fresh = max(0, usage.input - usage.cache_read - usage.cache_write)
        cached = usage.cache_read * cache.read + usage.cache_write * cache.write
        return (fresh * rates.input + cached + usage.output * rates.output) / 1e6

    def of_input(self, tokens: int, long: LongCache | None = None) -> InputPrice:
        """Return the cache's rates for a prompt of this size."""
        rates = self._rates(tokens)
        read = rates.input if rates.cache_read is None else rates.cache_read
        write = rates.input if rates.cache_write is None else rates.cache_write
        return InputPrice(read, rates.input * long.write_factor if long else write)

    def _rates(self, tokens: int) -> Rates:
        reached = [tier for tier in self.tiers if tokens > tier.above]
        return max(reached, key=lambda tier: tier.above) if reached else self


class Profile(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a model can do, how to reach it, and the quirks of its server."""

    provider: str
    model: str
    api: Api
    base_url: str = ""
    key_env: tuple[str, ...] = ()
    embedded: bool = False  # redea starts the server itself
    window: Count | None = None  # the most input tokens that a request may hold
    max_output: Count | None = None
    cache_seconds: Count | None = None  # how long an unused prefix stays cached
    vision: Known = "unknown"
    max_images: Count | None = None
    max_request_bytes: Count | None = None
    force_tool: Known = "unknown"
    json_schema: Known = "unknown"
    grammar: Known = "unknown"
    tool_protocol: Literal["native", "xml", "json"] = "native"
    calls_in_text: bool = False  # it has native calls, but may write one as text instead
    examples: bool = False  # show example calls as real turns
    guided: bool = False  # with examples and a grammar: each reply's grammar depends on the history
    prompt: Literal["full", "short"] = "full"
    edit_format: Literal["edit", "patch"] = "edit"
    summariser: str | None = None  # a cheaper model of the same provider
    window_remedy: str | None = None  # what to tell a user whose server cuts the prompt silently
    web_search: WebSearch | None = None
    price: Price | None = None
    price_list: str | None = None  # the provider's name in the bundled table of models

    # Reaching the server
    route: Route | None = None
    login: Literal["none", "aws", "google", "entra", "chatgpt"] = "none"  # for when no key is set
    issuer: str = ""  # of a sign-in in the browser
    quota_remedy: str = ""  # what to tell a user who has reached a usage limit
    key_required: bool = False
    key_header: str = "authorization"  # which takes "Bearer KEY"; any other takes the bare key
    second_key_header: dict[str, str] = {}  # by the key's variable, a header that also gets it
    headers: dict[str, str] = {}
    body: Json = {}  # merged into every request
    tool_fields: Json = {}  # added to every tool
    omit: tuple[str, ...] = ()  # the optional parameters that this server refuses
    silent_overflow: bool = False  # a 400 without a body means that the prompt is too long
    max_output_field: str = "max_tokens"

    # Reasoning
    effort: Effort | None = None
    efforts: tuple[Effort, ...] | None = None  # the accepted ones, if known
    effort_field: str | None = None  # a dotted path in the request
    effort_body: dict[Effort, Json] = {}  # for a level that takes more than one field
    replay_reasoning: Literal["as_received", "think_tags", "never"] = "as_received"
    reasoning_field: str | None = None  # one that every assistant message must have, even empty
    unsigned_call: Json = {}  # stands in for the signature of a call made by another model
    turn_needs_reasoning: bool = False  # it stops reasoning in a turn whose reasoning was dropped

    # Caching
    cache_marks: bool = False
    cache_key_field: str | None = None
    long_cache: LongCache | None = None
    uses_long_cache: bool = False  # always; otherwise a session turns it on when that pays

    # What the conversation may hold
    system_role: Literal["system", "developer"] = "system"
    tool_namespace: str | None = None  # the group that all tools must be in
    call_ids: Literal["plain", "nine", "any"] = "plain"
    alternate_roles: bool = False  # a user message may only follow an assistant's
    image_types: tuple[str, ...] = ("image/png", "image/jpeg", "image/webp", "image/gif")
    tool_schemas: tuple[Literal["plain_root", "no_const", "no_refs"], ...] = ()
    answer_schemas: Literal["any", "closed", "strict_flag"] = "any"

    @property
    def streams(self) -> bool:
        return "stream" not in self.omit and bool(self.body.get("stream", True))

    @property
    def offered_long_cache(self) -> LongCache | None:
        """The longer lifetime, if requests to this server can ask for it."""
        is_refused = CACHE_MARKS in self.omit or CACHE_TTL in self.omit
        return self.long_cache if self.cache_marks and not is_refused else None

    @property
    def active_long_cache(self) -> LongCache | None:
        return self.offered_long_cache if self.uses_long_cache else None
