"""Exports a session's log as OpenTelemetry spans.

Tracing only reads the log. A slow or failing collector never delays or fails a run.
"""
