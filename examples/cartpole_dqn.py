"""DQN on CartPole. Kill it at any time and run it again: it ends with the same weights."""

import dqn
import gymnasium
import torch
from torch import nn

args = dqn.parser(
    "runs/cartpole-dqn",
    steps=50_000,
    capacity=50_000,
    batch_size=64,
    learning_rate=1e-3,
    learning_starts=1_000,
    explore_steps=10_000,
    target_every=500,
    checkpoint_every=2_000,
).parse_args()

torch.manual_seed(args.seed)
torch.set_num_threads(1)
q = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
dqn.train(gymnasium.make_vec("CartPole-v1", 1, "sync"), q, args)
