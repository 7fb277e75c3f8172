"""Seeded fuzzing of the parsers that redea has of its own. `__main__` says how to run it.

Each target is a module with `generate(chance)`, which makes an input from a `random.Random`, and
`check(input)`, which raises if the parser crashes on it or breaks one of its promises.
"""

TARGETS = (
    "streams",
    "text_calls",
    "patches",
    "rules",
    "front_matter",
    "host_frames",
    "stub_frames",
)
