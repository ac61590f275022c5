"""The settings that choose how ids are drawn."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from mmreplay._util.values import MAX_FLOAT32, one_of, real_number, true_or_false
from mmreplay.errors import ArgumentError, CastError, DamageError

MAX_ALPHA = 6.0  # beyond this, the mass of a float32 priority may not fit a float64


@dataclass(frozen=True)
class Uniform:
    """Every transition that can be drawn is equally likely. Stored priorities are kept, unused."""


@dataclass(frozen=True)
class Prioritized:
    """Draws in proportion to mass: ``(priority + epsilon) ** alpha``, or ``rank ** -alpha``.

    `stratified` takes one draw from each of `batch_size` equal parts of the total mass.
    `normalize` makes the largest weight of the whole buffer, or of the batch, equal 1.
    """

    alpha: float = 0.6
    epsilon: float = 1e-6
    rank_based: bool = field(default=False, kw_only=True)
    stratified: bool = field(default=False, kw_only=True)
    normalize: Literal["buffer", "batch"] = field(default="buffer", kw_only=True)

    def __post_init__(self) -> None:
        checked = {
            "alpha": real_number(self.alpha, "alpha", 0.0, MAX_ALPHA),
            "epsilon": real_number(self.epsilon, "epsilon", 0.0, MAX_FLOAT32),
            "rank_based": true_or_false(self.rank_based, "rank_based"),
            "stratified": true_or_false(self.stratified, "stratified"),
            "normalize": one_of(self.normalize, "normalize", ("buffer", "batch")),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


Sampler = Uniform | Prioritized
Uniform.__module__ = Prioritized.__module__ = "mmreplay"  # saved pickles name no private module


def checked(sampler: Any) -> Sampler:
    if not isinstance(sampler, Uniform | Prioritized):
        raise CastError(f"sampler: expected Uniform() or Prioritized(), got {sampler!r}")
    return sampler


def prioritized(sampler: Sampler, needed_by: str) -> Prioritized:
    if not isinstance(sampler, Prioritized):
        raise ArgumentError(
            f"{needed_by}: this store draws uniformly; open it with sampler=mmreplay.Prioritized()"
        )
    return sampler


def to_json(sampler: Sampler) -> dict[str, Any] | None:
    return asdict(sampler) or None


def from_json(node: Any, path: str) -> Sampler:
    try:
        return Uniform() if node is None else Prioritized(**node)
    except (ArgumentError, TypeError) as error:
        raise DamageError(f"the header of {path} has no valid sampler: {error}") from None
