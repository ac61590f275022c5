"""The options of a reading call, checked."""

import copy
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, Literal, TypedDict

from mmreplay import kernel
from mmreplay._util.values import Array, one_of, real_number, true_or_false, whole_number
from mmreplay.errors import CastError
from mmreplay.sampling.selection import field_names

MAX_HISTORY = 4096
MAX_LENGTH = 1 << 24


class ViewOptions(TypedDict, total=False):
    n_step: int
    gamma: float
    history: int | None
    padding: Literal["zero", "repeat"]
    fields: str | Iterable[str] | None
    reward_transform: Callable[[Array], Any] | None


class View:
    __slots__ = (
        "coded",
        "fields",
        "gamma",
        "history",
        "n_step",
        "repeat",
        "reward_transform",
        "rule",
    )

    def __init__(
        self,
        n_step: Any = 1,
        gamma: Any = 0.99,
        history: Any = None,
        padding: Any = "zero",
        fields: Any = None,
        reward_transform: Any = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            known = ", ".join(ViewOptions.__annotations__)
            raise CastError(f"unexpected option {min(unknown)!r}; a view has {known}")
        if reward_transform is not None and not callable(reward_transform):
            raise CastError(f"reward_transform: expected a function, got {reward_transform!r}")
        self.n_step = whole_number(n_step, "n_step", 1)
        self.gamma = real_number(gamma, "gamma", 0.0, 1.0)
        self.history = None if history is None else whole_number(history, "history", 1, MAX_HISTORY)
        self.repeat = one_of(padding, "padding", ("zero", "repeat")) == "repeat"
        self.fields = field_names(fields)
        self.reward_transform: Callable[[Array], Any] | None = reward_transform
        self.rule = kernel.Rule(self.history or 1)
        self.coded = False  # screens may come as `Coded`

    def as_coded(self) -> "View":
        view = copy.copy(self)
        view.coded = True
        return view

    def transition_rule(self, full_windows: Any) -> kernel.Rule:
        if full_windows is False or not true_or_false(full_windows, "full_windows"):
            return self.rule
        return kernel.Rule(self.history or 1, self.n_step)

    def sequence_rule(
        self, length: int, pad: Any, cross_runs: bool, stride: Any, episode_starts: Any
    ) -> kernel.Rule:
        return kernel.Rule(
            history=self.history or 1,
            ahead=1 if true_or_false(pad, "pad") else length,
            span=length,
            stride=whole_number(stride, "stride", 1),
            sequence=True,
            cross_runs=cross_runs,
            episode_start=true_or_false(episode_starts, "episode_starts"),
        )


PLAIN = View()
_CONSTANT = frozenset({int, float, bool, str, tuple, type(None)})
_recent_view = lru_cache(maxsize=64, typed=True)(View)


def view_of(options: ViewOptions) -> View:
    """A View; the same one as before if the options are values that cannot change."""
    if not options:
        return PLAIN
    try:
        if _CONSTANT.issuperset(map(type, options.values())):
            return _recent_view(**options)  # type: ignore[arg-type]
    except TypeError:  # a tuple cannot be hashed, or View is about to say what is wrong
        pass
    return View(**options)
