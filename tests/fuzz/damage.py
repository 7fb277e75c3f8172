"""Ways to spoil a sound input, which all targets share. They take text or bytes."""

import itertools

LONG = 100_000  # enough for quadratic work to run out of time


def damaged(chance, data, pieces):
    """Return the data with a few parts inserted, removed or moved, and at times one repeated."""
    for _ in range(chance.choice([0, 1, 1, 2, 4])):
        at, other = chance.randint(0, len(data)), chance.randint(0, len(data))
        new = chance.choice([chance.choice(pieces), data[:0], data[other : other + 30]])
        data = data[:at] + new + data[at + chance.choice([0, 0, 1, 8]) :]
    if chance.random() < 0.04:
        at = chance.randint(0, len(data))
        near = data[at : at + chance.randint(1, 30)]
        part = chance.choice([near, data[:0].join(chance.choices(pieces, k=chance.randint(1, 3)))])
        data = data[:at] + part * (chance.choice([2000, LONG]) // max(len(part), 1)) + data[at:]
    return data


def chunks(chance, data):
    """Cut the data as a network might."""
    cuts = sorted(chance.randint(0, len(data)) for _ in range(chance.choice([0, 3, 50])))
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]
