"""A real vector environment, compared byte for byte."""

import numpy as np
import pytest

from tests.support import assert_same, disk_use, stack

vector_env = pytest.importorskip("ale_py.vector_env")


@pytest.mark.parametrize("channel_last", [False, True])
def test_breakout_comes_back_exactly_after_wrapping_and_reopening(new, path, channel_last):
    def view(obs):
        return np.moveaxis(obs, 1, -1) if channel_last else obs

    envs, rng = vector_env.AtariVectorEnv("breakout", 4), np.random.default_rng(0)
    replay, rows = new(capacity=1500), []
    obs, real = view(envs.reset(seed=0)[0]), np.ones(4, bool)
    for step in range(500):
        action = rng.integers(4, size=4)
        after, reward, terminated, truncated, _ = envs.step(action)
        fields = obs, action, reward.astype(np.float32), view(after), terminated, truncated
        replay.add_batch(*fields, mask=real)
        rows += [(*(field[i].copy() for field in fields), i) for i in np.flatnonzero(real)]
        obs, real = view(after), ~(terminated | truncated)
        if step == 300:
            replay.close()
            replay = new()
    replay.close()

    reader = new("r")
    batch = reader.get(reader.ids)
    got = batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.truncated
    assert_same((*got, batch.streams), stack(rows[-1500:]))
    assert batch.terminated.sum() >= 4
    assert disk_use(path) < 1500 * 84 * 84 / 20
