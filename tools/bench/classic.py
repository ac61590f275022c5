"""Each classic class beside its in-memory model: python -m tools.bench.classic"""

import argparse
import gc
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from mmreplay import classic
from tools.bench import classic_models as models
from tools.bench.atari_play import play
from tools.bench.measure import folder_bytes, print_machine, print_table, race, scratch, seconds

Case = tuple[Any, Any, tuple[Any, ...], str, list[tuple[Any, ...]], Callable[[Any], Any]]


def cases(game: str, n: int) -> Iterator[Case]:
    """Our class, its model, their arguments, the adding method, its calls, and how to sample."""
    rng, steps = np.random.default_rng(0), list(play(game).steps())[:n]
    screens = [(obs[-1], a, r, after[-1], end) for obs, a, r, after, end in steps]
    sample = lambda buffer: buffer.sample(32)  # noqa: E731
    yield (
        classic.masked.ReplayMemory,
        models.Masked,
        ((84, 84), "uint8", n, 4),
        "append",
        screens,
        sample,
    )

    last = partial(np.stack, axis=-1)
    stacks = [
        (last(obs)[None], [a], [r], last(after)[None], [end]) for obs, a, r, after, end in steps
    ]
    windowed, arguments = classic.windowed, (n, 4, (84, 84))
    yield windowed.ReplayMemory, models.Windowed, arguments, "append", stacks, sample
    yield windowed.PriorityExperienceReplay, models.Prioritized, arguments, "append", stacks, sample

    obs, actions = rng.normal(size=(n + 1, 17)), rng.normal(size=(n, 6))
    rows = [([obs[i], actions[i], 0.5, obs[i + 1], i % 1000 == 999],) for i in range(n)]
    yield classic.fifo.Memory, models.Fifo, (n, 6, 17), "add", rows, lambda b: b.select_sample(32)

    args = SimpleNamespace(replay_size=n, word_dim=50, num_words=100, batch_size=32, priority=False)
    args.positive_rate, args.load_replay, rows = 0.9, False, []
    for i in range(n):  # one text for each episode, and one tag changed by each step
        state = (
            rng.normal(size=(100, 52)).astype(np.float16) if i % 100 == 0 else rows[-1][2].copy()
        )
        state[i % 100, -1] = 1
        rows.append((i % 2, 1.0, state, i % 100 == 99))
    yield (
        classic.text.ReplayMemory,
        models.Text,
        (args, "act"),
        "add",
        rows,
        lambda b: b.getMinibatch(),
    )

    rows = [(obs[i], obs[i + 1], actions[i], 0.1, 0.2, 0.3, 0.4, 0.5, 0.0) for i in range(n)]
    yield classic.rollout.ReplayBuffer, models.Rollout, (n, 17, 6), "add_entry", rows, sample


def measure(case: Case, folder: Path) -> list[Any]:
    kind, model_kind, arguments, method, calls, sample = case

    def fill(buffer: Any) -> Any:
        add = getattr(buffer, method)
        for call in calls:
            add(*call)
        return buffer

    tracemalloc.start()
    model = fill(model_kind(*arguments))
    memory = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    del model
    gc.collect()

    model = model_kind(*arguments)
    with kind(*arguments, path=folder) as ours:
        adds = seconds(lambda: fill(ours).replay.commit()), seconds(partial(fill, model))
        samples = race({"ours": partial(sample, ours), "model": partial(sample, model)}, 200)
    name = f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"
    times = [*(t * 1e6 for t in samples.values()), *(t / len(calls) * 1e6 for t in adds)]
    return [name, memory / folder_bytes(folder), samples["model"] / samples["ours"], *times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="ms_pacman")
    parser.add_argument("--steps", type=int, default=20_000)
    args, rows = parser.parse_args(), []
    print_machine()
    for case in cases(args.game, args.steps):
        with scratch() as folder:
            rows.append(measure(case, folder))
    head = [
        "times smaller",
        "times faster to sample",
        "sample(32), µs",
        "model",
        "add, µs",
        "model",
    ]
    print_table(["class", *head], rows)


if __name__ == "__main__":
    main()
