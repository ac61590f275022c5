"""One call to `sample` or `sample_sequences`, checked, in a form that can go to another process."""

from typing import Any

from mmreplay._util.values import Ids, real_number, true_or_false, whole_number
from mmreplay.batch import Batch
from mmreplay.sampling import views
from mmreplay.sampling.hindsight import Relabelling
from mmreplay.sampling.options import MAX_LENGTH, ViewOptions, view_of
from mmreplay.storage.store import Store

Windows = tuple[Any, Any, Any, Any, Any]  # length, pad, cross_runs, stride and episode_starts


class Request:
    __slots__ = ("_given", "_windows", "beta", "count", "hindsight", "replace", "rule", "view")

    def __init__(
        self,
        batch_size: Any,
        replace: Any,
        beta: Any,
        hindsight: Any,
        view: ViewOptions,
        full_windows: Any,
        windows: Windows | None,
    ) -> None:
        self._given = batch_size, replace, beta, hindsight, view, full_windows, windows
        self.count = whole_number(batch_size, "batch_size", 0, 2**31)
        self.replace = replace is True or true_or_false(replace, "replace")
        self.beta, self.hindsight = real_number(beta, "beta", 0.0), hindsight
        self.view = view_of(view)
        self._windows: tuple[int, bool] | None = None
        if windows is None:
            self.rule = self.view.transition_rule(full_windows)
        else:
            length, pad, cross_runs, *starts = windows
            self._windows = length, cross_runs = checked_window(length, cross_runs)
            self.rule = self.view.sequence_rule(length, pad, cross_runs, *starts)

    def read(
        self, store: Store, ids: Ids, relabelling: Relabelling | None, coded: bool = False
    ) -> Batch:
        view = self.view.as_coded() if coded and not relabelling else self.view
        if self._windows is None:
            return views.transitions(store, ids, view, relabelling)
        length, cross_runs = self._windows
        return views.sequences(store, ids, view, relabelling, length=length, cross_runs=cross_runs)

    def draws_like(self, other: "Request") -> bool:
        """Whether the two ask for the same rows, read in the same way. `beta` only sets weights."""
        return self._choices() == other._choices()

    def _choices(self) -> tuple[Any, ...]:
        view = self.view
        reading = (
            view.n_step,
            view.gamma,
            view.history,
            view.repeat,
            view.fields,
            view.reward_transform,
        )
        return self.count, self.replace, self.hindsight, reading, self._given[-2:]

    def __reduce__(self) -> tuple[Any, ...]:
        return Request, self._given


def checked_window(length: Any, cross_runs: Any) -> tuple[int, bool]:
    return whole_number(length, "length", 1, MAX_LENGTH), true_or_false(cross_runs, "cross_runs")
