"""Runs one session: asks `decide` for the next effect, carries it out and records the result.

Start with `driver`. It appends to the `log`, and uses the `runtime` that the session's settings
build. The modules beside it make up a step: the request, its calls, and the commands in between.
Each subpackage holds one subject that a reader of that loop can skip. The rules:

- Commit an event before acting on it or showing it to anyone.
- Whatever must survive a crash goes in the log. All else lasts for one run, or can be rebuilt.
- Only `redea.service` starts a driver. A subagent's is started by its parent's.
"""
