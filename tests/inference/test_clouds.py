"""Bedrock, Vertex and Azure's Entra, against servers on loopback and the official SDK."""

import base64
import json
import struct
import zlib

import anthropic
import httpx2
import jwt
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from redea.errors import UsageError
from redea.inference.auth.keys import Keys
from redea.inference.catalog import pick_model, price_of, resolve
from redea.inference.contract import ProviderError
from redea.inference.wire import HttpModel, encoder
from redea.session.messages import User
from redea.settings.declare import Settings
from tests.support.cli import bash, say
from tests.support.gateway import OBLIGING, Gateway, Sent, error
from tests.support.inference import SYSTEM, TOOLS, Canned, body_of, profile_of, reply_to

RUN = ("run", "--session", "s")
SCRIPT = [bash("env; cat notes"), say("Done.")]
EVENT_STREAM = {"content-type": "application/vnd.amazon.eventstream"}
# Without these, the libraries would look for their cloud's metadata service.
LOCAL_ONLY = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "AZURE_TOKEN_CREDENTIALS": "AzureCliCredential",
}
ARN = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/a1b2"


@pytest.fixture(autouse=True)
def local_only(redea):
    redea.env |= LOCAL_ONLY


def frame(payload, **headers):
    """One frame of AWS's event stream."""
    head = b""
    for name, value in headers.items():
        key = f":{name.replace('_', '-')}".encode()
        head += struct.pack(f"!B{len(key)}sBH", len(key), key, 7, len(value)) + value.encode()
    prelude = struct.pack("!II", 16 + len(head) + len(payload), len(head))
    start = prelude + struct.pack("!I", zlib.crc32(prelude)) + head + payload
    return start + struct.pack("!I", zlib.crc32(start))


def chunk(event):
    payload = json.dumps({"bytes": base64.b64encode(event).decode(), "p": "abc"}).encode()
    return frame(payload, message_type="event", event_type="chunk")


def from_claude(gateway, sent):
    """Pass a cloud's request on as one of Anthropic's own."""
    body = sent.body | {"model": "scripted", "stream": True}
    del body["anthropic_version"]
    headers = {"anthropic-version": "2023-06-01", "x-api-key": "k"}
    return gateway.pass_on(Sent("/v1/messages", headers, body, json.dumps(body).encode()))


def from_bedrock(gateway, sent):
    status, [stream] = from_claude(gateway, sent)
    events = [line[6:] for line in stream.splitlines() if line.startswith(b"data: ")]
    return status, map(chunk, events), EVENT_STREAM


def is_signed(sent, url, credentials, region):
    """Sign what arrived again with botocore, as AWS would."""
    names = sent.headers["authorization"].partition("SignedHeaders=")[2].partition(",")[0]
    headers = {name: sent.headers[name] for name in names.split(";")}
    request = AWSRequest("POST", url + sent.path, headers, sent.data)
    request.context["timestamp"] = sent.headers["x-amz-date"]
    signer = SigV4Auth(credentials, "bedrock", region)
    text = signer.string_to_sign(request, signer.canonical_request(request))
    return sent.headers["authorization"].endswith(f"Signature={signer.signature(text, request)}")


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def on_path(redea, name, text):
    """Install a program, and before it on the PATH a copy that the model could have planted."""
    program(redea.root / "bin" / name, text)
    program(redea.workspace / "bin" / name, f"touch {redea.root}/planted-ran")
    redea.env["PATH"] = f"{redea.workspace}/bin:{redea.root}/bin:{redea.env['PATH']}"


def sent_by_sdk(kind, model, ours, **options):
    """Return the request that the official SDK builds from the input of Anthropic's own API."""
    requests = []

    def keep(request):
        requests.append(request)
        return httpx2.Response(400, json={})

    http = httpx2.Client(transport=httpx2.MockTransport(keep))
    given = body_of(ours, [User("Go", seq=7)]) | {"model": model}
    given.pop("anthropic_version")
    with pytest.raises(anthropic.BadRequestError):
        kind(http_client=http, timeout=5, **options).messages.create(**given)
    return requests[0]


async def assert_same_request(name, model, environ, kind, streams=True, **options):
    profile = profile_of(name, omit=() if streams else ("stream",))
    built, transport = encoder(profile, SYSTEM, TOOLS, "session"), Canned([], 400)
    built.extend([User("Go", seq=7)], {})
    with pytest.raises(ProviderError):
        await HttpModel(profile, transport, Keys(environ)).complete(built.request(), print)
    theirs = sent_by_sdk(kind, model, profile_of(name, omit=profile.omit, route=None), **options)
    [(url, headers)] = transport.sent
    assert url == str(theirs.url)
    assert json.loads(built.request().body) == json.loads(theirs.content)
    meant = {
        key: value
        for key, value in theirs.headers.items()
        if key.startswith(("anthropic", "authorization", "content-type", "x-amz", "x-goog"))
    }
    assert headers == meant


@pytest.mark.parametrize(
    ("name", "region", "model", "streams"),
    [
        ("sonnet", "us-east-1", "us.anthropic.claude-sonnet-5-6", True),
        ("claude-opus-5-6", "eu-west-1", "eu.anthropic.claude-opus-5-6", False),
        ("haiku", "sa-east-1", "anthropic.claude-haiku-5-5", True),
        (NAME := "global.anthropic.claude-haiku-4-5-20251001-v1:0", "us-west-2", NAME, True),
        (ARN, "eu-west-1", ARN, True),
    ],
)
async def test_a_request_to_bedrock_is_the_sdks(name, region, model, streams):
    environ = {"AWS_BEARER_TOKEN_BEDROCK": "a-token", "AWS_REGION": region}
    options = {"api_key": "a-token", "aws_region": region}
    await assert_same_request(
        f"bedrock/{name}", model, environ, anthropic.AnthropicBedrock, streams, **options
    )


@pytest.mark.parametrize(
    ("model", "region", "streams"),
    [
        ("claude-sonnet-5-6", "global", True),
        ("claude-opus-5-6", "eu", False),
        ("claude-haiku-4-5@20251001", "us-east5", True),
    ],
)
async def test_a_request_to_vertex_is_the_sdks(model, region, streams):
    environ = {"REDEA_VERTEX_TOKEN": "a-token", "CLOUD_ML_REGION": region}
    environ["ANTHROPIC_VERTEX_PROJECT_ID"] = "acme-dev"
    options = {"access_token": "a-token", "region": region, "project_id": "acme-dev"}
    await assert_same_request(
        f"vertex/{model}", model, environ, anthropic.AnthropicVertex, streams, **options
    )


@pytest.mark.parametrize(
    "name",
    ["bedrock/eu.anthropic.claude-haiku-4-5-20251001-v1:0", "vertex/claude-haiku-4-5@20251001"],
)
def test_a_clouds_name_for_a_model_finds_its_quirks_and_its_price(name):
    own, clouds = profile_of("anthropic/claude-haiku-4-5"), profile_of(name)
    assert (clouds.window, clouds.effort_body) == (200_000, own.effort_body)
    assert price_of(clouds, Settings()) == price_of(own, Settings()) is not None


def test_an_alias_is_recorded_as_the_model_that_it_names():
    assert pick_model(Settings({"model.name": "vertex/opus"}), {}) == "vertex/claude-opus-5-6"


def test_bedrock_is_signed_with_a_profile_and_expired_credentials_are_fetched_again(redea):
    def answer(sent):
        token = sent.headers["x-amz-security-token"]
        assert is_signed(sent, gateway.url, Credentials("AKID", "a-secret-key", token), "eu-west-1")
        if token == "session-token-1":
            return 403, [json.dumps({"Message": f"The token {token} is expired"}).encode()]
        return from_bedrock(gateway, sent)

    fields = '"Version": 1, "AccessKeyId": "AKID", "SecretAccessKey": "a-secret-key"'
    count = f"echo >> {redea.root}/runs; n=$(wc -l < {redea.root}/runs)"
    on_path(
        redea, "vault", f"""{count}; echo '{{{fields}, "SessionToken": "session-token-'$n'"}}'"""
    )
    (config := redea.root / "home/.aws/config").parent.mkdir()
    config.write_text("[profile work]\nregion = eu-west-1\ncredential_process = vault\n")
    redea.write("notes", "I saw a-secret-key and session-token-2")
    gateway = Gateway(redea, SCRIPT, answer)
    env = {"AWS_PROFILE": "work", "ANTHROPIC_BEDROCK_BASE_URL": gateway.url}
    assert "Done." in redea(*RUN, "--model", f"bedrock/{ARN}", "Go.", env=env).stdout
    assert len(gateway.requests) == 3 and not redea.events("request_failed")
    assert not (redea.root / "planted-ran").exists()
    assert "a-secret-key" not in (kept := repr(redea.events())) and "session-token-" not in kept
    assert "I saw [redacted:login-key] and [redacted:login-session-token]" in kept
    redea("replay", "s")


def test_doctor_tries_bedrock_with_signed_requests(redea):
    gateway = Gateway(redea, OBLIGING, lambda sent: from_bedrock(gateway, sent))
    env = {"AWS_ACCESS_KEY_ID": "AKID", "AWS_SECRET_ACCESS_KEY": "a-secret-key"}
    env |= {"AWS_REGION": "eu-west-1", "ANTHROPIC_BEDROCK_BASE_URL": gateway.url}
    assert "✓ cut" in redea("doctor", "--live", "--model", "bedrock/sonnet", env=env).stdout
    credentials = Credentials("AKID", "a-secret-key")
    assert all(is_signed(x, gateway.url, credentials, "eu-west-1") for x in gateway.requests)


@pytest.mark.parametrize(
    ("status", "message", "failure", "words"),
    [
        (400, "The provided model identifier is invalid.", "model", "ap-south-1.amazonaws.com"),
        (429, "Too many tokens per day, please wait before trying again.", "quota", "per day"),
    ],
)
async def test_bedrocks_refusals_are_explained(status, message, failure, words):
    environ = {"AWS_BEARER_TOKEN_BEDROCK": "a-token", "AWS_REGION": "ap-south-1"}
    transport = Canned([json.dumps({"message": message}).encode()], status)
    with pytest.raises(ProviderError, match=words) as raised:
        await reply_to(profile_of("bedrock"), transport, environ)
    assert raised.value.failure == failure


@pytest.mark.parametrize("name", ["bedrock/amazon.nova-pro-v1:0", "vertex/gemini-3-pro"])
def test_another_makers_model_is_refused_unless_a_gateway_serves_it(name):
    with pytest.raises(UsageError, match=r"only models such as \w+/claude"):
        resolve(name, Settings(), {})
    assert resolve(
        name, Settings({"model.name": name, "model.base_url": "http://127.0.0.1:1"}), {}
    ).route


def test_a_relative_path_to_a_login_file_is_refused():
    with pytest.raises(UsageError, match="CREDENTIALS must be an absolute path"):
        Keys({"GOOGLE_APPLICATION_CREDENTIALS": "account.json"}).check(profile_of("vertex"))


def test_a_missing_extra_names_the_command_that_installs_it(monkeypatch):
    monkeypatch.setattr("redea.inference.auth.keys.find_spec", lambda module: None)
    with pytest.raises(UsageError, match=r"uv tool install '\.\[bedrock\]'"):
        Keys({}).check(profile_of("bedrock"))


@pytest.mark.parametrize(
    ("data", "failure"),
    [
        (
            frame(b'{"message": "Too many tokens"}', exception_type="throttlingException"),
            "transient",
        ),
        (
            frame(b'{"message": "Input is too long"}', exception_type="validationException"),
            "overflow",
        ),
        (frame(b'{"message": "Bad"}', exception_type="validationException"), "rejected"),
        (chunk(b'{"type": "ping"}')[:-1] + b"?", "transient"),
        (chunk(b'{"type": "ping"}')[:-9], "transient"),
        (frame(b"[]", event_type="chunk"), "transient"),
    ],
)
async def test_a_failure_in_bedrocks_stream_is_classified(data, failure):
    environ = {"AWS_BEARER_TOKEN_BEDROCK": "a-token", "AWS_REGION": "us-east-1"}
    with pytest.raises(ProviderError) as raised:
        transport = Canned([data[:5], data[5:]], headers=EVENT_STREAM)
        await reply_to(profile_of("bedrock"), transport, environ)
    assert raised.value.failure == failure


def test_vertex_gets_a_token_for_a_service_account_and_takes_its_project(redea):
    def answer(sent):
        if sent.path == "/token":
            claims = jwt.decode(
                sent.body["assertion"], key.public_key(), ["RS256"], {"verify_aud": False}
            )
            assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"
            return 200, [b'{"access_token": "google-token", "expires_in": 3600}']
        assert sent.headers["authorization"] == "Bearer google-token"
        return from_claude(gateway, sent)

    key, gateway = rsa.generate_private_key(65537, 2048), Gateway(redea, OBLIGING, answer)
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {"type": "service_account", "project_id": "acme-dev", "private_key": pem.decode()}
    account |= {"client_email": "agent@example.test", "token_uri": f"{gateway.url}/token"}
    (file := redea.root / "account.json").write_text(json.dumps(account))
    env = {"GOOGLE_APPLICATION_CREDENTIALS": str(file), "CLOUD_ML_REGION": "us-east5"}
    env["ANTHROPIC_VERTEX_BASE_URL"] = f"{gateway.url}/v1"
    assert "✓ cut" in redea("doctor", "--live", "--model", "vertex/opus", env=env).stdout
    first, *others = (sent.path for sent in gateway.requests)
    assert first == "/token" and set(others) == {
        "/v1/projects/acme-dev/locations/us-east5/publishers/anthropic/models/"
        "claude-opus-5-6:streamRawPredict"
    }
    file.write_text("{")
    shown = redea("run", "--model", "vertex/opus", "Go.", env=env, status=1).stderr
    assert f"login failed: File {file} is not a valid json file.\n" in shown


def test_azure_takes_a_token_from_entra(redea):
    printed = '{"accessToken": "entra-token", "expires_on": 4102444800}'
    on_path(redea, "az", f"echo \"$*\" > {redea.root}/asked; echo '{printed}'")
    gateway = Gateway(redea, SCRIPT, lambda _: None, "azure")
    flags = ["--model", "azure/scripted", "--base-url", f"{gateway.url}/v1"]
    redea(*RUN, *flags, "--set", 'model.providers.azure.login="entra"', "Go.")
    assert [x.headers["authorization"] for x in gateway.requests] == ["Bearer entra-token"] * 2
    assert "https://ai.azure.com" in (redea.root / "asked").read_text()
    assert "api-key" not in gateway.requests[0].headers
    assert not (redea.root / "planted-ran").exists()


def test_doctor_tries_entra_and_names_a_missing_login(redea):
    gateway = Gateway(redea, OBLIGING, lambda _: None, "azure")
    words = ("doctor", "--live", *gateway.flags, "--set", 'model.providers.azure.login="entra"')
    on_path(redea, "az", "echo \"ERROR: Please run 'az login' to setup account.\" >&2; exit 1")
    assert "To mend it, run `az login`" in redea(*words, status=1).stdout
    on_path(redea, "az", """echo '{"accessToken": "entra-token", "expires_on": 4102444800}'""")
    assert "✓ cut" in redea(*words).stdout
    assert {x.headers["authorization"] for x in gateway.requests} == {"Bearer entra-token"}


@pytest.mark.parametrize(
    ("address", "login"),
    [("https://acme.openai.azure.com", "entra"), ("https://acme.test", "none")],
)
def test_entras_token_goes_only_to_azure_unless_the_user_says_so(address, login):
    assert resolve("azure/mine", Settings(), {"AZURE_OPENAI_ENDPOINT": address}).login == login


@pytest.mark.parametrize(
    ("model", "env", "advice"),
    [
        ("bedrock", {}, "aws sso login"),
        ("bedrock", {"AWS_BEARER_TOKEN_BEDROCK": "a-token"}, "Set AWS_REGION"),
        ("vertex", {"REDEA_VERTEX_TOKEN": "t", "CLOUD_ML_REGION": "a.test/"}, "is no region"),
    ],
)
def test_a_missing_login_or_region_names_the_remedy(redea, model, env, advice):
    gateway = Gateway(redea, [], lambda _: error(500))
    flags = ["--model", model, "--base-url", gateway.url]
    assert advice in redea(*RUN, *flags, "Go.", env=env, status=1).stderr
    assert not gateway.requests
