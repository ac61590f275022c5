"""The codecs on frames other than random Atari play: python -m tools.bench.contents"""

from functools import partial

import numcodecs
import numpy as np

import mmreplay
from tools.bench.footage import SOURCES, footage
from tools.bench.measure import folder_bytes, print_machine, print_table, race, scratch, seconds


def fill(replay: mmreplay.Replay, frames: np.ndarray) -> None:
    for t in range(len(frames) - 1):
        replay.add(frames[t], 0, 0.0, frames[t + 1], False)
    replay.commit()


def measure(frames: np.ndarray) -> list[float]:
    with scratch() as folder:
        stores = {codec: mmreplay.open(folder / codec, codec=codec) for codec in ("auto", "zstd")}
        adds = [seconds(partial(fill, r, frames)) / len(frames) * 1e6 for r in stores.values()]
        ratios = [frames.nbytes / folder_bytes(folder / codec) for codec in stores]
        samples = race({codec: partial(r.sample, 32) for codec, r in stores.items()}, 10)
        for replay in stores.values():
            replay.close()
    for codec in (numcodecs.Zstd(1), numcodecs.LZ4()):
        ratios.append(frames.nbytes / sum(len(codec.encode(frame)) for frame in frames))
    return [*ratios, *adds, *(time * 1e6 for time in samples.values())]


def main() -> None:
    print_machine()
    head = ["frames", "count", "auto", "zstd", "zstd alone", "LZ4 alone"]
    head += ["add, µs", "with zstd", "sample(32), µs", "with zstd"]
    print_table(head, ([name, len(footage(name)), *measure(footage(name))] for name in SOURCES))


if __name__ == "__main__":
    main()
