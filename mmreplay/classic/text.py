"""States of word vectors, each added after its action, with a set share of positive rewards."""

import os
import warnings
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from mmreplay._util.state import Seed
from mmreplay._util.values import Array, PathLike, absolute_path, one_of, real_number, whole_number
from mmreplay.classic import _text_files
from mmreplay.classic._adapter import Adapter, Path, single
from mmreplay.errors import ArgumentError, EmptyError
from mmreplay.schema import Leaf
from mmreplay.sources.adding import transitions_of
from mmreplay.table import SumTree
from mmreplay.transitions import Transitions

__all__ = ["ReplayMemory"]

_HALF = np.dtype(np.float16)
_BLOCK_BYTES = 16 << 20
_BLOCK_ROWS = 1 << 16


class ReplayMemory(Adapter):
    """Each add is one row of the store, from the state before it to its own.

    A row that has no state before it is not a transition. It holds its own state as obs, with an
    unknown next_obs, and its terminal flag as `truncated`; so nothing ever draws it.
    """

    def __init__(
        self, args: object, agent_mode: str, *, path: Path = None, seed: Seed = None
    ) -> None:
        def setting(name: str) -> object:
            if not hasattr(args, name):
                raise ArgumentError(f"args: expected an attribute {name}")
            return getattr(args, name)

        def number(name: str, low: int = 1) -> int:
            return whole_number(setting(name), f"args.{name}", low)

        if one_of(agent_mode, "agent_mode", ("act", "arg")) == "act":
            shape = number("num_words"), number("word_dim", 0) + 2
        else:
            shape = number("context_len"), number("word_dim", 0) + number("dis_dim", 0) + 2
        self.size = number("replay_size")
        self.batch_size = number("batch_size")
        self.priority = bool(setting("priority"))
        self.positive_rate = real_number(setting("positive_rate"), "args.positive_rate", 0.0, 1.0)
        to_load = None
        if setting("load_replay"):
            to_load = absolute_path(setting("save_replay_name"), "args.save_replay_name")
        self._action = Leaf("actions", (), np.dtype(np.uint8))
        self._state = Leaf("states", shape, _HALF)
        self._terminal = Leaf("terminals", (), np.dtype(bool))
        self._leaves = self._action, Leaf("rewards", (), _HALF), self._state, self._terminal
        schema = {"obs": (shape, _HALF), "action": ((), np.uint8), "reward": ((), _HALF)}
        super().__init__("text.ReplayMemory", path, seed, self.size, schema=schema, stack=None)
        self._kinds = SumTree(), SumTree()  # mass 1 for positive rewards; for the others
        self._indexed = 0
        self._newest: tuple[int, Array | None] = (0, None)
        try:
            if to_load and self.replay.added:
                message = f"{self.replay.path} is resumed, so {to_load} is not loaded over it"
                warnings.warn(message, stacklevel=2)
            elif to_load:
                self.load(to_load)
        except BaseException:
            self.close()
            raise

    @property
    def count(self) -> int:
        return len(self.replay)

    @property
    def current(self) -> int:
        return int(self.replay.added - self._adapter_state.get("first", 0)) % self.size

    def add(
        self, action: ArrayLike, reward: ArrayLike, state: ArrayLike, terminal: ArrayLike
    ) -> None:
        """`state` is the one after the action."""
        action = single(action, "action", self._action.dtype)
        reward = single(reward, "reward", _HALF)
        state = self._state.convert(state)
        terminal = single(terminal, "terminal", self._terminal.dtype)
        with self._table.lock:
            before = self._state_before()
            if before is None:
                self.replay.add(state, action, reward, None, False, terminal)
            else:
                self.replay.add(before, action, reward, state, terminal)
            self._newest = self.replay.added, None if terminal else state.copy()

    def _state_before(self) -> Array | None:
        held = self.replay.ids
        if not held:
            return None
        if self._newest[0] == held.stop:
            return self._newest[1]
        state: Array = self._read("states", held[-1:])[0]
        return None if self._read("terminals", held[-1:])[0] else state

    def _read(self, name: str, ids: range) -> Array:
        """One of the arrays that the usual class keeps."""
        fields = {"actions": "action", "rewards": "reward", "states": ("obs", "next_obs")}
        batch = self.replay.get(ids, fields=fields.get(name, ()))
        if name == "states":
            states: Array = np.where(batch.has_next_obs[:, None, None], batch.next_obs, batch.obs)
            return states
        if name == "terminals":
            return batch.terminated | batch.truncated
        found: Array = batch.action if name == "actions" else batch.reward
        return found

    def reset(self) -> None:
        self._replace(None)

    def _replace(self, rows: Transitions | None) -> None:
        """One transaction, so that no commit can fall between dropping and adding."""
        with self._table.lock:
            if rows:
                self._table.check(rows)
            self._table.clear()
            self._adapter_state["first"] = self.replay.added
            if rows:
                self._table.append(rows, may_commit=False)

    def getMinibatch(self) -> tuple[Array, ...]:
        """(prestates, actions, rewards, poststates, terminals), drawn with replacement."""
        with self._table.lock:
            self._index()
            rng = self._table.rng
            positive, others = (tree.total() for tree in self._kinds)
            if not positive + others:
                raise EmptyError("cannot sample: no row has a predecessor in its episode yet")
            if self.priority and positive and others:
                wanted = int(self.positive_rate * self.batch_size)
            else:
                wanted = int(rng.binomial(self.batch_size, positive / (positive + others)))
            counts = zip(self._kinds, (wanted, self.batch_size - wanted), strict=True)
            ids = np.concatenate([tree.find(rng.random(n)) for tree, n in counts if n])
            batch = self.replay.get(rng.permutation(ids))
        prestates = batch.obs.astype(np.float64)
        return prestates, batch.action, batch.reward, batch.next_obs, batch.terminated

    def _index(self) -> None:
        """Files the new rows under their kinds. The oldest row's predecessor has left."""
        held = self.replay.ids
        start = min(held.start + 1, held.stop)
        for tree in self._kinds:
            tree.cover(start, held.stop, 0.0)
        for at in range(max(start, self._indexed), held.stop, _BLOCK_ROWS):
            batch = self.replay.get(range(at, min(at + _BLOCK_ROWS, held.stop)), fields="reward")
            is_positive = batch.reward > 0
            for tree, kind in zip(self._kinds, (is_positive, ~is_positive), strict=True):
                tree.set(batch.ids, (kind & batch.has_next_obs).astype(np.float32), mark=False)
        self._indexed = held.stop

    def save(self, fname: PathLike, size: int) -> None:
        """Writes the oldest `size` rows to one .npz file of exactly this name, atomically."""
        with self._table.lock:
            ids = self.replay.ids[: whole_number(size, "size", 0)]
            step = max(1, _BLOCK_BYTES // self._state.size)

            def blocks(name: str) -> Iterator[Array]:
                return (self._read(name, ids[at : at + step]) for at in range(0, len(ids), step))

            _text_files.save(absolute_path(fname, "fname"), len(ids), self._leaves, blocks)

    def load(self, fname: PathLike) -> None:
        """Replaces the contents with those of a saved file, or of an old pickle of the arrays."""
        path = absolute_path(fname, "fname")
        if not os.path.exists(path):
            warnings.warn(f"{path} does not exist, so nothing was loaded", stacklevel=2)
            return
        actions, rewards, states, ends = _text_files.load(path, self._leaves).values()
        count = len(ends)
        follows = np.concatenate([[False], ~ends[:-1]])[:count]
        before = states[np.arange(count) - follows]  # A row that follows none keeps its own state.
        step = before, actions, rewards, states, ends & follows, ends & ~follows
        self._replace(transitions_of(step, None, 0, count, has_next_obs=follows))
