"""Prices, checked against the source that they were generated from."""

import genai_prices
import pytest

from redea.inference.catalog import PRICE_TABLE, price_of
from redea.inference.profile import Price
from redea.session.messages import Usage
from redea.settings.declare import Settings
from scripts.update_prices import render
from tests.support.inference import profile_of

NONE = Settings()


def test_the_table_is_what_the_script_makes():
    assert PRICE_TABLE.read_text() == render(), "run scripts/update_prices.py"


@pytest.mark.parametrize(
    "name",
    [
        "anthropic/claude-opus-5-5",
        "anthropic/claude-haiku-5-5",
        "anthropic/claude-haiku-4-5-20251001",
        "openai/gpt-6.2-sol",
        "openai/gpt-6-luna-2026-09-22",
        "gemini/gemini-3.8-flash",
        "gemini/gemini-4-argon",
        "xai/grok-4.7",
        "openrouter/anthropic/claude-sonnet-5.5",
    ],
)
@pytest.mark.parametrize("prompt", [10_000, 272_000, 272_001])
def test_costs_agree_with_the_source(name, prompt):
    profile = profile_of(name)
    counts = {"cache_read_tokens": 6000, "cache_write_tokens": 1000, "output_tokens": 500}
    theirs = genai_prices.calc_price(
        genai_prices.Usage(input_tokens=prompt, **counts),
        model_ref=profile.model,
        provider_id=profile.price_list,
    )
    ours = price_of(profile, NONE).cost(Usage(prompt, 500, 6000, 1000))
    assert ours == pytest.approx(float(theirs.total_price))


@pytest.mark.parametrize("name", ["anthropic/claude-opus-5-5-next", "openai/gpt", "vllm/gpt-6-sol"])
def test_an_unknown_price_is_not_guessed(name):
    assert price_of(profile_of(name), NONE) is None


def test_an_embedded_model_is_free():
    assert price_of(profile_of("local"), NONE).cost(Usage(10**6, 10**6)) == 0


def test_the_override_is_for_the_chosen_model_and_not_its_fallback():
    settings = Settings(
        {"model.name": "openai/gpt-6.2-sol", "model.price": Price(input=1, output=3)}
    )
    assert price_of(profile_of("openai/gpt-6.2-sol"), settings).cost(Usage(10**6, 10**6, 500)) == 4
    other = profile_of("openai/gpt-6-luna")
    assert price_of(other, settings) == price_of(other, NONE)
