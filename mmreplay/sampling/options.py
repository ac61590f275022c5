"""The options of a reading call, checked."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Literal, NamedTuple, TypedDict

from numpy.typing import ArrayLike

from mmreplay._util.values import Array, one_of, real_number, true_or_false, whole_number
from mmreplay.errors import CastError
from mmreplay.sampling.plan import field_names

MAX_HISTORY = 4096
MAX_LENGTH = 1 << 24


class ViewOptions(TypedDict, total=False):
    n_step: int
    gamma: float
    history: int | None
    padding: Literal["zero", "repeat"]
    fields: str | Iterable[str] | None
    reward_transform: Callable[[Array], ArrayLike] | None
    overlap: bool


class View(NamedTuple):
    """How stored rows are put together into the rows of a batch."""

    n_step: int
    gamma: float
    history: int | None
    repeat: bool
    fields: tuple[str, ...]
    reward_transform: Callable[[Array], object] | None
    overlap: bool


class Sequences(NamedTuple):
    length: int
    pad: bool
    cross_runs: bool
    stride: int
    episode_starts: bool


def _checked_view(
    n_step: object = 1,
    gamma: object = 0.99,
    history: object = None,
    padding: object = "zero",
    fields: object = None,
    reward_transform: object = None,
    overlap: object = False,
    **unknown: object,
) -> View:
    if unknown:
        known = ", ".join(ViewOptions.__annotations__)
        raise CastError(f"unexpected option {min(unknown)!r}; a view has {known}")
    if reward_transform is not None and not callable(reward_transform):
        raise CastError(f"reward_transform: expected a function, got {reward_transform!r}")
    return View(
        whole_number(n_step, "n_step", 1),
        real_number(gamma, "gamma", 0.0, 1.0),
        None if history is None else whole_number(history, "history", 1, MAX_HISTORY),
        one_of(padding, "padding", ("zero", "repeat")) == "repeat",
        field_names(fields),
        reward_transform,
        true_or_false(overlap, "overlap"),
    )


PLAIN = _checked_view()
_CONSTANT = frozenset({int, float, bool, str, tuple, type(None)})
_recent_view = lru_cache(maxsize=64, typed=True)(_checked_view)


def view_of(options: ViewOptions) -> View:
    """A View; the same one as before if the options are values that cannot change."""
    if not options:
        return PLAIN
    try:
        if _CONSTANT.issuperset(map(type, options.values())):
            return _recent_view(**options)  # type: ignore[arg-type]
    except TypeError:  # A tuple cannot be hashed, or the check is about to say what is wrong.
        pass
    return _checked_view(**options)


def sequences_of(
    length: object,
    *,
    pad: object = True,
    cross_runs: object = False,
    stride: object = 1,
    episode_starts: object = False,
) -> Sequences:
    return Sequences(
        whole_number(length, "length", 1, MAX_LENGTH),
        true_or_false(pad, "pad"),
        true_or_false(cross_runs, "cross_runs"),
        whole_number(stride, "stride", 1),
        true_or_false(episode_starts, "episode_starts"),
    )
