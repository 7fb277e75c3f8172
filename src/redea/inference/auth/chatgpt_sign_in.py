"""Signs in with ChatGPT in a browser: OpenID Connect with PKCE, and a callback on loopback.

The first sign-in registers redea under its own name, and the callback brings the client's id.
"""

import base64
import contextlib
import hashlib
import queue
import secrets
import threading
import uuid
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import jwt
from msgspec.structs import replace

from redea.errors import RedeaError
from redea.inference.auth.chatgpt import ChatGptLogin, Endpoints, Grant, Registration, Tokens
from redea.inference.profile import Profile
from redea.text import one_line

_NEW_CLIENT = "dynamic_agent_client"
_PLAN_SCOPE = "chatgpt.tokens.use.direct"
_SCOPES = f"openid profile email offline_access resource.invoke {_PLAN_SCOPE}"
_USUAL_PORT = 1455
_WAIT_SECONDS = 600
_CLOCK_SKEW = 300


class SignIn:
    """One attempt. While `listening`, send the user to its address, and then call `finish`."""

    def __init__(self, login: ChatGptLogin, profile: Profile, *, is_new_account: bool) -> None:
        self._login, self._resource = login, profile.base_url
        self._endpoints = _discover(login, profile.issuer)
        if (known := login.registration()) is None:
            login.register(known := Registration(f"urn:uuid:{uuid.uuid4()}"))
        self._known = known
        self._registration = Registration(known.host_id) if is_new_account else known
        self._state, self._nonce, self._verifier = (secrets.token_urlsafe(32) for _ in range(3))
        self._answers = queue.Queue[dict[str, str]]()
        self._redirect = ""

    @contextlib.contextmanager
    def listening(self) -> Iterator[str]:
        """Listen for the browser's return, and yield the address at which the user signs in."""
        handler = type("Handler", (_Callback,), {"attempt": self})
        try:
            server = ThreadingHTTPServer(("127.0.0.1", _USUAL_PORT), handler)
        except OSError:
            server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        self._redirect = f"http://127.0.0.1:{server.server_port}/auth/callback"
        with server:
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield self._address()
            finally:
                server.shutdown()

    def offer(self, address: str) -> bool:
        """Take an address that the browser was sent to, if it is the answer to this attempt."""
        answer = dict(parse_qsl(address.strip().strip("\"'<>").partition("?")[2]))
        is_ours = secrets.compare_digest(ascii(answer.get("state")), ascii(self._state))
        if is_ours:
            self._answers.put(answer)
        return is_ours

    def finish(self) -> str:
        """Wait for the answer, store the tokens, and return the account's e-mail address."""
        code, registration = self._await_answer()
        if not self._known.client_id:  # so that a failure below does not register redea twice
            self._login.register(registration)
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": self._verifier}
        form |= {"client_id": registration.client_id, "redirect_uri": self._redirect}
        form["resource"] = self._resource
        grant = self._login.fetch(self._endpoints.token_endpoint, Grant, form)
        claims = self._verified(grant.id_token, registration.client_id)
        if registration.subject not in ("", claims["sub"]):
            raise RedeaError(
                f"That is not the account that redea knows ({registration.email}). "
                "To change accounts, run `redea login chatgpt --new-account`."
            )
        if _PLAN_SCOPE not in grant.scope.split() or not grant.refresh_token:
            raise RedeaError(
                "ChatGPT did not let redea use your plan, which must be Plus or Pro. "
                "Sign in again and allow that, or set OPENAI_API_KEY to pay for each request."
            )
        if registration.client_id != self._known.client_id:
            self._login.sign_out()
        email = str(claims.get("email", ""))
        self._login.register(replace(registration, subject=claims["sub"], email=email))
        tokens = Tokens(self._endpoints, registration.client_id, self._resource)
        self._login.store(tokens.granted(grant))
        return email

    def _address(self) -> str:
        known, digest = self._registration, hashlib.sha256(self._verifier.encode()).digest()
        query = {
            "client_id": known.client_id or _NEW_CLIENT,
            "agent_name_hint": "" if known.client_id else "redea",
            "ext_agent_host_id": known.host_id,
            "login_hint": known.email,
            # A client without an account comes from an attempt in which the plan was not granted.
            "prompt": "consent" if known.client_id and not known.subject else "",
            "response_type": "code",
            "redirect_uri": self._redirect,
            "scope": _SCOPES,
            "resource": self._resource,
            "state": self._state,
            "nonce": self._nonce,
            "code_challenge": base64.urlsafe_b64encode(digest).decode().rstrip("="),
            "code_challenge_method": "S256",
        }
        given = urlencode({key: value for key, value in query.items() if value}, quote_via=quote)
        return f"{self._endpoints.authorization_endpoint}?{given}"

    def _await_answer(self) -> tuple[str, Registration]:
        try:
            answer = self._answers.get(timeout=_WAIT_SECONDS)
        except queue.Empty:
            raise RedeaError("Nobody signed in within ten minutes. Try again.") from None
        if "error" in answer or "code" not in answer:
            reason = one_line(
                answer.get("error_description") or answer.get("error", "no code"), 200
            )
            raise RedeaError(f"The sign-in was not completed ({reason}). Nothing has changed.")
        expected = self._registration.client_id
        client_id = answer.get("client_id", expected)
        if client_id in ("", _NEW_CLIENT) or expected not in ("", client_id):
            raise RedeaError("ChatGPT did not name redea's registration. Try with --new-account.")
        return answer["code"], replace(self._registration, client_id=client_id)

    def _verified(self, id_token: str, client_id: str) -> dict[str, Any]:
        published = self._login.fetch(self._endpoints.jwks_uri, dict[str, Any])
        try:
            key = jwt.PyJWKSet.from_dict(published)[jwt.get_unverified_header(id_token)["kid"]]
            claims = jwt.decode(
                id_token,
                key,
                ["RS256"],
                {"require": ["exp", "iat", "sub", "nonce"]},
                audience=client_id,
                issuer=self._endpoints.issuer,
                leeway=_CLOCK_SKEW,
            )
            if claims["nonce"] != self._nonce:
                raise jwt.InvalidTokenError("it answers another attempt")
        except (jwt.PyJWTError, KeyError) as error:
            raise RedeaError(
                f"The proof of your identity is not valid: {error}. Check this machine's clock, "
                "and try again."
            ) from None
        return claims


class _Callback(BaseHTTPRequestHandler):
    attempt: SignIn

    def do_GET(self) -> None:
        is_ours = self.attempt.offer(self.path)
        self.send_response(200 if is_ours else 400)
        self.send_header("content-type", "text/plain")
        self.send_header("cache-control", "no-store")
        self.end_headers()
        self.wfile.write(b"Go back to redea." if is_ours else b"redea is waiting for another page.")

    def log_message(self, format: str, *args: Any) -> None:
        """The address holds a secret, so it is not logged."""


def _discover(login: ChatGptLogin, issuer: str) -> Endpoints:
    found = login.fetch(f"{issuer}/.well-known/openid-configuration", Endpoints)
    urls = found.authorization_endpoint, found.token_endpoint, found.jwks_uri
    urls_to_check = filter(None, [*urls, found.revocation_endpoint])
    if found.issuer != issuer or not all(url.startswith(f"{issuer}/") for url in urls_to_check):
        raise RedeaError(f"{issuer} names another server for signing in, so redea stopped.")
    return found
