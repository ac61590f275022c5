"""The runs of a store, as users see them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Unpack

from mmreplay._util.values import Ids
from mmreplay.batch import Batch
from mmreplay.sampling.options import ViewOptions
from mmreplay.sampling.runs import ENDINGS, Runs


@dataclass(slots=True, eq=False)
class Episode:
    """The held part of one run. Its transitions are read only when asked for.

    `ending` is None if no end flag closes it, and `has_start` is false if its first steps were
    evicted or never stored.
    """

    stream: int
    first_id: int
    last_id: int
    length: int
    total_reward: Any
    ending: Literal["terminated", "truncated"] | None
    has_start: bool
    _get: Callable[..., Batch] = field(repr=False)
    _walk: Callable[..., Ids] = field(repr=False)
    source: int | None = None  # In a mix, the index of its store.

    def __setstate__(self, state: tuple[None, dict[str, object]]) -> None:
        for name, value in ({"source": None} | state[1]).items():  # Older pickles lack it.
            setattr(self, name, value)

    @property
    def complete(self) -> bool:
        return self.has_start and self.ending is not None

    @property
    def ids(self) -> Ids:
        """Raises KeyError if the first of them has been evicted since."""
        return self._walk(self.first_id, self.length, self.source)

    def get(self, **view: Unpack[ViewOptions]) -> Batch:
        return self._get(self.ids, source=self.source, **view)

    def __len__(self) -> int:
        return self.length


def episodes_of(
    runs: Runs, source: int | None, get: Callable[..., Batch], walk: Callable[..., Ids]
) -> list[Episode]:
    totals = runs["return"]
    columns = [runs[name].tolist() for name in ("stream", "first", "last", "length")]
    columns.append(list(totals) if totals.ndim > 1 else totals.tolist())
    columns += [[ENDINGS[code] for code in runs["ending"].tolist()], runs["has_start"].tolist()]
    count = len(totals)
    shared = [get] * count, [walk] * count, [source] * count
    return list(map(Episode, *columns, *shared))
