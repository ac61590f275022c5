"""Which ids a store draws: its sampler, over its priorities."""

from typing import TYPE_CHECKING, Any

from mmreplay import kernel
from mmreplay._util.values import Array, Ids
from mmreplay.sampling import draws, samplers
from mmreplay.sampling.masses import Masses, masses_of
from mmreplay.sampling.priorities import Priorities
from mmreplay.sampling.requests import Request
from mmreplay.sampling.samplers import Prioritized, Sampler
from mmreplay.storage.store import Store

if TYPE_CHECKING:
    from numpy.random import Generator


class Selector:
    def __init__(self, store: Store, sampler: Sampler | None) -> None:
        stored = samplers.from_json(store.header.state.get("sampler"), store.path)
        self.sampler = stored if sampler is None else sampler
        self.priorities = Priorities(store)

    def following(self, old: Store, new: Store, *, with_sampler: bool) -> "Selector":
        """For a reader that moves to another commit. This selector still serves the old one."""
        selector = Selector(new, None if with_sampler else self.sampler)
        went_back = new.log.start < old.log.start or new.log.stop < old.log.stop
        if not went_back and new.header.lineage == old.header.lineage:
            selector.priorities = self.priorities.following(new)
        return selector

    def state(self) -> dict[str, Any]:
        return {
            "sampler": samplers.to_json(self.sampler),
            "highest_priority": self.priorities.highest,
        }

    def masses(
        self, store: Store, needed_by: str = "sampler", rule: kernel.Rule | None = None
    ) -> Masses:
        sampler, priorities = samplers.prioritized(self.sampler, needed_by), self.priorities
        starts = rule and rule.starts
        tree = priorities.tree_of_starts(store, starts) if starts else priorities.tree(store)
        return masses_of(tree, sampler)

    def least_relative_probability(self, store: Store) -> float:
        """The least probability above zero, as a multiple of the uniform one."""
        if not isinstance(self.sampler, Prioritized):
            return 1.0
        masses = self.masses(store)
        held = store.log.stop - store.log.start
        return masses.least() / masses.total() * held if masses.total() else 1.0

    def draw(
        self, store: Store, request: Request, rng: "Generator"
    ) -> tuple[Ids, tuple[Array, Array] | None]:
        """The ids; and if prioritized, their probabilities and weights."""
        sampler, log = self.sampler, store.log
        rule, count, replace = request.rule, request.count, request.replace
        if not isinstance(sampler, Prioritized):
            return (draws.draw if replace else draws.draw_distinct)(log, rule, count, rng), None
        masses = self.masses(store, rule=rule)
        if replace:
            ids = draws.draw(log, rule, count, rng, masses, sampler.stratified)
        else:
            ids = draws.draw_distinct(log, rule, count, rng, masses)
        total = masses.total()
        least = masses.least() if sampler.normalize == "buffer" and count else total
        return ids, kernel.odds(masses.masses(ids), total, least, request.beta)
