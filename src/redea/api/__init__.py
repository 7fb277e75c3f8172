"""The library, whose public names `redea` exports.

    blocking   `run` and `send`, for code that is not async
    harness    `Harness` and `Session`, on which those are built
    streams    one turn as it happens, with its text whole and once
    events     the public form of the log's events
    arguments  checks what the calls are given
    results    what they return

No function here returns a struct of the engine, so that those can change.
"""
