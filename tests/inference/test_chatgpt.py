"""Signing in with ChatGPT, and working on its plan."""

import signal
import subprocess
import urllib.error
import urllib.request

import pytest

from tests.support.chatgpt import ChatGpt
from tests.support.cli import REDEA, bash, say, until
from tests.support.gateway import OBLIGING, error

pytestmark = pytest.mark.slow

RUN = ("run", "--session", "s")


def start_login(redea, *flags):
    """Return the waiting command, and the address that it has printed."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    words = [*REDEA, "login", "chatgpt", "--no-browser", *flags]
    process = redea.stack.enter_context(subprocess.Popen(words, env=redea.env, text=True, **pipes))
    redea.stack.callback(process.kill)
    return process, next(line for line in process.stderr if line.startswith("http")).strip()


def log_in(redea, service, *flags, status=0):
    process, address = start_login(redea, *flags)
    shown = "".join(process.communicate(f"nonsense\n'{service.approve(address)}'\n"))
    assert process.returncode == status and "Traceback" not in shown, shown
    return shown


def test_a_sign_in_pays_for_a_run_and_stays_private_until_it_is_revoked(redea):
    peek = bash(f"cat {redea.home}/logins/*; env; cat notes")
    service = ChatGpt(redea, [peek, say("Done.")])
    process, address = start_login(redea)
    back = service.approve(address)
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(back.replace("state=", "state=forged"))
    urllib.request.urlopen(back).close()
    assert process.wait() == 0 and "me@example.test" in process.stdout.read()
    assert {file.stat().st_mode & 0o777 for file in redea.home.glob("logins/*.json")} == {0o600}

    redea.write("notes", " ".join(["I saw", *service.access_tokens, service.refresh_token]))
    done = redea(*RUN, "Go.")
    assert "Done." in done.stdout and "chatgpt/gpt-" in done.stderr  # though OPENAI_API_KEY is set
    assert "I saw [redacted:login-key] [redacted:login-refresh-token]" in redea.texts()[0]
    assert service.gateway.requests[-1].body["input"][-2]["namespace"] == "redea"
    recorded = repr(redea.events())
    assert not any(x in recorded for x in [*service.access_tokens, service.refresh_token])
    elsewhere = ("run", "--model", "chatgpt", "--base-url", f"{service.url}/other", "Go.")
    assert "is not sent" in redea(*elsewhere, status=2).stderr

    assert "Signed out" in redea("logout").stdout and service.refresh_token is None
    assert "redea login chatgpt" in redea("run", "--model", "chatgpt", "Go.", status=2).stderr
    log_in(redea, service)
    first, second = service.authorisations
    assert (first["client_id"], first["agent_name_hint"]) == ("dynamic_agent_client", "redea")
    assert second["client_id"] == "oaiapp_1" and "agent_name_hint" not in second
    assert first["ext_agent_host_id"] == second["ext_agent_host_id"]


def test_two_processes_renew_an_expired_token_once_and_a_revoked_one_stops_the_run(redea):
    service = ChatGpt(redea)
    service.lifetime = 1
    log_in(redea, service)
    service.lifetime, service.refresh_seconds = 3600, 1
    runs = [redea.spawn("run", "--sandbox", "none", "Go.") for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0] and service.refreshes == 1

    service.refresh_seconds = 0
    service.access_tokens.clear()  # refused before its time
    redea("run", "Go.")
    assert service.refreshes == 2

    service.revoke()
    assert "was revoked. Run `redea login chatgpt`" in redea("run", "Go.", status=1).stderr
    assert "redea logout" in redea("run", "Go.", status=2).stderr  # and no API key is used instead
    assert service.refreshes == 3


def test_a_renewal_survives_an_outage_and_an_interrupt(redea):
    service = ChatGpt(redea)
    service.lifetime = 1
    log_in(redea, service)
    service.lifetime, service.token_error = 3600, error(503)
    assert "HTTP 503" in redea("run", "--set", "retry.attempts=0", "Go.", status=1).stderr
    service.token_error, service.refresh_seconds = None, 0.5
    run = redea.spawn("run", "Go.")
    until(lambda: service.refreshes)
    run.send_signal(signal.SIGINT)
    run.wait()
    redea("run", "Go.")
    assert service.refreshes == 1

    service.token_error = error(503)
    assert "did not confirm" in redea("logout", status=1).stderr
    assert "not signed in" in redea("logout").stdout


def test_doctor_tries_the_plan_and_its_refusals_are_explained(redea):
    service = ChatGpt(redea, OBLIGING)
    log_in(redea, service)
    assert "✓ cut" in redea("doctor", "--live").stdout
    for status, code, words in [
        (429, "subscription_sharing_usage_limit_exceeded", "chatgpt.com/settings/usage"),
        (403, "subscription_sharing_user_not_eligible", "Plus and Pro"),
        (400, "model_not_found", "NAME: gpt-shown."),
    ]:
        service.api_error = error(status, "No.", code=code)
        assert words in redea("run", "Go.", status=1).stderr
    assert service.refreshes == 0
    (redea.home / "logins/chatgpt-tokens.json").write_text("{")
    assert "is damaged" in redea("run", "Go.", status=2).stderr


def test_a_sign_in_that_proves_too_little_stores_no_tokens(redea):
    service = ChatGpt(redea)
    for claims in ({"nonce": "other"}, {"aud": "other"}, {"exp": 1}):
        service.claims = claims
        assert "is not valid" in log_in(redea, service, status=1)
    service.claims, granted, service.scopes = {}, service.scopes, "openid email"
    assert "did not let redea use your plan" in log_in(redea, service, status=1)
    assert not list(redea.home.glob("logins/*tokens*"))

    service.scopes = granted
    log_in(redea, service)
    assert service.authorisations[-1]["prompt"] == "consent"
    service.claims = {"sub": "u2"}
    assert "--new-account" in log_in(redea, service, status=1)
    log_in(redea, service, "--new-account")
    assert service.authorisations[-1]["client_id"] == "dynamic_agent_client"


def test_ctrl_c_ends_the_wait_for_the_browser(redea):
    ChatGpt(redea)
    process, _ = start_login(redea)
    process.stderr.readline(), process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
