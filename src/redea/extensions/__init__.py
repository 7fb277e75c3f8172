"""Runs users' Python code: tools, slash commands, hooks, Directors and the steps of workflows.

Users write against `declare`, `settings`, `flow` and `remote`. A call then takes one path:

    adapter, host  the session's side, which turns the call into an `Invoke` (see `messages`)
    runners        carry it to a thread, for a function passed to the library, or to a `worker`
                   process, for an extension file
    calling        the function's side, which converts the arguments (`values`) and calls it.
                   It reports `exceptions`, and in tests `leaks`

The rules:

- Users' code runs outside the sandbox, with the user's rights. Only `redea.remote` runs inside.
- A function never touches the session. It gets a copy of its state, and the changes are recorded
  with its result, so they resume, rewind and fork.
- A time-out, a crash or a broken connection does not prove that nothing happened. The tool's effect
  class decides whether it runs again.
- A new worker runs the bytes that were first loaded, since the agent may have edited the files.
- Declaring a tool loads neither asyncio nor the engine.
"""
