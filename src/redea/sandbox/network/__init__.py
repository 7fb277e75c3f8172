"""Decides which network connections sandboxed commands may make, and makes them.

Commands have no network of their own. The stub passes their connections to `proxy`, on the host,
which checks them against the allowlist in `hosts` and may ask the user. A decision is recorded
before any byte leaves. A name is looked up only once it is allowed, and the proxy connects only to
the addresses that it checked.
"""
