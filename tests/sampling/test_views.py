"""Histories, n-step windows and fields, on small inputs worked out by hand."""

import numpy as np
import pytest
from scipy.stats import chisquare

from tests.support import add_episode, drawn, pairs


def test_final_observations_are_kept(new):
    replay = new()
    add_episode(replay, [10, 11, 12], "X")
    add_episode(replay, [20, 21], "T")
    batch = replay.get(replay.ids, gamma=0.5)
    assert pairs(batch) == [(10, 11), (11, 12), (20, 21)]
    assert batch.discount.tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("end", "XT")
def test_a_history_stops_at_the_episode_start(new, end):
    replay = new()
    add_episode(replay, [1, 2], end)
    add_episode(replay, [5, 6, 7], "T")
    batch = replay.get(drawn(replay, history=3), history=3)
    assert pairs(batch) == [([0, 0, 1], [0, 1, 2]), ([0, 0, 5], [0, 5, 6]), ([0, 5, 6], [5, 6, 7])]
    assert batch.history_mask.tolist() == [[0, 0, 1], [0, 0, 1], [0, 1, 1]]
    assert pairs(replay.get([1], history=3, padding="repeat")) == [([5, 5, 5], [5, 5, 6])]


def test_an_episode_has_one_terminal_transition(new):
    replay = new()
    add_episode(replay, range(1, 10), "T")
    batch = replay.get(drawn(replay, history=4), history=4)
    assert len(batch) == 8
    assert batch.next_obs[batch.terminated].tolist() == [[6, 7, 8, 9]]


def test_an_evicted_history_is_excluded_and_never_padded(new):
    replay = new(capacity=5)
    for k in range(1, 13):
        replay.add(k, 0, 0, k + 1, False)
        oldest = 1 if k <= 5 else k - 3
        expected = [([j - 1, j], [j, j + 1]) for j in range(oldest, k + 1)]
        assert pairs(replay.get(drawn(replay, history=2), history=2)) == expected
    with pytest.raises(KeyError, match="evicted"):
        replay.get([replay.ids[0]], history=2)


def test_a_run_that_begins_mid_episode_has_no_padding(new):
    replay = new()
    add_episode(replay, range(5), first=False)
    assert drawn(replay, history=3) == [2, 3]


@pytest.mark.parametrize(("end", "discounts"), [("X", [0.125, 0.25, 0.5]), ("T", [0, 0, 0])])
def test_n_step_stops_at_the_end_of_an_episode(new, end, discounts):
    replay = new()
    add_episode(replay, range(4), end, rewards=[1, 2, 4])
    add_episode(replay, range(3, 9), "T", rewards=[100] * 5)
    batch = replay.get(range(3), n_step=3, gamma=0.5)
    assert batch.reward.tolist() == [3, 4, 4]
    assert batch.next_obs.tolist() == [3, 3, 3]
    assert batch.discount.tolist() == discounts


def test_n_step_stops_at_the_newest_step(new):
    replay = new(capacity=4)
    add_episode(replay, range(7), rewards=range(1, 7))
    batch = replay.get(replay.ids, n_step=2, gamma=0.5)
    assert batch.reward.tolist() == [5, 6.5, 8, 6]
    assert batch.discount.tolist() == [0.25, 0.25, 0.25, 0.5]


def test_n_step_sums_vector_and_integer_rewards(new):
    replay = new(schema={"reward": ((2,), "int8")})
    add_episode(replay, range(3), "T", rewards=[[100, 1], [100, 3]])
    assert replay.get([0]).reward.dtype == np.int8
    assert replay.get([0], n_step=2, gamma=0.5).reward.tolist() == [[150, 2.5]]


def test_an_unknown_successor_is_drawn_only_if_it_terminated(new):
    replay = new()
    for obs, next_obs, terminated in [(1, 2, False), (2, None, False), (3, None, True)]:
        replay.add(obs, 0, 1, next_obs, terminated)
    batch = replay.get(replay.ids, n_step=2)
    assert pairs(batch) == [(1, 2), (2, 0), (3, 0)]
    assert batch.has_next_obs.tolist() == [True, False, False]
    assert drawn(replay) == [0, 2]


@pytest.mark.parametrize("drawable", [1, 3, 40])
def test_draws_are_uniform_however_rare_the_drawable_rows(new, drawable):
    replay, known = new(), np.zeros(20_000, bool)
    known[:: 20_000 // drawable][:drawable] = True
    replay.extend(*[np.arange(20_000)] * 4, False, has_next_obs=known)
    ids, counts = np.unique(replay.sample(2000).ids, return_counts=True)
    assert ids.tolist() == np.flatnonzero(known).tolist()
    assert drawable == 1 or chisquare(counts).pvalue > 0.001


def test_draws_are_uniform_over_segments_and_streams(new, tiny_segments):
    replay = new(capacity=50)
    for i in range(83):
        replay.add(i, 0, 0, i, False, stream=i % 7 // 5, first=True)
    counts = np.bincount(replay.sample(50_000).ids)[33:]
    assert len(counts) == 50 and chisquare(counts).pvalue > 0.001


@pytest.fixture
def nested(new):
    replay = new()
    obs = {"camera": np.ones((20, 20)), "arm": (1, 2.0)}
    replay.add(obs, {"grip": True}, 1, obs, False, extras={"value": 3.0, "a.b": 4})
    return replay


def test_fields_limit_what_is_read(nested):
    batch = nested.get([0], fields=["obs.arm.1", "value", "reward"])
    assert (batch.action, batch.next_obs) == (None, None)
    assert list(batch.obs) == ["arm"] and batch.obs["arm"][0] is None
    assert (batch.obs["arm"][1], batch.extras, batch.reward) == ([2.0], {"value": [3.0]}, [1])
    assert nested.sample(2, fields="next_obs").next_obs["camera"].shape == (2, 20, 20)


def test_column_reads_fields_parts_extras_and_flags(nested):
    expected = {"reward": 1, "next_obs.arm.0": 1, "action.grip": True, "value": 3, "extras.a.b": 4}
    for name, value in (expected | {"terminated": False, "streams": 0, "is_first": True}).items():
        assert nested.column(name).tolist() == [value]
    assert nested.column("obs", [0, 0])["camera"].shape == (2, 20, 20)
    with pytest.raises(KeyError, match=r"no field 'rewards'.*obs\.camera"):
        nested.column("rewards")
