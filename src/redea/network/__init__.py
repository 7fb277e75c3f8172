"""Reads the user's proxies and certificate authorities, for every HTTP client in redea.

`proxies` says which proxy a request goes through, and `authorities` whom it trusts. `httpx` and
`s3` put both in the terms of those libraries. `admitted` is for addresses that a model chose.

Each HTTP library reads these variables in a way of its own, so no client is left to read them. It
is told the answer.
"""
