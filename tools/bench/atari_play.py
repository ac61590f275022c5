"""Recorded random Atari play, with standard DQN preprocessing, cached between benchmarks."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

RUNS = Path(__file__).resolve().parents[2] / "runs"
GAMES = [
    "pong",
    "breakout",
    "qbert",
    "space_invaders",
    "ms_pacman",
    "seaquest",
    "enduro",
    "beam_rider",
]
OTHER_GAMES = [
    "alien",
    "amidar",
    "assault",
    "bank_heist",
    "crazy_climber",
    "gopher",
    "hero",
    "krull",
]
FRAME_BYTES = 84 * 84

Step = tuple[np.ndarray, int, float, np.ndarray, bool]


@dataclass
class Play:
    """Step i sees frames[starts[i]:][:4], and then the stack one frame on."""

    frames: np.ndarray
    starts: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    ends: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def steps(self) -> Iterator[Step]:
        columns = self.starts, self.actions, self.rewards, self.ends
        for at, action, reward, end in zip(*(c.tolist() for c in columns), strict=True):
            yield self.frames[at : at + 4], action, reward, self.frames[at + 1 : at + 5], end


def play(game: str, steps: int = 20_000) -> Play:
    cache = RUNS / "bench" / f"{game}-{steps}.npz"
    if not cache.exists():
        cache.parent.mkdir(parents=True, exist_ok=True)
        np.savez_compressed(cache.with_suffix(".part.npz"), **vars(_record(game, steps)))
        cache.with_suffix(".part.npz").rename(cache)
    with np.load(cache) as arrays:
        return Play(**arrays)


def fill_streams(recordings: list[Play], streams: int, steps: int) -> Iterator[tuple]:
    """Arguments for `add_batch`. Each stream loops over a recording from a place of its own.

    As a vector environment does, it copies the stacks into arrays that it uses again.
    """
    sizes = np.cumsum([0, *(len(recording.frames) for recording in recordings)])
    frames = np.concatenate([recording.frames for recording in recordings])
    stacks = np.lib.stride_tricks.sliding_window_view(frames, (4, 84, 84))[:, 0, 0]
    starts = np.array([r.starts + size for r, size in zip(recordings, sizes, strict=False)])
    columns = [np.array([vars(r)[k] for r in recordings]) for k in ("actions", "rewards", "ends")]
    games, length = np.arange(streams) % len(recordings), starts.shape[1]
    places = np.arange(streams) * length // streams
    (obs, next_obs), shown = np.empty((2, streams, 4, 84, 84), np.uint8), np.full(streams, -1)
    for step in range(steps):
        rows = games, (places + step) % length
        at, obs, next_obs = starts[rows], next_obs, obs
        for stream in np.flatnonzero(at != shown).tolist():
            obs[stream] = stacks[at[stream]]
        shown = at + 1
        for stream, start in enumerate(shown.tolist()):
            next_obs[stream] = stacks[start]
        actions, rewards, ends = (column[rows] for column in columns)
        yield obs, actions, rewards, next_obs, ends


def _record(game: str, steps: int) -> Play:
    from ale_py.vector_env import AtariVectorEnv

    env, rng = AtariVectorEnv(game, 1), np.random.default_rng(0)
    frames, rows = list(env.reset(seed=0)[0][0].copy()), []
    for action in rng.integers(env.single_action_space.n, size=(steps, 1)):
        obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((len(frames) - 4, action[0], float(reward[0]), terminated[0] | truncated[0]))
        frames.append(obs[0, -1].copy())
        if rows[-1][-1]:
            frames.extend(env.step(action)[0][0].copy())  # this step only resets
    return Play(np.array(frames), *map(np.array, zip(*rows, strict=True)))
