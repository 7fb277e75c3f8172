"""What the input of a long session costs, with and without early cuts: python -m benchmarks.cost

A generated coding session is played through redea, and its requests are priced as a provider with
a prefix cache would price them. The steps are fixed, so this cannot show whether a model would
have had to read something again, or would have solved its task.
"""

import argparse
import itertools
import json
import random

from benchmarks.common import count, markdown
from benchmarks.engine import trial
from tests.support.cli import bash, call
from tests.support.pauses import play

MODEL = "anthropic/claude-sonnet-5-6"
READ = 0.1  # USD for a million tokens
LIFETIMES = {None: (300, 2.5), "1h": (3600, 4.0)}  # by `ttl`: seconds, and the price of a write
STEPS_PER_FILE = 12  # after which the oldest of the files being worked on is done
PAUSE = 600  # seconds
PAUSES = {"None": (0,), "Before every third prompt": (0, 0, PAUSE), "Before every prompt": (PAUSE,)}
ALWAYS_SHORT = {"model.rules": [{"model": "claude-*", "omit": ["cache_control.ttl"]}]}
VARIANTS = {
    "Appending only": {"context.economy": False} | ALWAYS_SHORT,
    "Early cuts": ALWAYS_SHORT,
    "Early cuts and a chosen lifetime (default)": {},
}


class Script:
    """A session that works on three files at a time. It reads each before it edits it."""

    def __init__(self, redea, seed):
        self.redea, self.random, self.serial = redea, random.Random(seed), itertools.count()
        self.files = {}  # the lines of each, by name
        self.known = set()

    def lines(self, median, spread):
        """Distinct lines of 50 bytes, in a number that is log-normal."""
        number = min(max(round(median * self.random.lognormvariate(0, spread)), 1), 550)
        return [f"{next(self.serial):07} {self.random.randbytes(20).hex()};" for _ in range(number)]

    def steps(self, total):
        for number in range(total - 1):
            if number % STEPS_PER_FILE == 0:
                self.files[name := f"src/{number}.txt"] = self.lines(150, 0.7)
                self.redea.write(name, "\n".join(self.files[name]))
            yield self.step(number) | {"text": f"Step {number}. " + "Words. " * 15}
        yield {"text": "Done."}

    def step(self, number):
        name = self.random.choice(list(self.files)[-3:])
        (kind,) = self.random.choices(["bash", "edit", "read", "write", "say"], [45, 30, 14, 3, 8])
        if kind == "bash":
            self.redea.write(f"output/{number}", "\n".join(self.lines(8, 1.5)))
            return bash(f"cat output/{number}")
        if kind == "write":
            return call("write", path=f"new/{number}.txt", content="\n".join(self.lines(100, 0.7)))
        if kind == "say":
            return {}
        if kind == "read" or name not in self.known:
            self.known.add(name)
            return call("read", path=name)
        return self.edit(name)

    def edit(self, name):
        lines, new = self.files[name], self.lines(8, 1)
        start = self.random.randrange(len(lines))
        old, lines[start : start + 5] = lines[start : start + 5], new
        return call("edit", path=name, old="\n".join(old), new="\n".join(new))


def input_cost(requests, idle):
    """A request that extends the last one in time reads that from the cache. Any other is written.

    `idle` has the seconds before each step that follows a pause. A token is four bytes.
    """
    total, lifetime = 0.0, 0
    for request, ttl in requests:
        extends = request.common_prefix_bytes == request.previous_prompt_bytes
        is_cached = extends and idle.get(request.step, 0) < lifetime
        cached = request.previous_prompt_bytes if is_cached else 0
        lifetime, write = LIFETIMES[ttl]
        total += cached * READ + (request.prompt_bytes - cached) * write
    return total / 4e6


def measure(seed, total, rhythm, settings):
    """The cost of the input, the number of cuts, and the tokens of the largest request."""
    requests = []

    def note(request):
        requests.append((request, request.body["system"][0]["cache_control"].get("ttl")))
        request.body = None  # they would fill the memory

    with trial() as redea:
        steps = list(Script(redea, seed).steps(total))
        firsts = [0, *(n + 1 for n, step in enumerate(steps[:-1]) if "tool_calls" not in step)]
        pauses = list(itertools.islice(itertools.cycle(rhythm), len(firsts)))
        redea.serve(steps, before_reply=note)
        play(redea, pauses, {"model.name": MODEL} | settings)
        assert [request.step for request, _ in requests] == list(range(total))
        assert set(redea.statuses()) == {"ok"}, json.dumps(redea.texts())[:2000]
        cuts = len(redea.events("compaction"))
    peak = max(request.prompt_bytes for request, _ in requests) // 4
    return input_cost(requests, dict(zip(firsts, pauses, strict=True))), cuts, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=count, default=450)
    parser.add_argument("--seed", type=int, default=1)
    arguments, rows = parser.parse_args(), []
    for pauses, rhythm in PAUSES.items():
        found = {
            n: measure(arguments.seed, arguments.steps, rhythm, v) for n, v in VARIANTS.items()
        }
        whole = found["Appending only"][0]
        rows += [
            [pauses, name, f"${cost:.2f}", f"{cost / whole:.2f}", str(cuts), f"{peak:,}"]
            for name, (cost, cuts, peak) in found.items()
        ]
    print(markdown(["Pauses", "Settings", "Input", "Ratio", "Cuts", "Largest request"], rows))


if __name__ == "__main__":
    main()
