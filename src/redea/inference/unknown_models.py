"""Completes the error for a model that the provider does not know, with those that it does."""

import asyncio
from contextlib import suppress
from difflib import get_close_matches

import msgspec

from redea.inference.auth.keys import Keys
from redea.inference.catalog import retirement_of
from redea.inference.contract import ProviderError, Transport
from redea.inference.endpoint import models_url
from redea.inference.profile import Profile
from redea.inference.wire import SHORT_BODY_SECONDS, read_body
from redea.text import abridged, one_line

_MAX_NAMED = 20
_MAX_LISTING_BYTES = 16_000_000


async def with_alternatives(
    error: ProviderError, profile: Profile, transport: Transport, keys: Keys
) -> ProviderError:
    """Return the error. If it is about the model, add those that the key reaches, closest first."""
    if error.failure != "model" or profile.embedded:
        return error
    names = [one_line(name, 100) for name in await _reachable_models(profile, transport, keys)]
    closest = get_close_matches(profile.model, names[:5000], _MAX_NAMED, cutoff=0)
    listed = ", ".join(abridged([*dict.fromkeys([*closest, *names])], _MAX_NAMED))
    choice = f"Choose one with --model {profile.provider}/NAME: {listed}."
    place = "that your account may use it in this region" if profile.route else profile.base_url
    advice = choice if names else f"Check the model's name and {place}."
    return ProviderError(
        "model", "\n".join(filter(None, [str(error), retirement_of(profile), advice]))
    )


async def _reachable_models(profile: Profile, transport: Transport, keys: Keys) -> list[str]:
    """Ask the provider which models the key can reach. Returns [] if it does not say."""
    if profile.route:
        return []
    url = models_url(profile)
    with suppress(ProviderError, TimeoutError, msgspec.DecodeError, UnicodeError, RecursionError):
        headers = (await keys.get(profile)).headers(profile, url, b"")
        async with (
            asyncio.timeout(SHORT_BODY_SECONDS),
            transport.request("GET", url, headers, b"") as response,
        ):
            body = await read_body(response, _MAX_LISTING_BYTES)
        listed = msgspec.json.decode(body, type=_ModelList)
        shown = (x for x in (*listed.data, *listed.models) if x.visibility == "list")
        return [name for x in shown if (name := x.id.removeprefix("models/") or x.slug)]
    return []


class _ListedModel(msgspec.Struct):
    id: str = ""
    slug: str = ""
    visibility: str = "list"


class _ModelList(msgspec.Struct):
    data: list[_ListedModel] = []
    models: list[_ListedModel] = []  # ChatGPT's subscription uses this key, with `slug`
