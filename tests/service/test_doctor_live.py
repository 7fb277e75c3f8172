"""`redea doctor --live`, against a scripted model that does as it is asked."""

import json
import re
import tomllib

import pytest

from tests.support.cli import APIS, KEY
from tests.support.gateway import OBLIGING, Gateway, error

MORE = "10.2.3.4, gw7.corp.internal, arn:aws:iam::123:user/jane or projects/acme/x"


def statuses(done):
    return {found["check"]: found["status"] for found in json.loads(done.stdout)}


@pytest.mark.parametrize("api", APIS)
def test_every_feature_is_tried_after_the_cost_is_said(redea, api):
    redea.write("AGENTS.md", "Our own words.")
    price = ["--set", "model.price={input = 2, output = 10}"]
    done = redea("doctor", "--live", "--json", *redea.serve(OBLIGING, api), *price)
    assert "for about $0.08" in done.stderr and "Our own words" not in str(redea.model.requests)
    tried = ("streaming", "parallel calls", "reasoning sent back", "image", "cache", "cut")
    assert {name: statuses(done)[name] for name in tried} == dict.fromkeys(tried, "ok")
    assert [request.status for request in redea.model.requests] == [200] * 6


def test_without_the_flag_nothing_is_sent(redea):
    assert "--live tries it" in redea("doctor", *redea.serve([])).stdout
    assert not redea.model.requests


@pytest.mark.parametrize(
    ("sign", "message", "check", "rule"),
    [
        ('"signature"', "Bad `thinking` block", "reasoning sent back", "replay_reasoning"),
        ('"image"', "This model takes no images", "image", "vision"),
    ],
)
def test_a_failure_comes_with_a_rule_that_works(redea, sign, message, check, rule):
    def refuse(sent):
        return sign in json.dumps(sent.body) and error(400, message)

    shown = redea("doctor", "--live", *Gateway(redea, OBLIGING, refuse).flags, status=1).stdout
    assert f"✗ {check}: anthropic: HTTP 400: {message}" in shown and "✓ cut" in shown
    text = re.search(r"(?s)\[\[model.rules\]\].*?\n\n", shown)[0]
    assert tomllib.loads(text)["model"]["rules"][0].keys() == {"provider", "model", rule}
    (redea.home / "config.toml").write_text(text)
    redea("doctor", "--live", *Gateway(redea, OBLIGING, refuse).flags)


def test_a_refused_parameter_is_named_and_is_no_failure(redea):
    def refuse(sent):
        return "stream_options" in sent.body and error(400, "Unknown parameter: stream_options")

    gateway = Gateway(redea, OBLIGING, refuse, "custom")
    assert 'omit = ["stream_options"]' in redea("doctor", "--live", *gateway.flags).stdout


def test_a_model_that_makes_no_calls_fails(redea):
    done = redea("doctor", "--live", "--json", *redea.serve([]), status=1)
    assert statuses(done)["parallel calls"] == "problem" and "cut" not in statuses(done)


def test_a_wrong_key_ends_the_trial_and_the_report_has_nothing_private(redea):
    def refuse(_):
        return error(
            401, f"{KEY} of ana@example.com in org-a1b2c3d4e5 is wrong for {gateway.url}, {MORE}"
        )

    gateway = Gateway(redea, [], refuse)
    shown = redea("doctor", "--live", *gateway.flags, status=1).stdout
    assert "Check the key in ANTHROPIC_API_KEY" in shown and len(gateway.requests) == 1
    report = shown.split("```")[1]
    assert "streaming: problem: anthropic: HTTP 401" in report
    assert not re.search(f"{KEY}|ana@|a1b2c3|127.0.0.1|10.2.3|gw7|jane|acme|{redea.root}", report)
