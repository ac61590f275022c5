"""`overlap=True` gives the plain call's values, in less memory wherever all rows slide."""

from dataclasses import asdict

import numpy as np
import pytest

import mmreplay
from tests.support import add_episode, assert_same, moving_frames

FRAMES = moving_frames(70)
STACKS = {
    "first": lambda t: FRAMES[t : t + 4],
    "last": lambda t: np.stack(FRAMES[t : t + 4], -1).astype(np.uint16),
    "middle": lambda t: np.stack(FRAMES[t : t + 4], 1),
    "concatenated": lambda t: np.concatenate(FRAMES[t : t + 4]),
}


def values(batch):
    return {name: value for name, value in asdict(batch).items() if value is not None}


def frames_in(batch):
    """How many frames a row takes in the one array under obs and next_obs."""
    assert batch.obs.base is batch.next_obs.base and np.shares_memory(batch.obs, batch.next_obs)
    return batch.obs.base.size / len(batch) / FRAMES[0].size


@pytest.mark.parametrize("layout", STACKS)
@pytest.mark.parametrize(
    ("length", "n_step", "frames"), [(None, 1, 5), (None, 3, 7), (9, 1, 13), (9, 5, 17)]
)
@pytest.mark.parametrize("transform", [None, np.sign])
def test_each_frame_is_held_once(
    new, tiny_segments, maps, layout, length, n_step, frames, transform
):
    axis = {"last": 2, "middle": 1}.get(layout, 0)
    replay = new(stack=mmreplay.Stack(4, axis))
    for t in range(60):
        for stream in range(2):
            replay.add(
                STACKS[layout](t + stream),
                t,
                t,
                STACKS[layout](t + stream + 1),
                False,
                stream=stream,
            )
    replay.commit()
    ids = np.arange(10, 80, 3)
    view = {"n_step": n_step, "reward_transform": transform}
    get = replay.get if length is None else lambda ids, **v: replay.get_sequences(ids, length, **v)
    batch = get(ids, overlap=True, **view)
    assert_same(values(batch), values(get(ids, **view)))
    first = batch.obs if length is None else batch.obs[:, 0]
    assert_same(first, np.stack([STACKS[layout](i // 2 + i % 2) for i in ids]))
    assert frames_in(batch) == frames


@pytest.mark.parametrize("padding", ["zero", "repeat"])
def test_histories_and_sequences_of_single_frames_overlap_too(new, padding):
    replay = new()
    add_episode(replay, FRAMES)
    ids, view = np.arange(20), {"history": 4, "padding": padding}
    for get, frames in (
        (lambda **more: replay.get(ids, **view, **more), 5),
        (lambda **more: replay.get_sequences(ids, 6, n_step=2, **view, **more), 11),
        (lambda **more: replay.get_sequences(ids, 6, **more), 7),
    ):
        assert_same(values(get(overlap=True)), values(get()))
        assert frames_in(get(overlap=True)) == frames


def test_rows_that_do_not_all_slide_alike_are_separate(new):
    replay = new()
    add_episode(replay, map(STACKS["first"], [*range(20), 30, 31, 32]), "T")
    add_episode(replay, map(STACKS["first"], range(9)))
    replay.add(STACKS["first"](8), 0, 0.0, None, True)
    for get in (
        lambda **view: replay.get([3, 19], **view),  # It jumps.
        lambda **view: replay.get([3, 30], **view),  # Its next_obs is unknown.
        lambda **view: replay.get([3, 21], n_step=2, **view),
        lambda **view: replay.get_sequences([3, 20], 4, **view),
        lambda **view: replay.get_sequences([3, 20], 4, cross_runs=True, **view),
        lambda **view: replay.get(np.empty(0, int), **view),
        lambda **view: replay.get_sequences(np.empty(0, int), 3, **view),
    ):
        batch = get(overlap=True)
        assert_same(values(batch), values(get()))
        assert not np.shares_memory(batch.obs, batch.next_obs) and batch.obs.flags.c_contiguous


@pytest.mark.parametrize("ids", [5, [[1, 2], [30, 4]]])
@pytest.mark.parametrize("fields", [None, "obs", "next_obs"])
def test_any_shape_of_ids_and_one_side_alone(new, ids, fields):
    replay = new()
    add_episode(replay, map(STACKS["last"], range(60)))
    for get in (replay.get, lambda ids, **view: replay.get_sequences(ids, 5, **view)):
        assert_same(values(get(ids, fields=fields, overlap=True)), values(get(ids, fields=fields)))


def test_goals_that_are_pictures_are_relabelled_apart(new):
    replay = new()
    add_episode(replay, [{"achieved_goal": f, "desired_goal": FRAMES[0]} for f in FRAMES])
    options = {"rng": 0, "hindsight": mmreplay.Hindsight(lambda a, _: np.ones(len(a)))}
    batch = replay.sample_sequences_async(30, 4, overlap=True, **options).result()
    assert_same(values(batch), values(replay.sample_sequences(30, 4, **options)))


def test_overlap_is_true_or_false(new):
    replay = new()
    add_episode(replay, FRAMES)
    replay.sample(2, overlap=True)
    with pytest.raises(mmreplay.Error, match="overlap"):
        replay.sample(2, overlap="yes")
