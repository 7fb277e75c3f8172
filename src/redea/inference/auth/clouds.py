"""Gets a key from a cloud's own library, which finds the user's login as that cloud's tools do.

`python -m` runs this with a login's name, and it prints the `Key` as JSON. It is a process of its
own because these libraries start programs such as `az` from the PATH, block, and are large.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Callable
from datetime import UTC
from time import time
from typing import NamedTuple

import msgspec

from redea.inference.auth.key import AwsIdentity, Key

# botocore tells no expiry, but returns credentials that last at least ten minutes.
_AWS_SECONDS = 600


class _UnreachableError(Exception):
    """The cloud's login service did not answer, so another attempt may work."""


def _aws() -> Key:
    from botocore import exceptions, session

    chosen = session.Session()
    try:
        if (credentials := chosen.get_credentials()) is None:
            raise LookupError("no credentials were found")
        found = credentials.get_frozen_credentials()
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise _UnreachableError(error) from None
    return Key(
        found.secret_key,
        expires_at=time() + _AWS_SECONDS if found.token else None,
        location={"region": chosen.get_config_variable("region") or ""},
        aws=AwsIdentity(found.access_key, found.token),
    )


def _google() -> Key:
    from google import auth
    from google.auth.exceptions import GoogleAuthError, TransportError
    from google.auth.transport.requests import Request

    try:
        credentials, project = auth.default(["https://www.googleapis.com/auth/cloud-platform"])
        credentials.refresh(Request())  # type: ignore[no-untyped-call]
    except TransportError as error:
        raise _UnreachableError(error) from None
    except GoogleAuthError as error:  # with a cause after its message, it would print as a tuple
        raise LookupError(*error.args[:1]) from None
    expires_at = credentials.expiry and credentials.expiry.replace(tzinfo=UTC).timestamp()
    return Key(str(credentials.token), expires_at=expires_at, location={"project": project or ""})


def _entra() -> Key:
    from azure.identity import DefaultAzureCredential

    token = DefaultAzureCredential().get_token("https://ai.azure.com/.default")
    return Key(token.token, expires_at=token.expires_on)


class Cloud(NamedTuple):
    """One cloud's login."""

    title: str
    extra: str  # the extra of redea that installs `module`
    module: str
    remedy: str
    find_key: Callable[[], Key]
    file_variables: tuple[str, ...]  # the variables that name the library's files


CLOUDS = {
    "aws": Cloud(
        "AWS",
        "bedrock",
        "botocore",
        "run `aws sso login` for your AWS_PROFILE",
        _aws,
        ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
    ),
    "google": Cloud(
        "Google",
        "vertex",
        "google.auth",
        "run `gcloud auth application-default login`",
        _google,
        ("GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_CONFIG"),
    ),
    "entra": Cloud(
        "Entra",
        "entra",
        "azure.identity",
        "run `az login`",
        _entra,
        ("AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_CONFIG_DIR"),
    ),
}


def main() -> None:
    logging.disable()  # the libraries log what they then raise
    try:
        with contextlib.redirect_stdout(sys.stderr):
            key = CLOUDS[sys.argv[1]].find_key()
    except Exception as error:  # each library has many kinds, and its message says enough
        print(error, file=sys.stderr)
        sys.exit(os.EX_TEMPFAIL if isinstance(error, _UnreachableError) else 1)
    sys.stdout.buffer.write(msgspec.json.encode(key))


if __name__ == "__main__":
    main()
