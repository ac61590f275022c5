"""How near sampling is to a bare copy, and the size of 16 games: python -m tools.bench.limits"""

import ctypes
import itertools
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import mmreplay
from mmreplay import kernel
from tools.bench.atari_play import FRAME_BYTES, GAMES, OTHER_GAMES, Play, play
from tools.bench.measure import folder_bytes, print_machine, print_table, race, scratch, seconds

BARE = "C memcpy gather of raw frames"


def bare_gather(folder: Path, recording: Play, count: int) -> Callable[[], None]:
    source = Path(__file__).with_name("gather.c")
    if not (library := folder / "gather.so").exists():
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    gather, rng = ctypes.CDLL(library).gather, np.random.default_rng(0)
    gather.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] + [ctypes.c_void_p] * 2
    outputs = itertools.cycle(np.ones((2, 2, count, 4 * FRAME_BYTES), np.uint8))  # two are alive
    draws = itertools.cycle(rng.choice(recording.starts, (1000, count)))

    def call() -> None:
        obs, next_obs = (array.ctypes.data for array in next(outputs))
        gather(recording.frames.ctypes.data, next(draws).ctypes.data, count, obs, next_obs)

    return call


def fill(folder: Path, recording: Play, channels_last: bool = False) -> Path:
    with mmreplay.open(folder, capacity=len(recording)) as replay:
        for obs, action, reward, next_obs, end in recording.steps():
            if channels_last:
                obs, next_obs = (np.stack(stack, axis=-1) for stack in (obs, next_obs))
            replay.add(obs, action, reward, next_obs, end)
    return folder


def portably(call: Callable[[], object]) -> object:
    kernel.choose_routines(True)
    result = call()
    kernel.choose_routines(False)
    return result


def after_pauses(call: Callable[[], object]) -> float:
    """As between a learner's steps: the helper threads have gone to sleep."""
    return statistics.median(time.sleep(0.001) or seconds(call) for _ in range(50))


def sampling(folder: Path, recording: Play, count: int) -> dict[str, float]:
    calls = {BARE: bare_gather(folder, recording, count)}
    for layout in ("channel-first", "channel-last"):
        for name, threads in (("one thread", 1), ("all threads", 4)):
            reader = mmreplay.open(folder / layout, "r", threads=threads)
            calls[f"{layout}, {name}"] = partial(reader.sample, count)
    calls["portable kernel, one thread"] = partial(portably, calls["channel-first, one thread"])
    log, nothing = reader._table.pin().log, np.full(count, -1)
    calls["only writing zeros, all threads"] = partial(log.gather, 0, nothing, nothing)
    times = race(calls, 1024 // count, rounds=15)
    for name in ("one thread", "all threads"):
        times[f"{name}, after a pause"] = after_pauses(calls[f"channel-first, {name}"])
    return times


def main() -> None:
    print_machine()
    sizes, times = {}, []
    for game in GAMES + OTHER_GAMES:
        with scratch() as folder:
            recording = play(game)
            sizes[game] = folder_bytes(fill(folder / "channel-first", recording)) / len(recording)
            if game in GAMES:
                fill(folder / "channel-last", recording, True)
                times.append([sampling(folder, recording, count) for count in (32, 512)])

    def mean(name: str, batch: int) -> float:
        return statistics.geometric_mean(found[batch][name] for found in times) * 1e6

    print_table(
        ["", "sample(32), µs", "times the copy", "sample(512), µs", "times the copy"],
        (
            [name, *(v for b in (0, 1) for v in (mean(name, b), mean(name, b) / mean(BARE, b)))]
            for name in times[0][0]
        ),
    )
    pairs = [(a, sizes[a], b, sizes[b]) for a, b in zip(GAMES, OTHER_GAMES, strict=True)]
    print_table(["used in tuning", "bytes", "not used", "bytes"], pairs)
    for name, games in (("used in tuning", GAMES), ("not used", OTHER_GAMES), ("all", sizes)):
        size = statistics.geometric_mean(sizes[game] for game in games)
        print(f"{name}: {size:.0f} bytes, {FRAME_BYTES / size:.1f} times below a frame")


if __name__ == "__main__":
    main()
