"""Ape-X on CartPole: actors with their own exploration rates feed one learner through shards."""

import argparse
import copy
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
class Actor:
    def __init__(self, replay: ShardedReplay, stream: int, epsilon: float) -> None:
        self.replay, self.stream, self.epsilon = replay, stream, epsilon
        self.env, self.rng = gymnasium.make("CartPole-v1"), np.random.default_rng(stream)

    @torch.no_grad()
    def play(self, q: nn.Module) -> float:
        """Plays one episode. Each step's first priority is its TD error."""
        obs, ended, score = self.env.reset()[0], False, 0.0
        while not ended:
            values = q(torch.tensor(obs))
            explore = self.rng.random() < self.epsilon
            action = int(self.rng.integers(2) if explore else values.argmax())
            next_obs, reward, terminated, truncated, _ = self.env.step(action)
            target = reward + (0 if terminated else 0.99 * q(torch.tensor(next_obs)).max())
            step = obs, action, reward, next_obs, terminated, truncated
            self.replay.add(*step, stream=self.stream, priority=abs(target - values[action]))
            obs, ended, score = next_obs, terminated or truncated, score + reward
        return score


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
        sampler=mmreplay.Prioritized(normalize="batch"),
        rate_limit=RateLimit(min_size=1000, samples_per_insert=16, tolerance=20_000),
    ) as replay:
        epsilons = np.geomspace(0.4, 0.02, args.actors)
        actors = [Actor.remote(replay, stream, e) for stream, e in enumerate(epsilons)]
        playing, scores = {actor.play.remote(q): actor for actor in actors}, []

        def keep_playing(timeout: float | None) -> None:
            for done in ray.wait(list(playing), timeout=timeout)[0]:
                actor = playing.pop(done)
                playing[actor.play.remote(q)] = actor
                scores.append(ray.get(done))

        while len(replay) < 1000:
            keep_playing(None)
        with mmreplay.Prefetch(lambda: replay.sample(128, n_step=3, gamma=0.99)) as batches:
            for update, batch in zip(range(1, args.updates + 1), batches, strict=False):
                replay.update_priorities(batch.ids, learn(q, target, to_torch(batch)))
                optimizer.step()
                keep_playing(0)
                if update % 100 == 0:
                    target.load_state_dict(q.state_dict())
                if update % 500 == 0 or update == args.updates:
                    print(f"update {update}: return {np.mean(scores[-20:] or 0):.0f}")
        for actor in actors:
            ray.kill(actor)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("runs/apex"))
    parser.add_argument("--actors", type=int, default=2)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--updates", type=int, default=5000)
    main(parser.parse_args())
