"""Each frame is stored once, in every layout, and a wrong guess costs only space."""

import numpy as np
import pytest

import mmreplay
from tests.support import add_episode, assert_same, disk_use, moving_frames

LAYOUTS = {
    "channel-first": ((20, 22), 4, 0, np.stack),
    "channel-last": ((20, 22), 4, 2, lambda frames: np.stack(frames, axis=-1)),
    "three channel-last": ((20, 22), 3, 2, lambda frames: np.stack(frames, axis=-1)),
    "colour": ((20, 22, 3), 4, 0, np.stack),
    "concatenated first": ((3, 20, 22), 3, 0, np.concatenate),
    "concatenated last": ((20, 22, 3), 4, 2, lambda frames: np.concatenate(frames, axis=-1)),
    "flat": ((128,), 4, 0, np.concatenate),
}


def episode(frames, depth, join, padding):
    padded = [frames[0] * (padding == "repeat")] * (depth - 1) + list(frames)
    return [join(padded[i : i + depth]) for i in range(len(frames))]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("padding", ["zero", "repeat"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_sliding_stack_is_recognised(layout, padding, dtype, routines):
    shape, depth, axis, join = LAYOUTS[layout]
    stacks = episode(moving_frames(101, shape, dtype=dtype), depth, join, padding)
    with mmreplay.open(None) as replay:
        add_episode(replay, stacks, "T")
        found, batch = replay.stats()["stack"]["obs"], replay.get(replay.ids)
    assert (found["depth"], found["axis"], found["frames"]) == (depth, axis, 100 + depth)
    assert_same((batch.obs, batch.next_obs), (np.stack(stacks[:-1]), np.stack(stacks[1:])))


def test_a_blank_and_still_start_is_corrected_once_frames_move(new):
    frames = moving_frames(300, (3, 20, 22))
    frames[:20] = 0
    stacks = episode(frames, 3, np.concatenate, "zero")
    replay = new()
    add_episode(replay, stacks)
    assert replay.stats()["stack"]["obs"]["depth"] == 3
    assert_same(replay.column("obs"), np.stack(stacks[:-1]))
    assert replay.get([0], n_step=1000).steps.tolist() == [299]


@pytest.mark.parametrize("shape", [(84, 84), (64, 64, 3), (3, 64, 64), (32, 32, 4), (4, 32, 32)])
def test_single_images_are_not_taken_for_stacks(new, shape):
    replay = new()
    add_episode(replay, moving_frames(40, shape))
    assert replay.stats()["stack"]["obs"]["depth"] == 1


@pytest.mark.parametrize("stack", [None, 2, 4, mmreplay.Stack(5, 1), mmreplay.Stack(2, -1)])
def test_a_declared_stack_is_used_and_is_exact_even_when_wrong(new, stack):
    stacks = episode(moving_frames(30, (20, 22)), 4, np.stack, "zero")
    replay = new(stack=stack)
    add_episode(replay, stacks)
    assert replay.stats()["stack"]["obs"]["depth"] == getattr(stack, "depth", stack or 1)
    assert_same(replay.column("next_obs"), np.stack(stacks[1:]))


def test_stacks_are_declared_by_name_in_a_dict(new):
    replay = new(stack={"small": 2})
    add_episode(replay, [{"small": np.arange(i, i + 2), "other": np.zeros(2)} for i in range(9)])
    assert {k: v["frames"] for k, v in replay.stats()["stack"].items()} == {"obs.small": 10}


@pytest.mark.parametrize("codec", ["auto", "raw"])
@pytest.mark.parametrize("streams", [1, 8])
def test_noise_takes_its_raw_size_once(new, path, codec, streams):
    rng, replay, steps = np.random.default_rng(0), new(codec=codec), 4000 // streams
    frames = rng.integers(256, size=(streams, steps + 4, 84, 84), dtype=np.uint8)
    for t in range(steps):
        zeros = np.zeros(streams)
        replay.add_batch(frames[:, t : t + 4], zeros, zeros, frames[:, t + 1 : t + 5], False)
    replay.commit()
    assert disk_use(path) < 1.02 * 4000 * 84 * 84


def test_frames_are_shared_across_a_life_loss(new):
    stacks = episode(moving_frames(21, (20, 22)), 4, np.stack, "zero")
    replay = new()
    add_episode(replay, stacks[:11], "T")
    add_episode(replay, stacks[10:], "T")
    assert replay.stats()["stack"]["obs"]["frames"] == 24
