"""What the recorders tell a store about an environment: its spaces and its spec."""

import copy
import warnings

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces, wrappers
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import mmreplay
from mmreplay.integrations.gymnasium import Record, RecordVector

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def pendulum(**options):
    return gymnasium.make("Pendulum-v1", **options)


def rescaled():
    return wrappers.RescaleAction(pendulum(), -1.0, 1.0)


def record(env, replay, steps=3):
    is_vector = isinstance(env, gymnasium.vector.VectorEnv)
    env = (RecordVector if is_vector else Record)(env, replay)
    env.reset(seed=0)
    for _ in range(steps):
        env.step(env.action_space.sample())
    env.close()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_recorder_passes_the_checker_and_its_spec_makes_no_second_one(new):
    inner = wrappers.TimeAwareObservation(gymnasium.make("CartPole-v1"))
    recorder = Record(inner, new())
    check_env(recorder, skip_render_check=True)
    added = recorder.replay.added
    outer = wrappers.RecordEpisodeStatistics(recorder)
    for spec in recorder.spec, copy.deepcopy(outer.spec), EnvSpec.from_json(outer.spec.to_json()):
        env = gymnasium.make(spec)
        env.reset(seed=0)
        assert env.step(0)[0][-1] == 1
    assert recorder.replay.added == added > 0
    assert recorder.spec == inner.spec


@pytest.mark.parametrize("make", [pendulum, lambda: gymnasium.make_vec("Pendulum-v1", 2)])
def test_actions_on_another_scale_are_refused(new, make):
    replay = new()
    record(rescaled(), replay)
    before = copy.deepcopy(replay.metadata)
    with pytest.raises(mmreplay.Error, match=r"low=-1\.0.*low=-2\.0.*RescaleAction"):
        record(make(), replay)
    assert (len(replay), replay.metadata) == (3, before)
    replay.clear()
    record(make(), replay)
    assert replay.metadata["action_space"]["high"] == 2


def test_a_store_of_stable_baselines3_takes_only_scaled_actions(new, path):
    pytest.importorskip("stable_baselines3")
    from mmreplay.integrations.sb3 import ReplayBuffer

    env = pendulum()
    buffer = ReplayBuffer(100, env.observation_space, env.action_space, path=path)
    buffer.add(np.zeros((1, 3), np.float32), np.zeros((1, 3), np.float32), [[1.0]], [0], [0], [{}])
    buffer.close()
    replay = new()
    with pytest.raises(mmreplay.Error, match="another scale"):
        Record(env, replay)
    record(rescaled(), replay, 50)
    assert len(replay) == 51
    assert np.abs(replay.column("action")).max() <= 1


@pytest.mark.parametrize("order", [1, -1])
def test_two_scales_are_refused_although_both_recorders_began_on_an_empty_store(new, order):
    replay = new()
    first, second = [Record(pendulum(), replay), Record(rescaled(), replay, stream=1)][::order]
    first.reset()
    second.reset()
    first.step(first.action_space.sample())
    with pytest.raises(mmreplay.Error, match="another scale"):
        second.step(second.action_space.sample())
    assert len(replay) == 1
    assert replay.metadata["action_space"]["high"] == first.action_space.high
    assert replay.metadata["env_spec"] == first.spec.to_json()


class Arm(gymnasium.Env):
    observation_space = spaces.Discrete(1)

    def __init__(self, reach, dtype=np.float32):
        joints = spaces.Box(-np.array(reach, dtype), np.array(reach, dtype), dtype=dtype)
        self.action_space = spaces.Dict(arm=spaces.Tuple([spaces.Discrete(2), joints]))

    def reset(self, **_):
        return 0, {}

    def step(self, action):
        return 0, 0.0, False, False, {}


def test_bounds_are_compared_inside_nested_spaces_whatever_their_dtype(new):
    replay = new()
    record(Arm([0.1, np.inf], np.float64), replay)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        Record(Arm([0.1, np.finfo(np.float32).max]), replay)
    with pytest.raises(mmreplay.Error, match=r"action_space\.arm\.1 was"):
        Record(Arm([0.2, np.inf]), replay)
    del replay.metadata["action_space"]
    record(Arm([0.2, np.inf]), replay)
    assert len(replay) == 6


def test_observations_of_another_space_warn_and_the_stored_space_stays(new):
    replay = new()
    record(pendulum(), replay)
    with pytest.warns(RuntimeWarning) as caught:
        record(wrappers.NormalizeObservation(pendulum()), replay)
    assert "observation_space was Box(low=[-1.0, -1.0, -8.0]" in str(caught[0].message)
    assert replay.metadata["observation_space"]["high"] == [1, 1, 8]
    assert "env_spec" not in replay.metadata


def heavy():
    return wrappers.ClipReward(pendulum(g=20.0, max_episode_steps=3), -1.0, 0.0)


def vector(name, mode, **options):
    return gymnasium.make_vec(name, 2, mode, max_episode_steps=3, **options)


@pytest.mark.parametrize(
    "make",
    [
        heavy,
        lambda: gymnasium.make(EnvSpec("Swing-v0", PendulumEnv, max_episode_steps=3)),
        lambda: wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([heavy] * 2)),
        lambda: vector("Pendulum-v1", "sync", g=20.0, wrappers=[wrappers.TimeAwareObservation]),
        lambda: vector("Pendulum-v1", "async", g=20.0),
        lambda: vector("CartPole-v1", "vector_entry_point", sutton_barto_reward=True),
    ],
    ids=["wrapped", "registered class", "sync", "make_vec", "async", "native"],
)
def test_the_stored_spec_plays_what_was_recorded(new, make):
    replay = new()
    record(make(), replay)
    batch = replay.get(np.flatnonzero(replay.column("streams") == 0))
    env = gymnasium.make(EnvSpec.from_json(replay.metadata["env_spec"]))
    env.reset(seed=0)
    if env.spec.name == "CartPole":  # its native vector draws the first states in another order
        env.unwrapped.state = batch.obs[0].astype(float)
    obs, rewards, _, truncations, _ = zip(*map(env.step, batch.action), strict=True)
    np.testing.assert_allclose(obs, batch.next_obs, atol=1e-6)
    np.testing.assert_allclose(rewards, batch.reward, atol=1e-6)
    assert list(truncations) == batch.truncated.tolist() == [False, False, True]


class Unlisted(gymnasium.Wrapper):
    """Does not note its arguments."""


class Careless(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Promises to note them, and does not."""


def with_a_function():
    return wrappers.TransformReward(pendulum(), lambda reward: -reward)


@pytest.mark.parametrize(
    "make",
    [
        PendulumEnv,
        with_a_function,
        lambda: Unlisted(pendulum()),
        lambda: Careless(pendulum()),
        lambda: wrappers.ReshapeObservation(pendulum(), (3, 1)),
        lambda: wrappers.TimeLimit(wrappers.MaxAndSkipObservation(pendulum()), 10),
        lambda: wrappers.TimeLimit(pendulum(), 1000),
        lambda: SyncVectorEnv([pendulum, lambda: pendulum(g=1.0)]),
        lambda: AsyncVectorEnv([with_a_function]),
        lambda: vector("Pendulum-v1", "async", wrappers=[wrappers.TimeAwareObservation]),
        lambda: wrappers.vector.NormalizeReward(SyncVectorEnv([pendulum])),
        lambda: gymnasium.make_vec("ALE/Pong-v5"),
        lambda: AtariVectorEnv("pong", 1),
    ],
)
def test_a_spec_that_would_build_something_else_is_left_out(new, make):
    replay = new()
    Record(pendulum(), replay)
    record(make(), replay)
    assert len(replay) >= 3
    assert "env_spec" not in replay.metadata


def test_a_store_has_a_spec_only_while_it_fits_every_row(new):
    replay = new()
    record(pendulum(), replay)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        record(pendulum(render_mode="rgb_array", disable_env_checker=True), replay)
        record(gymnasium.make_vec("Pendulum-v1", 2), replay)
    assert replay.metadata["env_spec"] == pendulum().spec.to_json()
    with pytest.warns(RuntimeWarning, match="env_spec"):
        record(pendulum(g=1.0), replay)
    record(pendulum(), replay)
    assert "env_spec" not in replay.metadata


def test_what_is_not_a_store_is_named(new, path):
    mix = mmreplay.mix([new()])
    with pytest.raises(mmreplay.Error, match="a mix can only be sampled"):
        Record(pendulum(), mix)
    with pytest.raises(mmreplay.Error, match="a mix can only be sampled"):
        RecordVector(SyncVectorEnv([pendulum]), mix)
    with pytest.raises(mmreplay.Error, match=r"a store from mmreplay\.open"):
        Record(pendulum(), path)
