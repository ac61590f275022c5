"""Ape-X on CartPole: actors with their own exploration rates feed one learner through shards."""

import argparse
import copy
from collections import deque
from pathlib import Path

import gymnasium
import numpy as np
import ray
import torch
from dqn import learn
from torch import nn

import mmreplay
from mmreplay.integrations.ray import RateLimit, ShardedReplay
from mmreplay.integrations.torch import to_torch


@ray.remote(num_cpus=0)
class Board:
    """The learner's newest network, and the actors' returns."""

    def __init__(self, q: nn.Module) -> None:
        self.q, self.scores = q, deque(maxlen=20)

    def publish(self, q: nn.Module) -> float:
        self.q = q
        return np.mean(self.scores or 0)

    def report(self, *scores: float) -> nn.Module:
        self.scores += scores
        return self.q


@ray.remote(num_cpus=0, max_retries=0)
@torch.no_grad()
def act(replay: ShardedReplay, board: Board, stream: int, epsilon: float) -> None:
    """Plays until it is cancelled. Each step's first priority is its TD error."""
    env, rng = gymnasium.make("CartPole-v1"), np.random.default_rng(stream)
    q, obs, score = ray.get(board.report.remote()), env.reset()[0], 0.0
    while True:
        values = q(torch.tensor(obs))
        action = int(rng.integers(2) if rng.random() < epsilon else values.argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)
        target = reward + (0 if terminated else 0.99 * q(torch.tensor(next_obs)).max())
        step = obs, action, reward, next_obs, terminated, truncated
        replay.add(*step, stream=stream, priority=abs(target - values[action]))
        obs, score = next_obs, score + reward
        if terminated or truncated:
            q, obs, score = ray.get(board.report.remote(score)), env.reset()[0], 0.0


def main(args: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    q = nn.Sequential(
        nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2)
    )
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), 1e-3)
    with ShardedReplay(
        args.folder,
        args.shards,
        capacity=100_000,
        prefetch=3,
        sampler=mmreplay.Prioritized(normalize="batch"),
        rate_limit=RateLimit(min_size=1000, samples_per_insert=16, tolerance=20_000),
    ) as replay:
        board, epsilons = Board.remote(q), np.geomspace(0.4, 0.02, args.actors)
        actors = [act.remote(replay, board, stream, e) for stream, e in enumerate(epsilons)]
        with mmreplay.Prefetch(lambda: replay.sample(128, n_step=3, gamma=0.99)) as batches:
            for update, batch in zip(range(1, args.updates + 1), batches, strict=False):
                replay.update_priorities(batch.ids, learn(q, target, to_torch(batch)))
                optimizer.step()
                if update % 100 == 0 or update == args.updates:
                    target.load_state_dict(q.state_dict())
                    print(f"update {update}: return {ray.get(board.publish.remote(q)):.0f}")
        for actor in actors:
            ray.cancel(actor, force=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/apex"))
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--updates", type=int, default=5000)
    main(parser.parse_args())
