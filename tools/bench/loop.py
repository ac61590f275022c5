"""How long a learner is blocked by `sample`, between steps of a network: python -m tools.bench.loop

The step empties the caches and lets the decoding threads sleep, as it does in training.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from tools.bench import peers
from tools.bench.atari_play import GAMES, Play, play
from tools.bench.measure import print_machine, print_table, scratch

BUSY_GAMES = ["bank_heist", "krull"]
CONTENDERS = {
    "mmreplay": peers.Ours,
    "five-frame ring": peers.FiveFrameRing,
    "Stable-Baselines3": peers.StableBaselinesLean,
    "cpprb": peers.Cpprb,
}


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


def blocked_times(
    samplers: dict[str, Callable[[int], Any]], count: int, step: Callable[[], None]
) -> dict[str, float]:
    """The median microseconds of a draw. The buffers take turns, in rounds of ten steps."""
    times: dict[str, list[float]] = {name: [] for name in samplers}
    for _ in range(5):
        for name, sample in samplers.items():
            batches = [sample(count), sample(count)][-1:]  # The last stays alive, as in training.
            for _ in range(10):
                step()
                start = time.perf_counter()
                batches[0] = sample(count)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) * 1e6 for name, found in times.items()}


def measure(recording: Play, step: Callable[[], None]) -> list[dict[str, float]]:
    obs, action, *_ = next(recording.steps())
    with scratch() as folder:
        buffers = {
            name: kind(len(recording), obs, action, folder / name)
            for name, kind in CONTENDERS.items()
        }
        for buffer in buffers.values():
            for transition in recording.steps():
                buffer.add(*transition)
            buffer.finish()
        samplers = {name: buffer.sample for name, buffer in buffers.items()}
        found = [blocked_times(samplers, count, step) for count in (32, 512)]
        buffers["mmreplay"].replay.close()
    return found


def row_of(times: dict[str, float]) -> list[float]:
    ours = times["mmreplay"]
    library = min(times["Stable-Baselines3"], times["cpprb"])
    return [ours, times["five-frame ring"] / ours, library / ours]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=GAMES + BUSY_GAMES)
    args = parser.parse_args()
    print_machine()
    step = learner_step()
    rows = {}
    for game in args.games:
        small, large = measure(play(game), step)
        rows[game] = row_of(small) + row_of(large)
    columns = zip(*rows.values(), strict=True)
    rows["geometric mean"] = list(map(statistics.geometric_mean, columns))
    head = [
        text
        for count in (32, 512)
        for text in (f"sample({count}), µs", "ring / ours", "library / ours")
    ]
    print_table(["game", *head], ([game, *row] for game, row in rows.items()))


if __name__ == "__main__":
    main()
