"""Stable-Baselines3: a replay buffer for DQN, SAC and TD3, and prioritized DQN."""

from mmreplay.errors import needs

with needs("stable-baselines3"):
    from mmreplay.integrations._sb3_buffer import ReplayBuffer
    from mmreplay.integrations._sb3_dqn import PrioritizedDQN

__all__ = ["PrioritizedDQN", "ReplayBuffer"]

# Saved models and buffers name these classes, and must not depend on a private module.
ReplayBuffer.__module__ = PrioritizedDQN.__module__ = __name__
