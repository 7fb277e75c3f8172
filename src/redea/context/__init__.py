"""Builds the text that the model sees: the system prompt, truncated output, stubs and summaries.

- These are pure functions of the session's state. The engine makes the requests and records the
  results.
- Whatever is removed from the model's view stays in the log, where the `recall` tool finds it.
"""
