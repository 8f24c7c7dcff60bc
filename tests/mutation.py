"""Seeded damage to JSON values and to bytes. `FUZZ=100 pytest -k fuzz` tries 100 times as much."""

import copy
import os
import random

ODD_VALUES = [
    *(None, True, False, 0, 1, -1, 2, 3, 64, 4096, 2**31 - 1, 2**64, 10**400),
    *(0.5, -0.5, 1e-320, 1e308, float("inf"), float("nan")),
    *("", "x", "7", "..", "a/b", "\0", "\ud800", "(", "{{", "x" * 5000),
    *([], [None], [[]], [1, "x"], {}, {"x": {}}, {"type": "x"}),
]


def rounds(count):
    """A generator of its own for each round, so that a failure can be repeated alone."""
    return map(random.Random, range(count * int(os.environ.get("FUZZ", "1"))))


def mutate(draws, value, keys=(), values=ODD_VALUES):
    """A copy with a few parts dropped, replaced or added. `keys` may be added to objects."""
    value = copy.deepcopy(value)
    for _ in range(draws.choice([1, 1, 2, 3])):
        holder = value
        while True:
            places = list(holder) if isinstance(holder, dict) else range(len(holder))
            place = draws.choice(places) if places else None
            if not places or not isinstance(holder[place], dict | list) or draws.random() < 0.25:
                break
            holder = holder[place]
        odd, kind = copy.deepcopy(draws.choice(values)), draws.random()
        if keys and isinstance(holder, dict) and kind < 0.3:
            holder[draws.choice(keys)] = odd
        elif places and kind > 0.85:
            del holder[place]
        elif places:
            holder[place] = odd
    return value


def corrupt(draws, data, within=None):
    """A copy that is cut short, or has a few of its first `within` bytes changed."""
    data, within = bytearray(data), within or len(data)
    if draws.random() < 0.1:
        return bytes(data[: draws.randrange(within)])
    for _ in range(draws.choice([1, 1, 2, 4])):
        place = draws.randrange(within)
        data[place] = draws.choice([0, 1, 255, *b'",]}9', data[place] ^ 1 << draws.randrange(8)])
    return bytes(data)


def split(draws, data):
    cuts = sorted(draws.sample(range(1, len(data)), draws.randrange(len(data)))) if data else []
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
