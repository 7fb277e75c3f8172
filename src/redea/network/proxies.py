"""Chooses the proxy for a connection, from HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY."""

from collections.abc import Mapping
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from redea.errors import UsageError

# A proxy would take these to mean its own machine.
_LOOPBACK = ("localhost", "127.0.0.0/8", "::1", "0.0.0.0", "::")
_EVERY_HOST = ("*", "0.0.0.0/0", "::/0")
# With socks5h the proxy looks names up, which is all that some libraries can do.
_SCHEMES = {
    "http": "http",
    "https": "https",
    **dict.fromkeys(("socks", "socks5", "socks5h"), "socks5h"),
}
_PORTS = {"http": 80, "https": 443, "socks5h": 1080}


class Proxy(NamedTuple):
    """One of the user's proxies. Messages name its variable, since its URL may hold a password."""

    variable: str
    url: SplitResult


def port_of(url: SplitResult) -> int:
    return url.port or _PORTS.get(url.scheme, 0)


def proxy_for(url: str, environ: Mapping[str, str]) -> Proxy | None:
    """Return the proxy that a request for this URL goes through, or None if it goes direct."""
    parts = urlsplit(url)
    if not (name := _variable(environ, f"{parts.scheme}_proxy", "all_proxy")):
        return None
    host = (parts.hostname or "").rstrip(".")
    if any(_covers(entry, host) for entry in _exemptions(port_of(parts), environ)):
        return None
    return Proxy(name, _parse(name, environ[name].strip()))


def any_proxy(environ: Mapping[str, str]) -> bool:
    return _variable(environ, "http_proxy", "https_proxy", "all_proxy") is not None


def _exemptions(port: int, environ: Mapping[str, str]) -> list[str]:
    """Return the domains, addresses and ranges that are reached directly on this port."""
    found = list(_LOOPBACK)
    listed = environ[name] if (name := _variable(environ, "no_proxy")) else ""
    for entry in listed.lower().replace(",", " ").split():
        host = entry.rpartition("://")[2].rstrip("/")
        if host.count(":") == 1 or "]:" in host:
            host, _, only = host.rpartition(":")
            if only not in (str(port), "*"):
                continue
        if host == "*":
            found += _EVERY_HOST
        elif host := host.removeprefix("*").strip(".[]"):
            found.append(host)
    return found


def _variable(environ: Mapping[str, str], *names: str) -> str | None:
    """Return the first of these variables that is set, in lower case or else in upper case."""
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    return next((name for name in spellings if environ.get(name, "").strip()), None)


def _covers(entry: str, host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return entry in ("*", host) or host.endswith(f".{entry}")
    try:
        return (getattr(address, "ipv4_mapped", None) or address) in ip_network(entry, strict=False)
    except ValueError:  # the entry is a name
        return False


def _parse(variable: str, text: str) -> SplitResult:
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in _SCHEMES and url.hostname and url.port != 0:
            return SplitResult(_SCHEMES[url.scheme], url.netloc, "", "", "")
    except ValueError:  # its text could quote the password
        pass
    raise UsageError(
        f"{variable} is not the URL of an HTTP, HTTPS or SOCKS5 proxy. Write it as "
        "http://host:3128, and percent-encode any password."
    )
