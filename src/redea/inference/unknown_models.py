"""Completes the error for a model that the provider does not know, with those that it does."""

from difflib import get_close_matches

from redea.inference.auth.keys import Keys
from redea.inference.catalog import retirement_of
from redea.inference.contract import ProviderError, Transport
from redea.inference.profile import Profile
from redea.inference.wire import reachable_models
from redea.text import abridged, one_line

_LISTED = 20


async def with_alternatives(
    error: ProviderError, profile: Profile, transport: Transport, keys: Keys
) -> ProviderError:
    """Return the error. If it is about the model, add those that the key reaches, closest first."""
    if error.failure != "model" or profile.embedded:
        return error
    names = [one_line(name, 100) for name in await reachable_models(profile, transport, keys)]
    closest = get_close_matches(profile.model, names[:5000], _LISTED, cutoff=0)
    listed = ", ".join(abridged([*dict.fromkeys([*closest, *names])], _LISTED))
    choice = f"Choose one with --model {profile.provider}/NAME: {listed}."
    place = "that your account may use it in this region" if profile.route else profile.base_url
    advice = choice if names else f"Check the model's name and {place}."
    return ProviderError(
        "model", "\n".join(filter(None, [str(error), retirement_of(profile), advice]))
    )
