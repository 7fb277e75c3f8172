"""Reads and checks the table of providers and quirks, and finds the rules that apply to a model.

A rule selects models by API, provider and name pattern, and sets fields of their `Profile`. For
each field the most specific rule wins, and a user's rule beats any bundled one. The bundled files
also have guesses, which are the weakest rules. docs/reference/providers.md describes the format.
"""

import json
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, get_args

import msgspec

from redea.errors import UsageError
from redea.inference.profile import Api, Profile
from redea.session.messages import Json

DATA = Path(__file__).parent / "data"
_APIS = get_args(Api)
_TABLE_FIELDS = ("headers", "body")  # tables whose keys are decided one by one
_DEFAULTS = msgspec.structs.asdict(Profile(provider="", model="", api="chat"))
_NULLABLE = {field for field, default in _DEFAULTS.items() if default is None}
QUIRKS = _DEFAULTS.keys() - {"provider", "model", "api", "key_required"}
_HEADER = r"[A-Za-z0-9_-]+: [ -~]*"
_KEY_HEADERS = {"authorization", "x-api-key", "api-key", "x-goog-api-key"}


class Provider(msgspec.Struct, frozen=True):
    """The fields of a provider's entry that are not part of a `Profile`."""

    api: str
    default_model: str | None = None
    aliases: dict[str, str] = {}  # short names for its models
    base_url_env: str | None = None
    base_url_path: str = ""  # added to an address that is only a host
    # How its own keys and the names of its own models begin. Such a key is sent to another address
    # only for such a model, since that address is then a gateway and not someone else's server.
    own_keys: tuple[str, ...] = ()
    own_models: tuple[str, ...] = ()
    login_hosts: tuple[str, ...] = ()  # if any, its login is only for hosts whose names end so
    elsewhere: Json = {}  # values that replace the bundled ones at another address, as in a rule


class QuirkRule(NamedTuple):
    """Values for the models that match all three selectors. An empty selector matches any."""

    source: str
    by_user: bool
    api: str
    provider: str
    model: str
    values: Json  # by field, or by "headers.NAME" and "body.KEY"
    is_guess: bool = False  # for the models that the table of models does not list

    def __str__(self) -> str:
        selectors = {"api": self.api, "provider": self.provider, "model": self.model}
        named = " ".join(f"{key}={value}" for key, value in selectors.items() if value)
        return f"{self.source}: {named or 'every model'}"

    @property
    def specificity(self) -> tuple[int, ...]:
        exact = bool(self.model) and "*" not in self.model
        letters = len(self.model.replace("*", ""))
        return self.by_user, not self.is_guess, exact, letters, bool(self.provider), bool(self.api)

    def selects(self, api: str, provider: str, model: str) -> bool:
        if self.api not in ("", api) or self.provider not in ("", provider):
            return False
        return not self.model or _matches(self.model, model.lower())


def plain_name(model: str) -> str:
    """Return a model's name without a cloud's additions: us.anthropic.NAME-v1:0, or NAME@DATE."""
    if "anthropic." in model:
        return re.sub(r"-v\d+(:\w+)*$", "", model.rpartition("anthropic.")[2])
    return model.partition("@")[0] if model.startswith("claude-") else model


def _matches(pattern: str, model: str) -> bool:
    # Hosts put the maker's name before a model's, and a pattern need not know that.
    names = (model, plain_name(model.rpartition("/")[2]))
    if "*" not in pattern:
        return pattern in names
    start = pattern.partition("*")[0]  # tried first, since compiling each pattern slows a launch
    literal = pattern.replace("[", "[[]").replace("?", "[?]")
    return any(name.startswith(start) and fnmatchcase(name, literal) for name in names)


class RuleTable:
    """Providers by name, and all rules."""

    def __init__(self, providers: Mapping[str, Provider], rules: Sequence[QuirkRule]) -> None:
        self.providers, self.rules = providers, rules

    def decide(self, provider: str, model: str) -> dict[str, QuirkRule]:
        """Return, for each field that some rule sets for this model, the rule that wins."""
        api = self.providers[provider].api
        return _strongest(rule for rule in self.rules if rule.selects(api, provider, model))

    def values_of(self, provider: str) -> Json:
        """Return the values that apply to all of a provider's models. The user's override ours."""
        rules = (r for r in self.rules if r.provider == provider and not r.model and not r.api)
        return {field: value for rule in rules for field, value in rule.values.items()}

    def extended(
        self,
        source: str,
        providers: Json,
        rules: list[Json],
        by_user: bool,
        guesses: Sequence[Json] = (),
    ) -> "RuleTable":
        """Return a table with these entries added. Raises UsageError if they are invalid."""
        known, added = dict(self.providers), []
        for name, entry in providers.items():
            where, own_fields = f"{source}, provider {name}", Provider.__struct_fields__
            known[name] = _provider(where, name, entry, known.get(name))
            quirks = {key: value for key, value in entry.items() if key not in own_fields}
            values = _checked_values(where, quirks, own_fields)
            added.append(QuirkRule(source, by_user, "", name, "", values))
        for number, entry in enumerate(rules, 1):
            where = f"{source}, rule {number}"
            added += [QuirkRule(source, by_user, *row) for row in _rows(where, entry, known)]
        for entry in guesses:
            added += [QuirkRule(source, False, *row, True) for row in _rows(source, entry, known)]
        alike: dict[tuple[object, ...], list[QuirkRule]] = {}
        for rule in (*self.rules, *added):
            alike.setdefault((rule.by_user, rule.api, rule.provider, rule.model), []).append(rule)
        for group in alike.values():
            if len(group) > 1:
                _strongest(group)  # raises if they disagree
        return RuleTable(known, [*self.rules, *added])


@cache
def bundled() -> RuleTable:
    """Return the table that ships with redea."""
    table = RuleTable({}, [])
    for path in sorted(DATA.glob("*.toml")):
        document = tomllib.loads(path.read_text("utf-8"))
        providers, rules = document.get("providers", {}), document.get("rules", [])
        table = table.extended(path.name, providers, rules, False, document.get("guesses", []))
    return table


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean …?" with the closest choice, or "" if none is close."""
    close = get_close_matches(word, list(choices), 1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _strongest(rules: Iterable[QuirkRule]) -> dict[str, QuirkRule]:
    """Return the most specific rule for each field. Raises if two equal ones disagree."""
    winners: dict[str, QuirkRule] = {}
    for rule in sorted(rules, key=lambda rule: rule.specificity, reverse=True):
        for field, value in rule.values.items():
            winner = winners.setdefault(field, rule)
            if winner.values[field] != value and winner.specificity == rule.specificity:
                raise UsageError(
                    f"Two equally specific rules disagree on {field}: ({winner}) and ({rule}). "
                    "Remove one, or make one more specific."
                )
    return winners


def _provider(where: str, name: str, entry: Json, earlier: Provider | None) -> Provider:
    if not name or "/" in name:
        raise UsageError(f"In {where}: a provider's name cannot be empty or hold a slash.")
    fields = (msgspec.structs.asdict(earlier) if earlier else {}) | entry
    if fields.get("api") not in _APIS:
        raise UsageError(f"In {where}: set api to one of {', '.join(_APIS)}.")
    if isinstance(entry.get("elsewhere"), dict):
        fields["elsewhere"] = _checked_values(where, entry["elsewhere"], ())
    try:
        return msgspec.convert(fields, Provider)
    except msgspec.ValidationError as error:
        raise UsageError(f"In {where}: {error}.") from None


def _rows(
    where: str, entry: Json, providers: Mapping[str, Provider]
) -> Iterator[tuple[str, str, str, Json]]:
    """Yield (api, provider, model, values) for each combination of an entry's selectors."""
    quirks = dict(entry)
    apis = _selector(where, "api", quirks.pop("api", ""), _APIS)
    names = _selector(where, "provider", quirks.pop("provider", ""), providers)
    models = _selector(where, "model", quirks.pop("model", ""), None)
    values = _checked_values(where, quirks, ("api", "provider", "model"))
    for api, provider, model in product(apis, names, models):
        yield api, provider, model.lower(), values


def _selector(where: str, key: str, given: Any, known: Iterable[str] | None) -> list[str]:
    members = given if isinstance(given, list) else [given]
    for member in members:
        if not isinstance(member, str):
            raise UsageError(f"In {where}: {key} must be a string or a list of strings.")
        if member and known is not None and member not in known:
            raise UsageError(f"In {where}: unknown {key} {member!r}.{suggestion(member, known)}")
    return members


def _checked_values(where: str, quirks: Json, other_keys: Iterable[str]) -> Json:
    """Check a rule's fields against `Profile`, and return them with the tables flattened."""
    if unknown := quirks.keys() - QUIRKS:
        key = min(unknown)
        hint = suggestion(key, [*QUIRKS, *other_keys])
        raise UsageError(f"In {where}: unknown field {key!r}.{hint}")
    # TOML has no null, so a rule writes "unknown" to clear a field.
    values = {k: None if v == "unknown" and k in _NULLABLE else v for k, v in quirks.items()}
    try:
        checked = msgspec.convert({"provider": "", "model": "", "api": "chat"} | values, Profile)
    except msgspec.ValidationError as error:
        raise UsageError(f"In {where}: {error}.") from None
    try:
        json.dumps(quirks, allow_nan=False)
    except (TypeError, ValueError):
        raise UsageError(f"In {where}: a date, nan or inf cannot be sent as JSON.") from None
    if any(not re.fullmatch(_HEADER, f"{k}: {v}") for k, v in checked.headers.items()):
        raise UsageError(f"In {where}: a header must be one line of ASCII.")
    if _KEY_HEADERS & {name.lower() for name in checked.headers}:
        raise UsageError(
            f"In {where}: headers are recorded with the session, so they cannot hold a key. "
            "Name its variable in key_env and its header in key_header."
        )
    flat = {key: getattr(checked, key) for key in values if key not in _TABLE_FIELDS}
    for table in _TABLE_FIELDS:
        flat |= {f"{table}.{key}": value for key, value in getattr(checked, table).items()}
    plain: Json = msgspec.to_builtins(flat)
    return plain
