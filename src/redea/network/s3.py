"""The options that give obstore's S3 client the user's proxy and authorities."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from redea.errors import UsageError
from redea.network.authorities import extra_authorities
from redea.network.proxies import any_proxy, proxy_for

# Where a cloud machine or a container asks for its own credentials.
_THIS_MACHINE = ("localhost", "127.0.0.0/8", "169.254.0.0/16", "fd00:ec2::/32")
# Unless the client is given a proxy, it reads the variables itself.
_UNUSED_PROXY = "http://unused.invalid"


def network_options(config: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return client options for the store that `config` describes. It can have only one proxy."""
    region = config.get("region", "us-east-1")
    urls = [config.get("endpoint") or f"https://s3.{region}.amazonaws.com"]
    asks_for_keys = "access_key_id" not in config
    if asks_for_keys:
        urls.append(f"https://sts.{region}.amazonaws.com")
    routes = {url: proxy_for(url, environ) for url in urls}
    proxy = next(filter(None, routes.values()), None)
    if proxy and proxy.url.scheme == "socks5h":
        host = urlsplit(next(filter(routes.get, urls))).hostname
        raise UsageError(
            f"{proxy.variable} is a SOCKS proxy, which the S3 client cannot use. Name an HTTP "
            f"proxy, or add {host} to NO_PROXY."
        )
    options = {}
    if any_proxy(environ):
        direct = [urlsplit(url).hostname or "" for url in urls if not routes[url]]
        direct += _THIS_MACHINE if asks_for_keys else ()
        options["proxy_url"] = proxy.url.geturl() if proxy else _UNUSED_PROXY
        options["proxy_excludes"] = ",".join(direct)
    secure = urls[0].startswith("https:") or (proxy and proxy.url.scheme == "https")
    if secure and (certificates := extra_authorities(environ)):
        options["root_certificate"] = b"\n".join(certificates).decode()
    return options
