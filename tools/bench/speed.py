"""Size, `add` and `sample` on Atari frames, beside the peers: python -m tools.bench.speed"""

import argparse
import os
from functools import partial
from statistics import geometric_mean

from tools.bench import peers
from tools.bench.atari_play import FRAME_BYTES, GAMES, Play, play
from tools.bench.measure import print_machine, print_table, race, scratch, seconds

CONTENDERS = {"mmreplay": peers.Ours, **peers.LIBRARIES, **peers.RINGS}
MEASURES = ["bytes per transition", "add, µs", "sample(32), µs", "sample(512), µs"]


def fill(buffer: peers.Buffer, recording: Play) -> None:
    for step in recording.steps():
        buffer.add(*step)
    buffer.finish()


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
        buffers["mmreplay"].replay.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=GAMES)
    parser.add_argument("--steps", type=int, default=20_000)
    args = parser.parse_args()
    print_machine()
    games = {game: measure(play(game, args.steps)) for game in args.games}
    means = {
        name: [geometric_mean(found[name][i] for found in games.values()) for i in range(4)]
        for name in CONTENDERS
    }
    print_table(["geometric mean", *MEASURES], ([name, *row] for name, row in means.items()))

    def ratios(found: dict[str, list[float]]) -> list[float]:
        ours, others = found["mmreplay"], [*peers.LIBRARIES, *peers.RINGS]
        return [
            ours[0],
            FRAME_BYTES / ours[0],
            min(found[name][1] for name in peers.LIBRARIES) / ours[1],
            *(min(found[name][i] for name in others) / ours[i] for i in (2, 3)),
        ]

    head = ["mmreplay", "bytes", "times below a frame", "add", "sample(32)", "sample(512)"]
    rows = {**games, "geometric mean": means}
    print_table(head, ([game, *ratios(found)] for game, found in rows.items()))


if __name__ == "__main__":
    main()
