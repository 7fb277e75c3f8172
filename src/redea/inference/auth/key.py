"""A provider's key, and how it is put on a request."""

import time

from msgspec import Struct

from redea.inference.profile import Profile
from redea.redaction.shapes import Secret, named_secret

_RENEWED_EARLY = 120  # seconds before it expires, to allow for a slow upload and a wrong clock


class AwsIdentity(Struct, frozen=True):
    """What AWS needs beside the secret key to sign a request."""

    access_key: str
    session_token: str | None


class Key(Struct, frozen=True):
    """A secret that a provider accepts. Its value is empty if there is none."""

    value: str = ""
    variable: str = ""  # the variable that holds it or names its command; empty for a login's
    remedy: str = ""  # what to tell the user if it is refused
    expires_at: float | None = None
    location: dict[str, str] = {}  # the region or project that its login is set up for
    aws: AwsIdentity | None = None  # with this, the key signs the request and is not sent
    refresh_token: str = ""  # the login's, which is here only so that it is redacted

    def __repr__(self) -> str:
        return f"Key({self.variable})"

    @property
    def is_stale(self) -> bool:
        return self.expires_at is not None and self.expires_at - time.time() < _RENEWED_EARLY

    @property
    def secrets(self) -> list[Secret]:
        values = {
            self.variable or "login-key": self.value,
            "login-session-token": self.aws and self.aws.session_token,
            "login-refresh-token": self.refresh_token,
        }
        return [named_secret(name, value) for name, value in values.items() if value]

    def hidden_in(self, text: str) -> str:
        """Hide the key, which servers quote when they refuse it. A short one is a placeholder."""
        for secret in self.secrets:
            text = text.replace(secret.value, "[key]") if len(secret.value) >= 8 else text
        return text

    def headers(self, profile: Profile, url: str, body: bytes, region: str = "") -> dict[str, str]:
        """Return the headers of a request, with those that authenticate it."""
        headers = {"content-type": "application/json", **profile.headers}
        headers = {name: value for name, value in headers.items() if value}
        if self.aws:
            return self._signed(self.aws, url, headers, body, region)
        first = profile.key_header if self.variable else "authorization"
        for name in (first, profile.second_key_header.get(self.variable)):
            if name and self.value:
                is_bearer = name.lower() == "authorization"
                headers[name] = f"Bearer {self.value}" if is_bearer else self.value
        return headers

    def _signed(
        self, aws: AwsIdentity, url: str, headers: dict[str, str], body: bytes, region: str
    ) -> dict[str, str]:
        from botocore.auth import SigV4Auth  # an extra
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        request = AWSRequest("POST", url, headers, body)
        credentials = Credentials(aws.access_key, self.value, aws.session_token)
        SigV4Auth(credentials, "bedrock", region).add_auth(request)
        return dict(request.headers)
