"""The libraries that keep Atari small, by sharing frames or by compressing them."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cpprb
import lz4.block
import numpy as np
import torch
import zstandard
from sb3_extra_buffers.compressed import CompressedReplayBuffer, find_buffer_dtypes
from torchrl.data import CompressedListStorage, ReplayBuffer

from tools.bench.peers import Array, Buffer, StableBaselines, spaces


class CpprbSharing(Buffer):
    """`next_of` and `stack_compress`. The latter takes only stacks on the last axis."""

    def __init__(self, capacity: int, obs: Array, action: Any, folder: Path) -> None:
        observed = {"shape": (*obs.shape[1:], len(obs)), "dtype": obs.dtype}
        fields = {"obs": observed, "act": {"dtype": np.int64}, "rew": {}, "done": {}}
        self.buffer = cpprb.ReplayBuffer(capacity, fields, next_of="obs", stack_compress="obs")
        self.sample = self.buffer.sample
        self.bytes = capacity * (obs[0].nbytes + 16)

    def add(self, obs: Array, action: Any, reward: float, next_obs: Array, done: bool) -> None:
        obs, next_obs = (np.moveaxis(stack, 0, -1) for stack in (obs, next_obs))
        self.buffer.add(obs=obs, act=action, rew=reward, next_obs=next_obs, done=done)
        if done:
            self.buffer.on_episode_end()

    def size(self) -> int:
        return self.bytes


class ExtraBuffers(StableBaselines):
    """sb3-extra-buffers in its memory mode, which keeps each stack once."""

    def __init__(self, method: str, capacity: int, obs: Array, action: Any, folder: Path) -> None:
        with warnings.catch_warnings(action="ignore"):
            self.buffer = CompressedReplayBuffer(
                capacity,
                *spaces(obs, action),
                device="cpu",
                optimize_memory_usage=True,
                handle_timeout_termination=False,
                dtypes=find_buffer_dtypes(obs.shape, obs.dtype, method),
                compression_method=method,
            )
        self.sample = self.buffer.sample
        self.infos = [{}]

    def add(self, obs: Array, action: Any, reward: float, next_obs: Array, done: bool) -> None:
        super().add(obs[None], action, reward, next_obs[None], done)

    def size(self) -> int:
        return super().size() + sum(map(len, self.buffer.observations[:, 0]))


class TorchRLCompressed(Buffer):
    """An item is only a row's five frames, as one tensor. That is the least that it can hold."""

    def __init__(
        self,
        pack: Callable[[Array], bytes],
        unpack: Callable[[bytes], bytes | bytearray],
        capacity: int,
        obs: Array,
        action: Any,
        folder: Path,
    ) -> None:
        def restore(packed: bytes, metadata: dict[str, Any]) -> torch.Tensor:
            return torch.frombuffer(unpack(packed), dtype=torch.uint8).view(metadata["shape"])

        warnings.filterwarnings("ignore", "The given buffer is not writable")
        self.storage = CompressedListStorage(
            capacity, compression_fn=lambda frames: pack(frames.numpy()), decompression_fn=restore
        )
        self.buffer = ReplayBuffer(storage=self.storage, collate_fn=torch.stack)
        self.sample = self.buffer.sample

    def add(self, obs: Array, action: Any, reward: float, next_obs: Array, done: bool) -> None:
        self.buffer.add(torch.from_numpy(np.concatenate([obs, next_obs[-1:]])))

    def size(self) -> int:
        return int(self.storage.bytes())


SMALL_LIBRARIES = {
    "cpprb, shared frames": CpprbSharing,
    "sb3-extra-buffers, zstd": partial(ExtraBuffers, "zstd"),
    "sb3-extra-buffers, LZ4": partial(ExtraBuffers, "lz4-block/3"),
    "sb3-extra-buffers, RLE": partial(ExtraBuffers, "rle-jit"),
    "TorchRL compressed, zstd": partial(
        TorchRLCompressed,
        zstandard.ZstdCompressor().compress,
        zstandard.ZstdDecompressor().decompress,
    ),
    "TorchRL compressed, LZ4": partial(
        TorchRLCompressed,
        partial(lz4.block.compress, mode="high_compression", compression=3),
        lz4.block.decompress,
    ),
}
