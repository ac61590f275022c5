"""A file's named arrays, each in its role, before anything is known of how their rows line up."""

from typing import Any

from mmreplay._util.tree import leaves
from mmreplay.datasets.core.job import Job
from mmreplay.datasets.core.roles import Roles
from mmreplay.datasets.core.trajectories import is_numeric, ordered_like

MARKS = ("terminated", "truncated", "ends", "starts")


class Columns:
    """`marks` has an array for those of `MARKS` that the file has."""

    def __init__(self, job: Job, arrays: dict[str, Any]) -> None:
        self._job = job
        self.roles = Roles(job, arrays)
        self.obs = self.roles.take("obs", required=True)
        self.action = self.roles.take("action", required=True)
        self.reward = self.roles.take("reward", required="reward" not in job.fields)
        if self.reward is None:
            job.note("No key is the reward, so all are 0.")
        self.next_obs = ordered_like(self.obs, self.roles.take_next_obs())
        found = {role: self.roles.take(role) for role in MARKS}
        self.marks = {role: array for role, array in found.items() if array is not None}
        job.require_plausible(self.action)

    def extras(self, rows: tuple[int, ...]) -> dict[str, Any]:
        """Those that `fields` names, or else the spare arrays whose shapes begin with `rows`."""
        roles = self.roles
        if "extras" in self._job.fields:
            return roles.given("extras") or {}
        spare = dict(roles.left)
        if isinstance(infos := spare.get("infos"), dict) and not infos.keys() & spare.keys():
            del spare["infos"]
            spare |= infos
        used = {id(array) for role in self._job.fields for array in leaves(roles.given(role))}
        used |= {id(array) for array in leaves(self.next_obs)}

        def fits(array: Any) -> bool:
            return id(array) not in used and is_numeric(array) and array.shape[: len(rows)] == rows

        return {key: tree for key, tree in spare.items() if set(map(fits, leaves(tree))) == {True}}
