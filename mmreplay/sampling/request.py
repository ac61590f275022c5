"""One reading call, checked, in a form that can go to another process."""

from dataclasses import dataclass, replace
from functools import lru_cache

from mmreplay import kernel
from mmreplay.sampling.options import PLAIN, Sequences, View
from mmreplay.sampling.transforms.hindsight import Hindsight


@dataclass(slots=True)
class Request:
    """The first three say which ids are eligible and how they are read. The rest are for draws."""

    view: View = PLAIN
    sequences: Sequences | None = None
    full_windows: bool = False
    count: int = 0
    replace: bool = True
    beta: float = 0.0
    hindsight: Hindsight | None = None
    # If this is a list, reads may leave their batches unfinished, and add their jobs to it.
    pending: list[kernel.Job] | None = None

    def eligibility(self) -> kernel.Eligibility:
        horizon = self.view.n_step if self.full_windows else 0
        return _eligibility(self.view.history or 1, horizon, self.sequences)

    def draws_like(self, other: "Request") -> bool:
        """Whether the two ask for the same rows, read in the same way. `beta` only sets weights."""
        return replace(self, beta=other.beta) == other


@lru_cache(maxsize=64)
def _eligibility(history: int, horizon: int, sequences: Sequences | None) -> kernel.Eligibility:
    if sequences is None:
        return kernel.Eligibility(history=history, ahead=max(horizon, 1))
    return kernel.Eligibility(
        history=history,
        ahead=1 if sequences.pad else sequences.length,
        span=sequences.length,
        horizon=horizon,
        stride=sequences.stride,
        sequence=True,
        cross_runs=sequences.cross_runs,
        episode_start=sequences.episode_starts,
    )
