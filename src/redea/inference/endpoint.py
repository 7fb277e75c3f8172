"""Builds the URLs of a provider. A cloud puts the region, the project and the model in them."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from redea.inference.contract import ProviderError
from redea.inference.profile import Api, Profile

_REPLY_PATHS: dict[Api, str] = {
    "anthropic": "/v1/messages",
    "chat": "/chat/completions",
    "responses": "/responses",
}


def locate(
    profile: Profile, environ: Mapping[str, str], from_login: Mapping[str, str]
) -> dict[str, str]:
    """Return the region and whatever else the route needs. Variables outrank the login's own."""
    if profile.route is None:
        return {}
    found = {}
    for name, variables in profile.route.variables.items():
        given = (environ.get(variable, "").strip() for variable in variables)
        found[name] = next(filter(None, given), from_login.get(name, ""))
        # It becomes part of a URL. Only a Google project such as example.com:name has a dot.
        if not re.fullmatch(r"[\w-]+(\.[\w.-]+:[\w-]+)?", found[name], re.ASCII):
            problem = f"{found[name]!r} is no {name}" if found[name] else f"The {name} is not known"
            raise ProviderError("fatal", f"{problem}. Set {' or '.join(variables)}.")
    return found


def reply_url(profile: Profile, location: Mapping[str, str]) -> str:
    """Return the URL that requests are posted to. `location` is what `locate` returned."""
    if (route := profile.route) is None:
        return _below_base(profile, _REPLY_PATHS[profile.api])
    region, model = location.get("region", ""), profile.model
    if model.startswith(route.plain_models):
        prefixes = (prefix for start, prefix in route.model_prefixes if region.startswith(start))
        model = next(prefixes, "") + model
    base = profile.base_url.rstrip("/")
    if "{region}" in base:  # the cloud's own address. A gateway's is the same in every region.
        base = route.region_urls.get(region, base)
    values = {**location, "model": quote(model, safe=":@")}
    path = route.path if profile.streams else route.unstreamed_path
    return re.sub(r"\{(\w+)\}", lambda name: values.get(name[1], name[0]), base + path)


def models_url(profile: Profile) -> str:
    """Return the URL at which a provider without a `Route` lists its models."""
    path = "/v1/models?limit=1000" if profile.api == "anthropic" else "/models"
    return _below_base(profile, path)


def _below_base(profile: Profile, path: str) -> str:
    """Join a path to the base URL. Users give Anthropic's both with and without /v1."""
    base = profile.base_url.rstrip("/")
    return (base.removesuffix("/v1") if path.startswith("/v1/") else base) + path
