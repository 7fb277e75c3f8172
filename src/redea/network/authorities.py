"""Finds the certificate authorities to trust: the system's, and all that the user names."""

import contextlib
import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path

from redea.errors import UsageError

_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",  # Debian, Alpine, Arch and NixOS
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",  # Fedora and Red Hat
    "/etc/ssl/ca-bundle.pem",  # SUSE
    "/etc/ssl/cert.pem",  # macOS
)
_CERTIFICATE = rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----"


def named_authorities(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the file or folder of each variable that is set."""
    return {name: environ[name] for name in _VARIABLES if environ.get(name)}


def extra_authorities(environ: Mapping[str, str]) -> list[bytes]:
    """Return the PEM certificates that a client must trust besides those that it finds itself.

    If the user names any, the system's are among them, since TLS libraries stop looking for those
    when SSL_CERT_FILE or SSL_CERT_DIR is set.
    """
    if not (named := named_authorities(environ)):
        return []
    system = next(filter(os.path.isfile, _SYSTEM_BUNDLES), None)
    found = _certificates(Path(system)) if system else []
    seen = {system, os.path.dirname(system)} if system else set()
    for variable, place in named.items():
        if place not in seen:
            seen.add(place)
            is_folder = variable == "SSL_CERT_DIR" or os.path.isdir(place)
            found += _in_folders(place) if is_folder else _in_file(variable, place)
    return list(dict.fromkeys(found))


def trust_authorities(context: ssl.SSLContext, environ: Mapping[str, str]) -> ssl.SSLContext:
    """Add `extra_authorities` to one of Python's contexts, and return it."""
    # Like the providers' client: any certificate can end a chain, and it may lack extensions.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if certificates := extra_authorities(environ):
        try:
            context.load_verify_locations(cadata=b"\n".join(certificates).decode("ascii"))
        except ssl.SSLError:
            raise UsageError(f"A certificate is damaged. {how_to_trust(environ)}") from None
    return context


def how_to_trust(environ: Mapping[str, str]) -> str:
    """Return the remedy for a certificate that could not be verified."""
    if named := named_authorities(environ):
        places = " and ".join(f"{place} ({name})" for name, place in named.items())
        return f"Check the authorities in {places}."
    return "If a private authority signs it, name that one's PEM file in SSL_CERT_FILE."


def _certificates(file: Path) -> list[bytes]:
    return re.findall(_CERTIFICATE, file.read_bytes())


def _in_file(variable: str, path: str) -> list[bytes]:
    try:
        certificates = _certificates(Path(path))
    except OSError as error:
        raise UsageError(f"{variable} names {path}, which cannot be read: {error}.") from None
    if not certificates:
        remedy = "`openssl x509 -in FILE -out FILE.pem` converts one"
        raise UsageError(
            f"{variable} names {path}, which holds no certificate in PEM format. {remedy}."
        )
    return certificates


def _in_folders(folders: str) -> list[bytes]:
    """Read a search path. As in OpenSSL, its folders may be empty, or hold other files too."""
    found = []
    for folder in filter(None, folders.split(os.pathsep)):
        for file in Path(folder).glob("*"):
            with contextlib.suppress(OSError):
                found += _certificates(file) if file.is_file() else []
    return found
