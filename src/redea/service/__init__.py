"""The only way into a session, for the command line, the terminal, servers, editors and programs.

A `Client` starts sessions, sends them commands, watches them and waits for them. `LocalClient` does
that on a store. It hands each session to a scheduler: the `SessionManager` of this process, or the
fleet. The rules:

- Clients import nothing from `redea.engine`, and never write to a log or an inbox themselves.
- A command is checked and redacted once, in `LocalClient.post`, and is durable before it is acted
  on.
- `session.schedule.should_run` alone decides whether a session runs.
"""
