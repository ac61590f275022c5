"""Reading what is on disk and not in the page cache: python -m tools.bench.cold. Linux only."""

import argparse
import ctypes
import mmap
import os
import resource
import statistics
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import mmreplay
from tools.bench.atari_play import FRAME_BYTES, Play, fill_streams, play
from tools.bench.measure import folder_bytes, print_machine, print_table, scratch, seconds


def drop_from_cache(folder: Path) -> None:
    """Pages that are mapped would stay, so they are first taken out of this process's maps."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f"{folder.resolve()}/" in line:
            start, stop = (int(address, 16) for address in line.split()[0].split("-"))
            madvise(start, stop - start, mmap.MADV_DONTNEED)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_inblock * 512


def memmap_ring(folder: Path, frames: np.ndarray, size: int, streams: int) -> Callable:
    """Each frame once, in order of arrival."""
    folder.mkdir()
    with open(folder / "frames", "wb") as file:
        for at in range(0, size, len(frames)):
            file.write(frames[: size - at])
    ring = np.memmap(folder / "frames", np.uint8, "r", shape=(size, 84, 84))
    columns = [np.memmap(folder / kind, kind, "w+", shape=size) for kind in ("i8", "f4", "u1")]
    for column in columns:
        column[:] = 1
    rng = np.random.default_rng(0)

    def sample(count: int) -> list[np.ndarray]:
        rows = rng.integers(4 * streams, size, size=count)
        stacks = rows[:, None] + streams * np.arange(-4, 0)
        return [ring[stacks], ring[stacks + streams], *(column[rows] for column in columns)]

    return sample


def hinted_ring(folder: Path, frames: np.ndarray, size: int) -> Callable:
    """A mapped ring at its best: no read-ahead, and all that a batch needs asked for at once.

    The five frames of a row are one read, as they are if each stream has its own stretch.
    """
    memmap_ring(folder, frames, size, 1)
    maps = []
    for name, kind in (("frames", "(84,84)u1"), ("i8", "i8"), ("f4", "f4"), ("u1", "u1")):
        with open(folder / name, "rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        mapped.madvise(mmap.MADV_RANDOM)
        maps.append((mapped, np.frombuffer(mapped, kind)))
    rng = np.random.default_rng(0)

    def sample(count: int) -> list[np.ndarray]:
        rows = rng.integers(4, size, size=count)
        for (mapped, array), behind in zip(maps, (4, 0, 0, 0), strict=True):
            width = array.strides[0]
            for row in rows.tolist():
                start = (row - behind) * width // mmap.PAGESIZE * mmap.PAGESIZE
                mapped.madvise(mmap.MADV_WILLNEED, start, (row + 1) * width - start)
        five = maps[0][1][rows[:, None] + np.arange(-4, 1)]
        return [five[:, :4], five[:, 1:], *(array[rows] for _, array in maps[1:])]

    return sample


def torchrl_storage(folder: Path, recording: Play, size: int) -> Callable:
    """It keeps whole stacks, so the number of streams makes no difference to it."""
    import torch
    from tensordict import TensorDict

    from tools.bench.peers import TorchRL

    buffer = TorchRL(size, None, None, folder).buffer
    for at in range(0, size, 1000):
        stacks = recording.starts[at % len(recording) :][:1000, None] + np.arange(4)
        after = {"observation": recording.frames[stacks + 1], "reward": torch.ones(1000)}
        step = {"observation": recording.frames[stacks], "action": torch.ones(1000), "next": after}
        buffer.extend(TensorDict(step, [1000]))
    return buffer.sample


def cold_batches(folder: Path, sample: Callable, batches: int) -> tuple[float, float]:
    """The median ms and the mean MB read for so many batches of 32, after dropping the cache."""
    drop_from_cache(folder)
    before = bytes_read()
    times = [seconds(partial(sample, 32)) * 1e3 for _ in range(batches)]
    return statistics.median(times), (bytes_read() - before) / batches / 1e6


def build(folder: Path, recording: Play, size: int, streams: int, codec: str) -> mmreplay.Replay:
    with mmreplay.open(folder, capacity=size, codec=codec) as replay:
        for step in fill_streams([recording], streams, size // streams):
            replay.add_batch(*step)
    return mmreplay.open(folder, "r", seed=0)


def beside_peers(folder: Path, recording: Play, size: int) -> None:
    samplers = {"TorchRL memmap": torchrl_storage(folder / "TorchRL memmap", recording, size)}
    samplers["hinted ring"] = hinted_ring(folder / "hinted ring", recording.frames, size)
    for streams in (1, 256):
        name = f"np.memmap ring, {streams}"
        samplers[name] = memmap_ring(folder / name, recording.frames, size, streams)
        for codec in ("auto", "raw"):
            name = f"mmreplay {codec}, {streams}"
            samplers[name] = build(folder / name, recording, size, streams, codec).sample
    rounds = [
        [cold_batches(folder / k, call, 1) for k, call in samplers.items()] for _ in range(15)
    ]
    rows = [[name, *found] for name, found in zip(samplers, np.median(rounds, 0), strict=True)]
    needed = 32 * 5 * FRAME_BYTES / 1e6
    print_table(
        ["buffer, streams", "sample(32), ms", "MB read", "times the frames' bytes"],
        ([*row, row[2] / needed] for row in rows),
    )


def read_through(folder: Path) -> None:
    for path in folder.iterdir():
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 20):
                pass


def scans(folder: Path, name: str) -> None:
    store, rows = folder / name, []
    replay = mmreplay.open(store, "r", seed=0)
    for label, call in {
        "reading the files through": partial(read_through, store),
        "epoch in order": lambda: deque(replay.epochs(256, shuffle=False), 0),
        "shuffled epoch": lambda: deque(replay.epochs(256), 0),
        "export to Zarr": partial(mmreplay.export_dataset, store, folder / "x.zarr", force=True),
    }.items():
        drop_from_cache(store)
        cold, warm = seconds(call), seconds(call)
        rows.append([label, cold, folder_bytes(store) / cold / 1e6, warm])
    print_table([name, "cold, s", "MB/s", "warm, s"], rows)


def beyond_memory(folder: Path, recording: Play) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    replay = build(folder, recording, int(1.15 * memory / FRAME_BYTES), 16, "raw")
    time, read = cold_batches(folder, replay.sample, 2000)
    print(
        f"{len(replay):,} raw transitions in {folder_bytes(folder) / 1e9:.1f} GB, with "
        f"{memory / 1e9:.1f} GB of memory: sample(32) takes {time:.1f} ms and reads {read:.2f} MB, "
        f"{read * 1e6 / (32 * 5 * FRAME_BYTES):.2f} times its frames' bytes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000)
    parser.add_argument("--beyond-memory", action="store_true", help="also a store larger than RAM")
    args, recording = parser.parse_args(), play("ms_pacman")
    print_machine()
    with scratch() as folder:
        beside_peers(folder, recording, args.size)
        for codec in ("auto", "raw"):
            scans(folder, f"mmreplay {codec}, 256")
    if args.beyond_memory:
        with scratch() as folder:
            beyond_memory(folder, recording)


if __name__ == "__main__":
    main()
