"""The table of models, checked against the source of its prices."""

import re

import genai_prices
import pytest

from redea.inference import catalog
from redea.inference.catalog import price_of
from redea.inference.listing import TABLE, Listing
from redea.inference.profile import Price
from redea.session.messages import Usage
from redea.settings.declare import Settings
from scripts.update_models import faults
from tests.support.inference import body_of, profile_of

NONE = Settings()


def test_no_model_that_redea_chooses_was_retired_when_the_table_was_made():
    made = re.search(r"on (\S+):", TABLE.read_text())[1]
    assert list(faults(made)) == []


def test_the_script_fails_for_a_default_that_is_retired_or_unknown():
    assert any("mistral/mistral-medium-3-5 retired" in text for text in faults("2027-04-30"))
    assert any("anthropic/claude-haiku" in text for text in faults("", lambda *_: Listing()))


def test_a_default_that_has_since_been_retired_gives_way_to_its_successor(monkeypatch):
    monkeypatch.setattr(catalog, "today", lambda: "2027-04-30")
    assert catalog.pick_model(NONE, {"MISTRAL_API_KEY": "k"}) == "mistral/mistral-large-4"
    assert profile_of("mistral/mistral-medium-3-5").model == "mistral-medium-3-5"


@pytest.mark.parametrize(
    ("name", "asked", "sent"),
    [
        ("mistral/mistral-medium-3-5", "medium", "high"),
        ("zai/glm-5.3", "none", "low"),
        ("moonshot/kimi-k3", "medium", "high"),
        ("openai/gpt-6-luna", "minimal", "low"),
        ("openrouter/anthropic/claude-sonnet-5.5", "none", "low"),
        ("xai/grok-4.7", "xhigh", "xhigh"),
        ("openai/gpt-4o", "high", None),
    ],
)
def test_a_model_gets_an_effort_that_it_takes(name, asked, sent):
    assert catalog.resolve(name, Settings({"model.effort": asked}), {}).effort == sent


def test_limits_and_abilities_come_from_the_table():
    limits = {
        "groq/openai/gpt-oss-120b": 32_768,
        "anthropic/claude-opus-4-6": 128_000,
        "anthropic/claude-unheard-of": 32_000,
        "moonshot/kimi-k3": None,  # its limit is its whole window
    }
    assert {name: profile_of(name).max_output for name in limits} == limits
    assert profile_of("deepseek/deepseek-v4-pro").vision == "no"
    assert body_of(profile_of("anthropic/claude-mythos-5"), [])["thinking"]["type"] == "adaptive"
    large = profile_of("mistral/mistral-large-latest")
    assert (large.window, price_of(large, NONE).input) == (1_048_576, 0.7)
    assert "prompt_cache_key" in body_of(large, [])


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
