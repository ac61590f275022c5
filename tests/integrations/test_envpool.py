"""RecordVector on EnvPool.

EnvPool takes 750 MB, so it is tested only where it is installed. A small pool with the behaviour
of its version 1.2.5 goes through the same tests everywhere.
"""

from types import SimpleNamespace
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import mmreplay
from mmreplay.integrations.gymnasium import Record, RecordVector

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")
COUNT = 4
LIMIT = 5


class SmallPool(gymnasium.vector.VectorEnv, gymnasium.Env):
    """A result has rows only for those that were asked and have finished, named by `env_id`."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, name, num_envs, batch_size, max_episode_steps):
        self._envs = [gymnasium.make(name, max_episode_steps) for _ in range(num_envs)]
        self._elapsed = np.zeros(num_envs, np.int32)
        self._is_done = np.ones(num_envs, bool)
        self._finished = []
        self._batch_size = batch_size
        self.num_envs = num_envs
        self.all_env_ids = np.arange(num_envs, dtype=np.int32)
        self.spec = SimpleNamespace()
        self.single_observation_space = self._envs[0].observation_space
        self.single_action_space = self._envs[0].action_space

    def reset(self, env_id=None, *, seed=None, options=None):
        if options:
            env_id = np.flatnonzero(options["reset_mask"])
        self._reset(self.all_env_ids if env_id is None else env_id)
        return self.recv()[::4]

    def async_reset(self):
        self._reset(self.all_env_ids)

    def _reset(self, env_id):
        self._is_done[env_id] = True
        self.send(env_id, env_id)

    def send(self, actions, env_id=None):
        for i, action in zip(self.all_env_ids if env_id is None else env_id, actions, strict=True):
            env = self._envs[i]
            step = (env.reset()[0], 0, False, False) if self._is_done[i] else env.step(action)[:4]
            self._elapsed[i] = 0 if self._is_done[i] else self._elapsed[i] + 1
            self._is_done[i] = step[2] or step[3]
            self._finished.append((*step, i, self._elapsed[i]))

    def recv(self):
        *step, env_id, elapsed = map(
            np.array, zip(*self._finished[: self._batch_size], strict=True)
        )
        del self._finished[: self._batch_size]
        return *step, {"env_id": env_id, "elapsed_step": elapsed}

    def step(self, actions, env_id=None):
        self.send(actions, env_id)
        return self.recv()

    def __repr__(self):
        return "SmallPool()"


@pytest.fixture(params=["small", "real"])
def make_pool(request):
    make = SmallPool
    if request.param == "real":
        reason = "EnvPool takes 750 MB, so CI leaves it out; `pip install envpool` to run this"
        make = pytest.importorskip("envpool", reason=reason).make_gymnasium
    return lambda batch_size=COUNT: make(
        "CartPole-v1", num_envs=COUNT, batch_size=batch_size, max_episode_steps=LIMIT
    )


class Agent:
    """Keeps its own account of the real steps, which it knows by their count in the episode."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.obs = {}
        self.actions = {}
        self.steps = []

    def act(self, env_id):
        actions = self.rng.integers(2, size=len(env_id))
        self.actions.update(zip(env_id.tolist(), actions.tolist(), strict=True))
        return actions

    def see(self, result):
        obs, info = result[0].tolist(), result[-1]
        for i, seen, elapsed in zip(
            info["env_id"].tolist(), obs, info["elapsed_step"], strict=True
        ):
            if elapsed:
                self.steps.append((i, self.obs[i], self.actions[i], seen, elapsed))
            self.obs[i] = seen
        return info["env_id"]

    def check(self, replay):
        batch = replay.get(replay.ids)
        elapsed = batch.extras["elapsed_step"]
        columns = batch.streams, batch.obs, batch.action, batch.next_obs, elapsed
        stored = zip(*(column.tolist() for column in columns), strict=True)
        assert sorted(stored) == sorted(self.steps)
        assert (replay.column("is_first") == (elapsed == 1)).all()
        assert (batch.truncated == (elapsed == LIMIT)).all()
        assert batch.truncated.any()


def test_whole_and_partial_steps_and_resets(new, make_pool):
    agent = Agent()
    envs = RecordVector(make_pool(), new(), info_keys="elapsed_step")
    agent.see(envs.reset())
    for turn in range(120):
        some = agent.rng.permutation(COUNT)[: agent.rng.integers(1, COUNT + 1)]
        if turn % 13 == 0:
            agent.see(envs.reset(options={"reset_mask": np.isin(range(COUNT), some)}))
        elif turn % 17 == 0:
            agent.see(envs.reset(some))
        elif turn % 2:
            agent.see(envs.step(agent.act(some), some))
        else:
            agent.see(envs.step(agent.act(np.arange(COUNT))))
    agent.check(envs.replay)
    assert envs.replay.metadata.keys() == {"observation_space", "action_space"}
    envs.close()


@pytest.mark.parametrize("start", ["async_reset", "reset"])
def test_a_pool_that_answers_with_the_first_to_finish(new, make_pool, start):
    agent = Agent()
    envs = RecordVector(make_pool(batch_size=3), new(), info_keys="elapsed_step")
    result = getattr(envs, start)() or envs.recv()
    for _ in range(60):
        env_id = agent.see(result)
        envs.send(agent.act(env_id), env_id)
        result = envs.recv()
    agent.see(result)
    agent.check(envs.replay)


def test_mistakes_are_named(new, make_pool):
    envs = RecordVector(make_pool(), new())
    with pytest.raises(mmreplay.Error, match="RecordVector"):
        Record(envs.env, envs.replay)
    envs.reset()
    with pytest.raises(mmreplay.Error, match="second argument"):
        envs.step({"action": np.zeros(1, np.int32), "env_id": np.zeros(1, np.int32)})
