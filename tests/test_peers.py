"""Agreement with the real neighbouring libraries, where they compute the same thing."""

import numpy as np
import pytest

import mmreplay


@pytest.mark.parametrize("n_step", [1, 3, 5])
def test_n_step_agrees_with_stable_baselines(new, n_step):
    buffers = pytest.importorskip("stable_baselines3.common.buffers")
    spaces = pytest.importorskip("gymnasium").spaces
    envs, rows, rng = 3, 40, np.random.default_rng(0)
    space = spaces.Box(-np.inf, np.inf, (1,))
    theirs = buffers.NStepReplayBuffer(
        envs * rows, space, spaces.Discrete(1000), "cpu", envs, n_steps=n_step, gamma=0.9
    )
    ours, obs = new(capacity=envs * rows), rng.random((envs, 1), np.float32)
    for t in range(100):
        ids = np.arange(envs) + envs * t  # stored as the action, to match their rows with ours
        after, reward = rng.random((envs, 1), np.float32), rng.normal(size=envs)
        ending = rng.integers(12, size=envs)
        infos = [{"TimeLimit.truncated": e == 1} for e in ending]
        theirs.add(obs, after, ids, reward, ending < 2, infos)
        ours.add_batch(obs, ids, reward, after, ending == 0, ending == 1)
        obs = np.where(ending[:, None] < 2, rng.random((envs, 1), np.float32), after)

    np.random.seed(0)  # noqa: NPY002
    expected = theirs.sample(3000)
    batch = ours.get(expected.actions[:, 0], n_step=n_step, gamma=0.9)
    assert set(batch.ids.tolist()) == set(ours.ids)
    assert (batch.obs == expected.observations.numpy()).all()
    assert (batch.next_obs == expected.next_observations.numpy()).all()
    np.testing.assert_allclose(batch.reward, expected.rewards[:, 0], atol=1e-5)
    discounts = (1 - expected.dones) * expected.discounts
    np.testing.assert_allclose(batch.discount, discounts[:, 0], atol=1e-6)


@pytest.mark.parametrize(("alpha", "beta"), [(0.6, 0.4), (1.0, 1.0)])
def test_weights_agree_with_cpprb(new, alpha, beta):
    cpprb = pytest.importorskip("cpprb")
    theirs = cpprb.PrioritizedReplayBuffer(64, {"id": {"dtype": np.int64}}, alpha=alpha, eps=1e-4)
    ours = new(capacity=64, sampler=mmreplay.Prioritized(alpha, 1e-4))
    rng = np.random.default_rng(0)
    for i in range(150):
        theirs.add(id=i)
        ours.add(i, 0, 0, i + 1, False)
        changed, priority = rng.integers(ours.ids.start, i + 1, size=1), rng.exponential(size=1)
        theirs.update_priorities(changed % 64, priority)
        ours.update_priorities(changed, priority)
    expected, batch = theirs.sample(2000, beta=beta), ours.sample(64, replace=False, beta=beta)
    weights = dict(zip(batch.ids.tolist(), batch.weights, strict=True))
    np.testing.assert_allclose(
        [weights[i] for i in expected["id"][:, 0]], expected["weights"], rtol=1e-4
    )
