"""Export and import beside the bare libraries: python -m tools.bench.datasets"""

import argparse
import gzip
import itertools
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr

import mmreplay
from tools.bench.atari_play import play
from tools.bench.measure import anonymous_bytes, print_machine, print_table, race, scratch, seconds


def _watched(call: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    done, peak = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.05):
            peak[0] = max(peak[0], anonymous_bytes())

    threading.Thread(target=watch, daemon=True).start()
    time = seconds(partial(call, *arguments))
    done.set()
    return time, peak[0] / 1e6


def alone(call: Callable[..., Any], *arguments: Any) -> tuple[float, float]:
    """Seconds, and the peak anonymous memory in MB of a whole new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_watched, call, *arguments).result()


def bare(path: Path, copy: Path) -> tuple[float, float]:
    """Seconds that the library takes to write, and to read, the same arrays in like chunks."""
    is_hdf5, writing, reading = path.suffix == ".h5", 0.0, 0.0
    source, target = (
        (h5py.File(path), h5py.File(copy, "w"))
        if is_hdf5
        else (zarr.open_group(path), zarr.open_group(copy, mode="w"))
    )
    for name in [
        "frames/obs",
        "index/obs",
        *(key for key in source if key not in ("frames", "index")),
    ]:
        array = source[name]
        options = {
            "shape": array.shape,
            "dtype": array.dtype,
            "chunks": tuple(map(min, array.chunks, array.shape)),
        }
        out = (
            target.create_dataset(name, compression=1, **options)
            if is_hdf5
            else target.create_array(name, **options)
        )
        for at in range(0, array.shape[0], step := 8 * array.chunks[0]):
            held, rows = [], slice(at, min(at + step, array.shape[0]))
            reading += seconds(lambda: held.append(array[rows]))  # noqa: B023
            writing += seconds(partial(out.__setitem__, rows, held[0]))
    return writing + seconds(os.sync), reading


def write_dqn_replay(folder: Path, size: int) -> Path:
    """A lap of a DQN Replay log, whose oldest row is its last. gzip members can be repeated."""
    frames = play("ms_pacman").frames[4:][:10_000]
    folder.mkdir()
    arrays = {
        f"$store$_{name}": np.ones(size, "u1") * (name != "terminal")
        for name in ("action", "reward", "terminal")
    }
    arrays |= {
        "add_count": np.array(2 * size - 1),
        "invalid_range": np.arange(size - 2, size + 3) % size,
    }
    for name, array in arrays.items():
        with gzip.open(folder / f"{name}_ckpt.1.gz", "wb") as file:
            np.save(file, array)
    with gzip.open(path := folder / "$store$_observation_ckpt.1.gz", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "|u1", "fortran_order": False, "shape": (size, 84, 84)}
        )
    member = gzip.compress(frames.tobytes(), 6)
    with open(path, "ab") as file:
        file.writelines([member] * (size // len(frames)))
    return path


def gunzip(path: Path) -> None:
    with gzip.open(path) as file:
        while file.read(4 << 20):
            pass


def measure(size: int, folder: Path) -> list[list[Any]]:
    with mmreplay.open(folder / "store") as replay:
        for step in itertools.islice(itertools.cycle(list(play("ms_pacman").steps())), size):
            replay.add(*step)
    rows = []
    for suffix in ("h5", "zarr"):
        path = folder / f"data.{suffix}"
        exported = alone(mmreplay.export_dataset, folder / "store", path)
        writing, reading = bare(path, folder / f"copy.{suffix}")
        imported = alone(mmreplay.import_dataset, path, folder / f"from-{suffix}")
        rows += [
            [f"export .{suffix}", *exported, writing],
            [f"import .{suffix}", *imported, reading],
        ]
    unzipping = seconds(partial(gunzip, write_dqn_replay(folder / "logs", size)))
    rows.append(
        [
            "import DQN Replay",
            *alone(mmreplay.import_dataset, folder / "logs", folder / "dqn"),
            unzipping,
        ]
    )
    return [[name, size, memory, time, base, time / base] for name, time, memory, base in rows]


def stable_baselines(folder: Path) -> None:
    from tools.bench.peers import StableBaselines

    recording = play("ms_pacman")
    peer = StableBaselines(len(recording), *next(recording.steps())[:2], folder)
    for step in recording.steps():
        peer.add(*step)
    with open(path := folder / "buffer.pkl", "wb") as file:
        pickle.dump(peer.buffer, file, pickle.HIGHEST_PROTOCOL)
    memory, size = (
        alone(mmreplay.import_dataset, path, folder / "sb3")[1],
        path.stat().st_size / 1e6,
    )
    print(f"A Stable-Baselines3 pickle of {size:,.0f} MB is imported in {memory:,.0f} MB.\n")


def sampling(folder: Path) -> None:
    import minari

    with mmreplay.open(folder / "store") as replay:
        for step in play("ms_pacman").steps():
            replay.add(*step)
        mmreplay.export_dataset(replay, folder / "play-v0", "minari")
    mmreplay.import_dataset(folder / "play-v0", folder / "imported")
    dataset, rng = minari.MinariDataset(folder / "play-v0/data"), np.random.default_rng(0)
    episodes = [
        (e["observations"], e["actions"], e["rewards"])
        for e in h5py.File(folder / "play-v0/data/main_data.hdf5").values()
    ]

    def pick(found: Any) -> list[Any]:
        steps = [(o, a, r, rng.integers(len(a))) for o, a, r in found]
        return [
            np.array(part)
            for part in zip(*((o[t : t + 2], a[t], r[t]) for o, a, r, t in steps), strict=True)
        ]

    times = race(
        {
            "mmreplay": partial(mmreplay.open(folder / "imported", "r").sample, 32),
            "h5py": lambda: pick(episodes[i] for i in rng.integers(len(episodes), size=32)),
            "Minari": lambda: pick(
                (e.observations, e.actions, e.rewards) for e in dataset.sample_episodes(32)
            ),
        },
        3,
        rounds=3,
    )
    print_table(
        ["32 transitions", "µs", "times mmreplay's"],
        ([k, t * 1e6, t / times["mmreplay"]] for k, t in times.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100_000, 1_000_000])
    print_machine()
    for size in parser.parse_args().sizes:
        with scratch() as folder:
            print_table(
                ["", "transitions", "memory, MB", "s", "bare library, s", "ratio"],
                measure(size, folder),
            )
    with scratch() as folder:
        stable_baselines(folder)
        sampling(folder)


if __name__ == "__main__":
    main()
