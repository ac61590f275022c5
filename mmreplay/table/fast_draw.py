"""The short way through a uniform draw of plain transitions from one store.

After a learner's step the caches hold none of this package, and each line of Python costs
microseconds. So this runs few, and declines whatever is unusual or wrong.
"""

from typing import Any

import numpy as np

from mmreplay import kernel
from mmreplay.batch import Batch
from mmreplay.errors import Error
from mmreplay.sampling.options import ViewOptions, view_of
from mmreplay.sampling.plan import plan_of
from mmreplay.sampling.read import recipe_for
from mmreplay.storage.store import Store
from mmreplay.table.table import NOBODY, Table


class FastDraw:
    __slots__ = ("_drawer", "_table")

    def __init__(self, table: Table | None) -> None:
        """Without a table, it always declines."""
        self._table = table
        self._drawer: kernel.Drawer | None = None

    def sample(self, count: int, beta: float, rng: Any, options: ViewOptions) -> Batch | None:
        reading = self.begin(count, beta, rng, options, False)
        try:
            return reading.result() if reading else None
        except BaseException:
            if reading and self._table:
                _take_back(reading, rng or self._table.rng)
            raise

    def begin(
        self, count: int, beta: float, rng: Any, options: ViewOptions, later: bool
    ) -> kernel.Reading | None:
        table = self._table
        if table is None or type(count) is not int or not 0 < count <= 2**31:
            return None
        if type(beta) is not float or not 0.0 <= beta <= 1.0:
            return None
        given = None if rng is None else getattr(rng, "bit_generator", rng)
        if given is not None and (given is rng or type(given) is not np.random.PCG64):
            return None
        with table.lock:
            store = table._open_store
            if store is None or table.closed or table._state.sampler._uses_priorities:
                return None
            drawer = self._drawer
            if drawer is None or not drawer.serves(options, store.settings.columns, table.rng):
                recipe = _recipe(store, options)
                drawer = self._drawer = kernel.Drawer(recipe, options, store.columns, table.rng)
            table._turn = NOBODY
            reading = drawer.draw(store.log, count, given, later)
            if reading is None or reading.is_begun:
                return reading
            _take_back(reading, rng or table.rng)
            return None


def _recipe(store: Store, options: ViewOptions) -> kernel.Recipe | None:
    if not isinstance(options.get("fields"), str | list | tuple | None):
        return None  # It may be an iterator, which can be read only once.
    try:
        view = view_of(options)
        return None if plan_of(store, view.fields).mutable else recipe_for(store, view)
    except Error:
        return None


def _take_back(reading: kernel.Reading, rng: "np.random.Generator") -> None:
    """A call that fails leaves the generator as it was, unless that has been used since."""
    now: Any = rng.bit_generator.state
    earlier = np.random.PCG64(0)
    earlier.state = now
    then = earlier.advance(-reading.numbers).state["state"]
    if reading.numbers and earlier.random_raw() == reading.first_number:
        rng.bit_generator.state = now | {"state": then}
