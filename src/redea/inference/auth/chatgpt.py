"""Keeps a sign-in with ChatGPT: stores its tokens, renews them and revokes them.

This follows https://developers.openai.com/siwc/token-sharing-open-source. Each renewal replaces the
refresh token, and using an old one ends the sign-in. So a renewal holds a lock that all processes
share, and stores the new tokens before they are used. Everything here blocks: in a thread, a
renewal runs to its end even if the request that needed it is interrupted.
"""

import fcntl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from redea.errors import RedeaError, UsageError
from redea.files import read_settings_file, write_settings_file
from redea.inference.auth.key import Key
from redea.inference.contract import Failure, ProviderError
from redea.inference.profile import Profile
from redea.text import one_line

PROVIDER = "chatgpt"
SIGN_IN = "Run `redea login chatgpt`."
_SECONDS = 30
_ENDED = (  # the errors after which a refresh token is of no more use
    *("invalid_grant", "invalid_refresh_token", "token_expired"),
    *("refresh_token_expired", "refresh_token_invalidated", "refresh_token_reused"),
)

Document = TypeVar("Document")


class Registration(Struct, frozen=True):
    """How OpenAI knows this machine and this installation. It outlasts a sign-out."""

    host_id: str
    client_id: str = ""
    subject: str = ""  # the account that the client belongs to
    email: str = ""


class Endpoints(Struct, frozen=True):
    """The issuer's OpenID configuration."""

    issuer: str
    authorization_endpoint: str
    token_endpoint: str
    jwks_uri: str
    revocation_endpoint: str = ""


class Grant(Struct, frozen=True):
    """The token endpoint's answer."""

    access_token: str
    expires_in: float
    refresh_token: str = ""
    id_token: str = ""
    scope: str = ""


class Tokens(Struct, frozen=True):
    """A stored sign-in.

    One that has expired keeps its file, without tokens. Otherwise redea would fall back to an API
    key in silence, and the user would pay for each request.
    """

    endpoints: Endpoints
    client_id: str
    resource: str  # the only address that may be sent the access token
    access_token: str = ""
    refresh_token: str = ""
    expires_at: float = 0

    def granted(self, grant: Grant) -> "Tokens":
        return replace(
            self,
            access_token=grant.access_token,
            refresh_token=grant.refresh_token or self.refresh_token,
            expires_at=time.time() + grant.expires_in,
        )

    @property
    def key(self) -> Key:
        remedy = "Only Plus and Pro plans work in other apps. `redea login chatgpt` signs in again."
        return Key(self.access_token, "", remedy, self.expires_at, refresh_token=self.refresh_token)


class OAuthError(ProviderError):
    """The issuer refused a request. `code` is OAuth's name for the reason."""

    def __init__(self, status: int, code: str) -> None:
        failure: Failure = "transient" if status == 429 or status >= 500 else "auth"
        super().__init__(failure, f"ChatGPT's sign-in service answered HTTP {status} {code}")
        self.code = code


class _Code(Struct):
    code: str = ""


class _Refusal(Struct):
    error: str | _Code = ""


class ChatGptLogin:
    """The sign-in that is stored in a folder, in files that only their owner can read."""

    def __init__(self, folder: Path, environ: Mapping[str, str]) -> None:
        self._folder, self._environ = folder, environ
        self._tokens_file = folder / "chatgpt-tokens.json"
        self._registration_file = folder / "chatgpt-registration.json"

    @property
    def exists(self) -> bool:
        return self._tokens_file.is_file()

    def require(self, profile: Profile) -> Tokens:
        """Return the tokens. Raises UsageError if there are none for the profile's address."""
        if (tokens := _read(self._tokens_file, Tokens)) is None:
            raise UsageError(f"You are not signed in with ChatGPT. {SIGN_IN}")
        if not tokens.refresh_token:
            raise UsageError(
                f"Your sign-in with ChatGPT has expired or was revoked. {SIGN_IN} "
                "To go back to an API key, run `redea logout`."
            )
        if tokens.resource != profile.base_url:
            raise UsageError(
                f"Your sign-in with ChatGPT is for {tokens.resource} only, so it is not sent to "
                f"{profile.base_url}. Leave out the base URL, or choose another provider."
            )
        return tokens

    def key(self, profile: Profile, refused: Key | None) -> Key:
        """Return the access token, renewed if it is old or was refused. Raises ProviderError."""

        def is_good(tokens: Tokens) -> bool:
            return not tokens.key.is_stale and tokens.key != refused

        try:
            if not is_good(tokens := self.require(profile)):
                with self._locked():  # whoever held the lock may have just renewed them
                    if not is_good(tokens := self.require(profile)):
                        self._renew(tokens)
                        tokens = self.require(profile)
        except ProviderError:
            raise
        except RedeaError as error:
            raise ProviderError("auth", str(error)) from None
        return tokens.key

    def registration(self) -> Registration | None:
        return _read(self._registration_file, Registration)

    def register(self, registration: Registration) -> None:
        _write(self._registration_file, registration)

    def store(self, tokens: Tokens) -> None:
        with self._locked():
            _write(self._tokens_file, tokens)

    def sign_out(self) -> bool:
        """Delete the tokens, and return whether the issuer has confirmed that they are revoked."""
        with self._locked():
            try:
                tokens = _read(self._tokens_file, Tokens)
                if tokens and tokens.refresh_token:
                    form = {"token": tokens.refresh_token, "token_type_hint": "refresh_token"}
                    form["client_id"] = tokens.client_id
                    self._send(tokens.endpoints.revocation_endpoint, form)
            except RedeaError:
                return False
            finally:
                self._tokens_file.unlink(missing_ok=True)
        return True

    def fetch(self, url: str, kind: type[Document], form: dict[str, str] | None = None) -> Document:
        """Get a JSON document from the issuer, or post a form for one. Raises ProviderError."""
        try:
            return msgspec.json.decode(self._send(url, form), type=kind)
        except msgspec.DecodeError as error:
            raise ProviderError("transient", f"{url} gave a strange answer: {error}.") from None

    def _renew(self, tokens: Tokens) -> None:
        form = {"grant_type": "refresh_token", "refresh_token": tokens.refresh_token}
        form |= {"client_id": tokens.client_id, "resource": tokens.resource}
        try:
            tokens = tokens.granted(self.fetch(tokens.endpoints.token_endpoint, Grant, form))
        except OAuthError as error:
            if error.code not in _ENDED:
                raise
            tokens = replace(tokens, access_token="", refresh_token="")
        _write(self._tokens_file, tokens)

    def _send(self, url: str, form: dict[str, str] | None) -> bytes:
        import httpx2  # heavy

        from redea.network.httpx import RoutedTransport

        transport = RoutedTransport(self._environ)
        try:
            with httpx2.Client(transport=transport, trust_env=False, timeout=_SECONDS) as client:
                headers = {"accept": "application/json", "user-agent": "redea"}
                answer = client.request("POST" if form else "GET", url, data=form, headers=headers)
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ProviderError("transient", f"Cannot reach {url}: {error}.") from None
        if answer.status_code == 200:
            return answer.content
        try:
            reason = msgspec.json.decode(answer.content, type=_Refusal).error
        except msgspec.DecodeError:
            reason = ""
        code = reason if isinstance(reason, str) else reason.code
        raise OAuthError(answer.status_code, one_line(code, 100))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self._folder / "chatgpt.lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _read(path: Path, kind: type[Document]) -> Document | None:
    data = read_settings_file(path)
    try:
        return None if data is None else msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError):
        raise UsageError(f"{path} is damaged. Remove it, and run `redea login chatgpt`.") from None


def _write(path: Path, document: Struct) -> None:
    write_settings_file(path, msgspec.json.encode(document), mode=0o600)
