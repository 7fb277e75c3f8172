"""Parses host names and addresses, and decides which of them `network.allow` lists."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address

REGISTRIES = {
    "pypi": ("pypi.org", "files.pythonhosted.org"),
    "npm": ("registry.npmjs.org", "registry.yarnpkg.com"),
    "crates": ("index.crates.io", "static.crates.io"),
    "go": ("proxy.golang.org", "sum.golang.org"),
    "maven": ("repo.maven.apache.org", "repo1.maven.org", "plugins.gradle.org"),
    "rubygems": ("rubygems.org", "index.rubygems.org"),
    "conda": ("conda.anaconda.org", "repo.anaconda.com"),
}
PRESETS = {
    **REGISTRIES,
    "registries": tuple(host for hosts in REGISTRIES.values() for host in hosts),
    "github": ("github.com", "*.github.com", "*.githubusercontent.com"),
}
# The ranges for examples and benchmarks are left out: tunnels give those out for public names.
_PRIVATE_RANGES = (
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 "
    "192.168.0.0/16 224.0.0.0/3 168.63.129.16/32"  # the last is Azure's agent
)
_PRIVATE = [IPv4Network(network) for network in _PRIVATE_RANGES.split()]
_LOCAL_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")
_HOST_NAME = r"(?:[a-z0-9_-]{1,63}\.)*(?!0x[0-9a-f]*$)[a-z_][a-z0-9_-]{0,62}"


def address(host: str) -> Address | None:
    """Return a host as an IP address, or None if it is a name. Mapped IPv4 counts as IPv4."""
    try:
        found = ip_address(host)
    except ValueError:
        return None
    return getattr(found, "ipv4_mapped", None) or found


def is_public(found: Address) -> bool:
    if isinstance(found, IPv4Address):
        return not any(found in network for network in _PRIVATE)
    if int(found) >> 32 == 0x64FF9B << 72:  # NAT64 carries an IPv4 address
        return is_public(IPv4Address(int(found) & 0xFFFFFFFF))
    return int(found) >> 125 == 1 and not (found.sixtofour or found.teredo)


def is_local(host: str) -> bool:
    """Return whether the name alone shows that a host is not on the internet."""
    found = address(host)
    return not is_public(found) if found else "." not in host or host.endswith(_LOCAL_SUFFIXES)


def split(authority: str) -> tuple[str, int | None]:
    """Return the host, in its canonical spelling, and the port. Odd spellings raise ValueError."""
    match = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|([^:]+?)\.?)(?::([0-9]{1,5}))?", authority.lower())
    if not match or not 0 < int(match[3] or 1) < 65536:
        raise ValueError(f"{authority!r} is not a host with an optional port")
    host, port = match[1] or match[2], int(match[3]) if match[3] else None
    if found := address(host):
        return str(found), port
    if len(host) > 253 or not re.fullmatch(_HOST_NAME, host):
        raise ValueError(f"{authority!r} is not a host name or an address")
    return host, port


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def canonical(host: str, port: int) -> str:
    """Return a host in its canonical spelling. Raises ValueError if it or the port is malformed."""
    return split(join(host, port))[0]


class Allowlist:
    """The parsed entries of `network.allow`. An entry without a port allows every port."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.names: set[tuple[str, int | None]] = set()
        self.ranges: list[tuple[IPv4Network | IPv6Network, int | None]] = []
        for entry in entries:
            try:
                for host in PRESETS.get(entry, (entry,)):
                    self._add(host)
            except ValueError:
                raise ValueError(
                    f"{entry!r} is none of example.org, *.example.org, host:port, an address, "
                    f"a range, or a preset ({', '.join(PRESETS)})"
                ) from None

    def _add(self, entry: str) -> None:
        if entry == "*":
            self.names.add(("*", None))
        elif "/" in entry or address(entry):
            self.ranges.append((ip_network(entry), None))
        else:
            wildcard = entry.startswith("*.")
            host, port = split(entry.removeprefix("*."))
            if address(host) and not wildcard:
                self.ranges.append((ip_network(host), port))
            else:
                self.names.add((f"*.{host}" if wildcard else host, port))

    def lists(self, host: str, port: int) -> bool:
        """Return whether an entry covers this name or address."""
        found = address(host)
        if found and self._in_range(found, port):
            return True
        labels = [] if found else host.split(".")
        wider = ["*." + ".".join(labels[start:]) for start in range(1, len(labels))]
        if host == "localhost" and self._in_range(IPv4Address("127.0.0.1"), port):
            return True
        return any(self._has_name(name, port) for name in (host, "*", *wider))

    def admits(self, host: str, found: Address, port: int) -> bool:
        """Return whether a host that is listed or approved may be reached at this address."""
        if is_public(found) or self._in_range(found, port):
            return True
        return found.is_loopback and host == "localhost" and self._has_name(host, port)

    def name_patterns(self) -> list[str]:
        """Return the listed names and wildcards, without their ports."""
        return sorted({name for name, _ in self.names})

    def loopback_ports(self) -> set[int | None]:
        """Return the ports that are listed for the host's loopback. None stands for all."""
        ports = {port for name, port in self.names if name == "localhost"}
        return ports | {port for net, port in self.ranges if IPv4Address("127.0.0.1") in net}

    def _has_name(self, name: str, port: int) -> bool:
        return (name, None) in self.names or (name, port) in self.names

    def _in_range(self, found: Address, port: int) -> bool:
        return any(found in net and only in (None, port) for net, only in self.ranges)
