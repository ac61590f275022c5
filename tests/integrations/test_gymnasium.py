"""The recording wrappers, against environments that keep their own account of every real step."""

import gymnasium
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import mmreplay
from mmreplay.integrations.gymnasium import Record, RecordVector
from tests.support import pairs, run

MODES = ["NextStep", "SameStep", "Disabled"]


class Diarist(gymnasium.Env):
    """Ends at random, changes its observation in place, and lists the steps that it really took."""

    action_space = spaces.Discrete(5)
    observation_space = spaces.Dict(n=spaces.Box(0, 1e6, (1,)), flip=spaces.Discrete(2))

    def __init__(self):
        self.obs, self.diary = {"n": np.zeros(1, np.float32), "flip": 0}, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs["n"] += 100
        self.first = True
        return self.obs, {"luck": -1.0}

    def step(self, action):
        before, luck = self.obs["n"].item(), float(self.np_random.integers(16))
        self.obs["n"] += 1
        ends = luck < 2, luck in (1, 2)
        self.diary.append((before, int(action), luck, before + 1, *ends, luck, self.first))
        self.first = False
        return self.obs, luck, *ends, {"luck": luck} | ({"prize": 7} if luck == 0 else {})


def diary(replay, stream):
    b = replay.get(np.array(replay.ids)[replay.column("streams") == stream])
    columns = b.obs["n"][:, 0], b.action, b.reward, b.next_obs["n"][:, 0], b.terminated, b.truncated
    columns += b.extras["luck"], replay.column("is_first", b.ids)
    assert (b.extras["prize"] == np.where(b.reward == 0, 7, -1)).all()
    return list(zip(*(column.tolist() for column in columns), strict=True))


INFO_KEYS = {"luck": 0.0, "prize": -1}


@pytest.mark.parametrize("autoreset", [False, True])
def test_one_environment(new, autoreset):
    replay, inner = new(), Diarist()
    env = gymnasium.wrappers.Autoreset(inner) if autoreset else inner
    env = Record(env, replay, info_keys=INFO_KEYS, stream=3)
    env.reset(seed=0)
    for step in range(200):
        if (any(env.step(step % 5)[2:4]) and not autoreset) or step % 31 == 0:
            env.reset()
    assert diary(replay, 3) == inner.diary
    env.close()
    assert len(new("r")) == len(inner.diary)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["sync", "shared arrays", "async", "list of infos"])
def test_vectors_store_the_real_steps_and_no_others(new, mode, kind):
    make = AsyncVectorEnv if kind == "async" else SyncVectorEnv
    inner = make(
        [lambda: Copying(Diarist())] * 3, copy=kind != "shared arrays", autoreset_mode=mode
    )
    envs = gymnasium.wrappers.vector.DictInfoToList(inner) if kind == "list of infos" else inner
    replay, rng = new(), np.random.default_rng(0)
    envs = RecordVector(envs, replay, info_keys=INFO_KEYS, first_stream=2)
    envs.reset(seed=0)
    for step in range(150):
        _, _, terminated, truncated, _ = envs.step(rng.integers(5, size=3))
        mask = (rng.random(3) < 0.1) | (terminated | truncated) & (mode == "Disabled")
        if step == 70:
            envs.reset()
        elif mask.any():
            envs.reset(options={"reset_mask": mask})
    assert [diary(replay, 2 + i) for i in range(3)] == list(inner.get_attr("diary"))
    envs.close()


class Copying(gymnasium.ObservationWrapper):
    """Gymnasium keeps a final observation by reference."""

    def observation(self, obs):
        return obs | {"n": obs["n"].copy()}


class Bonus(gymnasium.vector.VectorWrapper):
    """Adds an entry to the info of every step."""

    def step(self, actions):
        *rest, info = self.env.step(actions)
        return *rest, info | {"bonus": rest[1] + 0.5}


class Greeting(gymnasium.Wrapper):
    """Has entries in the info of some resets, one of which the steps have as well."""

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return obs, info if options.get("seed") is not None else info | {"prize": 99, "level": 3}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("kind", ["sync", "async", "list of infos"])
def test_the_infos_of_vector_wrappers_are_stored_and_those_of_resets_are_not(new, mode, kind):
    make = AsyncVectorEnv if kind == "async" else SyncVectorEnv
    inner = make([lambda: Greeting(Copying(Diarist()))] * 3, autoreset_mode=mode)
    counter = gymnasium.wrappers.vector.RecordEpisodeStatistics(Bonus(inner), 1000)
    envs = gymnasium.wrappers.vector.DictInfoToList(counter) if kind == "list of infos" else counter
    replay = new()
    keys = INFO_KEYS | {"episode": {"r": -1.0}, "bonus": 0.0, "level": 0}
    envs = RecordVector(envs, replay, info_keys=keys)
    envs.reset(seed=0)
    while len(counter.return_queue) < 24:
        envs.step(np.zeros(3, int))
    batch = replay.get(replay.ids)
    ended = batch.terminated | batch.truncated
    assert batch.extras["episode"]["r"][ended].tolist() == list(counter.return_queue)
    assert (batch.extras["episode"]["r"][~ended] == -1).all()
    assert (batch.extras["bonus"] == batch.reward + 0.5).all()
    assert not batch.extras["level"].any()
    assert [diary(replay, i) for i in range(3)] == list(inner.get_attr("diary"))
    envs.close()


class Script(gymnasium.Env):
    observation_space, action_space = spaces.Discrete(99), spaces.Discrete(1)

    def __init__(self):
        self.values = iter([1, 2, 3, 10, 11, 20])

    def reset(self, **_):
        return next(self.values), {}

    def step(self, action):
        obs = next(self.values)
        return obs, 0.0, obs == 11, obs == 3, {}


@pytest.mark.parametrize("mode", MODES)
def test_three_autoreset_conventions_give_the_same_transitions(new, mode):
    replay = new()
    envs = RecordVector(SyncVectorEnv([Script], autoreset_mode=mode), replay)
    envs.reset()
    while len(replay) < 3:
        if envs.step([0])[3][0] and mode == "Disabled":
            envs.reset(options={"reset_mask": np.ones(1, bool)})
    assert pairs(replay.get(replay.ids)) == [(1, 2), (2, 3), (10, 11)]


def test_a_missing_final_observation_is_an_error_and_the_next_step_is_right(new):
    class Forgetful(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            *rest, info = self.env.step(actions)
            return *rest, {} if rest[3][0] else info

    replay = new()
    envs = RecordVector(Forgetful(SyncVectorEnv([Script], autoreset_mode="SameStep")), replay)
    envs.reset()
    envs.step([0])
    with pytest.raises(mmreplay.Error, match="final_obs"):
        envs.step([0])
    envs.step([0])
    assert pairs(replay.get(replay.ids)) == [(1, 2), (10, 11)]


def test_an_environment_that_ignores_the_reset_mask(new):
    replay = new()
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 4), replay)
    envs.reset(seed=0)
    real = 0
    for _ in range(100):
        _, reward, terminated, *_ = envs.step(np.ones(4, int))
        real += int(reward.sum())
        if terminated[1:].any():
            envs.reset(options={"reset_mask": np.arange(4) == 0})
    assert len(replay) == real
    assert (replay.column("reward") == 1).all()
    assert replay.metadata["env_id"] == "CartPole-v1"


def atari_play(replay, steps, **options):
    """Each environment's actions depend on its own last screen, and so not on the mode."""
    envs = RecordVector(
        AtariVectorEnv("breakout", 2, max_num_frames_per_episode=300, **options), replay
    )
    obs, _ = envs.reset(seed=0)
    while len(replay) < 2 * steps or np.bincount(replay.column("streams")).min() < steps:
        for _ in range(20):
            envs.send(np.where(obs.sum(axis=(1, 2, 3)) % 3, 1, 2))
            obs = envs.recv()[0]
    envs.close()
    streams = replay.column("streams")
    return [replay.get(np.flatnonzero(streams == i)[:steps]) for i in range(2)]


@pytest.mark.parametrize(
    "rule", [{}, {"episodic_life": True}, {"life_loss_info": True}], ids=lambda r: "".join(r)
)
def test_ale_gives_the_same_transitions_in_every_mode(new, rule):
    settings = [{}, {"autoreset_mode": "SameStep"}, {"batch_size": 1}]
    expected, *others = (atari_play(new(at=None), 90, **rule, **more) for more in settings)
    for streams in others:
        for got, wanted in zip(streams, expected, strict=True):
            for field in ("obs", "action", "reward", "next_obs", "terminated", "truncated"):
                assert np.array_equal(getattr(got, field), getattr(wanted, field)), field
    for b in expected:
        assert (b.obs[:, 1:] == b.next_obs[:, :-1]).all()  # which a dummy step would break
        joined = (b.obs[1:] == b.next_obs[:-1]).all(axis=(1, 2, 3))
        fresh = ~b.obs[1:, :3].any(axis=(1, 2, 3))
        assert (joined != fresh).all()  # which a lost step would break
        assert fresh.any()
        assert (b.terminated | b.truncated)[:-1][fresh].all()
        assert b.terminated[:-1][joined].any() == ("life_loss_info" in rule)


def test_ale_with_partial_resets_short_games_and_extras(new):
    replay, rng = new(), np.random.default_rng(0)
    inner = AtariVectorEnv("pong", 2, max_num_frames_per_episode=12)
    envs = RecordVector(inner, replay, info_keys=["episode_frame_number"])
    envs.reset(seed=0)
    real = 0
    for _ in range(40):
        obs = envs.step(np.zeros(2, int))[0]
        real += obs[:, -2].any(axis=(1, 2)).sum()
        if (mask := rng.random(2) < 0.2).any():
            envs.reset(options={"reset_mask": mask})
    batch = replay.get(replay.ids)
    assert len(batch) == real
    assert (batch.obs[:, 1:] == batch.next_obs[:, :-1]).all()
    assert batch.extras["episode_frame_number"].min() >= 4
    with pytest.raises(mmreplay.Error, match="NextStep"):
        RecordVector(
            AtariVectorEnv("pong", 1, autoreset_mode="SameStep"), replay, info_keys="lives"
        )


def test_the_store_is_told_of_the_environment(new):
    replay = new()
    env = Record(gymnasium.make("Pendulum-v1"), replay)
    with pytest.raises(mmreplay.Error, match="reset"):
        env.step([0.0])
    env.reset()
    env.step(np.array([0.1]))
    assert replay.column("action").tolist() == [[0.1]]
    assert replay.metadata["env_id"] == env.spec.id == "Pendulum-v1"
    assert replay.metadata["observation_space"]["high"] == [1, 1, 8]
    box = {"type": "Box", "shape": [1], "dtype": "float32", "low": -2, "high": 2}
    assert replay.metadata["action_space"] == box
    with pytest.raises(mmreplay.Error, match="holds play of 'Pendulum-v1'"):
        Record(gymnasium.make("CartPole-v1"), replay)


def test_mistakes_are_named(new):
    env = Record(Diarist(), new(), info_keys="absent")
    env.reset()
    with pytest.raises(mmreplay.Error, match="no 'absent'"):
        env.step(0)
    with pytest.raises(mmreplay.Error, match="RecordVector"):
        Record(SyncVectorEnv([Script]), env.replay)
    code = """
        sys.modules["gymnasium"] = None
        try: mmreplay.integrations.gymnasium
        except ImportError as error: print(error)"""
    assert "pip install 'mmreplay[gymnasium]'" in run(code)


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "Blackjack-v1"])
def test_a_minari_export_has_the_recorded_spaces(new, tmp_path, env_id):
    minari = pytest.importorskip("minari")
    env = Record(gymnasium.make(env_id), new())
    env.reset(seed=0)
    env.step(env.action_space.sample())
    mmreplay.export_dataset(env.replay, tmp_path / "play-v0", "minari")
    dataset = minari.MinariDataset(tmp_path / "play-v0/data")
    assert dataset.observation_space == env.observation_space
    assert dataset.action_space == env.action_space
