"""Stores at the limits of a process: python -m tools.faults.limits. It needs Linux."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import mmreplay

DESCRIPTORS = 256
ATARI_ROWS = 1_000_000


def _limit_descriptors() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))


def _noise(number: int, shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8)


def many_writers(place: str, steps: int = 1000) -> int:
    """Sixteen writers of two noisy cameras each. Returns the most descriptors that were open."""

    def seen(writer: int, t: int) -> dict[str, np.ndarray]:
        return dict(zip("ab", _noise(writer * 10**6 + t, (2, 96, 96, 3)), strict=True))

    _limit_descriptors()
    options = {"capacity": 2000, "commit_every": None}
    writers = [mmreplay.open(f"{place}/writer-{k}", **options) for k in range(16)]
    most = 0
    for t in range(steps):
        for k, writer in enumerate(writers):
            writer.add(seen(k, t), t, 0.0, seen(k, t + 1), False)
        most = max(most, len(os.listdir("/proc/self/fd")))
    for k, writer in enumerate(writers):
        writer.close()
        batch = mmreplay.open(writer.path, "r").sample(1)
        assert (batch.obs["b"][0] == seen(k, int(batch.action[0]))["b"]).all()
    return most


def beyond_the_address_space(place: str, spare: int = 600 << 20) -> float:
    """Writes, closes, resumes and samples. Returns the store's size as a multiple of `spare`."""
    shape = (300, 300)
    with mmreplay.open(None) as warm_up:  # It loads the modules, and starts the decoding threads.
        warm_up.add(_noise(0, shape), 0, 0.0, _noise(1, shape), False)
        warm_up.sample(16)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, resource.RLIM_INFINITY))
    for mode in ("x", "a"):
        with mmreplay.open(f"{place}/large", mode) as replay:
            for t in range(replay.added, replay.added + int(1.1 * spare / np.prod(shape))):
                replay.add(_noise(t, shape), t, 0.0, _noise(t + 1, shape), False)
            for _ in range(5):
                batch = replay.sample(16)
                for t, next_obs in zip(batch.action.tolist(), batch.next_obs, strict=True):
                    assert (next_obs == _noise(t + 1, shape)).all()
            size = replay.stats()["disk_bytes"]
    return size / spare


def large_folder(place: str, stores: int = 1000) -> str:
    """A folder mix of full Atari stores. They are hard links to one, which saves only disk."""
    from tools.bench.atari_play import play

    steps = list(play("ms_pacman").steps())
    first = Path(place, "actors", "0")
    with mmreplay.open(first, capacity=ATARI_ROWS) as replay:
        for t in range(ATARI_ROWS + len(steps)):
            replay.add(*steps[t % len(steps)])
    for k in range(1, stores):
        first.with_name(str(k)).mkdir()
        for file in first.iterdir():
            os.link(file, first.with_name(str(k)) / file.name)
    _limit_descriptors()
    start = time.perf_counter()
    with mmreplay.mix(first.parent) as mix:
        opened = time.perf_counter()
        batches = [mix.sample(32) for _ in range(100)]
        sampled = time.perf_counter()
        for batch in batches:
            for id_, obs in zip(batch.ids.tolist(), batch.obs, strict=True):
                assert (obs == steps[id_ % len(steps)][0]).all()
        mapped = sum(not replay.stats()["unmapped_files"] for replay in mix.replays)
        memory = int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])
        return (
            f"{len(mix):,} rows in {stores:,} stores, {mapped} of them mapped; opened in "
            f"{opened - start:.0f} s; sample(32) takes {(sampled - opened) * 10:.0f} ms; "
            f"{memory / 1e3:,.0f} MB of memory"
        )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for check in (many_writers, beyond_the_address_space, large_folder):
        with tempfile.TemporaryDirectory() as folder, multiprocessing.Pool(1) as process:
            print(f"{check.__name__}: {process.apply(check, [folder])}", flush=True)
