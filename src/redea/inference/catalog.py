"""From a model's name to its profile, with the origin of every value."""

import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

import msgspec

from redea.errors import UsageError
from redea.inference.profile import Effort, Price, Profile
from redea.inference.rules import DATA, Provider, RuleTable, bundled, suggestion
from redea.inference.settings import (
    BASE_URL,
    EFFORT,
    MODEL,
    PRICE,
    PROVIDERS,
    RULES,
    TOOL_PROTOCOL,
    check_url,
)
from redea.session.messages import Json
from redea.settings.declare import Settings

Environ = Mapping[str, str]
Found = dict[str, tuple[Any, str]]  # by field: the value, and what said so
LEVELS: tuple[Effort, ...] = get_args(Effort)

PRICE_TABLE = DATA / "prices.tsv"
PRICE_SOURCE = "prices.tsv, from genai-prices"
FREE = Price(input=0, output=0)


class ProviderInfo(msgspec.Struct, frozen=True):
    provider: str
    api: str
    base_url: str
    key_env: tuple[str, ...]
    key_set: bool
    default_model: str | None
    chosen: bool


class ExplainedField(NamedTuple):
    field: str
    value: Any
    rule: str


class PriceEntry(msgspec.Struct, array_like=True):
    window: int | None
    prices: list[tuple[str, Price]]  # each with the day on which it starts, earliest first


def pick_model(settings: Settings, environ: Environ) -> str:
    """The model that the user named, else the default of the first provider that can be used."""
    if name := settings[MODEL]:
        return name
    table = _table(settings)
    offers = [
        (f"{name}/{provider.default_model}", _own(table, name))
        for name, provider in table.providers.items()
        if provider.default_model
    ]
    keyed = [name for name, own in offers if _key_set(own, environ)]
    embedded = [name for name, own in offers if own.get("embedded")]
    if not keyed and (settings[BASE_URL] or not embedded):
        raise UsageError(
            "Say which model to ask for, such as --model openai-chat/NAME or "
            "--model anthropic/NAME: no provider's key is set to choose by."
        )
    return (keyed or embedded)[0]


def provider_of(model: str | None) -> str:
    return (model or "").partition("/")[0]


def resolve(name: str, settings: Settings, environ: Environ) -> Profile:
    return _profile(_find(name, settings, environ))


def explain(name: str, settings: Settings, environ: Environ) -> list[ExplainedField]:
    """Each field of the model's profile as plain data, with the rule that set it."""
    found = _find(name, settings, environ)
    profile = _profile(found)
    priced = find_price(profile, settings)
    if priced and priced[0] is not profile.price:
        found["price"] = priced
    rows = []
    for field in Profile.__struct_fields__:
        keys = [key for key in found if key.partition(".")[0] == field]
        for key in keys or [field]:
            value, rule = found.get(key, (getattr(profile, field), "default"))
            rows.append(ExplainedField(key, msgspec.to_builtins(value), rule))
    return rows


def list_providers(settings: Settings, environ: Environ) -> list[ProviderInfo]:
    """The providers, in the order in which their keys are tried."""
    table = _table(settings)
    chosen = provider_of(pick_model(settings, environ))
    rows = []
    for name, provider in table.providers.items():
        own = _own(table, name)
        address = own.get("base_url", ""), own.get("key_env", ()), _key_set(own, environ)
        rows.append(
            ProviderInfo(name, provider.api, *address, provider.default_model, name == chosen)
        )
    return rows


def key_variables(settings: Settings) -> set[str]:
    """Every variable that may hold a provider's key."""
    return {name for rule in _table(settings).rules for name in rule.values.get("key_env", ())}


def price_of(profile: Profile, settings: Settings) -> Price | None:
    found = find_price(profile, settings)
    return found[0] if found else None


def find_price(profile: Profile, settings: Settings) -> tuple[Price, str] | None:
    """The price, and where it comes from."""
    chosen = settings[MODEL] in (None, profile.provider, f"{profile.provider}/{profile.model}")
    if chosen and (price := settings[PRICE]):
        return price, f"setting {PRICE.key}"
    if profile.price:
        return profile.price, "a rule"
    if profile.embedded:
        return FREE, "an embedded model"
    entry = _entry(profile)
    today = time.strftime("%Y-%m-%d", time.gmtime())
    current = [price for start, price in entry.prices if start <= today] if entry else []
    return (current[-1], PRICE_SOURCE) if current else None


def _table(settings: Settings) -> RuleTable:
    if not settings[PROVIDERS] and not settings[RULES]:
        return bundled()
    return bundled().extended("your settings", settings[PROVIDERS], settings[RULES], by_user=True)


def _own(table: RuleTable, provider: str) -> Json:
    """What the provider's own tables say. The user's comes last."""
    rules = (r for r in table.rules if r.provider == provider and not r.model and not r.api)
    return {field: value for rule in rules for field, value in rule.values.items()}


def _key_set(own: Json, environ: Environ) -> bool:
    return any(environ.get(name, "").strip() for name in own.get("key_env", ()))


def _profile(found: Found) -> Profile:
    fields: Json = {}
    for key, (value, _) in sorted(found.items()):
        field, dot, inner = key.partition(".")
        fields[field] = {**fields.get(field, {}), inner: value} if dot else value
    return msgspec.convert(fields, Profile)


def _find(name: str, settings: Settings, environ: Environ) -> Found:
    table = _table(settings)
    host, model = _split(name, table)
    provider = table.providers[host]
    rules = table.decide(host, model)
    found: Found = {field: (rule.values[field], str(rule)) for field, rule in rules.items()}
    found |= {"provider": (host, "the name"), "model": (model, "the name")}
    found["api"] = provider.api, f"provider {host}"
    ruled = _profile(found)
    if "window" not in found and (window := listed_window(ruled)):
        found["window"] = window, PRICE_SOURCE
    if effort := settings[EFFORT]:
        found["effort"] = effort, f"setting {EFFORT.key}"
    if protocol := settings[TOOL_PROTOCOL]:
        found["tool_protocol"] = protocol, f"setting {TOOL_PROTOCOL.key}"
    if "effort" in found:
        found["effort"] = _nearest_effort(*found["effort"], ruled.efforts)
    if not ruled.embedded:
        found |= _address(ruled, provider, settings, environ)
    return found


def _split(name: str, table: RuleTable) -> tuple[str, str]:
    host, _, model = name.strip().partition("/")
    if host not in table.providers:
        raise UsageError(
            f"Unknown provider in the model's name {name!r}.{_guess(name, table)} "
            f"A name is PROVIDER/MODEL, and the providers are {', '.join(table.providers)}."
        )
    if not (model := model or table.providers[host].default_model or ""):
        raise UsageError(f"{host} has no default model. Name one, as in --model {host}/NAME.")
    return host, model


def _guess(name: str, table: RuleTable) -> str:
    host, slash, _ = name.partition("/")
    if not slash:  # most likely a model without its provider
        for provider, entry in table.providers.items():
            if entry.default_model and entry.default_model.split("-")[0] == name.split("-")[0]:
                return f" Did you mean '{provider}/{name}'?"
    return suggestion(host.lower(), table.providers)


def _nearest_effort(
    wanted: Effort | None, origin: str, accepted: tuple[Effort, ...] | None
) -> tuple[Effort | None, str]:
    if wanted is None or accepted is None or wanted in accepted:
        return wanted, origin
    if not accepted:
        return None, f"{origin} says {wanted}, but this model takes no effort"
    goal = LEVELS.index(wanted)
    # A level that is out of reach is rounded up, so that asking for some reasoning never gets none.
    nearest = min(accepted, key=lambda e: (abs(LEVELS.index(e) - goal), -LEVELS.index(e)))
    return nearest, f"nearest to {wanted} ({origin})"


def _address(ruled: Profile, provider: Provider, settings: Settings, environ: Environ) -> Found:
    url, origin = ruled.base_url, f"provider {ruled.provider}"
    if settings[BASE_URL] and provider_of(pick_model(settings, environ)) == ruled.provider:
        url, origin = settings[BASE_URL] or "", f"setting {BASE_URL.key}"
    elif provider.base_url_env and environ.get(provider.base_url_env):
        url, origin = environ[provider.base_url_env], f"variable {provider.base_url_env}"
    if not url:
        variable = f" or {provider.base_url_env}" if provider.base_url_env else ""
        raise UsageError(f"{ruled.provider} has no address. Give it with --base-url{variable}.")
    try:
        check_url(url)
    except ValueError as error:
        raise UsageError(f"The base URL from {origin} is wrong: {error}.") from None
    url = url.rstrip("/")
    url += "" if urlsplit(url).path else provider.base_url_path
    if url != ruled.base_url.rstrip("/"):
        return {"base_url": (url, origin)}
    needs_key = bool(ruled.key_env)
    return {"base_url": (url, origin), "key_required": (needs_key, "the provider's own address")}


def listed_window(profile: Profile) -> int | None:
    entry = _entry(profile)
    return entry.window if entry else None


def _entry(profile: Profile) -> PriceEntry | None:
    if not profile.price_list:
        return None
    table, model = PRICE_TABLE.read_bytes(), profile.model.lower()
    for name in (model, re.sub(r"-20\d\d-?\d\d-?\d\d$", "", model)):  # a dated snapshot
        key = f"\n{profile.price_list}\t{name}\t".encode(errors="replace")
        if (start := table.find(key)) >= 0:
            line = table[start + len(key) : table.index(b"\n", start + len(key))]
            return msgspec.json.decode(line, type=PriceEntry)
    return None
