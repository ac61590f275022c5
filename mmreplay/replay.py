"""The Replay that users hold."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np

from mmreplay import kernel, state
from mmreplay.batch import Batch
from mmreplay.errors import CastError
from mmreplay.handle import Handle
from mmreplay.sampling import uniform, views
from mmreplay.sampling.views import view_of
from mmreplay.storage.rows import Steps, count_steps, distinct_streams
from mmreplay.storage.store import Store
from mmreplay.values import Ids, absolute_path, as_ids, whole_number

Padding = Literal["zero", "repeat"]
Fields = str | Iterable[str] | None


class Replay:
    """A store of transitions. `mmreplay.open` makes one; any number of threads may use it."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        stream: int = 0,
        extras: Mapping[str, Any] | None = None,
        first: bool | None = None,
    ) -> None:
        """Stores one transition of one stream. `next_obs=None` means that it is unknown.

        A step that does not continue its stream's run starts an episode. `first=True` starts one
        regardless, and `first=False` says that a new run, if this is one, begins mid-episode.
        """
        handle = self._handle
        with handle.lock:
            if handle.try_add(
                obs, action, reward, next_obs, terminated, truncated, stream, extras, first
            ):
                return
            streams = np.array([_stream(stream)])
            self._append(
                Steps(
                    None,
                    obs,
                    action,
                    reward,
                    next_obs,
                    terminated,
                    truncated,
                    extras,
                    streams,
                    first,
                )
            )

    def add_batch(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        streams: Any = None,
        mask: Any = None,
        extras: Mapping[str, Any] | None = None,
        first: Any = None,
        has_next_obs: Any = None,
    ) -> None:
        """Stores one step of a vector environment: row i goes to stream i, or to `streams[i]`.

        Rows where `mask` is false are skipped. Where `has_next_obs` is false, next_obs is unknown.
        """
        count = count_steps(reward)
        fields = obs, action, reward, next_obs, terminated, truncated, extras
        self._append(
            Steps(count, *fields, distinct_streams(streams, count), first, mask, has_next_obs)
        )

    def extend(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any = False,
        *,
        stream: int = 0,
        extras: Mapping[str, Any] | None = None,
        first: Any = None,
        has_next_obs: Any = None,
    ) -> None:
        """Stores consecutive transitions of one stream. A lone `first` speaks of the first row."""
        count = count_steps(reward)
        if first is not None and not np.iterable(first):
            first = [first, *[None] * (count - 1)][:count]
        fields = obs, action, reward, next_obs, terminated, truncated, extras
        streams = np.full(count, _stream(stream))
        self._append(Steps(count, *fields, streams, first, None, has_next_obs))

    def _append(self, steps: Steps) -> None:
        with self._handle.writing() as writer:
            writer.append(*writer.lay_out(steps))

    def commit(self) -> None:
        """Makes everything so far durable, and visible to readers."""
        with self._handle.exclusive() as writer:
            self._handle.commit(writer)

    def snapshot(self, dest: str | os.PathLike[str]) -> None:
        """Commits, and makes `dest` an independent store that equals this one.

        It appears whole or not at all, and nothing is overwritten. A reader copies the commit
        that it sees. `open(path, restore=dest)` goes back to it.
        """
        self._handle.snapshot(absolute_path(dest, "dest"))

    def clear(self) -> None:
        """Drops every transition. The schema and metadata stay, and ids go on counting."""
        with self._handle.writing() as writer:
            writer.clear()

    def close(self) -> None:
        """Commits, and releases the store even if that fails. Closing twice does nothing."""
        self._handle.close()

    def refresh(self) -> bool:
        """Moves a reader to the newest commit, and says whether there was one."""
        return self._handle.refresh()

    def get(
        self,
        ids: Any,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        history: int | None = None,
        padding: Padding = "zero",
        fields: Fields = None,
    ) -> Batch:
        """These transitions. Raises KeyError if an id, or its history, is not held."""
        view = view_of(n_step, gamma, history, padding, fields)
        with self._handle.lock:
            store = self._handle.store
            return views.transitions(store, _ids(store, ids), view)

    def sample(
        self,
        batch_size: int,
        *,
        rng: Any = None,
        n_step: int = 1,
        gamma: float = 0.99,
        history: int | None = None,
        padding: Padding = "zero",
        fields: Fields = None,
    ) -> Batch:
        """Random transitions, from the store's own generator or from `rng`."""
        count = whole_number(batch_size, "batch_size", 0, 2**31)
        view = view_of(n_step, gamma, history, padding, fields)
        handle = self._handle
        with handle.lock:
            store = handle.store
            rng = handle.rng if rng is None else state.as_generator(rng)
            return views.transitions(store, uniform.draw(store.log, view.rule, count, rng), view)

    def column(self, name: str, ids: Any = None) -> Any:
        """One field, part of a field ("obs.camera"), extra or flag; of all ids unless given."""
        if not isinstance(name, str):
            raise CastError(f"name: expected the name of a field, got {name!r}")
        with self._handle.lock:
            store = self._handle.store
            return views.column(store, name, _ids(store, self.ids if ids is None else ids))

    def stats(self) -> dict[str, Any]:
        """Counts, sizes, the schema and the stacking that was chosen, as JSON values."""
        handle = self._handle
        with handle.lock:
            stats = handle.store.stats() | {"kernel": kernel.routines()}
            if handle.writer is not None:
                stats["streams"] = handle.writer.appender.n_streams
            return stats

    @property
    def ids(self) -> range:
        """The ids held: the newest `capacity` of all that were added."""
        with self._handle.lock:
            log = self._handle.store.log
            return range(log.start, log.stop)

    @property
    def added(self) -> int:
        return self.ids.stop

    @property
    def capacity(self) -> int | None:
        return self._handle.store.header.capacity

    @property
    def path(self) -> str:
        return self._handle.path

    @property
    def closed(self) -> bool:
        return self._handle.closed

    @property
    def metadata(self) -> dict[str, Any]:
        """A JSON dict, committed with the data. Change it in place, or assign another."""
        return self._handle.metadata

    @metadata.setter
    def metadata(self, metadata: dict[str, Any]) -> None:
        with self._handle.exclusive():
            self._handle.metadata = state.copy_of_metadata(metadata)

    def __len__(self) -> int:
        return len(self.ids)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        if self._handle.writer is not None:
            raise CastError(
                "a writer cannot be pickled or copied. Pass its path, or a reader of it: "
                'mmreplay.open(path, "r").'
            )
        return open_reader, (self._handle.path, self._handle.store.threads)

    def __repr__(self) -> str:
        if self.closed:
            return f"<Replay {self._handle.path!r}, closed>"
        role = "reader" if self._handle.writer is None else "writer"
        bound = "" if self.capacity is None else f" of {self.capacity:,}"
        return f"<Replay {self._handle.path!r}, {role}, {len(self):,}{bound} transitions>"


def open_reader(path: str, threads: int, seed: Any = None) -> Replay:
    return Replay(Handle(Store.of(path, threads), None, state.new_generator(seed)))


def _stream(stream: Any) -> int:
    return whole_number(stream, "stream", 0, kernel.MAX_STREAMS - 1)


def _ids(store: Store, ids: Any) -> Ids:
    if isinstance(ids, range) and ids:  # refuse an absurd range before it is spelled out
        store.log.require(as_ids([ids[0], ids[-1]]))
    return as_ids(ids)
