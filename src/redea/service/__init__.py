"""The only way into a session, for the command line, the terminal, servers, editors and programs.

`LocalClient` starts sessions, sends them commands, watches them and waits for them. It hands each
session to a scheduler: the `SessionManager` of this process, or the fleet. `InteractiveClient`
extends it for front ends, and `Client` is the part of that which also works over HTTP. The rules:

- Front ends import nothing from `redea.engine`, and never write to a log or an inbox themselves.
- A command is checked and redacted by `LocalClient.enqueue`, and is durable before it is acted on.
  The prompt of a `Start` does not pass there, and is redacted by whoever stores it.
- `session.schedule.should_run` alone decides whether a session runs.
"""
