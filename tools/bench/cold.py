"""Reading what is on disk and not in the page cache: python -m tools.bench.cold. Linux only."""

import argparse
import ctypes
import mmap
import os
import resource
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

import mmreplay
from tools.bench.atari_play import FRAME_BYTES, Play, fill_streams, play
from tools.bench.measure import folder_bytes, print_machine, print_table, scratch, seconds

FIRST_BATCHES = 30
BATCHES_TO_SETTLE = 10_000  # The ring has then read twice what the memory holds.
LARGEST_FOR_TORCHRL = 100_000  # It takes 56 KB a row.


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


def memmap_ring(folder: Path, frames: np.ndarray, size: int) -> Callable:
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
        rows = rng.integers(4, size, size=count)
        five = ring[rows[:, None] + np.arange(-4, 1)]
        return [five[:, :4], five[:, 1:], *(column[rows] for column in columns)]

    return sample


def hinted_ring(folder: Path, frames: np.ndarray, size: int) -> Callable:
    """A mapped ring at its best: no read-ahead, and all that a batch needs asked for at once.

    The five frames of a row are one read, as they are if each stream has its own stretch.
    """
    memmap_ring(folder, frames, size)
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


def timed_batches(sample: Callable, batches: int) -> tuple[float, float, float]:
    """The ms of the first of so many batches of 32, and their mean ms and mean MB read."""
    before = bytes_read()
    times = [seconds(partial(sample, 32)) * 1e3 for _ in range(batches)]
    return times[0], statistics.mean(times), (bytes_read() - before) / batches / 1e6


def build(folder: Path, recording: Play, size: int, streams: int, codec: str) -> None:
    with mmreplay.open(folder, capacity=size, codec=codec) as replay:
        for step in fill_streams([recording], streams, size // streams):
            replay.add_batch(*step)


def beside_peers(folder: Path, recording: Play, size: int) -> None:
    peers = {
        "hinted ring": hinted_ring(folder / "hinted ring", recording.frames, size),
        "np.memmap ring": memmap_ring(folder / "np.memmap ring", recording.frames, size),
    }
    if size <= LARGEST_FOR_TORCHRL:
        peers["TorchRL memmap"] = torchrl_storage(folder / "TorchRL memmap", recording, size)
    names = list(peers)
    for codec, streams in product(("auto", "raw"), (1, 256)):
        names.append(f"mmreplay {codec}, {streams}")
        build(folder / names[-1], recording, size, streams, codec)

    def first_batches(name: str) -> tuple[float, float, float]:
        """As after a restart: nothing is cached, and no checksum has been verified."""
        sample = peers.get(name) or mmreplay.open(folder / name, "r").sample
        drop_from_cache(folder / name)
        return timed_batches(sample, FIRST_BATCHES)

    rounds = [[first_batches(name) for name in names] for _ in range(7)]
    found = dict(zip(names, np.median(rounds, 0), strict=True))
    head = ["first batch, ms", f"mean of {FIRST_BATCHES}, ms", "MB read", "hinted ring / this"]
    print_table(
        [f"{size:,} rows; codec, streams", *head],
        ([name, *row, found["hinted ring"][1] / row[1]] for name, row in found.items()),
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


def available_bytes() -> int:
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024


@contextmanager
def memory_limited_to(allowed: int) -> Iterator[None]:
    """Holds the rest of the memory. That needs no special rights, but swap must be off."""
    with mmap.mmap(-1, available_bytes() - allowed, mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        yield


def short_of_memory(folder: Path, recording: Play, size: int) -> None:
    """Steady sampling, with memory for a fifth of the ring's file."""
    allowed = size * FRAME_BYTES // 5
    samplers = {"hinted ring": hinted_ring(folder / "hinted ring", recording.frames, size)}
    for codec in ("auto", "raw"):
        name = f"mmreplay {codec}"
        build(folder / name, recording, size, 16, codec)
        samplers[name] = partial(mmreplay.open(folder / name, "r").sample, overlap=True)
    found = {}
    drop_from_cache(folder)
    with memory_limited_to(allowed):
        for name, sample in samplers.items():
            timed_batches(sample, BATCHES_TO_SETTLE)
            found[name] = timed_batches(sample, 2000)[1:]
    print_table(
        [f"with {allowed / 1e9:.1f} GB", "GB", "sample(32), ms", "MB read", "hinted ring / this"],
        (
            [name, folder_bytes(folder / name) / 1e9, *row, found["hinted ring"][0] / row[0]]
            for name, row in found.items()
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument(
        "--short-of-memory", action="store_true", help="also fill the machine's memory, and sample"
    )
    args, recording = parser.parse_args(), play("ms_pacman")
    print_machine()
    for size in args.sizes:
        with scratch() as folder:
            beside_peers(folder, recording, size)
            if size == min(args.sizes):
                scans(folder, "mmreplay auto, 256")
                scans(folder, "mmreplay raw, 256")
    if args.short_of_memory:
        with scratch() as folder:
            short_of_memory(folder, recording, 1_000_000)


if __name__ == "__main__":
    main()
