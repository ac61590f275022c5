"""Frames of any size and content come back exactly, and both sets of routines write alike."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mmreplay
from mmreplay import kernel
from tests.support import assert_same, moving_frames

SHAPES = [(256,), (257,), (16, 17), (84, 84), (3, 97), (97, 3), (21, 16, 3), (1, 9001), (150, 131)]


def frames_of(kind, shape, count=70):
    rng = np.random.default_rng(1)
    frames = moving_frames(count, shape)
    if kind == "noise":
        frames = rng.integers(256, size=frames.shape, dtype=np.uint8)
    elif kind == "still":
        frames[:] = frames[0]
    elif kind == "blank":
        frames[:] = 0
    elif kind == "corners":
        frames[:] = 7
        frames.reshape(count, -1)[:, [0, -1]] = rng.integers(256, size=(count, 2))
    elif kind == "mixed":
        frames[::7] = rng.integers(256, size=frames[::7].shape)
        frames[3::11] = 0
    return frames


def fill(replay, frames):
    n = len(frames) - 1
    replay.extend(frames[:-1], np.arange(n), np.zeros(n), frames[1:], False)


def assert_holds(replay, frames):
    ids = np.random.default_rng(0).permutation(len(frames) - 1)
    batch = replay.get(ids)
    assert_same((batch.obs, batch.next_obs), (frames[ids], frames[ids + 1]))


@pytest.mark.parametrize("kind", ["moving", "noise", "still", "blank", "corners", "mixed"])
def test_round_trip_before_and_after_a_flush(kind, routines):
    for shape in SHAPES:
        frames = frames_of(kind, shape)
        with mmreplay.open(None) as replay:
            fill(replay, frames)
            assert_holds(replay, frames)
            replay.commit()
            assert_holds(replay, frames)


@settings(max_examples=60)
@given(st.integers(1, 40), st.integers(256, 300), st.floats(0, 1), st.integers(0, 99))
def test_both_routines_write_the_same_bytes(tmp_path_factory, height, width, change, seed):
    rng = np.random.default_rng(seed)
    frames = np.cumsum(rng.random((40, height, width)) < change**4, axis=0).astype(np.uint8)
    written = []
    for portable in (True, False):
        folder = tmp_path_factory.mktemp("store")
        kernel.choose_routines(portable)
        try:
            with mmreplay.open(folder) as replay:
                fill(replay, frames)
            kernel.choose_routines(not portable)
            assert_holds(mmreplay.open(folder, "r"), frames)
        finally:
            kernel.choose_routines(False)
        written.append([path.read_bytes() for path in sorted(folder.glob("*-frames"))])
    assert written[0] == written[1]


def test_long_runs_cross_many_groups_and_key_frames():
    frames = moving_frames(3000)
    with mmreplay.open(None) as replay:
        fill(replay, frames)
        assert_holds(replay, frames)
        assert replay.stats()["disk_bytes"] < frames.nbytes / 5


def test_checksum_is_crc32c_at_every_length(routines):
    def slowly(data):
        crc = 0xFFFFFFFF
        for byte in data:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
        return crc ^ 0xFFFFFFFF

    assert kernel.crc32c(b"123456789") == 0xE3069283
    data = np.random.default_rng(0).bytes(9000)
    for size in (0, 1, 7, 8, 4079, 4080, 4096, 8161, 9000):
        assert kernel.crc32c(data[:size]) == slowly(data[:size])
        assert kernel.crc32c(data[size:], kernel.crc32c(data[:size])) == kernel.crc32c(data)
