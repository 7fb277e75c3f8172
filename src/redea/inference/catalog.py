"""Resolves a model's name to its profile and its price, and says where each value came from.

Values come from the rules, the settings and the environment, and from the bundled table of models,
which outranks only those rules that are guesses.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args
from urllib.parse import urlsplit

import msgspec

from redea.errors import UsageError
from redea.inference.listing import TABLE, listing_of, today
from redea.inference.profile import Effort, Price, Profile
from redea.inference.rules import Provider, QuirkRule, RuleTable, bundled, suggestion
from redea.inference.settings import (
    BASE_URL,
    EFFORT,
    KEY_COMMANDS,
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
_Fields = dict[str, tuple[Any, str]]  # by field: the value, and where it came from
_EFFORT_LEVELS: tuple[Effort, ...] = get_args(Effort)

_FREE = Price(input=0, output=0)


class ProviderInfo(msgspec.Struct, frozen=True):
    """One provider, as `list_providers` describes it."""

    provider: str
    api: str
    base_url: str
    key_env: tuple[str, ...]
    key_set: bool
    login: str  # that is used when no key is set
    default_model: str | None
    chosen: bool  # it serves the model that would be used


class ExplainedField(NamedTuple):
    """One value of a profile, and the rule or setting that it came from."""

    field: str
    value: Any
    rule: str


def pick_model(settings: Settings, environ: Environ) -> str:
    """Return the model that the user named, or the default of the first usable provider."""
    table = _table(settings)
    if name := settings[MODEL]:
        return _unaliased(name, table)
    if settings[BASE_URL]:  # the key that happens to be set may have nothing to do with it
        raise UsageError(
            "Say which model to ask for at that address, such as --model custom/NAME, or "
            "--model anthropic for a gateway that should get that provider's key."
        )
    hosts = [host for host, provider in table.providers.items() if provider.default_model]
    usable = [host for host in hosts if _has_key(table.values_of(host), settings, environ)]
    usable += [host for host in hosts if table.values_of(host).get("embedded")]
    if not usable:
        raise UsageError("Say which model to ask for with --model: no provider's key is set.")
    return f"{usable[0]}/{_default_model(table, usable[0])}"


def model_of_provider(provider: str, name: str, settings: Settings) -> str | None:
    """Return the whole name of a model that is given by a short one, if this provider has it."""
    if name.startswith(f"{provider}/"):
        return name
    entry = _table(settings).providers.get(provider)
    if entry and name in entry.aliases:
        return _unaliased(f"{provider}/{name}", _table(settings))
    return f"{provider}/{name}" if entry and name.startswith(entry.own_models) else None


def default_model(provider: str, settings: Settings) -> str | None:
    return _default_model(_table(settings), provider)


def can_authenticate(settings: Settings, environ: Environ) -> bool:
    """Whether the chosen provider has a key or needs none. With no choice, whether any has one."""
    table = _table(settings)
    if not settings[MODEL]:
        return any(_has_key(table.values_of(name), settings, environ) for name in table.providers)
    values = table.values_of(provider_of(pick_model(settings, environ)))
    needs_key = values.get("key_env") and values.get("login", "none") == "none"
    return not needs_key or _has_key(values, settings, environ)


def aliases_of(provider: str, settings: Settings) -> list[str]:
    return list(_table(settings).providers[provider].aliases)


def _unaliased(name: str, table: RuleTable) -> str:
    """Expand a name such as `sonnet` or `bedrock/sonnet`. Any other is returned as it is."""
    named, _, alias = name.rpartition("/")
    for host, provider in table.providers.items():
        if alias in provider.aliases and named in ("", host):
            price_list = table.values_of(host).get("price_list")
            return f"{host}/{_or_successor(price_list, provider.aliases[alias])}"
    return name


def provider_of(model: str | None) -> str:
    return (model or "").partition("/")[0]


def resolve(name: str, settings: Settings, environ: Environ) -> Profile:
    """Return the profile of the model PROVIDER/MODEL. Raises UsageError for a wrong name."""
    return _profile(_find_fields(name, settings, environ))


def explain(name: str, settings: Settings, environ: Environ) -> list[ExplainedField]:
    """Return each field of the model's profile as plain data, with the rule that set it."""
    found = _find_fields(name, settings, environ)
    profile = _profile(found)
    priced = _find_price(profile, settings)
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
    """Return the providers, in the order in which their keys are tried."""
    table = _table(settings)
    chosen = provider_of(pick_model(settings, environ))
    rows = []
    for name, provider in table.providers.items():
        values = table.values_of(name)
        row = ProviderInfo(
            provider=name,
            api=provider.api,
            base_url=values.get("base_url", ""),
            key_env=values.get("key_env", ()),
            key_set=_has_key(values, settings, environ),
            login=values.get("login", "none"),
            default_model=_default_model(table, name),
            chosen=name == chosen,
        )
        rows.append(row)
    return rows


def key_variables(settings: Settings) -> set[str]:
    """Return the name of every variable that may hold a provider's key."""
    return {name for rule in _table(settings).rules for name in rule.values.get("key_env", ())}


def address_variable(provider: str, settings: Settings) -> str:
    """Return the name of the variable that gives a provider another address, or "" if none."""
    entry = _table(settings).providers.get(provider.strip())
    return (entry and entry.base_url_env) or ""


def price_of(profile: Profile, settings: Settings) -> Price | None:
    found = _find_price(profile, settings)
    return found[0] if found else None


def _find_price(profile: Profile, settings: Settings) -> tuple[Price, str] | None:
    """Return the price and its origin: the settings, else a rule, else the bundled table."""
    chosen = settings[MODEL] in (None, profile.provider, f"{profile.provider}/{profile.model}")
    if chosen and (price := settings[PRICE]):
        return price, f"setting {PRICE.key}"
    if profile.price:
        return profile.price, "a rule"
    if profile.embedded:
        return _FREE, "an embedded model"
    listed = listing_of(profile.price_list, profile.model).price_on(today())
    return (listed, TABLE.name) if listed else None


def retirement_of(profile: Profile) -> str:
    """Return a sentence that says when the model was retired, or "" if it was not."""
    listing = listing_of(profile.price_list, profile.model)
    if not listing.is_retired_on(today()):
        return ""
    successor = f" Its successor is {listing.successor}." if listing.successor else ""
    return f"{profile.model} was retired on {listing.retires}.{successor}"


def _default_model(table: RuleTable, provider: str) -> str | None:
    if (model := table.providers[provider].default_model) is None:
        return None
    return _or_successor(table.values_of(provider).get("price_list"), model)


def _or_successor(price_list: str | None, model: str) -> str:
    """Return a model that redea chose, or its successor if it has been retired since."""
    listing = listing_of(price_list, model)
    return listing.successor if listing.successor and listing.is_retired_on(today()) else model


def _table(settings: Settings) -> RuleTable:
    if not settings[PROVIDERS] and not settings[RULES]:
        return bundled()
    return bundled().extended("your settings", settings[PROVIDERS], settings[RULES], by_user=True)


def _has_key(values: Json, settings: Settings, environ: Environ) -> bool:
    names = values.get("key_env", ())
    return any(environ.get(name, "").strip() or name in settings[KEY_COMMANDS] for name in names)


def _profile(found: _Fields) -> Profile:
    """Build a profile. Keys such as "headers.NAME" are gathered into their tables."""
    fields: Json = {}
    for key, (value, _) in sorted(found.items()):
        field, dot, inner = key.partition(".")
        fields[field] = {**fields.get(field, {}), inner: value} if dot else value
    return msgspec.convert(fields, Profile)


def _find_fields(name: str, settings: Settings, environ: Environ) -> _Fields:
    """Return what is known of a model: from the rules, the table, the settings and its address."""
    table = _table(settings)
    host, model = _split(name, table)
    provider = table.providers[host]
    rules = table.decide(host, model)
    found: _Fields = {field: (rule.values[field], str(rule)) for field, rule in rules.items()}
    found |= {"provider": (host, "the name"), "model": (model, "the name")}
    found["api"] = provider.api, f"provider {host}"
    found |= _from_listing(_profile(found), rules)
    from_rules = _profile(found)
    if effort := settings[EFFORT]:
        found["effort"] = effort, f"setting {EFFORT.key}"
    if protocol := settings[TOOL_PROTOCOL]:
        found["tool_protocol"] = protocol, f"setting {TOOL_PROTOCOL.key}"
    if "effort" in found:
        found["effort"] = _nearest_effort(*found["effort"], from_rules.efforts)
    if not from_rules.embedded:
        found |= _address(from_rules, provider, settings, environ)
    if provider.login_hosts and not rules["login"].by_user:
        address = urlsplit(found["base_url"][0]).hostname or ""
        if not address.endswith(provider.login_hosts):
            found["login"] = "none", f"the address is not {host}'s own"
    if "key_required" in found:  # which `_address` sets only at the provider's own address
        _check_route(from_rules, provider)
        return found
    if "key_env" in rules and not rules["key_env"].by_user:
        found |= _without_own_keys(from_rules, provider, settings, environ)
    for field, value in provider.elsewhere.items():
        if not (field in rules and rules[field].by_user):
            found[field] = value, f"provider {host}, at another address"
    return found


def _check_route(profile: Profile, provider: Provider) -> None:
    """Refuse another maker's model at a cloud, whose route speaks only one maker's API."""
    host, own = profile.provider, provider.own_models
    if profile.route and own and not any(part in profile.model for part in own):
        raise UsageError(
            f"redea cannot reach {profile.model} through {host}, only models such as "
            f"{host}/{provider.default_model}. Choose one of those, or another provider."
        )


def _from_listing(profile: Profile, rules: Mapping[str, QuirkRule]) -> _Fields:
    """Return what the table of models adds to the rules, or knows better."""
    listing, found = listing_of(profile.price_list, profile.model), dict[str, Any]()
    for field in ("window", "efforts", "vision"):
        if field not in rules or rules[field].is_guess:
            found[field] = getattr(listing, field)
    # Without a rule no limit is asked for, as many providers reserve it from a window or a quota.
    if (rule := rules.get("max_output")) and not rule.by_user and listing.max_output:
        is_lower = listing.max_output < (profile.max_output or 0)
        found["max_output"] = listing.max_output if rule.is_guess or is_lower else None
    if profile.summariser and not rules["summariser"].by_user:
        current = _or_successor(profile.price_list, profile.summariser)
        found["summariser"] = current if current != profile.summariser else None
    return {field: (value, TABLE.name) for field, value in found.items() if value is not None}


def _without_own_keys(
    profile: Profile, provider: Provider, settings: Settings, environ: Environ
) -> _Fields:
    """Keep the provider's own keys from a server that is asked for someone else's model."""
    if profile.model.lower().rpartition("/")[2].startswith(provider.own_models):
        return {}

    def may_be_own(variable: str) -> bool:
        if key := environ.get(variable, "").strip():
            return key.startswith(provider.own_keys)
        return bool(provider.own_keys) and variable in settings[KEY_COMMANDS]  # it has not run yet

    rest = tuple(name for name in profile.key_env if not may_be_own(name))
    why = f"neither the address nor the model is {profile.provider}'s own"
    return {} if rest == profile.key_env else {"key_env": (rest, why)}


def _split(name: str, table: RuleTable) -> tuple[str, str]:
    host, _, model = _unaliased(name.strip(), table).partition("/")
    if host not in table.providers:
        raise UsageError(
            f"Unknown provider in the model's name {name!r}.{_name_hint(name, table)} "
            f"A name is PROVIDER/MODEL, and the providers are {', '.join(table.providers)}."
        )
    if not (model := model or _default_model(table, host) or ""):
        raise UsageError(f"{host} has no default model. Name one, as in --model {host}/NAME.")
    return host, model


def _name_hint(name: str, table: RuleTable) -> str:
    host, slash, _ = name.partition("/")
    if not slash:  # most likely a model without its provider
        for provider, entry in table.providers.items():
            if entry.default_model and entry.default_model.split("-")[0] == name.split("-")[0]:
                return f" Did you mean '{provider}/{name}'?"
    return suggestion(host.lower(), table.providers)


def _nearest_effort(
    wanted: Effort | None, origin: str, accepted: tuple[Effort, ...] | None
) -> tuple[Effort | None, str]:
    """Return the accepted level that is nearest to the wanted one, and its origin."""
    if wanted is None or accepted is None or wanted in accepted:
        return wanted, origin
    if not accepted:
        return None, f"{origin} says {wanted}, but this model takes no effort"
    goal = _EFFORT_LEVELS.index(wanted)
    # A level that is out of reach is rounded up, so that asking for some reasoning never gets none.
    nearest = min(
        accepted, key=lambda e: (abs(_EFFORT_LEVELS.index(e) - goal), -_EFFORT_LEVELS.index(e))
    )
    return nearest, f"nearest to {wanted} ({origin})"


def _with_scheme_and_port(host: str, usual: str) -> str:
    """Give a bare host the scheme and the port of a local server's usual address."""
    if not (port := urlsplit(usual).port):
        return host
    name = re.sub(r"(:\d+)?/?$", "", host)
    given = host[len(name) :].rstrip("/")
    # A variable such as OLLAMA_HOST also tells the server where to listen, so it may be 0.0.0.0.
    return f"http://{'localhost' if name in ('', '0.0.0.0') else name}{given or f':{port}'}"


def _address(
    from_rules: Profile, provider: Provider, settings: Settings, environ: Environ
) -> _Fields:
    """Return the base URL. A key is required only at the provider's own address."""
    url, origin = from_rules.base_url, f"provider {from_rules.provider}"
    if settings[BASE_URL] and provider_of(pick_model(settings, environ)) == from_rules.provider:
        url, origin = settings[BASE_URL] or "", f"setting {BASE_URL.key}"
    elif provider.base_url_env and environ.get(provider.base_url_env):
        url, origin = environ[provider.base_url_env].strip(), f"variable {provider.base_url_env}"
        url = url if "://" in url else _with_scheme_and_port(url, from_rules.base_url)
    if not url:
        variable = f" or {provider.base_url_env}" if provider.base_url_env else ""
        raise UsageError(
            f"{from_rules.provider} has no address. Give it with --base-url{variable}."
        )
    try:
        check_url(url)
    except ValueError as error:
        raise UsageError(f"The base URL from {origin} is wrong: {error}.") from None
    url = url.rstrip("/")
    url += "" if urlsplit(url).path else provider.base_url_path
    if url != from_rules.base_url.rstrip("/"):
        return {"base_url": (url, origin)}
    needs_key = bool(from_rules.key_env)
    return {"base_url": (url, origin), "key_required": (needs_key, "the provider's own address")}
