"""How long a draw blocks a learner, between the steps of a network: python -m tools.bench.loop

The step empties the caches and lets the decoding threads sleep, as it does in training.
"""

import argparse
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from queue import SimpleQueue
from statistics import geometric_mean
from typing import Any

import numpy as np

import mmreplay
from tools.bench import peers
from tools.bench.atari_play import GAMES, Play, play
from tools.bench.learner import Draw, Times, learner_step, loop_times, one_ahead
from tools.bench.measure import print_machine, print_table, scratch
from tools.bench.small_peers import SMALL_LIBRARIES

BUSY_GAMES = ["bank_heist", "krull"]
COUNTS = 32, 512
ADDS_IN_A_STEP = 4
LIBRARIES = {
    "Stable-Baselines3, memory mode": peers.StableBaselinesLean,
    "cpprb, whole stacks": peers.Cpprb,
    **SMALL_LIBRARIES,
}

Step = Callable[[], None]
Figures = dict[str, float]
Tables = defaultdict[str, defaultdict[str, list[Figures]]]  # by title and row; one for each game


@contextmanager
def prefetched(draw: Draw) -> Iterator[Draw]:
    """A thread keeps two batches ready. These queues are the lightest that Python has."""
    wishes: SimpleQueue[bool] = SimpleQueue()
    batches: SimpleQueue[Any] = SimpleQueue()

    def work() -> None:
        while wishes.get():
            batches.put(draw())

    def take() -> Any:
        batch = batches.get()
        wishes.put(True)
        return batch

    wishes.put(True)
    wishes.put(True)
    threading.Thread(target=work).start()
    try:
        yield take
    finally:
        wishes.put(False)


def filled(kind: Callable[..., peers.Buffer], recording: Play, rows: int, folder: Path) -> Any:
    obs, action, *_ = next(recording.steps())
    buffer = kind(rows, obs, action, folder)
    for transition in islice(cycle(recording.steps()), rows):
        buffer.add(*transition)
    buffer.finish()
    return buffer


def fastest_libraries(recording: Play, folder: Path, step: Step, tables: Tables) -> dict[int, Draw]:
    """The libraries hold the recording only once, which can only help them."""
    kinds = {"mmreplay": peers.Ours, **LIBRARIES}
    buffers = {
        name: filled(kind, recording, len(recording), folder / "once")
        for name, kind in kinds.items()
    }
    ours = buffers["mmreplay"].replay
    samplers = {name: buffer.sample for name, buffer in buffers.items()}
    samplers["mmreplay"] = partial(ours.sample, overlap=True)
    rows = {
        name: {"bytes per transition": b.size() / len(recording)} for name, b in buffers.items()
    }
    fastest = {}
    for count in COUNTS:
        draws = {name: partial(sample, count) for name, sample in samplers.items()}
        times = loop_times(draws, step, rounds=1)
        for name, found in times.items():
            rows[name][f"sample({count}), µs"] = found.blocked
        fastest[count] = draws[min(LIBRARIES, key=times.__getitem__)]
    for name, row in rows.items():
        tables["libraries"][name].append(row)
    ours.close()
    return fastest


def transition_figures(times: dict[str, Times]) -> Figures:
    blocked = {name: found.blocked for name, found in times.items()}
    return {
        "plain, µs": blocked["plain"],
        "overlap, µs": blocked["overlap"],
        "ring / overlap": blocked["ring"] / blocked["overlap"],
        "library / overlap": blocked["library"] / blocked["overlap"],
        "async, µs": blocked["async"],
        "ring / async": blocked["ring"] / blocked["async"],
        "prefetched / async": blocked["prefetched"] / blocked["async"],
        "the same, with the step": times["prefetched"].whole / times["async"].whole,
    }


def race_transitions(
    replay: mmreplay.Replay, ring: peers.Buffer, library: Draw, count: int, step: Step
) -> Figures:
    with prefetched(partial(ring.sample, count)) as take:
        draws = {
            "plain": partial(replay.sample, count),
            "overlap": partial(replay.sample, count, overlap=True),
            "async": one_ahead(partial(replay.sample_async, count, overlap=True)),
            "ring": partial(ring.sample, count),
            "prefetched": take,
            "library": library,
        }
        return transition_figures(loop_times(draws, step, rounds=5))


def race_sequences(replay: mmreplay.Replay, step: Step) -> Figures:
    draws = {
        "plain": partial(replay.sample_sequences, 16, 64),
        "overlap": partial(replay.sample_sequences, 16, 64, overlap=True),
        "async": one_ahead(partial(replay.sample_sequences_async, 16, 64, overlap=True)),
    }
    times = loop_times(draws, step, rounds=3)
    ratio = times["plain"].blocked / times["overlap"].blocked
    return {f"{name}, µs": t.blocked for name, t in times.items()} | {"plain / overlap": ratio}


def with_adds(step: Step, replay: mmreplay.Replay, recording: Play) -> Step:
    """The store goes on being written, whichever buffer is drawn from."""
    transitions = cycle(recording.steps())

    def add_and_step() -> None:
        for transition in islice(transitions, ADDS_IN_A_STEP):
            replay.add(*transition)
        step()

    return add_and_step


def measure(game: str, sizes: list[int], step: Step, tables: Tables) -> None:
    recording = play(game)
    with scratch() as folder:
        libraries = fastest_libraries(recording, folder, step, tables)
        for rows in sizes:
            ring = filled(peers.FiveFrameRing, recording, rows, folder)
            with filled(peers.Ours, recording, rows, folder / str(rows)).replay as replay:
                for batch in replay.epochs(512, shuffle=False):  # As in a run that has gone on.
                    assert np.shape(batch.obs)[1:] == (4, 84, 84)
                whole_step = with_adds(step, replay, recording)
                for count, library in libraries.items():
                    found = race_transitions(replay, ring, library, count, whole_step)
                    tables[f"sample({count}) of {rows:,}"][game].append(found)
                found = race_sequences(replay, whole_step)
                tables[f"16 x 64 of {rows:,}"][game].append(found)
            del ring


def means(rows: list[Figures]) -> Figures:
    return {key: geometric_mean(row[key] for row in rows) for key in rows[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("games", nargs="*", default=GAMES + BUSY_GAMES)
    parser.add_argument("--sizes", nargs="+", type=int, default=[100_000, 1_000_000])
    args = parser.parse_args()
    print_machine()
    step = learner_step()
    tables: Tables = defaultdict(lambda: defaultdict(list))
    for game in args.games:
        measure(game, args.sizes, step, tables)
    for title, table in tables.items():
        rows = {name: means(found) for name, found in table.items()}
        mean = means(list(rows.values()))
        if title != "libraries":
            rows["geometric mean"] = mean
        print_table([title, *mean], ([name, *row.values()] for name, row in rows.items()))


if __name__ == "__main__":
    main()
