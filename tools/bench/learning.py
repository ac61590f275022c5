"""DQN on CartPole with the stock buffer and with ours: python -m tools.bench.learning"""

import argparse

import numpy as np
import torch
from stable_baselines3 import DQN

from mmreplay.integrations.sb3 import ReplayBuffer
from tools.bench.measure import figure, print_table

# RL Baselines3 Zoo's settings for CartPole.
STEPS = 50_000
SETTINGS = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
GRID = np.arange(1000, STEPS + 1, 1000)


def curve(buffer: type | None, seed: int) -> np.ndarray:
    """At each step of the grid, the mean return of the last ten training episodes."""
    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=buffer, seed=seed, **SETTINGS)
    returns = np.array(model.learn(STEPS).env.envs[0].get_episode_rewards())
    ended = np.searchsorted(np.cumsum(returns), GRID, "right")  # a return is a length
    return np.array([returns[max(0, count - 10) : count].mean() for count in ended])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds, rows = range(parser.parse_args().seeds), []
    torch.set_num_threads(1)
    with figure("learning") as (axes,):
        for number, (name, buffer) in enumerate({"stock": None, "mmreplay": ReplayBuffer}.items()):
            curves = np.array([curve(buffer, seed) for seed in seeds])
            axes.plot(GRID, curves.T, f"C{number}", alpha=0.25, linewidth=0.7)
            axes.plot(GRID, curves.mean(axis=0), f"C{number}", label=name)
            columns = curves.mean(axis=1), curves.max(axis=1), curves[:, -1]
            rows.append([name, *(f"{c.mean():.0f} ± {c.std(ddof=1):.0f}" for c in columns)])
        axes.set(xlabel="steps", ylabel="return of the last ten episodes", title="DQN on CartPole")
        axes.legend()
    print_table(["buffer", "mean over training", "best", "last"], rows)


if __name__ == "__main__":
    main()
