"""The ways to add and to sample, which one store and several have in common."""

from collections.abc import Mapping
from typing import Any, Protocol, Unpack

import numpy as np

from mmreplay import kernel
from mmreplay._util.values import whole_number
from mmreplay.batch import Batch
from mmreplay.sampling.hindsight import Hindsight
from mmreplay.sampling.options import ViewOptions
from mmreplay.sampling.requests import Request
from mmreplay.storage.rows import Steps, count_steps, distinct_streams


class _Destination(Protocol):
    """`quick` is like the kernel's appender, and `append` takes whatever that declines."""

    lock: kernel.Mutex
    quick: Any

    def append(self, steps: Steps, priority: Any) -> None: ...


class Adding:
    _handle: _Destination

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
        priority: float | None = None,
        first: bool | None = None,
    ) -> None:
        """Stores one transition of one stream. `next_obs=None` means that it is unknown.

        A step that does not continue its stream's run starts an episode. `first=True` starts one
        regardless, and `first=False` says that a new run, if this is one, begins mid-episode.
        """
        handle = self._handle
        with handle.lock:
            if priority is None and handle.quick.add(
                obs, action, reward, next_obs, terminated, truncated, stream, extras, first
            ):
                return
        fields = obs, action, reward, next_obs, terminated, truncated, extras
        handle.append(Steps(None, *fields, np.array([_stream(stream)]), first), priority)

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
        priority: Any = None,
        first: Any = None,
        has_next_obs: Any = None,
    ) -> None:
        """Stores one step of a vector environment: row i goes to stream i, or to `streams[i]`.

        Rows where `mask` is false are skipped. Where `has_next_obs` is false, next_obs is unknown.
        """
        handle, step = self._handle, (obs, action, reward, next_obs, terminated, truncated)
        is_ordinary = priority is None and first is None and has_next_obs is None
        with handle.lock:
            if is_ordinary and handle.quick.add_batch(*step, streams, mask, extras):
                return
        count = count_steps(reward)
        streams = distinct_streams(streams, count)
        handle.append(Steps(count, *step, extras, streams, first, mask, has_next_obs), priority)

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
        priority: Any = None,
        first: Any = None,
        has_next_obs: Any = None,
    ) -> None:
        """Stores consecutive transitions of one stream. A lone `first` speaks of the first row."""
        count = count_steps(reward)
        if first is not None and not np.iterable(first):
            first = [first, *[None] * (count - 1)][:count]
        fields = obs, action, reward, next_obs, terminated, truncated, extras
        steps = Steps(count, *fields, np.full(count, _stream(stream)), first, None, has_next_obs)
        self._handle.append(steps, priority)


class Sampling:
    def sample(
        self,
        batch_size: int,
        *,
        replace: bool = True,
        beta: float = 0.4,
        rng: Any = None,
        full_windows: bool = False,
        hindsight: Hindsight | None = None,
        **view: Unpack[ViewOptions],
    ) -> Batch:
        """Random transitions, from the store's own generator or from `rng`.

        With `full_windows`, only those whose window has all `n_step` steps, or terminates.
        """
        return self._draw(
            Request(batch_size, replace, beta, hindsight, view, full_windows, None), rng
        )

    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        pad: bool = False,
        cross_runs: bool = False,
        stride: int = 1,
        episode_starts: bool = False,
        replace: bool = True,
        beta: float = 0.4,
        rng: Any = None,
        hindsight: Hindsight | None = None,
        **view: Unpack[ViewOptions],
    ) -> Batch:
        """Random windows of consecutive steps, shaped (batch_size, length, ...).

        They begin at every `stride`-th step of a run, or with `episode_starts` only where an
        episode does. Without `pad`, only full ones are drawn. A window has its first id's priority.
        """
        windows = length, pad, cross_runs, stride, episode_starts
        return self._draw(Request(batch_size, replace, beta, hindsight, view, False, windows), rng)

    def _draw(self, request: Request, rng: Any) -> Batch:
        raise NotImplementedError


def _stream(stream: Any) -> int:
    return whole_number(stream, "stream", 0, kernel.MAX_STREAMS - 1)
