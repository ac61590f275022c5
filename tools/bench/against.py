"""This checkout beside another, on the same calls: python -m tools.bench.against FOLDER

The other must have its kernel built. Each runs in a process of its own. They take short turns, so
that both meet the same noise, and a ratio is the median over those pairs of turns.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, count, cycle
from pathlib import Path

import numpy as np

import mmreplay
from tools.bench.atari_play import play
from tools.bench.measure import print_machine, print_table, scratch

TURN_SECONDS = 0.02
TURNS = 25
Calls = Iterator[tuple[str, Callable[[], object]]]


def atari_calls(folder: Path) -> Calls:
    steps = list(play("ms_pacman").steps())
    coming = cycle(steps)
    replay = mmreplay.open(folder / "atari", capacity=100_000, sampler=mmreplay.Uniform())
    for _ in range(120_000):
        replay.add(*next(coming))

    def add(times: int) -> None:
        for _ in range(times):
            replay.add(*next(coming))

    yield "Atari: 100 adds", partial(add, 100)
    yield "Atari: sample(32)", partial(replay.sample, 32)
    yield "Atari: sample(512)", partial(replay.sample, 512)
    yield "Atari: 16 x 64 sequences", partial(replay.sample_sequences, 16, 64)
    yield "Atari: 4 adds and sample(32)", lambda: (add(4), replay.sample(32, n_step=3))
    yield "Atari: get of one", partial(replay.get, [replay.added - 1])
    yield "Atari: episodes", replay.episodes
    yield "Atari: 1,000 adds and a commit", lambda: (add(1000), replay.commit())
    names = count()
    yield "Atari: snapshot", lambda: replay.snapshot(folder / f"snapshot-{next(names)}")
    yield "Atari: open to first batch", lambda: mmreplay.open(replay.path, "r").sample(32)
    replay.close()
    columns = [np.stack(part) for part in zip(*steps[:16], strict=True)]
    with mmreplay.open(folder / "streams", capacity=100_000) as replay:
        yield "Atari: add_batch of 16", partial(replay.add_batch, *columns)
    noisy = [np.random.default_rng(t).integers(8, size=(84, 84, 3), dtype="u1") for t in range(99)]
    frames = cycle(zip(noisy, noisy[1:] + noisy[:1], strict=True))
    with mmreplay.open(folder / "zstd", capacity=2000, codec="zstd") as replay:

        def add_noise() -> None:
            obs, next_obs = next(frames)
            replay.add(obs, 0, 0.0, next_obs, False)

        yield "zstd: add", add_noise
        yield "zstd: sample(32)", partial(replay.sample, 32)


def vector_calls(folder: Path) -> Calls:
    rng = np.random.default_rng(0)
    obs = rng.random((1_000_001, 17), np.float32)
    actions = rng.random((1_000_000, 6), np.float32)
    rows = obs[:-1], actions, actions[:, 0], obs[1:], actions[:, 1] < 0.001
    with mmreplay.open(folder / "vectors", capacity=1_000_000) as replay:
        replay.extend(*rows)
        step = obs[0], actions[0], 0.0, obs[0], False
        some = [column[:100] for column in rows]
        errors = rng.random(256)
        yield "vectors: sample(256)", partial(replay.sample, 256)
        yield "vectors: 16 x 64 sequences", partial(replay.sample_sequences, 16, 64)
        yield "vectors: batch of an epoch", replay.epochs(256, passes=999).__next__
        yield "vectors: 100 adds", lambda: [replay.add(*step) for _ in range(100)]
        yield "vectors: extend of 100", partial(replay.extend, *some)
        replay.commit()
        yield "vectors: mix of two", partial(mmreplay.mix([replay, replay], [1, 1]).sample, 256)
        replay.sampler = mmreplay.Prioritized()
        yield "vectors: add with a priority", partial(replay.add, *step, priority=1.0)
        yield (
            "vectors: prioritized sample(256) and update",
            lambda: replay.update_priorities(replay.sample(256).ids, errors),
        )
    for k in range(8):
        with mmreplay.open(folder / f"actors/{k}") as replay:
            replay.extend(*(column[:50_000] for column in rows))
    yield "vectors: folder mix of eight", partial(mmreplay.mix(folder / "actors").sample, 256)


def microseconds(call: Callable[[], object]) -> float:
    times = []
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 3:
        call()
        times.append(time.perf_counter() - start)
    return float(np.median(times)) * 1e6


def serve() -> None:
    """Takes one turn for each line that it reads."""
    with scratch() as folder:
        for name, call in chain(atari_calls(folder), vector_calls(folder)):
            for _ in range(TURNS):
                input()
                print(microseconds(call), name, flush=True)


def start_in(checkout: Path) -> subprocess.Popen:
    """The package comes from `checkout`, and this module from here."""
    code = (
        "import mmreplay, sys; sys.path.insert(0, sys.argv[1]);"
        "from tools.bench.against import serve; serve()"
    )
    command = [sys.executable, "-Wignore", "-c", code, os.getcwd()]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=checkout, text=True, bufsize=1, **pipes)


def turn(process: subprocess.Popen) -> list[str]:
    with suppress(BrokenPipeError):
        print(file=process.stdin)
    return process.stdout.readline().strip().split(" ", 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="each has new processes")
    args = parser.parse_args()
    print_machine()
    pairs = defaultdict(list)
    for _ in range(args.rounds):
        with suppress(BrokenPipeError), start_in(args.folder) as other, start_in(Path.cwd()) as own:
            while len(there := turn(other)) == len(here := turn(own)) == 2:
                pairs[here[1]].append((float(there[0]), float(here[0])))
    rows = [
        [name, *np.median(times, axis=0), np.median([here / there for there, here in times])]
        for name, times in pairs.items()
    ]
    print_table(["call", "the other, µs", "this, µs", "this / the other"], rows)


if __name__ == "__main__":
    main()
