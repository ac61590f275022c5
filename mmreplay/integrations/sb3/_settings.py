"""The settings that a buffer shares with its model, which the library does not pass on."""

from typing import TYPE_CHECKING

import stable_baselines3
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import ReplayBufferSamples

from mmreplay.errors import MissingExtraError, warn
from mmreplay.sampling.samplers import Prioritized, Sampler

if TYPE_CHECKING:
    from mmreplay.integrations.sb3._buffer import ReplayBuffer


class _DefaultInt(int):
    pass


class _DefaultFloat(float):
    pass


# These equal 1 and 0.99, but can be told from a 1 or a 0.99 that the caller gave.
DEFAULT_N_STEPS: int = _DefaultInt(1)
DEFAULT_GAMMA: float = _DefaultFloat(0.99)


def require_discounts(needed_by: str) -> None:
    if "discounts" not in ReplayBufferSamples._fields:
        raise MissingExtraError(
            f"{needed_by} needs Stable-Baselines3 2.7 or later, and this is "
            f"{stable_baselines3.__version__}; pip install 'stable-baselines3>=2.7'"
        )


def follow(buffer: "ReplayBuffer", model: OffPolicyAlgorithm) -> None:
    """Gives the buffer the model's values where it has none of its own, and warns of a clash."""
    buffer._has_model = True
    n_steps = int(getattr(model, "n_steps", 1))  # new in 2.7
    gamma = float(model.gamma)
    for name, value in (("n_steps", n_steps), ("gamma", gamma)):
        # A value that the program has since assigned to the buffer is the buffer's own.
        if buffer._followed.get(name) == getattr(buffer, name):
            buffer._followed = buffer._followed | {name: value}
            setattr(buffer, name, value)
    if n_steps not in (1, buffer.n_steps):
        warn(
            f"the model's n_steps={n_steps} is not used, because the replay buffer has "
            f"n_steps={buffer.n_steps}. Leave n_steps out of replay_buffer_kwargs."
        )
    if gamma != buffer.gamma:
        used = "buffer's" if buffer.n_steps > 1 else "model's"
        warn(
            f"the model has gamma={gamma} and its replay buffer gamma={buffer.gamma}. With "
            f"n_steps={buffer.n_steps}, only the {used} is used. Leave gamma out of "
            "replay_buffer_kwargs, and the buffer takes the model's."
        )
    if type(model).train.__module__.startswith(("stable_baselines3.", "sb3_contrib.")):
        warn_of_unused_priorities(buffer, buffer._sampler, type(model).__name__)


def warn_of_unused_priorities(buffer: "ReplayBuffer", sampler: Sampler, user: str) -> None:
    if isinstance(sampler, Prioritized):
        buffer._has_warned_of_priorities = True
        warn(
            f"the sampler is prioritized, but {user} never updates priorities and applies no "
            "importance weights. Use PrioritizedDQN, or leave `sampler` out."
        )
