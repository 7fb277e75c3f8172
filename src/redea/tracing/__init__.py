"""Exports a session's log as OpenTelemetry spans.

`export` follows the log, `spans` turns its events into spans without any I/O, and `collector` sends
them in the format of `otlp`.

The rules:

- Tracing only reads the log. A slow or failing collector never delays a step or fails a run.
- Ids and times come from the log, so any process that reads it makes the same trace.
- No prompt, reply, argument or result is sent unless `trace.content` is on.
"""
