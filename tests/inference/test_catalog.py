"""Choosing a model and working out its profile."""

import re
import tomllib
from pathlib import Path

import msgspec
import pytest

from redea.errors import UsageError
from redea.inference import catalog
from redea.inference.auth.keys import Keys
from redea.inference.catalog import explain, key_variables, list_providers, pick_model, resolve
from redea.inference.contract import ProviderError
from redea.inference.listing import TABLE
from redea.inference.profile import Profile
from redea.inference.rules import QUIRKS, bundled
from redea.settings.declare import Settings
from tests.support.inference import Canned, body_of, profile_of, reply_to

NONE = Settings()
MANUAL = (Path(__file__).parents[2] / "docs/reference/providers.md").read_text()


def chosen(**values):
    return Settings({f"model.{key}": value for key, value in values.items()})


def test_the_model_is_the_named_one_else_that_of_a_key_else_a_local_one():
    keys = {"OPENAI_API_KEY": "k", "GEMINI_API_KEY": "k", "ANTHROPIC_API_KEY": ""}
    assert pick_model(chosen(name="groq/x"), keys) == "groq/x"
    assert pick_model(NONE, keys).startswith("openai/")
    assert resolve(pick_model(NONE, {}), NONE, {}).embedded
    assert [row.provider for row in list_providers(NONE, keys) if row.chosen] == ["openai"]
    with pytest.raises(UsageError, match="--model"):
        pick_model(chosen(base_url="http://127.0.0.1:1/v1"), {})


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("antropic/claude", "Did you mean 'anthropic'"),
        ("claude-opus-5-6", "Did you mean 'anthropic/claude-opus-5-6'"),
        ("ollama/", "ollama/NAME"),
        ("azure/mine", "AZURE_OPENAI_ENDPOINT"),
        ("", "PROVIDER/MODEL"),
    ],
)
def test_a_wrong_name_says_what_would_be_right(name, hint):
    with pytest.raises(UsageError, match=hint):
        resolve(name, NONE, {})


def test_the_base_url_applies_to_the_chosen_provider_alone_and_makes_the_key_optional():
    settings = chosen(name="anthropic/a", base_url="http://127.0.0.1:9/")
    cheaper, fallback = resolve("anthropic/b", settings, {}), resolve("openai/c", settings, {})
    assert cheaper.base_url == "http://127.0.0.1:9"
    Keys({}).check(cheaper)
    assert fallback.base_url == "https://api.openai.com/v1"
    with pytest.raises(UsageError, match="OPENAI_API_KEY"):
        Keys({}).check(fallback)


def test_the_sdks_variable_gives_an_address_and_no_key_enters_the_profile():
    environ = {"OPENAI_BASE_URL": "http://127.0.0.1:9/v1", "OPENAI_API_KEY": "secret"}
    profile = resolve("openai/x", NONE, environ)
    assert profile.base_url == environ["OPENAI_BASE_URL"]
    assert b"secret" not in msgspec.json.encode([profile, explain("openai/x", NONE, environ)])


@pytest.mark.parametrize(
    "url",
    ["host:80", "ftp://h", "http://", "http://h:port", "http://u:secret@h", "http://h?secret"],
)
def test_a_bad_address_is_refused_without_being_quoted(url):
    with pytest.raises(UsageError, match="OPENAI_BASE_URL") as caught:
        resolve("openai/x", NONE, {"OPENAI_BASE_URL": url})
    assert "secret" not in str(caught.value)


def test_a_model_that_no_table_knows_still_has_a_profile():
    profile = resolve("openrouter/maker/New-Model:free", NONE, {})
    assert (profile.model, profile.window, profile.vision) == (
        "maker/New-Model:free",
        None,
        "unknown",
    )


def test_the_more_specific_rule_wins_whatever_the_order():
    rules = [
        {"window": 1},
        {"api": "chat", "window": 2},
        {"provider": "groq", "window": 3},
        {"model": "a*", "window": 4},
        {"model": "a*", "provider": "groq", "window": 5},
        {"model": ["x", "ABC*"], "window": 6},
        {"model": "abc", "window": 7},
    ]
    for count in range(1, len(rules) + 1):
        for ordered in (rules[:count], rules[:count][::-1]):
            assert resolve("groq/maker/abc", chosen(rules=ordered), {}).window == count


def test_a_users_rule_outranks_the_bundled_ones_and_each_value_has_an_origin():
    rules = [{"api": "anthropic", "window": "unknown", "body": {"speed": "fast"}}]
    rows = explain("anthropic/claude-opus-5-5", chosen(rules=rules, tool_protocol="xml"), {})
    said = {field: (value, rule) for field, value, rule in rows}
    assert said["window"] == (None, "your settings: api=anthropic")
    assert said["body.speed"] == ("fast", "your settings: api=anthropic")
    assert said["body.thinking"][1] == "hosts.toml: api=anthropic model=claude-opus-5*"
    assert said["tool_protocol"] == ("xml", "setting model.tool_protocol")
    assert said["price"][1] == TABLE.name
    assert said["grammar"] == ("unknown", "default")


@pytest.mark.parametrize(
    ("values", "hint"),
    [
        ({"rules": [{"model": "z", "window": 1}, {"model": "z", "window": 2}]}, "equally specific"),
        (
            {"rules": [{"model": "a*", "window": 1}, {"model": "*c", "window": 2}]},
            "equally specific",
        ),
        ({"rules": [{"widow": 1}]}, "rule 1: unknown field 'widow'. Did you mean 'window'"),
        ({"rules": [{"window": 0}]}, r"rule 1: .*window"),
        ({"rules": [{"vision": True}]}, "vision"),
        ({"rules": [{"provider": "grok", "window": 1}]}, "Did you mean 'groq'"),
        ({"rules": [{"model": 3}]}, "a string"),
        ({"rules": [{"headers": {"Authorization": "Bearer k"}}]}, "key_env"),
        ({"rules": [{"body": tomllib.loads("seed = nan")}]}, "JSON"),
        ({"providers": {"acme": {"base_url": "http://h"}}}, "set api to one of"),
        ({"rules": [{"headers": {"x-note": "two\nlines"}}]}, "one line"),
        ({"providers": {"a/b": {"api": "chat"}}}, "slash"),
    ],
)
def test_a_bad_table_is_explained(values, hint):
    with pytest.raises(UsageError, match=hint):
        resolve("groq/abc", chosen(**values), {})


def test_the_manuals_provider_and_rules_work():
    examples = [tomllib.loads(text) for text in re.findall(r"(?s)```toml\n(.*?)```", MANUAL)]
    values = {k: v for example in examples for k, v in example["model"].items()}
    settings = chosen(**values)
    environ = {"ACME_API_KEY": "k"}
    profile = resolve(pick_model(settings, environ), settings, environ)
    assert (profile.provider, profile.window, profile.key_required) == ("acme", 131_072, True)
    assert catalog.price_of(profile, settings).output == 2
    assert body_of(profile, [])["temperature"] == 0.2
    assert {"ACME_API_KEY", "GOOGLE_API_KEY"} <= key_variables(settings)


def test_the_manual_names_every_provider_and_field():
    assert [name for name in [*bundled().providers, *QUIRKS] if f"`{name}`" not in MANUAL] == []


@pytest.mark.parametrize(
    ("name", "effort", "field", "sent"),
    [
        ("anthropic/claude-sonnet-5-6", "max", "output_config", {"effort": "max"}),
        ("anthropic/claude-sonnet-5-6", "none", "output_config", {"effort": "low"}),
        ("anthropic/claude-haiku-4-5", "none", "thinking", {"type": "disabled"}),
        ("openai/gpt-6.2-sol", "high", "reasoning", {"effort": "high", "summary": "auto"}),
        ("openai/gpt-4.1", "high", "reasoning", None),
        ("openai-chat/gpt-6-luna", None, "reasoning_effort", "none"),
        ("openai-chat/gpt-6.2-sol", None, "reasoning_effort", None),
        ("gemini/gemini-4-argon", "minimal", "reasoning_effort", "low"),
        ("openrouter/any", "xhigh", "reasoning", {"effort": "xhigh"}),
    ],
)
def test_effort_is_sent_in_each_models_own_terms(name, effort, field, sent):
    assert body_of(resolve(name, chosen(effort=effort), {}), []).get(field) == sent


def test_no_bundled_rules_tie_for_any_listed_model():
    lines = TABLE.read_text().splitlines()
    models = {line.split("\t")[1].rpartition("/")[2] for line in lines if line[0] != "#"}
    ruled = {rule.model.replace("*", "") for rule in bundled().rules}
    for provider in bundled().providers:
        for model in ruled | {model for model in models if model.startswith(("gpt", "claude"))}:
            assert bundled().decide(provider, model)


def test_every_default_model_and_its_summariser_has_a_window_and_a_price():
    for row in list_providers(NONE, {}):
        if row.default_model:
            main = profile_of(row.provider)
            assert msgspec.convert(msgspec.to_builtins(main), Profile) == main
            for model in (main.model, main.summariser or main.model):
                profile = profile_of(f"{row.provider}/{model}")
                assert profile.window and catalog.price_of(profile, NONE), profile


@pytest.mark.parametrize(
    ("name", "key", "rules", "sent"),
    [
        ("custom/llama", "any-key", [], False),
        ("openai-chat/llama", "sk-proj-made-up", [], False),
        ("openai/gpt-oss-20b", "sk-proj-made-up", [], False),
        ("anthropic/glm-5", "sk-ant-made-up", [], False),
        ("openai-chat/llama", "the-gateways-own", [], True),
        ("openai/gpt-5", "sk-proj-made-up", [], True),
        ("openai/alias", "sk-proj-made-up", [{"key_env": ["OPENAI_API_KEY"]}], True),
    ],
)
async def test_a_providers_key_goes_to_a_gateway_but_not_to_any_server(name, key, rules, sent):
    environ = {"OPENAI_API_KEY": key, "ANTHROPIC_API_KEY": key}
    settings = chosen(name=name, base_url="http://127.0.0.1:9/v1", rules=rules)
    server = Canned([b"{}"], status=401)
    with pytest.raises(ProviderError, match="Check the key" if sent else "No key was sent"):
        await reply_to(resolve(name, settings, environ), server, environ)
    assert (key in str(server.sent)) == sent


def test_a_key_that_happens_to_be_set_does_not_choose_the_model_for_an_address():
    with pytest.raises(UsageError, match="--model custom/NAME"):
        pick_model(chosen(base_url="http://127.0.0.1:9/v1"), {"OPENAI_API_KEY": "made-up"})
