"""Builds the URL of a request. A cloud puts the region, the project and the model in it."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from redea.inference.contract import ProviderError
from redea.inference.profile import Profile


def url_of(profile: Profile, path: str) -> str:
    """Return the URL of one of the API's own paths."""
    base = profile.base_url.rstrip("/")
    return (base.removesuffix("/v1") if path.startswith("/v1/") else base) + path


def locate(
    profile: Profile, environ: Mapping[str, str], from_login: Mapping[str, str]
) -> dict[str, str]:
    """Return the region and whatever else the route needs. Variables outrank the login's own."""
    found = {}
    for name, variables in profile.route.variables.items() if profile.route else ():
        given = (environ.get(variable, "").strip() for variable in variables)
        found[name] = next(filter(None, given), from_login.get(name, ""))
        if not re.fullmatch(r"[\w-]+(\.[\w.-]+:[\w-]+)?", found[name], re.ASCII):
            problem = f"{found[name]!r} is no {name}" if found[name] else f"The {name} is not known"
            raise ProviderError("fatal", f"{problem}. Set {' or '.join(variables)}.")
    return found


def routed_url(profile: Profile, location: Mapping[str, str]) -> str:
    """Return the URL for a reply from a provider that has a `Route`."""
    route, region, model = profile.route, location.get("region", ""), profile.model
    assert route
    if model.startswith(route.plain_models):
        prefixes = (x for start, x in route.model_prefixes if region.startswith(start))
        model = next(prefixes, "") + model
    base = profile.base_url.rstrip("/")
    if "{region}" in base:  # and so it is not a gateway's
        base = route.region_urls.get(region, base)
    values = {**location, "model": quote(model, safe=":@")}
    path = route.path if profile.streams else route.unstreamed_path
    return re.sub(r"\{(\w+)\}", lambda name: values.get(name[1], name[0]), base + path)
