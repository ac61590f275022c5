"""A learner's step, and the time for which a draw between two of them blocks it."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Draw = Callable[[], Any]
STEPS_IN_A_ROUND = 10


class Times(NamedTuple):
    """Medians, in microseconds."""

    blocked: float
    whole: float  # The draw and the step after it, which background work may slow down.


def learner_step() -> Callable[[], None]:
    """One update of a small convolutional network, on an input of its own."""
    layers = torch.nn.Conv2d(4, 16, 8, 4), torch.nn.ReLU(), torch.nn.Conv2d(16, 32, 4, 2)
    network = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(2592, 256))
    optimizer = torch.optim.Adam(network.parameters())
    screens = torch.rand(32, 4, 84, 84)

    def step() -> None:
        optimizer.zero_grad()
        network(screens).square().mean().backward()
        optimizer.step()

    return step


def one_ahead(begin: Callable[[], Any]) -> Draw:
    """Each draw takes the batch that was begun before the last step, and begins the next."""
    pending = begin()

    def draw() -> Any:
        nonlocal pending
        batch = pending.result()
        pending = begin()
        return batch

    return draw


def loop_times(draws: dict[str, Draw], step: Callable[[], None], rounds: int) -> dict[str, Times]:
    """The contenders take turns, so that noise falls on all alike."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in draws}
    for _ in range(rounds):
        for name, draw in draws.items():
            kept = [None]  # The last batch stays alive, as in training.
            for _ in range(2):
                kept[0] = draw()
                step()
            for _ in range(STEPS_IN_A_ROUND):
                start = time.perf_counter()
                kept[0] = draw()
                blocked = time.perf_counter() - start
                step()
                times[name].append((blocked, time.perf_counter() - start))
    return {
        name: Times(*(statistics.median(column) * 1e6 for column in zip(*found, strict=True)))
        for name, found in times.items()
    }
