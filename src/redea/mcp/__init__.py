"""Gives the model the tools of MCP servers, through one tool called `mcp`.

`config` reads the servers' entries, and `tool` plans the model's calls, with `search` for finding a
tool. A `connection` talks to one server through the official SDK, over one of the `transports`.
`listing` and `content` read what the server sends back.

The rules:

- The tool's schema never depends on the servers, so none of them can break the prompt cache.
- A server starts when it is first used. Only then is the SDK imported, which takes about a second.
- A call is never sent twice. If its reply is lost, the outcome is unknown.
- A server that answers, even with an error, is kept. If one is replaced, the model is told.
- What a server says about its tools, such as that one only reads, grants nothing.
- Servers run outside the sandbox. They inherit no provider's key, and their secrets are redacted.
"""
