"""Inserts and samples per second on a local Ray, beside RLlib: python -m tools.bench.shards"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import ray
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.replay_buffers import PrioritizedReplayBuffer

import mmreplay
from mmreplay.integrations.ray import ShardedReplay
from mmreplay.integrations.ray._cluster import connect
from tools.bench.atari_play import Play, fill_streams, play
from tools.bench.measure import print_machine, print_table, scratch, seconds

STREAMS, CAPACITY, BATCH = 16, 16_000, 512
BATCHES, PREFETCH = 48, 3
FRAGMENT_STEPS = 4  # of all streams: about the 50 transitions that RLlib's Ape-X sends at once


class Ours:
    def __init__(self, shards: int, folder: Path, prefetch: int = 0) -> None:
        self.replay = ShardedReplay(
            folder, shards, capacity=CAPACITY, sampler=mmreplay.Prioritized(), prefetch=prefetch
        )
        self.close = self.replay.close

    def insert(self, steps: list[tuple]) -> None:
        for step in steps:
            self.replay.add_batch(*step)
        self.replay.commit()

    def learn(self, batches: int) -> None:
        with mmreplay.Prefetch(partial(self.replay.sample, BATCH)) as coming:
            for batch in itertools.islice(coming, batches):
                self.replay.update_priorities(batch.ids, batch.reward + 1)


class RLlib:
    """Replay actors as in its Ape-X: each batch comes from one, and every one is kept busy."""

    def __init__(self, shards: int, folder: Path) -> None:
        kind = ray.remote(num_cpus=0)(PrioritizedReplayBuffer)
        self.actors = [kind.remote(CAPACITY // shards, alpha=0.6) for _ in range(shards)]

    def insert(self, steps: list[tuple]) -> None:
        keys, sent = ("obs", "actions", "rewards", "new_obs", "terminateds"), []
        for at, actor in zip(range(0, len(steps), FRAGMENT_STEPS), itertools.cycle(self.actors)):
            columns = map(np.concatenate, zip(*steps[at : at + FRAGMENT_STEPS], strict=True))
            sent.append(actor.add.remote(SampleBatch(dict(zip(keys, columns, strict=True)))))
            if len(sent) > 8 * len(self.actors):
                ray.get(sent.pop(0))
        ray.get(sent)

    def learn(self, batches: int) -> None:
        coming = [(actor, actor.sample.remote(BATCH, beta=0.4)) for actor in self.actors * 2]
        for left in range(batches, 0, -1):
            actor, reference = coming.pop(0)
            if left > len(coming) + 1:
                coming.append((actor, actor.sample.remote(BATCH, beta=0.4)))
            batch = ray.get(reference)
            actor.update_priorities.remote(batch["batch_indexes"], batch["rewards"] + 1)

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)


def rate(call: Callable[[], None], count: int) -> float:
    call()
    return count / statistics.median(seconds(call) for _ in range(3))


def shard_costs(ours: Ours, steps: list[tuple]) -> None:
    process = psutil.Process(ours.replay.stats()["shards"][0]["pid"])
    for name, call, count in (
        ("insert", partial(ours.insert, steps), len(steps) * STREAMS),
        ("sample", partial(ours.learn, BATCHES), BATCHES * BATCH),
    ):
        before = sum(process.cpu_times()[:2])
        call()
        spent = (sum(process.cpu_times()[:2]) - before) / count
        print(f"One shard spends {spent * 1e6:.0f} µs of processor time on each {name}.")
    memory = process.memory_info()
    print(f"It has {(memory.rss - memory.shared) / 1e6:.0f} MB of anonymous memory.\n")


def freshness(folder: Path, recording: Play) -> None:
    """With no Ray: from an `add` until a draw of the folder's mix can see it."""
    pool = mmreplay.mix(folder)
    for interval in (5.0, 0.25):
        with mmreplay.open(folder / str(interval), commit_every=interval) as actor:
            known, delays, added = len(pool), [], []
            for step in itertools.islice(recording.steps(), 8000):
                actor.add(*step)
                added.append(time.monotonic())
                delays += [added[-1] - at for at in added[len(delays) : len(pool) - known]]
                time.sleep(0.001)
        pool.refresh()
        print(f"commit_every={interval}: {np.mean(delays):.2f} s, {max(delays):.2f} at most")


def main() -> None:
    print_machine()
    recording, rows = play("ms_pacman"), []
    steps = [tuple(map(np.copy, step)) for step in fill_streams([recording], STREAMS, 500)]
    with scratch() as folder:
        freshness(folder, recording)
    connect()
    for shards in (1, 2, 4):
        rates = []
        for kind in (RLlib, Ours, partial(Ours, prefetch=PREFETCH)):
            with scratch() as folder:
                contender = kind(shards, folder)
                inserts = rate(partial(contender.insert, steps), len(steps) * STREAMS)
                rates.append((inserts, rate(partial(contender.learn, BATCHES), BATCHES * BATCH)))
                if kind is Ours and shards == 1:
                    shard_costs(contender, steps)
                contender.close()
        (theirs, own, _), (their_draws, *draws) = zip(*rates, strict=True)
        ahead = (value for found in draws for value in (found, found / their_draws))
        rows.append([shards, theirs, own, own / theirs, their_draws, *ahead])
    inserting = "RLlib, inserts/s", "mmreplay", "ratio"
    sampling = "RLlib, samples/s", "mmreplay", "ratio", f"prefetch={PREFETCH}", "ratio"
    print_table(["shards", *inserting, *sampling], rows)


if __name__ == "__main__":
    main()
