"""Size, `add` and `sample` on Atari frames, beside the peers: python -m tools.bench.speed"""

import argparse
import os
from functools import partial
from statistics import geometric_mean

from tools.bench import peers
from tools.bench.atari_play import GAMES, Play, fill_streams, play
from tools.bench.measure import print_machine, print_table, race, scratch, seconds

ONE = "mmreplay, one thread"
CONTENDERS = {
    "mmreplay": peers.Ours,
    ONE: partial(peers.Ours, threads=1),
    **peers.LIBRARIES,
    **peers.RINGS,
}
MEASURES = ["bytes per transition", "add, µs", "sample(32), µs", "sample(512), µs", "add_batch, µs"]


def fill(buffer: peers.Buffer, recording: Play) -> None:
    for step in recording.steps():
        buffer.add(*step)
    buffer.finish()


def add_batches(kind: type, recording: Play, streams: int = 16, capacity: int = 8000) -> float:
    """Microseconds for each transition, on a second pass."""
    with scratch() as folder:
        wide = type("Wide", (kind,), {"streams": streams})
        buffer = wide(capacity, *next(recording.steps())[:2], folder)
        steps = fill_streams([recording], streams, 2 * capacity // streams)
        times = [seconds(partial(buffer.add_batch, *step)) for step in steps]
        total = sum(times[len(times) // 2 :]) + seconds(buffer.finish) / 2
        del buffer
    return total / capacity * 1e6


def measure(recording: Play) -> dict[str, list[float]]:
    n, (obs, action, *_) = len(recording), next(recording.steps())
    with scratch() as folder:
        buffers = {name: kind(n, obs, action, folder / name) for name, kind in CONTENDERS.items()}
        results = {}
        for name, buffer in buffers.items():
            fill(buffer, recording)  # the timed pass wraps, so no peer pays for fresh pages
            size = buffer.size() / n
            results[name] = [size, seconds(partial(fill, buffer, recording)) / n * 1e6]
            os.sync()  # or one buffer's dirty pages would slow the next
        for count, repeats in ((32, 100), (512, 10)):
            calls = {name: partial(buffer.sample, count) for name, buffer in buffers.items()}
            for name, time in race(calls, repeats).items():
                results[name].append(time * 1e6)
        for name in ("mmreplay", ONE):
            buffers[name].replay.close()
    for name, kind in {"mmreplay": peers.Ours, **peers.LIBRARIES}.items():
        results[name].append(add_batches(kind, recording))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=GAMES)
    parser.add_argument("--steps", type=int, default=20_000)
    args = parser.parse_args()
    print_machine()
    games = {game: measure(play(game, args.steps)) for game in args.games}
    means = {
        name: list(map(geometric_mean, zip(*(g[name] for g in games.values()), strict=True)))
        for name in CONTENDERS
    }
    print_table(["geometric mean", *MEASURES], ([name, *row] for name, row in means.items()))

    def ratios(found: dict[str, list[float]]) -> list[float]:
        ours, others = found["mmreplay"], [*peers.LIBRARIES, *peers.RINGS]
        return [
            *(min(found[name][i] for name in peers.LIBRARIES) / ours[i] for i in (1, 4)),
            *(
                min(found[n][i] for n in others) / own[i]
                for own in (ours, found[ONE])
                for i in (2, 3)
            ),
        ]

    head = [
        "mmreplay",
        "add",
        "add_batch",
        "sample(32)",
        "sample(512)",
        "32, one thread",
        "512, one thread",
    ]
    rows = {**games, "geometric mean": means}
    print_table(head, ([game, *ratios(found)] for game, found in rows.items()))


if __name__ == "__main__":
    main()
