"""OpenAI's sign-in service and the API that a plan pays for, written from the published flow.

See https://developers.openai.com/siwc/token-sharing-open-source.
"""

import base64
import hashlib
import json
import secrets
import threading
import time
from functools import cache
from urllib.parse import parse_qsl, urlencode

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.gateway import Gateway, Sent, error

SCOPES = "openid profile email offline_access resource.invoke chatgpt.tokens.use.direct"
UNSUPPORTED = {"max_output_tokens", "temperature", "top_p", "metadata", "user", "truncation"}


@cache
def signing_key():
    return rsa.generate_private_key(65537, 2048)


def ok(document):
    return 200, [json.dumps(document).encode()]


def refusal(code):
    return 400, [json.dumps({"error": code}).encode()]


class ChatGpt:
    """Its fields say how it behaves next, and what it has seen."""

    def __init__(self, redea, script=()):
        self.gateway = Gateway(redea, list(script), self._answer)
        self.url, self.resource = self.gateway.url, f"{self.gateway.url}/v1"
        self.lifetime, self.scopes, self.claims, self.refresh_seconds = 3600, SCOPES, {}, 0
        self.api_error = self.token_error = None
        self.authorisations, self.refreshes = [], 0
        self.access_tokens, self.refresh_token = set(), None
        self._codes, self._lock = {}, threading.Lock()
        redea.home.mkdir(exist_ok=True)
        (redea.home / "config.toml").write_text(
            f'[model.providers.chatgpt]\nissuer = "{self.url}"\nbase_url = "{self.resource}"\n'
        )

    def approve(self, address):
        """Be the user at the sign-in page, and return where the browser is sent next."""
        page, _, query = address.partition("?")
        self.authorisations.append(asked := dict(parse_qsl(query)))
        assert page == f"{self.url}/authorize" and asked["ext_agent_host_id"].startswith(
            "urn:uuid:"
        )
        assert (asked["scope"], asked["resource"]) == (SCOPES, self.resource)
        assert (asked["response_type"], asked["code_challenge_method"]) == ("code", "S256")
        answer = {"code": secrets.token_hex(), "state": asked["state"]}
        if asked["client_id"] == "dynamic_agent_client":
            answer["client_id"] = f"oaiapp_{len(self.authorisations)}"
        self._codes[answer["code"]] = asked | answer
        return f"{asked['redirect_uri']}?{urlencode(answer)}"

    def revoke(self):
        self.access_tokens, self.refresh_token = set(), None

    def _answer(self, sent):
        match sent.path:
            case "/.well-known/openid-configuration":
                names = ("authorization_endpoint", "token_endpoint", "jwks_uri")
                paths = zip(names, ("authorize", "token", "keys"), strict=True)
                urls = {name: f"{self.url}/{path}" for name, path in paths}
                return ok({"issuer": self.url, "revocation_endpoint": f"{self.url}/revoke", **urls})
            case "/keys":
                key = jwt.algorithms.RSAAlgorithm.to_jwk(signing_key().public_key(), as_dict=True)
                return ok({"keys": [key | {"kid": "1"}]})
            case "/token" | "/revoke" if self.token_error:
                return self.token_error
            case "/token":
                assert sent.body["resource"] == self.resource
                is_refresh = sent.body["grant_type"] == "refresh_token"
                return self._refresh(sent.body) if is_refresh else self._exchange(sent.body)
            case "/revoke":
                if sent.body["token"] == self.refresh_token:
                    self.revoke()
                return 200, []
        return self._respond(sent)

    def _exchange(self, form):
        asked = self._codes.pop(form["code"])
        digest = hashlib.sha256(form["code_verifier"].encode()).digest()
        assert base64.urlsafe_b64encode(digest).decode().rstrip("=") == asked["code_challenge"]
        assert all(form[key] == asked[key] for key in ("client_id", "redirect_uri"))
        claims = {"iss": self.url, "aud": asked["client_id"], "nonce": asked["nonce"], "sub": "u1"}
        claims |= {
            "iat": int(time.time()),
            "exp": int(time.time()) + 60,
            "email": "me@example.test",
        }
        proof = jwt.encode(claims | self.claims, signing_key(), "RS256", {"kid": "1"})
        return ok(self._grant() | {"id_token": proof, "scope": self.scopes})

    def _refresh(self, form):
        with self._lock:
            self.refreshes += 1
            if form["refresh_token"] != self.refresh_token:
                self.revoke()
                return refusal("refresh_token_reused")
            grant = self._grant()
        time.sleep(self.refresh_seconds)
        return ok(grant)

    def _grant(self):
        self.refresh_token, access = (f"{x}-{secrets.token_hex()}" for x in ("refresh", "access"))
        self.access_tokens.add(access)
        tokens = {"access_token": access, "refresh_token": self.refresh_token}
        return tokens | {"token_type": "Bearer", "expires_in": self.lifetime}

    def _respond(self, sent):
        if sent.headers["authorization"].removeprefix("Bearer ") not in self.access_tokens:
            return error(401, "Not valid.", code="subscription_sharing_invalid_user")
        if sent.path == "/v1/models":
            shown = {"slug": "gpt-shown", "visibility": "list"}
            return ok({"models": [shown, {"slug": "gpt-hidden", "visibility": "hide"}]})
        if self.api_error:
            return self.api_error
        body = sent.body
        assert body["store"] is False and body["stream"] is True and not UNSUPPORTED & set(body)
        assert all(item.get("role") != "system" for item in body["input"])
        assert all(tool["type"] == "namespace" for tool in body.get("tools", ()))
        body = body | {"tools": [x for group in body.get("tools", ()) for x in group["tools"]]}
        return self.gateway.pass_on(Sent(sent.path, sent.headers, body, json.dumps(body).encode()))
