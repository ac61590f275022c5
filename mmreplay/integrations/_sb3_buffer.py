"""A Stable-Baselines3 replay buffer over a store, which is opened only when it is first used."""

import errno
import glob
import inspect
import os
import shutil
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device

from mmreplay import opening
from mmreplay.batch import Batch
from mmreplay.errors import ArgumentError, ExistsError, NotFoundError
from mmreplay.integrations import _spaces
from mmreplay.integrations.torch import _tensor
from mmreplay.replay import Replay
from mmreplay.sampling.samplers import Sampler, Uniform
from mmreplay.storage.claim import has_store
from mmreplay.values import absolute_path, real_number, whole_number

_Path = str | os.PathLike[str] | None
_writers: "weakref.WeakValueDictionary[str, Replay]" = weakref.WeakValueDictionary()


class ReplayBuffer(buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`, and the keyword-only arguments in `replay_buffer_kwargs`.

    A store that holds data is refused, unless `resume` is true or `load_replay_buffer` comes first.
    Pickling makes a snapshot in the folder `snapshots`, by default `path` + ".snapshots", and the
    pickle names it. A loaded buffer reads that snapshot, and restores it at its first write.
    """

    resume: bool

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: _Path = None,
        resume: bool = False,
        snapshots: _Path = None,
        keep_snapshots: int | None = None,
        n_steps: int = 1,
        gamma: float = 0.99,
        sampler: Sampler | None = None,
        codec: Any = "auto",
        commit_every: float | None = 5.0,
        threads: int = 4,
    ) -> None:
        # The parent's __init__ would allocate every row.
        self.buffer_size, self.n_envs = max(int(buffer_size) // n_envs, 1), n_envs
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape = buffers.get_obs_shape(observation_space)
        self.action_dim = buffers.get_action_dim(action_space)
        self.device, self.optimize_memory_usage = get_device(device), optimize_memory_usage
        self.handle_timeout_termination, self.resume = handle_timeout_termination, resume
        self.n_steps = whole_number(n_steps, "n_steps", 1)
        self.gamma = real_number(gamma, "gamma", 0.0, 1.0)
        self._path = None if path is None else absolute_path(path)
        self._snapshots = self._path and self._path + ".snapshots"
        if snapshots is not None:
            self._snapshots = absolute_path(snapshots, "snapshots")
        self._keep = (
            None if keep_snapshots is None else whole_number(keep_snapshots, "keep_snapshots", 1)
        )
        self._sampler = sampler or Uniform()
        self._options = {"codec": codec, "commit_every": commit_every, "threads": threads}
        # The model has just seeded NumPy's global generator. Its state is read, and not advanced.
        self._rng = np.random.default_rng(np.hstack(np.random.get_state()[1:3]))  # type: ignore[index]  # noqa: NPY002
        self._source: str | None = None  # a snapshot that has been loaded, and not yet restored
        self._opened: Replay | None = None

    @property
    def replay(self) -> Replay:
        """The store; or, between a load and the next write, a reader of the snapshot."""
        if self._opened is None:
            if self._source is None:
                return self._writer()
            self._opened = opening.open(self._source, "r", sampler=self._sampler)
        return self._opened

    def _writer(self) -> Replay:
        if self._opened is not None and self._source is None:
            return self._opened
        path = self._path
        if path is not None and (self.resume or self._source):
            with suppress(KeyError):  # this takes over from an earlier model of this process
                _writers.pop(path).close()
        elif path is not None and has_store(path):
            _require_empty(path)
        actions = self.action_space
        if isinstance(actions, spaces.Box):  # as the library scales them
            actions = spaces.Box(-1, 1, actions.shape, self._maybe_cast_dtype(actions.dtype))
        replay = opening.open(
            path,
            capacity=self.buffer_size * self.n_envs,
            schema={"obs": self.observation_space, "action": actions},
            sampler=self._sampler,
            restore=self._source,
            **self._options,
        )
        _spaces.introduce(replay, None, self.observation_space, actions)
        self._opened = _writers[replay.path] = replay
        self._source, self.resume = None, True
        return replay

    def close(self) -> None:
        """Commits, and releases the store. Using the buffer again reopens it."""
        if self._opened is not None:
            opened, self._opened = self._opened, None
            opened.close()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        count, space = self.n_envs, self.observation_space
        ended = np.array(done, bool).reshape(count)
        timeouts = np.zeros(count, bool)
        if self.handle_timeout_termination and ended.any():
            timeouts[:] = ended & [bool(info.get("TimeLimit.truncated")) for info in infos]
        self._writer().add_batch(
            _as_stored(obs, space, count),
            _as_stored(action, self.action_space, count),
            np.asarray(reward, np.float32).reshape(count),
            _as_stored(next_obs, space, count),
            ended ^ timeouts,
            timeouts,
        )

    def sample(self, batch_size: int, env: Any = None) -> Any:
        return self._draw(batch_size, env)[0]

    def _draw(self, batch_size: int, env: Any, beta: float = 0.4) -> tuple[Any, Batch]:
        view: dict[str, Any] = {"n_step": self.n_steps, "gamma": self.gamma}
        if env is not None:
            view["reward_transform"] = lambda rewards: self._normalize_reward(rewards, env)
        batch = self.replay.sample(batch_size, beta=beta, rng=self._rng, **view)

        def column(values: Any) -> Any:
            return _tensor(self.device, values.astype(np.float32, copy=False)[:, None])

        def observed(values: Any) -> Any:
            if not isinstance(values, dict):
                shaped = values.reshape(batch_size, *self.obs_shape)
                return _tensor(self.device, self._normalize_obs(shaped, env))
            parts = {k: v.reshape(batch_size, *self.obs_shape[k]) for k, v in values.items()}
            return {k: _tensor(self.device, v) for k, v in self._normalize_obs(parts, env).items()}

        kind = DictReplayBufferSamples if isinstance(batch.obs, dict) else ReplayBufferSamples
        samples = kind(
            observations=observed(batch.obs),
            actions=_tensor(self.device, batch.action.reshape(batch_size, self.action_dim)),
            next_observations=observed(batch.next_obs),
            dones=column(batch.terminated),
            rewards=column(batch.reward),
            discounts=column(self.gamma**batch.steps) if self.n_steps > 1 else None,
        )
        return samples, batch

    def size(self) -> int:
        """Rows of `n_envs` transitions, as the library counts."""
        return -(-len(self.replay) // self.n_envs)

    def reset(self) -> None:
        self.resume = True
        self._writer().clear()

    @property
    def full(self) -> bool:
        return self.size() >= self.buffer_size

    @property
    def pos(self) -> int:
        return self.replay.added // self.n_envs % self.buffer_size if self.full else self.size()

    @property
    def dones(self) -> dict[int, bool]:
        """The library marks a restart here in its memory mode. The store sees one for itself."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        source = self._source
        if source is None:
            if self._snapshots is None:
                raise ArgumentError(
                    "a temporary store has no place for snapshots; put `path` or `snapshots` in "
                    "replay_buffer_kwargs"
                )
            source = f"{self._snapshots}/{self.replay.added:012d}-{os.urandom(4).hex()}"
            self.replay.snapshot(source)
            if self._keep:
                pattern = f"{glob.escape(self._snapshots)}/{'[0-9]' * 12}-{'[0-9a-f]' * 8}"
                others = sorted(set(glob.glob(pattern)) - {source}, key=os.path.getmtime)
                for old in others[::-1][self._keep - 1 :]:
                    shutil.rmtree(old)
        return vars(self) | {"_source": source, "_opened": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        name, folders = os.path.basename(state["_source"]), [os.path.dirname(state["_source"])]
        own, self._path = _buffer_being_replaced(), None  # a mere copy never writes to the store
        if own is not None:  # a model keeps its own store and settings, whoever saved this
            self.__dict__.update(vars(own) | {"_rng": self._rng, "_opened": None})
            folders += filter(None, [own._snapshots])
        self._source = next(filter(has_store, (f"{folder}/{name}" for folder in folders)), None)
        if self._source is None:
            raise NotFoundError(
                errno.ENOENT,
                f"this pickle stands for the snapshot {state['_source']}, which is gone. If it "
                "has moved, name its folder as `snapshots` in replay_buffer_kwargs.",
            )
        if own is not None:
            own.close()


def _buffer_being_replaced() -> ReplayBuffer | None:
    """`load_replay_buffer` tells the new buffer nothing of the model, so look for its frame.

    Otherwise an experiment that starts from an old one's checkpoint would write to the old store.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not OffPolicyAlgorithm.load_replay_buffer.__code__:
        frame = frame.f_back
    model = frame.f_locals["self"] if frame else None
    found = model and model.replay_buffer
    if model and found is None and issubclass(model.replay_buffer_class, ReplayBuffer):
        both = model.observation_space, model.action_space
        return ReplayBuffer(
            model.buffer_size, *both, n_envs=model.n_envs, **model.replay_buffer_kwargs
        )
    return found if isinstance(found, ReplayBuffer) else None


def _require_empty(path: str) -> None:
    with opening.open(path, "r") as reader:  # a writer would already apply its capacity
        if len(reader):
            raise ExistsError(
                errno.EEXIST,
                f"{path} already holds {len(reader):,} transitions. To train on them, put "
                "resume=True in replay_buffer_kwargs or call load_replay_buffer; for a new "
                "experiment, choose another path.",
            )


def _as_stored(values: Any, space: Any, count: int) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _as_stored(values[key], part, count) for key, part in space.items()}
    array = np.asarray(values)  # only axes of length 1 may differ; the store refuses any other
    fits = array.squeeze().shape == tuple(n for n in (count, *space.shape) if n != 1)
    return array.reshape(count, *space.shape) if fits else array
