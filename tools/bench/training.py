"""Stable-Baselines3's DQN on Atari, with its buffer and ours: python -m tools.bench.training"""

import argparse
import itertools
import os
from functools import partial
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

from mmreplay.integrations.sb3 import ReplayBuffer
from tools.bench.atari_play import play
from tools.bench.measure import (
    anonymous_bytes,
    folder_bytes,
    print_machine,
    print_table,
    race,
    scratch,
    seconds,
)

ROUND_STEPS = 200


def new_model(size: int, **options: object) -> DQN:
    envs = VecFrameStack(make_atari_env("MsPacmanNoFrameskip-v4", seed=0), 4)
    return DQN("CnnPolicy", envs, buffer_size=size, learning_starts=0, seed=0, **options)


def fill(model: DQN, size: int) -> int:
    """Adds recorded play, and returns how much anonymous memory that and sampling take."""
    steps, buffer = list(play("ms_pacman").steps()), model.replay_buffer
    before = anonymous_bytes()
    for obs, action, reward, next_obs, end in itertools.islice(itertools.cycle(steps), size):
        buffer.add(obs[None], next_obs[None], np.array([action]), [reward], [end], [{}])
    for _ in range(100):
        buffer.sample(32)
    return anonymous_bytes() - before


def checkpoint(model: DQN, path: Path) -> None:
    """Ours is durable when the call returns. The stock pickle is only in the page cache."""
    model.save_replay_buffer(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=100_000)
    size = parser.parse_args().size
    gymnasium.register_envs(ale_py)
    print_machine()
    with scratch() as folder:
        ours = {"replay_buffer_class": ReplayBuffer, "replay_buffer_kwargs": {"path": folder / "r"}}
        models = {"mmreplay": new_model(size, **ours), "stock": new_model(size)}
        memory = {name: fill(model, size) / 1e6 for name, model in models.items()}
        learn = {
            name: partial(model.learn, ROUND_STEPS, reset_num_timesteps=False)
            for name, model in models.items()
        }
        speed = {name: ROUND_STEPS / time for name, time in race(learn, 1, rounds=7).items()}
        os.sync()
        saving = {n: seconds(partial(checkpoint, m, folder / n)) * 1e3 for n, m in models.items()}
        with_files = memory | {"mmreplay": memory["mmreplay"] + folder_bytes(folder / "r") / 1e6}
        models["mmreplay"].replay_buffer.close()
    measures = {
        "steps per second": speed,
        "anonymous memory, MB": memory,
        "with the store's files, MB": with_files,
        "save_replay_buffer, ms": saving,
    }
    print_table(
        ["", "mmreplay", "stock", "stock / mmreplay"],
        ([k, v["mmreplay"], v["stock"], v["stock"] / v["mmreplay"]] for k, v in measures.items()),
    )


if __name__ == "__main__":
    main()
