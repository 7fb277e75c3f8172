"""Runs one session: asks `decide` for the next effect, carries it out and records the result.

Start with `driver`. It appends to the `log`, and uses the `runtime` that the session's settings
build. The rules:

- Commit an event before acting on it or showing it to anyone.
- Keep nothing that affects behaviour outside the log. All else can be rebuilt after a crash.
- Only `redea.service` starts a driver. A subagent's is started by its parent's.
"""
