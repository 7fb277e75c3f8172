"""Decides which calls may run.

- Nothing here does I/O. The caller resolves links and reads files, and passes in the results.
- Doubt never allows. A deny or ask rule applies to whatever might match it, and an allow rule only
  to what certainly does.
- Commands come from the model, so analysing one takes bounded time and memory.

`judge` is the entry point.
"""
