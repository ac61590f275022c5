"""Stable-Baselines3's DQN, with prioritized replay."""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.dqn.policies import DQNPolicy

from mmreplay._util.values import real_number
from mmreplay.errors import ArgumentError, warn
from mmreplay.integrations.sb3 import _settings
from mmreplay.integrations.sb3._buffer import ReplayBuffer
from mmreplay.sampling.samplers import Prioritized


class PrioritizedDQN(DQN):
    """DQN that draws by absolute TD error to the power `alpha`, and weighs the loss to match.

    The weights' exponent goes from `beta` to `final_beta` over a call of `learn`. The buffer is
    this package's, and gets the model's `n_steps` and `gamma`.
    """

    replay_buffer: ReplayBuffer

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: GymEnv | str | None,
        *args: object,
        alpha: float = 0.6,
        beta: float = 0.4,
        final_beta: float = 1.0,
        **kwargs: Any,
    ) -> None:
        _settings.require_discounts("PrioritizedDQN")
        self.alpha = Prioritized(alpha).alpha
        self.beta = real_number(beta, "beta", 0.0)
        self.final_beta = real_number(final_beta, "final_beta", 0.0)
        kind = kwargs.get("replay_buffer_class") or ReplayBuffer
        if not issubclass(kind, ReplayBuffer):
            raise ArgumentError(f"replay_buffer_class: {kind.__name__} here has no priorities")
        kwargs["replay_buffer_class"] = kind
        super().__init__(policy, env, *args, **kwargs)

    def _setup_model(self) -> None:
        given: dict[str, object] = self.replay_buffer_kwargs
        own = {"n_steps": self.n_steps, "gamma": self.gamma, "sampler": Prioritized(self.alpha)}
        sampler = given.get("sampler")
        has_own_alpha = self.alpha != Prioritized.alpha
        if isinstance(sampler, Prioritized) and has_own_alpha and self.alpha != sampler.alpha:
            warn(
                f"alpha={self.alpha} is not used, because the sampler in replay_buffer_kwargs has "
                f"alpha={sampler.alpha}"
            )
        self.replay_buffer_kwargs: dict[str, object] = own | given
        super()._setup_model()
        for name in own.keys() - given.keys():  # a saved model must not hold them twice
            del self.replay_buffer_kwargs[name]

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        beta = float(
            np.interp(self._current_progress_remaining, [0, 1], [self.final_beta, self.beta])
        )
        losses = [self._learn_from_batch(batch_size, beta) for _ in range(gradient_steps)]
        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", beta)

    def _learn_from_batch(self, batch_size: int, beta: float) -> float:
        replay = self.replay_buffer._writer()
        data, batch = self.replay_buffer._draw(batch_size, self._vec_normalize_env, beta)
        with torch.no_grad():
            best = self.q_net_target(data.next_observations).amax(dim=1, keepdim=True)
            discounts = self.gamma if data.discounts is None else data.discounts
            targets = data.rewards + (1 - data.dones) * discounts * best
        values = self.q_net(data.observations).gather(1, data.actions.long())
        each = torch.nn.functional.smooth_l1_loss(values, targets, reduction="none")[:, 0]
        loss = (each * torch.as_tensor(batch.weights, device=self.device)).mean()

        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        replay.update_priorities(batch.ids, (values - targets).detach().abs().cpu().numpy())
        return float(loss.detach())
