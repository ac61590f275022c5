"""Batches that travel as records, as a shard's do, against those decoded where they lie."""

import pickle

import numpy as np
import pytest

import mmreplay
from mmreplay.sampling.options import sequences_of, view_of
from mmreplay.sampling.request import Request
from mmreplay.sources import pooled
from mmreplay.storage.columns.encoded import EncodedArray
from tests.support import add_episode, assert_same, moving_frames
from tests.worlds import EVENTS, LAYOUTS, World

WINDOWS = sequences_of(5, cross_runs=True)


def fields(batch):
    return batch.obs, batch.action, batch.reward, batch.next_obs, batch.terminated, batch.extras


def travelled(replays, request, batches=1):
    """The answers as they were sent, and the batches made of them."""
    sent, rng = [], np.random.default_rng(0)

    def ask(asked):
        answers = {k: replays[k]._table.propose(request, asked[k], encoded=True) for k in asked}
        sent.extend(batch for _, batch in answers.values() if batch)
        return pickle.loads(pickle.dumps(answers))

    masses = [replay._table.mass(request) for replay in replays]
    drawn = pooled.draw(masses, ask, batches * request.count, rng, replace=True)
    return sent, [share.batch(mmreplay.Uniform(), 0) for share in drawn.split(batches, rng)]


def check(replays, view, windows=None):
    sent, batches = travelled(replays, Request(view_of(view), windows, count=40), 3)
    for batch in batches:
        assert len(batch) == 40
        for source in np.unique(batch.source):
            rows, replay = np.flatnonzero(batch.source == source), replays[source]
            ids = batch.ids[rows]
            if windows:
                expected = replay.get_sequences(ids[:, 0], 5, cross_runs=True, **view)
            else:
                expected = replay.get(ids, **view)
            own = mmreplay.batch.mapped(batch, lambda array, rows=rows: array[rows])
            assert_same(fields(own), fields(expected))
    return sent


@pytest.mark.parametrize("codec", ["auto", "raw", "zstd"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_view_arrives_the_same(new, tmp_path, layout, codec):
    replays = [new(at=tmp_path / str(k), codec=codec, capacity=250) for k in range(2)]
    for seed, replay in enumerate(replays):
        world = World(layout, seed)
        for t in range(400):
            replay.add(**world.row(t % 3, world.rng.choice(EVENTS + ["step"] * 30))._asdict())
            if t % 170 == 0:
                replay.commit()
    for view in ({}, {"n_step": 3}, {"history": 3}, {"fields": "obs"}, {"fields": "next_obs"}):
        check(replays, view)
        check(replays, view, WINDOWS)


def test_frames_travel_coded_from_any_number_of_segments(new, tiny_segments):
    replay, frames = new(), moving_frames(200, (84, 84))
    add_episode(replay, [frames[t : t + 4] for t in range(190)])
    (sent,) = check([replay], {})
    assert isinstance(sent.obs, EncodedArray)
    assert len(pickle.dumps(sent)) < 120 * frames[:8].nbytes / 10


def test_a_store_with_two_framings_sends_arrays_beside_one_that_does_not(new, tmp_path):
    frames = moving_frames(60)
    for stack in (mmreplay.Stack(2), mmreplay.Stack(4)):
        with mmreplay.open(tmp_path / "two", stack=stack) as replay:
            add_episode(replay, [frames[t : t + 4] for t in range(50)])
    one = new()
    add_episode(one, [frames[t : t + 4] for t in range(50)])
    sent = check([new("r", tmp_path / "two"), one], {})
    assert [type(batch.obs) for batch in sent] == [np.ndarray, EncodedArray]


def test_damage_is_reported_where_the_store_is(new, path):
    with mmreplay.open(path) as replay:
        add_episode(replay, moving_frames(50))
    file = max(path.glob("*-frames"), key=lambda file: file.stat().st_size)
    file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))
    with pytest.raises(mmreplay.DamageError, match="-frames"):
        check([new("r")], {})
