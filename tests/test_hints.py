"""What is accepted but probably a mistake warns, and what cannot be stored says why."""

import warnings

import numpy as np
import pytest

import mmreplay
from tests.support import add_episode

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def test_a_smaller_capacity_counts_what_it_drops_before_it_does(new, tmp_path):
    with new() as replay:
        add_episode(replay, range(2001))
        replay.snapshot(tmp_path / "saved")
    for options in ({}, {"restore": tmp_path / "saved"}):
        with pytest.raises(RuntimeWarning, match="oldest 1900 of the 2000"):
            new(capacity=100, **options)
    with new(capacity=2000) as replay:
        assert len(replay) == 2000
    with pytest.warns(RuntimeWarning, match="oldest 1900 of the 2000") as caught:
        assert new(capacity=100).ids == range(1900, 2000)
    assert len(caught) == 1


def test_rewards_with_an_axis_of_one_warn_once_and_their_target_lines_up(new):
    replay = new()
    with pytest.warns(RuntimeWarning, match=r"batch\.target") as caught:
        add_episode(replay, range(4), "T", rewards=[[1], [2], [3]])
    batch = replay.get(replay.ids, gamma=0.5)
    assert len(caught) == 1 and batch.reward.shape == (3, 1)
    for q in (10, np.full(3, 10.0), [10, 10, 10]):
        assert batch.target(q).tolist() == [6, 7, 3]
    assert batch.target(np.full((3, 1), 10)).tolist() == [[6], [7], [3]]
    assert batch.target(np.array([[10, 0]] * 3)).tolist() == [[6, 1], [7, 2], [3, 3]]
    windows = replay.get_sequences([1], 3, gamma=0.5)
    assert windows.target(np.full((1, 3), 10)).tolist() == [[7, 3, 0]]
    with pytest.raises(ValueError, match="next_value"):
        batch.target(np.zeros(4))


def test_a_declared_shape_of_rewards_is_taken_as_meant(new):
    replay = new(schema={"reward": ((1,), "float32")})
    add_episode(replay, range(3), rewards=[[1], [2]])
    assert len(replay) == 2


def test_the_target_of_a_vector_of_rewards(new):
    replay = new()
    add_episode(replay, range(3), "T", rewards=[[1, 2], [3, 4]])
    batch = replay.get([0, 1], gamma=0.5)
    assert batch.target(np.array([10, 20])).tolist() == [[6, 7], [3, 4]]
    assert batch.target(np.array([[10, 20], [30, 40]])).tolist() == [[6, 12], [3, 4]]


def test_environments_that_share_a_stream_get_one_hint(new):
    def play(replay, streams):
        for t in range(100):
            for env in range(4):
                replay.add(1000 * env + t, 0, 0.0, 1000 * env + t + 1, False, stream=streams[env])

    with pytest.warns(RuntimeWarning, match="stream=") as caught:
        play(new(), [0, 0, 0, 0])
    assert len(caught) == 1
    play(new(at=None), [0, 1, 2, 3])
    bandit = new(at=None)
    for t in range(400):
        bandit.add(t, 0, 0.0, -1, True)
        bandit.add(t, 0, 0.0, -1, False, stream=1, first=False)


@pytest.mark.parametrize("name", ["discount", "steps", "ids", "terminated", "is_first"])
def test_an_extra_that_is_named_like_a_part_of_every_batch_is_read(new, name):
    replay = new()
    add_episode(replay, range(3), extras={name: 0.25})
    assert replay.get([0], fields=name).extras[name].tolist() == [0.25]
    assert replay.get([0], fields=f"extras.{name}").extras[name].tolist() == [0.25]


def test_values_that_a_mask_hides_are_refused(new):
    replay, plain = new(), np.zeros(2)
    hidden = np.ma.array([1.0, 2.0], mask=[False, True])
    for _ in range(2):
        for obs, reward in ((hidden, 0), (list(hidden), 0), (plain, np.ma.masked)):
            with pytest.raises(TypeError, match="mask"), warnings.catch_warnings(action="ignore"):
                replay.add(obs, 0, reward, plain, False)
        with pytest.raises(TypeError, match="mask"):
            replay.extend([plain, hidden], [0, 0], [0, 0], None, False)
        replay.add(np.ma.array([1.0, 2.0]), 0, 0, plain, False)
    replay.add_batch([plain] * 2, [0, 0], hidden, None, False, mask=~hidden.mask)
    assert replay.column("reward").tolist() == [0, 0, 1]


def test_flags_may_come_as_a_column(new):
    replay, column = new(), np.array([[True], [False]])
    replay.add_batch([1, 2], [0, 0], [0, 0], [3, 4], column, ~column, first=column)
    replay.add(5, 0, 0, 6, np.array([True]))
    assert replay.column("terminated").tolist() == [True, False, True]
    assert replay.column("truncated").tolist() == [False, True, False]


def test_a_new_extra_is_called_new(new):
    replay = new()
    add_episode(replay, range(2))
    with pytest.raises(ValueError, match=r"extras: 'value' is new.*first transition"):
        replay.add(1, 0, 0, 2, False, extras={"value": 1})


def test_a_mix_is_named_where_one_store_is_expected(new, tmp_path):
    both = mmreplay.mix([new(), new(at=None)])
    with pytest.raises(TypeError, match="a mix of 2"):
        mmreplay.open(None, restore=both)
    with pytest.raises(TypeError, match="a mix of 2"):
        mmreplay.import_dataset(both, tmp_path / "copy")
