"""Handing batches to PyTorch and TorchRL."""

import itertools
import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from mmreplay import opening
from mmreplay.batch import Batch, mapped
from mmreplay.errors import ArgumentError, needs
from mmreplay.replay import Replay
from mmreplay.values import absolute_path, whole_number

with needs("torch"):
    import torch

__all__ = ["ReplayDataset", "to_tensordict", "to_torch"]


class _Tensors(Batch):
    __slots__ = ()

    def pin_memory(self) -> Batch:
        """What DataLoader(pin_memory=True) calls."""
        return mapped(self, torch.Tensor.pin_memory, _Tensors)


def to_torch(batch: Batch, device: Any = "cpu") -> Batch:
    """The batch with tensors for arrays. On the CPU they share the arrays' memory.

    To a CUDA device they go through pinned memory, and the call does not wait for the copy.
    """
    return mapped(batch, partial(_tensor, torch.device(device)), _Tensors)


def _tensor(device: Any, array: Any) -> Any:
    tensor = torch.as_tensor(array)
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.pin_memory().to(device, non_blocking=True)
    if device.type == "mps" and tensor.dtype == torch.float64:  # which Metal lacks
        tensor = tensor.float()
    return tensor.to(device)


def to_tensordict(batch: Batch, device: Any = "cpu") -> Any:
    """The batch in TorchRL's layout. Extras, `index` and `priority_weight` are at the root."""
    with needs("tensordict"):
        from tensordict import TensorDict

    b: Any = to_torch(batch, device)
    rank = b.ids.ndim

    def column(values: Any) -> Any:
        return values[..., None] if values is not None and values.ndim == rank else values

    weights = b.weights
    if weights is not None and weights.ndim < rank:  # a window has one for all its steps
        weights = weights[..., None].expand(b.ids.shape)
    after = {"reward": b.reward, "terminated": b.terminated, "truncated": b.truncated}
    after = {k: column(v) for k, v in (after | {"done": b.terminated | b.truncated}).items()}
    root = {
        "observation": b.obs,
        "action": b.action,
        "next": {"observation": b.next_obs, **after},
        "steps_to_next_obs": column(b.steps),
        "index": b.ids,
        "priority_weight": weights,
        "is_init": column(b.is_first),
        "collector": None if b.mask is None else {"mask": b.mask},
    }
    if taken := sorted(set(b.extras or ()) & {k for k, v in root.items() if v is not None}):
        raise ArgumentError(f"the extra {taken[0]!r} has a name that TorchRL uses; see `fields`")
    return TensorDict(_keyed(root) | _keyed(b.extras or {}), b.ids.shape, device=device)


def _keyed(tree: Any) -> Any:
    if not isinstance(tree, dict | tuple):
        return tree
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {str(key): _keyed(part) for key, part in items if part is not None}


class ReplayDataset(torch.utils.data.IterableDataset):
    """Batches of tensors for `DataLoader(dataset, batch_size=None, num_workers=...)`.

    It yields `batches` random ones, or endless ones, and follows a store that is being written.
    With `epoch=True` it yields each transition once. Workers and distributed ranks share the work.
    Without a `seed`, each iteration takes one from torch; with one, `set_epoch` varies the draws.
    `options` go to `sample` or `epochs`, or with a `length` to `sample_sequences`.
    """

    def __init__(
        self,
        replay: Replay | str | os.PathLike[str],
        batch_size: int,
        *,
        batches: int | None = None,
        epoch: bool = False,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if epoch and batches is not None:
            raise ArgumentError("batches: an epoch has as many as the store needs")
        if taken := sorted(options.keys() & {"rng", "part"}):
            raise ArgumentError(f"{taken[0]}: the dataset sets this for each worker; see `seed`")
        if isinstance(replay, Replay) and replay._handle.writer is not None:
            replay.commit()
        self._path = replay.path if isinstance(replay, Replay) else absolute_path(replay, "replay")
        self._sampler = replay.sampler if isinstance(replay, Replay) else None
        self._batch_size = whole_number(batch_size, "batch_size", 1)
        self._batches = None if batches is None else whole_number(batches, "batches", 0)
        self._seed = None if seed is None else whole_number(seed, "seed", 0, 2**64)
        self._is_epoch, self._options, self._iterations = epoch, options, 0
        self._rank, self._ranks = 0, 1
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            self._rank, self._ranks = (
                torch.distributed.get_rank(),
                torch.distributed.get_world_size(),
            )
        if (batches or 0) % self._ranks:
            raise ArgumentError(f"batches: {self._ranks} ranks cannot share {batches} equally")
        if epoch and seed is None and self._ranks > 1:
            raise ArgumentError("seed: distributed ranks need the same one to split an epoch")
        self._shared = torch.zeros(3, dtype=torch.int64).share_memory_()  # persistent workers too
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next iteration, and makes an epoch cover the ids committed by now."""
        with opening.open(self._path, "r") as reader:
            values = whole_number(epoch, "epoch", 0), reader.ids.start, reader.ids.stop
        self._shared[:] = torch.tensor(values)

    def __iter__(self) -> Iterator[Batch]:
        worker = torch.utils.data.get_worker_info()
        index, workers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        number, start, stop = self._shared.tolist()
        self._iterations += 1
        if self._seed is not None:
            key = [self._seed, number]
        elif worker is None:
            key = [int(torch.randint(2**62, ()))]
        else:  # the loader's seed, which all its workers can work out
            key = [worker.seed - index, self._iterations]
        part = index * self._ranks + self._rank, workers * self._ranks
        return self._read(key, part, range(start, stop), threads=4 if worker is None else 1)

    def _read(
        self, key: list[int], part: tuple[int, int], ids: range, threads: int
    ) -> Iterator[Batch]:
        size, options = self._batch_size, self._options
        with opening.open(self._path, "r", sampler=self._sampler, threads=threads) as reader:
            if self._is_epoch:
                options = {"ids": ids} | options
                yield from map(to_torch, reader.epochs(size, rng=key, part=part, **options))
                return
            draw: Any = reader.sample_sequences if "length" in options else reader.sample
            for number in itertools.islice(itertools.count(), part[0], self._batches, part[1]):
                reader.refresh()
                yield to_torch(draw(size, rng=np.random.default_rng([*key, number]), **options))
