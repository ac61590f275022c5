"""Telling which of a source's arrays is what: by `fields`, or else by the usual names."""

from typing import Any

from mmreplay.datasets.blocks import Job
from mmreplay.errors import ArgumentError

USUAL_NAMES = {
    "obs": "observations observation obs states state screens",
    "next_obs": "next_observations next_observation next_obs next_states next_state obs2 new_obs",
    "action": "actions action act acts",
    "reward": "rewards reward rew rews",
    "terminated": "terminals terminal terminated terminations is_terminal dones done",
    "truncated": "timeouts timeout truncated truncations",
    "ends": "episode_terminals episode_ends is_last",
    "starts": "episode_starts is_first",
}
ROLES = (*USUAL_NAMES, "extras")


class Roles:
    """Each key is given out once. Groups are dicts, and `fields` can name their parts as "a/b"."""

    def __init__(self, job: Job, arrays: dict[str, Any]) -> None:
        self._job, self.left = job, dict(arrays)
        self.done_includes_truncation = False
        self._all = dict(_paths(arrays, ""))
        for role in job.fields:
            for key in job.keys(role, self._all) or ():
                self.left.pop(key, None)

    def given(self, role: str) -> Any:
        """A key gives its array, and a list of keys a dict of them."""
        keys = self._job.keys(role, self._all)
        if keys and isinstance(self._job.fields[role], str) and role != "extras":
            return self._all[keys[0]]
        return {key.rpartition("/")[2]: self._all[key] for key in keys} if keys else None

    def take(self, role: str, required: bool = False) -> Any:
        job, names = self._job, USUAL_NAMES[role].split()
        if role in job.fields:
            found = self.given(role)
        else:
            keys = [key for key in self.left if key.lower() in names]
            if role in (
                "obs",
                "next_obs",
                "terminated",
            ):  # "state" and "done" are the second choice
                keys = [
                    k for k in keys if "state" not in k.lower() and "done" not in k.lower()
                ] or keys
            if len(keys) > 1:
                raise ArgumentError(
                    f"{job.path}: {role} could be any of {keys}; choose with `fields`"
                )
            found = self.left.pop(keys[0]) if keys else None
            if keys and keys[0].lower().startswith("done"):
                job.summary.note(
                    f"{keys[0]!r} is taken to mean terminated, unless a row is also truncated."
                )
                self.done_includes_truncation = True
        if found is None and required:
            raise ArgumentError(
                f"{job.path}: no {role} among {list(self._all)}; name its key with `fields`"
            )
        return found


def _paths(tree: dict[str, Any], prefix: str) -> Any:
    for key, part in tree.items():
        yield prefix + key, part
        if isinstance(part, dict):
            yield from _paths(part, f"{prefix}{key}/")


def nested(arrays: dict[str, Any]) -> dict[str, Any]:
    """Keys such as "obs/camera" as dicts."""
    tree: dict[str, Any] = {}
    for key, array in arrays.items():
        head, _, rest = key.partition("/")
        if rest and head not in arrays:
            tree.setdefault(head, {})[rest] = array
        else:
            tree[key] = array
    return tree
