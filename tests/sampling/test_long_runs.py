"""Going far along a run skips most of its rows, and finds what a walk would."""

import copy
import dataclasses
from collections import defaultdict

import numpy as np
import pytest

from tests.support import add_episode


@pytest.mark.parametrize("streams", [1, 3, 300])
@pytest.mark.parametrize("is_regular", [False, True])
def test_offsets_and_remaining_steps(new, maps, streams, is_regular):
    rng, replay = np.random.default_rng(streams), new(capacity=20_000)
    runs, open_runs = [], defaultdict(list)
    for i in range(30_000):
        stream = i % streams if is_regular else int(streams * rng.random() ** 4)
        run = open_runs[stream]
        runs += [] if run else [run]
        ends = rng.random() < 0.0003
        replay.add(len(run), 0, 0.0, len(run) + 1, ends and i % 2 == 0, stream=stream)
        run.append(i)
        if ends:
            del open_runs[stream]
        if i == 25_000:
            replay.commit()
    held = [[i for i in run if i >= 10_000] for run in runs]
    places = {i: (run, at) for run in held for at, i in enumerate(run)}
    ids = rng.integers(10_000, 30_000, 1500)
    steps = (rng.normal(size=1500) * 10 ** rng.uniform(1, 4, 1500)).astype(int)
    found = [places[i] for i in ids.tolist()]
    assert replay.remaining(ids).tolist() == [len(run) - 1 - at for run, at in found]
    assert replay.offset(ids, steps).tolist() == [
        run[at + k] if 0 <= at + k < len(run) else -1
        for (run, at), k in zip(found, steps.tolist(), strict=True)
    ]
    assert replay.offset(ids, [-at for _, at in found]).tolist() == [run[0] for run, _ in found]

    pin = replay._table.pin()
    for stream in range(streams):
        replay.add(len(open_runs[stream]), 0, 0.0, 0, False, stream=stream)
    assert pin.log.reach(ids, 10**9, sequence=True)[1].tolist() == [run[-1] for run, _ in found]
    assert pin.log.behind(ids).tolist() == [at for _, at in found]


def test_each_of_many_episodes_is_a_dataclass_of_its_own(new):
    replay = new()
    for length in range(600):
        add_episode(replay, range(2 + length % 3), "T")
    episodes = replay.episodes()
    assert [len(episode) for episode in episodes] == [1 + k % 3 for k in range(600)]
    twin = dataclasses.replace(episodes[301], total_reward=7.0)
    copied = copy.copy(episodes[301])
    episodes[301].ending = None
    assert (twin.first_id, twin.total_reward, episodes[301].total_reward) == (601, 7.0, 0.0)
    assert (twin.ending, copied.ending, episodes[302].ending) == ("terminated",) * 3
    assert twin.get().ids.tolist() == [601, 602]
