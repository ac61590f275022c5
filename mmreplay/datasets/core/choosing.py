"""A seeded fraction of episodes whose number need not be known in advance."""

from collections.abc import Iterator
from itertools import count

from mmreplay._util import state
from mmreplay._util.values import real_number
from mmreplay.errors import ArgumentError


def verdicts(fraction: object, seed: state.Seed) -> Iterator[bool]:
    """Whether to keep each episode: one at random from every 1 / fraction in a row."""
    share = real_number(fraction, "fraction", 0.0, 1.0)
    rng = state.new_generator(seed)
    if not share:
        raise ArgumentError("fraction: expected more than 0")

    def generate() -> Iterator[bool]:
        for number in count():
            size = round((number + 1) / share) - round(number / share)
            chosen = int(rng.integers(min(size, 2**62)))
            yield from (place == chosen for place in range(size))

    return generate()
